"""What watches over `sample`: it shows progress, and keeps what a checkpoint must hold.

The state is saved as it stood after the last stage. A stage is a fixed sequence of loops, so its
progress is saved as a journal of their carries, and resumed by running it with those filled in.
"""

import collections
import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmh.auto.deadline import Deadline
from jaxmh.auto.progress import Progress
from jaxmh.auto.request import Request
from jaxmh.auto.saving import Saver
from jaxmh.auto.state import SamplingState
from jaxmh.base.devices import Placement, from_each
from jaxmh.engine.supervisor import DeadlineExceededError, LoopState, Supervisor


class _Phase(NamedTuple):
    """The progress of a loop of steps. `acceptance` is the latest rate, if one is known."""

    name: str
    total: int
    completed: int = 0
    acceptance: float | None = None


def _plain[Carry](carry: Carry) -> Carry:
    """In the layout that a checkpoint gives back, on which NumPy's rounding depends."""
    return jax.tree.map(lambda leaf: np.asarray(leaf, order="C"), carry)


class Monitor(Supervisor):
    """The supervisor of `sample`.

    Attributes:
        state: the latest, or None before the starts are found.
    """

    def __init__(
        self,
        request: Request,
        placement: Placement | None,
        progress: Progress,
        saver: Saver | None,
        began: float,
    ):
        super().__init__(placement, request.record, request.options.backend)
        draw_size = request.recorded.size if request.statistics is None else 0
        self.deadline = Deadline(began, request.options.max_seconds, draw_size)
        self._evaluation_count = 0
        self._phase = _Phase("warm-up", 0)
        self._progress, self._saver, self._loops = progress, saver, 0
        self._journal: list[LoopState] = []
        self.state: Any = None
        self.state, saved = saver.open(self) if saver else (None, [])
        self._saved = collections.deque(saved)

    def verify_starts(self) -> bool:
        """Raise `ValueError` if a resumed run cannot stand for this call's starts.

        Returns False if the deadline came first. The checkpoint is then left as it is.
        """
        if self._saver is None:
            return True
        unjournaled = copy.copy(self)
        unjournaled._saver, unjournaled._saved = None, collections.deque()
        try:
            self._saver.require_covered_starts(self.state, unjournaled)
        except DeadlineExceededError:
            self._saver = None
            return False
        return True

    def is_late(self) -> bool:
        """Whether the deadline of the current stage has passed in any process."""
        if not self.deadline.is_set:
            return False
        return bool(from_each(self.placement, self.deadline.is_exceeded()).any())

    def reserve_steps(self, step_count: int) -> int:
        return self.deadline.reserve_steps(step_count)

    def report_evaluations(self, count: int) -> None:
        self._evaluation_count += count
        if self._progress.visible:
            phase = "checking" if self.state and self.state.counts else "searching"
            self._progress.show_evaluations(phase, self._evaluation_count)

    def start_phase(self, name: str, step_count: int) -> None:
        self._phase = _Phase(name, step_count)

    def report_steps(self, count: int) -> None:
        if self._progress.visible:
            name, total, completed, acceptance = self._phase
            self._progress.show(name, completed + count, total, acceptance)

    def discard_journal(self) -> None:
        """Forget the loops of the current stage, which is over or is to be run again."""
        self._journal = []
        self._saved.clear()

    def _replayed[Carry](self, outline: list[Any], carry: Carry) -> tuple[int, Carry]:
        if self._saved and self._saved[0].outline == outline:
            loop = self._saved.popleft()
            self._journal.append(loop)
            return loop.done, jax.tree.unflatten(jax.tree.structure(carry), loop.leaves)
        self._saved.clear()  # other hardware or another release chose differently from here on
        return 0, carry

    def repeat[Carry](
        self,
        count: int,
        steps: int,
        body: Callable[[int, Carry], Carry],
        carry: Carry,
        acceptance: Callable[[int, Carry], float],
        optional: bool = False,
    ) -> Carry:
        outline = [count, steps, [list(np.shape(leaf)) for leaf in jax.tree.leaves(carry)]]
        place = len(self._journal)
        first, carry = self._replayed(outline, _plain(carry))
        self._loops += 1
        self.start_phase(f"warm-up, part {self._loops}", steps)
        for index in range(first, count):
            try:
                self.check_deadline()
                carry = _plain(body(index, carry))
            except DeadlineExceededError:
                if optional:
                    break
                raise
            if self._saver:
                self._journal[place:] = [LoopState(outline, index + 1, jax.tree.leaves(carry))]
                self._save_if_due()
            self._phase = self._phase._replace(completed=(index + 1) * steps // count)
            if self._progress.visible:
                self._phase = self._phase._replace(acceptance=acceptance(index, carry))
                self.report_steps(0)
        return carry

    def note(self, state: SamplingState) -> None:
        self.discard_journal()
        self._evaluation_count = 0
        self.state, counts = state, state.counts
        if state.stage == "done":
            return self.save()
        self._save_if_due()
        if self._progress.visible and counts and counts.steps:
            phase = f"sampling, attempt {counts.attempt + 1}" if counts.attempt else "sampling"
            rate = float(state.result.accept_rate.mean())
            self._progress.show(phase, counts.steps, counts.wanted * counts.thin, rate)

    def _save_if_due(self) -> None:
        if self._saver and self.state:
            self._saver.save_if_due(self.state, [*self._journal, *self._saved])

    def save(self) -> None:
        if self._saver and self.state:
            self._saver.save(self.state, [*self._journal, *self._saved])
