"""The user's log density, captured and evaluated for many chains."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxmh.base.arrays import Array, PyTree, each_chain, map_chains_sequentially
from jaxmh.base.blocks import Path, pick, put
from jaxmh.base.module import Module, static
from jaxmh.base.space import Space
from jaxmh.capture.function import Captured
from jaxmh.capture.replay import Loops
from jaxmh.core.constraint import Constraints
from jaxmh.core.noise import FIXED_WORDS, as_key
from jaxmh.core.state import State

WALL = 1e8  # a fall in log density that can only stand for -inf


@dataclasses.dataclass(frozen=True)
class Form:
    """What is fixed about a target. It holds no array.

    Attributes:
        space: of a whole position, where kernels move.
        natural: the same in the natural space.
        packed: the density was captured on flat vectors.
        constrained: for each leaf, whether kernels see it in an unconstrained form.
        noisy: the density is an estimate that takes a key.
        edited: the path of the block whose edits it can give the changes of.
    """

    space: Space
    natural: Space
    packed: bool
    constrained: tuple[bool, ...]
    noisy: bool
    edited: Path

    @functools.cached_property
    def held(self) -> Space:
        """Of a position in the loop."""
        return self.space.flat if self.packed else self.space


class Target(Module):
    """A log density as a kernel sees it: `evaluate` it, and apply `tempered` to its differences.

    Attributes:
        changes: for each class of edit that the density knows, the change that one makes.
        structure: as in `Density`, and so is `default_record`.
        turns: if draws hold angles by default, the bounds of each leaf that does.
        used: as in `Density`.
        beta: if set, the kernel is to keep π^β invariant. States still cache log π.
        path: the block that positions stand for; `others` holds the whole positions around it.
        raveled: if set, positions are flat vectors of this space.
        words: each chain's key for a noisy density, which else gets a fixed one.
        unroll: how many turns of an inner loop the back end wants at once.
        most_evaluations: in one trajectory, if the back end knows and it is no more than that.
        most_turns: as in `Loops`.
        costly: evaluating it takes longer than compiling it once more.
        sequential: evaluate it for one chain at a time, vectorised over its data.
        rejects_infinite: a log density of +inf is reported as NaN, so that no chain moves there.
    """

    density: Captured
    form: Form = static()
    transform: Constraints | None
    changes: dict[str, Captured]
    structure: PyTree
    default_record: Captured | None
    turns: list[Any] | None = None
    used: Captured | None = None
    beta: Array = None
    others: PyTree = None
    words: Any = None
    path: Path = static(default=())
    raveled: Space | None = static(default=None)
    unroll: int = static(default=1)
    most_evaluations: int | None = static(default=None)
    most_turns: int | None = static(default=None)
    costly: bool = static(default=False)
    sequential: bool = static(default=False)
    rejects_infinite: bool = static(default=False)

    @property
    def _loops(self) -> Loops:
        return Loops(self.unroll, self.most_turns)

    def evaluate(self, positions: PyTree, *, gradient: bool = False) -> State:
        """The states at positions that have the chain axis last."""
        whole = self.whole(positions, self.others)
        given = Space.of_chains(whole)
        whole = given.ravel(whole) if self.form.packed else whole
        map_chains = map_chains_sequentially if self.sequential else each_chain
        if not gradient:
            value = map_chains(self._of_one, whole, self.words)[0]
            return State(positions, self._mask_infinite(value))
        self.require_exact("A gradient proposal")
        program = self.density.program
        if "gradient" not in program.entries:
            raise TypeError("A proposal that takes gradients declares Traits(gradient=True).")
        value, slopes = map_chains(
            functools.partial(self.density.call, "gradient", self._loops), whole
        )
        # Any function of the position keeps a gradient proposal valid, but a NaN would bar the
        # point, and so truncate the target.
        slopes = jax.tree.map(lambda g: jnp.where(jnp.isfinite(g), g, 0), slopes)
        slope = given.unravel(slopes[0]) if self.form.packed else given.structure.unflatten(slopes)
        slope = pick(slope, self.path)
        slope = self.raveled.ravel(slope) if self.raveled else slope
        return State(positions, self._mask_infinite(value), slope)

    def _mask_infinite(self, value: Array) -> Array:
        if not self.rejects_infinite:
            return value
        return jnp.where(value == jnp.inf, jnp.nan, value)

    def tempered(self, value: Array) -> Array:
        """Times β, if the chains are tempered or annealed."""
        return value if self.beta is None else self.beta.astype(value.dtype) * value

    def _of_one(self, position: PyTree, words: Any) -> tuple[Array, Array]:
        keys = [as_key(words or FIXED_WORDS)] if self.form.noisy else []
        return self.density.call("value", self._loops, position, *keys)

    def natural_log_density(self, free: PyTree) -> Array:
        """Without the Jacobian, at one position."""
        return self._of_one(self.form.space.ravel(free) if self.form.packed else free, None)[1]

    def on_block(self, path: Path, positions: PyTree) -> Self:
        """The target of one block of `positions`, with the rest held fixed."""
        if not path:
            return self
        return self.replace(path=self.path + path, others=self.whole(positions, self.others))

    def whole(self, position: PyTree, others: PyTree) -> PyTree:
        return put(others, self.path, self.raveled.unravel(position) if self.raveled else position)

    def constrained_leaves(self, path: Path) -> list[bool]:
        flags = self.form.space.structure.unflatten(self.form.constrained)
        return jax.tree.leaves(pick(flags, path))

    def natural(self, free: PyTree, leading: int = 0) -> PyTree:
        return free if self.transform is None else self.transform.forward(free, leading)

    def require_exact(self, user: str) -> None:
        if self.form.noisy:
            raise ValueError(
                f"{user} needs the exact density, and would give a Noisy target the wrong law. "
                "Use RandomWalk, DifferentialEvolution, a discrete move or a proposal of your own."
            )

    def knows_change(self, proposal: Any, path: Path) -> bool:
        """Whether it can give the change that this proposal's edits make to that block."""
        return path == self.form.edited and proposal.change_name in self.changes

    def change(self, proposal: Any, positions: PyTree, *edit: Array) -> Array:
        natural = self.whole(positions, self.others)
        change = self.changes[proposal.change_name]
        return change.on_chains(each_chain(self.natural, natural), *edit)


log_densities = jax.jit(lambda target, positions: target.evaluate(positions).log_density)
