"""Move chains that are hopelessly behind, and leave alone those in a real second mode.

A low density alone proves nothing: a wide mode can hold most of the mass. A chain is behind only
if its density times the volume around it is negligible. For a chain that moves, the volume is taken
to be as large as is plausible. For one that cannot, the steepness of the density gives it. So it
does in very many dimensions, where any gap would be plausible and stragglers return only slowly.
"""

from typing import Self

import jax
import numpy as np

from jaxmh.base.arrays import Array, namespace, precise
from jaxmh.base.module import Module
from jaxmh.base.space import Space
from jaxmh.core.state import State

_WIDEST = 1000.0  # how many times wider than another a mode may be
_MANY = 128  # dimensions
_STALLED = 0.2  # a chain that closed less of its gap than this in a window is not catching up


def negligible(size: int) -> float:
    """A gap in log mass beyond both the chains' own scatter and any weight that matters."""
    return 10 + 3 * size**0.5


class Trail(Module):
    """Sums for each chain over a window of rounds."""

    rounds: Array
    first_log_density: Array
    log_density: Array
    squared_gradient: Array | None

    @classmethod
    def starting_at(cls, state: State, like: Array) -> Self:
        xp, space = namespace(state), Space.of_chains(state.position)
        value = state.log_density.astype(like.dtype)
        zeros = xp.zeros_like(value)
        squares = None if state.gradient is None else xp.zeros((space.size, len(value)), like.dtype)
        return cls(xp.zeros_like(like), value, zeros, squares)

    def add(self, state: State) -> Self:
        squares = self.squared_gradient
        if squares is not None:
            squares = squares + precise(Space.of_chains(state.position).ravel(state.gradient)) ** 2
        return self.replace(
            rounds=self.rounds + 1,
            log_density=self.log_density + state.log_density.astype(self.rounds.dtype),
            squared_gradient=squares,
        )

    def gaps(self, state: State, reference: Array, stuck: Array) -> Array:
        """How far each chain's log mass is below that of the chain `reference`, at least."""
        xp, size = namespace(self), Space.of_chains(state.position).size
        highest = xp.maximum(
            self.log_density / self.rounds, state.log_density.astype(self.rounds.dtype)
        )
        extra_volume = size * np.log(_WIDEST).item()
        if self.squared_gradient is not None:
            # In a flat direction the gradient is zero, and the volume is set by walls.
            floor = 1e-12 * self.squared_gradient[:, reference, None] + 1e-30
            room = -0.5 * xp.log(self.squared_gradient + floor).sum(axis=0)
            extra_volume = xp.where(
                stuck | (size > _MANY), xp.maximum(room - room[reference], 0), extra_volume
            )
        gaps = highest[reference] - highest - extra_volume
        return xp.where(xp.isfinite(highest), xp.nan_to_num(gaps), np.inf)


def leading(log_density: Array, size: int) -> Array:
    """The chains that tuning should listen to: all but those far below the median."""
    xp = namespace(log_density)
    value = xp.where(xp.isfinite(log_density), log_density, -np.inf)
    return (value >= xp.sort(value)[len(value) // 2] - negligible(size)) & (value > -np.inf)


def restarted(state: State, trail: Trail, stuck: Array, allowed: Array, final: Array) -> State:
    """Give the chains that are behind the states of others.

    They must have stalled, and at first they are measured against the median chain, so that the
    first to find some mode does not draw in all the rest. A `final` restart measures against the
    best chain.
    """
    xp, space = namespace(state), Space.of_chains(state.position)
    value = state.log_density.astype(trail.rounds.dtype)
    ranked = xp.argsort(xp.where(xp.isnan(trail.log_density), -np.inf, trail.log_density))
    gaps = trail.gaps(state, ranked[xp.where(final, len(value) - 1, len(value) // 2)], stuck)
    stalled = ~(value - trail.first_log_density > _STALLED * gaps)
    lagging = gaps > negligible(space.size)
    behind = allowed & lagging & stalled & (value != np.inf)
    donors = xp.argsort(lagging, stable=True)
    turn = xp.cumsum(behind.astype(donors.dtype)) % xp.maximum(
        (~lagging).sum().astype(donors.dtype), 1
    )
    source = xp.where(behind, donors[turn], xp.arange(len(value), dtype=donors.dtype))
    return jax.tree.map(lambda leaf: leaf[..., source], state)
