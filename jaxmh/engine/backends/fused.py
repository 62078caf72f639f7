"""The back end for small models on a GPU: many steps as one kernel, each chain in registers."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmh.base.arrays import Array, PyTree
from jaxmh.base.space import Space
from jaxmh.core.noise import add_steps
from jaxmh.engine.backends import plan as plans
from jaxmh.engine.backends.xla import Xla
from jaxmh.engine.loop import Job, Plan, Tile, enter
from jaxmh.fusion.cuda import Card
from jaxmh.fusion.scan import Body, FusedScan, forms_of
from jaxmh.fusion.source import Unsupported

Shared = tuple[Job, Array, Array]  # with the number of the first step, and the steps in a draw
Carry = tuple[Tile, Array, Array]  # with the notes of the draw so far, and the chains' numbers


def _noise(shared: Shared, carry: Carry, index: Array) -> PyTree:
    (job, first, _), (tile, _, numbers) = shared, carry
    return job.noise(add_steps(first, index), numbers, Space.of_chains(tile.state.position))


def _take_step(shared: Shared, carry: Carry, noise: PyTree) -> Carry:
    (job, _, thin), (tile, notes, numbers) = shared, carry
    return *job.stepped(noise, tile, notes, thin), numbers


def _keep_draw(shared: Shared, carry: Carry) -> tuple[Carry, PyTree]:
    job, (tile, notes, numbers) = shared[0], carry
    return (tile, job.blank_notes(tile.state), numbers), (job.recorded(tile.state), notes)


BODY = Body(_take_step, _keep_draw, _noise)


def scanned(job: Job, tile: Tile, step: Array, numbers: Array, thin: Any) -> tuple[Shared, Carry]:
    return (job, step, jnp.asarray(thin, np.float32)), (tile, job.blank_notes(tile.state), numbers)


@functools.lru_cache(maxsize=64)
def _generated(forms: Any) -> FusedScan | str:
    try:
        return FusedScan(BODY, forms)
    except Unsupported as reason:
        return str(reason)
    except Exception as error:  # a fault of the step's own comes again in XLA's loop
        return f"generating it raised {error!r}"


@functools.lru_cache(maxsize=64)
def scan_for(form: Space) -> FusedScan | str:
    """The kernel for a pair of chains and a record of this form, or why there is none."""

    def inputs(chains: Any, record: Any) -> tuple[Shared, Carry]:
        numbers = jnp.zeros(chains.num_chains, np.uint32)
        return scanned(*enter(chains, record), chains.step, numbers, 1)

    return _generated(forms_of(*jax.eval_shape(inputs, *form.example())))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fused(Xla):
    """XLA's loop around one launch for each segment. One kernel serves all lengths of run.

    Attributes:
        team: the threads that serve one chain.
    """

    scan: FusedScan
    card: Card
    team: int

    def plan(self, load: plans.Load, count: int) -> Plan:
        return plans.fused_plan(load, count)

    def prepared(self, job: Job, keep: bool) -> Job:
        return job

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
        keeps = bool(jax.tree.leaves(buffers))
        stride, rows = (plan.thin, count) if keeps else (count * plan.thin, 1)
        shared, carry = scanned(job, tile, step, numbers, stride)
        if forms_of(shared, carry) != self.scan.forms:  # a tuner has changed its kernel's form
            job = super().prepared(job, keeps)
            return super().segment(job, tile, buffers, step, numbers, count, plan)
        (tile, _, _), made = self.scan(self.card, self.team, shared, carry, stride, rows)
        if not keeps:
            return tile, buffers
        write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=0, axis=0)
        return tile, jax.tree.map(write, buffers, made)
