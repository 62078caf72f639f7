"""An array of one chain is a function from an index to a scalar of the source.

A small one is computed at once, and lives in registers. A large one is computed where it is read,
so that terms over data are never stored.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxmh.capture.program import Type
from jaxmh.fusion.source import Index, Source, c_type, literal

Indices = tuple[Index, ...]
Write = tuple[Index, str]  # a flat place, or -1 for none, and a scalar

SMALL = 32  # entries
STORED = 1024  # entries that are better kept in a thread's memory than computed twice
_FEW = 8  # registers among which a chain of selections is quicker than memory


class Values:
    """Each entry is computed once in a scope.

    Attributes:
        cheap: an entry costs no more than a load.
    """

    def __init__(
        self, source: Source, form: Type, entry: Callable[[Indices], str], cheap: bool = False
    ) -> None:
        self.source, (self.shape, self.dtype) = source, form
        self.form, self.size, self.cheap, self._entry = form, math.prod(form[0]), cheap, entry

    def __call__(self, index: Sequence[Index] = ()) -> str:
        own = tuple(0 if n == 1 else i for i, n in zip(index, self.shape, strict=False))
        return self.source.once((self, own), functools.partial(self._entry, own))

    def at(self, place: Index) -> str:
        return self(self.source.unflat(place, self.shape))


class Flat(Values):
    """Addressed by flat places, with some `writes` laid over it that are not yet made.

    Attributes:
        home: the name of the memory that it reads, if that is a `Slot`'s.
    """

    def __init__(
        self,
        source: Source,
        form: Type,
        load: Callable[[Index], str],
        home: str | None = None,
        writes: Sequence[Write] = (),
        cheap: bool = True,
    ) -> None:
        super().__init__(source, form, lambda i: self.at(source.flat(i, form[0])), cheap)
        self.load, self.home, self.writes = load, home, writes

    def at(self, place: Index) -> str:
        scalar = self.source.once((self.load, place), lambda: self.load(place))
        for written, new in self.writes:
            if isinstance(written, int) and isinstance(place, int):
                scalar = new if written == place else scalar
            else:
                scalar = self.source.value(self.dtype, f"{written} == {place} ? {new} : {scalar}")
        return scalar

    def changed(self, form: Type, writes: Sequence[Write] = ()) -> "Flat":
        return Flat(self.source, form, self.load, self.home, [*self.writes, *writes], self.cheap)


def in_memory(source: Source, form: Type, pointer: str, home: str | None = None) -> Flat:
    return Flat(source, form, lambda at: source.variable(form[1], f"{pointer}[{at}]", 1), home)


def in_registers(source: Source, form: Type, scalars: Sequence[str]) -> Flat:
    """Registers have no addresses, so a place that is computed reads a copy, declared here."""
    line, dtype = len(source.lines), form[1]
    source.emit("")

    def load(place: Index) -> str:
        if isinstance(place, int) or len(set(scalars)) == 1:
            return scalars[place if isinstance(place, int) else 0]
        if len(scalars) <= _FEW:
            choices = "".join(f"{place} == {n} ? {x} : " for n, x in enumerate(scalars[:-1]))
            return source.value(dtype, choices + scalars[-1], len(scalars))
        entries = ", ".join(f"({c_type(dtype)}){x}" for x in scalars)
        source.lines[line] = f"const {c_type(dtype)} r{line}[] = {{{entries}}};"
        return source.value(dtype, f"r{line}[{place}]")

    return Flat(source, form, load)


def computed(
    source: Source, form: Type, entry: Callable[[Indices], str], cheap: bool = False
) -> Values:
    c_type(form[1])
    if math.prod(form[0]) > SMALL:
        return Values(source, form, entry, cheap)
    return in_registers(source, form, [entry(index) for index in np.ndindex(*form[0])])


def constant(source: Source, value: Any) -> Values:
    form = value.shape, value.dtype
    return computed(source, form, lambda index: literal(value[index], value.dtype))


def for_each(
    source: Source, shape: Sequence[int], body: Callable[[Indices], None], shared: bool = False
) -> None:
    """Loop over the longest axes until few entries are left. The first loop may be `shared`."""
    if math.prod(shape) <= SMALL:
        for index in np.ndindex(*shape):
            body(index)
        return
    axis = int(np.argmax(shape))
    with source.loop(shape[axis], shared) as turn:
        rest = [*shape[:axis], 1, *shape[axis + 1 :]]
        for_each(source, rest, lambda i: body((*i[:axis], turn, *i[axis + 1 :])))


def copy(values: Values, target: Callable[[Indices], str]) -> None:
    source = values.source
    for_each(source, values.shape, lambda i: source.emit(f"{target(i)} = {values(i)};", 1))


def spilled(values: Values) -> str:
    """The name of a copy in the thread's memory."""
    source, name = values.source, values.source.array(values.dtype, values.size)
    copy(values, lambda index: f"{name}[{source.flat(index, values.shape)}]")
    return name


def stored(values: Values) -> Values:
    """Computed now, if it is costly and there is room."""
    if values.cheap or values.size > STORED:
        return values
    return in_memory(values.source, values.form, spilled(values))


def patched(values: Values, writes: Sequence[Write]) -> Values:
    source, form = values.source, values.form
    if not isinstance(values, Flat):
        values = Flat(source, form, values.at, cheap=values.cheap)
    elif len(values.writes) > SMALL:
        values = in_memory(source, form, spilled(values))
    changed = values.changed(form, writes)
    return changed if changed.size > SMALL else computed(source, form, changed)


class Slot:
    """An array that a loop carries, or that a branch fills."""

    def __init__(self, source: Source, form: Type) -> None:
        self.source, self.form, size = source, form, math.prod(form[0])
        self.memory = source.array(form[1], size) if size > SMALL else None
        self._registers = [source.variable(form[1], "0") for _ in range(size * (size <= SMALL))]

    @classmethod
    def holding(cls, values: Values) -> "Slot":
        slot = cls(values.source, values.form)
        copy(values, slot.entry)
        return slot

    def entry(self, index: Indices) -> str:
        place = self.source.flat(index, self.form[0])
        return f"{self.memory}[{place}]" if self.memory else self._registers[int(place)]

    def read(self) -> Values:
        """Valid until the slot is next assigned."""
        source, form = self.source, self.form
        if self.memory:
            return in_memory(source, form, self.memory, self.memory)
        return in_registers(source, form, [source.variable(form[1], x) for x in self._registers])


def assign(slots: Sequence[Slot], arrays: Sequence[Values]) -> None:
    """All at once, as the last thing in a scope. A few changed entries are written in place."""
    copies: list[tuple[Slot, Values]] = []
    writes = []
    for slot, values in zip(slots, arrays, strict=True):
        if slot.memory and isinstance(values, Flat) and values.home == slot.memory:
            writes += [(slot, *write) for write in values.writes]
        elif slot.memory:
            copies.append((slot, in_memory(slot.source, slot.form, spilled(values))))
        else:
            copies.append((slot, computed(slot.source, slot.form, values)))
    for slot, values in copies:
        copy(values, slot.entry)
    for slot, place, scalar in writes:
        slot.source.emit(f"if ({place} >= 0) {slot.memory}[{place}] = {scalar};", 2)
