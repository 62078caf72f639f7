"""Particle-marginal Metropolis-Hastings on a linear model, against the Kalman filter's answer.

The state is x' = φx + N(0, 1), and y = x + N(0, 1) is seen. φ is uniform on (-1, 1).
"""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.signal import lfilter
from scipy.special import softmax

import jaxmh

PARTICLES, LENGTH = 32, 20
shocks, errors = np.random.default_rng(1).normal(size=(2, LENGTH))
y = lfilter([1], [1, -0.7], shocks) + errors


def bootstrap_filter(key, phi):
    """The log of an unbiased estimate of the likelihood."""

    def step(particles, inputs):
        seen, shocks, offset = inputs
        particles = phi * particles + shocks
        log_weights = -0.5 * (seen - particles) ** 2
        ends = jnp.cumsum(jax.nn.softmax(log_weights))
        picks = (jnp.arange(PARTICLES) + offset) / PARTICLES
        kept = jnp.searchsorted(ends[:-1], picks, method="compare_all")
        return particles[kept], jax.nn.logsumexp(log_weights)

    first, second = jax.random.split(key)
    noise = jax.random.normal(first, (LENGTH, PARTICLES)), jax.random.uniform(second, (LENGTH,))
    return jax.lax.scan(step, jnp.zeros(PARTICLES), (y, *noise))[1].sum()


def kalman_filter(phi):
    mean = variance = total = 0
    for seen in y:
        mean, variance = phi * mean, phi**2 * variance + 1
        total -= 0.5 * (np.log(variance + 1) + (seen - mean) ** 2 / (variance + 1))
        gain = variance / (variance + 1)
        mean, variance = mean + gain * (seen - mean), gain
    return total


target = jaxmh.Noisy(bootstrap_filter)
result = jaxmh.sample(jax.random.key(0), target, 0.0, constraints=jaxmh.interval(-1, 1))
result.summary()

grid = np.linspace(-0.9995, 0.9995, 2000)
posterior = softmax(kalman_filter(grid))
mean = posterior @ grid
variance = posterior @ (grid - mean) ** 2
print(f"The Kalman filter gives mean {mean:.4f} and sd {variance**0.5:.4f}.")
