"""Lennard-Jones particles in a periodic box, moved one at a time at a cost of O(N) a move."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxmh

COUNT, DENSITY, BETA = 64, 0.5, 0.5


def box_for(count):
    return (count / DENSITY) ** (1 / 3)


def distances_squared(x, point):
    gaps, box = x - point, box_for(len(x))
    return jnp.sum((gaps - box * jnp.round(gaps / box)) ** 2, axis=-1)


def energy_of(x, particle, point):
    """Between all other particles and this one, if it were at the point."""
    inverse = jnp.where(jnp.arange(len(x)) == particle, 0, distances_squared(x, point) ** -3)
    return 4 * jnp.sum(inverse * (inverse - 1))


def log_density(x):
    return -BETA / 2 * jax.vmap(energy_of, (None, 0, 0))(x, jnp.arange(len(x)), x).sum()


def change(x, sites, values):
    particle = sites[0] // 3
    return -BETA * (energy_of(x, particle, values) - energy_of(x, particle, x[particle]))


def displace(key, x, scale):
    which, step = jax.random.split(key)
    particle = jax.random.randint(which, (), 0, len(x))
    point = x[particle] + scale * jax.random.normal(step, (3,))
    return 3 * particle + jnp.arange(3), point % box_for(len(x))


def on_a_lattice(count):
    side = round(count ** (1 / 3))
    return (np.indices([side] * 3).reshape(3, -1).T + 0.5) * box_for(count) / side


if __name__ == "__main__":
    target, move = jaxmh.Local(log_density, change), jaxmh.Edit(displace, scale=0.1)
    result = jaxmh.sample(
        jax.random.key(0),
        target,
        on_a_lattice(COUNT),
        move,
        num_chains=32,
        record=lambda state: {"energy": -state.log_density / BETA / COUNT},
    )
    result.summary()

    snapshots = jaxmh.run(result.chains, 50, thin=10 * COUNT).draws.reshape(-1, COUNT, 3)
    pairs = jax.vmap(lambda x: distances_squared(x, x[:, None]) ** 0.5)(snapshots)
    counts, edges = np.histogram(pairs, np.linspace(0.5, box_for(COUNT) / 2, 61))
    ideal = len(snapshots) * (COUNT - 1) * DENSITY * 4 / 3 * np.pi * np.diff(edges**3)
    plt.figure(figsize=(5, 3), layout="constrained")
    plt.stairs(counts / ideal, edges)
    plt.xlabel("distance")
    plt.ylabel("pair correlation")
    plt.savefig("particles.png", dpi=100)
