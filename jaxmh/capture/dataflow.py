"""The values in a program that follow from its data alone, in every iteration of its scans.

Every array here has one leading loop axis for each level of nested scans, of length 1 where the
value is the same in all iterations. So a scan costs one vectorised evaluation of its body.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxmh.capture.addressing import (
    READS,
    NumPyArray,
    get_access,
    get_element_indices,
    get_in_range_mask,
)
from jaxmh.capture.folding import REARRANGEMENTS, in_numpy
from jaxmh.capture.program import Block, Op, Type
from jaxmh.capture.replay import bound

# Their operands are scalars or have the shape of their result.
ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge
    gt igamma igammac integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg not
    or polygamma pow rem round rsqrt select_n sign sin sinh sqrt square stop_gradient sub sum tan
    tanh xor""".split()  # noqa: SIM905
)


class DataflowGraph:
    """How the variables of a block are defined. It holds no data, so a cached trace can keep it.

    Attributes:
        producers: the operation that defines each variable, other than a block's inputs.
        depths: for each variable, the number of scans around its definition.
        scan_inputs: for each input of a scan's body, the scan and the input's position.
        loop_rank: the number of loop axes.
    """

    def __init__(self, block: Block, types: list[Type]) -> None:
        self.block, self.types = block, types
        self.producers: dict[int, Op] = {}
        self.depths: dict[int, int] = {}
        self.scan_inputs: dict[int, tuple[Op, int]] = {}
        self._register_block(block, depth=0)
        self.loop_rank = max(self.depths.values(), default=0)

    def _register_block(self, block: Block, depth: int) -> None:
        self.depths.update(dict.fromkeys(block.inputs, depth))
        for op in block.ops:
            # A view of data is listed outside all loops first, and again where it is used.
            for variable in op.outputs:
                self.producers.setdefault(variable, op)
                self.depths.setdefault(variable, depth)
            if op.name == "scan":
                body_inputs = enumerate(op.blocks[0].inputs)
                self.scan_inputs.update({v: (op, position) for position, v in body_inputs})
            for inner_block in op.blocks:
                self._register_block(inner_block, depth + (op.name == "scan"))

    def get_shape(self, variable: int) -> tuple[int, ...]:
        return self.types[variable][0]

    def add_loop_axes(self, array: Any) -> NumPyArray:
        return np.asarray(array)[(None,) * self.loop_rank + (...,)]

    def align_rank(self, array: NumPyArray, variable: int) -> NumPyArray:
        """Append axes to a scalar operand, so that it broadcasts against `variable`."""
        missing_rank = self.loop_rank + len(self.get_shape(variable)) - array.ndim
        return array.reshape(array.shape + (1,) * missing_rank)

    def flatten_elements(self, array: NumPyArray) -> NumPyArray:
        """Return the array with one axis after its loop axes."""
        size = math.prod(array.shape[self.loop_rank :])
        return array.reshape(*array.shape[: self.loop_rank], size)

    def get_source_indices(self, op: Op) -> list[NumPyArray] | None:
        """For each result of an operation that only moves elements, the index of each element in
        the concatenation of the flattened operands. None for any other operation."""
        if op.name not in REARRANGEMENTS and op.name not in ("pad", "split", "tile", "unstack"):
            return None
        operands, offset = [], 0
        for shape in map(self.get_shape, op.inputs):
            size = math.prod(shape)
            operands.append(np.arange(offset, offset + size, dtype=np.int32).reshape(shape))
            offset += size
        index_types: Any = {
            v: (self.get_shape(v), np.dtype(np.int32)) for v in op.inputs + op.outputs
        }
        if (indices := in_numpy(op, index_types, operands)) is not None:
            return [indices]
        return list(map(np.asarray, bound(op, operands)))

    def rearrange(self, indices: NumPyArray, operands: Sequence[NumPyArray]) -> NumPyArray:
        """Apply one result of `get_source_indices` to operands that have loop axes."""
        flat_operands = list(map(self.flatten_elements, operands))
        loop_shape = np.broadcast_shapes(*(x.shape[:-1] for x in flat_operands))
        parts = [np.broadcast_to(x, (*loop_shape, x.shape[-1])) for x in flat_operands]
        return np.concatenate(parts, axis=-1)[..., indices]

    def get_counter_update(self, scan: Op, position: int) -> tuple[int, int] | None:
        """For a carry to which each iteration adds the same value, that variable and its sign."""
        body = scan.blocks[0]
        carry, update = body.inputs[position], self.producers.get(body.outputs[position])
        if update is None or update.name not in ("add", "sub") or self.types[carry][1].kind == "f":
            return None
        left, right = update.inputs
        if update.name == "add" and right == carry:
            left, right = right, left
        if left != carry or self.depths.get(right, 0) >= self.depths[carry]:
            return None
        return right, 1 if update.name == "add" else -1


