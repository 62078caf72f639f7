"""Running statistics, against NumPy on the very same draws and against exact answers."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from laws import KEY, Z_LIMIT, assert_same, gamma3, normal, rng, two_modes

import jaxmh
from jaxmh.engine.chains import Chains

WALK = jaxmh.RandomWalk(1.0)
EDGES = np.linspace(-2, 3, 11)


def flat(draws):
    leaves = jax.tree.leaves(draws)
    return np.hstack([np.float64(x).reshape(x.shape[0] * x.shape[1], -1) for x in leaves])


def entries(tree, *rest):
    return np.concatenate([np.reshape(leaf, (-1, *rest)) for leaf in jax.tree.leaves(tree)])


def assert_describes(statistics, draws):
    values, close = flat(draws), {"rtol": 2e-5, "atol": 2e-6}
    assert statistics.count == len(values)
    np.testing.assert_allclose(entries(statistics.mean), values.mean(axis=0), **close)
    np.testing.assert_allclose(entries(statistics.variance), values.var(axis=0, ddof=1), **close)
    np.testing.assert_allclose(statistics.covariance, np.atleast_2d(np.cov(values.T)), **close)
    expected = [np.histogram(column, EDGES)[0] for column in values.T]
    np.testing.assert_array_equal(entries(statistics.histogram, 10), expected)


@pytest.mark.parametrize(
    ("driver", "count", "num_draws", "thin"),
    [
        ("threads", 1, 5003, 1),
        ("threads", 9001, 37, 2),
        ("threads", 17, 1, 3),
        ("cpu", 1, 1003, 1),
        ("cpu", 300, 131, 2),
        ("gpu", 300, 263, 1),
    ],
)
def test_statistics_are_those_of_the_draws(driver, count, num_draws, thin, monkeypatch):
    starts = {"a": np.ones(count), "b": np.zeros((count, 2, 2))}
    chains = jaxmh.start(KEY, normal, starts, WALK, constraints={"a": jaxmh.positive})

    def both(chains):
        wanted = jaxmh.Statistics(covariance=True, bins=EDGES)
        first = jaxmh.run(chains, num_draws, thin, statistics=wanted)
        second = jaxmh.run(first.chains, 5, thin, statistics=first.statistics)
        return first, second, jaxmh.run(chains, num_draws + 5, thin)

    if driver != "threads":
        monkeypatch.setattr(Chains, "platform", driver)
    first, second, kept = (both if driver == "threads" else jax.jit(both))(chains)
    assert first.draws is None
    assert_describes(first.statistics, jax.tree.map(lambda x: x[:, :num_draws], kept.draws))
    assert_describes(second.statistics, kept.draws)
    rate = (num_draws * first.accept_rate + 5 * second.accept_rate) / (num_draws + 5)
    np.testing.assert_allclose(rate, kept.accept_rate, rtol=1e-5)


def test_any_function_of_the_state():
    def record(state):
        x = state.position
        return {"up": x > 0, "rounded": x.round().astype(np.int8), "level": state.log_density}

    chains = jaxmh.start(KEY, normal, np.zeros((50, 2)), WALK)
    wanted = jaxmh.Statistics(covariance=True, bins=list(EDGES))
    statistics = jaxmh.run(chains, 200, record=record, statistics=wanted).statistics
    assert_describes(statistics, jaxmh.run(chains, 200, record=record).draws)
    assert statistics.names == ["level", "rounded[0]", "rounded[1]", "up[0]", "up[1]"]


def test_each_leaf_may_have_its_own_bins():
    chains = jaxmh.start(KEY, normal, {"a": np.zeros(9), "b": np.zeros((9, 2))}, WALK)
    bins = {"a": [-np.inf, 0, np.inf], "b": [[-1, -0.5, 0], [0, 1, 2]]}
    found = jaxmh.run(chains, 99, statistics=jaxmh.Statistics(bins=bins)).statistics.histogram
    draws = jaxmh.run(chains, 99).draws
    assert found["a"].tolist() == np.histogram(draws["a"], bins["a"])[0].tolist()
    for index, edges in enumerate(bins["b"]):
        assert found["b"][index].tolist() == np.histogram(draws["b"][..., index], edges)[0].tolist()


@pytest.mark.parametrize("offset", [np.float32(1e4), np.int32(2 * 10**9), np.uint32(4 * 10**9)])
def test_a_spread_far_below_the_mean_is_kept(offset):
    def record(state):
        return offset + (state.position > 0).astype(offset.dtype)

    chains = jaxmh.start(KEY, normal, np.zeros(64), WALK)
    found = jaxmh.run(chains, 5000, record=record, statistics=True).statistics
    values = np.float64(jaxmh.run(chains, 5000, record=record).draws)
    assert abs(found.mean - values.mean()) < 1e-4
    assert found.variance == pytest.approx(values.var(ddof=1), rel=1e-3)


def test_a_start_far_from_the_draws_costs_no_accuracy():
    def draw(key):
        return 3000 + jax.random.normal(key)

    exact = jaxmh.Block(0, jaxmh.Gibbs(lambda key, x: draw(key)))
    chains = jaxmh.start(KEY, lambda x: normal(x[0] - 3000), (np.zeros(8),), exact)
    (variance,) = jaxmh.run(chains, 9999, statistics=True).statistics.variance
    assert variance == pytest.approx(np.var(np.float64(jaxmh.run(chains, 9999).draws)), rel=1e-3)


@pytest.mark.parametrize(
    ("count", "num_draws"),
    [
        (1, 3 * 10**7),
        pytest.param(4096, 250_000, marks=pytest.mark.slow),
        pytest.param(16, 2**26, marks=pytest.mark.slow),
    ],
)
def test_float32_sums_of_many_values_are_exact(count, num_draws):
    """A chain that alternates has a known mean and variance, with no Monte Carlo error."""
    values = np.float32([4.3, 5.9])
    chains = jaxmh.start(
        KEY, lambda x: 0.0, np.zeros(count, int), jaxmh.GraphWalk([(0, 1)], lazy=0)
    )
    found = jaxmh.run(
        chains,
        num_draws,
        record=lambda state: jnp.where(state.position == 0, *values),
        statistics=jaxmh.Statistics(covariance=True, bins=[4, 5, 6]),
    ).statistics
    assert found.mean == pytest.approx(np.float64(values).mean(), rel=1e-6)
    assert found.variance == pytest.approx(np.float64(values).var(), rel=2e-5)
    assert found.covariance[0, 0] == pytest.approx(np.float64(values).var(), rel=2e-5)
    assert found.histogram.tolist() == [count * num_draws / 2] * 2


def test_a_hundred_thousand_batches_do_not_erode_the_totals():
    chains = jaxmh.start(KEY, normal, np.zeros(2), WALK)

    def one_more(carry, _):
        result = jaxmh.run(carry[0], 1, statistics=carry[1])
        return (result.chains, result.statistics), result.chains.positions

    carry, first = one_more((chains, jaxmh.Statistics()), None)
    (_, found), rest = jax.lax.scan(one_more, carry, length=10**5)
    values = np.float64(np.r_[first[None], rest])
    assert found.mean == pytest.approx(values.mean(), abs=1e-6)
    assert found.variance == pytest.approx(values.var(ddof=1), rel=1e-6)
    assert found.rhat < 1.001


def test_rhat_and_errors_agree_with_those_of_the_draws():
    chains = jaxmh.start(KEY, normal, rng().normal(size=(512, 3)), WALK)
    found, draws = jaxmh.run(chains, 1000, statistics=True).statistics, jaxmh.run(chains).draws
    np.testing.assert_allclose(found.rhat, jaxmh.rhat(draws), atol=5e-4)
    np.testing.assert_allclose(found.ess, jaxmh.ess(draws), rtol=Z_LIMIT * (2 / 1024) ** 0.5)


@pytest.mark.parametrize(("count", "lengths"), [(1, [20_000]), (3, [2000] * 7), (40, [300, 900])])
def test_standard_errors_are_calibrated(count, lengths):
    """400 independent coordinates, each an AR(1) process with a known error of its mean."""

    def step(key, x):
        return 0.8 * x[0] + 0.6 * jax.random.normal(key, x[0].shape)

    starts = (rng().normal(size=(count, 400)),)
    chains, found = jaxmh.start(KEY, normal, starts, jaxmh.Block(0, jaxmh.Gibbs(step))), True
    for length in lengths:
        result = jaxmh.run(chains, length, statistics=found)
        chains, found = result.chains, result.statistics
    assert np.mean(found.mcse[0] ** 2) == pytest.approx(9 / found.count, rel=0.1)


@pytest.mark.parametrize("count", [8, 40_000])
@pytest.mark.parametrize("pattern", ["alternate", "halves", "together"])
def test_unmixed_chains_are_flagged_whatever_their_order(count, pattern):
    side = {"alternate": np.arange(count) % 2, "halves": np.arange(count) < count / 2}
    starts = np.where(side[pattern], 9.0, -9.0) if pattern in side else np.full(count, 200.0)
    chains = jaxmh.start(KEY, two_modes((-9, 9), 0.5), starts, WALK)
    found = jaxmh.run(chains, 300, statistics=True).statistics
    assert found.rhat > 1.5
    assert not jaxmh.diagnose(found).converged


def test_constant_chains_are_not_called_converged(capsys):
    chains = jaxmh.start(KEY, normal, np.ones(64), jaxmh.Symmetric(lambda key, x: x))
    jaxmh.run(chains, 500, statistics=True).summary()
    assert "NOT CONVERGED: x (1) never changed" in capsys.readouterr().out


@pytest.mark.parametrize("num_chains", [None, 2, 8192])
def test_sample_with_statistics(num_chains, capsys):
    result = jaxmh.sample(
        KEY, gamma3, [1.0, 1.0], constraints=jaxmh.positive, statistics=True, num_chains=num_chains
    )
    assert result.draws is None
    assert np.all(abs(result.statistics.mean - 3) < Z_LIMIT * result.statistics.mcse)
    result.summary()
    assert "x[1]" in capsys.readouterr().out


def test_sample_meets_min_ess_with_statistics_and_flags_what_does_not_mix():
    options = {"statistics": True, "num_chains": 32}
    assert jaxmh.sample(KEY, normal, 0.0, WALK, min_ess=1e5, **options).statistics.ess >= 1e5
    with pytest.warns(jaxmh.ConvergenceWarning, match="R-hat"):
        jaxmh.sample(KEY, two_modes((-9, 9), 0.5), 0.0, WALK, tune=False, max_steps=3000, **options)


def test_sample_records_a_function_and_lets_part_of_it_be_constant():
    result = jaxmh.sample(KEY, normal, [0.0, 0.0], record=lambda s: (s.position @ s.position, 0.5))
    assert abs(result.draws[0].mean() - 2) < Z_LIMIT * jaxmh.mcse(result.draws[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: jaxmh.Statistics(bins=10), "edges"),
        (lambda c: jaxmh.Statistics(bins=[0, 2, 1]), "increase"),
        (lambda c: jaxmh.Statistics().mean, "empty"),
        (lambda c: jaxmh.run(c, statistics="mean"), "True or"),
        (lambda c: jaxmh.run(c, statistics=True, record=lambda s: None), "real numbers"),
        (lambda c: jaxmh.run(c, statistics=jaxmh.Statistics(bins={"a": EDGES})), "does not fit"),
        (lambda c: jaxmh.run(c, statistics=True).statistics.covariance, "covariance=True"),
        (lambda c: jaxmh.run(c, statistics=True).statistics.histogram, "bins="),
        (
            lambda c: jaxmh.run(
                c.subset(np.arange(2)), statistics=jaxmh.run(c, statistics=True).statistics
            ),
            "of 4 chains",
        ),
        (lambda c: jaxmh.iterate(c, piece=0), "piece"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(jaxmh.start(KEY, normal, np.zeros(4), WALK))


def test_the_pieces_of_iterate_are_one_long_run():
    chains = jaxmh.start(KEY, normal, np.zeros((5, 2)), WALK)
    whole = jaxmh.run(chains, 100, 3).draws
    pieces = [result.draws for result in jaxmh.iterate(chains, 100, 3, piece=37)]
    assert [piece.shape[1] for piece in pieces] == [37, 37, 26]
    assert_same(jnp.concatenate(pieces, axis=1), whole)
    endless = itertools.islice(jaxmh.iterate(chains, thin=3, piece=50), 2)
    assert_same(jnp.concatenate([result.draws for result in endless], axis=1), whole)
    assert_same([result.draws for result in jaxmh.iterate(chains, 100, 3)], [whole])
