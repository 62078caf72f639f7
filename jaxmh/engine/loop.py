"""The one sampling loop. Back ends decide which chains and how many draws each call covers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmh.base.arrays import Array, PyTree, chains_first, chains_last, each_chain, namespace
from jaxmh.base.module import Module, static
from jaxmh.base.space import Space
from jaxmh.capture.function import Captured
from jaxmh.core.kernel import Infos, Kernel, Tallies
from jaxmh.core.noise import Stream, add_steps
from jaxmh.core.state import State
from jaxmh.core.tally import Tally
from jaxmh.core.target import Target
from jaxmh.engine.chains import Chains


@dataclasses.dataclass(frozen=True)
class Plan:
    """How the loop is cut up.

    Attributes:
        thin: steps in a draw.
        width: chains in a tile.
        segment: draws buffered before they are transposed into the result.
        noise_steps: steps whose noise is drawn at once.
        unroll: steps in one iteration of the innermost loop.
        fixed_trips: compile every loop with a known length. A GPU otherwise waits for the host
            at each iteration; a CPU does better with one program for every length.
        fused_sums: on threads, add up a density's terms as they are made, not by XLA's tree.
        costly: as in `Target`, and so is `sequential`.
    """

    thin: int
    width: int
    segment: int
    noise_steps: int
    unroll: int = 1
    fixed_trips: bool = False
    fused_sums: bool = False
    costly: bool = False
    sequential: bool = False


def recorded(record: Captured, state: State) -> PyTree:
    fields = state.position, state.log_density, state.gradient, state.rounding, state.extra
    taken = zip(fields, record.arguments.example()[0], strict=False)
    return each_chain(record, *(None if form is None else field for field, form in taken))


def note_form(kernel: Kernel) -> Any:
    """Of the `Result.transitions` of one draw. Only beside a trajectory do they cost nothing."""
    trajectories = any(proposal.traits.trajectory for proposal in kernel.proposals)
    return jax.ShapeDtypeStruct((3,), np.float32) if trajectories else None


class Job(Module):
    """What stays the same throughout a run. A `silent` one records nothing.

    Buffers and draws are pairs: what is recorded, and the notes on the steps that led there.
    """

    target: Target
    kernel: Kernel
    record: Captured | None
    seed: Array
    silent: bool = static(default=False)

    def _paired(self, positions: Space) -> Space:
        if self.silent:
            return Space.of((None, None))
        kept = positions if self.record is None else self.record.result
        return Space.of((kept.example(), note_form(self.kernel)))

    @property
    def buffered(self) -> Space:
        """The form of what the loop writes for one chain."""
        return self._paired(self.target.form.held)

    @property
    def drawn(self) -> Space:
        return self._paired(self.target.form.natural)

    def recorded(self, state: State) -> PyTree:
        """By default the position, as the loop holds it."""
        if self.silent or self.record is None:
            return None if self.silent else state.position
        return recorded(self.record, state)

    def blank_notes(self, state: State) -> Array:
        if self.silent or not (form := note_form(self.kernel)):
            return None
        zeros = jnp.zeros_like(state.log_density, form.dtype)
        return jnp.broadcast_to(zeros[None], form.shape + zeros.shape)

    def noise(self, step: Array, numbers: Array, space: Space) -> PyTree:
        return self.kernel.noise(Stream(self.seed, step, numbers, self.target.form.noisy), space)

    def stepped(self, noise: PyTree, tile: "Tile", notes: Array, thin: Any) -> "_Noted":
        """After one more of a draw's `thin` steps."""
        state, infos = self.kernel.step(noise, tile.state, self.target)
        tallies = tuple(map(Tally.add, tile.tallies, infos))
        return Tile(state, tallies), self._noted(notes, state, infos, thin)

    def _noted(self, notes: Array, state: State, infos: Infos, thin: Any) -> Array:
        if notes is None:
            return None
        infos = self.kernel.of_the_chain(infos)
        own = [info for info in infos if info.energy_error is not None]
        divergent = sum(info.divergent.astype(notes.dtype) for info in own)
        tried = sum(1.0 if x.tried is None else x.tried.astype(notes.dtype) for x in infos)
        share = sum(info.accepted.astype(notes.dtype) for info in infos) / (thin * tried)
        energy = -state.log_density if own[-1].energy is None else own[-1].energy
        return jnp.stack([notes[0] + divergent, notes[1] + share, energy.astype(notes.dtype)])

    def as_draws(self, buffers: PyTree) -> PyTree:
        """Buffers shaped (chains, draws, ...) in the form that the user asked for."""
        if self.record is not None:
            return buffers
        (held, notes), form = buffers, self.target.form
        return self.target.natural(form.space.unravel_last(held) if form.packed else held, 2), notes

    def as_values(self, buffers: PyTree) -> PyTree:
        """The same for buffers shaped (draws, ..., chains), without the notes."""
        held, target = buffers[0], self.target
        if self.record is not None:
            return held
        free = jax.vmap(target.form.space.unravel)(held) if target.form.packed else held
        return jax.vmap(lambda x: each_chain(target.natural, x))(free)


class Tile(Module):
    """Some chains in the loop's layout: the chain axis last, and packed where that is possible."""

    state: State
    tallies: Tallies

    @property
    def num_chains(self) -> int:
        return len(self.state.log_density)


_Noted = tuple[Tile, Array]


def enter(chains: Chains, record: Captured | None) -> tuple[Job, Tile]:
    """Put chains in the loop's layout. One flat array costs fewer kernels than many leaves."""
    xp, form = namespace(chains.states.log_density), chains.target.form
    state = chains_last((chains if xp is np else chains.ready_to_loop()).states)
    state = state.raveled() if form.packed and not form.space.is_flat else state
    tallies = chains.kernel.blank_tallies(xp.zeros_like(state.log_density, np.int32))
    return Job(chains.target, chains.kernel, record, chains.seed), Tile(state, tallies)


