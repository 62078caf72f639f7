"""Modes, awkward numbers, advice and evidence, against exact answers."""

import dataclasses
import itertools
import math

import hard_targets
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from laws import KEY, assert_mean, gamma3, normal, rng, two_modes, weighted
from scipy import stats
from scipy.special import logsumexp

import jaxmh
from jaxmh.auto.searching import resampled
from jaxmh.search import evidence, rounds

QUICK = ("widths 0.1 and 1, 3 dimensions", "scales from 10⁻²⁰ to 10³⁰")


@pytest.fixture
def _as_a_user_would():
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.mark.usefixtures("_as_a_user_would")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK))
        for name in hard_targets.FAMILIES
        if name not in hard_targets.AT_THE_LIMIT
    ],
)
def test_hard_targets_are_right_and_converged(name):
    hard = hard_targets.FAMILIES[name](rng(100))
    result = jaxmh.sample(KEY, hard.log_density, **hard.options)
    assert result.converged
    assert (hard_targets.errors(hard, result.draws) < [0.1, 0.1, 0.03]).all()
    found = jaxmh.log_evidence(KEY, result)
    assert abs(found.value - hard.log_evidence) < min(0.05, 5 * found.error + 0.002)


def test_the_result_says_what_was_found_and_the_search_can_be_turned_off(capsys):
    target, options = two_modes((0, 150), 0.3), {"num_chains": 64}
    result = jaxmh.sample(KEY, target, 0.0, **options)
    np.testing.assert_allclose(result.modes.weights, [0.7, 0.3], atol=0.01)
    np.testing.assert_allclose(result.modes.positions, [150, 0], atol=0.1)
    result.summary()
    assert "2 modes, with weights 0.7" in capsys.readouterr().out
    assert jaxmh.sample(KEY, target, 0.0, search=False, **options).draws.max() < 9
    assert jaxmh.sample(KEY, target, positions=np.zeros(64)).draws.max() < 9
    assert len(jaxmh.sample(KEY, target, positions=np.zeros(64), search=True).modes) == 2


@pytest.mark.slow
def test_a_search_that_goes_on_finding_modes_is_not_converged(monkeypatch):
    monkeypatch.setattr(rounds, "_MOST_ROUNDS", 3)
    with pytest.warns(jaxmh.ConvergenceWarning, match="still finding modes"):
        jaxmh.sample(KEY, lambda x: normal(x / 9) + 20 * jnp.cos(6 * x).sum(), np.zeros(2), **SHORT)


SHORT = {"num_chains": 32, "max_steps": 1000}


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [None, jaxmh.RandomWalk()])
def test_a_checkpoint_holds_the_modes_and_their_jumps(kernel, tmp_path):
    def call(num_draws, **options):
        options |= {"num_chains": 32, "num_draws": num_draws}
        return jaxmh.sample(KEY, two_modes((-9, 9), 0.3), np.zeros(2), kernel, **options)

    call(600, checkpoint=tmp_path)
    resumed, unbroken = call(900, checkpoint=tmp_path), call(900)
    np.testing.assert_array_equal(resumed.draws, unbroken.draws)
    np.testing.assert_array_equal(resumed.modes.weights, unbroken.modes.weights)


@pytest.mark.slow
def test_wild_points_that_raise_or_never_finish_are_only_rejected():
    def fussy(x):
        if (abs(x) > 30).any():
            raise ValueError("out of range")
        return -0.5 * (x / 0.1) ** 2

    def endless(x):
        return normal(x) + 0 * jax.lax.while_loop(lambda y: abs(y) > 30, lambda y: -y, x)

    for log_density in (jaxmh.Callback(fussy, vectorized=True), endless):
        assert jaxmh.sample(KEY, log_density, 0.0, num_chains=64).converged


