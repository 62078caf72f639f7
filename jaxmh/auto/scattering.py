"""Spread the starts of many chains around one position."""

import operator

import jax
import numpy as np

from jaxmh.auto.request import Request
from jaxmh.auto.thresholds import THRESHOLDS
from jaxmh.base.arrays import Array, PyTree, chains_first, chains_last, select
from jaxmh.base.blocks import pick, put
from jaxmh.base.space import Space
from jaxmh.core.noise import stream_aside
from jaxmh.core.target import WALL
from jaxmh.engine.probing import make_tolerant
from jaxmh.engine.starts import Evaluator, evaluate_starts
from jaxmh.engine.supervisor import Supervisor


def repeat_chains(tree: PyTree, times: int) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.repeat(times, axis=0), tree)


def varying_entries(positions: PyTree) -> Array:
    """For each entry of the flat position, whether it differs between chains."""
    return np.concatenate([np.ravel((x != x[:1]).any(axis=0)) for x in jax.tree.leaves(positions)])


def scattered(
    request: Request,
    count: int,
    supervisor: Supervisor,
    evaluator: Evaluator | None,
    units: Array = None,
) -> PyTree:
    """`count` starts near the given one, drawn ever closer to it until they are valid.

    A kernel that will not be tuned could not return from afar, so its own scale sets the radius.
    `units` are for the coordinates of a kernel that moves them all at once.
    """

    def log_densities(positions: PyTree) -> Array:
        supervisor.report_evaluations(count)
        given = make_tolerant(request.target), request.kernel, chains_first(positions), request.seed
        return evaluate_starts(*given, evaluator=evaluator)[0].log_density

    seed, kernel, tuned = request.seed, request.kernel, request.options.tune
    space, centre = request.space, chains_last(repeat_chains(request.free, count))
    stream, near = stream_aside(seed, np.zeros(2, np.uint32), count), THRESHOLDS.radius
    # A scout that strays must be restarted, and tempering has hot replicas instead.
    scouting = (np.arange(count) % 4 == 3) & (count >= 16) & (kernel.copies == 1)
    scouting &= request.options.search is not False
    # A large model's few chains have none to spare, and would spend their warm-up on the way back.
    large = count <= THRESHOLDS.few_chains and space.size > THRESHOLDS.largest_fitted
    farthest = near if large else THRESHOLDS.scout_radius
    radius = near * (farthest / near) ** (scouting * stream.uniform())
    radius = radius if units is None or any(kernel.paths) else radius * units[:, None]
    by_block = dict(zip(kernel.paths[::-1], kernel.proposals[::-1], strict=True))
    values = log_densities(centre)
    # A proposal that spreads its starts may miss a narrow mode at the given one.
    kept = np.isfinite(values) & (np.arange(count) % 16 == 14) & bool(scouting.any())
    kept &= all(proposal.traits.flat for proposal in kernel.proposals)
    least = np.nan_to_num(values[0], nan=-np.inf, posinf=-np.inf) - WALL
    starts, valid = centre, kept
    for attempt in range(THRESHOLDS.start_tries):
        trial = centre
        reach = (radius if tuned else near) / 3**attempt
        for path, proposal in by_block.items():
            block = pick(trial, path)
            if proposal.traits.flat:
                own = Space.of_chains(block)
                block = own.unravel(proposal.scatter(stream, own.ravel(block), reach, tuned))
            else:
                block = proposal.scatter(stream, block, reach, tuned)
            trial = put(trial, path, block)
        if all(map(operator.is_, jax.tree.leaves(trial), jax.tree.leaves(centre))):
            break
        trial = space.cast(trial)
        values = log_densities(trial)
        found = (values > least) & (values < np.inf)
        starts, valid = select(found & ~valid, trial, starts), valid | found
        if valid.all() or (valid.any() and supervisor.is_late()):
            break
    if valid.any():
        source = np.where(valid, np.arange(count), np.resize(np.flatnonzero(valid), count))
        starts = jax.tree.map(lambda leaf: leaf[..., source], starts)
    return chains_first(starts)
