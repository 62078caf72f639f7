"""Hierarchical NumPyro models, one for each feature of the modelling language."""

import contextlib

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer.reparam import LocScaleReparam

DATA = np.array([0.4, -1.1, 2.0])
MASK = np.array([True, False, True])
WEIGHTS = np.array([0.5, 2.0, 1.5])
CHOLESKY = np.array([[1.0, 0.0], [0.6, 0.8]])


class TiltedNormal(dist.Normal):
    def log_prob(self, value):
        return super().log_prob(value) + jnp.sin(value)


class PositiveNormal(dist.Normal):
    support = dist.constraints.positive


def sample_hyperparameters():
    return numpyro.sample("mu", dist.Normal()), numpyro.sample("tau", dist.HalfNormal())


def create_model(create_prior=dist.Normal, create_handlers=list, **sample_options):
    """Return a model with the site "x" under the handlers, and an observation that depends on x."""

    def model():
        prior = create_prior(*sample_hyperparameters())
        with contextlib.ExitStack() as stack:
            for handler in create_handlers():
                stack.enter_context(handler)
            x = numpyro.sample("x", prior, **sample_options)
        total = numpyro.deterministic("total", jnp.sum(x))
        numpyro.sample("y", dist.Normal(total), obs=DATA)

    return model


def create_plate():
    return numpyro.plate("row", 3)


def create_multivariate(mu, tau):
    return dist.MultivariateNormal(mu, scale_tril=tau * CHOLESKY)


def families():
    mu, tau = sample_hyperparameters()
    with handlers.scale(scale=1.5):
        numpyro.sample("student", dist.StudentT(2 + tau, mu, tau))
        numpyro.sample("cauchy", dist.Cauchy(mu, tau))
        numpyro.sample("laplace", dist.Laplace(mu, tau))
        numpyro.sample("logistic", dist.Logistic(mu, tau))
        numpyro.sample("gumbel", dist.Gumbel(mu, tau))


def weighted_constraints():
    with handlers.scale(scale=2.0):
        mu, tau = sample_hyperparameters()
        with create_plate(), handlers.mask(mask=MASK):
            rate = numpyro.sample("rate", dist.Gamma(3.0))
            x = numpyro.sample("x", dist.LogNormal(mu, tau))
            numpyro.sample("y", dist.Normal(x, rate), obs=DATA)


def factors():
    mu, tau = sample_hyperparameters()
    with create_plate():
        x = numpyro.sample("x", dist.Normal(mu, tau))
        with handlers.mask(mask=MASK):
            numpyro.factor("penalty", -jnp.cosh(x))
        numpyro.sample("y", dist.Normal(x), obs=DATA)
    numpyro.factor("total", -(x.sum() ** 2))


def dependent_supports():
    mu, tau = sample_hyperparameters()
    x = numpyro.sample("x", dist.Normal(mu, tau))
    between = numpyro.sample("between", dist.Uniform(x, x + tau))
    above = numpyro.sample("above", dist.TruncatedNormal(mu, 1.0, low=between))
    numpyro.sample("nested", dist.Normal(above, jnp.exp(x / 4)))


def control_flow():
    mu, tau = sample_hyperparameters()
    x = numpyro.sample("x", dist.Normal(mu, tau))

    def sample_noise(rate):
        return numpyro.sample("noise", dist.Gamma(2.0, rate))

    def step(previous, observation):
        state = numpyro.sample("state", dist.Normal(previous, tau))
        numpyro.sample("bounded", dist.Uniform(state, state + WEIGHTS).to_event(1))
        noise = cond(state > 0, sample_noise, lambda rate: sample_noise(2 * rate), tau)
        numpyro.sample("y", dist.Normal(state, noise), obs=observation)
        return state, None

    def sample_branch(scale):
        return numpyro.sample("branch", dist.LogNormal(0.0, scale))

    with handlers.scale(scale=0.5):
        scan(step, x, DATA)
    cond(mu > 0, sample_branch, lambda scale: sample_branch(2 * scale), tau)


def name_clash():
    mu, tau = sample_hyperparameters()
    numpyro.sample("x", dist.Normal(mu, tau))
    numpyro.sample("x_decentered", dist.Normal(mu, 2 * tau))


def narrowed_support():
    mu, tau = sample_hyperparameters()
    numpyro.sample("positive", PositiveNormal(mu, tau))
    numpyro.sample("x", dist.Normal(mu, tau))


# For each feature, the model and the sites that its non-centred form changes.
MODELS = {
    "plates": (
        create_model(create_handlers=lambda: [create_plate(), numpyro.plate("column", 2, dim=-2)]),
        {"x"},
    ),
    "sample_shape": (create_model(sample_shape=(3,)), {"x"}),
    "scale": (
        create_model(create_handlers=lambda: [handlers.scale(scale=WEIGHTS), create_plate()]),
        {"x"},
    ),
    "mask_method_and_to_event": (
        create_model(lambda mu, tau: dist.Normal(mu, tau).expand([2, 3]).mask(MASK).to_event(1)),
        {"x"},
    ),
    "weighted_constraints": (weighted_constraints, {"x"}),
    "log_normal": (create_model(dist.LogNormal, sample_shape=(2,)), {"x"}),
    "multivariate": (create_model(create_multivariate, sample_shape=(3,)), {"x"}),
    "masked_multivariate": (
        create_model(create_multivariate, lambda: [handlers.mask(mask=MASK), create_plate()]),
        {"x"},
    ),
    "families": (families, {"student", "cauchy", "laplace", "logistic", "gumbel"}),
    "subclass": (create_model(TiltedNormal, lambda: [handlers.scale(scale=2.0)]), {"x"}),
    "narrowed_support": (narrowed_support, {"x"}),
    "scope": (handlers.scope(create_model(), "block"), {"block/x"}),
    "condition": (handlers.condition(create_model(), {"mu": 0.7}), {"x"}),
    "partial_reparam": (
        create_model(
            create_handlers=lambda: [handlers.reparam(config={"x": LocScaleReparam(0.5)})]
        ),
        {"x_decentered"},
    ),
    "name_clash": (name_clash, {"x", "x_decentered"}),
    "factors": (factors, {"x"}),
    "dependent_supports": (dependent_supports, {"x", "nested"}),
    "control_flow": (control_flow, {"x"}),
}
