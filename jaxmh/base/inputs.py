"""Turn what users give into clean arrays and numbers, or say what is wrong with it."""

import dataclasses
import numbers
from typing import Any

import jax
import numpy as np

from jaxmh.base.arrays import Array, PyTree, default_float, is_traced, namespace, on_host

_NUMBER = (numbers.Number, np.generic)


def is_array_literal(node: Any) -> bool:
    """A list of numbers stands for an array; a list of JAX arrays is a container."""
    if not isinstance(node, list | range) or len(node) == 0:
        return False
    if all(isinstance(item, _NUMBER) for item in node):
        return True
    if not all(isinstance(item, np.ndarray) or is_array_literal(item) for item in node):
        return False
    return len({np.shape(item) for item in node}) == 1


def get_overflow_mask(array: Array, dtype: Any) -> Array | None:
    """Return which elements of a NumPy array overflow a dtype of its kind, or None if none does."""
    if dtype == array.dtype or array.size == 0:
        return None
    limits: Any = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    if limits.min <= array.min() and array.max() <= limits.max:  # which needs no temporary array
        return None
    with np.errstate(over="ignore"):
        narrowed = array.astype(dtype)
    mask = np.isinf(narrowed) & np.isfinite(array) if dtype.kind == "f" else narrowed != array
    return np.asarray(mask) if mask.any() else None


def as_array(value: Any, name: str) -> Array:
    """A strongly typed array in a dtype JAX can hold: NumPy if it is on the host, else JAX."""
    if not on_host(value):
        array: Array = jax.numpy.asarray(value)
        return jax.lax.convert_element_type(array, array.dtype) if array.weak_type else array
    # JAX may adopt a NumPy buffer, which its owner could then change.
    array = np.array(value, copy=None if isinstance(value, jax.Array) else True)
    if array.dtype.kind not in "biuf":
        hint = "For a network, pass eqx.filter(network, eqx.is_array) and eqx.combine it again."
        if dataclasses.is_dataclass(value):
            hint = "Register a dataclass with jax.tree_util.register_dataclass, or use a dict."
        raise TypeError(
            f"{name} must hold real numbers or integers, but has a {type(value).__name__} of dtype "
            f"{array.dtype}. {hint if array.dtype.kind == 'O' else ''}".strip()
        )
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if (overflows := get_overflow_mask(array, dtype)) is not None:
        kind, example = "numbers" if dtype.kind == "f" else "integers", array[overflows][0]
        raise ValueError(f"{name} holds {kind} too large for {dtype}, such as {example}. {USE_X64}")
    return array.astype(dtype, copy=False)


def as_arrays(tree: PyTree, name: str) -> PyTree:
    """A pytree of arrays, with lists of numbers read as arrays."""
    tree = jax.tree.map(lambda leaf: as_array(leaf, name), tree, is_leaf=is_array_literal)
    if sum(leaf.size for leaf in jax.tree.leaves(tree)) == 0:
        raise ValueError(f"{name} is empty: it needs at least one chain and one number.")
    return tree


def as_positive(tree: PyTree, name: str) -> PyTree:
    """A pytree of floats, all positive and finite as far as that can be seen."""

    def check(leaf: Array) -> Array:
        leaf = leaf if leaf.dtype.kind == "f" else leaf.astype(default_float())
        xp = namespace(leaf)
        if not is_traced(leaf) and not xp.all(xp.isfinite(leaf) & (leaf > 0)):
            raise ValueError(f"{name} must be positive and finite, but got {leaf}.")
        return leaf

    return jax.tree.map(check, as_arrays(tree, name))


def as_count(value: Any, name: str, minimum: int = 1) -> int:
    """A whole number, which may be written as a float such as 1e4."""
    if type(value) is int and value >= minimum:
        return value
    if is_traced(value):
        raise TypeError(f"{name} sets a shape, so it cannot be traced: make it a static argument.")
    number = np.asarray(value)
    whole = number.ndim == 0 and number.dtype.kind in "iuf" and float(number).is_integer()
    if not whole or number < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, but got {value!r}.")
    return int(number)


def name_chains(mask: Array) -> str:
    """Name the chains that a mask picks out, for an error message."""
    chosen = np.flatnonzero(np.asarray(mask))
    names = ", ".join(str(index) for index in chosen[:8])
    more = f" and {len(chosen) - 8} more" if len(chosen) > 8 else ""
    return f"chain{'s' if len(chosen) > 1 else ''} {names}{more}"


USE_X64 = (
    'Use float64: call jax.config.update("jax_enable_x64", True) first and give 64-bit starts.'
)
