"""What the CPU back end runs on: programs compiled in the background, buffers, and threads."""

import collections
import functools
import math
import threading
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxmh.base.arrays import Array
from jaxmh.base.limits import available_cores
from jaxmh.base.space import Space
from jaxmh.base.xla import compile_for_cpu, without_debugging

_ALIGNMENT = 64  # JAX adopts a NumPy buffer without a copy only at this alignment


Leaves = list[Array]

# Buffers are donated and used again: fresh pages cost more than the sampling that fills them.
jit_into_buffers = functools.partial(jax.jit, donate_argnames="buffers", keep_unused=True)

_programs: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def device_of(leaves: Leaves) -> Any:
    placed = (leaf.device for leaf in leaves if getattr(leaf, "committed", False))
    return next(placed, None) or _first_cpu()


@functools.cache
def _first_cpu() -> Any:
    return jax.local_devices(backend="cpu")[0]


def compiled(
    function: Any, device: Any, args: Any, options: Any = (True, False), user: Any = None
) -> Future[Any]:
    """Compile in the background, but trace here: JAX's configuration contexts are per thread.

    The `user` of the program is kept alive with it.
    """
    with jax.default_device(device):
        traced = function.trace(*args)
        programs = _programs.setdefault(traced.jaxpr, {})
        if (device, options) not in programs:
            programs[device, options] = _pool().submit(compile_for_cpu, traced.lower(), *options)
    programs[id(user)] = user
    return programs[device, options]


def empty(shape: tuple[int, ...], dtype: Any) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    offset = -memory.ctypes.data % _ALIGNMENT
    return memory[offset : offset + size].view(dtype).reshape(shape)


def empty_like(space: Space, before: tuple[int, ...], after: tuple[int, ...] = ()) -> Leaves:
    leaves = zip(space.shapes, space.dtypes, strict=True)
    return [empty((*before, *shape, *after), dtype) for shape, dtype in leaves]


@functools.lru_cache(maxsize=4)
def _idle(*form: Hashable) -> collections.deque[Leaves]:
    return collections.deque()


class Spares:
    """Buffers of one form, shared with earlier runs that have finished with theirs."""

    def __init__(self, device: Any, *form: Any) -> None:
        self.new, self._idle = functools.partial(empty_like, *form), _idle(device, *form)
        self.give_back = self._idle.append

    def take(self) -> Leaves:
        try:
            return self._idle.pop()
        except IndexError:
            return self.new()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(available_cores(), "jaxmh")


def run_in_background(task: Callable[[], Any]) -> Future[Any]:
    return _pool().submit(task)


def share_out(task: Callable[[int, threading.Event], None], items: range) -> None:
    """Call `task(item, stop)` for all items. `stop` is set if one fails, or on Ctrl-C."""
    queue, stop, x64 = iter(items), threading.Event(), jax.enable_x64.value

    @without_debugging
    def work() -> None:
        try:
            with jax.enable_x64(x64):
                for item in queue:
                    task(item, stop)
        except BaseException:
            stop.set()
            raise

    threads = min(len(items), available_cores())
    helpers = [_pool().submit(work) for _ in range(threads - 1)]
    try:
        work()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    finally:
        stop.set()
