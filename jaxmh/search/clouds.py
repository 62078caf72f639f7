"""Where to look: clouds of every size around the start and the modes that are known."""

from typing import NamedTuple

import numpy as np

from jaxmh.base.arrays import Array

_RADII = (0.1, 100.0)  # in a cloud's units
_NEAREST_END = 12.0  # minus the log of a distance from a bound, as a share of the interval
_POINTS = 64  # in a cloud


class Region(NamedTuple):
    """Centres of clouds, with the chance of each and the width of the density there.

    Attributes:
        bounded: the coordinates that a constraint maps onto an interval.
    """

    centres: Array
    chances: Array
    widths: Array
    bounded: Array


def clouds(region: Region, count: int, random: np.random.Generator) -> tuple[Array, Array]:
    """About `count` points, and the scale of each in every coordinate.

    A cloud's unit is 1, each coordinate's own size or width, or the size of the largest. Half of
    the clouds leave some coordinates as they are, so that those that fit already go on fitting.
    """
    number, size = max(count // _POINTS, 8), len(region.bounded)
    which = random.choice(len(region.centres), number, p=region.chances / region.chances.sum())
    centres, widths = region.centres[which], region.widths[which]
    own = np.where(centres == 0, widths, abs(centres)) / 10
    choices = [np.ones_like(own), own, 10 * widths, own.max(axis=1, keepdims=True) + 0 * own]
    units = np.choose(random.choice(4, (number, 1), p=[0.4, 0.2, 0.2, 0.2]), choices)
    radii = np.geomspace(*_RADII, number)[:, None]
    share = np.where(random.random((number, 1)) < 0.5, 1, random.uniform(0, 1, (number, 1)))
    luck = random.random((number, size))
    moved = (luck < share) | (luck == luck.min(axis=1, keepdims=True))
    uniform = moved & region.bounded
    scales = np.where(uniform, 1, np.where(moved, radii * units, widths))
    noise = random.standard_normal((number, _POINTS, size), np.float32)
    points = centres[:, None] + (moved * scales)[:, None] * noise
    if uniform.any():  # a logistic number is uniform in the natural space
        cloud, coordinate = np.nonzero(uniform)
        even = random.logistic(size=(len(cloud), _POINTS))
        # Modes crowd near a bound that is small beside the other, as short periods do.
        by_ends = random.uniform(-_NEAREST_END, _NEAREST_END, even.shape)
        points[cloud, :, coordinate] = np.where(random.random(even.shape) < 0.6, even, by_ends)
    return points.reshape(-1, size), scales.repeat(_POINTS, axis=0)
