"""Evaluate a `Program` for many chains, with their axis last after every operation.

That is the only axis which XLA's CPU code vectorises, and `jax.vmap` moves it to the front at the
first gather or random number.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmh.base.arrays import Array, each_chain
from jaxmh.base.threefry import Words, as_complex, threefry, words_of
from jaxmh.capture.batching import taken
from jaxmh.capture.program import Op, Program, Type
from jaxmh.capture.replay import Loops, block_of, bound, data_of, replay

_ELEMENTWISE = {"add", "add_any", "and", "atan2", "div", "eq", "ge", "gt", "le", "lt", "max", "min"}
_ELEMENTWISE |= {"mul", "ne", "or", "pow", "rem", "select_n", "sub", "xor"}  # of several operands
_MOVES_KEYS = {
    "broadcast_in_dim",
    "random_clone",
    "reshape",
    "slice",
    "split",
    "squeeze",
    "unstack",
}
_SHORT_SUM = 8  # terms


def _is_key(form: Type) -> bool:
    return str(form[1]) == "key<fry>"


def _hashes(op: Op) -> bool:
    """Whether `_hashed` computes it, which has the partitionable layout of the counters."""
    is_partitionable = op.settings is not None and op.settings.threefry_partitionable
    return is_partitionable and (op.name == "random_split" or op.params.get("bit_width") == 32)


def _hashed(op: Op, key: Array) -> Array:
    """As `jax.random` does, but unrolled. A key is a complex number that holds its words."""
    shape = op.params["shape"]
    counters: Array = np.arange(math.prod(shape), dtype=np.uint32).reshape(*shape, 1)
    key = key.reshape(*key.shape[:-1], *[1] * len(shape), -1)
    counters = counters.reshape((1,) * (key.ndim - counters.ndim) + counters.shape)
    high, low, counters = jnp.broadcast_arrays(*words_of(key), counters)
    words = threefry((high, low), (jnp.zeros_like(counters), counters))
    made = as_complex(*words) if op.name == "random_split" else words[0] ^ words[1]
    return lax.optimization_barrier(made)


def _summed(terms: Array, axes: tuple[int, ...]) -> Array:
    """XLA vectorises no term that it fuses into a sum."""
    if len(axes) == 1 and 0 < terms.shape[axes[0]] <= _SHORT_SUM:
        return functools.reduce(lax.add, jnp.unstack(terms, axis=axes[0]))
    return lax.reduce_sum(lax.optimization_barrier(terms), axes)


def _as_keys(words: Words) -> Array:
    return jax.random.wrap_key_data(jnp.stack(words, axis=-1), impl="threefry2x32")


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _on_chains(program: Program, entry: Any, data: list[Array], arguments: list[Array]) -> Any:
    block, types, count = block_of(program, entry), program.types, arguments[0].shape[-1]
    known = data_of(program, data) | dict(zip(block.inputs, arguments, strict=True))
    own = {v for v in block.inputs if known[v].ndim > len(types[v][0])}
    plain_keys = own & {v for v in block.inputs if _is_key(types[v])}
    for variable in plain_keys:
        known[variable] = as_complex(*jnp.unstack(jax.random.key_data(known[variable]), axis=-1))

    def value(variable: int) -> Array:
        found = taken(known[variable])
        return _as_keys(words_of(found)) if variable in plain_keys else found

    def spread(variable: int, shape: tuple[int, ...]) -> Array:
        found = jnp.asarray(value(variable))
        return jnp.broadcast_to(found if variable in own else found[..., None], (*shape, count))

    for op in block.ops:
        on_keys = len(op.inputs) == 1 and op.inputs[0] in plain_keys
        on_keys = on_keys and (_hashes(op) or op.name in _MOVES_KEYS)
        values = [known[v] if on_keys else value(v) for v in op.inputs]
        axes = [-1 if v in own else None for v in op.inputs]
        if own.isdisjoint(op.inputs):
            known.update(zip(op.outputs, bound(op, values), strict=True))
            continue
        if op.name in _ELEMENTWISE:
            values, axes = [spread(v, types[op.outputs[0]][0]) for v in op.inputs], [-1] * len(axes)
        if op.name == "reduce_sum":
            made = [_summed(values[0], op.params["axes"])]
        elif on_keys and (_hashes(op) or op.name == "random_clone"):
            made = [_hashed(op, *values)] if _hashes(op) else values
        else:
            made = jax.vmap(functools.partial(bound, op), (axes,), -1)(values)
        known.update(zip(op.outputs, made, strict=True))
        own.update(op.outputs)
        plain_keys.update(v for v in op.outputs if on_keys and _is_key(types[v]))
    return [spread(v, types[v][0]) for v in block.outputs]


def on_chains(
    program: Program, entry: Any, data: list[Array], own: list[Array], shared: list[Array]
) -> list[Array]:
    """`replay` for the chains' `own` arguments, and then some that they share."""
    straight = all(op.primitive and not op.pinned for op in block_of(program, entry).ops)
    if straight and not jax.sharding.get_abstract_mesh().manual_axes:
        return _on_chains(program, entry, data, [*own, *shared])
    return each_chain(lambda *own: replay(program, entry, Loops(), data, [*own, *shared]), *own)
