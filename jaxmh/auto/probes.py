"""Evaluate the log density around the chains, to see what their draws cannot show."""

from collections.abc import Callable

import jax
import numpy as np

from jaxmh.auto.request import Request
from jaxmh.auto.searching import (
    as_rows,
    count_tuned_chains,
    may_probe_far,
    roams_freely,
    surface_for,
)
from jaxmh.auto.state import SamplingState
from jaxmh.auto.thresholds import THRESHOLDS
from jaxmh.base.arrays import Array, PyTree, chains_last
from jaxmh.base.blocks import pick
from jaxmh.base.devices import fetch
from jaxmh.core.kernel import Kernel
from jaxmh.diagnostics.problems import Problem
from jaxmh.engine.binding import is_own
from jaxmh.engine.chains import Chains
from jaxmh.engine.cost import is_expensive
from jaxmh.engine.faults import describe_position
from jaxmh.engine.probing import (
    evaluate_in_batches,
    evaluate_probes,
    make_saturating,
    make_tolerant,
)
from jaxmh.engine.standstill import through_loop
from jaxmh.engine.starts import evaluate_starts
from jaxmh.engine.supervisor import Supervisor
from jaxmh.proposals.edits import IntegerWalk
from jaxmh.tuning.pilot import survey
from jaxmh.tuning.restarts import negligible

_MAX_BATCHES = 64  # of probes, so that a run of very few chains is not slowed by many small calls
_BISECTIONS = 16
_RAY_FACTORS = 2.0 ** np.array([10, 20, 30])


def _select_rows(positions: PyTree, indices: Array) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[indices], positions)


def _evaluate_compiled(chains: Chains, compiled_kernel: Kernel, positions: PyTree) -> Array:
    """Return log densities through a program that warm-up has compiled, if one will do."""
    target = make_tolerant(chains.target)
    if target.density.program.has_while:
        return evaluate_probes(target, positions, chains.supervisor)
    evaluator = through_loop(chains.replace(kernel=compiled_kernel))

    def evaluate(batch: PyTree) -> Array:
        return evaluate_starts(target, chains.kernel, batch, evaluator=evaluator)[0].log_density

    supervisor = chains.supervisor or Supervisor()
    return evaluate_in_batches(evaluate, positions, chains.num_chains, supervisor)


def _find_movable_leaves(chains: Chains) -> list[bool]:
    """Flag the leaves whose values are numbers on a line, and not labels."""
    space, kernel = chains.space, chains.kernel
    leaf_indices = space.structure.unflatten(range(len(space.shapes)))
    count_indices = set()
    for proposal, path in zip(kernel.proposals, kernel.paths, strict=True):
        if isinstance(proposal, IntegerWalk):
            count_indices.update(jax.tree.leaves(pick(leaf_indices, path)))
    return [dtype.kind == "f" or index in count_indices for index, dtype in enumerate(space.dtypes)]


