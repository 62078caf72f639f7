"""What a chain is, and what a step reports."""

from typing import Any, Self

from jaxmh.base.arrays import Array, PyTree, namespace, select
from jaxmh.base.module import Module, static
from jaxmh.base.space import Space

_DIVERGENCE = 1000.0  # an energy error that no working integrator makes


class Memo:
    """A note on a pytree, such as what `init` captured. All are equal, so none costs a trace."""

    def __init__(self, contents: Any = None) -> None:
        self.contents = contents

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Memo)

    def __hash__(self) -> int:
        return 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()


NO_MEMO = Memo()


class State(Module):
    """A position with what is cached there. It belongs to one target: see `init`.

    Attributes:
        rounding: what `log_density` has lost to rounding, if it is a running sum of changes.
        extra: what a kernel keeps besides the position, such as a momentum or replicas.
    """

    position: PyTree
    log_density: Array
    gradient: PyTree = None
    rounding: Array = None
    extra: Any = None
    memo: Memo = static(default=NO_MEMO, repr=False)

    def raveled(self) -> Self:
        """Of chains on the last axis: with position and gradient shaped (size, chains)."""
        space = Space.of_chains(self.position)
        gradient = None if self.gradient is None else space.ravel(self.gradient)
        return self.replace(position=space.ravel(self.position), gradient=gradient)

    def unraveled(self, space: Space) -> Self:
        gradient = None if self.gradient is None else space.unravel(self.gradient)
        return self.replace(position=space.unravel(self.position), gradient=gradient)


def moved_to(candidate: State, state: State, accepted: Array) -> State:
    """A freshly evaluated candidate for the chains that accepted it."""
    zeros = None if state.rounding is None else namespace(state).zeros_like(state.rounding)
    new, old = candidate.replace(rounding=zeros, extra=None), state.replace(extra=None)
    return select(accepted, new, old).replace(extra=state.extra)


class Info(Module):
    """What one step did.

    Attributes:
        accepted: whether the proposed move was made; for a sweep, the share of sites flipped.
        accept_prob: the probability with which it was.
        nan: whether the acceptance ratio was NaN, so that the move was rejected.
        energy_error: for `HMC`, the energy gained along the trajectory; else None.
        energy: for `HMC`, the energy at the end of the step, with that of the momentum.
        tried: if the move is not made at every step, whether it was tried at this one.
        round_trip: for tempering's swaps, whether a replica came back from the hottest level.
        moves: for a combined kernel, the `Info` of each of its moves.
    """

    accepted: Array
    accept_prob: Array
    nan: Array
    energy_error: Array = None
    tried: Array = None
    round_trip: Array = None
    moves: tuple["Info", ...] = ()
    energy: Array = None

    @property
    def divergent(self) -> Array:
        """For `HMC`, whether the integrator blew up; else None."""
        return None if self.energy_error is None else self.energy_error > _DIVERGENCE
