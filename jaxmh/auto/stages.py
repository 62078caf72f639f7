"""`sample` as named stages over one savable state."""

import contextlib
import functools
import re

from jaxmh.auto import chunks, judging, retrying, searching, warmup_stages
from jaxmh.auto.monitor import Monitor
from jaxmh.auto.recovery import run_stage
from jaxmh.auto.request import Request
from jaxmh.auto.state import SamplingState
from jaxmh.base.devices import spans_processes
from jaxmh.base.xla import CALLBACK_ERRORS
from jaxmh.diagnostics.problems import Problem
from jaxmh.diagnostics.verdict import LEAST_DRAWS
from jaxmh.engine.supervisor import DeadlineExceededError

# They follow "search", and each names the next in the state that it returns.
STAGES = {
    "tune": warmup_stages.tune,
    "choose": warmup_stages.choose,
    "prepare": warmup_stages.prepare,
    "draw": chunks.draw,
    "judge": judging.judge,
    "retry": retrying.retry,
}


def _finish_late(request: Request, monitor: Monitor) -> SamplingState:
    """Return the verdict on the draws that there are, and save a state from which to go on."""
    # The checks need a few draws, which are worth their time if they take one step each.
    take_step = functools.partial(chunks.draw, max_steps=1)
    while monitor.state.counts.thin == 1 and _count_missing_draws(monitor.state):
        monitor.note(run_stage(take_step, monitor.state, request, monitor))
    monitor.save()
    # Draws with less thinning than was asked for are returned, but no later call extends them.
    state = monitor.state
    if _count_missing_draws(state):
        state = state.counting(thin=1, steps=state.counts.have)
    while _count_missing_draws(state):
        state = run_stage(take_step, state, request, monitor)
    monitor.deadline.start_stage(state.then("judge"))
    return judging.cut_short(state, request)


def _count_missing_draws(state: SamplingState) -> int:
    return max(min(LEAST_DRAWS, state.counts.wanted) - state.counts.have, 0)


def _run_until_deadline(request: Request, monitor: Monitor) -> None:
    """The stages before the first draw end early by themselves, since no answer can skip them."""
    if monitor.state:
        monitor.deadline.start_stage(monitor.state.then("judge"))
        monitor.state = judging.with_goal(monitor.state, request)
    else:
        monitor.note(searching.search(request, monitor))
    while monitor.state.stage != "done":
        monitor.deadline.start_stage(monitor.state)
        if monitor.state.stage in ("draw", "retry"):
            monitor.check_deadline()
        monitor.note(run_stage(STAGES[monitor.state.stage], monitor.state, request, monitor))


def run_stages(request: Request, monitor: Monitor) -> SamplingState:
    """Only the monitor holds the state, so the draws of a failed attempt are freed in time."""
    try:
        try:
            _run_until_deadline(request, monitor)
        except DeadlineExceededError:
            return _finish_late(request, monitor)
    except (KeyboardInterrupt, *CALLBACK_ERRORS) as error:
        if re.search("equinox|diffrax|optimistix", str(error), re.IGNORECASE):
            error.add_note(
                "A solver in the log density gave up at a position that a chain proposed. Call it "
                "with throw=False, and return -inf where its result is not successful."
            )
        if spans_processes(monitor.placement):  # the others may be anywhere, and would not join in
            raise
        if "KeyboardInterrupt" not in repr(error):  # inside a callback, JAX wraps it
            with contextlib.suppress(*CALLBACK_ERRORS):  # saving calls the density too
                monitor.save()
            raise
        monitor.save()
        if not (have := monitor.state and monitor.state.counts and monitor.state.counts.have):
            raise
        return monitor.state.counting(wanted=have, problems=[Problem.of("interrupted", count=have)])
    return monitor.state
