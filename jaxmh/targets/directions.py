"""Unit vectors and angles.

No one-to-one map covers a sphere or a circle without a cut. So a point moves in the space around
it, where its direction is the value, and its length has a log-normal law of its own.
"""

import math
from typing import Any

import numpy as np

from jaxmh.base.arrays import Array, is_traced, namespace
from jaxmh.base.inputs import as_array
from jaxmh.core.constraint import Constraint
from jaxmh.targets.constraints import require_bounds_fit, require_vectors

_THICKNESS = 0.3  # the sd of the log length, over that of an entry of a uniform direction


def _length(free: Array) -> Array:
    return namespace(free).sqrt((free * free).sum(axis=-1, keepdims=True))


class UnitVector(Constraint):
    """Length one along the last axis. The density is with respect to area on the sphere."""

    def forward(self, free: Array) -> Array:
        return free / _length(free)

    def inverse(self, x: Array) -> Array:
        return x / _length(x)

    def log_jacobian(self, free: Array) -> Array:
        size, log_length = free.shape[-1], namespace(free).log(_length(free))[..., 0]
        sd = _THICKNESS / size**0.5
        normal = -0.5 * (log_length / sd) ** 2 - math.log(sd * math.sqrt(2 * math.pi))
        return normal - size * log_length

    def with_auxiliary(self, free: Array, source: Any) -> Array:
        if isinstance(source, np.random.Generator):
            lengths = source.lognormal(0, _THICKNESS / free.shape[-1] ** 0.5, (*free.shape[:-1], 1))
            return free * lengths.astype(free.dtype)
        return free * _length(source)

    def inside(self, x: Array) -> Array:
        return abs(_length(x) - 1) < 1e-3

    def check_shape(self, shape: tuple[int, ...]) -> None:
        require_vectors("unit_vector", shape)


class Periodic(UnitVector):
    """Each entry is the direction of a point in a plane."""

    low: Array
    high: Array

    @property
    def turn(self) -> tuple[Array, Array]:
        return self.low, self.high

    def _bounds(self, like: Array) -> tuple[Any, Array, Array]:
        xp = namespace(self, like)
        bounds = (xp.asarray(bound).astype(like.dtype) for bound in self.turn)
        return xp, *(xp.broadcast_to(bound, like.shape) for bound in bounds)

    def forward(self, free: Array) -> Array:
        """Measured from the middle, so that an angle near zero in (-π, π) keeps its precision."""
        xp, low, high = self._bounds(free[..., 0])
        share = xp.arctan2(free[..., 1], free[..., 0]) / (2 * math.pi)
        x = (low + high) / 2 + (high - low) * share
        return xp.where((x < low) | (x >= high), low, x)

    def inverse(self, x: Array) -> Array:
        xp, low, high = self._bounds(x)
        angle = 2 * math.pi * (x - (low + high) / 2) / (high - low)
        return xp.stack([xp.cos(angle), xp.sin(angle)], axis=-1)

    def log_jacobian(self, free: Array) -> Array:
        xp, low, high = self._bounds(free[..., 0])
        return super().log_jacobian(free) + xp.log((high - low) / (2 * math.pi))

    def inside(self, x: Array) -> Array:
        return namespace(x).isfinite(x)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        require_bounds_fit(self.turn, shape)


unit_vector = UnitVector()


def periodic(low: Any, high: Any) -> Constraint:
    """The constraint of an angle or a phase, for which `low` and `high` are the same point.

    Chains cross that point freely, and draws lie in [low, high). Bounds may be arrays.
    """
    low, high = as_array(low, "low"), as_array(high, "high")
    if not is_traced((low, high)):
        period = np.asarray(high) - np.asarray(low)
        if not np.all((period > 0) & (period < np.inf)):
            raise ValueError(f"periodic needs finite bounds, low < high, but got {low} and {high}.")
    return Periodic(low, high)
