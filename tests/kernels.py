"""Every shipped kernel, each with a target that it suits and a way to draw from that exactly."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from laws import assert_frequencies, assert_law, gamma3, weighted
from scipy import stats

import jaxmh
from jaxmh.tuning.fitting import fit_mixture


class Law(NamedTuple):
    log_density: Callable
    draw: Callable  # (NumPy generator, count) -> positions
    check: Callable  # of independent positions


def _check_gamma(x):
    assert_law(x, stats.gamma(3))
    assert_law(x.sum(axis=1), stats.gamma(6))


GAMMA = Law(gamma3, lambda random, count: random.gamma(3, size=(count, 2)), _check_gamma)


def finite(log_density, states):
    states = np.array(list(states))
    weights = np.exp(np.float64(jax.vmap(log_density)(states)))
    rows = {state.tobytes(): row for row, state in enumerate(states)}

    def check(x):
        assert_frequencies([rows[state.tobytes()] for state in x.astype(states.dtype)], weights)

    def draw(random, count):
        return states[random.choice(len(states), count, p=weights / weights.sum())]

    return Law(log_density, draw, check)


def _tour(x):
    return jnp.sum(jnp.sin(jnp.arange(1.0, 5) * x.astype(float)))


def _counts(k):
    return jnp.where((k >= 0) & (k < 9), -0.3 * k.astype(float), -jnp.inf)


def _mixed(p):
    k = p["k"].astype(p["x"].dtype)
    return k * np.log(3 / 7).item() - 0.5 * (p["x"] - 2 * k) ** 2


def _draw_mixed(random, count):
    k = (random.random(count) < 0.3).astype(int)
    return {"k": k, "x": random.normal(2 * k)}


def _check_mixed(p):
    assert_frequencies(p["k"], [0.7, 0.3])
    assert_law(p["x"] - 2 * p["k"], stats.norm())


GLASS = jaxmh.Ising([(0, 1), (1, 2), (2, 0), (2, 3)], [0.5, -0.7, 0.4, 0.3], [0.2, 0, -0.3, 0.1])
NODES = finite(weighted([1, 2, 3, 4]), range(4))
SPINS = finite(GLASS, itertools.product([-1, 1], repeat=4))
POTTS = jaxmh.Potts(GLASS.edges, 3, 2 * GLASS.coupling, np.sin(np.arange(12)).reshape(4, 3))
LABELS = finite(POTTS, itertools.product(range(3), repeat=4))
TOURS = finite(_tour, itertools.permutations(range(4)))
COUNTS = finite(_counts, range(9))
MIXED = Law(_mixed, _draw_mixed, _check_mixed)
Q = [[0.1, 0.6, 0.2, 0.1], [0.2, 0, 0.8, 0], [0.5, 0.1, 0.1, 0.3], [0.7, 0.1, 0.2, 0]]
FACTOR = np.array([[1, 0], [0.6, 0.8]])


def noise(key, x):
    return jax.random.normal(key, x.shape, x.dtype)


def scaled(key, x):
    return x * jnp.exp(noise(key, x))


def log_q_scaled(y, given):
    return jnp.sum(-jnp.log(y) - 0.5 * jnp.log(y / given) ** 2)


def scaled_with_correction(key, x):
    y = scaled(key, x)
    return y, jnp.sum(jnp.log(y / x))


def rescaled_site(key, x):
    site, factor = jax.random.split(key)
    site, step = jax.random.randint(site, (), 0, x.size), jax.random.normal(factor, (), x.dtype)
    return site, x[site] * jnp.exp(step), step


def _conditional(key, p):
    return 2 * p["k"].astype(p["x"].dtype) + noise(key, p["x"])


def _fitted():
    points = np.random.default_rng(0).gamma(3, size=(2, 2000))
    return fit_mixture([np.asarray(jnp.asarray(x)) for x in (points, points / 2)])


PROPOSALS: dict[str, tuple[Any, Law]] = {
    "normal walk": (jaxmh.RandomWalk(2, cholesky=FACTOR), GAMMA),
    "uniform walk": (jaxmh.RandomWalk(2, "uniform"), GAMMA),
    "bactrian walk": (jaxmh.RandomWalk([1, 2], "bactrian"), GAMMA),
    "student walk": (jaxmh.RandomWalk(1, "student_t"), GAMMA),
    "LogNormalWalk": (jaxmh.LogNormalWalk(0.7, cholesky=FACTOR), GAMMA),
    "MALA": (jaxmh.MALA(1.3, cholesky=FACTOR), GAMMA),
    "BarkerProposal": (jaxmh.BarkerProposal(1.5, cholesky=FACTOR), GAMMA),
    "HMC": (jaxmh.HMC(0.9, 3, cholesky=FACTOR), GAMMA),
    "DifferentialEvolution": (jaxmh.DifferentialEvolution(group_size=8), GAMMA),
    "FittedMove": (_fitted(), GAMMA),
    "Symmetric": (jaxmh.Symmetric(lambda key, x: x + noise(key, x)), GAMMA),
    "Asymmetric": (jaxmh.Asymmetric(scaled, log_q_scaled), GAMMA),
    "Independent": (
        jaxmh.Independent(
            lambda key: 4 * jax.random.exponential(key, (2,)), lambda y: -y.sum() / 4
        ),
        GAMMA,
    ),
    "Corrected": (jaxmh.Corrected(scaled_with_correction), GAMMA),
    "Edit": (jaxmh.Edit(rescaled_site), GAMMA),
    "Involution": (
        jaxmh.Involution(
            lambda x, u: (x * jnp.exp(u), -u), noise, lambda u, given: -0.5 * jnp.sum(u**2)
        ),
        GAMMA,
    ),
    "preconditioned walk": (
        jaxmh.Asymmetric(
            lambda key, x: 0.8 * x + noise(key, x),
            lambda y, given: -0.5 * jnp.sum((y - 0.8 * given) ** 2),
        ).replace(
            **jax.device_get(
                {
                    "centre": jnp.full(2, 2.0),
                    "stretch": jnp.array(FACTOR),
                    "shrink": jnp.linalg.inv(FACTOR),
                }
            )
        ),
        GAMMA,
    ),
    "GraphWalk": (jaxmh.GraphWalk([(0, 1), (0, 2), (0, 3)]), NODES),
    "MatrixProposal": (jaxmh.MatrixProposal(Q), NODES),
    "IntegerWalk": (jaxmh.IntegerWalk(2), COUNTS),
    "SingleSite": (jaxmh.SingleSite([-1, 1]), SPINS),
    "Swap": (jaxmh.Swap(), TOURS),
    "Reversal": (jaxmh.Reversal(), TOURS),
    "SpinSweep": (jaxmh.SpinSweep(GLASS), SPINS),
    "SpinSweep of labels": (jaxmh.SpinSweep(POTTS), LABELS),
}


def _blocks(rule, on_x):
    return jaxmh.Block("k", jaxmh.MH(jaxmh.SingleSite(), rule)), jaxmh.Block(
        "x", jaxmh.MH(on_x, rule)
    )


def _bare(proposal):
    return lambda rule: jaxmh.MH(proposal, rule)


KERNELS = {name: (_bare(proposal), law) for name, (proposal, law) in PROPOSALS.items()} | {
    "Cycle": (lambda rule: jaxmh.Cycle(*_blocks(rule, jaxmh.MALA(1.5))), MIXED),
    "Gibbs": (lambda rule: jaxmh.Cycle(*_blocks(rule, jaxmh.Gibbs(_conditional))), MIXED),
    "Mixture": (
        lambda rule: jaxmh.Mixture(*_blocks(rule, jaxmh.HMC(0.8, 2)), weights=[1, 2]),
        MIXED,
    ),
    "shared Mixture": (
        lambda rule: jaxmh.Mixture(*_blocks(rule, jaxmh.RandomWalk(2)), shared=True),
        MIXED,
    ),
    "ParallelTempering": (
        lambda rule: jaxmh.ParallelTempering(
            jaxmh.MH(jaxmh.LogNormalWalk(0.7), rule), [1, 0.5, 0.2], acceptance=rule
        ),
        GAMMA,
    ),
}


def exact_chains(name, count, rule=jaxmh.metropolis, place=lambda x: x):
    build, law = KERNELS[name]
    starts = place(law.draw(np.random.default_rng(0), count))
    return jaxmh.start(jax.random.key(0), law.log_density, starts, build(rule))
