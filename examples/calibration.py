"""Simulation-based calibration (Talts et al., 2018): 1,000 data sets, each tuned and sampled.

If the sampler is right, the rank of the true parameter among posterior draws is uniform.
"""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import chisquare

import jaxmh

DATA_SETS, CHAINS, POINTS = 1000, 19, 5


def log_density(prior_sd, y, theta):
    """theta holds a mean and a log sd, each with a normal prior."""
    likelihood = jax.scipy.stats.norm.logpdf(y, theta[0], jnp.exp(theta[1]))
    return jnp.sum(likelihood) - 0.5 * theta @ theta / prior_sd**2


def rank_of_the_truth(key, prior_sd):
    keys = jax.random.split(key, 4)
    truth = 0.5 * jax.random.normal(keys[0], (2,))
    y = truth[0] + jnp.exp(truth[1]) * jax.random.normal(keys[1], (POINTS,))
    target = jax.tree_util.Partial(log_density, prior_sd, y)
    chains = jaxmh.start(keys[2], target, jax.random.normal(keys[3], (CHAINS, 2)), jaxmh.MALA())
    draws = jaxmh.run(jaxmh.warmup(chains, 200), 1, thin=100).draws[:, 0]
    return jnp.sum(draws < truth, axis=0)


calibrate = jax.jit(jax.vmap(rank_of_the_truth, (0, None)))
keys = jax.random.split(jax.random.key(0), DATA_SETS)
ranks, ranks_under_a_wrong_prior = (np.asarray(calibrate(keys, sd)) for sd in (0.5, 0.25))

for label, found in (("right", ranks), ("wrong", ranks_under_a_wrong_prior)):
    tests = [chisquare(np.bincount(column, minlength=CHAINS + 1)) for column in found.T]
    print(f"With the {label} prior, ranks are uniform at p =", *(f"{t.pvalue:.2g}" for t in tests))
