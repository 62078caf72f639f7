"""Call one proposal on many positions, held as the columns of a float64 NumPy array."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.base.arrays import Array, PyTree, each_chain, is_real
from jaxmh.base.blocks import Path
from jaxmh.base.devices import fetch
from jaxmh.base.space import Space
from jaxmh.capture.function import is_function
from jaxmh.core.kernel import MH
from jaxmh.core.noise import Stream
from jaxmh.core.proposal import Proposal
from jaxmh.core.target import Target
from jaxmh.engine.binding import capture_target
from jaxmh.engine.cost import density_cost, move_work, program_cost

_FEWEST, _MOST = 256, 2**14  # columns
_HOST_WORK = 1500  # operations that NumPy spends on one entry of one draw
_BY_ROUNDING = 0.005
_OWN_STEPS = 2**32 - 2  # the high word of step numbers that no chain reaches


def _wavy(position: PyTree) -> Array:
    """A correction must hold for any density whose gradient a proposal follows."""
    return sum(jnp.sin(x).sum().astype(np.float32) for x in jax.tree.leaves(position) if is_real(x))


def stream_for(seed: Array, turn: Array, positions: PyTree) -> Stream:
    count = jax.tree.leaves(positions)[0].shape[-1]
    return Stream(
        seed, jnp.stack([turn, np.uint32(_OWN_STEPS)]), jnp.arange(count, dtype=np.uint32)
    )


def among(target: Target, positions: PyTree) -> Target:
    """With the one value of the other blocks beside each of these positions."""
    count = jax.tree.leaves(positions)[0].shape[-1]
    return target.replace(others=jax.tree.map(lambda x: x.repeat(count, axis=-1), target.others))


@jax.jit
def _suggest(
    move: MH, target: Target, positions: PyTree, seed: Array, turn: Array
) -> tuple[PyTree, Array]:
    proposal, traits, space = move.proposal, move.proposal.traits, Space.of_chains(positions)
    stream, target = stream_for(seed, turn, positions), among(target, positions)
    noise = move.noise(stream, space)[0][1]
    if traits.conditional or traits.group_size > 1:
        # A draw that is always accepted claims that its correction cancels the change in density.
        state = target.evaluate(positions)
        always = jnp.full(state.log_density.shape, -np.inf, np.float32)
        moved, _ = move.step(((always, noise), None), state, target)
        return moved.position, state.log_density - moved.log_density
    if traits.flat:
        positions, target = space.ravel(positions), target.replace(raveled=space)
    state = target.evaluate(positions, gradient=traits.gradient)
    made = proposal.propose(noise, state.replace(extra=move.initial_extra(stream, space)), target)
    y = made.candidate.position
    return space.unravel(y) if traits.flat else y, jnp.asarray(made.log_correction)


@jax.jit
def _promises(proposal: Proposal, positions: PyTree, seed: Array, turn: Array) -> Any:
    noise = proposal.noise(stream_for(seed, turn, positions), Space.of_chains(positions))
    return each_chain(proposal.broken_promise, noise, positions)


@jax.jit
def log_densities(target: Target, positions: PyTree) -> Array:
    return among(target, positions).evaluate(positions).log_density


def columns(space: Space, positions: PyTree) -> Array:
    return space.with_dtypes([np.float64] * len(space.dtypes)).ravel(fetch(positions))


def affordable(budget: float, work: float, group_size: int = 1) -> int:
    count = 2 ** int(np.log2(np.clip(budget / work, _FEWEST, _MOST)))
    return -(-count // group_size) * group_size


class Prober:
    """One proposal, ready to be called.

    Attributes:
        count: the columns that every call takes, so that `budget` operations pay for one.
        real: for each entry, whether its type is a float.
    """

    def __init__(
        self,
        proposal: Proposal,
        space: Space,
        target: Target | None,
        seed: Array,
        budget: float,
        path: Path,
    ) -> None:
        self.proposal, self.space, self._target, self._seed = proposal, space, target, seed
        self._move = MH(proposal)
        guide = _wavy if proposal.traits.group_size == 1 else lambda position: 0.0
        self._guide: Any = target
        if not proposal.traits.conditional:
            self._guide = capture_target(guide, None, self._move, space)
        self.random, self.turn, self.budget = np.random.default_rng(seed), 0, budget
        self.names = space.names()
        if path and not isinstance(path[-1], tuple):
            self.names = Space.of({path[-1]: space.example()}).names()
        self.real = space.per_entry([dtype.kind == "f" for dtype in space.dtypes])
        self.spacing = space.per_entry(
            [np.finfo(x).eps if x.kind == "f" else 0 for x in space.dtypes]
        )
        functions = filter(is_function, jax.tree.leaves(proposal, is_function))
        work = move_work(self._guide, proposal.traits, proposal.effort()) + _HOST_WORK * space.size
        work += sum(2 * program_cost(function.program).work for function in functions)
        work += density_cost(target).work if target else 0
        self.count = affordable(budget, work, proposal.traits.group_size)

    def anchors(self, x: Array) -> Array:
        """The first column, and some others that are in the support beside its other blocks."""
        some = x[:, np.linspace(0, x.shape[1] - 1, self.count).astype(int)]
        return x if x.shape[1] == 1 else np.c_[x[:, :1], some[:, self.inside(some)]]

    def off_zero(self, anchors: Array, free: Array) -> Array:
        """With zeros among these entries moved, as padding has. A move that leaves a zero alone may
        be a rescaling, which cannot be tested there."""
        zeros = free[:, None] & (anchors == 0)
        moved = self.rounded(np.where(zeros, self.random.normal(0, 0.1, anchors.shape), anchors))
        return np.where(self.inside(moved), moved, anchors) if zeros.any() else anchors

    def rounded(self, x: Array) -> Array:
        return columns(self.space, self.space.unravel(x))

    def suggest(self, x: Array) -> tuple[Array, Array]:
        """y, and the stated log q(x | y) - log q(y | x), which is -inf for a broken draw."""
        self.turn += 1
        inputs = self._guide, self.space.unravel(x), self._seed, np.uint32(self.turn)
        y, correction = _suggest(self._move, *inputs)
        y, correction = columns(self.space, y), fetch(correction).astype(np.float64)
        return y, np.where(np.isfinite(y).all(axis=0) & ~np.isnan(correction), correction, -np.inf)

    def broken_promise(self, cloud: Array) -> str | None:
        """One that it breaks more often than rounding would, on moves within the support."""
        self.turn += 1
        x = self.space.unravel(cloud[:, -self.count :])
        y, flags = fetch(_promises(self.proposal, x, self._seed, np.uint32(self.turn)))
        y = columns(self.space, y)
        fair = np.isfinite(y).all(axis=0) & self.inside(y)
        return next((text for text, x in flags.items() if (x & fair).mean() > _BY_ROUNDING), None)

    def inside(self, x: Array) -> Array:
        """Whether each column is in the target's support, if there is a target."""
        if self._target is None:
            return np.ones(x.shape[1], bool)
        return np.isfinite(fetch(log_densities(self._target, self.space.unravel(x))))
