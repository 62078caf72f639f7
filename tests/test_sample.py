import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from laws import (
    KEY,
    assert_frequencies,
    assert_law,
    assert_mean,
    assert_same,
    gamma3,
    normal,
    rng,
    two_modes,
    weighted,
    without_gradient,
)
from scipy import stats

import jaxmh
from jaxmh.auto import devices as hardware
from jaxmh.base.devices import Placement
from jaxmh.engine.chains import Chains

WALK = jaxmh.RandomWalk(1.0)


def regression(x, y, p):
    return normal((y - x @ p["beta"]) / p["sigma"]) - (len(y) + 1) * jnp.log(p["sigma"])


@pytest.mark.parametrize("hide_gradient", [False, True])
def test_a_regression_matches_its_closed_form(hide_gradient, capsys):
    x = np.c_[np.ones(50), rng().normal(1000, 30, 50)]
    y = x @ [200, 0.5] + rng(1).normal(0, 20, 50)
    target = Partial(regression, x, y)
    result = jaxmh.sample(
        KEY,
        without_gradient(target) if hide_gradient else target,
        {"beta": [0.0, 0.0], "sigma": 1.0},
        constraints={"sigma": jaxmh.positive},
    )
    best, (squares,), *_ = np.linalg.lstsq(x, y)
    errors = np.sqrt(np.diag(np.linalg.inv(x.T @ x)) * squares / 48)
    assert_mean(np.mean(result.draws["beta"], axis=1), best)
    assert_law((result.draws["beta"][:, -1, 1] - best[1]) / errors[1], stats.t(48))
    assert_law(squares / result.draws["sigma"][:, ::100] ** 2, stats.chi2(48))
    assert result.converged
    result.summary()
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("Independence", "beta[1]", "sigma", "Converged"))


def test_one_key_gives_one_result_and_new_data_compiles_nothing(compilations):
    def fit(mean):
        return jaxmh.sample(KEY, Partial(log_density, mean), [0.0, 0.0])

    def log_density(mean, x):
        return normal(x - mean)

    first = fit(1.0)
    compilations.clear()
    again, moved = fit(1.0), fit(5.0)
    assert not compilations
    assert_same(again.draws, first.draws)
    assert_mean(np.mean(moved.draws, axis=1), 5)


@pytest.mark.parametrize(
    ("log_density", "size", "options", "method"),
    [(normal, 150, {}, "HMC"), (without_gradient(normal), 2, {"min_ess": 500}, "RandomWalk")],
)
def test_local_kernels_are_kept_where_no_fit_would_pay(log_density, size, options, method):
    result = jaxmh.sample(KEY, log_density, np.zeros(size), num_chains=32, **options)
    assert result.method.startswith(method)
    assert_mean(np.mean(result.draws**2, axis=(1, 2)), 1)


def test_tune_false_keeps_the_kernel_and_the_shape():
    kernel = jaxmh.MH(jaxmh.RandomWalk(1, "uniform"), jaxmh.barker)
    result = jaxmh.sample(KEY, normal, 0, kernel, num_chains=300, num_draws=123, tune=False)
    assert result.chains.kernel.proposal.scale == 1
    assert (result.draws.shape, result.draws.dtype) == ((300, 123), jnp.zeros(()).dtype)
    assert result.thin > 1, "so slow a kernel passes its checks only when thinned"
    assert_law(result.draws[:, ::20], stats.norm())


def test_starts_are_used_as_given():
    starts, options = rng().normal(size=(64, 2)), {"num_draws": 3000, "thin": 2, "num_warmup": 0}
    result = jaxmh.sample(KEY, normal, kernel=WALK, positions=starts, **options)
    assert_same(result.draws, jaxmh.run(jaxmh.start(KEY, normal, starts, WALK), 3000, 2).draws)


def test_a_discrete_target_with_its_kernel():
    weights, star = [1, 2, 3, 0, 5], jaxmh.GraphWalk([(0, leaf) for leaf in range(1, 5)])
    result = jaxmh.sample(KEY, weighted(weights), 0, star, num_chains=2048)
    assert_frequencies(result.draws[:, ::250], weights)


@pytest.mark.parametrize("kernel", [None, WALK, jaxmh.DifferentialEvolution()])
def test_4096_chains_of_10_draws_converge(kernel):
    result = jaxmh.sample(KEY, normal, [0.0, 0.0], kernel, num_chains=4096, num_draws=10)
    assert result.draws.shape == (4096, 10, 2)
    assert (result.superchains is None) == isinstance(kernel, jaxmh.DifferentialEvolution)
    assert_law(result.draws[:, -1], stats.norm())


def test_min_ess_extends_the_run_or_warns():
    options = {"num_chains": 16, "min_ess": 30_000}
    assert jaxmh.ess(jaxmh.sample(KEY, normal, 0.0, WALK, **options).draws) >= 30_000
    with pytest.warns(jaxmh.ConvergenceWarning, match="ESS is under 30000 for x"):
        result = jaxmh.sample(KEY, normal, 0.0, WALK, max_steps=2000, **options)
    assert result.draws.shape[1] * result.thin <= 2000


