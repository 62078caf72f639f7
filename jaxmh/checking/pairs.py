"""Test a proposal on whole numbers by counting the moves between pairs of states.

On a flat target, a right correction makes the move from x to y as likely as the move back. Both
states are ones that the proposal reached, so nothing is assumed about its space.
"""

import numpy as np

from jaxmh.base.arrays import Array
from jaxmh.checking.evidence import Amendment, Round
from jaxmh.checking.prober import Prober

_ENOUGH_HITS = 8  # for a pair, on average
_MOST_TRIES = 400


def there_and_back(prober: Prober, cloud: Array, amend: Amendment | None) -> Round:
    def step(start: Array) -> Array:
        end, correction = prober.suggest(start)
        correction = amend(start, end, correction) if amend else correction
        return np.where(np.log(prober.random.random(prober.count)) < correction, end, start)

    x = cloud[:, prober.random.integers(cloud.shape[1], size=prober.count)]
    y = step(x)
    usable = (y != x).any(axis=0) & prober.inside(y)
    hits = np.zeros((2, 2, prober.count))  # in two halves of the tries, there and back
    for turn in range(int(np.clip(2 * prober.budget / x.size, 4, _MOST_TRIES))):
        hits[turn % 2] += usable & [(step(x) == y).all(axis=0), (step(y) == x).all(axis=0)]
        if turn % 2 and hits.sum() >= _ENOUGH_HITS * usable.sum():
            break
    first, second = hits[:, 0] - hits[:, 1]
    surplus = first + second

    def in_words(scores: Array) -> str:
        _, places, pair = np.unique(np.r_[x, y], axis=1, return_index=True, return_inverse=True)
        totals = np.array([np.bincount(pair, counts) for counts in hits.sum(axis=0)])
        worst = (abs(totals[0] - totals[1]) / (totals.sum(axis=0) + 1) ** 0.5).argmax()
        at, (there, back) = places[worst], totals[:, worst]
        changed = np.flatnonzero(x[:, at] != y[:, at])
        edits = [f"{prober.names[i]} from {x[i, at]:.0f} to {y[i, at]:.0f}" for i in changed[:4]]
        move = ", ".join(edits + ["..."] * (len(changed) > 4))
        return f"on a flat target it moved {move} in {there:.0f} tries, but back in {back:.0f}"

    upwards = np.sign((y - x).sum(axis=0))
    statistics = np.stack([surplus, upwards * surplus, np.sign(first) * second])
    return Round(statistics, int(hits.sum()), in_words)
