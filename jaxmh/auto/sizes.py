"""The default numbers of chains, draws and steps. Work is counted as in `engine/cost.py`."""

import math

from jaxmh.auto.thresholds import THRESHOLDS
from jaxmh.core.adapter import LEAST_CHAINS
from jaxmh.core.hooks import Effort
from jaxmh.core.kernel import Kernel
from jaxmh.core.target import Target
from jaxmh.engine.chains import Chains
from jaxmh.engine.cost import (
    ACCELERATOR_GAIN,
    density_cost,
    edit_cost,
    is_accelerated,
    is_expensive,
    move_work,
    only_edits,
    step_work,
    steps_in_a_sweep,
)

_CHECKING = 250  # operations for each number that is drawn


def _likely_work(target: Target, kernel: Kernel) -> float:
    """Of making and checking one draw, before tuning has shown how long trajectories are."""
    size = target.form.space.size
    effort = Effort(2 * size**0.25)
    return move_work(target, kernel.proposals[0].traits, effort) + _CHECKING * size


def default_chains(target: Target, kernel: Kernel, platform: str) -> int:
    if is_accelerated(target, platform):
        count = THRESHOLDS.accelerator_chains
    else:
        size = target.form.space.size
        each = edit_cost(target) if only_edits(kernel, target) else density_cost(target)
        work = (each.work * steps_in_a_sweep(kernel, target.form.space) + 50 * size) * kernel.copies
        count = next(count for most, count in THRESHOLDS.cpu_chains if work <= most)
        large = size > THRESHOLDS.largest_fitted or is_expensive(target, platform)
        pooled = kernel.caches_gradient and large
        drawing = count * THRESHOLDS.draws * _likely_work(target, kernel)
        count = THRESHOLDS.few_chains if pooled and 2 * drawing > THRESHOLDS.costly_run else count
    return math.ceil(count / kernel.group_size) * kernel.group_size


def count_tuned(num_chains: int, kernel: Kernel) -> int:
    """Warm-up costs grow with the chains, so tune on a divisor of a large number and copy.

    A few chains tune poorly and miss modes, so tune on more and keep those few.
    """
    if num_chains < LEAST_CHAINS and kernel.group_size == 1:
        return THRESHOLDS.fewer_chains
    if num_chains <= 2 * THRESHOLDS.most_tuned or kernel.group_size > 1:
        return num_chains
    counts = range(min(THRESHOLDS.most_tuned, num_chains // 16), 31, -1)
    return next((count for count in counts if num_chains % count == 0), num_chains)


def is_costly(chains: Chains, steps: int) -> bool:
    return chains.num_chains * steps * step_work(chains) > THRESHOLDS.costly_run


def default_draws(chains: Chains, draws: int, thin: int) -> int:
    """A costly run begins short, and goes on until its checks pass."""
    gain = ACCELERATOR_GAIN if is_accelerated(chains.target, chains.platform) else 1
    work = THRESHOLDS.costly_run * gain
    affordable = work / (chains.num_chains * thin * step_work(chains))
    least = max(THRESHOLDS.least_draws // chains.num_chains, THRESHOLDS.shortest)
    if is_expensive(chains.target, chains.platform):
        return min(draws, least)
    return min(draws, max(least, int(affordable) // 100 * 100))


def affordable_chains(chains: Chains) -> int:
    """For a default number of chains: fewer, if tuning has shown that steps are dear."""
    dear = (
        not is_accelerated(chains.target, chains.platform)
        and chains.kernel.group_size == 1
        and is_costly(chains, THRESHOLDS.fewer_draws)
    )
    return min(chains.num_chains, THRESHOLDS.fewer_chains) if dear else chains.num_chains


def default_budget(chains: Chains, first_steps: int, min_ess: float | None) -> int:
    """Steps for each chain, given those of the first run."""
    first_run = max(first_steps, THRESHOLDS.fewer_draws, (min_ess or 0) / chains.num_chains)
    cheap = THRESHOLDS.spare_budget / (chains.num_chains * step_work(chains))
    return int(max(8 * first_run, min(1000 * max(first_run, THRESHOLDS.draws), cheap)))
