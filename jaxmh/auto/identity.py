"""Tell whether a checkpoint belongs to this call of `sample`."""

import dataclasses
import functools
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxmh.auto.request import Request
from jaxmh.auto.searching import as_rows, roams_freely
from jaxmh.auto.settings import (
    compute_settings,
    find_changed_parameters,
    find_changed_settings,
    read_settings,
)
from jaxmh.base.arrays import Array, PyTree, chains_first, chains_last, key_as_words
from jaxmh.base.devices import Placement, fetch
from jaxmh.capture.function import Captured, checksum, is_function
from jaxmh.core.target import Target
from jaxmh.engine.cost import is_expensive
from jaxmh.engine.loop import recorded
from jaxmh.engine.probing import count_exceptions, make_tolerant
from jaxmh.search.surface import Surface
from jaxmh.storage.checkpoint import Snapshot
from jaxmh.storage.encoding import Named, filled, named

_PROBES = 64
_FAR_PROBES, _EXPENSIVE_FAR_PROBES = 512, 16
_NEAR_PROBES = 256
_FAR_RADII = (0.1, 100.0)
_FAR_ERROR = 0.01  # in a value, and in the share of them that may differ: wild points round wildly
_ROUNDINGS = 4  # by which two evaluations of one density may differ
_OTHER_PROGRAM = 25  # times that, if it was compiled in another way
_OTHER_HARDWARE = 100  # times that, where matrix products may have another precision


@jax.jit
def _evaluate(target: Target, record: Captured | None, positions: PyTree) -> tuple[Array, PyTree]:
    held = chains_last(positions)
    state = target.evaluate(target.form.space.ravel(held) if target.form.packed else held)
    if record is None:
        return state.log_density, target.natural(positions, 1)
    return state.log_density, chains_first(recorded(record, state))


def _digest(rows: Array) -> Array:
    """One positive number for each row, which depends on the entries' signs and order."""
    x = np.nan_to_num(rows.astype(float), posinf=0, neginf=0)
    return (abs(x) + x / 2) @ (1 + np.arange(x.shape[1]) * 0.618 % 1)


def _findings(request: Request, positions: PyTree) -> Named:
    values, draws = fetch(_evaluate(request.target, request.record, positions))
    numbers = named("", (request.given_kernel, request.statistics)).values()
    sizes = np.array([_digest(x.reshape(1, -1))[0] for x in numbers], np.float32)
    rows = np.hstack([x.reshape(len(x), -1) for x in jax.tree.leaves(draws)])
    kept = _digest(rows).astype(values.dtype)
    return {"log density": values, "record": kept, "kernel's or statistics' numbers": sizes}


def _operations(tree: PyTree) -> int:
    functions = filter(is_function, jax.tree.leaves(tree, is_function))
    return zlib.crc32("".join(function.program.digest for function in functions).encode())


def _fingerprint(request: Request) -> dict[str, int]:
    """Of each part that does not call Python, where nothing can be seen."""
    found = {}
    parts = {"log density": request.target.density, "record": request.record}
    for name, part in (parts | {"kernel": request.given_kernel}).items():
        functions = list(filter(is_function, jax.tree.leaves(part, is_function)))
        if not any(function.program.calls_python for function in functions):
            found[f"{name} (its operations differ)"] = _operations(part)
            data = (fetch(key_as_words(leaf)) for leaf in jax.tree.leaves(functions))
            found[f"{name} (its data differ)"] = checksum(data)
    return found


@functools.cache
def _software() -> str:
    """All that decides which program a function becomes."""
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return f"{jax.__version__} {zlib.crc32(b''.join(map(Path.read_bytes, sources)))}"


def of(request: Request, placement: Placement | None) -> dict[str, Any]:
    return {
        "settings": compute_settings(request),
        "checked": request.options.check,
        "platform": placement.platform if placement else "cpu",
        "software": _software(),
        "fingerprint": _fingerprint(request),
    }


def to_agree_on(request: Request, own_target: Target, checkpointed: bool) -> dict[str, PyTree]:
    """What all processes must hold alike. Data that is sharded over them is one already."""
    timed = request.options.max_seconds and 1.0  # what is left of it may differ
    asked = dataclasses.replace(request.options, max_seconds=timed)
    options = asked, checkpointed, compute_settings(request) | {"key": 0, "starts": 0}
    functions = own_target, request.kernel, request.record
    return {
        "key and starts": (request.seed, request.free),
        "options": zlib.crc32(repr(options).encode()),
        "functions": _operations(functions),
        "data": functions,
    }


