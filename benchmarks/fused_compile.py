"""Compile the fused back end's kernels for three generations of GPU. It needs no card.

It fails if a model is left to XLA's loop, launches over 0.2 kernels a step, or waits for the host.
"""

import argparse
import contextlib
import re
import sys
import time
from unittest import mock

import h100
import jax
import numpy as np
from measure import print_header
from small_models import small_models

import jaxmh
from jaxmh.base.space import Space
from jaxmh.engine.backends.fused import scan_for
from jaxmh.fusion import cuda

CHAINS, DRAWS, KEY = 4096, 4096, jax.random.key(0)
CAPABILITIES = ("75", "80", "90")
MOST_LAUNCHES = 0.2


def compiled_run(chains, capability="90"):
    """XLA's program for `run` on such a card, and the seconds that it took."""

    def draws(given):
        result = jaxmh.run(given, DRAWS)
        assert result.backend.name == chains.backend, result.backend.reason
        return result.draws, result.accept_rate, result.faults, result.chains.states

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("jax.default_backend", return_value="gpu"))
        stack.enter_context(
            mock.patch.object(cuda, "card_of", return_value=cuda.Card(capability, 132))
        )
        began = time.perf_counter()
        return h100.compiled_text(draws, chains, capability=capability), time.perf_counter() - began


def registers_and_spills(source, capability):
    log = cuda.compiled(source, f"sm_{capability}", "--ptxas-options=-v")[1]
    found = re.search(r"(\d+) bytes spill stores.*Used (\d+) registers", log, re.DOTALL)
    return f"{found[2]} ({found[1]})"


def row(model, kernel, against_xla):
    starts = np.zeros((CHAINS, model.size))
    chains = jaxmh.start(KEY, model.log_density, starts, kernel, backend="fused")
    text, seconds = compiled_run(chains)
    count, scan = h100.count(text), scan_for(Space.of((chains, None)))
    team, gain = scan.work.best_team(CHAINS, 132), scan.work.gain(CHAINS, 132)
    cells = [f"{count.launches / DRAWS:.3f}", f"{count.waits:.0f}", team]
    cells += [registers_and_spills(scan.source(team), x) for x in CAPABILITIES]
    cells += [f"{seconds:.1f}"]
    if against_xla:
        cells += [f"{compiled_run(chains.replace(backend='xla'))[1]:.1f}"]
    for capability in CAPABILITIES[:-1] if model.scans else ():
        compiled_run(chains, capability)
    return cells, gain >= 1 and count.launches <= MOST_LAUNCHES * DRAWS and not count.waits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="compile the rows whose names contain this")
    parser.add_argument("--all", action="store_true", help="both kernels, and XLA's loop too")
    options, failed = parser.parse_args(), []
    columns = ["model", "kernel", "launches a step", "waits", "threads a chain"]
    columns += [f"sm_{x}: registers (bytes spilled)" for x in CAPABILITIES]
    print_header(*columns, "compile, s", *["XLA's loop, s"] * options.all)
    for name, model in small_models().items():
        kernels = [jaxmh.HMC(model.scale, 8), jaxmh.RandomWalk(model.scale)]
        for kernel in kernels[: 1 + options.all] if options.only in name else ():
            with jax.enable_x64(model.needs_x64):
                cells, passed = row(model, kernel, options.all)
            print("|", " | ".join(map(str, [name, type(kernel).__name__, *cells])), "|", flush=True)
            failed += [name] * (not passed)
    sys.exit(f"Not one kernel: {'; '.join(failed)}" if failed else None)


if __name__ == "__main__":
    main()
