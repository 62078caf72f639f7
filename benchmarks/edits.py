"""Lennard-Jones particles moved one at a time: `Edit` against a hand-written, vmapped scan."""

import runpy
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from discrete import best_of_warm, row
from measure import describe_machine, print_header

import jaxmh

KEY, SCALE = jax.random.key(0), 0.15
LJ = types.SimpleNamespace(**runpy.run_path(Path(__file__).parents[1] / "examples/particles.py"))


def by_hand(steps):
    """With all of a chain's random numbers drawn first, which is the faster way."""

    def chain(key, x):
        def step(x, noise):
            particle, shift, threshold = noise
            point = (x[particle] + shift) % LJ.box_for(len(x))
            accepted = threshold < LJ.change(x, 3 * particle[None], point)
            return x.at[particle].set(jnp.where(accepted, point, x[particle])), None

        keys = jax.random.split(key, 3)
        particles = jax.random.randint(keys[0], (steps,), 0, len(x))
        shifts = SCALE * jax.random.normal(keys[1], (steps, 3))
        return jax.lax.scan(
            step, x, (particles, shifts, -jax.random.exponential(keys[2], (steps,)))
        )[0]

    return jax.jit(jax.vmap(chain))


def compare(count, chains):
    starts, steps = np.tile(LJ.on_a_lattice(count), (chains, 1, 1)), 2**25 // (count * chains)
    target, move = jaxmh.Local(LJ.log_density, LJ.change), jaxmh.Edit(LJ.displace, scale=SCALE)
    started, theirs = jaxmh.start(KEY, target, starts, move), by_hand(steps)
    keys, starts = jax.random.split(KEY, chains), jnp.asarray(starts)
    calls = {
        "own": lambda: jaxmh.run(started, 1, steps).draws,
        "peer": lambda: theirs(keys, starts),
    }
    own, peer = (1e9 * time / (steps * chains) for time in best_of_warm(calls).values())
    row(count, chains, f"{own:.0f}", f"{peer:.0f}", f"{peer / own:.1f}×")


if __name__ == "__main__":
    print(describe_machine(), "\nNanoseconds a move")
    print_header("particles", "chains", "jaxmh", "by hand", "gain")
    for sizes in [(64, 16), (64, 64), (64, 256), (64, 1024), (216, 64), (1000, 64)]:
        compare(*sizes)
