"""A fault of the log density far from the mass is rejected. One beside the mass is reported."""

import math
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats
from laws import KEY, assert_mean, normal, rng
from scipy import stats as scipy_stats

import jaxmh
from jaxmh.base.xla import CALLBACK_ERRORS

WALK = jaxmh.RandomWalk()


def get_overflow_point():
    return math.log(jnp.finfo(jnp.result_type(float)).max)


def sample_unconverged(kind, *arguments, **options):
    with pytest.warns(jaxmh.ConvergenceWarning) as caught:
        result = jaxmh.sample(KEY, *arguments, **options)
    assert kind in [problem.kind for problem in result.problems]
    return result, str(caught[0].message)


# Each is the log of a factor that is 1 for large x, and fails near `get_overflow_point()`.
OVERFLOWING_TERMS = {
    "inf / inf": lambda x: jnp.log(jnp.exp(x) / (1 + jnp.exp(x))),
    "-inf": lambda x: x - jnp.log(1 + jnp.exp(x)),
    "underflow": lambda x: x + jnp.log(jnp.exp(-x)),
    "0 / 0": lambda x: normal(100 * (jnp.exp(-x) / (jnp.exp(-x) + 1e-3 * jnp.exp(-x)) - 1)),
    "in a scan": lambda x: jax.lax.scan(
        lambda total, _: (total + x - jnp.log1p(jnp.exp(x)), None), 0 * x, length=2
    )[0],
}


@pytest.mark.parametrize("term", OVERFLOWING_TERMS)
def test_overflow_beside_the_mass_fails_the_verdict(term):
    centre = get_overflow_point() - 10

    def log_density(x):
        return normal((x - centre) / 10) + OVERFLOWING_TERMS[term](x)

    _, message = sample_unconverged("overflow", log_density, centre, WALK, search=False)
    assert "logaddexp" in message


@pytest.mark.slow
@pytest.mark.parametrize(("size", "options"), [(1, {}), (1, {"num_chains": 2}), (300, {})])
def test_overflow_is_found_with_the_default_kernel(size, options):
    centre = get_overflow_point() - 10

    def log_density(x):
        return normal((x[0] - centre) / 10) + normal(x[1:]) + OVERFLOWING_TERMS["inf / inf"](x[0])

    sample_unconverged("overflow", log_density, np.r_[centre, np.zeros(size - 1)], **options)


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("log_complement", [lambda p: jnp.log(1 - p), lambda p: jnp.log1p(-p)])
def test_a_probability_that_rounds_to_one_fails_the_verdict(log_complement):
    def log_density(x):
        probability, outcome = jax.nn.sigmoid(x), np.float32(1)
        likelihood = outcome * jnp.log(probability) + (1 - outcome) * log_complement(probability)
        return normal((x - 14) / 3) + likelihood

    sample_unconverged("overflow", log_density, 12.0, WALK, search=False)


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("half_dose", [1e-9, 1e9])
def test_a_ratio_that_is_wrong_before_it_is_nan_fails_the_verdict(half_dose):
    ratios = np.geomspace(0.3, 3, 30)
    doses = (half_dose * ratios).astype(np.float32)
    responses = (ratios**4 / (1 + ratios**4)).astype(np.float32)

    def log_density(power):
        return normal((doses**power / (doses**power + half_dose**power) - responses) / 0.08)

    sample_unconverged("overflow", log_density, 3.0, WALK, search=False)


@pytest.mark.usefixtures("float32")
def test_overflow_in_a_count_fails_the_verdict():
    def log_density(count):
        real = count.astype(float)
        return real * math.log(30) - jnp.log(jnp.exp(special.gammaln(real + 1)))

    sample_unconverged("overflow", log_density, 20, jaxmh.IntegerWalk())


def test_overflow_in_a_callback_fails_the_verdict():
    def log_density(x):
        return -0.5 * ((x - 700) / 10) ** 2 + np.log(np.exp(x) / (1 + np.exp(x)))

    target = jaxmh.Callback(log_density, vectorized=True)
    sample_unconverged("overflow", target, 690.0, WALK, num_chains=64)


# Each has a real edge at 0, or overflows only where there is no mass. With the mean of x.
SOUND_TARGETS = {
    "unguarded log": (lambda x: jnp.log(x) - x, 2),
    "unguarded log, finite at the edge": (lambda x: 0 * jnp.log(x) - x, 1),
    "log of an indicator": (lambda x: jnp.log(1 - (x < 0).astype(x.dtype)) - x, 1),
    "explicit -inf": (lambda x: jnp.where(x > 0, -jnp.log(1 + jnp.exp(x)) * 0 - x, -jnp.inf), 1),
    "clipped": (lambda x: 0.2 * jnp.log(1 - jnp.clip(abs(x - 1), 0, 1)), 1),
    "negligible tail": (lambda x: jnp.log(jnp.exp(-0.5 * (x - 1) ** 2)), 1),
}


@pytest.mark.parametrize("name", SOUND_TARGETS)
def test_an_edge_of_the_model_passes_the_verdict(name):
    log_density, mean = SOUND_TARGETS[name]
    result = jaxmh.sample(KEY, log_density, 1.0, WALK, search=False)
    assert result.converged
    assert_mean(result.draws.mean(axis=1), mean)


