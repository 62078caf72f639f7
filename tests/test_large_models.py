"""Hundreds of parameters, and limits on time."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from laws import KEY, assert_law, normal, rng
from scipy import stats

import jaxmh
from jaxmh.auto import deadline, progress
from jaxmh.engine.standstill import through_loop
from jaxmh.engine.starts import evaluate_starts


def spiked(size, sds):
    """A normal with uneven scales and a few very wide or narrow directions, and a whitening map."""
    scales, sds = np.exp(rng().standard_normal(size)).astype("f"), np.float32(sds)
    basis = np.linalg.qr(rng().standard_normal((size, len(sds))))[0].astype("f")

    def whiten(x, xp=jnp):
        scaled = x / xp.asarray(scales, x.dtype)
        return scaled + (scaled @ xp.asarray(basis, x.dtype)) @ xp.asarray(
            (basis * (1 / sds - 1)).T, x.dtype
        )

    return lambda x: normal(whiten(x)), whiten


@pytest.mark.parametrize("size", [100, 2000, pytest.param(30_000, marks=pytest.mark.slow)])
def test_few_chains_keep_trajectories_near_the_fourth_root(size):
    chains = jaxmh.start(KEY, normal, rng().uniform(-2, 2, (16, size)), jaxmh.HMC())
    assert jaxmh.warmup(chains, 150).kernel.proposals[0].num_steps < 1.6 * size**0.25


@pytest.mark.slow
@pytest.mark.parametrize("traced", [False, True])
def test_a_few_wide_and_narrow_directions_are_learnt_and_the_law_is_kept(traced):
    log_density, whiten = spiked(200, [30, 10, 0.05, 0.1])
    chains = jaxmh.start(KEY, log_density, rng().standard_normal((256, 200)), jaxmh.HMC())
    tuned = (jax.jit if traced else lambda f: f)(lambda c: jaxmh.warmup(c, 200))(chains)
    diagonal = jaxmh.warmup(chains, 200, dense=False)
    steps = [float(x.kernel.proposals[0].num_steps) for x in (tuned, diagonal)]
    assert steps[0] < 3 * 200**0.25 < steps[1] / 10
    assert_law(whiten(np.asarray(jaxmh.run(tuned, 1, 30).draws), np).ravel(), stats.norm())


@pytest.mark.slow
def test_a_costly_default_stops_when_its_checks_pass_and_resumes(tmp_path):
    log_density, whiten = spiked(1500, [20, 0.1])
    result = jaxmh.sample(KEY, log_density, np.zeros(1500), checkpoint=tmp_path)
    assert result.converged
    assert result.draws[..., 0].size <= 20_000
    assert_law(whiten(np.asarray(result.draws[:, -1]), np).ravel(), stats.norm())
    longer = result.draws.shape[1] + 10
    more = jaxmh.sample(KEY, log_density, np.zeros(1500), checkpoint=tmp_path, num_draws=longer)
    assert np.array_equal(more.transitions[:, :-10], result.transitions)
    assert np.array_equal(more.draws[:, -10:], jaxmh.run(result.chains, 10).draws)


@pytest.mark.slow
def test_a_full_spectrum_gets_a_dense_metric():
    log_density, _ = spiked(150, np.geomspace(0.03, 30, 150))
    result = jaxmh.sample(KEY, log_density, np.zeros(150), num_chains=16)
    assert result.converged
    assert "dense" in result.method


@pytest.mark.slow
def test_a_large_model_does_not_lose_a_narrow_mode_at_its_start():
    def log_density(x):
        narrow = np.log(0.9) + normal(x / 0.1) + len(x) * np.log(10)
        return jnp.logaddexp(narrow, np.log(0.1) + normal(x - 1))

    with pytest.warns(jaxmh.ConvergenceWarning):
        jaxmh.sample(KEY, log_density, np.zeros(200), num_chains=16, max_steps=1000)


def test_the_loop_evaluates_as_a_program_of_its_own_does():
    def log_density(x):
        wall = jnp.where(x[0] > -1, 0, -jnp.inf)
        return jnp.where(x[0] > 2, jnp.inf, jnp.log(x[1]) - 1e30 * x[0] ** 2 + wall)

    chains = jaxmh.start(KEY, log_density, np.ones((4, 2)), jaxmh.HMC())
    points = np.array([[0, 1], [1, 2], [3, 1], [-2, 1], [0, -1], [0.5, 0.5]], chains.space.dtype)
    given = chains.target, chains.kernel, points
    (own, _), (looped, _) = (
        evaluate_starts(*given, evaluator=x) for x in (None, through_loop(chains))
    )
    np.testing.assert_allclose(looped.log_density, own.log_density, 1e-6)
    np.testing.assert_allclose(looped.gradient[[0, 1, 5]], own.gradient[[0, 1, 5]], 1e-6)


def test_a_summary_of_thousands_of_entries_shows_the_small_variables():
    random = rng()
    draws = {
        name: random.standard_normal((4, 300, *shape))
        for name, shape in [("a", [1000]), ("b", [3]), ("c", []), ("d", [40, 25])]
    }
    draws["a"][0, :, 517] += 1
    lines = jaxmh.diagnose(draws).table().splitlines()
    assert len(lines) <= 20
    assert {"a[517]", "b[0]", "b[1]", "b[2]", "c", "(a:", "(d:"} <= {x.split()[0] for x in lines}


@pytest.fixture
def _each_look_at_the_clock_takes_a_second(monkeypatch):
    class Clock:
        now = None

        def monotonic(self):
            self.now = (self.now or time.monotonic()) + 1
            return self.now

    monkeypatch.setattr(deadline, "time", Clock())


@pytest.mark.usefixtures("_each_look_at_the_clock_takes_a_second")
@pytest.mark.parametrize("seconds", [0.5, 30])
def test_a_run_that_is_out_of_time_returns_what_it_has_and_can_go_on(seconds, tmp_path):
    options = {"num_chains": 16, "num_draws": 100_000, "min_ess": 2e5, "checkpoint": tmp_path}
    with pytest.warns(jaxmh.ConvergenceWarning, match="max_seconds ran out"):
        result = jaxmh.sample(KEY, normal, np.zeros(2), max_seconds=seconds, **options)
    count = result.draws.shape[1]
    assert 4 <= count < 1000
    assert result.problems[0].kind == "out of time"
    assert np.array_equal(jaxmh.load(tmp_path).draws, result.draws)


def test_time_that_suffices_changes_nothing():
    timed, plain = (jaxmh.sample(KEY, normal, np.zeros(2), max_seconds=x) for x in (1e6, None))
    assert np.array_equal(timed.draws, plain.draws)
    with pytest.raises(ValueError, match="max_seconds must be a positive"):
        jaxmh.sample(KEY, normal, np.zeros(2), max_seconds=0)


def test_a_long_call_in_a_script_says_what_it_is_doing(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_FIRST_LINE", 0)
    jaxmh.sample(KEY, normal, np.zeros(2), progress=False)
    assert capsys.readouterr().err == ""
    jaxmh.sample(KEY, normal, np.zeros(2))
    lines = capsys.readouterr().err.splitlines()
    assert 1 <= len(lines) < 10
    assert lines[0].startswith("jaxmh, after")
    assert "searching" in lines[0]
