"""Memory of running statistics and of sharded draws, and what progress and checkpoints cost.

Each case runs in a process of its own, so that its peak memory is its own.
"""

import argparse
import functools
import json
import resource
import socket
import subprocess
import sys
import tempfile

import jax
import numpy as np
from measure import describe_machine, print_header, timed

import jaxmh


def normal(x):
    return -0.5 * x @ x


def run(chains, dim, steps, everything=False):
    wanted = jaxmh.Statistics(covariance=True, bins=np.linspace(-4, 4, 41)) if everything else True
    starts = np.random.default_rng(0).standard_normal((chains, dim), np.float32)
    started = jaxmh.start(jax.random.key(0), normal, starts, jaxmh.RandomWalk(2.4 / dim**0.5))
    return jaxmh.run(started, steps, statistics=wanted)


def sample(chains, dim, steps, **options):
    sizes = {"num_chains": chains, "num_draws": steps, "statistics": True, "progress": False}
    return jaxmh.sample(jax.random.key(0), normal, np.zeros(dim), **sizes | options)


def peak_memory():
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def in_this_process(name, *sizes, **options):
    seconds, result = timed(lambda: globals()[name](*sizes, **options))
    return seconds, peak_memory(), abs(result.statistics.variance - 1).max()


def one_of_several(port, count, me, draws, folder):
    """The peak memory of one process, which holds its share of the draws and saves them."""
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, count, me, coordinator_bind_address=address)
    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("c",)), jax.P("c"))
    starts = jax.device_put(np.random.default_rng(0).standard_normal((1024, 64), np.float32), rows)
    options = {"positions": starts, "num_draws": draws, "num_warmup": 60, "checkpoint": folder}
    result = jaxmh.sample(jax.random.key(0), normal, kernel=jaxmh.HMC(), **options)
    assert result.converged
    return peak_memory()


def sharded_draws():
    def peak(count, draws):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        with tempfile.TemporaryDirectory() as folder:
            shares = [json.dumps([port, count, me, draws, folder]) for me in range(count)]
            started = [
                subprocess.Popen([sys.executable, __file__, "--share", x], stdout=subprocess.PIPE)
                for x in shares
            ]
            return max(float(process.communicate()[0].split()[-1]) for process in started)

    print_header("processes", "peak MiB with 50 MiB of draws", "with 2,048 MiB", "difference")
    for count in (1, 4):
        few, many = peak(count, 200), peak(count, 8192)
        print(f"| {count} | {few:.0f} | {many:.0f} | {many - few:.0f} |", flush=True)


def in_a_new_process(*arguments, **options):
    command = [sys.executable, __file__, "--case", json.dumps([arguments, options])]
    return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))


def memory(longest):
    print_header("call", "chains × dim", "steps", "peak MiB", "seconds", "error in variance")
    cases = [
        ("run", 10**6, 10, 1000, {}),
        ("run", 10**6, 10, 200, {"everything": True}),
        ("sample", 10**6, 10, 1000, {}),
        *(("run", 64, 2, steps, {}) for steps in (10**4, 10**6, longest)),
        *(("sample", 64, 2, steps, {}) for steps in (10**4, longest)),
    ]
    for name, chains, dim, steps, options in cases:
        seconds, peak, error = in_a_new_process(name, chains, dim, steps, **options)
        label = f"`{name}`" + (", with covariance and 40 bins" if options else "")
        print(
            f"| {label} | {chains:,} × {dim} | {steps:,}",
            f"| {peak:.0f} | {seconds:.1f} | {error:.1e} |",
            flush=True,
        )


def overheads(steps):
    """Times drift by more than the costs, so these are timed inside one run."""
    from jaxmh.auto.progress import Progress
    from jaxmh.auto.saving import Saver

    spent = {"progress": 0.0, "checkpoints": 0.0}

    def charge(owner, method, account):
        inner = getattr(owner, method)

        def charged(*args):
            seconds, value = timed(lambda: inner(*args))
            spent[account] += seconds
            return value

        setattr(owner, method, charged)

    charge(Progress, "show", "progress")
    for method in ("__init__", "open", "save"):
        charge(Saver, method, "checkpoints")
    print_header("kept", "chains × dim", "seconds", "progress", "checkpoints")
    for kept, chains, options in [
        ("statistics", 10**6, {"steps": steps // 10**6}),
        ("1000 draws", 4096, {"steps": 1000, "thin": steps // 4096_000, "statistics": False}),
    ]:
        spent.update(progress=0.0, checkpoints=0.0)
        with tempfile.TemporaryDirectory() as folder:
            call = functools.partial(
                sample, chains, 10, checkpoint=folder, progress=True, **options
            )
            seconds = timed(call)[0]
        shares = " | ".join(f"{part / seconds:.2%}" for part in spent.values())
        print(f"| {kept} | {chains:,} × 10 | {seconds:.0f} | {shares} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", help=argparse.SUPPRESS)
    parser.add_argument("--share", help=argparse.SUPPRESS)
    parser.add_argument("--quick", action="store_true", help="a tenth of the longest runs")
    options = parser.parse_args()
    if options.case:
        arguments, keywords = json.loads(options.case)
        print(json.dumps(in_this_process(*arguments, **keywords)))
        return
    if options.share:
        print(one_of_several(*json.loads(options.share)))
        return
    sharded_draws()
    memory(10**7 if options.quick else 10**8)
    overheads(3 * 10**8 if options.quick else 3 * 10**9)
    print(f"\n{describe_machine('orbax-checkpoint')}")


if __name__ == "__main__":
    main()
