"""Small models for the GPU's benchmarks. Their data is simulated, in posteriordb's sizes."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import posteriors
from steps import normal


class Model(NamedTuple):
    """An unconstrained log density of a flat vector, with a random walk's step for it."""

    log_density: Callable
    size: int
    scale: float = 0.02
    scans: bool = False
    needs_x64: bool = False


def pendulum(x):
    """A likelihood that solves an ODE in 100 Runge-Kutta steps."""

    def slope(y):
        return jnp.stack([y[1], -jnp.exp(x[0]) * jnp.sin(y[0]) - jnp.exp(x[1]) * y[1]])

    def step(y, _):
        a = slope(y)
        b = slope(y + 0.025 * a)
        c = slope(y + 0.025 * b)
        y += 0.05 / 6 * (a + 2 * b + 2 * c + slope(y + 0.05 * c))
        return y, y[0]

    path = jax.lax.scan(step, jnp.array([1.0, 0.0]), length=100)[1]
    return normal(x) + normal(path - np.cos(np.arange(100) / 20))


def hidden_markov(series):
    """Three normal states, summed out by the forward algorithm."""

    def log_density(x):
        moves = jax.nn.log_softmax(x[3:].reshape(3, 3))

        def forward(chances, observed):
            return jax.nn.logsumexp(chances[:, None] + moves, 0) - (observed - x[:3]) ** 2 / 2, None

        return normal(x) + jax.nn.logsumexp(jax.lax.scan(forward, jnp.zeros(3), series)[0])

    return log_density


def numpyro_counts(groups, counts):
    """Negative binomial counts with an intercept for each of 8 groups."""
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer.util import initialize_model

    def model():
        spread = numpyro.sample("spread", dist.HalfNormal())
        levels = numpyro.sample("levels", dist.Normal(0, spread).expand([8]))
        shape = numpyro.sample("shape", dist.Gamma(2, 1))
        numpyro.sample("counts", dist.NegativeBinomial2(jnp.exp(levels[groups]), shape), obs=counts)

    found = initialize_model(jax.random.key(0), model)
    flat, unravel = jax.flatten_util.ravel_pytree(found.param_info.z)
    return Model(lambda x: -found.potential_fn(unravel(x)), len(flat), 0.1)


def flattened(posterior, scans=False):
    with jax.enable_x64(posterior.needs_x64):
        zeros = {name: jnp.zeros(shape) for name, shape in posterior.shapes.items()}
        flat, unravel = jax.flatten_util.ravel_pytree(zeros)

    def log_density(x):
        position, log_jacobian = posteriors.constrain(posterior, unravel(x))
        return posterior.log_density(position) + log_jacobian

    return Model(log_density, len(flat), scans=scans, needs_x64=posterior.needs_x64)


def small_models():
    random = np.random.default_rng(0)
    noise, counts = random.normal, random.poisson(2, 120)
    earnings = {"height": noise(size=1192), "male": random.integers(2, size=1192)}
    schools = {"y": 10 * noise(size=8), "sigma": np.arange(9.0, 17)}
    data = {
        "arK": posteriors.ar_k({"y": noise(size=200), "K": 5}),
        "logearn_interaction": posteriors.earnings(earnings | {"earn": np.exp(noise(size=1192))}),
        "eight_schools": posteriors.eight_schools(schools),
        "garch11": posteriors.garch({"y": noise(size=200), "sigma1": 0.5}),
        "gp_pois_regr": posteriors.gp_poisson({"x": np.arange(-10.0, 11, 2), "k": counts[:11]}),
        "kidscore_momiq": posteriors.kidiq(
            {"mom_iq": noise(size=434), "kid_score": noise(size=434)}
        ),
        "low_dim_gauss_mix": posteriors.gauss_mix({"y": noise(size=1000)}),
        "blr": posteriors.blr({"X": noise(size=(100, 5)), "y": noise(size=100)}),
    }
    return {name: flattened(posterior, name == "garch11") for name, posterior in data.items()} | {
        "an ODE in 100 steps": Model(pendulum, 2, 0.1, scans=True),
        "a hidden Markov model": Model(hidden_markov(noise(size=200)), 12, 0.1, scans=True),
        "a NumPyro model": numpyro_counts(np.arange(120) % 8, counts),
        "normal in 1 dimension": Model(normal, 1, 1.5),
        "normal in 10": Model(normal, 10, 0.5),
    }
