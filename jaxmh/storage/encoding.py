"""Pytrees as named arrays and JSON, and back, without pickle."""

import collections
from typing import Any

import jax

from jaxmh.base.arrays import Array, PyTree
from jaxmh.base.devices import fetch
from jaxmh.base.space import Space
from jaxmh.capture.function import is_function
from jaxmh.diagnostics.angles import Angles
from jaxmh.diagnostics.running import Statistics
from jaxmh.diagnostics.sums import Total

Named = dict[str, Array]


def named(stem: str, tree: PyTree) -> Named:
    """Users' functions, and the data inside them, are left out."""
    found = jax.tree.leaves_with_path(tree, is_function)
    return {stem + jax.tree_util.keystr(at): fetch(x) for at, x in found if not is_function(x)}


def filled(stem: str, template: PyTree, arrays: Named) -> PyTree:
    """Undo `named`. A None in the template may become an array."""

    def fill(path: Any, leaf: Any) -> Any:
        name = stem + jax.tree_util.keystr(path)
        return arrays.get(name, leaf) if leaf is None or is_function(leaf) else arrays[name]

    return jax.tree.map_with_path(fill, template, is_leaf=lambda x: x is None or is_function(x))


def outline(tree: PyTree) -> Any:
    """Structure, shapes and dtypes as JSON. A container of the user's own becomes a dict."""
    if tree is None:
        return None
    if jax.tree_util.all_leaves([tree]):
        return {"dtype": tree.dtype.name, "shape": list(tree.shape)}
    children = jax.tree.leaves_with_path(tree, lambda child: child is not tree)
    if type(tree) in (list, tuple):
        return {type(tree).__name__: [outline(child) for _, child in children]}
    return {"dict": [[jax.tree_util.keystr(at, simple=True), outline(x)] for at, x in children]}


def _example(outlined: Any) -> PyTree:
    match outlined:
        case {"dtype": dtype, "shape": shape}:
            return jax.ShapeDtypeStruct(shape, jax.numpy.dtype(dtype))
        case {"list": children}:
            return list(map(_example, children))
        case {"tuple": children}:
            return tuple(map(_example, children))
        case {"dict": pairs}:
            keys = [key for key, _ in pairs]
            kind = dict if keys == sorted(keys) else collections.OrderedDict
            return kind((key, _example(child)) for key, child in pairs)
    return None


def space_from(outlined: Any) -> Space:
    return Space.of(_example(outlined))


def statistics_from(
    arrays: Named, space: Space, num_chains: int, superchains: int | None
) -> Statistics:
    blank = Statistics(covariance="statistics.products.high" in arrays).replace(
        superchains=superchains
    )
    counts = Total(0, 0) if "statistics.bins" in arrays else None
    angles = Angles(0, 0) if "statistics.angles.low" in arrays else None
    blank = blank.bind(space, num_chains).replace(counts=counts, angles=angles)
    return filled("statistics", blank, arrays)
