import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from laws import KEY, RULES, assert_law, assert_same, gamma3, normal, rng, two_modes, weighted
from scipy import stats

import jaxmh
from jaxmh.core.acceptance import Rule
from jaxmh.core.step_size import best_rate

TRACED = jax.jit(jaxmh.warmup, static_argnums=1, static_argnames="dense")
CORRELATION = np.linalg.cholesky([[1, 0.9999, 0], [0.9999, 1, 0], [0, 0, 1]])
FACTOR = np.diag([1e-3, 1, 1e3]) @ CORRELATION


def gaussian(whitener, x):
    return normal(whitener @ x)


STIFF = Partial(gaussian, np.linalg.inv(FACTOR))


def starts(count, size):
    return rng().uniform(-2, 2, (count, size))


@pytest.mark.parametrize(
    ("exponent", "rates"), [(2, (0.234, 0.159)), (2 / 3, (0.574, 0.347)), (1 / 2, (0.651, 0.381))]
)
def test_target_rates_match_the_published_optima(exponent, rates):
    for rule, rate in zip(RULES, rates, strict=True):
        assert best_rate(Rule.of(rule), exponent)[0] == pytest.approx(rate, abs=0.004)
    assert best_rate(Rule.of(lambda log_u: -jax.nn.softplus(-log_u)), exponent)[0] == pytest.approx(
        rates[1], abs=0.004
    )


def shift(key, x, scale):
    return x + scale * jax.random.normal(key, x.shape)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("proposal", "rates"),
    [
        (jaxmh.RandomWalk(1e-3), (0.24, 0.16)),
        (jaxmh.Symmetric(shift, scale=100), (0.24, 0.16)),
        (jaxmh.DifferentialEvolution(0.1), (0.24, 0.16)),
        (jaxmh.MALA(10), (0.574, 0.347)),
        (jaxmh.BarkerProposal(1e-4), (0.574, 0.347)),
        (jaxmh.HMC(), (0.76, 0.43)),
    ],
)
def test_acceptance_is_tuned_for_the_proposal_and_the_rule(proposal, rates, rule):
    chains = jaxmh.warmup(jaxmh.start(KEY, normal, starts(256, 20), jaxmh.MH(proposal, rule)), 600)
    assert chains.num_steps == 600
    assert np.mean(jaxmh.run(chains, 200).accept_rate) == pytest.approx(
        rates[RULES.index(rule)], abs=0.05
    )


@pytest.mark.parametrize("warm", [jaxmh.warmup, TRACED])
@pytest.mark.parametrize(
    ("proposal", "steps"),
    [
        (jaxmh.HMC(), 150),
        (jaxmh.MALA(), 300),
        (jaxmh.BarkerProposal(), 300),
        (jaxmh.RandomWalk(), 2000),
    ],
)
def test_scales_a_million_apart_and_correlation_of_four_nines(proposal, steps, warm):
    chains = warm(jaxmh.start(KEY, STIFF, starts(512, 3), proposal), steps)
    tuned = chains.kernel.proposal
    assert np.linalg.cond(np.linalg.solve(FACTOR, tuned.scale[:, None] * tuned.cholesky)) < 1.5
    assert_law(np.linalg.solve(FACTOR, chains.positions.T), stats.norm())


@pytest.mark.parametrize(("proposal", "steps"), [(jaxmh.HMC(), 500), (jaxmh.RandomWalk(), 20_000)])
@pytest.mark.slow
def test_one_chain_is_enough(proposal, steps):
    chains = jaxmh.warmup(jaxmh.start(KEY, STIFF, starts(1, 3), proposal), steps)
    draws = jaxmh.run(chains, 500, 40).draws[0]
    assert_law(np.linalg.solve(FACTOR, draws.T), stats.norm())
    assert jaxmh.ess(draws[None]).min() > 200


def test_the_trajectory_spans_what_a_diagonal_preconditioner_leaves():
    target = Partial(gaussian, np.linalg.inv(np.linalg.cholesky(0.98 + 0.02 * np.eye(10))))
    chains = jaxmh.warmup(jaxmh.start(KEY, target, starts(128, 10), jaxmh.HMC()), 200, dense=False)
    assert chains.kernel.proposal.cholesky is None
    assert 15 < chains.kernel.proposal.num_steps < 60
    assert jaxmh.ess(jaxmh.run(chains, 200).draws).min() > 0.4 * 128 * 200


def test_walls_shorten_the_trajectory_and_not_the_step():
    def box(x):
        return jnp.where(jnp.all(abs(x) < 1), normal(x / 10), -jnp.inf)

    chains = jaxmh.warmup(jaxmh.start(KEY, box, starts(256, 4) / 2, jaxmh.HMC()), 200)
    assert chains.kernel.proposal.num_steps < 5
    assert jaxmh.ess(jaxmh.run(chains, 500).draws).min() > 0.01 * 256 * 500