def _to_numpy(value: Any, dtype: Any) -> NumPyArray | None:
    is_concrete = not isinstance(value, jax.core.Tracer)
    if not (is_concrete and getattr(value, "is_fully_addressable", True)):
        return None
    if not isinstance(dtype, np.dtype):  # a random key
        return None
    with np.errstate(over="ignore"):
        return np.asarray(value).astype(dtype, copy=False)


class DataValues:
    """Evaluates variables on demand, so that only what a check reads is computed or transferred."""

    def __init__(self, graph: DataflowGraph, data: dict[int, Any]) -> None:
        self.graph, self.data = graph, data
        self._data = {v: x for v, x in data.items() if not isinstance(x, jax.core.Tracer)}
        self._values: dict[int, NumPyArray | None] = {}
        self._determined: set[int] = set(self._data)
        self._mark_determined(graph.block)

    def _get_dependencies(self, variable: int) -> Sequence[int] | None:
        """Return the variables from which it is computed, or None if it cannot be."""
        if variable in self._data:
            return ()
        if variable in self.graph.scan_inputs:
            scan, position = self.graph.scan_inputs[variable]
            if position >= scan.params["carried"]:
                return [scan.inputs[position]]
            update = self.graph.get_counter_update(scan, position)
            return None if update is None else [scan.inputs[position], update[0]]
        op = self.graph.producers.get(variable)
        if op is None or op.primitive is None or op.pinned or "callback" in op.name:
            return None
        return op.inputs

    def _mark_determined(self, block: Block) -> None:
        def mark_variables(variables: Sequence[int]) -> None:
            for variable in variables:
                dependencies = self._get_dependencies(variable)
                if dependencies is not None and self._determined.issuperset(dependencies):
                    self._determined.add(variable)

        mark_variables(block.inputs)
        for op in block.ops:
            mark_variables(op.outputs)
            for inner_block in op.blocks:
                self._mark_determined(inner_block)

    def get_value(self, variable: int) -> NumPyArray | None:
        """Return its value, or None if that depends on an argument or on traced data."""
        if variable not in self._determined:
            return None
        pending = [variable]  # a stack, since an unrolled loop is deeper than Python can recurse
        while pending:
            dependencies = self._get_dependencies(pending[-1]) or ()
            if missing := [v for v in dependencies if v not in self._values]:
                pending += missing
            elif (current := pending.pop()) not in self._values:
                self._values[current] = self._evaluate(current, dependencies)
        return self._values[variable]

    def get_start_indices(self, op: Op) -> dict[int, NumPyArray]:
        """For an indexing operation, the known start indices by the axis of its operand."""
        access, starts = get_access(op, self.graph.types), {}
        if op.name.startswith("dynamic"):
            for axis, variable in zip(access.indexed_axes, access.index_variables, strict=True):
                starts[axis] = self.get_value(variable)
            return {axis: start for axis, start in starts.items() if start is not None}
        # In `x[ids, k]` the columns are concatenated, and `ids` may be known although `k` is not.
        parts, rank = access.index_variables, len(self.graph.get_shape(access.index_variables[0]))
        producer = self.graph.producers.get(parts[0])
        is_concatenated = producer is not None and producer.name == "concatenate"
        if parts[0] not in self._data and producer and is_concatenated:
            parts = producer.inputs if producer.params["dimension"] == rank - 1 else parts
        axes = iter(access.indexed_axes)
        for part in parts:
            columns = self.get_value(part)
            for column in range(self.graph.get_shape(part)[-1]):
                starts[next(axes)] = None if columns is None else columns[..., column]
        return {axis: start for axis, start in starts.items() if start is not None}

    def _evaluate(self, variable: int, dependencies: Sequence[int]) -> NumPyArray | None:
        graph = self.graph
        if variable in self._data:
            value = _to_numpy(self._data[variable], graph.types[variable][1])
            return None if value is None else graph.add_loop_axes(value)
        operands = [x for x in map(self._values.get, dependencies) if x is not None]
        if len(operands) < len(dependencies) or not isinstance(graph.types[variable][1], np.dtype):
            return None
        if variable in graph.scan_inputs:
            return self._evaluate_scan_input(variable, operands)
        op = graph.producers[variable]
        value = self._evaluate_in_numpy(op, operands)
        return self._evaluate_in_xla(op, operands, variable) if value is None else value

    def _evaluate_scan_input(self, variable: int, operands: list[NumPyArray]) -> NumPyArray:
        graph = self.graph
        (scan, position), loop_axis = graph.scan_inputs[variable], graph.depths[variable] - 1
        if position >= scan.params["carried"]:
            return operands[0].swapaxes(loop_axis, graph.loop_rank).squeeze(graph.loop_rank)
        initial, step = operands
        _, sign = graph.get_counter_update(scan, position) or (None, 0)
        iterations = np.arange(scan.params["length"])[:: -1 if scan.params["reverse"] else 1]
        iterations = iterations.reshape(-1, *[1] * (initial.ndim - loop_axis - 1))
        increments = sign * iterations * graph.align_rank(step, variable)
        return (initial + increments).astype(initial.dtype)

    def _evaluate_in_numpy(self, op: Op, operands: list[NumPyArray]) -> NumPyArray | None:
        graph, loop_rank = self.graph, self.graph.loop_rank
        if op.name in READS:
            return self._read_elements(op, operands[0])
        if all(math.prod(x.shape[:loop_rank]) == 1 for x in operands):
            value = in_numpy(op, graph.types, [x.reshape(x.shape[loop_rank:]) for x in operands])
            return None if value is None else graph.add_loop_axes(value)
        if op.name in ELEMENTWISE:
            value = in_numpy(
                op, graph.types, [graph.align_rank(x, op.outputs[0]) for x in operands]
            )
            if value is None:
                return None
            return np.broadcast_to(value, value.shape[:loop_rank] + graph.get_shape(op.outputs[0]))
        if len(op.outputs) == 1 and (indices := graph.get_source_indices(op)):
            return graph.rearrange(indices[0], operands)
        return None

    def _read_elements(self, op: Op, operand: NumPyArray) -> NumPyArray | None:
        graph = self.graph
        access, starts = get_access(op, graph.types), self.get_start_indices(op)
        if not all(get_in_range_mask(access, *item).all() for item in starts.items()):
            return None  # the result depends on the mode
        indices = get_element_indices(access, starts, graph.loop_rank)
        flat_indices = graph.flatten_elements(indices)
        elements = np.take_along_axis(graph.flatten_elements(operand), flat_indices, axis=-1)
        return elements.reshape(elements.shape[:-1] + graph.get_shape(op.outputs[0]))

    def _evaluate_in_xla(self, op: Op, operands: list[NumPyArray], variable: int) -> NumPyArray:
        def evaluate(*values: Any) -> Any:
            return bound(op, values)[op.outputs.index(variable)]

        loop_rank = self.graph.loop_rank
        loop_shape = np.broadcast_shapes((1,) * loop_rank, *(x.shape[:loop_rank] for x in operands))
        values, in_axes = [], []
        for operand in operands:
            shape, varies = operand.shape[loop_rank:], math.prod(operand.shape[:loop_rank]) != 1
            if varies:
                operand = np.broadcast_to(operand, loop_shape + shape)
            values.append(operand.reshape((math.prod(loop_shape), *shape) if varies else shape))
            in_axes.append(0 if varies else None)
        function = jax.vmap(evaluate, tuple(in_axes)) if 0 in in_axes else evaluate
        return np.asarray(function(*values)).reshape(loop_shape + self.graph.get_shape(variable))
