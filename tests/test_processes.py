"""Whatever goes wrong among several processes, the run resumes or says why, and never hangs."""

import contextlib
import itertools
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import jaxmh
from jaxmh.base import limits

PROGRAM = Path(__file__).parent / "programs" / "in_processes.py"
GRID = list(
    itertools.product(
        [2, 3],
        ["whole", "sharded-data", "sharded-starts"],
        ["draws", "statistics"],
        ["killed", "terminated", "lost"],
    )
)
ALWAYS = [(2, "sharded-data", "statistics", "terminated"), (2, "sharded-starts", "draws", "lost")]


def together(folder, count, *words):
    """The exit status and the output of each process."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        command = [sys.executable, PROGRAM, folder, str(free.getsockname()[1]), str(count)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    options["env"] = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    with contextlib.ExitStack() as stack:
        started = []
        for me in range(count):
            process = stack.enter_context(subprocess.Popen([*command, str(me), *words], **options))
            stack.callback(process.kill)
            started.append(process)
        printed = [process.communicate(timeout=240)[0] for process in started]
    return [process.returncode for process in started], printed


def digests(*arguments):
    statuses, printed = together(*arguments)
    assert not any(statuses), printed
    return {text.split("digest ")[1].split()[0] for text in printed}


@pytest.mark.slow
@pytest.mark.parametrize(("count", "data", "kept", "trouble"), GRID)
def test_a_troubled_run_resumes_to_the_same_answer(count, data, kept, trouble, tmp_path, thorough):
    if not thorough and (count, data, kept, trouble) not in ALWAYS:
        pytest.skip("run by make test-thorough")
    statuses, printed = together(tmp_path / "troubled", count, data, kept, trouble)
    assert all(statuses), printed
    if trouble == "terminated":
        assert statuses == [143] * count, printed
    assert jaxmh.load(tmp_path / "troubled").problems is None
    resumed, unbroken = (digests(tmp_path / x, count, data, kept) for x in ("troubled", "unbroken"))
    assert resumed == unbroken
    assert len(resumed) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("word", "cause"), [("unlike", "the same data"), ("failing", "in this process alone")]
)
def test_every_process_ends_and_names_the_cause(word, cause, tmp_path):
    statuses, printed = together(tmp_path, 2, word)
    assert all(statuses)
    assert all(cause in text for text in printed), printed


@pytest.mark.slow
def test_some_of_the_processes_sample_and_one_prints_the_summary(tmp_path):
    assert len(digests(tmp_path, 3, "some", "sharded-starts") - {"none"}) == 1
    assert any(path.name.endswith("-000000024") for path in tmp_path.iterdir())  # the second shard


@pytest.mark.parametrize(
    "files",
    [
        {
            "job/memory.max": "5000",
            "job/memory.current": "3000",
            "job/memory.stat": "anon 2700\nactive_file 100\ninactive_file 200",
            "job/step/cpu.max": "max 100000",
            "job/cpu.max": "50000 100000",
        },
        {
            "memory/job/memory.limit_in_bytes": "5000",
            "memory/job/memory.usage_in_bytes": "3000",
            "memory/job/memory.stat": "total_active_file 0\ntotal_inactive_file 300",
            "cpu,cpuacct/cpu.cfs_quota_us": "100000",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
        },
    ],
)
def test_a_containers_limits_are_what_is_measured(files, tmp_path, monkeypatch):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files["proc/self/cgroup"] = "2:cpu,cpuacct:/job\n1:memory:/job/step\n0::/job/step"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "_ROOT", tmp_path)
    assert (limits.free_memory(), limits.available_cores.__wrapped__()) == (2300, 1)
