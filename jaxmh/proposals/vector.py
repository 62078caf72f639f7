"""The base of proposals whose steps a metric shapes."""

from typing import Any, Self

import jax
import numpy as np

from jaxmh.adapters.metric import Frame, Metric
from jaxmh.adapters.preconditioner import Preconditioner
from jaxmh.base.arguments import require_positive_fields
from jaxmh.base.arrays import Array, PyTree, namespace
from jaxmh.base.inputs import as_positive
from jaxmh.base.space import Space
from jaxmh.core.adapter import Adapter, Setting
from jaxmh.core.hooks import Effort
from jaxmh.core.noise import Stream
from jaxmh.core.proposal import Proposal
from jaxmh.core.state import State
from jaxmh.core.target import Target
from jaxmh.core.traits import Traits


def flat_like(value: PyTree, space: Space, name: str) -> Array:
    """One number, or a flat vector, from a number, a flat vector or a pytree like the position."""
    if getattr(value, "shape", None) in ((), (space.size,)):
        return value.astype(space.dtype)
    xp = namespace(value)
    try:
        spread = jax.tree.map(
            lambda part, leaves: jax.tree.map(lambda x: xp.broadcast_to(part, x.shape), leaves),
            value,
            space.example(),
        )
    except ValueError as error:
        raise ValueError(
            f"{name} is {Space.of(value)}, which does not fit the position {space}. Give one "
            "number or a pytree like the position; a matrix goes in cholesky=."
        ) from error
    return space.ravel(spread)


class VectorProposal(Proposal):
    """Steps are shaped by the matrix A = diag(scale) @ metric.

    Once bound, `scale` is one number or a flat vector.
    """

    scale: PyTree
    metric: Metric

    traits = Traits(flat=True, scale=True)

    def __init__(self, scale: PyTree = 1.0, *, cholesky: Any = None) -> None:
        self.scale, self.metric = as_positive(scale, "scale"), Metric.of(cholesky)

    @property
    def cholesky(self) -> Array | None:
        return self.metric.cholesky

    def bind(self, space: Space) -> tuple[Self, Space]:
        require_positive_fields(self, "scale")
        space = space.as_real()
        metric = self.metric.bind(space)
        return self.replace(scale=flat_like(self.scale, space, "scale"), metric=metric), space

    def adapter(self, setting: Setting) -> Adapter:
        return Preconditioner.start(self, setting)

    def shaped(self, scale: Array, cholesky: Array | None) -> Self:
        shape = jax.tree.map(lambda x: x.astype(self.scale.dtype), (scale, Metric(cholesky)))
        return self.replace(scale=shape[0], metric=shape[1] if shape[1].dense else self.metric)

    def effort(self) -> Effort:
        return Effort(dense=self.metric.dense, rank=self.metric.rank)

    def misfit(self, positions: Array, gradients: Array) -> float:
        frame = Frame.of(np.ones(len(positions)) * self.scale, self.metric)
        spreads = frame.whiten(positions).std(axis=1), frame.transposed_times(gradients).std(axis=1)
        return float(np.median(np.multiply(*spreads)))

    def coordinates(self, positions: Array) -> Array:
        return positions

    def stretch(self, vectors: Array) -> Array:
        """A @ vectors."""
        return self.scale.reshape(-1, 1) * self.metric.times(vectors.astype(self.scale.dtype))

    def force(self, state: State, target: Target) -> Array:
        """Aᵀ times the gradient: that in the coordinates A⁻¹x, where the step size is one."""
        scale = target.tempered(self.scale.reshape(-1, 1))
        return self.metric.transposed_times(scale * state.gradient)

    def displaced(self, state: State, step: Array, target: Target) -> State:
        """After a step in those coordinates."""
        return target.evaluate(state.position + self.stretch(step), gradient=True)

    def reach(self) -> Array:
        """The typical step in each coordinate, as a column."""
        return (self.scale * self.metric.row_lengths()).reshape(-1, 1)

    def scatter(self, stream: Stream, positions: Array, radius: Array, absolute: bool) -> Array:
        uniform = stream.centred_uniform(len(positions))
        return positions + radius * (uniform if absolute else self.stretch(uniform))

    def lost_in_rounding(self, positions: Array, precision: Array) -> Array:
        return (abs(positions) > self.reach() / precision).any(axis=0)


def half_square(vectors: Array) -> Array:
    return 0.5 * (vectors * vectors).sum(axis=0)