@pytest.mark.parametrize("proposal", [jaxmh.RandomWalk(50), jaxmh.HMC(), jaxmh.LogNormalWalk(1e-3)])
def test_nan_outside_the_support_does_tuning_no_harm(proposal):
    chains = jaxmh.start(KEY, lambda x: jnp.log(x) - x, np.ones(2048), proposal)
    assert_law(jaxmh.run(jaxmh.warmup(chains), 1, 200).draws, stats.gamma(2))


@pytest.mark.parametrize("proposal", [jaxmh.RandomWalk(), jaxmh.HMC()])
def test_stuck_chains_and_those_in_a_negligible_mode_are_restarted(proposal):
    positions = starts(256, 2)
    positions[:200] += 30
    positions[-3:] = 1e6
    chains = jaxmh.warmup(jaxmh.start(KEY, two_modes((30, 0), 1e-15), positions, proposal))
    assert_law(chains.positions, stats.norm())


@pytest.mark.parametrize("proposal", [jaxmh.RandomWalk(), jaxmh.HMC()])
@pytest.mark.parametrize("in_wide", [20, 128, 236])
def test_a_wide_mode_with_a_low_density_is_not_erased(proposal, in_wide):
    positions = rng().normal(size=(256, 10)) * 0.02
    positions[:in_wide] = 20 + 50 * positions[:in_wide]
    target = two_modes((0, 20), 0.5, sds=(0.02, 1.0))  # the wide mode is 39 lower in log density
    chains = jaxmh.warmup(jaxmh.start(KEY, target, positions, proposal))
    assert np.sum(np.asarray(chains.positions).mean(axis=1) > 10) == in_wide


@pytest.mark.slow
def test_warmup_is_pure_and_can_be_vmapped_over_data_sets():
    def fit(sd):
        chains = jaxmh.start(KEY, lambda x: normal(x / sd), starts(256, 2), jaxmh.HMC())
        return jaxmh.run(jaxmh.warmup(chains, 100), 1, 10).draws / sd

    for draws in jax.vmap(fit)(np.float32([0.01, 1, 100])):
        assert_law(draws, stats.norm())
    chains = jaxmh.start(KEY, gamma3, np.ones(16), jaxmh.MALA(), constraints=jaxmh.positive)
    assert_same(jaxmh.warmup(chains, 50), jaxmh.warmup(chains, 50))


@pytest.mark.usefixtures("on_cpu")
def test_tuning_on_threads_compiles_only_the_loop_that_run_uses(compilations):
    jax.clear_caches()
    chains = jaxmh.warmup(jaxmh.start(KEY, lambda x: normal(x), starts(64, 2), jaxmh.HMC()), 50)
    assert compilations.count("jit(_segment)") == 1
    compilations.clear()
    jaxmh.run(jaxmh.warmup(chains, 77), 10)
    assert not compilations


def test_a_tuned_kernel_serves_mh_step_and_new_chains():
    positions = {"a": starts(64, 2), "b": np.zeros(64)}
    kernel = jaxmh.warmup(jaxmh.start(KEY, normal, positions, jaxmh.MALA())).kernel
    state = jaxmh.init(normal, {"a": [0, 0], "b": 0}, kernel)
    assert 0 < jaxmh.mh_step(KEY, state, normal, kernel)[1].accept_prob <= 1
    assert_same(jaxmh.start(KEY, normal, positions, kernel).kernel, kernel)


@pytest.mark.parametrize("steps", [1, 7, 1234])
def test_with_nothing_to_tune_warmup_only_moves_the_chains(steps):
    chains = jaxmh.start(KEY, weighted([1, 2, 3]), [0] * 9, jaxmh.GraphWalk([(0, 1), (1, 2)]))
    assert_same(jaxmh.warmup(chains, steps), jaxmh.run(chains, steps).chains)


def wide_draw(key, scale):
    return scale * jax.random.normal(key, (2,))


def wide_log_q(y, scale):
    return normal(y / scale)


@pytest.mark.parametrize("scale", [0.01, 0.2, 300])
@pytest.mark.parametrize(
    "build",
    [
        lambda scale: jaxmh.Independent(wide_draw, wide_log_q, scale=scale),
        lambda scale: jaxmh.Asymmetric(
            lambda key, x, scale: wide_draw(key, scale),
            lambda y, given, scale: wide_log_q(y, scale),
            scale=scale,
        ),
    ],
)
def test_the_scale_of_a_proposal_that_ignores_the_position(build, scale):
    chains = jaxmh.warmup(jaxmh.start(KEY, normal, starts(256, 2), build(scale)))
    assert 0.9 < chains.kernel.proposal.scale < 1.7


def test_tempering_limits_a_tuned_langevin_drift_too():
    kernel = jaxmh.ParallelTempering(jaxmh.MALA(), [1, 0.5])
    tuned = jaxmh.warmup(jaxmh.start(KEY, normal, starts(32, 2), kernel), 50).kernel
    assert tuned.proposals[0].most_drift == 2
