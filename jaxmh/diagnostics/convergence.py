"""Effective sample size, standard errors and R-hat (Vehtari et al., 2021; Margossian et al., 2024).

Each public function takes a pytree with leaves shaped (chains, draws, ...) and returns one with
leaves shaped (...). All are traceable, and draws stay on their device. A `series` is a block of
entries shaped (entries, chains, draws).
"""

import math
from collections.abc import Callable
from typing import Literal

import jax
import numpy as np

from jaxmh.base.arrays import Array, PyTree, default_float, namespace
from jaxmh.base.devices import fetch
from jaxmh.base.inputs import as_count, is_array_literal
from jaxmh.diagnostics.autocorrelation import estimate_ess
from jaxmh.diagnostics.entrywise import map_entries
from jaxmh.diagnostics.ranks import Ranking

MIN_SPLIT_DRAWS = 4  # of each chain, so that its halves have a variance
_TAIL_PROBABILITIES = (0.05, 0.95)
_RARE = 0.01


def convert_to_float(series: Array) -> Array:
    """Integers are first shifted towards zero, so that large ones keep their differences."""
    if series.dtype.kind == "f":
        return series
    xp = namespace(series)
    lowest = series.min(axis=(1, 2), keepdims=True)
    highest = series.max(axis=(1, 2), keepdims=True)
    origin = xp.minimum(xp.maximum(lowest, 0), highest)
    return (series - origin).astype(np.float64 if xp is np else default_float())


def _standardize(series: Array) -> tuple[Array, Array]:
    """The series in a form that is safe for moments, and the unit of each entry.

    Values are measured from one draw, so that a constant entry has a variance of exactly zero, and
    in a power of two that keeps their squares finite.
    """
    xp = namespace(series)
    series = convert_to_float(series)
    offsets = series - series[:, :1, :1]
    exponent = xp.frexp(abs(offsets).max(axis=(1, 2)))[1]
    unit = xp.ldexp(xp.ones((), series.dtype), exponent - 1)
    return offsets / unit[:, None, None], unit


