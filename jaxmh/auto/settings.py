"""The arguments of `sample` that a checkpoint records, and their comparison with a later call.

Every field of `Request` and `Options` is recorded unless it is declared with
`exclude_from_identity`. `identity.py` compares users' functions, and `resuming.py` the starts.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxmh.auto.request import Request, get_identity_fields
from jaxmh.base.arrays import Array
from jaxmh.base.devices import fetch
from jaxmh.base.module import Module, is_shipped
from jaxmh.capture.function import checksum, is_function
from jaxmh.engine.cost import steps_in_a_sweep
from jaxmh.storage.checkpoint import Snapshot
from jaxmh.storage.encoding import Named, named, outline
from jaxmh.storage.names import design

Settings = dict[str, Any]

# Binding computes some parameters, and another processor may round those differently.
_MAX_ROUNDING_ERRORS = 8


def _encode_value(value: Any) -> Any:
    """Return a JSON value that changes with a scalar, or with a pytree of arrays."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    arrays = jax.tree.map(np.asarray, fetch(value))
    return [outline(arrays), checksum(jax.tree.leaves(arrays))]


def _find_static_fields(path: str, node: Any) -> Iterator[tuple[str, str]]:
    """Yield the static fields of user-defined modules that hold numbers or strings."""
    if isinstance(node, list | tuple):
        for index, child in enumerate(node):
            yield from _find_static_fields(f"{path}[{index}]", child)
    elif isinstance(node, Module) and not is_function(node):
        for field in dataclasses.fields(node):  # type: ignore[arg-type]
            name = f"{path}.{field.name}"
            value = getattr(node, field.name)
            if not field.metadata.get("static"):
                yield from _find_static_fields(name, value)
            elif not is_shipped(node) and all(map(np.isscalar, jax.tree.leaves(value))):
                yield name, repr(value)


def compute_settings(request: Request) -> Settings:
    """Return the settings of a call as JSON values. Their names are part of the format."""
    fields = get_identity_fields(request)
    settings = get_identity_fields(fields.pop("options"))
    target = fields.pop("target")
    kernel = fields.pop("kernel")
    given_kernel = kernel if fields.pop("kernel_given") else None
    statistics = fields.pop("statistics")
    del fields["record"]  # only its output's shape is a setting

    settings["key"] = fetch(fields.pop("seed")).tolist()
    settings["position"] = outline(request.space.example())
    settings["starts"] = checksum(jax.tree.leaves(fields.pop("free")))
    settings["start argument"] = "position" if fields.pop("spread") else "positions"
    settings["constraints"] = design(target.transform)
    settings["kernel"] = design(given_kernel)
    settings["record"] = outline(request.recorded.example())
    settings["statistics"] = statistics and [statistics.dense, outline(statistics.bins)]
    settings["jax_enable_x64"] = bool(jax.config.jax_enable_x64)
    settings.update(_find_static_fields("kernel", given_kernel))
    settings.update(_find_static_fields("constraints", target.transform))

    # With one position, the default number depends on the hardware, which may change.
    num_chains = fields.pop("num_chains")
    if not request.spread:
        settings["num_chains"] = num_chains
    return settings | {name: _encode_value(value) for name, value in fields.items()}


def collect_parameters(request: Request) -> Named:
    """Return the arrays in the call's kernel, constraints and statistics, by checkpoint key."""
    return (
        named("argument kernel", request.given_kernel)
        | named("argument constraints", request.target.transform)
        | named("argument statistics", request.statistics)
    )


def _resolve_default(name: str, value: Any, request: Request) -> Any:
    """Replace None with the explicit value that has the same effect, if there is one."""
    if value is not None:
        return value
    if name == "search" and request.spread:
        return True
    if name == "thin" and steps_in_a_sweep(request.kernel, request.space) == 1:
        return 1
    return None


def _infer_thin(saved: Snapshot, request: Request) -> int | None:
    """For a checkpoint that recorded both `thin=None` and `thin=1` as 1.

    Returns the call's value unless the thinning of the saved draws rules that out.
    """
    requested_thin = request.options.thin
    counts = saved.counts
    if counts is None:
        return None if requested_thin is None else 1
    if counts["thin"] > 1 and counts["attempt"] == 0:
        return None
    # The default was one step in format 1, and `max_steps` can still reduce it to that.
    has_max_steps = counts["goal"][2] is not None
    default_may_be_one = saved.format == 1 or has_max_steps
    if requested_thin is None and (counts["thin"] > 1 or default_may_be_one):
        return None
    return 1


def _infer_search(saved: Snapshot, request: Request) -> bool | None:
    """For a checkpoint that did not record `search`. Returns the call's value if that may be it."""
    requested_search = request.options.search
    if any(dtype.kind != "f" for dtype in request.space.dtypes):
        return requested_search
    if saved.format == 1:
        # That release had no search, and no such option: its calls have the default.
        return None if requested_search is None else False
    if "far points" not in saved.arrays:  # which only search=False omitted
        return False
    return None if requested_search is False else requested_search


def read_settings(saved: Snapshot, request: Request) -> Settings:
    """Return the saved settings, with those that earlier releases omitted inferred if possible."""
    settings = dict(saved.facts["settings"])
    if "search" in settings:
        return settings
    settings["search"] = _infer_search(saved, request)
    if settings["thin"] == 1:
        settings["thin"] = _infer_thin(saved, request)
    if settings["num_chains"] is None:
        settings["start argument"] = "position"
    return settings


def _describe_change(name: str, saved_value: str, new_value: str) -> str:
    return f"{name} (saved: {saved_value}; this call: {new_value})"


def find_changed_settings(saved: Settings, current: Settings, request: Request) -> list[str]:
    """Describe each setting that differs, other than the starts, with both of its values."""
    changes = []
    for name, value in current.items():
        if name == "starts" or name not in saved:
            continue
        if _resolve_default(name, saved[name], request) != _resolve_default(name, value, request):
            changes.append(_describe_change(name, repr(saved[name]), repr(value)))
    return changes


def _are_equal(saved: Array, current: Array) -> bool:
    if saved.shape != current.shape:
        return False
    if saved.dtype.kind != "f":
        return np.array_equal(saved, current)
    tolerance = _MAX_ROUNDING_ERRORS * np.finfo(saved.dtype).eps
    return np.allclose(saved, current, rtol=tolerance, atol=0, equal_nan=True)


def find_changed_parameters(saved: Named, request: Request) -> list[str]:
    """Describe each array of `collect_parameters` that differs, with both of its values."""
    changes = []
    for key, value in collect_parameters(request).items():
        if key in saved and not _are_equal(saved[key], value):
            texts = [np.array2string(array, threshold=8) for array in (saved[key], value)]
            changes.append(_describe_change(key.removeprefix("argument "), *texts))
    return changes
