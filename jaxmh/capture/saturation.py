"""A program in saturating arithmetic, which tells a limit of the floating-point type from a limit
of the model.

In IEEE arithmetic exp(89) is inf and 1 - sigmoid(17) is 0, although the real numbers are finite
and nonzero. Saturating arithmetic returns a nearby finite, nonzero number for such results. It
leaves alone what is NaN or infinite for real numbers too: log(-1), log(0) of an exact zero, and
an explicit -inf. So where only the saturating program is finite, the floating-point type failed.
"""

import functools
import operator
from typing import Any

import jax.numpy as jnp

from jaxmh.base.arrays import Array
from jaxmh.capture.program import Op, Program
from jaxmh.capture.rewriting import rewrite_program, wrap_op
from jaxmh.capture.rounding import TRANSCENDENTAL, find_rounded_variables

_CANCELLING = {"add", "add_any", "sub"}
_UNDERFLOWING = {"div", "erfc", "exp", "exp2", "igamma", "igammac", "logistic", "mul", "pow"}
_UNDERFLOWING |= {"cumprod", "integer_pow", "reduce_prod", "regularized_incomplete_beta", "square"}
_POLE_AT_ONE = {"atanh", "erf_inv", "log1p"}  # a probability that has rounded to 1 meets it
_OVERFLOWING = {"cosh", "cumsum", "dot_general", "expm1", "reduce_sum", "sinh"}
_NOT_ELEMENTWISE = {"cumprod", "cumsum", "dot_general", "reduce_prod", "reduce_sum"}
_SATURATED = _CANCELLING | _UNDERFLOWING | _POLE_AT_ONE | _OVERFLOWING


def _all_operands(name: str, flags: list[Array]) -> Array:
    """Combine one flag array for each operand into one for the result."""
    if name in _NOT_ELEMENTWISE:
        flags = [flag.all() for flag in flags]
    return functools.reduce(operator.and_, flags)


def _bind_saturating(primitive: Any, *operands: Array, **params: Any) -> Array:
    name = primitive.name
    result = primitive.bind(*operands, **params)
    if not jnp.issubdtype(result.dtype, jnp.floating):
        return result
    limits = jnp.finfo(result.dtype)
    if name in _POLE_AT_ONE:
        inner_operand = operands[0] * (1 - float(limits.epsneg))
        inner_result = primitive.bind(inner_operand, **params)
        return jnp.where(jnp.isinf(result), inner_result, result)

    is_finite = _all_operands(name, [jnp.isfinite(operand) for operand in operands])
    is_nonzero = _all_operands(name, [operand != 0 for operand in operands])
    # The margin keeps 1 / largest a normal number, which XLA does not flush to zero.
    largest = float(limits.max) / 16
    may_overflow = is_finite & is_nonzero if name in _UNDERFLOWING else is_finite
    result = jnp.where(may_overflow, jnp.clip(result, -largest, largest), result)

    is_inexact_zero = is_finite & is_nonzero & (result == 0)
    if name in _CANCELLING:
        rounding_error = abs(operands[0]) * float(limits.epsneg) / 2
        smallest = jnp.maximum(rounding_error, float(limits.tiny))
        return jnp.where(is_inexact_zero, smallest, result)
    if name in _UNDERFLOWING:
        return jnp.where(is_inexact_zero, float(limits.tiny), result)
    return result


def saturate_program(program: Program) -> Program:
    """Return `program` with its value computed in saturating arithmetic."""
    rounded = find_rounded_variables(program, (), TRANSCENDENTAL - {"div"})

    def saturate_op(op: Op) -> Op:
        if op.name not in _SATURATED:
            return op
        # The zeros in log(1 - indicator) and log(1 - clip(x, 0, 1)) are exact, and are part of
        # the model. It takes a function with an asymptote to round to a constant over a range.
        if op.name in _CANCELLING | _POLE_AT_ONE and rounded.isdisjoint(op.outputs):
            return op
        return wrap_op(op, _bind_saturating)

    return rewrite_program(program, saturate_op)
