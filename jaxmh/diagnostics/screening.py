"""Proven bounds on R-hat and the ESS, which spare the verdict the ranking of well-mixed draws.

A histogram gives approximate normal scores, and a bound `error` on their root mean square distance
from the exact ones. Each variance in R-hat and the ESS is a quadratic form Q of the scores with

    0 <= Q(scores) <= 2 * mean(scores²).

So √Q is a seminorm, and by the triangle inequality the exact √Q is within √2 * `error` of the
approximate one. An entry keeps its bounds only if they pass the limits, and otherwise gets its
exact statistics. The verdict is therefore that of the exact statistics. Users never see a bound.
"""

import math

import numpy as np

from jaxmh.base.arrays import Array
from jaxmh.diagnostics import convergence
from jaxmh.diagnostics.autocorrelation import compute_autocovariance
from jaxmh.diagnostics.entrywise import map_entries, runs_in_numpy
from jaxmh.diagnostics.ranks import compute_median, get_score_table

# These three decide how often the bounds suffice, and never the verdict.
_MIN_DRAW_COUNT = 2**15  # of all chains; with fewer, the bound on the ESS is seldom high enough
_DRAWS_PER_BIN = 8
_PAIR_INDICES = (2, 8, 32)  # the pairs of lags at which Geyer's sequence is bounded

_ROUNDING_MARGIN = 1e-4  # the relative error allowed for the root of a sum in float32


def _select_value(series: Array, index: int) -> Array:
    """The value of each entry that sorting would put at `index`."""
    return np.partition(series.reshape(len(series), -1), index, axis=1)[:, index]


def _find_median(halves: Array) -> Array:
    values = halves.reshape(len(halves), -1)
    middle = values.shape[1] // 2
    partitioned = np.partition(values, middle, axis=1)
    return compute_median(partitioned[:, :middle].max(axis=1), partitioned[:, middle])


def _assign_bins(halves: Array, max_bin: int) -> tuple[Array, Array]:
    """Bins from -max_bin to max_bin, and whether an entry has at most one value in each.

    The bin never decreases with the value, nor its magnitude with the distance from the median.
    Rounding keeps both orders. An entry that cannot be scaled, such as one with a NaN, gets bin 0.
    """
    offsets = halves - _find_median(halves)[:, None, None]
    radius = np.maximum(offsets.max(axis=(1, 2)), -offsets.min(axis=(1, 2)))
    scale = (max_bin - 1) / radius
    is_scalable = np.isfinite(scale) & (scale > 0)
    offsets *= scale[:, None, None]
    offsets[~is_scalable] = 0

    # Distances of integers from their median differ by at least 1/2, or two bins at this scale.
    is_resolved = is_scalable & (scale >= 4) & (halves[:, 0] == np.rint(halves[:, 0])).all(axis=1)
    if is_resolved.any():
        is_resolved &= (halves == np.rint(halves)).all(axis=(1, 2))
    return offsets.astype(np.intp), is_resolved


def _score_bins(counts: Array, table: Array) -> tuple[Array, Array]:
    """The score of each bin if its draws were tied, and the bound `error` for each entry.

    The exact score of a draw lies between those of the lowest and the highest rank in its bin.
    """
    last = np.cumsum(counts, axis=1) - 1
    first = last - counts + 1
    # Only empty bins have indices outside the table, and they have no weight.
    scores = table.take(first + last, mode="clip")
    below = scores - table.take(2 * first, mode="clip")
    above = table.take(2 * last, mode="clip") - scores
    squared_error = (counts * np.maximum(below, above) ** 2).sum(axis=1)
    return scores, np.sqrt(squared_error / counts.sum(axis=1))


def _approximate_scores(halves: Array) -> list[tuple[Array, Array]]:
    """Scores like `halves` with their `error`: of the values, then of the folded values."""
    entry_count = len(halves)
    draw_count = math.prod(halves.shape[1:])
    max_bin = 2 + draw_count // (2 * _DRAWS_PER_BIN)
    bin_count = 2 * max_bin + 1
    bins, is_resolved = _assign_bins(halves, max_bin)
    bins += (max_bin + bin_count * np.arange(entry_count))[:, None, None]
    counts = np.bincount(bins.ravel(), minlength=entry_count * bin_count).reshape(-1, bin_count)

    folded_counts = counts[:, max_bin:].copy()
    folded_counts[:, 1:] += counts[:, :max_bin][:, ::-1]

    table = get_score_table(draw_count, halves.dtype)
    scores, error = _score_bins(counts, table)
    folded_scores, folded_error = _score_bins(folded_counts, table)
    mirrored_scores = np.hstack([folded_scores[:, :0:-1], folded_scores])
    return [
        (scores.take(bins, mode="wrap"), np.where(is_resolved, 0, error)),
        (mirrored_scores.take(bins, mode="wrap"), np.where(is_resolved, 0, folded_error)),
    ]


