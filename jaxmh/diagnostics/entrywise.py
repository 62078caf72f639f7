"""Apply a statistic to every entry of the draws, in blocks of entries that bound the memory."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxmh.base.arrays import Array, PyTree, default_float, inside_trace, on_host
from jaxmh.base.devices import pooled
from jaxmh.base.inputs import is_array_literal
from jaxmh.base.limits import available_cores

# Takes a block shaped (entries, chains, draws) and options, and returns one row for each entry.
Statistic = Callable[..., Array]

# In values. A block holds at least one entry, and its temporaries take some 60 bytes a value.
_HOST_BLOCK_SIZE = 2**18  # near the size of the cache
_DEVICE_BLOCK_SIZE = 2**22
_MAX_CONCURRENT_SIZE = 2**24  # of the blocks of all threads together


def _get_block_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Booleans and types of up to 16 bits convert exactly to the default floating-point type."""
    return dtype if dtype.kind in "iuf" and dtype.itemsize > 2 else default_float()


@functools.partial(jax.jit, static_argnums=(0, 2))
def _map_on_device(statistic: Statistic, draws: Array, options: tuple[Any, ...]) -> Array:
    def evaluate_block(block: Array) -> Array:
        series = block.transpose(2, 0, 1).astype(_get_block_dtype(block.dtype))
        return statistic(series, *options)

    def evaluate_leaf(draws: Array) -> Array:
        entry_count = math.prod(draws.shape[2:])
        flat = draws.reshape(*draws.shape[:2], entry_count)
        width = max(1, _DEVICE_BLOCK_SIZE // math.prod(draws.shape[:2]))

        def evaluate_slice(start: Array) -> Array:
            return evaluate_block(jax.lax.dynamic_slice_in_dim(flat, start, width, 2))

        if entry_count <= width:
            rows = evaluate_block(flat)
        else:
            # All blocks have one shape, so the last overlaps the one before.
            starts = np.minimum(np.arange(0, entry_count, width), entry_count - width)
            entries = np.arange(entry_count)
            blocks = entries // width
            rows = jax.lax.map(evaluate_slice, starts)[blocks, entries - starts[blocks]]
        return rows.reshape(draws.shape[2:] + rows.shape[1:])

    return pooled(evaluate_leaf, draws)


def runs_in_numpy(leaf: Array) -> bool:
    """Whether NumPy can view all chains of `leaf` without a transfer, and so evaluates them.

    Chains that are split over CPU devices count too: XLA's CPU sort is many times slower than
    NumPy's, and every device would repeat it.
    """
    if inside_trace() or isinstance(leaf, jax.core.Tracer):
        return False
    if on_host(leaf):
        return True
    on_cpu = all(device.platform == "cpu" for device in leaf.sharding.device_set)
    split_by_chains = leaf.sharding.shard_shape(leaf.shape)[1:] == leaf.shape[1:]
    return on_cpu and split_by_chains and leaf.is_fully_addressable


def _view_shards(leaf: Array) -> list[Array]:
    """NumPy views of consecutive groups of chains."""
    if on_host(leaf):
        return [np.asarray(leaf)]
    shards = {shard.index[0].start or 0: shard.data for shard in leaf.addressable_shards}
    return [np.asarray(shards[first_chain]) for first_chain in sorted(shards)]


def _split_into_blocks(shards: list[Array]) -> list[list[Array]]:
    """For each block, a view of it in each shard, shaped (chains, draws, entries)."""
    entry_count = math.prod(shards[0].shape[2:])
    views = [x.reshape(*x.shape[:2], entry_count) for x in shards]
    values_per_entry = sum(math.prod(shard.shape[:2]) for shard in shards)
    width = max(1, _HOST_BLOCK_SIZE // values_per_entry)
    starts = range(0, max(entry_count, 1), width)
    return [[view[..., start : start + width] for view in views] for start in starts]


def _map_on_host(
    statistic: Statistic, blocks: list[list[Array]], options: tuple[Any, ...]
) -> list[Array]:
    """NumPy releases the GIL while it sorts and sums, so threads evaluate blocks in parallel."""
    # The x64 setting is thread-local, so the calling thread resolves the types.
    dtypes = [_get_block_dtype(views[0].dtype) for views in blocks]

    def evaluate_block(views: list[Array], dtype: np.dtype[Any]) -> Array:
        # Two copies are faster than one: the first reads the draws in memory order, and the second
        # transposes a block that is in the cache.
        block = np.concatenate(views)
        series = np.ascontiguousarray(block.transpose(2, 0, 1), dtype)
        with np.errstate(all="ignore"):
            return statistic(series, *options)

    sizes = [sum(view.size for view in views) for views in blocks]
    thread_count = min(
        available_cores(),
        sum(sizes) // _HOST_BLOCK_SIZE,
        _MAX_CONCURRENT_SIZE // max([1, *sizes]),
    )
    if thread_count < 2:
        return list(map(evaluate_block, blocks, dtypes))
    with ThreadPoolExecutor(thread_count, "jaxmh-diagnostics") as executor:
        return list(executor.map(evaluate_block, blocks, dtypes))


def map_entries(statistic: Statistic, draws: PyTree, min_draws: int, *options: Any) -> PyTree:
    """Evaluate `statistic(block, *options)` for all entries of all leaves of `draws`.

    Args:
        statistic: see `Statistic`. Its block holds floats or integers of 32 bits or more.
        draws: a pytree with leaves shaped (chains, draws, ...).
        min_draws: the number of draws that `statistic` needs from each chain.
        options: hashable, since a device compiles a program for them.

    Returns:
        A pytree like one draw, whose leaves end with the axes of the statistic's rows.

    Raises:
        ValueError: if a leaf has fewer than two axes or fewer than `min_draws` draws.
    """
    leaves, treedef = jax.tree.flatten(draws, is_leaf=is_array_literal)
    leaves = [leaf if isinstance(leaf, jax.Array) else np.asarray(leaf) for leaf in leaves]
    outputs = {}
    host_blocks = {}
    for index, leaf in enumerate(leaves):
        if leaf.ndim < 2 or leaf.shape[0] < 1 or leaf.shape[1] < min_draws:
            raise ValueError(
                f"Draws must be shaped (chains, draws, ...) with at least {min_draws} draws, but "
                f"have shape {leaf.shape}."
            )
        if runs_in_numpy(leaf):
            host_blocks[index] = _split_into_blocks(_view_shards(leaf))
        else:
            outputs[index] = _map_on_device(statistic, leaf, options)

    # The blocks of all leaves share the threads, since a leaf is often a single entry.
    all_blocks = [block for blocks in host_blocks.values() for block in blocks]
    block_outputs = iter(_map_on_host(statistic, all_blocks, options))
    for index, blocks in host_blocks.items():
        rows = np.concatenate([next(block_outputs) for _ in blocks])
        outputs[index] = rows.reshape(leaves[index].shape[2:] + rows.shape[1:])
    return jax.tree.unflatten(treedef, [outputs[index] for index in range(len(leaves))])
