"""Proposals built from the user's own functions.

Each function may be a callable pytree, such as `jax.tree_util.Partial(f, parameters)`. If `scale`
is given, every function receives it as the keyword `scale`.
"""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.adapters.jump_search import JumpSearch
from jaxmh.adapters.reshaping import Reshaping, times
from jaxmh.base.arguments import require_positive_fields
from jaxmh.base.arrays import Array, PyTree, any_per_chain, each_chain, select
from jaxmh.base.inputs import as_positive
from jaxmh.base.space import Space
from jaxmh.base.threefry import Words
from jaxmh.capture.dependence import adds_noise
from jaxmh.capture.function import Function
from jaxmh.core.adapter import Adapter, Setting
from jaxmh.core.density import as_log_value
from jaxmh.core.hooks import Effort
from jaxmh.core.noise import Stream, as_key, example_key
from jaxmh.core.proposal import Move, Proposal
from jaxmh.core.state import State
from jaxmh.core.target import Target
from jaxmh.core.traits import Traits

_MOST_SCATTERING = 200  # draws
_LARGEST_WALK = 512  # entries


class CustomProposal(Proposal):
    """Calls the user's `draw` with a key, and checks what it returns. Binding captures it."""

    draw: Any
    scale: PyTree

    def __init__(self, draw: Callable[..., Any], *, scale: PyTree = None) -> None:
        self.scale = None if scale is None else as_positive(scale, "scale")
        self.draw = Function(draw, "draw")

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        return Traits(scale=self.scale is not None)

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs, **({} if self.scale is None else {"scale": self.scale}))

    def _draw_with(self, draw: Callable[..., Any], key: Any, x: PyTree) -> Any:
        return self._call(draw, key, x)

    def _position_in(self, drawn: Any) -> PyTree:
        return drawn

    def _log_q_with(self, log_q: Callable[..., Any], y: PyTree, given: PyTree) -> Any:
        try:
            return self._call(log_q, y, given=given)
        except TypeError as error:
            error.add_note("jaxmh calls log_q(y, given=x): name its second parameter `given`.")
            raise

    def _noise_of(self, words: Words) -> PyTree:
        """What `draw` makes of its key alone is drawn many steps ahead."""
        return words, self._call(self.draw.ahead, as_key(words))

    def _draw_from(self, noise: PyTree, x: PyTree) -> Any:
        return self._draw_with(
            functools.partial(self.draw.completed, noise[1]), as_key(noise[0]), x
        )

    def _drawn(self, noise: PyTree, x: PyTree) -> PyTree:
        """For one chain: y alone."""
        return self._position_in(self._draw_from(noise, x))

    def suggest(self, noise: PyTree, x: PyTree) -> tuple[PyTree, Array]:
        """For one chain: y, and log q(x | y) - log q(y | x)."""
        return self._drawn(noise, x), jnp.zeros((), np.float32)

    def _captured(self, space: Space) -> tuple[Self, Space]:
        """And the space that it draws in."""
        draw = self._draw_with(self.draw.captured, example_key(), space.example())
        return self.replace(draw=draw), Space.of(self._position_in(draw.result.example()))

    def _keeping(self, space: Space) -> Self | None:
        try:
            bound, drawn = self._captured(space)
        except (TypeError, ValueError):  # such as `jax.random.normal(key, x.shape, int32)`
            return None
        return bound if drawn == space else None

    def bind(self, space: Space) -> tuple[Self, Space]:
        require_positive_fields(self, "scale")
        if bound := self._keeping(space):
            return bound, space
        # Read integer starts as real, except for the leaves that `draw` keeps whole.
        settled = space.as_real()
        for index, dtype in enumerate(space.dtypes):
            whole = space.with_dtypes(
                [*settled.dtypes[:index], dtype, *settled.dtypes[index + 1 :]]
            )
            settled = whole if whole != settled and self._keeping(whole) else settled
        bound, drawn = self._captured(settled)
        if drawn != settled:
            raise ValueError(
                f"draw must return a position like the one it is given, {settled}, but returned "
                f"{drawn}. Make the start and the draw agree in structure, shape and dtype."
            )
        return bound, settled

    @property
    def ignores_position(self) -> bool:
        draw = self.draw
        entries = len(jax.tree.leaves(self._position_in(draw.result.example())))
        position = draw.arguments.example()[0][1:]
        return not draw.depends(slice(entries), slice(1, 1 + len(jax.tree.leaves(position))))

    def adapter(self, setting: Setting) -> Adapter | None:
        if self.scale is not None and self.ignores_position and not setting.tempered:
            return JumpSearch.start(setting)
        return super().adapter(setting)

    def scatter(self, stream: Stream, positions: PyTree, radius: Array, absolute: bool) -> PyTree:
        """By its own draws, which alone know its space. A walk needs radius² of them."""
        words = stream.words()
        draws = np.broadcast_to(np.uint32(np.minimum(radius**2, _MOST_SCATTERING)), words[0].shape)
        return jax.device_get(_wander(self, words, positions, draws))

    def noise(self, stream: Stream, space: Space) -> PyTree:
        return self._noise_of(stream.words())

    def propose(self, noise: PyTree, state: State, target: Target) -> Move:
        proposed, correction = each_chain(self.suggest, noise, state.position)
        # A correction of +inf says that the move just drawn was impossible.
        broken = any_per_chain(jax.tree.map(lambda y: ~jnp.isfinite(y), proposed))
        broken |= correction == jnp.inf
        return Move(target.evaluate(proposed), jnp.where(broken, jnp.nan, correction))