def leave(job: Job, tile: Tile) -> State:
    form, state = job.target.form, tile.state
    return chains_first(
        state.unraveled(form.space) if form.packed and not form.space.is_flat else state
    )


def mean_acceptance(kernel: Kernel, tile: Tile, steps: int) -> float:
    totals = [tally.totals(steps, np.dtype(float)) for tally in kernel.of_the_chain(tile.tallies)]
    accepted, tried = np.sum(totals, axis=(0, 2))
    return float(accepted / tried)


def _count_up[Carry](
    count: Any, body: Callable[[Any, Carry], Carry], carry: Carry, unroll: int = 1
) -> Carry:
    """A `lax.scan` if the count is fixed, else a while loop. Unsigned indices need no wrapping."""
    if not isinstance(count, int):
        return lax.fori_loop(np.uint32(0), count, body, carry)
    if count == 1:
        return body(np.uint32(0), carry)

    def advance(both: tuple[Array, Carry], _: None) -> tuple[tuple[Array, Carry], None]:
        return (both[0] + 1, body(*both)), None

    return lax.scan(advance, (np.uint32(0), carry), length=count, unroll=unroll)[0][1]


def in_blocks[Carry](
    count: Any, size: int, plan: Plan, body: Callable[[Any, Any, Carry], Carry], carry: Carry
) -> Carry:
    """Cover `count` items with calls of `body(first, length, carry)`, `size` at a time.

    The one short block comes first, so a body may write a full block: the next overwrites the rest.
    """
    if isinstance(count, int) and (plan.fixed_trips or count % size == 0):
        short = count % size
        carry = body(np.uint32(0), short, carry) if short else carry
        if count < size:
            return carry
        return _count_up(count // size, lambda i, c: body(short + i * size, size, c), carry)
    count = jnp.asarray(count, np.uint32)
    blocks = lax.div(count + (size - 1), np.uint32(size))
    missing = blocks * size - count

    def block(index: Array, carry: Carry) -> Carry:
        first = jnp.maximum(index * size, missing) - missing
        return body(first, (index + 1) * size - missing - first, carry)

    return _count_up(blocks, block, carry)


def _entry(block: PyTree, index: Array) -> PyTree:
    return jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, index, keepdims=False), block)


def run_segment(
    job: Job, tile: Tile, buffers: PyTree, step: Array, numbers: Array, count: Any, plan: Plan
) -> tuple[Tile, PyTree]:
    """Make `count` draws after step number `step`, into buffers shaped (draws, ..., chains).

    `numbers` says which chains these are, for their noise.
    """
    job = job.replace(target=job.target.replace(costly=plan.costly, sequential=plan.sequential))
    space, resting = Space.of_chains(tile.state.position), lambda state: state
    if not job.kernel.members:
        proposal = job.kernel.proposals[0]
        resting = functools.partial(proposal.resting, like=tile.state, target=job.target)
        tile = tile.replace(state=proposal.working(tile.state))

    def noise_block(first: Array, length: int) -> PyTree:
        def noise(offset: Array) -> PyTree:
            return job.noise(add_steps(step, offset), numbers, space)

        # The barrier stops XLA from repeating the hash in every kernel that reads its result.
        return lax.optimization_barrier(
            jax.vmap(noise)(first + jnp.arange(length, dtype=np.uint32))
        )

    def take_steps(noise: PyTree, first: Any, length: Any, both: _Noted) -> _Noted:
        def take_step(index: Array, both: _Noted) -> _Noted:
            return job.stepped(_entry(noise, first + index), *both, plan.thin)

        return _count_up(length, take_step, both, plan.unroll)

    def draw_block(first: Array, length: Any, carry: tuple[Tile, PyTree]) -> tuple[Tile, PyTree]:
        """Several draws on one block of noise, or one draw on several."""
        whole_draws = plan.noise_steps >= plan.thin
        noise = noise_block(first * plan.thin, plan.noise_steps) if whole_draws else None

        def part_of_draw(offset: Array, steps: Any, both: _Noted) -> _Noted:
            noise = noise_block(first * plan.thin + offset, plan.noise_steps)
            return take_steps(noise, 0, steps, both)

        def draws(index: Any, count: int, carry: tuple[Tile, PyTree]) -> tuple[Tile, PyTree]:
            """`count` draws from number `index` of the block, written at once."""
            (tile, buffers), values = carry, []
            for offset in range(count):
                both = tile, job.blank_notes(tile.state)
                if whole_draws:
                    tile, notes = take_steps(noise, (index + offset) * plan.thin, plan.thin, both)
                else:
                    tile, notes = in_blocks(plan.thin, plan.noise_steps, plan, part_of_draw, both)
                values.append((job.recorded(resting(tile.state)), notes))

            def write(buffer: Array, *rows: Array) -> Array:
                return lax.dynamic_update_slice_in_dim(buffer, jnp.stack(rows), first + index, 0)

            return tile, jax.tree.map(write, buffers, *values)

        if plan.thin == 1 and plan.unroll > 1:
            return in_blocks(length, plan.unroll, plan, draws, carry)
        return _count_up(length, lambda index, carry: draws(index, 1, carry), carry)

    draws_per_block = max(1, plan.noise_steps // plan.thin)
    tile, buffers = in_blocks(count, draws_per_block, plan, draw_block, (tile, buffers))
    return tile.replace(state=resting(tile.state)), buffers
