"""Several devices, several processes, and processes that are killed."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from kernels import KERNELS, exact_chains
from laws import assert_same, rng

import jaxmh
from jaxmh.engine.chains import Chains

HERE = Path(__file__).parent


def with_devices(count):
    return os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}


def launch(*arguments, devices=1):
    command = [sys.executable, HERE / "programs" / "checkpointed.py", *map(str, arguments)]
    return subprocess.Popen(command, env=with_devices(devices), stdout=subprocess.PIPE, text=True)


def digest(process):
    with process:
        try:
            printed = process.communicate(timeout=600)[0]
        finally:
            process.kill()
    assert process.returncode == 0
    return printed.split("digest ")[1].split()[0]


@pytest.mark.slow
def test_four_devices():
    command = [sys.executable, "-m", "pytest", "-q", "-x", HERE / "four_devices.py"]
    done = subprocess.run(command, env=with_devices(4), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def two_processes(folder, num_draws):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    processes = [launch(folder, num_draws, port, index) for index in range(2)]
    try:
        return {digest(process) for process in processes}
    finally:
        processes[1].kill()


@pytest.mark.slow
def test_two_processes_agree_with_one_and_resume(tmp_path):
    assert len(two_processes(tmp_path / "two", 500)) == 1
    first = jaxmh.load(tmp_path / "two").draws
    digest(launch(tmp_path / "one", 500, devices=2))
    alone = digest(launch(tmp_path / "one", 800, devices=2))
    assert two_processes(tmp_path / "two", 800) == {alone}
    assert_same(jaxmh.load(tmp_path / "two").draws[:, :500], first)


def _writes(folder):
    return max((int(path.name[6:15]) for path in folder.glob("state-*")), default=0)


@pytest.mark.slow
def test_a_run_killed_at_random_moments_ends_with_the_same_bits(tmp_path, thorough):
    unbroken = digest(launch(tmp_path / "unbroken", 3000))
    folder, random, cut_writes = tmp_path / "killed", rng(), 0
    moments = np.arange(3, _writes(tmp_path / "unbroken") - 8)
    for moment in np.sort(random.choice(moments, 20 if thorough else 4, replace=False)):
        with launch(folder, 3000) as process:
            started = _writes(folder)
            while _writes(folder) < max(moment, started + 1) and process.poll() is None:
                time.sleep(0.001)
            time.sleep(random.uniform(0, 0.03))
            process.kill()
        cut_writes += any(folder.glob("*tmp*"))
    assert cut_writes, "some kills must land in a write"
    assert digest(launch(folder, 3000)) == unbroken
    assert_same(jaxmh.load(folder).draws, jaxmh.load(tmp_path / "unbroken").draws)


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_lowers_for_cuda(name, monkeypatch):
    def work(leaves):
        tuned = jaxmh.warmup(form.unflatten(leaves), 20)
        found = jaxmh.run(tuned, 7, statistics=jaxmh.Statistics(covariance=True, bins=[0, 1]))
        return jax.tree.leaves((jaxmh.run(tuned, 7, 3).draws, found.statistics.mean))

    leaves, form = jax.tree.flatten(exact_chains(name, 32))
    monkeypatch.setattr(Chains, "platform", "gpu")
    exported = jax.export.export(jax.jit(work), platforms=["cuda"])(leaves)
    assert exported.platforms == ("cuda",)
    assert "callback" not in exported.mlir_module()