def _bound_above(variance: Array, error: Array) -> Array:
    return (np.sqrt(variance) * (1 + _ROUNDING_MARGIN) + math.sqrt(2) * error) ** 2


def _bound_below(variance: Array, error: Array) -> Array:
    root = np.sqrt(np.maximum(variance, 0)) * (1 - _ROUNDING_MARGIN) - math.sqrt(2) * error
    return np.maximum(root, 0) ** 2


def _bound_rhat(scores: Array, error: Array, superchains: int | None) -> Array:
    """An upper bound, from the scores of half chains. NaN if the exact scores are constant."""
    entry_count, half_count, half_length = scores.shape
    series = scores.reshape(entry_count, half_count // 2, 2 * half_length)
    between, within = convergence.decompose_variance(series, superchains)
    return convergence.compute_rhat(
        _bound_above(between, error),
        _bound_below(within, error),
        None if superchains else half_length,
    )


def _bound_ess(halves: Array, error: Array = 0.0) -> Array:
    """A lower bound on `estimate_ess`. NaN if the exact values are constant.

    A correlation is at most 1 - (autocovariance at lag 0 - that at its lag) / total variance, where
    the numerator and the denominator are both forms Q. Geyer's pairs are at most 2, and never
    increase. So for any index k, the autocorrelation time is at most 4k + length * max(pair k, 0).
    """
    _, chain_count, length = halves.shape
    means = halves.mean(axis=-1, keepdims=True)
    centred = halves - means
    variance = compute_autocovariance(centred, 0)
    total_variance = _bound_above(variance + means[..., 0].var(axis=1, ddof=1), error)

    def bound_correlation(lag: int) -> Array:
        decrease = variance - compute_autocovariance(centred, min(lag, length))
        return 1 - _bound_below(decrease, error) / total_variance

    times = []
    for index in _PAIR_INDICES:
        pair = bound_correlation(2 * index) + bound_correlation(2 * index + 1)
        times.append(4 * index + length * np.maximum(pair, 0))
    return chain_count * length / np.min(times, axis=0)


def bound_checks(series: Array, superchains: int | None) -> Array:
    """As `convergence.compute_checks`, with R-hat bounded above and each ESS below.

    NaN stands for no bound. Chains need 4 draws, and an even number with `superchains`.
    """
    series = convergence.convert_to_float(series)
    halves = convergence.split_chains(series)
    location, spread = _approximate_scores(halves)
    rhat = np.fmax(_bound_rhat(*location, superchains), _bound_rhat(*spread, superchains))

    tail_indices = convergence.get_tail_indices(math.prod(series.shape[1:]))
    low, high = (_select_value(series, index) for index in tail_indices)
    tail_ess = convergence.compute_tail_ess(halves, [low, high], _bound_ess)

    # An entry whose tails differ is not nearly constant, so its last column is exactly 1.
    bounds = np.stack([rhat, _bound_ess(*location), tail_ess, np.ones(len(series))], axis=-1)
    bounds[~((low < high) & np.isfinite(series).all(axis=(1, 2)))] = np.nan
    return bounds


def _screen_block(
    series: Array, superchains: int | None, rhat_limit: float, min_ess: float
) -> Array:
    checks = bound_checks(series, superchains)
    passes = (checks[:, 0] < rhat_limit) & (checks[:, 1:3] >= min_ess).all(axis=1)
    if not passes.all():
        checks[~passes] = convergence.compute_checks(series[~passes], superchains)
    return checks


def should_screen(leaves: tuple[Array, ...], superchains: int | None) -> bool:
    """Whether bounds apply to these draws, and are likely to save time."""
    chain_count, length = leaves[0].shape[:2]
    # Nested R-hat ranks the middle draw of an odd length, which the half chains lack.
    is_supported = length >= convergence.MIN_SPLIT_DRAWS and not (superchains and length % 2)
    is_large = chain_count * length >= _MIN_DRAW_COUNT
    return is_supported and is_large and all(map(runs_in_numpy, leaves))


def screen_draws(
    leaves: tuple[Array, ...], superchains: int | None, rhat_limit: float, min_ess: float
) -> tuple[Array, ...]:
    """As `convergence.checks`, but with bounds for the entries whose bounds pass the limits."""
    non_empty = tuple(leaf for leaf in leaves if leaf.size)
    return map_entries(_screen_block, non_empty, 1, superchains, rhat_limit, min_ess)
