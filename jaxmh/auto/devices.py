"""Which devices take the steps of `sample`, and where its results go."""

import socket
import zlib
from typing import Any

import jax
import numpy as np

from jaxmh.auto.request import Request
from jaxmh.auto.thresholds import THRESHOLDS
from jaxmh.base.arrays import Array, PyTree, namespace, to_jax
from jaxmh.base.devices import Placement, fetch, from_each
from jaxmh.capture.function import with_origins
from jaxmh.engine.backends.choice import suits_threads
from jaxmh.engine.memory import room_on
from jaxmh.engine.result import Result


def choose_placement(
    devices: Any, positions: PyTree, data: PyTree, backend: str
) -> Placement | None:
    """None stands for threads on this CPU."""
    arrays: list[Array] = [leaf for leaf in jax.tree.leaves(data) if isinstance(leaf, jax.Array)]
    if devices is not None:
        devices = list(devices)
        if not devices or not all(isinstance(device, jax.Device) for device in devices):
            raise TypeError(f"devices must be some of jax.devices(), but got {devices!r}.")
        if all(device.process_index != jax.process_index() for device in devices):
            raise ValueError(
                f"Process {jax.process_index()} owns none of devices=. Call sample only in the "
                "processes that do."
            )
    elif placement := Placement.of(positions):
        return placement
    elif split := [leaf for leaf in arrays if not leaf.is_fully_replicated]:
        return Placement(split[0].sharding.mesh, ())
    else:
        devices = jax.devices()
        devices = (
            devices[:1] if devices[0].platform == "cpu" and jax.process_count() == 1 else devices
        )
    plain = devices == jax.local_devices()[:1] and suits_threads(backend, devices[0])
    return None if plain else Placement.on(devices)


def _holders(placement: Placement | None, num_groups: int) -> list[Any]:
    """This process's devices, or the first if the chains cannot be split evenly among them."""
    devices = placement.mesh.local_devices if placement else []
    return devices if devices and num_groups % len(devices) == 0 else devices[:1]


def _least_room(placement: Placement | None, devices: list[Any]) -> int:
    """Over the processes, in whole MiB. Those on one host share its memory."""
    own = room_on(devices) >> 20, zlib.crc32(socket.gethostname().encode()) >> 1
    rooms, hosts = from_each(placement, np.array(own, np.int32)).T
    if not devices or devices[0].platform == "cpu":
        rooms = rooms // (hosts == hosts[:, None]).sum(axis=1)
    return int(rooms.min()) << 20


def divides(placement: Placement | None, num_chains: int, group_size: int) -> bool:
    """Whether each device holds its own share of the chains."""
    return placement is not None and num_chains % (placement.count * group_size) == 0


def room_on_devices(placement: Placement, num_chains: int, group_size: int) -> int:
    """The bytes of draws that the devices of all processes can keep and check."""
    holders = _holders(placement, num_chains)
    shared = len(placement.mesh.local_devices) / placement.count
    room = _least_room(placement, holders) / THRESHOLDS.device_copies
    return int(room / min(shared, 1) if divides(placement, num_chains, group_size) else room)


def room_for_results(request: Request, placement: Placement | None) -> int:
    """Draws that no device has room for go to the host, whole, as all do unless sharded."""
    sizes, on_host = (request.num_chains, request.kernel.group_size), _least_room(placement, [])
    if placement and request.sharded:
        return max(on_host, room_on_devices(placement, *sizes))
    return on_host


def _narrowed(leaf: Array) -> Array:
    """Counts that have passed int32 stop at its end."""
    held = jax.dtypes.canonicalize_dtype(leaf.dtype)
    return leaf if held == leaf.dtype or held.kind != "i" else leaf.clip(max=np.iinfo(held).max)


def delivered(result: Result, placement: Placement | None, starts: PyTree) -> Result:
    """JAX arrays, sharded as `starts` are, or else whole in every process.

    Draws that an accelerator had no room for stay NumPy arrays.
    """
    result, chains = result.replace(faults=jax.tree.map(_narrowed, result.faults)), result.chains
    of_chains = result.replace(chains=chains.states, statistics=None)
    shared = chains.replace(states=None, target=None), result.statistics
    if placement is None:
        of_chains, shared = to_jax((of_chains, shared), like=starts)
    else:
        spilled = placement.platform != "cpu" and namespace(result.draws) is np
        of_chains = of_chains.keeping((None, None)) if spilled else of_chains
        num_groups = chains.num_chains // chains.kernel.group_size
        home = Placement.of(starts) or Placement.on(_holders(placement, num_groups))
        home = home if num_groups % home.count == 0 else Placement.on(_holders(placement, 1))
        if home != placement:
            of_chains = fetch(of_chains)
        of_chains, shared = home.split(of_chains), to_jax(fetch(shared))
        of_chains = of_chains.keeping(result.kept) if spilled else of_chains
    kernel = with_origins(shared[0].kernel, chains.kernel)
    chains = shared[0].replace(states=of_chains.chains, target=chains.target, kernel=kernel)
    return of_chains.replace(chains=chains, statistics=shared[1])
