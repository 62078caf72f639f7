"""Which elements of a program's variables can affect its results.

An element is live unless the data alone show that it is discarded: by `where` or `cond`, by a
factor of zero, or by indexing that leaves it out. An operation without a rule here keeps all the
elements of its operands live. Masks have the loop axes of `dataflow.py`.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxmh.capture.addressing import (
    READS,
    WRITES,
    NumPyArray,
    expand_to_payload,
    get_access,
    get_element_indices,
    get_in_range_mask,
)
from jaxmh.capture.dataflow import ELEMENTWISE, DataValues
from jaxmh.capture.program import Block, Op

_REDUCTIONS = {f"reduce_{name}" for name in ("and", "max", "min", "or", "prod", "sum")}
_ZERO_IF_ANY_OPERAND_IS = {"and", "convert_element_type", "mul", "neg"}
_MAX_ZERO_SEARCH_DEPTH = 32  # operations between a mask and its use; it bounds the recursion


def _add_dependents(block: Block, variables: set[int]) -> None:
    """Extend `variables` by all that may be computed from them, in nested blocks too."""
    for op in block.ops:
        for inner_block in op.blocks:
            _add_dependents(inner_block, variables)
        inner_outputs = [v for inner_block in op.blocks for v in inner_block.outputs]
        if variables.isdisjoint([*op.inputs, *inner_outputs]):
            continue
        variables.update(op.outputs)
        for inner_block in op.blocks:  # a loop passes its results to the next iteration
            variables.update(inner_block.inputs)
            _add_dependents(inner_block, variables)


class Liveness:
    """A backward pass over the program.

    Args:
        queried: the variables whose masks are needed. The pass visits only what depends on them.
        ignores: whether to leave out one operation's use of one variable.
    """

    def __init__(
        self,
        values: DataValues,
        queried: Iterable[int],
        ignores: Callable[[Op, int], bool] = lambda op, variable: False,
    ) -> None:
        self._values, self._graph, self._ignores = values, values.graph, ignores
        self._dependents = set(queried)
        _add_dependents(self._graph.block, self._dependents)
        self._masks: dict[int, NumPyArray] = {}
        self._zero_masks: dict[int, NumPyArray] = {}
        for variable in self._graph.block.outputs:
            self._mark(variable, self._fill_mask(variable, True))
        self._visit_block(self._graph.block)

    def get_live_mask(self, variable: int) -> NumPyArray:
        return self._masks.get(variable, self._fill_mask(variable, False))

    def get_zero_mask(self, variable: int, depth: int = 0) -> NumPyArray:
        """Return which elements are zero or False, whatever the program's arguments."""
        if depth > _MAX_ZERO_SEARCH_DEPTH:
            return self._fill_mask(variable, False)
        if variable not in self._zero_masks:
            self._zero_masks[variable] = self._find_zeros(variable, depth + 1)
        return self._zero_masks[variable]

    def _find_zeros(self, variable: int, depth: int) -> NumPyArray:
        graph, zeros = self._graph, self._fill_mask(variable, False)
        if (value := self._values.get_value(variable)) is not None:
            return value == 0
        if (op := graph.producers.get(variable)) is None:
            return zeros

        def get_operand_zeros(operand: int) -> NumPyArray:
            return graph.align_rank(self.get_zero_mask(operand, depth), variable)

        if op.name in _ZERO_IF_ANY_OPERAND_IS:
            return functools.reduce(np.logical_or, map(get_operand_zeros, op.inputs), zeros)
        if op.name == "select_n":
            zeros = ~zeros
            for case, operand in enumerate(op.inputs[1:]):
                zeros = zeros & (get_operand_zeros(operand) | ~self._get_case_mask(op, case, depth))
            return zeros
        if indices := graph.get_source_indices(op):
            operand_zeros = [self.get_zero_mask(operand, depth) for operand in op.inputs]
            return graph.rearrange(indices[op.outputs.index(variable)], operand_zeros)
        return zeros

    def _get_case_mask(self, op: Op, case: int, depth: int = 0) -> NumPyArray:
        """Return where a `select_n` or a `cond` may choose this case."""
        selector, case_count = op.inputs[0], len(op.blocks) or len(op.inputs) - 1
        if (value := self._values.get_value(selector)) is not None:
            mask = np.clip(value.astype(np.int32), 0, case_count - 1) == case
        elif case == 0:
            mask = self._fill_mask(selector, True)
        else:
            mask = ~self.get_zero_mask(selector, depth)
        return mask if op.blocks else self._graph.align_rank(mask, op.outputs[0])

    def _fill_mask(self, variable: int, value: bool) -> NumPyArray:
        return np.broadcast_to(
            value, (1,) * self._graph.loop_rank + self._graph.get_shape(variable)
        )

    def _mark(self, variable: int, mask: NumPyArray) -> None:
        """Add live elements. `mask` broadcasts against the variable, unless that is a scalar."""
        if variable not in self._dependents:
            return
        graph, shape = self._graph, self._graph.get_shape(variable)
        if not shape:
            mask = graph.flatten_elements(mask).any(axis=-1)
        inner_loop_axes = tuple(range(graph.depths.get(variable, 0), graph.loop_rank))
        if inner_loop_axes:
            mask = mask.any(axis=inner_loop_axes, keepdims=True)
        if mask.any():
            self._masks[variable] = self.get_live_mask(variable) | graph.align_rank(mask, variable)

    def _select_elements(self, variable: int, indices: NumPyArray, mask: NumPyArray) -> NumPyArray:
        """Return a mask for `variable` that is set at the flat `indices` where `mask` is."""
        graph, shape = self._graph, self._graph.get_shape(variable)
        indices, mask = np.broadcast_arrays(*map(graph.flatten_elements, (indices, mask)))
        depth = graph.depths.get(variable, 0)
        selected = np.zeros((*mask.shape[:depth], math.prod(shape)), bool)
        selected[(*np.nonzero(mask)[:depth], indices[mask])] = True
        return selected.reshape(mask.shape[:depth] + (1,) * (graph.loop_rank - depth) + shape)

    def _get_live_iterations(self, op: Op) -> NumPyArray:
        """Return in which iterations any element of its results is live."""
        masks = (self._graph.flatten_elements(self.get_live_mask(v)) for v in op.outputs)
        return functools.reduce(np.logical_or, (mask.any(axis=-1) for mask in masks))

    def _visit_block(self, block: Block) -> None:
        for op in reversed(block.ops):
            if self._masks.keys().isdisjoint(op.outputs):
                continue
            if op.blocks:
                self._visit_control_flow(op)
                continue
            if self._dependents.isdisjoint(op.inputs):
                continue
            masks = self._get_operand_masks(op)
            for position, variable in enumerate(op.inputs):
                if not self._ignores(op, variable):
                    mask = masks[position] if position in masks else self._get_live_iterations(op)
                    self._mark(variable, mask)

    def _get_operand_masks(self, op: Op) -> dict[int, NumPyArray]:
        """Return masks by operand position. An operand that is left out is wholly live."""
        graph, result = self._graph, op.outputs[0]
        live = self.get_live_mask(result)
        if op.name == "select_n":
            cases = range(len(op.inputs) - 1)
            return {0: live} | {case + 1: live & self._get_case_mask(op, case) for case in cases}
        if op.name in ("and", "mul"):
            zeros = [graph.align_rank(self.get_zero_mask(v), result) for v in op.inputs]
            return {0: live & ~zeros[1], 1: live & ~zeros[0]}
        if op.name in ELEMENTWISE:
            return dict.fromkeys(range(len(op.inputs)), live)
        if op.name in _REDUCTIONS:
            reduced_axes = tuple(graph.loop_rank + axis for axis in op.params["axes"])
            return {0: np.expand_dims(live, reduced_axes)}
        if op.name == "dot_general":
            return self._get_product_masks(op, live)
        if op.name in READS or op.name in WRITES:
            return self._get_indexing_masks(op, live)
        if source_indices := graph.get_source_indices(op):
            return self._get_rearrangement_masks(op, source_indices)
        return {}

    def _get_rearrangement_masks(
        self, op: Op, source_indices: list[NumPyArray]
    ) -> dict[int, NumPyArray]:
        graph, masks, offset = self._graph, {}, 0
        indices = graph.add_loop_axes(np.concatenate([x.ravel() for x in source_indices]))
        live = graph.rearrange(np.arange(indices.size), list(map(self.get_live_mask, op.outputs)))
        for position, variable in enumerate(op.inputs):
            size = math.prod(graph.get_shape(variable))
            is_from_operand = (indices >= offset) & (indices < offset + size)
            masks[position] = self._select_elements(
                variable, indices - offset, live & is_from_operand
            )
            offset += size
        return masks

    def _get_product_masks(self, op: Op, live: NumPyArray) -> dict[int, NumPyArray]:
        (left_summed, right_summed), (left_batch, right_batch) = op.params["dimension_numbers"]
        left_rank, right_rank = (len(self._graph.get_shape(v)) for v in op.inputs)
        shared = dict(zip((*right_summed, *right_batch), (*left_summed, *left_batch), strict=True))
        left_labels = list(range(left_rank))
        right_labels = [shared.get(axis, left_rank + axis) for axis in range(right_rank)]
        free_labels = [x for x in left_labels + right_labels if x not in shared.values()]
        left: Any = [..., *left_labels]
        right: Any = [..., *right_labels]
        result: Any = [..., *left_batch, *free_labels]
        left_nonzero, right_nonzero = (~self.get_zero_mask(v) for v in op.inputs)
        return {
            0: np.einsum(live, result, right_nonzero, right, left),
            1: np.einsum(live, result, left_nonzero, left, right),
        }

    def _get_indexing_masks(self, op: Op, live: NumPyArray) -> dict[int, NumPyArray]:
        graph = self._graph
        access, starts = get_access(op, graph.types), self._values.get_start_indices(op)
        masks = {} if op.name in READS else {0: live}
        if op.name == "gather":
            window_axes = tuple(graph.loop_rank + axis for axis in access.window_axes)
            masks[1] = live.any(axis=window_axes)[..., None]
        if len(starts) < len(access.indexed_axes):
            return masks
        indices = get_element_indices(access, starts, graph.loop_rank)
        if op.name in READS:
            return masks | {0: self._select_elements(op.inputs[0], indices, live)}
        flat_live, flat_indices = graph.flatten_elements(live), graph.flatten_elements(indices)
        updates = np.take_along_axis(flat_live, flat_indices, axis=-1)
        updates = updates.reshape(updates.shape[:-1] + access.payload_shape)
        if op.name.startswith("scatter") and op.params["mode"].name != "CLIP":
            for axis, start in starts.items():
                in_range = get_in_range_mask(access, axis, start)
                updates = updates & expand_to_payload(access, in_range, graph.loop_rank)
        return masks | {1 if op.name.startswith("dynamic") else 2: updates}

    def _visit_control_flow(self, op: Op) -> None:
        iterations = self._get_live_iterations(op)
        if op.name == "scan":
            self._visit_scan(op, iterations)
            return
        for case, block in enumerate(op.blocks):
            for position, variable in enumerate(block.outputs):
                if op.name == "cond":
                    is_taken = self._graph.align_rank(self._get_case_mask(op, case), variable)
                    self._mark(variable, self.get_live_mask(op.outputs[position]) & is_taken)
                else:
                    self._mark(variable, iterations)
            self._visit_block(block)
        for variable in op.inputs:
            self._mark(variable, iterations)

    def _visit_scan(self, op: Op, iterations: NumPyArray) -> None:
        graph, body, carry_count = self._graph, op.blocks[0], op.params["carried"]
        loop_axis, length = graph.depths[op.outputs[0]], op.params["length"]
        # The next iteration may read all of a carry. The last one's is the result of the scan.
        has_successor = np.arange(length) != (0 if op.params["reverse"] else length - 1)
        has_successor = has_successor.reshape(-1, *[1] * (graph.loop_rank - loop_axis - 1))
        for position, variable in enumerate(body.outputs):
            live = self.get_live_mask(op.outputs[position])
            if position < carry_count:
                live = live | graph.align_rank(iterations & has_successor, variable)
            else:
                live = live.swapaxes(loop_axis, graph.loop_rank).squeeze(graph.loop_rank)
            self._mark(variable, live)
        self._visit_block(body)
        for position, variable in enumerate(op.inputs):
            if position < carry_count:
                self._mark(variable, iterations)
            else:
                live = np.expand_dims(self.get_live_mask(body.inputs[position]), graph.loop_rank)
                self._mark(variable, live.swapaxes(loop_axis, graph.loop_rank))
