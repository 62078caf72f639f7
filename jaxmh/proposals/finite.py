"""Proposals on the states 0..n-1, held as a sparse table of moves."""

import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxmh.base import graphs
from jaxmh.base.arrays import Array, on_host
from jaxmh.base.module import static
from jaxmh.base.space import Space
from jaxmh.base.threefry import Words
from jaxmh.core.noise import Stream, integer_below
from jaxmh.core.proposal import LAZY_IF_PERIODIC, Move, Proposal
from jaxmh.core.state import State
from jaxmh.core.target import Target, log_densities
from jaxmh.core.traits import Traits

_NEGLIGIBLE = 1e-3  # a move this much rarer than its row's likeliest does not break a period
_TICKETS = 2**30  # the resolution of a row of Q


def _require_connected(rows: Array, columns: Array, size: int, states: Array, what: str) -> None:
    labels = graphs.pieces(rows, columns, size)[states]
    if (labels != labels[0]).any():
        raise ValueError(
            f"{what} in {len(np.unique(labels))} pieces: no chain could get from state "
            f"{states[0]} to state {states[labels != labels[0]][0]}. Add moves that join them."
        )


def _require_valid_lazy(lazy: Any) -> None:
    if isinstance(lazy, bool | np.bool_) or not 0 <= lazy < 1:
        raise ValueError(f"lazy is the chance of staying put, in [0, 1), but got {lazy!r}.")


class FiniteProposal(Proposal):
    """Row x of the table, `offsets[x]:offsets[x + 1]`, lists the moves from x."""

    offsets: Array
    destinations: Array
    log_corrections: Array
    lazy: Array

    def _build(self, weights: graphs.Sparse, lazy: float | None) -> None:
        """Fill the table from unnormalised proposal weights."""
        size = weights.shape[0]
        rows, columns = np.repeat(np.arange(size), np.diff(weights.indptr)), weights.indices
        totals = weights.sum(axis=1)
        forward = weights.data / totals[rows]
        backward = weights[columns, rows] / np.maximum(totals[columns], 1)
        two_way = backward > 0
        _require_connected(
            rows[two_way],
            columns[two_way],
            size,
            np.arange(size),
            "The moves that can be made both ways leave the states",
        )
        if lazy is None:
            likely = (
                forward >= _NEGLIGIBLE * np.maximum.reduceat(forward, weights.indptr[:-1])[rows]
            )
            periodic = np.diff(
                graphs.double_cover(rows[likely], columns[likely], size), axis=0
            ).any()
            lazy = LAZY_IF_PERIODIC if periodic else 0.0
        _require_valid_lazy(lazy)
        with np.errstate(divide="ignore"):
            log_corrections = np.log(backward / forward)
        table = {
            "offsets": weights.indptr.astype(np.int32),
            "destinations": columns.astype(np.int32),
            "log_corrections": log_corrections,
            "lazy": np.float32(lazy),
        }
        self._store(**table)

    traits = Traits(own_support=True)

    @property
    def num_states(self) -> int:
        return len(self.offsets) - 1

    def _rows(self) -> Array:
        """Of the table's entries."""
        return np.repeat(np.arange(self.num_states), np.diff(self.offsets))

    def _weights(self) -> Array:
        """Of the table's entries, up to a factor in each row."""
        return np.ones(len(self.destinations))

    def matrix(self) -> Array:
        """The dense Q that is proposed from, laziness included."""
        size, lazy = self.num_states, float(self.lazy)
        Q = np.zeros((size, size))
        Q[self._rows(), self.destinations] = self._weights()
        return (1 - lazy) * Q / Q.sum(axis=1, keepdims=True) + lazy * np.eye(size)

    def _choose(self, words: Words, first: Array, last: Array) -> Array:
        """Pick an entry of the rows `first:last`."""
        raise NotImplementedError

    def bind(self, space: Space) -> tuple[Self, Space]:
        if on_host(self.lazy):
            _require_valid_lazy(np.asarray(self.lazy).item())
        name = type(self).__name__
        if space.structure.num_nodes != 1 or space.shapes != ((),) or space.dtype.kind not in "iu":
            raise TypeError(
                f"A position of {name} is one integer in 0..{self.num_states - 1}, but got {space}."
            )
        if np.iinfo(space.dtype).max < self.num_states - 1:
            raise TypeError(f"{space.dtype} cannot number {self.num_states} states: use int32.")
        return self, space

    def scatter(self, stream: Stream, positions: Array, radius: Array, absolute: bool) -> Array:
        valid = (positions >= 0) & (positions <= self.num_states - 1)
        return np.where(valid, stream.words()[0] % self.num_states, positions)

    def uniform(self, random: Any, space: Space, count: int) -> tuple[Array, float]:
        return random.integers(self.num_states, size=count), math.log(self.num_states)

    def start_faults(self, positions: Array) -> dict[str, Array]:
        outside = (positions < 0) | (positions > self.num_states - 1)
        return {f"the state is outside 0..{self.num_states - 1}": outside}

    def _two_way_moves(self) -> Array:
        return np.stack([self._rows(), self.destinations])[:, np.isfinite(self.log_corrections)]

    def check_target(self, target: Target, space: Space, proposals: tuple[Proposal, ...]) -> None:
        tables = [proposal for proposal in proposals if isinstance(proposal, FiniteProposal)]
        # Other blocks, other kinds of move or another estimate may open a way.
        if target.path or target.form.noisy or len(tables) < len(proposals):
            return
        if self is not tables[0]:  # which checks the moves of all
            return
        if any(table.num_states != self.num_states for table in tables):
            raise ValueError("Proposals that are combined must have the same number of states.")
        states = np.arange(self.num_states, dtype=space.dtype)
        allowed = np.asarray(log_densities(target, states)) > -np.inf
        if not allowed.all():
            moves = np.hstack([table._two_way_moves() for table in tables])
            rows, columns = moves[:, allowed[moves].all(axis=0)]
            what = "States of weight zero cut the others"
            _require_connected(rows, columns, len(states), states[allowed], what)

    def noise(self, stream: Stream, space: Space) -> tuple[Array, Words]:
        return stream.uniform() <= self.lazy, stream.words()

    def propose(self, noise: tuple[Array, Words], state: State, target: Target) -> Move:
        stay, words = noise
        x = state.position
        row = x.astype(np.int32)
        entry = self._choose(words, self.offsets[row], self.offsets[row + 1])
        y = jnp.where(stay, x, self.destinations[entry].astype(x.dtype))
        return Move(target.evaluate(y), jnp.where(stay, 0.0, self.log_corrections[entry]))


