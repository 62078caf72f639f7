"""Results and running statistics that come out of `jax.vmap`."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmh

# Equal sizes let a wrong axis broadcast without an error.
BATCH_SIZE = CHAIN_COUNT = DIMENSION = 4
PROPERTIES = ("count", "mean", "variance", "covariance", "histogram", "rhat", "mcse", "ess")


def select_run(batch, index):
    return jax.tree.map(operator.itemgetter(index), batch)


@pytest.fixture(scope="module")
def batches():
    """A batch of results with draws, and one with statistics. Run i has mean i + 5."""

    def run_model(key, mean):
        def log_density(x):
            return -0.5 * jnp.sum((x - mean) ** 2)

        starts = jnp.full((CHAIN_COUNT, DIMENSION), mean)
        kernel = jaxmh.RandomWalk(0.2)
        chains = jaxmh.start(key, log_density, starts, kernel, constraints=jaxmh.positive)
        statistics = jaxmh.Statistics(covariance=True, bins=np.linspace(0, 12, 4))
        return jaxmh.run(chains, 400), jaxmh.run(chains, 400, statistics=statistics)

    keys = jax.random.split(jax.random.key(0), BATCH_SIZE)
    return jax.jit(jax.vmap(run_model))(keys, jnp.arange(5.0, 5 + BATCH_SIZE))


@pytest.mark.parametrize("method", ["summary", "diagnosis", "to_arviz"])
def test_a_batch_says_how_to_select_one_run(batches, method):
    for batch in batches:
        with pytest.raises(ValueError, match=r"\(4,\).*jax.tree.map\(lambda x: x\[0\], result\)"):
            getattr(batch, method)()
    nested = jax.tree.map(lambda x: np.reshape(x, (2, 2, *x.shape[1:])), batches[0])
    with pytest.raises(ValueError, match=r"\(2, 2\).*x\[0, 0\]"):
        getattr(nested, method)()
    with pytest.raises(TypeError, match="return the result from"):
        jax.vmap(operator.methodcaller(method))(batches[0])


def test_a_selected_run_is_an_ordinary_result(batches, capsys):
    for batch in batches:
        result = select_run(batch, 2)
        np.testing.assert_allclose(result.diagnosis().mean, 7, atol=0.4)
        result.summary()
        assert "x[3]" in capsys.readouterr().out
    result = select_run(batches[0], 2)
    log_densities = -0.5 * ((np.asarray(result.draws) - 7) ** 2).sum(axis=-1)
    np.testing.assert_allclose(result.to_arviz()["sample_stats"]["lp"], log_densities, atol=1e-3)
    continued = jaxmh.run(result.chains, 400, statistics=select_run(batches[1].statistics, 2))
    assert continued.statistics.count == 2 * 400 * CHAIN_COUNT
    np.testing.assert_allclose(continued.statistics.mean, 7, atol=0.4)


@pytest.mark.parametrize("name", PROPERTIES)
def test_batched_statistics_have_the_batch_axis_first(batches, name):
    statistics = batches[1].statistics
    expected = np.stack([getattr(select_run(statistics, i), name) for i in range(BATCH_SIZE)])
    np.testing.assert_array_equal(getattr(statistics, name), expected)
    nested = jax.tree.map(lambda x: np.reshape(x, (2, 2, *x.shape[1:])), statistics)
    np.testing.assert_array_equal(
        getattr(nested, name), expected.reshape(2, 2, *expected.shape[1:])
    )


def test_batched_statistics_can_be_read_in_a_trace(batches):
    statistics = batches[1].statistics
    mean, rhat = jax.jit(lambda batch: (batch.mean, batch.rhat))(statistics)
    np.testing.assert_allclose(mean, statistics.mean, rtol=1e-5)
    np.testing.assert_allclose(rhat, statistics.rhat, rtol=1e-4)


def test_batched_statistics_are_refused_where_one_run_is_needed(batches):
    statistics = batches[1].statistics
    advice = r"jax.tree.map\(lambda x: x\[0\], statistics\)"
    with pytest.raises(ValueError, match=advice):
        jaxmh.diagnose(statistics)
    with pytest.raises(ValueError, match=advice):
        jaxmh.run(select_run(batches[0], 0).chains, 10, statistics=statistics)
    batch_last = jax.tree.map(lambda x: np.moveaxis(x, 0, -1), statistics)
    with pytest.raises(ValueError, match="out_axes=0"):
        batch_last.mean  # noqa: B018


def test_a_batch_cannot_be_continued_outside_vmap(batches):
    with pytest.raises(ValueError, match=r"jax\.vmap"):
        jaxmh.run(batches[0].chains)
    with pytest.raises(ValueError, match=r"jax\.vmap"):
        jaxmh.log_evidence(jax.random.key(1), batches[0])


def test_each_run_of_a_batch_has_its_own_bounds():
    def start_chains(key, low):
        starts = jnp.full((CHAIN_COUNT, DIMENSION), low + 0.25)
        constraints = jaxmh.interval(low, low + 1)
        return jaxmh.start(key, jnp.sum, starts, jaxmh.RandomWalk(), constraints=constraints)

    lows = jnp.arange(float(BATCH_SIZE))
    chains = jax.vmap(start_chains)(jax.random.split(jax.random.key(0), BATCH_SIZE), lows)
    np.testing.assert_allclose(chains.positions - lows[:, None, None], 0.25, atol=1e-5)
    with pytest.raises(ValueError, match=r"jax\.tree\.map"):
        _ = chains.num_steps
