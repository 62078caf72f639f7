"""Users' functions are traced once, with all that they read."""

import gc
import itertools
import pickle
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.tree_util import Partial
from laws import KEY, assert_law, assert_mean, assert_same, normal, python, rng, run
from scipy import stats

import jaxmh

WALK = jaxmh.RandomWalk(2.0)
MEAN = 0.0


def around_the_global(x):
    return normal(x - MEAN)


def with_a_rule(data, size):
    @jax.custom_jvp
    def f(x):
        return normal(x - data) * size

    f.defjvp(lambda x, t: (f(*x), (data - x[0]) @ t[0] * size))
    return f


def with_a_reverse_rule(data, size):
    @jax.custom_vjp
    def f(x):
        return normal(x - data) * size

    f.defvjp(lambda x: (f(x), x), lambda x, g: (g * size * (data - x),))
    return f


def _recursion(data, size, x):
    def step(total, pair):
        return 0.5 * total + size * jnp.tanh(pair[0] - pair[1] + data[0]), total

    return normal(lax.scan(step, 0 * x[0], (x, data), reverse=True)[1])


def _system(data, size, x):
    return normal(jnp.linalg.solve(size * jnp.eye(3) + jnp.outer(x, x), jnp.asarray(data)))


FORMS = {
    "plain": lambda data, size: lambda x: normal(x - data) * size,
    "partial": lambda data, size: Partial(lambda d, s, x: normal(x - d) * s, data, size),
    "jit": lambda data, size: jax.jit(lambda x: normal(x - data) * size),
    "scan": lambda data, size: lambda x: _recursion(data, size, x),
    "cond": lambda data, size: (
        lambda x: lax.cond(x[0] > 0, lambda: normal(x - data), lambda: size * normal(x))
    ),
    "remat": lambda data, size: jax.checkpoint(lambda x: normal(x - data) * size),
    "solve": lambda data, size: lambda x: _system(data, size, x),
    "scatter": lambda data, size: lambda x: normal(x.at[np.array([0, 0])].add(data[1:] * size)),
    "special": lambda data, size: (
        lambda x: jax.scipy.stats.gamma.logpdf(jnp.exp(x), size, scale=np.exp(data)).sum()
    ),
    "power": lambda data, size: lambda x: -jnp.sum((1 + (x - data) ** 2.0) ** size),
    "custom_jvp": with_a_rule,
    "custom_vjp": with_a_reverse_rule,
}


