"""The `Constraint` protocol, and the constraints of a whole position."""

import functools
import operator
from typing import Any

import jax
import numpy as np

from jaxmh.base.arrays import Array, PyTree, any_per_chain, chains_last, is_traced, namespace
from jaxmh.base.inputs import name_chains
from jaxmh.base.module import Module, is_shipped
from jaxmh.base.space import Space


class Constraint(Module):
    """A smooth one-to-one map from real numbers onto a set. Subclasses are dataclasses and pytrees.

    Write `forward`, `inverse` and `log_jacobian` with `jax.numpy`, for one leaf of one position.
    """

    def forward(self, free: Array) -> Array:
        """The point of the set. It may have more entries than `free`."""
        raise NotImplementedError

    def inverse(self, x: Array) -> Array:
        raise NotImplementedError

    def log_jacobian(self, free: Array) -> Array:
        """log |det d forward / d free|, or terms that sum to it."""
        raise NotImplementedError

    def inside(self, x: Array) -> Array:
        """Flags that are all true if x is strictly inside the set."""
        return jax.numpy.isfinite(self.inverse(x))

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise if a leaf of this shape cannot take the constraint."""

    # The rest is for the library.

    @property
    def turn(self) -> tuple[Array, Array] | None:
        """The bounds, if its values are angles."""
        return None

    def with_auxiliary(self, free: Array, source: Any) -> Array:
        """Complete the result of `inverse`, if it has a variable that `forward` drops: with that
        of another unconstrained value, or with a draw from a NumPy generator."""
        return free


@functools.partial(jax.jit, static_argnums=(1, 2))
def _mapped(constraint: Constraint, method: str, leading: int, leaf: Array) -> Array:
    function = getattr(constraint, method)
    for _ in range(leading):
        function = jax.vmap(function)
    return function(leaf)


class Constraints(Module):
    """The constraint on each leaf of a position. Methods take any number of `leading` axes."""

    of_leaves: list[Constraint | None]

    def _apply(self, method: str, position: PyTree, leading: int) -> list[Array]:
        def of_leaf(constraint: Constraint, leaf: Array) -> Array:
            if is_shipped(constraint) or not leading:  # those work on last axes, in NumPy too
                return getattr(constraint, method)(leaf)
            return namespace(leaf).asarray(_mapped(constraint, method, leading, leaf))

        pairs = zip(self.of_leaves, jax.tree.leaves(position), strict=True)
        return [None if c is None else of_leaf(c, leaf) for c, leaf in pairs]

    def _map(self, method: str, position: PyTree, leading: int) -> PyTree:
        leaves, structure = jax.tree.flatten(position)
        pairs = zip(leaves, self._apply(method, position, leading), strict=True)
        return jax.tree.unflatten(structure, [old if new is None else new for old, new in pairs])

    def forward(self, free: PyTree, leading: int = 0) -> PyTree:
        return self._map("forward", free, leading)

    def inverse(self, position: PyTree, leading: int = 0, beside: PyTree = None) -> PyTree:
        """Auxiliary variables are those of the position `beside`, or else drawn from their law."""
        leaves, structure = jax.tree.flatten(self._map("inverse", position, leading))
        random = [np.random.default_rng(0)] * len(leaves)
        sources = random if beside is None else jax.tree.leaves(beside)
        parts = zip(self.of_leaves, leaves, sources, strict=True)
        return jax.tree.unflatten(
            structure, [c.with_auxiliary(x, s) if c else x for c, x, s in parts]
        )

    def inside(self, position: PyTree, leading: int = 0) -> list[Array]:
        return [mask for mask in self._apply("inside", position, leading) if mask is not None]

    def log_jacobian(self, free: PyTree) -> Array:
        terms = [jax.numpy.sum(x) for x in self._apply("log_jacobian", free, 0) if x is not None]
        dtype = np.result_type(*{term.dtype for term in terms})
        return functools.reduce(operator.add, [term.astype(dtype) for term in terms])


def _children(node: PyTree) -> list[PyTree]:
    return jax.tree.leaves(node, lambda child: child is not node)


def _leafwise(constraints: PyTree, position: PyTree) -> list[Any]:
    """One constraint or None for each leaf. A dict may leave keys out."""
    if constraints is None or isinstance(constraints, Constraint):
        return [constraints] * len(jax.tree.leaves(position))
    if isinstance(constraints, dict) and isinstance(position, dict):
        if unknown := set(constraints) - set(position):
            raise ValueError(f"constraints names {unknown}, but the position has {list(position)}.")
        constraints = type(position)({name: constraints.get(name) for name in position})
    if jax.tree_util.all_leaves([position]) or type(constraints) is not type(position):
        raise TypeError(
            "constraints must be jaxmh.positive, jaxmh.interval(low, high), jaxmh.simplex or "
            "another jaxmh.Constraint, or a pytree of them like the position, but got "
            f"{constraints!r}. One array or list of numbers takes one constraint: give interval "
            "arrays of bounds."
        )
    pairs = zip(_children(constraints), _children(position), strict=True)
    return [found for pair in pairs for found in _leafwise(*pair)]


def unconstrain(constraints: PyTree, positions: PyTree) -> tuple[Constraints | None, PyTree]:
    """The constraints of each leaf, and the starts of all chains in the unconstrained space."""
    if constraints is None:
        return None, positions
    space = Space.of(positions, slice(1, None))
    transform = Constraints(_leafwise(constraints, space.example()))
    if not any(transform.of_leaves):
        return None, positions
    for constraint, shape in zip(transform.of_leaves, space.shapes, strict=True):
        if constraint:
            constraint.check_shape(shape)
    choices = zip(transform.of_leaves, space.dtypes, space.as_real().dtypes, strict=True)
    dtypes = [real if constraint else given for constraint, given, real in choices]
    positions = space.with_dtypes(dtypes).cast(positions)
    with np.errstate(all="ignore"):
        free = transform.inverse(positions, 1)
        own = zip(transform.of_leaves, jax.tree.leaves(free), strict=True)
        masks = [*transform.inside(positions, 1), *(x == x for c, x in own if c)]
    outside = any_per_chain([~inside for inside in chains_last(masks)])
    if not is_traced(outside) and outside.any():
        raise ValueError(
            f"The start{f' of {name_chains(outside)}' if len(outside) > 1 else ''} is not strictly "
            "inside its constraints. Give starts in the natural space: for example 1.0, not 0.0, "
            "for a positive parameter."
        )
    return transform, free
