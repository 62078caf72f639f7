"""A log density that JAX cannot trace, called once a step for all chains."""

import dataclasses
import io
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxmh.base.arguments import parse_flag
from jaxmh.base.arrays import Array, PyTree, default_float, key_as_words
from jaxmh.base.module import Constant, Module, static
from jaxmh.base.space import Space
from jaxmh.capture.program import Op

_ONE_CALL = threading.RLock()  # at a time: several devices call at once, and Python keeps state


@dataclasses.dataclass(frozen=True)
class _OnHost:
    """Equal for one function, so that its programs are."""

    function: Constant
    vectorized: bool
    space: Space
    dtype: Any

    def _call_function(self, leaves: Sequence[Array]) -> Any:
        """Call the user's function once: on one position, or on a batch if it is vectorized."""
        return self.function.value(*self.space.structure.unflatten(leaves))

    def _values(self, leaves: list[Array]) -> Array:
        """For leaves with one leading axis."""
        count = len(leaves[0])
        with np.errstate(all="ignore"):  # proposals stray outside the support
            if self.vectorized:
                values = np.asarray(self._call_function(leaves))
            else:
                values = np.array(list(map(self._call_function, zip(*leaves, strict=True))))
        if values.shape != (count,) or values.dtype.kind not in "fiu":
            raise ValueError(
                f"A Callback must give one real number for each position, but for {count} of them "
                f"gave {values.dtype}{list(values.shape)}. With vectorized=True, sum over every "
                "axis but the first."
            )
        return values

    def __call__(self, *leaves: Array) -> Array:
        batch = leaves[0].shape[: leaves[0].ndim - len(self.space.shapes[0])]
        flat = [
            np.array(x, float if x.dtype.kind == "f" else None, order="C").reshape(-1, *shape)
            for x, shape in zip(leaves, self.space.shapes, strict=True)
        ]
        with _ONE_CALL:
            return self._values(flat).astype(self.dtype).reshape(batch)


@dataclasses.dataclass(frozen=True)
class _TolerantOnHost(_OnHost):
    """Returns NaN for exactly those positions at which the function raises.

    Attributes:
        error_types: the types of the exceptions that were caught, with their counts.
    """

    error_types: Counter[type] = dataclasses.field(default_factory=Counter, compare=False)

    def _call_function(self, leaves: Sequence[Array]) -> Any:
        try:
            # The function may write to its arguments, and they may be needed again.
            return super()._call_function([leaf.copy() for leaf in leaves])
        except (Exception, SystemExit) as error:
            self.error_types[type(error)] += 1
        if not self.vectorized:
            return np.nan
        if len(leaves[0]) == 1:
            return np.array([np.nan])
        halves = zip(*(np.array_split(leaf, 2) for leaf in leaves), strict=True)
        return np.concatenate([self._call_function(half) for half in halves])


@dataclasses.dataclass(frozen=True)
class _SaturatingOnHost(_TolerantOnHost):
    """Returns 0 in place of a NaN that NumPy attributes to an overflow."""

    def _values(self, leaves: list[Array]) -> Array:
        values = super()._values(leaves).astype(float)
        for index in np.flatnonzero(np.isnan(values)):
            rows = slice(index, index + 1) if self.vectorized else index
            overflow_log = io.StringIO()
            with np.errstate(all="ignore", over="log", call=overflow_log):
                self._call_function([leaf[rows] for leaf in leaves])
            if overflow_log.getvalue():
                values[index] = 0
        return values


def _get_host_function(op: Op) -> _OnHost | None:
    function = getattr(op.params.get("callback"), "callback_func", None)
    return function if isinstance(function, _OnHost) else None


def _replace_host_function(op: Op, host_type: type[_OnHost]) -> Op:
    function = _get_host_function(op)
    if function is None or isinstance(function, host_type):
        return op
    replacement = host_type(function.function, function.vectorized, function.space, function.dtype)
    callback = dataclasses.replace(op.params["callback"], callback_func=replacement)
    return op._replace(
        params=op.params | {"callback": callback}, kind=(op.kind, host_type.__name__)
    )


def tolerate_exceptions(op: Op) -> Op:
    """Make a `Callback` return NaN where its function raises. For `rewrite_program`."""
    return _replace_host_function(op, _TolerantOnHost)


def saturate_callback(op: Op) -> Op:
    """Also make it return a number where NumPy overflows into NaN. For `rewrite_program`."""
    return _replace_host_function(op, _SaturatingOnHost)


def count_tolerated_exceptions(op: Op) -> int:
    """Return how many exceptions an operation from `tolerate_exceptions` has caught so far."""
    function = _get_host_function(op)
    return function.error_types.total() if isinstance(function, _TolerantOnHost) else 0


class Callback(Module):
    """A plain Python, NumPy or SciPy function as a log density, or as a term inside one.

    It gets NumPy arrays, real ones in float64, and has no gradient. Inside `Noisy`, the key arrives
    as two uint32 words, which can seed `np.random.default_rng`.

    Args:
        vectorized: the function takes many positions along a leading axis, and returns a vector.
            That is far faster than one call for each chain.
    """

    function: Constant = static()
    vectorized: bool = static()

    def __init__(self, function: Callable[..., Any], *, vectorized: bool = False) -> None:
        if not callable(function):
            raise TypeError(f"Callback takes a function, but got {type(function).__name__}.")
        vectorized = parse_flag(vectorized, "vectorized")
        self._assign(function=Constant(function), vectorized=vectorized)

    def __call__(self, *arguments: PyTree) -> Array:
        arguments = jax.tree.map(lambda x: jax.numpy.asarray(key_as_words(x)), arguments)
        space, dtype = Space.of(arguments), default_float()

        on_host = _OnHost(self.function, self.vectorized, space, dtype)

        @jax.custom_jvp
        def call(*leaves: Array) -> Array:
            result = jax.ShapeDtypeStruct((), dtype)
            return jax.pure_callback(on_host, result, *leaves, vmap_method="broadcast_all")

        @call.defjvp
        def refuse(primals: Any, tangents: Any) -> Any:
            raise TypeError("A Callback has no gradient: use RandomWalk or DifferentialEvolution.")

        return call(*jax.tree.leaves(arguments))
