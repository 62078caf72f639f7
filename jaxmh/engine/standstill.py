"""Evaluate the density through the compiled sampling loop, so as to compile it only once.

A step of length zero, from a state whose log density is the lowest number there is, is accepted
wherever the density is not zero. The state then holds the density and its gradient.
"""

from typing import Any

import jax
import numpy as np

from jaxmh.base.arrays import PyTree, chains_first, chains_last
from jaxmh.base.module import is_shipped
from jaxmh.core.state import State
from jaxmh.engine.backends.threads import Threads
from jaxmh.engine.chains import Chains
from jaxmh.engine.loop import Tile, enter
from jaxmh.engine.starts import Evaluator


def through_loop(chains: Chains) -> Evaluator | None:
    """For any number of positions, by the loop that these chains run on; if they allow it.

    That takes `HMC` alone, on this CPU's threads.
    """
    kernel, chains = chains.kernel, chains.fetched()
    (move, *_), form = kernel.moves, chains.target.form
    still = None if kernel.members else move.proposal.standing_still()
    plain = is_shipped(move.proposal) and move.acceptance.function is None and move.lazy is None
    if still is None or not plain or not form.packed or chains.placement:
        return None
    states = chains.states.replace(gradient=chains.states.position)  # only its form matters
    job, blank = enter(chains.replace(states=states), chains.record)
    loop, width = Threads().loop(job, blank, 1, None), chains.num_chains
    job = job.replace(kernel=kernel.with_proposals([still]))
    lowest = np.full_like(blank.state.log_density, np.finfo(blank.state.log_density.dtype).min)

    def of_some(x: Any) -> State:
        padded = np.ascontiguousarray(x[:, np.arange(width) % x.shape[1]])
        tile = Tile(State(padded, lowest, np.zeros_like(padded)), blank.tallies)
        tile = loop(job, tile, np.zeros(2, np.uint32), 1)[0]
        state, tally = tile.state, tile.tallies[0]
        value = np.where(tally.accepted, state.log_density, np.where(tally.nan, np.nan, -np.inf))
        found = State(None, value.astype(lowest.dtype), state.gradient)
        return jax.tree.map(lambda leaf: leaf[..., : x.shape[1]], found)

    def evaluate(held: PyTree) -> State:
        x = chains_last(held)
        parts = [of_some(x[:, first : first + width]) for first in range(0, x.shape[1], width)]
        return chains_first(jax.tree.map(lambda *own: np.concatenate(own, axis=-1), *parts))

    return evaluate
