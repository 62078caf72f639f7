"""Every public feature through every interface: the first call and later ones, at several sizes.

The targets are ones that nothing was tuned on. Look for a column that is out of line.
"""

import argparse
import functools
import tempfile
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from measure import describe_machine, print_header, timed

import jaxmh

KEY, CHAINS, DIM, DRAWS = jax.random.key(0), 320, 13, 200


def chain_of_logistics(x):
    steps = x - 0.6 * jnp.concatenate([jnp.zeros(1), x[:-1]])
    return -jnp.sum(2 * jnp.logaddexp(steps / 2, -steps / 2))


def in_numpy(x):
    return -0.5 * (x * x).sum(axis=1)


def estimate(key, x):
    return chain_of_logistics(x) + 0.5 * jax.random.normal(key)


def potts(labels):
    return 0.7 * jnp.sum(labels[1:] == labels[:-1])


def displacement(order):
    return -jnp.mean(abs(order - jnp.arange(len(order))))


def pulled(key, x, scale):
    return x * (1 - scale**2 / 8) + scale * jax.random.normal(key, x.shape)


def log_q(y, given, scale):
    return -0.5 * jnp.sum((y - given * (1 - scale**2 / 8)) ** 2) / scale**2


def model(y):
    import numpyro
    import numpyro.distributions as dist

    means = numpyro.sample("means", dist.Normal(0, 3).expand([y.shape[1]]))
    numpyro.sample("y", dist.StudentT(5, means, numpyro.sample("sd", dist.HalfNormal())), obs=y)


def cases(dim):
    """For each name: a target, a position and a kernel."""
    real, step = (chain_of_logistics, np.zeros(dim, np.float32)), dim**-0.5
    walk, ring = jaxmh.RandomWalk(step), [(i, (i + 1) % dim) for i in range(dim)]
    spins, order = jaxmh.Ising(ring, beta=0.4), (displacement, np.arange(dim))
    weights = jnp.sin(jnp.arange(dim))
    return {
        "RandomWalk": (*real, walk),
        "MALA": (*real, jaxmh.MALA()),
        "BarkerProposal": (*real, jaxmh.BarkerProposal()),
        "HMC": (*real, jaxmh.HMC(0.3, 4)),
        "DifferentialEvolution": (*real, jaxmh.DifferentialEvolution()),
        "Asymmetric": (*real, jaxmh.Asymmetric(pulled, log_q, scale=step)),
        "Mixture": (*real, jaxmh.Mixture(walk, jaxmh.MALA())),
        "ParallelTempering": (*real, jaxmh.ParallelTempering(jaxmh.MALA(), [1, 0.8, 0.6])),
        "Noisy": (jaxmh.Noisy(estimate), real[1], walk),
        "Callback": (jaxmh.Callback(in_numpy, vectorized=True), real[1], walk),
        "GraphWalk": (lambda k: weights[k], np.int32(0), jaxmh.GraphWalk(ring)),
        "SingleSite": (potts, np.zeros(dim, int), jaxmh.SingleSite(3)),
        "Swap": (*order, jaxmh.Swap()),
        "Reversal": (*order, jaxmh.Reversal()),
        "SpinSweep": (spins, np.ones(dim, np.int8), jaxmh.SpinSweep(spins)),
    }


def first_and_later(call, repeats=3):
    return timed(call)[0], min(timed(call)[0] for _ in range(repeats))


def started(target, position, kernel, count):
    return jaxmh.start(KEY, target, np.repeat(position[None], count, axis=0), kernel)


