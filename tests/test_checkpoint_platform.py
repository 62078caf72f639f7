"""Checkpoints on unusual paths and file systems, and the state of the process around them."""

import errno
import faulthandler
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from etils.epath import gpath
from laws import KEY, assert_same, normal

import jaxmh
from jaxmh.auto import preemption
from jaxmh.storage.paths import is_literal_for_orbax
from jaxmh.storage.store import Store

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX paths and signals")


def sample_into(directory):
    options = {"num_chains": 32, "num_warmup": 0, "thin": 5, "checkpoint": directory}
    return jaxmh.sample(KEY, normal, 0.0, jaxmh.RandomWalk(2.0), **options)


@pytest.mark.parametrize("root", ["/gs", "/s3", "/az", "/hf"])
def test_a_root_that_epath_maps_to_a_cloud_is_not_passed_to_orbax(root):
    """Only path objects are inspected here."""
    assert not is_literal_for_orbax(Path(root))
    assert not is_literal_for_orbax(Path(root, "project", "run"))
    assert is_literal_for_orbax(Path(f"/scratch{root}/run"))


@pytest.fixture
def cloud_root(tmp_path, monkeypatch):
    """A local directory that epath maps to a URL, as it does /gs.

    No back end exists for the scheme, so any use of such a URL raises before it is sent.
    """
    root = tmp_path / "cloud"
    root.mkdir()

    def get_scheme(path):
        return "unsupported" if path.parts[: len(root.parts)] == root.parts else None

    monkeypatch.setattr(gpath._GPath, "_uri_scheme", property(get_scheme))
    return root


def test_a_directory_under_such_a_root_is_saved_and_loaded_locally(cloud_root):
    result = sample_into(cloud_root / "run")
    assert list((cloud_root / "run").glob("state-*"))
    assert_same(jaxmh.load(cloud_root / "run").draws, result.draws)


def test_the_link_is_not_created_under_such_a_root(cloud_root, monkeypatch):
    def create_directory(prefix, dir):
        assert is_literal_for_orbax(dir)
        return mkdtemp(prefix=prefix, dir=cloud_root.parent)

    mkdtemp = tempfile.mkdtemp
    monkeypatch.setattr(tempfile, "tempdir", str(cloud_root))
    monkeypatch.setattr(tempfile, "mkdtemp", create_directory)
    store = Store(cloud_root)
    store.write("state-1", {"x": np.arange(3)}, {})
    assert store.read("state-1")[1]["x"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "name", ["~no such user", "a~b", "a b ", "{x}", "%2F", "é", "gs:", "x.orbax-checkpoint-tmp"]
)
def test_text_in_a_relative_path_is_literal(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = Store(name)
    store.lock().release()
    store.write("state-1", {"x": np.arange(3)}, {})
    assert os.listdir(tmp_path) == [name]
    assert Store(name).read("state-1")[1]["x"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
@pytest.mark.parametrize("has_stale_marker", [False, True])
def test_a_file_system_without_flock_is_an_error_that_blocks_no_later_job(
    code, has_stale_marker, tmp_path
):
    def fail_to_lock(descriptor, operation):
        raise OSError(code, os.strerror(code))

    if has_stale_marker:
        (tmp_path / ".lock").write_text("4242\nanother-host\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fcntl.flock", fail_to_lock)
        with pytest.raises(OSError, match=r"does not support flock.*another file system"):
            sample_into(tmp_path)
    lock = Store(tmp_path).lock()
    assert lock.is_locked
    lock.release()


@pytest.mark.parametrize(
    ("number", "defer"),
    [(signal.SIGINT, preemption.uninterrupted), (signal.SIGTERM, preemption.deferred_sigterm)],
)
def test_a_native_signal_handler_is_restored(number, defer, tmp_path):
    python_calls = []
    previous_handler = signal.signal(number, lambda *_: python_calls.append(number))
    with (tmp_path / "traceback").open("w") as output:
        faulthandler.register(number, output)  # a handler that signal.getsignal does not see
        try:
            with defer():
                pass
            signal.raise_signal(number)
        finally:
            faulthandler.unregister(number)
            signal.signal(number, previous_handler)
    assert "most recent call first" in (tmp_path / "traceback").read_text()
    assert not python_calls


def test_the_preemption_service_of_jax_works_after_sample(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    program = Path(__file__).parent / "programs" / "process_state.py"
    finished = subprocess.run(
        [sys.executable, program, tmp_path, str(port)],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (finished.returncode, finished.stdout) == (0, "preempted\n"), finished.stderr
