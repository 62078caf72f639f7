"""Observe calls of JAX's functions while a user's function is traced.

A jaxpr does not record what a constant was before JAX narrowed it to 32 bits, or whether `mode=`
was given or defaulted. `sys.monitoring` shows both without replacing any of JAX's functions. Its
events are enabled only for the hooked functions, and only while a trace is in progress.
"""

import contextlib
import functools
import inspect
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

_EVENTS = sys.monitoring.events
_UNRESERVED_TOOL_IDS = (4, 3)  # the others are for debuggers, coverage, profilers and optimisers


class CallHook(NamedTuple):
    """The callbacks for one function. Each receives the frame of the call."""

    on_call: Callable[[FrameType], None]
    on_return: Callable[[FrameType], None] | None = None


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.hooks: dict[CodeType, CallHook] = {}


_thread_state = _ThreadState()
_hook_counts: Counter[CodeType] = Counter()  # over all threads, since events are process-wide
_lock = threading.Lock()


def get_code_objects(functions: Iterable[Any]) -> list[CodeType]:
    """Return the code of each function beneath its decorators, skipping those that have none."""
    unwrapped = map(inspect.unwrap, functions)
    return [function.__code__ for function in unwrapped if hasattr(function, "__code__")]


def iterate_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield `frame` and then its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def _dispatch_call(code: CodeType, offset: int) -> None:
    if hook := _thread_state.hooks.get(code):
        hook.on_call(sys._getframe(1))


def _dispatch_return(code: CodeType, offset: int, result: object) -> None:
    if (hook := _thread_state.hooks.get(code)) and hook.on_return:
        hook.on_return(sys._getframe(1))


@functools.cache
def _acquire_tool_id() -> int | None:
    for tool_id in _UNRESERVED_TOOL_IDS:
        if sys.monitoring.get_tool(tool_id) is None:
            sys.monitoring.use_tool_id(tool_id, "jaxmh")
            sys.monitoring.register_callback(tool_id, _EVENTS.PY_START, _dispatch_call)
            sys.monitoring.register_callback(tool_id, _EVENTS.PY_RETURN, _dispatch_return)
            return tool_id
    return None


def _update_events(hooks: dict[CodeType, CallHook], count_change: int) -> None:
    with _lock:
        if (tool_id := _acquire_tool_id()) is None:
            return
        for code, hook in hooks.items():
            _hook_counts[code] += count_change
            events = _EVENTS.PY_START | (_EVENTS.PY_RETURN if hook.on_return else 0)
            sys.monitoring.set_local_events(tool_id, code, events if _hook_counts[code] else 0)


@contextlib.contextmanager
def hook_calls(hooks: dict[CodeType, CallHook]) -> Iterator[None]:
    """Run the hooks for this thread's calls. They take precedence over those of an outer block."""
    outer_hooks = _thread_state.hooks
    _update_events(hooks, +1)
    _thread_state.hooks = outer_hooks | hooks
    try:
        yield
    finally:
        _thread_state.hooks = outer_hooks
        _update_events(hooks, -1)
