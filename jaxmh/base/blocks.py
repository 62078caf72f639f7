"""Address a part of a position: a path holds, for each level, one key or a tuple of keys."""

from typing import Any

from jaxmh.base.arrays import PyTree

Path = tuple[Any, ...]


def _child(tree: PyTree, key: Any) -> PyTree:
    if hasattr(tree, "_fields") and key in tree._fields:
        return getattr(tree, key)
    if isinstance(tree, dict | list | tuple):
        try:
            return tree[key]
        except (KeyError, IndexError, TypeError):
            pass
    have = f"the keys {list(tree)}" if isinstance(tree, dict) else f"type {type(tree).__name__}"
    raise ValueError(
        f"The position has no block {key!r}: it has {have}. A block is a key of a dict, or a "
        "field or index of a tuple or list."
    )


def _with_child(tree: PyTree, key: Any, child: PyTree) -> PyTree:
    if hasattr(tree, "_fields"):
        return tree._replace(**{key if isinstance(key, str) else tree._fields[key]: child})
    copy = tree.copy() if isinstance(tree, dict) else list(tree)
    copy[key] = child
    return tuple(copy) if isinstance(tree, tuple) else copy


def pick(tree: PyTree, path: Path) -> PyTree:
    """One key gives its value, and several give a dict."""
    for keys in path:
        tree = {k: _child(tree, k) for k in keys} if isinstance(keys, tuple) else _child(tree, keys)
    return tree


def put(tree: PyTree, path: Path, part: PyTree) -> PyTree:
    """The tree with `pick(tree, path)` replaced."""
    if not path:
        return part
    keys, part = path[0], put(pick(tree, path[:1]), path[1:], part)
    for key, child in part.items() if isinstance(keys, tuple) else [(keys, part)]:
        tree = _with_child(tree, key, child)
    return tree
