"""Spin sweeps against Numba, dwave-samplers and THRML; how cost grows; tempering against TFP."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from measure import best_times, describe_machine, installed, print_header, timed
from spin_peers import PEERS, numba_potts

import jaxmh

KEY = jax.random.key(0)


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(title, *columns):
    print(f"\n{title}")
    print_header(*columns)


def lattice(side, num_states=None):
    sites = np.arange(side**2).reshape(side, side)
    edges = np.concatenate([np.c_[sites.ravel(), np.roll(sites, 1, a).ravel()] for a in (0, 1)])
    return jaxmh.Potts(edges, num_states, beta=0.9) if num_states else jaxmh.Ising(edges, beta=0.4)


def glass(size):
    """A random graph of mean degree 5 with normal couplings."""
    rng = np.random.default_rng(0)
    edges = np.unique(np.sort(rng.integers(size, size=(5 * size // 2, 2))), axis=0)
    edges = edges[edges[:, 0] != edges[:, 1]]
    return jaxmh.Ising(edges, rng.normal(size=len(edges)), beta=0.5, num_nodes=size)


def stepping(model, kernel, chains, steps):
    started = jaxmh.start(KEY, model, np.ones((chains, model.num_nodes), np.int8), kernel)
    return lambda: jaxmh.run(started, 1, steps).draws


def best_of_warm(calls):
    for call in calls.values():
        timed(call)
    return best_times(calls, 3)


def spins():
    peers = {name: build for name, (module, build) in PEERS.items() if installed(module)}
    header("Nanoseconds per spin update", "model", "chains", "jaxmh", *peers, "gain")
    cases = [("lattice", lattice(32), 256), ("lattice", lattice(100), 64)]
    cases += [("glass", glass(1000), 256), ("glass", glass(10_000), 64)]
    cases += [("Potts of 3", lattice(32, 3), 256), ("Potts of 8", lattice(100, 8), 64)]
    for name, model, chains in cases:
        calls = {"jaxmh": stepping(model, jaxmh.SpinSweep(model), chains, 400)}
        own = {"Numba": numba_potts} if isinstance(model, jaxmh.Potts) else peers
        times = best_of_warm(calls | {x: own[x](model, chains, 400) for x in own if x in peers})
        each = [time / (400 * chains * model.num_nodes) * 1e9 for time in times.values()]
        gain = min(each[1:], default=np.nan) / each[0]
        row(
            f"{name}, {model.num_nodes:,} spins",
            chains,
            *(f"{x:.2f}" for x in each),
            *[""] * (len(peers) + 1 - len(each)),
            f"{gain:.1f}×",
        )


def growth():
    header(
        "Cost by size, 32 chains",
        "model",
        "set-up, s",
        "sweep, ns per edge",
        "SingleSite, ns per step",
    )
    for name, build, sizes in (
        ("lattice", lattice, (32, 316, 1000)),
        ("glass", glass, (10**3, 10**5, 10**6)),
    ):
        for size in sizes:
            model = build(size)
            set_up, sweep = timed(lambda model=model: jaxmh.SpinSweep(model))
            sweeps, flips = max(30, 10**7 // model.num_nodes), 10**6
            calls = {
                "sweep": stepping(model, sweep, 32, sweeps),
                "flip": stepping(model, jaxmh.SingleSite([-1, 1]), 32, flips),
            }
            times = best_of_warm(calls)
            per_edge = times["sweep"] / (32 * sweeps * len(model.edges)) * 1e9
            row(
                f"{name}, {model.num_nodes:,} spins",
                f"{set_up:.2f}",
                f"{per_edge:.2f}",
                f"{times['flip'] / 32 / flips * 1e9:.0f}",
            )


def two_modes(x):
    return jnp.logaddexp(
        np.log(0.3) - 0.5 * jnp.sum((x + 5) ** 2), np.log(0.7) - 0.5 * jnp.sum((x - 5) ** 2)
    )


def tfp_tempering(chains, num_draws):
    """With jaxmh's tuned ladder, optimal steps at each level and even/odd swaps."""
    from tensorflow_probability.substrates import jax as tfp

    betas, size = chains.kernel.betas, chains.positions.shape[1]
    scales = (2.38 / jnp.sqrt(size * betas))[:, None, None]
    kernel = tfp.mcmc.ReplicaExchangeMC(
        jnp.vectorize(two_modes, signature="(d)->()"),
        betas,
        lambda target: tfp.mcmc.RandomWalkMetropolis(
            target, tfp.mcmc.random_walk_normal_fn(scales)
        ),
        swap_proposal_fn=tfp.mcmc.even_odd_swap_proposal_fn(1.0),
        state_includes_replicas=True,
    )
    replicas = chains.states.extra.states.position.swapaxes(0, 1)

    @jax.jit
    def go():
        def step(carry, key):
            state, results = kernel.one_step(*carry, seed=key)
            return (state, results), state[0]

        first = (replicas, kernel.bootstrap_results(replicas))
        return jax.lax.scan(step, first, jax.random.split(KEY, num_draws))[1]

    return go


def tempering():
    header("Tempering on two modes: ESS per second", "dimension", "levels", "jaxmh", "TFP", "gain")
    for size in (1, 3, 10):
        kernel = jaxmh.ParallelTempering(jaxmh.RandomWalk(), hottest=0.01 / size)
        chains = jaxmh.warmup(jaxmh.start(KEY, two_modes, np.zeros((256, size)), kernel), 3000)
        calls = {
            "jaxmh": lambda chains=chains: jaxmh.run(chains, 5000).draws,
            "TFP": tfp_tempering(chains, 5000),
        }
        times = best_of_warm(calls)
        ours = jaxmh.ess(calls["jaxmh"]()).min() / times["jaxmh"]
        theirs = jaxmh.ess(calls["TFP"]().swapaxes(0, 1)).min() / times["TFP"]
        row(
            size,
            len(chains.kernel.betas),
            f"{ours:,.0f}",
            f"{theirs:,.0f}",
            f"{ours / theirs:.1f}×",
        )


def main():
    parts = {"spins": spins, "growth": growth, "tempering": tempering}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    print(describe_machine("numba", "dwave-samplers", "thrml", "tfp-nightly"))
    for name, part in parts.items():
        if only in (None, name) and (name != "tempering" or installed("tensorflow_probability")):
            part()


if __name__ == "__main__":
    main()
