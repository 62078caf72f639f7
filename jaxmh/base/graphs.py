"""Edge lists as sparse matrices, and their connectivity. All of it runs on the host."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxmh.base.arrays import Array, is_traced
from jaxmh.base.inputs import as_count

Sparse = Any  # a scipy.sparse.csr_array; SciPy is imported on use, as it is slow to load


def as_table(value: Any, name: str) -> Array:
    if is_traced(value):
        raise TypeError(
            f"{name} is checked and indexed on the host, so it cannot be traced. Build the "
            "proposal outside jit and pass it in as an argument."
        )
    return np.asarray(value)


def as_stochastic(value: Any, name: str) -> Array:
    """A checked float64 matrix whose rows sum to one."""
    matrix = as_table(value, name).astype(np.float64)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.size == 0:
        raise ValueError(f"{name} must be a square matrix, but has shape {matrix.shape}.")
    if not (matrix >= 0).all():
        raise ValueError(f"{name} holds probabilities, but has a negative or NaN entry.")
    sums = matrix.sum(axis=1)
    worst = np.argmax(abs(sums - 1))
    if abs(sums[worst] - 1) > 1e-4:
        raise ValueError(
            f"Each row of {name} must sum to 1, but row {worst} sums to {sums[worst]:.6g}. "
            f"{name}[x, y] is the chance of y from x."
        )
    return matrix / sums[:, None]


def _from_pairs(pairs: Mapping[Any, Any], name: str) -> tuple[Array, Array]:
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise TypeError(f"As a dict, {name} must map pairs (i, j) of node numbers to weights.")
    return np.array(list(pairs)), np.array(list(pairs.values()), float)


def as_square(value: Any, name: str) -> Sparse:
    """From a matrix, dense or sparse, or from a dict of its entries."""
    from scipy.sparse import csr_array, issparse

    if isinstance(value, Mapping):
        pairs, weights = _from_pairs(value, name)
        pairs, size = _as_edges(pairs, None)
        value = csr_array((weights, tuple(pairs.T)), shape=(size, size))
    value = value if issparse(value) else as_table(value, name)
    if value.ndim != 2 or value.shape[0] != value.shape[1]:
        raise ValueError(f"{name} must be a square matrix, but has shape {value.shape}.")
    matrix = csr_array(value, dtype=float, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def _from_sparse(graph: Any) -> tuple[Array, Array]:
    from scipy.sparse import tril, triu

    matrix = as_square(graph, "A sparse graph")
    if triu(matrix, 1).nnz and tril(matrix, -1).nnz:
        if abs(matrix - matrix.T).max() > 1e-6 * abs(matrix).max():
            raise ValueError("A sparse graph must be symmetric, or hold one triangle alone.")
        matrix = triu(matrix, format="csr")
    found = matrix.tocoo()
    return np.c_[found.row, found.col], found.data


def _from_networkx(graph: Any) -> tuple[Array, Array]:
    if graph.is_directed():
        raise TypeError("The graph must be undirected: pass graph.to_undirected().")
    numbered = set(graph) == set(range(len(graph)))
    numbers = {node: node if numbered else number for number, node in enumerate(graph)}
    rows = [(numbers[a], numbers[b], x) for a, b, x in graph.edges(data="weight", default=1)]
    table = np.array(rows, float).reshape(-1, 3)
    return table[:, :2], table[:, 2]


def as_graph(graph: Any, num_nodes: int | None) -> tuple[Array, int, Array | None]:
    """A checked (m, 2) integer array, the number of nodes, and the weights unless all are one.

    NetworkX nodes are numbered in the graph's order, unless they are 0..n-1 already.
    """
    weights, own_count = None, None
    if hasattr(graph, "is_directed"):
        (graph, weights), own_count = _from_networkx(graph), len(graph)
    elif hasattr(graph, "tocoo"):
        (graph, weights), own_count = _from_sparse(graph), graph.shape[0]
    elif isinstance(graph, dict):
        graph, weights = _from_pairs(graph, "edges")
    edges, count = _as_edges(graph, own_count if num_nodes is None else num_nodes)
    return edges, count, None if weights is None or (weights == 1).all() else weights


def _as_edges(edges: Any, num_nodes: int | None) -> tuple[Array, int]:
    edges = as_table(edges if hasattr(edges, "shape") else list(edges), "edges")
    if edges.size == 0 and num_nodes is not None:
        edges = np.zeros((0, 2), int)
    if edges.ndim != 2 or edges.shape[1] != 2:
        raise ValueError(
            f"edges must have shape (m, 2), but has shape {edges.shape}. Give a NetworkX graph "
            "whole, and an adjacency matrix as scipy.sparse.csr_array(matrix)."
        )
    if edges.dtype.kind not in "iuf" or not np.all(np.isfinite(edges) & (edges == edges.round())):
        raise ValueError("edges must hold whole numbers: nodes are numbered from 0.")
    edges = edges.astype(np.int64)
    count = int(edges.max()) + 1 if num_nodes is None else as_count(num_nodes, "num_nodes")
    outside = ((edges < 0) | (edges >= count)).any(axis=1)
    if outside.any():
        raise ValueError(f"The edge {edges[outside][0].tolist()} is outside nodes 0..{count - 1}.")
    return edges, count


def sparse_matrix(rows: Array, columns: Array, size: int) -> Sparse:
    """The boolean matrix that is true at the given entries."""
    from scipy.sparse import csr_array

    return csr_array((np.ones(len(rows), bool), (rows, columns)), shape=(size, size))


def pieces(rows: Array, columns: Array, size: int) -> Array:
    """Label each node with its connected component."""
    from scipy.sparse.csgraph import connected_components

    return connected_components(sparse_matrix(rows, columns, size), directed=False)[1]


def double_cover(rows: Array, columns: Array, size: int) -> Array:
    """Two labels for each node. They are equal where its component has an odd cycle; elsewhere
    their order tells the component's two sides apart."""
    labels = pieces(np.r_[rows, rows + size], np.r_[columns + size, columns], 2 * size)
    return labels.reshape(2, size)
