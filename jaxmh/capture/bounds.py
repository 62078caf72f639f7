"""Find indices in the data that JAX would silently clamp or drop."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxmh.capture.addressing import (
    ACCUMULATIONS,
    READS,
    Access,
    NumPyArray,
    expand_to_payload,
    get_access,
    get_in_range_mask,
)
from jaxmh.capture.dataflow import DataValues
from jaxmh.capture.index_sites import IndexSite
from jaxmh.capture.liveness import Liveness
from jaxmh.capture.program import Op
from jaxmh.capture.sensitivity import is_fill_ignored


class _Violation(NamedTuple):
    """The start indices of one operation along one axis, of which some are out of range."""

    op: Op
    site: IndexSite
    access: Access
    axis: int
    starts: NumPyArray


def _get_relevant_mask(op: Op, access: Access, liveness: Liveness, loop_rank: int) -> NumPyArray:
    """Return the payload elements whose index can affect the function's results."""
    live = liveness.get_live_mask(op.outputs[0])
    if op.name in READS:
        return live
    # A misplaced write changes the result wherever it was meant to go, unless it adds zero.
    is_result_live = live.any(axis=tuple(range(loop_rank, live.ndim)))
    relevant = is_result_live.reshape(is_result_live.shape + (1,) * len(access.payload_shape))
    if op.name in ACCUMULATIONS:
        return relevant & ~liveness.get_zero_mask(access.payload)
    return relevant


def _describe_error(op: Op, site: IndexSite, access: Access, axis: int, start: int) -> str:
    length, window_size = access.operand_shape[axis], access.window_sizes[axis]
    index = start - length if start < 0 and site.wraps_negative else start
    subject = (
        f"Index {index}" if window_size == 1 else f"A slice of {window_size} from index {index}"
    )
    action = (
        "read another element or a fill value" if op.name in READS else "drop or move the update"
    )
    return (
        f"{subject} is out of range for an axis of length {length}, in an array of shape "
        f"{access.operand_shape} at {site.location}. JAX would silently {action}. Indices start at "
        "0, so subtract 1 from ids that start at 1. If this is intended, clip the indices or pass "
        'mode=, as in x.at[ids].get(mode="clip") or x.at[ids].add(y, mode="drop").'
    )


def _iterate_violations(values: DataValues) -> Iterator[_Violation]:
    for op in values.graph.block.walk():
        if op.index_site is None:
            continue
        access = get_access(op, values.graph.types)
        for axis, starts in values.get_start_indices(op).items():
            if not get_in_range_mask(access, axis, starts).all():
                yield _Violation(op, op.index_site, access, axis, starts)


def find_index_error(values: DataValues) -> str | None:
    """Describe the first out-of-range index that follows from the data and can affect a result."""
    if not (violations := list(_iterate_violations(values))):
        return None
    liveness = Liveness(values, [violation.op.outputs[0] for violation in violations])
    loop_rank = values.graph.loop_rank
    for op, site, access, axis, starts in violations:
        payload_starts = expand_to_payload(access, starts, loop_rank)
        relevant = _get_relevant_mask(op, access, liveness, loop_rank)
        invalid = relevant & ~get_in_range_mask(access, axis, payload_starts)
        if invalid.any() and not is_fill_ignored(values.graph, values.data, op):
            first_start = np.broadcast_to(payload_starts, invalid.shape).flat[invalid.argmax()]
            return _describe_error(op, site, access, axis, int(first_start))
    return None
