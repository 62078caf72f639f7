"""Smooth maps from the real numbers onto constrained sets, with their Jacobians.

Each map works on the last axis of a leaf and leaves earlier axes alone, so it serves one position
and a whole array of draws alike.
"""

from typing import Any

import numpy as np

from jaxmh.base.arrays import Array, is_traced, namespace
from jaxmh.base.inputs import as_array
from jaxmh.core.constraint import Constraint


def _exp(x: Array) -> Array:
    with np.errstate(over="ignore"):
        return namespace(x).exp(x)


def require_bounds_fit(bounds: tuple[Array, Array], shape: tuple[int, ...]) -> None:
    for bound in bounds:
        fits = zip(bound.shape[::-1], shape[::-1], strict=False)
        if bound.ndim > len(shape) or any(have not in (1, need) for have, need in fits):
            raise ValueError(f"Bounds of shape {bound.shape} do not fit a leaf of {shape}.")


def require_vectors(name: str, shape: tuple[int, ...]) -> None:
    if not shape or shape[-1] < 2:
        raise ValueError(f"jaxmh.{name} needs a last axis of 2 or more, but got shape {shape}.")


class Positive(Constraint):
    """The constraint x > 0."""

    def forward(self, free: Array) -> Array:
        return _exp(free)

    def inverse(self, x: Array) -> Array:
        return namespace(x).log(x)

    def log_jacobian(self, free: Array) -> Array:
        return free

    def inside(self, x: Array) -> Array:
        return (x > 0) & (x < np.inf)


class Interval(Constraint):
    low: Array
    high: Array

    def _bounds(self, like: Array) -> tuple[Any, Array, Array, Array, Array]:
        """The bounds with zero for infinity, which would put NaN in gradients."""
        xp = namespace(self, like)
        low, high = (xp.asarray(bound).astype(like.dtype) for bound in (self.low, self.high))
        below, above = xp.isfinite(low), xp.isfinite(high)
        return xp, xp.where(below, low, 0), xp.where(above, high, 0), below, above

    def forward(self, free: Array) -> Array:
        xp, low, high, below, above = self._bounds(free)
        # Measured from the nearer bound, so that a bound at zero keeps full precision.
        small = xp.exp(xp.where(free < 0, free, -free))
        inset = (high - low) * (small / (1 + small))
        between = xp.where(free < 0, low + inset, high - inset)
        gap = _exp(xp.where(below ^ above, free, 0))
        one_sided = xp.where(below, low + gap, xp.where(above, high - gap, free))
        return xp.where(below & above, between, one_sided)

    def inverse(self, x: Array) -> Array:
        xp, low, high, below, above = self._bounds(x)
        up, down = xp.log(xp.where(below, x - low, 1)), xp.log(xp.where(above, high - x, 1))
        return xp.where(below & above, up - down, xp.where(below | above, up + down, x))

    def log_jacobian(self, free: Array) -> Array:
        xp, low, high, below, above = self._bounds(free)
        width = xp.where(below & above, high - low, 1)
        between = xp.log(width) + free - 2 * xp.logaddexp(free, 0.0)
        return xp.where(below & above, between, xp.where(below | above, free, 0))

    def inside(self, x: Array) -> Array:
        return (x > self.low.astype(x.dtype)) & (x < self.high.astype(x.dtype))

    def check_shape(self, shape: tuple[int, ...]) -> None:
        require_bounds_fit((self.low, self.high), shape)


class _OnVectors(Constraint):
    def check_shape(self, shape: tuple[int, ...]) -> None:
        require_vectors(type(self).__name__.lower(), shape)


class Simplex(_OnVectors):
    """The constraint of positive entries that sum to one along the last axis."""

    def _log_forward(self, free: Array) -> Array:
        xp = namespace(free)
        logits = xp.concatenate([free, xp.zeros_like(free[..., :1])], axis=-1)
        logits = logits - logits.max(axis=-1, keepdims=True)
        return logits - xp.log(xp.exp(logits).sum(axis=-1, keepdims=True))

    def forward(self, free: Array) -> Array:
        return _exp(self._log_forward(free))

    def inverse(self, x: Array) -> Array:
        logs = namespace(x).log(x)
        return logs[..., :-1] - logs[..., -1:]

    def log_jacobian(self, free: Array) -> Array:
        return self._log_forward(free)

    def inside(self, x: Array) -> Array:
        return (x > 0) & (abs(x.sum(axis=-1, keepdims=True) - 1) < 1e-3)


class Ordered(_OnVectors):
    """The constraint of entries that increase along the last axis."""

    def forward(self, free: Array) -> Array:
        gaps = namespace(free).concatenate([free[..., :1], _exp(free[..., 1:])], axis=-1)
        return gaps.cumsum(axis=-1)

    def inverse(self, x: Array) -> Array:
        xp = namespace(x)
        return xp.concatenate([x[..., :1], xp.log(xp.diff(x))], axis=-1)

    def log_jacobian(self, free: Array) -> Array:
        return free[..., 1:]

    def inside(self, x: Array) -> Array:
        return (x[..., 1:] > x[..., :-1]) & (x[..., 1:] < np.inf)


positive, simplex, ordered = Positive(), Simplex(), Ordered()


def interval(low: Any, high: Any) -> Constraint:
    """The constraint low < x < high. Bounds may be arrays, and any of them may be infinite."""
    low, high = as_array(low, "low"), as_array(high, "high")
    if not is_traced((low, high)) and not np.all(np.asarray(low) < np.asarray(high)):
        raise ValueError(
            f"interval needs low < high, but got {low} and {high}. To fix a parameter, leave it "
            "out of the position and write its value in the density."
        )
    return Interval(low, high)
