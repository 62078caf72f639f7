"""NumPyro models with 100 to 5,000 parameters, and an ODE. Each maker returns a model of no
arguments; data are simulated from fixed seeds, or read from a posteriordb checkout."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from posteriors import read_data


def stochastic_volatility(_, states=1000):
    """Non-centred, with an AR(1) log variance."""
    from jax import lax

    random, level = np.random.default_rng(1), np.zeros(states)
    for t in range(1, states):
        level[t] = 0.95 * level[t - 1] + 0.25 * random.standard_normal()
    returns = np.exp((level - 1) / 2) * random.standard_normal(states)

    def model():
        mu = numpyro.sample("mu", dist.Normal(0, 5))
        phi = 2 * numpyro.sample("persistence", dist.Beta(20, 1.5)) - 1
        sigma = numpyro.sample("sigma", dist.HalfNormal(1))
        shocks = sigma * numpyro.sample("z", dist.Normal().expand([states]))
        first = shocks[0] / jnp.sqrt(1 - phi**2)
        rest = lax.scan(lambda h, shock: (phi * h + shock,) * 2, first, shocks[1:])[1]
        h = mu + jnp.concatenate([first[None], rest])
        numpyro.sample("y", dist.Normal(0, jnp.exp(h / 2)), obs=returns)

    return model


def horseshoe(_, rows=100, predictors=200):
    """Regularised, as by Piironen and Vehtari (2017)."""
    random = np.random.default_rng(2)
    x = random.standard_normal((rows, predictors))
    y = x[:, :5] @ [3, -2, 1.5, 1, -1] + random.standard_normal(rows)

    def model():
        sigma = numpyro.sample("sigma", dist.HalfNormal(2))
        tau = numpyro.sample("tau", dist.HalfCauchy(1)) * sigma * 5 / (predictors - 5) / rows**0.5
        slab = numpyro.sample("slab", dist.InverseGamma(2, 8))
        local = numpyro.sample("local", dist.HalfCauchy(1).expand([predictors]))
        z = numpyro.sample("z", dist.Normal().expand([predictors]))
        beta = z * tau * local / jnp.sqrt(1 + (tau * local) ** 2 / slab)
        numpyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)

    return model


def radon(checkout, centred):
    data = read_data("radon_mn", checkout)
    county, floor = data["county_idx"].astype(int) - 1, data["floor_measure"]

    def model():
        mean = numpyro.sample("mean", dist.Normal(0, 5).expand([2]))
        scales = numpyro.sample("scales", dist.HalfNormal(1).expand([2]))
        factor = scales[:, None] * numpyro.sample("correlation", dist.LKJCholesky(2, 2))
        sigma = numpyro.sample("sigma", dist.HalfNormal(1))
        with numpyro.plate("county", int(data["J"])):
            if centred:
                own = numpyro.sample("effects", dist.MultivariateNormal(mean, scale_tril=factor))
            else:
                z = numpyro.sample("z", dist.Normal().expand([2]).to_event())
                own = numpyro.deterministic("effects", mean + z @ factor.T)
        level = own[county, 0] + own[county, 1] * floor
        numpyro.sample("y", dist.Normal(level, sigma), obs=data["log_radon"])

    return model


def lotka_volterra(checkout):
    import diffrax

    data = read_data("hudson_lynx_hare", checkout)
    times, counts = np.append(0, data["ts"]), np.vstack([data["y_init"], data["y"]])

    def rates(t, z, theta):
        return z * jnp.stack([theta[0] - theta[1] * z[1], theta[3] * z[0] - theta[2]])

    def model():
        prior = np.array([1, 0.05, 1, 0.05]), np.array([0.5, 0.05, 0.5, 0.05])
        theta = numpyro.sample("theta", dist.TruncatedNormal(*prior, low=0))
        start = numpyro.sample("z_init", dist.LogNormal(np.log(10), 1).expand([2]))
        sigma = numpyro.sample("sigma", dist.LogNormal(-1, 1).expand([2]))
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(rates),
            diffrax.Tsit5(),
            *(0.0, times[-1], 0.1, start, theta),
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-5),
            max_steps=256,
            throw=False,
        )
        level = jnp.log(jnp.clip(solution.ys, 1e-6, 1e6))  # a failed solve gives infinity
        numpyro.sample("y", dist.LogNormal(level, sigma), obs=counts)

    model.chain_method = "sequential"  # in parallel, JAX 0.12 cannot take the solver's gradient
    return model


def item_response(_, people=500, items=30):
    random = np.random.default_rng(3)
    gaps = random.standard_normal((people, 1)) - random.standard_normal(items)
    right = random.logistic(size=gaps.shape) < random.lognormal(0, 0.3, items) * gaps

    def model():
        ability = numpyro.sample("ability", dist.Normal().expand([people, 1]))
        spread = numpyro.sample("spread", dist.HalfNormal(2))
        difficulty = numpyro.sample("difficulty", dist.Normal(0, spread).expand([items]))
        slope = numpyro.sample("slope", dist.LogNormal(0, 0.5).expand([items]))
        numpyro.sample("y", dist.Bernoulli(logits=slope * (ability - difficulty)), obs=1 * right)

    return model


def correlated_logistic(_, rows=4000, predictors=150):
    random = np.random.default_rng(4)
    common = random.standard_normal((rows, 4)) @ random.standard_normal((4, predictors))
    x = (common + random.standard_normal((rows, predictors))) / 5**0.5
    y = random.logistic(size=rows) < x @ random.normal(0, 0.2, predictors)

    def model():
        intercept = numpyro.sample("intercept", dist.Normal(0, 2))
        beta = numpyro.sample("beta", dist.Normal().expand([predictors]))
        numpyro.sample("y", dist.Bernoulli(logits=intercept + x @ beta), obs=1 * y)

    return model


def crossed_effects(_, sizes=(3000, 400), rows=30_000):
    """Counts with an effect for each of two crossed groupings."""
    random = np.random.default_rng(5)
    groups = [random.integers(size, size=rows) for size in sizes]
    effects = [random.normal(0, 0.5, size)[own] for size, own in zip(sizes, groups, strict=True)]
    y = random.poisson(np.exp(0.5 + sum(effects)))

    def model():
        level = numpyro.sample("intercept", dist.Normal(0, 2))
        for name, size, own in zip("ab", sizes, groups, strict=True):
            scale = numpyro.sample(f"scale_{name}", dist.HalfNormal(1))
            level += scale * numpyro.sample(name, dist.Normal().expand([size]))[own]
        numpyro.sample("y", dist.Poisson(jnp.exp(level)), obs=y)

    return model


MODELS = {
    "stochastic volatility": stochastic_volatility,
    "horseshoe": horseshoe,
    "radon, non-centred": lambda checkout: radon(checkout, centred=False),
    "radon, centred": lambda checkout: radon(checkout, centred=True),
    "Lotka-Volterra": lotka_volterra,
    "item response": item_response,
    "correlated logistic": correlated_logistic,
    "crossed effects": crossed_effects,
}
