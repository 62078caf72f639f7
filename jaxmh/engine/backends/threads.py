"""The CPU back end: tiles of chains on threads, each handing its draws to a sink as it goes."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np

from jaxmh.base import limits
from jaxmh.base.arrays import Array, PyTree
from jaxmh.core.noise import add_steps
from jaxmh.diagnostics.running import Statistics
from jaxmh.engine.backends import plan as plans
from jaxmh.engine.backends import pool
from jaxmh.engine.backends.backend import Loop, Sink
from jaxmh.engine.backends.pool import Leaves
from jaxmh.engine.backends.sinks import DrawWriter, Segment, SumWriter, Transposer, Writer
from jaxmh.engine.cost import only_edits
from jaxmh.engine.loop import Job, Plan, Tile, run_segment

_WORTH_SHARING = 2**21  # operations in a call
_FEW_TILES = 16
_NEVER = threading.Event()

# A loop lives for as long as JAX keeps its trace.
_loops: weakref.WeakValueDictionary[Hashable, "_Loop"] = weakref.WeakValueDictionary()


class Threads:
    """Chains are held in NumPy arrays between compiled calls."""

    on_host = True
    placement = None

    def loop(self, job: Job, tile: Tile, thin: int, count: int | None) -> Loop:
        # Steps that keep nothing use the program that `run` compiles anyway, unless recording
        # would be most of their cost.
        silent = count is None and only_edits(job.kernel, job.target)
        leaves, form = jax.tree.flatten((job, tile))
        device, shapes = pool.device_of(leaves), [(x.shape, x.dtype) for x in leaves]
        key = (form, thin, silent, device, limits.available_cores(), jax.enable_x64.value, *shapes)
        found: Any = _loops.get(key)
        if found is None:
            found = _loops[key] = _Loop(
                job.replace(silent=True) if silent else job, tile, thin, device
            )
        return found

    def call[T](self, function: Callable[..., T], *args: PyTree, **static: Any) -> T:
        with np.errstate(all="ignore"):
            return function(self, *args, **static)

    def in_batches[T](
        self, count: int, size: int, plan: Plan, body: Callable[[Any, Any, T], T], carry: T
    ) -> T:
        for first in range(0, count, size):
            carry = body(first, min(size, count - first), carry)
        return carry


@functools.partial(pool.jit_into_buffers, static_argnames=("forms", "plan"))
def _segment(
    job: Leaves, tile: Leaves, buffers: Leaves, span: Array, forms: Any, plan: Plan
) -> tuple[Leaves, Leaves]:
    """`run_segment` on flat lists. Pytrees would be most of Python's share of a short call.

    `span` holds the two words of the step, the number of draws, and the first chain.
    """
    trees = [form.unflatten(x) for form, x in zip(forms, (job, tile, buffers), strict=True)]
    numbers = span[3] + jax.numpy.arange(plan.width, dtype=np.uint32)
    moved, filled = run_segment(trees[0], trees[1], trees[2], span[:2], numbers, span[2], plan)
    return jax.tree.leaves(moved), jax.tree.leaves(filled)


class _Loop:
    """Making one starts the compilation, and only the first call waits for it."""

    def __init__(self, job: Job, whole: Tile, thin: int, device: Any) -> None:
        self._total, self._device, buffered = whole.num_chains, device, job.buffered
        load = plans.Load.of(job, self._total, thin)
        self.plan = plan = plans.thread_plan(load, limits.available_cores())
        self._work = self._total * thin * load.cost.work * (10 if load.trajectories else 1)
        self._spares = pool.Spares(device, buffered, (plan.segment,), (plan.width,))
        forms = (jax.tree.structure(job), jax.tree.structure(whole), buffered.structure)
        tile = [leaf[..., : plan.width] for leaf in jax.tree.leaves(whole)]
        inputs = (jax.tree.leaves(job), tile, self._spares.new(), np.zeros(4, np.uint32))
        options = (plan.width < self._total, plan.fused_sums)
        self._segment = pool.compiled(_segment, device, (*inputs, forms, plan), options, user=self)
        self._transposer = Transposer(buffered, job.drawn, plan, device, self._work // self._total)

    def _writer(self, job: Job, count: int, sink: Sink) -> Writer:
        if sink is None:
            return Writer()
        if isinstance(sink, Statistics):
            return SumWriter(job, self.plan, sink, self._device)
        return DrawWriter(job, self._transposer, sink.into, (self._total, count))

    def __call__(
        self, job: Job, whole: Tile, step: Array, count: Any, sink: Sink = None
    ) -> tuple[Tile, Any]:
        plan, count, (leaves, form) = self.plan, int(count), jax.tree.flatten(whole)
        final, inputs = [np.empty(x.shape, x.dtype) for x in leaves], jax.tree.leaves(job)
        writer, segment = self._writer(job, count, sink), self._segment.result()
        if count > plan.segment:
            inputs = jax.device_put(inputs, self._device)

        def launch(tile: Leaves, buffers: Leaves, done: int, first: int) -> tuple[Leaves, Leaves]:
            low, high = add_steps(step, done * plan.thin) if done else step
            span = np.array([low, high, min(plan.segment, count - done), first], np.uint32)
            return segment(inputs, tile, buffers, span)

        def begin(start: int) -> tuple[Leaves, Leaves]:
            # A short last tile reaches back over its neighbour, so that one program serves all.
            first = min(start, self._total - plan.width)
            tile = [leaf[..., first : first + plan.width].copy() for leaf in leaves]
            return launch(tile, self._spares.take(), 0, first)

        def finish(start: int, stop: threading.Event, begun: Any = None) -> None:
            first = min(start, self._total - plan.width)
            chains, own = slice(start, first + plan.width), slice(start - first, None)

            def segments(tile: Leaves, buffers: Leaves) -> Iterator[Segment]:
                yield Segment(buffers, 0, min(plan.segment, count))
                for done in range(plan.segment, count, plan.segment):
                    tile[0].block_until_ready()
                    if stop.is_set():
                        return
                    tile, buffers = launch(tile, buffers, done, first)
                    yield Segment(buffers, done, min(plan.segment, count - done))
                for into, leaf in zip(final, tile, strict=True):
                    into[..., chains] = np.asarray(leaf)[..., own]
                self._spares.give_back(buffers)

            if not stop.is_set():
                writer.drain(segments(*(begun or begin(start))), chains, own)

        starts = range(0, self._total, plan.width)
        if len(starts) > _FEW_TILES or count * self._work > _WORTH_SHARING:
            pool.share_out(finish, starts)
        else:  # XLA works on one tile while Python hands it the next
            for start, begun in [(start, begin(start)) for start in starts]:
                finish(start, _NEVER, begun)
        return jax.tree.unflatten(form, final), writer.kept
