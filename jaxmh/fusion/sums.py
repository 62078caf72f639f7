"""Reductions and products. A long one is a loop, which a team of threads shares."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmh.capture.program import Op, Type
from jaxmh.fusion.arrays import SMALL, Indices, Values, computed, for_each, in_registers, stored
from jaxmh.fusion.elementwise import applied, converted, expression
from jaxmh.fusion.source import Index, Source, literal, shuffled_as
from jaxmh.fusion.views import with_entry

Term = Callable[[Indices, Indices], str]

_RUN = 2048  # terms that are added in a row; more would gather rounding errors
_JOINS = {"reduce_sum": "add", "reduce_prod": "mul", "reduce_max": "max", "reduce_min": "min"}
_JOINS |= {"reduce_and": "and", "reduce_or": "or", "reduce_xor": "xor"}


def _neutral(join: str, dtype: Any) -> str:
    if join not in ("max", "min") or dtype.kind == "b":
        return literal({"mul": 1, "and": -1, "min": 1}.get(join, 0), dtype)
    ends = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return literal(ends[join == "min"], dtype)


class Sum(NamedTuple):
    """Entry i of the result joins `term(i, j)` for all indices j of the shape `over`."""

    out: Type
    over: Sequence[int]
    term: Term
    join: str

    @property
    def takes_one_pass(self) -> bool:
        """Over many terms, with all its totals in registers."""
        return math.prod(self.out[0]) <= SMALL < math.prod(self.over)


def _looped(source: Source, length: int, wanted: list[tuple[Sum, Indices]]) -> list[str]:
    """These entries of sums whose longest axes have this length, in one pass."""
    shared, kinds = not source.sharing, [(own.join, own.out[1]) for own, _ in wanted]

    def zeros() -> list[str]:
        return [source.variable(dtype, _neutral(join, dtype)) for join, dtype in kinds]

    def add(kind: tuple[str, Any], total: str, scalar: str) -> None:
        source.emit(f"{total} = {expression(*kind, total, scalar)};", 1)

    def add_all(totals: list[str], scalars: Sequence[str]) -> None:
        for each in zip(kinds, totals, scalars, strict=True):
            add(*each)

    def add_terms(own: Sum, totals: dict[Indices, str], place: Index) -> None:
        def body(j: Indices) -> None:
            for i, total in totals.items():
                add((own.join, own.out[1]), total, own.term(i, with_entry(j, axis, place)))

        axis = int(np.argmax(own.over))
        for_each(source, [*own.over[:axis], 1, *own.over[axis + 1 :]], body)

    def run(totals: list[str], first: Index, count: int) -> None:
        with source.loop(count, shared) as turn:
            pairs = zip(wanted, totals, strict=True)
            for own, group in itertools.groupby(pairs, key=lambda pair: pair[0][0]):
                add_terms(own, {i: x for (_, i), x in group}, source.index(turn, "+", first))

    totals, (runs, rest) = zeros(), divmod(length, _RUN)
    if rest:
        run(totals, runs * _RUN, rest)
    if runs:
        with source.loop(runs) as number:
            parts = zeros()
            run(parts, source.index(number, "*", _RUN), _RUN)
            add_all(totals, parts)
    if not shared:
        return totals
    source.joins += source.trips * len(totals)
    typed = [(dtype, total) for (_, dtype), total in zip(kinds, totals, strict=True)]
    with source.block("for (int gap = TEAM / 2; gap > 0; gap /= 2)", trips=0):
        passed = "__shfl_xor_sync(team, ({}){}, gap)".format
        add_all(totals, [source.variable(t, passed(shuffled_as(t), x)) for t, x in typed])
    # All take one member's total, since a team that rounded apart would branch apart.
    return [source.of_member(dtype, total, 0) for dtype, total in typed]


def in_few_passes(source: Source, sums: dict[int, Sum]) -> dict[int, Values]:
    """Sums of one length share a loop, so what their terms have in common is computed once, as
    for a density and each part of its gradient."""
    passes: dict[tuple[int, int], list[int]] = collections.defaultdict(list)
    counts: collections.Counter[int] = collections.Counter()
    for key, own in sums.items():
        length = max(own.over)
        passes[length, counts[length] // SMALL].append(key)  # lest the totals leave the registers
        counts[length] += math.prod(own.out[0])
    made: dict[int, Values] = {}
    for (length, _), keys in passes.items():
        wanted = [(sums[key], i) for key in keys for i in np.ndindex(*sums[key].out[0])]
        totals = iter(_looped(source, length, wanted))
        for key in keys:
            own_totals = list(itertools.islice(totals, math.prod(sums[key].out[0])))
            made[key] = in_registers(source, sums[key].out, own_totals)
    return made


def reduced(source: Source, own: Sum) -> Values:
    if own.takes_one_pass:
        return in_few_passes(source, {0: own})[0]
    if math.prod(own.over) > SMALL:
        return stored(
            Values(source, own.out, lambda i: _looped(source, max(own.over), [(own, i)])[0])
        )

    def entry(i: Indices) -> str:
        terms = [own.term(i, j) for j in np.ndindex(*own.over)] or [_neutral(own.join, own.out[1])]
        return functools.reduce(functools.partial(applied, source, own.join, own.out[1]), terms)

    return computed(source, own.out, entry)


def reduce_axes(source: Source, op: Op, out: Type, x: Values) -> Sum:
    axes = list(op.params["axes"])
    order = np.argsort([axis for axis in range(len(x.shape)) if axis not in axes] + axes)

    def term(i: Indices, j: Indices) -> str:
        return x([(*i, *j)[axis] for axis in order])

    return Sum(out, [x.shape[axis] for axis in axes], term, _JOINS[op.name])


def dot_general(source: Source, op: Op, out: Type, *factors: Values) -> Sum:
    summed, batched = op.params["dimension_numbers"]
    over, batches = [factors[0].shape[axis] for axis in summed[0]], len(batched[0])
    free = [
        [axis for axis in range(len(x.shape)) if axis not in (*own, *batch)]
        for x, own, batch in zip(factors, summed, batched, strict=True)
    ]
    orders = [np.argsort([*a, *b, *c]) for a, b, c in zip(batched, free, summed, strict=True)]
    if (size := math.prod(out[0])) > SMALL:  # a factor's entries may be read for each of these
        factors = tuple(stored(x) if x.size < size * math.prod(over) else x for x in factors)

    def term(i: Indices, j: Indices) -> str:
        middle = batches + len(free[0])
        indices = (*i[:middle], *j), (*i[:batches], *i[middle:], *j)
        scalars = (
            converted(source, x([index[axis] for axis in order]), x.dtype, out[1])
            for x, index, order in zip(factors, indices, orders, strict=True)
        )
        return source.value(out[1], expression("mul", out[1], *scalars), 0)

    return Sum(out, over, term, "add")


def signed_sum(source: Source, op: Op, out: Type, *terms: Values) -> Values:
    def entry(index: Indices) -> str:
        signed = zip(op.params["signs"], terms, strict=True)
        text = "".join(f" {'+' if sign > 0 else '-'} {x(index)}" for sign, x in signed)
        return source.value(out[1], text, len(terms))

    return computed(source, out, entry)


RULES: dict[str, Callable[..., Any]] = {"dot_general": dot_general, "sum": signed_sum}
RULES |= dict.fromkeys(_JOINS, reduce_axes)
