"""The effective sample size of several chains, from their autocorrelations.

This is section 3.2 of Vehtari et al. (2021), with the truncation rule of Geyer (1992).
"""

import math

import numpy as np

from jaxmh.base.arrays import Array, namespace

# Geyer's sum usually ends within a few lags, whose dot products cost less than a Fourier transform.
_DIRECT_LAG_COUNTS = (8, 32)


def compute_autocovariance(centred: Array, lag: int) -> Array:
    """The mean over the chains, for a NumPy array shaped (entries, chains, draws)."""
    _, chain_count, length = centred.shape
    products = np.vecdot(centred[..., lag:], centred[..., : length - lag])
    return products.sum(axis=1) / (chain_count * length)


def _compute_all_autocovariances(centred: Array) -> Array:
    xp = namespace(centred)
    length = centred.shape[-1]
    padded_length = 2 ** math.ceil(math.log2(2 * length))
    spectrum = xp.fft.rfft(centred, padded_length)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1)
    return xp.fft.irfft(power, padded_length)[:, :length] / length


def _sum_initial_monotone_sequence(correlations: Array, length: int) -> tuple[Array, Array]:
    """Sum pairs of lags, made non-increasing, until a pair is not positive or the chains end.

    Args:
        correlations: shaped (entries, lags), for the first lags of chains of `length` draws.

    Returns:
        The autocorrelation time of each entry, and whether its sum ended within these lags.
    """
    xp = namespace(correlations)
    last_pair = max((length - 1) // 2 - 1, 0)
    pair_count = min(last_pair + 1, correlations.shape[1] // 2)
    even = correlations[:, 0 : 2 * pair_count : 2]
    pairs = even + correlations[:, 1 : 2 * pair_count : 2]

    stops = (pairs <= 0) | (np.arange(pair_count) == last_pair)[None]
    stops_so_far = xp.cumsum(stops.astype(np.int32), axis=1)
    monotone_pairs = xp.minimum.accumulate(pairs, axis=1)
    pair_sum = xp.where(stops_so_far == 0, monotone_pairs, 0).sum(axis=1)

    # The even lag of the pair that stops the sum counts once, which steadies antithetic chains.
    is_first_stop = stops & (stops_so_far == 1)
    last_term = xp.where(is_first_stop & ((even > 0) | (pairs >= 0)), even, 0).sum(axis=1)
    return 2 * pair_sum - 1 + last_term, stops.any(axis=1)


def _estimate_times(centred: Array, between_variance: Array, lag_counts: tuple[int, ...]) -> Array:
    """Autocorrelation times, from the first of `lag_counts` that suffices, or else all lags."""
    xp = namespace(centred)
    length = centred.shape[-1]
    if lag_counts:
        lags = range(min(lag_counts[0], length))
        covariances = np.stack([compute_autocovariance(centred, lag) for lag in lags], axis=1)
    else:
        covariances = _compute_all_autocovariances(centred)

    within_variance = covariances[:, :1] * (length / (length - 1))
    total_variance = covariances[:, :1] + between_variance
    correlations = 1 - (within_variance - covariances) / total_variance
    correlations = xp.where(np.arange(covariances.shape[1])[None] == 0, 1, correlations)
    times, has_ended = _sum_initial_monotone_sequence(correlations, length)

    is_defined = total_variance[:, 0] > 0
    pending = is_defined & ~has_ended
    if lag_counts and pending.any():
        times[pending] = _estimate_times(
            centred[pending], between_variance[pending], lag_counts[1:]
        )
    return xp.where(is_defined, times, np.nan)


def estimate_ess(chains: Array) -> Array:
    """The ESS of each entry of `chains`, which is shaped (entries, chains, draws).

    It needs two chains of two draws, and is NaN for an entry whose variance is zero.
    """
    xp = namespace(chains)
    means = chains.mean(axis=-1, keepdims=True)
    # A JAX program cannot stop early, so it takes all lags at once.
    lag_counts = _DIRECT_LAG_COUNTS if xp is np else ()
    times = _estimate_times(chains - means, means.var(axis=1, ddof=1), lag_counts)
    draw_count = math.prod(chains.shape[1:])
    return draw_count / xp.maximum(times, 1 / math.log10(draw_count))
