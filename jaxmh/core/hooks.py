"""What the library asks of a proposal besides its moves. The defaults suit most."""

from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxmh.base.arrays import Array, PyTree
from jaxmh.base.module import Module
from jaxmh.base.space import Space
from jaxmh.core.noise import Stream
from jaxmh.core.state import State
from jaxmh.core.target import Target
from jaxmh.core.traits import Traits


class Effort(NamedTuple):
    """Of one step of one chain.

    Attributes:
        evaluations: of the density, on average. There are at most `most_evaluations`.
        dense: each comes with a product with a dense matrix, or with one of this `rank`.
        noise: the cost of its random numbers, in those of a random walk.
    """

    evaluations: float = 1
    dense: bool = False
    most_evaluations: float = 1
    noise: float = 1
    rank: int = 0


class Hooks(Module):
    traits = Traits()

    # A method (noise, state, target, rule) -> (state, info) that replaces propose-then-decide.
    update = None  # type: Any

    # For the checker: a method (y, given) -> log q(y | given) of one chain, if it states one, and
    # what to say of its draws if they are out of balance.
    stated_density = None  # type: Any
    claim = "disagrees with its correction"
    # And a method (noise, x) -> (y, a flag for each complaint) of one chain, if it promises more.
    broken_promise = None  # type: Any

    touched = None  # type: Any  # the entries that a step changes, if they are few

    @property
    def change_name(self) -> str:
        """Under which the target keeps the change that its edits make."""
        return type(self).__name__

    @property
    def ignores_position(self) -> bool:
        return False

    def with_position(self, whole: Space) -> Self:
        """Given the form of the whole natural position, if it reads more than its block."""
        return self

    def for_another_target(self) -> Any:
        return self

    def scaled(self, factor: Array) -> Self:
        if not self.traits.scale:
            return self
        scale = vars(self)["scale"]
        return self.replace(scale=jax.tree.map(lambda x: x * factor.astype(x.dtype), scale))

    def shaped(self, scale: Array, cholesky: Array | None) -> Self:
        """With a first guess at its steps, if it has a metric."""
        return self

    def preconditioned(self, stream: Stream, space: Space) -> Self:
        """With a metric to tune, if it lacks one and trial draws show that it may have one."""
        return self

    def misfit(self, positions: Array, gradients: Array) -> float:
        """For a typical coordinate that its metric whitens, the sd of such positions times that of
        such gradients. It is 1 unless correlations remain, or if there is no metric."""
        return 1

    def standing_still(self) -> Self | None:
        """With steps of length zero that still evaluate the gradient, if it can have those."""
        return None

    def approximation(self) -> Any:
        """A `FittedMove` that approximates the whole target, if it has one."""
        return None

    def uniform(self, random: Any, space: Space, count: int) -> tuple[Array, float] | None:
        """If its space is finite: uniform draws, chain axis first, and the log of its size."""
        return None

    def refined(self, factor: float) -> Self:
        """With steps this much finer along the same trajectory."""
        return self.scaled(np.float32(1 / factor)) if self.traits.trajectory else self

    def effort(self) -> Effort:
        return Effort()

    def describe(self, details: list[str]) -> str:
        return f"{type(self).__name__} ({', '.join(details)})"

    def scatter(self, stream: Stream, positions: PyTree, radius: Array, absolute: bool) -> PyTree:
        """Spread starts, on the host, if it knows its space well enough to.

        The radius is in the position's units if `absolute`, else in the proposal's steps.
        """
        if not self.traits.flat or self.traits.own_support:
            return positions
        return positions + radius * stream.centred_uniform(len(positions))

    def start_faults(self, positions: PyTree) -> dict[str, Array]:
        """Reasons why a chain could not start here, each with a flag for every chain."""
        return {}

    def check_target(self, target: Target, space: Space, proposals: tuple[Any, ...]) -> None:
        """Raise if the kernel's `proposals` cannot reach all of it. Never called in a trace."""

    def coordinates(self, positions: PyTree) -> Array | None:
        """The vectors to which its steps are added, if `scale` may have an entry for each."""
        return None

    def lost_in_rounding(self, positions: PyTree, precision: Array) -> Any:
        """Flags for the chains whose steps are too small for this relative precision."""
        return False

    def working(self, state: State) -> State:
        """A form of the state that it also takes, and is faster on, for a run of steps."""
        return state

    def resting(self, working: State, like: State, target: Target) -> State:
        """Undo `working`. `like` is any earlier state of these chains."""
        return working
