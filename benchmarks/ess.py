"""Accuracy and effective samples per second on real posteriors: jaxmh against NUTS and ChEES.

Every measurement runs in a process of its own. ESS is ArviZ's bulk ESS of the worst quantity.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
import warnings

import ess_samplers as samplers
import jax
import numpy as np
import posteriors
from measure import describe_machine, geometric_mean, print_header, timed

COLUMNS = ["posterior", "kernel", "worst error in mean, sd", "ESS/s", "best peer's ESS/s", "gain"]
COLUMNS += ["gain with warm-up", "cold start, s: jaxmh / NumPyro"]
COLD_ESS = 10_000
SAMPLING_SECONDS = 0.5  # timed draws are sized to take about this long
PATIENCE = 45  # seconds for a many-chain peer; one with a chain for each core gets three times this


def reported(posterior, draws):
    values = jax.jit(jax.vmap(jax.vmap(posterior.reported)))(draws)
    return {k: np.asarray(v, float).reshape(*v.shape[:2], -1) for k, v in values.items()}


def least_bulk_ess(values):
    import arviz

    columns = np.concatenate(list(values.values()), axis=-1)
    return float(
        np.min([arviz.ess(columns[..., i], method="bulk") for i in range(columns.shape[-1])])
    )


def errors(values, name, checkout):
    """The worst error in a mean, in reference sds, and the worst relative error in an sd."""
    if name in posteriors.LARGE:
        return 0.0, 0.0
    pairs = [(values[k], exact) for k, exact in posteriors.reference(name, checkout).items()]
    means = [abs(x.mean(axis=(0, 1)) - y.mean(axis=0)) / y.std(axis=0) for x, y in pairs]
    sds = [abs(x.std(axis=(0, 1)) / y.std(axis=0) - 1) for x, y in pairs]
    return float(np.concatenate(means).max()), float(np.concatenate(sds).max())


def measure_jaxmh(posterior, name, checkout, seeds):
    import jaxmh

    runs = []
    for seed in range(seeds):
        result = samplers.jaxmh_sample(posterior, seed)
        runs.append(
            [*errors(reported(posterior, result.draws), name, checkout), not result.converged]
        )
    calls = [timed(lambda: samplers.jaxmh_sample(posterior, seeds - 1))[0] for _ in range(2)]
    ess = least_bulk_ess(reported(posterior, result.draws))
    length = jax.tree.leaves(result.draws)[0].shape[1] * result.thin
    drawing = [timed(lambda: jaxmh.run(result.chains, length).draws) for _ in range(3)]
    rate = least_bulk_ess(reported(posterior, drawing[0][1])) / min(t for t, _ in drawing)
    worst = np.max(runs, axis=0).tolist()
    return {"rate": rate, "ess": ess, "call": min(calls), "worst": worst, "method": result.method}


def measure_peer(posterior, name, checkout, peer):
    warm, draw, natural = samplers.PEERS[peer](posterior)
    warming, tuned = timed(lambda: warm(0))
    if warming < 10:  # beyond this, compilation is a small part of it
        warming, tuned = timed(lambda: warm(0))
    short = min(timed(lambda: draw(tuned, 50))[0] for _ in range(2))
    values_per_draw = sum(x.size for x in jax.tree.leaves(natural(draw(tuned, 50)))) / 50
    length = int(max(200, min(50 * SAMPLING_SECONDS / short, 2e6 / values_per_draw)))
    seconds, draws = min((timed(lambda: draw(tuned, length)) for _ in range(2)), key=lambda x: x[0])
    values = reported(posterior, natural(draws))
    ess = np.nan_to_num(least_bulk_ess(values))
    return {
        "rate": ess / seconds,
        "warm": warming,
        "per_draw": ess / length,
        "errors": errors(values, name, checkout),
    }


def worker(name, checkout, task, *args):
    posterior = posteriors.load(name, checkout)
    jax.config.update("jax_enable_x64", posterior.needs_x64)
    warnings.simplefilter("ignore")
    if task == "jaxmh":
        return measure_jaxmh(posterior, name, checkout, *args)
    if task == "peer":
        return measure_peer(posterior, name, checkout, *args)
    if task == "cold jaxmh":
        draws = samplers.jaxmh_sample(posterior, 0, min_ess=COLD_ESS).draws
    else:
        draws = samplers.numpyro_front_end(posterior, 0, *args)
    jax.block_until_ready(draws)
    return {"finished": time.time()}


def spawn(name, checkout, task, *args):
    """A worker's findings, or None if it ran out of patience."""
    cores = {} if "jaxmh" in task else {"JAX_NUM_CPU_DEVICES": str(os.cpu_count())}
    command = [
        sys.executable,
        __file__,
        checkout,
        "--worker",
        json.dumps([name, checkout, task, *args]),
    ]
    began, patience = time.time(), None
    if task == "peer":
        patience = PATIENCE * (1 if args[0].endswith(("vectorised", "ChEES")) else 3)
    try:
        done = subprocess.run(
            command, env=os.environ | cores, stdout=subprocess.PIPE, timeout=patience, check=True
        )
    except subprocess.TimeoutExpired:
        return None
    found = json.loads(done.stdout.splitlines()[-1])
    print(f"{name}: {task} {args} {found}", file=sys.stderr, flush=True)
    return found | {"cold": found.get("finished", began) - began}