def _allows_far_probes(request: Request) -> bool:
    options = request.options
    if options.search is False or any(dtype.kind != "f" for dtype in request.space.dtypes):
        return False
    # Python code may exit the process at a distant point, so it is probed only where the starts
    # are spread as far anyway.
    return not request.target.density.program.calls_python or (request.spread and options.tune)


def _get_first_start(request: Request) -> Array:
    return request.space.ravel(chains_last(request.free))[:, 0]


def _draw_far_points(request: Request) -> Array:
    space = request.space
    radii = np.geomspace(*_FAR_RADII, np.clip(2**17 // space.size, 8, _FAR_PROBES))[:, None]
    noise = np.random.default_rng(0).standard_normal((len(radii), space.size))
    return (_get_first_start(request) + radii * noise).astype(space.dtype)


def _evaluate_points(request: Request, placement: Placement | None, points: Array) -> Named:
    start = _get_first_start(request)
    surface = Surface(request.target, placement, start)
    surface(start[None])
    return {"far points": points, "far values": surface(points)[0].astype(request.space.dtype)}


def far_probes(request: Request, placement: Placement | None) -> Named:
    """The density all around the start, where no chain may have been."""
    if not _allows_far_probes(request):
        return {}
    points = _draw_far_points(request)
    if is_expensive(request.target, placement.platform if placement else "cpu"):
        points = points[:: max(len(points) // _EXPENSIVE_FAR_PROBES, 1)]
    return _evaluate_points(request, placement, points)


def probe_around_chains(request: Request, placement: Placement | None, positions: PyTree) -> Named:
    """In place of `far_probes` for Python code: the density a few sds around the chains.

    The chains' own positions cannot show that the support has grown.
    """
    if not (request.target.density.program.calls_python and roams_freely(request)):
        return {}
    rows = as_rows(request, positions)
    random = np.random.default_rng(0)
    base, first, second = random.choice(rows, size=(3, _NEAR_PROBES))
    points = base + random.uniform(0, 2, (_NEAR_PROBES, 1)) * (first - second)
    return _evaluate_points(request, placement, points.astype(request.space.dtype))


def has_same_starts(request: Request, now: dict[str, Any], saved: Snapshot) -> bool | None:
    """Return whether the starts are the saved ones, or None if the checkpoint does not show it."""
    saved_settings = read_settings(saved, request)
    if "starts" in saved_settings:
        return bool(saved_settings["starts"] == now["settings"]["starts"])
    # Earlier releases recorded no starts, but drew the far points around the first one.
    if saved_settings.get("start argument") == "position" and "far points" in saved.arrays:
        return np.array_equal(_draw_far_points(request), saved.arrays["far points"])
    return None


def probes(request: Request, positions: PyTree) -> Named:
    """Some positions, and what the user's functions give there."""
    positions = jax.tree.map(lambda leaf: leaf[:_PROBES], positions)
    return named("probed", positions) | _findings(request, positions)


def differences(
    request: Request, now: dict[str, Any], saved: Snapshot, placement: Placement | None
) -> list[str]:
    """`now` is from `of`. Where programs can be compared they decide, and otherwise values do."""
    arrays, facts = saved.arrays, saved.facts
    if changed := find_changed_settings(read_settings(saved, request), now["settings"], request):
        return changed
    if changed := find_changed_parameters(arrays, request):
        return changed
    slack = _ROUNDINGS * (1 if facts["platform"] == now["platform"] else _OTHER_HARDWARE)
    if any(facts.get(name) != now[name] for name in ("software", "platform")):
        slack *= _OTHER_PROGRAM
    elif changed := [
        x for x, own in now["fingerprint"].items() if facts["fingerprint"].get(x) != own
    ]:
        return changed[:1]
    elif "log density (its data differ)" in now["fingerprint"]:
        slack *= _OTHER_PROGRAM  # another processor may round the same one in its own way
    if "far points" in arrays:
        far = _evaluate_points(request, placement, arrays["far points"])
        alike = np.isclose(far["far values"], arrays["far values"], _FAR_ERROR, 10 * _FAR_ERROR)
        if "starts" not in facts["settings"] and count_exceptions(make_tolerant(request.target)):
            # Earlier releases saved -inf for valid points in a batch in which another one raised.
            alike |= arrays["far values"] == -np.inf
        if alike.mean() < 1 - _FAR_ERROR:
            return ["log density (its values or its support differ)"]

    def agrees(new: Array, old: Array) -> bool:
        error = slack * np.finfo(old.dtype).eps
        return new.shape == old.shape and np.allclose(new, old, error, 10 * error, equal_nan=True)

    found = _findings(request, filled("probed", request.space.example(), arrays))
    return [name for name, values in found.items() if not agrees(values, arrays[name])]
