"""Differential evolution (ter Braak, 2006): steps along the differences between other chains."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.base.arguments import require_positive_fields
from jaxmh.base.arrays import Array, PyTree
from jaxmh.base.inputs import as_count, as_positive
from jaxmh.base.module import static
from jaxmh.base.space import Space
from jaxmh.core.acceptance import Acceptance
from jaxmh.core.kernel import accept_or_reject
from jaxmh.core.noise import Stream, integer_below
from jaxmh.core.proposal import Move, Proposal
from jaxmh.core.state import Info, State
from jaxmh.core.target import Target
from jaxmh.core.traits import Traits

_LEAPS = 0.1  # share of steps that take the whole difference, which can join two modes
_NUDGES = 0.05  # share of plain normal steps, which free a group that has collapsed
_NUDGE_RANGE = 20.0  # their sizes are log-uniform from exp(-20) to 1, to suit any scale


class DifferentialEvolution(Proposal):
    """An ensemble move for real positions that needs no gradient and no preconditioner.

    Chains form groups. Each half of a group moves in turn along the difference of two chains in
    the other half, which stands still meanwhile.

    Args:
        scale: multiplies the usual factor, 2.38 / sqrt(2 · dimension).
        group_size: an even divisor of the number of chains. It mixes best when it is well over
            twice the dimension.
    """

    scale: Array
    group: int = static()

    def __init__(self, scale: float = 1.0, *, group_size: int = 64) -> None:
        self._assign(scale=as_positive(scale, "scale"), group=as_count(group_size, "group_size", 4))
        if self.group % 2 or np.shape(self.scale) != ():
            raise ValueError(
                "DifferentialEvolution needs one number as scale and an even group_size."
            )

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        return Traits(flat=True, scale=True, group_size=self.group)

    def bind(self, space: Space) -> tuple[Self, Space]:
        require_positive_fields(self, "scale")
        as_count(self.group, "group_size", 4)
        space = space.as_real()
        return self.replace(scale=self.scale.astype(space.dtype)), space

    def noise(self, stream: Stream, space: Space) -> tuple[Array, ...]:
        half = self.group // 2
        first = integer_below(stream.words(), half)
        second = (first + 1 + integer_below(stream.words(), half - 1)) % half
        kind = stream.uniform().astype(space.dtype)
        nudge = kind < _NUDGES
        factor = jnp.where(kind > 1 - _LEAPS, 1, self.scale * (2.38 / (2 * space.size) ** 0.5))
        size = jnp.where(nudge, jnp.exp(-_NUDGE_RANGE / _NUDGES * kind), 0)
        normal = stream.normal(space.size).astype(space.dtype)
        return first, second, jnp.where(nudge, 0, factor), size * normal

    def update(
        self, noise: PyTree, state: State, target: Target, acceptance: Acceptance
    ) -> tuple[State, Info]:
        half = self.group // 2

        def split(leaf: Array) -> Array:
            grouped = leaf.reshape(*leaf.shape[:-1], -1, 2, half)
            return jnp.moveaxis(grouped, -2, 0).reshape(2, *leaf.shape[:-1], -1)

        def join(leaf: Array) -> Array:
            grouped = leaf.reshape(*leaf.shape[:-1], -1, half)
            return jnp.moveaxis(grouped, 0, -2).reshape(*leaf.shape[1:-1], -1)

        def move_half(others: Array, inputs: Any) -> tuple[Array, tuple[State, Info]]:
            (threshold, (first, second, factor, nudge)), movers, rest, words = inputs

            def pick(members: Array) -> Array:
                pool, members = others.reshape(len(others), -1, half), members.reshape(1, -1, half)
                return jnp.take_along_axis(pool, members, -1, "clip").reshape(others.shape)

            step = factor * (pick(first) - pick(second)) + nudge
            own = target.replace(others=rest, words=words)
            move = Move(own.evaluate(movers.position + step))
            movers, info = accept_or_reject(move, threshold, movers, own, acceptance)
            return movers.position, (movers, info)

        halves = jax.tree.map(split, (noise, state, target.others, target.words))
        _, moved = jax.lax.scan(move_half, split(state.position)[1], halves)
        return jax.tree.map(join, moved)
