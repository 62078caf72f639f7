"""Targets with several modes or awkward numbers, and their exact answers.

Each family is a function of a NumPy generator, so that every key meets another instance.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy.special import logsumexp, softmax

import jaxmh

EXACT_DRAWS = 200_000


@dataclasses.dataclass
class Hard:
    """`exact` holds draws as rows, and `region` numbers the modes that rows lie in."""

    log_density: Callable
    options: dict[str, Any]
    exact: np.ndarray
    log_evidence: float
    region: Callable = lambda x: np.zeros(len(x), int)


def _mixture_density(log_weights, means, sds, x):
    terms = -0.5 * ((x - means) / sds) ** 2 - jnp.log(sds * math.sqrt(2 * math.pi))
    return jax.nn.logsumexp(log_weights + terms.sum(axis=1))


def mixture(random, weights, means, sds, **options):
    means = np.array(means, float)
    sds = np.broadcast_to(np.reshape(sds, (len(means), -1)), means.shape).astype(float)
    weights = np.divide(weights, np.sum(weights))
    which = random.choice(len(means), EXACT_DRAWS, p=weights)

    def region(x):
        parts = zip(np.log(weights), means, sds, strict=True)
        return np.argmax(
            [w - (0.5 * ((x - m) / s) ** 2 + np.log(s)).sum(1) for w, m, s in parts], 0
        )

    options = (
        options if "positions" in options else {"position": np.zeros(means.shape[1])} | options
    )
    density = Partial(_mixture_density, np.log(weights), means, sds)
    return Hard(density, options, random.normal(means[which], sds[which]), 0.0, region)


def on_a_grid(random, log_density, axes, options, region):
    """By quadrature, in float64, over cells whose edges are the `axes`."""
    middles = np.meshgrid(*[(edges[1:] + edges[:-1]) / 2 for edges in axes], indexing="ij")
    widths = np.meshgrid(*map(np.diff, axes), indexing="ij")
    points, widths = (np.stack(x, axis=-1).reshape(-1, len(axes)) for x in (middles, widths))
    with jax.enable_x64(True):
        values = np.asarray(jax.jit(lambda x: jax.lax.map(log_density, x, batch_size=4096))(points))
    values = values + np.log(widths).sum(axis=1)
    cells = random.choice(len(points), EXACT_DRAWS, p=softmax(values))
    exact = points[cells] + widths[cells] * random.uniform(-0.5, 0.5, (EXACT_DRAWS, len(axes)))
    return Hard(log_density, options, exact, logsumexp(values), region)


def narrow_at_the_start(random):
    return mixture(random, [0.9, 0.1], [[0] * 10, [1] * 10], [0.1, 1])


def unequal_widths(random, size=3, **options):
    return mixture(random, [1, 1], [[-5] * size, [5] * size], [0.1, 1], **options)


def empty_modes_given(random):
    means, sds = random.normal(0, 20, (14, 10)), np.r_[[0.1] * 13, 3]
    starts = random.normal(means.repeat(16, axis=0), sds.repeat(16)[:, None])
    return mixture(random, [0.1, *[1e-12] * 12, 0.9], means, sds, positions=starts)


def spike_and_slab(random, apart=0):
    means, sds = np.array([[apart] * 10, [0] * 10]), np.array([1e-4, 1])
    starts = random.normal(means.repeat(64, axis=0), sds.repeat(64)[:, None])
    return mixture(random, [0.1, 0.9], means, sds, positions=starts)


def _turned(log_density, rotation, x):
    return log_density(rotation @ x)


def partial_slab(random):
    """Around a spike, and wider than it only in a random subspace."""
    sds = np.ones((2, 20))
    sds[1, : random.integers(5, 15)] = 10 ** random.uniform(0.7, 2)
    hard = mixture(random, random.dirichlet([5, 5]), np.zeros((2, 20)), sds)
    rotation = np.linalg.qr(random.normal(size=(20, 20)))[0]
    return dataclasses.replace(
        hard,
        log_density=Partial(_turned, hard.log_density, rotation),
        exact=hard.exact @ rotation,
        region=lambda x: hard.region(x @ rotation.T),
    )


def spike_in_the_bulk(random):
    return mixture(random, [1, 1], [[0] * 4, random.choice([-0.8, 0.8], 4)], [1, 0.025])


def grid_of_modes(random, side=5, **options):
    means = 4 * (np.indices((side, side)).reshape(2, -1).T - side // 2)
    return mixture(random, random.uniform(0.3, 1, side**2), means, [0.15] * side**2, **options)


def random_mixture(random):
    count, size = random.integers(2, 9), random.integers(1, 7)
    scale = 10 ** random.uniform(-0.5, 1)
    means, sds = random.normal(0, 3, (count, size)), 10 ** random.uniform(-0.7, 0, (count, size))
    return mixture(random, random.dirichlet([2] * count), scale * means, scale * sds / 2)


def extreme_scale(random):
    scale = 10.0 ** random.integers(-20, 31)
    return mixture(random, [1], [[2 * scale, 1]], [[0.1 * scale, 1]], position=[scale, 0.0])


def _sinusoid(t, y, x):
    return -0.5 * jnp.sum((y - 4 * jnp.cos(2 * jnp.pi * t / x[0] + x[1])) ** 2) / 2**2


def aliased_period(random):
    t = np.sort(random.choice(400, 30, replace=False)) + random.normal(0, 0.04, 30)
    y = 4 * np.cos(2 * np.pi * t / 7.3 + 0.05) + random.normal(0, 2, 30)
    axes = 1 / np.linspace(1 / 1.1, 1 / 200, 40_000), np.linspace(0, 2 * np.pi, 100)
    options = {"position": [10.0, 3.0], "constraints": jaxmh.interval([1.1, 0], [200, 2 * np.pi])}
    density = Partial(_sinusoid, t, y)
    return on_a_grid(random, density, axes, options, lambda x: 2 * (x[:, 0] > 2) + (x[:, 1] > 3))


def _islands(count, x):
    return 30 * jnp.cos(2 * jnp.pi * count * x[0]) + jnp.sin(5 * x[0])


def islands(random, **options):
    count = float(random.choice([10, 23]))
    options |= {"position": [0.43], "constraints": jaxmh.interval(0.5 / count, 1 + 0.5 / count)}
    axes = [np.linspace(0.5 / count, 1 + 0.5 / count, 100_000)]
    density = Partial(_islands, count)
    return on_a_grid(
        random, density, axes, options, lambda x: (count * x[:, 0]).round().astype(int)
    )


def _dip(t, y, x):
    model = -x[1] * jnp.exp(-0.5 * ((t - x[0]) / 0.04) ** 2)
    return -0.5 * jnp.sum((y - model) ** 2) / 0.1**2


def narrow_dip(random):
    t = np.linspace(0, 27, 600)
    y = -np.exp(-0.5 * ((t - 19.3) / 0.04) ** 2) + random.normal(0, 0.1, 600)
    options = {"position": [10.0, 0.5], "constraints": jaxmh.interval([0, 0], [27, 3])}
    axes = np.linspace(19.2, 19.4, 400), np.linspace(0, 3, 300)
    return on_a_grid(random, Partial(_dip, t, y), axes, options, lambda x: 1 * (x[:, 0] < 19))


def _two_means(y, x):
    terms = -0.5 * ((y[:, None] - x) / 10) ** 2
    return jax.nn.logsumexp(terms, axis=1).sum() - 0.5 * jnp.sum(((x - 200) / 100) ** 2)


def exchangeable_means(random):
    y, axes = random.normal(np.repeat([150, 250], 30), 10), [np.linspace(130, 270, 700)] * 2
    options = {"position": [150.0, 250.0]}
    return on_a_grid(
        random, Partial(_two_means, y), axes, options, lambda x: 1 * (x[:, 0] < x[:, 1])
    )


def _box(x):
    return jnp.where(jnp.all((x > 0) & (x < 1)), 20 * x[0] - 3 * x[1], -1e18)


def mass_at_a_wall(random):
    axes, options = [np.linspace(0, 1, 500)] * 2, {"position": [0.5, 0.5]}
    return on_a_grid(random, _box, axes, options, Hard.region)


def _change_point(y, x):
    means = jnp.where(jnp.arange(len(y)) <= jnp.floor(x[0]), 0, x[1])
    return -0.5 * jnp.sum((y - means) ** 2) - 0.5 * (x[1] / 3) ** 2


def change_point(random):
    y = random.normal(np.arange(100) > 40, 1)
    bounds = jaxmh.interval([0, -np.inf], [100, np.inf])
    axes = np.linspace(0, 100, 101), np.linspace(-10, 10, 1000)
    options = {"position": [50.5, 0.0], "constraints": bounds}
    return on_a_grid(random, Partial(_change_point, y), axes, options, Hard.region)


def _bananas(shift, x):
    def one(x):
        return -0.5 * x[0] ** 2 - 0.5 * ((x[1] - 0.5 * x[0] ** 2) / 0.3) ** 2

    return jnp.logaddexp(one(x - shift), one(-x - shift) - 1)


def two_bananas(random):
    shift, axes = random.uniform(4, 8, 2), [np.linspace(-25, 25, 1500)] * 2
    options = {"position": [0.0, 0.0]}
    return on_a_grid(random, Partial(_bananas, shift), axes, options, lambda x: 1 * (x[:, 1] > 0))


def without_gradient(random):
    hard = unequal_widths(random, 2)
    return dataclasses.replace(
        hard, log_density=lambda x: hard.log_density(x) + 0 * _no_gradient(x)
    )


def _no_gradient(x):
    return jax.lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, jnp.tanh(c[1])), (0, x[0]))[
        1
    ]


FAMILIES = {
    "a narrow mode at the start, 10 dimensions": narrow_at_the_start,
    "widths 0.1 and 1, 3 dimensions": unequal_widths,
    "the same in 5 dimensions": lambda random: unequal_widths(random, 5),
    "the same in 3, under MALA": lambda random: unequal_widths(random, kernel=jaxmh.MALA()),
    "the same in 3, tempered": lambda random: unequal_widths(
        random, kernel=jaxmh.ParallelTempering(jaxmh.RandomWalk())
    ),
    "the same in 2, without a gradient": without_gradient,
    "chains given in 14 modes, 12 empty": empty_modes_given,
    "chains given in a spike within a slab": spike_and_slab,
    "a slab in some of 20 directions": partial_slab,
    "a spike of width 0.025 in the bulk, 4 dimensions": spike_in_the_bulk,
    "25 modes, 16 chains": lambda random: grid_of_modes(random, num_chains=16),
    "225 modes": lambda random: grid_of_modes(random, 15),
    "random mixtures, 1 to 6 dimensions": random_mixture,
    "an aliased period": aliased_period,
    "10 or 23 islands, 16 chains": lambda random: islands(random, num_chains=16),
    "a narrow dip": narrow_dip,
    "exchangeable means": exchangeable_means,
    "two bananas": two_bananas,
    "scales from 10⁻²⁰ to 10³⁰": extreme_scale,
    "mass at a wall of −10¹⁸": mass_at_a_wall,
    "a change point at floor(t)": change_point,
}
AT_THE_LIMIT = {"the same in 5 dimensions"}  # whose narrow basin the search meets only by luck


def errors(hard, draws):
    """The worst in a mean, in sds; in a quartile, in interquartile ranges; and in a weight.

    Between two modes a quartile jumps, so it may lie where exact ones do 0.01 to either side.
    """
    x = np.asarray(draws, float).reshape(-1, hard.exact.shape[1])
    means = abs(x.mean(axis=0) - hard.exact.mean(axis=0)) / hard.exact.std(axis=0)
    levels = np.array([0.25, 0.5, 0.75])
    found = np.quantile(x, levels, axis=0)
    low, middle, high = (np.quantile(hard.exact, levels + by, axis=0) for by in (-0.01, 0, 0.01))
    quartiles = np.maximum(low - found, found - high).clip(0) / (middle[2] - middle[0])
    x = x[:: max(1, len(x) // 50_000) | 1]
    shares = [np.bincount(hard.region(y), minlength=999) / len(y) for y in (x, hard.exact[:50_000])]
    return np.array([means.max(), quartiles.max(), abs(shares[0] - shares[1]).max()])
