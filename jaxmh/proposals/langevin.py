"""Proposals that take one step along the gradient."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.adapters.preconditioner import Preconditioner
from jaxmh.base.arrays import Array, PyTree, namespace
from jaxmh.base.space import Space
from jaxmh.core.adapter import Adapter, Setting, Window
from jaxmh.core.noise import Stream
from jaxmh.core.proposal import Move
from jaxmh.core.state import State
from jaxmh.core.target import Target
from jaxmh.proposals.vector import VectorProposal, half_square

_TRAITS = VectorProposal.traits.replace(gradient=True, jump_exponent=2 / 3, warmup_steps=400)
_MOST_DRIFT = 2.0


class _DriftLimit(Preconditioner):
    """Also limits the drift, once the chains have stopped searching and need no long leaps."""

    def apply(self, proposal: Any, window: Window) -> Any:
        most = namespace(self.origin).where(window.searching, np.inf, _MOST_DRIFT)
        return super().apply(proposal, window).replace(most_drift=most.astype(np.float32))


class MALA(VectorProposal):
    """The Langevin proposal y = x + ½AAᵀ∇log π(x) + Az, with A = diag(scale) @ cholesky.

    Once tuned, each whitened coordinate drifts by at most two steps. Without that limit, chains
    could not enter a tail that is lighter than a normal one (Roberts and Tweedie, 1996).
    """

    most_drift: Array

    traits = _TRAITS

    def __init__(self, scale: PyTree = 0.1, *, cholesky: Any = None) -> None:
        super().__init__(scale, cholesky=cholesky)
        self.most_drift = np.float32(np.inf)

    def adapter(self, setting: Setting) -> Adapter:
        return _DriftLimit.start(self, setting)

    def _drift(self, state: State, target: Target) -> Array:
        most = self.most_drift.astype(self.scale.dtype)
        return (0.5 * self.force(state, target)).clip(-most, most)

    def noise(self, stream: Stream, space: Space) -> Array:
        return stream.normal(space.size).astype(space.dtype)

    def propose(self, noise: Array, state: State, target: Target) -> Move:
        step = noise + self._drift(state, target)
        candidate = self.displaced(state, step, target)
        noise_back = step + self._drift(candidate, target)
        return Move(candidate, half_square(noise) - half_square(noise_back))


class BarkerProposal(VectorProposal):
    """Livingstone and Zanella's proposal: normal steps whose signs lean uphill.

    The gradient sets only the direction, so steep regions and a poor scale do it little harm.
    It is not the acceptance rule `barker`, and works under either rule.
    """

    traits = _TRAITS

    def __init__(self, scale: PyTree = 0.1, *, cholesky: Any = None) -> None:
        super().__init__(scale, cholesky=cholesky)

    def noise(self, stream: Stream, space: Space) -> tuple[Array, Array]:
        logistic = 2 * jnp.arctanh(stream.centred_uniform(space.size))
        return stream.normal(space.size).astype(space.dtype), logistic.astype(space.dtype)

    def propose(self, noise: tuple[Array, Array], state: State, target: Target) -> Move:
        z, logistic = noise
        force = self.force(state, target)
        step = jnp.where(logistic < z * force, z, -z)
        candidate = self.displaced(state, step, target)
        back = step * self.force(candidate, target)
        return Move(candidate, (jax.nn.softplus(-step * force) - jax.nn.softplus(back)).sum(axis=0))
