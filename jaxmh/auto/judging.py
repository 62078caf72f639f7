"""The stage that checks the draws, and asks for more or new ones while the budget allows."""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxmh.auto import sizes
from jaxmh.auto.advice import INCURABLE, advised
from jaxmh.auto.budget import limit_draws
from jaxmh.auto.devices import room_for_results
from jaxmh.auto.precision import find_rounding_problem, require_precision
from jaxmh.auto.probes import find_improper_parameters, find_range_problems
from jaxmh.auto.request import Options, Request
from jaxmh.auto.scattering import varying_entries
from jaxmh.auto.scouting import find_missed_weight
from jaxmh.auto.state import SamplingState
from jaxmh.auto.thresholds import THRESHOLDS
from jaxmh.base.arrays import Array
from jaxmh.core.adapter import LEAST_CHAINS
from jaxmh.diagnostics.problems import Problem
from jaxmh.diagnostics.verdict import LEAST_ESS, Diagnosis
from jaxmh.engine.result import fixed_entries
from jaxmh.engine.supervisor import DeadlineExceededError


class Review(NamedTuple):
    diagnosis: Diagnosis
    divergence_rate: float
    excess_of_divergences: float
    problems: list[Problem]


def _may_be_constant(state: SamplingState, request: Request) -> Array:
    """Whole numbers on which chains from different starts agree may be constant. So may what is
    recorded, if no entry of the position is frozen."""
    positions = state.chains.fetched().positions
    first = np.concatenate([x[0].ravel() for x in jax.tree.leaves(positions)]).astype(float)
    agreed = state.spread_out & (first == first.round())
    moving = varying_entries(positions) | fixed_entries(request.target)
    return agreed if request.record is None else np.all(agreed | moving)


def _review(state: SamplingState, request: Request) -> Review:
    result, counts = state.so_far(request), state.counts
    diagnosis = result.diagnosis(counts.superchains, _may_be_constant(state, request))
    problems = list(diagnosis.problems)
    divergent = float(np.sum(result.faults.divergent_count, dtype=float))
    rate = divergent / (counts.steps * state.chains.num_chains)
    # Each divergence turns a chain back from a place where it would have stayed for about one
    # effective draw. So their share of those tells how much of the target is missed.
    effective: float = THRESHOLDS.few_trajectories
    if divergent > THRESHOLDS.most_divergences * effective:  # fewer pass at any ESS
        effective = max(diagnosis.least_rank_ess, effective)
    diverging = max(rate, divergent / effective) / THRESHOLDS.most_divergences
    if diverging > 1:
        problems.append(Problem.of("divergences", count=int(divergent), share=rate))
    return Review(diagnosis, rate, diverging, problems)


@np.errstate(all="ignore")
def _find_arithmetic_problems(state: SamplingState, request: Request) -> list[Problem]:
    problems = find_range_problems(state, request)
    rounding_problem = find_rounding_problem(state.chains.fetched())
    if rounding_problem is not None:
        problems.append(rounding_problem)
    return problems


def _probe_target(state: SamplingState, request: Request) -> tuple[SamplingState, list[Problem]]:
    """Return the state with the search's coverage, and the problems that no statistic shows."""
    problems = _find_arithmetic_problems(state, request)
    missed_weight, coverage = find_missed_weight(state, request)
    if missed_weight > THRESHOLDS.most_missed:
        # The coverage stays as it is, so that the retry makes the same search.
        return state, [*problems, Problem.of("missed mode", share=missed_weight)]
    return state._replace(modes=state.modes._replace(coverage=coverage)), problems


def _review_with_probes(state: SamplingState, request: Request) -> tuple[SamplingState, Review]:
    # The probes come first: if the deadline ends them, no statistic is computed twice.
    state, probed_problems = _probe_target(state, request)
    review = _review(state, request)
    problems = review.problems + probed_problems
    if review.diagnosis.problems and review.diagnosis.checkable:
        names = find_improper_parameters(state.chains, request)
        if names:
            # Chains that drift without end also outgrow the floating-point type.
            problems = [Problem.of("improper", ", ".join(names[:5]), names), *review.problems]
    return state, review._replace(problems=problems)


