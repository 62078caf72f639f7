"""NumPyro models, as their users write them."""

import pickle

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.example_libraries import stax
from jax.tree_util import Partial
from laws import KEY, assert_law, assert_mean, rng
from scipy import special, stats

import jaxmh
from jaxmh.interop.numpyro import result as exporting

WALK = jaxmh.RandomWalk(1.0)


@pytest.fixture(autouse=True)
def _as_numpyro_needs():
    with jax.numpy_dtype_promotion("standard"):
        yield


def conjugate(counts, votes=None):
    rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0))
    shares = numpyro.sample("shares", dist.Dirichlet(jnp.ones(3)))
    numpyro.sample("below", dist.Uniform(0.0, rate))
    numpyro.deterministic("wait", 1 / rate)
    with numpyro.plate("days", len(counts)):
        numpyro.sample("counts", dist.Poisson(rate), obs=counts)
    numpyro.sample("votes", dist.Multinomial(7, shares), obs=votes)


def test_a_numpyro_model_in_one_call():
    counts, votes = np.array([4, 7, 3, 6]), np.array([0, 2, 5])
    result = jaxmh.sample_numpyro(KEY, conjugate, counts, votes=votes, num_chains=128)
    exact = {"rate": 22 / 5, "below": 11 / 5, "wait": 5 / 21, "shares": [0.1, 0.3, 0.6]}
    assert set(result.draws) == set(exact) == set(result.to_arviz()["posterior"].data_vars)
    for name, mean in exact.items():
        assert len(result.draws[name]) == 128
        assert_mean(result.draws[name].mean(axis=1), mean)
    assert_mean(jaxmh.run(result.chains, 200).draws["rate"].mean(axis=1), exact["rate"])


@pytest.mark.slow
def test_new_data_in_a_partial_compiles_nothing(compilations):
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=y)

    for y in np.float64([0, 4]):
        compilations.clear()
        draws = jaxmh.sample_numpyro(KEY, Partial(model, y), kernel=WALK).draws["mean"]
        assert_mean(np.asarray(draws).mean(axis=1), y / 2)
    assert compilations == []


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
def test_numpyro_mass_within_rounding_of_a_bound_is_an_error():
    def model(shape):
        numpyro.sample("a/p", dist.Beta(shape, shape))
        numpyro.sample("factor", dist.LKJCholesky(3))

    with pytest.raises(FloatingPointError, match="float64"):
        jaxmh.sample_numpyro(KEY, Partial(model, 0.1))
    data = jaxmh.sample_numpyro(KEY, Partial(model, 0.5)).to_arviz()
    assert_mean(data["posterior"]["a.p"].mean("draw"), 0.5)


