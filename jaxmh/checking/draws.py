"""Mistakes that show in a proposal's draws from one place, whatever its correction."""

from typing import Any

import jax
import numpy as np

from jaxmh.base.arrays import Array, PyTree, each_chain
from jaxmh.base.devices import fetch
from jaxmh.checking.evidence import FALSE_ALARM, beyond, sums_of
from jaxmh.checking.prober import Prober
from jaxmh.checking.reference import Reference

_LEAST_VALUES = 100
_TINY = 1e-12
_WALL_DRAWS = 8000


def _copies(prober: Prober, anchor: Array) -> Array:
    return anchor.repeat(prober.count, axis=1)


def never_returns(prober: Prober, anchor: Array) -> bool:
    """Whether it makes one fixed move, and from there one fixed move that does not lead back."""
    y, correction = prober.suggest(_copies(prober, anchor))
    if (y != y[:, :1]).any() or not (correction > -np.inf).all() or np.allclose(y, anchor, 1e-3, 0):
        return False
    back = prober.suggest(y)[0]
    blur = 1e-3 * abs(y - anchor).max()
    return bool((back == back[:, :1]).all() and not np.allclose(back, anchor, 0, blur))


def _mirrored(prober: Prober) -> Array:
    """For each entry, the one at its transposed place in a square matrix, or itself."""
    space = prober.space.with_dtypes([np.int64] * len(prober.space.dtypes))
    places = space.unravel(np.arange(space.size))
    return space.ravel(
        jax.tree.map(lambda x: x.mT if x.ndim > 1 and x.shape[-1] == x.shape[-2] else x, places)
    )


def sharing_noise(prober: Prober, anchor: Array) -> tuple[str, str] | None:
    """Two real entries that always rise and fall together, other than in a symmetric matrix."""
    y = prober.suggest(_copies(prober, anchor))[0]
    y, mirror = y[:, np.isfinite(y).all(axis=0)], _mirrored(prober)
    seen: dict[bytes, int] = {}
    for row in np.flatnonzero(prober.real).tolist():
        if len(np.unique(y[row])) < _LEAST_VALUES:
            continue
        other = seen.setdefault(y[row, :32].argsort(kind="stable").tobytes(), row)
        if (
            other not in (row, mirror[row])
            and (np.diff(y[row, np.lexsort(y[[row, other]])]) >= 0).all()
        ):
            return prober.names[other], prober.names[row]
    return None


def reads_its_block(prober: Prober, cloud: Array) -> bool:
    """Whether the same noise gives other draws from other places."""
    first = prober.suggest(cloud)[0]
    prober.turn -= 1
    return not np.array_equal(first, prober.suggest(cloud[:, ::-1])[0], equal_nan=True)


def refuses_moves(prober: Prober, reference: Reference) -> bool:
    """Whether it turns down some of its own draws, as at a wall that no test can know of."""
    x = prober.rounded(reference.draw(prober.random, prober.count))
    y, correction = prober.suggest(x)
    refused = (y == x).all(axis=0)
    if prober.proposal.stated_density is None:
        refused |= (correction == -np.inf) & prober.inside(y) & np.isfinite(y).all(axis=0)
    fair = (reference.log_density(x) > -np.inf) & ~reference.at_atoms(x).any(axis=0)
    return bool((refused & fair & prober.inside(x)).mean() > 0.01)


@jax.jit
def _log_q(proposal: Any, y: PyTree, given: PyTree) -> Array:
    return each_chain(proposal.stated_density, y, given)


def contradict_log_q(prober: Prober, cloud: Array) -> bool:
    """Draw from two places, and swap the draws as `log_q` says. Balance then tests its shape."""
    proposal, x = prober.proposal, cloud[:, : prober.count]
    y, other = (prober.suggest(x)[0] for _ in range(2))
    if proposal.stated_density is None or not prober.real.all() or (y == x).mean() > 0.01:
        return False
    near = prober.rounded(x + min(1, 1.5 / len(x) ** 0.5) * (other - x))
    z = prober.suggest(near)[0]

    def log_q(*pair: Array) -> Array:
        return fetch(_log_q(proposal, *map(prober.space.unravel, pair))).astype(float)

    kept = log_q(y, x) + log_q(z, near)
    log_u = log_q(z, x) + log_q(y, near) - kept
    swapped = np.isfinite(kept) & (np.log(prober.random.random(prober.count)) < log_u)
    statistics = np.where(swapped & (abs(log_u) > 0.01), np.tanh(log_u), 0)[None]
    return beyond(sums_of(statistics), FALSE_ALARM, slack=0.05)


def stays_positive(prober: Prober, anchor: Array, entries: Array) -> str | None:
    """One of these entries that the proposal takes to have a wall at zero."""

    def from_beside_zero(sign: int) -> tuple[Array, Array]:
        x = prober.rounded(np.where(entries[:, None], sign * _TINY, _copies(prober, anchor)))
        found = [prober.suggest(x) for _ in range(-(-_WALL_DRAWS // prober.count))]
        y, correction = (np.concatenate(parts, axis=-1) for parts in zip(*found, strict=True))
        return np.where(y == x[:, :1], np.nan, y), correction

    y, _ = from_beside_zero(1)
    works_below = (from_beside_zero(-1)[1] > -np.inf).any()
    for row in np.flatnonzero(entries & (y > 0).any(axis=1) & ~(y < 0).any(axis=1)):
        moved = y[row, y[row] > 0]
        # Without a wall, about as many draws would fall just below zero as just above.
        if not works_below or (moved < max(1e-6, np.median(moved) / 50)).sum() > 40:
            return prober.names[row]
    return None