def cold_starts(name, checkout, peers):
    """Seconds from a new process to COLD_ESS. NumPyro is told how many draws that takes."""
    if name in posteriors.LARGE:
        return np.nan, np.nan
    front_ends = [p for p in ("NumPyro NUTS, diagonal", "NumPyro NUTS, dense") if p in peers]
    chosen = min(front_ends, key=lambda p: peers[p]["warm"] + COLD_ESS / peers[p]["rate"])
    needed = math.ceil(COLD_ESS / peers[chosen]["per_draw"])
    theirs = spawn(name, checkout, "cold numpyro", "dense" in chosen, needed)
    return spawn(name, checkout, "cold jaxmh")["cold"], theirs["cold"]


def compare(name, checkout, seeds):
    """One row of the table, and the gains in sampling, in a whole call and from a cold start."""
    ours = spawn(name, checkout, "jaxmh", seeds)
    found = {peer: spawn(name, checkout, "peer", peer) for peer in samplers.PEERS}
    peers = {peer: figures for peer, figures in found.items() if figures and figures["rate"] > 0}
    best = max(peers, key=lambda peer: peers[peer]["rate"])
    # The peers may warm up once and then draw until they match our ESS.
    call = min(figures["warm"] + ours["ess"] / figures["rate"] for figures in peers.values())

    cold_ours, cold_theirs = cold_starts(name, checkout, peers)
    gains = [ours["rate"] / peers[best]["rate"], call / ours["call"], cold_theirs / cold_ours]
    mean_error, sd_error, warned = ours["worst"]
    accuracy = f"{mean_error:.3f}, {sd_error:.1%}" if name in posteriors.POSTERIORDB else ""
    cells = [
        name.split("-")[-1],
        "HMC" if ours["method"].startswith("HMC") else "fitted",
        accuracy + " (warned)" * bool(warned),
        f"{ours['rate']:,.0f}",
        f"{peers[best]['rate']:,.0f} ({best})",
        f"{gains[0]:.1f}×",
        f"{gains[1]:.1f}×",
        "" if np.isnan(cold_ours) else f"{cold_ours:.1f} / {cold_theirs:.1f}",
    ]
    print("|", " | ".join(cells), "|", flush=True)
    return gains


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("posteriordb", help="the path of a posteriordb checkout")
    parser.add_argument("--only", default="", help="run the posteriors whose names contain this")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(json.dumps(worker(*json.loads(options.worker))))
        return
    print(describe_machine("numpyro", "blackjax"))
    for group, seeds in ((posteriors.POSTERIORDB, options.seeds), (posteriors.LARGE, 1)):
        if names := [name for name in group if options.only in name]:
            print_header(*COLUMNS)
            gains = np.transpose([compare(name, options.posteriordb, seeds) for name in names])
            for label, values in zip(
                ("Sampling", "With warm-up", "Cold start"), gains, strict=True
            ):
                if not np.isnan(mean := geometric_mean(values)):
                    print(f"\n{label}: geometric mean {mean:.1f}×, least {min(values):.1f}×.")


if __name__ == "__main__":
    main()
