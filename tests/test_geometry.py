"""Angles, unit vectors and matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from laws import KEY, assert_law, assert_mean, normal, rng
from scipy import special, stats

import jaxmh

N = 10_000
CLOCK = jaxmh.periodic(0, 24)
KERNELS = [jaxmh.RandomWalk(0.25), jaxmh.HMC(0.1, 6)]
SCALE = np.array([[2, 0.5, 0], [0.5, 1, -0.3], [0, -0.3, 0.5]])


def after_steps(log_density, starts, constraints, kernel, steps=20):
    chains = jaxmh.start(KEY, log_density, starts, kernel, constraints=constraints)
    result = jaxmh.run(chains, 1, steps)
    assert result.accept_rate.mean() > 0.1
    return jax.tree.map(lambda x: np.asarray(x[:, 0]), result.draws)


def near_midnight(hour):
    return 2 * jnp.sum(jnp.cos((hour - 23.5) * np.pi / 12))


def hours(count):
    return (23.5 + stats.vonmises(2).rvs(count, rng()) * 12 / np.pi) % 24


def assert_near_midnight(draws):
    assert ((draws >= 0) & (draws < 24)).all()
    assert_law(((draws - 11.5) % 24 - 12) * np.pi / 12, stats.vonmises(2))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("side", [2, 4])
@pytest.mark.parametrize(
    ("constraint", "offset"), [(jaxmh.correlation_cholesky, -1), (jaxmh.positive_definite, 0)]
)
def test_matrix_jacobians_and_inverses_match_autodiff(constraint, offset, side):
    lower = np.tril_indices(side, offset)
    for free in [np.zeros(len(lower[0])), *rng().normal(0, 1.5, (4, len(lower[0])))]:
        jacobian = jax.jacobian(lambda u: constraint.forward(u)[lower])(jnp.asarray(free))
        assert constraint.log_jacobian(free).sum() == pytest.approx(
            np.linalg.slogdet(jacobian)[1], abs=1e-7
        )
        np.testing.assert_allclose(constraint.inverse(constraint.forward(free)), free, atol=1e-6)
        assert constraint.inside(constraint.forward(free)).all()


@pytest.mark.parametrize("kernel", KERNELS)
def test_exact_draws_stay_exact(kernel):
    def log_density(p):
        diagonal, w = jnp.diagonal(p["factor"], axis1=-2, axis2=-1), p["wishart"]
        lkj = jnp.sum(jnp.log(diagonal[:, 1:]) @ jnp.array([3.0, 2]))
        wishart = jnp.linalg.slogdet(w)[1] - 0.5 * jnp.sum(np.linalg.inv(SCALE).astype(w.dtype) * w)
        return near_midnight(p["hour"]) + 3 * p["axis"][2] + lkj + wishart

    # The correlations of a Wishart matrix with 6 degrees of freedom in 3 dimensions are LKJ(2).
    spread = np.linalg.cholesky(stats.wishart(6, np.eye(3)).rvs((N, 2), np.random.default_rng(1)))
    starts = {
        "hour": hours(N),
        "axis": stats.vonmises_fisher([0, 0, 1], 3).rvs(N, np.random.default_rng(2)),
        "factor": spread / np.linalg.norm(spread, axis=-1, keepdims=True),
        "wishart": stats.wishart(6, SCALE).rvs(N, np.random.default_rng(3)),
    }
    constraints = {
        "hour": CLOCK,
        "axis": jaxmh.unit_vector,
        "factor": jaxmh.correlation_cholesky,
        "wishart": jaxmh.positive_definite,
    }
    draws = after_steps(log_density, starts, constraints, kernel.scaled(np.float32(0.5)), 30)
    assert_near_midnight(draws["hour"])
    assert_law(1 - draws["axis"][:, 2], stats.truncexpon(6, scale=1 / 3))
    assert_law(
        (draws["factor"][:, 1] @ draws["factor"][:, 1].mT)[:, 2, 1], stats.beta(2.5, 2.5, -1, 2)
    )
    assert_law(draws["wishart"][:, 0, 0], stats.chi2(6, scale=2))
    assert_mean(draws["wishart"].reshape(N, -1), 6 * SCALE.ravel())


def test_a_gibbs_draw_of_an_angle_keeps_the_law_beside_a_walk():
    def draw(key, p):
        phase = jax.random.categorical(
            key, jax.vmap(near_midnight)(grid := jnp.arange(0.01, 24, 0.02))
        )
        return grid[phase]

    kernel = jaxmh.Cycle(jaxmh.Block("a", jaxmh.Gibbs(draw)), jaxmh.RandomWalk(0.4))
    draws = after_steps(lambda p: near_midnight(p["a"]), {"a": hours(N)}, CLOCK, kernel, 2)
    assert_near_midnight(draws["a"])


@pytest.mark.slow
@pytest.mark.parametrize("statistics", [False, True])
def test_an_angle_is_summarised_as_one(statistics, tmp_path):
    options = {"constraints": CLOCK, "statistics": statistics, "checkpoint": tmp_path}
    for _ in range(2):
        result = jaxmh.sample(KEY, lambda x: 10 * near_midnight(x), np.array([12, 30]), **options)
        found = result.diagnosis()
        assert result.converged
        np.testing.assert_allclose(found.mean, 23.5, atol=0.02)
        np.testing.assert_allclose(found.sd, stats.vonmises(20).std() * 12 / np.pi, 0.02)
    if not statistics:
        np.testing.assert_allclose(found.quantiles[0], [22.08, 23.5, 0.92], atol=0.04)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("constraint", "start", "log_density", "exact"),
    [
        (CLOCK, 0.0, near_midnight, np.log(24 * special.i0(2))),
        (CLOCK, 0.0, lambda x: 0 * x, np.log(24)),
        (jaxmh.unit_vector, np.eye(3)[0], lambda x: x[2], np.log(4 * np.pi * np.sinh(1))),
        (jaxmh.correlation_cholesky, np.eye(3), lambda x: 0 * x[1, 0], np.log(2 * np.pi)),
        (jaxmh.positive_definite, np.eye(2), lambda x: -jnp.trace(x), special.multigammaln(1.5, 2)),
    ],
)
def test_sample_converges_and_the_evidence_has_the_stated_measure(
    constraint, start, log_density, exact
):
    result = jaxmh.sample(KEY, log_density, start, constraints=constraint)
    evidence = jaxmh.log_evidence(KEY, result)
    assert result.converged
    assert result.diagnosis().converged
    assert abs(evidence.value - exact) < 4 * evidence.error + 1e-3 < 0.1


@pytest.mark.parametrize(
    ("start", "constraint", "message"),
    [
        ([1.0, 1.0], jaxmh.unit_vector, "not strictly inside"),
        (1.0, jaxmh.unit_vector, "last axis of 2 or more"),
        (np.nan, CLOCK, "not strictly inside"),
        ([[1, 0.5], [0.5, 1]], jaxmh.correlation_cholesky, "not strictly inside"),
        ([[1, 2], [2, 1]], jaxmh.positive_definite, "not strictly inside"),
        ([[1, 0], [0.5, 1]], jaxmh.positive_definite, "not strictly inside"),
        (np.ones((2, 3)), jaxmh.positive_definite, "square matrices"),
    ],
)
def test_bad_starts_are_named(start, constraint, message):
    with pytest.raises(ValueError, match=message):
        jaxmh.sample(KEY, normal, start, constraints=constraint)


@pytest.mark.parametrize("bounds", [(1, 1), (0, np.inf), (2, 1)])
def test_a_period_must_be_positive_and_finite(bounds):
    with pytest.raises(ValueError, match="finite bounds"):
        jaxmh.periodic(*bounds)