@pytest.mark.parametrize("form", FORMS)
def test_new_data_under_a_new_function_is_seen_and_compiles_nothing(form, compilations):
    starts = jnp.asarray(rng().normal(size=(8, 3)))
    for turn, size in enumerate((1.7, 4.2)):
        log_density = FORMS[form](rng(turn).normal(size=3), size)
        compilations.clear()
        states = run(log_density, starts, jaxmh.MALA(), 3).chains.states
        assert turn == 0 or compilations == []
        value, slope = jax.vmap(jax.value_and_grad(log_density))(states.position)
        np.testing.assert_allclose(states.log_density, value, rtol=1e-4, atol=1e-5)
        np.testing.assert_allclose(states.gradient, slope, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_chains_keep_the_data_that_they_were_started_with(form):
    def started(data):
        return jaxmh.start(KEY, FORMS[form](data, 1.7), np.ones((8, 3)), jaxmh.MALA())

    data = np.ones(3, jnp.result_type(float))
    chains, expected = started(data), jaxmh.run(started(data.copy()), 5).draws
    data += 5
    assert_same(jaxmh.run(chains, 5).draws, expected)


def test_each_start_keeps_its_own_global(monkeypatch):
    made = []
    for mean in (0.0, 3.0, 6.0):
        monkeypatch.setattr(sys.modules[__name__], "MEAN", mean)
        chains = jaxmh.start(KEY, around_the_global, np.zeros(500), WALK)
        made.append((mean, chains, jaxmh.init(around_the_global, 0.0, WALK)))
    for mean, chains, state in made:
        assert_law(jaxmh.run(chains, 1, 200).draws, stats.norm(mean))
        for key in jax.random.split(jax.random.key(0), 9):
            state, _ = jaxmh.mh_step(key, state, around_the_global, WALK)
            assert state.log_density == pytest.approx(normal(state.position - mean))


def test_a_rule_that_only_the_gradient_reads_is_captured_too():
    def slope(factor):
        f = jax.custom_jvp(normal)
        f.defjvp(lambda x, t: (normal(x[0]), -factor * x[0] * t[0]))
        return jaxmh.init(f, 1.0, jaxmh.MALA()).gradient

    assert [slope(1.0), slope(2.0)] == [-1, -2]


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("bind", [Partial, lambda f, data: lambda x: f(data, x)])
def test_float64_data_that_is_edited_in_place(bind):
    data, kept = np.zeros(2), []
    log_density = bind(lambda data, x: normal(x - data), data)
    for mean in (0, 4):
        data[:] = mean
        kept.append(jaxmh.sample(KEY, log_density, np.zeros(2), jaxmh.MALA(), num_chains=64))
        assert_mean(kept[-1].draws.mean(axis=1), mean)


def test_a_function_is_traced_once_and_a_new_one_compiles_nothing(compilations):
    def fit(mean):
        def log_density(x):
            calls.append(None)
            return normal(x - mean)

        def draw(key, x):
            return x + (1 + mean) * jax.random.normal(key)

        calls, proposal = [], jaxmh.Symmetric(draw)
        state = jaxmh.init(log_density, 0.0, proposal)
        for key in keys:
            state, _ = jaxmh.mh_step(key, state, log_density, proposal)
        jaxmh.sample(KEY, log_density, 0.0, record=lambda state: state.position - mean)
        return len(calls)

    keys = list(jax.random.split(jax.random.key(0), 3))
    assert fit(0.0) == 2
    compilations.clear()
    keys = list(jax.random.split(jax.random.key(1), 3))
    assert fit(2.5) == 2
    assert [name for name in compilations if "key" not in name] == []


def test_mh_step_follows_the_function_that_it_is_given():
    state = jaxmh.init(Partial(lambda mean, x: normal(x - mean), 0.0), 0.0, WALK)
    stay = jaxmh.Symmetric(lambda key, x: x)
    for mean in (1.0, 2.0):
        state = state.replace(log_density=state.log_density - 100)
        state, _ = jaxmh.mh_step(KEY, state, Partial(lambda m, x: normal(x - m), mean), stay)
        assert state.log_density == -0.5 * mean**2


def test_states_of_different_targets_share_a_scan():
    def sweep(state, key):
        other = jax.random.normal(key)
        return jaxmh.init(lambda x: normal(x - other), state.position, WALK), other

    last, others = lax.scan(
        sweep, jaxmh.init(normal, 0.0, WALK), jax.random.split(jax.random.key(0), 3)
    )
    assert last.log_density == pytest.approx(-0.5 * others[-1] ** 2)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_nothing_global_keeps_the_data(array, wrap):
    def use():
        data = array(rng().normal(size=777))
        log_density = wrap(lambda x: normal(x - data))
        jaxmh.sample(KEY, log_density, 0.0, jaxmh.MALA(), num_chains=32)
        jaxmh.mh_step(KEY, jaxmh.init(log_density, 0.0, WALK), log_density, WALK)
        return weakref.ref(data)

    data = use()
    gc.collect()
    assert data() is None
    assert not [x for x in jax.live_arrays() if x.shape == (777,)]


def test_products_are_at_full_precision_unless_less_is_asked_for():
    def precisions(log_density):
        chains = jaxmh.start(KEY, log_density, np.zeros((4, 2)), jaxmh.MALA())
        lowered = jax.jit(lambda chains: jaxmh.run(chains, 2).draws).trace(chains)
        lines = lowered.lower(lowering_platforms=("cuda",)).as_text().splitlines()
        return {"HIGHEST" in line for line in lines if "dot_general" in line}

    design = rng().normal(size=(5, 2))
    assert precisions(jax.jit(lambda x: normal(design @ x))) == {True}
    assert precisions(lambda x: normal(jnp.matmul(design, x, precision="default"))) == {False}
    with jax.default_matmul_precision("tensorfloat32"):
        assert precisions(lambda x: normal(design @ x)) == {False}


@pytest.mark.slow
def test_a_loop_whose_test_sits_on_the_edge_of_rounding_ends():
    program = """
import faulthandler, jax, jax.numpy as jnp, jaxmh, numpy as np
faulthandler.dump_traceback_later(120, exit=True)
anomalies = np.linspace(0.1, 6, 12)
def log_density(x):
    e = 0.9 * jax.nn.sigmoid(x)
    residual = lambda E: E - e * jnp.sin(E) - anomalies
    E = jax.lax.while_loop(lambda E: jnp.abs(residual(E)).max() > 1e-5,
                           lambda E: E - 0.5 * residual(E), jnp.asarray(anomalies) + 0 * e)
    return -0.5 * x**2 - 0.01 * E.sum()
starts = np.linspace(-2, 2, 4096)
def go():
    return jaxmh.run(jaxmh.start(jax.random.key(0), log_density, starts, jaxmh.RandomWalk()), 200)
print(go().accept_rate.mean() > 0.5, jax.jit(go)().accept_rate.mean() > 0.5)
"""
    assert python(program) == "True True\n"


def many_leaves(kind, p):
    x = list(p.values())
    if kind == "stacked":
        return normal(jnp.stack([leaf.sum() for leaf in x]) - np.arange(len(x), dtype=float))
    if kind == "raveled":
        return normal(jnp.cumsum(jnp.concatenate([leaf.ravel() for leaf in x])))
    total = 0.0
    for index, (before, leaf) in enumerate(itertools.pairwise(x)):
        total -= jnp.sum((leaf - 0.1 * index * before.sum()) ** 2)
        total += jnp.sin(leaf).sum()
    return total


@pytest.mark.parametrize("shapes", [[()], [(), (2,), (2, 3)]])
@pytest.mark.parametrize("kind", ["stacked", "raveled", "looped"])
def test_many_leaves_give_the_same_numbers_from_a_short_program(kind, shapes):
    def chains(count):
        forms = [shapes[n % len(shapes)] for n in range(count)]
        starts = {f"p{n:03}": rng(n).random((4, *shape)) for n, shape in enumerate(forms)}
        return jaxmh.start(KEY, lambda p: many_leaves(kind, p), starts, jaxmh.MALA())

    def length(chains):
        flat = jnp.zeros((chains.space.size, 4))
        return len(jax.make_jaxpr(lambda t: t.evaluate(flat, gradient=True))(chains.target).eqns)

    few = chains(60)
    value, slope = jax.vmap(jax.value_and_grad(lambda p: many_leaves(kind, p)))(few.positions)
    np.testing.assert_allclose(few.states.log_density, value, rtol=1e-5)
    jax.tree.map(lambda *x: np.testing.assert_allclose(*x, 1e-4, 1e-4), few.states.gradient, slope)
    assert length(chains(120)) < length(few) + 20


def test_a_result_is_pickled_with_its_data_and_goes_on_if_its_function_can_follow(monkeypatch):
    result = jaxmh.sample(
        KEY, around_the_global, 0.0, jaxmh.MALA(), constraints=None, num_chains=32
    )
    sent = pickle.dumps(result)
    monkeypatch.setattr(sys.modules[__name__], "MEAN", 5.0)
    arrived = pickle.loads(sent)
    assert_same((arrived.draws, arrived.problems), (result.draws, result.problems))
    assert_same(jaxmh.run(arrived.chains, 5).draws, jaxmh.run(result.chains, 5).draws)

    local = run(lambda x: normal(x), np.zeros(4), WALK, 3)
    arrived = pickle.loads(pickle.dumps(local))
    assert_same(arrived.draws, local.draws)
    with pytest.raises(ValueError, match="with_target"):
        jaxmh.run(arrived.chains)
    assert_same(jaxmh.run(arrived.chains.with_target(normal)).draws, jaxmh.run(local.chains).draws)


@pytest.mark.slow
def test_a_result_arrives_from_a_worker(tmp_path):
    (tmp_path / "model.py").write_text("""
import jax, jaxmh, numpy as np
def log_density(mean, p):
    return -0.5 * (p["x"] - mean) ** 2 - p["rate"]
def draw(key, x):
    return x + jax.random.normal(key)
def fit(mean):
    kernel = jaxmh.Cycle(jaxmh.Block("x", jaxmh.Symmetric(draw)), jaxmh.Block("rate", jaxmh.HMC()))
    return jaxmh.sample(jax.random.key(0), jax.tree_util.Partial(log_density, mean),
                        {"x": 0.0, "rate": 1.0}, kernel, constraints={"rate": jaxmh.positive})
""")
    program = f"""
import multiprocessing, sys
sys.path.insert(0, {str(tmp_path)!r})
import jaxmh, model
with multiprocessing.get_context("spawn").Pool(1) as pool:
    result = pool.apply(model.fit, [3.0])
print(result.converged, round(float(jaxmh.run(result.chains).draws["x"].mean())))
"""
    assert python(program) == "True 3\n"


@pytest.mark.parametrize("mode", [jax.debug_nans, jax.debug_infs, jax.disable_jit])
def test_jaxs_debugging_modes(mode, monkeypatch):
    def log_density(x):
        return jnp.log(x) - x

    monkeypatch.setattr(sys, "stderr", object())
    with mode(True):
        result = jaxmh.sample(KEY, log_density, 1.0, jaxmh.MALA(), num_chains=64)
        chains = jaxmh.warmup(result.chains.with_target(log_density), 10)
        found = jaxmh.run(chains, 10, statistics=True).statistics
        jaxmh.mh_step(KEY, jaxmh.init(log_density, 1.0, WALK), log_density, WALK)
        assert jaxmh.diagnose(result.draws).converged
    assert found.count == 640
    assert_mean(result.draws.mean(axis=1), 2)
