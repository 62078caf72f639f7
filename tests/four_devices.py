"""Tests that need four CPU devices. `test_clusters.py` runs them in a process that has those."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from emulated_card import EmulatedCard
from jax.sharding import AxisType, NamedSharding
from jax.tree_util import Partial
from kernels import KERNELS, exact_chains
from laws import KEY, assert_law, assert_same, normal
from scipy import stats

import jaxmh
from jaxmh.fusion import cuda

COLLECTIVE = re.compile(r"all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter")
KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


def rows(kind):
    return NamedSharding(jax.make_mesh((4,), ("c",), (kind,)), jax.P("c"))


def shifted(mean, x):
    return normal(x - mean)


def scanning(x):
    return -0.5 * jax.lax.scan(lambda total, entry: (total + entry**2, None), 0.0, x)[0]


def assert_agree(left, right):
    """Rounding may part a few chains. Other random numbers would part them all."""
    for a, b in zip(jax.tree.leaves(left), jax.tree.leaves(right), strict=True):
        assert np.isclose(np.asarray(a), np.asarray(b), atol=1e-3).mean() > 0.95


def assert_split(tree):
    for leaf in jax.tree.leaves(tree):
        assert leaf.addressable_shards[0].data.shape == (len(leaf) // 4, *leaf.shape[1:])


@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_shares_the_noise_and_needs_no_collective(name):
    spread = exact_chains(name, 64, place=lambda x: jax.device_put(x, rows(AxisType.Explicit)))
    program = jax.jit(lambda chains: jaxmh.run(chains, 5)).lower(spread).compile()
    assert not COLLECTIVE.search(program.as_text())
    result = program(spread)
    assert_split((result.draws, result.chains.states, result.accept_rate))
    assert_agree(result.draws, jaxmh.run(exact_chains(name, 64), 5).draws)


@KINDS
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_warm_up_statistics_and_diagnostics_pool_across_devices(kind, wrap):
    def work(starts):
        chains = jaxmh.warmup(jaxmh.start(KEY, scanning, starts, jaxmh.MALA(1e-3)), 200)
        wanted = jaxmh.Statistics(covariance=True, bins=[-1, 0, 1])
        draws = jaxmh.run(chains, 500).draws
        return (
            chains,
            draws,
            jaxmh.rhat(draws),
            jaxmh.run(chains, 500, statistics=wanted).statistics,
        )

    chains, draws, rhat, found = wrap(work)(jax.device_put(np.zeros((64, 3)), rows(kind)))
    assert_split((chains.states, draws))
    assert jaxmh.diagnose(draws).converged
    draws = np.asarray(draws)
    assert_law(draws[:, ::50], stats.norm())
    np.testing.assert_allclose(rhat, jaxmh.rhat(draws), rtol=1e-5)
    np.testing.assert_allclose(found.covariance, np.cov(draws.reshape(-1, 3).T), atol=1e-4)
    assert found.histogram[0].tolist() == np.histogram(draws[..., 0], [-1, 0, 1])[0].tolist()


@KINDS
def test_a_mesh_that_is_set_and_has_an_axis_for_the_data(kind):
    mesh = jax.make_mesh((2, 2), ("c", "d"), (kind, kind))
    data = np.float32([0, 1, 2, 5])
    expected = jaxmh.run(
        jaxmh.start(KEY, Partial(shifted, data), np.zeros(64), jaxmh.RandomWalk()), 9
    )
    with jax.set_mesh(mesh):
        target = Partial(shifted, jax.device_put(data, jax.P("d")))
        starts = jax.device_put(np.zeros(64), jax.P("c"))
        chains = jaxmh.start(KEY, target, starts, jaxmh.RandomWalk())
        assert_agree(jaxmh.run(chains, 9).draws, expected.draws)
        for where in ({"position": 0.0}, {"positions": starts}):
            draws = jaxmh.sample(KEY, target, kernel=jaxmh.RandomWalk(), **where).draws
            assert_law(np.asarray(draws)[:, ::100], stats.norm(2, 0.5))


def test_chains_stay_on_the_one_device_that_they_are_given():
    def draws(place):
        mean, starts = jax.device_put((np.float32(1), np.zeros((64, 3), np.float32)), place)
        return jaxmh.run(jaxmh.start(KEY, Partial(shifted, mean), starts, jaxmh.MALA()), 900).draws

    third = jax.devices()[2]
    assert draws(third).devices() == {third}
    assert_same(draws(third), draws(None))


@KINDS
def test_inside_the_callers_shard_map(kind):
    def own(starts):
        chains = jaxmh.start(KEY, normal, starts, jaxmh.HMC(0.5, 2))
        tuned = jaxmh.warmup(chains, 100)
        mean = jaxmh.run(tuned, 500, statistics=True).statistics.mean
        return jaxmh.run(chains, 9).draws, mean[None]

    starts, sharding = np.zeros((64, 2)), rows(kind)
    mapped = jax.shard_map(own, mesh=sharding.mesh, in_specs=jax.P("c"), out_specs=jax.P("c"))
    draws, means = jax.jit(mapped)(jax.device_put(starts, sharding))
    assert_agree(draws, jaxmh.run(jaxmh.start(KEY, normal, starts, jaxmh.HMC(0.5, 2)), 9).draws)
    np.testing.assert_allclose(means, 0, atol=0.1)


@pytest.mark.parametrize("varying", ["key", "data"])
def test_a_shard_map_over_keys_or_data_sets(varying):
    def own(values):
        key = jax.random.key(values[0]) if varying == "key" else KEY
        target = Partial(shifted, values[0].astype(float) if varying == "data" else 1.0)
        chains = jaxmh.start(key, target, jnp.zeros(500), jaxmh.RandomWalk(2))
        return jaxmh.run(chains, 1, 100).draws[:, 0] - target.args[0]

    sharding = rows(AxisType.Auto)
    mapped = jax.shard_map(own, mesh=sharding.mesh, in_specs=jax.P("c"), out_specs=jax.P("c"))
    draws = np.asarray(jax.jit(mapped)(jax.device_put(np.arange(4), sharding)))
    assert len(np.unique(draws.round(6))) > 1990
    assert_law(draws, stats.norm())


@pytest.mark.parametrize(
    ("num_chains", "kernel"),
    [
        (64, jaxmh.MALA(1)),
        (37, jaxmh.MALA(1)),
        (3, jaxmh.MALA(1)),
        (40, jaxmh.DifferentialEvolution(group_size=8)),
    ],
)
def test_sample_agrees_on_one_device_and_four(num_chains, kernel):
    def fit(**options):
        sizes = {"num_chains": num_chains, "num_warmup": 5, "num_draws": 2000, "thin": 2}
        return jaxmh.sample(KEY, normal, np.zeros(2), kernel, tune=False, **sizes, **options)

    one, four = fit(), fit(devices=jax.devices())
    assert four.draws.shape == (num_chains, 2000, 2)
    assert len(four.draws.devices()) == (4 if num_chains == 64 else 1)
    assert_agree(np.asarray(four.draws)[:, :5], one.draws[:, :5])
    found = fit(devices=jax.devices(), statistics=jaxmh.Statistics(covariance=True, bins=[-9, 9]))
    values = np.asarray(four.draws).reshape(-1, 2)
    np.testing.assert_allclose(found.statistics.covariance, np.cov(values.T), atol=1e-4)
    assert found.statistics.histogram.tolist() == [[len(values)]] * 2
    jaxmh.run(four.chains, 1)


@KINDS
def test_sample_follows_its_starts(kind):
    starts = jax.device_put(np.ones((64, 2)), rows(kind))
    result = jaxmh.sample(KEY, Partial(shifted, jnp.ones(2)), positions=starts)
    assert result.draws.sharding.is_equivalent_to(starts.sharding, 3)
    assert_law(np.asarray(result.draws)[:, ::50], stats.norm(1))
    result.summary()


def test_resume_on_another_number_of_devices(tmp_path):
    def fit(count, num_draws):
        options = {"num_chains": 50, "num_draws": num_draws, "checkpoint": tmp_path}
        return np.asarray(
            jaxmh.sample(KEY, normal, 0.0, devices=jax.devices()[:count], **options).draws
        )

    first, second, third = fit(4, 400), fit(3, 600), fit(1, 800)
    assert_same((second[:, :400], third[:, :600]), (first, second))
    assert_law(third[:, ::20], stats.norm())


def test_groups_must_not_straddle_devices():
    starts = jax.device_put(np.zeros((64, 2)), rows(AxisType.Auto))
    with pytest.raises(ValueError, match="whole groups of 64"):
        jaxmh.start(KEY, normal, starts, jaxmh.DifferentialEvolution())


@KINDS
def test_each_device_launches_the_fused_kernel_for_its_own_chains(kind, monkeypatch):
    def draws(starts, backend):
        chains = jaxmh.start(KEY, scanning, starts, jaxmh.MALA(), backend=backend)
        result = jaxmh.run(chains, 9)
        return result.draws, jaxmh.run(jaxmh.warmup(chains, 100), 200), result

    starts, sharding = np.zeros((64, 3)), rows(kind)
    expected = draws(starts, "auto")[0]
    monkeypatch.setattr(cuda, "card_of", lambda device: EmulatedCard())
    monkeypatch.setattr("jaxmh.engine.backends.xla.run_segment", None)
    starts = jax.device_put(starts, sharding)
    found, tuned, result = draws(starts, "auto")
    assert result.backend.name == "fused"
    assert_split((found, tuned.draws))
    assert_agree(found, expected)
    assert_law(np.asarray(tuned.draws)[:, ::40], stats.norm())
    specs = {"mesh": sharding.mesh, "in_specs": jax.P("c"), "out_specs": jax.P("c")}
    assert_agree(jax.jit(jax.shard_map(lambda x: draws(x, "fused")[0], **specs))(starts), expected)
