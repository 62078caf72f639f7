"""Warm up until short pilot runs show that the chains have settled.

Every choice rests on counts of operations and on draws, never on a clock.
"""

from collections.abc import Callable

import numpy as np

from jaxmh.auto.precision import require_small_rounding
from jaxmh.auto.thresholds import THRESHOLDS
from jaxmh.base.arrays import chains_last
from jaxmh.core.adapter import LEAST_CHAINS
from jaxmh.core.hooks import Effort
from jaxmh.core.traits import Traits
from jaxmh.engine.chains import Chains
from jaxmh.engine.cost import density_cost, move_work, step_work, steps_in_a_sweep
from jaxmh.engine.supervisor import DeadlineExceededError
from jaxmh.tuning.pilot import LOOKS, Pilot, run_pilot, trajectory_length
from jaxmh.tuning.schedule import MOST_LEAPFROGS
from jaxmh.tuning.warmup import DENSE_UP_TO, tune

_DENSE_POINTS = 16  # for each dimension, that a warm-up needs to learn a dense metric


def default_warmup(chains: Chains) -> int:
    kernel, size = chains.kernel, chains.space.size

    def wanted(traits: Traits) -> int:
        return traits.warmup_steps or (400 if traits.gradient else max(800, 100 * min(size, 200)))

    steps = min(wanted(proposal.traits) for proposal in kernel.proposals)
    steps = max(steps, 600) if kernel.members else steps  # blocks and replicas wait for each other
    steps = max(steps, THRESHOLDS.warmup_sweeps * (steps_in_a_sweep(kernel, chains.space) - 1))
    if chains.num_chains < LEAST_CHAINS:
        return max(1000, 2 * steps)
    return max(steps, THRESHOLDS.least_warmup // chains.num_chains)


def _slow_for_want_of_correlations(chains: Chains, pilot: Pilot) -> bool:
    """Whether they remain, and trajectories cost more than short ones with a dense metric would."""
    size, (proposal, *_) = chains.space.size, chains.kernel.proposals
    if (
        chains.kernel.members
        or not (proposal.traits.trajectory and proposal.traits.gradient)
        or proposal.effort().dense
    ):
        return False
    gradients = chains.space.ravel(chains_last(chains.states.gradient))
    if (
        size > THRESHOLDS.largest_dense
        or proposal.misfit(pilot.pooled, gradients) < THRESHOLDS.misfit
    ):
        return False
    short = Effort(3 * size**0.25 + 0.5, dense=True)
    return 2 * move_work(chains.target, proposal.traits, short) < step_work(chains)


def _pays(chains: Chains, pilot: Pilot, steps: int) -> bool:
    """Whether the draws will take long beside more warm-up. Many chains draw a fixed number."""
    drawing = 2 * THRESHOLDS.default_ess * pilot.steps_per_draw / chains.num_chains
    return chains.num_chains > THRESHOLDS.few_chains or drawing > 16 * steps


def with_finer_steps(chains: Chains, factor: float) -> Chains:
    kernel = chains.kernel
    return chains.replace(kernel=kernel.with_proposals(p.refined(factor) for p in kernel.proposals))


def dense_choice(chains: Chains) -> bool | None:
    """True where the default would be too timid, and else None."""
    if chains.kernel.members:
        return None
    size = chains.space.size
    most = THRESHOLDS.always_dense if chains.kernel.caches_gradient else THRESHOLDS.largest_dense
    cheap = size <= most and size**2 <= density_cost(chains.target).work
    known = size <= DENSE_UP_TO or chains.kernel.proposals[0].effort().dense
    return known or (cheap and chains.num_chains >= LEAST_CHAINS) or None


def settle(
    chains: Chains,
    num_steps: int | None,
    restart: bool = True,
    repeats: int = 6,
    is_improper: Callable[[Chains], bool] = lambda chains: False,
) -> tuple[Chains, Pilot | None]:
    """Tune for `num_steps`, or again and again until the chains no longer drift or speed up.

    There is no pilot if the chains are too few or discrete, if time runs out, or if `is_improper`
    shows that they would drift for ever.
    """

    def inspect(chains: Chains) -> None:
        # Noise in the log density holds chains at its peaks, and tuning answers with ever smaller
        # steps. It would take minutes to reach the checks of precision that follow it.
        if trajectory_length(chains.kernel) > THRESHOLDS.long_trajectory:
            try:
                require_small_rounding(chains)
            except FloatingPointError:
                if not is_improper(chains):
                    raise

    steps, dense = num_steps or default_warmup(chains), dense_choice(chains)
    continuous = all(dtype.kind == "f" for dtype in chains.space.dtypes)
    gap, cost = max(1, steps // (6 * LOOKS)), np.inf
    for repeat in range(repeats):
        chains = tune(chains, steps, dense, not restart, inspect)
        if chains.num_chains < LEAST_CHAINS or not continuous:
            return chains, None
        try:
            chains, pilot = run_pilot(chains, gap)
            if (pilot.drifting or pilot.sluggish(chains.kernel)) and is_improper(chains):
                return chains, None
        except DeadlineExceededError:
            return chains, None
        if num_steps is not None:
            break
        before, cost = cost, step_work(chains) * pilot.steps_per_draw
        improving = pilot.sluggish(chains.kernel) and cost < 0.7 * before
        if _slow_for_want_of_correlations(chains, pilot):
            dense, steps = True, max(steps, _DENSE_POINTS * chains.space.size // chains.num_chains)
        elif not (pilot.drifting or (improving and _pays(chains, pilot, steps))):
            break
        steps += steps // 2
        if (
            repeat > pilot.drifting
            and steps * chains.num_chains * step_work(chains) > THRESHOLDS.costly_round
        ):
            break
    return chains, pilot


def tame_divergences(chains: Chains, rate: float) -> Chains:
    """Shrink the step, at the same trajectory length, until divergences are rare."""
    most = THRESHOLDS.most_divergences
    for _ in range(4):
        if rate <= most / 2 or trajectory_length(chains.kernel) > MOST_LEAPFROGS / 2:
            break
        try:
            finer, pilot = run_pilot(with_finer_steps(chains, 1.5), 2)
        except DeadlineExceededError:
            break
        if pilot.divergence_rate > 0.8 * rate > 5 * most:  # the step is not the cause
            return finer.replace(kernel=chains.kernel)
        chains, rate = finer, pilot.divergence_rate
    return chains
