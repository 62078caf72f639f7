"""Chains that are split over the devices of a mesh, which may span processes."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxmh.base.arrays import Array, PyTree, is_traced


def fetch(tree: PyTree) -> PyTree:
    """Whole NumPy arrays. Of arrays that span processes, every process must ask together."""

    def whole(leaf: Array) -> Array:
        if isinstance(leaf, jax.Array) and not (
            leaf.is_fully_addressable or leaf.is_fully_replicated
        ):
            from jax.experimental.multihost_utils import process_allgather

            return process_allgather(leaf, tiled=True)
        return np.asarray(leaf)

    return jax.tree.map(whole, tree)


def _sharding(array: Array) -> Any:
    """In a trace, only Explicit axes can be seen."""
    return jax.typeof(array).sharding if is_traced(array) else getattr(array, "sharding", None)


@dataclasses.dataclass(frozen=True)
class Placement:
    """A mesh, and those of its axes along which chains are split."""

    mesh: Any
    axes: tuple[str, ...]

    @classmethod
    def of(cls, tree: PyTree) -> Self | None:
        """That of the first leaf whose leading axis is split, if any is."""
        for sharding in map(_sharding, jax.tree.leaves(tree)):
            if isinstance(sharding, NamedSharding) and len(sharding.spec) and sharding.spec[0]:
                return cls(sharding.mesh, tuple(jax.tree.leaves(sharding.spec[0])))
        return None

    @classmethod
    def on(cls, devices: list[Any]) -> Self:
        return cls(jax.sharding.Mesh(np.array(devices), ("chains",)), ("chains",))

    @property
    def count(self) -> int:
        """Into how many parts the chains are split."""
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @property
    def platform(self) -> str:
        return self.mesh.devices.flat[0].platform

    @property
    def spec(self) -> PartitionSpec:
        return PartitionSpec(self.axes or None)

    def _put(self, tree: PyTree, spec: PartitionSpec) -> PyTree:
        def put(leaf: Array) -> Array:
            if isinstance(leaf, jax.Array) and leaf.sharding.device_set == sharding.device_set:
                return leaf
            leaf = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
            return jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)

        sharding = NamedSharding(self.mesh, spec)
        return jax.tree.map(put, tree)

    def shared(self, tree: PyTree) -> PyTree:
        """A copy on every device. Arrays that are on the mesh already stay as they are."""
        return self._put(tree, PartitionSpec())

    def own_rows(self, count: int) -> list[slice]:
        """Which of so many chains, dealt out evenly, this process holds."""
        held = NamedSharding(self.mesh, self.spec).addressable_devices_indices_map((count,))
        return [slice(*index[0].indices(count)) for index in held.values() if index]

    def own_shards(self, tree: PyTree) -> dict[int, PyTree]:
        """Of arrays of chains that divide evenly, the parts for which this process answers, by
        their first chains. Nothing passes between processes if they are split already."""
        leaves, form = jax.tree.flatten(jax.device_put(tree, NamedSharding(self.mesh, self.spec)))
        return {
            shards[0].index[0].start or 0: jax.tree.unflatten(form, [x.data for x in shards])
            for shards in zip(*(leaf.addressable_shards for leaf in leaves), strict=True)
            if shards[0].replica_id == 0
        }

    def split(self, tree: PyTree, group_size: int = 1) -> PyTree:
        """Deal out arrays of chains, or copy them to all devices if they do not divide evenly."""
        even = len(jax.tree.leaves(tree)[0]) % (self.count * group_size) == 0
        return self._put(tree, self.spec if even else PartitionSpec())


def processes_of(placement: Placement | None) -> tuple[int, ...]:
    devices = placement.mesh.devices.flat if placement else []
    return tuple(sorted({device.process_index for device in devices} or {jax.process_index()}))


def spans_processes(placement: Placement | None) -> bool:
    return len(processes_of(placement)) > 1


def from_each(placement: Placement | None, value: Array) -> Array:
    """Wait for the other processes of these devices, and stack what they hold."""
    if placement is None or not spans_processes(placement):
        return np.asarray(value)[None]
    devices = list(placement.mesh.devices.flat)
    rows = np.broadcast_to(value, (len(devices), *np.shape(value)))
    first = np.unique([device.process_index for device in devices], return_index=True)[1]
    return fetch(Placement.on(devices).split(rows))[first]


def over_chains(
    placement: Placement | None,
    function: Callable[..., tuple[PyTree, PyTree]],
    shared: PyTree,
    own: PyTree,
    group_size: int = 1,
) -> tuple[PyTree, PyTree]:
    """Under `jit`, give each device `function(shared, own)` of its own chains: no collectives.

    `own` and the first result have the chain axis first. The second result gains an axis of
    devices. Copies of the first groups of chains fill up the last devices.
    """

    def on_one(shared: PyTree, own: PyTree) -> tuple[PyTree, PyTree]:
        of_chains, of_device = function(shared, own)
        return of_chains, jax.tree.map(lambda leaf: leaf[None], of_device)

    if placement is None or placement.count == 1:
        return on_one(shared, own)

    def moved(leaf: Array, spec: PartitionSpec) -> Array:
        explicit = set(placement.axes) <= set(placement.mesh.explicit_axes)
        return jax.reshard(leaf, NamedSharding(placement.mesh, spec)) if explicit else leaf

    count = len(jax.tree.leaves(own)[0])
    if missing := -count % (placement.count * group_size):
        own = jax.tree.map(lambda leaf: leaf[np.arange(count + missing) % count], own)
    # With `check_vma`, a density that scans would have to mark its carry as varying.
    of_chains, of_devices = jax.shard_map(
        on_one,
        mesh=placement.mesh,
        in_specs=(PartitionSpec(), placement.spec),
        out_specs=placement.spec,
        axis_names=set(placement.axes),
        check_vma=False,
    )(shared, jax.tree.map(lambda leaf: moved(leaf, placement.spec), own))
    if missing:
        of_chains = jax.tree.map(lambda leaf: moved(leaf, PartitionSpec())[:count], of_chains)
    return of_chains, of_devices


def pooled(function: Callable[..., PyTree], *args: PyTree, like: PyTree = None) -> PyTree:
    """Under `jit`, call a function that mixes chains, and leave its collectives to XLA.

    On an Explicit mesh its results are replicated, or else sharded as the leaves of `like` are.
    """
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args)]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*args)
    specs = PartitionSpec() if like is None else like
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, out_sharding=specs)(*args)


def varying_axes(tree: PyTree) -> tuple[str, ...]:
    """Inside the caller's `shard_map`, the axes along which any leaf differs."""
    traced = filter(is_traced, jax.tree.leaves(tree))
    found = {axis for leaf in traced for axis in jax.typeof(leaf).manual_axis_type.varying}
    return tuple(axis for axis in jax.sharding.get_abstract_mesh().axis_names if axis in found)


def vary(tree: PyTree, axes: tuple[str, ...]) -> PyTree:
    """Mark leaves as differing along `axes`, as `shard_map` asks of a loop's first carry."""

    def mark(leaf: Array) -> Array:
        missing = tuple(axis for axis in axes if axis not in varying_axes(leaf))
        return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(mark, tree) if axes else tree


def chain_numbers(count: int, axes: tuple[str, ...]) -> Array:
    """The indices of this device's `count` chains, among all that are split along `axes`."""
    numbers = jax.numpy.arange(count, dtype=np.uint32)
    return numbers + count * jax.lax.axis_index(axes).astype(np.uint32) if axes else numbers
