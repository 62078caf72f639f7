"""Test numerically whether the elements that a gather reads out of range reach a program's results.

`liveness.py` proves that they do not, but only through the operations for which it has a rule.
"""

from typing import Any

import numpy as np
from jax import lax

from jaxmh.base.arrays import Array, is_traced
from jaxmh.capture.dataflow import DataflowGraph
from jaxmh.capture.program import Block, Entry, Op, Program
from jaxmh.capture.replay import Loops, replay
from jaxmh.capture.rewriting import rewrite_program

_FILL_VALUES = (0.37, 0.83)  # valid as a location, a scale and a probability
_POINT_COUNT = 3
_MAX_ITERATIONS = 10_000  # of a while loop, which may never end at an arbitrary point


def _fill_out_of_range(program: Program, gather: Op, fill_value: float) -> Program:
    def rewrite(op: Op) -> Op:
        if op.outputs != gather.outputs:
            return op
        params = op.params | {"mode": lax.GatherScatterMode.FILL_OR_DROP, "fill_value": fill_value}
        return op._replace(params=params, kind=(op.kind, fill_value))

    return rewrite_program(program, rewrite)


def is_fill_ignored(graph: DataflowGraph, data: dict[int, Any], gather: Op) -> bool:
    """Return whether the results are finite, and the same whatever `gather` reads out of range.

    Args:
        data: the values of the variables that the graph reads, other than its arguments.
    """
    block, types = graph.block, graph.types
    argument_types = [types[variable] for variable in block.inputs]
    dtypes = [types[gather.outputs[0]][1], *(dtype for _, dtype in argument_types)]
    is_floating = all(getattr(dtype, "kind", "") == "f" for dtype in dtypes)
    has_effects = any(op.pinned or "callback" in op.name for op in block.walk())
    if gather.name != "gather" or not is_floating or has_effects or is_traced(data):
        return False

    sources = tuple(block.reads)
    source_values = [data[variable] for variable in sources]
    closed_block = Block(sources + block.inputs, block.ops, block.outputs)
    program = Program({"": Entry(closed_block, None, None)}, types, {})
    variants = [_fill_out_of_range(program, gather, value) for value in _FILL_VALUES]
    loops = Loops(most_turns=_MAX_ITERATIONS)
    random = np.random.default_rng(0)

    def evaluate(variant: Program, arguments: list[Array]) -> Array:
        outputs = replay(variant, "", loops, [], [*source_values, *arguments])
        return np.concatenate([np.ravel(output).astype(float) for output in outputs])

    for _ in range(_POINT_COUNT):
        arguments = [random.uniform(0.1, 0.9, shape).astype(x) for shape, x in argument_types]
        first, second = (evaluate(variant, arguments) for variant in variants)
        if not (np.isfinite(first).all() and np.array_equal(first, second)):
            return False
    return True
