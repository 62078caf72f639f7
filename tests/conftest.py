import importlib
import signal
import warnings

import jax
import pytest

from jaxmh.engine import cost

jax.config.update("jax_numpy_dtype_promotion", "strict")


def pytest_configure(config):
    """ArviZ 0.23 writes a daily stamp on import, and workers that do so at once race for it."""
    if config.getoption("numprocesses", None):  # only the process that starts the workers
        with warnings.catch_warnings(action="ignore"):
            importlib.import_module("arviz")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="more seeds, and more kills")


@pytest.fixture
def thorough(request):
    return request.config.getoption("--thorough")


@pytest.fixture
def short_pieces(monkeypatch):
    """Cut a small run of `sample` as a long one would be, and alike on all hardware."""
    monkeypatch.setattr(cost, "_SECOND", 1e7)
    monkeypatch.setattr(cost, "_HOST_WORK", 0)
    monkeypatch.setattr(cost, "ACCELERATOR_GAIN", 1)


@pytest.fixture
def interruptible():
    """A shell starts background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def float32():
    with jax.enable_x64(False):
        yield


@pytest.fixture
def compilations():
    """The names of the programs that XLA compiles during a test."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
