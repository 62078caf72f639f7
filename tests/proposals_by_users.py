"""Proposals as users write them: with a planted mistake, and right but awkward.

Each comes with a position to test it at.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jax.scipy import stats
from kernels import log_q_scaled, noise, scaled

from jaxmh import Asymmetric, Corrected, Independent, Symmetric

ONES = np.ones(3)
STAR = np.array([[1, 2, 3], [0, 0, 0], [0, 3, 0], [0, 2, 0]])  # neighbours, padded
DEGREES = np.array([3, 1, 2, 2])


def log_normal(y, mean, sd):
    return jnp.sum(-0.5 * ((y - mean) / sd) ** 2 - jnp.log(sd))


def walk(key, x):
    return x + noise(key, x)


def pulled(key, x):
    return 0.5 * x + 0.5 * noise(key, x)


def truncated(key, x):
    return x + random.truncated_normal(key, -x, np.inf, x.shape, x.dtype)


def widening(key, x):
    return x + jnp.sqrt(1 + x**2) * noise(key, x)


def neighbour(key, x):
    return jnp.asarray(STAR, x.dtype)[x, random.randint(key, (), 0, jnp.asarray(DEGREES)[x])]


def log_degree(x):
    return jnp.log(jnp.asarray(DEGREES, float)[x])


def dirichlet(key, x):
    return random.dirichlet(key, 30 * x + 1, dtype=x.dtype)


def log_dirichlet(y, alpha):
    gammaln = jax.scipy.special.gammaln
    return jnp.sum((alpha - 1) * jnp.log(y) - gammaln(alpha)) + gammaln(alpha.sum())


def logit_walk(key, x):
    return jax.nn.sigmoid(jax.scipy.special.logit(x) + noise(key, x))


def poisson(key, k):
    return random.poisson(key, k.astype(float) + 1, dtype=k.dtype)


def step_of(key, k):
    return random.rademacher(key, k.shape, k.dtype)


def one_site(chance):
    def draw(key, bits):
        where, what = random.split(key)
        return bits.at[random.randint(where, (), 0, len(bits))].set(
            random.bernoulli(what, chance).astype(bits.dtype)
        )

    return draw


def one_coordinate(key, x):
    where, how = random.split(key)
    factor = jnp.exp(random.normal(how, (), x.dtype))
    return x.at[random.randint(where, (), 0, len(x))].multiply(factor), jnp.log(factor)


def swap_by_value(key, order):
    """Meaningless for anything but a permutation."""
    places = jnp.argsort(order)[random.randint(key, (2,), 0, len(order))]
    return order.at[places].set(order[places[::-1]])


def forward_insertion(key, order):
    first, last = jnp.sort(random.randint(key, (2,), 0, len(order)))
    places = jnp.arange(len(order), dtype=first.dtype)
    return order[
        jnp.where(
            places == last,
            first,
            places + ((places >= first) & (places < last)).astype(first.dtype),
        )
    ]


def both(draw_k, draw_x):
    def draw(key, p):
        first, second = random.split(key)
        return {"k": draw_k(first, p["k"]), "x": draw_x(second, p["x"])}

    return draw


def same_key(key, x):
    with jax.debug_key_reuse(False):
        return x + jnp.where(
            random.uniform(random.clone(key), dtype=x.dtype) < 0.5, 0.2, 2
        ) * noise(key, x)


def on_a_sphere(key, x):
    y = x + 0.3 * noise(key, x)
    return y / jnp.linalg.norm(y)


def in_a_disc(key, x):
    y = walk(key, x)
    return jnp.where(jnp.sum((y - 1) ** 2) < 4, y, x)


def hard_core(key, bits):
    """No two bits that are five apart are both set, which only the proposal knows."""
    site = random.randint(key, (), 0, len(bits))
    blocked = (bits[site - 5] + bits[(site + 5) % len(bits)] > 0) & (bits[site] == 0)
    return jnp.where(blocked, bits, bits.at[site].set(1 - bits[site]))


def spike_or_slab(key):
    which, size = random.split(key)
    return jnp.where(random.bernoulli(which, 0.3), 0, random.normal(size))


def symmetric_matrix(key, x):
    z = noise(key, x)
    return x + z + z.T


def fraction(x):
    return jnp.sum(jnp.log(x * (1 - x)))


MISTAKES = {
    "swapped arguments": (Asymmetric(scaled, lambda y, given: log_q_scaled(given, y)), 1.0),
    "Langevin with swapped arguments": (
        Asymmetric(pulled, lambda y, given: log_normal(given, y / 2, 0.5)),
        ONES,
    ),
    "variance for sd": (Asymmetric(pulled, lambda y, given: log_normal(y, given / 2, 0.25)), ONES),
    "variance for sd in a walk": (
        Asymmetric(
            lambda key, x: x + 2 * noise(key, x), lambda y, given: log_normal(y, given, 4.0)
        ),
        0.0,
    ),
    "another drift in the density": (
        Asymmetric(pulled, lambda y, given: log_normal(y, 0.3 * given, 0.5)),
        0.0,
    ),
    "no Jacobian": (
        Asymmetric(scaled, lambda y, given: log_normal(jnp.log(y), jnp.log(given), 1.0)),
        ONES,
    ),
    "no Jacobian, small steps": (Symmetric(lambda key, x: x * jnp.exp(0.05 * noise(key, x))), 1.0),
    "no Jacobian, 50 entries": (
        Symmetric(lambda key, x: x * jnp.exp(0.1 * noise(key, x))),
        np.ones(50),
    ),
    "no Jacobian of a logit": (Symmetric(logit_walk), 0.5),
    "Jacobian counted twice": (
        Asymmetric(scaled, lambda y, given: log_q_scaled(y, given) - jnp.log(y)),
        1.0,
    ),
    "a truncation's normaliser left out": (
        Asymmetric(truncated, lambda y, given: log_normal(y, given, 1.0)),
        1.0,
    ),
    "a changing sd's normaliser left out": (
        Asymmetric(widening, lambda y, given: -0.5 * (y - given) ** 2 / (1 + given**2)),
        0.0,
    ),
    "a step that depends on x": (Symmetric(widening), 0.0),
    "clipping at a bound": (Symmetric(lambda key, x: walk(key, x).clip(0)), 1.0),
    "clipping, with the normal's density": (
        Asymmetric(
            lambda key, x: walk(key, x).clip(0, 3), lambda y, given: log_normal(y, given, 1.0)
        ),
        ONES,
    ),
    "one scalar of noise for all": (
        Symmetric(lambda key, x: x + random.normal(key, (), x.dtype)),
        ONES,
    ),
    "one key for two leaves": (
        Symmetric(lambda key, p: jax.tree.map(lambda x: walk(random.clone(key), x), p)),
        {"a": 0.0, "b": 5.0},
    ),
    "one key for two choices": (Symmetric(same_key), 0.0),
    "a key that is ignored": (Symmetric(lambda key, x: walk(random.key(1), x)), 0.0),
    "uniform noise that is not centred": (
        Symmetric(lambda key, x: x + random.uniform(key, dtype=x.dtype)),
        0.0,
    ),
    "skewed noise of mean zero": (
        Symmetric(lambda key, x: x + random.exponential(key, dtype=x.dtype) - 1),
        0.0,
    ),
    "a pull towards zero": (Symmetric(lambda key, x: 0.95 * x + noise(key, x)), ONES),
    "a correction upside down": (
        Corrected(lambda key, x: (y := scaled(key, x), jnp.log(x / y))),
        1.0,
    ),
    "a mean for a sum": (
        Corrected(lambda key, x: (y := scaled(key, x), jnp.log(y / x).mean())),
        ONES,
    ),
    "a density for its log": (Independent(lambda key: random.normal(key), stats.norm.pdf), 0.0),
    "rate for scale": (Independent(lambda key: 2 * random.exponential(key), lambda y: -2 * y), 1.0),
    "normal density for t draws": (
        Independent(lambda key: random.t(key, 4), lambda y: -(y**2) / 2),
        0.0,
    ),
    "a Dirichlet taken as symmetric": (Symmetric(dirichlet), ONES / 3),
    "no degree term": (Symmetric(neighbour), 0),
    "the degree of the wrong node": (Asymmetric(neighbour, lambda y, given: -log_degree(y)), 0),
    "a count reflected at zero": (Symmetric(lambda key, k: abs(k + step_of(key, k))), 2),
    "an upper bound that is left out": (
        Symmetric(lambda key, k: k + random.randint(key, (), -2, 2, k.dtype)),
        0,
    ),
    "one way round a circle": (
        Symmetric(lambda key, k: (k + random.randint(key, (), 0, 2, k.dtype)) % 5),
        0,
    ),
    "Poisson taken as symmetric": (Symmetric(poisson), 3),
    "biased bits": (Symmetric(one_site(0.7)), np.zeros(100, int)),
    "insertions that only go forward": (Symmetric(forward_insertion), np.arange(8)),
    "one part of a pytree": (
        Symmetric(both(lambda key, k: k + step_of(key, k), scaled)),
        {"k": 0, "x": 1.0},
    ),
}

AWKWARD = {
    "Langevin, up to a constant": (
        Asymmetric(pulled, lambda y, given: 7 + log_normal(y, given / 2, 0.5)),
        ONES,
    ),
    "truncated": (
        Asymmetric(
            truncated, lambda y, given: log_normal(y, given, 1.0) - stats.norm.logcdf(given)
        ),
        0.5,
    ),
    "changing sd": (
        Asymmetric(widening, lambda y, given: log_normal(y, given, jnp.sqrt(1 + given**2))),
        ONES,
    ),
    "reflected": (Symmetric(lambda key, x: abs(walk(key, x))), ONES),
    "wrapped": (Symmetric(lambda key, x: walk(key, x) % 6), ONES),
    "sorted": (Symmetric(lambda key, x: jnp.sort(walk(key, x))), np.arange(3.0)),
    "sorted, 12 entries": (Symmetric(lambda key, x: jnp.sort(walk(key, x))), np.arange(12.0)),
    "in a disc": (Symmetric(in_a_disc), np.ones(2)),
    "on a sphere": (Symmetric(on_a_sphere), np.eye(3)[0]),
    "on a large sphere": (Symmetric(on_a_sphere), np.eye(100)[0]),
    "on a simplex": (
        Asymmetric(dirichlet, lambda y, given: log_dirichlet(y, 30 * given + 1)),
        ONES / 3,
    ),
    "logit": (
        Corrected(lambda key, x: (y := logit_walk(key, x), fraction(y) - fraction(x))),
        ONES / 2,
    ),
    "huge factors": (
        Corrected(lambda key, x: (y := x * jnp.exp(9 * noise(key, x)), jnp.log(y / x))),
        1.0,
    ),
    "one coordinate at a time": (Corrected(one_coordinate), np.ones(20)),
    "a fixed inversion": (Corrected(lambda key, x: (1 / x, -2 * jnp.log(x))), 2.0),
    "steps of a tenth": (Symmetric(lambda key, x: x + 0.1 * step_of(key, x)), 0.0),
    "rounded to a grid": (Symmetric(lambda key, x: walk(key, x).round(1)), 0.0),
    "coarse floats": (Symmetric(walk), 1e6),
    "Cauchy steps": (Symmetric(lambda key, x: x + random.cauchy(key, x.shape, x.dtype)), ONES),
    "tight correlation": (
        Symmetric(lambda key, x: x + np.array([[1, 0], [1, 1e-3]], x.dtype) @ noise(key, x)),
        np.zeros(2),
    ),
    "a symmetric matrix": (Symmetric(symmetric_matrix), np.eye(3)),
    "spike and slab": (
        Independent(
            spike_or_slab,
            lambda y: jnp.where(y == 0, np.log(0.3 / 0.7).item(), stats.norm.logpdf(y)),
        ),
        1.0,
    ),
    "gamma draws": (
        Independent(lambda key: random.gamma(key, 0.5), lambda y: -0.5 * jnp.log(y) - y),
        1.0,
    ),
    "graph": (Asymmetric(neighbour, lambda y, given: -log_degree(given)), 0),
    "Poisson": (
        Asymmetric(
            poisson,
            lambda y, given: stats.poisson.logpmf(y.astype(float), given.astype(float) + 1).sum(),
        ),
        np.array([3, 0]),
    ),
    "fair bits": (Symmetric(one_site(0.5)), np.zeros(100, int)),
    "a hard core": (Symmetric(hard_core), np.zeros(60, int)),
    "spins as floats": (Symmetric(lambda key, x: x * step_of(key, x)), np.ones(30)),
    "permutation": (Symmetric(swap_by_value), np.arange(30)),
    "pytree": (Symmetric(both(lambda key, k: k + step_of(key, k), walk)), {"k": 0, "x": ONES}),
}
