"""The `Proposal` protocol.

A step has two halves. `noise` draws everything random without seeing the state, so the engine can
draw many steps ahead; the other half is deterministic. Both work on many chains at once, with the
chain axis last, and only the user's own functions are vmapped.
"""

from typing import Any, Self

import jax

from jaxmh.base.arrays import Array, PyTree
from jaxmh.base.module import Module, is_shipped
from jaxmh.base.space import Space
from jaxmh.capture.function import is_function
from jaxmh.core.adapter import Adapter, Setting
from jaxmh.core.hooks import Hooks
from jaxmh.core.noise import Stream
from jaxmh.core.state import State
from jaxmh.core.step_size import StepSize
from jaxmh.core.target import Target

LAZY_IF_PERIODIC = 0.1  # the chance of staying put that breaks a period


class Move(Module):
    """What a proposal suggests for the state x.

    Attributes:
        candidate: y, from `target.evaluate`.
        log_correction: log q(x | y) - log q(y | x).
        energy_error: under `Traits(trajectory=True)`, the energy gained on the way.
        if_accepted: the proposal's own state after an accepted move, if it has one.
        if_rejected: the same after a rejected one.
        kinetic_energy: that with which a trajectory began, for ArviZ's energy plot.
    """

    candidate: State
    log_correction: Any = 0.0
    energy_error: Array = None
    if_accepted: PyTree = None
    if_rejected: PyTree = None
    kinetic_energy: Array = None


class Proposal(Hooks):
    """A way to suggest the next state. Subclasses are dataclasses and pytrees.

    Write `noise` and `propose`, and declare `traits`. All arrays have the chain axis last.
    """

    def bind(self, space: Space) -> tuple[Self, Space]:
        """Check against one position's shapes, and settle both sides' dtypes. Idempotent."""
        return self, space.as_real() if self.traits.flat else space

    def noise(self, stream: Stream, space: Space) -> PyTree:
        """All the random numbers of one step, such as `stream.normal(space.size)`."""
        raise NotImplementedError

    def propose(self, noise: PyTree, state: State, target: Target) -> Move:
        """A deterministic function of the noise. Its own state, if any, is `state.extra`."""
        raise NotImplementedError

    def initial_extra(self, stream: Stream, space: Space) -> PyTree:
        """A state of its own, drawn from its stationary law, which may depend on neither the
        position nor the temperature."""
        return None

    def adapter(self, setting: Setting) -> Adapter | None:
        """What tunes it. By default `scale`, if the traits declare one, follows the best rate."""
        return StepSize.start(setting) if self.traits.scale else None


def written_by_user(proposal: Proposal) -> bool:
    return not is_shipped(proposal) or any(map(is_function, jax.tree.leaves(proposal, is_function)))
