"""The stage that begins a new attempt, after the last one failed its checks."""

import math

from jaxmh.auto import settling
from jaxmh.auto.choosing import joined_by, rejoined_by
from jaxmh.auto.request import Request
from jaxmh.auto.scouting import revised_modes
from jaxmh.auto.state import Modes, SamplingState, nothing_yet
from jaxmh.auto.thresholds import THRESHOLDS
from jaxmh.engine.chains import Chains, chains_at
from jaxmh.engine.cost import step_work


def _retuned(state: SamplingState, request: Request, slow: bool) -> Chains:
    """Copied chains get no restarts, which would tie superchains together."""
    chains, fallback = state.chains.fetched(), state.fallback
    if fallback.proposals[-1].approximation():
        return chains  # it joins modes, as no local kernel could
    if chains.kernel.proposals[0].approximation():
        local = chains_at(chains.seed, chains.target, chains.states.position, fallback)
        chains = local.replace(step=chains.step, supervisor=chains.supervisor)
    elif not slow:
        return chains
    restart = state.counts.superchains is None
    chains, pilot = settling.settle(chains, request.options.num_warmup, restart)
    return settling.tame_divergences(chains, pilot.divergence_rate) if pilot else chains


def _with_modes(state: SamplingState, modes: Modes, request: Request) -> SamplingState:
    """With a kernel that suits these, in place of the ones that were known."""
    if modes.count == 1:
        chains = _retuned(state._replace(fallback=request.kernel), request, slow=True)
    elif state.modes.count == 1:
        chains = joined_by(modes.mixture, state.chains.fetched(), request)
    else:
        chains = rejoined_by(modes.mixture, state.chains.fetched())
    return state.then("retry", chains, modes=modes, fallback=chains.kernel)


def retry(state: SamplingState, request: Request) -> SamplingState:
    """With other modes, finer steps, or more thinning and a retuned kernel."""
    counts, asked, work = state.counts, request.thin, step_work(state.chains)
    (cause, excess, slow), draws, thin = counts.retry, counts.first_draws, counts.thin
    if modes := revised_modes(state, request):
        state = _with_modes(state, modes, request)
        chains, thin = state.chains, asked
    elif cause == "divergences":
        chains = settling.with_finer_steps(state.chains, 2)
    else:
        thin *= math.ceil(min(1.5 * excess * counts.have / draws, THRESHOLDS.most_growth))
        chains = _retuned(state, request, slow) if request.options.tune else state.chains
    # Dearer steps count for more.
    left = int(counts.left / max(step_work(chains) / work, 1))
    thin = max(min(thin, left // draws // asked * asked), asked)
    result = nothing_yet(chains, request.blank_statistics(counts.superchains))
    return state._replace(stage="draw", result=result).counting(
        attempt=counts.attempt + 1,
        steps=0,
        thin=thin,
        wanted=draws,
        left=left - draws * thin,
        failures=counts.failures | {cause: excess},
        retry=None,
    )
