"""What `sample` says while it works: a bar for someone who watches, and else lines for a log."""

import math
import sys
import time
from typing import Any

_QUIET_SECONDS = 2.0
_FIRST_LINE, _LONGEST_PAUSE = 15.0, 600.0  # seconds; in between, each pause is as long as the past
_BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}, {rate_noinv_fmt}{postfix}"
_COUNTER_FORMAT = "{desc}: {n_fmt}{unit}, {elapsed}, {rate_noinv_fmt}"


def _someone_watches() -> bool:
    """In a terminal or a notebook, but not in a log."""
    return "ipykernel" in sys.modules or getattr(sys.stderr, "isatty", bool)()


class Progress:
    """Shows the current phase. `wanted` is as `progress` in `sample`, and so is `max_seconds`."""

    def __init__(self, wanted: bool | None, max_seconds: float | None) -> None:
        self._began, self._logs = time.monotonic(), wanted is None and not _someone_watches()
        quiet = _QUIET_SECONDS
        if self._logs:
            # A call that may use all of a short max_seconds still writes a line.
            half_time = max((max_seconds or math.inf) / 2, _QUIET_SECONDS)
            quiet = min(_FIRST_LINE, half_time)
        self._from = self._began + quiet if wanted is None or wanted else float("inf")
        self._bar: Any = None
        self._phase: tuple[str, int | None] | None = None

    @property
    def visible(self) -> bool:
        return time.monotonic() >= self._from

    def _write_line(self, text: str) -> None:
        past = time.monotonic() - self._began
        self._from = self._began + past + min(past, _LONGEST_PAUSE)
        print(f"jaxmh, after {past:.0f} s: {text}", file=sys.stderr, flush=True)

    def _update_bar(self, phase: str, done: int, total: int | None, unit: str, note: str) -> None:
        if (phase, total) != self._phase:
            from tqdm import tqdm

            self.close()
            self._phase = phase, total
            self._bar = tqdm(
                desc=phase,
                total=total,
                initial=done,
                unit=f" {unit}",
                unit_scale=True,
                bar_format=_COUNTER_FORMAT if total is None else _BAR_FORMAT,
                dynamic_ncols=True,
                leave=False,
                postfix=note,
            )
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(done - self._bar.n)

    def show(self, phase: str, done: int, steps: int, acceptance: float | None) -> None:
        rate = "" if acceptance is None else f"acceptance {acceptance:.2f}"
        if self._logs:
            self._write_line(f"{phase}, step {done} of {steps}, {rate}".removesuffix(", "))
        else:
            self._update_bar(phase, done, steps, "steps", rate)

    def show_evaluations(self, phase: str, count: int) -> None:
        """Show a phase whose length is not known in advance."""
        if self._logs:
            self._write_line(f"{phase}, {count} evaluations")
        else:
            self._update_bar(phase, count, None, "evaluations", "")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
