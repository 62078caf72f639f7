"""Exact analysis of a chain on finitely many states, in float64 on the host."""

import functools
from typing import Any

import jax
import numpy as np

from jaxmh.base import graphs
from jaxmh.base.arrays import Array
from jaxmh.base.inputs import as_count
from jaxmh.core.acceptance import Acceptance, Rule, decide, metropolis

MOST_STATES = 4096  # the matrices are dense, and the analysis cubic


def _require_few(size: int) -> None:
    if size > MOST_STATES:
        raise ValueError(f"Exact analysis takes at most {MOST_STATES} states, but got {size}.")


def transition_matrix(log_weights: Any, Q: Any, acceptance: Acceptance = metropolis) -> Array:
    """The exact P[x, y] of a Metropolis-Hastings chain, as a NumPy array.

    Args:
        log_weights: the target's log weight for each state, up to a constant.
        Q: the matrix Q[x, y] of the chance of proposing y from x, or a `GraphWalk` or
            `MatrixProposal`, whose laziness is then included.
    """
    log_weights = graphs.as_table(log_weights, "log_weights").astype(np.float64)
    _require_few(max(log_weights.size, getattr(Q, "num_states", 0)))
    Q = graphs.as_stochastic(Q.matrix() if hasattr(Q, "matrix") else Q, "Q")
    if log_weights.shape != (len(Q),) or not (log_weights < np.inf).all():
        raise ValueError(f"log_weights needs a number below +inf for each of Q's {len(Q)} states.")
    with np.errstate(all="ignore"), jax.enable_x64(True):
        flow = log_weights[:, None] + np.log(Q)
        log_u = np.where(Q.T > 0, flow.T - flow, -np.inf)
        log_u[log_weights == -np.inf] = np.inf  # a state of weight zero is always left
        alpha = np.asarray(_acceptance_of(log_u, Rule.of(acceptance).captured()))
    moves = np.where(np.eye(len(Q), dtype=bool), 0, Q * alpha)
    # Summing the rejections, not taking the moves from one, leaves a true zero exactly zero.
    return moves + np.diag(np.diag(Q) + (Q - np.diag(np.diag(Q)) - moves).sum(axis=1))


@jax.jit
def _acceptance_of(log_u: Array, rule: Rule) -> Array:
    return decide(log_u, log_u, rule).accept_prob


class FiniteChain:
    """What the transition matrix `P` implies. It must have exactly one stationary law."""

    def __init__(self, P: Any) -> None:
        from scipy.sparse.csgraph import connected_components

        _require_few(len(P))
        self.P = graphs.as_stochastic(P, "P")
        rows, columns = np.nonzero(self.P)
        count, labels = connected_components(self.P > 0, connection="strong")
        closed = np.setdiff1d(np.arange(count), labels[rows[labels[rows] != labels[columns]]])
        if len(closed) > 1:
            raise ValueError(f"P has {len(closed)} sets of states that it never leaves.")
        self._recurrent = labels == closed[0]
        self._within = self.P[np.ix_(self._recurrent, self._recurrent)]

    @functools.cached_property
    def stationary(self) -> Array:
        """By Grassmann, Taksar and Heyman's elimination, which never subtracts, and so stays
        accurate for nearly separate modes."""
        P, size = self._within.copy(), len(self._within)
        for last in range(size - 1, 0, -1):
            # Crout's order: bring one row and column up to date, by matrix-vector products.
            done = slice(last + 1, None)
            P[last, :last] += P[last, done] @ P[done, :last]
            P[:last, last] += P[:last, done] @ P[done, last]
            P[:last, last] /= P[last, :last].sum()
        weights = np.ones(size)
        for state in range(1, size):
            weights[state] = weights[:state] @ P[:state, state]
            weights[: state + 1] /= max(weights[state], 1)
        law = np.zeros(len(self.P))
        law[self._recurrent] = weights / weights.sum()
        return law

    @functools.cached_property
    def period(self) -> int:
        from scipy.sparse.csgraph import shortest_path

        depth = shortest_path(self._within > 0, unweighted=True, indices=0).astype(int)
        rows, columns = np.nonzero(self._within)
        return int(np.gcd.reduce(depth[rows] + 1 - depth[columns]))

    @functools.cached_property
    def spectral_gap(self) -> float:
        """One minus the second largest modulus of an eigenvalue: zero for a periodic chain."""
        if self.period > 1:
            return 0.0
        return max(0.0, float(1 - abs(np.linalg.eigvals(self.P - self.stationary)).max()))

    def distance_to_stationarity(self, num_steps: int, start: int | None = None) -> Array:
        """Total variation after 0, 1, ..., `num_steps` steps from `start`, or the worst start."""
        laws = np.eye(len(self.P))
        if start is not None:
            if as_count(start, "start", 0) >= len(laws):
                raise ValueError(f"start must be in 0..{len(laws) - 1}, but got {start}.")
            laws = laws[[int(start)]]
        distances = []
        for _ in range(as_count(num_steps, "num_steps", 0) + 1):
            distances.append(abs(laws - self.stationary).sum(axis=1).max() / 2)
            laws = laws @ self.P
        return np.array(distances)

    def asymptotic_variance(self, values: Any) -> float:
        """The limit of n times the variance of the mean of `values[state]` over n steps."""
        values, law = np.asarray(values, np.float64), self.stationary
        if values.shape != law.shape:
            raise ValueError(f"values needs one number for each of the {len(law)} states.")
        centred = values - law @ values
        solved = np.linalg.solve(np.eye(len(law)) - self.P + law, centred)
        return float(law @ (centred * (2 * solved - centred)))
