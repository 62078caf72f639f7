"""Means and spreads that merge without cancellation (Chan, Golub and LeVeque, 1979)."""

from typing import Any, Self

from jaxmh.base.arrays import Array, matmul, namespace
from jaxmh.base.module import Module


class Moments(Module):
    """Of weighted columns. `squares` sums centred squares, or all centred products if dense."""

    count: Array
    mean: Array
    squares: Array

    @classmethod
    def empty(cls, like: Array, dense: bool) -> Self:
        xp: Any = namespace(like)
        squares = xp.zeros((len(like),) * (1 + dense), like.dtype)
        return cls(xp.zeros((), like.dtype), xp.zeros(len(like), like.dtype), squares)

    @property
    def dense(self) -> bool:
        return bool(self.squares.ndim == 2)

    def _products(self, left: Array, right: Array) -> Array:
        return matmul(left, right.T) if self.dense else (left * right).sum(axis=1)

    def add(self, columns: Array, weights: Array) -> Self:
        xp = namespace(self, columns)
        columns, added = xp.where(weights > 0, columns, 0), weights.sum()
        mean = matmul(columns, weights) / xp.maximum(added, 1)
        centred, shift = columns - mean[:, None], (mean - self.mean)[:, None]
        share = added / xp.maximum(self.count + added, 1)
        between = self._products(shift * (share * self.count), shift)
        squares = self.squares + self._products(centred * weights, centred) + between
        return type(self)(self.count + added, self.mean + share * shift[:, 0], squares)

    @property
    def covariance(self) -> Array:
        return self.squares / namespace(self).maximum(self.count - 1, 1)

    @property
    def variances(self) -> Array:
        return self.covariance.diagonal() if self.dense else self.covariance
