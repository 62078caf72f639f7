"""The fused back end: its laws, its guard, and how it is chosen. Without a GPU, on a stand-in."""

import dataclasses
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from emulated_card import EmulatedCard
from kernels import KERNELS, exact_chains
from laws import KEY, assert_mean, assert_same, keep_nothing, normal, rng
from test_invariance import assert_invariant, lazy

import jaxmh
from jaxmh.fusion import cuda
from jaxmh.fusion.source import Unsupported

FUSABLE = [name for name in KERNELS if name != "DifferentialEvolution"]
QUICK = ("HMC", "Edit")
Y = rng().normal(1, 2, 300)


@pytest.fixture(autouse=True)
def card(monkeypatch):
    if cuda.card_of(jax.devices()[0]) is None:
        monkeypatch.setattr(cuda, "card_of", lambda device: EmulatedCard())


def on_a(card, monkeypatch):
    monkeypatch.setattr(cuda, "card_of", lambda device: card)


def posterior(y):
    return lambda p: normal((y - p["mean"]) / p["sd"]) - (len(y) + 1) * jnp.log(p["sd"])


def started(kernel=None, count=37, y=Y, **options):
    starts = {"mean": rng().normal(1, 0.1, count), "sd": np.full(count, 2.0)}
    constraints = {"sd": jaxmh.positive}
    kernel = kernel or jaxmh.RandomWalk(0.1)
    return jaxmh.start(KEY, posterior(y), starts, kernel, constraints=constraints, **options)


def assert_same_chains(left, right, share=0.9):
    """Rounding may send a few another way."""
    pairs = zip(*map(jax.tree.leaves, jax.device_get((left, right))), strict=True)
    alike = [np.isclose(a, b, 1e-3, 1e-3).reshape(len(a), -1).all(axis=1) for a, b in pairs]
    assert np.all(alike, axis=0).mean() >= share


def _grid():
    for name in FUSABLE:
        for rule in (jaxmh.metropolis, jaxmh.barker, lazy):
            quick = name in QUICK and rule is jaxmh.metropolis
            yield pytest.param(name, rule, marks=[] if quick else [pytest.mark.slow])


@pytest.mark.parametrize(("name", "rule"), list(_grid()))
def test_exact_draws_stay_exact_in_one_kernel(name, rule, monkeypatch):
    if isinstance(cuda.card_of(jax.devices()[0]), EmulatedCard):
        on_a(EmulatedCard(options=("-O1",)), monkeypatch)
    assert assert_invariant(name, rule, backend="fused").backend.name == "fused"


@pytest.mark.parametrize(("draws", "thin"), [(7, 3), pytest.param(1031, 1, marks=pytest.mark.slow)])
def test_it_makes_the_draws_of_xlas_loop(draws, thin):
    kernel = jaxmh.HMC(0.03, 2) if thin > 1 else None
    fused, xla = (jaxmh.run(started(kernel, backend=x), draws, thin) for x in ("auto", "xla"))
    assert (fused.backend.name, xla.backend.name) == ("fused", "xla")
    assert "replay agreed" in fused.backend.reason
    assert_same_chains(*((x.kept, x.accept_rate) for x in (fused, xla)), 0.7)
    assert fused.chains.num_steps == draws * thin


def test_a_run_in_pieces_gives_the_same_bits_and_new_data_builds_nothing(monkeypatch):
    whole, first = jaxmh.run(started(), 10), jaxmh.run(started(), 4)
    assert_same(jaxmh.run(first.chains, 6).chains.states, whole.chains.states)
    monkeypatch.setattr(EmulatedCard, "launch", None)
    again = jaxmh.run(started(jaxmh.RandomWalk(0.2), y=Y + 0.1), 10)
    assert again.backend.name == "fused"


@pytest.mark.slow
def test_records_statistics_and_local_edits():
    def change(x, sites, values):
        return jnp.sum((values - x[sites]).astype(float) * jnp.sin(sites.astype(float)))

    def field(x):
        return x.astype(float) @ jnp.sin(jnp.arange(100.0))

    def averages(backend):
        target, starts = jaxmh.Local(field, change), np.zeros((9, 100), int)
        chains = jaxmh.start(KEY, target, starts, jaxmh.SingleSite(3), backend=backend)
        result = jaxmh.run(chains, 50, 4, record=lambda state: state.log_density, statistics=True)
        assert result.backend.name == backend
        return result.statistics.mean, result.chains.positions

    (mean, ends), (expected, expected_ends) = averages("fused"), averages("xla")
    np.testing.assert_allclose(mean, expected, 1e-4)
    assert_same(ends, expected_ends)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HMC", "Mixture", "ParallelTempering"])
def test_warmup_uses_it(name, monkeypatch):
    monkeypatch.setattr("jaxmh.engine.backends.xla.run_segment", None)
    tuned = jaxmh.warmup(exact_chains(name, 256), 150)
    result = jaxmh.run(tuned, 50, record=keep_nothing)
    assert 0.2 < result.accept_rate.mean() < 0.95
    KERNELS[name][1].check(jax.device_get(result.chains.positions))


