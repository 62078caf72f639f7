"""Targets with known answers, and comparisons whose tolerance is the Monte Carlo error."""

import math
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxmh

KEY = jax.random.key(0)
RULES = [jaxmh.metropolis, jaxmh.barker]
FALSE_ALARM = 1e-6
Z_LIMIT = stats.norm.isf(FALSE_ALARM / 2)


def _as_real(x):
    return x if x.dtype.kind == "f" else x.astype(float)


def normal(x):
    return -0.5 * sum(jnp.sum(_as_real(leaf) ** 2) for leaf in jax.tree.leaves(x))


def gamma3(x):
    return jnp.sum(jnp.where(x > 0, 2 * jnp.log(x) - x, -jnp.inf))


def _look_up(table, state):
    return jnp.asarray(table)[state]


def weighted(weights):
    with np.errstate(divide="ignore"):
        return jax.tree_util.Partial(_look_up, np.log(weights))


def rng(seed=0):
    return np.random.default_rng(seed)


def keys(count):
    return jax.random.split(jax.random.key(0), count)


def run(log_density, positions, kernel, num_draws=1, thin=1, key=KEY, **options):
    return jaxmh.run(jaxmh.start(key, log_density, positions, kernel), num_draws, thin, **options)


def after(log_density, positions, kernel, steps):
    """Each chain's position after some steps: independent draws, if the starts were."""
    result = run(log_density, positions, kernel, steps, record=keep_nothing)
    return jax.tree.map(np.asarray, result.chains.states.position)


def keep_nothing(state):
    return None


def assert_mean(per_chain, expected):
    """Chains are independent, so their spread gives the standard error."""
    values = np.asarray(per_chain, np.float64)
    error = values.std(axis=0, ddof=1) / np.sqrt(len(values))
    assert np.all(abs(values.mean(axis=0) - expected) <= Z_LIMIT * error), values.mean(axis=0)


def assert_law(independent_draws, distribution):
    assert stats.kstest(np.ravel(independent_draws), distribution.cdf).pvalue > FALSE_ALARM


def assert_frequencies(independent_states, probabilities):
    probabilities = np.asarray(probabilities, float) / np.sum(np.asarray(probabilities, float))
    counts = np.bincount(np.ravel(independent_states), minlength=len(probabilities))
    possible = probabilities > 0
    assert not counts[~possible].any()
    if possible.sum() > 1:
        test = stats.chisquare(counts[possible], probabilities[possible] * counts.sum())
        assert test.pvalue > FALSE_ALARM, counts / counts.sum()


def assert_same(left, right):
    assert jax.tree.structure(left) == jax.tree.structure(right)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), left, right)


def python(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def without_gradient(log_density):
    @jax.custom_jvp
    def opaque(x):
        return log_density(x)

    @opaque.defjvp
    def _(primals, tangents):
        raise NotImplementedError

    return lambda x: opaque(x)


def two_modes(centres, weight, sds=(1.0, 1.0)):
    """`weight` on a round normal at centres[0] in every coordinate, the rest at centres[1]."""

    def log_density(x):
        parts = zip(centres, (weight, 1 - weight), sds, strict=True)
        terms = [normal((x - c) / s) + math.log(w) - x.size * math.log(s) for c, w, s in parts]
        return jnp.logaddexp(*terms)

    return log_density
