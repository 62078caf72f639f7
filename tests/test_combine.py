import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from laws import (
    KEY,
    RULES,
    after,
    assert_frequencies,
    assert_law,
    assert_mean,
    gamma3,
    keys,
    normal,
    rng,
    run,
    two_modes,
    weighted,
)
from scipy import stats

import jaxmh
from jaxmh import Block, Cycle, Gibbs, Mixture, ParallelTempering

N = 64 * 200
STARTS = {"k": np.zeros(N, int), "x": np.zeros(N)}
FLIP = Block("k", jaxmh.SingleSite(2))
WALK = jaxmh.RandomWalk(2.0)


def mixed(p):
    """k ~ Bernoulli(0.3) and x ~ N(2k, 1)."""
    k = p["k"].astype(float)
    return k * np.log(3 / 7).item() + normal(p["x"] - 2 * k)


def draw_x(key, p, beta=1.0):
    return 2 * p["k"].astype(float) + jax.random.normal(key) / beta**0.5


def draw_k(key, p):
    return jax.random.bernoulli(key, jax.nn.sigmoid(2 * p["x"] - 2 + np.log(3 / 7).item())).astype(
        int
    )


def assert_mixed(ends):
    assert_frequencies(ends["k"], [0.7, 0.3])
    assert_law(ends["x"] - 2 * ends["k"], stats.norm())
    assert_mean(np.c_[ends["x"], (ends["x"] - 0.6) ** 2], [0.6, 1.84])


