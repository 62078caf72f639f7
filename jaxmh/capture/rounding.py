"""A program that rounds differently, whose distance from the original shows its rounding error.

Moving the arguments slightly cannot show it where a small term is absorbed, as in
n * log(1 + 1 / n) for a large n: that is smooth, and wrong.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmh.base.arrays import Array
from jaxmh.capture.program import Op, Program
from jaxmh.capture.rewriting import rewrite_program, wrap_op

# The sd of a real rounding error, uniform within half a unit in the last place, is 1/√12 of the
# unit by which `perturb_program` moves each result.
PERTURBATION_GAIN = 12**0.5

# These round even if their operands are integers.
TRANSCENDENTAL = {"cos", "cosh", "div", "erf", "erfc", "exp", "exp2", "igamma", "igammac"}
TRANSCENDENTAL |= {"lgamma", "log", "logistic", "pow", "regularized_incomplete_beta", "tanh"}
_ARITHMETIC = {"add", "dot_general", "integer_pow", "log1p", "mul", "reduce_sum", "square", "sub"}
_STEPWISE = {"ceil", "floor", "round", "sign"}


def find_rounded_variables(program: Program, sources: Iterable[int], names: set[str]) -> set[int]:
    """Return the variables that approximate a real number, unlike an indicator or a count.

    They are the floating-point ones that follow from `sources`, from operations with these
    `names`, or from control flow.
    """
    rounded: set[int] = set()

    def add_floating(variables: Sequence[int]) -> None:
        is_floating = (jnp.issubdtype(program.types[v][1], jnp.floating) for v in variables)
        rounded.update(itertools.compress(variables, is_floating))

    block = program.entries["value"].block
    add_floating(list(sources))
    for op in block.walk():
        for inner in op.blocks:
            add_floating(inner.inputs)
        inherits = op.name not in _STEPWISE and not rounded.isdisjoint(op.inputs)
        if inherits or op.blocks or op.name in names:
            add_floating(op.outputs)
    return rounded


def _flip_last_bit(primitive: Any, *operands: Array, **params: Any) -> Array:
    result = primitive.bind(*operands, **params)
    bits_dtype = np.dtype(f"uint{8 * result.dtype.itemsize}")
    bits = lax.bitcast_convert_type(result, bits_dtype)
    flipped = lax.bitcast_convert_type(lax.bitwise_xor(bits, bits_dtype.type(1)), result.dtype)
    return lax.select(lax.is_finite(result), flipped, result)


def perturb_program(program: Program) -> Program:
    """Return `program` with each rounded result moved by one unit in the last place."""
    rounded = find_rounded_variables(program, program.entries["value"].block.inputs, TRANSCENDENTAL)

    def perturb_op(op: Op) -> Op:
        is_perturbed = op.name in _ARITHMETIC | TRANSCENDENTAL and op.outputs[0] in rounded
        return wrap_op(op, _flip_last_bit) if is_perturbed else op

    return rewrite_program(program, perturb_op)