@pytest.mark.slow
def test_sample_uses_it_throughout(monkeypatch):
    on_a(EmulatedCard(cores=1), monkeypatch)
    monkeypatch.setattr("jaxmh.engine.backends.xla.run_segment", None)
    start, constraints = {"mean": 0.0, "sd": 1.0}, {"sd": jaxmh.positive}
    result = jaxmh.sample(KEY, posterior(Y), start, constraints=constraints, num_chains=128)
    assert result.converged
    assert result.backend.name == "fused"
    assert_mean(result.draws["mean"].mean(axis=1), Y.mean())


@pytest.mark.slow
def test_in_a_trace_it_is_used_only_when_asked_for():
    def fit(backend, y):
        return jaxmh.run(started(y=y, count=4, backend=backend), 5)

    sets = jnp.stack([Y, Y + 0.1, 1.1 * Y])
    fused, xla = (jax.jit(jax.vmap(lambda y, x=x: fit(x, y)))(sets) for x in ("fused", "auto"))
    assert (fused.backend.name, xla.backend.name) == ("fused", "xla")
    assert 'backend="fused"' in xla.backend.reason
    assert_same_chains(fused.draws, xla.draws)
    assert jax.grad(lambda y: fit("fused", y).draws["mean"].sum())(sets[0]).max() == 0


@dataclasses.dataclass(frozen=True)
class FaultyCard(EmulatedCard):
    old: str = ""
    new: str = ""

    def prepare(self, source):
        assert self.old in source
        return super().prepare(source.replace(self.old, self.new))


@pytest.mark.parametrize(
    ("old", "new", "scale"),
    [
        ("exp(", "1.001f * exp(", 0.1),
        ("exp(", "1.001f * exp(", 30),  # where hardly any step is accepted
        ("gap > 0", "gap > 1", 0.1),
        ("if (number >=", "if (number % 32 == 31 || number >=", 0.1),
    ],
)
def test_a_kernel_that_computes_wrongly_is_not_used(old, new, scale, monkeypatch):
    on_a(FaultyCard(old=old, new=new), monkeypatch)
    kernel = jaxmh.RandomWalk(scale)
    result = jaxmh.run(started(kernel, backend="fused"), 5)
    assert result.backend.name == "xla"
    assert "differed" in result.backend.reason
    assert_same(result.draws, jaxmh.run(started(kernel, backend="xla"), 5).draws)


@pytest.mark.parametrize("error", [Unsupported("no compiler"), OSError("no compiler")])
def test_a_failing_toolchain_leaves_xlas_loop(error, monkeypatch):
    class Broken(EmulatedCard):
        def prepare(self, source):
            raise error

    on_a(Broken(), monkeypatch)
    name, reason = jaxmh.run(started(), 5).backend
    assert name == "xla"
    assert "no compiler" in reason


@pytest.mark.parametrize(
    ("log_density", "shape", "kernel", "reason"),
    [
        (normal, (64, 2), jaxmh.DifferentialEvolution(), "look at each other"),
        (lambda x: -jnp.linalg.eigvalsh(x @ x.T).sum(), (4, 2, 2), jaxmh.RandomWalk(), "eigh"),
        (lambda x: normal(np.eye(900) @ x), (64, 900), jaxmh.RandomWalk(), "arithmetic"),
    ],
)
def test_the_rest_goes_to_xlas_loop_and_says_why(log_density, shape, kernel, reason):
    result = jaxmh.run(jaxmh.start(KEY, log_density, rng().normal(size=shape), kernel), 1)
    assert result.backend.name == "xla"
    assert reason in result.backend.reason


@pytest.mark.usefixtures("on_cpu")
def test_a_cpu_has_threads_unless_xlas_loop_is_asked_for(monkeypatch):
    on_a(None, monkeypatch)
    names = [jaxmh.run(started(backend=x), 1).backend.name for x in ("auto", "fused", "xla")]
    assert names == ["threads", "threads", "xla"]
    with pytest.raises(ValueError, match='backend must be "auto"'):
        started(backend="cuda")


def test_nvrtc_is_given_only_memory_that_it_may_write(monkeypatch):
    def fill(program, room):
        room[:] = b"\0"

    nvrtc = mock.Mock(nvrtcGetPTX=fill, nvrtcGetProgramLog=fill)
    for name in ("CreateProgram", "CompileProgram", "GetPTXSize", "GetProgramLogSize"):
        getattr(nvrtc, f"nvrtc{name}").return_value = 0, 1
    monkeypatch.setitem(sys.modules, "cuda.bindings", mock.Mock(nvrtc=nvrtc))
    assert cuda.compiled.__wrapped__("", "compute_90") == ("", "")
