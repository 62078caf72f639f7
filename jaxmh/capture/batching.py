"""Do many like operations as one, so that a thousand scalar leaves cost what one vector does."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmh.base.arrays import Array, rows
from jaxmh.capture.program import MANY, Block, Op, Type

_SIGNS = {"add": (1, 1), "add_any": (1, 1), "sub": (1, -1)}


def with_sums(block: Block, types: list[Type]) -> Block:
    """With each long chain of additions and subtractions as one "sum"."""
    if len(block.ops) < MANY:
        return block
    uses = collections.Counter([*(v for op in block.ops for v in op.reads), *block.outputs])
    links = {
        op.outputs[0]: op
        for op in block.ops
        if op.name in _SIGNS and all(types[v] == types[op.outputs[0]] for v in op.inputs)
    }
    ops, absorbed = [], set()
    for op in reversed(block.ops):
        if op.outputs and op.outputs[0] in links and op.outputs[0] not in absorbed:
            terms, waiting = [], [(op.outputs[0], 1)]
            while waiting:
                variable, sign = waiting.pop()
                if variable == op.outputs[0] or (variable in links and uses[variable] == 1):
                    absorbed.add(variable)
                    pairs = zip(links[variable].inputs, _SIGNS[links[variable].name], strict=True)
                    waiting += [(v, sign * own) for v, own in pairs][::-1]
                else:
                    terms.append((variable, sign))
            if len(terms) >= MANY and types[op.outputs[0]][1].kind == "f":
                inputs, signs = zip(*terms, strict=True)
                op = Op("sum", None, {"signs": signs}, ("sum", signs), inputs, op.outputs)
        ops.append(op)
    return Block(block.inputs, ops[::-1], block.outputs).pruned()


def in_groups(block: Block, types: list[Type]) -> list[list[Op]]:
    """The operations in an order that works, with many like ones at one depth as a group."""
    depths: dict[int, int] = {}
    alike = collections.defaultdict(list)
    for op in block.ops:
        depth = 1 + max((depths.get(v, 0) for v in op.reads), default=0)
        depths.update(dict.fromkeys(op.outputs, depth))
        alone = op.primitive is None or "callback" in op.name or not 0 < len(op.inputs) < MANY
        alike[depth, op.outputs if alone else (op.kind, *(types[v] for v in op.inputs))].append(op)
    if any(op.pinned for op in block.ops) or all(len(ops) < MANY for ops in alike.values()):
        return [[op] for op in block.ops]
    ordered = [alike[key] for key in sorted(alike, key=lambda key: key[0])]
    return [g for ops in ordered for g in ([ops] if len(ops) >= MANY else [[op] for op in ops])]


class Row(NamedTuple):
    """`stack[number]`, not yet taken."""

    stack: Array
    number: int


def taken(value: Any) -> Array:
    if not isinstance(value, Row):
        return value
    return lax.index_in_dim(value.stack, value.number, keepdims=False)


def _pick(array: Array, places: Array) -> Array:
    first, flat = int(places.flat[0]), places.ravel()
    if (np.diff(flat) == 1).all():
        return array[first : first + len(flat)].reshape(*places.shape, *array.shape[1:])
    return rows(array, places.astype(np.int32))


def stacked(values: Sequence[Any]) -> Array:
    """Arrays and rows of one type along a new first axis, without taking the rows one by one."""
    offsets: dict[int, int] = {}
    parts, places, total = [], [], 0
    for value in values:
        source, number = value if isinstance(value, Row) else (value, 0)
        key = 2 * id(source) + isinstance(value, Row)
        if key not in offsets:
            parts.append(source if isinstance(value, Row) else jnp.expand_dims(source, 0))
            offsets[key], total = total, total + len(parts[-1])
        places.append(offsets[key] + number)
    return _pick(lax.concatenate(parts, 0), np.array(places))


def _by_length(lengths: Sequence[int]) -> list[tuple[list[int], Array]]:
    """For pieces that lie end to end: those of each length, and the places of their entries."""
    firsts, groups = np.r_[0, np.cumsum(lengths)], collections.defaultdict(list)
    for index, length in enumerate(lengths):
        groups[int(length)].append(index)
    return [(group, firsts[group][:, None] + np.arange(n)) for n, group in groups.items()]


def on_many(op: Op, values: list[Any], types: list[Type]) -> list[Any] | None:
    """The results of an operation that joins or parts many values, or None for any other."""
    if op.name == "sum":
        terms, signs = stacked(values), np.array(op.params["signs"])
        if (signs < 0).any():
            terms = jnp.where((signs < 0).reshape(-1, *[1] * (terms.ndim - 1)), -terms, terms)
        return [terms.sum(axis=0)]
    many = op.inputs if len(op.inputs) >= MANY else op.outputs
    if len(many) < MANY or op.params.get("axis", op.params.get("dimension")) != 0:
        return None
    if op.name == "stack":
        return [stacked(values)]
    if op.name == "unstack":
        return list(map(Row, itertools.repeat(taken(values[0])), range(len(many))))
    if op.name not in ("concatenate", "split") or not all(types[v][0][0] for v in many):
        return None
    groups = _by_length([types[v][0][0] for v in many])
    if op.name == "concatenate":
        parts = [lax.collapse(stacked([values[i] for i in group]), 0, 2) for group, _ in groups]
        order = np.concatenate([places.ravel() for _, places in groups]).argsort()
        return [_pick(lax.concatenate(parts, 0), order)]
    whole, pieces = taken(values[0]), {}
    for group, places in groups:
        stack = _pick(whole, places)
        pieces.update({index: Row(stack, number) for number, index in enumerate(group)})
    return [pieces[index] for index in range(len(many))]
