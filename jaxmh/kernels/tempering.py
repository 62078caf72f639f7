"""Parallel tempering with non-reversible swaps (Syed, Bouchard-Côté, Deligiannidis and Doucet)."""

import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.base.arguments import require_positive_fields
from jaxmh.base.arrays import Array, PyTree, is_traced, on_host, rows
from jaxmh.base.inputs import as_count, as_positive
from jaxmh.base.module import Module, static
from jaxmh.base.space import Space
from jaxmh.core.acceptance import Acceptance, Rule, decide, metropolis
from jaxmh.core.adapter import Setting
from jaxmh.core.kernel import Infos, Kernel, Tallies
from jaxmh.core.noise import Stream
from jaxmh.core.proposal import Proposal
from jaxmh.core.state import State
from jaxmh.core.tally import Tally
from jaxmh.core.target import Target
from jaxmh.kernels.ladder import Ladder

_UNMARKED, _FROM_COLD, _FROM_HOT = 0, 1, 2


class Replicas(Module):
    """One chain's states at every temperature, coldest first.

    Attributes:
        heading: for each replica, which end of the ladder it last touched since the cold one.
        odd: whether the next swaps are those of the odd pairs.
    """

    states: State
    heading: Array
    odd: Array


def _level(tree: PyTree, index: int) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def require_heatable(kernel: Kernel) -> None:
    for proposal in kernel.proposals:
        if not proposal.traits.follows_temperature:
            raise ValueError(
                f"{type(proposal).__name__} is exact at β = 1 only, so it cannot be tempered or "
                "annealed. A Gibbs draw needs a keyword `beta`, and Gibbs(draw, takes_beta=True)."
            )


def heated(kernel: Kernel, beta: Array, log_steps: list[Array] | None = None) -> Kernel:
    """With the scale of each move suited to π^β, and multiplied by exp(its `log_steps`)."""
    factors = [beta**-proposal.traits.heat_exponent for proposal in kernel.proposals]
    if log_steps is not None:
        factors = [
            x * jnp.exp(steps.squeeze()) for x, steps in zip(factors, log_steps, strict=True)
        ]
    return kernel.with_proposals(
        p.scaled(x) for p, x in zip(kernel.proposals, factors, strict=True)
    )


