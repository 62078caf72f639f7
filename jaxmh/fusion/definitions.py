"""Primitives that are defined in JAX by simpler ones. Each takes its parameters first."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry_prng_impl

from jaxmh.base.arrays import Array
from jaxmh.base.threefry import threefry
from jaxmh.base.xla import own_definition
from jaxmh.capture.program import Op
from jaxmh.fusion.source import Unsupported

Params = dict[str, Any]

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
_SHIFT = 9  # beyond which the asymptotic series are exact in float64


def _digamma(_: Params, x: Array) -> Array:
    reflected = x < 0.5
    z = jnp.where(reflected, 1 - x, x)
    far = z + _SHIFT
    series = sum(b / (2 * n) * far ** (-2 * n) for n, b in enumerate(_BERNOULLI, 1))
    value = jnp.log(far) - 0.5 / far - series - sum(1 / (z + n) for n in range(_SHIFT))
    value -= jnp.where(reflected, math.pi / jnp.tan(math.pi * (x - jnp.round(x))), 0)
    return jnp.where((x < 0) & (x == jnp.round(x)), jnp.nan, value)


def _of_half_turns(function: Callable[[Array], Array], _: Params, x: Array) -> Array:
    whole = jnp.round(x)
    return function(math.pi * (x - whole)) * (1 - 2 * (whole % 2))


def _over_leading(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    return functools.reduce(lambda inner, _: jax.vmap(inner), range(count), function)


def _words(key: Array) -> Array:
    return jax.random.key_data(key)


def _keys(words: Array) -> Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _random_bits(params: Params, key: Array) -> Array:
    def of_one(words: Array) -> Array:
        return threefry_prng_impl.random_bits(words, params["bit_width"], params["shape"])

    return _over_leading(of_one, key.ndim)(_words(key))


def _random_split(params: Params, key: Array) -> Array:
    split = _over_leading(lambda x: threefry_prng_impl.split(x, params["shape"]), key.ndim)
    return _keys(split(_words(key)))


def _random_fold_in(_: Params, key: Array, data: Array) -> Array:
    key, data = (
        jnp.broadcast_to(x, np.broadcast_shapes(key.shape, data.shape)) for x in (key, data)
    )
    return _keys(_over_leading(threefry_prng_impl.fold_in, key.ndim)(_words(key), data))


def _random_seed(_: Params, seed: Array) -> Array:
    return _keys(_over_leading(threefry_prng_impl.seed, seed.ndim)(seed))


def _threefry(_: Params, *words: Array) -> tuple[Array, Array]:
    a, b, c, d = jnp.broadcast_arrays(*words)
    return threefry((a, b), (c, d))


def _cumulative(join: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def cumulate(params: Params, x: Array) -> Array:
        x = jnp.moveaxis(x, params["axis"], 0)
        x = x[::-1] if params["reverse"] else x
        rest = lax.scan(lambda total, entry: (join(total, entry),) * 2, x[0], x[1:])[1]
        x = jnp.concatenate([x[:1], rest])
        return jnp.moveaxis(x[::-1] if params["reverse"] else x, 0, params["axis"])

    return cumulate


def _first_at(extreme: Callable[..., Array]) -> Callable[..., Array]:
    def first(params: Params, x: Array) -> Array:
        (axis,), dtype = params["axes"], params["index_dtype"]
        found = (x == extreme(x, axis, keepdims=True)) | (x != x)
        places = lax.broadcasted_iota(dtype, x.shape, axis)
        return jnp.where(found, places, x.shape[axis] - 1).min(axis)

    return first


def _ordered(x: Array) -> Array:
    """Integers in the total order of floats."""
    if x.dtype.kind != "f":
        return x
    bits = lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _sort(params: Params, *arrays: Array) -> list[Array]:
    """By counting, for each entry, those that go before it."""
    last = [jnp.moveaxis(x, params["dimension"], -1) for x in arrays]
    places = lax.broadcasted_iota(np.int32, last[0].shape, last[0].ndim - 1)
    before = places[..., None, :] < places[..., None]
    for key in last[params["num_keys"] - 1 :: -1]:
        if key.dtype.kind == "f":
            key = _ordered(jnp.where(key == 0, 0, jnp.where(key != key, jnp.nan, key)))
        others, own = key[..., None, :], key[..., None]
        before = (others < own) | ((others == own) & before)
    ranks = before.sum(axis=-1, dtype=np.int32)
    moved = [jnp.put_along_axis(x, ranks, x, -1, inplace=False) for x in last]
    return [jnp.moveaxis(x, -1, params["dimension"]) for x in moved]


def _cholesky(_: Params, matrices: Array) -> Array:
    def of_one(matrix: Array) -> Array:
        places = jnp.arange(len(matrix))

        def column(j: Array, factor: Array) -> Array:
            rest = matrix[:, j] - factor @ factor[j]
            scaled = jnp.where(places < j, 0, rest * lax.rsqrt(rest[j]))
            return lax.dynamic_update_index_in_dim(factor, scaled, j, 1)

        factor = lax.fori_loop(0, len(matrix), column, jnp.zeros_like(matrix))
        return jnp.where(jnp.isnan(factor).any(), jnp.nan, factor)

    return _over_leading(of_one, matrices.ndim - 2)(matrices)


def _triangular_solve(params: Params, matrices: Array, sides: Array) -> Array:
    left = params["left_side"]
    turned = params["transpose_a"] == left

    def of_one(a: Array, b: Array) -> Array:
        a, b, places = a.T if turned else a, b if left else b.T, jnp.arange(len(a))
        lower = params["lower"] != turned

        def solve_row(x: Array, i: Array) -> tuple[Array, None]:
            known = jnp.where(places < i if lower else places > i, a[i], 0)
            own = (b[i] - known @ x) / (1 if params["unit_diagonal"] else a[i, i])
            return lax.dynamic_update_index_in_dim(x, own, i, 0), None

        x = lax.scan(solve_row, jnp.zeros_like(b), places, reverse=not lower)[0]
        return x if left else x.T

    return _over_leading(of_one, matrices.ndim - 2)(matrices, sides)


def _for_this_platform(params: Params, _: Array, *operands: Array) -> Any:
    """`lax.platform_dependent`, whose default branch has no platforms and comes last."""
    pairs = zip(params["branches_platforms"], params["branches"], strict=True)
    branch = next((x for platforms, x in pairs if platforms is None or "cuda" in platforms), None)
    if branch is None:
        raise Unsupported("it has no branch for a GPU")
    return jax.core.eval_jaxpr(branch.jaxpr, branch.consts, *operands)


DEFINITIONS: dict[str, Callable[..., Any]] = {
    "argmax": _first_at(jnp.max),
    "argmin": _first_at(jnp.min),
    "cholesky": _cholesky,
    "clamp": lambda _, low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "cond": _for_this_platform,
    "cumlogsumexp": _cumulative(jnp.logaddexp),
    "cummax": _cumulative(lax.max),
    "cummin": _cumulative(lax.min),
    "cumprod": _cumulative(lax.mul),
    "cumsum": _cumulative(lax.add),
    "digamma": _digamma,
    "empty": lambda params: jnp.zeros(params["shape"], params["dtype"]),
    "eq_to": lambda _, x, y: _ordered(x) == _ordered(y),
    "fmuladd": lambda _, x, y, z: x * y + z,
    "le_to": lambda _, x, y: _ordered(x) <= _ordered(y),
    "lt_to": lambda _, x, y: _ordered(x) < _ordered(y),
    "platform_index": lambda _: np.int32(0),
    "random_bits": _random_bits,
    "random_fold_in": _random_fold_in,
    "random_seed": _random_seed,
    "random_split": _random_split,
    "sinpi": functools.partial(_of_half_turns, jnp.sin),
    "cospi": functools.partial(_of_half_turns, jnp.cos),
    "sort": _sort,
    "threefry2x32": _threefry,
    "triangular_solve": _triangular_solve,
}


def definition(op: Op) -> Callable[..., Any]:
    """A function of its operands: ours where JAX's own would not suit one thread."""
    if op.name in DEFINITIONS:
        return functools.partial(DEFINITIONS[op.name], op.params)
    if (own := own_definition(op.primitive)) is None:
        raise Unsupported(f"it calls {op.name}")
    return functools.partial(own, **op.params)
