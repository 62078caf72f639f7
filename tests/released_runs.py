"""The calls of `sample` behind the checkpoints in the `ARCHIVES`.

The release of each format wrote those with 120 draws, in float32. Never write them again.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

import jaxmh

DRAWS = 120


def shifted(mean, x):
    return -0.5 * jnp.sum((x - mean) ** 2)


def scale_and_mean(p):
    return 2 * jnp.log(p["rate"]) - p["rate"] + shifted(1.0, p["x"])


def two_modes(x):
    return jnp.logaddexp(shifted(-4.0, x), shifted(6.0, x))


def labelled(p):
    k = p["k"].astype(p["x"].dtype)
    return -0.85 * k + shifted(2 * k, p["x"])


def given_label(key, p):
    return 2 * p["k"].astype(p["x"].dtype) + jax.random.normal(key)


def step(key, x, scale):
    return x + scale * jax.random.normal(key, x.shape)


def doubled(state):
    return 2 * state.position


NORMAL, PAIR = Partial(shifted, np.float32(1)), np.zeros(2)
LABEL, MIXED = jaxmh.Block("k", jaxmh.SingleSite(2)), {"k": 0, "x": 0.0}
CALLS = {
    "fitted": (
        scale_and_mean,
        {"rate": 1.0, "x": PAIR},
        {"constraints": {"rate": jaxmh.interval(0, np.inf)}},
    ),
    "modes": (two_modes, PAIR, {"num_chains": 64}),
    "hmc": (NORMAL, PAIR, {"kernel": jaxmh.HMC()}),
    "barker": (NORMAL, PAIR, {"kernel": jaxmh.MH(jaxmh.MALA(), jaxmh.barker), "thin": 8}),
    "blocks": (labelled, MIXED, {"kernel": jaxmh.Cycle(LABEL, jaxmh.Block("x", jaxmh.HMC()))}),
    "gibbs": (
        labelled,
        MIXED,
        {"kernel": jaxmh.Mixture(LABEL, jaxmh.Block("x", jaxmh.Gibbs(given_label)))},
    ),
    "custom": (NORMAL, PAIR, {"kernel": jaxmh.Symmetric(step, scale=1), "record": doubled}),
    "tempering": (two_modes, 0.0, {"kernel": jaxmh.ParallelTempering(jaxmh.MALA())}),
    "spins": (jaxmh.Ising([(0, 1), (1, 2)], beta=0.2), np.ones(3, np.int8), {}),
    "statistics": (
        NORMAL,
        PAIR,
        {"statistics": jaxmh.Statistics(covariance=True, bins=[-1, 1, 3]), "record": doubled},
    ),
    "warm-up": (NORMAL, PAIR, {"kernel": jaxmh.HMC()}),
}
ARCHIVES = {"format_1_kernels": CALLS, "format_2": ("fitted", "modes", "statistics")}


def call(name, folder, num_draws):
    log_density, position, options = CALLS[name]
    options = {"num_chains": 16, "num_draws": num_draws, "checkpoint": folder} | options
    with jax.enable_x64(False):
        return jaxmh.sample(jax.random.key(0), log_density, position, **options)
