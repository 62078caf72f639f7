"""Where the CPU back end's full buffers go: into the draws, or into running sums."""

import functools
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmh.base.arrays import Array, PyTree, chains_first
from jaxmh.base.devices import fetch
from jaxmh.base.space import Space
from jaxmh.diagnostics.running import Statistics
from jaxmh.diagnostics.sums import Sums
from jaxmh.engine.backends.pool import Leaves, Spares, compiled, empty_like, jit_into_buffers
from jaxmh.engine.loop import Job, Plan

_FEW_NUMBERS = 2**14  # which NumPy transposes sooner than a program is called
_AFFORDABLE = 200  # operations for each number drawn, beside which NumPy's transpose is free
_MANY_LEAVES = 64  # whose entries are better read from untransposed buffers


class Segment(NamedTuple):
    """Buffers shaped (draws, ..., chains), of which the first `length` draws follow `done`."""

    buffers: Leaves
    done: int
    length: int


class Writer:
    kept: Any = None

    def drain(self, segments: Iterable[Segment], chains: slice, own: slice) -> None:
        """Take one tile's segments. Its columns `own` are the run's `chains`."""
        for _ in segments:
            pass


@jit_into_buffers
def _transpose(array: Array, buffers: Array) -> Array:
    """XLA has a fast transpose only for a program that does nothing else."""
    return chains_first(array)


class Transposer:
    """The programs that put the chain axis first, and buffers for them."""

    def __init__(self, buffered: Space, drawn: Space, plan: Plan, device: Any, work: int) -> None:
        """`work` is that of one draw of one chain."""
        self.form, self.drawn = buffered.structure, drawn
        self.spares = Spares(device, buffered, (plan.width, plan.segment))
        self.fewest = _FEW_NUMBERS // max(plan.width * buffered.size, 1)
        pairs = zip(
            empty_like(buffered, (plan.segment,), (plan.width,)), self.spares.new(), strict=True
        )
        many = len(drawn.shapes) >= _MANY_LEAVES or work > _AFFORDABLE * buffered.size
        self.programs = [] if many else [compiled(_transpose, device, pair) for pair in pairs]


class DrawWriter(Writer):
    """Writes into arrays shaped (chains, draws, ...)."""

    def __init__(self, job: Job, transposer: Transposer, into: PyTree, shape: tuple[int, int]):
        if (transform := job.target.transform) is not None:
            job = job.replace(target=job.target.replace(transform=fetch(transform)))
        self._job, self._transposer, drawn = job, transposer, transposer.drawn
        self._draws = empty_like(drawn, shape) if into is None else jax.tree.leaves(into)
        self.kept = drawn.structure.unflatten(self._draws)

    def drain(self, segments: Iterable[Segment], chains: slice, own: slice) -> None:
        transposer, turned = self._transposer, None
        for buffers, done, length in segments:
            if length > transposer.fewest and transposer.programs:
                pairs = zip(
                    transposer.programs, buffers, turned or transposer.spares.take(), strict=True
                )
                turned = [program.result()(buffer, spare) for program, buffer, spare in pairs]
                views = list(map(np.asarray, turned))
            else:
                views = chains_first(list(map(np.asarray, buffers)))
            piece = transposer.form.unflatten([x[own, :length] for x in views])
            parts = jax.tree.leaves(self._job.as_draws(piece))
            for index, into in enumerate(self._draws):
                into[chains, done : done + length] = parts[index]
            del views, piece, parts  # a buffer that is still viewed cannot be used again
        if turned:
            transposer.spares.give_back(turned)


@functools.partial(jit_into_buffers, static_argnames="forms")
def _sum(inputs: Leaves, buffers: Leaves, values: Leaves, span: Array, forms: Any) -> Leaves:
    (job, statistics), sums = forms[0].unflatten(inputs), forms[1].unflatten(buffers)
    counted = jax.numpy.arange(values[0].shape[-1], dtype=np.uint32) >= span[2]
    recorded = job.as_values(forms[2].unflatten(values))
    return jax.tree.leaves(statistics.summed(sums, recorded, span[0], span[1], counted))


class SumWriter(Writer):
    """Fills `Sums` for one batch of running statistics."""

    def __init__(self, job: Job, plan: Plan, statistics: Statistics, device: Any) -> None:
        buffered = job.buffered
        size, dtype = len(statistics.origin), statistics.origin.dtype
        self._blank = statistics.blank_sums(np.zeros((size, plan.width), dtype))
        each = jax.tree.map(
            lambda _: np.empty((size, statistics.num_chains), dtype), self._blank.chains
        )
        self.kept = self._blank.replace(chains=each)
        self._waiting: dict[int, tuple[int, Sums]] = {}
        self._pooled_chains, self._lock = 0, threading.Lock()

        # The loop needs neither the density nor the statistics' own totals.
        needed = job.replace(
            target=job.target.replace(density=None, changes=None, structure=None), kernel=None
        )
        self._inputs, form = jax.tree.flatten(
            (needed, statistics.replace(batches=None, products=None))
        )
        sums, self._form = jax.tree.flatten(self._blank)
        values = empty_like(buffered, (plan.segment,), (plan.width,))
        forms = (form, self._form, buffered.structure)
        self._inputs = jax.device_put(self._inputs, device)
        self._sum = compiled(
            _sum, device, (self._inputs, sums, values, np.zeros(3, np.uint32), forms)
        )

    def drain(self, segments: Iterable[Segment], chains: slice, own: slice) -> None:
        add, leaves = self._sum.result(), [leaf.copy() for leaf in jax.tree.leaves(self._blank)]
        for buffers, done, length in segments:
            leaves = add(
                self._inputs, leaves, buffers, np.array([done, length, own.start], np.uint32)
            )
        sums = jax.tree.unflatten(self._form, map(np.asarray, leaves))
        for into, part in zip(*map(jax.tree.leaves, (self.kept.chains, sums.chains)), strict=True):
            into[:, chains] = part[:, own]
        # Pooled in the chains' order, so that rounding does not depend on which thread is first.
        with self._lock:
            self._waiting[chains.start] = chains.stop, sums.replace(chains=None)
            while self._pooled_chains in self._waiting:
                self._pooled_chains, part = self._waiting.pop(self._pooled_chains)
                both = jax.tree.map(np.add, self.kept.replace(chains=None), part)
                self.kept = both.replace(chains=self.kept.chains)
