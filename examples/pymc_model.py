"""A PyMC model through its JAX log density: a Poisson rate, whose posterior is a known Gamma."""

import jax
import numpy as np
import pymc as pm
from pymc.sampling.jax import get_jaxified_graph, get_jaxified_logp

import jaxmh

counts = np.array([4, 7, 3, 5, 6, 2, 8, 5])
with pm.Model() as model:
    rate = pm.Gamma("rate", alpha=2, beta=1)
    pm.Poisson("counts", rate, observed=counts)

# PyMC's density takes a list of unconstrained values, and includes their Jacobians.
log_density = get_jaxified_logp(model)
start = tuple(model.initial_point()[value.name] for value in model.value_vars)
outputs = model.unobserved_value_vars
natural = get_jaxified_graph(model.value_vars, outputs)


def record(state):
    return {v.name: x for v, x in zip(outputs, natural(*state.position), strict=True)}


result = jaxmh.sample(jax.random.key(0), log_density, start, record=record)
result.summary()
exact = (2 + counts.sum()) / (1 + len(counts))
print(f"Mean rate {result.draws['rate'].mean():.4f}; the exact one is {exact:.4f}.")
