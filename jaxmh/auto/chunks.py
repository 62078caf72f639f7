"""The stage that draws, a chunk at a time. Where it is cut depends on no clock.

Draws stay on the devices that made them if those have room, and else go to the host.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.auto.devices import room_on_devices
from jaxmh.auto.preemption import uninterrupted
from jaxmh.auto.request import Request
from jaxmh.auto.state import SamplingState
from jaxmh.auto.thresholds import THRESHOLDS
from jaxmh.base.arrays import PyTree, namespace
from jaxmh.base.devices import fetch
from jaxmh.base.space import Space
from jaxmh.engine.advance import advance
from jaxmh.engine.backends.pool import empty_like
from jaxmh.engine.binding import keep_nothing
from jaxmh.engine.cost import MAX_STEPS, draws_in_a_chunk, only_edits, steps_in_a_chunk
from jaxmh.engine.faults import refuse_infinite
from jaxmh.engine.loop import note_form
from jaxmh.engine.result import Result, joined
from jaxmh.engine.supervisor import Supervisor


@functools.partial(jax.jit, static_argnums=1)
def _resized(draws: PyTree, length: int) -> PyTree:
    def pad(leaf: jax.Array) -> jax.Array:
        widths = [(0, 0), (0, max(length - leaf.shape[1], 0)), *[(0, 0)] * (leaf.ndim - 2)]
        return jnp.pad(leaf[:, :length], widths)

    return jax.tree.map(pad, draws)


@functools.partial(jax.jit, donate_argnums=0)
def _written(draws: PyTree, chunk: PyTree, first: int) -> PyTree:
    write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=first, axis=1)
    return jax.tree.map(write, draws, chunk)


def _with_room(state: SamplingState, request: Request) -> SamplingState:
    """With arrays that hold exactly the wanted draws; on devices, none until there are some."""
    result, counts, chains = state.result, state.counts, state.chains
    held = [leaf.shape[1] for leaf in jax.tree.leaves(result.draws)]
    if request.statistics is not None or held[:1] == [counts.wanted]:
        return state
    form = Space.of((request.recorded.example(), note_form(chains.kernel)))
    placement, sizes = chains.placement, (chains.num_chains, chains.kernel.group_size)
    if placement and sizes[0] * counts.wanted * form.nbytes <= room_on_devices(placement, *sizes):
        room = (None, None)
        if counts.have:
            room = _resized(placement.split(result.kept, sizes[1]), counts.wanted)
    else:
        room = form.structure.unflatten(empty_like(form, (chains.num_chains, counts.wanted)))
        if counts.have:
            old = fetch(state.kept(0, counts.have))
            jax.tree.map(lambda into, x: np.copyto(into[:, : counts.have], x), room, old)
    return state._replace(result=result.keeping(room))


def _thinned(kept: PyTree, every: int) -> PyTree:
    draws, notes = jax.tree.map(lambda x: x[:, every - 1 :: every], kept)
    if notes is None or every == 1:
        return draws, notes
    sums = kept[1].reshape(len(notes), -1, every, 3).sum(axis=2)
    return draws, np.stack([sums[..., 0], sums[..., 1] / every, notes[..., 2]], axis=-1)


def _draw(state: SamplingState, request: Request, thin: int, most: int) -> tuple[Result, int]:
    """Up to `most` more draws, `thin` steps apart, with all so far; and how many that was."""
    chains, counts, kept, record = state.chains, state.counts, state.result.kept, request.record
    # Equal chunks share one program on an accelerator.
    each = math.ceil(counts.wanted / math.ceil(counts.wanted / most))
    count, asked = min(each, counts.wanted - counts.have), math.gcd(thin, request.thin)
    if (statistics := state.result.statistics) is not None:
        return advance(chains, count, thin, record, statistics), count
    if kept[0] is None or namespace(kept) is not np:
        made = advance(chains, count, thin, record)
        if kept[0] is None:
            whole = made.kept if count == counts.wanted else _resized(made.kept, counts.wanted)
            return made.keeping(whole), count
        jax.block_until_ready(made.kept)  # a chunk that fails must not take the others with it
        with uninterrupted():  # the old arrays are used up, and Ctrl-C must find the new ones
            whole = _written(kept, made.kept, counts.have)
            vars(state.result).update(vars(state.result.keeping(whole)))
        return made.keeping(whole), count
    extra = max(thin // asked, 1)
    fitting = THRESHOLDS.unthinned // (extra * chains.num_chains * request.recorded.size)
    if chains.placement or not fitting or only_edits(chains.kernel, chains.target):
        extra = 1
    # Thinning further on the host is cheaper than compiling the loop again.
    count, own_thin = (min(count, fitting), asked) if extra > 1 else (count, thin)
    room = state.kept(counts.have, counts.have + count)
    in_place = extra == 1 and not chains.placement
    made = advance(chains, count * extra, own_thin, record, into=room if in_place else None)
    if not in_place:
        jax.tree.map(np.copyto, room, _thinned(fetch(made.kept), extra))
    return made.keeping(kept), count


def draw(state: SamplingState, request: Request, max_steps: int = MAX_STEPS) -> SamplingState:
    if state.counts.have >= state.counts.wanted:
        return state.then("judge")
    state = _with_room(state, request)
    result, counts, chains = state.result, state.counts, state.chains
    supervisor = chains.supervisor or Supervisor()
    longest = supervisor.reserve_steps(min(steps_in_a_chunk(chains), max_steps))
    if counts.thin <= longest and counts.steps % counts.thin == 0:
        kept = request.recorded if request.statistics is None else Space.of(None)
        most = min(draws_in_a_chunk(chains, counts.thin, kept), longest // counts.thin)
        made, count = _draw(state, request, counts.thin, most)
        steps = count * counts.thin
    elif steps := min(longest, counts.thin - 1 - counts.steps % counts.thin):
        made = advance(chains, steps, 1, keep_nothing(chains.target))
        made = made.keeping(result.kept).replace(statistics=result.statistics)
    else:
        made, steps = _draw(state, request, 1, 1)
    whole = joined(result, made, steps / (counts.steps + steps))
    refuse_infinite(whole.faults.infinite, whole.chains)
    state = state._replace(result=whole).counting(steps=counts.steps + steps)
    return state.then("judge" if state.counts.have == counts.wanted else "draw")