def kernel_row(name):
    def per_step(run, count, dim):
        chains = started(*cases(dim)[name], count)
        first, later = first_and_later(lambda: run(chains, DRAWS).draws)
        return f"{later / count / DRAWS * 1e9:.0f} ({first:.1f} s)"

    target, position, kernel = cases(DIM)[name]
    cells = [""]
    if name != "DifferentialEvolution":
        state = jaxmh.init(target, position, kernel)
        first, later = first_and_later(lambda: jaxmh.mh_step(KEY, state, target, kernel), 50)
        cells = [f"{later * 1e6:.0f} ({first:.1f} s)"]
    for run in (jaxmh.run, jax.jit(jaxmh.run, static_argnums=1)):
        sizes = ((CHAINS, DIM), (10 * CHAINS, DIM), (CHAINS, 10 * DIM))
        cells += [per_step(run, *size) for size in sizes]
    first, later = first_and_later(lambda: jaxmh.sample(KEY, target, position, kernel), 1)
    return [*cells, f"{later:.2f} ({first:.1f})"]


def other_calls(factor):
    dim, count = DIM * factor, CHAINS * factor
    chains = started(*cases(DIM)["MALA"], count)
    result, flat = jaxmh.run(chains, DRAWS), np.zeros(40 * factor)
    ring = jaxmh.GraphWalk([(i, (i + 1) % len(flat)) for i in range(len(flat))])
    tuned = jax.jit(jaxmh.warmup, static_argnums=1)
    summed = jaxmh.Statistics(covariance=True, bins=np.linspace(-9, 9, 31))
    y, (target, position, proposal) = np.cos(np.arange(20.0 * dim)), cases(dim)["Asymmetric"]
    posterior = jax.tree_util.Partial(model, y.reshape(20, dim))
    sample = functools.partial(jaxmh.sample, KEY, target, np.zeros(DIM), num_chains=count)

    def checkpointed():
        with tempfile.TemporaryDirectory() as folder:
            sample(checkpoint=folder)
            return jaxmh.load(folder).draws

    return {
        "`start`": lambda: started(*cases(DIM)["MALA"], count),
        "`with_target`": lambda: chains.with_target(target),
        "`warmup`": lambda: jaxmh.warmup(chains, 500),
        "`warmup` under `jit`": lambda: tuned(chains, 500),
        "`run`, one draw": lambda: jaxmh.run(chains, 1),
        "`run`, one draw, `record=`": lambda: jaxmh.run(chains, 1, record=first_entry),
        "`run`, covariance and bins": lambda: jaxmh.run(chains, DRAWS, statistics=summed),
        "`iterate`, 10 pieces": lambda: list(jaxmh.iterate(chains, DRAWS, piece=DRAWS // 10)),
        "`anneal`": lambda: jaxmh.anneal(chains, np.geomspace(1, 100, DRAWS)),
        "`diagnose`": lambda: str(jaxmh.diagnose(result.draws)),
        "`to_arviz`": lambda: [result.to_arviz()],
        "`sample`": sample,
        "`sample`, checkpoint and `load`": checkpointed,
        "`sample`, by dimension": lambda: jaxmh.sample(KEY, target, position),
        "`sample_numpyro`, by dimension": lambda: jaxmh.sample_numpyro(KEY, posterior),
        "`check_proposal`, by dimension": lambda: jaxmh.check_proposal(KEY, proposal, position),
        "`FiniteChain`, 40 states": lambda: (
            jaxmh.FiniteChain(jaxmh.transition_matrix(flat, ring)).spectral_gap
        ),
    }


def first_entry(state):
    return state.position[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the rows whose names contain this")
    only = parser.parse_args().only
    warnings.simplefilter("ignore", jaxmh.ConvergenceWarning)
    print(describe_machine())
    sizes = ("", ", 10× chains", ", 10× dim")
    runs = [name + size for name in ("`run`", "`jit(run)`") for size in sizes]
    print_header("kernel", "`mh_step`, µs", *runs, "`sample`, s")
    for name in filter(lambda name: only in name, cases(DIM)):
        print("|", " | ".join([name, *kernel_row(name)]), "|", flush=True)
    print_header("call", "usual size, ms", "10× the size, ms")
    usual, large = other_calls(1), other_calls(10)
    for name in filter(lambda name: only in name, usual):
        times = [first_and_later(calls[name], 1) for calls in (usual, large)]
        cells = [f"{later * 1e3:.1f} ({first:.1f} s)" for first, later in times]
        print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
