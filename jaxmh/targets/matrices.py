"""Constraints on the matrices that a leaf's last two axes hold.

The unconstrained form is a vector of the lower triangle's entries, row by row.
"""

import math

import numpy as np

from jaxmh.base.arrays import Array, matmul, namespace
from jaxmh.core.constraint import Constraint

_ROUNDING = 1e-3  # that a start may have, as a share of an entry's natural size


def _side(free: Array, offset: int) -> int:
    """Of a matrix with these entries on and below its diagonal number `offset`."""
    return (math.isqrt(8 * free.shape[-1] + 1) - 1) // 2 - offset


def _triangle(free: Array, offset: int) -> Array:
    """That matrix, with zeros elsewhere."""
    xp, side = namespace(free), _side(free, offset)
    places = np.zeros((side, side), np.int32)
    places[np.tril_indices(side, offset)] = 1 + np.arange(free.shape[-1])
    return xp.concatenate([xp.zeros_like(free[..., :1]), free], axis=-1)[..., places]


def _eye(matrices: Array) -> Array:
    side = matrices.shape[-1]
    return np.eye(side, dtype=bool).reshape((1,) * (matrices.ndim - 2) + (side, side))


def _diagonal(matrices: Array) -> Array:
    return namespace(matrices).diagonal(matrices, axis1=-2, axis2=-1)


class _OnMatrices(Constraint):
    name, least = "", 1

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if len(shape) < 2 or not shape[-2] == shape[-1] >= self.least:
            raise ValueError(
                f"jaxmh.{self.name} needs square matrices of side {self.least} or more on the last "
                f"two axes, but got shape {shape}."
            )


class CorrelationCholesky(_OnMatrices):
    """Lower triangular, with rows of length one and a positive diagonal.

    Each entry takes the share tanh(free) of the length that its row has left.
    """

    name, least = "correlation_cholesky", 2

    def _shrinkage(self, free: Array) -> tuple[Array, Array, Array]:
        """The triangle, the log of what each entry leaves, and that of the length before it."""
        y = _triangle(free, -1)
        own = math.log(2) - namespace(y).logaddexp(y, -y)
        return y, own, own.cumsum(axis=-1) - own

    def forward(self, free: Array) -> Array:
        xp, (y, _, left) = namespace(free), self._shrinkage(free)
        eye = _eye(y)
        first = eye & (np.arange(y.shape[-1]) == 0)  # exactly one, however log 2 rounds
        return xp.where(first, 1, xp.where(eye, 1, xp.tanh(y)) * xp.exp(left))

    def inverse(self, x: Array) -> Array:
        xp, (row, column) = namespace(x), np.tril_indices(x.shape[-1], -1)
        from_here = (x * x)[..., ::-1].cumsum(axis=-1)[..., ::-1]
        return xp.arcsinh(x[..., row, column] / xp.sqrt(from_here[..., row, column + 1]))

    def log_jacobian(self, free: Array) -> Array:
        _, own, left = self._shrinkage(free)
        return (2 * own + left)[(..., *np.tril_indices(_side(free, -1), -1))]

    def inside(self, x: Array) -> Array:
        lower = (namespace(x).triu(x, 1) == 0).all(axis=-1)
        return lower & (_diagonal(x) > 0) & (abs((x * x).sum(axis=-1) - 1) < _ROUNDING)


class PositiveDefinite(_OnMatrices):
    """LLᵀ, where L is diag(exp(free)) times a triangle with ones on its diagonal.

    The entries below the diagonal then have no units, whatever those of the variables.
    """

    name = "positive_definite"

    def forward(self, free: Array) -> Array:
        xp, y = namespace(free), _triangle(free, 0)
        eye = _eye(y)
        with np.errstate(over="ignore", invalid="ignore"):
            factor = xp.exp(_diagonal(y))[..., None] * xp.where(eye, 1, y)
            product = matmul(factor, factor.swapaxes(-1, -2))
        return xp.tril(product) + xp.tril(product, -1).swapaxes(-1, -2)

    def inverse(self, x: Array) -> Array:
        xp, side = namespace(x), x.shape[-1]
        eye = _eye(x)
        try:
            factor = xp.linalg.cholesky(x)
        except np.linalg.LinAlgError:  # where JAX gives NaN, for that matrix alone
            if x.ndim > 2:
                return np.stack([self.inverse(one) for one in x])
            factor = np.nan * x
        scales = _diagonal(factor)[..., None]
        return xp.where(eye, xp.log(scales), factor / scales)[(..., *np.tril_indices(side))]

    def log_jacobian(self, free: Array) -> Array:
        return math.log(2) + (_side(free, 0) + 1) * _diagonal(_triangle(free, 0))

    def inside(self, x: Array) -> Array:
        variances = _diagonal(x)
        sizes = abs(variances) ** 0.5
        skew = abs(x - x.swapaxes(-1, -2)) <= _ROUNDING * sizes[..., None] * sizes[..., None, :]
        return skew.all(axis=-1) & (variances > 0) & (variances < np.inf)


correlation_cholesky, positive_definite = CorrelationCholesky(), PositiveDefinite()
