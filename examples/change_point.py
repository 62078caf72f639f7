"""When did a Poisson rate change? An integer day and two real rates, updated by blocks."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from scipy.special import gammaln, softmax

import jaxmh

DAYS = 100
counts = np.random.default_rng(3).poisson(np.where(np.arange(DAYS) < 40, 3.0, 1.7))


def log_density(p):
    """The day is uniform on 1..99, and each rate is Exponential(1)."""
    rate = jnp.where(jnp.arange(DAYS) < p["day"], p["rates"][0], p["rates"][1])
    value = jnp.sum(counts * jnp.log(rate) - rate) - jnp.sum(p["rates"])
    return jnp.where((p["day"] > 0) & (p["day"] < DAYS), value, -jnp.inf)


kernel = jaxmh.Cycle(jaxmh.Block("day", jaxmh.IntegerWalk()), jaxmh.Block("rates", jaxmh.HMC()))
start = {"day": 50, "rates": [1.0, 1.0]}
result = jaxmh.sample(
    jax.random.key(0), log_density, start, kernel, constraints={"rates": jaxmh.positive}
)
result.summary()

# The rates integrate out, which gives the day's exact posterior.
days = np.arange(1, DAYS)
before = np.cumsum(counts)[:-1]
spans = ((before, days), (counts.sum() - before, DAYS - days))
exact = softmax(sum(gammaln(total + 1) - (total + 1) * np.log(n + 1) for total, n in spans))
sampled = np.bincount(np.ravel(result.draws["day"]), minlength=DAYS)[1:] / result.draws["day"].size

figure, (top, bottom) = plt.subplots(2, figsize=(8, 4.2), sharex=True, layout="constrained")
top.bar(np.arange(DAYS), counts, color="0.6")
top.set(ylabel="count")
bottom.bar(days, sampled, color="#9ecae1", label="draws")
bottom.plot(days, exact, "k.", ms=4, label="exact")
bottom.set(xlabel="day", ylabel="chance of the change")
bottom.legend(frameon=False)
figure.savefig("change_point.png", dpi=110)
print("Saved change_point.png")
