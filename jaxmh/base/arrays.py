"""Small array tools shared by every layer.

Inside the library every array of chains has the chain axis last, because XLA's CPU code
vectorises only the innermost axis. Users always see it first.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxmh.base.xla import put_quickly

PyTree = Any
Array = Any  # a NumPy or JAX array; see `namespace`


_NUMPY = (np.ndarray, np.generic)


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def inside_trace() -> bool:
    """Whether the caller runs under a JAX transformation, even with concrete arguments."""
    return get_opaque_trace_state() != _untraced()


@functools.cache
def _untraced() -> Any:
    with jax.core.eval_context():
        return get_opaque_trace_state()


def on_host(tree: PyTree) -> bool:
    """Whether every leaf is concrete and can be viewed by NumPy without a transfer."""
    leaves = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        return False
    devices: list[Any] = [sharding.device_set for sharding in {leaf.sharding for leaf in leaves}]
    return all(len(on) == 1 and next(iter(on)).platform == "cpu" for on in devices)


def namespace(*trees: PyTree) -> Any:
    """`jax.numpy` if any leaf is a JAX array, else NumPy.

    Each eager `jax.numpy` call compiles a program. Code that runs both in a trace and between
    compiled calls is written against this, and is handed NumPy views in the second case.
    """
    if len(trees) == 1 and isinstance(trees[0], _NUMPY):
        return np
    for leaf in jax.tree.leaves(trees):
        if not isinstance(leaf, _NUMPY) and isinstance(leaf, jax.Array):
            return jnp
    return np


def host_view(tree: PyTree) -> PyTree:
    """The tree with NumPy leaves where that is free, else unchanged."""
    return jax.tree.map(np.asarray, tree) if on_host(tree) else tree


def to_jax(tree: PyTree, like: PyTree = None) -> PyTree:
    """Hand NumPy leaves to JAX, on the one device that `like` is committed to if there is one."""
    first: Array = next(iter(jax.tree.leaves(like)), None)
    traced = inside_trace()
    committed = not traced and getattr(first, "committed", False) and len(first.devices()) == 1
    device = first.device if committed else jax.config.jax_default_device
    leaves, structure = jax.tree.flatten(tree)
    loose = [np.asarray(x) for x in leaves if not isinstance(x, jax.Array)]
    if traced or isinstance(device, str) or not jax.sharding.get_abstract_mesh().empty:
        moved = iter(jax.device_put(loose, device if committed else None))
    else:
        moved = iter(put_quickly(loose, device or jax.local_devices()[0], committed))
    return jax.tree.unflatten(
        structure, [x if isinstance(x, jax.Array) else next(moved) for x in leaves]
    )


def precise(array: Array) -> Array:
    """In float64 on the host, where that is nearly free. A JAX array keeps its type."""
    return array if isinstance(array, jax.Array) else np.asarray(array, np.float64)


def default_float() -> np.dtype[Any]:
    return np.dtype(jax.dtypes.canonicalize_dtype(float))


def is_real(array: Array) -> bool:
    return array.dtype == np.float32 or bool(jnp.issubdtype(array.dtype, jnp.floating))


def key_as_words(value: Any) -> Any:
    """The uint32 words of a typed JAX key. Anything else stays as it is."""
    typed = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(value) if typed else value


def chains_last(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.transpose(*range(1, x.ndim), 0) if x.ndim > 1 else x, tree)


def chains_first(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.transpose(-1, *range(x.ndim - 1)) if x.ndim > 1 else x, tree)


def add_chain_axis(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.expand_dims(jnp.asarray(leaf), -1), tree)


def drop_chain_axis(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.squeeze(leaf, -1), tree)


def each_chain(function: Callable[..., Any], *args: PyTree) -> PyTree:
    """Apply a function of one chain along the last axis of its arguments."""
    if jax.tree.leaves(args)[0].shape[-1] == 1:
        # Without vmap, a lone chain's `lax.cond` runs one branch only.
        return add_chain_axis(function(*drop_chain_axis(args)))
    return jax.vmap(function, in_axes=-1, out_axes=-1)(*args)


def map_chains_sequentially(function: Callable[..., Any], *args: PyTree) -> PyTree:
    """As `each_chain`, but in a loop, so that temporaries are those of a single chain."""
    outputs = jax.lax.map(lambda arguments: function(*arguments), chains_first(args))
    return chains_last(outputs)


def any_per_chain(masks: PyTree) -> Array:
    """Reduce boolean leaves to one flag for each chain."""
    flags = [mask.any(axis=tuple(range(mask.ndim - 1))) for mask in jax.tree.leaves(masks)]
    return jax.tree.reduce(operator.or_, flags)


def select(keep_new: Array, new: PyTree, old: PyTree) -> PyTree:
    """For each chain, the new leaves where `keep_new` is set and else the old."""
    where = namespace(keep_new, new, old).where
    return jax.tree.map(
        lambda a, b: where(keep_new.reshape(*[1] * (a.ndim - 1), -1), a, b), new, old
    )


def rows(array: Array, indices: Array) -> Array:
    """`array[indices]` for indices that are known to be valid."""
    return jnp.asarray(array).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def matmul(left: Array, right: Array) -> Array:
    """A product at full precision: a GPU's default TF32 would break a proposal's density."""
    if namespace(left, right) is np:
        return left @ right
    return jnp.matmul(left, right, precision="highest")