class ParallelTempering(Kernel):
    """Each chain runs `kernel` on π^β for a ladder of β, and swaps neighbours after every step.

    Draws are those of β = 1. `warmup` keeps the ladder's ends, moves the rungs between until all
    swap equally often, and tunes the steps on each.

    Args:
        betas: the ladder, falling from 1. By default it is geometric, down to `hottest`.
        hottest: the least β. The default makes a normal mode 100 times wider. Rungs where a heavy
            tail makes π^β improper are wasted.
        num_temperatures: by default from 6 to 64, growing as the root of the dimension.
        acceptance: the rule for swaps.
    """

    betas: Array
    log_steps: Any  # for each move, (levels, 1 or coordinates): its scale gains exp(this) / √β
    hottest: Array
    acceptance: Rule
    levels: int | None = static()

    outermost = True

    def __init__(
        self,
        kernel: Kernel | Proposal,
        betas: Any = None,
        *,
        hottest: float = 1e-4,
        num_temperatures: int | None = None,
        acceptance: Acceptance = metropolis,
    ) -> None:
        super().__init__(kernel)
        require_heatable(self)
        levels = (
            None if num_temperatures is None else as_count(num_temperatures, "num_temperatures", 2)
        )
        if betas is not None:
            betas = as_positive(list(betas) if isinstance(betas, tuple) else betas, "betas")
            if np.ndim(betas) != 1 or len(betas) < 2 or levels not in (None, len(betas)):
                raise ValueError(
                    "betas needs two or more values, and sets num_temperatures itself."
                )
            if not is_traced(betas) and (betas[0] != 1 or (np.diff(betas) >= 0).any()):
                raise ValueError(f"betas must start at 1 and fall, but got {betas}.")
            levels = len(betas)
        least = as_positive(hottest, "hottest")
        if not is_traced(least) and least >= 1:
            raise ValueError(f"hottest is the least β, below 1, but got {hottest}.")
        rule = Rule.of(acceptance)
        self._assign(betas=betas, log_steps=None, hottest=least, acceptance=rule, levels=levels)

    @property
    def kernel(self) -> Kernel:
        return self.members[0]

    @property
    def copies(self) -> int:  # type: ignore[override]
        return len(self.betas)

    @property
    def rules(self) -> list[Rule]:
        return [*super().rules, self.acceptance]

    def _require_valid_ladder(self) -> None:
        """Check the fields that `replace` may have changed. Tuned levels may coincide."""
        require_positive_fields(self, "betas", "hottest")
        if on_host(self.hottest) and np.asarray(self.hottest) >= 1:
            raise ValueError(f"hottest must be below 1, but got {self.hottest}.")
        if self.betas is not None and on_host(self.betas) and np.asarray(self.betas)[0] != 1:
            raise ValueError(f"betas must start at 1, but got {self.betas}.")

    def bind(self, space: Space) -> tuple[Self, Space]:
        self._require_valid_ladder()
        kernel, space = self.kernel.bind(space)
        # A normal target rejects a total of about 0.37 √size swaps for each factor e in β.
        real = all(dtype.kind == "f" for dtype in space.dtypes)
        levels = self.levels or min(64, max(6, math.ceil((5 if real else 1.5) * space.size**0.5)))
        betas, log_steps = self.betas, self.log_steps
        if betas is None:
            betas = self.hottest ** np.linspace(0, 1, levels, dtype=self.hottest.dtype)
        if log_steps is None:
            log_steps = [np.zeros((levels, 1), betas.dtype) for _ in kernel.moves]
        bound = self.replace(members=(kernel,), acceptance=self.acceptance.captured())
        return bound.replace(betas=betas, log_steps=log_steps, levels=levels), space

    def initial_extra(self, stream: Stream, space: Space) -> PyTree:
        return self.kernel.initial_extra(stream, space)

    def initial_state(self, positions: PyTree, target: Target, extra: PyTree) -> State:
        if isinstance(extra, Replicas):
            anew = jax.vmap(self.kernel.initial_state, (0, None, 0))
            states = anew(extra.states.position, target, extra.states.extra)
            return State(positions, states.log_density[0], extra=extra.replace(states=states))
        cold = self.kernel.initial_state(positions, target, extra)
        states = jax.tree.map(lambda x: jnp.broadcast_to(x, (self.copies, *x.shape)), cold)
        heading = jnp.zeros_like(states.log_density, np.int32).at[0].set(_FROM_COLD)
        return State(positions, cold.log_density, extra=Replicas(states, heading, heading[0] < 0))

    def map_inner(self, change: Callable[[Kernel], Kernel]) -> Kernel:
        kernel, zeros = change(self.kernel), np.zeros((self.copies, 1), self.betas.dtype)
        added = [zeros] * (len(kernel.moves) - len(self.moves))
        return self.replace(members=(kernel,), log_steps=[*self.log_steps, *added])

    def adapter(self, settings: list[Setting]) -> Ladder:
        return Ladder.start(self, settings)

    def describe(self) -> str:
        return f"Parallel tempering at {self.copies} temperatures: {super().describe()}"

    def views(self, state: State, target: Target) -> list[State]:
        """Of the hottest replica, where the modes have merged and leave their correlations."""
        views = self.kernel.views(_level(state.extra.states, -1), target)
        tempered = target.replace(beta=self.betas[-1]).tempered
        return [view.replace(gradient=jax.tree.map(tempered, view.gradient)) for view in views]

    def noise(self, stream: Stream, space: Space) -> PyTree:
        def of_level(level: Array, beta: Array, log_steps: Array) -> PyTree:
            return heated(self.kernel, beta, log_steps).noise(stream.fork(level), space)

        levels = np.arange(1, self.copies + 1, dtype=np.uint32)
        own = jax.vmap(of_level)(levels, self.betas, self.log_steps)
        return own, stream.log_uniform(self.copies - 1)

    def step(self, noise: PyTree, state: State, target: Target) -> tuple[State, Infos]:
        def step_level(noise: PyTree, state: State, beta: Array, log_steps: Array) -> Any:
            return heated(self.kernel, beta, log_steps).step(
                noise, state, target.replace(beta=beta)
            )

        (own_noise, thresholds), replicas = noise, state.extra
        states, infos = jax.vmap(step_level)(own_noise, replicas.states, self.betas, self.log_steps)

        gaps = (self.betas[:-1] - self.betas[1:]).astype(states.log_density.dtype)[:, None]
        tried = (np.arange(self.copies - 1) % 2 == 1)[:, None] == replicas.odd[None]
        log_u = gaps * (states.log_density[1:] - states.log_density[:-1])
        swaps = decide(log_u, jnp.where(tried, thresholds[: len(tried)], jnp.inf), self.acceptance)
        # Barriers and gathers, because XLA does not vectorise a kernel with a roll or a pad in it.
        swaps, infos, states = jax.lax.optimization_barrier((swaps, infos, states))
        level = np.arange(self.copies)
        colder, hotter = np.maximum(level - 1, 0), np.minimum(level + 1, self.copies - 1)
        coldest, hottest = (level == colder)[:, None], (level == hotter)[:, None]
        up = rows(swaps.accepted, hotter - 1) & ~hottest
        down = rows(swaps.accepted, colder) & ~coldest

        def exchange(leaf: Array) -> Array:
            shape = (self.copies, *[1] * (leaf.ndim - 2), -1)
            own_or_colder = jnp.where(down.reshape(shape), rows(leaf, colder), leaf)
            return jnp.where(up.reshape(shape), rows(leaf, hotter), own_or_colder)

        states, heading = jax.tree.map(exchange, (states, replicas.heading))
        swaps = swaps.replace(
            nan=swaps.nan & tried, tried=tried, round_trip=heading[0] == _FROM_HOT
        )
        heading = jnp.where(hottest & (heading != _UNMARKED), _FROM_HOT, heading)
        replicas = Replicas(states, jnp.where(coldest, _FROM_COLD, heading), ~replicas.odd)
        cold = _level(states, 0)
        return State(cold.position, cold.log_density, extra=replicas), (*infos, swaps)

    def blank_tallies(self, zeros: Array) -> Tallies:
        levels = zeros[None].repeat(self.copies, axis=0)
        swaps = Tally(levels[1:], levels[1:], tried=levels[1:], round_trips=zeros)
        return (*self.kernel.blank_tallies(levels), swaps)

    def of_the_chain(self, reports: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
        return _level(reports[:-1], 0)
