"""Weigh statistics whose signs are fair coins if the proposal is right.

Hoeffding's inequality then bounds their sum exactly, whatever their sizes.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxmh.base.arrays import Array

FALSE_ALARM = 1e-9  # of one look at the evidence, of which a call takes fewer than a thousand

_SLACK = 0.01  # a relative imbalance that rounding or an unseen wall could cause
_MOST_ROUNDS = 8

Amendment = Callable[[Array, Array, Array], Array]  # (x, y, correction) -> correction


class Round(NamedTuple):
    """Statistics shaped (kinds, trials), from so many accepted moves.

    `in_words` describes an imbalance, given each kind's sum in standard deviations.
    """

    statistics: Array
    moves: int
    in_words: Callable[[Array], str]


Experiment = Callable[[Amendment | None], Round]


class Outcome(NamedTuple):
    """`imbalance` is in words, if one is proved. A `suspect` outcome has one or came near to."""

    rounds: int
    moves: int
    imbalance: str | None
    suspect: bool


def sums_of(statistics: Array) -> Array:
    return np.stack([statistics, statistics**2, abs(statistics)]).sum(axis=-1)


def beyond(sums: Array, chance: float, slack: float = _SLACK) -> bool:
    """Whether some kind is further from balance than luck would put it with this chance."""
    total, squares, sizes = sums
    excess = (abs(total) - slack * sizes) / np.sqrt(squares + 1e-300)
    return bool(excess.max() > np.sqrt(2 * np.log(2 * len(excess) / chance)))


def weigh(experiment: Experiment, amend: Amendment | None = None, least_rounds: int = 1) -> Outcome:
    """Repeat the experiment for as long as the evidence is suspicious but not clear."""
    sums: Array = 0.0
    moves = 0
    for rounds in range(1, _MOST_ROUNDS + 1):
        found = experiment(amend)
        sums, moves = sums + sums_of(found.statistics), moves + found.moves
        if beyond(sums, FALSE_ALARM):
            return Outcome(rounds, moves, found.in_words(sums[0] / (sums[1] + 1e-300) ** 0.5), True)
        if rounds >= least_rounds and not beyond(sums, 0.3, slack=0):
            return Outcome(rounds, moves, None, False)
    return Outcome(_MOST_ROUNDS, moves, None, True)
