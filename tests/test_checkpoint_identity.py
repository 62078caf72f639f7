"""A checkpoint is resumed only by a call that could have given its answer."""

import dataclasses
import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from laws import KEY, assert_same, normal, two_modes

import jaxmh
from jaxmh.auto import resuming, saving, settings, stages
from jaxmh.auto.request import Options, Request, get_identity_fields
from jaxmh.storage.store import Store

WALK = jaxmh.RandomWalk(1.0)
TWO_MODES = two_modes((-20, 20), 0.3)
LEFT_STARTS = np.full((32, 2), -20.0)
MIXED_STARTS = np.r_[LEFT_STARTS[:-1], -LEFT_STARTS[-1:]]


def sample_into(directory, log_density=TWO_MODES, kernel=WALK, **options):
    defaults = {"num_chains": 32, "num_draws": 50, "num_warmup": 40, "max_steps": 200}
    if "positions" not in options:
        defaults["position"] = LEFT_STARTS[0]
    with warnings.catch_warnings(action="ignore", category=jaxmh.ConvergenceWarning):
        options = defaults | options
        return jaxmh.sample(KEY, log_density, kernel=kernel, checkpoint=directory, **options)


def remove_recorded_options(directory):
    """Reduce a checkpoint to what the first release of format 2 recorded."""
    store = Store(directory)
    name = store.names()[-1]
    _, arrays, metadata = store.read(name)
    del metadata["checked"]
    for key in ("search", "starts", "start argument", "jax_enable_x64"):
        del metadata["settings"][key]
    metadata["settings"]["thin"] = metadata["settings"]["thin"] or 1
    arrays = {key: array for key, array in arrays.items() if not key.startswith("argument ")}
    store.remove(name)
    store.write(name, arrays, metadata)


@pytest.fixture(params=["recorded", "inferred"])
def save_run(request, tmp_path):
    def save(**options):
        result = sample_into(tmp_path, **options)
        if request.param == "inferred":
            remove_recorded_options(tmp_path)
        return result

    return save


@pytest.fixture
def sample_request(monkeypatch, tmp_path):
    """The `Request` of a call of `sample`."""
    requests = []

    def capture_request(self, checkpoint, notice, request, placement):
        requests.append(request)
        raise InterruptedError

    monkeypatch.setattr(saving.Saver, "__init__", capture_request)
    with pytest.raises(InterruptedError):
        sample_into(tmp_path)
    return requests[0]


def test_every_parameter_of_sample_is_accounted_for(sample_request):
    request_fields = {
        "key": "seed",
        "log_density": "target",
        "constraints": "target",
        "position": "free",
        "positions": "free",
        "kernel": "kernel",
        "record": "record",
        "statistics": "statistics",
    }
    without_effect_on_draws = {"checkpoint", "checkpoint_every", "devices", "progress"}
    option_names = {field.name for field in dataclasses.fields(Options)}
    parameters = set(inspect.signature(jaxmh.sample).parameters)
    assert parameters == {*option_names, *request_fields, *without_effect_on_draws}
    assert set(request_fields.values()) <= set(get_identity_fields(sample_request))
    excluded_options = option_names - set(settings.compute_settings(sample_request))
    goal_options = {"num_draws", "min_ess", "max_steps"}
    assert excluded_options == {*goal_options, "max_seconds", "check", "backend"}


def test_a_new_field_is_compared_without_further_code(sample_request):
    new_options = dataclasses.make_dataclass(
        "NewOptions", [("depth", int)], bases=(Options,), frozen=True
    )
    new_request = dataclasses.make_dataclass(
        "NewRequest", [("weights", object)], bases=(Request,), frozen=True
    )

    def compute_settings(value):
        options = new_options(**vars(sample_request.options), depth=value)
        fields = vars(sample_request) | {"options": options, "weights": np.full(2, value)}
        return settings.compute_settings(new_request(**fields))

    changes = settings.find_changed_settings(
        compute_settings(1), compute_settings(2), sample_request
    )
    assert [change.split()[0] for change in changes] == ["depth", "weights"]


@pytest.mark.parametrize(("saved", "changed"), [(False, True), (None, False)])
def test_another_search_option_is_refused(saved, changed, save_run, tmp_path):
    first = save_run(search=saved)
    with pytest.raises(ValueError, match=rf"search \(saved: {saved}; this call: {changed}\)"):
        sample_into(tmp_path, search=changed)
    assert_same(sample_into(tmp_path, search=saved).draws, first.draws)


def test_an_explicit_default_is_the_same_call(tmp_path):
    first = sample_into(tmp_path)
    assert_same(sample_into(tmp_path, search=True, thin=1, backend="xla").draws, first.draws)


def test_a_wide_search_after_a_local_one_is_refused(save_run, tmp_path):
    save_run(positions=LEFT_STARTS)
    with pytest.raises(ValueError, match=r"search(=| .saved: None; this call: )True"):
        sample_into(tmp_path, positions=LEFT_STARTS, search=True)


