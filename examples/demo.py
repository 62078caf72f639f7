"""Sample exp(-x²/2) from x = 0 with uniform steps, on 4096 chains and under both rules."""

import time

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxmh

CHAINS, DRAWS = 4096, 2000


def log_density(x):
    return -0.5 * x**2


figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
grid = np.linspace(-4.5, 4.5, 400)
print(f"{'rule':<11}{'mean':>8}{'variance':>10}{'E x⁴':>8}{'acceptance':>12}{'steps/s':>14}")
print(f"{'(exact)':<11}{0:8.4f}{1:10.4f}{3:8.4f}")

for axis, rule in zip(axes, (jaxmh.metropolis, jaxmh.barker), strict=True):
    kernel = jaxmh.MH(jaxmh.RandomWalk(3.0, "uniform"), acceptance=rule)
    chains = jaxmh.start(jax.random.key(0), log_density, np.zeros(CHAINS), kernel)
    chains = jaxmh.run(chains, DRAWS).chains  # burn-in, which also compiles the loop

    began = time.perf_counter()
    result = jaxmh.run(chains, DRAWS)
    x = np.asarray(result.draws).ravel()
    speed = CHAINS * DRAWS / (time.perf_counter() - began)

    moments = [np.mean(x**power, dtype=float) for power in (1, 2, 4)]
    rate = np.mean(result.accept_rate)
    print(f"{rule.__name__:<11}{moments[0]:8.4f}{moments[1]:10.4f}{moments[2]:8.4f}", end="")
    print(f"{rate:12.3f}{speed:14,.0f}")
    axis.hist(x, bins=90, range=(-4.5, 4.5), density=True, color="#9ecae1", label="draws")
    axis.plot(grid, np.exp(log_density(grid)) / np.sqrt(2 * np.pi), "k", lw=1.2, label="exact")
    axis.set(title=f"{rule.__name__.title()}: acceptance {rate:.2f}", xlabel="x")

axes[0].set(ylabel="density")
axes[0].legend(frameon=False)
figure.savefig("demo.png", dpi=110)
print("Saved demo.png")
