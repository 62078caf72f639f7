"""jaxmh inside other programs: new targets, gradients, and ArviZ."""

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from kernels import KERNELS, exact_chains
from laws import KEY, assert_law, assert_mean, assert_same, gamma3, normal, rng, run
from matplotlib import pyplot
from scipy import stats

import jaxmh

WALK = jaxmh.RandomWalk(2.0)


def shifted(mean, x):
    return normal(x - mean)


def powered(log_density, power, x):
    return power * log_density(x)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in ("HMC", "ParallelTempering")))
        for name in KERNELS
    ],
)
def test_a_new_target_refreshes_all_that_is_cached(name):
    chains = jaxmh.run(exact_chains(name, 16), 5).chains
    old = KERNELS[name][1].log_density
    new = old.replace(beta=2 * old.beta) if "SpinSweep" in name else Partial(powered, old, 2.0)
    moved = chains.with_target(new, chains.kernel if name == "Gibbs" else None)
    assert_same((moved.positions, moved.step), (chains.positions, chains.step))
    pairs = zip(
        jax.tree.leaves_with_path(chains.states), jax.tree.leaves(moved.states), strict=True
    )
    for (path, before), now in pairs:
        cached = {"log_density", "gradient"} & {getattr(key, "name", None) for key in path}
        np.testing.assert_allclose(now, 2 * before if cached else before, rtol=1e-4, atol=1e-5)


def test_chains_follow_a_changing_target_with_one_compilation(compilations):
    chains = jaxmh.start(KEY, Partial(shifted, 0.0), np.zeros(2000), jaxmh.MALA())
    chains = jaxmh.warmup(chains, 100)

    def follow(chains, mean):
        chains = jaxmh.run(chains.with_target(Partial(shifted, mean)), 1, thin=30).chains
        return chains, chains.positions

    means = jnp.arange(4.0)
    assert_law(jax.lax.scan(follow, chains, means)[1] - means[:, None], stats.norm())
    for step in (follow, jax.jit(follow)):
        for turn, mean in enumerate(np.asarray(means)):
            compilations.clear()
            chains, positions = step(chains, mean)
            assert turn < 2 or compilations == []
        assert_law(positions, stats.norm(3))


def test_a_new_target_keeps_the_constraints_and_must_hold_the_chains():
    chains = jaxmh.start(KEY, normal, np.ones(4000), WALK, constraints=jaxmh.positive)
    assert_law(jaxmh.run(chains.with_target(gamma3), 1, 100).draws, stats.gamma(3))
    with pytest.raises(ValueError, match=r"-inf .* for chains 0, 1"):
        chains.with_target(lambda x: gamma3(-x))


def test_what_was_made_for_the_old_target_does_not_hold_chains_back():
    result = jaxmh.sample(KEY, Partial(shifted, 0.0), np.zeros(5))
    assert result.method.startswith("Independence")
    chains = result.chains.with_target(Partial(shifted, 5.0))
    assert_law(jaxmh.run(chains, 1, 300).draws, stats.norm(5))
    with pytest.raises(ValueError, match="exact for one target only"):
        exact_chains("Gibbs", 4).with_target(normal)


@pytest.mark.slow
def test_draws_are_constants_so_a_score_function_gradient_is_right():
    def loss(mean):
        target = Partial(shifted, mean)
        chains = jaxmh.warmup(jaxmh.start(KEY, target, jnp.zeros(4000), jaxmh.HMC()), 50)
        x = jaxmh.run(chains.with_target(target), 1, 10).draws[:, 0]
        return x.mean(), x**2 * jax.vmap(target)(x)

    pathwise, scores = jax.jit(jax.jacfwd(loss))(1.5)
    assert pathwise == 0 == jax.grad(lambda mean: loss(mean)[0])(1.5)
    assert_mean(scores, 2 * 1.5)  # the derivative of E x² = 1 + mean²


