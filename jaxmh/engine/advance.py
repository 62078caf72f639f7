"""Advance chains on whichever back end suits them, keeping draws or running statistics."""

import math
import zlib
from typing import Any

import jax
import numpy as np

from jaxmh.base.arrays import Array, PyTree, chains_first, is_traced, namespace
from jaxmh.base.devices import fetch, pooled
from jaxmh.base.space import Space
from jaxmh.capture.function import Captured
from jaxmh.core.noise import add_steps
from jaxmh.core.state import Memo
from jaxmh.diagnostics.batches import parts_of_a_run
from jaxmh.diagnostics.running import Statistics
from jaxmh.engine.backends.backend import Backend, Draws
from jaxmh.engine.backends.choice import choose_backend
from jaxmh.engine.binding import is_own
from jaxmh.engine.chains import Chains
from jaxmh.engine.cost import MAX_STEPS
from jaxmh.engine.loop import Job, Tile, enter
from jaxmh.engine.memory import require_room, room_beside
from jaxmh.engine.result import Result, make_result

_MOST_SEGMENTS = 1024  # in a batch, whose sums have no guard against rounding


def require_countable(steps: int) -> None:
    if steps > MAX_STEPS:
        raise ValueError(
            f"One call takes at most {MAX_STEPS} steps, but this one asks for {steps}. "
            "Go on from result.chains for more, or use jaxmh.iterate or jaxmh.sample."
        )


def drawn_space(chains: Chains, record: Captured | None) -> Space:
    return chains.target.form.natural if record is None else record.result


def _with_draws(
    backend: Backend, chains: Chains, record: Any, into: PyTree, num_draws: int, thin: int
) -> Result:
    job, tile = enter(chains, record)
    loop = backend.loop(job, tile, thin, num_draws)
    moved, kept = loop(job, tile, chains.step, num_draws, Draws(into))
    return make_result(chains, job, tile, moved, num_draws * thin, backend.placement).keeping(kept)


_recorded = jax.jit(Job.recorded)


def _centred(statistics: Statistics, job: Job, tile: Tile) -> Statistics:
    state = jax.tree.map(lambda leaf: leaf[..., statistics.watched], tile.state)
    recorded = state.position if job.record is None else _recorded(job, state)
    recorded = fetch(recorded) if namespace(state) is np else recorded
    values = job.as_draws((jax.tree.map(lambda x: x[:, None], chains_first(recorded)), None))[0]
    return statistics.centred_on(jax.tree.map(lambda leaf: leaf[:, 0], values))


def _batch_size(statistics: Statistics, num_draws: int, segment: int) -> int:
    """A run is cut into parts, to compare them. No count in a batch may pass int32."""
    earlier = 0 if is_traced(statistics) else float(statistics.draws.high)
    parts = parts_of_a_run(statistics.num_chains) * num_draws / (earlier + num_draws)
    most = min(_MOST_SEGMENTS * segment, (2**31 - 1) // statistics.num_chains)
    return math.ceil(num_draws / math.ceil(max(parts, num_draws / most)))


def _with_statistics(
    backend: Backend, chains: Chains, record: Any, statistics: Statistics, num_draws: int, thin: int
) -> Result:
    job, tile = enter(chains, record)
    mixing: Any = (lambda function, *args: function(*args)) if backend.on_host else pooled
    statistics = fetch(statistics) if backend.on_host else statistics
    if statistics.origin is None:
        statistics = mixing(_centred, statistics, job, tile)
    size = _batch_size(statistics, num_draws, backend.loop(job, tile, thin, num_draws).plan.segment)
    loop = backend.loop(job, tile, thin, size)

    def batch(first: Array, length: Any, carry: tuple[Tile, Statistics]) -> tuple[Tile, Statistics]:
        step = add_steps(chains.step, first * np.uint32(thin))
        moved, sums = loop(job, carry[0], step, length, carry[1])
        return moved, mixing(Statistics.add, carry[1], sums, length)

    moved, statistics = backend.in_batches(num_draws, size, loop.plan, batch, (tile, statistics))
    result = make_result(chains, job, tile, moved, num_draws * thin, backend.placement)
    return result.replace(statistics=statistics)


def _quantity(record: Captured | None) -> int:
    """Tells records apart. Arrays in a callable pytree may change, as weights in training do."""
    return 0 if record is None else zlib.crc32(record.program.digest.encode(), record.closed_over)


def advance(
    chains: Chains,
    num_draws: int,
    thin: int = 1,
    record: Captured | None = None,
    statistics: Statistics | None = None,
    into: PyTree = None,
) -> Result:
    """`run` for checked arguments, which neither warns nor raises for faults.

    On threads, results are left as NumPy arrays, and may go `into` a pair like `Result.kept`.
    """
    require_countable(num_draws * thin)
    backend, choice = choose_backend(chains, record, statistics)
    drawn = drawn_space(chains, record)
    quantity, recorded = statistics and _quantity(record), is_own(record, chains.target)
    bare, sizes = chains.replace(supervisor=None), {"num_draws": num_draws, "thin": thin}
    if backend.on_host:
        bare = bare.replace(
            states=jax.tree.map(np.asarray, bare.states), step=np.asarray(bare.step)
        )
    elif chains.supervisor and (placement := backend.placement):
        bare, record = placement.shared((bare.replace(states=None), record))
        bare = bare.replace(states=placement.split(chains.states, chains.kernel.group_size))
    if statistics is None:
        if into is None:
            require_room(drawn, chains.num_chains, num_draws, lambda: room_beside(chains.states))
        result = backend.call(_with_draws, bare, record, into, **sizes)
    else:
        if statistics.quantity not in (None, quantity):
            raise ValueError(
                "These Statistics are of another quantity. To add to them, pass the record= that "
                "they were made with."
            )
        turns = None if recorded else chains.target.turns
        statistics = statistics.bind(drawn, chains.num_chains, turns).replace(quantity=None)
        result = backend.call(_with_statistics, bare, record, statistics, **sizes)
        filled: Any = result.statistics
        result = result.replace(statistics=filled.replace(quantity=quantity))
    states, step = result.chains.states, result.chains.step
    chains = chains.replace(states=states, step=step)
    return result.replace(chains=chains, recorded=recorded, thin=thin, choice=Memo(choice))
