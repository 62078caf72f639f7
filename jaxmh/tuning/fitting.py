"""Fit the independence proposal to draws, and foresee how well it would do. Runs on the host."""

import itertools
from statistics import NormalDist
from typing import Any

import jax
import numpy as np

from jaxmh.base.arrays import Array
from jaxmh.proposals.fitted import Fit, FittedMove, Margins, log_radial

_CORES = (0.6, 0.75, 0.85, 0.92, 0.96, 1.0, 1.04)
_TAILS = (0.6, 0.8, 1.0, 1.25)
_TAIL_SHARES = (0.04, 0.08, 0.15, 0.3, 0.6, 0.95)
_SCORES = np.linspace(-2.8, 2.8, 29)
_SCORE_LEVELS = np.array([NormalDist().cdf(score) for score in _SCORES])
_EVEN_LEVELS = (np.arange(256) + 0.5) / 256


def _quantiles(values: Array, levels: Array) -> Array:
    return np.sort(values)[..., (levels * values.shape[-1]).astype(int)]


def _margins(x: Array, may_flare: Array) -> Margins:
    """Centre, spread and flares of each row: its quantiles regressed on the normal's."""
    terms = [_SCORES**0, _SCORES, -(np.minimum(_SCORES, 0) ** 2), np.maximum(_SCORES, 0) ** 2]
    basis, quantiles = np.column_stack(terms), _quantiles(x, _SCORE_LEVELS).T
    best, least = np.zeros((4, len(x))), np.full(len(x), np.inf)
    for flares in itertools.product((0, 1), repeat=2):
        used = np.array([1, 1, *flares])
        found = used[:, None] * np.linalg.lstsq(basis * used, quantiles)[0]
        error = ((basis @ found - quantiles) ** 2).sum(axis=0)
        sound = may_flare & (found[2:] >= 0).all(axis=0) & (found[2:] < 2 * found[1]).all(axis=0)
        better = (error < least) & (sound | (not any(flares)))
        best, least = np.where(better, found, best), np.where(better, error, least)
    centre, spread, below, above = best[:, :, None]
    return Margins(centre, spread, below / spread, above / spread)


def _fit(points: Array) -> Fit:
    """The fit to the columns of `points`. Raises `LinAlgError` if they span too little."""
    x = points.astype(np.float64)
    if not np.all(np.diff(_quantiles(x, np.array([0.1, 0.9]))) > 0):
        raise np.linalg.LinAlgError("A coordinate is all but constant.")
    # Bending coordinates one by one would break a tight correlation, so those stay straight.
    margins = _margins(x, np.diag(np.linalg.inv(np.atleast_2d(np.corrcoef(x)))) < 10)
    w, _ = margins.inverse(x)
    factor = np.linalg.cholesky(w @ w.T / w.shape[1])
    inverse = np.linalg.inv(factor)
    squares = _quantiles(((inverse @ w) ** 2).sum(axis=0), _EVEN_LEVELS)
    shapes = np.array(list(itertools.product(_CORES, _TAILS, _TAIL_SHARES)))
    core, tail, share = shapes.T[:, :, None]
    best = shapes[log_radial(squares, len(x), core, tail, share).mean(axis=1).argmax()]
    log_determinant = np.log(np.diag(factor)).sum() + np.log(margins.spread).sum()
    fit = Fit(margins, factor, inverse, log_determinant, *best)
    return jax.tree.map(lambda field: np.asarray(field, points.dtype), fit)


def _stacked(fits: list[Fit]) -> Fit:
    return jax.tree.map(lambda *fields: np.stack(fields), *fits)


def fit_mixture(groups: list[Array]) -> FittedMove:
    """One component of equal weight for each group of points."""
    weights = np.full(len(groups), 1 / len(groups), groups[0].dtype)
    return FittedMove(_stacked(list(map(_fit, groups))), weights)


def normal_mixture(means: Array, frames: Array, weights: Array, dtype: Any) -> FittedMove:
    """Of normals with covariances frame @ frame.T, each with some heavy-tailed draws mixed in."""
    spread = np.linalg.norm(frames, axis=2, keepdims=True)
    # A QR decomposition gives the Cholesky factor without squaring the condition number.
    factor = np.linalg.qr((frames / spread).mT, mode="r").mT
    factor *= np.sign(np.einsum("kii->ki", factor))[:, None]
    log_determinant = np.log(np.einsum("kii->ki", factor) * spread[..., 0]).sum(axis=1)
    margins, ones = Margins(means[..., None], spread, 0 * spread, 0 * spread), np.ones(len(means))
    fits = Fit(margins, factor, np.linalg.inv(factor), log_determinant, ones, ones, 0.15 * ones)
    return jax.tree.map(lambda field: field.astype(dtype), FittedMove(fits, weights))


def exact_draws(move: FittedMove, count: int, random: np.random.Generator) -> Array:
    """Columns in float64."""
    normal = random.standard_normal((move.fits.factor.shape[-1], count))
    return move.drawn(1 - random.random((4, count)), normal, np.False_)


def refit(move: FittedMove, points: Array) -> FittedMove:
    """Fit each component again to the points that it explains best, and weigh it by their number.

    A mode with too few points keeps its shape, and no mode loses all its weight.
    """
    nearest = move.likeliest(points)
    counts = np.bincount(nearest, minlength=len(move.weights))
    enough = counts > min(50 * len(points), len(nearest) / 4)
    fits = [
        _fit(points[:, nearest == k]) if own else move.fits.subset(k)
        for k, own in enumerate(enough)
    ]
    weights = 0.9 * counts / counts.sum() + 0.1 / len(counts)
    return FittedMove(_stacked(fits), weights.astype(points.dtype))


def holding_time(move: FittedMove, points: Array, log_densities: Array) -> float:
    """Steps that a chain would stay at a point of the target, on average.

    It is about the mean of π / q under π. The points must be draws from π, which also give its
    normalising constant.
    """
    log_weights = log_densities.astype(np.float64) - move.log_density(points)
    weights = np.sort(np.exp(np.clip(log_weights - np.median(log_weights), -30, 30)))
    # Points of small weight stand for much of q's mass, which a proposal always leaves for.
    mass = np.cumsum(1 / weights[::-1])[::-1] / np.sum(1 / weights)
    lighter = np.arange(len(weights)) / np.sum(1 / weights)
    return float(np.mean(1 / (mass + lighter / weights)))