@pytest.mark.parametrize("options", [{}, {"kernel": jaxmh.RandomWalk(30.0), "search": False}])
def test_an_infinity_far_from_the_mass_is_rejected(options):
    def log_density(x):
        return jnp.where(abs(x) > 9, jnp.inf, normal(x))

    result = jaxmh.sample(KEY, log_density, 0.0, **options)
    assert result.converged
    assert_mean((result.draws**2).mean(axis=1), 1)


def test_an_infinity_beside_the_mass_is_an_error_that_shows_the_position():
    def log_density(position):
        return jnp.where(position["rate"] > 30, jnp.inf, -position["rate"] / 10)

    with pytest.raises(FloatingPointError, match=r"\+inf .* is at rate = \d"):
        jaxmh.sample(KEY, log_density, {"rate": 1.0}, WALK, constraints={"rate": jaxmh.positive})


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_normaliser_that_vanishes_far_away_does_not_end_the_run(seed):
    data = scipy_stats.truncnorm.rvs(-0.8, 2.2, loc=0.8, size=60, random_state=rng())

    def log_density(mean):
        normaliser = stats.norm.cdf(3 - mean) - stats.norm.cdf(-mean)
        return stats.norm.logpdf(data, mean).sum() - 60 * jnp.log(normaliser) + normal(mean / 10)

    grid = np.linspace(-2, 3, 2001)
    log_weights = scipy_stats.truncnorm.logpdf(data[:, None], -grid, 3 - grid, loc=grid).sum(axis=0)
    expected = np.average(grid, weights=np.exp(log_weights - grid**2 / 200))
    result = jaxmh.sample(jax.random.key(seed), log_density, 1.0)
    assert result.converged
    assert_mean(result.draws.mean(axis=1), expected)


@pytest.mark.parametrize("failure", [ValueError, SystemExit])
def test_a_callback_may_raise_far_from_the_mass(failure):
    def log_density(x):
        if (abs(x) > 20).any():
            raise failure
        return -0.5 * x**2

    result = jaxmh.sample(KEY, jaxmh.Callback(log_density, vectorized=True), 0.0)
    assert result.converged
    assert_mean((result.draws**2).mean(axis=1), 1)


def test_a_callback_may_raise_where_untuned_steps_go():
    def log_density(x):
        return -0.5 * x**2 if abs(x) < 30 else sys.exit()

    options = {"num_chains": 32, "search": False}
    result = jaxmh.sample(KEY, jaxmh.Callback(log_density), 0.0, jaxmh.RandomWalk(100), **options)
    assert_mean((result.draws**2).mean(axis=1), 1)


def test_a_callback_that_raises_beside_the_mass_ends_the_run():
    def log_density(x):
        if (x > 2).any():
            raise LookupError
        return -0.5 * x**2

    with pytest.raises(CALLBACK_ERRORS, match="LookupError"):
        jaxmh.sample(KEY, jaxmh.Callback(log_density, vectorized=True), 0.0, WALK, num_chains=16)


def test_an_exception_that_no_position_causes_is_not_hidden_by_warm_up():
    calls = []

    def log_density(x):
        calls.append(None)
        return -(x**2) + 0 / (len(calls) != 100)

    with pytest.raises(CALLBACK_ERRORS, match="ZeroDivisionError"):
        jaxmh.sample(KEY, jaxmh.Callback(log_density, vectorized=True), 0.0, WALK, search=False)


@pytest.mark.parametrize("sd", [1e-3, 50])
def test_a_callback_with_positions_is_evaluated_only_near_the_mass(sd):
    distances = []

    def log_density(x):
        standardized = (x - 7) / sd
        distances.append(abs(standardized).max())
        return -0.5 * (standardized**2).sum(axis=1)

    positions = 7 + 0.01 * sd * rng().standard_normal((32, 3))
    result = jaxmh.sample(KEY, jaxmh.Callback(log_density, vectorized=True), positions=positions)
    assert result.converged
    assert max(distances) < 25
    assert_mean((((result.draws - 7) / sd) ** 2).mean(axis=(1, 2)), 1)


def test_a_callback_with_positions_in_two_modes_weighs_them():
    def log_density(x):
        return np.logaddexp(np.log(0.2) - 0.5 * x**2, np.log(0.8) - 0.5 * (x - 40) ** 2)

    positions = np.repeat([0, 40], 16) + 0.1 * rng().standard_normal(32)
    result = jaxmh.sample(KEY, jaxmh.Callback(log_density, vectorized=True), positions=positions)
    assert result.converged
    assert_mean((result.draws > 20).mean(axis=1), 0.8)


@pytest.mark.parametrize("vectorized", [False, True])
def test_the_evidence_of_a_callback_that_raises_outside_its_support(vectorized):
    def log_density(x):
        if np.any(x <= 0):
            raise ValueError("x must be positive")
        return 3 * np.log(x) - x - math.lgamma(4)

    positions = rng().gamma(4, size=64)
    target = jaxmh.Callback(log_density, vectorized=vectorized)
    kernel = jaxmh.Symmetric(lambda key, x: abs(x + 3 * jax.random.normal(key)))
    evidence = jaxmh.log_evidence(KEY, jaxmh.start(KEY, target, positions, kernel))
    assert abs(evidence.value) < 4 * evidence.error < 0.02


