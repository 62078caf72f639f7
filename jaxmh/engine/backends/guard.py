"""Before a generated kernel is trusted, it replays a few steps against XLA on the same noise."""

import functools
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.base.arrays import Array, PyTree
from jaxmh.capture.function import Captured
from jaxmh.engine.backends.fused import BODY, Fused, scanned
from jaxmh.engine.chains import Chains
from jaxmh.engine.loop import enter
from jaxmh.fusion.scan import FusedScan, in_xla_loop

_CHAINS, _DRAWS, _THIN = 255, 2, 2
_BY_ROUNDING = 5  # chains that may part ways at an accept step that hangs on the last bits
_TOLERANCE = 1e-3
# Steps that are all rejected show nothing of the density, so short ones are tried as well.
_STEP_FACTORS = (1.0, 0.01)
# These are small differences of large numbers. What is wrong in them shows in the rest.
_UNCOMPARED = (".gradient", ".rounding")

_faults: weakref.WeakKeyDictionary[FusedScan, dict[Any, str | None]] = weakref.WeakKeyDictionary()


@functools.partial(jax.jit, static_argnums=0)
def _replayed(backend: Fused, chains: Chains, record: Any, factor: Array) -> PyTree:
    kernel = chains.kernel.with_proposals(p.scaled(factor) for p in chains.kernel.proposals)
    job, tile = enter(chains.replace(kernel=kernel), record)
    inputs = scanned(job, tile, chains.step, jnp.arange(_CHAINS, dtype=np.uint32), _THIN)
    return (
        backend.scan(backend.card, backend.team, *inputs, np.uint32(_THIN), _DRAWS),
        in_xla_loop(BODY, *inputs, np.uint32(_THIN), _DRAWS),
    )


def _differing(fused: PyTree, expected: PyTree) -> int:
    """The number of chains in which any entry differs."""
    differs = np.zeros(_CHAINS, bool)
    for (path, own), other in zip(
        jax.tree.leaves_with_path(fused), jax.tree.leaves(expected), strict=True
    ):
        if any(name in jax.tree_util.keystr(path) for name in _UNCOMPARED):
            continue
        own, other = (np.asarray(x).reshape(-1, _CHAINS) for x in (own, other))
        same = own == other
        if own.dtype.kind == "f":
            same = np.isclose(own, other, _TOLERANCE / 10, _TOLERANCE, equal_nan=True)
            with np.errstate(all="ignore"):
                same |= (
                    abs(own - other)
                    < _TOLERANCE * np.median(abs(other), axis=1, keepdims=True) / 10
                )
        differs |= ~same.all(axis=0)
    return int(differs.sum())


def _local(leaf: Array) -> Array:
    return leaf.addressable_data(0) if isinstance(leaf, jax.Array) else leaf


def _fault(backend: Fused, chains: Chains, record: Captured | None, device: Any) -> str | None:
    chains, record = jax.tree.map(_local, (chains, record))
    few = chains.replace(states=jax.device_get(chains.states))
    inputs = jax.device_put((few.subset(np.arange(_CHAINS) % few.num_chains), record), device)
    try:
        backend.card.prepare(backend.scan.source(backend.team))
        with jax.set_mesh(None):
            counts = [
                _differing(*_replayed(backend, *inputs, np.float32(x))) for x in _STEP_FACTORS
            ]
    except Exception as error:  # whatever a toolchain that we have never seen may raise
        return f"the kernel could not be built or launched: {error}"
    if max(counts) > _BY_ROUNDING:
        return f"in a replay, {max(counts)} of {_CHAINS} chains of the kernel differed from XLA's"
    return None


def fault_in_replay(
    backend: Fused, chains: Chains, record: Captured | None, device: Any
) -> str | None:
    """Why its kernel cannot be used. Each is replayed once, on this process's `device`."""
    known, key = _faults.setdefault(backend.scan, {}), (backend.card, backend.team)
    if key not in known:
        known[key] = _fault(backend, chains, record, device)
    return known[key]