def _has_kind(review: Review, *kinds: str) -> bool:
    return any(problem.kind in kinds for problem in review.problems)


def _shortfall(diagnosis: Diagnosis) -> float:
    """How many times longer the run must be, since R-hat² - 1 falls as one over its length."""
    excess = (diagnosis.worst_rhat**2 - 1) / (diagnosis.rhat_limit**2 - 1)
    return max(excess, 1.0) if excess >= 1 else max(LEAST_ESS / (diagnosis.least_rank_ess + 1), 1.0)


def _default_ess(state: SamplingState, options: Options) -> float:
    """What a run whose length is left open draws until."""
    if options.num_draws or options.min_ess:
        return 0
    return THRESHOLDS.default_ess_of_modes if state.modes.count > 1 else THRESHOLDS.default_ess


def _growth(review: Review, options: Options, default_ess: float) -> float | None:
    """By what factor more draws of the same kind would meet the goal: 1 if it is met, and None
    if the draws are too poor to keep."""
    diagnosis, growth = review.diagnosis, 1.0
    if review.problems:
        most = 3 if diagnosis.shape[0] > THRESHOLDS.few_chains else THRESHOLDS.most_shortfall
        only_rhat = len(review.problems) == 1 and 1 < _shortfall(diagnosis) < most
        if options.num_draws or not only_rhat or diagnosis.shape[1] > THRESHOLDS.most_free_draws:
            return None
        growth = 1.3 * _shortfall(diagnosis)
    elif not diagnosis.has_rank_ess(default_ess):
        growth = 1.2 * default_ess / diagnosis.least_rank_ess
    # A margin, because other estimators of the ESS will differ a little.
    if options.min_ess and not diagnosis.has_ess(1.05 * options.min_ess):
        growth = max(growth, 1.2 * options.min_ess / diagnosis.least_ess)
    return growth


def _failure(review: Review) -> tuple[str, float]:
    """What most kept the draws from passing, and by what factor. Chains stall where their
    trajectories diverge, and more steps do not cure that."""
    if _has_kind(review, "missed mode"):
        return "modes", 1.0
    shortfall = _shortfall(review.diagnosis) if review.diagnosis.problems else 0
    if review.divergence_rate > shortfall * THRESHOLDS.most_divergences:
        return "divergences", review.excess_of_divergences
    return "mixing", shortfall


