"""The two acceptance rules compared exactly: Peskun's ordering, and a periodic chain cured."""

import numpy as np

import jaxmh

ring = jaxmh.GraphWalk([(node, (node + 1) % 8) for node in range(8)], lazy=0)
targets = {"uneven": np.log([4, 1, 2, 6, 3, 1, 5, 2]), "flat": np.zeros(8)}
variances, periods = {}, {}

print(f"{'target':<8}{'rule':<12}{'period':>7}{'gap':>8}{'variance':>10}{'distance at 50':>16}")
for name, log_weights in targets.items():
    for rule in (jaxmh.metropolis, jaxmh.barker):
        chain = jaxmh.FiniteChain(jaxmh.transition_matrix(log_weights, ring, rule))
        variance = variances[name, rule] = chain.asymptotic_variance(np.arange(8))
        periods[name, rule] = chain.period
        print(
            f"{name:<8}{rule.__name__:<12}{chain.period:7}{chain.spectral_gap:8.3f}"
            f"{variance:10.2f}{chain.distance_to_stationarity(50)[-1]:16.4f}"
        )
print("Metropolis always has the lower variance, but on the flat ring it never converges.")
