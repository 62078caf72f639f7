"""The stages that make chains ready to draw: tune, choose and prepare."""

import functools
import math

import numpy as np

from jaxmh.auto import settling, sizes
from jaxmh.auto.choosing import adopt_search_fit, fitted_chains, joined_by, joined_by_pilots
from jaxmh.auto.modes import explore, merged, separate_modes
from jaxmh.auto.precision import precompile_rounding_check, require_precision
from jaxmh.auto.probes import find_improper_parameters
from jaxmh.auto.request import Request
from jaxmh.auto.scattering import repeat_chains
from jaxmh.auto.state import Counts, SamplingState, nothing_yet
from jaxmh.auto.thresholds import THRESHOLDS
from jaxmh.checking.report import require_sound
from jaxmh.core.adapter import LEAST_CHAINS
from jaxmh.diagnostics.convergence import rhat
from jaxmh.engine.chains import Chains
from jaxmh.engine.cost import is_expensive, step_work
from jaxmh.engine.periods import aperiodic
from jaxmh.engine.supervisor import DeadlineExceededError, Supervisor
from jaxmh.tuning.pilot import LOOKS, survey


def _burn_in(chains: Chains, num_steps: int) -> Chains:
    return survey(chains, 1, num_steps)[0] if num_steps else chains


def _is_improper(request: Request, chains: Chains) -> bool:
    try:
        return bool(find_improper_parameters(chains, request))
    except DeadlineExceededError:
        return False


def tune(state: SamplingState, request: Request) -> SamplingState:
    """Until the chains settle, and then in each mode that they have settled in."""
    precompile_rounding_check(state.chains)  # tuning leaves a core idle between its rounds
    state = _tune_until_deadline(state, request)
    supervisor = state.chains.supervisor or Supervisor()
    return state._replace(is_warmup_cut=supervisor.is_late())


def _tune_until_deadline(state: SamplingState, request: Request) -> SamplingState:
    chains, steps = state.chains, request.options.num_warmup
    if not request.options.tune:
        steps = settling.default_warmup(chains) if steps is None else steps
        return state.then("prepare", _burn_in(chains, steps))
    if state.modes.count > 1:
        # The chains are in the heaviest mode. Only a given kernel needs tuning there.
        chains = settling.settle(chains, steps)[0] if request.kernel_given else chains
        chains = joined_by(state.modes.mixture, chains, request)
        return state.then("prepare", chains, fallback=chains.kernel)
    has_fit = state.modes.mixture is not None and steps is None and not request.kernel_given
    if has_fit and is_expensive(chains.target, chains.platform):
        fitted = adopt_search_fit(state.modes.mixture, chains)
        if fitted is not None:
            return state.then("prepare", fitted)
    if state.labels is not None and (modes := explore(chains, state.labels)):
        state = state._replace(labels=None)
    else:
        is_improper = functools.partial(_is_improper, request)
        chains, pilot = settling.settle(chains, steps, is_improper=is_improper)
        if pilot is None:
            return state.then("prepare", chains, fallback=chains.kernel, labels=None)
        modes = separate_modes(chains, pilot)
    chains = merged([own for own, _ in modes], chains.num_chains)
    return state.then("choose", chains, pilots=tuple(pilot for _, pilot in modes), labels=None)


def choose(state: SamplingState, request: Request) -> SamplingState:
    """Between the tuned kernel and a fitted move."""
    chains, pilots, options = state.chains, state.pilots, request.options
    if len(pilots) > 1 and (joined := joined_by_pilots(chains, pilots, request)):
        chains, modes = joined
        modes = modes._replace(coverage=state.modes.coverage)
        return state.then("prepare", chains, pilots=(), fallback=chains.kernel, modes=modes)
    if not request.kernel_given and len(pilots) == 1:
        # With a goal to reach, a faster kernel has to pay for its own compilation.
        steps = request.num_chains * options.first_draws * request.thin
        planned = max(steps, options.min_ess) if options.min_ess else math.inf
        least_saving = max(0.1, THRESHOLDS.compilation / (planned * step_work(chains)))
        if fitted := fitted_chains(chains, pilots[0], least_saving):
            return state.then("prepare", fitted, pilots=(), fallback=chains.kernel)
    tamed = settling.tame_divergences(chains, pilots[0].divergence_rate)
    state = state._replace(unjoined_modes=len(pilots), refined=tamed.kernel is not chains.kernel)
    return state.then("prepare", tamed, pilots=(), fallback=tamed.kernel)


def _disagree(chains: Chains) -> bool:
    """Whether the chains keep to different places, which a few of them alone would not show."""
    gap = max(1, settling.default_warmup(chains) // LOOKS)
    try:
        seen = survey(chains, LOOKS, gap)[1]
    except DeadlineExceededError:
        return False  # no time is left for enough draws to pass the checks
    values = np.concatenate([seen.position, seen.log_density[:, None]], axis=1)
    return bool(np.any(rhat(values.transpose(2, 0, 1)) > THRESHOLDS.apart))


def prepare(state: SamplingState, request: Request) -> SamplingState:
    """Check the tuned chains, copy or drop some, and size the first attempt."""
    chains, options, num_chains = state.chains, request.options, request.num_chains
    chains = chains.refreshed()
    try:
        if not state.is_warmup_cut:  # chains outside the bulk say nothing about its precision
            require_precision(chains, state.fallback)
    except FloatingPointError:
        # No precision holds chains that drift without end. The verdict names that cause.
        if not _is_improper(request, chains):
            raise
    if options.check:
        positions = chains.states.position
        untested = require_sound(
            request.seed, chains.kernel, chains.target, positions, settled=True
        )
        state = state._replace(untested=untested)
    chains = aperiodic(chains, whole_floats=True)
    if num_chains < min(chains.num_chains, LEAST_CHAINS) and _disagree(chains):
        state = state._replace(unjoined_modes=max(state.unjoined_modes, 2))
    superchains = chains.num_chains if chains.num_chains < num_chains else None
    if superchains:
        chains = chains.replace(states=repeat_chains(chains.states, num_chains // superchains))
        chains = _burn_in(chains, (options.num_warmup != 0) * settling.default_warmup(chains) // 5)
    free_count = request.spread and options.num_chains is None
    kept = sizes.affordable_chains(chains) if free_count else num_chains
    if kept < chains.num_chains:
        # From the best to the worst, so that chains which disagree still do.
        ranked = np.argsort(-chains.states.log_density)
        chains = chains.subset(ranked[np.linspace(0, len(ranked) - 1, kept).astype(int)])
    thin = request.thin
    draws = options.num_draws or sizes.default_draws(chains, options.first_draws, thin)
    budget = options.max_steps or sizes.default_budget(chains, draws * thin, options.min_ess)
    counts = Counts(
        thin, draws, draws, budget, budget - draws * thin, options.goal, superchains, {}
    )
    result = nothing_yet(chains, request.blank_statistics(superchains))
    return state._replace(stage="draw", result=result, counts=counts)
