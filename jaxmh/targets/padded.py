"""A state whose size varies, held in arrays of a fixed size."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.base.arrays import Array, PyTree
from jaxmh.base.space import Space
from jaxmh.capture.function import Function
from jaxmh.core.density import Density
from jaxmh.core.state import State


class Padded(Density):
    """A log density of a state with unused slots. In the draws they are zero, so that the checks
    look only at what is in use.

    Args:
        log_density: of the whole state. It gives each unused slot a normalised pseudo-prior.
        used: `used(position)` gives flags for the leading axes of each padded array. Of a dict,
            it may leave out the entries that are not padded.
    """

    log_density: Function
    flags: Function

    def __init__(self, log_density: Callable[..., Any], used: Callable[..., Any]) -> None:
        if isinstance(log_density, Density):
            raise TypeError(f"Padded takes a plain function, not a {type(log_density).__name__}.")
        self.log_density, self.flags = Function(log_density, "log_density"), Function(used, "used")

    def __call__(self, position: PyTree) -> Array:
        return self.log_density(position)

    def used(self) -> Callable[[PyTree], PyTree]:
        return jax.tree_util.Partial(_used, self.flags)

    def default_record(self) -> Callable[[State], PyTree]:
        return jax.tree_util.Partial(_without_padding, self.flags)


def _used(flags: Function, position: PyTree) -> PyTree:
    def spread(flag: Array, leaf: Array) -> Array:
        flag = jnp.asarray(flag)
        if flag.dtype != bool or flag.shape != leaf.shape[: flag.ndim]:
            raise ValueError(
                f"used must give booleans for the leading axes of an array, but gave "
                f"{Space.of(flag)} for {Space.of(leaf)}."
            )
        return jnp.broadcast_to(
            flag.reshape(flag.shape + (1,) * (leaf.ndim - flag.ndim)), leaf.shape
        )

    given = flags(position)
    if isinstance(given, dict) and isinstance(position, dict):
        given = dict.fromkeys(position, np.True_) | given
    return jax.tree.map(
        lambda flag, part: jax.tree.map(lambda x: spread(flag, x), part), given, position
    )


def _without_padding(flags: Function, state: State) -> PyTree:
    x = state.position
    return jax.tree.map(lambda flag, x: jnp.where(flag, x, jnp.zeros_like(x)), _used(flags, x), x)