def _longer(state: SamplingState, growth: float, request: Request) -> SamplingState | None:
    counts, chains = state.counts, state.chains
    more = min(math.ceil(counts.have * (growth - 1)), counts.left // counts.thin)
    if request.statistics is None:
        room = room_for_results(request, chains.placement)
        more = min(more, room // (chains.num_chains * request.recorded.nbytes) - counts.have)
    if more < 1:
        return None
    return state.then("draw").counting(
        wanted=counts.have + more, left=counts.left - more * counts.thin
    )


def _again(state: SamplingState, review: Review, request: Request) -> SamplingState | None:
    """Towards a new attempt, if one is worth making."""
    counts, (cause, excess) = state.counts, _failure(review)
    # Finer steps may do without the thinning that divergences made necessary.
    thin = max(counts.thin, request.thin) if cause == "mixing" else request.thin
    affordable = counts.left // (counts.first_draws * thin)
    no_better = excess >= counts.failures.get(cause, math.inf) / 1.5
    # Each retry for modes knows more of them, and so may do better.
    hopeless = no_better and (cause == "divergences" or excess > affordable)
    untunable = cause == "divergences" and not request.options.tune
    if counts.handed_out or affordable < 1 or hopeless or untunable:
        return None
    # Retuning a local kernel that is only a little slow is as likely to harm it.
    slow = excess > 8 or len(review.diagnosis.problems) > 1
    return state.then("retry").counting(retry=[cause, float(excess), slow])


def _verdict(state: SamplingState, review: Review, request: Request) -> SamplingState:
    problems, options = list(review.problems), request.options
    if not problems:
        problems += review.diagnosis.lacking_rank_ess(_default_ess(state, options))
    if state.modes.coverage < THRESHOLDS.least_coverage:
        problems.append(Problem.of("search", count=state.modes.count))
    if options.min_ess:
        problems += review.diagnosis.lacking_ess(options.min_ess)
    if state.unjoined_modes > 1 and state.chains.num_chains < LEAST_CHAINS:
        problems.append(Problem.of("modes", count=state.unjoined_modes))
    if state.is_warmup_cut and not problems:
        require_precision(state.chains.fetched(), state.fallback)
    return state.then("done").counting(problems=advised(problems, state, request))


def judge(state: SamplingState, request: Request) -> SamplingState:
    """A run that nearly meets the goal gets more draws. One that fails becomes warm-up."""
    state, review = _review_with_probes(state, request)
    if _has_kind(review, *INCURABLE):
        return _verdict(state, review, request)
    following = None
    default_ess = _default_ess(state, request.options)
    growth = _growth(review, request.options, default_ess) if review.diagnosis.checkable else 1
    if growth is None:
        following = _again(state, review, request)
    elif growth > 1:
        following = _longer(state, growth, request)
    return following or _verdict(state, review, request)


def cut_short(state: SamplingState, request: Request) -> SamplingState:
    """The verdict on the draws that there are."""
    state = state.counting(wanted=state.counts.have)
    review = _review(state, request)
    if not review.problems:
        try:
            state, probed_problems = _probe_target(state, request)
        except DeadlineExceededError:
            review = review._replace(problems=[Problem.of("unchecked")])
        else:
            review = review._replace(problems=probed_problems)
    state = _verdict(state, review, request)
    if not state.counts.problems:
        return state
    timeout = Problem.of("out of time", count=state.counts.have)
    # A run that ends early mixes poorly on any target, so other advice would mislead.
    problems = [
        problem if problem.kind in INCURABLE else problem.advising(timeout.remedy)
        for problem in state.counts.problems
    ]
    return state.counting(problems=[timeout, *problems])


def with_goal(state: SamplingState, request: Request) -> SamplingState:
    """A saved state under this call's `num_draws`, `min_ess` and `max_steps`."""
    counts, options = state.counts, request.options
    if counts is None:
        return state
    only_draws = options.min_ess is None and request.statistics is None
    is_same_goal = counts.goal == options.goal
    draws = options.num_draws or counts.first_draws
    if only_draws and options.num_draws:
        requested_draws = options.num_draws
    elif is_same_goal:
        requested_draws = counts.wanted
    else:
        requested_draws = max(draws, counts.have)
    wanted = limit_draws(requested_draws, counts, request)
    if wanted < counts.have:
        # An earlier call of a script that goes on to ask for more.
        first = state.counting(wanted=wanted)
        return _verdict(*_review_with_probes(first, request), request)
    if is_same_goal:
        if counts.problems == []:  # an earlier release may have passed it without these checks
            state = state.counting(problems=_find_arithmetic_problems(state, request))
        return state.counting(wanted=wanted)
    budget = options.max_steps or sizes.default_budget(
        state.chains, draws * counts.thin, options.min_ess
    )
    finished = counts.problems is not None
    return state.then("draw").counting(
        goal=options.goal,
        first_draws=draws,
        wanted=wanted,
        budget=budget,
        left=counts.left + (budget - counts.budget) - (wanted - counts.wanted) * counts.thin,
        handed_out=counts.handed_out
        or (finished and (wanted > counts.have or not counts.problems)),
        retry=None,
        problems=None,
    )