@pytest.mark.slow
def test_a_run_that_cannot_converge_names_parameters_and_a_remedy():
    def log_density(p):
        return normal(p["easy"]) + two_modes((-9, 9), 0.5)(p["split"])

    with pytest.warns(jaxmh.ConvergenceWarning, match=r"for split \(.*several modes") as caught:
        result = jaxmh.sample(KEY, log_density, {"easy": 0, "split": 0}, jaxmh.MALA(), tune=False)
    assert "easy" not in str(caught[0].message)
    assert not result.converged


@pytest.mark.slow
def test_a_variance_that_a_few_draws_carry_is_marked(capsys):
    result = jaxmh.sample(
        KEY, lambda x: normal(jnp.log(x) / 3) - jnp.log(x), 1.0, constraints=jaxmh.positive
    )
    result.summary()
    assert result.converged
    assert "* unreliable" in capsys.readouterr().out


@pytest.mark.slow
def test_one_chain_is_kept_from_many_that_found_the_better_mode():
    draws = jaxmh.sample(KEY, two_modes((0, -8), 1e-15), np.zeros(2), num_chains=1).draws
    assert_law(draws[0, ::10], stats.norm(-8))


def test_one_chain_does_not_hide_the_modes_that_warm_up_found():
    def call(kernel):
        return jaxmh.sample(KEY, two_modes((-9, 9), 0.5), np.zeros(3), kernel, num_chains=1)

    assert np.mean(call(jaxmh.MALA()).draws[..., 0] < 0) == pytest.approx(0.5, abs=0.03)
    with pytest.warns(jaxmh.ConvergenceWarning, match="found 2 modes.*ParallelTempering"):
        call(jaxmh.Symmetric(lambda key, x: x + jax.random.normal(key, x.shape)))


def test_frozen_chains_are_named():
    with pytest.warns(jaxmh.ConvergenceWarning, match="never moved"):
        jaxmh.sample(KEY, normal, np.ones(9), jaxmh.Symmetric(lambda key, x: x), num_chains=4)


@pytest.mark.parametrize("start", [1e-3, -0.5])
def test_valid_starts_are_found_near_an_edge(start):
    result = jaxmh.sample(KEY, lambda x: jnp.log(x) - x, start)
    assert_law(result.draws[:, ::100], stats.gamma(2))


@pytest.mark.parametrize(("centres", "size"), [((-5, 5), 2), ((0, 20), 1), ((0, 10), 5)])
def test_separated_modes_get_their_weights(centres, size):
    draws = jaxmh.sample(KEY, two_modes(centres, 0.3), np.zeros(size)).draws
    assert_mean(np.mean(draws[..., 0] < np.mean(centres), axis=1), 0.3)


@pytest.mark.parametrize("weight", [1e-4, 1e-12])
@pytest.mark.slow
def test_a_poor_mode_at_the_start_is_left(weight):
    draws = jaxmh.sample(KEY, two_modes((1, -4), weight, (0.5, 0.5)), np.ones(3)).draws
    assert_law(draws[:, ::200], stats.norm(-4, 0.5))


@pytest.mark.slow
def test_a_wide_mode_with_one_narrow_oblique_direction_is_kept():
    along = np.full(20, 20**-0.5, np.float32)

    def log_density(x):
        t = x @ along
        wide = normal(t / 0.04) + normal(x - t * along) + 19 * np.log(0.04).item()
        return jnp.logaddexp(normal((x - 5 * along) / 0.04), wide)

    draws = jaxmh.sample(KEY, log_density, positions=np.outer(np.arange(256) % 2 * 5, along)).draws
    assert_mean(np.mean(draws @ along < 2.5, axis=1), 0.5)


@pytest.mark.slow
def test_a_poor_mode_is_dropped_for_a_given_kernel_too():
    starts = rng().normal(np.arange(256)[:, None] % 4 // 3 * 12, 1, (256, 10))
    result = jaxmh.sample(KEY, two_modes((0, 12), 1e-15), kernel=jaxmh.MALA(), positions=starts)
    assert_law(result.draws[:, -1], stats.norm(12))


def test_a_constant_label_passes_only_if_chains_came_to_agree_on_it():
    def one_of_two(x):
        return jnp.where(x[0] + x[1] == 1, 0.0, -jnp.inf)

    with pytest.warns(jaxmh.ConvergenceWarning, match=r"x\[1\] \(0\) never changed"):
        jaxmh.sample(KEY, one_of_two, kernel=jaxmh.SingleSite(), positions=[[1, 0, 0]] * 64)
    pinned = jaxmh.Ising([(0, 1)], field=[30, 0, 0], num_nodes=3)
    assert jaxmh.sample(KEY, pinned, np.ones(3)).converged


def funnel(x):
    return normal(x[0] / 3) + normal(x[1:] * jnp.exp(-x[0] / 2)) - (len(x) - 1) * x[0] / 2


def banana(x):
    return normal(x[0] / 10) + normal(x[1] - 0.03 * (x[0] ** 2 - 100))


def student(df):
    return lambda x: -(df + 1) / 2 * jnp.sum(jnp.log1p(x**2 / df))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("log_density", "size", "law"),
    [
        (funnel, 10, stats.norm(0, 3)),
        (funnel, 2, stats.norm(0, 3)),
        (banana, 2, stats.norm(0, 10)),
        (student(3), 5, stats.t(3)),
        (student(1), 1, stats.cauchy()),
    ],
)
def test_awkward_targets_are_right_or_flagged(log_density, size, law, seed):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", jaxmh.ConvergenceWarning)
        result = jaxmh.sample(jax.random.key(seed), log_density, np.zeros(size))
    assert bool(caught) != result.converged
    if result.converged:
        levels = np.array([0.01, 0.1, 0.5, 0.9, 0.99])
        assert_mean(np.mean(np.asarray(result.draws)[..., :1] < law.ppf(levels), axis=1), levels)


