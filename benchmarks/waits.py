"""The wait for an answer on real models, at each library's defaults: jaxmh, NumPyro and nutpie.

Each call is timed in a fresh process, after the imports. NumPyro and nutpie run 4 chains in
parallel, with 1,000 draws each. ESS is the least bulk ESS of any latent entry.
"""

import argparse
import json
import os
import subprocess
import sys
import warnings

import jax
import numpy as np
from measure import describe_machine, geometric_mean, installed, print_header, timed
from real_models import MODELS

PATIENCE = 60  # seconds


def with_jaxmh():
    import jaxmh

    def call(model, seed):
        result = jaxmh.sample_numpyro(jax.random.key(seed), model, progress=False)
        return result.draws, result.converged

    return call


def with_numpyro():
    from numpyro.infer import MCMC, NUTS

    def call(model, seed):
        sizes = {"num_warmup": 1000, "num_samples": 1000, "num_chains": 4, "progress_bar": False}
        mcmc = MCMC(NUTS(model), chain_method=getattr(model, "chain_method", "parallel"), **sizes)
        mcmc.run(jax.random.key(seed))
        return mcmc.get_samples(group_by_chain=True), not mcmc.get_extra_fields()["diverging"].any()

    return call


def with_nutpie():
    import nutpie
    from jax.flatten_util import ravel_pytree
    from numpyro.infer.util import initialize_model
    from nutpie.compiled_pyfunc import from_pyfunc

    def call(model, seed):
        start, potential, natural, _ = initialize_model(jax.random.key(seed), model)
        flat, unravel = ravel_pytree(start.z)
        both = jax.jit(jax.value_and_grad(lambda x: -potential(unravel(x))))

        def log_density(x):
            value, gradient = both(x.astype(flat.dtype))
            return float(value), np.asarray(gradient, float)

        forms = [np.dtype(float)], [flat.shape], ["x"]
        built = from_pyfunc(flat.size, lambda: log_density, lambda *_: lambda x: {"x": x}, *forms)
        trace = nutpie.sample(built, chains=4, seed=seed, progress_bar=False)
        draws = jax.jit(jax.vmap(jax.vmap(lambda x: natural(unravel(x)))))(trace.posterior.x.values)
        return draws, not trace.sample_stats.diverging.values.any()

    return call


SAMPLERS = {"jaxmh": with_jaxmh, "NumPyro": with_numpyro, "nutpie": with_nutpie}


def worker(name, checkout, sampler, seed):
    import jaxmh

    warnings.simplefilter("ignore")
    model, call = MODELS[name](checkout), SAMPLERS[sampler]()
    seconds, (draws, passed) = timed(lambda: call(model, seed))
    entries = np.concatenate(
        [np.reshape(x, (*x.shape[:2], -1)) for _, x in sorted(draws.items())], 2
    )
    entries = entries[..., entries.std(axis=(0, 1)) > 1e-6]
    ranks = entries.reshape(-1, entries.shape[-1]).argsort(axis=0).argsort(axis=0)
    ess = jaxmh.ess(ranks.astype(np.float32).reshape(entries.shape))
    quartiles = np.quantile(entries, [0.25, 0.5, 0.75], axis=(0, 1))
    return {
        "seconds": seconds,
        "passed": bool(passed),
        "ess": ess.tolist(),
        "quartiles": quartiles.tolist(),
    }


def spawn(*case):
    """A worker's findings, or None if it ran out of patience."""
    devices = {"JAX_NUM_CPU_DEVICES": "4"} if "NumPyro" in case else {}
    command = [sys.executable, __file__, "", "--worker", json.dumps(case)]
    try:
        printed = subprocess.check_output(command, env=os.environ | devices, timeout=PATIENCE)
    except subprocess.TimeoutExpired:
        return None
    return json.loads(printed.splitlines()[-1])


def disagreement(ours, theirs):
    """The worst gap between medians, in standard errors of that gap."""
    (low, middle, high), other = np.array(ours["quartiles"]), np.array(theirs["quartiles"])[1]
    error = 0.93 * (high - low) * np.sqrt(1 / np.array(ours["ess"]) + 1 / np.array(theirs["ess"]))
    return float(np.max(abs(middle - other) / error))


def cell(runs):
    if not all(runs):
        return f"over {PATIENCE}"
    seconds, ess = np.median([[x["seconds"], min(x["ess"])] for x in runs], axis=0)
    failed = sum(not x["passed"] for x in runs)
    return f"{seconds:.1f} s, ESS {ess:,.0f}" + f", {failed} flagged" * bool(failed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("posteriordb", help="the path of a posteriordb checkout")
    parser.add_argument("--only", default="", help="run the models whose names contain this")
    parser.add_argument("--keys", type=int, default=3, help="for jaxmh; the peers get one")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(json.dumps(worker(*json.loads(options.worker))))
        return
    print(describe_machine("numpyro", "nutpie", "diffrax"))
    print_header("model", "jaxmh", "NumPyro", "nutpie", "share of NumPyro's wait", "worst gap")
    shares = {}
    for name in (name for name in MODELS if options.only in name):
        case = name, options.posteriordb
        ours = [spawn(*case, "jaxmh", seed) for seed in range(options.keys)]
        theirs = spawn(*case, "NumPyro", 0)
        third = cell([spawn(*case, "nutpie", 0)]) if installed("nutpie") else ""
        waits = [x["seconds"] if x else PATIENCE for x in [*ours, theirs]]
        shares[name] = np.median(waits[:-1]) / waits[-1]
        gap = max((disagreement(x, theirs) for x in ours if x and theirs), default=np.nan)
        cells = name, cell(ours), cell([theirs]), third, f"{shares[name]:.2f}", f"{gap:.1f} errors"
        print("|", " | ".join(cells), "|", flush=True)
    once = [x for name, x in shares.items() if not name.endswith(", centred")] or [np.nan]
    print(
        f"\nOf those tried once: geometric mean {geometric_mean(once):.2f}, most {max(once):.2f}."
    )


if __name__ == "__main__":
    main()
