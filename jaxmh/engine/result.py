"""What a run gives back."""

import dataclasses
from typing import Any, Self

import jax
import numpy as np

from jaxmh.base.arrays import (
    Array,
    PyTree,
    chains_last,
    default_float,
    is_traced,
    namespace,
    precise,
)
from jaxmh.base.devices import Placement, fetch
from jaxmh.base.module import Module, static
from jaxmh.base.space import Space
from jaxmh.base.xla import without_debugging
from jaxmh.core.noise import add_steps
from jaxmh.core.state import NO_MEMO, Memo
from jaxmh.core.target import Target
from jaxmh.diagnostics.diagnosis import OfDraws, OfStatistics
from jaxmh.diagnostics.running import Statistics, require_single_run
from jaxmh.diagnostics.verdict import Diagnosis
from jaxmh.engine.backends.backend import Choice
from jaxmh.engine.chains import Chains
from jaxmh.engine.faults import Faults, find_faults
from jaxmh.engine.loop import Job, Tile, leave
from jaxmh.interop import arviz


class Result(Module):
    """Rates and counts have the chain axis first.

    Attributes:
        draws: what was recorded, with leaves shaped (chains, draws, ...).
        statistics: if they were asked for, the running `Statistics`; `draws` is then None.
        chains: the chains after the last draw; run them again to go on.
        faults: counts and flags for each chain.
        accept_rate: the share of accepted moves.
        move_accept_rates: the same for each move of a combined kernel, in the order written.
        swap_rates: under tempering, the share of accepted swaps for each pair of levels.
        round_trips: under tempering, how often a replica went from cold to hottest and back.
        transitions: if the kernel follows trajectories, three numbers for each draw: how many of
            them diverged, the share of moves that were accepted, and the energy.
        recorded: whether `record=` chose what is kept.
        thin: steps between draws.
    """

    draws: PyTree
    chains: Chains
    faults: Faults
    accept_rate: Array
    move_accept_rates: Array
    swap_rates: Array
    round_trips: Array
    statistics: Statistics | None
    transitions: Array = dataclasses.field(default=None, kw_only=True)
    recorded: bool = static(default=False, kw_only=True)
    thin: int = static(default=1, kw_only=True)
    choice: Memo = static(default=NO_MEMO, kw_only=True, repr=False)

    @property
    def backend(self) -> Choice | None:
        """The `name` of the back end that made the draws, and the `reason`. None if loaded."""
        return self.choice.contents

    @property
    def kept(self) -> tuple[PyTree, Array]:
        """All that has an axis of draws."""
        return self.draws, self.transitions

    def keeping(self, kept: tuple[PyTree, Array]) -> Self:
        return self.replace(draws=kept[0], transitions=kept[1])

    def _require_single_concrete_run(self, operation: str) -> None:
        """A batch axis would be read as the axis of chains, and the chains as draws."""
        if is_traced(self.accept_rate):
            raise TypeError(
                f"{operation} runs on the host: return the result from jax.jit or jax.vmap first. "
                "Inside them, use jaxmh.rhat, jaxmh.ess and jaxmh.mcse of result.draws."
            )
        require_single_run(np.shape(self.accept_rate)[:-1], "result", operation)

    def diagnosis(
        self, superchains: int | None = None, may_be_constant: Array = False
    ) -> Diagnosis:
        """As `diagnose`, but aware of the constraints: which entries are angles, and which fixed.

        Args:
            superchains: as in `rhat`.
            may_be_constant: a flag, or one for each entry, that allows it to be constant.

        Returns:
            The statistics and the verdict, as from `diagnose`.

        Raises:
            ValueError: if the result is a batch from `jax.vmap`, or kept nothing.
            TypeError: if the result is traced.

        Example:
            For run `i` of a batch: `jax.tree.map(lambda x: x[i], result).diagnosis().rhat`.
        """
        self._require_single_concrete_run("diagnosis()")
        target = self.chains.target
        if not self.recorded:
            may_be_constant = may_be_constant | fixed_entries(target) | _unused_entries(self.chains)
        if self.statistics is not None:
            return OfStatistics(self.statistics, may_be_constant, self.accept_rate, self.thin)
        turns = None if self.recorded else target.turns
        return OfDraws(self.draws, superchains, may_be_constant, turns)

    @without_debugging
    def summary(self) -> None:
        """Print each parameter's moments, quantiles, ESS and R-hat, and a verdict."""
        self._require_single_concrete_run("summary()")
        print(self.diagnosis())

    @without_debugging
    def to_arviz(self, *, coords: Any = None, dims: Any = None) -> Any:
        """The draws as the `posterior` of a `DataTree`, or before ArviZ 1 an `InferenceData`.

        `sample_stats` has `diverging` and `acceptance_rate` for each draw, `lp` and `energy` where
        they are known, and each chain's `nan_count` and `divergent_count`.

        Args:
            coords: labels along a dimension, such as `{"school": ["A", "B"]}`.
            dims: the dimensions of a variable, such as `{"theta": ["school"]}`.

        Raises:
            ValueError: if the result is a batch from `jax.vmap`, or has no draws.
            TypeError: if the result is traced.

        Example:
            `arviz.summary(result.to_arviz())`
        """
        self._require_single_concrete_run("to_arviz()")
        target, known = self.chains.target, {}
        positions = Space.of(self.draws).structure == self.chains.space.structure
        if positions and not self.recorded and target.default_record is None:
            known = arviz.log_densities(target, self.draws)
        return self._exported(known, {}, coords, dims or {})

    def _exported(self, known: dict[str, Array], groups: Any, coords: Any, dims: Any) -> Any:
        """With what is `known` of each draw, and more `groups` of variables."""
        draws, transitions, rate = fetch((*self.kept, self.accept_rate))
        single = self.thin == 1 and len(self.chains.kernel.moves) == 1
        of_draws = arviz.of_each_draw(draws, transitions, rate, single, fetch(known))
        counts = {name: vars(self.faults)[name] for name in ("nan_count", "divergent_count")}
        return arviz.to_arviz(draws, of_draws, counts, groups, coords, dims)


