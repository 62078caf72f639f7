"""A move of the user's own that changes a few entries of one array."""

import math
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxmh.base.arrays import Array, PyTree, add_chain_axis, each_chain
from jaxmh.base.space import Space
from jaxmh.core.density import as_log_value
from jaxmh.core.noise import example_key
from jaxmh.core.traits import Traits
from jaxmh.proposals.custom import CustomProposal
from jaxmh.proposals.edits import Change, EditProposal


class Edit(EditProposal, CustomProposal):
    """A symmetric move from `draw(key, x) -> (sites, values)`: those flat indices get those values.

    With a `Local` target, a step costs as much as its edit. A move that is not symmetric returns
    `(sites, values, log_correction)`, as in `Corrected`.

    Args:
        scale: if given, `draw` receives it as a keyword, and `warmup` tunes it.
    """

    claim = "is not symmetric, or disagrees with its correction"

    def __init__(self, draw: Callable[..., Any], *, scale: PyTree = None) -> None:
        CustomProposal.__init__(self, draw, scale=scale)

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        return EditProposal.traits.replace(scale=self.scale is not None)

    @property
    def ignores_position(self) -> bool:
        return False

    @property
    def touched(self) -> int:
        return math.prod(self.draw.result.shapes[0])

    @property
    def change_name(self) -> str:
        return f"Edit of {self.touched}"

    def _captured(self, space: Space) -> tuple[Self, Space]:
        draw = self._draw_with(self.draw.captured, example_key(), space.example())
        made = draw.result.example()
        arrays = isinstance(made, tuple | list) and len(made) == len(draw.result.shapes)
        if not arrays or len(made) not in (2, 3):
            raise TypeError(
                "The draw of an Edit must return the arrays (sites, values), or "
                f"(sites, values, log_correction), but returned {draw.result}."
            )
        if made[0].dtype.kind not in "iu" or not 0 < made[0].size == made[1].size:
            raise ValueError(
                "An Edit needs integer sites, which index the flattened array, and one value for "
                f"each, but draw returned {draw.result}."
            )
        widened = made[1].dtype.kind == "f" != space.dtype.kind
        return self.replace(draw=draw), space.as_real() if widened else space

    def bind(self, space: Space) -> tuple[Self, Space]:
        EditProposal.bind(self, space)
        return CustomProposal.bind(self, space)

    def example_edit(self, dtype: Any) -> Change:
        return np.zeros(self.touched, np.int32), np.zeros(self.touched, dtype)

    def _of_one(self, noise: PyTree, x: Array) -> tuple[Change, Array]:
        return self._checked(noise, x)[:2]

    def broken_promise(self, noise: PyTree, x: Array) -> tuple[Array, dict[str, Array]]:
        return x, self._checked(noise, x)[2]

    def _checked(self, noise: PyTree, x: Array) -> tuple[Change, Array, dict[str, Array]]:
        sites, values, *stated = self._draw_from(noise, x)
        correction = jnp.zeros((), np.float32)
        if stated:
            correction = as_log_value(stated[0], "draw, as its log_correction,")
        sites, values = sites.ravel().astype(np.int32), values.ravel().astype(x.dtype)
        sites = jnp.where(sites < 0, sites + x.size, sites)
        twice = ((sites[:, None] == sites[None]) & (values[:, None] > values[None])).any()
        outside = ((sites < 0) | (sites >= x.size)).any()
        sound = ~outside & ~twice & jnp.isfinite(values).all() & (correction < jnp.inf)
        edit = sites.clip(0, x.size - 1), values
        flags = {f"draw gives a site outside the {x.size} entries of the flattened array": outside}
        return edit, jnp.where(sound, correction, jnp.nan), flags

    def corrected_edit(self, noise: PyTree, x: Array) -> tuple[Change, Array]:
        return each_chain(self._of_one, noise, x)

    def _drawn(self, noise: PyTree, x: Array) -> Array:
        edit, correction = add_chain_axis(self._of_one(noise, x))
        return self.apply(x[..., None], edit, ~jnp.isnan(correction))[..., 0]