@pytest.mark.parametrize(
    ("saved", "changed"),
    [
        ({"search": False}, {"search": False, "position": -LEFT_STARTS[0]}),
        ({"search": False}, {"search": False, "positions": -LEFT_STARTS}),
        ({"positions": LEFT_STARTS}, {"positions": MIXED_STARTS}),
        ({"positions": LEFT_STARTS, "tune": False}, {"positions": MIXED_STARTS, "tune": False}),
    ],
)
def test_starts_in_a_second_mode_are_refused(saved, changed, save_run, tmp_path):
    save_run(**saved)
    with pytest.raises(ValueError, match=r"another (position|start argument)"):
        sample_into(tmp_path, **changed)


@pytest.mark.parametrize("shape", [(2,), (32, 2)])
def test_random_starts_that_lead_to_the_saved_mass_resume(shape, save_run, tmp_path):
    name = "position" if len(shape) == 1 else "positions"
    first_starts, second_starts = np.random.default_rng(0).normal(-20, 3, (2, *shape))
    first = save_run(**{name: first_starts})
    assert_same(sample_into(tmp_path, **{name: second_starts}).draws, first.draws)


def test_starts_are_compared_during_warmup(tmp_path, monkeypatch):
    def interrupt(state, request):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setitem(stages.STAGES, "tune", interrupt)
        with pytest.raises(KeyboardInterrupt):
            sample_into(tmp_path, positions=LEFT_STARTS)
    with pytest.raises(ValueError, match="another positions"):
        sample_into(tmp_path, positions=MIXED_STARTS)
    resumed = sample_into(tmp_path, positions=LEFT_STARTS + 1)
    assert_same(resumed.draws, sample_into(None, positions=LEFT_STARTS).draws)


def compute_spin_log_density(spins):
    return 0.05 * jnp.sum(2.0 * spins.astype(float) - 1) ** 2


def test_discrete_starts_and_their_default_thinning_are_compared(save_run, tmp_path):
    options = {"log_density": compute_spin_log_density, "kernel": jaxmh.SingleSite(2)}
    options |= {"num_draws": 10, "max_steps": 400}
    all_ones = np.ones((32, 40), np.int32)
    mostly_ones = np.int32(np.random.default_rng(0).random(all_ones.shape) < 0.95)
    first = save_run(positions=all_ones, **options)
    assert_same(sample_into(tmp_path, positions=mostly_ones, **options).draws, first.draws)
    with pytest.raises(ValueError, match="another positions"):
        sample_into(tmp_path, positions=0 * all_ones, **options)
    with pytest.raises(ValueError, match=r"thin \(saved: None; this call: 1\)"):
        sample_into(tmp_path, positions=all_ones, thin=1, **options)


def test_a_mode_that_differs_a_little_in_many_coordinates_is_separated():
    random = np.random.default_rng(0)
    saved_points = random.normal(size=(1001, 512))
    snapshots = random.normal(size=(16, 1001, 64))
    snapshots[:, :-1, 7] += 0.5
    assert not resuming._is_separated_by_coordinate(snapshots, saved_points, 1e-7).any()
    assert np.flatnonzero(resuming._is_separated_by_plane(snapshots, saved_points)) == [7]


@pytest.mark.parametrize(
    ("name", "saved", "changed", "expected"),
    [
        ("kernel", WALK, jaxmh.RandomWalk(1.00001), r"scale \(saved: 1\.; this call: 1\.00001"),
        ("constraints", jaxmh.interval(-99, 9), jaxmh.interval(-99, 8), r"saved: 9.*call: 8"),
    ],
)
def test_changed_numbers_are_named_with_both_values(name, saved, changed, expected, tmp_path):
    sample_into(tmp_path, tune=False, **{name: saved})
    with pytest.raises(ValueError, match=f"another {name}.*{expected}"):
        sample_into(tmp_path, tune=False, **{name: changed})


class Scaled(jaxmh.Constraint):
    factor: float = dataclasses.field(metadata={"static": True})


def test_a_static_field_of_a_user_defined_class_is_a_setting(sample_request):
    transform = jaxmh.core.constraint.Constraints([Scaled(2.5)])
    target = sample_request.target.replace(transform=transform)
    recorded = settings.compute_settings(dataclasses.replace(sample_request, target=target))
    assert recorded["constraints.of_leaves[0].factor"] == "2.5"


def test_another_precision_is_refused(tmp_path):
    options = {"position": np.float32(LEFT_STARTS[0]), "tune": False}
    sample_into(tmp_path, **options)
    is_x64 = jax.config.jax_enable_x64
    with jax.enable_x64(not is_x64), pytest.raises(ValueError, match=f"x64 .saved: {is_x64}"):
        sample_into(tmp_path, **options)


def draw_biased_step(key, x):
    return x + 0.5 + jax.random.normal(key, x.shape)


def test_checks_that_the_saved_run_skipped_are_made(tmp_path):
    options = {"log_density": normal, "kernel": jaxmh.Symmetric(draw_biased_step), "tune": False}
    options["position"] = np.zeros(2)
    sample_into(tmp_path, check=False, **options)
    with pytest.raises(ValueError, match="wrong law"):
        sample_into(tmp_path, **options)


def test_a_callback_is_not_probed_far_from_given_positions(tmp_path):
    distances = []

    def log_density(x):
        distances.append(abs(x).max())
        return -0.5 * (x * x).sum(axis=1)

    target = jaxmh.Callback(log_density, vectorized=True)
    for _ in range(2):
        sample_into(tmp_path, target, positions=np.zeros((32, 2)), tune=False)
    assert max(distances) < 15
