import jax
import jax.numpy as jnp
import numpy as np
import pytest
from laws import KEY, RULES, after, assert_law, assert_mean, assert_same, keys, normal, run
from scipy import stats

import jaxmh
from jaxmh.base import limits
from jaxmh.proposals.fitted import FittedMove
from jaxmh.tuning.fitting import fit_mixture

N = 20_480
MIXING = np.float32([[1, 0], [2, 0.5]])
FACTOR = np.float32([[1, 0], [1.5, 0.7]])
LAW = stats.loggamma(2)


def skewed(x):
    """MIXING times two independent log-gamma variables."""
    z = np.linalg.inv(MIXING) @ x
    return jnp.sum(2 * z - jnp.exp(z))


def exact_draws(seed=0):
    return (LAW.rvs((N, 2), random_state=seed) @ MIXING.T).astype(np.float32)


def assert_skewed(x):
    assert_law(np.linalg.solve(MIXING, x.T), LAW)


PROPOSALS = {
    "mala": jaxmh.MALA(0.8, cholesky=FACTOR),
    "mala, diagonal": jaxmh.MALA([0.3, 0.6]),
    "barker": jaxmh.BarkerProposal([1.0, 1.3], cholesky=FACTOR),
    "hmc": jaxmh.HMC(0.6, 2.5, cholesky=FACTOR),
    "ensemble": jaxmh.DifferentialEvolution(group_size=4),
    "fitted": fit_mixture([exact_draws(1).T]),
    "fitted badly": fit_mixture([exact_draws(1).T * 0.5 + 1, exact_draws(2).T - 1]),
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", PROPOSALS)
def test_exact_draws_move_and_stay_exact(name, rule):
    starts = exact_draws()
    ends = after(skewed, starts, jaxmh.MH(PROPOSALS[name], rule), 120)
    assert_skewed(ends)
    assert np.corrcoef(starts[:, 0], ends[:, 0])[0, 1] < 0.6


@pytest.mark.parametrize("name", ["mala", "barker", "hmc", "fitted"])
def test_a_correction_that_is_a_quarter_off_trips_the_test(name):
    class Wrong(type(PROPOSALS[name])):
        def propose(self, *args):
            move = super().propose(*args)
            return move.replace(log_correction=0.75 * move.log_correction)

    wrong = object.__new__(Wrong).replace(**vars(PROPOSALS[name]))
    ends = after(skewed, exact_draws(), wrong, 60)
    with pytest.raises(AssertionError):
        assert_skewed(ends)


def test_the_fitted_move_draws_from_its_stated_density():
    move = PROPOSALS["fitted badly"]
    assert isinstance(move, FittedMove)
    result = run(
        lambda x: move.log_density(x[:, None])[0], np.zeros((N, 2), move.weights.dtype), move, 20
    )
    assert np.mean(result.accept_rate) > 0.96  # all but some of the local steps
    x = np.asarray(result.draws[:, -1])
    assert_mean(np.exp(normal_log_density(x) - move.log_density(x.T)), 1)


def normal_log_density(x):
    return -0.5 * ((np.linalg.inv(MIXING) @ x.T) ** 2).sum(axis=0) - np.log(np.linalg.det(MIXING))


def test_mala_makes_the_langevin_proposal():
    result = run(lambda x: 3 * x, np.zeros(N), jaxmh.MALA(0.5), 1)
    assert_law(result.draws, stats.norm(3 * 0.5**2 / 2, 0.5))


@pytest.mark.parametrize("proposal", [jaxmh.MALA(1), jaxmh.BarkerProposal(1), jaxmh.HMC(0.5, 3)])
def test_a_nan_gradient_does_not_truncate_the_target(proposal):
    def log_density(x):
        return normal(x) + 0 * jnp.where(x < 1, jnp.sqrt(1 - x), 0)

    assert np.isnan(jax.grad(log_density)(2.0))
    assert_law(after(log_density, np.zeros(N), proposal, 200), stats.norm())


@pytest.mark.parametrize(
    ("proposal", "least", "most"),
    [(jaxmh.MALA(), 1, 1), (jaxmh.BarkerProposal(), 1, 1), (jaxmh.HMC(0.1, 6), 4, 9)],
)
def test_mh_step_evaluates_once_for_each_gradient(proposal, least, most):
    calls = []

    def log_density(x):
        jax.debug.callback(lambda: calls.append(1))
        return normal(x)

    state, counts = jaxmh.init(log_density, {"a": 1, "b": [2, 3]}, proposal), set()
    for key in keys(60):
        jax.effects_barrier()
        calls.clear()
        state, _ = jax.block_until_ready(jaxmh.mh_step(key, state, log_density, proposal))
        counts.add(len(calls))
    assert (min(counts), max(counts)) == (least, most)
    assert_same(state.gradient, jax.tree.map(jnp.negative, state.position))


def test_all_chains_share_each_trajectory_length():
    """With no force to speak of, a step's spread across chains is its trajectory's length."""
    draws = run(lambda x: 0 * jnp.sum(x), np.zeros((4096, 20)), jaxmh.HMC(0.1, 10), 30).draws
    steps = np.diff(draws, axis=1)
    first, last = steps[:512].std(axis=(0, 2)), steps[-512:].std(axis=(0, 2))
    np.testing.assert_allclose(first, last, rtol=0.05)
    assert 0.48 < first.min() < 0.7 < 1.3 < first.max() < 1.55


def test_divergences_are_counted_but_walls_are_not():
    assert run(normal, np.ones(8), jaxmh.HMC(3, 20), 10).faults.divergent_count.min() == 10
    _, info = jaxmh.mh_step(KEY, jaxmh.init(normal, 1, jaxmh.HMC()), normal, jaxmh.HMC(3, 20))
    assert info.divergent
    walled = run(lambda x: jnp.where(x > 0, -x, -jnp.inf), np.ones(8), jaxmh.HMC(0.5, 4), 50)
    assert not walled.faults.divergent_count.any()


def test_an_ensemble_grows_from_one_point_whatever_the_tiles(monkeypatch):
    def ends(cores):
        monkeypatch.setattr(limits, "available_cores", lambda: cores)
        return after(normal, np.zeros((64 * 77, 3)), jaxmh.DifferentialEvolution(), 400)

    assert_law(ends(1), stats.norm())
    assert np.mean(np.isclose(ends(1), ends(5), atol=1e-3)) > 0.9


def test_an_ensemble_needs_whole_groups():
    with pytest.raises(ValueError, match="groups of 64, but there are 100"):
        run(normal, np.zeros(100), jaxmh.DifferentialEvolution())
    with pytest.raises(ValueError, match=r"jaxmh\.start"):
        jaxmh.init(normal, 0.0, jaxmh.DifferentialEvolution())
