"""Tune the step size and the metric of a proposal together."""

from typing import Any, Self

import jax
import numpy as np

from jaxmh.adapters.low_rank import Recent, low_rank_metric
from jaxmh.adapters.metric import Frame, Metric, correction
from jaxmh.adapters.moments import Moments
from jaxmh.base.arrays import Array, namespace, precise
from jaxmh.core.adapter import Adapter, Round, Setting, Window
from jaxmh.core.step_size import StepSize

_REACH_WHILE_SEARCHING = 10.0  # as in `correction`


class Preconditioner(Adapter):
    """Whitens the target, for a `VectorProposal`. Moments are in the frame's coordinates."""

    step: StepSize
    frame: Frame
    origin: Array
    positions: Moments
    gradients: Moments | None
    recent: Recent | None  # for a metric of low rank

    @classmethod
    def start(cls, proposal: Any, setting: Setting, *more: Any) -> Self:
        """`more` is a subclass's fields."""
        zeros = namespace(setting.zero).zeros(setting.size, setting.zero.dtype)
        moments = Moments.empty(zeros, setting.dense)
        gradients, metric, recent = (
            moments if proposal.traits.gradient else None,
            proposal.metric,
            None,
        )
        if setting.rank and gradients and not metric.dense:
            metric = metric if metric.rank else Metric.identity_of_rank(setting.rank, zeros)
            recent = Recent.empty(zeros)
        frame = Frame.of(zeros + precise(proposal.scale), metric, setting.dense)
        return cls(StepSize.start(setting), frame, zeros, moments, gradients, recent, *more)

    def apply(self, proposal: Any, window: Window) -> Any:
        dtype, step = proposal.scale.dtype, namespace(self.origin).exp(self.step.log_step)
        metric = jax.tree.map(lambda x: x.astype(dtype), self.frame.metric)
        return proposal.replace(scale=(self.frame.scale * step).astype(dtype), metric=metric)

    def update(self, seen: Round) -> Self:
        return self.replace(step=self.step.update(seen)).observe(seen.state.position, seen)[0]

    def observe(self, coordinates: Array, seen: Round) -> tuple[Self, Array]:
        """Add to the moments. Also returns the whitened coordinates."""
        xp, x = namespace(seen.weights), precise(coordinates)
        origin = xp.where(self.positions.count > 0, self.origin, x[:, xp.argmax(seen.weights)])
        # In the frame's own units, so that float32 can hold them.
        scale, offsets = self.frame.scale[:, None], x - origin[:, None]
        x = xp.where(seen.weights > 0, self.frame.whiten(offsets), 0)
        gradients, recent = self.gradients, self.recent
        if gradients is not None:
            slopes = precise(seen.state.gradient)
            gradients = gradients.add(self.frame.transposed_times(slopes), seen.weights)
            recent = recent and recent.add(offsets / scale, slopes * scale, seen.weights)
        positions = self.positions.add(x, seen.weights)
        return self.replace(
            origin=origin, positions=positions, gradients=gradients, recent=recent
        ), x

    def reframed(self, frame: Frame, variances: Array) -> Self:
        """`variances` are those of the coordinates that the new frame whitens."""
        return self.replace(frame=frame, step=self.step.replace(log_step=0 * self.step.log_step))

    def _corrected(self, window: Window) -> Self:
        xp, log_step = namespace(self.origin), self.step.log_step
        reach = xp.where(window.searching, _REACH_WHILE_SEARCHING, 1 + 0 * log_step)
        change = correction(self.positions, self.gradients, window.information, reach)
        # Size the new frame so that its steps are as long as the old, and acceptance carries over.
        size = xp.exp(log_step) * change.inverse_size()
        frame = self.frame.times(change.replace(scale=change.scale * size))
        variances = self.positions.variances / (change.scale * size) ** 2
        if recent := self.recent:
            positions, gradients = recent.centred(change.scale)
            metric = low_rank_metric(positions, gradients, recent.weights, frame.metric, reach)
            frame = Frame.of(frame.scale, metric)
            squares = sum((frame.inverse.times(half) ** 2).sum(axis=1) for half in positions)
            # These are few, but the moments know nothing of the new directions.
            seen = squares / (size**2 * recent.weights.sum().astype(size.dtype))
            variances = xp.minimum(variances, seen)
        updated = self.reframed(frame, variances)
        checked = jax.tree.leaves((change, frame))
        usable = xp.stack([xp.isfinite(leaf).all() for leaf in checked]).all()
        return jax.tree.map(lambda new, old: xp.where(usable, new, old), updated, self)

    def end_window(self, window: Window) -> Self:
        try:
            updated = self._corrected(window)
        except np.linalg.LinAlgError:  # where JAX gives NaN
            updated = self
        zeros = namespace(self.origin).zeros_like
        return jax.tree.map(
            lambda part: jax.tree.map(zeros, part) if isinstance(part, Moments | Recent) else part,
            updated,
            is_leaf=lambda part: isinstance(part, Moments | Recent),
        )
