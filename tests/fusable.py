"""Functions of one chain that use every primitive of the generated kernels, with awkward inputs.

Each family gives a function, its own arguments with the chain axis last, and maybe shared ones.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import linalg, special

from jaxmh.base.threefry import made_once

REALS = [0.0, -0.0, 0.3, -0.5, 0.5, 1.0, -1.0, 1.5, -2.5, 7.25, 40.0, np.inf, -np.inf, np.nan]
CHAINS = 7


def _pairs(values, dtype=float):
    return list(np.array(list(itertools.product(values, repeat=2))).astype(dtype).T)


def _normal(*shape):
    return np.random.default_rng(shape).normal(size=(*shape, CHAINS))


def _places(count, length):
    """Some lie outside, at either end."""
    return np.random.default_rng(length).integers(-length - 3, length + 3, (count, CHAINS))


def _named(names, *args):
    return {name: getattr(lax, name)(*args) for name in names.split()}


def real_functions():
    def function(x, y):
        return (
            _named(
                "abs acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erf_inv erfc exp exp2 "
                "expm1 floor is_finite log log1p logistic neg round rsqrt sign sin sinh sqrt "
                "square tan tanh",
                x,
            ),
            _named("add sub mul div rem pow max min atan2 eq ne lt le gt ge", x, y),
            (jnp.round(x), x**3, x**-2, lax.integer_pow(x, 0), lax.clamp(-x, y, x), jnp.log2(x)),
            made_once(x.astype(np.float32), y.astype(np.float32)),
            (jnp.logaddexp(x, y), jax.nn.softplus(x), lax.nextafter(x + 9, y) > x + 9),
            [x.astype(dtype) for dtype in (bool, np.int8, np.int32, np.uint32, np.float32)],
            ((x * 1e9).astype(np.int32), lax.bitcast_convert_type(jnp.float32(x > y), np.int32)),
        )

    return function, _pairs(REALS)


def special_functions():
    def function(x, y):
        a, b = abs(x) + 0.2, abs(y) + 0.1
        finite = [jnp.where(jnp.isfinite(z), z, 3.0) for z in (a, b)]
        return (
            _named("lgamma bessel_i0e bessel_i1e", x),
            lax.digamma(jnp.where(x == 0, 1, x)),  # where releases of JAX differ
            _named("igamma igammac igamma_grad_a", *finite),
            special.betainc(*finite, 0.3),
            jax.grad(special.betaln)(*finite),
            _named(" ".join({"sinpi", "cospi"} & set(dir(lax))), x),
            (special.log_ndtr(x), special.ndtri(x), special.xlogy(x, y)),
        )

    return function, _pairs([x for x in REALS if x != -np.inf])


def integers(dtype):
    def function(x, y):
        shifts = "shift_left shift_right_logical shift_right_arithmetic"
        return (
            _named("neg sign bitwise_not population_count clz", x),
            _named(f"add sub mul div rem max min lt ge eq {shifts}", x, y),
            (x & y, x | y, x ^ y, abs(x), x // y, x % y, x**3, x.astype(float), x.astype(np.int16)),
            (lax.mulhi(x, y), lax.select_n(jnp.int32(x % 3), x, y, x + y), jnp.exp(0.5) ** (x % 5)),
            ((x > 0) & (y > 0), (x > 0) | ~(y > 0), (x > 0) ^ (y > 0), jnp.maximum(x > 0, y > 0)),
        )

    ends = np.iinfo(dtype)
    return function, _pairs([0, 1, -1, 3, -7, 8, 31, 32, ends.min, ends.max], dtype)


def views(side):
    def function(x, y):
        pads = [(1, 2, 1), (-1, 1, 0)]
        return (
            (x.T.reshape(-1), x.reshape(side, 3)[::-1], x[1:, ::2], jnp.tile(y, (2, 2)), x[:0]),
            (jnp.concatenate([x, y[None] * 2]), jnp.concatenate([y * k for k in range(5)])),
            (jnp.stack([y, -y], 1), list(jnp.unstack(x)), jnp.split(jnp.sin(y), [1])),
            (lax.pad(x, y[0], pads), jnp.roll(y, 1), jnp.diag(y).sum(0), jnp.diagonal(x)),
            (lax.reshape(x, (3 * side,), (1, 0)), x * jnp.arange(side), jnp.tril(x)),
        )

    return function, [_normal(3, side), _normal(side)]


def reductions(side):
    def function(x, data):
        odd = x.at[0, 1].set(jnp.where(x[0, 0] > 0, jnp.nan, -jnp.inf))
        whole = (3 * x).astype(np.int32)
        return (
            [f(odd, axis) for f in (jnp.sum, jnp.max, jnp.min) for axis in (None, 0, 1)],
            (jnp.prod(1 + x / 9, 1), (x > 1).any(1), (x > -2).all(), x[:0].sum(), whole.max(1)),
            (lax.reduce_xor(whole, (1,)), jnp.argmax(odd, 1), jnp.argmin(whole, 1)),
            (x @ data, data.T @ x[0], jnp.einsum("ij,ij->i", x, x), data @ (data.T @ x[1])),
            (special.logsumexp(x, 1), jnp.cumsum(odd, 1), lax.cumprod(x, 0, reverse=True)),
            (lax.cummax(x, 1), lax.cummin(whole, 1), lax.cumlogsumexp(x, 1)),
            sum((-1) ** k * jnp.sin(k * x[0, 0]) for k in range(20)),
        )

    return function, [_normal(3, side)], [_normal(side, side)[..., 0] / 3]


def sorting():
    def function(x):
        odd = x.at[:3].set(jnp.array([np.nan, 0.0, -0.0]))
        by_two = lax.sort((jnp.round(x), -x, x), num_keys=2)
        ordered = [lax.eq_to_p, lax.le_to_p, lax.lt_to_p]
        total = [primitive.bind(odd, odd[::-1]) for primitive in ordered]
        return jnp.sort(odd), jnp.argsort(jnp.round(x)), by_two, jnp.searchsorted(x[:1], x), total

    return function, [_normal(9)]


def indexing(length, count):
    def function(x, at, new):
        rows = x.at[at]
        distinct = x.at[(at[0] + 2 * jnp.arange(min(count, length)))]
        return (
            [rows.get(mode=mode) for mode in ("clip", "fill")],
            (x[at, at % 2], jnp.take_along_axis(x, at[:, None], 0), at.at[at].get(mode="fill")),
            [rows.add(new, mode=mode) for mode in ("clip", "drop")],
            (rows.max(new), rows.min(new), rows.subtract(new), rows.multiply(1 + new / 9)),
            distinct.set(1.5, mode="drop"),
            lax.dynamic_slice(x, (at[0], at[1]), (length - 2, 1)),
            lax.dynamic_update_slice(x, new[: length - 1], (at[1], at[0])),
            jax.vmap(lambda column, i: column.at[i].add(1.0)[i - 1], (1, 0))(x, at[:2]),
            jax.grad(lambda x: jnp.sum(jnp.sin(x[at]) * new))(x),
        )

    return function, [_normal(length, 2), _places(count, length), _normal(count, 2)]


def control(size):
    def function(x, data):
        def series(x):
            def turn(carry, entry):
                return (carry[1] * 0.5, jnp.tanh(carry[0] + entry)), carry[1].sum()

            ends, sums = lax.scan(turn, (x, -x), data, reverse=True)
            return jnp.sum(sums * data) + ends[0][0]

        def branching(x):
            sides = [jnp.sum, lambda x: jnp.sin(x).max(), lambda x: x[0] ** 2]
            return lax.switch(jnp.int32(2 * x[0]), sides, x) + lax.cond(x[1] > 0, *sides[:2], x)

        def halve(x):
            return lax.while_loop(
                lambda s: abs(s[0]).sum() > 0.1, lambda s: (s[0] / 2, s[1] + 1), (x, 0)
            )

        swapped = lax.fori_loop(0, 3, lambda i, s: (s[1], s[0].at[i].set(s[1][i + 1])), (x, 2 * x))
        return (
            [jax.value_and_grad(f)(x) for f in (series, branching)],
            (halve(x), jax.vmap(halve)(x[:3]), swapped, jax.jvp(halve, (x,), (x,))[1][0]),
        )

    return function, [_normal(size)], [np.linspace(-1, 1, 9)]


def factorisations(side):
    def function(x, b):
        matrix = x @ x.T + jnp.eye(side)
        factor = jnp.linalg.cholesky(matrix)
        normal = jax.scipy.stats.multivariate_normal.logpdf
        solves = [
            lax.linalg.triangular_solve(
                matrix,
                b if left else b.T,
                left_side=left,
                lower=low,
                transpose_a=flip,
                unit_diagonal=flip and low,
            )
            for left, low, flip in itertools.product([False, True], repeat=3)
        ]
        slope = jax.grad(lambda m: normal(b[:, 0], b[:, 1], m))(matrix)
        return (
            factor,
            jnp.linalg.cholesky(-matrix),
            solves,
            slope,
            linalg.cho_solve((factor, True), b),
            jnp.linalg.slogdet(matrix),
            jnp.linalg.solve(matrix, b),
        )

    return function, [_normal(side, side) / 3, _normal(side, 2)]


def random_numbers():
    def function(seed, given):
        key = jax.random.fold_in(jax.random.key(seed), 3)
        keys = jax.random.split(key, 8)
        return (
            (jax.random.normal(keys[0], (3,)), jax.random.uniform(keys[1], (40,))),
            (jax.random.randint(keys[2], (), 0, 9), jax.random.categorical(keys[3], jnp.ones(4))),
            (jax.random.gamma(keys[4], 2.5), jax.random.permutation(keys[5], 5)),
            jax.random.bits(keys[seed % 8], (2,), np.uint8),
            jax.random.key_data(jax.random.fold_in(given, seed)),
        )

    return function, [np.arange(CHAINS)], [jax.random.key(5)]


FAMILIES = {
    f"{family.__name__}{list(sizes) if sizes else ''}": functools.partial(family, *sizes)
    for family, *sizes in [
        *([family] for family in (real_functions, special_functions, sorting, random_numbers)),
        *([integers, dtype] for dtype in ("int8", "int32", "uint32")),
        *([family, size] for family in (views, reductions, control) for size in (4, 37)),
        *([indexing, *sizes] for sizes in [(5, 3), (12, 40), (50, 3), (50, 40)]),
        *([factorisations, side] for side in (3, 7)),
    ]
}


def random_program(seed):
    """A random graph of operations on vectors, small and large, with its gradient."""
    random = np.random.default_rng(seed)
    size, length = random.choice([2, 5, 12, 40]), random.choice([6, 33, 70])
    data = random.normal(size=(length, size)) / size**0.5, random.integers(0, size, length)

    def recurrence(x, y):
        return lax.scan(lambda c, e: (jnp.tanh(c / 2 + e), c), y[0], x)[1]

    alike = [
        lambda x, y: jnp.sin(x) * y,
        lambda x, y: jnp.where(x > 0.1, x, y / 2),
        lambda x, y: jnp.logaddexp(x, y),
        lambda x, y: x - y.mean(),
        lambda x, y: jax.nn.log_softmax(x) + y[::-1],
        lambda x, y: jnp.roll(x, 1) - jnp.cumsum(y) / len(y),
        lambda x, y: x.at[1].set(y[0]),
        lambda x, y: lax.cond(x[0] > y[1], jnp.cos, lambda z: z * y, x),
        lambda x, y: jnp.outer(x, y[:3]).max(axis=1),
        lambda x, y: special.gammaln(2 + x**2) - y,
        recurrence,
    ]
    choices = random.integers(0, 1000, (10, 4))

    def value(x, matrix, groups):
        small, large = [x], [matrix @ x]
        for kind, which, first, second in choices:
            own = small if kind % 2 else large
            a, b = own[-1 - first % min(len(own), 2)], own[second % len(own)]
            own.append(jnp.tanh(alike[which % len(alike)](a, b)))
            if kind % 3 == 0:
                large.append(large[-1] + small[-1][groups])
            elif kind % 5 == 0:
                small.append(jnp.zeros(size).at[groups].add(large[-1]) / 4 + large[-1] @ matrix / 4)
        return jnp.sum(small[-1] ** 2) + jnp.mean(large[-1] ** 2)

    return jax.value_and_grad(value), [_normal(int(size))], data
