"""Effective samples per second without gradients: jaxmh against emcee.

Both get the same compiled density. emcee calls it once for each half of its walkers, and tries its
stretch move and its differential-evolution mixture. Times include warm-up but not compilation.
"""

import argparse
import dataclasses

import emcee
import jax
import numpy as np
import posteriors
from ess import errors, least_bulk_ess, reported
from ess_samplers import flat_density, jaxmh_sample, natural_draws
from measure import describe_machine, geometric_mean, print_header, timed

WALKERS, BURN_IN, STEPS = 256, 1000, 3000
MOVES = {
    "stretch": lambda: emcee.moves.StretchMove(),
    "DE": lambda: [(emcee.moves.DEMove(), 0.9), (emcee.moves.DEMove(gamma0=1.0), 0.1)],
}


def without_gradient(posterior):
    @jax.custom_jvp
    def opaque(position):
        return posterior.log_density(position)

    @opaque.defjvp
    def refuse(primals, tangents):
        raise NotImplementedError

    return dataclasses.replace(posterior, log_density=opaque)


def emcee_rate(posterior, moves, starts):
    batched = jax.jit(jax.vmap(flat_density(posterior)))
    batched(starts), batched(starts[: WALKERS // 2])

    def log_density(x):
        return np.nan_to_num(batched(x), nan=-np.inf, neginf=-np.inf)

    sampler = emcee.EnsembleSampler(*starts.shape, log_density, moves=moves, vectorize=True)
    seconds, _ = timed(
        lambda: sampler.run_mcmc(starts, BURN_IN + STEPS, skip_initial_state_check=True)
    )
    draws = natural_draws(posterior, sampler.get_chain(discard=BURN_IN).swapaxes(0, 1))
    return least_bulk_ess(reported(posterior, draws)) / seconds


def compare(name, checkout):
    posterior = posteriors.load(name, checkout)
    opaque = without_gradient(posterior)
    jaxmh_sample(opaque, 0)
    seconds, result = timed(lambda: jaxmh_sample(opaque, 0))
    values = reported(posterior, result.draws)
    ours = least_bulk_ess(values) / seconds

    # emcee loses walkers from scattered starts, so it is handed draws from the posterior.
    free = jax.tree.leaves(result.chains.states.position)
    starts = np.column_stack([np.reshape(x, (len(x), -1)) for x in free]).astype(float)
    starts = np.resize(starts, (WALKERS, starts.shape[1])) * np.random.default_rng(0).normal(
        1, 1e-6, (WALKERS, 1)
    )
    rates = {label: emcee_rate(posterior, moves(), starts) for label, moves in MOVES.items()}
    best = max(rates, key=rates.get)
    accuracy = "{:.3f}, {:.1%}".format(*errors(values, name, checkout))
    cells = [name.split("-")[-1], accuracy, f"{ours:,.0f}", f"{rates[best]:,.0f} ({best})"]
    print("|", " | ".join(cells), f"| {ours / rates[best]:.0f}× |", flush=True)
    return ours / rates[best]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("posteriordb", help="the path of a posteriordb checkout")
    checkout = parser.parse_args().posteriordb
    print(describe_machine("emcee"))
    print_header("posterior", "worst error in mean, sd", "ESS/s", "emcee's ESS/s", "gain")
    # Neither sampler converges on the Gaussian process without gradients.
    gains = [compare(name, checkout) for name in posteriors.POSTERIORDB if "gp_" not in name]
    print(f"\nGeometric mean {geometric_mean(gains):.0f}×, least {min(gains):.0f}×.")


if __name__ == "__main__":
    main()
