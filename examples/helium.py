"""Variational Monte Carlo for the helium atom: walkers persist while a network is trained."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxmh

EXACT = -2.90372  # hartree
WALKERS, SWEEP, EPOCHS = 1024, 20, 400
optimiser = optax.adam(optax.cosine_decay_schedule(0.01, EPOCHS))


def distances(electrons):
    first, second = electrons
    return jnp.linalg.norm(jnp.stack([first, second, first - second]), axis=1)


class Wavefunction(eqx.Module):
    """Called on two electrons, it gives log |ψ|²."""

    network: eqx.nn.MLP

    def __call__(self, electrons):
        r = distances(electrons)
        cusps = -2 * (r[0] + r[1]) + r[2] / (2 + r[2])
        smooth = jnp.log1p(r**2)
        return 2 * (cusps + self.network(smooth) + self.network(smooth[np.array([1, 0, 2])]))


def local_energy(model, electrons):
    def log_psi(flat):
        return model(flat.reshape(2, 3)) / 2

    x, r = electrons.ravel(), distances(electrons)
    slope = jax.grad(log_psi)(x)
    kinetic = -0.5 * (jnp.trace(jax.hessian(log_psi)(x)) + slope @ slope)
    return kinetic - 2 / r[0] - 2 / r[1] + 1 / r[2]


def improve(model, state, walkers):
    """One step down the energy, whose gradient is a score-function estimate."""
    energies = jax.vmap(local_energy, (None, 0))(model, walkers)
    excess = (energies - energies.mean()).clip(-2, 2)
    gradient = eqx.filter_grad(lambda model: jnp.mean(excess * jax.vmap(model)(walkers)))(model)
    updates, state = optimiser.update(gradient, state)
    return eqx.apply_updates(model, updates), state, energies.mean()


@eqx.filter_jit
def train(model, state, chains):
    chains = jaxmh.run(chains.with_target(model), 1, thin=SWEEP).chains
    return *improve(model, state, chains.positions), chains


def set_up():
    network = eqx.nn.MLP(3, "scalar", 16, 2, jax.nn.tanh, key=jax.random.key(0))
    model = Wavefunction(network)
    starts = np.random.default_rng(0).normal(size=(WALKERS, 2, 3))
    chains = jaxmh.start(jax.random.key(1), model, starts, jaxmh.RandomWalk())
    return model, optimiser.init(eqx.filter(model, eqx.is_array)), jaxmh.warmup(chains, dense=False)


if __name__ == "__main__":
    model, state, chains = set_up()
    history = []
    for epoch in range(EPOCHS):
        model, state, energy, chains = train(model, state, chains)
        history.append(float(energy))
        if epoch % 50 == 0:
            print(f"epoch {epoch:3}: {energy:.4f}")
    energy = np.mean(history[-100:])
    print(f"Energy {energy:.4f} hartree; the exact one is {EXACT:.4f}.")