@pytest.mark.parametrize("noise_sd", [0.05, 1])
def test_a_callback_that_draws_random_numbers_is_pointed_to_noisy(noise_sd):
    random = rng()
    target = jaxmh.Callback(lambda x: -0.5 * x**2 + noise_sd * random.normal())
    with pytest.raises(ValueError, match=r"jaxmh\.Noisy"):
        jaxmh.sample(KEY, target, 0.0)


def create_absorbing_density(scale_mean):
    """The second term is -1 for large n, but float32 rounds 1 + 1 / n to 1 and makes it 0."""

    def log_density(log_n):
        n = jnp.exp(log_n)
        return normal(log_n - scale_mean) - 1000 * n * jnp.log(1 + 1 / n) + 1000 * n / (n + 0.5)

    return log_density


@pytest.mark.usefixtures("float32")
def test_a_mode_that_rounding_makes_is_not_sampled():
    grid = np.linspace(-3, 10, 5001)
    n = np.exp(grid)
    log_weights = -0.5 * (grid - 1) ** 2 - 1000 * n * np.log1p(1 / n) + 1000 * n / (n + 0.5)
    result = jaxmh.sample(KEY, create_absorbing_density(1), 1.0)
    assert result.converged
    assert_mean(result.draws.mean(axis=1), np.average(grid, weights=np.exp(log_weights)))


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("scale_mean", [9, 25])
def test_rounding_error_within_the_mass_is_an_error_that_names_float64(scale_mean):
    with pytest.raises(FloatingPointError, match="float64"):
        jaxmh.sample(KEY, create_absorbing_density(scale_mean), float(scale_mean))


@pytest.mark.usefixtures("float32")
def test_mass_within_rounding_of_a_bound_is_an_error_that_names_float64():
    def log_density(x):
        return stats.beta.logpdf(x, 4, 0.2)

    with pytest.raises(FloatingPointError, match="float64"):
        jaxmh.sample(KEY, log_density, 0.5, constraints=jaxmh.interval(0, 1))


@pytest.mark.slow
def test_a_separated_regression_gets_the_advice_to_add_a_prior():
    predictor = np.linspace(-2, 2, 20)

    def log_density(position):
        logits = position["intercept"] + position["slope"] * predictor
        return jax.nn.log_sigmoid(np.sign(predictor) * logits).sum() + normal(position["nuisance"])

    start = {"intercept": 0.0, "slope": 0.0, "nuisance": 0.0}
    result, message = sample_unconverged("improper", log_density, start)
    assert "slope" in result.problems[0].parameters
    assert "nuisance" not in result.problems[0].parameters
    assert "prior" in message
    assert "non-centred" not in message


@pytest.mark.usefixtures("float32")
def test_rounding_noise_that_moves_no_mass_is_accepted():
    counts = rng().poisson(8000, 200).astype(np.float32)

    def log_density(rate):
        return stats.poisson.logpmf(counts, rate).sum()

    result = jaxmh.sample(KEY, log_density, 8000.0, constraints=jaxmh.positive)
    assert result.converged
    assert abs(result.draws.mean() - counts.mean()) < 0.1 * (8000 / 200) ** 0.5


def test_an_infinity_far_from_the_mass_is_rejected_beside_labels():
    def log_density(position):
        return jnp.where(abs(position["x"]) > 9, jnp.inf, normal(position["x"]))

    labels = jaxmh.Block("label", jaxmh.SingleSite(3))
    kernel = jaxmh.Cycle(labels, jaxmh.Block("x", jaxmh.RandomWalk(30.0)))
    result = jaxmh.sample(KEY, log_density, {"label": 0, "x": 0.0}, kernel)
    assert_mean((result.draws["x"] ** 2).mean(axis=1), 1)


def test_a_checkpoint_is_refused_if_the_support_of_a_callback_has_grown(tmp_path):
    def sample_below(bound):
        target = jaxmh.Callback(lambda x: np.where(x < bound, -(x**2), -np.inf), vectorized=True)
        return jaxmh.sample(KEY, target, None, WALK, positions=positions, checkpoint=tmp_path)

    positions = -rng().random(32)
    np.testing.assert_array_equal(sample_below(0).draws, sample_below(0).draws)
    with pytest.raises(ValueError, match="support"):
        sample_below(3)


def test_a_saved_verdict_is_checked_for_overflow_again(tmp_path, monkeypatch):
    centre = get_overflow_point() - 10

    def log_density(x):
        return normal((x - centre) / 10) + OVERFLOWING_TERMS["inf / inf"](x)

    options = {"search": False, "checkpoint": tmp_path}
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("jaxmh.auto.judging.find_range_problems", lambda *_: [])
        assert jaxmh.sample(KEY, log_density, centre, WALK, **options).converged
    sample_unconverged("overflow", log_density, centre, WALK, **options)
