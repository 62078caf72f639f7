"""A preconditioner for a move that has none: the move is made in whitened coordinates."""

import types
from typing import Any, Self

import jax

from jaxmh.adapters.metric import Metric
from jaxmh.adapters.preconditioner import Preconditioner
from jaxmh.base.arrays import Array, matmul, namespace, precise
from jaxmh.base.space import Space
from jaxmh.core.adapter import Round, Setting, Window


def times(factor: Array, vector: Array) -> Array:
    """The factor is a matrix, or the diagonal of one."""
    return factor * vector if factor.ndim == 1 else matmul(factor, vector)


class Reshaping(Preconditioner):
    """For a proposal with the fields `centre`, `stretch` and `shrink`, the inverse of `stretch`.

    They take the shape of the target. The size of the steps goes to its `scale`, if it has one.
    """

    centre: Array

    @classmethod
    def of(cls, proposal: Any, setting: Setting) -> Self:
        stretch, dense = proposal.stretch, proposal.stretch.ndim == 2
        shape = {"scale": 1 + setting.zero if dense else stretch, "traits": proposal.traits}
        given = types.SimpleNamespace(**shape, metric=Metric(stretch if dense else None))
        return cls.start(given, setting, setting.zero + precise(proposal.centre))

    def update(self, seen: Round) -> Self:
        xp, position = namespace(seen.weights), seen.state.position
        x = Space.of_chains(position).ravel(position)
        centre = xp.where(seen.weights > 0, precise(x), 0).sum(axis=1) / seen.weights.sum()
        seen = seen._replace(state=seen.state.replace(position=x))
        return super().update(seen).replace(centre=centre)

    def apply(self, proposal: Any, window: Window) -> Any:
        xp, frame = namespace(self.origin), self.frame
        scale = frame.scale * xp.exp(self.step.log_step)
        if proposal.traits.scale:
            size = xp.exp(xp.log(scale).mean())
            proposal, scale = proposal.scaled(size), scale / size
        factors = scale, 1 / scale
        if frame.metric.dense:
            factors = scale[:, None] * frame.metric.cholesky, frame.inverse.cholesky / scale
        fields = {"centre": self.centre, "stretch": factors[0], "shrink": factors[1]}
        return proposal.replace(**jax.tree.map(lambda x: x.astype(proposal.centre.dtype), fields))
