import dataclasses
import math
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from laws import KEY, assert_mean, assert_same, rng, run
from scipy import stats

import jaxmh
from jaxmh.auto.sizes import default_chains
from jaxmh.base.xla import CALLBACK_ERRORS

WALK = jaxmh.RandomWalk()


def test_a_scipy_density_at_the_defaults():
    target = jaxmh.Callback(lambda p: stats.gamma.logpdf(p["x"], 3).sum(axis=1), vectorized=True)
    result = jaxmh.sample(KEY, target, {"x": [1.0, 1.0]})
    assert_mean(result.draws["x"].mean(axis=1), 3)
    assert "lp" not in result.to_arviz()["sample_stats"]


@pytest.mark.slow
def test_a_term_inside_a_jax_density():
    likelihood = jaxmh.Callback(lambda x: -0.5 * (x - 2) ** 2, vectorized=True)
    assert_mean(jaxmh.sample(KEY, lambda x: likelihood(x) - x**2 / 2, 0.0).draws.mean(axis=1), 1)


@pytest.mark.parametrize(
    "kernel", [WALK, jaxmh.ParallelTempering(WALK), jaxmh.DifferentialEvolution(group_size=4)]
)
def test_one_call_for_all_chains_gives_what_one_for_each_does(kernel):
    seen = []

    def function(x):
        seen.append(x)
        return -0.5 * (x**2).sum(axis=-1)

    starts = np.arange(24).reshape(8, 3) / 10
    together = run(jaxmh.Callback(function, vectorized=True), starts, kernel, 10)
    # A compiled run cannot skip its last look for rounding.
    besides = 1 if together.backend.name == "threads" else 2
    halves = 2 if isinstance(kernel, jaxmh.DifferentialEvolution) else 1
    assert len(seen) == besides + 10 * halves
    assert {(type(x), x.dtype.name, x.ndim) for x in seen} == {(np.ndarray, "float64", 2)}
    assert_same(run(jaxmh.Callback(function), starts, kernel, 10).draws, together.draws)


def test_python_gets_no_more_chains_for_being_called_from_an_accelerator():
    python, traced = (jaxmh.start(KEY, f, [0.0], WALK) for f in (jaxmh.Callback(np.cos), jnp.cos))
    for chains, more in ((python, False), (traced, True)):
        cpu, gpu = (default_chains(chains.target, chains.kernel, x) for x in ("cpu", "gpu"))
        assert (gpu > cpu) == more


def test_one_chain_and_integers():
    target = jaxmh.Callback(lambda k: np.log([1, 3])[k], vectorized=True)
    state = jaxmh.init(target, 0, jaxmh.SingleSite())
    assert jax.jit(target)(1) == pytest.approx(np.log(3))
    assert jaxmh.mh_step(KEY, state, target, jaxmh.SingleSite())[1].accept_prob == 1


@pytest.mark.parametrize(
    ("target", "kernel", "message"),
    [
        (jaxmh.Callback(np.sum, vectorized=True), WALK, "one real number for each position"),
        (jaxmh.Callback(np.square), WALK, r"float64\[3, 2\]"),
        (jaxmh.Callback(lambda x: None), WALK, "gave object"),
        (jaxmh.Callback(lambda x: {}["missing"]), WALK, "KeyError: 'missing'"),
        (jaxmh.Callback(np.sum), jaxmh.HMC(), "no gradient"),
        (lambda x: stats.norm.logpdf(x).sum(), WALK, "jaxmh.Callback"),
        (lambda x: 0.0 if x[0] > 0 else -jnp.inf, WALK, "jaxmh.Callback"),
    ],
)
def test_mistakes_are_named(target, kernel, message):
    with pytest.raises(Exception, match=message):
        run(target, np.ones((3, 2)), kernel)


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_inside_the_function_loses_no_finished_draws():
    calls = []

    def function(x):
        calls.append(None)
        if len(calls) == 500:
            signal.raise_signal(signal.SIGINT)
        return -(x**2)

    target = jaxmh.Callback(function, vectorized=True)
    with pytest.warns(jaxmh.ConvergenceWarning, match="interrupted after"):
        result = jaxmh.sample(KEY, target, 0.0, WALK, num_warmup=0, num_draws=5000)
    assert 300 < result.draws.shape[1] < 700


@dataclasses.dataclass
class Likelihood:
    y: np.ndarray

    def __call__(self, x):
        return -0.5 * np.sum((self.y - x) ** 2)


def test_objects_that_hold_data_are_told_apart():
    for y in (np.zeros(2), np.ones(2)):
        assert jaxmh.init(jaxmh.Callback(Likelihood(y)), 0.0, WALK).log_density == -y[0]


def test_the_function_is_never_called_on_a_constraints_bound():
    target = jaxmh.Callback(lambda p: math.log(p) + math.log(1 - p))
    chains = jaxmh.start(
        KEY, target, [0.5], jaxmh.RandomWalk(500), constraints=jaxmh.interval(0, 1)
    )
    assert 0 < jaxmh.run(chains, 50).draws.max() < 1


@pytest.mark.slow
def test_a_numpy_simulator_is_seeded_by_the_key():
    def estimate(words, x):
        return -0.5 * x**2 + np.log(np.random.default_rng(words).exponential())

    starts = rng().normal(size=200)
    draws = run(jaxmh.Noisy(jaxmh.Callback(estimate)), starts, WALK, 100).draws
    assert_mean(np.mean(draws[:, 50:] ** 2, axis=1), 1)


def test_an_exception_in_the_function_saves_the_checkpoint(tmp_path):
    calls = []

    def function(x):
        calls.append(None)
        return -(x**2) + 0 / (len(calls) != 500)

    target = jaxmh.Callback(function, vectorized=True)
    with pytest.raises(CALLBACK_ERRORS, match="ZeroDivisionError"):
        jaxmh.sample(KEY, target, 0.0, WALK, num_warmup=0, checkpoint=tmp_path)
    assert jaxmh.load(tmp_path).draws.shape[1] > 300
