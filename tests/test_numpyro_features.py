"""Each NumPyro feature, centred or not, against NumPyro's own densities and `Predictive`."""

import functools
import itertools

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.flatten_util import ravel_pytree
from laws import FALSE_ALARM, KEY, assert_mean, rng
from numpyro import handlers
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer import Predictive, log_likelihood
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density, potential_energy
from numpyro_models import DATA, MASK, MODELS, WEIGHTS, create_model, create_plate
from scipy import stats

import jaxmh
from jaxmh.base.space import Space
from jaxmh.capture.function import Function
from jaxmh.core.state import Memo
from jaxmh.interop.numpyro import result as exporting
from jaxmh.interop.numpyro.decentring import NonCentredPosterior, centred_sites, create_non_centred
from jaxmh.interop.numpyro.families import LocationScale, MultivariateLocationScale
from jaxmh.interop.numpyro.posterior import Posterior
from jaxmh.interop.numpyro.starts import find_start
from jaxmh.interop.numpyro.verification import verify_non_centred


@pytest.fixture(autouse=True)
def _use_standard_promotion():
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture
def _allow_keys_in_cond(request):
    """JAX's key reuse checker rejects any key that enters a `cond` with a batched predicate."""
    uses_cond = request.node.callspec.id.split("-")[0] in ("cond", "control_flow")
    with jax.debug_key_reuse(jax.debug_key_reuse.value and not uses_cond):
        yield


def create_forms(model):
    """Return both forms of a model, and four random positions of the centred one."""
    function = Function(model, "model")
    start = find_start(function, None, None)
    centred = Posterior(function, frozenset(start.bounded), frozenset())
    position_spec = Space.of(start.free, slice(1, None)).example()
    site_names = centred_sites(centred, position_spec)
    generator = rng()
    positions = {
        name: generator.uniform(-1, 1, (4, *leaf.shape)).astype(leaf.dtype)
        for name, leaf in position_spec.items()
    }
    return centred, create_non_centred(centred, site_names, position_spec), positions


def verify_forms(centred, non_centred, positions):
    start = jax.tree.map(lambda leaf: leaf[:1], positions)
    return verify_non_centred(centred, non_centred, start, positions)


def compute_reference_density(model, posterior, latent_names, position):
    """NumPyro's log joint density, plus log |det| of the dense Jacobian of all latent sites."""
    vector, unravel = ravel_pytree(position)

    def compute_latents(coordinates):
        sites = posterior.natural(unravel(coordinates))
        latents = {name: sites[name] for name in latent_names}
        return ravel_pytree(latents)[0], latents

    jacobian, latents = jax.jacfwd(compute_latents, has_aux=True)(vector)
    return log_density(model, (), {}, latents)[0] + jnp.linalg.slogdet(jacobian)[1]


@pytest.mark.parametrize("feature", MODELS)
@pytest.mark.usefixtures("_allow_keys_in_cond")
def test_both_forms_have_numpyros_log_density(feature):
    model, expected_sites = MODELS[feature]
    centred, non_centred, positions = create_forms(model)
    assert set(dict(non_centred.position_names)) == expected_sites

    def evaluate(position):
        converted = non_centred.convert_position(centred, position)
        reference = functools.partial(compute_reference_density, model)
        actual = centred(position), non_centred(converted), non_centred.natural(converted)
        expected = (
            reference(centred, list(position), position),
            reference(non_centred, list(position), converted),
            centred.natural(position),
        )
        return actual, expected

    actual, expected = jax.jit(jax.vmap(evaluate))(positions)
    assert Space.of(actual) == Space.of(expected)
    for actual_leaf, expected_leaf in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert np.isfinite(expected_leaf).all()
        np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=2e-5, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "feature", ["weighted_constraints", "masked_multivariate", "name_clash", "control_flow"]
)
def test_verification_accepts_a_correct_change_of_variables(feature):
    assert verify_forms(*create_forms(MODELS[feature][0])).failure is None


@pytest.mark.usefixtures("float32")
def test_rounding_of_a_site_to_its_location_changes_neither_density_nor_verification():
    def model():
        scale = numpyro.sample("scale", dist.LogNormal(0.0, 5.0))
        with handlers.scale(scale=2.0):
            numpyro.sample("x", dist.Normal(1000.0, scale))

    centred, non_centred, _ = create_forms(model)
    evaluate = jax.jit(lambda z: non_centred({"scale": jnp.float32(-20), "x_decentered": z}))
    assert evaluate(0.0) - evaluate(3.0) == pytest.approx(9, abs=1e-3)
    positions = {"scale": np.float32([-5, -4, 0]), "x": np.float32([1000.01, 999.97, 1001])}
    assert verify_forms(centred, non_centred, positions).failure is None


