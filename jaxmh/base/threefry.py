"""Threefry-2x32 with all 20 rounds (Salmon, Moraes, Dror and Shaw, 2011).

It is the hash behind `jax.random`, which runs it as a loop on the CPU and keeps half its output.
Unrolled, it fuses with what consumes it into one vectorised kernel.
"""

from typing import Any

import jax
import numpy as np
from jax import lax

from jaxmh.base.arrays import Array, namespace

Words = tuple[Array, Array]

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)

# `lax` traces several times faster than the operators do.
_ON_HOST: Any = (np.add, np.bitwise_xor, lambda x, up, down: (x << up) | (x >> down))
_IN_JAX: Any = (
    lax.add,
    lax.bitwise_xor,
    lambda x, up, down: lax.bitwise_or(lax.shift_left(x, up), lax.shift_right_logical(x, down)),
)


def _rounds(key: Words, counter: Words) -> Words:
    add, xor, rotate = _ON_HOST if namespace(key, counter) is np else _IN_JAX
    schedule = (key[0], key[1], xor(xor(key[0], key[1]), _PARITY))
    left, right = add(counter[0], key[0]), add(counter[1], key[1])
    for injection in range(1, 6):
        for bits in _ROTATIONS[(injection - 1) % 2]:
            left = add(left, right)
            right = xor(rotate(right, np.uint32(bits), np.uint32(32 - bits)), left)
        left = add(left, schedule[injection % 3])
        right = add(right, add(schedule[(injection + 1) % 3], np.uint32(injection)))
    return left, right


_traced_rounds = jax.jit(_rounds)


def threefry(key: Words, counter: Words) -> Words:
    """Hash a 64-bit counter under a 64-bit key, elementwise over uint32 arrays."""
    if namespace(key, counter) is np:
        with np.errstate(over="ignore"):
            return _rounds(key, counter)
    return _traced_rounds(key, counter)


def as_complex(first: Array, second: Array) -> Array:
    """Two arrays of 32-bit numbers, bit for bit."""
    return lax.complex(*(lax.bitcast_convert_type(x, np.float32) for x in (first, second)))


def words_of(both: Array, dtype: Any = np.uint32) -> Words:
    return lax.real(both).view(dtype), lax.imag(both).view(dtype)


def made_once(first: Array, second: Array) -> Words:
    """Computed in one pass. A CPU kernel has one output: unless both leave it in one complex array,
    XLA computes what they share once for each."""
    return words_of(lax.optimization_barrier(as_complex(first, second)), first.dtype)
