"""Traps that other samplers fall into, for every kernel that each could touch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from kernels import KERNELS, exact_chains, noise
from laws import KEY, assert_frequencies, assert_mean, assert_same, gamma3, normal, rng, weighted
from scipy import stats

import jaxmh


def pulled(key, x):
    return 0.9 * x + noise(key, x)


def log_q_pulled(y, given):
    return normal(y - 0.9 * given)


def pulled_with_correction(key, x):
    y = pulled(key, x)
    return y, log_q_pulled(x, y) - log_q_pulled(y, x)


CONTINUOUS = {
    "default": None,
    "RandomWalk": jaxmh.RandomWalk(),
    "MALA": jaxmh.MALA(),
    "BarkerProposal": jaxmh.BarkerProposal(),
    "HMC": jaxmh.HMC(),
    "DifferentialEvolution": jaxmh.DifferentialEvolution(),
    "Symmetric": jaxmh.Symmetric(lambda key, x: x + noise(key, x)),
    "Asymmetric": jaxmh.Asymmetric(pulled, log_q_pulled),
    "Corrected": jaxmh.Corrected(pulled_with_correction),
    "Independent": jaxmh.Independent(
        lambda key: jax.random.cauchy(key), lambda y: -jnp.log1p(y**2)
    ),
    "Cycle": jaxmh.Cycle(jaxmh.RandomWalk(), jaxmh.MH(jaxmh.MALA(), jaxmh.barker)),
    "Mixture": jaxmh.Mixture(jaxmh.RandomWalk(), jaxmh.HMC()),
    "ParallelTempering": jaxmh.ParallelTempering(jaxmh.RandomWalk()),
}
TRAPS = {
    "plain": normal,
    "unguarded": lambda x: jnp.log(x) - x,
    "NaN gradient": lambda x: normal(x) + 0 * jnp.where(x > 0.5, 0, jnp.sqrt(0.5 - x)),
    "pole": lambda x: jnp.where(x > 1.5, jnp.inf, normal(x)),
    "offset": lambda x: 1e8 + normal(x),
    "narrow": lambda x: normal((x - 1e6) / 0.01),
}


def _switch(index, x):
    return jax.lax.switch(index, list(TRAPS.values()), x)


def trap(name):
    """All as one function, so that each kernel is compiled once."""
    return Partial(_switch, np.int32(list(TRAPS).index(name)))


def grid(names, quick):
    slow = {name: [pytest.mark.slow] * (name not in quick) for name in names}
    return pytest.mark.parametrize("name", [pytest.param(n, marks=slow[n]) for n in names])


continuous = grid(CONTINUOUS, quick=["MALA"])


def sample(name, log_density, position, **options):
    return jaxmh.sample(KEY, log_density, position, CONTINUOUS[name], num_chains=64, **options)


@continuous
def test_laws_that_go_wrong_elsewhere(name):
    result = sample(name, trap("unguarded"), 1.0)
    assert_mean(result.draws.mean(axis=1), 2)
    assert result.faults.nan_count.sum() > 0
    assert_mean(np.mean(sample(name, trap("NaN gradient"), 0.0).draws ** 2, axis=1), 1)
    assert_mean(sample(name, gamma3, 1.0, constraints=jaxmh.positive).draws.mean(axis=1), 3)


@continuous
@pytest.mark.usefixtures("float32")
def test_bad_numbers_are_errors(name):
    with pytest.raises((FloatingPointError, ValueError), match=r"\+inf"):
        sample(name, trap("pole"), 0.0)
    for case, start in (("offset", 0.0), ("narrow", 1e6)):
        with pytest.raises(FloatingPointError, match="float64"):
            sample(name, trap(case), start)
    if name == "Independent":  # whose own draws are valid starts
        assert_mean(np.mean(sample(name, trap("plain"), np.nan).draws ** 2, axis=1), 1)
    else:
        with pytest.raises(ValueError, match="NaN"):
            sample(name, trap("plain"), np.nan)
    with pytest.raises(ValueError, match=r"Cannot start here.* chain 5\b"):
        sample(name, trap("unguarded"), None, positions=np.where(np.arange(64) == 5, -1.0, 1))


@continuous
@pytest.mark.slow
def test_the_form_of_a_start_and_a_progress_bar_change_no_bits(name):
    clean = sample(name, trap("plain"), jnp.zeros(()))
    for start in (0.0, np.zeros(()), *[0] * (name != "default")):
        assert_same(sample(name, trap("plain"), start, progress=True).draws, clean.draws)


@grid(list(CONTINUOUS)[1:], quick=["MALA"])
@pytest.mark.usefixtures("float32")
def test_in_a_trace_the_same_facts_are_flags(name):
    @jax.jit
    def faults(target, starts):
        return jaxmh.run(jaxmh.start(KEY, target, starts, CONTINUOUS[name]), 2000).faults

    spread = rng().random(64)
    assert not np.any(jax.tree.leaves(faults(trap("plain"), spread)))
    assert faults(trap("pole"), spread).infinite.any()
    assert faults(trap("offset"), spread).imprecise.all()
    assert faults(trap("narrow"), 1e6 + 0 * spread).imprecise.all()
    found = faults(trap("unguarded"), spread - 0.2)
    assert_same(found.invalid_start, spread < 0.2)
    assert found.nan_count.any()


def _altered(log_density, case, mark, x):
    """Below the `mark`: the density itself, NaN or +inf; or an offset everywhere."""
    value = log_density(x)
    below = jnp.array([value, jnp.nan, jnp.inf, value])[case]
    return jnp.where(value < mark, below, value) + jnp.where(
        case == 3, 10 / jnp.finfo(value.dtype).eps.item(), 0
    )


any_target = grid(
    [name for name in KERNELS if "SpinSweep" not in name], quick=["GraphWalk", "Gibbs"]
)


@any_target
def test_no_kernel_hides_a_bad_density(name):
    build, law = KERNELS[name]
    kernel, draws = build(jaxmh.metropolis), jax.tree.map(jnp.asarray, law.draw(rng(), 1000))
    values = np.asarray(jax.vmap(law.log_density)(draws))
    mark = values.dtype.type(np.quantile(values, 0.15) + 1e-3)
    good, bad = (
        jax.tree.map(lambda x, at=at: x[np.flatnonzero(at)[:64]], draws)
        for at in (values >= mark, values < mark)
    )
    altered = functools.partial(_altered, law.log_density)
    nan, infinite, offset = (Partial(altered, np.int32(case), mark) for case in (1, 2, 3))

    @jax.jit
    def run(target, starts):
        chains = jaxmh.start(KEY, target, starts, kernel)
        return jaxmh.run(chains, 100, record=lambda state: state.log_density)

    result = run(nan, good)
    assert result.faults.nan_count.any()
    assert result.draws.min() >= mark
    assert run(nan, bad).faults.invalid_start.all()
    assert run(infinite, good).faults.infinite.any()
    assert run(offset, good).faults.imprecise.all()

    call = functools.partial(jaxmh.sample, KEY, kernel=kernel, num_warmup=100)
    for target, starts, message in [
        (nan, bad, "NaN for chains 0, 1"),
        (infinite, good, r"\+inf"),
        (offset, good, "float64"),
        (lambda x: law.log_density(x)[None], good, r"shape \(1,\)"),
    ]:
        with pytest.raises((ValueError, FloatingPointError), match=message):
            call(target, positions=starts)


@grid(KERNELS, quick=["SpinSweep", "Mixture"])
def test_cuts_new_chains_and_huge_requests(name, compilations):
    chains = exact_chains(name, 64)
    whole, first = jaxmh.run(chains, 100), jaxmh.run(chains, 37)
    compilations.clear()
    second = jaxmh.run(first.chains, 63)
    if second.backend.name != "threads":  # a whole run is one program there, of a fixed length
        assert len(compilations) <= 1
        compilations.clear()
    joined = jax.tree.map(lambda *x: np.concatenate(x, axis=1), first.draws, second.draws)
    assert_same((joined, second.chains.states), (whole.draws, whole.chains.states))
    assert_same(jaxmh.run(exact_chains(name, 64), 100).draws, whole.draws)
    assert compilations == []
    arguments = {"kernel": chains.kernel, "positions": chains.positions, "num_draws": 10**12}
    with pytest.raises(MemoryError, match="GiB"):
        jaxmh.sample(KEY, KERNELS[name][1].log_density, **arguments)


THREE = np.array([0.6, 0.3, 0.1])


@pytest.mark.slow
@pytest.mark.parametrize("rule", [jaxmh.metropolis, jaxmh.barker])
@pytest.mark.parametrize(
    ("weights", "proposal", "thin"),
    [
        ([2, 3, 5], jaxmh.MatrixProposal([THREE] * 3), 1),
        (
            [2, 3, 5],
            jaxmh.Independent(lambda key: jax.random.choice(key, 3, p=THREE), weighted(THREE)),
            1,
        ),
        ([1, 2, 3, 4], jaxmh.GraphWalk([(0, 1), (0, 2), (0, 3)]), 1),
        ([1, 2, 3], jaxmh.MatrixProposal([[0, 0.5, 0.5], [0.5, 0, 0.5], [0, 1, 0]]), 1),
        ([1] * 6, jaxmh.GraphWalk([(i, (i + 1) % 6) for i in range(6)]), 2),
        (
            [1] * 6,
            jaxmh.Symmetric(lambda key, k: (k + jax.random.rademacher(key, (), k.dtype)) % 6),
            2,
        ),
    ],
)
def test_finite_laws_through_sample(weights, proposal, thin, rule):
    result = jaxmh.sample(KEY, weighted(weights), 0, jaxmh.MH(proposal, rule), thin=thin)
    assert_frequencies(result.draws[:, -1], weights)
    assert set(np.unique(result.draws[0])) == set(range(len(weights)))


@pytest.mark.parametrize(
    "wrap", [lambda k: k, lambda k: jaxmh.Cycle(k, k), jaxmh.ParallelTempering]
)
def test_states_in_two_pieces_are_refused(wrap):
    path = jaxmh.GraphWalk([(0, 1), (1, 2)])
    with pytest.raises(ValueError, match="2 pieces"):
        jaxmh.sample(KEY, weighted([1, 0, 1]), 0, wrap(path))


def test_two_free_spins_through_sample():
    sums = jaxmh.sample(KEY, jaxmh.Ising([(0, 1)], coupling=0), [1, 1]).draws.sum(axis=2)
    assert_mean(np.mean(sums == 0, axis=1), 0.5)
    assert set(np.unique(sums[0])) == {-2, 0, 2}


@pytest.mark.slow
def test_tempering_a_heavy_tail_at_the_defaults():
    kernel = CONTINUOUS["ParallelTempering"]
    result = jaxmh.sample(KEY, lambda x: -3 * jnp.log1p(x**2 / 5), 0.0, kernel)
    assert_mean(np.mean(abs(result.draws) > 2, axis=1), 2 * stats.t(5).sf(2))


def test_data_that_a_record_closes_over_is_not_stale():
    factor = 1.0

    def record(state):
        return factor * state.position

    chains = jaxmh.start(KEY, normal, np.zeros(4), CONTINUOUS["RandomWalk"])
    first = jaxmh.run(chains, 5, record=record).draws
    factor = 2.0
    assert_same(jaxmh.run(chains, 5, record=record).draws, 2 * first)


def test_data_that_a_proposal_closes_over_is_not_stale():
    size = 1.0
    walk = jaxmh.Symmetric(lambda key, x: x + size * noise(key, x))

    def flat(x):
        return 0.0

    def step():
        return jaxmh.run(jaxmh.start(KEY, flat, np.zeros(4), walk), 1).draws

    first = step()
    size = 2.0
    assert_same(step(), 2 * first)


def test_data_that_a_gibbs_draw_closes_over_is_not_stale():
    mean = 0.0
    gibbs = jaxmh.Gibbs(lambda key, x: mean + noise(key, x))

    def draws():
        step = jaxmh.mh_step(KEY, jaxmh.init(normal, 0.0, gibbs), normal, gibbs)[0].position
        return np.r_[step, jaxmh.run(jaxmh.start(KEY, normal, [0.0], gibbs), 1).draws[0]]

    first = draws()
    assert jaxmh.check_proposal(KEY, gibbs, 0.0, log_density=normal).ok
    mean = 1.0
    np.testing.assert_allclose(draws(), first + 1, atol=1e-6)
    assert not jaxmh.check_proposal(KEY, gibbs, 0.0, log_density=normal).ok


def test_a_tuned_langevin_move_enters_light_tails():
    draws = jaxmh.sample(KEY, lambda x: -(x**4) / 4, 0.0, jaxmh.MALA()).draws
    assert_mean(np.mean(draws**4, axis=1), 1)
    assert_mean(np.mean(abs(draws) > 2, axis=1), 2 * stats.gennorm(4, scale=2**0.5).sf(2))


def test_the_statistics_of_a_record_go_on_from_sample_to_run():
    def record(state):
        return jnp.cos(state.position) + state.log_density

    result = sample("MALA", normal, 1.0, record=record, statistics=True, constraints=jaxmh.positive)
    more = jaxmh.run(result.chains, 10, record=record, statistics=result.statistics)
    assert more.statistics.count == result.statistics.count + 640


def test_statistics_of_another_quantity_are_not_added_to():
    chains = jaxmh.start(KEY, normal, np.zeros((4, 2)), CONTINUOUS["RandomWalk"])

    def gap(first, second):
        return lambda state: state.position[first:][:1] - state.position[second:][:1] + np.zeros(2)

    found = jaxmh.run(chains, 5, record=gap(0, 1), statistics=True).statistics
    assert jaxmh.run(chains, 5, record=gap(0, 1), statistics=found).statistics.count == 40
    for other in (None, gap(1, 0)):
        with pytest.raises(ValueError, match="another quantity"):
            jaxmh.run(chains, 5, record=other, statistics=found)


@pytest.mark.slow
def test_a_record_may_hold_a_constant_infinity_but_no_nan():
    def call(record):
        return sample("RandomWalk", normal, 0.0, record=lambda state: record(state.position))

    assert call(lambda x: jnp.array([-jnp.inf, x, jnp.inf])).converged
    with pytest.warns(jaxmh.ConvergenceWarning, match="is not finite"):
        call(jnp.sqrt)
