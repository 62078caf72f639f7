"""The parts of running statistics: what the loop sums, and totals that rounding cannot erode."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxmh.base.arrays import Array, matmul, rows
from jaxmh.base.module import Module


class Total(Module):
    """A sum held as `high + low`, with twice the digits of its type (Knuth's two-sum)."""

    high: Array
    low: Array

    @classmethod
    def zeros(cls, shape: tuple[int, ...], dtype: Any) -> Self:
        return cls(np.zeros(shape, dtype), np.zeros(shape, dtype))

    def add(self, term: Array) -> Self:
        term = term.astype(self.high.dtype)
        rounded = self.high + term
        taken = rounded - self.high
        low = self.low + ((self.high - (rounded - taken)) + (term - taken))
        high = rounded + low
        return type(self)(high, low - (high - rounded))

    def add_counts(self, counts: Array) -> Self:
        """Of int32, in two parts that float32 holds exactly."""
        return self.add(counts & ~0xFFF).add(counts & 0xFFF)

    @property
    def value(self) -> Array:
        return self.high + self.low


class ChainSums(Module):
    """Of each chain's values in one batch of draws, shaped (entries, chains).

    Attributes:
        squares: the sum of squared distances from `mean`.
        distance: the sum of distances from zero, which is the statistics' origin.
    """

    mean: Array
    squares: Array
    distance: Array


class Sums(Module):
    """Of one batch of draws.

    Attributes:
        products: centred within each chain, and summed over the chains.
        counts: shaped (entries, bins).
    """

    chains: ChainSums
    products: Array
    counts: Array

    def add(self, values: Array, done: Array, length: Array, counted: Array) -> Self:
        """Take in the first `length` of `values`, shaped (draws, entries, chains), after `done`.

        Measured from each chain's mean so far, one pass suffices and nothing cancels.
        Only the chains that are `counted` enter `products`.
        """
        old, filled = self.chains, _filled(values, length)
        centre = jnp.where(done == 0, values[0], old.mean)
        offsets = jnp.where(filled, values - centre[None], 0)
        total = offsets.sum(axis=0)
        shift = total / jnp.asarray(done + length).astype(values.dtype)
        chains = ChainSums(
            centre + shift,
            old.squares + ((offsets * offsets).sum(axis=0) - total * shift),
            old.distance + jnp.where(filled, abs(values), 0).sum(axis=0),
        )
        if self.products is None:
            return self.replace(chains=chains)
        offsets, total = jnp.where(counted, offsets, 0), jnp.where(counted, total, 0)
        products = self.products + _products(offsets) - matmul(total, shift.T)
        return self.replace(chains=chains, products=products)

    def count(self, values: Array, edges: Array, length: Array, counted: Array) -> Self:
        """Bin the same values, by bisection of each entry's row of `edges`."""
        entries, given = edges.shape
        width = 1 << given.bit_length()
        table = jnp.pad(edges, ((0, 0), (0, width - given)), constant_values=np.inf).ravel()
        first = width * jnp.arange(entries, dtype=np.uint32)[None, :, None]
        passed = jnp.broadcast_to(first, values.shape)
        for power in reversed(range(given.bit_length())):
            beyond = values >= rows(table, passed + (2**power - 1))
            passed += jnp.where(beyond, np.uint32(2**power), np.uint32(0))
        passed = jnp.where(_filled(values, length) & counted, passed, first)
        counts = jnp.zeros(len(table), np.int32).at[passed.ravel()]
        found = counts.add(1, mode="promise_in_bounds", wrap_negative_indices=False)
        return self.replace(counts=self.counts + found.reshape(entries, width)[:, 1:given])


def _filled(values: Array, length: Array) -> Array:
    return (jnp.arange(len(values), dtype=np.uint32) < length)[:, None, None]


def _products(offsets: Array) -> Array:
    """A product for each draw is faster, and is taken wherever it needs no more memory."""
    _, entries, chains = offsets.shape
    if entries > chains:
        return jnp.einsum("tic,tjc->ij", offsets, offsets, precision="highest")
    return jnp.einsum("tic,tjc->tij", offsets, offsets, precision="highest").sum(axis=0)