def fixed_entries(target: Target) -> Array:
    """Those of a natural position that its constraints leave no freedom, as above a diagonal."""
    if target.transform is None:
        return False
    space = target.form.space
    free = space.unravel_last(np.random.default_rng(0).standard_normal((4, space.size)))
    natural = chains_last(fetch(target.transform).forward(free, 1))
    constrained = target.form.natural.per_entry(target.form.constrained)
    return constrained & (np.ptp(target.form.natural.ravel(natural).astype(float), axis=1) == 0)


_used = jax.jit(lambda used, positions: jax.vmap(used)(positions))


def _unused_entries(chains: Chains) -> Array:
    """The padding that no chain is using."""
    if chains.target.used is None:
        return False
    flags = fetch(_used(chains.target.used, chains.positions))
    return ~np.concatenate([x.any(axis=0).ravel() for x in jax.tree.leaves(flags)])


def make_result(
    chains: Chains,
    job: Job,
    before: Tile,
    after: Tile,
    steps: int,
    placement: Placement | None,
) -> Result:
    """Its chains are bare, so that no program has to copy the user's data."""
    tallies, dtype = after.tallies, default_float()
    xp, own = namespace(after.state.log_density), job.kernel.of_the_chain(tallies)
    totals = zip(*(tally.totals(steps, dtype) for tally in own), strict=True)
    accepted, tried = (xp.concatenate([x[:, None] for x in counts], axis=1) for counts in totals)
    swap_rates = None
    if (round_trips := tallies[-1].round_trips) is not None:
        swapped, offered = tallies[-1].totals(steps, dtype)
        swap_rates = (swapped / xp.maximum(offered, 1)).T
    rate, rates = accepted.sum(axis=-1) / tried.sum(axis=-1), accepted / xp.maximum(tried, 1)
    faults = find_faults(job, before.state, after.state, own, placement)
    moved = chains.bare().replace(states=leave(job, after), step=add_steps(chains.step, steps))
    return Result(None, moved, faults, rate, rates, swap_rates, round_trips, None)


def joined(first: Result, second: Result, share: float) -> Result:
    """Two consecutive runs as one, with the second's chains, draws and statistics.

    `share` of the steps were the second's. Rates and counts are put on the host, in 64 bits.
    """
    kept = {
        name: getattr(second, name) for name in ("chains", "draws", "transitions", "statistics")
    }
    second = fetch(second.replace(**dict.fromkeys(kept))).replace(**kept)

    def mean(name: str) -> Array:
        a, b = getattr(first, name), getattr(second, name)
        return None if b is None else b if a is None else a + share * (precise(b) - a)

    def total(a: Array, b: Array) -> Array:
        return b if a is None else a + b.astype(np.int64)

    faults = second.faults.replace(
        nan_count=total(first.faults.nan_count, second.faults.nan_count),
        divergent_count=total(first.faults.divergent_count, second.faults.divergent_count),
    )
    return second.replace(
        faults=faults,
        round_trips=total(first.round_trips, second.round_trips),
        **{name: mean(name) for name in ("accept_rate", "move_accept_rates", "swap_rates")},
    )
