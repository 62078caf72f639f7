"""A density known only through unbiased estimates (Andrieu and Roberts, 2009)."""

from collections.abc import Callable
from typing import Any

import jax

from jaxmh.base.arrays import Array, PyTree
from jaxmh.capture.function import Function
from jaxmh.core.density import Density


class Noisy(Density):
    """A target for pseudo-marginal Metropolis-Hastings, whose draws follow the exact density.

    `estimate(key, position)` returns the log of an unbiased estimate of the density, such as a log
    prior plus a particle filter's log likelihood. Each proposal gets a fresh key, and a chain keeps
    its estimate until it moves. Gradient proposals and Gibbs draws are refused.
    """

    estimate: Function
    noisy = True

    def __init__(self, estimate: Callable[..., Any]) -> None:
        self._assign(estimate=Function(estimate, "estimate"))

    def __call__(self, key: jax.Array, position: PyTree) -> Array:
        return self.estimate(key, position)