@pytest.mark.parametrize("kernel", [None, jaxmh.RandomWalk(0.02), jaxmh.RandomWalk(1)])
@pytest.mark.parametrize("tune", [True, False])
@pytest.mark.parametrize(
    ("log_density", "start"),
    [(lambda x: 1e8 + normal(x), 0.0), (lambda x: normal((x - 1e6) / 0.01), 1e6)],
)
@pytest.mark.usefixtures("float32")
def test_float32_that_is_too_coarse_is_an_error(log_density, start, kernel, tune):
    with pytest.raises(FloatingPointError, match="float64"):
        jaxmh.sample(KEY, log_density, start, kernel, tune=tune or kernel is None)


@pytest.mark.usefixtures("x64")
def test_float64_cures_it():
    draws = jaxmh.sample(KEY, lambda x: 1e8 + normal((x - 1e6) / 0.01), 1e6).draws
    assert_law(draws[:, ::100], stats.norm(1e6, 0.01))


def test_mass_within_rounding_of_a_bound_is_an_error():
    with pytest.raises(FloatingPointError, match="bound"):
        jaxmh.sample(KEY, lambda x: -0.95 * jnp.log1p(-x), 0.5, constraints=jaxmh.interval(0, 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxmh.sample(KEY, normal, 0), r"0\.0 for 0.*GraphWalk"),
        (lambda: jaxmh.sample(KEY, normal), "either one position"),
        (lambda: jaxmh.sample(KEY, normal, 0.0, positions=[0.0]), "either one position"),
        (lambda: jaxmh.sample(KEY, normal, positions=[0.0], num_chains=2), "holds 1 starts"),
        (lambda: jaxmh.sample(KEY, normal, 0.0, num_chains=0), "num_chains"),
        (lambda: jaxmh.sample(KEY, normal, 0.0, min_ess=-1), "min_ess"),
        (lambda: jaxmh.sample(KEY, normal, 0.0, tune=False), "no kernel was given"),
        (lambda: jaxmh.sample(KEY, normal, np.nan), "NaN"),
        (lambda: jaxmh.sample(KEY, gamma3, -1000.0, search=False), "-inf"),
        (lambda: jaxmh.sample(KEY, lambda x: -(x**2), [0.0, 0.0]), r"shape \(2,\)"),
        (lambda: jaxmh.sample(KEY, lambda x: jnp.where(x > 1, jnp.inf, normal(x)), 0.0), r"\+inf"),
        (lambda: jaxmh.sample(KEY, normal, np.zeros(1000), num_draws=10**8), "GiB"),
        (lambda: jax.jit(lambda x: jaxmh.sample(KEY, normal, x))(0.0), "start, warmup and run"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError, FloatingPointError, MemoryError), match=message):
        call()


def test_a_flat_parameter_is_named():
    # In float32 it overflows during the first warm-up. In float64 the verdict names it.
    expected = jaxmh.ConvergenceWarning if jax.enable_x64.value else FloatingPointError
    with pytest.raises(expected, match=r"x\[1\].*improper"):
        jaxmh.sample(KEY, lambda x: normal(x[0]), [0.0, 0.0])


@pytest.mark.slow
def test_the_accelerator_route_gives_the_right_law(monkeypatch):
    monkeypatch.setattr(hardware, "choose_placement", lambda *_: Placement.on(jax.devices()))
    monkeypatch.setattr(Chains, "platform", "gpu")
    result = jaxmh.sample(
        KEY, gamma3, [1.0, 1.0], constraints=jaxmh.positive, num_chains=1024, num_draws=64
    )
    assert_law(result.draws[:, ::32], stats.gamma(3))


def test_going_on_from_a_sample_uses_the_data_that_it_saw():
    def log_density(x):
        return normal(x - mean)

    for mean in (0.0, 3.0, -3.0):
        result = jaxmh.sample(KEY, log_density, 0.0, jaxmh.RandomWalk())
        assert_mean(jaxmh.run(result.chains, 100).draws.mean(axis=1), mean)
