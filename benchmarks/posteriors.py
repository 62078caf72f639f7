"""Posteriors for the benchmarks: eight from posteriordb, three large ones and four awkward ones."""

import dataclasses
import json
import zipfile
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

POSITIVE, UNIT, ORDERED = "positive", "unit", "ordered"


@dataclasses.dataclass
class Posterior:
    """`reported` maps a position to the quantities, by name, that the reference describes."""

    log_density: Callable
    shapes: dict
    constraints: dict = dataclasses.field(default_factory=dict)
    reported: Callable = dict
    needs_x64: bool = False


def normal(x, mean, sd):
    """Summed, and without the constant."""
    residual = x - mean
    if jnp.ndim(sd) == 0:
        return -0.5 * jnp.sum(residual**2) / sd**2 - jnp.size(residual) * jnp.log(sd)
    return jnp.sum(-0.5 * (residual / sd) ** 2 - jnp.log(sd))


def cauchy(x, scale):
    return -jnp.log1p((x / scale) ** 2)


def regression(features, y, prior):
    features = np.column_stack(features)

    def log_density(p):
        return prior(p) + normal(y, features @ p["beta"], p["sigma"])

    return Posterior(log_density, {"beta": features.shape[1:], "sigma": ()}, {"sigma": POSITIVE})


def ar_k(data):
    y, order = data["y"], int(data["K"])
    lags = np.column_stack([y[order - k : -k] for k in range(1, order + 1)])

    def log_density(p):
        prior = normal(p["alpha"], 0, 10.0) + normal(p["beta"], 0, 10.0) + cauchy(p["sigma"], 2.5)
        return prior + normal(y[order:], p["alpha"] + lags @ p["beta"], p["sigma"])

    return Posterior(log_density, {"alpha": (), "beta": (order,), "sigma": ()}, {"sigma": POSITIVE})


def earnings(data):
    height, male = data["height"], data["male"]
    features = [np.ones_like(male), height, male, height * male]
    return regression(features, np.log(data["earn"]), lambda p: 0.0)


def kidiq(data):
    features = [np.ones_like(data["mom_iq"]), data["mom_iq"]]
    return regression(features, data["kid_score"], lambda p: cauchy(p["sigma"], 2.5))


def blr(data):
    return regression(
        list(data["X"].T),
        data["y"],
        lambda p: normal(p["beta"], 0, 10.0) + normal(p["sigma"], 0, 10.0),
    )


def eight_schools(data):
    def reported(p):
        return {"theta": p["mu"] + p["tau"] * p["z"], "mu": p["mu"], "tau": p["tau"]}

    def log_density(p):
        prior = normal(p["z"], 0, 1.0) + normal(p["mu"], 0, 5.0) + cauchy(p["tau"], 5)
        return prior + normal(data["y"], reported(p)["theta"], data["sigma"])

    return Posterior(log_density, {"z": (8,), "mu": (), "tau": ()}, {"tau": POSITIVE}, reported)


def garch(data):
    y = data["y"]

    def reported(p):
        """beta1 is a share of what alpha1 leaves, which maps a square onto the triangle."""
        return {name: p[name] for name in ("mu", "alpha0", "alpha1")} | {
            "beta1": p["share"] * (1 - p["alpha1"])
        }

    def log_density(p):
        beta1 = reported(p)["beta1"]

        def step(carry, observed):
            variance, total = carry
            square = (observed - p["mu"]) ** 2
            total -= 0.5 * (square / variance + jnp.log(variance))
            return (p["alpha0"] + p["alpha1"] * square + beta1 * variance, total), None

        first = (jnp.asarray(data["sigma1"] ** 2, beta1.dtype), jnp.log1p(-p["alpha1"]))
        return jax.lax.scan(step, first, y)[0][1]

    constraints = {"alpha0": POSITIVE, "alpha1": UNIT, "share": UNIT}
    return Posterior(log_density, dict.fromkeys(["mu", *constraints], ()), constraints, reported)


def gp_poisson(data):
    distances = (data["x"][:, None] - data["x"]) ** 2

    def reported(p):
        kernel = p["alpha"] ** 2 * jnp.exp(-distances / (2 * p["rho"] ** 2)) + 1e-10 * np.eye(11)
        return {"rho": p["rho"], "alpha": p["alpha"], "f": jnp.linalg.cholesky(kernel) @ p["z"]}

    def log_density(p):
        f = reported(p)["f"]
        prior = 24 * jnp.log(p["rho"]) - 4 * p["rho"] + normal(p["alpha"], 0, 2.0)
        return prior + normal(p["z"], 0, 1.0) + jnp.sum(data["k"] * f - jnp.exp(f))

    shapes, constraints = {"rho": (), "alpha": (), "z": (11,)}, {"rho": POSITIVE, "alpha": POSITIVE}
    return Posterior(log_density, shapes, constraints, reported, needs_x64=True)


