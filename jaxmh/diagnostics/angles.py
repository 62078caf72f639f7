"""Angles are summarised with their cut moved to the far side of their circular mean."""

import math
from typing import Any, Self

import numpy as np

from jaxmh.base.arrays import Array, namespace
from jaxmh.base.module import Module
from jaxmh.base.space import Space

Turns = list[tuple[Array, Array] | None]  # for each leaf, the bounds of its angles


def centre(values: Array, period: Array) -> Array:
    """The circular mean over the first axis."""
    xp, period = namespace(values), period[None]
    phase = values * (2 * math.pi / period)
    mean = xp.arctan2(xp.sin(phase).mean(axis=0), xp.cos(phase).mean(axis=0))
    return mean * (period[0] / (2 * math.pi))


def shortest(offsets: Array, period: Array) -> Array:
    """Within half a period of zero."""
    return offsets - period * namespace(offsets, period).round(offsets / period)


class Angles(Module):
    """Flat arrays over the entries of a draw. The period of other entries is zero."""

    low: Array
    period: Array

    @classmethod
    def of(cls, turns: Turns | None, space: Space, dtype: Any) -> Self | None:
        if not turns:
            return None
        xp = namespace(turns)
        low, high = (
            xp.concatenate(
                [
                    xp.broadcast_to(xp.asarray(turn[end] if turn else 0, dtype), shape).ravel()
                    for turn, shape in zip(turns, space.shapes, strict=True)
                ]
            )
            for end in (0, 1)
        )
        return cls(low, high - low)

    @property
    def divisor(self) -> Array:
        return namespace(self).where(self.period > 0, self.period, np.ones((), self.period.dtype))

    def wrapped(self, values: Array) -> Array:
        """Flat values, with the angles between their bounds."""
        inside = self.low + (values - self.low) % self.divisor
        return namespace(self, values).where(self.period > 0, inside, values)
