"""Hamiltonian Monte Carlo, and the tuning of its trajectory."""

import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.adapters.metric import Frame
from jaxmh.adapters.moments import Moments
from jaxmh.adapters.preconditioner import Preconditioner
from jaxmh.base.arguments import require_positive_fields
from jaxmh.base.arrays import Array, PyTree, is_traced, matmul, namespace, precise
from jaxmh.base.inputs import as_positive
from jaxmh.base.space import Space
from jaxmh.core.adapter import Adapter, Round, Setting, Window
from jaxmh.core.hooks import Effort
from jaxmh.core.noise import Stream
from jaxmh.core.proposal import Move
from jaxmh.core.state import State
from jaxmh.core.target import WALL, Target
from jaxmh.proposals.vector import VectorProposal, half_square

_MOST_LEAPFROGS = 2**20
_TURN = 1.7  # radians of the slowest oscillation in a trajectory: π/2 decorrelates a normal target
_LONGEST_MEMORY = 128  # dimensions, beyond which the direction would turn too slowly
_DIVERGENCE_COST = 20  # rejections that one divergence counts as


def _repeated(leapfrog: Callable[[Any], Any], count: Array, carry: Any, target: Target) -> Any:
    """An accelerator waits for the host at each turn of a loop of unknown length. There a turn
    takes several leapfrogs, and those beyond the count are discarded."""

    def turn(index: Any, carry: Any, length: int = target.unroll) -> Any:
        carry = leapfrog(carry)
        for offset in range(1, length):
            wanted = index * length + offset < count
            carry = jax.tree.map(lambda *x, on=wanted: jnp.where(on, *x), leapfrog(carry), carry)
        return carry

    if target.most_evaluations is not None:
        return turn(0, carry, target.most_evaluations)
    return jax.lax.fori_loop(np.int32(0), (count + target.unroll - 1) // target.unroll, turn, carry)


class HMC(VectorProposal):
    """Hamiltonian Monte Carlo with a jittered trajectory length that all chains share.

    Args:
        scale: the largest leapfrog step: a number, or a pytree like the position.
        num_steps: the mean trajectory length in such steps. Each trajectory is 0.5 to 1.5 times
            this, cut into the fewest equal steps.
        cholesky: as in `RandomWalk`; AAᵀ is the inverse mass matrix.
    """

    num_steps: Array

    # Theory's 1/2 gives acceptance 0.65. Smaller steps lose 4% and stick far less often.
    traits = VectorProposal.traits.replace(
        gradient=True, jump_exponent=0.3, trajectory=True, warmup_steps=60
    )

    def __init__(self, scale: PyTree = 0.1, num_steps: float = 10, *, cholesky: Any = None) -> None:
        super().__init__(scale, cholesky=cholesky)
        self.num_steps = as_positive(num_steps, "num_steps")

    def bind(self, space: Space) -> tuple[Self, Space]:
        require_positive_fields(self, "num_steps")
        bound, space = super().bind(space)
        if self.num_steps.shape != ():
            raise ValueError(f"num_steps must be one number, but has shape {self.num_steps.shape}.")
        return bound.replace(num_steps=self.num_steps.astype(space.dtype)), space

    def adapter(self, setting: Setting) -> Adapter:
        if setting.tempered:
            return _ShortTrajectory.start(self, setting)
        zeros = namespace(setting.zero).zeros(setting.size, setting.zero.dtype)
        along, width = Moments.empty(zeros[:1], False), precise(self.num_steps) / _TURN
        direction = zeros + setting.size**-0.5
        return _Trajectory.start(self, setting, direction, along, width, setting.zero)

    def refined(self, factor: float) -> Self:
        return self.replace(scale=self.scale / factor, num_steps=self.num_steps * factor)

    def standing_still(self) -> Self:
        return self.replace(scale=0 * self.scale, num_steps=0 * self.num_steps + 0.5)

    def effort(self) -> Effort:
        if is_traced(self.num_steps):
            return super().effort()._replace(most_evaluations=math.inf)
        steps = float(self.num_steps)
        return (
            super()
            .effort()
            ._replace(evaluations=steps + 0.5, most_evaluations=math.ceil(1.5 * steps))
        )

    def describe(self, details: list[str]) -> str:
        return super().describe([f"{float(self.num_steps):.1f} steps", *details])

    def noise(self, stream: Stream, space: Space) -> tuple[Array, ...]:
        momentum = stream.normal(space.size).astype(space.dtype)
        jitter = 0.5 + stream.shared_uniform().astype(space.dtype)
        length = jnp.minimum(self.num_steps * jitter, _MOST_LEAPFROGS)
        return momentum, jnp.ceil(length).astype(np.int32), length / jnp.ceil(length)

    def propose(self, noise: tuple[Array, ...], state: State, target: Target) -> Move:
        initial_momentum, count, size = noise

        def on_the_way(state: State) -> State:
            value = None if target.costly else state.log_density
            return State(state.position, value, state.gradient)

        def leapfrog(carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
            state, momentum, _ = carry
            state = self.displaced(state, size * momentum, target)
            kick = size * self.force(state, target)
            return on_the_way(state), momentum + kick, kick

        kick = size * self.force(state, target)
        end, momentum, kick = _repeated(
            leapfrog, count, (on_the_way(state), initial_momentum + 0.5 * kick, kick), target
        )
        if target.costly:  # only the last value matters, and a gradient needs little of it
            end = end.replace(log_density=target.evaluate(end.position).log_density)
        kinetic = half_square(initial_momentum)
        correction = kinetic - half_square(momentum - 0.5 * kick)
        # Ending outside the support is no blow-up: 100 marks it as neither exact nor divergent.
        fall = target.tempered(state.log_density - end.log_density).astype(correction.dtype)
        inside = jnp.isfinite(end.log_density) & (fall < WALL)
        gained = jnp.where(inside, fall - correction, jnp.maximum(-correction, 100))
        gained = jnp.where(jnp.isnan(gained), jnp.inf, gained)
        return Move(end, correction, gained, kinetic_energy=kinetic)


class _ShortTrajectory(Preconditioner):
    """Under tempering, where swaps make the long moves."""

    def apply(self, proposal: Any, window: Window) -> Any:
        steps = 0 * proposal.num_steps + 2 * len(self.origin) ** 0.25
        return super().apply(proposal, window).replace(num_steps=steps)


class _Trajectory(Preconditioner):
    """Also sets the trajectory to a part of the period of the whitened target's widest direction.

    Walls and jumps in the density reject trajectories however small their steps. They show as
    rejections among otherwise exact trajectories, and shorten the trajectory instead of the step.
    """

    direction: Array
    along_direction: Moments
    width: Array  # the largest standard deviation of the whitened target
    log_cut: Array

    def _log_length(self, log_cut: Array) -> Array:
        return namespace(log_cut).log(_TURN * self.width) + log_cut

    def apply(self, proposal: Any, window: Window) -> Any:
        xp, log_steps = namespace(self.origin), self._log_length(self.log_cut) - self.step.log_step
        steps = xp.asarray(xp.exp(log_steps).clip(1, window.most_evaluations), proposal.scale.dtype)
        return super().apply(proposal, window).replace(num_steps=steps)

    def _stepped(self, seen: Round) -> Self:
        xp, rates, step = namespace(seen.gain), seen.rates, self.step
        # While chains travel, divergences are expected and say little about the bulk.
        penalty = rates.divergent * xp.where(seen.window.searching, 1.0, _DIVERGENCE_COST)
        accepted = rates.accepted / step.highest_rate
        blocked = (rates.exact > 0.7 * accepted) & (1 - accepted > 3 * rates.divergent + 0.1)
        smooth_rate = xp.where(blocked, step.highest_rate, rates.accepted)
        log_step = step.after(xp.maximum(smooth_rate - penalty, 0), seen.gain).log_step
        longest = xp.log(seen.window.most_evaluations) + step.log_step
        at_cap = longest - self._log_length(0 * self.log_cut)
        log_cut = xp.where(blocked, xp.minimum(self.log_cut, at_cap), self.log_cut)
        shortfall = xp.where(blocked | (self.log_cut < 0), accepted - 0.55, 0)
        log_cut = xp.minimum(log_cut + 2 * seen.gain * shortfall, 0)
        log_step = xp.where(log_cut < 0, xp.minimum(log_step, self._log_length(log_cut)), log_step)
        return self.replace(step=step.replace(log_step=log_step), log_cut=log_cut)

    def update(self, seen: Round) -> Self:
        """A power iteration. Every other chain steers the direction, and the rest measure the
        variance along it: in many dimensions, points lie far out along one that they shaped."""
        updated, whitened = self._stepped(seen).observe(seen.state.position, seen)
        centred = (whitened - updated.positions.mean[:, None]) * seen.weights
        along, size = matmul(self.direction, centred), len(self.direction)
        steering = (np.arange(len(along)) % 2).astype(along.dtype)
        pulled = _unit(matmul(centred, along * steering), self.direction)
        memory = 4 + min(size, _LONGEST_MEMORY) / 2
        inertia = memory / (memory + (seen.weights * steering).sum())
        return updated.replace(
            along_direction=self.along_direction.add(along[None], seen.weights * (1 - steering)),
            direction=_unit(inertia * self.direction + (1 - inertia) * pulled, self.direction),
        )

    def reframed(self, frame: Frame, variances: Array) -> Self:
        xp, natural = (
            namespace(self.origin),
            self.frame.inverse_transposed_times(self.direction[:, None]),
        )
        direction = frame.transposed_times(natural)[:, 0]
        variance = xp.maximum(
            self.along_direction.variances[0] / (direction**2).sum(), variances.max()
        )
        width = xp.where((variance > 0) & (variance < np.inf), variance**0.5, self.width)
        updated = super().reframed(frame, variances)
        return updated.replace(direction=_unit(direction, self.direction), width=width)


def _unit(vector: Array, otherwise: Array) -> Array:
    xp = namespace(vector)
    vector = vector / abs(vector).max()
    return xp.where(xp.isfinite(vector).all(), vector / (vector**2).sum() ** 0.5, otherwise)
