"""Compile XLA's loop of every kernel for an H100, and print its launches beside BlackJAX's.

It needs no card, and fails if a kernel launches more than its share of BlackJAX's.
"""

import argparse
import math
import sys
import time
from typing import Any, NamedTuple
from unittest import mock

import blackjax
import h100
import jax
import jax.numpy as jnp
import numpy as np
from interfaces import DIM, cases
from measure import print_header
from small_models import pendulum, small_models
from step_peers import scan_keeping
from steps import logistic, normal

import jaxmh

CHAINS, DRAWS, KEY = 4096, 256, jax.random.key(0)


class Case(NamedTuple):
    """`peer(log_density, size)` is BlackJAX's algorithm, and `share` how much of its launches ours
    may be. HMC's trajectories take `leapfrogs` on average."""

    log_density: Any
    position: Any
    kernel: Any
    peer: Any = None
    share: float = 1
    leapfrogs: float = 0


def walk(log_density, size, share=1):
    def peer():
        return blackjax.normal_random_walk(log_density, jnp.asarray(0.1))

    return Case(log_density, np.zeros(size, np.float32), jaxmh.RandomWalk(0.1), peer, share)


def hamiltonian(log_density, size, num_steps):
    """BlackJAX takes the mean number of leapfrogs, in a loop of known length."""
    leapfrogs = np.ceil(num_steps * np.linspace(0.5, 1.5, 1001)).mean()

    def peer():
        return blackjax.hmc(log_density, 0.1, jnp.ones(size), round(leapfrogs + 1e-3))

    kernel = jaxmh.HMC(0.1, num_steps)
    return Case(log_density, np.zeros(size, np.float32), kernel, peer, 1, leapfrogs)


def all_cases():
    models = small_models()
    volatility, schools = models["garch11"][:2], models["eight_schools"][:2]
    found = {name: Case(*case) for name, case in cases(DIM).items() if name != "Callback"}
    smooth, position, _ = cases(DIM)["HMC"]
    peers = {
        "RandomWalk": lambda: blackjax.normal_random_walk(smooth, jnp.asarray(0.1)),
        "MALA": lambda: blackjax.mala(smooth, 0.1),
        "BarkerProposal": lambda: blackjax.barker(smooth, 0.1),
    }
    found |= {name: found[name]._replace(peer=peer) for name, peer in peers.items()}
    found["HMC"] = hamiltonian(smooth, DIM, 16)
    fitted = jaxmh.sample(KEY, normal, position).chains.kernel
    gibbs = jaxmh.Gibbs(lambda key, x: jax.random.normal(key, x.shape))
    return found | {
        "the fitted move": Case(smooth, position, fitted),
        "LogNormalWalk": Case(smooth, position + 1, jaxmh.LogNormalWalk()),
        "Gibbs": Case(normal, position, gibbs),
        "IntegerWalk": Case(normal, np.zeros(DIM, np.int32), jaxmh.IntegerWalk()),
        "MatrixProposal": Case(normal, np.int32(0), jaxmh.MatrixProposal(np.full((8, 8), 1 / 8))),
        "RandomWalk, normal in 1 dimension": walk(normal, (), share=0.5),
        "RandomWalk, normal in 10": walk(normal, 10, share=0.5),
        "RandomWalk, logistic 1000 × 25": walk(logistic, 25),
        "RandomWalk, an ODE in 100 steps": walk(pendulum, 2),
        "HMC, eight schools": hamiltonian(*schools, 1),
        "HMC, GARCH over 200 days": hamiltonian(*volatility, 1),
    }


def ours(case, starts):
    chains = jaxmh.start(KEY, case.log_density, starts, case.kernel)

    def draws(states, target, seed, step):
        given = chains.replace(states=states, target=target, seed=seed, step=step)
        with mock.patch("jax.default_backend", return_value="gpu"):
            result = jaxmh.run(given, DRAWS)
        return result.draws, result.accept_rate, result.faults, result.chains.states

    text = h100.compiled_text(draws, chains.states, chains.target, chains.seed, chains.step)
    return h100.count(text, turns=max(1, math.ceil(case.leapfrogs / 4)))


def theirs(case, starts):
    algorithm = case.peer()

    def step(key, states):
        return jax.vmap(algorithm.step)(jax.random.split(key, CHAINS), states)[0]

    def draws(key, starts):
        return scan_keeping(step, jax.vmap(algorithm.init)(starts), key, DRAWS, 1)

    return h100.count(h100.compiled_text(draws, KEY, starts))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="compile the rows whose names contain this")
    only, failed = parser.parse_args().only, []
    print(f"jax {jax.__version__}, blackjax {blackjax.__version__}")
    print_header(
        "kernel", "launches a step", "BlackJAX's", "waits a step", "leapfrogs", "compile, s"
    )
    for name, case in all_cases().items():
        if only not in name:
            continue
        starts, began = np.repeat(case.position[None], CHAINS, axis=0), time.perf_counter()
        own, seconds = ours(case, starts), time.perf_counter() - began
        peer = theirs(case, starts).launches if case.peer else math.inf
        cells = [f"{own.launches / DRAWS:.1f}", f"{peer / DRAWS:.1f}" * bool(case.peer)]
        cells += [f"{own.waits / DRAWS:.2g}", f"{case.leapfrogs:.1f}" * bool(case.leapfrogs)]
        print("|", " | ".join([name, *cells, f"{seconds:.1f}"]), "|", flush=True)
        if own.launches > case.share * peer or 0 < case.leapfrogs < 2 * own.waits / DRAWS:
            failed.append(name)
    sys.exit(f"Too many launches or waits: {'; '.join(failed)}" if failed else None)


if __name__ == "__main__":
    main()
