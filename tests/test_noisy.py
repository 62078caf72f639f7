"""Pseudo-marginal chains keep the exact law, however the noise depends on the position."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernels import KERNELS, MIXED, noise
from laws import KEY, after, assert_law, assert_mean, assert_same, keys, normal, rng, run
from scipy import stats

import jaxmh

WALK = jaxmh.RandomWalk(2.0)
NEED_EXACT = ["MALA", "BarkerProposal", "HMC", "Cycle", "Gibbs", "Mixture"]


def noisy(log_density, sd):
    def estimate(key, x):
        value = log_density(x)
        spread = sd * (
            1 + 0.5 * jnp.tanh(sum(jnp.sum(y).astype(float) for y in jax.tree.leaves(x)))
        )
        return value + spread * noise(key, value) - spread**2 / 2

    return jaxmh.Noisy(estimate)


NORMAL = noisy(normal, 0.7)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in ("normal walk", "GraphWalk")))
        for name in KERNELS
        if name not in NEED_EXACT and "SpinSweep" not in name
    ],
)
def test_every_kernel_keeps_the_law(name):
    build, law = KERNELS[name]
    starts = law.draw(rng(), 10_000)
    law.check(after(noisy(law.log_density, 0.6), starts, build(jaxmh.metropolis), 400))


def test_redrawing_the_current_estimate_would_trip_that_test():
    chains = jaxmh.start(KEY, NORMAL, rng().normal(size=10_000), WALK)
    step = jax.jit(lambda chains: jaxmh.run(chains.with_target(NORMAL), 1).chains)
    for _ in range(50):
        chains = step(chains)
    with pytest.raises(AssertionError):
        assert_law(chains.positions, stats.norm())


def test_the_estimate_changes_only_with_the_position_and_cuts_change_no_bits():
    def record(state):
        return state.position, state.log_density

    whole = run(NORMAL, np.zeros(8), WALK, 100, record=record)
    assert_same(*(np.diff(x) != 0 for x in whole.draws))
    first = run(NORMAL, np.zeros(8), WALK, 37, record=record)
    assert_same(jaxmh.run(first.chains, 63, record=record).chains.states, whole.chains.states)


def test_mh_step():
    def last(key):
        def step(state, key):
            return jaxmh.mh_step(key, state, NORMAL, WALK)[0], None

        state = jaxmh.init(NORMAL, 0.0, WALK)
        return jax.lax.scan(step, state, jax.random.split(key, 200))[0].position

    assert_law(jax.vmap(last)(keys(5000)), stats.norm())


@pytest.mark.parametrize("sd", [0.0, 1.0, 2.0])
@pytest.mark.slow
def test_noise_does_not_shrink_the_tuned_step(sd):
    def estimate(sd, key, x):
        return normal(x) + sd * noise(key, x[0])

    target = jaxmh.Noisy(jax.tree_util.Partial(estimate, sd))
    chains = jaxmh.start(KEY, target, rng().normal(size=(256, 5)), jaxmh.RandomWalk(0.01))
    best = 2.5 / 5**0.5  # at any level of noise (Sherlock et al., 2015)
    for tune in [jaxmh.warmup, *[jax.jit(jaxmh.warmup, static_argnums=1)] * (sd == 2)]:
        np.testing.assert_allclose(tune(chains, 2000).kernel.proposal.scale, best, rtol=0.5)


@pytest.mark.parametrize(
    "kernel",
    [
        None,
        *(
            pytest.param(kernel, marks=pytest.mark.slow)
            for kernel in (
                jaxmh.DifferentialEvolution(),
                jaxmh.ParallelTempering(WALK),
                jaxmh.Symmetric(lambda key, x: x + noise(key, x)),
            )
        ),
    ],
)
def test_sample(kernel):
    draws = jaxmh.sample(KEY, NORMAL, np.zeros(2), kernel).draws
    assert_mean(draws.mean(axis=1), 0)
    assert_mean((draws**2).mean(axis=1), 1)


@pytest.mark.slow
def test_an_estimate_that_is_mostly_zero():
    def hit_or_miss(key, x):
        return jnp.where(jax.random.uniform(key) < 0.2 * jnp.exp(normal(x)), 0, -jnp.inf)

    assert_mean((jaxmh.sample(KEY, jaxmh.Noisy(hit_or_miss), 0.0).draws ** 2).mean(axis=1), 1)


@pytest.mark.parametrize("name", NEED_EXACT)
def test_kernels_that_need_the_exact_density_are_refused(name):
    build, law = KERNELS[name]
    with pytest.raises(ValueError, match="needs the exact density"):
        run(noisy(law.log_density, 1.0), law.draw(rng(), 4), build(jaxmh.metropolis))


@pytest.mark.slow
def test_a_checkpoint_knows_its_estimator(tmp_path):
    def fit(sd, **options):
        target, kernel = noisy(MIXED.log_density, sd), KERNELS["shared Mixture"][0](jaxmh.barker)
        return jaxmh.sample(KEY, target, {"k": 0, "x": 0.0}, kernel, thin=20, **options).draws

    fit(0.3, num_draws=1000, checkpoint=tmp_path)
    assert_same(fit(0.3, num_draws=1200, checkpoint=tmp_path), fit(0.3, num_draws=1200))
    with pytest.raises(ValueError, match="another log density"):
        fit(0.4, checkpoint=tmp_path)
