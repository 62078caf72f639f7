"""What running statistics keep for their diagnostics: moments of a few stretches of some chains."""

from typing import Any, Self

import numpy as np

from jaxmh.base.arrays import Array, matmul, namespace
from jaxmh.base.module import Module
from jaxmh.diagnostics import convergence

_MOST_WATCHED = 4096
_WATCHED_NUMBERS = 2**18
_LEAST_STRETCHES = 32  # of all chains together, to estimate a standard error from
_LEAST_FOLDED = 0.05  # share of the variance that the distances are taken to have, at least


def watched_chains(num_chains: int, entries: int, superchains: int | None) -> Array:
    """All chains, or one from each of many equal blocks. No pattern of starts can hide from it."""
    blocks = superchains or 1
    most = max(min(_MOST_WATCHED, _WATCHED_NUMBERS // entries), 64, 16 * blocks)
    count = min(num_chains, most // blocks * blocks)
    bounds = np.arange(count + 1) * num_chains // count
    scattered = np.arange(count) ** 2 * 0.6180339887498949 % 1
    return bounds[:-1] + (scattered * np.diff(bounds)).astype(int)


def parts_of_a_run(num_chains: int) -> int:
    return max(2, _LEAST_STRETCHES // num_chains)


class Batches(Module):
    """Consecutive stretches of the watched chains. Moments are shaped (batches, entries, chains).

    Attributes:
        sizes: the draws in each batch, zero for those not in use.
        distance: the mean distance from zero, which is the statistics' origin.
    """

    sizes: Array
    mean: Array
    variance: Array
    distance: Array

    @classmethod
    def empty(cls, entries: int, chains: int, dtype: Any) -> Self:
        zeros = np.zeros((2 * parts_of_a_run(chains), entries, chains), dtype)
        return cls(np.zeros(len(zeros), dtype), zeros, zeros, zeros)

    def _merged(self, homes: Array, count: int) -> Self:
        """Batch i goes into batch `homes[i]` of `count`."""
        xp = namespace(self)
        sizes = xp.where(
            homes[None] == np.arange(count, dtype=homes.dtype)[:, None], self.sizes[None], 0
        )
        totals = sizes.sum(axis=1)
        shares = sizes / xp.maximum(totals, 1)[:, None]

        def average(values: Array) -> Array:
            return matmul(shares, values.reshape(len(values), -1)).reshape(count, *values.shape[1:])

        mean = average(self.mean)
        variance = average(self.variance + (self.mean - mean[homes]) ** 2)
        return type(self)(totals, mean, variance, average(self.distance))

    def add(self, size: Array, mean: Array, variance: Array, distance: Array) -> Self:
        """Append a batch, and join the two neighbours that are smallest together."""
        xp, count = namespace(self, mean), len(self.sizes)
        pairs = zip(vars(self).values(), (size, mean, variance, distance), strict=True)
        longer = type(self)(*(xp.concatenate([old, new[None]]) for old, new in pairs))
        first = xp.argmin(xp.where(self.sizes == 0, 0, longer.sizes[:-1] + longer.sizes[1:]))
        index = xp.arange(count + 1, dtype=first.dtype)
        return longer._merged(xp.where(index > first, index - 1, index), count)

    def _parts(self, count: int) -> Self:
        """The run cut into nearly equal parts."""
        xp = namespace(self)
        middles = (xp.cumsum(self.sizes) - self.sizes / 2) / self.sizes.sum()
        return self._merged(xp.minimum((middles * count).astype(np.int32), count - 1), count)

    def _asymptotic_variance(self, means: Array) -> Array:
        """A part's size times the variance of its mean, by the analysis of variance."""
        sizes, chains = self.sizes[:, None, None], means.shape[-1]
        centre = (sizes * means).sum(axis=(0, 2), keepdims=True) / (chains * sizes.sum())
        stretches = chains * (sizes > 0).astype(sizes.dtype).sum()
        return (sizes * (means - centre) ** 2).sum(axis=(0, 2)) / (stretches - 1)

    def asymptotic_variance(self) -> Array:
        parts = self._parts(parts_of_a_run(self.mean.shape[-1]))
        return parts._asymptotic_variance(parts.mean)

    def _split_rhat(self, means: Array, variances: Array) -> Array:
        length = self.sizes.sum() / 2
        within = matmul(self.sizes, variances.mean(axis=-1)) / (2 * length - 2)
        return convergence.split_rhat(self._asymptotic_variance(means) / length, within, length)

    def rhat(self, superchains: int | None) -> Array:
        """The larger of the R-hats of location and of spread."""
        xp, parts = namespace(self), self._parts(1 if superchains else 2)

        def one(means: Array, variances: Array) -> Array:
            if superchains:
                return convergence.nested_rhat(means[0], variances[0], superchains)
            return parts._split_rhat(means, variances)

        folded = parts.variance + (parts.mean**2 - parts.distance**2)
        spread = one(
            parts.distance, xp.clip(folded, _LEAST_FOLDED * parts.variance, parts.variance)
        )
        location = one(parts.mean, parts.variance)
        return xp.where(spread > location, spread, location)

    def relative_sd_error(self) -> Array:
        whole = self._parts(1)
        return convergence.sd_error(whole.mean[0], whole.variance[0])
