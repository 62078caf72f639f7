"""Find the few directions in which a diagonal metric is most wrong, from a window's last points.

Where the metric is right, a position and its gradient cancel. So the directions are the principal
ones of their sum, and a normal target adds no noise to it, however few the points. Half the chains
choose the directions and the other half measure them, so that chance is not taken for shape.
"""

from typing import Self

import numpy as np

from jaxmh.adapters.metric import Metric, correction
from jaxmh.adapters.moments import Moments
from jaxmh.base.arrays import Array, matmul, namespace
from jaxmh.base.module import Module

_MOST_POINTS = 768
_MOST_NUMBERS = 2**22
_POWER_STEPS = 3
_LEAST_FACTOR = 1.25  # a direction that is wrong by less is left as it is


class Recent(Module):
    """Positions and gradients shaped (2, entries, points), in two halves, and their weights."""

    positions: Array
    gradients: Array
    weights: Array

    @classmethod
    def empty(cls, like: Array) -> Self:
        xp, count = namespace(like), int(np.clip(_MOST_NUMBERS // len(like), 64, _MOST_POINTS)) // 2
        points = xp.zeros((2, len(like), count), np.float32)
        return cls(points, points, xp.zeros((2, count), np.float32))

    def add(self, positions: Array, gradients: Array, weights: Array) -> Self:
        """Of chains on the last axis. The oldest points make room."""
        xp, count = namespace(weights), min(len(weights) // 2, self.weights.shape[1] // 4)

        def pushed(old: Array, new: Array) -> Array:
            halves = xp.stack([new[..., : 2 * count : 2], new[..., 1 : 2 * count : 2]])
            return xp.concatenate([halves.astype(old.dtype), old[..., :-count]], axis=-1)

        given = (xp.where(weights > 0, x, 0) for x in (positions, gradients, weights))
        return type(self)(*map(pushed, vars(self).values(), given))

    def centred(self, scale: Array) -> tuple[Array, Array]:
        """In units of the `scale`, and zero where the weight is."""
        xp, weights = namespace(scale), self.weights[:, None].astype(scale.dtype)

        def about_mean(points: Array) -> Array:
            mean = (points * weights).sum(axis=(0, 2), keepdims=True) / xp.maximum(weights.sum(), 1)
            return (points - mean) * weights

        unit = scale[None, :, None]
        positions, gradients = (x.astype(scale.dtype) for x in (self.positions, self.gradients))
        return about_mean(positions / unit), about_mean(gradients * unit)


def low_rank_metric(
    positions: Array, gradients: Array, weights: Array, old: Metric, reach: Array
) -> Metric:
    """For points from `Recent.centred`, with as many directions as the `old` one.

    `reach` is as in `correction`.
    """
    xp, misfit = namespace(positions), positions[0] + gradients[0]
    basis, weights = old.basis, weights[1].astype(positions.dtype)
    for _ in range(_POWER_STEPS):
        # The old basis keeps the rank full where there is no misfit.
        pulled = matmul(misfit, matmul(misfit.T, basis))
        basis = xp.linalg.qr(pulled + 1e-6 * (1 + abs(pulled).max()) * basis)[0]
    blank = Moments.empty(old.stretch, dense=True)
    first, second = (blank.add(matmul(basis.T, x[1]), weights) for x in (positions, gradients))
    change = correction(first, second, weights.sum(), 1.5 * reach)
    axes, factors, _ = xp.linalg.svd(change.scale[:, None] * change.metric.cholesky)
    clear = abs(xp.log(factors)) > np.log(_LEAST_FACTOR).item()
    return Metric(None, matmul(basis, axes), xp.where(clear, factors - 1, 0))
