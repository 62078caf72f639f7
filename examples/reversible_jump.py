"""How many components has a normal mixture? Reversible jump, beside the exact answer.

The components have equal weights and unit variance. K is uniform on 1..4, and a mean is N(0, 3²).
"""

import itertools

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax.scipy.stats import norm

import jaxmh

Y = np.array([-2.4, -1.7, -1.1, 0.6, 1.3, 1.9, 2.2, 3.8])
MOST, PRIOR_SD = 4, 3.0


def used(p):
    return {"means": jnp.arange(MOST) < p["k"]}


def log_density(p):
    """The unused means have a standard normal pseudo-prior."""
    active = used(p)["means"]
    prior = jnp.where(active, norm.logpdf(p["means"], 0, PRIOR_SD), norm.logpdf(p["means"]))
    mixture = jax.nn.logsumexp(norm.logpdf(Y[:, None], p["means"][None]), 1, where=active[None])
    value = prior.sum() + jnp.sum(mixture - jnp.log(p["k"].astype(float)))
    return jnp.where((p["k"] >= 1) & (p["k"] <= MOST), value, -jnp.inf)


def birth_chance(k):
    return jnp.where(k == 1, 1.0, jnp.where(k == MOST, 0.0, 0.5))


def draw(key, p):
    """A birth draws the new mean from the prior, and a death refills its slot with padding."""
    coin, value = jax.random.split(key)
    birth = jax.random.uniform(coin) < birth_chance(p["k"])
    return {"birth": birth, "value": jnp.where(birth, PRIOR_SD, 1) * jax.random.normal(value)}


def log_q(u, given):
    chance = jnp.where(u["birth"], birth_chance(given["k"]), 1 - birth_chance(given["k"]))
    return jnp.log(chance) + norm.logpdf(u["value"], 0, jnp.where(u["birth"], PRIOR_SD, 1))


def jump(p, u):
    """Exchange the value for the one in the slot that is born or dies."""
    slot = jnp.where(u["birth"], p["k"], p["k"] - 1)
    moved = {
        "k": jnp.where(u["birth"], p["k"] + 1, slot),
        "means": p["means"].at[slot].set(u["value"]),
    }
    return moved, {"birth": ~u["birth"], "value": p["means"][slot]}


def kernel(birth_and_death):
    return jaxmh.Cycle(birth_and_death, jaxmh.Block("means", jaxmh.RandomWalk()))


def exact_chances():
    """Given which component each point is from, the means integrate out."""

    def evidence(k):
        members = np.array(list(itertools.product(range(k), repeat=len(Y))))[..., None] == range(k)
        precision = members.sum(axis=1) + PRIOR_SD**-2
        terms = np.exp((Y @ members) ** 2 / precision / 2) / (PRIOR_SD * precision**0.5)
        return terms.prod(axis=1).mean()

    evidences = np.array([evidence(k) for k in range(1, MOST + 1)])
    return evidences / evidences.sum()


START = {"k": 1, "means": np.array([0.0, 0.5, -0.5, 1.0])}

if __name__ == "__main__":
    target, moves = jaxmh.Padded(log_density, used), kernel(jaxmh.Involution(jump, draw, log_q))
    result = jaxmh.sample(jax.random.key(0), target, START, moves)
    result.summary()

    counts = np.arange(1, MOST + 1)
    sampled, exact = [np.mean(result.draws["k"] == k) for k in counts], exact_chances()
    plt.figure(figsize=(5, 3), layout="constrained")
    plt.bar(counts, sampled, label="sampled")
    plt.plot(counts, exact, "ko", label="exact")
    plt.xticks(counts)
    plt.xlabel("components")
    plt.legend()
    plt.savefig("reversible_jump.png", dpi=100)
