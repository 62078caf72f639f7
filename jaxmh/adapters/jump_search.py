"""Tune a scale by how far chains move."""

from typing import Any, Self

import jax

from jaxmh.base.arrays import Array, namespace
from jaxmh.base.space import Space
from jaxmh.core.adapter import Adapter, Round, Setting, Window

_NEAR, _FAR = 0.15, 4.0  # how far from the best log scale it looks


class JumpSearch(Adapter):
    """Climbs to the scale at which chains travel furthest, for a proposal whose acceptance does not
    rise as its scale falls. Rounds take turns a little above and below the best so far, and look
    further while neither moves a chain.

    Attributes:
        side: +1 or -1, for the next round.
        above: the squared jump of the last round above.
    """

    log_step: Array
    radius: Array
    side: Array
    above: Array
    before: Array

    @classmethod
    def start(cls, setting: Setting) -> Self:
        zero = setting.zero
        before = namespace(zero).zeros((setting.size, setting.num_chains), zero.dtype)
        return cls(zero, zero + _NEAR, zero + 1, zero, before)

    def update(self, seen: Round) -> Self:
        xp, position = namespace(seen.gain), seen.state.position
        x = Space.of_chains(position).ravel(position).astype(seen.gain.dtype)
        squares = xp.where(seen.weights > 0, ((x - self.before) ** 2).sum(axis=0), 0)
        movers = (squares > 0).astype(x.dtype).sum()
        jump = seen.rates.accepted * squares.sum() / xp.maximum(movers, 1)
        stuck = self.above + jump == 0
        lead = (self.above - jump) / xp.where(stuck, 1, self.above + jump)
        shift = lead * xp.maximum(self.radius, seen.gain)
        radius = xp.where(stuck & seen.window.searching, (2 * self.radius) % _FAR + _NEAR, _NEAR)
        compared = self.side < 0
        updated = self.replace(
            log_step=xp.where(compared, self.log_step + shift, self.log_step),
            radius=xp.where(compared, radius, self.radius),
            side=-self.side,
            above=jump,
        )
        kept = jax.tree.map(lambda new, old: xp.where(seen.gain > 0, new, old), updated, self)
        return kept.replace(before=x)

    def apply(self, proposal: Any, window: Window) -> Any:
        return proposal.scaled(namespace(self).exp(self.log_step + self.side * self.radius))
