"""Derive a program from another by replacing single operations."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxmh.capture.program import Block, Op, Program, intern


@dataclasses.dataclass(frozen=True)
class _WrappedPrimitive:
    """Has the part of a JAX primitive's interface that a replay uses."""

    primitive: Any
    wrapper: Callable[..., Any]
    multiple_results = False

    def get_bind_params(self, params: dict[str, Any]) -> dict[str, Any]:
        return self.primitive.get_bind_params(params)

    def bind(self, *operands: Any, **params: Any) -> Any:
        return self.wrapper(self.primitive, *operands, **params)


def wrap_op(op: Op, wrapper: Callable[..., Any]) -> Op:
    """Return `op`, which has one result, computed as `wrapper(primitive, *operands, **params)`."""
    return op._replace(primitive=_WrappedPrimitive(op.primitive, wrapper), kind=(op.kind, wrapper))


def _rewrite_block(block: Block, rewrite: Callable[[Op], Op]) -> Block:
    ops = []
    for op in block.ops:
        blocks = tuple(_rewrite_block(inner, rewrite) for inner in op.blocks)
        ops.append(rewrite(op._replace(blocks=blocks)))
    return block._replace(ops=ops)


def rewrite_program(program: Program, rewrite: Callable[[Op], Op]) -> Program:
    """Apply `rewrite` to every operation, at any depth. The result takes the same data.

    `rewrite` must keep an operation's inputs and outputs, and give it a new `kind` if it changes
    what is computed.
    """
    entries = {
        name: entry._replace(block=_rewrite_block(entry.block, rewrite))
        for name, entry in program.entries.items()
    }
    return intern(Program(entries, program.types, program.literals))
