"""`max_seconds` holds in every stage. The clock counts evaluations, so no test is timed."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from laws import KEY, assert_mean, normal, rng

import jaxmh
from jaxmh.auto import deadline, progress, sample
from jaxmh.engine import cost


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(seconds=0.0)
    clock.monotonic = lambda: clock.seconds
    for module in (deadline, progress, sample):
        monkeypatch.setattr(module, "time", clock)
    return clock


def create_target(clock, second_mode=0):
    """Each evaluation takes one second."""

    def log_density(x):
        clock.seconds += len(x)
        squares = [((x - centre) ** 2).sum(axis=1) for centre in (0, second_mode)]
        return np.logaddexp(-0.5 * squares[0], -0.5 * squares[1])

    return jaxmh.Callback(log_density, vectorized=True)


@pytest.mark.parametrize(
    ("max_seconds", "second_mode", "options"),
    [
        (5_000, 0, {}),  # ends in the search
        (60_000, 0, {}),  # in tuning
        (160_000, 0, {}),  # in the trial of the fitted move
        (50_000, 20, {}),  # while modes are joined
        (20_000, 0, {"search": False, "num_warmup": 10**9}),
        (20_000, 0, {"search": False, "num_warmup": 10, "thin": 10**6}),
        (20_000, 0, {"search": False, "num_warmup": 10, "statistics": True}),
        (20_000, 0, {"kernel": jaxmh.RandomWalk(), "tune": False, "num_warmup": 10**9}),
        (20_000, 0, {"kernel": jaxmh.RandomWalk(), "tune": False, "num_chains": 2}),
    ],
)
def test_the_deadline_holds_to_a_tenth(max_seconds, second_mode, options, clock, capsys):
    options = {"num_chains": 64, "min_ess": 1e6, "max_seconds": max_seconds} | options
    with pytest.warns(jaxmh.ConvergenceWarning, match="max_seconds ran out"):
        result = jaxmh.sample(KEY, create_target(clock, second_mode), np.zeros(2), **options)
    assert 0.6 * max_seconds < clock.seconds < 1.1 * max_seconds
    assert result.problems[0].kind == "out of time"
    assert result.diagnosis().shape[1] >= 4
    line_times = [float(line.split()[2]) for line in capsys.readouterr().err.splitlines()]
    assert np.diff([0, *line_times, clock.seconds]).max() < 0.25 * max_seconds


def test_a_search_that_the_deadline_ended_is_finished_by_the_next_call(clock, tmp_path):
    arguments = KEY, create_target(clock, second_mode=20), np.zeros(2)
    with pytest.warns(jaxmh.ConvergenceWarning, match="max_seconds ran out"):
        jaxmh.sample(*arguments, checkpoint=tmp_path, max_seconds=500, progress=False)
    result = jaxmh.sample(*arguments, checkpoint=tmp_path, progress=False)
    assert result.converged
    assert_mean((result.draws[..., 0] > 10).mean(axis=1), 0.5)


@pytest.mark.usefixtures("float32")
def test_precision_is_checked_although_the_deadline_ended_tuning(clock, tmp_path):
    def log_density(x):
        return 3 * jnp.log(x) - 0.8 * jnp.log1p(-x)

    options = {"constraints": jaxmh.interval(0, 1), "checkpoint": tmp_path, "search": False}
    arguments = KEY, log_density, 0.5, jaxmh.RandomWalk(8.0)
    clock.monotonic = iter(range(10**9)).__next__
    with pytest.warns(jaxmh.ConvergenceWarning, match="max_seconds ran out"):
        jaxmh.sample(*arguments, **options, max_seconds=1, progress=False)
    with pytest.raises(FloatingPointError, match="float64"):
        jaxmh.sample(*arguments, **options, progress=False)


def test_an_expensive_density_is_sampled_with_few_steps():
    data = rng().standard_normal((cost._EXPENSIVE // 4, 2)).astype(jnp.result_type(float))
    result = jaxmh.sample(KEY, lambda mean: normal(data - mean), np.ones(2))
    assert result.converged
    assert result.chains.num_chains * result.chains.num_steps < 10_000
    standardized = (result.draws - data.mean(axis=0)) * len(data) ** 0.5
    assert_mean(standardized.mean(axis=1), 0)
    assert_mean((standardized**2).mean(axis=1), 1)


@pytest.mark.slow
def test_an_expensive_density_that_is_far_from_normal_is_still_right(monkeypatch):
    def log_density(x):  # a curved ridge, with E x[1] = 1/2
        return normal(x[0]) + normal((x[1] - 0.5 * x[0] ** 2) / 0.5)

    monkeypatch.setattr(cost, "_EXPENSIVE", 0)
    result = jaxmh.sample(KEY, log_density, np.zeros(2))
    assert result.converged
    assert_mean(result.draws.mean(axis=1), [0, 0.5])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_an_expensive_density_keeps_a_slab_in_one_coordinate(seed, monkeypatch):
    def log_density(x):
        return normal(x[0] / 0.01) + jnp.logaddexp(normal(x[1]), normal(x[1] / 300) - 8)

    monkeypatch.setattr(cost, "_EXPENSIVE", 0)
    result = jaxmh.sample(jax.random.key(seed), log_density, np.zeros(2))
    slab_weight = 1 / (1 + np.exp(8) / 300)
    assert result.converged
    assert_mean((abs(result.draws[..., 1]) > 6).mean(axis=1), 0.984 * slab_weight)