KERNELS = {
    "walk": lambda rule: Cycle(FLIP, Block("x", jaxmh.MH(WALK, rule))),
    "hmc": lambda rule: Cycle([Block("x", jaxmh.MH(jaxmh.HMC(0.8, 2), rule)), FLIP]),
    "ensemble": lambda rule: Mixture(
        FLIP, Block("x", jaxmh.MH(jaxmh.DifferentialEvolution(), rule))
    ),
    "gibbs": lambda rule: Mixture(
        Block("k", Gibbs(draw_k)), Block("x", Gibbs(draw_x)), weights=[1, 3]
    ),
    "shared": lambda rule: Mixture(
        FLIP, Block("x", Cycle(jaxmh.MH(jaxmh.MALA(1), rule), WALK)), shared=True
    ),
    "nested": lambda rule: Block(
        ["x", "k"], Mixture(FLIP, Mixture(FLIP, Block("x", jaxmh.MH(WALK, rule))))
    ),
    "tempered": lambda rule: ParallelTempering(
        Cycle(FLIP, Block("x", Gibbs(draw_x, takes_beta=True))), [1, 0.5, 0.1], acceptance=rule
    ),
    "tempered hmc": lambda rule: ParallelTempering(KERNELS["hmc"](rule), [1, 0.2]),
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", KERNELS)
def test_blocks_give_the_joint_law(name, rule):
    assert_mixed(after(mixed, STARTS, KERNELS[name](rule), 400))


@pytest.mark.parametrize("name", ["hmc", "nested", "tempered"])
@pytest.mark.slow
def test_mh_step_takes_any_kernel(name):
    kernel = KERNELS[name](jaxmh.metropolis)

    def chain(key, position):
        def step(state, key):
            return jaxmh.mh_step(key, state, mixed, kernel)

        return jax.lax.scan(step, jaxmh.init(mixed, position, kernel), jax.random.split(key, 200))

    states, info = jax.jit(jax.vmap(chain))(keys(N), STARTS)
    assert_mixed(jax.device_get(states.position))
    assert len(info.moves) == len(kernel.moves)


@pytest.mark.parametrize("combine", [Cycle, lambda *ks: Mixture(*ks, weights=(1, 4))])
def test_combinations_have_their_exact_matrices(combine):
    weights, path, star = [1, 2, 3, 4], [(0, 1), (1, 2), (2, 3)], [(0, 1), (0, 2), (0, 3)]
    proposals = jaxmh.GraphWalk(path), jaxmh.GraphWalk(star)
    first, second = (
        jaxmh.transition_matrix(np.log(weights), *pair)
        for pair in zip(proposals, RULES, strict=True)
    )
    exact = first @ second if combine is Cycle else 0.2 * first + 0.8 * second
    kernel = combine(*map(jaxmh.MH, proposals, RULES))
    ends = after(weighted(weights), np.repeat(np.arange(4), N), kernel, 1)
    for row, probabilities in zip(ends.reshape(4, N), exact, strict=True):
        assert_frequencies(row, probabilities)


@pytest.mark.parametrize("warm", [jaxmh.warmup, jax.jit(jaxmh.warmup)])
@pytest.mark.parametrize("combine", [Cycle, Mixture])
@pytest.mark.slow
def test_warmup_tunes_every_part(combine, warm):
    Point = collections.namedtuple("Point", "small large")
    kernel = combine(Block("small", WALK), Block(1, jaxmh.MALA()))
    chains = jaxmh.start(
        KEY, lambda p: normal((p.small * 100, p.large / 100)), Point(*np.zeros((2, 256, 5))), kernel
    )
    result = jaxmh.run(warm(chains), 200)
    np.testing.assert_allclose(np.mean(result.move_accept_rates, axis=0), [0.28, 0.574], atol=0.05)
    assert_law(result.draws.large[:, -1], stats.norm(0, 100))


def test_sample_with_blocks_and_constraints():
    def log_density(p):
        return mixed(p) + gamma3(p["rate"]) + gamma3(p["other"])

    kernel = Cycle(
        FLIP,
        Block(["x", "rate"], jaxmh.HMC()),
        Block("other", Gibbs(lambda key, p: jax.random.gamma(key, 3))),
    )
    start, constraints = (
        {"k": 0, "x": 0, "rate": 1, "other": 1},
        dict.fromkeys(["rate", "other"], jaxmh.positive),
    )
    result = jaxmh.sample(KEY, log_density, start, kernel, constraints=constraints)
    ends = {name: np.ravel(leaf[:, ::100]) for name, leaf in result.draws.items()}
    assert_mixed(ends)
    assert_law([ends["rate"], ends["other"]], stats.gamma(3))


@pytest.mark.parametrize("proposal", [WALK, jaxmh.HMC(0.5, 3), jaxmh.BarkerProposal(1)])
def test_each_temperature_has_its_law(proposal):
    result = run(normal, np.zeros(N), ParallelTempering(proposal, [1, 0.25]), 100)
    replicas = result.chains.states.extra.states.position
    assert_law(replicas[:, 0], stats.norm(0, 1))
    assert_law(replicas[:, 1], stats.norm(0, 2))
    np.testing.assert_array_equal(replicas[:, 0], result.draws[:, -1])


def test_swaps_only_permute_and_travel_without_turning_back():
    still = jaxmh.Symmetric(lambda key, x: x)
    chains = jaxmh.start(
        KEY, lambda x: 0.0, np.zeros(3), ParallelTempering(still, num_temperatures=5)
    )
    replicas = chains.states.extra
    marked = replicas.states.replace(position=jnp.tile(jnp.arange(5.0), (3, 1)))
    chains = chains.replace(states=chains.states.replace(extra=replicas.replace(states=marked)))
    result = jaxmh.run(chains, 100, record=lambda state: state.extra.states.position)
    assert np.all(np.sort(result.draws) == np.arange(5))
    assert np.all(result.swap_rates == 1)
    # Each of five replicas takes ten steps for the round trip, once it has first been cold.
    assert 44 <= result.round_trips[0] <= 50


@pytest.mark.parametrize(("warm", "size"), [(jaxmh.warmup, 1), (jax.jit(jaxmh.warmup), 4)])
@pytest.mark.slow
def test_warmup_evens_out_the_swap_rates_and_sets_each_scale(warm, size):
    kernel = ParallelTempering(jaxmh.RandomWalk(0.01), [1, 0.99, 0.98, 0.97, 0.96, 0.01])
    chains = warm(jaxmh.start(KEY, normal, np.zeros((256, size)), kernel))
    np.testing.assert_allclose(np.log10(chains.kernel.betas), np.linspace(0, -2, 6), atol=0.1)
    assert np.ptp(np.mean(jaxmh.run(chains, 300).swap_rates, axis=0)) < 0.06
    assert np.ptp(chains.kernel.log_steps) < 0.35


@pytest.mark.parametrize(
    ("proposal", "size", "centres"),
    [
        (WALK, 1, (-30, 30)),
        (WALK, 3, (0, 12)),
        pytest.param(jaxmh.HMC(), 10, (-5, 5), marks=pytest.mark.slow),
    ],
)
def test_tempering_finds_the_weights_from_one_mode(proposal, size, centres):
    starts = rng().normal(centres[0], 1, (128, size))
    kernel = ParallelTempering(proposal)  # alone, since a search would add jumps to it
    result = jaxmh.sample(
        KEY, two_modes(centres, 0.3), None, kernel, positions=starts, search=False
    )
    assert np.mean(np.asarray(result.draws)[..., 0] < np.mean(centres)) == pytest.approx(
        0.3, abs=0.02
    )
    assert result.round_trips.min() > 0


@pytest.mark.parametrize("proposal", [jaxmh.RandomWalk(), jaxmh.MALA(), jaxmh.HMC()])
@pytest.mark.slow
def test_tempering_a_target_that_is_a_funnel_when_hot(proposal):
    y = np.float32([2.1, 3.4, 1.9, 2.8, 3.0, 2.2, 2.6, 3.7])

    def log_density(p):
        prior = normal((p["mu"] / 10, p["sigma"] / 10))
        return prior + normal((y - p["mu"]) / p["sigma"]) - len(y) * jnp.log(p["sigma"])

    start, constraints = {"mu": 0.0, "sigma": 1.0}, {"sigma": jaxmh.positive}
    result = jaxmh.sample(
        KEY, log_density, start, ParallelTempering(proposal), constraints=constraints
    )
    mu, sigma = np.meshgrid(np.linspace(-3, 8, 300, dtype="f"), np.linspace(0.1, 9, 300, dtype="f"))
    weights = np.exp(jax.vmap(log_density)({"mu": mu.ravel(), "sigma": sigma.ravel()}))
    assert_mean(np.mean(result.draws["sigma"], axis=1), np.average(sigma.ravel(), weights=weights))
    assert result.thin <= 2


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_annealing_finds_the_higher_mode_and_keeps_the_best_state(wrap):
    target = two_modes((-4, 4), 0.1)
    chains = jaxmh.start(KEY, target, np.full((64, 1), -4.0), WALK)
    found = wrap(lambda c: jaxmh.anneal(c, np.r_[np.geomspace(0.02, 1000, 300), 1e-3], 10))(chains)
    assert np.mean(abs(found.position - 4) < 0.02) > 0.9
    np.testing.assert_allclose(found.log_density, jax.vmap(target)(found.position), atol=1e-5)
    assert np.all(found.log_density > found.chains.states.log_density)
    assert found.chains.num_steps == 3010


def test_annealing_at_one_temperature_samples_it():
    chains = jaxmh.start(KEY, normal, np.zeros(N), jaxmh.MALA(1))
    assert_law(jaxmh.anneal(chains, [4], 50).chains.positions, stats.norm(0, 0.5))


COLD_GIBBS = Block("x", Gibbs(draw_x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ParallelTempering(Cycle(FLIP, COLD_GIBBS)), "takes_beta"),
        (lambda: jaxmh.anneal(jaxmh.start(KEY, mixed, STARTS, COLD_GIBBS), [1]), "takes_beta"),
        (lambda: ParallelTempering(WALK, [0.1, 1]), "start at 1 and fall"),
        (lambda: Cycle(ParallelTempering(WALK)), "around the whole kernel"),
        (lambda: run(mixed, STARTS, Cycle(FLIP, WALK)), "Block of the real parts"),
        (lambda: Cycle(), "at least one"),
        (lambda: Mixture(WALK, WALK, weights=[1]), "each of the 2 kernels"),
        (lambda: jaxmh.MH(FLIP, jaxmh.barker), "takes no rule"),
        (lambda: run(mixed, STARTS, Block("y", WALK)), r"no block 'y'.*\['k', 'x'\]"),
        (lambda: run(mixed, STARTS, Block("k", Gibbs(draw_x))), r"its block, int..\[\]"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
