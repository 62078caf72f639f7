"""`warmup`: tune a kernel on all its chains together.

In a trace or on devices it is a single program. On threads and under `sample`, its loop is Python's
and its estimators are NumPy's, in float64, so that tuning compiles next to nothing of its own.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec

from jaxmh.base.arguments import parse_optional_flag
from jaxmh.base.arrays import Array, host_view, inside_trace, namespace, precise
from jaxmh.base.devices import Placement, fetch, pooled, vary, varying_axes
from jaxmh.base.inputs import as_count
from jaxmh.base.module import is_shipped
from jaxmh.base.space import Space
from jaxmh.base.xla import without_debugging
from jaxmh.capture.function import with_origins
from jaxmh.core.adapter import Adapter, Round, Setting, Window
from jaxmh.core.kernel import MH, Kernel, Tallies
from jaxmh.core.noise import add_steps
from jaxmh.core.state import State
from jaxmh.core.step_size import best_rate
from jaxmh.core.tally import Tally
from jaxmh.engine.advance import require_countable
from jaxmh.engine.backends.backend import Backend
from jaxmh.engine.backends.choice import choose_backend
from jaxmh.engine.backends.fused import Fused
from jaxmh.engine.backends.threads import Threads
from jaxmh.engine.backends.xla import Xla
from jaxmh.engine.chains import Chains, placed, require_chains
from jaxmh.engine.cost import steps_in_a_chunk
from jaxmh.engine.faults import refuse_infinite
from jaxmh.engine.loop import Tile, enter, leave, mean_acceptance
from jaxmh.engine.supervisor import Supervisor
from jaxmh.tuning.restarts import Trail, leading, restarted
from jaxmh.tuning.schedule import (
    FIRST_LEAPFROGS,
    MOST_LEAPFROGS,
    Schedule,
    count_rounds,
    plan_windows,
)

DENSE_UP_TO = 64  # dimensions in which a dense metric is the default
_RANK, _LOW_RANK_UP_TO = 16, 2**14  # in more, the directions that a metric learns
_PROBE_RANGE = 12.0  # a probing round shrinks the step by up to exp(-12)
_STUCK = 4  # moves that a chain has missed in a row
_GOLDEN = 0.6180339887

_views = jax.jit(lambda kernel, state, target: kernel.views(state, target))


class _Progress(NamedTuple):
    tile: Tile
    adapters: list[Adapter | None]
    ladder: Any  # the kernel's own adapter
    trail: Trail | None
    idle: Array  # for each chain, the expected number of moves since its last one
    noise_rates: list[Array] | None  # on a noisy target, each move's acceptance at a step of zero


class _Warmup:
    """The fixed parts of one warm-up, and the steps that carry a `_Progress` through it."""

    def __init__(self, backend: Backend, chains: Chains, num_steps: int, dense: bool | None):
        self.chains, self.num_steps = chains, num_steps
        self.supervisor = chains.supervisor or Supervisor()
        self.job, tile = enter(chains, chains.record)
        self.xp, kernel = namespace(tile), chains.kernel
        reals = {dtype for dtype in chains.space.dtypes if dtype.kind == "f"}
        dtype = np.result_type(*reals or [tile.state.log_density.dtype])
        self.one = precise(self.xp.ones((), dtype))
        self.last = Window(self.xp.asarray(False), self.real(MOST_LEAPFROGS))

        blocks = zip(kernel.moves, kernel.blocks(tile.state.position), strict=True)
        self.settings = [self.setting(move, Space.of_chains(x).size, dense) for move, x in blocks]
        self.largest_dense = max(setting.size * setting.dense for setting in self.settings)
        self.rounds = count_rounds(num_steps, chains.num_chains, self.largest_dense)
        adapters = [p.adapter(x) for p, x in zip(kernel.proposals, self.settings, strict=True)]
        ladder, noise_rates = kernel.adapter(self.settings), None
        restarts = chains.num_chains > 1 and any(adapters) and not ladder
        trail = Trail.starting_at(tile.state, self.one) if restarts else None
        if chains.target.form.noisy:
            noise_rates = [self.one + 0 * self.real(t.accepted[..., 0]) for t in tile.tallies]
        idle = self.xp.zeros_like(tile.state.log_density, self.one.dtype)
        self.start = _Progress(tile, adapters, ladder, trail, idle, noise_rates)
        first = self.job.replace(kernel=self.kernel(self.start, self.one, self.last))
        self.loop = backend.loop(first, tile, 1, None)

    def real(self, value: Any) -> Array:
        return self.xp.asarray(value).astype(self.one.dtype)

    def setting(self, move: MH, size: int, dense: bool | None) -> Setting:
        traits, chains = move.proposal.traits, self.chains
        # The theory is for high dimension; this reaches the known rate of 0.44 in one.
        exponent = traits.jump_exponent / (1 + (not traits.gradient) / size)
        best, highest = map(self.real, best_rate(move.acceptance, exponent))
        tempered, rank = chains.kernel.copies > 1, 0
        if dense is None and DENSE_UP_TO < size <= _LOW_RANK_UP_TO and not tempered:
            rank = _RANK * (chains.num_chains >= 4)
        dense = size <= DENSE_UP_TO if dense is None else dense
        return Setting(size, chains.num_chains, 0 * self.one, best, highest, dense, tempered, rank)

    def when(
        self, flag: Array, change: Callable[[_Progress], _Progress], now: _Progress
    ) -> _Progress:
        if self.xp is not np:
            axes = varying_axes(now)
            return jax.lax.cond(flag, lambda now: vary(change(now), axes), lambda same: same, now)
        return change(now) if flag else now

    def views(self, kernel: Kernel, state: State) -> list[State]:
        evaluates = kernel.members and any(p.traits.gradient for p in kernel.proposals)
        if self.xp is np and evaluates:
            return fetch(_views(kernel, state, self.job.target))
        return kernel.views(state, self.job.target)

    def kernel(self, now: _Progress, multiplier: Array, window: Window) -> Kernel:
        def applied(given: Any, adapter: Adapter | None) -> Any:
            tuned = adapter.apply(given, window).scaled(multiplier) if adapter else given
            if not adapter or is_shipped(adapter):
                return tuned
            return jax.tree.map(lambda new, old: self.xp.asarray(new, old.dtype), tuned, given)

        kernel = self.chains.kernel
        tuned = list(map(applied, kernel.proposals, now.adapters))
        return (
            now.ladder.apply(kernel, tuned, multiplier)
            if now.ladder
            else kernel.with_proposals(tuned)
        )

    def rates(self, tally: Tally, steps: Array, weights: Array) -> tuple[Tally, Array]:
        """A move's counts as shares of its tries, and the number of tries."""
        tried = (tally.totals(steps, self.one.dtype)[1] * weights).sum()
        shares = weights / self.xp.maximum(tried, 1)
        return jax.tree.map(lambda counts: (self.real(counts) * shares).sum(), tally), tried

    def without_noise(
        self, tallies: Tallies, rates: list[Array], steps: Array, weights: Array, gauging: Array
    ) -> tuple[Tallies, list[Array]]:
        """Acceptances as shares of those that the noise of the estimates allows, and those."""
        scaled, updated = list(tallies), list(rates)
        for move, setting in enumerate(self.settings):
            if self.start.adapters[move] is None:
                continue
            counts = tallies[move].totals(steps, self.one.dtype)
            accepted, tried = ((count * weights).sum(axis=-1) for count in counts)
            seen = accepted / self.xp.maximum(tried, 1) / setting.highest_rate
            trust = self.real(gauging) * tried / (1.5 * tried + 30)
            updated[move] = (rates[move] + trust * (seen - rates[move])).clip(0.02, 1)
            scaled[move] = tallies[move].replace(accepted=counts[0] / updated[move][..., None])
        return tuple(scaled), updated

    def take_steps(self, kernel: Kernel, tile: Tile, step: Array, step_count: Array) -> Tile:
        job = self.job.replace(kernel=kernel)
        if self.xp is not np:
            return self.loop(job, tile, step, step_count)[0]
        max_length = steps_in_a_chunk(self.chains.replace(kernel=kernel)) if step_count > 1 else 1
        for offset, length in self.supervisor.split_steps(int(step_count), max_length):
            tile = fetch(self.loop(job, tile, add_steps(step, offset), length)[0])
        return tile

    def one_round(self, window: Window, number: Array, index: Array, now: _Progress) -> _Progress:
        """Round `number` of the warm-up, and `index` of its window."""
        xp, real = self.xp, self.real
        each, spare = divmod(self.num_steps, self.rounds)
        step = add_steps(self.chains.step, number * each + xp.minimum(number, spare))
        steps = each + (number < spare).astype(np.int32)
        # While some chains cannot move, every third round tries a far smaller step for them.
        probing = window.searching & (number % 3 == 2) & (now.idle > _STUCK).any()
        multiplier = xp.exp(-_PROBE_RANGE * real(probing) * (real(number) * _GOLDEN % 1) ** 2)
        if now.noise_rates:  # every fourth round hardly moves, to see what the noise alone rejects
            gauging = number % 4 == 0
            multiplier = xp.where(gauging, xp.exp(-_PROBE_RANGE * self.one), multiplier)
            probing |= gauging
        kernel = self.kernel(now, multiplier, window)
        tile = now.tile.replace(tallies=self.start.tile.tallies)
        tile = self.take_steps(kernel, tile, step, steps)

        def gain(tries: Array) -> Array:
            trust = xp.minimum(1, tries**0.5 / 6)
            decay = xp.where(window.searching, 1, 1 + real(index) * trust / 3)
            return real(~probing) * trust / decay

        weights = real(leading(tile.state.log_density, self.chains.space.size))
        tallies, ladder, idle, adapters = tile.tallies, now.ladder, now.idle, []
        if noise_rates := now.noise_rates:
            tallies, noise_rates = self.without_noise(tallies, noise_rates, steps, weights, gauging)
        if ladder:
            ladder = ladder.update(
                kernel, tile.state, tallies, steps, gain(real(steps) * len(weights))
            )
            tallies, weights = jax.tree.map(lambda x: x[-1], tallies[:-1]), xp.ones_like(weights)
        views = self.views(kernel, tile.state)
        for adapter, tally, view in zip(now.adapters, tallies, views, strict=True):
            if adapter:
                rates, tries = self.rates(tally, steps, weights)
                own_gain = gain(tries) * (0 if ladder else 1)  # which sets the step sizes itself
                adapter = adapter.update(Round(view, weights, rates, own_gain, window))
            adapters.append(adapter)
        if any(adapters):
            own = zip(kernel.of_the_chain(tile.tallies), adapters, strict=True)
            moved = functools.reduce(
                xp.minimum, [real(t.accepted) for t, adapter in own if adapter]
            )
            idle = xp.where(moved > 0, xp.where(probing, idle, 0), idle + moved.mean())
        trail = now.trail and now.trail.add(tile.state)
        return _Progress(tile, adapters, ladder, trail, idle, noise_rates)

    def end_window(self, window: Window, rounds: Array, now: _Progress) -> _Progress:
        adapters, kernel = [], self.chains.kernel
        for adapter, proposal, setting in zip(
            now.adapters, kernel.proposals, self.settings, strict=True
        ):
            looks, each = self.real(rounds), self.num_steps / self.rounds
            # A gradient is informative wherever it is taken; a random walk forgets only slowly.
            if not proposal.traits.gradient:
                looks = self.xp.minimum(looks, 1 + looks * (each / (3 * setting.size)))
            ended = window._replace(information=setting.num_chains * looks)
            adapters.append(adapter and adapter.end_window(ended))
        return now._replace(adapters=adapters, ladder=now.ladder and now.ladder.end_window(kernel))

    def acceptance(self, number: int, now: _Progress) -> float:
        each, spare = divmod(self.num_steps, self.rounds)
        return mean_acceptance(self.chains.kernel, now.tile, each + (number < spare))

    def restart(self, plan: Schedule, now: _Progress) -> _Progress:
        if now.trail is None:
            return now
        stuck = now.idle > _STUCK
        state = restarted(now.tile.state, now.trail, stuck, plan.restart, plan.final_restart)
        trail = Trail.starting_at(state, self.one)
        return now._replace(tile=now.tile.replace(state=state), trail=trail)

    def advance(self, schedule: Schedule, number: Any, now: _Progress) -> _Progress:
        """One round, and whatever follows it at the end of a window."""
        number = self.xp.asarray(number, np.int32)
        current = (schedule.first_round[1:] <= number).sum(dtype=np.int32)
        plan = Schedule(*(field[current] for field in schedule))
        window, index = (
            Window(plan.searching, self.real(plan.most_leapfrogs)),
            number - plan.first_round,
        )
        now, last = self.one_round(window, number, index, now), index + 1 == plan.rounds
        ending = functools.partial(self.end_window, window, plan.rounds)
        now = self.when(last & plan.reshape, ending, now)
        return self.when(last, functools.partial(self.restart, plan), now)