def _collect_origins(chains: Chains, drawn_steps: int) -> tuple[PyTree, Array]:
    """Return enough draws from the target, in the unconstrained space, and their log densities."""
    snapshot_count = -(-THRESHOLDS.probe_origins // chains.num_chains)
    states = [chains.states]
    # Together the extra steps are a twentieth of those drawn.
    thin = max(drawn_steps // (20 * snapshot_count), 1)
    for _ in range(snapshot_count - 1):
        chains = survey(chains, 1, thin)[0]
        states.append(chains.states)
    joined = jax.tree.map(lambda *parts: np.concatenate(parts), *states)
    return joined.position, joined.log_density.astype(float)


def find_range_problems(state: SamplingState, request: Request) -> list[Problem]:
    """Report overflow or rounding that makes the log density NaN or -inf beside real mass.

    A chain rejects such a point as it does one outside the support, so its draws look converged.
    Each probe is a differential-evolution step from a draw. The probes that a chain would accept
    in saturating arithmetic, but not in the real program, estimate the mass that is lost.
    """
    chains = state.chains.fetched()
    is_movable = _find_movable_leaves(chains)
    calls_python = chains.target.density.program.calls_python
    if not any(is_movable):
        return []
    if calls_python:
        # Python code may fail outside the points that its kernel can propose.
        has_seen_nan = fetch(state.result.faults.nan_count).any()
        if not (has_seen_nan and roams_freely(request)):
            return []

    origins, origin_values = _collect_origins(chains, state.counts.steps)
    tuned = chains.subset(np.arange(count_tuned_chains(request)) % chains.num_chains)
    expensive = is_expensive(chains.target, chains.platform)
    count = THRESHOLDS.expensive_probe_count if expensive else THRESHOLDS.probe_count
    count = min(count, _MAX_BATCHES * tuned.num_chains)
    random = np.random.default_rng([*chains.seed, *chains.step])
    base, first, second = random.integers(len(origin_values), size=(3, count))
    step_sizes = random.random(count)  # in sds of the target

    def move_leaf(leaf: Array, movable: bool) -> Array:
        if not movable:
            return leaf[base]
        difference = (leaf[first].astype(float) - leaf[second]) / 2**0.5
        moved = leaf[base] + (step_sizes * difference.T).T
        return (moved if leaf.dtype.kind == "f" else moved.round()).astype(leaf.dtype)

    probes = chains.space.structure.unflatten(map(move_leaf, jax.tree.leaves(origins), is_movable))
    values = _evaluate_compiled(tuned, state.fallback, probes)
    failing = np.flatnonzero(np.isnan(values) if calls_python else ~(values > -np.inf))
    if len(failing) <= THRESHOLDS.max_lost_mass * count:
        return []

    saturating = make_saturating(chains.target)
    saturated = evaluate_probes(saturating, _select_rows(probes, failing), chains.supervisor)
    is_range_fault = np.isfinite(saturated)
    failing, estimates = failing[is_range_fault], saturated[is_range_fault]
    if len(failing) <= THRESHOLDS.max_lost_mass * count:
        return []

    # Saturation gives 0 / 0 and inf / inf an arbitrary value, as it does any NaN of a Callback.
    # The last value that the range of the type has not changed stands in for it. That may lie
    # well before the NaN, since x / inf and 0 / x are finite.
    def is_changed_by_range(positions: PyTree, real_values: Array) -> Array:
        saturated_values = evaluate_probes(saturating, positions, chains.supervisor)
        return ~(abs(real_values - saturated_values) < 1)

    is_nan = np.isnan(values[failing])
    if is_nan.any():
        inner = _select_rows(origins, base[failing[is_nan]])
        outer = _select_rows(probes, failing[is_nan])
        estimates[is_nan] = _find_edge_values(chains, inner, outer, is_changed_by_range)

    # A step of s sds in each of d dimensions lowers a normal log density by d·s²/2 on average.
    expected_drop = chains.space.size * step_sizes[failing] ** 2 / 2
    log_ratios = estimates - origin_values[base[failing]] + expected_drop
    acceptance = np.exp(np.minimum(log_ratios, 0))
    if acceptance.sum() <= THRESHOLDS.max_lost_mass * count:
        return []
    example = _select_rows(probes, failing[acceptance.argmax()])
    position = describe_position(chains.target, example)
    return [Problem.of("overflow", position, dtype=chains.states.log_density.dtype)]


def _find_edge_values(
    chains: Chains, inner: PyTree, outer: PyTree, is_fault: Callable[[PyTree, Array], Array]
) -> Array:
    """Bisect between pairs of positions, and return the log density just before each fault.

    `is_fault` takes positions and their log densities. Labels have no midpoint, and stay as in
    `outer`. If that puts the inner position in the fault too, the fault's value is returned.
    """
    space, target = chains.space, make_tolerant(chains.target)
    is_movable = space.per_entry(_find_movable_leaves(chains)).astype(bool)
    outer_rows = space.ravel(chains_last(outer)).T.astype(float)
    inner_rows = np.where(is_movable, space.ravel(chains_last(inner)).T, outer_rows)
    edge_values = evaluate_probes(target, space.unravel_last(inner_rows), chains.supervisor)
    for _ in range(_BISECTIONS):
        middle_rows = (inner_rows + outer_rows) / 2
        middle = space.unravel_last(middle_rows)
        values = evaluate_probes(target, middle, chains.supervisor)
        is_outside = is_fault(middle, values)
        outer_rows = np.where(is_outside[:, None], middle_rows, outer_rows)
        inner_rows = np.where(is_outside[:, None], inner_rows, middle_rows)
        edge_values = np.where(is_outside, edge_values, values)
    return edge_values


def borders_mass(chains: Chains, infinite_positions: PyTree) -> bool:
    """Whether the +inf at any of these positions begins where the density is not negligible.

    `chains` are in the bulk.
    """
    # The answer decides between an error and a result, so no deadline may prevent it.
    chains = chains.fetched().replace(supervisor=None)
    count = len(jax.tree.leaves(infinite_positions)[0])
    partners = _select_rows(chains.states.position, np.arange(count) % chains.num_chains)
    edge_values = _find_edge_values(
        chains, partners, infinite_positions, lambda _, values: values == np.inf
    )
    min_value = np.median(chains.states.log_density) - negligible(chains.space.size)
    return bool(np.any(edge_values > min_value))


@np.errstate(all="ignore")
def find_improper_parameters(chains: Chains, request: Request) -> list[str]:
    """Return the parameters along which the log density does not fall, however far they go.

    Chains drift without end in those, so they are the ones that have moved furthest from the start.
    """
    space, chains = request.space, chains.fetched()
    if request.target.form.noisy or not (may_probe_far(request) and roams_freely(request)):
        return []
    if is_own(request.record, request.target):
        return []  # what is recorded, such as the cosine of an angle, may converge all the same
    chains = chains.subset(slice(THRESHOLDS.scouts))
    rows = as_rows(request, chains.states.position)
    displacements = rows - as_rows(request, request.free)[0]
    order = np.argsort(-np.median(abs(displacements), axis=0))
    surface = surface_for(request, chains.supervisor, rows[0])
    min_values = surface(rows)[0] - negligible(space.size)
    for exponent in range(space.size.bit_length() + 1):
        indices = np.sort(order[: 2**exponent])
        directions = np.where(np.isin(np.arange(space.size), indices), displacements, 0)
        values = surface(rows + _RAY_FACTORS[:, None, None] * directions)[0]
        stays_high = (values > min_values).all(axis=0) & directions.any(axis=1)
        if stays_high.mean() > 0.5:
            return [space.names()[index] for index in indices]
    return []