def gauss_mix(data):
    def log_density(p):
        mu, sigma, theta = p["mu"], p["sigma"], p["theta"]
        prior = normal(mu, 0, 2.0) + normal(sigma, 0, 2.0) + 4 * jnp.log(theta * (1 - theta))
        parts = [
            jnp.log(weight / sigma[k]) - 0.5 * ((data["y"] - mu[k]) / sigma[k]) ** 2
            for k, weight in enumerate([theta, 1 - theta])
        ]
        return prior + jnp.sum(jnp.logaddexp(*parts))

    shapes = {"mu": (2,), "sigma": (2,), "theta": ()}
    return Posterior(log_density, shapes, {"mu": ORDERED, "sigma": POSITIVE, "theta": UNIT})


POSTERIORDB = {
    "arK-arK": ar_k,
    "earnings-logearn_interaction": earnings,
    "eight_schools-eight_schools_noncentered": eight_schools,
    "garch-garch11": garch,
    "gp_pois_regr-gp_pois_regr": gp_poisson,
    "kidiq-kidscore_momiq": kidiq,
    "low_dim_gauss_mix-low_dim_gauss_mix": gauss_mix,
    "sblrc-blr": blr,
}


def logistic_100():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(1000, 100)) + 0.5 * rng.normal(size=(1000, 1))
    labels = rng.logistic(size=1000) < features @ rng.normal(size=100) / 5

    def log_density(p):
        logits = features @ p["w"]
        return jnp.sum(labels * logits - jax.nn.softplus(logits)) + normal(p["w"], 0, 1.0)

    return Posterior(log_density, {"w": (100,)})


def gaussian_500():
    """Standard deviations from 0.1 to 10 along random axes."""
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(500, 500)))[0]
    whitener = rotation / np.geomspace(0.1, 10, 500)[:, None]
    return Posterior(lambda p: normal(whitener @ p["x"], 0, 1.0), {"x": (500,)})


def hierarchical_300():
    """Varying intercepts for 300 groups of 5 observations, centred."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 5))
    y = 1 + rng.normal(size=(300, 1)) + 0.5 * x + rng.normal(size=(300, 5))

    def log_density(p):
        prior = normal(p["mu"], 0, 5.0) + normal(p["slope"], 0, 5.0) + cauchy(p["tau"], 2.5)
        groups = cauchy(p["sigma"], 2.5) + normal(p["a"], p["mu"], p["tau"])
        return prior + groups + normal(y, p["a"][:, None] + p["slope"] * x, p["sigma"])

    shapes = {"a": (300,), **dict.fromkeys(["mu", "slope", "tau", "sigma"], ())}
    return Posterior(log_density, shapes, {"tau": POSITIVE, "sigma": POSITIVE})


LARGE = {
    "logistic_100": logistic_100,
    "gaussian_500": gaussian_500,
    "hierarchical_300": hierarchical_300,
}


def _read_zip(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(path.stem))


def read_data(name, checkout):
    path = Path(checkout) / "posterior_database" / "data" / "data" / f"{name}.json.zip"
    return {key: np.asarray(value, float) for key, value in _read_zip(path).items()}


def load(name, checkout):
    if name in LARGE:
        return LARGE[name]()
    root = Path(checkout) / "posterior_database"
    data_name = json.loads((root / "posteriors" / f"{name}.json").read_text())["data_name"]
    return POSTERIORDB[name](read_data(data_name, checkout))


def reference(name, checkout):
    """The reference draws by name, with vectors gathered along the last axis."""
    root = Path(checkout) / "posterior_database" / "reference_posteriors" / "draws" / "draws"
    chains, columns = _read_zip(root / f"{name}.json.zip"), {}
    for label in chains[0]:
        values = np.concatenate([chain[label] for chain in chains])
        columns.setdefault(label.split("[")[0], []).append(values)
    return {label: np.column_stack(values) for label, values in columns.items()}


def constrain(posterior, free, xp=jnp):
    """The natural position and the log Jacobian, for the peers and for drawing starts."""
    position, log_jacobian = dict(free), 0.0
    for name, kind in posterior.constraints.items():
        u = free[name]
        if kind == POSITIVE:
            position[name], terms = xp.exp(u), u
        elif kind == UNIT:
            position[name], terms = 1 / (1 + xp.exp(-u)), u - 2 * xp.logaddexp(u, 0)
        else:
            gaps = xp.concatenate([u[..., :1], xp.exp(u[..., 1:])], axis=-1)
            position[name], terms = xp.cumsum(gaps, axis=-1), u[..., 1:]
        log_jacobian += xp.sum(terms)
    return position, log_jacobian


def uniform_starts(posterior, seed, *leading):
    """Uniform(-2, 2) in the unconstrained space."""
    rng = np.random.default_rng(seed)
    return {k: rng.uniform(-2, 2, (*leading, *shape)) for k, shape in posterior.shapes.items()}