def _tune(
    backend: Backend,
    chains: Chains,
    num_steps: int,
    dense: bool | None,
    settled: bool,
    inspect: Callable[[Chains], None] | None = None,
) -> tuple[State, Kernel, Array]:
    run = _Warmup(backend, chains, num_steps, dense)
    schedule = plan_windows(run.rounds, chains.num_chains, run.largest_dense, settled)
    advance = functools.partial(run.advance, jax.tree.map(run.xp.asarray, schedule))

    def advance_on_host(number: int, now: _Progress) -> _Progress:
        now = advance(number, now)
        is_searching = number < schedule.first_round[schedule.searching.sum()]
        if inspect and not is_searching:
            kernel = run.kernel(now, run.one, run.last)
            inspect(chains.replace(states=leave(run.job, now.tile), kernel=kernel))
        return now

    window = run.last
    if run.xp is np:
        loop = run.rounds, num_steps, advance_on_host, run.start, run.acceptance
        now = run.supervisor.repeat(*loop, optional=True)
        if run.supervisor.is_late():
            # A half-tuned step size may be tiny, and no time remains for long trajectories.
            window = window._replace(most_evaluations=run.real(FIRST_LEAPFROGS))
    else:
        first = vary(run.start, varying_axes(run.start.tile))
        now = jax.lax.fori_loop(np.int32(0), np.int32(run.rounds), advance, first)
    kernel = run.kernel(now, run.one, window)
    return leave(run.job, now.tile), kernel, add_steps(chains.step, num_steps)


