"""Moves on discrete arrays. With a `Local` target, a step costs as much as its edit."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.base.arguments import require_positive_fields
from jaxmh.base.arrays import Array, PyTree, any_per_chain, is_traced
from jaxmh.base.inputs import as_array, as_count, as_positive
from jaxmh.base.space import Space
from jaxmh.core.acceptance import Acceptance, decide
from jaxmh.core.kernel import accept_or_reject
from jaxmh.core.noise import Stream, integer_below
from jaxmh.core.proposal import Move, Proposal
from jaxmh.core.state import Info, State
from jaxmh.core.target import Target
from jaxmh.core.traits import Traits
from jaxmh.proposals.vector import flat_like

Change = tuple[Array, Array]


def _at(x: Array, sites: Array) -> Array:
    """Each chain's entries at its own flat `sites`."""
    return jnp.take_along_axis(x.reshape(-1, x.shape[-1]), sites, axis=0, mode="promise_in_bounds")


class EditProposal(Proposal):
    """A symmetric change to one array. By default, an edit is some sites and their new values."""

    traits = Traits(own_support=True, local_change="change")

    def edit(self, noise: PyTree, x: Array) -> Change:
        raise NotImplementedError

    def corrected_edit(self, noise: PyTree, x: Array) -> tuple[Change, Any]:
        return self.edit(noise, x), 0.0

    def example_edit(self, dtype: Any) -> Change:
        return np.zeros(1, np.int32), np.zeros(1, dtype)

    def with_corners(self, noise: PyTree, size: int) -> PyTree:
        """For the checker: with more of the edits that chance rarely gives."""
        return noise

    def apply(self, x: Array, edit: Change, accepted: Array) -> Array:
        sites, values = edit
        values = jnp.where(accepted[None], values, _at(x, sites))
        chains = jnp.arange(x.shape[-1], dtype=sites.dtype)
        flat = x.reshape(-1, x.shape[-1]).at[sites, chains].set(values, mode="promise_in_bounds")
        return flat.reshape(x.shape)

    def bind(self, space: Space) -> tuple[Self, Space]:
        if space.structure.num_nodes != 1:
            raise TypeError(
                f"{type(self).__name__} moves one array, but the position is {space}. "
                "Choose the array with jaxmh.Block."
            )
        return self, space

    def propose(self, noise: PyTree, state: State, target: Target) -> Move:
        x = state.position
        edit, correction = self.corrected_edit(noise, x)
        return Move(target.evaluate(self.apply(x, edit, jnp.ones(x.shape[-1], bool))), correction)

    def update(
        self, noise: PyTree, state: State, target: Target, acceptance: Acceptance
    ) -> tuple[State, Info]:
        threshold, own_noise = noise
        if not target.knows_change(self, target.path):
            move = self.propose(own_noise, state, target)
            return accept_or_reject(move, threshold, state, target, acceptance)
        # Without the barrier XLA reads the old array while writing the new, and so copies it.
        edit, correction = self.corrected_edit(own_noise, state.position)
        edit, correction = jax.lax.optimization_barrier((edit, jnp.asarray(correction)))
        change = target.change(self, state.position, *edit).astype(state.log_density.dtype)
        info = decide(
            target.tempered(change) + correction.astype(change.dtype), threshold, acceptance
        )
        # Kahan's sum, so that the cached density does not drift.
        added = jnp.where(info.accepted, change, 0) + state.rounding
        total = state.log_density + added
        rounding = jnp.where(jnp.isfinite(total), added - (total - state.log_density), 0)
        position = self.apply(state.position, edit, info.accepted)
        return state.replace(position=position, log_density=total, rounding=rounding), info


class SingleSite(EditProposal):
    """Give one random entry of an array another of its possible values.

    Args:
        values: their number, for 0..values-1, or a list of them such as [-1, 1].
    """

    values: Array

    touched = 1

    def __init__(self, values: Any = 2) -> None:
        if np.ndim(values) == 0:
            values = np.arange(as_count(values, "values", 2))
        values = as_array(values, "values")
        if (
            values.ndim != 1
            or len(values) < 2
            or not (is_traced(values) or len(np.unique(values)) == len(values))
        ):
            raise ValueError(f"values must list two or more different values, but got {values}.")
        self._assign(values=values.copy()[values.argsort()])

    def bind(self, space: Space) -> tuple[Self, Space]:
        super().bind(space)
        if not is_traced(self.values):
            given = np.asarray(self.values)
            if (given.astype(space.dtype) != given).any():
                raise TypeError(f"A position of {space.dtype} cannot hold the values {given}.")
        return self.replace(values=self.values.astype(space.dtype)), space

    def start_faults(self, positions: Array) -> dict[str, Array]:
        known = self.values[self._rank(positions)] == positions
        return {"an entry is not one of SingleSite's values": any_per_chain(~known)}

    def scatter(self, stream: Stream, positions: Array, radius: Array, absolute: bool) -> Array:
        shape, uniform = positions.shape, 0.5 + 0.5 * stream.centred_uniform(positions[..., 0].size)
        drawn = self.values[(uniform * len(self.values)).astype(int) % len(self.values)].reshape(
            shape
        )
        redrawn = abs(stream.centred_uniform(len(uniform))).reshape(shape) < radius
        return np.where(redrawn & np.isin(positions, self.values), drawn, positions)

    def uniform(self, random: Any, space: Space, count: int) -> tuple[Array, float]:
        drawn = random.choice(np.asarray(self.values), (count, *space.shapes[0]))
        return drawn, space.size * math.log(len(self.values))

    def _rank(self, x: Array) -> Array:
        method = "compare_all" if len(self.values) <= 32 else "scan"
        return jnp.searchsorted(self.values, x, method=method).clip(max=len(self.values) - 1)

    def noise(self, stream: Stream, space: Space) -> Change:
        # One choice in size + 1 changes nothing; else the parity of the flips could be periodic.
        site = integer_below(stream.words(), space.size + 1)
        shift = 1 + integer_below(stream.words(), len(self.values) - 1)
        return (site % space.size)[None], jnp.where(site < space.size, shift, 0)[None]

    def edit(self, noise: Change, x: Array) -> Change:
        sites, shift = noise
        old = _at(x, sites)
        rank, count = self._rank(old).astype(np.int32), len(self.values)
        new = self.values[jnp.where(rank + shift < count, rank + shift, rank + shift - count)]
        # If another kernel has left some other value here, no move could lead back to it.
        return sites, jnp.where(self.values[rank] == old, new, old)


