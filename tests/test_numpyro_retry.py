"""The non-centred retry of `sample_numpyro`: its answers and its limits."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from laws import KEY, assert_mean
from numpyro import handlers
from scipy import stats

import jaxmh
from jaxmh.interop.numpyro import sample as sampling
from jaxmh.interop.numpyro.decentring import NonCentredPosterior
from jaxmh.interop.numpyro.families import LocationScale

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
FEW_STEPS = {"num_warmup": 0, "search": False, "num_chains": 8}


@pytest.fixture(autouse=True)
def _use_standard_promotion():
    with jax.numpy_dtype_promotion("standard"):
        yield


def schools_with_sample_shape():
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    theta = numpyro.sample("theta", dist.Normal(mu, tau), sample_shape=(8,))
    numpyro.sample("y", dist.Normal(theta, ERRORS), obs=EFFECTS)


def schools_with_scale():
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfNormal(5))
    with numpyro.plate("school", 8):
        with handlers.scale(scale=0.9):
            theta = numpyro.sample("theta", dist.Normal(mu, tau))
        numpyro.sample("y", dist.Normal(theta, ERRORS), obs=EFFECTS)


def funnel_with_scale():
    v = numpyro.sample("v", dist.Normal(0, 3))
    with numpyro.plate("row", 3), handlers.scale(scale=2.0):
        numpyro.sample("theta", dist.Normal(0, jnp.exp(v / 2)))


def integrate_mean_tau(prior, weight):
    """N(mu, tau²) to the power `weight` is N(mu, tau² / weight) times tau ** (1 - weight)."""
    tau = np.geomspace(1e-4, 1e3, 400)[:, None]
    mu = np.linspace(-30, 40, 200)
    deviations = np.sqrt(tau[..., None] ** 2 / weight + ERRORS**2)
    likelihood = stats.norm.pdf(EFFECTS, mu[:, None], deviations).prod(axis=-1)
    density = likelihood * stats.norm.pdf(mu, 0, 5) * prior.pdf(tau) * tau ** (8 * (1 - weight))
    return np.sum(density * tau**2) / np.sum(density * tau)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "name", "expected_mean", "size"),
    [
        (schools_with_sample_shape, "tau", integrate_mean_tau(stats.halfcauchy(0, 5), 1), 8),
        (schools_with_scale, "tau", integrate_mean_tau(stats.halfnorm(0, 5), 0.9), 8),
        (funnel_with_scale, "v", -13.5, 3),
    ],
    ids=["sample_shape", "scale", "funnel"],
)
def test_the_retry_samples_the_model_as_written(model, name, expected_mean, size, monkeypatch):
    def sample_with_failing_centred_form(key, posterior, **options):
        if not isinstance(posterior, NonCentredPosterior):  # spares the time of a full failure
            return sample_without_moving(key, posterior, **options)
        return jaxmh.sample(key, posterior, **options)

    monkeypatch.setattr(sampling, "sample", sample_with_failing_centred_form)
    result = jaxmh.sample_numpyro(KEY, model, num_chains=64, search=False)
    assert result.converged
    assert result.method.endswith("with theta non-centred")
    assert result.draws["theta"].shape[2:] == (size,)
    assert_mean(result.draws[name].mean(axis=1), expected_mean)


def sample_without_moving(key, posterior, position, **options):
    """A quick run that fails its checks."""
    kernel = jaxmh.RandomWalk(1e-4)
    return jaxmh.sample(key, posterior, position, kernel, num_draws=8, **FEW_STEPS)


@pytest.fixture
def attempts(monkeypatch):
    """The form and options of each call of `sample`.

    Each fails its checks and takes 4 s on a simulated clock. Finding the starts takes 1 s.
    """
    calls = []
    clock = types.SimpleNamespace(now=0.0)
    find_start = sampling.find_start

    def find_start_slowly(*arguments):
        clock.now += 1
        return find_start(*arguments)

    def record_attempt(key, posterior, **options):
        calls.append(options | {"non_centred": isinstance(posterior, NonCentredPosterior)})
        clock.now += 4
        return sample_without_moving(key, posterior, **options)

    monkeypatch.setattr(sampling, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(sampling, "find_start", find_start_slowly)
    monkeypatch.setattr(sampling, "sample", record_attempt)
    return calls


def sample_failing_funnel(**options):
    with pytest.warns(jaxmh.ConvergenceWarning):
        return jaxmh.sample_numpyro(KEY, funnel_with_scale, **options)


@pytest.mark.parametrize(
    ("max_seconds", "expected_limits"), [(20, [19, 15, 11]), (8, [7, 3]), (4, [3])]
)
def test_max_seconds_is_one_deadline(attempts, max_seconds, expected_limits):
    result = sample_failing_funnel(max_seconds=max_seconds)
    assert [attempt["max_seconds"] for attempt in attempts] == expected_limits
    timed_out = any(problem.kind == "out of time" for problem in result.problems)
    assert timed_out == (len(expected_limits) < 3)


@pytest.mark.parametrize(
    ("options", "expected_budgets"),
    [
        ({"max_steps": 5001}, [2500, 2500]),
        ({"max_steps": 1500}, [1500]),
        ({"max_steps": 1500, "num_draws": 100}, [750, 750]),
        ({"max_steps": 1500, "num_draws": 100, "thin": 10}, [1500]),
    ],
)
def test_max_steps_covers_both_forms(attempts, options, expected_budgets):
    sample_failing_funnel(**options)
    assert [attempt["max_steps"] for attempt in attempts] == expected_budgets


def test_a_change_of_variables_that_fails_verification_is_not_used(attempts, monkeypatch):
    monkeypatch.setattr(LocationScale, "compute_log_jacobian", lambda self, z: jnp.zeros_like(z))
    result = sample_failing_funnel()
    assert [attempt["non_centred"] for attempt in attempts] == [False, False]
    assert attempts[-1].get("max_steps") is None
    assert "non-centred" not in result.method


def test_nothing_is_verified_without_a_retry(monkeypatch, compilations):
    def sample_successfully(*arguments, **options):
        return sample_without_moving(*arguments, **options).replace(problems=())

    monkeypatch.setattr(sampling, "sample", sample_successfully)
    monkeypatch.setattr(sampling, "create_non_centred", None)
    jaxmh.sample_numpyro(KEY, funnel_with_scale, kernel=jaxmh.RandomWalk(1.0))  # has no retry
    compilations.clear()
    assert jaxmh.sample_numpyro(KEY, funnel_with_scale).converged
    assert compilations == []
