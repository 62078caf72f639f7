"""Remedies that fit what `sample` knows of the target and the kernel."""

from jaxmh.auto.request import Request
from jaxmh.auto.state import SamplingState
from jaxmh.diagnostics.problems import Problem

# Faults of the target itself: no number of draws cures them, and they explain poor mixing.
INCURABLE = ("improper", "overflow", "rounding")

_OF_MIXING = {"stuck chains", "constant", "disagreement", "slow mixing", "low ESS", "modes"}
_OF_BARRIERS = _OF_MIXING - {"slow mixing", "low ESS"}

_FUNNEL = (
    "The scale of the target changes from place to place. Write a hierarchical model in "
    "non-centred form, use constraints= in place of walls, or try float64."
)
_TEMPERED = (
    "Tempering is not carrying the chains across. Lower hottest= if even the hottest replicas are "
    "held, raise num_temperatures= if swap_rates are low, or raise max_steps=."
)
_DISCRETE = (
    "The moves cross the space too slowly. Raise thin= and max_steps=, add moves that change many "
    "entries at once, or wrap the kernel in jaxmh.ParallelTempering."
)
_JOINED = (
    "Chains move slowly between the regions that were found. Raise max_steps=, or if the model is "
    "hierarchical, write it in non-centred form."
)


def advised(problems: list[Problem], state: SamplingState, request: Request) -> list[Problem]:
    kinds, chains = {problem.kind for problem in problems}, state.chains
    discrete = any(dtype.kind != "f" for dtype in request.space.dtypes) or any(
        proposal.traits.sweep or proposal.traits.local_change
        for proposal in chains.kernel.proposals
    )
    # Steps that had to be made finer, or that still diverge, mark a neck.
    necked = "divergences" in kinds or "divergences" in state.counts.failures or state.refined
    causes = [problem for problem in problems if problem.kind in INCURABLE]
    remedy, concerned = None, _OF_MIXING
    if causes:
        remedy, concerned = causes[0].remedy, _OF_MIXING | {"divergences"}
    elif chains.kernel.copies > 1:
        remedy = _TEMPERED
    elif discrete:
        remedy = _DISCRETE
    elif state.modes.mixture is not None and len(state.modes.mixture.weights) > 1:
        remedy, concerned = _JOINED, _OF_BARRIERS
    elif necked and state.unjoined_modes == 1:
        remedy, concerned = _FUNNEL, _OF_MIXING | {"divergences"}
    return [x.advising(remedy) if remedy and x.kind in concerned else x for x in problems]
