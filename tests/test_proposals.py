import jax
import jax.numpy as jnp
import numpy as np
import pytest
from laws import (
    RULES,
    after,
    assert_frequencies,
    assert_law,
    assert_mean,
    gamma3,
    normal,
    rng,
    run,
    weighted,
)
from scipy import stats

import jaxmh

N = 20_000
GAMMA_DRAWS = rng().gamma(3, size=N)


def flat(x):
    return 0.0


def stretch(key, x):
    return x * jnp.exp(0.8 * jax.random.normal(key))


def stretch_density(y, given):
    return -jnp.log(y) - 0.5 * (jnp.log(y / given) / 0.8) ** 2


def stretch_with_correction(key, x):
    y = stretch(key, x)
    return y, jnp.log(y / x)


def shift(key, x, scale):
    return x + scale * jax.random.normal(key)


ON_GAMMA = {
    "normal": jaxmh.RandomWalk(2),
    "uniform": jaxmh.RandomWalk(3, "uniform"),
    "bactrian": jaxmh.RandomWalk(2, "bactrian"),
    "student_t": jaxmh.RandomWalk(1.5, "student_t"),
    "log-normal": jaxmh.LogNormalWalk(0.8),
    "symmetric": jaxmh.Symmetric(shift, scale=2),
    "asymmetric": jaxmh.Asymmetric(stretch, stretch_density),
    "corrected": jaxmh.Corrected(stretch_with_correction),
    "independent": jaxmh.Independent(lambda key: 4 * jax.random.exponential(key), lambda y: -y / 4),
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", ON_GAMMA)
def test_exact_draws_move_and_stay_exact(name, rule):
    ends = after(gamma3, GAMMA_DRAWS, jaxmh.MH(ON_GAMMA[name], rule), 60)
    assert_law(ends, stats.gamma(3))
    assert np.corrcoef(ends, GAMMA_DRAWS)[0, 1] < 0.1


@pytest.mark.parametrize(
    ("proposal", "wrong_mean"),
    [
        (jaxmh.Symmetric(stretch), 2),
        (jaxmh.Asymmetric(stretch, lambda y, given: stretch_density(given, y)), 1),
    ],
)
def test_a_wrong_correction_trips_the_test(proposal, wrong_mean):
    ends = after(gamma3, GAMMA_DRAWS, proposal, 300)
    assert_mean(ends, wrong_mean)
    with pytest.raises(AssertionError):
        assert_law(ends, stats.gamma(3))


@pytest.mark.parametrize("rule", RULES)
def test_independent_proposal_on_three_states(rule):
    log_q = jnp.log(jnp.array([0.6, 0.3, 0.1]))
    proposal = jaxmh.Independent(lambda key: jax.random.categorical(key, log_q), lambda y: log_q[y])
    ends = after(weighted([0.2, 0.3, 0.5]), np.zeros(N, int), jaxmh.MH(proposal, rule), 100)
    assert ends.dtype == jnp.zeros((), int).dtype
    assert_frequencies(ends, [0.2, 0.3, 0.5])


@pytest.mark.parametrize(("rule", "rate"), [(jaxmh.metropolis, 0.875), (jaxmh.barker, 0.4375)])
def test_acceptance_on_a_flat_target(rule, rate):
    kernel = jaxmh.MH(jaxmh.RandomWalk(0.5, "uniform"), rule)
    result = run(lambda x: jnp.where(abs(x) < 1, 0, -jnp.inf), rng().uniform(-1, 1, N), kernel, 50)
    assert_mean(result.accept_rate, rate)


def test_acceptance_of_normal_steps():
    assert_mean(run(normal, rng().normal(size=N), jaxmh.RandomWalk(2), 50).accept_rate, 0.5)


def test_increments_have_their_stated_laws():
    def steps(*args, **kwargs):
        return after(flat, np.zeros((N, 3)), jaxmh.RandomWalk(2, *args, **kwargs), 1)

    assert_law(steps("uniform"), stats.uniform(-2, 4))
    assert_law(steps("student_t", df=5), stats.t(5, scale=2))
    humps = steps("bactrian")
    assert_mean(humps, 0)
    assert_law(abs(humps), stats.foldnorm(0.95 / 0.0975**0.5, scale=2 * 0.0975**0.5))


def test_scales_follow_the_pytree():
    starts = {"b": np.zeros((N, 2)), "a": {"u": np.zeros(N), "v": np.zeros((N, 2, 1))}}
    steps = after(flat, starts, jaxmh.RandomWalk({"a": 0.1, "b": [1, 10]}), 1)
    scaled = [steps["a"]["u"] / 0.1, steps["a"]["v"][..., 0] / 0.1, steps["b"] / [1, 10]]
    assert_mean(np.column_stack(scaled) ** 2, 1)


def test_a_cholesky_factor_sets_the_covariance():
    factor = np.array([[1, 0, 0], [2, 0.5, 0], [-1, 3, 0.1]])
    steps = after(flat, np.zeros((N, 3)), jaxmh.RandomWalk(0.5, cholesky=factor), 1)
    assert_mean(steps[:, :, None] * steps[:, None, :], 0.25 * factor @ factor.T)


def test_log_normal_walk_never_leaves_the_positive_numbers():
    ends = after(lambda x: -jnp.log(x), np.ones(1000), jaxmh.LogNormalWalk(60), 50)
    assert np.all((ends > 0) & np.isfinite(ends))


def test_an_unguarded_logarithm_is_rejected_and_counted():
    result = run(lambda x: jnp.log(x) - x, np.full(N, 2.0), jaxmh.RandomWalk(3), 1, 100)
    assert_mean(result.draws, 2)
    assert result.faults.nan_count.min() > 0


@pytest.mark.parametrize(
    "draw", [lambda key, x: (x + jnp.nan, 0.0), lambda key, x: (x + 1, jnp.inf)]
)
def test_broken_draws_are_rejected_and_counted(draw):
    result = run(flat, np.zeros(4), jaxmh.Corrected(draw), 5)
    assert not np.any(result.draws)
    assert result.faults.nan_count.tolist() == [5] * 4


def test_a_position_with_integer_and_real_parts():
    def log_density(p):
        k = p["k"].astype(p["x"].dtype)
        return k * jnp.log(3 / 7) - 0.5 * (p["x"] - 2 * k) ** 2

    def draw(key, p):
        flip, move = jax.random.split(key)
        k = jnp.where(jax.random.bernoulli(flip), p["k"], 1 - p["k"])
        return {"k": k, "x": p["x"] + 2 * jax.random.normal(move)}

    starts = {"k": np.zeros(N, int), "x": np.zeros(N, int)}
    ends = after(log_density, starts, jaxmh.Symmetric(draw), 200)
    assert_frequencies(ends["k"], [0.7, 0.3])
    assert_mean(np.c_[ends["x"], (ends["x"] - 0.6) ** 2], [0.6, 1.84])
