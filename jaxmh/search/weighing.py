"""Fit a heavy-tailed component to each peak, and weigh it by importance sampling."""

from typing import NamedTuple, Self

import numpy as np

from jaxmh.base.arrays import Array
from jaxmh.proposals.fitted import FittedMove
from jaxmh.search.surface import Surface
from jaxmh.tuning.fitting import exact_draws, normal_mixture

_NEIGHBOURS = 24  # of a component, with which it shares out the space


class Components(NamedTuple):
    """One row for each mode.

    Attributes:
        efficiency: the effective share of its component's draws.
        smooth: as in `Summits`.
    """

    mean: Array
    frame: Array
    log_mass: Array
    efficiency: Array
    smooth: Array

    def subset(self, chosen: Array) -> Self:
        return type(self)(*(field[chosen] for field in self))

    @property
    def weights(self) -> Array:
        weights = np.exp(self.log_mass - self.log_mass.max())
        return weights / weights.sum()

    def mixture(self, dtype: np.dtype[np.floating]) -> FittedMove:
        """No mode is proposed so rarely that chains could not leave it."""
        weights = 0.9 * self.weights + 0.1 / len(self.mean)
        return normal_mixture(self.mean, self.frame, weights, dtype)


def _refitted(mean: Array, frame: Array, x: Array, weights: Array) -> tuple[Array, Array]:
    """As far towards the weighted draws' moments as their effective number warrants."""
    size, weights = len(mean), np.minimum(weights, weights.mean() * len(weights) ** 0.5)
    weights /= weights.sum()
    white = np.linalg.solve(frame, (x - mean).T)
    shift = white @ weights
    centred, effective = white - shift[:, None], 1 / (weights @ weights)
    trust = effective / (effective + size * (2 + size))
    covariance = trust * (centred * weights) @ centred.T + (1 - trust) * np.eye(size)
    shift *= effective / (effective + 2 * size)
    return mean + frame @ shift, frame @ np.linalg.cholesky(covariance)


def weigh(
    surface: Surface, modes: Components, count: int, random: np.random.Generator
) -> Components:
    """One round, with about `count` draws in all.

    A draw counts only for its own component, and only where no other explains it better.
    """
    modes, move = modes.subset(np.arange(len(modes.mean))), modes.mixture(np.dtype(float))
    counts = (count * (modes.weights + 1 / len(modes.mean)) / 2).astype(int)
    draws = [exact_draws(move.only([k]), own, random) for k, own in enumerate(counts)]
    heights = np.split(surface(np.concatenate(draws, axis=1).T)[0], np.cumsum(counts))
    means, log_weights = modes.mean.copy(), np.log(modes.weights + 1e-300)
    for k, x in enumerate(draws):
        closeness = move.fits.subset(k).log_density(means.T)
        near = np.r_[k, [j for j in np.argsort(-closeness)[:_NEIGHBOURS] if j != k]].astype(int)
        densities = move.fits.subset(near).log_density(x)
        own = (densities + log_weights[near, None]).argmax(axis=0) == 0
        if len(near) < len(means):  # and not beyond those neighbours
            own &= densities[0] > closeness[near].min()
        log_ratios = np.where(own, heights[k] - densities[0], -np.inf)
        if (most := log_ratios.max()) == -np.inf:
            modes.log_mass[k], modes.efficiency[k] = -np.inf, 0
            continue
        ratios = np.exp(log_ratios - most)
        modes.log_mass[k] = most + np.log(ratios.mean())
        modes.efficiency[k] = (ratios.sum() ** 2 / (ratios @ ratios) - 1) / len(ratios)
        modes.mean[k], modes.frame[k] = _refitted(modes.mean[k], modes.frame[k], x.T, ratios)
    return modes
