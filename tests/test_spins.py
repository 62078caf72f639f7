import itertools

import jax
import numpy as np
import pytest
from laws import KEY, RULES, after, assert_frequencies, assert_mean, assert_same, rng, run

import jaxmh
from jaxmh.base.colouring import colour

GRAPHS = {
    "ring": [(node, (node + 1) % 6) for node in range(6)],
    "triangles": [(0, 1), (1, 2), (2, 0), (2, 3), (3, 4), (4, 2), (1, 0)],
    "complete": list(itertools.combinations(range(6), 2)),
}
STATES = np.array(list(itertools.product([-1, 1], repeat=6)))


def numbers(spins):
    return (np.asarray(spins) > 0) @ 2 ** np.arange(spins.shape[-1])[::-1]


def glass(name):
    edges = np.array(GRAPHS[name])
    coupling, field = rng().normal(size=len(edges)), rng(1).normal(0, 0.5, 6)
    energy = (STATES[:, edges[:, 0]] * STATES[:, edges[:, 1]]) @ coupling + STATES @ field
    return jaxmh.Ising(edges, coupling, field, 0.4, num_nodes=6), np.exp(0.4 * energy)


def lattice(side):
    sites = np.arange(side**2).reshape(side, side)
    return np.concatenate([np.c_[sites.ravel(), np.roll(sites, 1, a).ravel()] for a in (0, 1)])


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", GRAPHS)
def test_sweeps_match_enumeration(name, rule):
    model, weights = glass(name)
    other = jaxmh.Ising(GRAPHS[name], -3, beta=9, num_nodes=6)  # lends its graph only
    ends = after(model, np.ones((40_000, 6), np.int8), jaxmh.MH(jaxmh.SpinSweep(other), rule), 100)
    assert ends.dtype == np.int8
    assert_frequencies(numbers(ends), weights)


@pytest.mark.parametrize(
    "build",
    [
        lambda model: jaxmh.SingleSite([-1, 1]),
        lambda model: jaxmh.Cycle(jaxmh.Swap(), jaxmh.SingleSite([1, -1]), jaxmh.Reversal()),
        lambda model: jaxmh.Mixture(jaxmh.SpinSweep(model), jaxmh.Swap()),
        lambda model: jaxmh.ParallelTempering(jaxmh.SpinSweep(model), [1, 0.3]),
    ],
)
@pytest.mark.slow
def test_other_kernels_match_enumeration(build):
    model, weights = glass("triangles")
    result = run(model, np.ones((20_000, 6)), build(model), 1, 300)
    assert_frequencies(numbers(result.draws[:, 0]), weights)
    cached = result.chains.states.log_density
    np.testing.assert_allclose(cached, np.log(weights)[numbers(result.draws[:, 0])], atol=1e-4)


@pytest.mark.parametrize("rule", RULES)
def test_one_chain_of_two_free_spins_has_the_right_law(rule):
    model = jaxmh.Ising([], num_nodes=2)
    draws = run(model, [[1, 1]], jaxmh.MH(jaxmh.SpinSweep(model), rule), 4000, 100).draws[0]
    assert_frequencies(np.sum(draws, axis=1) // 2 + 1, [1, 2, 1])


def test_a_ring_of_dominoes_is_no_trap():
    """Every flip from ++--++-- has u = 1, so a plain Metropolis sweep cycles for ever."""
    model = jaxmh.Ising([(node, (node + 1) % 8) for node in range(8)], beta=0.5)
    ends = after(model, np.tile([1, 1, -1, -1], (4000, 2)), jaxmh.SpinSweep(model), 200)
    t = np.tanh(0.5)
    assert_mean((ends * np.roll(ends, 1, axis=1)).mean(axis=1), (t + t**7) / (1 + t**8))


def test_onsagers_energy_and_magnetisation():
    edges = lattice(32)

    def measure(beta, record):
        model = jaxmh.Ising(edges, beta=beta)
        chains = jaxmh.start(KEY, model, np.ones((64, 1024), np.int8), jaxmh.SpinSweep(model))
        return np.mean(jaxmh.run(jaxmh.warmup(chains, 200), 200, record=record).draws, axis=1)

    assert_mean(measure(0.3, lambda state: -state.log_density / 0.3 / 1024), -0.7045)
    assert_mean(measure(0.6, lambda state: state.position.astype(float).mean()), 0.9736)


def test_a_hub_takes_linear_memory_and_follows_its_law():
    size = 3000
    model = jaxmh.Ising(np.c_[np.zeros(size, int), np.arange(1, size + 1)], 0.3)
    sweep = jaxmh.SpinSweep(model)
    assert sum(leaf.size for leaf in jax.tree.leaves(sweep)) < 12 * size
    ends = after(model, np.ones((64, size + 1), int), sweep, 30)
    assert_mean((ends[:, :1] * ends[:, 1:]).mean(axis=1), np.tanh(0.3))


@pytest.mark.parametrize("seed", range(10))
def test_no_two_neighbours_share_a_colour(seed):
    edges = rng(seed).integers(60, size=(15 * (seed + 1), 2))
    model = jaxmh.Ising(edges[edges[:, 0] != edges[:, 1]], num_nodes=60)
    colours = colour(model.offsets, model.neighbours)
    assert np.all(np.diff(colours[model.edges], axis=1))


def test_steps_runs_and_samples_agree_on_the_interface():
    model, weights = glass("ring")
    sweep, ones = jaxmh.SpinSweep(model), np.ones(6, int)
    state, info = jaxmh.mh_step(KEY, jaxmh.init(model, ones, sweep), model, sweep, jaxmh.barker)
    assert state.log_density == pytest.approx(model(state.position))
    assert info.accepted == pytest.approx(np.mean(state.position != 1))
    chains = jaxmh.start(KEY, model, [ones] * 3, sweep)
    whole = jaxmh.run(chains, 100)
    assert_same(jaxmh.run(jaxmh.run(chains, 37).chains, 63).chains, whole.chains)
    flips = np.diff(whole.draws, axis=1, prepend=1) != 0
    np.testing.assert_allclose(whole.accept_rate, flips.mean(axis=(1, 2)), rtol=1e-4)
    assert_frequencies(numbers(jaxmh.sample(KEY, model, ones).draws[:, ::50]), weights)


def test_a_temperature_can_be_vmapped():
    sweep = jaxmh.SpinSweep(jaxmh.Ising([(0, 1)]))

    def agreement(beta):
        return run(jaxmh.Ising([(0, 1)], beta=beta), np.ones((4000, 2)), sweep, 1, 50).draws.prod(
            -1
        )

    betas = np.float32([0.2, 1])
    assert_mean(np.asarray(jax.vmap(agreement)(betas))[..., 0].T, np.tanh(betas))


PAIR = jaxmh.Ising([(0, 1)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxmh.Ising([(0, 0)]), "to itself"),
        (lambda: jaxmh.Ising([(0, 1)], [1, 2]), "each of the 1 edges"),
        (lambda: jaxmh.Ising([(0, 1)], field=np.nan), "finite"),
        (lambda: run(PAIR, [[0, 1]], jaxmh.SpinSweep(PAIR)), "outside the target's support"),
        (lambda: run(PAIR, [[1, 1, 1]], jaxmh.SpinSweep(PAIR)), "2 spins"),
        (lambda: run(lambda s: PAIR(s), [[1, 1]], jaxmh.SpinSweep(PAIR)), "target itself"),
        (lambda: run(jaxmh.Ising([], num_nodes=2), [[1, 1]], jaxmh.SpinSweep(PAIR)), "same edges"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
