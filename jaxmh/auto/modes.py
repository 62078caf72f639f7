"""When chains have settled in several modes, explore each one alone and weigh it."""

import contextlib

import jax
import numpy as np

from jaxmh.auto.settling import settle
from jaxmh.auto.thresholds import THRESHOLDS
from jaxmh.base.arrays import Array, precise
from jaxmh.core.adapter import LEAST_CHAINS
from jaxmh.engine.chains import Chains
from jaxmh.engine.supervisor import DeadlineExceededError
from jaxmh.tuning.clustering import find_modes
from jaxmh.tuning.pilot import Pilot, run_pilot
from jaxmh.tuning.restarts import negligible

Mode = tuple[Chains, Pilot]


def log_mass(pilot: Pilot) -> float:
    """Of a mode, as if it were normal, up to a constant."""
    log_volume = 0.5 * np.linalg.slogdet(np.atleast_2d(np.cov(precise(pilot.pooled))))[1]
    return float(precise(pilot.log_densities).mean() + log_volume)


def _alone(chains: Chains, members: Array, size: int) -> Mode:
    """New chains in one mode, with the kernel tuned to it."""
    count = min(chains.num_chains, max(THRESHOLDS.explorers, 2 * size))
    chains, pilot = settle(chains.subset(np.resize(members, count)), None, repeats=2)
    return (chains, pilot) if pilot else run_pilot(chains, 1)


def _same_mode(one: Pilot, other: Pilot) -> bool:
    first, second = precise(one.pooled), precise(other.pooled)
    shift = first.mean(axis=1) - second.mean(axis=1)
    return all(
        shift @ np.linalg.solve(np.atleast_2d(np.cov(x)), shift) < 1 for x in (first, second)
    )


def _explored(chains: Chains, groups: list[Array]) -> list[Mode]:
    """Empty if the chains are best left together."""
    modes: list[Mode] = []
    size, most = chains.space.size, THRESHOLDS.most_explored
    least, worthless = -np.inf, 0
    for members in groups[:most]:
        own, mode = _alone(chains, members, size)
        chains = chains.replace(step=own.step)
        if not any(_same_mode(mode, other) for _, other in modes):
            modes.append((own, mode))
            least = max(least, log_mass(mode) - negligible(size))
        worthless += log_mass(mode) < least
    if len(groups) > most and worthless < most // 4:
        return []  # those left out may matter, so leave the verdict to R-hat
    return [(own.replace(step=chains.step), x) for own, x in modes if log_mass(x) >= least]


def _separable(chains: Chains) -> bool:
    kernel = chains.kernel
    plain = not kernel.members and kernel.proposals[0].traits.flat and kernel.group_size == 1
    return (
        plain
        and chains.space.size <= THRESHOLDS.largest_separated
        and chains.num_chains >= LEAST_CHAINS
    )


def explore(chains: Chains, labels: Array, heights: Array = None) -> list[Mode]:
    """Tuned chains and their pilot run for each labelled mode whose mass is not negligible."""
    groups = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    if len(groups) == 1 or not _separable(chains):
        return []
    if heights is not None:
        groups.sort(key=lambda members: -heights[members].mean())
    try:
        with np.errstate(all="ignore"):
            return _explored(chains, groups)
    except (np.linalg.LinAlgError, DeadlineExceededError):
        return []


def separate_modes(chains: Chains, pilot: Pilot) -> list[Mode]:
    """The same for the modes in which a pilot run shows the chains to have settled."""
    if _separable(chains) and (pilot.sluggish(chains.kernel) or pilot.scattered):
        with np.errstate(all="ignore"), contextlib.suppress(np.linalg.LinAlgError):
            labels = find_modes(pilot.with_log_density[..., : THRESHOLDS.most_sorted])
            return explore(chains, labels, pilot.log_densities.mean(axis=0)) or [(chains, pilot)]
    return [(chains, pilot)]


def merged(modes: list[Chains], count: int) -> Chains:
    """`count` chains with the first mode's kernel, dealt out among all the modes."""
    states = jax.tree.map(lambda *x: np.concatenate(x), *(mode.states for mode in modes))
    turn, home = np.divmod(np.arange(count), len(modes))
    each = modes[0].num_chains
    return modes[0].replace(states=states).subset(home * each + turn % each)
