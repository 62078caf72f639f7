import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from laws import KEY, assert_law, assert_same, keep_nothing, keys, normal, python, rng, run
from scipy import stats

import jaxmh
from jaxmh.base import limits
from jaxmh.engine.chains import Chains

WALK = jaxmh.RandomWalk(0.7)
CUSTOM = jaxmh.Symmetric(lambda key, x: x + jax.random.normal(key, x.shape))


def box(x):
    """No rounding can change a decision here, so equal noise must give equal bits."""
    inside = [jnp.all(abs(leaf) < 2) for leaf in jax.tree.leaves(x)]
    return jnp.where(jnp.array(inside).all(), 0.0, -jnp.inf)


def assert_same_path(left, right):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), left.draws, right.draws)
    np.testing.assert_allclose(left.accept_rate, right.accept_rate, rtol=1e-6)
    assert left.chains.num_steps == right.chains.num_steps


@pytest.mark.parametrize("proposal", [WALK, CUSTOM])
@pytest.mark.parametrize("runner", [jaxmh.run, jax.jit(jaxmh.run, static_argnums=1)])
def test_37_steps_then_63_are_100(proposal, runner):
    chains = jaxmh.start(KEY, normal, np.zeros((3001, 7)), proposal)
    whole, first = runner(chains, 100), runner(chains, 37)
    second = runner(first.chains, 63)
    assert_same(jnp.concatenate([first.draws, second.draws], axis=1), whole.draws)
    assert_same(second.chains, whole.chains)


@pytest.mark.parametrize("thin", [3, 257, 600])
def test_draw_k_is_the_state_after_k_plus_one_times_thin_steps(thin):
    chains = jaxmh.start(KEY, normal, np.zeros((5, 2)), WALK)
    every, thinned = jaxmh.run(chains, 7 * thin), jaxmh.run(chains, 7, thin)
    assert_same(thinned.draws, every.draws[:, thin - 1 :: thin])
    moved = np.diff(every.draws[..., 0], axis=1, prepend=0) != 0
    np.testing.assert_allclose(thinned.accept_rate, moved.mean(axis=1), rtol=1e-6)


def test_noise_does_not_depend_on_cores_or_on_other_chains(monkeypatch):
    results = []
    for cores in (1, 3, 16):
        monkeypatch.setattr(limits, "available_cores", lambda cores=cores: cores)
        results.append(run(box, np.zeros((3001, 5)), WALK, 40).draws)
    assert_same(results[0], results[1])
    assert_same(results[0], results[2])
    np.testing.assert_allclose(
        run(box, np.zeros((2, 5)), WALK, 40).draws, results[0][:2], atol=1e-5
    )


@pytest.mark.parametrize("seed", range(6))
def test_every_driver_takes_the_same_path(seed, monkeypatch):
    random = rng(seed)
    count, num_draws = int(random.choice([1, 2, 17, 700])), int(random.choice([1, 13, 131, 300]))
    thin = [1, 1, 2, 7, 131, 300][seed]
    shapes = [tuple(random.integers(1, 4, random.integers(3))) for _ in range(1 + seed % 3)]
    starts = {f"leaf{i}": np.zeros((count, *shape)) for i, shape in enumerate(shapes)}
    chains = jaxmh.start(KEY, box, starts, jaxmh.RandomWalk(0.3))
    num_draws = min(num_draws, 13) if thin > 100 else num_draws

    eager = jaxmh.run(chains, num_draws, thin)
    assert [x.shape for x in eager.draws.values()] == [(count, num_draws, *s) for s in shapes]
    assert_same(jax.tree.map(lambda x: x[:, -1], eager.draws), eager.chains.states.position)
    assert_same_path(eager, jax.jit(lambda: jaxmh.run(chains, num_draws, thin))())
    monkeypatch.setattr(Chains, "platform", "gpu")
    assert_same_path(eager, jax.jit(lambda: jaxmh.run(chains, num_draws, thin))())


def test_the_accelerator_loop_lowers_for_cuda_with_fixed_trip_counts(monkeypatch):
    chains = jaxmh.start(KEY, normal, np.zeros((64, 3)), jaxmh.RandomWalk(cholesky=np.eye(3)))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    go = jax.jit(lambda chains: jaxmh.run(chains, 263, 3).draws)
    assert "while[" not in str(go.trace(chains).jaxpr)
    assert "HIGHEST" in go.trace(chains).lower(lowering_platforms=("cuda",)).as_text()


def test_run_can_be_scanned():
    def piece(chains, _):
        result = jaxmh.run(chains, 5)
        return result.chains, result.draws

    chains = jaxmh.start(KEY, box, np.zeros(8), WALK)
    _, pieces = jax.lax.scan(piece, chains, length=4)
    np.testing.assert_allclose(np.hstack(pieces), jaxmh.run(chains, 20).draws, atol=1e-5)


