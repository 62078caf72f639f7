"""Rank normalisation: each value becomes the normal quantile of its rank among its entry's draws.

NumPy and JAX give the same exact scores. NumPy's steps are arranged around a single SIMD sort for
each entry, because the verdict of every `sample` call waits for them.
"""

import functools
import math
import statistics
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.base.arrays import Array, namespace

_CHEBYSHEV_DEGREE = 14  # interpolates the normal quantile function to 1e-12, for up to 1e9 draws
_SCORE_TABLE_LOCK = threading.Lock()  # so that threads do not all build the same table


def _compute_rank_probabilities(index_sums: Array, count: int) -> Array:
    """Blom's (rank - 3/8) / (count + 1/4), where rank = index_sum / 2 + 1."""
    return (index_sums / 2 + 5 / 8) / (count + 1 / 4)


@functools.lru_cache(maxsize=2)
def _build_score_table(count: int, dtype: np.dtype[Any]) -> Array:
    """Interpolate the normal quantile, which is a smooth function of log(-log(probability)).

    Importing `scipy.special.ndtri` would take longer than all the checks of a small model.
    """
    if count == 1:
        return np.zeros(1, dtype)

    def compute_quantile(log_log: float) -> float:
        return statistics.NormalDist().inv_cdf(math.exp(-math.exp(log_log)))

    probabilities = _compute_rank_probabilities(np.arange(count - 1), count)
    log_logs = np.log(-np.log(probabilities))
    polynomial = np.polynomial.Chebyshev.interpolate(
        np.vectorize(compute_quantile), _CHEBYSHEV_DEGREE, (math.log(math.log(2)), log_logs[0])
    )
    chunks = np.array_split(log_logs, 1 + count // 2**14)  # that stay in the cache
    lower_half = np.concatenate([polynomial(chunk) for chunk in chunks], dtype=dtype)
    return np.concatenate([lower_half, np.zeros(1, dtype), -lower_half[::-1]])


def get_score_table(count: int, dtype: np.dtype[Any]) -> Array:
    """The score of a group of ties, indexed by the sum of its first and last index when sorted."""
    with _SCORE_TABLE_LOCK:
        return _build_score_table(count, dtype)


def compute_median(lower_middle: Array, upper_middle: Array) -> Array:
    """Each middle value is halved first, since their sum can overflow."""
    return lower_middle / 2 + upper_middle / 2


def _sort_on_host(values: Array) -> tuple[Array, Array]:
    """Each row in increasing order, and the flat index in `values` of each sorted value.

    `np.sort` is over twice as fast as `np.argsort`, so it sorts keys that carry the index in their
    low bits. The bits of non-negative floats have the same order as integers.
    """
    index_mask = (1 << values.size.bit_length()) - 1
    offsets = np.subtract(values, values.min(axis=1, keepdims=True), dtype=np.float64)
    keys = offsets.view(np.int64)
    keys &= ~index_mask
    keys |= np.arange(values.size).reshape(values.shape)
    keys.sort(axis=1)
    order = np.bitwise_and(keys, index_mask, out=keys)
    ordered = values.take(order, mode="wrap")

    # Values that differ only in the overwritten bits may be out of order.
    if (ordered[:, 1:] < ordered[:, :-1]).any():
        return _merge_sorted_runs(ordered, order)
    return ordered, order


def _merge_sorted_runs(values: Array, order: Array) -> tuple[Array, Array]:
    """Sort rows that consist of a few increasing runs, which a stable sort does in linear time."""
    permutation = np.argsort(values, axis=1, kind="stable")
    permutation += np.arange(len(values))[:, None] * values.shape[1]
    return values.take(permutation, mode="wrap"), order.take(permutation, mode="wrap")


def _compute_scores_on_host(ordered: Array, order: Array) -> Array:
    entry_count, count = ordered.shape
    table = get_score_table(count, ordered.dtype)

    # Groups of ties lie between consecutive boundaries, and each row starts a new group.
    is_boundary = np.ones(ordered.size + 1, bool)
    starts_group = is_boundary[:-1].reshape(ordered.shape)
    np.not_equal(ordered[:, 1:], ordered[:, :-1], out=starts_group[:, 1:])
    boundaries = np.flatnonzero(is_boundary)
    index_sums = np.repeat(boundaries[:-1] + boundaries[1:], np.diff(boundaries))
    index_sums = index_sums.reshape(ordered.shape)
    index_sums -= 2 * count * np.arange(entry_count)[:, None] + 1

    scores = np.empty(ordered.size, ordered.dtype)
    scores[order.ravel()] = table.take(index_sums.ravel(), mode="wrap")
    return scores


def _sort_on_device(values: Array) -> tuple[Array, Array]:
    """Each row in increasing order, and the column in `values` of each sorted value."""
    columns = jax.lax.broadcasted_iota(np.int32, values.shape, 1)
    return jax.lax.sort_key_val(values, columns, dimension=1, is_stable=False)


def _compute_scores_on_device(ordered: Array, order: Array) -> Array:
    count = ordered.shape[1]
    columns = jax.lax.broadcasted_iota(np.int32, ordered.shape, 1)
    differs = ordered[:, 1:] != ordered[:, :-1]
    starts_group = jnp.pad(differs, ((0, 0), (1, 0)), constant_values=True)
    ends_group = jnp.pad(differs, ((0, 0), (0, 1)), constant_values=True)
    first = jax.lax.cummax(jnp.where(starts_group, columns, 0), axis=1)
    last = jax.lax.cummin(jnp.where(ends_group, columns, count), axis=1, reverse=True)

    # float32 cannot resolve probabilities near 1, so the upper half mirrors the lower.
    from_below = first + last
    from_above = (count - 1 - first) + (count - 1 - last)
    index_sums = jnp.minimum(from_below, from_above).astype(ordered.dtype)
    lower_scores = jax.scipy.special.ndtri(_compute_rank_probabilities(index_sums, count))
    scores = lower_scores * jnp.sign(from_above - from_below).astype(ordered.dtype)
    return jnp.put_along_axis(scores, order, scores, 1, inplace=False)


class Ranking:
    """The sorted draws of each entry of `series`, which is shaped (entries, chains, draws).

    Tied values, which every rejection makes, share their mean rank. The scores of a constant entry
    are exactly zero, and those of an entry that is not finite are arbitrary.

    Attributes:
        ordered: the values of each entry in increasing order, shaped (entries, chains * draws).
    """

    def __init__(self, series: Array) -> None:
        self._shape = series.shape
        self._on_host = namespace(series) is np
        values = series.reshape(len(series), math.prod(series.shape[1:]))
        sort = _sort_on_host if self._on_host else _sort_on_device
        self.ordered, self._order = sort(values)

    @property
    def median(self) -> Array:
        """Shaped (entries, 1)."""
        count = self.ordered.shape[1]
        return compute_median(self.ordered[:, (count - 1) // 2], self.ordered[:, count // 2])[
            :, None
        ]

    @functools.cached_property
    def scores(self) -> Array:
        """The normal scores of the values, shaped like `series`."""
        compute_scores = _compute_scores_on_host if self._on_host else _compute_scores_on_device
        return compute_scores(self.ordered, self._order).reshape(self._shape)

    @functools.cached_property
    def folded_scores(self) -> Array:
        """The normal scores of the distances from the median, shaped like `series`."""
        distances = abs(self.ordered - self.median)
        if not self._on_host:
            ordered, order = jax.lax.sort_key_val(distances, self._order, 1, is_stable=False)
            return _compute_scores_on_device(ordered, order).reshape(self._shape)

        # With the half below the median reversed, the distances form two increasing runs.
        middle = distances.shape[1] // 2

        def reverse_lower_half(rows: Array) -> Array:
            return np.concatenate([rows[:, :middle][:, ::-1], rows[:, middle:]], axis=1)

        merged = _merge_sorted_runs(reverse_lower_half(distances), reverse_lower_half(self._order))
        return _compute_scores_on_host(*merged).reshape(self._shape)
