"""Operations that only move entries about, to places that are known in advance."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxmh.capture.program import Op, Type
from jaxmh.fusion.arrays import SMALL, Flat, Indices, Slot, Values, computed, copy
from jaxmh.fusion.source import Index, Source, literal

_BOOL, _INT = np.dtype(bool), np.dtype(np.int32)


def _view(x: Values, out: Type, where: Callable[[Indices], Any]) -> Values:
    return computed(x.source, out, lambda index: x(where(index)), x.cheap)


def with_entry(index: Indices, axis: int, entry: Index) -> Indices:
    return (*index[:axis], entry, *index[axis + 1 :])


def broadcast_in_dim(source: Source, op: Op, out: Type, x: Values) -> Values:
    if x.size == np.prod(out[0]):
        return reshaped(x, out)
    return _view(x, out, lambda i: [i[axis] for axis in op.params["broadcast_dimensions"]])


def transpose(source: Source, op: Op, out: Type, x: Values) -> Values:
    moved = [axis for axis in op.params["permutation"] if x.shape[axis] > 1]
    if moved == sorted(moved):
        return reshaped(x, out)
    return _view(x, out, lambda i: [i[axis] for axis in np.argsort(op.params["permutation"])])


def reshaped(x: Values, out: Type) -> Values:
    if isinstance(x, Flat):
        return x.changed(out)
    if [n for n in x.shape if n > 1] != [n for n in out[0] if n > 1]:
        return _view(x, out, lambda i: x.source.unflat(x.source.flat(i, out[0]), x.shape))

    def same(index: Indices) -> Indices:
        entries = (entry for entry, length in zip(index, out[0], strict=True) if length > 1)
        return tuple(next(entries) if length > 1 else 0 for length in x.shape)

    return _view(x, out, same)


def reshape(source: Source, op: Op, out: Type, x: Values) -> Values:
    if op.name == "reshape" and (order := op.params["dimensions"]):
        form = tuple(x.shape[axis] for axis in order), x.dtype
        x = transpose(source, op._replace(params={"permutation": order}), form, x)
    return reshaped(x, out)


def sliced(source: Source, op: Op, out: Type, x: Values) -> Values:
    starts = op.params["start_indices"]
    steps = list(zip(op.params["strides"] or [1] * len(starts), starts, strict=True))

    def where(index: Indices) -> list[Index]:
        pairs = zip(index, steps, strict=True)
        return [source.index(source.index(i, "*", int(by)), "+", int(at)) for i, (by, at) in pairs]

    return _view(x, out, where)


def rev(source: Source, op: Op, out: Type, x: Values) -> Values:
    def where(index: Indices) -> Indices:
        for axis in op.params["dimensions"]:
            index = with_entry(index, axis, source.index(x.shape[axis] - 1, "-", index[axis]))
        return index

    return _view(x, out, where)


def tile(source: Source, op: Op, out: Type, x: Values) -> Values:
    return _view(x, out, lambda i: map(source.index, i, "%" * len(i), x.shape))


def iota(source: Source, op: Op, out: Type) -> Values:
    def entry(index: Indices) -> str:
        place = index[op.params["dimension"]]
        return literal(place, out[1]) if isinstance(place, int) else source.value(out[1], place, 0)

    return computed(source, out, entry, cheap=True)


def row(x: Values, axis: int, place: Index) -> Values:
    form = x.shape[:axis] + x.shape[axis + 1 :], x.dtype
    return _view(x, form, lambda i: (*i[:axis], place, *i[axis:]))


def unstack(source: Source, op: Op, out: Type, x: Values) -> list[Values]:
    return [row(x, op.params["axis"], place) for place in range(len(op.outputs))]


def split(source: Source, op: Op, out: Type, x: Values) -> list[Values]:
    axis, sizes = op.params["axis"], list(map(int, op.params["sizes"]))

    def piece(first: int, size: int) -> Values:
        form = (*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype
        return _view(x, form, lambda i: with_entry(i, axis, source.index(i[axis], "+", first)))

    return list(map(piece, itertools.accumulate(sizes, initial=0), sizes))


def _within(source: Source, place: Index, length: int, gap: int = 1) -> tuple[Any, Index]:
    """Whether `place` is one of `length` places that lie `gap` apart from zero, and if so which."""
    if isinstance(place, int):
        return 0 <= place < length * gap and place % gap == 0, place // gap
    on_one = f" && {place} % {gap} == 0" * (gap > 1)
    inside = source.value(_BOOL, f"{place} >= 0 && {place} < {length * gap}{on_one}")
    return inside, source.value(_INT, f"{inside} ? {place} / {gap} : 0")


def concatenate(source: Source, op: Op, out: Type, *parts: Values) -> Values:
    axis = op.params["axis" if op.name == "stack" else "dimension"]
    if op.name == "stack":
        parts = tuple(reshaped(x, ((*x.shape[:axis], 1, *x.shape[axis:]), x.dtype)) for x in parts)
    firsts = itertools.accumulate((x.shape[axis] for x in parts), initial=0)
    placed = [(first, x) for first, x in zip(firsts, parts, strict=False) if x.size]
    # Read at a computed place, every part would be evaluated.
    if out[0][axis] > SMALL and sum(1 + 2 * (not x.cheap) for x in parts) > 6:
        slot = Slot(source, out)

        def target(first: int, index: Indices) -> str:
            return slot.entry(with_entry(index, axis, source.index(index[axis], "+", first)))

        for first, x in placed:
            copy(x, functools.partial(target, first))
        return slot.read()

    def entry(index: Indices) -> str:
        chosen = ""
        for first, x in placed:
            inside, place = _within(source, source.index(index[axis], "-", first), x.shape[axis])
            if inside:
                own = x(with_entry(index, axis, place))
                chosen = source.value(out[1], f"{inside} ? {own} : {chosen}") if chosen else own
        return chosen

    return computed(source, out, entry, all(x.cheap for x in parts))


def pad(source: Source, op: Op, out: Type, x: Values, padding: Values) -> Values:
    def entry(index: Indices) -> str:
        axes = zip(index, x.shape, op.params["padding_config"], strict=True)
        found = [
            _within(source, source.index(i, "-", int(low)), n, int(between) + 1)
            for i, n, (low, _, between) in axes
        ]
        if not x.size or not all(inside for inside, _ in found):
            return padding()
        own = x([place for _, place in found])
        tests = " && ".join(inside for inside, _ in found if isinstance(inside, str))
        return source.value(out[1], f"{tests} ? {own} : {padding()}") if tests else own

    return computed(source, out, entry, x.cheap)


RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": broadcast_in_dim,
    "concatenate": concatenate,
    "iota": iota,
    "pad": pad,
    "reshape": reshape,
    "rev": rev,
    "slice": sliced,
    "split": split,
    "squeeze": reshape,
    "stack": concatenate,
    "tile": tile,
    "transpose": transpose,
    "unstack": unstack,
}
