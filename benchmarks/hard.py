"""How often `sample` is right on hard targets, and how far `log_evidence` is from the truth."""

import argparse
import warnings

import jax
import numpy as np
from hard_targets import FAMILIES, errors
from measure import describe_machine, print_header, timed

import jaxmh

LIMITS = np.array([0.1, 0.1, 0.03])
COLUMNS = ["target", "right and converged", "converged and wrong", "worst mean, quartile, weight"]
COLUMNS += ["worst log Z", "within 3 errors", "seconds"]


def one_run(family, seed):
    hard, key = family(np.random.default_rng(seed)), jax.random.key(seed)
    seconds, result = timed(lambda: jaxmh.sample(key, hard.log_density, **hard.options))
    evidence = jaxmh.log_evidence(key, result)
    miss = abs(evidence.value - hard.log_evidence)
    # Quadrature has an error of its own.
    covered = miss < 3 * evidence.error + 1e-3 * (hard.log_evidence != 0)
    return result, [*errors(hard, result.draws), miss, covered, seconds]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the rows whose names contain this")
    parser.add_argument("--keys", type=int, default=20)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(describe_machine())
    print_header(*COLUMNS)
    for name in filter(lambda name: options.only in name, FAMILIES):
        converged, rows = [], []
        for seed in range(options.keys):
            result, row = one_run(FAMILIES[name], seed)
            converged, rows = [*converged, result.converged], [*rows, row]
        rows = np.array(rows)
        right, worst = (rows[:, :3] < LIMITS).all(axis=1), rows.max(axis=0)
        counts = np.sum(converged & right), np.sum(converged & ~right)
        cells = [name, *counts, ", ".join(f"{x:.3f}" for x in worst[:3]), f"{worst[3]:.3f}"]
        cells += [f"{rows[:, 4].sum():.0f}", f"{np.median(rows[:, 5]):.1f}"]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
