"""The back end for traces, accelerators and sharded chains: the whole run as one program."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmh.base.arrays import Array, PyTree, chains_first, chains_last, is_traced
from jaxmh.base.devices import Placement, chain_numbers, over_chains, vary, varying_axes
from jaxmh.core.noise import add_steps
from jaxmh.diagnostics.running import Statistics
from jaxmh.engine.backends import plan as plans
from jaxmh.engine.backends.backend import Loop, Sink
from jaxmh.engine.chains import Chains
from jaxmh.engine.loop import Job, Plan, Tile, in_blocks, run_segment


@dataclasses.dataclass(frozen=True)
class Xla:
    """`most_evaluations` is as in `Target`, for the kernel that the chains have now."""

    placement: Placement | None
    accelerator: bool
    most_evaluations: int | None = None

    on_host = False

    @classmethod
    def of(cls, chains: Chains) -> Self:
        if chains.platform == "cpu":
            return cls(chains.placement, False)
        most = max(proposal.effort().most_evaluations for proposal in chains.kernel.proposals)
        return cls(chains.placement, True, int(most) if most <= plans.UNROLL else None)

    def loop(self, job: Job, tile: Tile, thin: int, count: int | None) -> Loop:
        chains = -(-tile.num_chains // (self.placement.count if self.placement else 1))
        if count is None:  # and the kernel may change from call to call
            return _Loop(dataclasses.replace(self, most_evaluations=None), Plan(thin, chains, 1, 1))
        return _Loop(self, self.plan(plans.Load.of(job, chains, thin), count))

    def plan(self, load: plans.Load, count: int) -> Plan:
        return (plans.accelerator_plan if self.accelerator else plans.traced_cpu_plan)(load, count)

    def prepared(self, job: Job, keep: bool) -> Job:
        job = job if keep else job.replace(record=None, silent=True)
        bounds = {"unroll": plans.UNROLL, "most_evaluations": self.most_evaluations}
        return job.replace(target=job.target.replace(**bounds)) if self.accelerator else job

    def segment(
        self,
        job: Job,
        tile: Tile,
        buffers: PyTree,
        step: Array,
        numbers: Array,
        count: Any,
        plan: Plan,
    ) -> tuple[Tile, PyTree]:
        return run_segment(job, tile, buffers, step, numbers, count, plan)

    def call[T](self, function: Callable[..., T], *args: PyTree, **static: Any) -> T:
        return _call(self, function, tuple(static.items()), args)

    def in_batches[T](
        self, count: int, size: int, plan: Plan, body: Callable[[Any, Any, T], T], carry: T
    ) -> T:
        return in_blocks(count, size, plan, body, vary(carry, varying_axes(carry)))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _call(backend: Xla, function: Callable[..., Any], static: Any, args: Any) -> Any:
    return lax.stop_gradient(function(backend, *lax.stop_gradient(args), **dict(static)))


@dataclasses.dataclass(frozen=True)
class _Loop:
    backend: Xla
    plan: Plan

    def __call__(
        self, job: Job, tile: Tile, step: Array, count: Any, sink: Sink = None
    ) -> tuple[Tile, Any]:
        job = self.backend.prepared(job, sink is not None)
        if sink is not None:
            return self.run(job, tile, step, count, sink)
        if (placement := self.backend.placement) and not is_traced(tile):
            job = placement.shared(job)
        count = count if is_traced(count) else np.uint32(count)
        return _take_steps(self, job, tile, step, count)

    def run(self, job: Job, tile: Tile, step: Array, count: Any, sink: Sink) -> tuple[Tile, Any]:
        backend = self.backend
        fixed = count if isinstance(count, int) else None
        own = functools.partial(self._on_one_device, fixed=fixed, keep=sink is not None)
        statistics = sink.replace(batches=None) if isinstance(sink, Statistics) else None
        shared = job, step, None if fixed else count, statistics
        (moved, kept), pooled = over_chains(
            backend.placement, own, shared, chains_first(tile), job.kernel.group_size
        )
        if statistics is not None:
            pooled = jax.tree.map(lambda x: x.sum(axis=0, dtype=x.dtype), pooled)
            kept = pooled.replace(chains=chains_last(kept))
        return chains_last(moved), kept

    def _on_one_device(self, shared: Any, tile: Tile, fixed: int | None, keep: bool) -> Any:
        (job, step, count, statistics), tile, plan = shared, chains_last(tile), self.plan
        placement, count = self.backend.placement, fixed or count
        split = placement.axes if placement and placement.count > 1 else ()
        numbers = chain_numbers(tile.num_chains, split or varying_axes(tile.state))
        run_segment = self.backend.segment
        if not keep:
            tile = run_segment(job, tile, (None, None), step, numbers, count, plan)[0]
            return (chains_first(tile), None), None

        def blank(length: int) -> PyTree:
            zeros = (
                jax.tree.map(jnp.zeros_like, job.recorded(tile.state)),
                job.blank_notes(tile.state),
            )
            return jax.tree.map(lambda zero: jnp.broadcast_to(zero, (length, *zero.shape)), zeros)

        def segment(first: Array, length: Array, carry: tuple[Tile, PyTree, PyTree]) -> PyTree:
            tile, buffers, kept = carry
            at = add_steps(step, first * np.uint32(plan.thin))
            tile, buffers = run_segment(job, tile, buffers, at, numbers, length, plan)
            if statistics is None:
                write = functools.partial(
                    lax.dynamic_update_slice_in_dim, start_index=first, axis=1
                )
                return tile, buffers, jax.tree.map(write, kept, job.as_draws(chains_first(buffers)))
            counted = numbers < statistics.num_chains if split else np.True_
            values = job.as_values(buffers)
            return tile, buffers, statistics.summed(kept, values, first, length, counted)

        if statistics is None:
            kept = job.as_draws(chains_first(blank(count)))
        else:
            zeros = jnp.zeros_like(tile.state.log_density, statistics.origin.dtype)
            kept = statistics.blank_sums(zeros[None].repeat(len(statistics.origin), axis=0))
        carry = vary((tile, blank(plan.segment), kept), varying_axes(tile.state))
        tile, _, kept = in_blocks(count, plan.segment, plan, segment, carry)
        if statistics is None:
            return (chains_first(tile), kept), None
        return chains_first((tile, kept.chains)), kept.replace(chains=None)


@functools.partial(jax.jit, static_argnums=0)
def _take_steps(loop: _Loop, job: Job, tile: Tile, step: Array, count: Array) -> tuple[Tile, Any]:
    return loop.run(job, tile, step, count, None)