@pytest.mark.parametrize(
    ("feature", "owner", "method", "corrupt", "message"),
    [
        ("scale", LocationScale, "compute_log_jacobian", lambda x: 0.99 * x, "densities differ"),
        ("sample_shape", LocationScale, "standardize", lambda x: x + 0.01, "does not invert"),
        ("sample_shape", NonCentredPosterior, "natural", lambda x: x | {"x": 0.0}, "a draw is"),
        (
            "multivariate",
            MultivariateLocationScale,
            "get_scale",
            lambda scale_tril: scale_tril * np.eye(2),
            "densities differ",
        ),
    ],
)
def test_verification_detects_a_planted_error(
    feature, owner, method, corrupt, message, monkeypatch
):
    forms = create_forms(MODELS[feature][0])
    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *args: corrupt(original(*args)))
    assert message in verify_forms(*forms).failure


def test_a_start_with_scale_zero_converts_to_a_finite_position():
    def model():
        numpyro.sample("x", dist.Normal(1.0, numpyro.sample("root", dist.Normal()) ** 2))

    centred, non_centred, _ = create_forms(model)
    convert = jax.jit(lambda start: non_centred.convert_position(centred, start))
    assert convert({"root": 0.0, "x": 1.0}) == {"root": 0, "x_decentered": 0}


def test_an_unweighted_site_has_the_name_and_density_of_numpyros_reparam():
    """Checkpoints store both, and are extended only if they stay the same."""
    model = handlers.scope(create_model(create_handlers=lambda: [create_plate()]), "block")
    reparameterized = handlers.reparam(model, {"block/x": LocScaleReparam(0)})
    centred, non_centred, positions = create_forms(model)

    def evaluate(centred_position):
        position = non_centred.convert_position(centred, centred_position)
        return non_centred(position), -potential_energy(reparameterized, (), {}, position)

    np.testing.assert_allclose(*jax.jit(jax.vmap(evaluate))(positions), rtol=1e-5)


def create_broadcasting_model(mean_shape, data_shape, plates=(), event_dim=0, handler=None):
    def model():
        mean = numpyro.sample("mean", dist.Normal()) + jnp.zeros(mean_shape)
        data = None if data_shape is None else np.zeros(data_shape)
        site = functools.partial(numpyro.sample, "y", dist.Normal(mean).to_event(event_dim), data)
        if handler is not None:
            site = handler(site)
        for dim, size in plates:
            site = wrap_in_plate(site, dim, size)
        site()

    return model


def wrap_in_plate(site, dim, size):
    def run_in_plate():
        with numpyro.plate(f"axis{-dim}", size, dim=dim):
            site()

    return run_in_plate


def create_scan_model(data_shape):
    def model():
        mean = numpyro.sample("mean", dist.Normal())

        def step(carry, observation):
            return carry, numpyro.sample("y", dist.Normal(mean), obs=observation)

        scan(step, None, np.zeros(data_shape))

    return model


def column_factor():
    mean = numpyro.sample("mean", dist.Normal())
    with numpyro.plate("row", 30):
        numpyro.factor("y", -(mean**2) * np.ones((30, 1)))


ROWS = [(-1, 30)]
COLUMN_MASK = functools.partial(handlers.mask, mask=np.ones((30, 1), bool))
COLUMN_SCALE = functools.partial(handlers.scale, scale=np.ones((30, 1)))


