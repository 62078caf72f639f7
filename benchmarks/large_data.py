"""A logistic regression with many rows: the default wait beside NumPyro's, and `max_seconds`.

Each call is timed in a fresh process, after the imports. NumPyro runs its default single chain,
with 1,000 steps of warm-up and 1,000 draws. ESS is the least bulk ESS of any coefficient.
"""

import argparse
import json
import subprocess
import sys
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from measure import describe_machine, print_header, timed
from numpyro.infer import MCMC, NUTS

import jaxmh

COEFFICIENT_COUNT = 10
KEY = jax.random.key(0)


def simulate_data(row_count):
    random = np.random.default_rng(0)
    predictors = random.standard_normal((row_count, COEFFICIENT_COUNT), np.float32)
    logits = predictors @ random.normal(0, 0.5, COEFFICIENT_COUNT)
    outcomes = random.logistic(size=row_count) < logits
    return predictors, outcomes.astype(np.float32)


def model(predictors, outcomes):
    coefficients = numpyro.sample("coefficients", dist.Normal().expand([COEFFICIENT_COUNT]))
    numpyro.sample("outcomes", dist.Bernoulli(logits=predictors @ coefficients), obs=outcomes)


def run_density(predictors, outcomes, **options):
    def log_density(coefficients):
        logits = predictors @ coefficients
        log_likelihood = jnp.sum(outcomes * logits - jnp.logaddexp(0, logits))
        return log_likelihood - 0.5 * coefficients @ coefficients

    start = np.zeros(COEFFICIENT_COUNT)
    return jaxmh.sample(KEY, log_density, start, progress=False, **options).draws


def run_model(predictors, outcomes, **options):
    result = jaxmh.sample_numpyro(KEY, model, predictors, outcomes, progress=False, **options)
    return result.draws["coefficients"]


def run_nuts(predictors, outcomes):
    mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=1000, progress_bar=False)
    mcmc.run(KEY, predictors, outcomes)
    return mcmc.get_samples(group_by_chain=True)["coefficients"]


SAMPLERS = {"`sample`": run_density, "`sample_numpyro`": run_model, "NumPyro": run_nuts}


def measure_call(sampler, row_count, options):
    warnings.simplefilter("ignore", jaxmh.ConvergenceWarning)
    data = simulate_data(row_count)
    first_cpu_seconds = time.process_time()
    seconds, draws = timed(lambda: SAMPLERS[sampler](*data, **options))
    cpu_seconds = time.process_time() - first_cpu_seconds
    ess = float(np.min(jaxmh.diagnose(draws).bulk_ess))
    return seconds, cpu_seconds, ess


def measure_in_subprocess(sampler, row_count, **options):
    command = [sys.executable, __file__, "--worker", json.dumps([sampler, row_count, options])]
    return json.loads(subprocess.check_output(command))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10**5, 10**6])
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        print(json.dumps(measure_call(*json.loads(arguments.worker))))
        return

    print(describe_machine("numpyro"))
    print_header("rows", "call", "seconds", "CPU seconds", "ESS")
    for row_count in arguments.rows:
        for sampler in SAMPLERS:
            seconds, cpu_seconds, ess = measure_in_subprocess(sampler, row_count)
            cells = f"{row_count:,}", sampler, f"{seconds:.1f}", f"{cpu_seconds:.1f}", f"{ess:,.0f}"
            print("|", " | ".join(cells), "|", flush=True)

    # An ESS that cannot be reached makes every call use all of its time.
    print_header("rows", "`max_seconds`", "`sample`", "`sample_numpyro`")
    for row_count in arguments.rows:
        for max_seconds in (3, 10, 30):
            cells = [f"{row_count:,}", str(max_seconds)]
            for sampler in ("`sample`", "`sample_numpyro`"):
                options = {"max_seconds": max_seconds, "min_ess": 1e6}
                cells.append(f"{measure_in_subprocess(sampler, row_count, **options)[0]:.1f}")
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
