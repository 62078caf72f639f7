"""The `Adapter` protocol: what warm-up learns about one proposal."""

from typing import Any, NamedTuple, Self

from jaxmh.base.arrays import Array
from jaxmh.base.module import Module
from jaxmh.core.state import State
from jaxmh.core.tally import Tally

LEAST_CHAINS = 16  # fewer show more noise than spread


class Setting(NamedTuple):
    """What an adapter is told when it starts.

    Attributes:
        size: the numbers in a position.
        zero: a scalar of the array type and dtype that the adapter's fields should have.
        best_rate: the acceptance rate that theory asks for, given the traits and the rule.
        highest_rate: the highest that the rule allows.
        dense: whether to learn correlations.
        rank: if not, how many directions to learn besides the scales.
        tempered: it is shown the hottest replicas, and the ladder sets the scale.
    """

    size: int
    num_chains: int
    zero: Array
    best_rate: Array
    highest_rate: Array
    dense: bool
    tempered: bool
    rank: int = 0


class Window(NamedTuple):
    """A stretch of rounds.

    Attributes:
        searching: the chains may still be far from the bulk of the target.
        most_evaluations: of the density, that one step should take.
        information: at its end, roughly how many independent positions it has shown.
    """

    searching: Array
    most_evaluations: Array
    information: Array = None


class Round(NamedTuple):
    """What a few steps of all chains showed.

    Attributes:
        state: where they ended, as the proposal sees it.
        weights: 1 for each chain worth learning from, and 0 for a straggler.
        rates: the shares of those chains' moves that were `accepted`, or `divergent`.
        gain: from 1 down to 0, how far this round should move a step size.
    """

    state: State
    weights: Array
    rates: Tally
    gain: Array
    window: Window


class Adapter(Module):
    """Tunes a proposal. `Proposal.adapter` starts one, and its fields hold all that it learns.

    Its methods are pure. They get NumPy arrays between compiled calls and tracers under `jit`, so
    fields keep their shapes and dtypes, and no Python branch may depend on their values.
    """

    def update(self, seen: Round) -> Self:
        """After each round."""
        return self

    def end_window(self, window: Window) -> Self:
        """After each window but the last."""
        return self

    def apply(self, proposal: Any, window: Window) -> Any:
        """The proposal for the next round, or after the last the tuned one, from the given one."""
        raise NotImplementedError
