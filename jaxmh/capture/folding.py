"""Operations on data alone, done in NumPy to spare a compilation.

An operation is folded only if its primitive, all its parameters and all its dtypes are listed
here, and NumPy and XLA agree on its operands. Everything else is left to XLA.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxmh.capture.program import Op, Type


def _log_gamma(x: Any) -> Any:
    from scipy.special import gammaln

    return np.where(np.isinf(x), np.inf, gammaln(x))


def _divide(numerator: Any, denominator: Any) -> Any:
    if numerator.dtype.kind == "f":
        return numerator / denominator
    # XLA rounds an integer quotient towards zero, and NumPy towards -inf.
    return (numerator - np.fmod(numerator, denominator)) // denominator


def _select(which: Any, *cases: Any) -> Any:
    result = cases[0]
    for index, case in enumerate(cases[1:], 1):
        result = np.where(which if which.dtype == bool else which >= index, case, result)
    return result


def _broadcast(op: Op, shape: Any, x: Any) -> Any:
    sizes = dict(zip(op.params["broadcast_dimensions"], x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _iota(op: Op, shape: Any) -> Any:
    return np.broadcast_to(np.indices(shape, sparse=True)[op.params["dimension"]], shape)


def _slice(op: Op, shape: Any, x: Any) -> Any:
    strides = op.params["strides"] or [1] * x.ndim
    return x[tuple(map(slice, op.params["start_indices"], op.params["limit_indices"], strides))]


_ELEMENTWISE: dict[str, Any] = {
    name: getattr(np, name)
    for name in ["abs", "add", "exp", "log", "log1p", "sqrt", "square", "tanh"]
} | {
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "neg": np.negative,
    "pow": np.power,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "is_finite": np.isfinite,
    "lgamma": _log_gamma,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "convert_element_type": np.asarray,
    "select_n": _select,
}

# These are also given the operation and the shape of its result.
_SHAPED: dict[str, Callable[..., Any]] = {
    "integer_pow": lambda op, _, x: x ** op.params["y"],
    "broadcast_in_dim": _broadcast,
    "iota": _iota,
    "slice": _slice,
    "squeeze": lambda _, shape, x: x.reshape(shape),
    "reshape": lambda _, shape, x: x.reshape(shape),
    "rev": lambda op, _, x: np.flip(x, op.params["dimensions"]),
    "transpose": lambda op, _, x: x.transpose(op.params["permutation"]),
    "stack": lambda op, _, *parts: np.stack(parts, op.params["axis"]),
    "concatenate": lambda op, _, *parts: np.concatenate(parts, op.params["dimension"]),
    "reduce_sum": lambda op, _, x: x.sum(op.params["axes"], float if x.dtype.kind == "f" else None),
}

# The parameters that the functions above implement. Any other parameter must be None.
_IMPLEMENTED_PARAMETERS = {
    "convert_element_type": {"new_dtype", "weak_type"},
    "integer_pow": {"y"},
    "broadcast_in_dim": {"shape", "broadcast_dimensions"},
    "iota": {"dtype", "shape", "dimension"},
    "slice": {"start_indices", "limit_indices", "strides"},
    "squeeze": {"dimensions"},
    "reshape": {"new_sizes"},
    "rev": {"dimensions"},
    "transpose": {"permutation"},
    "stack": {"axis"},
    "concatenate": {"dimension"},
    "reduce_sum": {"axes"},
}
_PLACEMENT_PARAMETERS = {"sharding", "out_sharding"}  # which do not affect a value

# XLA computes narrower floats in float32 and may skip the rounding between two operations.
_DTYPES = frozenset(
    map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"])
)

# Each element of their result is a copy of one element of an operand.
REARRANGEMENTS = frozenset(_SHAPED) - {"integer_pow", "iota", "reduce_sum"}


def is_folded(op: Op, types: list[Type]) -> bool:
    """Return whether `in_numpy` implements this primitive with these parameters and dtypes."""
    if op.name not in _ELEMENTWISE and op.name not in _SHAPED:
        return False
    parameters = {name for name, value in op.params.items() if value is not None}
    if parameters - _PLACEMENT_PARAMETERS - _IMPLEMENTED_PARAMETERS.get(op.name, set()):
        return False
    input_dtypes, output_dtype = [types[v][1] for v in op.inputs], types[op.outputs[0]][1]
    if not _DTYPES.issuperset([*input_dtypes, output_dtype]):
        return False
    if op.name == "integer_pow" and output_dtype.kind != "f":
        return 0 <= op.params["y"] <= np.iinfo(output_dtype).max
    # XLA saturates when it converts a float to an integer, which is undefined in NumPy.
    return output_dtype.kind not in "iu" or all(dtype.kind != "f" for dtype in input_dtypes)


def _has_subnormals(array: Any) -> bool:
    if array.dtype.kind != "f":
        return False
    is_small = np.abs(array) < np.finfo(array.dtype).smallest_normal
    return bool(array[is_small].any())


def _are_operands_portable(op: Op, operands: list[Any]) -> bool:
    """Return whether NumPy and XLA define the operation alike for these values."""
    if op.name in REARRANGEMENTS or op.name == "select_n":
        return True
    if op.name in ("div", "rem") and operands[1].dtype.kind != "f":
        return bool((operands[1] > 0).all())  # division by 0 or -1 is implementation-defined
    if op.name == "pow" and np.isinf(operands[0]).any():
        return False  # NumPy takes a square root for the exponent 0.5, which differs at -inf
    return not any(map(_has_subnormals, operands))  # XLA flushes them to zero on some platforms


def in_numpy(op: Op, types: list[Type], values: Sequence[Any]) -> Any:
    """Its value, or None if NumPy might not give what XLA does."""
    if not is_folded(op, types):
        return None
    (shape, dtype), given = types[op.outputs[0]], [np.asarray(x) for x in values]
    if not _are_operands_portable(op, given):
        return None
    with np.errstate(all="ignore"):
        made = (
            _SHAPED[op.name](op, shape, *given)
            if op.name in _SHAPED
            else _ELEMENTWISE[op.name](*given)
        )
        return np.asarray(made).astype(dtype, copy=False)