def _drop_middle_draw(series: Array) -> Array:
    """Chains of odd length split into equal halves without their middle draw."""
    length = series.shape[-1]
    if length % 2 == 0:
        return series
    halves = [series[..., : length // 2], series[..., length // 2 + 1 :]]
    return namespace(series).concatenate(halves, axis=-1)


def split_chains(series: Array) -> Array:
    entries, chains, length = series.shape
    return _drop_middle_draw(series).reshape(entries, 2 * chains, length // 2)


def _mean_and_variance(series: Array) -> tuple[Array, Array]:
    """Along the last axis. One value has a variance of zero."""
    xp, length = namespace(series), series.shape[-1]
    mean = series.mean(axis=-1)
    centred = series - mean[..., None]
    return mean, xp.einsum("...i,...i->...", centred, centred) / max(length - 1, 1)


def split_rhat(between: Array, within: Array, length: Array) -> Array:
    """From the variance of the means of half chains of `length` draws, and their mean variance."""
    return namespace(between).sqrt((length - 1) / length + between / within)


def _decompose_nested(means: Array, variances: Array, superchains: int) -> tuple[Array, Array]:
    centres, across = _mean_and_variance(means.reshape(*means.shape[:-1], superchains, -1))
    return _mean_and_variance(centres)[1], across.mean(axis=-1) + variances.mean(axis=-1)


def nested_rhat(means: Array, variances: Array, superchains: int) -> Array:
    """From the mean and variance of each chain; superchains are equal consecutive blocks."""
    between, within = _decompose_nested(means, variances, superchains)
    return compute_rhat(between, within, None)


def decompose_variance(series: Array, superchains: int | None) -> tuple[Array, Array]:
    """The variances between and within superchains, or else half chains."""
    if superchains:
        return _decompose_nested(*_mean_and_variance(series), superchains)
    means, variances = _mean_and_variance(split_chains(series))
    return _mean_and_variance(means)[1], variances.mean(axis=-1)


def compute_rhat(between: Array, within: Array, half_length: int | None) -> Array:
    """Split R-hat for half chains of `half_length` draws, or nested R-hat if that is None."""
    if half_length is None:
        return namespace(between).sqrt(1 + between / within)
    return split_rhat(between, within, half_length)


def _plain_rhat(series: Array, superchains: int | None) -> Array:
    half_length = None if superchains else series.shape[-1] // 2
    return compute_rhat(*decompose_variance(series, superchains), half_length)


def _mask_non_finite(values: Array, series: Array) -> Array:
    """`values`, with NaN for each entry of `series` that has a NaN or an infinity."""
    xp = namespace(series)
    return xp.where(xp.isfinite(series).all(axis=(1, 2)), values, np.nan)


def _compute_rank_rhat(ranking: Ranking, superchains: int | None, of: str) -> Array:
    if of == "location":
        return _plain_rhat(ranking.scores, superchains)
    spread = _plain_rhat(ranking.folded_scores, superchains)
    if of == "spread":
        return spread
    # Two values that are equally common have no spread of their distances: location decides.
    location = _plain_rhat(ranking.scores, superchains)
    return namespace(location).where(spread > location, spread, location)


def _rhat(series: Array, superchains: int | None, of: str) -> Array:
    series = convert_to_float(series)
    ranking = Ranking(series if superchains else _drop_middle_draw(series))
    return _mask_non_finite(_compute_rank_rhat(ranking, superchains, of), series)


def _locate_quantile(probability: float, count: int) -> tuple[int, float]:
    """The index of the sorted value at or below a quantile, and the weight of the next one."""
    position = probability * (count - 1)
    index = math.floor(position)
    return index, position - index


def compute_tail_ess(
    halves: Array, thresholds: list[Array], estimate: Callable[[Array], Array] = estimate_ess
) -> Array:
    """The lower ESS of the two indicators of being at or below a tail's quantile.

    Args:
        thresholds: for each tail, the highest draw of each entry that is at most the quantile.
        estimate: returns the ESS of indicators, or NaN if they are constant.
    """
    xp = namespace(halves)
    sizes = []
    for threshold in thresholds:
        indicator = halves <= threshold[:, None, None]
        # A flip does not change the ESS, and gives a constant a variance of exactly zero.
        indicator = indicator != indicator[:, :1, :1]
        size = estimate(indicator.astype(halves.dtype))
        # The indicator of a discrete entry can be constant, and is then known without error.
        sizes.append(xp.where(xp.isnan(size), math.prod(halves.shape[1:]), size))
    return xp.minimum(*sizes)


def get_tail_indices(count: int) -> list[int]:
    """The indices of the `thresholds` of `compute_tail_ess` among `count` sorted draws."""
    return [_locate_quantile(probability, count)[0] for probability in _TAIL_PROBABILITIES]


def _compute_rare_fraction(series: Array, median: Array) -> Array:
    """If nearly all draws have one value, the largest fraction of a chain that differs; else 1."""
    xp = namespace(series)
    fractions = (series != median[..., None]).mean(axis=2, dtype=series.dtype)
    return xp.where(fractions.mean(axis=1) < _RARE, fractions.max(axis=1), 1)


def compute_checks(series: Array, superchains: int | None) -> Array:
    """R-hat, bulk ESS, tail ESS and `_compute_rare_fraction`, along a last axis."""
    xp = namespace(series)
    series = convert_to_float(series)
    _, chain_count, length = series.shape
    is_splittable = length >= MIN_SPLIT_DRAWS
    drops_draw = is_splittable and length % 2 == 1
    ranking = Ranking(_drop_middle_draw(series) if drops_draw else series)

    # Nested R-hat and the quantiles are of all draws, including the middle one.
    rhat_ranking = Ranking(series) if drops_draw and superchains else ranking
    ordered = rhat_ranking.ordered
    if drops_draw and not superchains:
        ordered = xp.sort(series.reshape(len(series), chain_count * length), axis=1)

    rhat = _compute_rank_rhat(rhat_ranking, superchains, "both")
    if is_splittable:
        bulk_ess = estimate_ess(split_chains(ranking.scores))
        thresholds = [ordered[:, index] for index in get_tail_indices(ordered.shape[1])]
        tail_ess = compute_tail_ess(split_chains(series), thresholds)
    else:
        # Too short for autocorrelations: count each chain once.
        bulk_ess = tail_ess = xp.full(len(series), chain_count, series.dtype)

    is_varying = xp.isfinite(series).all(axis=(1, 2)) & (ordered[:, 0] < ordered[:, -1])
    columns = [xp.where(is_varying, column, np.nan) for column in (rhat, bulk_ess, tail_ess)]
    return xp.stack([*columns, _compute_rare_fraction(series, ranking.median)], axis=-1)


def _select_sorted_values(series: Array, indices: tuple[int, ...]) -> Array:
    values = series.reshape(len(series), math.prod(series.shape[1:]))
    return namespace(series).sort(values, axis=1)[:, np.array(indices)]


def _ess(series: Array) -> Array:
    return estimate_ess(split_chains(_standardize(series)[0]))


def _sd(series: Array) -> Array:
    series, unit = _standardize(series)
    values = series.reshape(len(unit), math.prod(series.shape[1:]))
    return unit * namespace(series).sqrt(_mean_and_variance(values)[1])


def sd_error(means: Array, variances: Array) -> Array:
    """The standard error of the standard deviation, as a share of it, from many chains' moments."""
    variance, scatter = _mean_and_variance(variances + (means - means.mean(axis=1)[:, None]) ** 2)
    return 0.5 * namespace(means).sqrt(scatter / means.shape[1]) / variance


def _sd_error(series: Array) -> Array:
    """From the scatter of squared distances within the draws, and between the chains."""
    xp, series = namespace(series), _standardize(series)[0]
    squares = (series - series.mean(axis=(1, 2), keepdims=True)) ** 2
    squares /= squares.mean(axis=(1, 2), keepdims=True)
    independent = _sd(squares) / math.prod(series.shape[1:]) ** 0.5
    means = squares.mean(axis=2)
    return 0.5 * xp.maximum(independent, xp.sqrt(_mean_and_variance(means)[1] / means.shape[1]))


def _kurtosis(series: Array) -> Array:
    series = _standardize(series)[0]
    squares = (series - series.mean(axis=(1, 2), keepdims=True)) ** 2
    return ((squares / squares.mean(axis=(1, 2), keepdims=True)) ** 2).mean(axis=(1, 2))


def _tails(series: Array) -> Array:
    return namespace(series).stack([_sd_error(series), _kurtosis(series)], axis=-1)


def _mcse(series: Array) -> Array:
    return _sd(series) / namespace(series).sqrt(_ess(series))


def ess(draws: PyTree) -> PyTree:
    """Estimate the effective sample size for the mean, as ArviZ's `ess(method="mean")` does.

    Args:
        draws: a pytree with leaves shaped (chains, draws, ...).

    Returns:
        A pytree with leaves shaped (...). NaN for an entry that is constant or not finite.

    Raises:
        ValueError: if a leaf has fewer than two axes, or fewer than 4 draws in a chain.

    Example:
        >>> draws = np.random.default_rng(0).normal(size=(4, 1000))
        >>> bool(jaxmh.ess(draws) > 3000)
        True
    """
    return map_entries(_ess, draws, MIN_SPLIT_DRAWS)


def mcse(draws: PyTree) -> PyTree:
    """Estimate the Monte Carlo standard error of the mean: the sd over the square root of `ess`.

    Args:
        draws: a pytree with leaves shaped (chains, draws, ...).

    Returns:
        A pytree with leaves shaped (...). NaN for an entry that is constant or not finite.

    Raises:
        ValueError: if a leaf has fewer than two axes, or fewer than 4 draws in a chain.

    Example:
        >>> draws = np.random.default_rng(0).normal(size=(4, 1000))
        >>> bool(abs(draws.mean()) < 4 * jaxmh.mcse(draws))
        True
    """
    return map_entries(_mcse, draws, MIN_SPLIT_DRAWS)


def standard_deviation(draws: PyTree) -> PyTree:
    return map_entries(_sd, draws, 1)


def tails(draws: PyTree) -> PyTree:
    """The standard error of the sd as a share of it, and the kurtosis, along a last axis."""
    return map_entries(_tails, draws, 1)


def checks(draws: PyTree, superchains: int | None) -> PyTree:
    """As `compute_checks`."""
    return map_entries(compute_checks, draws, 1, superchains)


def compute_quantiles(leaves: tuple[Array, ...], probabilities: tuple[float, ...]) -> Array:
    """`np.quantile` of all draws of each entry, shaped (entries, probabilities), on the host."""
    count = math.prod(leaves[0].shape[:2])
    lower_indices, weights = zip(*(_locate_quantile(p, count) for p in probabilities), strict=True)
    upper_indices = [min(index + 1, count - 1) for index in lower_indices]
    # NaN is sorted last, so the last value shows whether there is one.
    indices = (*lower_indices, *upper_indices, count - 1)
    selected = fetch(map_entries(_select_sorted_values, leaves, 1, indices))
    rows = np.concatenate([x.reshape(-1, len(indices)) for x in selected], dtype=np.float64)
    lower, upper = np.hsplit(rows[:, :-1], 2)
    with np.errstate(invalid="ignore"):
        quantiles = np.where(lower == upper, lower, lower + (upper - lower) * weights)
    return np.where(np.isnan(rows[:, -1:]), np.nan, quantiles)


def validate_superchains(superchains: int | None, draws: PyTree) -> int | None:
    """Return `superchains` as an int or None, if it divides the number of chains in `draws`."""
    if superchains is None:
        return None
    superchains = as_count(superchains, "superchains, the number of blocks of chains,", 2)
    for leaf in jax.tree.leaves(draws, is_array_literal):
        if len(leaf) % superchains:
            raise ValueError(f"{len(leaf)} chains cannot form {superchains} equal superchains.")
    return superchains


def rhat(
    draws: PyTree,
    superchains: int | None = None,
    *,
    of: Literal["both", "location", "spread"] = "both",
) -> PyTree:
    """Compute rank-normalised R-hat. Converged draws score under 1.01.

    It is the split R-hat of Vehtari et al. (2021), as ArviZ's `rhat` computes it, or with
    `superchains` the nested R-hat of Margossian et al. (2024), on the same ranks of unsplit chains.

    Args:
        draws: a pytree with leaves shaped (chains, draws, ...). One chain is enough.
        superchains: the number of equal, consecutive blocks of chains. The result is valid only
            if each block's chains shared one start and blocks are independent.
        of: R-hat of the values, of their distances from the median, or the larger of the two.

    Returns:
        A pytree with leaves shaped (...). NaN for an entry that is constant or not finite.

    Raises:
        ValueError: if a leaf has fewer than two axes, if split R-hat gets fewer than 4 draws in a
            chain, if `superchains` does not divide the number of chains, or if `of` is unknown.

    Example:
        >>> draws = np.random.default_rng(0).normal(size=(4, 1000))
        >>> bool(jaxmh.rhat(draws) < 1.01)
        True
    """
    if of not in ("both", "location", "spread"):
        raise ValueError(f'of must be "both", "location" or "spread", but got {of!r}.')
    superchains = validate_superchains(superchains, draws)
    min_draws = 1 if superchains else MIN_SPLIT_DRAWS
    return map_entries(_rhat, draws, min_draws, superchains, of)