class _Rearrangement(EditProposal):
    """Picks two places, which may be the same one: that keeps the chain aperiodic."""

    touched = 2

    def bind(self, space: Space) -> tuple[Self, Space]:
        super().bind(space)
        if len(space.shapes[0]) != 1:
            raise TypeError(
                f"{type(self).__name__} rearranges a vector, but the position is {space}."
            )
        return self, space

    def scatter(self, stream: Stream, positions: Array, radius: Array, absolute: bool) -> Array:
        size = len(positions)
        places = np.arange(size)[:, None] + radius * size * stream.centred_uniform(size)
        return np.take_along_axis(positions, places.argsort(axis=0), axis=0)

    def noise(self, stream: Stream, space: Space) -> Change:
        first, second = (integer_below(stream.words(), space.size) for _ in range(2))
        return jnp.minimum(first, second), jnp.maximum(first, second)

    def with_corners(self, noise: Change, size: int) -> Change:
        """Half of the pairs become ends, neighbours or one place twice."""
        first, last = noise
        kind = jnp.arange(len(first), dtype=first.dtype) % 16
        first = jnp.where((kind >= 2) & (kind < 8), kind % 2, first)
        last = jnp.where(kind < 8, size - 1 - kind // 6, last)
        last = jnp.where(kind < 4, first + kind % 2, last)
        return jnp.minimum(first, last).clip(0, size - 1), jnp.maximum(first, last).clip(
            0, size - 1
        )


class Swap(_Rearrangement):
    """Exchange two random entries of a vector, such as a permutation."""

    def example_edit(self, dtype: Any) -> Change:
        return np.zeros(2, np.int32), np.zeros(2, dtype)

    def edit(self, noise: Change, x: Array) -> Change:
        return jnp.stack(noise), _at(x, jnp.stack(noise[::-1]))


class Reversal(_Rearrangement):
    """Reverse a random stretch of a vector: the 2-opt move for tours."""

    traits = Traits(own_support=True, local_change="reversal_change")

    def example_edit(self, dtype: Any) -> Change:
        return np.int32(0), np.int32(0)

    def edit(self, noise: Change, x: Array) -> Change:
        return noise

    def apply(self, x: Array, edit: Change, accepted: Array) -> Array:
        first, last = (end[None] for end in edit)
        places = jnp.arange(len(x), dtype=first.dtype)[:, None]
        inside = accepted[None] & (places >= first) & (places <= last)
        return _at(x, jnp.where(inside, first + last - places, places))


class IntegerWalk(Proposal):
    """Add to every integer entry a normal step of this `scale`, rounded to a whole number."""

    scale: PyTree

    traits = Traits(own_support=True, scale=True)

    def __init__(self, scale: PyTree = 1.0) -> None:
        self._assign(scale=as_positive(scale, "scale"))

    def bind(self, space: Space) -> tuple[Self, Space]:
        require_positive_fields(self, "scale")
        if any(dtype.kind not in "iu" for dtype in space.dtypes):
            raise TypeError(f"IntegerWalk moves integers, but the position is {space}.")
        # A narrow type would cut the target off at its largest value.
        space = space.with_dtypes([f"{x.kind}{max(x.itemsize, 4)}" for x in space.dtypes])
        reals = space.with_dtypes([np.float32] * len(space.dtypes))
        return self.replace(scale=flat_like(self.scale, reals, "scale")), space

    def noise(self, stream: Stream, space: Space) -> Array:
        steps = (self.scale.reshape(-1, 1) * stream.normal(space.size)).round()
        return steps.clip(-(2.0**30), 2.0**30).astype(np.int32)

    def scatter(self, stream: Stream, positions: PyTree, radius: Array, absolute: bool) -> PyTree:
        space = Space.of_chains(positions)
        steps = (radius * stream.centred_uniform(space.size)).round().astype(int)
        return space.unravel(space.ravel(positions) + steps)

    def propose(self, noise: Array, state: State, target: Target) -> Move:
        steps = Space.of_chains(state.position).unravel(noise)
        return Move(target.evaluate(jax.tree.map(jnp.add, state.position, steps)))
