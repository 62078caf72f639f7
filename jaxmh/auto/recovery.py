"""Run a stage again if it met a fault of the log density far from the target's mass.

Far starts, untuned steps and heavy-tailed proposals are the library's choices, and reach points at
which correct user code overflows or raises. Such a point is rejected in the second run. A fault
that borders real mass still ends the call.
"""

from collections.abc import Callable

import numpy as np

from jaxmh.auto.monitor import Monitor
from jaxmh.auto.probes import borders_mass
from jaxmh.auto.request import Request
from jaxmh.auto.state import SamplingState
from jaxmh.base.devices import spans_processes
from jaxmh.base.xla import CALLBACK_ERRORS
from jaxmh.core.target import Target
from jaxmh.engine.faults import InfiniteDensityError, refuse_infinite
from jaxmh.engine.probing import count_exceptions, make_tolerant

Stage = Callable[[SamplingState, Request], SamplingState]


def _run_with_target(
    stage: Stage, state: SamplingState, request: Request, target: Target
) -> SamplingState:
    original_chains = state.chains
    if target is original_chains.target:
        return stage(state, request)
    state = stage(state.then(state.stage, original_chains.replace(target=target)), request)
    return state.then(state.stage, state.chains.replace(target=original_chains.target))


def _run_past_infinities(
    stage: Stage, state: SamplingState, request: Request, monitor: Monitor, target: Target
) -> SamplingState:
    try:
        next_state = _run_with_target(stage, state, request, target)
        if state.stage not in ("draw", "judge"):  # the draws are checked as they are made
            refuse_infinite(next_state.chains.states.log_density == np.inf, next_state.chains)
        return next_state
    except InfiniteDensityError as error:
        monitor.discard_journal()
        next_state = _run_with_target(stage, state, request, target.replace(rejects_infinite=True))
        if borders_mass(next_state.chains, error.positions):
            raise
        return next_state


def run_stage(
    stage: Stage, state: SamplingState, request: Request, monitor: Monitor
) -> SamplingState:
    """Return the state after `stage`.

    Raises:
        InfiniteDensityError: if a log density of +inf borders real mass.
    """
    target = state.chains.target
    try:
        return _run_past_infinities(stage, state, request, monitor, target)
    except CALLBACK_ERRORS as error:
        # Exceptions are tolerated only during tuning, so the draws still meet any that border
        # real mass. The other processes would not know to tune again.
        tolerant = make_tolerant(target)
        is_recoverable = state.stage in ("tune", "retry") and tolerant is not target
        is_interrupt = "KeyboardInterrupt" in repr(error)
        if not is_recoverable or is_interrupt or spans_processes(monitor.placement):
            raise
        monitor.discard_journal()
        exception_count = count_exceptions(tolerant)
        next_state = _run_past_infinities(stage, state, request, monitor, tolerant)
        if count_exceptions(tolerant) == exception_count:
            raise  # the same points raised nothing this time, so the position was not the cause
        return next_state
