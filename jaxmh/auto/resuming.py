"""Decide whether a saved run can stand for a call with other starts.

Starts affect the answer only through the regions that they lead the chains to. So the call's own
search and warm-up are run, and the saved chains must visit every region that those reach.
"""

import dataclasses

import numpy as np

from jaxmh.auto import searching, settling, warmup_stages
from jaxmh.auto.request import Request
from jaxmh.auto.state import Modes, SamplingState
from jaxmh.auto.thresholds import THRESHOLDS
from jaxmh.base.arrays import Array
from jaxmh.diagnostics.convergence import rhat
from jaxmh.engine.chains import Chains
from jaxmh.engine.supervisor import Supervisor
from jaxmh.tuning.pilot import LOOKS, survey

_MAX_ROUNDS = 4  # each twice as long as the last, for chains that mix slowly
_MAX_SAVED_CHAINS = 256
_BATCH_SIZE = 1024  # new chains that are compared at once
_MAX_ROUNDING_ERRORS = 100  # in a log density that is accumulated from local changes


def _collect_snapshots(chains: Chains, thin: int) -> tuple[Chains, Array]:
    """Return the advanced chains, and snapshots shaped (snapshots, coordinates + 1, chains).

    The last coordinate is the log density, which separates modes that share a centre.
    """
    chains, states, _ = survey(chains, LOOKS, thin)
    snapshots = np.concatenate([states.position, states.log_density[:, None]], axis=1)
    return chains, snapshots.astype(float)


def _is_separated_by_coordinate(snapshots: Array, saved_points: Array, precision: float) -> Array:
    """For each chain, whether its range in some coordinate contains no saved point."""
    low = snapshots.min(axis=0)
    high = snapshots.max(axis=0)
    tolerance = _MAX_ROUNDING_ERRORS * precision * np.maximum(abs(high[-1]), 1)
    low[-1] -= tolerance
    high[-1] += tolerance
    is_separated = np.zeros(snapshots.shape[2], bool)
    for index, values in enumerate(np.sort(saved_points, axis=1)):
        first_inside = np.searchsorted(values, low[index], side="left")
        first_above = np.searchsorted(values, high[index], side="right")
        is_separated |= first_inside == first_above
    return is_separated


def _is_separated_by_plane(snapshots: Array, saved_points: Array) -> Array:
    """For each chain, whether it stays beyond all saved points in the direction of its offset.

    This detects a mode that differs a little in many coordinates. One half of the snapshots
    chooses the direction and the other half tests it, so noise is not mistaken for an offset.
    """
    points = saved_points[:-1]
    first_half, second_half = np.array_split(snapshots[:, :-1], 2)
    variance = points.var(axis=1, keepdims=True)
    offsets = first_half.mean(axis=0) - points.mean(axis=1, keepdims=True)
    directions = offsets / np.where(variance > 0, variance, np.inf)
    saved_maximum = (points.T @ directions).max(axis=0)
    projections = (second_half * directions).sum(axis=1)
    return projections.min(axis=0) > saved_maximum


def _compute_missing_weight(modes: Modes, saved_points: Array) -> float:
    """Return the total weight of the modes that hold far too few of the saved points."""
    if modes.count == 1:
        return 0.0
    labels = modes.mixture.likeliest(saved_points[:-1])
    fractions = np.bincount(labels, minlength=modes.count) / len(labels)
    return float(modes.weights[modes.weights > 4 * fractions].sum())


def _split_chains(chains: Chains) -> list[Chains]:
    group_size = chains.kernel.group_size
    batch_size = max(_BATCH_SIZE // group_size, 1) * group_size
    first_indices = range(0, chains.num_chains, batch_size)
    return [chains.subset(slice(first, first + batch_size)) for first in first_indices]


def _is_mixing(snapshots: Array) -> bool:
    return not np.any(rhat(snapshots.transpose(2, 0, 1)) > THRESHOLDS.apart)


@np.errstate(all="ignore")
def covers_starts(
    saved: SamplingState, request: Request, supervisor: Supervisor, require_proof: bool
) -> bool:
    """Return whether the starts of `request` lead to no mass that the saved run lacks.

    This costs about one default warm-up, and changes neither the saved state nor its draws.

    Args:
        supervisor: one that keeps no journal, since these steps are no part of the saved run.
        require_proof: the result is False if chains move too slowly to decide. Pass False where
            the starts may well be the saved ones, and such chains then count as covered.
    """
    options = dataclasses.replace(request.options, num_warmup=None, check=False)
    request = dataclasses.replace(request, options=options)

    saved = saved.then(saved.stage, saved.chains.replace(supervisor=supervisor))
    if saved.stage == "tune":
        saved = warmup_stages.tune(saved, request)
    searched = searching.search(request, supervisor)
    # Without jumps between modes, each new chain describes a single region.
    new_chains = warmup_stages.tune(searched._replace(modes=Modes()), request).chains

    saved_chains = saved.chains
    batches = _split_chains(new_chains)
    uncovered = [np.ones(batch.num_chains, bool) for batch in batches]
    precision = float(np.finfo(new_chains.states.log_density.dtype).eps)
    is_continuous = all(dtype.kind == "f" for dtype in request.space.dtypes)
    thin = max(settling.default_warmup(new_chains) // LOOKS, 1)
    for round_index in range(_MAX_ROUNDS):
        saved_chains, saved_snapshots = _collect_snapshots(saved_chains, thin << round_index)
        stride = -(-saved_snapshots.shape[2] // _MAX_SAVED_CHAINS)
        saved_points = np.concatenate(saved_snapshots[..., ::stride], axis=1)
        for index, batch in enumerate(batches):
            batches[index], snapshots = _collect_snapshots(batch, thin << round_index)
            is_separated = _is_separated_by_coordinate(snapshots, saved_points, precision)
            is_separated |= _is_separated_by_plane(snapshots, saved_points)
            if is_continuous and not require_proof:
                is_separated &= np.ptp(snapshots, axis=0).any(axis=0)  # a stuck chain shows no mass
            uncovered[index] &= is_separated
        missing_weight = _compute_missing_weight(searched.modes, saved_points)
        if missing_weight <= THRESHOLDS.most_missed and not any(map(np.any, uncovered)):
            return True
    return not require_proof and not _is_mixing(saved_snapshots)
