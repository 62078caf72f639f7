"""The Ising transition on a 48 × 48 torus, beside the exact curves of Onsager and Yang."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from scipy.special import ellipk

import jaxmh

SIDE, CHAINS = 48, 32
sites = np.arange(SIDE**2).reshape(SIDE, SIDE)
edges = np.concatenate([np.c_[sites.ravel(), np.roll(sites, 1, axis).ravel()] for axis in (0, 1)])
sweep = jaxmh.SpinSweep(jaxmh.Ising(edges))


def record(state):
    return state.log_density, abs(state.position.mean())


def measure(beta):
    """Every temperature runs the same compiled program."""
    starts = np.ones((CHAINS, SIDE**2), np.int8)
    chains = jaxmh.start(jax.random.key(0), jaxmh.Ising(edges, beta=beta), starts, sweep)
    log_density, size = jaxmh.run(jaxmh.warmup(chains, 1500), 200, 10, record=record).draws
    return -np.mean(log_density) / beta / SIDE**2, np.mean(size)


def exact(beta):
    modulus = 2 * np.sinh(2 * beta) / np.cosh(2 * beta) ** 2
    integral = 2 / np.pi * (2 * np.tanh(2 * beta) ** 2 - 1) * ellipk(modulus**2)
    return -(1 + integral) / np.tanh(2 * beta), np.maximum(1 - np.sinh(2 * beta) ** -4, 0) ** 0.125


betas, fine = np.linspace(0.2, 0.7, 21), np.linspace(0.2, 0.7, 1000)
measured = np.transpose([measure(beta) for beta in betas])

figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
labels = ("energy per site", "|magnetisation|")
for axis, points, curve, label in zip(axes, measured, exact(fine), labels, strict=True):
    axis.plot(fine, curve, "k", lw=1.2, label="exact, infinite lattice")
    axis.plot(betas, points, "o", color="#3182bd", ms=5, label=f"jaxmh, {SIDE} × {SIDE}")
    axis.set(xlabel="β", ylabel=label)
axes[1].legend(frameon=False)
figure.savefig("ising.png", dpi=110)
print("Saved ising.png")
