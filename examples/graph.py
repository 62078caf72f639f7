"""A Gibbs measure on an irregular graph, against its exact weights."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmh

edges = np.array([(0, 1), (0, 2), (0, 3), (0, 4), (0, 5), (1, 2), (5, 6), (6, 7), (7, 8), (8, 6)])
energy = jnp.array([1.0, 0.2, 0.9, 0.0, 1.6, 1.2, 0.4, 0.1, 2.0])
beta = 1.5

result = jaxmh.sample(jax.random.key(0), lambda x: -beta * energy[x], 0, jaxmh.GraphWalk(edges))

exact = np.asarray(jax.nn.softmax(-beta * energy))
sampled = np.bincount(np.ravel(result.draws)) / result.draws.size
print("node  degree   exact  sampled")
for node, degree in enumerate(np.bincount(edges.ravel())):
    print(f"{node:4}{degree:8}{exact[node]:8.4f}{sampled[node]:9.4f}")
print(f"Total variation distance: {abs(sampled - exact).sum() / 2:.4f}")
