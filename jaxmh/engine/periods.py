"""A user's move on whole numbers that is never rejected may have a period, so make it lazy."""

import jax
import numpy as np

from jaxmh.base.arrays import PyTree, chains_last
from jaxmh.base.devices import fetch
from jaxmh.core.kernel import MH
from jaxmh.core.proposal import LAZY_IF_PERIODIC, written_by_user
from jaxmh.engine.advance import advance
from jaxmh.engine.chains import Chains

_TRIAL = 32  # steps


def aperiodic(chains: Chains, whole_floats: bool = False) -> Chains:
    """The trial's steps are discarded. Only chains that have moved show floats to be whole."""

    def whole(block: PyTree) -> bool:
        return all(
            x.dtype.kind != "f" or (whole_floats and (x == x.round()).all())
            for x in jax.tree.leaves(block)
        )

    kernel = chains.kernel
    users = [written_by_user(p) and not p.traits.conditional for p in kernel.proposals]
    if not any(users):
        return chains
    blocks = kernel.blocks(chains_last(fetch(chains.states.position)))
    suspects = [own and whole(block) for own, block in zip(users, blocks, strict=True)]
    if not any(suspects):
        return chains
    rates = fetch(advance(chains, _TRIAL).move_accept_rates)
    periodic = iter(suspects & (rates == 1).all(axis=0))

    def lazy(move: MH) -> MH:
        return move.replace(lazy=np.float32(LAZY_IF_PERIODIC)) if next(periodic) else move

    return chains.replace(kernel=kernel.map_moves(lazy))