def subsampled():
    with numpyro.plate("rows", 100, subsample_size=10):
        numpyro.sample("x", dist.Normal())


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (conjugate, {"counts": np.ones(2, int)}, "'votes' is discrete"),
        (subsampled, {}, "subsamples"),
        (lambda: None, {}, "no latent site"),
        (lambda: None, {"num_chain": 4}, "num_chain"),
        (lambda thin: None, {"thin": 4}, "Both the model and sample"),
    ],
)
def test_a_numpyro_model_that_cannot_be_sampled_is_named(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxmh.sample_numpyro(KEY, model, **options)


@pytest.mark.slow
def test_only_numpyros_constrained_sites_count_as_constrained():
    def model():
        numpyro.sample("rate", dist.LogNormal().expand([1]).to_event(1))
        numpyro.sample("free", dist.Normal(0.0, 1.0).expand([2]).to_event(1))

    def call(block):
        kernel = jaxmh.Block(block, jaxmh.LogNormalWalk())
        jaxmh.sample_numpyro(KEY, model, kernel=kernel, tune=False, num_chains=4)

    with pytest.raises(ValueError, match="assumes its own support"):
        call("rate")
    with pytest.raises(ValueError, match="needs every entry to be positive"):
        call("free")


X = np.linspace(-1, 1, 12)
Y = 2 * X + rng().standard_normal(12)
VARIANCE = 1 / (1 + X @ X)
SLOPE = VARIANCE * (X @ Y)


def line(x, y=None):
    slope = numpyro.sample("slope", dist.Normal())
    with numpyro.plate("row", len(x)):
        numpyro.sample("y", dist.Normal(numpyro.deterministic("level", slope * x)), obs=y)


@pytest.fixture(scope="module")
def fitted_line():
    with jax.numpy_dtype_promotion("standard"):
        return jaxmh.sample_numpyro(KEY, line, X, y=Y, num_chains=64, num_draws=300)


def test_predictions_replicate_the_data_or_follow_new_arguments(fitted_line):
    again = fitted_line.predictive(KEY)
    assert {name: x.shape for name, x in again.items()} == dict.fromkeys(
        ["y", "level"], (64, 300, 12)
    )
    np.testing.assert_allclose(again["level"], fitted_line.draws["level"], atol=1e-6)
    assert_law((again["y"] - again["level"]).ravel(), stats.norm())
    new = fitted_line.predictive(KEY, np.array([3.0]), num_draws=50)["y"][..., 0]
    assert new.shape == (64, 50)
    assert_mean(((new - 3 * SLOPE) ** 2).mean(axis=1), 1 + 9 * VARIANCE)


@pytest.mark.parametrize("most_bytes", [2**28, 64 * 12 * 4 * 100])
def test_arviz_gets_the_data_the_plates_and_the_likelihood(fitted_line, most_bytes, monkeypatch):
    monkeypatch.setattr(exporting, "_MOST_BYTES", most_bytes)
    monkeypatch.setattr(exporting, "_BATCH_BYTES", 50_000)
    data = fitted_line.to_arviz(coords={"row": list("abcdefghijkl")})
    pointwise, slope = data["log_likelihood"]["y"], data["posterior"]["slope"]
    assert pointwise.dims == data["posterior"]["level"].dims == ("chain", "draw", "row")
    assert pointwise.nbytes <= most_bytes
    assert (
        slope.shape == pointwise.shape[:2] == (64, min(300, most_bytes // pointwise[:, 0].nbytes))
    )
    np.testing.assert_array_equal(slope, fitted_line.draws["slope"][:, pointwise["draw"].values])
    np.testing.assert_allclose(data["observed_data"]["y"].sel(row="c"), Y[2], 1e-6)
    exact = stats.norm.logpdf(Y, slope.values[..., None] * X)
    np.testing.assert_allclose(pointwise, exact, atol=1e-4)
    joint = exact.sum(axis=-1) + stats.norm.logpdf(slope.values)
    np.testing.assert_allclose(data["sample_stats"]["lp"], joint, atol=1e-3)
    left_out = 1 / (1 + X @ X - X**2)
    elpd = stats.norm.logpdf(Y, left_out * (X @ Y - X * Y) * X, (1 + left_out * X**2) ** 0.5).sum()
    found = arviz.loo(data)
    assert (found.elpd if hasattr(found, "elpd") else found.elpd_loo) == pytest.approx(
        elpd, abs=0.1
    )


def test_a_pickled_result_keeps_its_draws_and_says_what_it_lost(fitted_line):
    arrived = pickle.loads(pickle.dumps(fitted_line))
    assert np.array_equal(arrived.to_arviz()["posterior"]["slope"], fitted_line.draws["slope"])
    with pytest.raises(ValueError, match="needs the model"):
        arrived.predictive(KEY)


def far():
    centre = numpyro.sample("centre", dist.Normal(1e4, 1))
    numpyro.sample("tiny", dist.LogNormal(-30, 0.1).expand([2]))
    numpyro.sample("above", dist.Uniform(centre, centre + 2))
    numpyro.sample("wide", dist.HalfCauchy(1e6))


def first_state(**options):
    """Steps that are far too short to matter show where the chains began."""
    still = {"kernel": jaxmh.RandomWalk(1e-9), "tune": False, "num_warmup": 0, "num_draws": 1}
    with pytest.warns(jaxmh.ConvergenceWarning):
        return jaxmh.sample_numpyro(KEY, far, **still | options).draws


@pytest.mark.usefixtures("x64")
def test_chains_start_in_the_prior_or_where_they_are_told():
    found = first_state(num_chains=2)
    for name, middle in {"centre": 1e4, "tiny": np.exp(-30), "above": 1e4 + 1, "wide": 1e6}.items():
        np.testing.assert_allclose(found[name], middle, 1e-6)
    np.testing.assert_allclose(first_state(num_chains=2, position={"centre": 9999})["above"], 1e4)
    np.testing.assert_allclose(first_state(positions={"wide": [1, 2]})["wide"][:, 0], [1, 2], 1e-6)
    strategy = numpyro.infer.init_to_value(values={"wide": 7.0})
    np.testing.assert_allclose(first_state(num_chains=2, init_strategy=strategy)["wide"], 7, 1e-6)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ({"center": 1.0}, "names \\['center'\\]"),
        ({"wide": -1.0}, "'wide'.* is not strictly inside"),
        ({"tiny": np.ones(3)}, "has shape \\(2,\\)"),
        ([1.0], "A start is a dict"),
    ],
)
def test_a_bad_start_is_named(start, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxmh.sample_numpyro(KEY, far, position=start)


@pytest.mark.slow
def test_a_record_sees_the_natural_sites_and_their_density():
    def model():
        numpyro.deterministic("twice", 2 * numpyro.sample("rate", dist.Gamma(3.0)))

    result = jaxmh.sample_numpyro(KEY, model, record=lambda s: (s.position["twice"], s.log_density))
    twice, value = map(np.asarray, result.draws)
    assert_mean(twice.mean(axis=1), 6)
    np.testing.assert_allclose(value, stats.gamma(3).logpdf(twice / 2), atol=1e-4)


@pytest.mark.slow
def test_param_and_module_sites_keep_their_initial_values():
    def model():
        network = numpyro.module("network", stax.Dense(1), input_shape=(2,))
        shift = numpyro.param("shift", 3.0, constraint=dist.constraints.positive)
        output = numpyro.deterministic("output", network(jnp.ones(2))[0])
        numpyro.sample("x", dist.Normal(shift + output))

    result = jaxmh.sample_numpyro(KEY, model)
    output = np.unique(result.draws["output"])
    assert result.converged
    assert len(output) == 1
    assert_mean(result.draws["x"].mean(axis=1), 3 + output[0])


@pytest.mark.slow
def test_an_angle_crosses_its_cut_and_is_summarised_as_one():
    result = jaxmh.sample_numpyro(KEY, lambda: numpyro.sample("a", dist.VonMises(3.1, 20.0)))
    draws, found = np.asarray(result.draws["a"]), result.diagnosis()
    assert_mean(np.cos(draws - 3.1).mean(axis=1), special.i1(20) / special.i0(20))
    assert ((draws > 0).any(axis=1) & (draws < 0).any(axis=1)).all()
    assert (found.mean[0], found.sd[0]) == pytest.approx((3.1, 20**-0.5), abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["normal", "multivariate"])
def test_a_centred_model_that_fails_comes_back_under_its_own_names(family):
    def model():
        scale = numpyro.sample("scale", dist.LogNormal(0, 2.5))
        correlated = dist.MultivariateNormal(1.0, scale_tril=scale * np.array([[1, 0], [0.6, 0.8]]))
        prior = dist.Normal(1, scale).expand([2]).to_event() if family == "normal" else correlated
        with numpyro.plate("group", 12):
            numpyro.sample("effects", prior)

    result = jaxmh.sample_numpyro(KEY, model)
    scale, effects = np.asarray(result.draws["scale"]), np.asarray(result.draws["effects"])
    assert result.converged
    assert result.method.endswith("with effects non-centred")
    assert set(result.draws) == {"scale", "effects"}
    assert_mean((np.log(scale) ** 2).mean(axis=1), 2.5**2)
    standard = (effects[:, :, 0] - 1) / scale[..., None]
    assert_mean(standard.prod(axis=-1).mean(axis=1), 0.6 * (family == "multivariate"))
    assert result.to_arviz()["posterior"]["effects"].dims[2] == "group"
