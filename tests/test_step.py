import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from laws import KEY, RULES, assert_law, assert_mean, assert_same, keys, normal, rng
from scipy import stats

import jaxmh
from jaxmh.core.acceptance import decide

WALK = jaxmh.RandomWalk(2.0)


def squared_rule(log_u):
    """α(u) = (u + u²) / (1 + u + u²), written for scalars only."""
    terms = jnp.array([0.0, log_u, 2 * log_u])
    return jax.nn.logsumexp(terms[1:]) - jax.nn.logsumexp(terms)


@pytest.mark.parametrize("rule", [*RULES, squared_rule])
def test_scanned_and_vmapped_steps_keep_the_target(rule):
    def chain(key, x):
        def step(state, key):
            return jaxmh.mh_step(key, state, normal, WALK, acceptance=rule)

        return jax.lax.scan(step, jaxmh.init(normal, x, WALK), jax.random.split(key, 20))

    starts = rng().normal(size=20_000)
    states, info = jax.jit(jax.vmap(chain))(keys(len(starts)), starts)
    assert_law(states.position, stats.norm())
    np.testing.assert_allclose(states.log_density, -0.5 * states.position**2, rtol=1e-6)
    assert_mean((np.asarray(info.accepted) - np.asarray(info.accept_prob)).mean(axis=1), 0)
    if rule is jaxmh.metropolis:
        assert_mean(np.mean(info.accepted, axis=1), 0.5)


@pytest.mark.parametrize("rule", RULES)
def test_rules_balance_and_survive_extremes(rule):
    log_u = jnp.linspace(-30, 30, 61)
    np.testing.assert_allclose(rule(log_u), log_u + rule(-log_u), atol=1e-5)
    extremes = jnp.array([1000, jnp.inf, -1000, -jnp.inf, jnp.nan])
    for threshold in (0.0, np.log(2.0**-64)):
        info = decide(extremes, jnp.full(5, threshold), rule)
        assert info.accept_prob.tolist() == [1, 1, 0, 0, 0]
        assert info.accepted.tolist() == [True, True, False, False, False]
        assert info.nan.tolist() == [False] * 4 + [True]


def test_the_langevin_move_from_one_to_zero():
    proposal = jaxmh.Asymmetric(
        lambda key, x: jnp.zeros_like(x), lambda y, given: -0.5 * (y - given / 2) ** 2
    )
    state = jaxmh.init(normal, 1.0, proposal)
    _, info = jaxmh.mh_step(KEY, state, normal, proposal, jaxmh.barker)
    assert jax.scipy.special.logit(info.accept_prob) == pytest.approx(0.125, abs=1e-6)


def test_a_kernel_stands_in_for_a_proposal():
    state = jaxmh.init(normal, [1.0, 2.0], WALK)
    kernel = jaxmh.MH(WALK, acceptance=jaxmh.barker)
    bare = jaxmh.mh_step(KEY, state, normal, WALK, acceptance=jaxmh.barker)
    assert_same(jaxmh.mh_step(KEY, state, normal, kernel), bare)
    with pytest.raises(ValueError, match="Give the rule once"):
        jaxmh.mh_step(KEY, state, normal, kernel, acceptance=jaxmh.metropolis)


@pytest.mark.usefixtures("x64")
def test_dtypes_are_kept():
    position = {"a": np.zeros(2, np.float32), "b": np.float64(1)}

    def log_density(x):
        return normal(x["a"].astype(float)) + normal(x["b"])

    state = jaxmh.init(log_density, position, WALK)
    state, _ = jaxmh.mh_step(KEY, state, log_density, WALK)
    assert (state.position["a"].dtype, state.position["b"].dtype) == (np.float32, np.float64)
    flip = jaxmh.Symmetric(lambda key, x: -x)
    state, _ = jaxmh.mh_step(KEY, jaxmh.init(normal, np.int8([1]), flip), normal, flip)
    assert_same(np.asarray(state.position), np.int8([-1]))


def test_new_data_scales_and_parameters_compile_nothing(compilations):
    def log_density(mean, x):
        return normal(x - mean)

    def draw(width, key, x):
        return x + width * jax.random.normal(key)

    def step(value):
        target = Partial(log_density, np.array(value))
        for proposal in (jaxmh.RandomWalk(value), jaxmh.Symmetric(Partial(draw, value))):
            jaxmh.mh_step(KEY, jaxmh.init(target, 0.0, proposal), target, proposal)

    jax.clear_caches()
    step(1.0)
    assert compilations
    compilations.clear()
    step(2.5)
    assert not compilations


def test_any_callable_is_a_log_density():
    class Unhashable:
        __hash__ = None

        def __call__(self, x):
            return normal(x)

    for log_density in (Unhashable(), Unhashable().__call__, functools.partial(normal)):
        assert jaxmh.init(log_density, 2.0, WALK).log_density == -2


def test_mh_step_refuses_what_is_not_one_fitting_state():
    state = jaxmh.init(normal, 0.0, WALK)
    with pytest.raises(TypeError, match=r"jaxmh\.init"):
        jaxmh.mh_step(KEY, 0.0, normal, WALK)
    with pytest.raises(ValueError, match="one chain"):
        jaxmh.mh_step(KEY, jax.tree.map(lambda x: jnp.stack([x, x]), state), normal, WALK)
    whole = jaxmh.init(normal, 1, jaxmh.Symmetric(lambda key, x: -x))
    with pytest.raises(ValueError, match="another proposal"):
        jaxmh.mh_step(KEY, whole, normal, WALK)
