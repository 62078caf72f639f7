"""A traced function without its data. Equal programs are one object, and share compilations."""

import collections
import functools
import hashlib
import re
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from jaxmh.base.space import Space
from jaxmh.capture.index_sites import IndexSite
from jaxmh.capture.settings import Settings

Variables = tuple[int, ...]
Type = tuple[tuple[int, ...], Any]  # a shape and a dtype

MANY = 16  # like operations that are worth doing as one


class Op(NamedTuple):
    """A JAX primitive or, where that is None, one of "scan", "while", "cond" and "sum".

    Attributes:
        kind: the primitive and its parameters in a form that can be compared.
        blocks: the bodies of a loop or a branch. They may read any variable around them.
        pinned: it has an effect, so it is never dropped or moved.
        settings: the JAX options under which the primitive is bound. They are part of `kind`.
        index_site: where the user indexes without `mode=`. It is not part of `kind`, so only that
            of a program which has not been interned is meaningful.
    """

    name: str
    primitive: Any
    params: dict[str, Any]
    kind: Hashable
    inputs: Variables
    outputs: Variables
    blocks: tuple["Block", ...] = ()
    pinned: bool = False
    settings: Settings | None = None
    index_site: IndexSite | None = None

    @property
    def reads(self) -> Variables:
        return self.inputs + tuple(v for block in self.blocks for v in block.reads)


class Block(NamedTuple):
    inputs: Variables
    ops: list[Op]
    outputs: Variables

    @property
    def reads(self) -> list[int]:
        """The variables that it takes from outside, in the order of their first use."""
        own = {*self.inputs, *(v for op in self.ops for v in op.outputs)}
        used = [*(v for op in self.ops for v in op.reads), *self.outputs]
        return [v for v in dict.fromkeys(used) if v not in own]

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()

    def pruned(self) -> "Block":
        """Without the operations that nothing needs."""
        needed, kept = set(self.outputs), []
        for op in reversed(self.ops):
            if op.pinned or not needed.isdisjoint(op.outputs):
                op = op._replace(blocks=tuple(b.pruned() for b in op.blocks)) if op.blocks else op
                needed.update(op.reads)
                kept.append(op)
        return Block(self.inputs, kept[::-1], self.outputs)


class Entry(NamedTuple):
    """One way to call a program, with the pytree structures of its arguments and its result."""

    block: Block
    arguments: Any
    result: Any


class Program:
    """Made by `intern`.

    Attributes:
        literals: the numbers that are part of the program.
        arrays: the variables that are given as arrays of data.
        scalars: those that are given in one vector of data for each dtype.
    """

    def __init__(
        self, entries: dict[str, Entry], types: list[Type], literals: dict[int, Any]
    ) -> None:
        self.entries, self.types = entries, types
        reads = dict.fromkeys(v for entry in entries.values() for v in entry.block.reads)
        self.literals = {v: literals[v] for v in reads if v in literals}
        self.arrays: list[int] = []
        by_dtype: dict[Any, list[int]] = collections.defaultdict(list)
        for variable in (v for v in reads if v not in literals):
            shape, dtype = types[variable]
            plain = shape == () and getattr(dtype, "kind", "") in tuple("biuf")
            (by_dtype[dtype] if plain else self.arrays).append(variable)
        self.scalars = list(by_dtype.values())
        self.key = self._key()

    @property
    def data(self) -> list[int]:
        return [*self.arrays, *(v for group in self.scalars for v in group)]

    def _key(self) -> Hashable:
        names: dict[int, Any] = {v: (x.dtype, x.tobytes()) for v, x in self.literals.items()}
        count = iter(range(2**62))

        def defined(variables: Iterable[int]) -> tuple[Type, ...]:
            names.update(zip(variables, count, strict=False))
            return tuple(self.types[v] for v in variables)

        def of_op(op: Op) -> Hashable:
            inputs = tuple(names[v] for v in op.inputs)
            return op.kind, inputs, tuple(map(of_block, op.blocks)), defined(op.outputs)

        def of_block(block: Block) -> Hashable:
            inputs, ops = defined(block.inputs), tuple(map(of_op, block.ops))
            return inputs, ops, tuple(names[v] for v in block.outputs)

        data = defined(self.data)
        return data, *((name, of_block(e.block), *e[1:]) for name, e in self.entries.items())

    @functools.cached_property
    def signature(self) -> tuple[Space, Space]:
        """The forms of the arguments and of the result."""

        def space(structure: Any, variables: Variables) -> Space:
            types = [self.types[v] for v in variables]
            return Space(structure, tuple(x[0] for x in types), tuple(x[1] for x in types))

        block, arguments, result = self.entries["value"]
        return space(arguments, block.inputs), space(result, block.outputs)

    @functools.cached_property
    def digest(self) -> str:
        """The same in every process that traces this function with this JAX."""
        return hashlib.sha256(re.sub(r" at 0x\w+", "", repr(self.key)).encode()).hexdigest()

    def _walk(self) -> Iterator[Op]:
        return (op for entry in self.entries.values() for op in entry.block.walk())

    @functools.cached_property
    def length(self) -> int:
        return sum(1 for _ in self._walk())

    @functools.cached_property
    def calls_python(self) -> bool:
        return any(op.name in ("pure_callback", "io_callback") for op in self._walk())

    @functools.cached_property
    def has_while(self) -> bool:
        return any(op.name == "while" for op in self._walk())

    def __repr__(self) -> str:
        return f"Program({self.digest[:8]})"


_programs: weakref.WeakValueDictionary[Hashable, Program] = weakref.WeakValueDictionary()


def intern(program: Program) -> Program:
    """The first equal program that is still in use. Its data comes in the same order."""
    return _programs.setdefault(program.key, program)