@pytest.mark.parametrize(
    ("model", "shapes"),
    [
        (create_broadcasting_model((30,), (30, 1), ROWS), ["(30, 1)", "(30,)"]),
        (create_broadcasting_model((), (30, 1), ROWS), ["(30, 1)", "(30,)"]),
        (create_broadcasting_model((30,), (30, 1)), ["(30, 1)", "(30,)"]),
        (create_broadcasting_model((30, 1), (30,)), ["(30,)", "(30, 1)"]),
        (create_broadcasting_model((30, 1), (30,), ROWS), ["(30,)", "(30, 1)"]),
        (create_broadcasting_model((30, 30), (30,)), ["(30,)", "(30, 30)"]),
        (create_broadcasting_model((), (30,), [(-2, 30)]), ["(30,)", "(30, 1)"]),
        (create_broadcasting_model((30,), (30, 1), event_dim=1), ["(30, 1)", "(30,)"]),
        (create_broadcasting_model((30,), (29,)), ["(29,)", "(30,)"]),
        (create_broadcasting_model((30, 1), None, ROWS), ["(30, 1)", "(30, 30)"]),
        (create_broadcasting_model((30, 1), (), ROWS), ["(30, 1)", "(30, 30)"]),
        (create_broadcasting_model((30,), (30,), handler=COLUMN_MASK), ["(30,)", "(30, 30)"]),
        (create_broadcasting_model((30,), (30,), handler=COLUMN_SCALE), ["(30,)", "(30, 1)"]),
        (create_scan_model((30, 1)), ["(1,)", "()"]),
        (column_factor, ["(30, 1, 0)", "(30, 30, 0)"]),
    ],
)
def test_broadcasting_that_changes_the_model_is_an_error(model, shapes):
    with pytest.raises(ValueError, match="The site 'y'") as error:
        jaxmh.sample_numpyro(KEY, model)
    for shape in shapes:
        assert shape in str(error.value)


@pytest.mark.parametrize(
    "model",
    [
        create_broadcasting_model((), (30,)),
        create_broadcasting_model((), (30, 1)),
        create_broadcasting_model((30, 1), (30, 1)),
        create_broadcasting_model((1, 30), (30,)),
        create_broadcasting_model((4,), (30, 4)),
        create_broadcasting_model((30, 1), (30, 4)),
        create_broadcasting_model((30,), ()),
        create_broadcasting_model((), (), ROWS),
        create_broadcasting_model((), (4, 30), ROWS),
        create_broadcasting_model((30, 1), (30, 30), ROWS),
        create_broadcasting_model((4, 1), None, ROWS),
        create_broadcasting_model((30, 1), None, [*ROWS, (-2, 30)]),
        create_broadcasting_model((), (4, 1), [*ROWS, (-2, 4)]),
        create_broadcasting_model((30,), (30, 30), ROWS, event_dim=1),
        create_broadcasting_model((30, 4), (4,), event_dim=1),
        create_scan_model((30,)),
    ],
)
def test_valid_broadcasting_is_accepted(model):
    assert "mean" in find_start(Function(model, "model"), None, None).free


def test_a_latent_site_that_cannot_be_set_is_an_error():
    with pytest.raises(ValueError, match="'block/state' is renamed outside its scan"):
        jaxmh.sample_numpyro(KEY, handlers.scope(MODELS["control_flow"][0], "block"))


CHAIN_COUNT = 8
DRAW_COUNT = 500


@pytest.fixture(scope="module")
def template():
    """A result whose draws and model the tests replace, so that they need not sample."""
    options = {"num_chains": CHAIN_COUNT, "num_draws": DRAW_COUNT, "tune": False, "search": False}
    with jax.numpy_dtype_promotion("standard"), pytest.warns(jaxmh.ConvergenceWarning):
        return jaxmh.sample_numpyro(
            KEY,
            lambda: numpyro.sample("x", dist.Normal()),
            kernel=jaxmh.RandomWalk(1e-3),
            **options,
        )


def create_result(template, model, draws, *args):
    source = Memo((model, functools.partial(model, *args), tuple(draws)))
    return template.replace(draws=draws, source=source)


def merge_chains(draws):
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), draws)


def draw_scales():
    return {"scale": rng().uniform(0.5, 1.2, (CHAIN_COUNT, DRAW_COUNT)).astype(np.float32)}


def random_walk(data=None, length=30):
    scale = numpyro.sample("scale", dist.HalfNormal())

    def step(previous, observation):
        value = numpyro.sample("y", dist.Normal(previous, scale), obs=observation)
        numpyro.deterministic("increment", value - previous)
        return value, None

    scan(step, 0.0, data, length=length)


def conditioned_walk(data=None, length=30):
    handlers.condition(random_walk, {} if data is None else {"y": jnp.asarray(data)})(None, length)


