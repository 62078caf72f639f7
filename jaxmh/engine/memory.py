"""Refuse a run whose draws cannot fit, before any work is done."""

from collections.abc import Callable
from typing import Any

import jax

from jaxmh.base.arrays import PyTree, is_traced
from jaxmh.base.limits import free_memory
from jaxmh.base.space import Space

_ALWAYS_FITS = 2**26


def room_beside(like: PyTree) -> int:
    """Free bytes where `like` is held. In a trace, assume all devices."""
    value = jax.tree.leaves(like)[0]
    if is_traced(value):
        return room_on(jax.devices())
    return room_on(list(value.devices()) if isinstance(value, jax.Array) else [])


def room_on(devices: list[Any]) -> int:
    stats = [x.memory_stats() for x in devices if x.process_index == jax.process_index()]
    if stats and all(own and "bytes_limit" in own for own in stats):
        return min(int(own["bytes_limit"] - own["bytes_in_use"]) for own in stats) * len(devices)
    return free_memory() * max(len({device.process_index for device in devices}), 1)


def require_room(recorded: Space, num_chains: int, num_draws: int, free: Callable[[], int]) -> None:
    needed = num_chains * num_draws * recorded.nbytes
    if needed > _ALWAYS_FITS and needed > (room := free()):
        raise MemoryError(
            f"{num_draws} draws of {num_chains} chains need {needed / 2**30:,.1f} GiB, but "
            f"{room / 2**30:,.1f} GiB is free. Keep fewer draws and raise thin=, use fewer chains, "
            "keep less of each draw with record=, keep only statistics=True, or take the draws "
            "piece by piece from jaxmh.iterate."
        )
