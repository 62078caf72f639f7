"""Mark the equations with which a user's function indexes an array without giving `mode=`.

The mark is a named scope, so it survives `vmap`, `scan` and JAX's trace caches.
"""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxmh.capture.call_hooks import CallHook, get_code_objects, hook_calls, iterate_frames
from jaxmh.capture.provenance import get_path_in_jax, is_jax_file, is_jax_library_file

# Every kind of dynamic indexing ends in one of these.
_INDEXING_CODES = get_code_objects(
    getattr(lax, name, None)
    for name in (
        *("gather", "dynamic_slice", "dynamic_update_slice", "scatter", "scatter_add"),
        *("scatter_apply", "scatter_max", "scatter_min", "scatter_mul", "scatter_sub"),
    )
)
_LAX_FILE = "_src/lax/slicing.py"
_INDEXING_FILES = {
    _LAX_FILE,
    "_src/array.py",
    "_src/numpy/array_methods.py",
    "_src/numpy/indexing.py",
    "_src/ops/scatter.py",
}
_WRAPPING_PARAMETERS = ("allow_negative_indices", "normalize_indices", "wrap_negative_indices")
_SCOPE_PREFIX = "jaxmh.index:"


class IndexSite(NamedTuple):
    """A call that indexes an array.

    Attributes:
        location: the caller's file and line or, where JAX caches the call, the function's name.
        wraps_negative: the axis length was added to negative indices before the equation.
    """

    location: str
    wraps_negative: bool


def get_index_site(eqn: Any) -> IndexSite | None:
    """Return the site with which an equation was marked, if any."""
    for scope in eqn.source_info.name_stack.stack:
        if scope.name.startswith(_SCOPE_PREFIX):
            wraps_negative, location = scope.name.removeprefix(_SCOPE_PREFIX).split(":", 1)
            return IndexSite(location, wraps_negative == "True")
    return None


def _is_indexing_frame(frame: FrameType) -> bool:
    return get_path_in_jax(frame.f_code.co_filename) in _INDEXING_FILES


def _iterate_callers(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield `frame` and its callers, without the decorator that JAX puts around its functions."""
    for caller in iterate_frames(frame):
        if get_path_in_jax(caller.f_code.co_filename) != "_src/traceback_util.py":
            yield caller


def _get_outermost_argument(frames: list[FrameType], names: Iterable[str], default: Any) -> Any:
    """Return the caller's value of a parameter. Inner functions receive a resolved one."""
    for frame in reversed(frames):
        variables = frame.f_locals
        for name in names:
            if name in variables:
                return variables[name]
    return default


def _describe_location(entry: FrameType, caller: FrameType) -> str:
    if is_jax_file(caller.f_code.co_filename):
        # Such as `jnp.take`, which is jitted, and whose one trace serves all its callers.
        return f"a call of {entry.f_code.co_name.lstrip('_')}"
    return f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"


def _find_site(frame: FrameType) -> IndexSite | None:
    """Return the site of a call of `lax`, or None if out-of-range indices may be intended there."""
    frames = list(itertools.takewhile(_is_indexing_frame, _iterate_callers(frame)))
    if not frames or (caller := next(_iterate_callers(frames[-1].f_back), None)) is None:
        return None
    entry = frames[-1]
    is_lax_call = get_path_in_jax(entry.f_code.co_filename) == _LAX_FILE
    is_transformation_rule = is_lax_call and entry.f_code.co_name.startswith("_")
    if is_transformation_rule or is_jax_library_file(caller.f_code.co_filename):
        return None
    for name in ("mode", "fill_value"):  # either one says what the user means to happen
        if _get_outermost_argument(frames, [name], default=None) is not None:
            return None
    wraps_negative = _get_outermost_argument(frames, _WRAPPING_PARAMETERS, default=not is_lax_call)
    return IndexSite(_describe_location(entry, caller), bool(np.all(wraps_negative)))


@contextlib.contextmanager
def mark_index_sites() -> Iterator[None]:
    """Mark the equations that are traced in this block, for `get_index_site`."""
    open_scopes: dict[FrameType, Any] = {}

    def enter_scope(frame: FrameType) -> None:
        if site := _find_site(frame):
            scope = jax.named_scope(f"{_SCOPE_PREFIX}{site.wraps_negative}:{site.location}")
            scope.__enter__()
            open_scopes[frame] = scope

    def exit_scope(frame: FrameType) -> None:
        # After an exception the scope stays open until JAX restores the enclosing trace's scopes.
        if scope := open_scopes.pop(frame, None):
            scope.__exit__(None, None, None)

    with hook_calls(dict.fromkeys(_INDEXING_CODES, CallHook(enter_scope, exit_scope))):
        yield
