"""How the host steers long work: where steps are taken, and who hears of them."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxmh.base.devices import Placement


class DeadlineExceededError(Exception):
    """The time that `max_seconds` allows for the current stage has passed."""


class LoopState(NamedTuple):
    """Of a loop on the host: its sizes, the turns that are `done`, and the leaves of its carry."""

    outline: list[Any]
    done: int
    leaves: list[Any]


class Supervisor:
    """Chains that have one are tuned by a loop on the host, which every process runs alike.

    Attributes:
        placement: the devices that take their steps, or None for threads on this CPU.
        record: what their draws will keep, captured; None for positions.
        backend: the one that was asked for.
    """

    def __init__(
        self, placement: Placement | None = None, record: Any = None, backend: str = "auto"
    ) -> None:
        self.placement, self.record, self.backend = placement, record, backend

    def is_late(self) -> bool:
        """Whether the deadline of the current stage has passed."""
        return False

    def check_deadline(self) -> None:
        """Raise `DeadlineExceededError` if the deadline of the current stage has passed."""
        if self.is_late():
            raise DeadlineExceededError

    def reserve_steps(self, step_count: int) -> int:
        """Return how many of `step_count` steps to take before the deadline is checked again."""
        return step_count

    def split_steps(
        self, step_count: int, max_length: int = sys.maxsize
    ) -> Iterator[tuple[int, int]]:
        """Yield the offset and length of each chunk of steps, and check the deadline between."""
        offset = 0
        while offset < step_count:
            if offset:
                self.report_steps(offset)
                self.check_deadline()
            length = self.reserve_steps(min(step_count - offset, max_length))
            yield offset, length
            offset += length

    def report_evaluations(self, count: int) -> None:
        """Show that the log density was evaluated at `count` more points, outside any chain."""

    def start_phase(self, name: str, step_count: int) -> None:
        """Begin to show the progress of steps that do not go through `repeat`."""

    def report_steps(self, count: int) -> None:
        """Show that `count` steps of the current phase, or turn of `repeat`, are complete."""

    def repeat[Carry](
        self,
        count: int,
        steps: int,
        body: Callable[[int, Carry], Carry],
        carry: Carry,
        acceptance: Callable[[int, Carry], float],
        optional: bool = False,
    ) -> Carry:
        """A loop that takes `steps` steps in all. Its carry is a pytree of NumPy arrays.

        `acceptance` reads the rate from a turn's index and result, for display. Past the deadline
        an `optional` loop ends early, and any other raises `DeadlineExceededError`.
        """
        for index in range(count):
            carry = body(index, carry)
        return carry
