"""Statistics that the loop updates in place of keeping draws."""

import functools
import operator
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from jaxmh.base.arguments import parse_flag
from jaxmh.base.arrays import (
    Array,
    PyTree,
    chains_last,
    default_float,
    is_real,
    is_traced,
    matmul,
    namespace,
)
from jaxmh.base.devices import fetch
from jaxmh.base.inputs import as_arrays
from jaxmh.base.module import Module, static
from jaxmh.base.space import Space
from jaxmh.diagnostics import angles
from jaxmh.diagnostics.angles import Angles, Turns
from jaxmh.diagnostics.batches import Batches, watched_chains
from jaxmh.diagnostics.sums import ChainSums, Sums, Total

_LARGEST_COVARIANCE = 10_000  # entries


def _as_edges(bins: PyTree) -> PyTree:
    def check(edges: Array) -> Array:
        if edges.ndim == 0 or edges.shape[-1] < 2:
            raise ValueError("bins holds the edges of the bins, such as np.linspace(-4, 4, 41).")
        if not is_traced(edges) and not (np.diff(np.asarray(edges, float)) > 0).all():
            raise ValueError(f"The edges in bins must increase, but got {edges}.")
        return edges

    return jax.tree.map(
        check,
        as_arrays(list(bins) if isinstance(bins, tuple) and np.isscalar(bins[0]) else bins, "bins"),
    )


def _edge_table(bins: PyTree, space: Space, dtype: Any) -> Array:
    """A row of edges for each entry. The last is raised a little, to close the last bin."""
    xp, count = namespace(bins), jax.tree.leaves(bins)[0].shape[-1]

    def spread(edges: Array, leaves: PyTree) -> PyTree:
        return jax.tree.map(lambda x: xp.broadcast_to(edges, (*x.shape, count)), leaves)

    try:
        tables = jax.tree.leaves(jax.tree.map(spread, bins, space.example()))
    except ValueError as error:
        raise ValueError(
            f"bins is {Space.of(bins)}, which does not fit the recorded {space}. Give one array of "
            "edges, or a pytree of them like what is recorded, all of one length."
        ) from error
    table = xp.concatenate([edges.reshape(-1, count).astype(dtype) for edges in tables])
    last = table[:, -1:]
    above = xp.where(last == 0, np.finfo(dtype).tiny, xp.nextafter(last, dtype.type(np.inf)))
    return xp.concatenate([table[:, :-1], above], axis=1)


def _finding(method: Callable[["Statistics"], Any]) -> Callable[["Statistics"], Any]:
    """Outside a trace, work in float64 on the host. Batch axes lead the result's leaves."""

    def map_over_batch(statistics: "Statistics") -> Any:
        if not statistics.batch_shape:
            return method(statistics)
        if is_traced(statistics):
            return jax.vmap(map_over_batch)(statistics)
        outputs = [
            map_over_batch(jax.tree.map(operator.itemgetter(index), statistics))
            for index in range(statistics.batch_shape[0])
        ]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *outputs)

    @functools.wraps(method)
    def find(statistics: "Statistics") -> Any:
        if statistics.space is None:
            raise ValueError("These Statistics are empty: pass them to run or sample first.")
        if not is_traced(statistics):
            statistics = jax.tree.map(lambda x: x.astype(np.float64), fetch(statistics))
        with np.errstate(all="ignore"):
            return map_over_batch(statistics)

    return find


def require_single_run(batch_shape: tuple[int, ...], name: str, operation: str) -> None:
    """Raise `ValueError` if the object called `name` holds a batch of runs."""
    if batch_shape:
        index = ", ".join(["0"] * len(batch_shape))
        raise ValueError(
            f"{operation} takes one run, but {name} holds a batch of shape {batch_shape}, as "
            f"jax.vmap returns it. Select one with jax.tree.map(lambda x: x[{index}], {name})."
        )


