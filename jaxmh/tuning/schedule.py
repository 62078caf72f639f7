"""How a warm-up's steps are spent. The chains are looked at once a round; the metric is updated
and laggards restarted once a window."""

from typing import NamedTuple

import numpy as np

from jaxmh.base.arrays import Array

FIRST_LEAPFROGS = 4  # the limit in the first window
MOST_LEAPFROGS = 1024
_SHORT_UNTIL = 0.55  # share of the rounds spent in short windows, where chains still travel
_LONG_WINDOW_ENDS = (0.65, 0.85)  # the rounds after these settle the step size alone


class Schedule(NamedTuple):
    """Arrays with one entry for each window."""

    first_round: Array
    rounds: Array
    reshape: Array
    restart: Array
    final_restart: Array
    searching: Array
    most_leapfrogs: Array


def count_rounds(num_steps: int, num_chains: int, dense_size: int) -> int:
    """Few chains need to be looked at more often to show as much, above all of a dense metric."""
    return min(num_steps, max(200, max(2000, 24 * dense_size) // num_chains))


def plan_windows(rounds: int, num_chains: int, dense_size: int, settled: bool) -> Schedule:
    """`settled` chains are known to be in the bulk, and skip the search for it."""
    short = max(4, -(-max(24, 2 * dense_size) // num_chains), rounds // 50)
    short_ends = [] if settled else list(range(short, int(_SHORT_UNTIL * rounds) + 1, short))
    long_ends = [int(share * rounds) for share in ((0.3, 0.7) if settled else _LONG_WINDOW_ENDS)]
    ends = [0, *short_ends]
    for end in long_ends:
        ends += [end] if end - ends[-1] >= short else []
    bounds = np.array([*ends, rounds], np.int32)
    index, searches = np.arange(len(bounds) - 1), len(short_ends)
    searching = index < searches
    return Schedule(
        first_round=bounds[:-1],
        rounds=np.diff(bounds),
        reshape=index < index[-1],
        restart=(index >= 2) & (index <= searches) & (index < index[-1]),
        final_restart=index >= searches - 1,
        searching=searching,
        most_leapfrogs=np.where(
            searching, FIRST_LEAPFROGS * 2 ** (4 * index / max(searches, 1)), MOST_LEAPFROGS
        ).astype(np.float32),
    )
