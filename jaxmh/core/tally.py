"""Counts of what a move did, for each chain."""

from typing import Self

import jax
import numpy as np

from jaxmh.base.arrays import Array, namespace
from jaxmh.base.module import Module
from jaxmh.core.state import Info

_EXACT = 0.03  # an energy error this small says that the step size played no part


class Tally(Module):
    """A count that a move does not need is None, and costs nothing."""

    accepted: Array
    nan: Array
    tried: Array = None  # None if the move is tried at every step
    divergent: Array = None
    exact: Array = None
    round_trips: Array = None
    remainder: Array = None  # of `accepted`, for sweeps, which accept a share of their sites

    def add(self, info: Info) -> Self:
        accepted, remainder = info.accepted, None
        if self.remainder is not None:
            accepted, remainder = divmod(self.remainder + accepted, 1)
        divergent = exact = None
        if self.divergent is not None:
            divergent, exact = info.divergent, abs(info.energy_error) < _EXACT
        flags = type(self)(accepted, info.nan, info.tried, divergent, exact, info.round_trip)
        counts = self.replace(remainder=None)
        added = jax.tree.map(lambda count, flag: count + flag.astype(np.int32), counts, flags)
        return added.replace(remainder=remainder)

    def totals(self, steps: Array, dtype: np.dtype[np.floating]) -> tuple[Array, Array]:
        """Moves accepted and moves tried, in `steps` steps."""
        accepted = self.accepted.astype(dtype)
        if self.remainder is not None:
            accepted += self.remainder.astype(dtype)
        tried = namespace(accepted).full_like(accepted, steps) if self.tried is None else self.tried
        return accepted, tried.astype(dtype)