class Statistics(Module):
    """Ask `run` or `sample` for running statistics of what is recorded, in place of draws.

    The result's `statistics` is a filled copy, pooled over chains. Pass that to go on adding to it.
    Its findings are pytrees like one draw, and outside a trace they are NumPy float64. Those of
    a run under `jax.vmap` have the batch axes first.

    Args:
        covariance: also keep the covariance of all entries.
        bins: the edges of a histogram for every entry: one array, or a pytree of them like a draw.
    """

    bins: PyTree
    origin: Array
    draws: Total
    offset: Total  # of the mean from the origin
    squares: Total
    products: Any  # a `Total` if it was asked for, as is `counts`
    counts: Any
    batches: Batches
    angles: Any  # `Angles`, if the draws hold any
    dense: bool = static()
    space: Space = static()  # None until `bind`, as are the totals
    num_chains: int = static()
    superchains: int | None = static()
    quantity: int | None = static()

    def __init__(self, *, covariance: bool = False, bins: PyTree = None) -> None:
        self._assign(**dict.fromkeys(type(self).__annotations__))
        dense = parse_flag(covariance, "covariance")
        self._assign(bins=None if bins is None else _as_edges(bins), dense=dense)

    def bind(self, space: Space, num_chains: int, turns: Turns | None = None) -> Self:
        """Ready for draws of this form, once an `origin` near their mean is set. Idempotent."""
        if self.space is not None:
            require_single_run(self.batch_shape, "statistics", "run(statistics=...)")
            if (self.space, self.num_chains) != (space, num_chains):
                raise ValueError(
                    f"These Statistics are of {self.num_chains} chains that recorded {self.space}, "
                    f"but this run has {num_chains} that record {space}."
                )
            return self
        size, kinds = space.size, {dtype.kind for dtype in space.dtypes}
        if not size or not kinds <= set("biuf"):
            raise TypeError(f"Statistics need real numbers or integers, but record gives {space}.")
        if self.dense and size > _LARGEST_COVARIANCE:
            raise ValueError(
                f"A covariance takes at most {_LARGEST_COVARIANCE} entries, but a draw has {size}. "
                "Choose fewer with record=."
            )
        reals = [dtype for dtype in space.dtypes if dtype.kind == "f"] or [default_float()]
        dtype = np.result_type(np.float32, *reals)
        edges = None if self.bins is None else _edge_table(self.bins, space, dtype)
        return self.replace(
            bins=edges,
            angles=Angles.of(turns, space, dtype),
            draws=Total.zeros((), dtype),
            offset=Total.zeros((size,), dtype),
            squares=Total.zeros((size,), dtype),
            products=Total.zeros((size, size), dtype) if self.dense else None,
            counts=None if edges is None else Total.zeros((size, edges.shape[1] - 1), dtype),
            batches=Batches.empty(
                size, len(watched_chains(num_chains, size, self.superchains)), dtype
            ),
            space=space,
            num_chains=num_chains,
        )

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes that `jax.vmap` or `jax.lax.scan` added; () for one run.

        Raises:
            ValueError: if the batch axes are not the first of every leaf.
        """
        if self.space is None:
            return ()
        shape = np.shape(self.draws.high)  # a scalar in one run
        if any(np.shape(leaf)[: len(shape)] != shape for leaf in jax.tree.leaves(self)):
            raise ValueError(
                f"These Statistics hold a batch of shape {shape} whose axes do not come first. "
                "Return them from jax.vmap with out_axes=0."
            )
        return shape

    @property
    def watched(self) -> Array:
        """The chains that R-hat and the standard errors come from."""
        return watched_chains(self.num_chains, self.space.size, self.superchains)

    @property
    def _reals(self) -> Space:
        return self.space.with_dtypes([self.offset.high.dtype] * len(self.space.dtypes))

    def centred_on(self, values: PyTree) -> Self:
        """With the mean of these, chain axis first, as the origin: a whole number for integers."""
        xp, reals = namespace(values), self._reals

        def centre(leaf: Array) -> Array:
            real = leaf.astype(reals.dtype)
            middle = real[0] + (real - real[:1]).mean(axis=0)
            return xp.where(xp.isfinite(middle), middle if is_real(leaf) else middle.round(), 0)

        origin = reals.ravel(jax.tree.map(centre, values))
        if self.angles:
            circular = angles.centre(reals.ravel(chains_last(values)).T, self.angles.divisor)
            origin = xp.where(self.angles.period > 0, circular, origin)
        return self.replace(origin=origin)

    def blank_sums(self, zeros: Array) -> Sums:
        """For the chains of `zeros`, which is shaped (entries, chains)."""
        xp = namespace(zeros)
        return Sums(
            ChainSums(zeros, zeros, zeros),
            xp.zeros_like(self.products.high) if self.dense else None,
            None if self.counts is None else xp.zeros(self.counts.high.shape, np.int32),
        )

    def summed(
        self, sums: Sums, values: PyTree, done: Array, length: Array, counted: Array
    ) -> Sums:
        """`Sums.add` for recorded values with leaves shaped (draws, ..., chains)."""

        def from_origin(leaf: Array, origin: Array) -> Array:
            origin = origin[None, ..., None]
            if leaf.dtype.kind in "iu" and leaf.dtype.itemsize >= 4:  # too wide for float32
                return (leaf - origin.astype(leaf.dtype)).view(f"i{leaf.dtype.itemsize}")
            return leaf.astype(origin.dtype) - origin

        flat = jax.vmap(self._reals.ravel)
        offsets = jax.tree.map(from_origin, values, self._reals.unravel(self.origin))
        offsets = flat(offsets)
        if self.angles:
            period, divisor = (x[None, :, None] for x in (self.angles.period, self.angles.divisor))
            offsets = jax.numpy.where(period > 0, angles.shortest(offsets, divisor), offsets)
        sums = sums.add(offsets, done, length, counted)
        return sums if self.bins is None else sums.count(flat(values), self.bins, length, counted)

    def add(self, sums: Sums, length: Any) -> Self:
        """Take in a batch of `length` draws of all chains (Chan, Golub and LeVeque, 1979)."""
        xp, dtype, own = namespace(sums), self.origin.dtype, sums.chains
        wide = np.float64 if xp is np else dtype
        length, before = xp.asarray(length).astype(dtype), self.draws.value
        centre = own.mean.mean(axis=1, dtype=wide).astype(dtype)
        between, shift = own.mean - centre[:, None], centre - self.offset.high - self.offset.low
        share = length / (before + length)
        pull = shift * (share * before * self.num_chains)
        squares = own.squares.sum(axis=1, dtype=wide) + length * (between**2).sum(
            axis=1, dtype=wide
        )
        mean, variance, distance = (x[:, self.watched] for x in vars(own).values())
        added = self.replace(
            draws=self.draws.add(length),
            offset=self.offset.add(shift * share),
            squares=self.squares.add(squares + shift * pull),
            counts=self.counts and self.counts.add_counts(sums.counts),
            batches=self.batches.add(length, mean, variance / length, distance / length),
        )
        if self.products is None:
            return added
        products = sums.products + length * matmul(between, between.T) + xp.outer(shift, pull)
        return added.replace(products=self.products.add(products))

    @property
    def names(self) -> list[str]:
        """Of the entries, in the order of `covariance`."""
        return self.space.names()

    @property
    @_finding
    def count(self) -> Array:
        """The values seen of each entry: chains times draws."""
        return self.draws.value * self.num_chains

    @property
    @_finding
    def mean(self) -> PyTree:
        mean = self.origin + self.offset.value
        return self._reals.unravel(self.angles.wrapped(mean) if self.angles else mean)

    @property
    @_finding
    def variance(self) -> PyTree:
        return self._reals.unravel(self.squares.value / (self.count - 1))

    @property
    @_finding
    def covariance(self) -> Array:
        """One matrix for all the entries."""
        if self.products is None:
            raise ValueError("No covariance was kept: ask with Statistics(covariance=True).")
        return self.products.value / (self.count - 1)

    @property
    @_finding
    def histogram(self) -> PyTree:
        """Counts, with the bins on the last axis. As in NumPy, values outside are left out."""
        if self.counts is None:
            raise ValueError("No histogram was kept: ask with Statistics(bins=edges).")
        return self._reals.unravel(self.counts.value)

    @property
    @_finding
    def rhat(self) -> PyTree:
        """As `jaxmh.rhat`."""
        return self._reals.unravel(self.batches.rhat(self.superchains))

    @property
    @_finding
    def mcse(self) -> PyTree:
        """The standard error of `mean`, from how far the means of stretches of chains scatter."""
        return self._reals.unravel((self.batches.asymptotic_variance() / self.count) ** 0.5)

    @property
    @_finding
    def ess(self) -> PyTree:
        return jax.tree.map(lambda variance, error: variance / error**2, self.variance, self.mcse)

    @property
    @_finding
    def relative_sd_error(self) -> Array:
        """Flat: the standard error of the standard deviation, as a share of it."""
        return self.batches.relative_sd_error()


def as_statistics(statistics: Statistics | bool | None) -> Statistics | None:
    if statistics is None or isinstance(statistics, Statistics):
        return statistics
    try:
        is_enabled = parse_flag(statistics, "statistics")
    except TypeError:
        message = f"statistics must be True or jaxmh.Statistics(...), not {statistics!r}."
        raise TypeError(message) from None
    return Statistics() if is_enabled else None
