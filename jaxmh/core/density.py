"""Log densities as users give them."""

import functools
import operator
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.base.arrays import Array, PyTree
from jaxmh.base.module import Module, static
from jaxmh.base.space import Space
from jaxmh.capture.function import Function
from jaxmh.core.constraint import Constraints

LogDensity = Callable[..., Any]


class Density(Module):
    """A log density that says more about itself than a function can.

    Attributes:
        noisy: it is an estimate, whose first argument is a key.
        edited_block: the block to which its changes refer.
    """

    noisy = False
    edited_block = None  # type: Any

    def change(self, name: str) -> Callable[..., Any] | None:
        """Its function for the change that an edit makes: see `Traits.local_change`."""
        return None

    def note_unused(self, used: set[str]) -> None:
        """Given the names of the changes that the kernel asks for."""

    def used(self) -> Callable[[PyTree], PyTree] | None:
        """If positions are padded: for a natural one, a flag for each entry that is in use."""
        return None

    def structure(self) -> PyTree:
        """Arrays that a kernel may read in place of evaluating it."""
        return None

    def default_kernel(self) -> Any:
        return None

    def constrained(self, space: Space) -> list[bool]:
        """For each leaf, whether it is the unconstrained form of something else."""
        return [False] * len(space.shapes)

    def turns(self, drawn: Space) -> list[tuple[Array, Array] | None]:
        """For each leaf of its default record, the bounds of its angles if it holds any."""
        return []

    def default_record(self) -> Callable[[Any], PyTree] | None:
        """If draws are not plain positions: for a dict, one that has each of its keys."""
        return None


def as_density(log_density: LogDensity) -> Density:
    """What there is to know besides the function itself."""
    return log_density if isinstance(log_density, Density) else Density()


def as_log_value(value: Any, name: str) -> Array:
    """Check that a user's function returned one real number, and make it at least float32."""
    if not isinstance(value, jax.Array | np.ndarray | np.number | float | int):
        raise TypeError(f"{name} must return one number, but returned a {type(value).__name__}.")
    value = jnp.asarray(value)
    if value.shape != ():
        raise ValueError(
            f"{name} must return a scalar for one position, but returned shape {value.shape}. "
            "Sum over the coordinates, for example with jnp.sum."
        )
    if value.dtype.kind in "bc":
        raise TypeError(f"{name} must return a real number, but returned dtype {value.dtype}.")
    return jax.lax.convert_element_type(value, value.dtype if value.dtype == float else np.float32)


class Unconstrained(Module):
    """The log density in the space where kernels move, and the user's own value there.

    Attributes:
        packed: if set, positions are flat vectors of this space.
        guarded: the function is never called on a constraint's bound, where Python may raise.
    """

    log_density: Function
    transform: Constraints | None
    packed: Space | None = static()
    guarded: bool = static(default=False)

    def _natural(self, position: PyTree, keys: tuple[Array, ...]) -> Array:
        try:
            return as_log_value(self.log_density(*keys, position), "log_density")
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            error.add_note(
                "The position, and the arrays in a Partial, are traced. Use jax.numpy on them, or "
                "wrap a NumPy function in jaxmh.Callback. For a pandas column, use .to_numpy()."
            )
            raise
        except TypeError as error:
            if re.search("pandas|polars|Series|DataFrame", str(error)):
                error.add_note("JAX does not take columns of a table: pass series.to_numpy().")
            raise

    def __call__(self, free: PyTree, *keys: Array) -> tuple[Array, Array]:
        free = free if self.packed is None else self.packed.unravel(free)
        if (transform := self.transform) is None:
            return (self._natural(free, keys),) * 2
        natural = transform.forward(free)
        # Rounding can put a point on the boundary, where many densities are infinite.
        flags = [mask.all() for mask in transform.inside(natural)]
        inside = (
            jnp.stack(flags).all() if len(flags) > 4 else functools.reduce(operator.and_, flags)
        )
        if self.guarded:
            safe = jax.tree.map(lambda x: jnp.where(inside, x, jnp.zeros_like(x)), free)
            natural = transform.forward(safe)
        value = self._natural(natural, keys)
        total = value + transform.log_jacobian(free).astype(value.dtype)
        return jnp.where(inside, total, -jnp.inf), value
