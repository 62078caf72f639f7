"""XLA's options and JAX's less stable calls. A release that lacks one costs speed only."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

# What an exception in a callback becomes, depending on how its program was called.
CALLBACK_ERRORS = (jax.errors.JaxRuntimeError, ValueError)
PTX_CALL = "__gpu$xla.gpu.ptx"  # XLA's name for a launch of given PTX


@functools.cache
def _known(name: str, value: Any) -> bool:
    try:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            jax.jit(lambda: (), compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def compile_for_cpu(lowered: Any, one_core: bool, fused_sums: bool) -> Any:
    # With a tile on every core, XLA's own threading only adds hand-overs.
    skipped = ["cpu-parallel-task-assigner"] * one_core
    skipped += ["tree_reduction_rewriter", "dot-library-rewriter"] * fused_sums
    options = {"xla_cpu_prefer_vector_width": 512, "xla_disable_hlo_passes": ",".join(skipped)}
    try:
        return lowered.compile(options)
    except jax.errors.JaxRuntimeError:
        return lowered.compile({name: x for name, x in options.items() if _known(name, x)})


@functools.cache
def _whole_on(device: Any) -> Any:
    with jax.core.eval_context():
        return jax.device_put(0, device).sharding


_type = functools.lru_cache(maxsize=256)(jax.core.ShapedArray)


def put_quickly(arrays: list[Any], device: Any, committed: bool) -> list[jax.Array]:
    """Outside a trace, `jax.device_put` of NumPy arrays in a quarter of the time."""
    try:
        from jaxlib.xla_client import batched_device_put as put

        sharding, held = _whole_on(device), jax.dtypes.canonicalize_dtype
        return [
            put(_type(x.shape, held(x.dtype)), sharding, [x], [device], committed) for x in arrays
        ]
    except (ImportError, TypeError):
        return jax.device_put(arrays, device if committed else None)


def own_definition(primitive: Any) -> Callable[..., Any] | None:
    """The JAX function by which JAX itself lowers a primitive, if there is one."""
    with contextlib.suppress(ImportError, AttributeError, KeyError, TypeError):
        from jax._src.interpreters.mlir import _lowerings
        from jax._src.random import core as random

        if primitive.name == "call_hi_primitive":
            return primitive.to_lojax
        if primitive.name == "random_gamma" and hasattr(random, "_gamma_impl_local"):
            return lambda *args, log_space, **_: random._gamma_impl_local(
                *args, log_space=log_space
            )
        if primitive.name == "bessel_i1e":
            return vars(jax._src.lax.special)["bessel_i1e_impl"]
        return inspect.getclosurevars(_lowerings[primitive].rule).nonlocals["fun"]
    return None


def get_conversion_functions() -> list[Callable[..., Any]]:
    """Return the functions besides `Primitive.bind` that cast their first argument in NumPy."""
    functions: list[Callable[..., Any]] = [jax.numpy.array]
    with contextlib.suppress(ImportError):
        from jax._src.lax.lax import _convert_element_type

        functions.append(_convert_element_type)
    return functions


def get_converted_dtype(array: Any) -> Any:
    """Return the dtype that a NumPy array gets as an operand. JAX reuses a conversion while any
    trace holds it, even one that was made before `jax_enable_x64` was turned on."""
    if jax.enable_x64.value:  # where converting copies nothing
        with contextlib.suppress(ImportError):
            from jax._src.dtypes import canonicalize_value

            return canonicalize_value(array).dtype
    return jax.dtypes.canonicalize_dtype(array.dtype)


def _get_free_variable(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def get_defjvps_rules(rule: Any) -> tuple[Any, ...] | None:
    """Return the arguments of `defjvps` behind an equation's `jvp_jaxpr_fun`, if they are found."""
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        thunk = _get_free_variable(rule.f, "fn")
        wrapper = _get_free_variable(thunk, "jvp").f
        if wrapper.__code__.co_qualname == "custom_jvp.defjvps.<locals>.jvp":
            return tuple(_get_free_variable(wrapper, "jvps"))
    return None


def discharge_state(closed: Any) -> Any:
    """Return a pure jaxpr that takes each ref's value, and appends its final value as an output."""
    from jax._src.state import discharge

    return discharge.discharge_state(closed)


def coordinator() -> Any:
    """The client of `jax.distributed`, whose keys and values all processes see."""
    from jax._src.distributed import global_state

    return global_state.client


def without_debugging[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Shield a function from JAX's debugging modes: NaN and inf are ordinary values to a sampler,
    and its loops exist only compiled."""

    @functools.wraps(function)
    def shielded(*args: P.args, **kwargs: P.kwargs) -> T:
        modes = [x for x in (jax.debug_nans, jax.debug_infs) if x.value]
        if not modes and not jax.config.jax_disable_jit:
            return function(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            for mode in (*modes, jax.disable_jit):
                stack.enter_context(mode(False))  # type: ignore[operator]
            return function(*args, **kwargs)

    return shielded
