"""How much work steps are, read from the captured program so that no choice depends on a clock.

Work is counted in operations, of which one core does some 10¹⁰ a second.
"""

import math
import weakref
from typing import Any, NamedTuple

from jaxmh.base.blocks import pick
from jaxmh.base.space import Space
from jaxmh.capture.program import Block, Op, Program
from jaxmh.core.hooks import Effort
from jaxmh.core.kernel import Kernel
from jaxmh.core.target import Target
from jaxmh.core.traits import Traits
from jaxmh.engine.chains import Chains

MAX_STEPS = 2**31 - 1  # in one call, so that the tallies cannot overflow

_FLOPS_PER_OPERATION = 4  # a multiply-add in a matrix product is cheaper than an elementwise op
_FACTORISATIONS = {"cholesky", "eigh", "lu", "qr", "svd", "triangular_solve"}
_FACTORISATION_CALL = 8_000  # they run one matrix at a time, where all else is vectorised
_CALLBACK = 50_000  # a few lines of NumPy, at the least
_UNKNOWN_TRIPS = 10
_LONG_DATA = 2**16  # terms in a sum
_MAX_SEQUENTIAL_DEPTH = 64
GRADIENT_COST = 2.5  # of a value with its gradient, in values
_NOISE = 40  # and bookkeeping, for each entry of a position

_CHUNK_BYTES = 2**28
_HOST_WORK = 4000  # a chunk must do this much for each number of a state, to dwarf moving it
ACCELERATOR_GAIN = 100  # over a small CPU, in arithmetic and in the cost of starting a step
_SECOND = 2e10
_LAUNCH = 4000
_EXPENSIVE = 300_000  # operations in one evaluation: a regression on some 25,000 rows
_CALLBACK_STEPS = 128  # few, since nothing shows how slow a Python function is


class Cost(NamedTuple):
    """For one chain: rough elementwise operations, and the greatest of some sizes."""

    work: int = 0
    footprint: int = 1  # elements in a temporary
    sum_length: int = 0
    product_depth: int = 0

    @property
    def prefers_sequential(self) -> bool:
        """Whether a CPU does better with one chain at a time, vectorised over the data.

        The temporaries of several chains would leave the cache, while a deep matrix product gains
        more than that from reading its data once for all of them.
        """
        return self.sum_length >= _LONG_DATA and self.product_depth <= _MAX_SEQUENTIAL_DEPTH

    def plus(self, other: "Cost", times: int = 1) -> "Cost":
        greatest: Any = map(max, self[1:], other[1:])
        return Cost(self.work + times * other.work, *greatest)


_EDIT = Cost(work=400, footprint=8)  # of a step that is told its change in density, besides that

_costs: weakref.WeakKeyDictionary[Program, Cost] = weakref.WeakKeyDictionary()


def _own_cost(op: Op, program: Program) -> Cost:
    size = max((math.prod(program.types[v][0]) for v in op.outputs), default=0)
    first = program.types[op.inputs[0]][0] if op.inputs else ()
    if op.name == "dot_general":
        depth = math.prod(first[axis] for axis in op.params["dimension_numbers"][0][0])
        return Cost(size * max(1, depth // _FLOPS_PER_OPERATION), size, product_depth=depth)
    if op.name == "reduce_sum":
        return Cost(size, size, sum_length=math.prod(first) // max(size, 1))
    if op.name in _FACTORISATIONS:
        return Cost(_FACTORISATION_CALL + size * first[-1], size)
    return Cost(_CALLBACK if op.name == "pure_callback" else size, size)


def _measure(block: Block, program: Program) -> Cost:
    total = Cost()
    for op in block.ops:
        total = total.plus(_own_cost(op, program))
        trips = op.params.get("length", _UNKNOWN_TRIPS if op.name == "while" else 1)
        for inner in op.blocks:
            total = total.plus(_measure(inner, program), trips)
    return total


def program_cost(program: Program) -> Cost:
    if program not in _costs:
        _costs[program] = _measure(program.entries["value"].block, program)
    return _costs[program]


def density_cost(target: Target) -> Cost:
    size = target.form.space.size
    return program_cost(target.density.program).plus(Cost(8 * size, size))


def edit_cost(target: Target) -> Cost:
    return _EDIT.plus(max(program_cost(change.program) for change in target.changes.values()))


def only_edits(kernel: Kernel, target: Target) -> bool:
    """Whether every move is told its change in density, and so costs as little as its edit."""
    if kernel.copies > 1 or not target.changes:
        return False
    return all(map(target.knows_change, kernel.proposals, kernel.paths))


def move_work(target: Target, traits: Traits, effort: Effort) -> float:
    """Operations in one move of one chain."""
    size, value = target.form.space.size, density_cost(target).work
    each = value * (GRADIENT_COST if traits.gradient else 1) + effort.dense * size**2 / 2
    each += effort.rank * size
    return effort.evaluations * each + size * _NOISE * effort.noise


def step_work(chains: Chains) -> float:
    if only_edits(chains.kernel, chains.target):
        return edit_cost(chains.target).work * len(chains.kernel.moves)
    moves = (move_work(chains.target, p.traits, p.effort()) for p in chains.kernel.proposals)
    return sum(moves) * chains.kernel.copies


def steps_in_a_sweep(kernel: Kernel, space: Space) -> int:
    """In which each move comes to every entry of its block about once."""
    sizes = (Space.of(pick(space.example(), path)).size for path in kernel.paths)
    return max(
        -(-size // (p.touched or size)) for p, size in zip(kernel.proposals, sizes, strict=True)
    )


def is_accelerated(target: Target, platform: str) -> bool:
    """A density that calls Python is no faster on any device than that call."""
    return platform != "cpu" and not target.density.program.calls_python


def is_expensive(target: Target, platform: str) -> bool:
    """Whether evaluations dominate a call of `sample`, so that each stage must ration them."""
    return not is_accelerated(target, platform) and density_cost(target).work > _EXPENSIVE


def steps_in_a_chunk(chains: Chains) -> int:
    """About a second's worth."""
    kernel, placement = chains.kernel, chains.placement
    if chains.target.density.program.calls_python:
        return _CALLBACK_STEPS
    work = step_work(chains)
    gain = ACCELERATOR_GAIN if is_accelerated(chains.target, chains.platform) else 1
    speed = gain * (placement.count if placement and gain > 1 else 1)
    in_a_second = _SECOND / (chains.num_chains * work / speed + gain * _LAUNCH)
    worth_moving = _HOST_WORK * chains.space.size * kernel.copies / work
    return int(min(max(in_a_second, worth_moving, 1), MAX_STEPS))


def draws_in_a_chunk(chains: Chains, thin: int, kept: Space) -> int:
    fitting = _CHUNK_BYTES // max(chains.num_chains * kept.nbytes, 1)
    return max(1, min(steps_in_a_chunk(chains) // thin, fitting))
