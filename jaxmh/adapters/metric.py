"""The metric, which shapes steps, and its estimate from the positions and gradients of all chains.

With covariances C of positions and G of gradients, the Σ that solves ΣGΣ = C brings the whitened
target closest to a standard normal in Fisher divergence (Seyboldt, Carlson and Carpenter). For a
normal target it is exact wherever the chains are, so it works long before they have converged.

All of it is done in the coordinates that the current estimate whitens. Each update is then a
well-conditioned correction, even in float32, and shrinking it keeps what is already known.
"""

from typing import Any, Self

import jax
import numpy as np

from jaxmh.adapters.moments import Moments
from jaxmh.base.arrays import Array, is_traced, matmul, namespace, precise
from jaxmh.base.inputs import as_array
from jaxmh.base.module import Module


class Metric(Module):
    """The matrix L in a step scale · (L @ z): the identity, dense and lower triangular, or of low
    rank: I + U diag(stretch) Uᵀ, for a `basis` U with orthonormal columns."""

    cholesky: Array | None = None
    basis: Array = None
    stretch: Array = None

    @classmethod
    def identity_of_rank(cls, rank: int, like: Array) -> Self:
        """The basis is one of cosines, to which no direction that matters is orthogonal."""
        xp, size = namespace(like), len(like)
        waves = np.cos(np.pi * np.outer(np.arange(size) + 0.5, np.arange(rank)) / size)
        basis = xp.asarray(waves / np.linalg.norm(waves, axis=0), like.dtype)
        return cls(None, basis, xp.zeros(rank, like.dtype))

    @classmethod
    def of(cls, cholesky: Any) -> Self:
        if cholesky is None:
            return cls()
        factor = as_array(cholesky, "cholesky")
        if factor.ndim != 2 or factor.shape[0] != factor.shape[1]:
            raise ValueError(f"cholesky must be a square matrix, but has shape {factor.shape}.")
        if not is_traced(factor):
            seen = np.asarray(factor)
            if not np.isfinite(seen).all() or np.triu(seen, 1).any() or (np.diag(seen) <= 0).any():
                raise ValueError(
                    "cholesky must be finite and lower triangular with a positive diagonal. For a "
                    "covariance matrix, pass jnp.linalg.cholesky(covariance)."
                )
        return cls(factor)

    @property
    def dense(self) -> bool:
        return self.cholesky is not None

    @property
    def rank(self) -> int:
        return 0 if self.basis is None else self.basis.shape[1]

    def bind(self, space: Any) -> Self:
        if self.cholesky is None:
            return jax.tree.map(lambda x: x.astype(space.dtype), self)
        if len(self.cholesky) != space.size:
            raise ValueError(
                f"cholesky has shape {self.cholesky.shape}, but the position {space} holds "
                f"{space.size} numbers."
            )
        return type(self)(self.cholesky.astype(space.dtype))

    def times(self, vectors: Array) -> Array:
        if self.rank:
            return vectors + matmul(
                self.basis, self.stretch[:, None] * matmul(self.basis.T, vectors)
            )
        return vectors if self.cholesky is None else matmul(self.cholesky, vectors)

    def transposed_times(self, vectors: Array) -> Array:
        return self.times(vectors) if self.cholesky is None else matmul(self.cholesky.T, vectors)

    def row_lengths(self) -> Any:
        if self.rank:
            return abs(1 + matmul(self.basis**2, self.stretch * (2 + self.stretch))) ** 0.5
        return 1 if self.cholesky is None else (self.cholesky**2).sum(axis=1) ** 0.5


