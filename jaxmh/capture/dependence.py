"""What a program's results depend on, and how."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxmh.capture.program import Block, Program, Type

_LINEAR = {"add", "add_any", "sub", "neg", "sum", "reshape", "squeeze", "broadcast_in_dim"}


def following(block: Block, variables: Iterable[int]) -> set[int]:
    """These and all that is computed from them."""
    found = set(variables)
    for op in block.ops:
        found.update(() if found.isdisjoint(op.reads) else op.outputs)
    return found


def in_two_stages(block: Block, types: list[Type], early: Iterable[int]) -> tuple[Block, Block]:
    """The first makes what follows from its first input, a key, and from the `early` ones alone.
    The second takes all inputs and then those values. Large ones are left to the second."""
    most = 64 + 4 * sum(math.prod(types[v][0]) for v in block.outputs)

    def unsuited(op: Any) -> bool:
        inner = Block((), [op], ()).walk()
        large = any(math.prod(types[v][0]) > most for v in op.outputs)
        return large or any(x.pinned or "callback" in x.name for x in inner)

    early = [block.inputs[number] for number in early]
    waiting = [v for op in block.ops if unsuited(op) for v in op.outputs]
    late = following(block, {*block.inputs, *waiting} - set(early))
    ahead = following(block, block.inputs[:1]) - late
    ahead = {v for v in ahead if isinstance(types[v][1], np.dtype)}  # keys are derived again
    rest = [op for op in block.ops if op.pinned or not ahead.issuperset(op.outputs)]
    second = Block(block.inputs, rest, block.outputs).pruned()
    passed = tuple(v for v in second.reads if v in ahead)
    first = Block(tuple(early), [op for op in block.ops if not op.pinned], passed).pruned()
    return first, second._replace(inputs=block.inputs + passed)


def adds_noise(program: Program, position: slice) -> bool:
    """Whether its results are a fixed linear function of these inputs plus one of the first."""
    block = program.entries["value"].block
    linear, random = following(block, block.inputs[position]), following(block, block.inputs[:1])
    for op in (op for op in block.ops if not linear.isdisjoint(op.reads)):
        varying = [v for v in op.inputs if v in linear or v in random]
        scales = len(varying) == 1 and (
            op.name == "mul" or (op.name == "div" and varying[0] == op.inputs[0])
        )
        if op.name not in _LINEAR and not scales:
            return False
    return linear.issuperset(block.outputs)