@jax.jit
def _wander(proposal: CustomProposal, words: Words, positions: PyTree, draws: Array) -> PyTree:
    def draw(turn: Array, x: PyTree) -> PyTree:
        y = each_chain(proposal._drawn, proposal._noise_of((words[0] + turn, words[1])), x)
        return select(turn < draws, y, x)

    return jax.lax.fori_loop(np.uint32(0), draws.max(), draw, positions)


class _Walk(CustomProposal):
    """A plain walk can be made in the coordinates `shrink @ (x - centre)`. They are linear, so its
    correction stays the same."""

    centre: Array
    stretch: Array
    shrink: Array

    def __init__(self, draw: Callable[..., Any], *, scale: PyTree = None) -> None:
        super().__init__(draw, scale=scale)
        self._assign(centre=None, stretch=None, shrink=None)

    def preconditioned(self, stream: Stream, space: Space) -> Self:
        real = len(set(space.dtypes)) == 1 and space.dtype.kind == "f"
        if not real or not 1 < space.size <= _LARGEST_WALK or self.centre is not None:
            return self
        if self.ignores_position or not adds_noise(
            self.draw.program, slice(1, 1 + len(space.shapes))
        ):
            return self
        words = stream.words()
        origin = space.unravel(np.zeros((space.size, len(words[0])), space.dtype))
        steps = space.ravel(jax.device_get(_wander(self, words, origin, np.ones_like(words[0]))))
        if not _is_round(steps.astype(float)):
            return self
        ones = np.ones(space.size, space.dtype)
        return self.replace(centre=0 * ones, stretch=ones, shrink=ones)

    def adapter(self, setting: Setting) -> Adapter | None:
        return super().adapter(setting) if self.centre is None else Reshaping.of(self, setting)

    def effort(self) -> Effort:
        return Effort(dense=self.centre is not None and self.stretch.ndim == 2)

    def _whitened(self, x: PyTree) -> PyTree:
        if self.centre is None:
            return x
        return Space.of(x).unravel(times(self.shrink, Space.of(x).ravel(x) - self.centre))

    def _drawn(self, noise: PyTree, x: PyTree) -> PyTree:
        y = super()._drawn(noise, z := self._whitened(x))
        if self.centre is None:
            return y
        ravel = Space.of(x).ravel  # only the step is mapped back, so that rounding moves nothing
        return Space.of(x).unravel(ravel(x) + times(self.stretch, ravel(y) - ravel(z)))


