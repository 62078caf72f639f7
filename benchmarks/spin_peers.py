"""Other spin samplers. Each builder returns a function that makes all the sweeps of a problem."""

import os
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.base.colouring import colour


def couplings(model):
    return np.broadcast_to(model.coupling, len(model.edges))


def numba_loop(model, chains, sweeps):
    """Sequential Metropolis over adjacency lists, with the chains shared among the cores."""
    import numba

    @numba.njit(parallel=True, fastmath=True)
    def sweep_all(spins, offsets, neighbours, weights, beta):
        for chain in numba.prange(len(spins)):
            s = spins[chain]
            for _ in range(sweeps):
                for site in range(len(s)):
                    pull = np.float32(0)
                    for entry in range(offsets[site], offsets[site + 1]):
                        pull += weights[entry] * s[neighbours[entry]]
                    log_u = -2 * beta * s[site] * pull
                    if log_u >= 0 or np.random.random() < np.exp(log_u):
                        s[site] = -s[site]
        return spins

    spins = np.ones((chains, model.num_nodes), np.int8)
    tables = (model.offsets, model.neighbours, couplings(model)[model.edge_numbers])
    return lambda: sweep_all(spins, *tables, np.float32(model.beta))


def numba_potts(model, chains, sweeps):
    """The same for labels, with equal couplings."""
    import numba

    @numba.njit(parallel=True, fastmath=True)
    def sweep_all(labels, offsets, neighbours, count, beta):
        for chain in numba.prange(len(labels)):
            s = labels[chain]
            for _ in range(sweeps):
                for site in range(len(s)):
                    new, gain = (s[site] + np.random.randint(1, count)) % count, 0
                    for entry in range(offsets[site], offsets[site + 1]):
                        other = s[neighbours[entry]]
                        gain += int(other == new) - int(other == s[site])
                    if gain >= 0 or np.random.random() < np.exp(beta * gain):
                        s[site] = new
        return labels

    labels, beta = np.ones((chains, model.num_nodes), np.int8), np.float32(model.beta)
    return lambda: sweep_all(labels, model.offsets, model.neighbours, model.num_states, beta)


def dwave(model, chains, sweeps):
    """The annealer held at one temperature, on one thread for each core."""
    import dimod
    from dwave.samplers import SimulatedAnnealingSampler

    bonds = (*model.edges.T, -couplings(model))
    problem = dimod.BinaryQuadraticModel.from_numpy_vectors(
        np.zeros(model.num_nodes), bonds, 0, "SPIN"
    )
    schedule = {"beta_schedule_type": "custom", "beta_schedule": np.full(sweeps, float(model.beta))}

    def part(reads):
        return SimulatedAnnealingSampler().sample(problem, num_reads=len(reads), **schedule)

    def go():
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(part, np.array_split(np.arange(chains), min(chains, os.cpu_count()))))

    return go


def thrml_gibbs(model, chains, sweeps):
    """Block Gibbs on the same colouring as jaxmh's."""
    import thrml
    from thrml.models import IsingEBM, IsingSamplingProgram

    nodes = [thrml.SpinNode() for _ in range(model.num_nodes)]
    edges = [(nodes[a], nodes[b]) for a, b in model.edges]
    energy = IsingEBM(
        nodes, edges, jnp.zeros(len(nodes)), jnp.asarray(couplings(model)), jnp.asarray(model.beta)
    )
    colours = colour(model.offsets, model.neighbours)
    blocks = [
        thrml.Block([nodes[i] for i in np.flatnonzero(colours == c)]) for c in np.unique(colours)
    ]
    program = IsingSamplingProgram(energy, blocks, [])
    schedule = thrml.SamplingSchedule(n_warmup=sweeps, n_samples=1, steps_per_sample=1)

    @jax.jit
    @jax.vmap
    def go(key):
        starts = [jnp.ones(len(block), bool) for block in blocks]
        return thrml.sample_states(key, program, schedule, starts, [], [thrml.Block(nodes)])

    keys = jax.random.split(jax.random.key(0), chains)
    return lambda: go(keys)


PEERS = {
    "Numba": ("numba", numba_loop),
    "dwave-samplers": ("dwave", dwave),
    "THRML": ("thrml", thrml_gibbs),
}
