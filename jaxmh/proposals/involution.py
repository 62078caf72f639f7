"""Moves made of random numbers and a function that is its own inverse (Green, 1995)."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.base.arrays import Array, PyTree, is_real
from jaxmh.base.module import Module
from jaxmh.base.space import Space
from jaxmh.capture.function import Function
from jaxmh.core.density import as_log_value
from jaxmh.core.noise import example_key
from jaxmh.proposals.custom import CustomProposal

_ROUNDINGS = 1000  # by which going there and back may miss
_MOST_REALS = 1000


def _reals(tree: PyTree) -> Array:
    parts = [x.ravel() for x in jax.tree.leaves(tree) if is_real(x)] or [np.zeros(0, np.float32)]
    dtype = np.result_type(*(x.dtype for x in parts))
    return jnp.concatenate([x.astype(dtype) for x in parts])


def _with_reals(tree: PyTree, vector: Array) -> PyTree:
    leaves, structure = jax.tree.flatten(tree)
    reals = iter(Space.of([x for x in leaves if is_real(x)]).unravel(vector))
    return jax.tree.unflatten(structure, [next(reals) if is_real(x) else x for x in leaves])


class _WithJacobian(Module):
    """(y, v), and the derivative of their real entries by those of (x, u)."""

    function: Function

    def __call__(self, x: PyTree, u: PyTree, **keywords: Any) -> tuple[PyTree, Array]:
        given = Space.of((x, u))

        def of_pair(pair: PyTree) -> tuple[Array, PyTree]:
            made = self.function(*pair, **keywords)
            found = Space.of(made := tuple(made) if isinstance(made, list) else made)
            kinds = [[d.kind == "f" for d in space.dtypes] for space in (given, found)]
            if (found.structure, found.shapes, kinds[1]) != (
                given.structure,
                given.shapes,
                kinds[0],
            ):
                raise ValueError(
                    f"function(x, u) must return a pair like the one it is given, {given}, but "
                    f"returned {found}. Pad the state so that its size never changes."
                )
            made = jax.tree.map(lambda new, old: jnp.asarray(new).astype(old.dtype), made, pair)
            return _reals(made), made

        if not (reals := _reals((x, u))).size:
            return of_pair((x, u))[1], jnp.ones((1, 1), np.float32)
        if reals.size > _MOST_REALS:
            raise ValueError(
                f"An Involution takes the Jacobian of at most {_MOST_REALS} real numbers, but has "
                f"{reals.size}. Put it in a Block, or state the correction with jaxmh.Corrected."
            )
        matrix, made = jax.jacfwd(lambda z: of_pair(_with_reals((x, u), z)), has_aux=True)(reals)
        return made, matrix


class Involution(CustomProposal):
    """Draws `u = draw(key, x)`, and proposes y from `function(x, u) -> (y, v)`.

    `function` must be its own inverse: a move that it does not undo is rejected, and counted as a
    NaN. jaxmh forms the ratio from `log_q(u, given=x)` and the Jacobian of all real entries.

    Args:
        log_q: the density of u, with the chances of its discrete parts, such as birth or death.
        scale: if given, `draw` and `log_q` receive it as a keyword, and `warmup` tunes it.
    """

    function: Any
    log_q: Any

    claim = (
        "disagrees with log_q, which must include the chance of every choice, such as of a birth"
    )

    def __init__(
        self,
        function: Callable[..., Any],
        draw: Callable[..., Any],
        log_q: Callable[..., Any],
        *,
        scale: PyTree = None,
    ) -> None:
        super().__init__(draw, scale=scale)
        self.function = Function(_WithJacobian(Function(function, "function")), "function")
        self.log_q = Function(log_q, "log_q")

    @property
    def ignores_position(self) -> bool:
        return False

    def _captured(self, space: Space) -> tuple[Self, Space]:
        x = space.example()
        draw = self._call(self.draw.captured, example_key(), x)
        u = draw.result.example()
        log_q = self._log_q_with(self.log_q.captured, u, x)
        return self.replace(draw=draw, log_q=log_q, function=self.function.captured(x, u)), space

    def _there_and_back(self, noise: PyTree, x: PyTree) -> tuple[PyTree, Array, Array]:
        """y, its correction, and whether the function leads back."""
        u = self._draw_from(noise, x)
        (y, v), matrix = self.function(x, u)
        largest = abs(_reals((x, u, y, v))).max(initial=0)

        def same(new: Array, old: Array) -> Array:
            if not is_real(old):
                return (new == old).all()
            blur = _ROUNDINGS * np.finfo(old.dtype).eps.item() * largest.astype(old.dtype)
            return (abs(new - old) <= blur).all()

        returned = jax.tree.leaves(jax.tree.map(same, self.function(y, v)[0], (x, u)))
        back, there = (
            as_log_value(self._log_q_with(self.log_q, *p), "log_q") for p in ((v, y), (u, x))
        )
        correction = back - there + jnp.linalg.slogdet(matrix)[1].astype(back.dtype)
        return y, correction, jnp.stack(returned).all()

    def _drawn(self, noise: PyTree, x: PyTree) -> PyTree:
        return self.function(x, self._draw_from(noise, x))[0][0]

    def suggest(self, noise: PyTree, x: PyTree) -> tuple[PyTree, Array]:
        y, correction, returned = self._there_and_back(noise, x)
        return y, jnp.where(returned | (correction == -jnp.inf), correction, jnp.nan)

    def broken_promise(self, noise: PyTree, x: PyTree) -> tuple[PyTree, dict[str, Array]]:
        y, _, returned = self._there_and_back(noise, x)
        there = self._log_q_with(self.log_q, self._draw_from(noise, x), x)
        return y, {
            "function is not its own inverse: function(*function(x, u)) must be (x, u)": ~returned,
            "log_q is not finite at a u that draw made": ~jnp.isfinite(there),
        }