def _is_round(steps: Array) -> bool:
    """Whether these columns fill the space, alike in all directions. Steps that keep to a grid or
    a plane define the target's space, and others have been shaped by their author."""
    distinct = (np.diff(np.sort(steps)) > 0).mean(axis=1)
    if not np.isfinite(steps).all() or distinct.min() < 0.9 or (steps == steps.round()).all():
        return False
    widths, centred = (
        np.diff(np.quantile(steps, [0.25, 0.75], axis=1), axis=0),
        steps.T - steps.mean(1),
    )
    least = np.linalg.svd(centred / np.linalg.norm(centred, axis=0), compute_uv=False)[-1]
    return bool(widths.max() < 1.5 * widths.min() and least > 0.4)


class Symmetric(_Walk):
    """A proposal with q(y | x) = q(x | y), from `draw(key, x) -> y`."""

    claim = "is not symmetric"

    def __init__(self, draw: Callable[..., Any], *, scale: PyTree = None) -> None:
        super().__init__(draw, scale=scale)


class Asymmetric(_Walk):
    """A proposal from `draw(key, x) -> y` and its density, called as `log_q(y, given=x)`.

    `log_q` may leave out a constant, but nothing that depends on `given`.
    """

    log_q: Any

    claim = "disagrees with log_q"

    def __init__(
        self, draw: Callable[..., Any], log_q: Callable[..., Any], *, scale: PyTree = None
    ) -> None:
        super().__init__(draw, scale=scale)
        self.log_q = Function(log_q, "log_q")

    def bind(self, space: Space) -> tuple[Self, Space]:
        bound, space = super().bind(space)
        log_q = self._log_q_with(self.log_q.captured, space.example(), space.example())
        return bound.replace(log_q=log_q), space

    def stated_density(self, y: PyTree, given: PyTree) -> Array:
        return as_log_value(self._log_q_with(self.log_q, *map(self._whitened, (y, given))), "log_q")

    def suggest(self, noise: PyTree, x: PyTree) -> tuple[PyTree, Array]:
        y = self._drawn(noise, x)
        return y, self.stated_density(x, given=y) - self.stated_density(y, given=x)


class Independent(Asymmetric):
    """A proposal that ignores the current state: `draw(key) -> y` with density `log_q(y)`.

    Its tails must be at least as heavy as the target's, or chains stick in them.
    """

    def __init__(
        self, draw: Callable[..., Any], log_q: Callable[..., Any], *, scale: PyTree = None
    ) -> None:
        super().__init__(draw, log_q, scale=scale)

    def _draw_with(self, draw: Callable[..., Any], key: Any, x: PyTree) -> Any:
        return self._call(draw, key)

    def _log_q_with(self, log_q: Callable[..., Any], y: PyTree, given: PyTree) -> Any:
        return self._call(log_q, y)

    def start_faults(self, positions: PyTree) -> dict[str, Array]:
        log_q = each_chain(lambda x: self.stated_density(x, None), positions)
        return {"the Independent proposal's log_q is not finite": ~jnp.isfinite(log_q)}


class Corrected(CustomProposal):
    """A proposal that returns its own correction: `draw(key, x) -> (y, log_correction)`.

    `log_correction` is log q(x | y) - log q(y | x): the move back over the move made.
    """

    def __init__(self, draw: Callable[..., Any], *, scale: PyTree = None) -> None:
        super().__init__(draw, scale=scale)

    def _position_in(self, drawn: Any) -> PyTree:
        if not isinstance(drawn, tuple) or len(drawn) != 2:
            raise TypeError(
                "The draw of a Corrected proposal must return (y, log_correction). If the "
                "correction is always zero, use jaxmh.Symmetric."
            )
        return drawn[0]

    def suggest(self, noise: PyTree, x: PyTree) -> tuple[PyTree, Array]:
        y, correction = self._draw_from(noise, x)
        return y, as_log_value(correction, "draw, as its log_correction,")