def binomial(p, trials=2e8):
    heads = trials / 3
    ways = gammaln(trials + 1) - gammaln(heads + 1) - gammaln(trials - heads + 1)
    return ways + heads * jnp.log(p) + (trials - heads) * jnp.log1p(-p)


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize(
    ("log_density", "start", "constraints"),
    [
        (lambda r: -0.99 * jnp.log(r) - 5.01 * r, 1.0, jaxmh.positive),
        (lambda r: -0.999 * jnp.log(r) - 5.001 * r, 1.0, jaxmh.positive),
        (lambda t: normal((t - 2458123.37) / 0.5), 2458123.0, None),
        (binomial, 0.5, jaxmh.interval(0, 1)),
    ],
)
def test_numbers_that_float32_cannot_hold_are_an_error(log_density, start, constraints):
    with pytest.raises(FloatingPointError, match="float64"):
        jaxmh.sample(KEY, log_density, start, constraints=constraints)


def test_a_narrow_integer_type_does_not_cut_the_target_off():
    def poisson(k):
        return jnp.where(
            k >= 0, k.astype(float) * math.log(120) - gammaln(k.astype(float) + 1), -np.inf
        )

    assert_mean(
        jaxmh.sample(KEY, poisson, np.int8(100), jaxmh.IntegerWalk()).draws.mean(axis=1), 120
    )


