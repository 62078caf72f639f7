"""`start`, `run` and `iterate`: set up chains, advance them, and keep draws or statistics."""

import itertools
from collections.abc import Iterator
from typing import Any

from jaxmh.base.arrays import PyTree, inside_trace, to_jax
from jaxmh.base.inputs import as_count
from jaxmh.base.space import Space
from jaxmh.base.xla import without_debugging
from jaxmh.capture.function import Captured
from jaxmh.core.constraint import unconstrain
from jaxmh.core.density import LogDensity
from jaxmh.core.kernel import Kernel, as_kernel
from jaxmh.core.noise import seed_from
from jaxmh.core.proposal import Proposal
from jaxmh.diagnostics.running import Statistics, as_statistics
from jaxmh.engine.advance import advance, drawn_space, require_countable
from jaxmh.engine.binding import Record, bind, capture_record
from jaxmh.engine.chains import Chains, as_backend, as_positions, chains_at, placed, require_chains
from jaxmh.engine.cost import draws_in_a_chunk
from jaxmh.engine.faults import report
from jaxmh.engine.periods import aperiodic
from jaxmh.engine.result import Result


@without_debugging
def start(
    key: Any,
    log_density: LogDensity,
    positions: PyTree,
    kernel: Kernel | Proposal,
    *,
    constraints: PyTree = None,
    backend: str = "auto",
) -> Chains:
    """Set up one chain for each entry of the leading axis of `positions`.

    The chains keep the density as it is now, with all that it closes over, and follow the sharding
    of `positions`.

    Outside a trace, starts that a chain could not leave raise `ValueError`. Inside one, `run`
    flags them in `result.faults.invalid_start`.

    Args:
        constraints: `positive`, `interval(low, high)`, `simplex` or another `Constraint`, or
            a pytree of them like the position. Starts, the density and the draws are in the
            natural space, and the kernel moves in the unconstrained one.
        backend: on a GPU, `"fused"` takes the steps in one generated kernel wherever that can be
            built, even inside a trace; `"xla"` never does. See `Result.backend`.
    """
    seed, backend = seed_from(key), as_backend(backend)
    transform, free = unconstrain(constraints, as_positions(positions))
    target, bound = bind(log_density, transform, as_kernel(kernel), Space.of(free, slice(1, None)))
    chains = chains_at(seed, placed(target, positions), free, bound).replace(backend=backend)
    return placed(chains if inside_trace() else aperiodic(chains), like=positions)


@without_debugging
def _run(
    chains: Chains,
    num_draws: int,
    thin: int,
    record: Captured | None,
    statistics: Statistics | None,
) -> Result:
    result = advance(chains, num_draws, thin, record, statistics)
    if not inside_trace():
        report(result.faults)
    new = to_jax(result.replace(chains=result.chains.bare()), like=chains.states.log_density)
    return new.replace(chains=chains.replace(states=new.chains.states, step=new.chains.step))


def run(
    chains: Chains,
    num_draws: int = 1000,
    thin: int = 1,
    *,
    record: Record | None = None,
    statistics: Statistics | bool = False,
) -> Result:
    """Advance every chain by `num_draws * thin` steps. Pure, and it never tunes.

    Draw k is the state after (k + 1) * thin steps. Running `result.chains` goes on exactly as one
    longer run would have. Under `jax.grad`, the result is a constant.

    Args:
        record: a function of one chain's `State` that returns what to keep, by default the
            position. `lambda state: None` keeps nothing.
        statistics: keep running `Statistics` of the draws in their place. `True` gives means and
            variances; an earlier result's `statistics` are added to.
    """
    require_chains(chains)
    num_draws, thin = as_count(num_draws, "num_draws"), as_count(thin, "thin")
    recorder = capture_record(record, chains.target, chains.states)
    return _run(chains, num_draws, thin, recorder, as_statistics(statistics))


def iterate(
    chains: Chains,
    num_draws: int | None = None,
    thin: int = 1,
    *,
    record: Record | None = None,
    piece: int | None = None,
) -> Iterator[Result]:
    """`run` piece by piece: together, the results hold the draws of one long run.

    Args:
        num_draws: for each chain, in all. By default there is no end.
        piece: the draws in each result, by default about a second's work and at most 256 MiB.
    """
    require_chains(chains)
    thin, recorder = as_count(thin, "thin"), capture_record(record, chains.target, chains.states)
    if piece is None:
        piece = draws_in_a_chunk(chains, thin, drawn_space(chains, recorder))
    piece = as_count(piece, "piece")
    require_countable(piece * thin)
    lengths: Iterator[int] = itertools.repeat(piece)
    if num_draws is not None:
        total = as_count(num_draws, "num_draws")
        lengths = (min(piece, total - done) for done in range(0, total, piece))

    def results(chains: Chains) -> Iterator[Result]:
        for length in lengths:
            result = _run(chains, length, thin, recorder, None)
            chains = result.chains
            yield result

    return results(chains)
