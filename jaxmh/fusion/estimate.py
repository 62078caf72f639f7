"""How long a step takes on a card, roughly: as one kernel, and as XLA's kernels.

The rates were fitted to an H100. Times are in nanoseconds, for one step of all chains.
"""

import math
from typing import NamedTuple

from jaxmh.capture.program import Block, Program
from jaxmh.fusion import elementwise, views
from jaxmh.fusion.lowering import UNKNOWN_TRIPS

WARP = 32
_SCHEDULERS = 4  # on each of a card's cores
_ISSUE = 0.65  # for which an operation of a warp holds its scheduler
_LATENCY = 0.8  # for which the warp then waits, while others go on
_SHUFFLE = 10  # operations
_LAUNCH = 1500
_LIBRARY = {"cholesky": 20, "triangular_solve": 10, "sort": 1}  # what a call is worth in launches
_TRAFFIC = 2  # what passing values through memory adds to XLA's arithmetic
_PRODUCT = 0.25  # a multiply-add in a tiled product, in other operations
_STORED = 40  # an entry of a product, which is written to memory and read again


def _issuing(threads: int, cores: int) -> float:
    """The time for which one operation in each thread holds the card."""
    return _ISSUE * threads / (WARP * _SCHEDULERS * cores)


class Work(NamedTuple):
    """Of one step of one chain: as in `Source`, and XLA's `launches` and `operations`."""

    alone: float
    shared: float
    joins: float
    launches: float
    operations: float

    def fused_time(self, chains: int, cores: int, team: int) -> float:
        each = self.alone + self.shared / team + self.joins * _SHUFFLE * math.log2(team)
        return each * (_LATENCY + _issuing(chains * team, cores))

    def best_team(self, chains: int, cores: int) -> int:
        return min((1, 2, 4, 8, 16, WARP), key=lambda team: self.fused_time(chains, cores, team))

    def gain(self, chains: int, cores: int) -> float:
        arithmetic = self.operations * _issuing(chains, cores)
        fused = self.fused_time(chains, cores, self.best_team(chains, cores))
        return (self.launches * _LAUNCH + _TRAFFIC * arithmetic) / max(fused, 1)


def in_xla(program: Program, block: Block | None = None) -> tuple[float, float]:
    """Launches and operations. XLA fuses all but loops, scatters, products and long sums."""
    launches, operations = 2.0, 0.0
    for op in (block or program.entries["value"].block).ops:
        size = max((math.prod(program.types[v][0]) for v in op.outputs), default=0)
        first = program.types[op.inputs[0]][0] if op.inputs else ()
        for inner in op.blocks:
            trips = op.params.get("length", UNKNOWN_TRIPS if op.name == "while" else 1)
            own = in_xla(program, inner)
            launches, operations = launches + trips * own[0], operations + trips * own[1]
        if op.name == "dot_general":
            depth = math.prod(first[axis] for axis in op.params["dimension_numbers"][0][0])
            launches, operations = launches + 1, operations + size * (depth * _PRODUCT + _STORED)
        elif op.name.startswith(("reduce_", "scatter")):
            launches, operations = (
                launches + (math.prod(first) > WARP),
                operations + math.prod(first),
            )
        elif op.name not in views.RULES and not op.blocks:
            launches += _LIBRARY.get(op.name, 0)
            operations += size * elementwise.work_of(op.name)
    return launches, operations
