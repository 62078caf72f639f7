"""Every option is either obeyed or refused."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from laws import KEY, assert_same, normal

import jaxmh
from jaxmh.auto import searching
from jaxmh.base.arguments import parse_flag

WALK = jaxmh.RandomWalk(1.0)


def sample_normal(kernel=WALK, **options):
    options = {"num_chains": 32, "num_warmup": 0} | options
    with warnings.catch_warnings(action="ignore", category=jaxmh.ConvergenceWarning):
        return jaxmh.sample(KEY, normal, np.zeros(2), kernel, **options)


def start_chains(kernel=WALK):
    return jaxmh.start(KEY, normal, np.zeros((32, 2)), kernel)


@pytest.mark.parametrize(
    "options",
    [
        {"max_steps": 100},
        {"max_steps": 1},
        {"max_steps": 100, "thin": 7},
        {"max_steps": 100, "num_draws": 10},
        {"max_steps": 100, "min_ess": 1e6},
        {"max_steps": 1500, "min_ess": 1e6},
        {"max_steps": 100, "statistics": True},
    ],
    ids=str,
)
def test_max_steps_limits_the_steps_after_warmup(options):
    assert 0 < sample_normal(**options).chains.num_steps <= options["max_steps"]


@pytest.mark.parametrize(
    "options", [{"num_draws": 101}, {"thin": 101}, {"num_draws": 11, "thin": 10}], ids=str
)
def test_options_that_contradict_max_steps_are_refused(options):
    with pytest.raises(ValueError, match=r"needs 1\d\d steps after warm-up, but max_steps=100"):
        sample_normal(max_steps=100, **options)


def test_max_steps_limits_a_resumed_run(tmp_path):
    options = {"checkpoint": tmp_path, "min_ess": 1e6, "thin": 2}
    first = sample_normal(max_steps=800, **options)
    extended = sample_normal(max_steps=1200, **options)
    assert 800 < extended.chains.num_steps <= 1200
    truncated = sample_normal(max_steps=100, **options)
    assert_same(truncated.draws, extended.draws[:, :50])
    assert_same(sample_normal(max_steps=800, **options).draws, first.draws)


def test_max_steps_counts_the_discarded_attempts_of_a_resumed_run(tmp_path):
    options = {"checkpoint": tmp_path, "max_steps": 4000}
    first = sample_normal(num_draws=50, **options)
    assert first.thin > 1
    with pytest.raises(ValueError, match=f"has thin={first.thin}.*max_steps=4000"):
        sample_normal(num_draws=4000 // first.thin, **options)


@pytest.mark.parametrize("name", ["thin", "num_draws", "num_warmup", "num_chains"])
def test_sample_refuses_a_count_above_the_limit(name):
    with pytest.raises(ValueError, match=f"{name} must be at most 2147483647"):
        sample_normal(statistics=True, **{name: 10**10})


@pytest.mark.parametrize(
    "call",
    [
        lambda chains: jaxmh.run(chains, 1, 10**10),
        lambda chains: jaxmh.run(chains, 10**10, statistics=True),
        lambda chains: jaxmh.iterate(chains, 1, 10**10),
        lambda chains: jaxmh.iterate(chains, piece=10**10),
        lambda chains: jaxmh.warmup(chains, 10**10),
        lambda chains: jaxmh.anneal(chains, [1.0, 2.0], 10**10),
    ],
)
def test_lower_level_calls_refuse_a_count_above_the_limit(call):
    with pytest.raises(ValueError, match="at most 2147483647 steps"):
        call(start_chains())


@pytest.mark.parametrize("convert", [bool, int, np.bool_, np.int8, np.array, jnp.array])
@pytest.mark.parametrize("expected", [False, True])
def test_booleans_of_any_library_are_flags(convert, expected):
    assert parse_flag(convert(expected), "flag") is expected


@pytest.mark.parametrize("value", ["no", "", None, 2, 10**30, 0.5, [True], np.ones(2, bool)])
def test_other_values_are_not_flags(value):
    with pytest.raises(TypeError, match="flag must be True or False"):
        parse_flag(value, "flag")


@pytest.mark.parametrize("value", [np.False_, 0, jnp.array(False)], ids=repr)
def test_a_false_search_flag_disables_the_search(value, monkeypatch):
    monkeypatch.setattr(searching, "search_modes", lambda *_, **__: pytest.fail("searched"))
    assert sample_normal(num_warmup=20, max_steps=100, search=value).modes is None


FLAG_CALLS = {
    "tune": lambda value: sample_normal(tune=value),
    "search": lambda value: sample_normal(search=value),
    "check": lambda value: sample_normal(check=value),
    "progress": lambda value: sample_normal(progress=value),
    "statistics": lambda value: sample_normal(statistics=value),
    "dense": lambda value: jaxmh.warmup(start_chains(), dense=value),
    "covariance": lambda value: jaxmh.Statistics(covariance=value),
    "vectorized": lambda value: jaxmh.Callback(normal, vectorized=value),
    "shared": lambda value: jaxmh.Mixture(WALK, WALK, shared=value),
    "takes_beta": lambda value: jaxmh.Gibbs(normal, takes_beta=value),
    "gradient": lambda value: jaxmh.Traits(gradient=value),
}


@pytest.mark.parametrize("name", FLAG_CALLS)
def test_a_string_is_refused_as_a_flag(name):
    with pytest.raises(TypeError, match=f"{name} must be True or .*'no'"):
        FLAG_CALLS[name]("no")


def test_statistics_accepts_a_numpy_boolean():
    assert sample_normal(statistics=np.True_, max_steps=100).statistics.count == 3200
    assert sample_normal(statistics=np.False_, max_steps=100).statistics is None


@pytest.mark.parametrize("name", ["scael", "cholesky", "traits", "bind"])
def test_replace_refuses_a_name_that_is_not_a_field(name):
    with pytest.raises(TypeError, match=f"RandomWalk has no field '{name}'.*increment, metric"):
        WALK.replace(**{name: 2})


def draw_step(key, x, scale):
    return x + scale


@pytest.mark.parametrize(
    ("kernel", "field", "value"),
    [
        (WALK, "scale", -1),
        (WALK, "scale", np.float32("nan")),
        (WALK, "increment", "cauchy"),
        (WALK, "df", 0),
        (jaxmh.HMC(), "num_steps", -3),
        (jaxmh.DifferentialEvolution(group_size=32), "scale", 0.0),
        (jaxmh.IntegerWalk(), "scale", 0),
        (jaxmh.GraphWalk([(0, 1)]), "lazy", 1.0),
        (jaxmh.Symmetric(draw_step, scale=1), "scale", -1.0),
        (jaxmh.Mixture(WALK, WALK), "weights", np.float32([1, 3])),
        (jaxmh.ParallelTempering(WALK, [1, 0.5]), "betas", np.float32([0.5, 0.1])),
    ],
)
def test_an_invalid_value_from_replace_is_refused_at_the_start(kernel, field, value):
    with pytest.raises(ValueError, match=field):
        start_chains(kernel.replace(**{field: value}))


def test_a_valid_value_from_replace_is_used():
    replaced = jaxmh.run(start_chains(WALK.replace(scale=2)), 10)
    constructed = jaxmh.run(start_chains(jaxmh.RandomWalk(2)), 10)
    assert_same(replaced.draws, constructed.draws)