@dataclasses.dataclass
class Plain:
    x: float = 0.0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxmh.sample(KEY, lambda x: normal(x - np.array([1, np.nan])), 0.0), "holds NaN"),
        (lambda: jaxmh.interval([0, 2], [1, 2]), "To fix a parameter"),
        (lambda: jaxmh.sample(KEY, normal, Plain()), "register_dataclass"),
        (lambda: jaxmh.sample(KEY, normal, {"w": 0.0, "activation": jnp.tanh}), "eqx.filter"),
    ],
)
def test_errors_name_the_way_out(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_pandas_column_works_or_is_named():
    series = pytest.importorskip("pandas").Series([1.0, 3.0])
    target = jax.tree_util.Partial(lambda y, x: normal(x - y), series)
    assert jaxmh.init(target, series, jaxmh.RandomWalk()).log_density == 0
    with pytest.raises(TypeError, match="to_numpy"):
        jaxmh.init(lambda x: normal(jnp.subtract(x, series)), 0.0, jaxmh.RandomWalk())


@pytest.mark.slow
def test_a_solver_that_gives_up_is_named():
    eqx = pytest.importorskip("equinox")

    def log_density(x):
        return normal(eqx.error_if(x, x > 2, "The maximum number of solver steps was reached."))

    with pytest.raises(Exception, match="throw=False"):
        jaxmh.sample(KEY, log_density, 0.0)


def test_a_users_periodic_move_visits_every_state_under_run():
    ring = jaxmh.Symmetric(lambda key, k: (k + jax.random.rademacher(key, (), k.dtype)) % 4)
    draws = jaxmh.run(jaxmh.start(KEY, weighted([1] * 4), [0] * 8, ring), 500, 2).draws
    assert set(np.unique(draws[0])) == {0, 1, 2, 3}


def lattice(side):
    sites = np.arange(side**2).reshape(side, side)
    return np.concatenate([np.c_[sites.ravel(), np.roll(sites, 1, n).ravel()] for n in (0, 1)])


def centred(p):
    prior = normal(p["mu"] / 5) - jnp.log1p((p["tau"] / 5) ** 2) - 20 * jnp.log(p["tau"])
    return prior + normal((p["theta"] - p["mu"]) / p["tau"]) + normal(p["theta"] / 10)


def potts(labels):
    return 2.0 * jnp.sum(labels[lattice(6)[:, 0]] == labels[lattice(6)[:, 1]]).astype(float)


FUNNEL = {"mu": 0.0, "tau": 1.0, "theta": np.zeros(20)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("log_density", "start", "options", "fitting", "unfitting"),
    [
        (centred, FUNNEL, {"constraints": {"tau": jaxmh.positive}}, "non-centred", "several modes"),
        (potts, np.zeros(36, int), {"kernel": jaxmh.SingleSite(3)}, "Raise thin=", "ridges"),
        (
            two_modes((-30, 30), 0.5),
            0.0,
            {"kernel": jaxmh.ParallelTempering(jaxmh.RandomWalk(), [1, 0.9]), "search": False},
            "hottest=",
            "ParallelTempering",
        ),
        (
            lambda p: normal(p["modes"]),
            {"modes": 0.0},
            {"kernel": jaxmh.RandomWalk(0.3), "tune": False},
            "max_steps=",
            "several modes",
        ),
        (
            jaxmh.Ising(lattice(12), field=0.003, beta=0.7),
            np.ones(144, np.int8),
            {"num_chains": 1},
            "ParallelTempering",
            "ridges",
        ),
    ],
)
def test_advice_follows_from_what_was_seen(log_density, start, options, fitting, unfitting):
    with pytest.warns(jaxmh.ConvergenceWarning) as caught:
        jaxmh.sample(KEY, log_density, start, **{"num_chains": 64, "max_steps": 1000} | options)
    assert fitting in str(caught[0].message)
    assert unfitting not in str(caught[0].message)


@pytest.mark.slow
def test_heavy_tailed_scales_and_certain_indicators_pass():
    def scales(x):
        return -jnp.log1p(x**2).sum()

    assert jaxmh.sample(KEY, scales, np.ones(20), constraints=jaxmh.positive).converged
    logits = np.array([30, 9, 0.5, -1])
    options = {"kernel": jaxmh.SingleSite(), "num_chains": 16}
    assert jaxmh.sample(KEY, lambda k: k.astype(float) @ logits, [0] * 4, **options).converged


@pytest.mark.slow
def test_sample_says_what_it_could_not_test(capsys):
    def turn(key, x):
        y = x + 0.5 * jax.random.normal(key, x.shape)
        return y / jnp.linalg.norm(y)

    result = jaxmh.sample(KEY, lambda x: x[0], [1.0, 0, 0], jaxmh.Symmetric(turn), num_chains=64)
    result.summary()
    assert "curved surface" in result.untested[0]
    assert "Not tested: Symmetric" in capsys.readouterr().out


def test_the_evidence_is_over_the_natural_space():
    found = jaxmh.log_evidence(
        KEY, jaxmh.sample(KEY, gamma3, [1.0, 1.0], constraints=jaxmh.positive)
    )
    assert found.method == "importance sampling"
    assert abs(found.value - 2 * math.log(2)) < 5 * found.error < 0.05


@pytest.mark.slow
def test_annealing_in_high_dimension():
    result = jaxmh.sample(KEY, lambda x: -2 * jnp.logaddexp(x / 2, -x / 2).sum(), np.zeros(200))
    found = jaxmh.log_evidence(KEY, result)
    assert found.method == "annealing"
    assert abs(found.value) < 4 * found.error < 0.2


GLASS = jaxmh.Ising(lattice(3), rng().normal(size=18), 0.2, 0.5)
STATES = np.array(list(itertools.product([-1, 1], repeat=9)))


@pytest.mark.parametrize(
    ("log_density", "states", "kernel"),
    [
        (GLASS, STATES, None),
        pytest.param(GLASS, STATES, jaxmh.SingleSite([-1, 1]), marks=pytest.mark.slow),
        (weighted([1, 0, 5, 30]), np.arange(4), jaxmh.MatrixProposal(np.full((4, 4), 0.25))),
    ],
)
def test_the_evidence_of_a_finite_space(log_density, states, kernel):
    found = jaxmh.log_evidence(KEY, jaxmh.sample(KEY, log_density, states[0], kernel))
    assert abs(found.value - logsumexp(jax.vmap(log_density)(states))) < 4 * found.error < 0.25


def test_an_evidence_without_an_honest_error_says_so(monkeypatch):
    chains = jaxmh.start(KEY, normal, np.zeros(64, int), jaxmh.IntegerWalk())
    with pytest.raises(ValueError, match="finite"):
        jaxmh.log_evidence(KEY, jaxmh.run(chains))
    result = jaxmh.run(jaxmh.start(KEY, normal, np.zeros(64), jaxmh.RandomWalk()))
    monkeypatch.setattr(evidence, "_LEAST_EFFECTIVE", 10**9)
    monkeypatch.setattr(evidence, "_WORK", 1e9)
    with pytest.warns(jaxmh.ConvergenceWarning, match="no standard error"):
        assert jaxmh.log_evidence(KEY, result).error == math.inf


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [None, jaxmh.MALA()])
def test_a_mode_that_only_the_chains_find_is_joined_too(kernel, monkeypatch):
    centres, sds, weights = np.array([[0, 60, 6], [1, 1, 0.05], [0.5, 0.3, 0.2]])
    searches = []

    def with_strays(*arguments):
        starts = resampled(*arguments)
        starts[::8] = centres[2]
        return starts

    def first_one_careless(*arguments):
        searches.append(found := rounds.search_modes(*arguments))
        return found if searches[1:] else found._replace(modes=found.modes.subset([0, 1]))

    def log_density(x):
        squares = (((x[:, None] - centres) / sds) ** 2).sum(axis=0)
        return jax.nn.logsumexp(np.log(weights / sds**3) - 0.5 * squares)

    monkeypatch.setattr("jaxmh.auto.searching.search_modes", first_one_careless)
    monkeypatch.setattr("jaxmh.auto.searching.resampled", with_strays)
    result = jaxmh.sample(KEY, log_density, np.full(3, 6.0), kernel=kernel)
    assert result.converged
    np.testing.assert_allclose(result.modes.weights, weights, atol=0.02)
    assert_mean(result.draws[..., 0].mean(axis=1), weights @ centres)


