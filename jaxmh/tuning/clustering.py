"""Sort chains by the mode that each is in. Runs on the host."""

import numpy as np

from jaxmh.base.arrays import Array, precise
from jaxmh.base.graphs import pieces


def find_modes(points: Array) -> Array:
    """Label the chains of `points`, shaped (looks, entries, chains), from 0.

    Chains share a mode if a path of short hops joins their means, measured in the spread within a
    chain. Slow chains in one mode form such paths, and get one label.
    """
    x = precise(points)
    looks, size, count = x.shape
    means = x.mean(axis=0)
    within = np.concatenate(x - means, axis=1)
    whitened = np.linalg.solve(np.linalg.cholesky(within @ within.T / (count * looks)), means)
    whitened -= np.median(whitened, axis=1, keepdims=True)
    squares = (whitened**2).sum(axis=0)
    distances = squares + squares[:, None] - 2 * whitened.T @ whitened
    np.fill_diagonal(distances, np.inf)
    near = distances < max(9.0, 9 * np.median(distances.min(axis=1)))
    rows, columns = np.nonzero(near)
    labels = pieces(rows, columns, count)

    # A chain that merely lingers somewhere in the largest mode has not found another.
    largest = labels == np.bincount(labels).argmax()
    bulk = np.concatenate(x[..., largest], axis=1)
    offsets = means - bulk.mean(axis=1, keepdims=True)
    radii = (offsets * np.linalg.solve(np.atleast_2d(np.cov(bulk)), offsets)).sum(axis=0)
    inside = np.bincount(labels, radii) / np.bincount(labels) < size + 8 * size**0.5 + 16
    return np.unique(np.where(inside[labels], labels[largest][0], labels), return_inverse=True)[1]
