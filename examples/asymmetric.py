"""A multiplicative proposal on Gamma(3, 1), with its correction and wrongly without it."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmh


def log_density(x):
    return 2 * jnp.log(x) - x


def draw(key, x):
    return x * jnp.exp(jax.random.normal(key))


def log_q(y, given):
    return -jnp.log(y) - 0.5 * jnp.log(y / given) ** 2


proposals = {
    "Asymmetric(draw, log_q)": jaxmh.Asymmetric(draw, log_q),
    "Symmetric(draw), wrongly": jaxmh.Symmetric(draw),
}
means = {}
print("The exact mean is 3.")
for name, proposal in proposals.items():
    chains = jaxmh.start(jax.random.key(0), log_density, np.ones(4096), proposal)
    draws = jaxmh.run(jaxmh.warmup(chains, 200), 1000).draws
    means[name] = float(draws.mean())
    print(f"{name:<26} mean {means[name]:.3f}, R-hat {jaxmh.rhat(draws):.3f}")
print("The wrong chains look just as healthy: they sample Gamma(2, 1).")
