"""Which elements of its operand a gather, a scatter or a dynamic slice addresses."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxmh.capture.program import Op, Type

NumPyArray = np.ndarray[Any, Any]

READS = frozenset({"gather", "dynamic_slice"})
ACCUMULATIONS = frozenset({"scatter-add", "scatter-sub"})
WRITES = ACCUMULATIONS | {"dynamic_update_slice", "scatter", "scatter-max", "scatter-min"}
WRITES |= {"scatter-mul"}


class Access(NamedTuple):
    """An indexing operation, as one window of its operand for each vector of start indices.

    Attributes:
        window_sizes: the window's length along each axis of the operand.
        indexed_axes: the operand axis of each component of a vector of start indices.
        index_variables: a scalar for each component, or one array with the components last.
        payload: the variable that holds all windows: the result of a read, the updates of a write.
        window_axes: for the payload axes that run within a window, the operand axis of each. The
            other payload axes run over the vectors of start indices.
        batch_axes: for the operand axes that `vmap` added, the matching axis of the start indices.
    """

    operand_shape: tuple[int, ...]
    window_sizes: tuple[int, ...]
    indexed_axes: tuple[int, ...]
    index_variables: tuple[int, ...]
    payload: int
    payload_shape: tuple[int, ...]
    window_axes: dict[int, int]
    batch_axes: dict[int, int]


def get_access(op: Op, types: list[Type]) -> Access:
    """Describe an operation in `READS` or `WRITES`."""
    operand_shape = types[op.inputs[0]][0]
    all_axes = tuple(range(len(operand_shape)))
    if op.name.startswith("dynamic"):
        payload = op.outputs[0] if op.name in READS else op.inputs[1]
        index_variables = op.inputs[1:] if op.name in READS else op.inputs[2:]
        indexed_axes, payload_window_axes, collapsed_axes, batch_axes = all_axes, all_axes, (), {}
    else:
        payload = op.outputs[0] if op.name in READS else op.inputs[2]
        index_variables = op.inputs[1:2]
        # The dimension numbers of gather and scatter have the same fields under other names.
        payload_window_axes, collapsed_axes, indexed_axes, *batching = op.params[
            "dimension_numbers"
        ]
        batch_axes = dict(zip(*batching, strict=True))
    payload_shape = types[payload][0]
    kept_axes = [axis for axis in all_axes if axis not in collapsed_axes and axis not in batch_axes]
    window_axes = dict(zip(payload_window_axes, kept_axes, strict=True))
    sizes = {axis: payload_shape[payload_axis] for payload_axis, axis in window_axes.items()}
    return Access(
        operand_shape=operand_shape,
        window_sizes=tuple(sizes.get(axis, 1) for axis in all_axes),
        indexed_axes=tuple(indexed_axes),
        index_variables=index_variables,
        payload=payload,
        payload_shape=payload_shape,
        window_axes=window_axes,
        batch_axes=batch_axes,
    )


def get_max_start(access: Access, axis: int) -> int:
    return int(access.operand_shape[axis] - access.window_sizes[axis])


def get_in_range_mask(access: Access, axis: int, start: NumPyArray) -> NumPyArray:
    return (start >= 0) & (start <= get_max_start(access, axis))


def expand_to_payload(access: Access, per_window: NumPyArray, loop_rank: int) -> NumPyArray:
    """Insert the window axes into an array that has one element for each window."""
    return np.expand_dims(per_window, tuple(loop_rank + axis for axis in access.window_axes))


def get_element_indices(
    access: Access, starts: dict[int, NumPyArray], loop_rank: int
) -> NumPyArray:
    """Return the flat index in the operand of each payload element, with the starts clamped.

    `starts` has the start indices of every indexed axis. They and the result have loop axes.
    """
    coordinates = np.indices(access.payload_shape, sparse=True)
    index_axes = [axis for axis in range(len(coordinates)) if axis not in access.window_axes]
    offsets = [
        (axis, coordinates[payload_axis]) for payload_axis, axis in access.window_axes.items()
    ]
    offsets += [(axis, coordinates[index_axes[i]]) for axis, i in access.batch_axes.items()]
    for axis, start in starts.items():
        clamped = np.clip(start.astype(np.int64), 0, get_max_start(access, axis))
        offsets.append((axis, expand_to_payload(access, clamped, loop_rank)))
    indices = np.zeros((1,) * loop_rank + access.payload_shape, np.int64)
    for axis, offset in offsets:
        indices = indices + offset * math.prod(access.operand_shape[axis + 1 :])
    return indices
