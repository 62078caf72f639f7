"""An exact draw from a conditional distribution."""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxmh.base.arguments import parse_flag
from jaxmh.base.arrays import PyTree, default_float, each_chain
from jaxmh.base.blocks import pick, put
from jaxmh.base.module import static
from jaxmh.base.space import Space
from jaxmh.base.threefry import Words
from jaxmh.capture.function import Function
from jaxmh.core.acceptance import Acceptance
from jaxmh.core.noise import Stream, as_key, example_key
from jaxmh.core.proposal import Proposal
from jaxmh.core.state import Info, State, moved_to
from jaxmh.core.target import Target
from jaxmh.core.traits import Traits


def _as_block(drawn: PyTree, block: Space) -> PyTree:
    found = Space.of(drawn)
    if block.with_dtypes(found.dtypes) != found or any(
        new.kind == "f" != old.kind for new, old in zip(found.dtypes, block.dtypes, strict=True)
    ):
        raise ValueError(
            f"The Gibbs draw must return its block, {block}, but returned {found}. Make the start "
            "and the draw agree in shape, and write a real start as 0.0, not 0."
        )
    return block.cast(drawn)


class Gibbs(Proposal):
    """Inside a `Block`: `draw(key, position)` returns the block's new value, drawn exactly from its
    conditional given the rest of the whole position. No rule applies: it is always accepted.

    Args:
        takes_beta: `draw` has a keyword `beta`, and draws from the conditional of π^β. Tempering
            and annealing need this.
    """

    draw: Any
    takes_beta: bool = static()

    def __init__(self, draw: Callable[..., Any], *, takes_beta: bool = False) -> None:
        self._assign(draw=Function(draw, "draw"), takes_beta=parse_flag(takes_beta, "takes_beta"))

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        return Traits(conditional=True, follows_temperature=self.takes_beta)

    def _keywords(self, beta: Any) -> dict[str, Any]:
        return {"beta": beta.astype(default_float())} if self.takes_beta else {}

    def with_position(self, whole: Space) -> Self:
        beta = self._keywords(np.ones(()))
        return self.replace(draw=self.draw.captured(example_key(), whole.example(), **beta))

    def for_another_target(self) -> Self:
        raise ValueError(
            "A Gibbs draw is exact for one target only. Call with_target(log_density, kernel) with "
            "the new draws, or with chains.kernel if their conditionals have not changed."
        )

    def noise(self, stream: Stream, space: Space) -> Words:
        return stream.words()

    def update(
        self, noise: PyTree, state: State, target: Target, acceptance: Acceptance
    ) -> tuple[State, Info]:
        target.require_exact("A Gibbs draw")
        (threshold, words), beta = noise, np.ones(()) if target.beta is None else target.beta

        def redraw(words: Words, position: PyTree, others: PyTree) -> PyTree:
            free = target.whole(position, others)
            if target.beta is not None and any(target.constrained_leaves(target.path)):
                raise ValueError(
                    "Tempering heats the density of the unconstrained space, which a Gibbs draw "
                    "in the natural one would not follow. Leave its block out of constraints=."
                )
            natural = target.natural(free)
            drawn = self.draw(as_key(words), natural, **self._keywords(beta))
            drawn = _as_block(drawn, Space.of(pick(natural, target.path)))
            if target.transform is None:
                return drawn
            moved = target.transform.inverse(put(natural, target.path, drawn), beside=free)
            return pick(moved, target.path)

        candidate = target.evaluate(each_chain(redraw, words, state.position, target.others))
        # A draw that rounds to a point outside the support is dropped and counted.
        possible = candidate.log_density > -jnp.inf
        info = Info(
            possible & (threshold < jnp.inf), possible.astype(state.log_density.dtype), ~possible
        )
        return moved_to(candidate, state, info.accepted), info