class GraphWalk(FiniteProposal):
    """Move to a uniformly chosen neighbour, corrected for the degrees. Memory is O(edges).

    Args:
        edges: an (m, 2) array of undirected edges on the nodes 0..n-1, or a graph as in `Ising`.
            Repeats count once, and weights play no part.
        num_nodes: n, by default one more than the largest node in `edges`.
        lazy: the chance of proposing to stay. By default it is 0, or 0.1 if the graph is
            bipartite, where the chain could otherwise be periodic.
    """

    def __init__(self, edges: Any, *, num_nodes: int | None = None, lazy: float | None = None):
        edges, size, _ = graphs.as_graph(edges, num_nodes)
        if size > len(edges) + 1:
            raise ValueError(
                f"The graph is in several pieces: {len(edges)} edges cannot join the nodes "
                f"0..{size - 1}. Add edges, or number the nodes from 0 without gaps."
            )
        rows, columns = np.r_[edges, edges[:, ::-1]].T if size > 1 else np.zeros((2, 1), int)
        self._build(graphs.sparse_matrix(rows, columns, size).astype(np.int64), lazy)

    def _choose(self, words: Words, first: Array, last: Array) -> Array:
        return first + integer_below(words, last - first)


class MatrixProposal(FiniteProposal):
    """Propose y from x with probability Q[x, y]. A move with Q[y, x] = 0 is never made.

    Args:
        Q: a square matrix whose rows sum to one. Entries are rounded up to multiples of 2**-30,
            and the correction uses the rounded values, so the chain's law stays exact.
        lazy: as in `GraphWalk`.
    """

    cumulative: Array
    search_depth: int = static()

    def __init__(self, Q: Any, *, lazy: float | None = None) -> None:
        matrix = graphs.as_stochastic(Q, "Q")
        tickets = np.ceil(matrix * _TICKETS).astype(np.int64)
        rows, columns = np.nonzero(tickets)
        weights = graphs.sparse_matrix(rows, columns, len(matrix)).astype(np.int64)
        weights.data = tickets[rows, columns]
        self._build(weights, lazy)
        self._store(cumulative=tickets.cumsum(axis=1)[rows, columns].astype(np.int32))
        self._assign(search_depth=(len(matrix) - 1).bit_length())

    def _weights(self) -> Array:
        cumulative, firsts = np.asarray(self.cumulative), np.asarray(self.offsets[:-1])
        weights = np.diff(cumulative, prepend=0)
        weights[firsts] = cumulative[firsts]
        return weights

    def _choose(self, words: Words, first: Array, last: Array) -> Array:
        low, high = first, last - 1
        ticket = integer_below(words, self.cumulative[high])
        for _ in range(self.search_depth):
            middle = low + (high - low) // 2
            beyond = self.cumulative[middle] <= ticket
            low, high = jnp.where(beyond, middle + 1, low), jnp.where(beyond, high, middle)
        return low
