"""The interface of a back end: advance these chains by so many steps into this sink."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from jaxmh.base.arrays import Array, PyTree
from jaxmh.base.devices import Placement
from jaxmh.diagnostics.running import Statistics
from jaxmh.engine.loop import Job, Plan, Tile


class Draws(NamedTuple):
    """A sink that keeps the draws. A back end on the host may write them `into` given arrays."""

    into: PyTree = None


Sink = Draws | Statistics | None


class Choice(NamedTuple):
    """Which back end took the steps, "threads", "xla" or "fused", and why."""

    name: str
    reason: str


class Loop(Protocol):
    @property
    def plan(self) -> Plan: ...

    def __call__(
        self, job: Job, tile: Tile, step: Array, count: Any, sink: Sink = None
    ) -> tuple[Tile, Any]:
        """Make `count` draws after step number `step`. With the chains come their draws and notes,
        shaped (chains, draws, ...), or the `Sums` for the statistics, or None."""


class Backend(Protocol):
    @property
    def on_host(self) -> bool:
        """Whether it takes and gives NumPy arrays."""

    @property
    def placement(self) -> Placement | None: ...

    def loop(self, job: Job, tile: Tile, thin: int, count: int | None) -> Loop:
        """For jobs and chains of this form. It makes `count` draws, or as few as a batch of
        statistics asks; with None it makes any number, and keeps nothing."""

    def call[T](self, function: Callable[..., T], *args: PyTree, **static: Any) -> T:
        """`function(backend, *args, **static)`, where the chains are: in NumPy, or compiled."""

    def in_batches[T](
        self, count: int, size: int, plan: Plan, body: Callable[[Any, Any, T], T], carry: T
    ) -> T:
        """Inside `call`, cover `count` draws with calls of `body(first, length, carry)`."""
