"""Additive and multiplicative random walks."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxmh.adapters.preconditioner import Preconditioner
from jaxmh.base.arguments import require_positive_fields
from jaxmh.base.arrays import Array, PyTree, namespace
from jaxmh.base.inputs import as_positive
from jaxmh.base.module import static
from jaxmh.base.space import Space
from jaxmh.core.adapter import Adapter, Round, Setting
from jaxmh.core.noise import Stream
from jaxmh.core.proposal import Move
from jaxmh.core.state import State
from jaxmh.core.target import Target
from jaxmh.proposals.vector import VectorProposal

_INCREMENTS = ("normal", "uniform", "bactrian", "student_t")
_HUMP = 0.95  # the Bactrian offset recommended by Yang and Rodríguez (2013)


def _require_known_increment(increment: str) -> None:
    if increment not in _INCREMENTS:
        raise ValueError(f"increment must be one of {_INCREMENTS}, but got {increment!r}.")


class RandomWalk(VectorProposal):
    """y = x + scale · z, with symmetric noise z that is independent across coordinates.

    Args:
        scale: a positive number, or a pytree of them like the position.
        increment: `"normal"`; `"uniform"` on ±scale; `"bactrian"`, two humps with unit variance
            that waste fewer steps near zero; or `"student_t"`.
        cholesky: a lower-triangular L; the step is then scale · (L @ z). Its rows follow
            `jax.tree.leaves(position)`, which sorts a dict by key.
        df: degrees of freedom of the Student-t increment.
    """

    increment: str = static()
    df: Array

    def __init__(
        self,
        scale: PyTree = 1.0,
        increment: str = "normal",
        *,
        cholesky: Any = None,
        df: float = 3.0,
    ) -> None:
        _require_known_increment(increment)
        super().__init__(scale, cholesky=cholesky)
        self._assign(increment=increment, df=as_positive(df, "df"))

    def bind(self, space: Space) -> tuple[Self, Space]:
        _require_known_increment(self.increment)
        require_positive_fields(self, "df")
        return super().bind(space)

    def noise(self, stream: Stream, space: Space) -> Array:
        if self.increment == "uniform":
            return self.stretch(stream.centred_uniform(space.size))
        if self.increment == "student_t":
            return self.stretch(stream.student_t(space.size, self.df))
        z = stream.normal(space.size)
        if self.increment == "bactrian":
            z = _HUMP * jnp.sign(stream.centred_uniform(space.size)) + (1 - _HUMP**2) ** 0.5 * z
        return self.stretch(z)

    def propose(self, noise: Array, state: State, target: Target) -> Move:
        return Move(target.evaluate(state.position + noise))


class _OnLogs(Preconditioner):
    def update(self, seen: Round) -> Self:
        logs = namespace(seen.gain).log(seen.state.position)
        return super().update(seen._replace(state=seen.state.replace(position=logs)))


class LogNormalWalk(VectorProposal):
    """y = x · exp(scale · z) with normal z, for positions whose entries are all positive.

    `scale` and `cholesky` are as in `RandomWalk`, on the log scale.
    """

    def __init__(self, scale: PyTree = 1.0, *, cholesky: Any = None) -> None:
        super().__init__(scale, cholesky=cholesky)

    traits = VectorProposal.traits.replace(own_support=True)

    def adapter(self, setting: Setting) -> Adapter:
        return _OnLogs.start(self, setting)

    def coordinates(self, positions: Array) -> Array:
        return namespace(positions).log(positions)

    def noise(self, stream: Stream, space: Space) -> Array:
        return self.stretch(stream.normal(space.size))

    def propose(self, noise: Array, state: State, target: Target) -> Move:
        proposed = state.position * jnp.exp(noise)
        # An underflow to zero or an overflow could never be undone.
        correction = jnp.where(_not_positive(proposed), -jnp.inf, noise.sum(axis=0))
        return Move(target.evaluate(proposed), correction)

    def scatter(self, stream: Stream, positions: Array, radius: Array, absolute: bool) -> Array:
        offsets = super().scatter(stream, np.zeros_like(positions), radius, absolute)
        return positions * np.exp(offsets.clip(-20, 20))

    def start_faults(self, positions: Array) -> dict[str, Array]:
        return {"LogNormalWalk needs every entry to be positive": _not_positive(positions)}

    def lost_in_rounding(self, positions: Array, precision: Array) -> Array:
        return (self.reach() < precision).any()


def _not_positive(positions: Array) -> Array:
    return ~((positions > 0) & (positions < jnp.inf)).all(axis=0)
