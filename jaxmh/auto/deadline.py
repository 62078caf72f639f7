"""The one deadline of a call of `sample`, divided among its stages."""

import math
import time

from jaxmh.auto.state import SamplingState
from jaxmh.auto.thresholds import THRESHOLDS

# Chunk lengths are powers of this, since an accelerator compiles a loop for each length.
_CHUNK_BASE = 4


class Deadline:
    """Tracks `max_seconds` in this process.

    Args:
        start_time: the value of `time.monotonic()` when `sample` was called.
        max_seconds: as in `sample`; None for no deadline.
        draw_size: the numbers in one draw of one chain that the convergence checks will read.
    """

    def __init__(self, start_time: float, max_seconds: float | None, draw_size: int) -> None:
        self.is_set = max_seconds is not None
        self._start_time = start_time
        self._max_seconds = max_seconds or math.inf
        self._draw_size = draw_size
        self._stage_limit = THRESHOLDS.warmup_share * self._max_seconds
        self._step_count = 0

    def _get_elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    def start_stage(self, state: SamplingState) -> None:
        """Set the limit for the stage that `state` names."""
        if state.stage == "judge":
            # Compilation may have used up the time, and draws without a verdict are of little use.
            grace_period = THRESHOLDS.verdict_fraction * self._max_seconds
            self._stage_limit = max(self._max_seconds, self._get_elapsed_seconds() + grace_period)
        elif state.stage in ("prepare", "draw"):
            draw_count = state.counts.have if state.counts else 0
            number_count = draw_count * state.chains.num_chains * self._draw_size
            check_seconds = number_count * THRESHOLDS.check_seconds_per_number
            self._stage_limit = THRESHOLDS.drawing_fraction * self._max_seconds - check_seconds
        else:
            self._stage_limit = THRESHOLDS.warmup_share * self._max_seconds

    def is_exceeded(self) -> bool:
        return self._get_elapsed_seconds() > self._stage_limit

    def reserve_steps(self, step_count: int) -> int:
        """Return how many of `step_count` steps may be taken at once.

        A chunk is a small fraction of the steps taken so far, so it overruns the deadline by a
        small fraction of the elapsed time, however slow a step is. All processes agree on its
        length, because no clock is read.
        """
        if not self.is_set:
            return step_count
        limit = max(THRESHOLDS.chunk_fraction * self._step_count, 1)
        rounded_limit = _CHUNK_BASE ** int(math.log(limit, _CHUNK_BASE))
        length = min(step_count, rounded_limit)
        self._step_count += length
        return length
