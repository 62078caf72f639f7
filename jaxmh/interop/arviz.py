"""Draws and sampler statistics in ArviZ's format."""

import collections
import warnings
from typing import Any

import jax
import numpy as np

from jaxmh.base.arrays import Array, PyTree
from jaxmh.base.devices import fetch
from jaxmh.base.space import Space
from jaxmh.core.target import Target


@jax.jit
def _log_densities(target: Target, draws: PyTree) -> Array:
    def of_chains(natural: PyTree) -> Array:
        free = target.transform.inverse(natural, 1) if target.transform else natural
        return jax.vmap(target.natural_log_density)(free)

    return jax.lax.map(of_chains, jax.tree.map(lambda x: x.swapaxes(0, 1), draws)).T


def log_densities(target: Target, draws: PyTree) -> dict[str, Array]:
    """`lp` at draws of positions, unless it would be a new estimate or a second run of Python."""
    if target.form.noisy or target.density.program.calls_python:
        return {}
    return {"lp": _log_densities(target, draws)}


def of_each_draw(
    draws: PyTree, transitions: Array, rate: Array, single: bool, known: dict[str, Array]
) -> dict[str, Array]:
    """Sampler statistics. Without `transitions`, a draw that differs from the one before shows an
    acceptance, if each is a `single` move away; and the energy has no kinetic part."""
    if transitions is not None:
        divergent, accepted, energy = np.moveaxis(transitions, -1, 0)
        return known | {"diverging": divergent > 0, "acceptance_rate": accepted, "energy": energy}
    accepted, leaves = rate[:, None], jax.tree.leaves(draws)
    if single and leaves:
        changes = [(x[:, 1:] != x[:, :-1]).any(axis=tuple(range(2, x.ndim))) for x in leaves]
        moved = np.any(changes, axis=0).astype(rate.dtype)
        first = (accepted * leaves[0].shape[1] - moved.sum(axis=1, keepdims=True)).round()
        if np.isin(first, (0, 1)).all():  # and so no accepted move left a chain where it was
            accepted = np.hstack([first, moved])
    energy = {"energy": -known["lp"]} if "lp" in known else {}
    return known | energy | {"diverging": np.False_, "acceptance_rate": accepted}


def _plain(name: str) -> str:
    return name.replace("/", ".")  # which a DataTree would read as a path


def _variables(draws: PyTree, dims: dict[str, Any]) -> dict[str, Array]:
    names, leaves = list(map(_plain, Space.of(draws).leaf_names())), fetch(jax.tree.leaves(draws))
    if not names:
        raise ValueError("to_arviz needs draws, but this run kept none.")
    axes = {"chain", "draw", *(axis for own in dims.values() for axis in own)}
    if clashes := [x for x, count in collections.Counter(names).items() if x in axes or count > 1]:
        raise ValueError(
            f"{clashes[0]!r} also names another variable or a dimension, so ArviZ would drop it. "
            "Export result.replace(draws=renamed) instead."
        )
    return dict(zip(names, leaves, strict=True))


def to_arviz(
    draws: PyTree,
    of_draws: dict[str, Array],
    of_chains: dict[str, Array],
    groups: dict[str, dict[str, Array]],
    coords: Any,
    dims: Any,
) -> Any:
    """The two sets of statistics broadcast to (chains, draws), and are shaped (chains,)."""
    import arviz

    dims = {_plain(name): [x] if isinstance(x, str) else list(x) for name, x in dims.items()}
    groups = {"posterior": draws} | groups
    groups = {name: _variables(own, dims) for name, own in groups.items()}
    names = [name for own in groups.values() for name in own]
    if unknown := set(dims) - set(names):
        raise ValueError(f"dims names {sorted(unknown)}, but the variables are {names}.")
    shape = next(iter(groups["posterior"].values())).shape[:2]
    groups["sample_stats"] = {name: np.broadcast_to(x, shape) for name, x in of_draws.items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*(More chains|Found chain dimension)")
        if arviz.__version__.startswith("0."):
            data = arviz.from_dict(**groups, coords=coords, dims=dims)
        else:
            data = arviz.from_dict(groups, coords=coords, dims=dims)
    for name, values in fetch(of_chains).items():
        data["sample_stats"][name] = data["sample_stats"]["chain"].copy(data=values)
    data["posterior"].attrs["inference_library"] = "jaxmh"
    return data


def spaced(length: int, count: int) -> Array:
    """The numbers of at most `count` draws, spread evenly over `length`."""
    return np.arange(min(count, length)) * length // min(count, length)