def branching(data=None):
    scale = numpyro.sample("scale", dist.HalfNormal())

    def sample_branch(mean):
        return numpyro.sample("y", dist.Normal(mean, scale), obs=data)

    value = cond(scale > 0.8, sample_branch, lambda mean: sample_branch(-mean), 3.0)
    numpyro.sample("next", dist.Normal(value), obs=data)


def chained(first=None, second=None, size=3):
    scale = numpyro.sample("scale", dist.HalfNormal())
    with numpyro.plate("row", size), handlers.scale(scale=3.0):
        with handlers.mask(mask=np.resize(MASK, size)):
            value = numpyro.sample("first", dist.Normal(0.0, 3 * scale), obs=first)
        numpyro.factor("penalty", -(value**2))
        doubled = numpyro.deterministic("doubled", 2 * value)
        numpyro.sample("second", dist.Normal(doubled), obs=second)


def repeated(data=None):
    scale = numpyro.sample("scale", dist.HalfNormal())
    numpyro.sample("y", dist.Normal(0.0, scale), obs=data, sample_shape=(3,))


def assert_same_distribution(actual, expected):
    """Compare the first and last element of each site, and its sum for their dependence."""
    expected = {name: leaf for name, leaf in expected.items() if leaf.size}  # factors are empty
    assert jax.tree.map(np.shape, actual) == jax.tree.map(np.shape, expected)
    statistics = [lambda x: x[:, 0], lambda x: x[:, -1], lambda x: x.sum(axis=1)]
    for name, statistic in itertools.product(expected, statistics):
        leaves = (np.asarray(sites[name], float) for sites in (actual, expected))
        samples = [statistic(leaf.reshape(len(leaf), -1)).round(3) for leaf in leaves]
        assert stats.ks_2samp(*samples, method="asymp").pvalue > FALSE_ALARM, name


SLOW = pytest.mark.slow
SERIES = np.linspace(0, 20, 30)


@pytest.mark.parametrize(
    ("model", "data", "new_arguments", "reference_arguments"),
    [
        pytest.param(random_walk, (SERIES,), (), (), id="scan"),
        pytest.param(conditioned_walk, (SERIES,), (), (), id="scan_under_condition"),
        pytest.param(branching, (5.0,), (), (), id="cond"),
        pytest.param(chained, (DATA, DATA), (), (), id="chained_scaled_masked"),
        pytest.param(repeated, (DATA,), (), (), id="sample_shape", marks=SLOW),
        pytest.param(
            repeated, (DATA,), (2 * DATA,), (), id="new_arguments_with_all_data", marks=SLOW
        ),
        pytest.param(
            chained, (DATA, DATA), (None, None, 5), (None, None, 5), id="new_size", marks=SLOW
        ),
        pytest.param(
            chained, (DATA, DATA), (DATA, None), (DATA, None), id="partial_data", marks=SLOW
        ),
        pytest.param(
            conditioned_walk, (SERIES,), (SERIES, 35), (SERIES, 35), id="forecast", marks=SLOW
        ),
    ],
)
@pytest.mark.usefixtures("_allow_keys_in_cond")
def test_predictions_agree_with_numpyros(template, model, data, new_arguments, reference_arguments):
    draws = draw_scales()
    actual = create_result(template, model, draws, *data).predictive(KEY, *new_arguments)

    def predict_with_numpyro(key, samples):
        return Predictive(model, samples, parallel=True)(key, *reference_arguments)

    # NumPyro's forecast passes a key to both branches of a `cond`, and to its handlers.
    with jax.debug_key_reuse(False):
        expected = jax.jit(predict_with_numpyro)(jax.random.key(1), merge_chains(draws))
    assert_same_distribution(merge_chains(actual), expected)


def test_a_replicated_random_walk_accumulates_its_variance(template):
    """Also if the model has a `seed` handler, which gives every draw the same keys."""
    draws = draw_scales()
    result = create_result(template, handlers.seed(random_walk, 0), draws, SERIES)
    last_values = result.predictive(KEY)["y"][..., -1]
    assert_mean(np.ravel((last_values / draws["scale"]) ** 2), 30)