@pytest.mark.parametrize("bind", [Partial, lambda f, mean: lambda x: f(mean, x)])
def test_run_can_be_vmapped_over_data_sets(bind):
    def fit(key, mean):
        target = bind(lambda mean, x: normal(x - mean), mean)
        return run(target, np.zeros(2000), jaxmh.RandomWalk(2), 1, 200, key).draws

    means = jnp.array([-3, 0, 5], float)
    draws = jax.vmap(fit)(keys(3), means)
    assert_law(draws - means[:, None, None], stats.norm())


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_record_chooses_what_is_kept(wrap):
    chains = jaxmh.start(KEY, normal, {"a": np.zeros(50), "b": np.ones((50, 2))}, WALK)

    def record(state):
        return {"a": state.position["a"], "lp": state.log_density, "up": state.position["b"] > 0}

    def go(record):
        return wrap(lambda chains: jaxmh.run(chains, 9, 2, record=record).draws)(chains)

    full, chosen = go(None), go(record)
    assert_same((chosen["a"], chosen["up"]), (full["a"], full["b"] > 0))
    np.testing.assert_allclose(chosen["lp"], jax.vmap(jax.vmap(normal))(full), rtol=1e-5)
    assert go(keep_nothing) is None


def test_the_step_count_passes_2_to_the_32():
    chains = jaxmh.start(KEY, box, np.zeros(4), WALK)
    late = chains.replace(step=jnp.array([2**32 - 3, 0], np.uint32))
    whole, first = jaxmh.run(late, 6), jaxmh.run(late, 3)
    assert whole.chains.num_steps == 2**32 + 3
    assert_same(jaxmh.run(first.chains, 3).draws, whole.draws[:, 3:])
    wrapped = first.chains.replace(step=chains.step)
    assert not np.array_equal(jaxmh.run(wrapped, 3).draws, whole.draws[:, 3:])


def test_twenty_runs_on_new_data_compile_once(compilations):
    def log_density(data, x):
        return normal(data - x)

    jax.clear_caches()
    length = 10
    for index in range(20):
        target = Partial(log_density, rng(index).normal(size=10))
        result = run(target, np.zeros(64), jaxmh.RandomWalk(0.1 + index), length)
        length += result.backend.name == "threads"  # elsewhere it is part of the program
        if index == 0:
            assert compilations
            compilations.clear()
    assert not compilations


@pytest.mark.parametrize("form", [float, np.atleast_1d, jnp.atleast_1d, lambda x: np.full(50, x)])
def test_a_density_whose_data_was_assigned_anew_is_not_stale(form):
    def log_density(x):
        return normal(x - jnp.mean(data))

    for mean in (0.0, 50.0):
        data = form(mean)
        assert_law(run(log_density, np.full(500, mean), WALK, 1, 100).draws, stats.norm(mean))
        state = jaxmh.init(log_density, mean, WALK)
        assert jaxmh.mh_step(KEY, state, log_density, WALK)[1].accept_prob > 1e-3


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_dtypes_are_kept_on_every_thread(dtype):
    result = run(normal, rng().normal(size=(20_000, 2)).astype(dtype), WALK, 20)
    assert result.draws.dtype == result.chains.states.log_density.dtype == dtype
    assert_law(result.draws[:, -1], stats.norm())


def test_running_leaves_earlier_results_untouched():
    starts = np.zeros((600, 20), np.float32)
    first = run(normal, starts, WALK, 3)
    kept = jax.tree.map(np.array, first)
    jaxmh.run(first.chains, 3)
    assert_same(jax.tree.map(np.asarray, first), kept)
    assert not starts.any()


def test_importing_changes_no_setting():
    program = """
import os, jax
before = dict(os.environ), dict(jax.config.values)
import jaxmh
print(before == (dict(os.environ), dict(jax.config.values)))
"""
    assert python(program) == "True\n"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("wrap", ["", "jax.jit"])
@pytest.mark.parametrize(("num_draws", "thin"), [(2500, 1), (1, 30_000)])
def test_peak_memory_follows_the_draws_kept(wrap, num_draws, thin):
    program = f"""
import jax, jaxmh, numpy as np
def peak():
    return 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
chains = jaxmh.start(jax.random.key(0), lambda x: -x @ x, np.zeros((4096, 25)), jaxmh.RandomWalk())
jaxmh.run(chains, 1)
before = peak()
draws = {wrap}(lambda c: jaxmh.run(c, {num_draws}, {thin}).draws)(chains).block_until_ready()
print(peak() - before - draws.nbytes)
"""
    assert int(python(program)) < 150 * 2**20


@pytest.mark.slow
def test_a_billion_hopeless_moves_are_all_rejected():
    downhill = jaxmh.Symmetric(lambda key, x: 1 - x)
    result = run(lambda x: -40 * x, np.zeros(10_000), downhill, 1, 100_000)
    assert not np.any(result.accept_rate)


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("count", [100, 2048, 50_000])
def test_a_sum_over_data_keeps_its_precision_in_the_loop(count):
    y = rng().normal(size=count).astype(np.float32)
    chains = run(lambda mean: normal(y - mean), np.zeros(128), jaxmh.RandomWalk(0.01), 20).chains
    exact = -0.5 * np.sum((y[:, None].astype(float) - np.asarray(chains.positions)) ** 2, axis=0)
    np.testing.assert_allclose(chains.states.log_density, exact, rtol=8 * 2.0**-23)
