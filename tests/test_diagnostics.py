import arviz
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from laws import rng
from scipy.signal import lfilter
from scipy.stats import norm, rankdata

import jaxmh
from jaxmh.adapters.moments import Moments


def ar1(coefficient, shape, seed=0):
    noise = rng(seed).normal(size=shape)
    noise[:, 0] /= np.sqrt(1 - coefficient**2)
    return lfilter([1], [1, -coefficient], noise, axis=1)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize(
    ("coefficient", "shape"),
    [(0.9, (4, 1000)), (-0.5, (3, 501)), (0.999, (2, 100)), (0.3, (200, 11)), (0, (5, 12))],
)
def test_diagnostics_match_arviz(coefficient, shape, wrap):
    draws = ar1(coefficient, shape) + 3
    ours = wrap(
        lambda x: (
            jaxmh.ess(x),
            jaxmh.mcse(x),
            jaxmh.rhat(x, of="location"),
            jaxmh.rhat(x, of="spread"),
        )
    )(draws)
    theirs = (
        arviz.ess(draws, method="mean"),
        arviz.mcse(draws, method="mean"),
        arviz.rhat(draws, method="z_scale"),
        arviz.rhat(draws, method="folded"),
    )
    theirs = np.array(theirs, float).ravel()
    np.testing.assert_allclose(ours[:3], theirs[:3], rtol=1e-3)
    # The two middle draws are equally far from the median, and rounding decides their ranks.
    np.testing.assert_allclose(ours[3], theirs[3], rtol=1e-3 + 0.25 / draws.size)


def test_nested_rhat_matches_arviz():
    stats = pytest.importorskip("arviz_stats.base", reason="needs ArviZ 1").array_stats
    draws = ar1(0.5, (32, 10)) + np.repeat(rng(1).normal(size=4), 8)[:, None]
    scores = norm.ppf((rankdata(draws).reshape(draws.shape) - 3 / 8) / (draws.size + 1 / 4))
    theirs = stats.rhat_nested(scores, np.repeat(np.arange(4), 8), method="identity")
    assert jaxmh.rhat(draws, 4, of="location") == pytest.approx(float(theirs))


def test_the_ess_of_an_ar1_process():
    draws = {"a": ar1(0.9, (16, 20_000, 2)), "b": [jnp.asarray(ar1(0, (16, 20_000)) > 0)]}
    ess = jaxmh.ess(draws)
    np.testing.assert_allclose(ess["a"] / 320_000, 1 / 19, rtol=0.1)
    np.testing.assert_allclose(ess["b"][0] / 320_000, 1, rtol=0.05)


def test_a_large_offset_changes_nothing_in_float32():
    draws = ar1(0.5, (8, 2000))
    shifted = (draws + 1e4).astype(np.float32)
    assert jaxmh.ess(shifted) == pytest.approx(jaxmh.ess(draws), rel=0.01)
    assert jaxmh.diagnose(shifted).sd == pytest.approx(draws.std(), rel=0.01)


def test_large_integers_keep_their_spread():
    labels = rng().integers(5, size=(4, 1000), dtype=np.int32)
    assert jaxmh.ess(labels + 10**9) == jaxmh.ess(labels)


def test_many_short_chains_converge_by_nested_rhat():
    draws = ar1(0.8, (4096, 10))
    assert jaxmh.diagnose(draws, superchains=16).converged
    assert jaxmh.rhat(draws[:, :1], superchains=16) < 1.01
    remembering = draws + np.repeat(rng(1).normal(size=16), 256)[:, None]
    assert not jaxmh.diagnose(remembering, superchains=16).converged


def altered(change):
    draws = ar1(0.2, (256, 500, 2))
    change(draws)
    return draws


@pytest.mark.parametrize(
    ("draws", "message"),
    [
        (np.ones((4, 100)), "chains 0, 1, 2, 3 never moved"),
        (np.tile(rng().normal(size=(4, 1)), 100), "chains 0, 1, 2, 3 never moved"),
        (altered(lambda x: x[7].fill(0.1)), "chain 7 never moved"),
        (altered(lambda x: np.copyto(x[3], x[9])), "chains 3, 9 are identical"),
        (altered(lambda x: x[..., 1].fill(2)), "x[1] (2) never changed"),
        (altered(lambda x: x[0, 0].fill(np.nan)), "is not finite"),
        (altered(lambda x: np.multiply(x[:128], 2, out=x[:128])), "R-hat"),
        (ar1(0, (4, 1000)) + np.linspace(0, 1, 1000), "R-hat"),
        (ar1(-0.1, (2, 100), seed=3), "under"),
        (np.zeros((4, 2)), "fewer than 4 draws"),
    ],
)
def test_bad_draws_are_never_called_converged(draws, message):
    diagnosis = jaxmh.diagnose(draws)
    assert not diagnosis.converged
    assert message in " ".join(diagnosis.problems)


