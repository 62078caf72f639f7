"""Measure the shape of a peak at its own scale, where rounding and small bumps play no part.

A frame is a matrix whose columns are steps of about one standard deviation.
"""

import numpy as np

from jaxmh.base.arrays import Array
from jaxmh.search.surface import Surface

_LEAP = 30.0  # the most that a step grows or shrinks at once
_MOST_PAIRED = 24  # dimensions in which all pairs of steps are tried, for want of a gradient


def widths(surface: Surface, x: Array, height: Array, steps: Array) -> Array:
    """The multiples of `steps`, shaped (points, steps, size), at which the density has bent down by
    a half. Beside a wall the open side decides. NaN where it never does."""
    factor = np.ones(steps.shape[:2])
    short, long, flat = np.zeros_like(factor), np.full_like(factor, np.inf), factor > 0
    point, which = np.nonzero(flat)
    for _ in range(40):
        own = factor[point, which]
        offsets = own[:, None] * steps[point, which]
        drops = height[point] - surface(x[point] + np.stack([offsets, -offsets]))[0]
        bend = abs(np.where(np.isfinite(drops).all(axis=0), drops.mean(axis=0), drops.min(axis=0)))
        flat[point, which] &= bend < 0.25
        low = short[point, which] = np.where(bend < 0.25, own, short[point, which])
        high = long[point, which] = np.where(bend > 1, own, long[point, which])
        guess = own * np.clip(np.sqrt(0.5 / bend), 1 / _LEAP, _LEAP)
        done = ((bend >= 0.25) & (bend <= 1)) | (high < 1.3 * low)
        guess = np.where((guess > low) & (guess < high), guess, np.sqrt(low * high))
        factor[point, which] = np.where(done & ((bend < 0.25) | (bend > 1)), own, guess)
        if not len(point := point[~done]):
            break
        which = which[~done]
    reach = abs(factor[:, :, None] * steps).max(axis=2)
    return np.where(flat | (reach > np.finfo(surface.dtype).max / 1e3), np.nan, factor)


def _curvatures(surface: Surface, x: Array, height: Array, steps: Array) -> Array:
    """In the frame's coordinates, with the diagonal of one that `widths` has made."""
    size, found = surface.size, np.zeros(steps.shape)
    if surface.has_gradient:
        (up, uphill), (down, downhill) = (surface(x[:, None] + sign * steps) for sign in (1, -1))
        found = np.where(np.isfinite(up + down)[..., None], (downhill - uphill) @ steps.mT / 2, 0)
        found = (found + found.mT) / 2
    elif size <= _MOST_PAIRED:
        first, second = np.triu_indices(size, 1)
        signs = np.array([[1, 1], [-1, -1], [1, -1], [-1, 1]])[..., None, None, None] / 2**0.5
        at = surface(x[:, None] + signs[:, 0] * steps[:, first] + signs[:, 1] * steps[:, second])[0]
        found[:, first, second] = found[:, second, first] = (at[2] + at[3] - at[0] - at[1]) / 2
    found = np.nan_to_num(found, posinf=0, neginf=0).clip(-1, 1)
    return np.where(np.eye(size, dtype=bool), 1, found)


def frames(surface: Surface, x: Array, height: Array, covariance: Array) -> Array:
    """From a first guess at the covariances. NaN for a peak that is flat in some direction."""
    sds = np.nan_to_num(abs(np.einsum("nii->ni", covariance)) ** 0.5, nan=1, posinf=1) + 1e-300
    correlation = np.nan_to_num(covariance / sds[:, :, None] / sds[:, None]).clip(-1, 1)
    values, vectors = np.linalg.eigh(correlation)
    steps = (sds[:, :, None] * vectors * values.clip(1e-10)[:, None] ** 0.5).mT
    rough = np.arange(len(x))
    for _ in range(4):
        steps[rough] *= widths(surface, x[rough], height[rough], steps[rough])[..., None]
        rough = rough[np.isfinite(steps[rough]).all(axis=(1, 2))]
        if not len(rough) or surface.size == 1:
            break
        values, vectors = np.linalg.eigh(
            _curvatures(surface, x[rough], height[rough], steps[rough])
        )
        steps[rough] = (vectors / values.clip(0.01)[:, None] ** 0.5).mT @ steps[rough]
        if not len(rough := rough[values[:, 0] < 0.3]):
            break
    return steps.mT