@pytest.mark.slow
def test_modes_that_prove_to_be_one_are_left_to_the_default_kernel(monkeypatch):
    searches = []

    def as_two_narrow_modes(*arguments):
        searches.append(found := rounds.search_modes(*arguments))
        if searches[1:]:
            return found
        twice = found.modes.subset([0, 0])
        apart = twice.mean + np.array([[-0.1], [0.1]])
        return found._replace(modes=twice._replace(mean=apart, frame=twice.frame / 50))

    monkeypatch.setattr("jaxmh.auto.searching.search_modes", as_two_narrow_modes)
    monkeypatch.setattr("jaxmh.auto.choosing.refit", lambda move, points: move)
    result = jaxmh.sample(KEY, normal, np.zeros(8), num_chains=128)
    assert result.converged
    assert result.method.startswith("HMC")
    assert_mean((result.draws**2).mean(axis=(1, 2)), 1)


@pytest.fixture
def _search_looks_only_uphill(monkeypatch):
    def near(surface, starts, width, bounded, *rest):
        return rounds.search_modes(surface, starts, width, None, *rest)

    monkeypatch.setattr("jaxmh.auto.searching.search_modes", near)


@pytest.mark.usefixtures("_as_a_user_would", "_search_looks_only_uphill")
@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"kernel": jaxmh.RandomWalk()}, marks=pytest.mark.slow),
        pytest.param({"record": lambda state: 1 * state.position}, marks=pytest.mark.slow),
        pytest.param({"constraints": jaxmh.interval(-9, 9)}, marks=pytest.mark.slow),
    ],
)
def test_a_narrow_mode_that_holds_a_few_chains_is_weighed(options):
    hard = hard_targets.spike_in_the_bulk(rng())
    result = jaxmh.sample(KEY, hard.log_density, **hard.options, **options, num_chains=512)
    assert result.converged
    np.testing.assert_allclose(result.modes.weights, [0.5, 0.5], atol=0.02)
    assert (hard_targets.errors(hard, result.draws) < [0.1, 0.1, 0.03]).all()


@pytest.mark.slow
@pytest.mark.usefixtures("_as_a_user_would", "_search_looks_only_uphill")
def test_a_narrow_mode_that_there_is_no_budget_to_weigh_is_named():
    hard = hard_targets.spike_in_the_bulk(rng())
    with pytest.warns(jaxmh.ConvergenceWarning, match="a narrow mode with (49|50|51)%"):
        result = jaxmh.sample(KEY, hard.log_density, **hard.options, num_chains=512, max_steps=1000)
    assert "missed mode" in [problem.kind for problem in result.problems]


def ridge(x):
    """Each entry is near the square of the one before, so the far end is the steepest."""
    return normal((x[0] - 1) / 0.5) + normal((x[1:] - x[:-1] ** 2) / 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_curved_ridge_is_one_mode_and_keeps_its_steep_end(seed):
    result = jaxmh.sample(jax.random.key(seed), ridge, np.full(3, 0.5))
    assert result.converged
    assert result.modes is None or len(result.modes) == 1
    # The divergences that pass may cost 0.002 of the mass, and four standard errors are as much.
    assert np.mean(result.draws[..., 0] > stats.norm(1, 0.5).isf(0.01)) == pytest.approx(0.01, 0.4)