def test_frozen_superchains_from_separate_starts_are_caught():
    frozen = np.tile(rng().normal(size=(4096, 1)), 10)
    assert jaxmh.rhat(frozen, superchains=16) < 1.01
    assert not jaxmh.diagnose(frozen, superchains=16).converged


def test_chance_is_not_blamed_on_discrete_chains():
    labels = rng().random((4096, 12, 3)) < [0.05, 0.02, 0.1]
    assert jaxmh.diagnose(labels, superchains=16).converged


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("length", [1000, 20_000])
def test_heavy_tails_neither_hide_a_shift_nor_fail_a_run(length, wrap):
    draws = rng().standard_cauchy((4, length))
    assert jaxmh.diagnose(draws).converged
    draws[0] += 3
    assert wrap(jaxmh.rhat)(draws) == pytest.approx(float(arviz.rhat(draws)), abs=0.01)
    assert [problem.kind for problem in jaxmh.diagnose(draws).problems] == ["slow mixing"]


@pytest.mark.parametrize("shape", [(4, 1000), (64, 1000)])
def test_bulk_and_tail_ess_match_arviz(shape):
    draws = np.exp(3 * ar1(0.7, shape))
    found, error = jaxmh.diagnose(draws), 0.05 if shape[0] < 32 else 2 * (2 / shape[0]) ** 0.5
    assert found.bulk_ess == pytest.approx(float(arviz.ess(draws, method="bulk")), rel=error)
    tail = arviz.ess(draws, method="tail", prob=(0.05, 0.95))
    assert found.tail_ess == pytest.approx(float(tail), rel=2 * error)


@pytest.mark.parametrize("chains", [4, 16, 256])
def test_moments_that_a_few_draws_decide_are_marked(chains):
    z = rng().normal(size=(chains, 1000))
    draws = {
        "a": z,
        "b": -np.log(norm.cdf(z)),
        "c": np.exp(2 * z),
        "d": np.tan(np.pi * norm.cdf(z)),
    }
    found = jaxmh.diagnose(draws)
    assert found.reliable_sd.tolist() == [True, True, False, False]
    assert found.reliable_mean[[0, 1, 3]].tolist() == [True, True, False]
    assert "* unreliable" in repr(found)
    np.testing.assert_allclose(found.quantiles[0], [-1.645, 0, 1.645], atol=0.1)


def test_the_worst_of_many_rhats_may_be_higher_by_chance():
    draws = ar1(0.4, (4, 1000, 1000))
    draws[0, :, 7] += 0.42
    assert 1.01 < jaxmh.rhat(draws)[7] < 1.016
    assert "R-hat" not in " ".join(jaxmh.diagnose(draws).problems)
    assert jaxmh.diagnose(draws[..., 7]).problems[0].parameters == ("x",)


def test_a_rare_flip_of_an_indicator_is_no_problem_but_a_stuck_chain_is():
    draws = {"k": np.zeros((16, 1000), int), "x": ar1(0, (16, 1000))}
    draws["k"][3, 100:140] = 1
    assert jaxmh.diagnose(draws).converged
    draws["k"][3] = 1
    assert not jaxmh.diagnose(draws).converged


def test_the_table_names_every_parameter():
    draws = {"mu": ar1(0, (4, 500)), "layer": {"w": ar1(0, (4, 500, 1, 2))}}
    lines = repr(jaxmh.diagnose(draws)).splitlines()
    assert [line.split()[0] for line in lines] == [
        "mean",
        "layer.w[0,0]",
        "layer.w[0,1]",
        "mu",
        "Converged:",
    ]


def test_bad_shapes_are_named():
    with pytest.raises(ValueError, match=r"\(chains, draws, \.\.\.\)"):
        jaxmh.ess(np.zeros(100))
    with pytest.raises(ValueError, match="cannot form 3 equal superchains"):
        jaxmh.rhat(np.zeros((8, 10)), superchains=3)


@pytest.mark.parametrize("dense", [False, True])
def test_merged_moments_equal_those_of_the_whole(dense):
    x, weights = rng().normal(5, 2, (3, 90)), (rng(1).random(90) < 0.7).astype(float)
    moments = Moments.empty(x[:, 0], dense)
    for part in np.split(np.arange(90), [1, 40]):
        moments = moments.add(x[:, part], weights[part])
    expected = np.cov(x[:, weights > 0])
    np.testing.assert_allclose(moments.covariance, expected if dense else np.diag(expected))
