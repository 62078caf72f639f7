"""A short travelling-salesman tour by simulated annealing, with 2-opt moves priced in O(1)."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxmh

CITIES = 100
points = np.random.default_rng(0).random((CITIES, 2))
distance = jnp.asarray(np.linalg.norm(points[:, None] - points, axis=-1))


def log_density(order):
    return -jnp.sum(distance[order, jnp.roll(order, 1)])


def reversal_change(order, first, last):
    """Only the two legs at the ends of the reversed stretch change."""
    before, a, b, after = order[first - 1], order[first], order[last], order[(last + 1) % CITIES]
    saved = distance[before, a] + distance[b, after] - distance[before, b] - distance[a, after]
    return jnp.where(last - first < CITIES - 1, saved, 0.0)


target = jaxmh.Local(log_density, reversal_change=reversal_change)
starts = np.tile(np.arange(CITIES), (32, 1))
chains = jaxmh.start(jax.random.key(0), target, starts, jaxmh.Reversal())
found = jaxmh.anneal(chains, np.geomspace(5, 200, 200), steps_per_beta=2000)

best = np.asarray(found.position[np.argmax(found.log_density)])
figure, axes = plt.subplots(1, 2, figsize=(8, 4.1), layout="constrained")
for axis, order, title in zip(axes, (starts[0], best), ("Start", "Annealed"), strict=True):
    axis.plot(*points[np.r_[order, order[0]]].T, "o-", ms=3, lw=1, color="#3182bd")
    axis.set(title=f"{title}: length {-log_density(order):.2f}", xticks=[], yticks=[])
figure.savefig("tour.png", dpi=110)
print(f"Best length {-found.log_density.max():.3f}. Saved tour.png")
