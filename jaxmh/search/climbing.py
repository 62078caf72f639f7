"""Climb from many points at once, each with its own BFGS matrix and trust radius."""

from typing import NamedTuple, Self

import numpy as np

from jaxmh.base.arrays import Array
from jaxmh.search.surface import Surface

_FIRST_STEP = 0.03  # in a climber's units; a longer one could hop out of a narrow basin
_CLOSE = 0.01  # twice the gain that a Newton step still promises
_MOST_FAILURES = 10  # in a row


class Summits(NamedTuple):
    """Where climbs ended.

    Attributes:
        covariance: the inverse of the curvature there, roughly.
        smooth: the gradient vanished, so it is no wall, jump or singularity.
    """

    position: Array
    height: Array
    covariance: Array
    smooth: Array

    def subset(self, chosen: Array) -> Self:
        return type(self)(*(field[chosen] for field in self))


def _differences(surface: Surface, x: Array, height: Array, steps: Array) -> Array:
    """Central ones, or one-sided at a wall."""
    steps = np.maximum(steps, 8 * surface.precision * abs(x))
    offsets = steps[:, :, None] * np.eye(surface.size)
    up, down = (surface(x[:, None] + sign * offsets)[0] for sign in (1, -1))
    sides = np.isfinite(up).astype(int) + np.isfinite(down)
    up, down = (np.where(np.isfinite(side), side, height[:, None]) for side in (up, down))
    return (up - down) / (np.maximum(sides, 1) * steps)


def climb(surface: Surface, starts: Array, units: Array, correlation: Array = None) -> Summits:
    """`units` holds, for each start, a guess at each coordinate's scale.

    A start outside the support stays where it is, with a height of -inf.
    """
    height, slope = surface(starts)
    x = starts.astype(float)
    count, size = x.shape
    radius, failures = np.full(count, _FIRST_STEP), np.zeros(count, int)
    slope = _differences(surface, x, height, _FIRST_STEP * units) if slope is None else slope
    slope, inverse = slope * units, np.tile(np.eye(size), (count, 1, 1))  # both in those units
    inverse = inverse if correlation is None else correlation.copy()
    smooth, active = np.zeros(count, bool), np.flatnonzero(np.isfinite(height))
    for turn in range(50 + 3 * size):
        newton = np.einsum("nij,nj->ni", inverse[active], slope[active])
        promise, length = (newton * slope[active]).sum(axis=1), np.linalg.norm(newton, axis=1)
        smooth[active] = (promise < _CLOSE) & ((turn > 2) | (length == 0))
        going = ~smooth[active] & (failures[active] < _MOST_FAILURES) & np.isfinite(length)
        active, newton, length = active[going], newton[going], length[going]
        if not len(active):
            break
        taken = np.minimum(length, radius[active]) if turn else radius[active]
        step = newton * (taken / length)[:, None]
        reached, new_slope = surface(trial := x[active] + step * units[active])
        better = reached > height[active]
        radius[active] = np.where(better, np.maximum(4 * taken, radius[active]), taken / 5)
        failures[active] = np.where(better, 0, failures[active] + 1)
        moved, step = active[better], step[better]
        x[moved], height[moved] = trial[better], reached[better]
        if new_slope is None:
            widths = np.minimum(np.einsum("nii->ni", inverse[moved]) ** 0.5, taken[better, None])
            new_slope = _differences(surface, x[moved], height[moved], 0.3 * widths * units[moved])
        else:
            new_slope = new_slope[better]
        change, slope[moved] = slope[moved] - new_slope * units[moved], new_slope * units[moved]
        bend = (step * change).sum(axis=1)
        curved = bend > 1e-10 * np.linalg.norm(step, axis=1) * np.linalg.norm(change, axis=1)
        inverse[moved[~curved]] *= 4  # no top is in sight
        own, step, change, bend = moved[curved], step[curved], change[curved], bend[curved, None]
        pulled = np.einsum("nij,nj->ni", inverse[own], change)
        half = (0.5 + 0.5 * (change * pulled).sum(axis=1, keepdims=True) / bend) * step - pulled
        update = (step / bend)[:, :, None] * half[:, None]
        inverse[own] += update + update.mT
    return Summits(x, height, inverse * units[:, :, None] * units[:, None], smooth)


def same_hill(surface: Surface, position: Array, height: Array) -> Array:
    """For points in order of falling height, the first that each is joined to without a valley."""
    spread = np.subtract(*np.quantile(position, [0.9, 0.1], axis=0))
    x = (position - position[0]) / np.where(spread > 0, spread, 1)
    squares = (x * x).sum(axis=1)
    distances = np.nan_to_num(squares + squares[:, None] - 2 * x @ x.T, nan=np.inf)
    nearest = np.where(np.tri(len(x), k=-1, dtype=bool), distances, np.inf).argmin(axis=1)
    shares = np.array([0.11, 0.31, 0.5, 0.73, 0.92])[:, None, None]
    between = surface(position + shares * (position[nearest] - position))[0].min(axis=0)
    slack = 0.3 + 10 * surface.precision * abs(height)
    roots = np.where(between > height - slack, nearest, np.arange(len(x)))
    while (roots != roots[roots]).any():
        roots = roots[roots]
    return roots