def test_arviz_gets_names_dimensions_and_statistics():
    start = {"rate": 1.0, "effects": {"by_site": np.zeros(3)}}

    def log_density(p):
        return gamma3(p["rate"]) + normal(p["effects"])

    sizes = {"num_chains": 512, "num_draws": 400}
    result = jaxmh.sample(KEY, log_density, start, constraints={"rate": jaxmh.positive}, **sizes)
    data = result.to_arviz(coords={"site": list("abc")}, dims={"effects.by_site": "site"})
    posterior, found = data["posterior"], data["sample_stats"]
    assert_same(
        posterior["effects.by_site"].sel(site="b").values,
        result.draws["effects"]["by_site"][..., 1],
    )
    assert posterior["rate"].dims == ("chain", "draw")
    np.testing.assert_allclose(
        found["lp"][7], jax.vmap(log_density)(jax.tree.map(lambda x: x[7], result.draws)), atol=1e-5
    )
    np.testing.assert_allclose(found["acceptance_rate"].mean("draw"), result.accept_rate, 1e-4)
    assert found["divergent_count"].dims == found["nan_count"].dims == ("chain",)
    with jax.numpy_dtype_promotion("standard"):
        ess = arviz.ess(data, var_names="rate", method="mean")["rate"]
    assert float(ess) == pytest.approx(float(jaxmh.ess(result.draws["rate"])), rel=0.01)


def test_arviz_of_a_bare_array_and_of_a_record():
    assert run(normal, np.zeros((2, 3)), WALK, 5).to_arviz()["posterior"]["x"].shape == (2, 5, 3)
    doubled = run(normal, np.zeros(2), WALK, 5, record=lambda state: 2 * state.position)
    assert "lp" not in doubled.to_arviz()["sample_stats"]


@pytest.mark.parametrize(
    ("start", "options", "dims", "message"),
    [
        (np.zeros(2), {"statistics": True}, None, "kept none"),
        ({"draw": np.zeros(2)}, {}, None, "'draw' also names"),
        ({"a": np.zeros((2, 3))}, {}, {"a": ["a"]}, "'a' also names"),
        ({"a": np.zeros(2)}, {}, {"b": ["site"]}, r"dims names \['b'\]"),
    ],
)
def test_arviz_never_drops_a_variable(start, options, dims, message):
    with pytest.raises(ValueError, match=message):
        run(normal, start, WALK, 5, **options).to_arviz(dims=dims)


def funnel(x):
    return normal(x[0] / 3) + normal(x[1:] * jnp.exp(-x[0] / 2)) - 2 * x[0]


@pytest.mark.parametrize(("wrap", "thin"), [(lambda f: f, 1), (lambda f: f, 3), (jax.jit, 3)])
def test_each_draw_tells_of_the_trajectories_before_it(wrap, thin):
    chains = jaxmh.start(KEY, funnel, rng().standard_normal((32, 5)), jaxmh.HMC(0.8, 8))
    result = wrap(lambda chains: jaxmh.run(chains, 200, thin))(chains)
    found = result.to_arviz()["sample_stats"]
    assert_same(result.transitions[..., 0].sum(axis=1), result.faults.divergent_count.astype("f"))
    assert_same(found["diverging"].values, np.asarray(result.transitions[..., 0] > 0))
    assert 0.01 < found["diverging"].mean() < 0.9
    np.testing.assert_allclose(found["acceptance_rate"].mean("draw"), result.accept_rate, 1e-4)


def test_the_energy_has_the_law_of_a_position_with_its_momentum():
    chains = jaxmh.start(KEY, normal, rng().standard_normal((4000, 3)), jaxmh.HMC(1.2, 3))
    energy = jaxmh.run(chains, 3).to_arviz()["sample_stats"]["energy"].values
    assert_law(energy[:, -1], stats.gamma(3))


def test_a_walks_acceptances_are_those_of_each_draw():
    result = run(normal, rng().standard_normal(8), WALK, 50)
    accepted = result.to_arviz()["sample_stats"]["acceptance_rate"].values
    assert_same(accepted[:, 1:] == 1, np.diff(np.asarray(result.draws)) != 0)


@pytest.mark.slow
def test_arviz_sees_the_divergences_of_a_funnel():
    with pytest.warns(jaxmh.ConvergenceWarning, match="diverged"):
        result = jaxmh.sample(KEY, funnel, np.zeros(5), jaxmh.HMC(0.8, 8), tune=False, num_chains=8)
    data = result.to_arviz()
    assert result.thin > 1 or result.draws.shape[1] >= 1000
    assert_same(
        np.asarray(result.transitions[..., 0]).sum(axis=1),
        np.float32(result.faults.divergent_count),
    )
    arviz.plot_energy(data)
    arviz.plot_pair(data, coords={"x_dim_0": [0, 1]})
    pyplot.close("all")
    if hasattr(arviz, "diagnose"):
        faulty, found = arviz.diagnose(data, show_diagnostics=False, return_diagnostics=True)
        assert faulty
        assert found["divergent"]["n_divergent"] == data["sample_stats"]["diverging"].sum()
