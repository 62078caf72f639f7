"""The Ising and Potts models on any graph."""

import zlib
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.base import graphs
from jaxmh.base.arrays import Array, default_float, is_traced
from jaxmh.base.inputs import as_array, as_count
from jaxmh.base.module import static
from jaxmh.proposals.sweep import SpinModel, entries


def _parameter(value: Any, name: str, shapes: dict[Any, str]) -> Array:
    array = as_array(value, name)
    if array.shape and array.shape not in shapes:
        allowed = "".join(f", or one for each {each}" for each in shapes.values())
        raise ValueError(f"{name} must be one number{allowed}, but has shape {array.shape}.")
    if not is_traced(array) and not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite.")
    return array.astype(default_float())


class _OnAGraph(SpinModel):
    """A subclass gives the terms of its sites and edges, and the values that a site can take."""

    def _build(self, graph: Any, coupling: Any, beta: Any, num_nodes: int | None) -> None:
        edges, size, weights = graphs.as_graph(graph, num_nodes)
        if (loops := edges[:, 0] == edges[:, 1]).any():
            raise ValueError(f"The edge {edges[loops][0].tolist()} joins a spin to itself.")
        if size >= 2**31:
            raise ValueError(f"A model takes fewer than 2**31 spins, but the edges name {size}.")
        order = np.argsort(edges.ravel(), kind="stable")
        offsets = np.r_[0, np.bincount(edges.ravel(), minlength=size).cumsum()]
        each = {(len(edges),): f"of the {len(edges)} edges"}
        coupling = _parameter(coupling, "coupling", each)
        if weights is not None:
            coupling = coupling * _parameter(weights, "The graph's weights", each)
        self._assign(
            edges=edges.astype(np.int32),
            coupling=coupling,
            beta=_parameter(beta, "beta", {}),
            offsets=offsets.astype(np.int32),
            neighbours=edges.ravel()[order ^ 1].astype(np.int32),
            edge_numbers=(order // 2).astype(np.int32),
            graph=(size, zlib.crc32(np.ascontiguousarray(edges))),
        )

    def bond(self, left: Array, right: Array) -> Array:
        return self.bond_change(left, jnp.full_like(left, self.blank), right).astype(
            self.beta.dtype
        )

    def allowed(self, values: Array) -> Array:
        raise NotImplementedError

    def change(self, name: str) -> Any:
        changed = jax.tree_util.Partial(_OnAGraph.log_density_change, self)
        return changed if name == "change" else None

    def __call__(self, spins: Any) -> Array:
        spins = jnp.asarray(spins)
        if spins.shape != (self.num_nodes,):
            raise ValueError(
                f"This {type(self).__name__} model takes a flat vector of {self.num_nodes} spins, "
                f"but got shape {spins.shape}."
            )
        spins = spins.astype(self.beta.dtype)
        bonds = jnp.sum(self.coupling * self.bond(spins[self.edges[:, 0]], spins[self.edges[:, 1]]))
        value = self.beta * (bonds + jnp.sum(self.site_term(np.arange(self.num_nodes), spins)))
        return jnp.where(self.allowed(spins).all(), value, -jnp.inf)

    def log_density_change(self, spins: Array, sites: Array, values: Array) -> Array:
        """As in `Local`, at the cost of the sites' degrees."""
        model, dtype = jax.tree.map(jnp.asarray, self), self.beta.dtype

        def spin(node: Array, edits_made: int) -> Array:
            value = spins[node]
            for earlier in range(edits_made):
                value = jnp.where(node == sites[earlier], values[earlier], value)
            return value.astype(dtype)

        def change(index: int) -> Array:
            def add_bond(entry: Array, total: Array) -> Array:
                other = spin(model.neighbours[entry], index)
                gain = model.bond_change(new, old, other).astype(dtype)
                return total + entries(model.coupling, model.edge_numbers[entry]) * gain

            site, new = sites[index], values[index].astype(dtype)
            old = spin(site, index)
            own = model.site_term(site, new) - model.site_term(site, old)
            if not len(model.edges):
                return own
            return jax.lax.fori_loop(model.offsets[site], model.offsets[site + 1], add_bond, own)

        total = self.beta * sum(map(change, range(len(sites))))
        return jnp.where(self.allowed(values.astype(dtype)).all(), total, -jnp.inf)


class Ising(_OnAGraph):
    """The log density β(Σ J s_i s_j + Σ h s_i) of a flat vector of ±1.

    Args:
        edges: an (m, 2) array, in which each row is one term; a NetworkX graph; a SciPy sparse
            matrix; or a dict from pairs to weights.
        coupling: J, one number or one for each edge. It multiplies the graph's weights, if any.
        field: h, one number or one for each node.
        num_nodes: by default the graph's, or one more than the largest node in `edges`.
    """

    blank, random_bits = 0, 16

    def __init__(
        self,
        edges: Any,
        coupling: Any = 1.0,
        field: Any = 0.0,
        beta: Any = 1.0,
        *,
        num_nodes: int | None = None,
    ) -> None:
        self._build(edges, coupling, beta, num_nodes)
        size = self.num_nodes
        self.field = _parameter(field, "field", {(size,): f"of the {size} nodes"})

    @classmethod
    def from_qubo(cls, Q: Any, beta: Any = 1.0) -> Self:
        """The model whose log density is -β xᵀQx plus a constant, for x = (s + 1) / 2.

        Args:
            Q: a square matrix, dense or sparse, or a dict from pairs (i, j) to numbers.
        """
        from scipy.sparse import triu

        matrix = graphs.as_square(Q, "Q")
        pairs = triu(matrix + matrix.T, 1, format="csr")
        field = -(matrix.sum(axis=0) + matrix.sum(axis=1)) / 4
        return cls(pairs, -0.25, field, beta)

    @property
    def values(self) -> Array:
        return np.array([-1, 1], np.int8)

    def allowed(self, values: Array) -> Array:
        return abs(values) == 1

    def bond_change(self, new: Array, old: Array, other: Array) -> Array:
        return (new - old) * other

    def site_term(self, sites: Array, values: Array) -> Array:
        return entries(self.field, sites) * values.astype(self.field.dtype)

    def proposed(self, old: Array, bits: Array) -> Array:
        return -old


class Potts(_OnAGraph):
    """The log density β(Σ J [s_i = s_j] + Σ h[i, s_i]) of a flat vector of labels.

    Args:
        edges: as in `Ising`, and so are `coupling` and `num_nodes`.
        num_states: the labels are 0..num_states-1.
        field: h, one number for each label, or for each node and label.
    """

    num_states: int = static()

    blank, random_bits = -1, 32

    def __init__(
        self,
        edges: Any,
        num_states: int,
        coupling: Any = 1.0,
        field: Any = 0.0,
        beta: Any = 1.0,
        *,
        num_nodes: int | None = None,
    ) -> None:
        self.num_states = count = as_count(num_states, "num_states", 2)
        if count > 2**14:
            raise ValueError(f"Potts takes at most {2**14} states, but got {count}.")
        self._build(edges, coupling, beta, num_nodes)
        shapes = {(count,): f"of the {count} labels", (self.num_nodes, count): "node and label"}
        self.field = _parameter(field, "field", shapes)

    @property
    def values(self) -> Array:
        return np.arange(self.num_states, dtype=np.int8 if self.num_states < 128 else np.int16)

    def allowed(self, values: Array) -> Array:
        return (values >= 0) & (values < self.num_states) & (values == values.round())

    def bond_change(self, new: Array, old: Array, other: Array) -> Array:
        return (new == other).astype(np.int32) - (old == other).astype(np.int32)

    def site_term(self, sites: Array, values: Array) -> Array:
        field, labels = jnp.asarray(self.field), values.astype(np.int32)
        if not field.ndim:
            return jnp.broadcast_to(field, values.shape)
        return field.at[(sites, labels)[2 - field.ndim :]].get(mode="clip")

    def proposed(self, old: Array, bits: Array) -> Array:
        """One bit gives the direction, so the move is symmetric however the rest round."""
        count, bits = self.num_states, bits.astype(np.int32)
        step = 1 + ((bits >> 1) * (count - 1) >> 15)
        new = old.astype(np.int32) + jnp.where(bits & 1, step, count - step)
        return jnp.where(old < 0, old, jnp.where(new < count, new, new - count).astype(old.dtype))