def _tune_pooled(backend: Xla, chains: Chains, **options: Any) -> tuple[State, Kernel, Array]:
    """The estimators mix chains, so XLA splits all of it but a kernel that it cannot see into."""
    placement, shared = Placement.of(chains.states), PartitionSpec()
    specs = (placement.spec if placement else shared, shared, shared)

    def whole(chains: Chains) -> tuple[State, Kernel, Array]:
        split = backend.placement if isinstance(backend, Fused) else None
        if split and split.mesh.explicit_axes:
            split = Placement(jax.sharding.get_abstract_mesh(), split.axes)
        return _tune(dataclasses.replace(backend, placement=split), chains, **options)

    return pooled(whole, chains, like=specs)


def _as_stepped(dense: bool | None, backend: Backend, chains: Chains) -> Chains:
    """With a kernel of the form that the loop takes."""
    run = _Warmup(backend, chains if inside_trace() else chains.fetched(), 1, dense)
    return chains.replace(kernel=run.kernel(run.start, run.one, run.last))


def start_compiling(chains: Chains, dense: bool | None) -> Chains:
    """Begin to compile, in the background, the CPU loop that `tune` will need for such chains.

    Returns them with a kernel of the form that the loop takes.
    """
    return _as_stepped(dense, Xla.of(chains) if chains.placement else Threads(), chains)


