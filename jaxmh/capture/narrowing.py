"""Find 64-bit data that overflow when JAX narrows them to 32 bits, with `jax_enable_x64` off."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Primitive

from jaxmh.base.inputs import get_overflow_mask
from jaxmh.base.xla import get_conversion_functions, get_converted_dtype
from jaxmh.capture.addressing import NumPyArray
from jaxmh.capture.call_hooks import CallHook, get_code_objects, hook_calls, iterate_frames
from jaxmh.capture.dataflow import DataValues
from jaxmh.capture.liveness import Liveness
from jaxmh.capture.program import Op
from jaxmh.capture.provenance import is_jax_file

_ENABLE_X64 = 'Call jax.config.update("jax_enable_x64", True) first, or rescale the data in NumPy.'
_COPY_ARRAY = "JAX converted it before jax_enable_x64 was turned on: use a copy of the array."

_BIND_CODE = Primitive.bind.__code__
_CONVERSION_CODES = get_code_objects(get_conversion_functions())
_ORDER_OPERATIONS = {"clamp", "ge", "gt", "le", "lt", "max", "min"}

# JAX skips a jitted function whose trace it has cached, so no hook would see its data again. This
# context is part of that cache's key, and gets a new value whenever an overflow has been seen.
_cache_context = jax.make_user_context(default_value=0)
_cache_versions = itertools.count(1)
_cache_version = next(_cache_versions)


class Overflow(NamedTuple):
    """An array with elements that its 32-bit `dtype` cannot hold.

    Attributes:
        mask: those elements.
        name: the user's variable that refers to the array, if there is one.
        is_input: it is a leaf of the function's pytree, and not closed over.
    """

    array: NumPyArray
    dtype: Any
    mask: NumPyArray
    name: str | None
    is_input: bool


def _find_variable_name(value: Any) -> str | None:
    for frame in iterate_frames(sys._getframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in ("jax", "jaxmh", "numpyro", "equinox"):
            continue
        for name, candidate in [*frame.f_locals.items(), *frame.f_globals.items()]:
            if candidate is value:
                return str(name)
    return None


def _find_overflow(value: Any, is_input: bool) -> Overflow | None:
    """Check a value that JAX is about to convert to its default dtype."""
    is_column = hasattr(type(value), "to_numpy")
    if not (isinstance(value, np.ndarray | np.integer) or type(value) is int or is_column):
        return None
    array = np.asarray(value)
    if array.dtype not in (np.int64, np.uint64, np.float64):
        return None
    if array.dtype.kind == "f" and array.ndim == 0:
        return None  # a scalar such as -1e300 is a common way to write -inf
    # An input is copied, so no earlier conversion applies to it.
    dtype = jax.dtypes.canonicalize_dtype(array.dtype) if is_input else get_converted_dtype(array)
    if (mask := get_overflow_mask(array, dtype)) is None:
        return None
    if array.dtype.kind == "f":
        mask = mask & (array > 0)  # so is such an element of an array
        if not mask.any():
            return None
    return Overflow(array, dtype, mask, _find_variable_name(value), is_input)


def _is_seed(frame: FrameType) -> bool:
    """Return whether `jax.random` is converting the value. Any seed is as good as another."""
    frames = itertools.takewhile(lambda x: is_jax_file(x.f_code.co_filename), iterate_frames(frame))
    return any(x.f_code.co_name == "random_seed" for x in frames)


def _get_narrowed_values(frame: FrameType) -> list[Any]:
    """Return the arguments of a hooked call that will get the default dtype of their kind."""
    variables = frame.f_locals
    if frame.f_code is _BIND_CODE:
        return list(variables["args"])
    value = variables[frame.f_code.co_varnames[0]]
    if isinstance(value, jax.core.Tracer):
        return []
    if isinstance(value, list | tuple):
        leaves = jax.tree.leaves(value)
        if not all(isinstance(leaf, np.ndarray | np.generic | int | float) for leaf in leaves):
            return []  # JAX converts the items one by one
        value = np.asarray(value)
    dtype = variables.get("new_dtype", variables.get("dtype"))
    if dtype is None:
        return [value]
    # A cast to an unsigned or a shorter dtype wraps on purpose, and one to a float does not wrap.
    target_name = str(jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True))
    narrowed_kind = {"int32": "i", "float32": "f"}.get(target_name)
    return [value] if _get_kind(value) == narrowed_kind else []


def _get_kind(value: Any) -> str:
    return "i" if type(value) is int else getattr(getattr(value, "dtype", None), "kind", "")


@contextlib.contextmanager
def record_overflows(inputs: list[Any]) -> Iterator[list[Overflow]]:
    """Collect the overflows in `inputs`, and in the NumPy data passed to JAX in this block."""
    global _cache_version
    overflows = [x for value in inputs if (x := _find_overflow(value, is_input=True))]
    checked: dict[int, Any] = {}  # holds each value, so that its id is not reused

    def check_call(frame: FrameType) -> None:
        for value in _get_narrowed_values(frame):
            if isinstance(value, jax.core.Tracer) or id(value) in checked:
                continue
            checked[id(value)] = value
            if (overflow := _find_overflow(value, is_input=False)) and not _is_seed(frame):
                overflows.append(overflow)

    hooks = dict.fromkeys([_BIND_CODE, *_CONVERSION_CODES], CallHook(check_call))
    try:
        with _cache_context(_cache_version), hook_calls(hooks):
            yield overflows
    except OverflowError as error:  # JAX's own, for a Python integer
        if not jax.enable_x64.value:
            error.add_note(f"JAX holds integers in 32 bits. {_ENABLE_X64}")
        raise
    finally:
        if not all(overflow.is_input for overflow in overflows):
            _cache_version = next(_cache_versions)


def _is_exact_use(overflowed: int, types: Any, op: Op, variable: int) -> bool:
    """Return whether an operation gives the same result for the narrowed value as for the wide."""
    if variable != overflowed:
        return False
    if types[variable][1].kind == "f":
        return op.name in _ORDER_OPERATIONS  # inf is beyond every float32, as the wide value is
    if op.name != "convert_element_type":
        return False
    return np.dtype(op.params["new_dtype"]).kind in "iu"  # which keeps only low bits, as in a hash


def _describe_error(overflow: Overflow, mask: NumPyArray) -> str:
    array, name = overflow.array, f" {overflow.name!r}" if overflow.name else ""
    value = array.flat[mask.argmax()]
    with np.errstate(over="ignore"):
        narrowed = value.astype(overflow.dtype)
    remedy = _COPY_ARRAY if jax.enable_x64.value else _ENABLE_X64
    return (
        f"The {array.dtype} array{name} of shape {array.shape} holds {value}, which does not fit "
        f"in {overflow.dtype}, so JAX would use {narrowed}. {remedy}"
    )


def _find_variables(overflow: Overflow, values: DataValues, sources: list[int]) -> list[int]:
    """Return the variables that hold the narrowed array. JAX keeps no link to the wide one."""
    dtype = overflow.dtype
    with np.errstate(over="ignore"):
        narrowed = values.graph.add_loop_axes(overflow.array.astype(dtype))
    candidates = [v for v in sources if values.graph.types[v] == (overflow.array.shape, dtype)]
    pairs = ((variable, values.get_value(variable)) for variable in candidates)
    return [v for v, x in pairs if x is not None and np.array_equal(x, narrowed, equal_nan=True)]


def find_overflow_error(
    overflows: list[Overflow], values: DataValues, sources: list[int]
) -> str | None:
    """Describe the first overflow that can affect a result.

    Args:
        sources: the variables that hold the function's inputs and closed-over arrays, as far as it
            reads them.
    """
    for overflow in overflows:
        if overflow.array.ndim == 0 and not overflow.is_input:
            # It was passed to an operation, and JAX has merged it into a literal.
            return _describe_error(overflow, overflow.mask)
        for variable in _find_variables(overflow, values, sources):
            ignores = functools.partial(_is_exact_use, variable, values.graph.types)
            live = Liveness(values, [variable], ignores).get_live_mask(variable)
            if (invalid := overflow.mask & live.reshape(overflow.mask.shape)).any():
                return _describe_error(overflow, invalid)
    return None
