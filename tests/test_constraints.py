import jax
import jax.numpy as jnp
import numpy as np
import pytest
from laws import KEY, assert_law, assert_mean, gamma3, normal, rng
from scipy import stats

import jaxmh

N = 10_000
MIXED = jaxmh.interval([-np.inf, 1, -np.inf, -2], [np.inf, np.inf, 3, 5])


def last_draws(log_density, start, constraints, kernel):
    starts = jax.tree.map(lambda x: np.tile(x, (N, *[1] * np.ndim(x))), start)
    chains = jaxmh.start(KEY, log_density, starts, kernel, constraints=constraints)
    return jax.tree.map(lambda x: np.asarray(x[:, -1]), jaxmh.run(chains, 1, 300).draws)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("constraint", [jaxmh.positive, MIXED, jaxmh.simplex, jaxmh.ordered])
def test_jacobians_and_inverses_match_autodiff(constraint):
    for free in [np.zeros(4), *rng().normal(0, 3, (5, 4))]:
        jacobian = jax.jacobian(lambda u: constraint.forward(u)[:4])(jnp.asarray(free))
        assert constraint.log_jacobian(free).sum() == pytest.approx(np.linalg.slogdet(jacobian)[1])
        np.testing.assert_allclose(constraint.inverse(constraint.forward(free)), free, atol=1e-8)
        assert constraint.inside(constraint.forward(free)).all()


@pytest.mark.parametrize("kernel", [jaxmh.RandomWalk(0.6), jaxmh.HMC(0.2, 4)])
def test_each_constraint_gives_its_law(kernel):
    def log_density(p):
        beta = jnp.log(p["unit"] - 1) + 2 * jnp.log(3 - p["unit"])
        dirichlet = jnp.log(p["more"]["weights"]) @ jnp.array([0.0, 1, 2])
        return gamma3(p["rate"]) + beta + dirichlet + normal((p["more"]["pair"], p["free"]))

    more = {"weights": np.array([0.2, 0.3, 0.5]), "pair": np.array([0, 1])}
    constraints = {
        "rate": jaxmh.positive,
        "unit": jaxmh.interval(1, 3),
        "more": {"weights": jaxmh.simplex, "pair": jaxmh.ordered},
    }
    draws = last_draws(
        log_density, {"rate": 1, "unit": 2, "free": 0, "more": more}, constraints, kernel
    )
    assert_law(draws["rate"], stats.gamma(3))
    assert_law(draws["unit"], stats.beta(2, 3, loc=1, scale=2))
    assert_law(draws["free"], stats.norm())
    assert_law(draws["more"]["weights"][:, 0], stats.beta(1, 5))
    assert_mean(draws["more"]["weights"], np.array([1, 2, 3]) / 6)
    assert_mean(draws["more"]["pair"], np.array([-1, 1]) / np.sqrt(np.pi))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_users_see_the_natural_space_and_density(wrap):
    def go(starts):
        chains = jaxmh.start(KEY, gamma3, starts, jaxmh.MALA(0.5), constraints=jaxmh.positive)
        return (
            chains.positions,
            jaxmh.run(chains, 5).draws,
            jaxmh.run(chains, 5, record=lambda s: s),
        )

    starts = np.float32([1, 2, 5])
    positions, draws, recorded = wrap(go)(starts)
    np.testing.assert_allclose(positions, starts, rtol=1e-6)
    np.testing.assert_allclose(recorded.draws.position, draws, rtol=1e-5)
    np.testing.assert_allclose(recorded.draws.log_density, 2 * np.log(draws) - draws, atol=1e-5)


def test_a_pole_on_the_boundary_is_never_hit():
    def arcsine(x):
        return -0.5 * (jnp.log(x) + jnp.log1p(-x))

    draws = last_draws(arcsine, 0.5, jaxmh.interval(0, 1), jaxmh.RandomWalk(10))
    assert_law(draws, stats.arcsine())


@pytest.mark.parametrize(
    ("starts", "constraints", "message"),
    [
        ([1, 0, -1], jaxmh.positive, "chains 1, 2 is not strictly inside"),
        ([[0.5, 0.6]], jaxmh.simplex, "not strictly inside"),
        ([[1, 1]], jaxmh.ordered, "not strictly inside"),
        ([0.5], jaxmh.simplex, "last axis of 2 or more"),
        ([[2, 2]], MIXED, "do not fit"),
        ({"a": [1]}, {"b": jaxmh.positive}, "names {'b'}"),
        ({"a": [1]}, {"a": "positive"}, "must be jaxmh.positive"),
        ([[1, 1]], [jaxmh.positive, None], "pytree of them like the position"),
    ],
)
def test_bad_constraints_are_named(starts, constraints, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxmh.start(KEY, normal, starts, jaxmh.RandomWalk(), constraints=constraints)


def test_empty_intervals_and_proposals_with_their_own_support_are_refused():
    with pytest.raises(ValueError, match="low < high"):
        jaxmh.interval(1, 1)
    with pytest.raises(ValueError, match="assumes its own support"):
        jaxmh.start(KEY, gamma3, [2.0], jaxmh.LogNormalWalk(), constraints=jaxmh.positive)
