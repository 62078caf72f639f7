"""Evaluate a `Program` in the current trace."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

from jaxmh.base.arrays import Array, is_real
from jaxmh.base.devices import vary, varying_axes
from jaxmh.capture.batching import Row, in_groups, on_many, stacked, taken
from jaxmh.capture.dependence import in_two_stages
from jaxmh.capture.program import Block, Op, Program
from jaxmh.capture.settings import apply_settings

Values = dict[int, Any]


def _on_this_mesh(param: Any) -> Any:
    """The mesh of the capture may have had other axes in manual mode."""
    if not isinstance(param, NamedSharding):
        return param
    mesh = jax.sharding.get_abstract_mesh()
    if not any(param.spec):
        return None
    return param if mesh.empty else NamedSharding(mesh, param.spec)


def bound(op: Op, values: Sequence[Array]) -> list[Array]:
    params = {name: _on_this_mesh(param) for name, param in op.params.items()}
    with apply_settings(op.settings):
        made = op.primitive.bind(*values, **op.primitive.get_bind_params(params))
    return made if op.primitive.multiple_results else [made]


class Loops(NamedTuple):
    """How to run a program's loops.

    Attributes:
        unroll: for the innermost scans that set none of their own.
        most_turns: after which a while loop gives up, and its real results are NaN.
    """

    unroll: int = 1
    most_turns: int | None = None


class _Replay:
    def __init__(self, program: Program, loops: Loops) -> None:
        self._types, (self._unroll, self._most_turns) = program.types, loops
        # A loop's counter must not be stacked with values that differ between chains.
        self._groups = not program.has_while
        self._manual = jax.sharding.get_abstract_mesh().manual_axes

    def _alike(self, values: Sequence[Array], *others: Any) -> list[Array]:
        """Inside `shard_map`, varying along every axis that one of them or the `others` does."""
        return vary(list(values), varying_axes((values, others))) if self._manual else list(values)

    def _bind(self, op: Op, *values: Array) -> list[Array]:
        if op.name == "pvary":
            return vary(list(values), tuple(a for a in op.params["axes"] if a in self._manual))
        return bound(op, self._alike(values))

    def _while(self, test: Any, body: Any, carry: list[Array]) -> list[Array]:
        """The test's result is carried. Under vmap JAX would compute it twice, and if the two round
        apart, a chain is neither advanced nor let go."""

        def turn(state: Any) -> Any:
            carry = body(*state[2])
            return test(*carry)[0], state[1] + 1, carry

        def going(state: Any) -> Array:
            return state[0] if most is None else state[0] & (state[1] < most)

        most = self._most_turns
        unfinished, _, carry = lax.while_loop(going, turn, (test(*carry)[0], 0, carry))
        if most is None:
            return carry
        return [jnp.where(unfinished, jnp.nan, x) if is_real(x) else x for x in carry]

    def _control(self, op: Op, inputs: list[Array], known: Values) -> Any:
        around = [known[v] for v in op.reads] if self._manual else []

        def call(block: Block, *values: Array) -> list[Array]:
            return self._alike(self.run(block, values, dict(known)), around)

        if op.name == "cond":
            return lax.switch(inputs[0], [functools.partial(call, block) for block in op.blocks])
        inputs = self._alike(inputs, around)
        if op.name == "while":
            test, body = (functools.partial(call, block) for block in op.blocks)
            return self._while(test, body, inputs)
        count, length, unroll = (op.params[name] for name in ("carried", "length", "unroll"))

        def turn(carry: list[Array], entries: list[Array]) -> tuple[list[Array], list[Array]]:
            made = call(op.blocks[0], *carry, *entries)
            return made[:count], made[count:]

        innermost = not any(inner.blocks for inner in op.blocks[0].ops)
        unroll = self._unroll if unroll == 1 and innermost else unroll
        ends = lax.scan(turn, inputs[:count], inputs[count:], length, op.params["reverse"], unroll)
        return [*ends[0], *ends[1]]

    def _together(self, ops: list[Op], known: Values) -> None:
        operands = list(zip(*(op.inputs for op in ops), strict=True))
        axes = [None if len(set(column)) == 1 else 0 for column in operands]
        values = [
            taken(known[column[0]]) if axis is None else stacked([known[v] for v in column])
            for column, axis in zip(operands, axes, strict=True)
        ]
        made = jax.vmap(functools.partial(self._bind, ops[0]), tuple(axes), axis_size=len(ops))
        stacks = made(*values)
        for number, op in enumerate(ops):
            known.update(zip(op.outputs, (Row(stack, number) for stack in stacks), strict=True))

    def run(self, block: Block, arguments: Sequence[Array], known: Values) -> list[Array]:
        known.update(zip(block.inputs, arguments, strict=True))
        for ops in in_groups(block, self._types) if self._groups else ([op] for op in block.ops):
            if len(ops) > 1:
                self._together(ops, known)
                continue
            op, values = ops[0], [known[v] for v in ops[0].inputs]
            if (made := on_many(op, values, self._types)) is None:
                values = list(map(taken, values))
                made = self._bind(op, *values) if op.primitive else self._control(op, values, known)
            known.update(zip(op.outputs, made, strict=True))
        return [jnp.asarray(taken(known[v])) for v in block.outputs]


def data_of(program: Program, data: list[Array]) -> Values:
    known = program.literals | dict(zip(program.arrays, data, strict=False))
    for variables, vector in zip(program.scalars, data[len(program.arrays) :], strict=True):
        known.update((variable, Row(vector, number)) for number, variable in enumerate(variables))
    return known


def block_of(program: Program, entry: Any) -> Block:
    """`entry` is a name, or the early inputs and the number of one of the value's two stages."""
    if isinstance(entry, str):
        return program.entries[entry].block
    return in_two_stages(program.entries["value"].block, program.types, entry[0])[entry[1]]


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def replay(
    program: Program, entry: Any, loops: Loops, data: list[Array], arguments: list[Array]
) -> list[Array]:
    return _Replay(program, loops).run(block_of(program, entry), arguments, data_of(program, data))