@pytest.mark.parametrize(
    ("feature", "weight"),
    [("sample_shape", 1), ("weighted_constraints", 2), ("factors", 1), ("control_flow", 0.5)],
)
@pytest.mark.usefixtures("_allow_keys_in_cond")
def test_the_log_likelihood_is_numpyros_times_the_scale(template, feature, weight):
    model = MODELS[feature][0]
    centred, _, positions = create_forms(model)
    sites = jax.jit(jax.vmap(centred.natural))(positions)
    draws = {
        name: np.resize(sites[name], (CHAIN_COUNT, 8, *sites[name].shape[1:])) for name in positions
    }
    data = create_result(template, model, draws).to_arviz()
    expected = jax.jit(lambda x: log_likelihood(model, x, batch_ndims=2, parallel=True))(draws)
    assert list(data["log_likelihood"].data_vars) == list(data["observed_data"].data_vars) == ["y"]
    np.testing.assert_allclose(data["log_likelihood"]["y"], weight * expected["y"], rtol=1e-5)


@pytest.mark.parametrize(("max_draws", "shape"), [(8 * 240, (8, 240)), (100, (3, 32))])
def test_all_arviz_groups_hold_the_same_draws(template, max_draws, shape, monkeypatch):
    draws = draw_scales()
    transitions = np.zeros((CHAIN_COUNT, DRAW_COUNT, 3), np.float32)
    transitions[0, [1, -1], 0] = 1
    transitions[..., 1] = 0.75
    transitions[..., 2] = draws["scale"]
    result = create_result(template, repeated, draws, WEIGHTS).replace(transitions=transitions)
    bytes_per_draw = result.to_arviz()["log_likelihood"]["y"][0, 0].nbytes
    monkeypatch.setattr(exporting, "_MOST_BYTES", max_draws * bytes_per_draw)

    data = result.to_arviz()
    scales = data["posterior"]["scale"]
    assert scales.shape == shape
    np.testing.assert_array_equal(scales, draws["scale"][np.ix_(scales["chain"], scales["draw"])])
    for group, axis in itertools.product(["log_likelihood", "sample_stats"], ["chain", "draw"]):
        np.testing.assert_array_equal(data[group][axis], scales[axis])
    expected = stats.norm.logpdf(WEIGHTS, scale=scales.values[..., None])
    np.testing.assert_allclose(data["log_likelihood"]["y"], expected, rtol=1e-5)
    np.testing.assert_array_equal(data["sample_stats"]["energy"], scales)
    np.testing.assert_allclose(data["sample_stats"]["acceptance_rate"], 0.75)
    assert np.argwhere(data["sample_stats"]["diverging"].values).tolist() == [
        [0, 1],
        [0, shape[1] - 1],
    ]
    full = result.to_arviz(log_likelihood=False)
    assert full["posterior"]["scale"].shape == (CHAIN_COUNT, DRAW_COUNT)


@pytest.mark.slow
def test_loo_sees_thinned_independent_draws_as_independent(template, monkeypatch):
    """ArviZ divides the ESS of the posterior by the number of draws of the log likelihood."""
    monkeypatch.setattr(exporting, "_MOST_BYTES", 20_000)
    data = create_result(template, repeated, draw_scales(), WEIGHTS).to_arviz()
    sample_count = arviz.loo(data).n_samples
    assert sample_count < CHAIN_COUNT * DRAW_COUNT / 2
    relative_ess = float(arviz.ess(data, method="mean")["scale"]) / sample_count
    # The estimate's standard deviation is about 3 / sqrt(sample_count).
    assert relative_ess == pytest.approx(1, abs=10 / np.sqrt(sample_count))


def test_an_event_of_the_size_of_its_plate_is_refused():
    def model():
        mean = numpyro.sample("mean", dist.Normal())
        with numpyro.plate("row", 20):
            numpyro.sample("y", dist.Normal(mean).expand([20]).to_event(1), obs=np.zeros(20))

    with pytest.raises(ValueError, match=r"'y'.*\(20,\).*to_event"):
        jaxmh.sample_numpyro(KEY, model)


def test_a_result_keeps_its_data_and_checks_new_arguments():
    def model(group_ids, y=None):
        means = numpyro.sample("means", dist.Normal().expand([3]))
        numpyro.sample("y", dist.Normal(means[group_ids]), obs=y)

    y = np.zeros(3)
    result = jaxmh.sample_numpyro(KEY, model, np.arange(3), y, kernel=jaxmh.MALA(), search=False)
    y += 10
    np.testing.assert_array_equal(result.to_arviz(log_likelihood=False)["observed_data"]["y"], 0)
    with pytest.raises(IndexError, match="Index 3 is out of range"):
        result.predictive(KEY, np.array([3]))