def tune(
    chains: Chains,
    num_steps: int,
    dense: bool | None,
    settled: bool = False,
    inspect: Callable[[Chains], None] | None = None,
) -> Chains:
    """`warmup` for checked arguments. A loop on the host leaves its results as NumPy arrays.

    That loop calls `inspect` after each round in which the chains should have reached the bulk.
    """
    require_countable(num_steps)
    backend = choose_backend(chains, chains.record, None, functools.partial(_as_stepped, dense))[0]
    if backend.on_host or chains.supervisor:
        with np.errstate(all="ignore"):
            states, kernel, step = _tune(
                backend, chains.fetched(), num_steps, dense, settled, inspect
            )
    else:
        options = {"num_steps": num_steps, "dense": dense, "settled": settled}
        states, kernel, step = backend.call(_tune_pooled, chains, **options)
    return chains.replace(states=states, kernel=with_origins(kernel, chains.kernel), step=step)


@without_debugging
def warmup(chains: Chains, num_steps: int = 500, *, dense: bool | None = None) -> Chains:
    """Take `num_steps` steps, keep no draws, and return chains whose kernel is tuned. Pure.

    Every proposal with a scale gets a step size; the built-in continuous ones also get a
    preconditioner, `HMC` a trajectory length, and `ParallelTempering` a ladder. Chains left in a
    region of negligible mass are restarted from others.

    Args:
        dense: learn correlations as well as scales. The default is to in up to 64 dimensions, and
            in more to learn the 16 that matter most, if the kernel takes gradients.
    """
    require_chains(chains)
    num_steps = as_count(num_steps, "num_steps", 0)
    dense = parse_optional_flag(dense, "dense")
    if num_steps == 0:
        return chains
    tuned = tune(chains, num_steps, dense)
    if not inside_trace():
        refuse_infinite(host_view(tuned.states.log_density) == np.inf, tuned)
    return placed(tuned.refreshed(), like=chains.states)
