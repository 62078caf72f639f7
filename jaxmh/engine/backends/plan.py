"""Loop settings for each kind of hardware. They change the speed, never the random numbers."""

import dataclasses
import math
from typing import NamedTuple, Self

import jax

from jaxmh.capture.function import is_function
from jaxmh.engine.cost import Cost, density_cost, edit_cost, only_edits
from jaxmh.engine.loop import Job, Plan

_LANES = 16  # float32 values in the widest CPU vector
UNROLL = 4  # on an accelerator: steps, leapfrogs between two waits, and turns of a density's scan

# Sizes in array elements.
_CPU_TILE = 2**15
_CPU_TEMPORARY = 2**17
_CPU_NOISE = 2**16  # in small blocks XLA fuses it with the step, and bits depend on the tile
_CPU_SEGMENT = 2**19
_CPU_LEAF = 2**13  # in a segment, to dwarf Python's share of copying each leaf
_TRACED_NOISE = 2**18
_TRACED_SEGMENT = 2**16
_TRACED_ROW = 32  # of one chain's draws: XLA's fused transpose leaves the cache with more
_ACCELERATOR_BLOCK = 2**24
_FUSED_SEGMENT = 2**26
_EDIT_NOISE = 8
_SHORT_SUM = 32  # XLA fuses these anyway
_LONG_SUM = 2048  # beyond this, a tree is needed to keep rounding small
_SHALLOW = 16  # deeper matrix products need the library kernels that fused sums rule out

# Sizes in operations.
_CPU_CALL = 2**26  # dwarfs Python's share of a call, and still lets Ctrl-C through
_COSTLY = 2**15  # in one evaluation
_WORTH_A_THREAD = 2**13  # in one step
_SHORT_CODE = 1000  # of a step; copies of longer ones cost seconds to compile, and save little


class Load(NamedTuple):
    """The sizes of a run that its plan depends on."""

    chains: int
    thin: int
    state_size: int
    record_size: int
    cost: Cost
    record_leaves: int
    group_size: int
    calls_python: bool
    trajectories: bool
    sweeps: bool
    edits: bool
    code_length: int  # operations written out for the densities of all moves

    @classmethod
    def of(cls, job: Job, chains: int, thin: int) -> Self:
        kernel, cost, size = job.kernel, density_cost(job.target), job.target.form.space.size
        if edits := only_edits(kernel, job.target):
            cost, size = edit_cost(job.target), _EDIT_NOISE
        work = cost.work * kernel.copies * len(kernel.moves)
        cost = cost._replace(footprint=cost.footprint * kernel.copies, work=work)
        programs = [f.program for f in jax.tree.leaves(job, is_function) if is_function(f)]
        calls_python = any(program.calls_python for program in programs)
        trajectories = any(proposal.traits.trajectory for proposal in kernel.proposals)
        sweeps = any(proposal.traits.sweep for proposal in kernel.proposals)
        sizes = size * kernel.copies, job.drawn.size, cost, len(job.drawn.shapes)
        kinds = calls_python, trajectories, sweeps, edits
        length = job.target.density.program.length * len(kernel.moves)
        return cls(chains, thin, *sizes, kernel.group_size, *kinds, length)


def _ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def _fit(budget: int, each: int, most: int) -> int:
    return max(1, min(most, budget // max(each, 1)))


def _dividing(count: int, most: int) -> int:
    """A block size near `most` that divides `count` if one does, leaving no short block."""
    return next((n for n in range(most, most // 2, -1) if count % n == 0), min(most, count))


def _blocked(load: Load, width: int, segment: int, noise_steps: int) -> Plan:
    """Round the noise block to whole draws, and the segment to whole noise blocks."""
    if noise_steps < load.thin:
        return Plan(load.thin, width, segment, _dividing(load.thin, noise_steps))
    draws = min(noise_steps // load.thin, segment)
    return Plan(load.thin, width, segment - segment % draws, draws * load.thin)


def _tile_width(load: Load, cores: int) -> int:
    if load.calls_python:  # which need not be safe on two threads, and gains from one batch
        return load.chains
    widest = min(_CPU_TILE // load.state_size, _CPU_TEMPORARY // load.cost.footprint, 4096)
    tiles = _ceil_div(load.chains, max(widest, (4 if load.sweeps else 2) * _LANES))
    threads = _fit(load.chains * load.cost.work, _WORTH_A_THREAD, cores)
    width = _ceil_div(load.chains, _ceil_div(tiles, threads) * threads)
    unit = math.lcm(load.group_size, _LANES if width > _LANES else 1)
    return min(load.chains, _ceil_div(width, unit) * unit)


def _sums_over_data(load: Load) -> bool:
    """Whether the density is mostly a sum of cheap terms, which are then best never stored."""
    shortest = max(_SHORT_SUM, 4 * load.state_size)
    return shortest < load.cost.sum_length <= _LONG_SUM and load.cost.product_depth <= _SHALLOW


def thread_plan(load: Load, cores: int) -> Plan:
    """Tiles that stay in one core's cache. The number of draws plays no part, so a run cut in
    pieces goes through the same program and gives the same bits."""
    width = _tile_width(load, cores)
    segment = _fit(
        max(_CPU_SEGMENT, _CPU_LEAF * load.record_leaves), width * load.record_size, 4096
    )
    segment = _fit(_CPU_CALL, width * load.thin * load.cost.work, segment)
    # Warm-up takes one trajectory at a time, and would waste the rest of a long block.
    ahead = 2 if load.trajectories and load.cost.work > _WORTH_A_THREAD else 256
    plan = _blocked(load, width, segment, _fit(_CPU_NOISE, width * (load.state_size + 1), ahead))
    fused_sums = width >= 2 * _LANES and _sums_over_data(load)
    fused_sums |= load.edits and load.cost.sum_length <= _LONG_SUM  # too small for a library's call
    sequential = load.cost.prefers_sequential and not load.calls_python
    costly = load.cost.work > _COSTLY
    return dataclasses.replace(plan, fused_sums=fused_sums, costly=costly, sequential=sequential)


def traced_cpu_plan(load: Load, num_draws: int) -> Plan:
    """All chains at once, since in a trace they may be sharded."""
    segment = _fit(max(_TRACED_SEGMENT // load.chains, _TRACED_ROW), load.record_size, num_draws)
    noise_steps = _fit(_TRACED_NOISE, load.chains * (load.state_size + 1), 256)
    return _blocked(load, load.chains, segment, noise_steps)


def accelerator_plan(load: Load, num_draws: int) -> Plan:
    """Launches cost more than arithmetic, so draw noise far ahead and unroll the steps."""
    noise_steps = _fit(_ACCELERATOR_BLOCK, load.chains * (load.state_size + 1), 128)
    segment = _fit(_ACCELERATOR_BLOCK, load.chains * load.record_size, 128)
    if noise_steps >= load.thin:
        segment = min(segment, noise_steps // load.thin)
    plan = _blocked(load, load.chains, _dividing(num_draws, segment), noise_steps)
    short = load.code_length * (UNROLL if load.trajectories else 1) <= _SHORT_CODE
    return dataclasses.replace(plan, unroll=UNROLL if short else 1, fixed_trips=True)


def fused_plan(load: Load, num_draws: int) -> Plan:
    segment = _dividing(num_draws, _fit(_FUSED_SEGMENT, load.chains * load.record_size, 1024))
    return Plan(load.thin, load.chains, segment, 1, fixed_trips=True)
