"""CUDA C++ as it is written: its lines, its scopes, and a count of what it will execute."""

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

Index = int | str  # a number if it is known now, else an expression

_MOST_LINES = 40_000  # beyond which the compiler takes longer than XLA's does
_MOST_LOCAL_BYTES = 2**15  # the driver sets this aside for every thread that the card can hold

_TYPES = {
    "bool": "bool",
    "float32": "float",
    "float64": "double",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
    # Pairs of words, which are only moved about and taken apart.
    "complex64": "unsigned long long",
    "key<fry>": "unsigned long long",
}


class Unsupported(Exception):
    """Why a program cannot be one kernel."""


def c_type(dtype: Any) -> str:
    if (name := str(dtype) if dtype is None else dtype.name) not in _TYPES:
        raise Unsupported(f"it computes with {name}")
    return _TYPES[name]


def literal(value: Any, dtype: Any) -> str:
    if dtype.kind == "c":
        raise Unsupported("it computes with complex numbers")
    value = np.asarray(value).astype(dtype)
    if dtype.kind == "f" and not np.isfinite(value):
        bits = value.view(f"u{dtype.itemsize}")
        return f"reread<{c_type(dtype)}>({literal(bits, bits.dtype)})"
    if dtype.kind == "f":
        return f"({float(value)!r}{'f' * (dtype.itemsize == 4)})"
    if dtype == np.int32 and value >= 0:
        return str(int(value))
    return f"(({c_type(dtype)}){int(value) % 2**64}ull)"


def shuffled_as(dtype: Any) -> str:
    """Threads pass each other whole words."""
    return c_type(dtype if dtype.itemsize >= 4 else np.dtype(np.int32))


def as_index(scalar: str) -> Index:
    return int(scalar) if scalar.isdigit() else scalar


class Source:
    """A team of threads serves each chain. They share its long sums and repeat all the rest.

    Attributes:
        alone: the operations that each thread does, whatever the size of its team.
        shared: those that the team divides.
        joins: how often it then adds up its parts.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.alone = self.shared = self.joins = 0.0
        self.trips, self.sharing = 1.0, False
        self._scopes: list[dict[Hashable, Any]] = [{}]
        self._numbers, self._local_bytes = itertools.count(), 0

    def name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def emit(self, line: str, work: float = 0) -> None:
        if len(self.lines) > _MOST_LINES:
            raise Unsupported("its kernel would be too long")
        self.lines.append(line)
        self.shared += work * self.trips * self.sharing
        self.alone += work * self.trips * (not self.sharing)

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """What was made under this key in a scope that is still open, or else made now."""
        for scope in self._scopes:
            if key in scope:
                return scope[key]
        made = self._scopes[-1][key] = make()
        return made

    def variable(self, dtype: Any, text: str, work: float = 0) -> str:
        name = self.name("v")
        self.emit(f"{c_type(dtype)} {name} = {text};", work)
        return name

    def value(self, dtype: Any, text: str, work: float = 1) -> str:
        """Of an expression that reads nothing which changes."""
        return self.once((dtype, text), lambda: self.variable(dtype, text, work))

    def of_member(self, dtype: Any, scalar: str, member: Index) -> str:
        """As one member of the team has it."""
        passed = f"__shfl_sync(team, ({shuffled_as(dtype)}){scalar}, {member}, TEAM)"
        return self.variable(dtype, f"TEAM > 1 ? {passed} : {scalar}", 1)

    def array(self, dtype: Any, size: int) -> str:
        """In the thread's own memory, until the scope ends."""
        name = self.name("a")
        self.emit(f"{c_type(dtype)} {name}[{max(size, 1)}];")
        self._local_bytes += size * dtype.itemsize
        if self._local_bytes > _MOST_LOCAL_BYTES:
            raise Unsupported(f"a chain's arrays take over {_MOST_LOCAL_BYTES // 1024} KiB")
        return name

    @contextlib.contextmanager
    def block(self, head: str = "", trips: float = 1, shared: bool = False) -> Iterator[None]:
        outer = self.trips, self.sharing, self._local_bytes
        self.emit(head + " {")
        self._scopes.append({})
        self.trips, self.sharing = self.trips * trips, self.sharing or shared
        yield
        self._scopes.pop()
        self.trips, self.sharing, self._local_bytes = outer
        self.emit("}")

    @contextlib.contextmanager
    def loop(self, count: Index, shared: bool = False, trips: float | None = None) -> Iterator[str]:
        """A `shared` loop is divided among the team."""
        turn, (first, stride) = self.name("k"), ("member", "TEAM") if shared else (0, 1)
        head = f"for (int {turn} = {first}; {turn} < {count}; {turn} += {stride})"
        with self.block(head, int(count) if trips is None else trips, shared):
            yield turn

    def index(self, left: Index, operator: str, right: Index) -> Index:
        """Arithmetic on places in arrays, which are never negative."""
        if isinstance(left, int) and isinstance(right, int):
            results = {"+": int.__add__, "-": int.__sub__, "*": int.__mul__, "%": int.__mod__}
            return results.get(operator, int.__floordiv__)(left, right)
        if right == (0 if operator in "+-" else 1) and operator != "%":
            return left
        if left == 0 and operator == "+":
            return right
        return self.value(np.dtype(np.int32), f"{left} {operator} {right}", operator in "/%")

    def flat(self, index: tuple[Index, ...], shape: tuple[int, ...]) -> Index:
        place: Index = 0
        for entry, length in zip(index, shape, strict=True):
            place = self.index(self.index(place, "*", length), "+", entry if length > 1 else 0)
        return place

    def unflat(self, place: Index, shape: tuple[int, ...]) -> tuple[Index, ...]:
        index: list[Index] = []
        for axis, length in enumerate(shape):
            entry = self.index(place, "/", math.prod(shape[axis + 1 :])) if length > 1 else 0
            index.append(self.index(entry, "%", length) if math.prod(shape[:axis]) > 1 else entry)
        return tuple(index)