class Frame(Module):
    """The matrix diag(scale) @ metric. A dense metric's rows have length one."""

    scale: Array
    metric: Metric
    inverse: Metric

    @classmethod
    def of(cls, scale: Array, metric: Metric, dense: bool = False) -> Self:
        xp = namespace(scale)
        if metric.cholesky is None and not dense:
            metric = jax.tree.map(precise, metric)
            undone = 1 / (1 + metric.stretch) - 1 if metric.rank else None
            return cls(scale, metric, metric.replace(stretch=undone))
        factor = xp.eye(len(scale), dtype=scale.dtype) if not metric.dense else metric.cholesky
        lengths = Metric(factor := precise(factor)).row_lengths()
        cholesky = factor / lengths[:, None]
        return cls(scale * lengths, Metric(cholesky), Metric(xp.linalg.inv(cholesky)))

    def whiten(self, positions: Array) -> Array:
        return self.inverse.times(positions / self.scale[:, None])

    def transposed_times(self, vectors: Array) -> Array:
        return self.metric.transposed_times(vectors * self.scale[:, None])

    def inverse_transposed_times(self, vectors: Array) -> Array:
        return self.inverse.transposed_times(vectors) / self.scale[:, None]

    def inverse_size(self) -> Array:
        """The root mean square of the inverse's singular values."""
        inverse = self.inverse.cholesky
        squares = ((1 if inverse is None else inverse) / self.scale) ** 2
        return (squares.sum() / len(self.scale)) ** 0.5

    def times(self, other: "Frame") -> Self:
        if self.metric.cholesky is None:
            return self.of(self.scale * other.scale, self.metric)
        product = other.metric.transposed_times((self.metric.cholesky * other.scale).T).T
        return self.of(self.scale, Metric(product))


def _power(matrix: Array, exponent: float) -> Array:
    xp = namespace(matrix)
    values, vectors = xp.linalg.eigh(matrix)
    values = xp.maximum(values, values[-1] * np.finfo(matrix.dtype).eps)
    return matmul(vectors * values**exponent, vectors.T)


def _shrunk_correlation(covariance: Array, variances: Array, shrinkage: Array) -> Array:
    xp, spread = namespace(covariance), variances**0.5
    correlation = (1 - shrinkage) * covariance / spread / spread[:, None]
    return xp.where(np.eye(len(spread), dtype=bool), 1, correlation)


def correction(
    positions: Moments, gradients: Moments | None, information: Array, reach: Array
) -> Frame:
    """A factor M such that MMᵀ estimates Σ.

    Args:
        information: roughly how many independent points the moments hold.
        reach: how many times wider than the chains' own spread the estimate may be. Where the
            target is flat up to a wall, gradients say nothing and this bound decides.
    """
    xp, size = namespace(positions), len(positions.mean)
    tiny = float(np.finfo(positions.mean.dtype).tiny) ** 0.25
    moved = positions.variances > tiny
    spread = xp.where(moved, positions.variances, 1)
    steepness = 1 / spread
    if gradients is not None:
        steepness = xp.where(moved, xp.maximum(gradients.variances, steepness / reach**4), 1)
    # Few points give a noisy ratio, so take only part of the step that they ask for.
    log_scale = 0.25 * (xp.log(spread) - xp.log(steepness))
    trust = information / (information + 4)
    scale = xp.exp(trust * (log_scale - log_scale.mean()) + log_scale.mean())
    if not positions.dense:
        return Frame.of(scale, Metric())
    if gradients is None:
        shrinkage = size / (size + information) + 1e-5
        shape = _shrunk_correlation(positions.covariance, spread, shrinkage)
    else:
        shrinkage = (size / (size + information)) ** 2 + 1e-5
        of_positions = _shrunk_correlation(positions.covariance, spread, shrinkage)
        of_gradients = _shrunk_correlation(gradients.covariance, steepness, shrinkage)
        # Entry i of both was scaled to the same variance, sqrt(spread · steepness).
        level = (spread * steepness) ** 0.25
        levels = level * level[:, None] / level.max() ** 2
        root = xp.linalg.cholesky(of_gradients * levels)
        middle = _power(matmul(root.T, matmul(of_positions * levels, root)), 0.5)
        inverse = xp.linalg.inv(root)
        shape = matmul(inverse.T, matmul(middle, inverse))
    return Frame.of(scale, Metric(xp.linalg.cholesky(shape)))
