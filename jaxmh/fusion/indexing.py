"""Reading and writing at places that are computed. None is ever outside its array."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from jaxmh.capture.program import Op, Type
from jaxmh.fusion.arrays import (
    SMALL,
    Indices,
    Values,
    Write,
    computed,
    for_each,
    in_memory,
    patched,
    spilled,
    stored,
)
from jaxmh.fusion.elementwise import applied, expression
from jaxmh.fusion.source import Index, Source, Unsupported, as_index, literal
from jaxmh.fusion.sums import Sum, reduced

_INT = np.dtype(np.int32)
_JOINS = {"scatter": None} | {f"scatter-{x}": x for x in ("add", "sub", "mul", "min", "max")}


def _clamped(source: Source, scalar: str, most: int) -> Index:
    if most == 0 or isinstance(as_index(scalar), int):
        return min(int(scalar), most) if most else 0
    return source.value(_INT, f"{scalar} < 0 ? 0 : {scalar} > {most} ? {most} : (int){scalar}", 2)


def _shifted(source: Source, index: Indices, starts: Sequence[Index]) -> Indices:
    return tuple(map(source.index, index, "+" * len(index), starts))


def _starts(x: Values, window: Sequence[int], starts: Sequence[Values]) -> list[Index]:
    room = (length - size for length, size in zip(x.shape, window, strict=True))
    return [_clamped(x.source, start(), most) for start, most in zip(starts, room, strict=True)]


def dynamic_slice(source: Source, op: Op, out: Type, x: Values, *starts: Values) -> Values:
    first = _starts(x, out[0], starts)
    return computed(source, out, lambda index: x(_shifted(source, index, first)), x.cheap)


def _written(
    x: Values, new: Values, place: Callable[[Indices], Index], join: str | None = None
) -> Values:
    """With each entry of `new` put at its flat place, or joined to what is there."""
    source, dtype = x.source, x.dtype
    if new.size <= SMALL and join is None:
        writes: list[Write] = [(place(i), new(i)) for i in np.ndindex(*new.shape)]
        return patched(x, writes)
    if new.size <= SMALL and join:
        for i in np.ndindex(*new.shape):
            at = place(i)
            old = x.at(max(at, 0) if isinstance(at, int) else _clamped(source, at, x.size - 1))
            x = patched(x, [(at, applied(source, join, dtype, old, new(i)))])
        return x
    if x.size <= SMALL and join == "add":  # as a sum, which a team can share

        def term(i: Indices, j: Indices) -> str:
            here = f"{place(j)} == {source.flat(i, x.shape)}"
            return source.value(dtype, f"{here} ? {new(j)} : {literal(0, dtype)}")

        sums = reduced(source, Sum(x.form, new.shape, term, "add"))
        return computed(source, x.form, lambda i: applied(source, "add", dtype, x(i), sums(i)))
    memory = spilled(x)

    def write(index: Indices) -> None:
        at, scalar = place(index), new(index)
        text = scalar if join is None else expression(join, dtype, f"{memory}[{at}]", scalar)
        source.emit(f"if ({at} >= 0) {memory}[{at}] = {text};", 4)

    for_each(source, new.shape, write)
    return in_memory(source, x.form, memory)


def dynamic_update_slice(
    source: Source, op: Op, out: Type, x: Values, new: Values, *starts: Values
) -> Values:
    first = _starts(x, new.shape, starts)
    return _written(x, new, lambda i: source.flat(_shifted(source, i, first), x.shape))


def _located(
    x: Values, indices: Values, numbers: Sequence[Any], index: Indices, shape: Sequence[int]
) -> tuple[Indices, str]:
    """Where in `x` an entry of what is gathered or scattered lies, and a test of whether its window
    did so before it was clamped. The dimension `numbers` of both have the same order."""
    source, (offsets, collapsed, mapped, batching, batches) = x.source, numbers
    batch = [entry for axis, entry in enumerate(index) if axis not in offsets]
    windowed = [axis for axis in range(len(x.shape)) if axis not in (*collapsed, *batching)]
    sizes = {axis: shape[own] for axis, own in zip(windowed, offsets, strict=True)}
    found = {axis: index[own] for axis, own in zip(windowed, offsets, strict=True)}
    found |= {axis: batch[own] for axis, own in zip(batching, batches, strict=True)}
    tests = []
    for number, axis in enumerate(mapped):
        start, most = indices((*batch, number)), x.shape[axis] - sizes.get(axis, 1)
        found[axis] = source.index(_clamped(source, start, most), "+", found.get(axis, 0))
        if not (start.isdigit() and int(start) <= most):
            tests.append(f"{start} >= 0 && {start} <= {most}")
    return tuple(found.get(axis, 0) for axis in range(len(x.shape))), " && ".join(tests)


def gather(source: Source, op: Op, out: Type, x: Values, indices: Values) -> Values:
    if not x.size:
        raise Unsupported("it gathers from an empty array")
    # Long rows are read side by side in one loop, which computes each entry once.
    repeats = np.prod(out[0]) > x.size and np.prod(op.params["slice_sizes"]) <= SMALL
    x = stored(x) if repeats else x

    def entry(index: Indices) -> str:
        place, inside = _located(x, indices, op.params["dimension_numbers"], index, out[0])
        if not inside or op.params["mode"] != GatherScatterMode.FILL_OR_DROP:
            return x(place)
        if not isinstance(out[1], np.dtype):
            return source.value(out[1], f"{inside} ? {x(place)} : ~0ull")
        filling = literal(op.params["fill_value"], out[1])
        return source.value(out[1], f"{inside} ? {x(place)} : {filling}")

    return computed(source, out, entry)


def scatter(source: Source, op: Op, out: Type, x: Values, indices: Values, new: Values) -> Values:
    if op.name == "scatter" and op.params["update_jaxpr"] is not None:
        raise Unsupported("it scatters with a function")

    def place(index: Indices) -> Index:
        found, inside = _located(x, indices, op.params["dimension_numbers"], index, new.shape)
        at = source.flat(found, x.shape)
        if not inside or op.params["mode"] == GatherScatterMode.CLIP:
            return at
        return source.value(_INT, f"{inside} ? {at} : -1")

    return _written(x, new, place, _JOINS[op.name])


RULES: dict[str, Callable[..., Any]] = dict.fromkeys(_JOINS, scatter) | {
    "dynamic_slice": dynamic_slice,
    "dynamic_update_slice": dynamic_update_slice,
    "gather": gather,
}
