"""Find a wide mode that surrounds a peak, as a slab does a spike.

Every climb ends on the spike. But as a shell grows around it, the mass in the shell has a second
maximum. Frames are as in `shapes.py`.
"""

import numpy as np

from jaxmh.base.arrays import Array
from jaxmh.search.surface import Surface

_OUTSIDE = 8.0  # widths of a peak, at which whatever surrounds it prevails
_FITS = 4
_MAX_DOUBLINGS = 32  # of a shell
_WIDER = 1.5  # than the peak, in some direction, for a fit to be of anything else

Shape = tuple[Array, Array]  # a centre and a frame


def _fit_from_outside(
    surface: Surface, x: Array, frame: Array, random: np.random.Generator
) -> Shape | None:
    """A normal whose gradients match the density's at its own draws. It starts wide, and so stops
    at a slab that is wide in only some directions. None if it shrinks onto the peak."""
    size, centre, own = surface.size, x, _OUTSIDE * frame
    for _ in range(_FITS):
        white = random.standard_normal((4 * size + 32, size))
        white = np.r_[white, -white]
        heights, slopes = surface(centre + white @ own.T)
        valid = np.isfinite(heights) & np.isfinite(slopes := slopes @ own).all(axis=1)
        if valid.sum() < 2 * size + 2:
            return None
        line = np.linalg.lstsq(np.c_[white, np.ones(len(white))][valid], slopes[valid])[0]
        curvatures, axes = np.linalg.eigh(-(line[:-1] + line[:-1].T) / 2)
        stretch = axes / abs(curvatures).clip(1e-6) ** 0.5
        centre, own = centre + own @ stretch @ stretch.T @ line[-1], own @ stretch
        relative = np.linalg.solve(frame, np.c_[own, centre - x])
        if not np.isfinite(relative).all() or np.linalg.norm(relative[:, :-1], 2) < _WIDER:
            return None
    return centre, own


def _second_maxima(
    surface: Surface, shells: list[Shape], random: np.random.Generator
) -> list[Shape]:
    """Among shells that grow outwards from the peak's own."""
    size, (centres, frames) = surface.size, map(np.array, zip(*shells, strict=True))
    directions = random.standard_normal((8, size))
    directions *= size**0.5 / np.linalg.norm(directions, axis=1, keepdims=True)
    heights = surface(centres[:, None] + np.r_[directions, -directions] @ frames.mT)[0]
    mass = np.sort(heights, axis=1)[:, 7] + np.linalg.slogdet(frames)[1]
    tops = np.flatnonzero((mass[1:-1] > mass[:-2]) & (mass[1:-1] >= mass[2:])) + 1
    before = np.maximum.accumulate(mass)
    apart = [top for top in tops if (np.minimum(before, mass[top]) > mass + 1)[:top].any()]
    return [shells[top] for top in apart if mass[top] > mass[0] - 10 - size / 2]


def _find_wide_coordinates(surface: Surface, x: Array, frame: Array) -> Array:
    """Flag the coordinates along which the density falls far more slowly than the peak's shape."""
    conditional_sds = 1 / np.linalg.norm(np.linalg.pinv(frame), axis=0)
    offsets = np.diag(_OUTSIDE * conditional_sds)
    heights = surface(np.concatenate([x[None], x + offsets, x - offsets]))[0]
    drops = heights[0] - heights[1:].reshape(2, -1)
    return drops.max(axis=0) < _OUTSIDE**2 / 4  # half of the drop of a normal


def surroundings(
    surface: Surface, x: Array, frame: Array, random: np.random.Generator
) -> list[Shape]:
    """Of the peak at `x`, by shells that grow towards a fit, in its wide coordinates, or in all."""
    found = []
    if surface.has_gradient and (fit := _fit_from_outside(surface, x, frame, random)):
        axes, ratios, _ = np.linalg.svd(np.linalg.solve(frame, fit[1]))
        shares = np.arange(11) / 8  # of the way to the fit
        shells = [(x + t * (fit[0] - x), frame @ (axes * ratios**t)) for t in shares]
        found = _second_maxima(surface, shells, random)
    is_wide = _find_wide_coordinates(surface, x, frame)
    if not found and 0 < is_wide.sum() < surface.size:
        stretches = np.where(is_wide, 2.0 ** np.arange(_MAX_DOUBLINGS)[:, None], 1)
        shells = [(x, stretch[:, None] * frame) for stretch in stretches]
        found = _second_maxima(surface, shells, random)
    return found + _second_maxima(
        surface, [(x, 2.0**n * frame) for n in range(_MAX_DOUBLINGS)], random
    )
