"""Errors for tuned chains whose floating-point type cannot hold the target."""

import math

import jax
import numpy as np

from jaxmh.auto.thresholds import THRESHOLDS
from jaxmh.base.arrays import Array, PyTree, chains_first, chains_last, each_chain, is_real, precise
from jaxmh.base.devices import fetch
from jaxmh.base.inputs import USE_X64
from jaxmh.core.kernel import Kernel
from jaxmh.core.state import State
from jaxmh.core.target import Target
from jaxmh.diagnostics.problems import Problem
from jaxmh.engine.chains import Chains
from jaxmh.engine.faults import (
    FEW_SPACINGS,
    describe_position,
    imprecise_chains,
    imprecision_message,
    notices_rounding,
    refuse_infinite,
)
from jaxmh.engine.loop import enter
from jaxmh.engine.probing import estimate_rounding_errors, precompile_rounding_errors
from jaxmh.engine.standstill import through_loop
from jaxmh.engine.starts import Evaluator, evaluate_starts
from jaxmh.tuning.restarts import leading

_ROUGH = 0.3  # in a second difference of the log density
_REPEATABLE = 1e-3  # a difference between two evaluations that biases no acceptance ratio
_UNDERFLOW = 100  # times the least normal number


def _too_narrow(target: Target, state: State) -> list[str]:
    """Entries whose sd is a few representable numbers, if the density can tell those apart."""

    def narrow(x: Array) -> Array:
        few = is_real(x) and precise(x).std(axis=-1) <= FEW_SPACINGS * abs(np.spacing(x)).min(
            axis=-1
        )
        return np.broadcast_to(few, x.shape[:-1])[..., None]

    suspects = jax.tree.map(narrow, state.position)
    flags = np.concatenate([mask.ravel() for mask in jax.tree.leaves(suspects)])
    if (
        not flags.any()
        or notices_rounding(target, state, suspects, None, FEW_SPACINGS**-2).mean() <= 0.5
    ):
        return []
    return np.array(target.form.space.names())[flags].tolist()


def require_deterministic(target: Target, kernel: Kernel, positions: PyTree) -> None:
    """Raise `ValueError` if Python code in the log density gives two values at one position."""
    if target.form.noisy or not target.density.program.calls_python:
        return
    first = evaluate_starts(target, kernel, positions)[0].log_density
    second = evaluate_starts(target, kernel, positions)[0].log_density
    # A sum over threads may round differently from call to call.
    relative_tolerance = FEW_SPACINGS * np.finfo(first.dtype).eps
    agrees = np.isclose(first, second, relative_tolerance, _REPEATABLE, equal_nan=True)
    if not agrees.all():
        index = agrees.argmin()
        raise ValueError(
            f"log_density returned {first[index]:.6g} and then {second[index]:.6g} at the same "
            "position. If it is a random estimate, write it as estimate(key_data, position), seed "
            "np.random.default_rng(key_data) in it, and pass jaxmh.Noisy(jaxmh.Callback(estimate))."
        )


def _rough(chains: Chains, evaluator: Evaluator | None) -> bool:
    """Whether the log density is noise on the smallest scale, as when huge terms cancel in it."""
    space, flags = chains.space, chains.target.form.constrained

    def at(sign: int) -> Array:
        def nudged(x: Array, constrained: bool) -> Array:
            size = np.maximum(abs(x), constrained)  # the natural value must change too
            return (
                (x + sign * 2 * np.finfo(x.dtype).eps * size).astype(x.dtype) if is_real(x) else x
            )

        leaves = map(nudged, jax.tree.leaves(chains.states.position), flags)
        moved = space.structure.unflatten(leaves)
        states = evaluate_starts(chains.target, chains.kernel, moved, evaluator=evaluator)[0]
        return precise(states.log_density)

    with np.errstate(all="ignore"):
        bend = abs(at(1) + at(-1) - 2 * at(0))
    return bool(np.mean((bend > _ROUGH) & (bend < np.inf)) > 0.25)


def _is_continuous(kernel: Kernel) -> bool:
    """Other moves may hold integers in floats, on which arithmetic is exact."""
    return all(proposal.traits.flat for proposal in kernel.proposals)


def precompile_rounding_check(chains: Chains) -> None:
    if _is_continuous(chains.kernel):
        precompile_rounding_errors(chains.target, chains.states.position)


def find_rounding_problem(chains: Chains) -> Problem | None:
    """Report rounding error in the log density that distorts the target where the chains are."""
    if not _is_continuous(chains.kernel):
        return None
    # Chains that have not reached the bulk may meet large values, and will be restarted.
    is_leading = leading(chains.states.log_density, chains.space.size)
    chains = chains.subset(np.flatnonzero(is_leading)[: THRESHOLDS.most_sorted])
    positions = chains.states.position
    errors = estimate_rounding_errors(chains.target, positions, chains.states.log_density)
    # Smaller errors only slow the chains, as the noise of an unbiased estimate does.
    if np.mean(errors > THRESHOLDS.max_rounding_error) <= THRESHOLDS.max_distortion:
        return None
    worst_position = jax.tree.map(lambda leaf: leaf[errors.argmax()], positions)
    description = describe_position(chains.target, worst_position)
    dtype = chains.states.log_density.dtype
    return Problem.of("rounding", description, dtype=dtype, error=errors.max())


def require_small_rounding(chains: Chains) -> None:
    """Raise `FloatingPointError` for what `find_rounding_problem` reports."""
    problem = find_rounding_problem(chains)
    if problem is not None:
        raise FloatingPointError(f"The target cannot be sampled: {problem}. {problem.remedy}")


@jax.jit
def _sites(target: Target, positions: PyTree) -> PyTree:
    held = (
        target.form.space.ravel(chains_last(positions))
        if target.form.packed
        else chains_last(positions)
    )
    zeros = jax.numpy.zeros(jax.tree.leaves(held)[0].shape[-1], target.density.result.dtypes[0])
    sites = each_chain(target.default_record, held, zeros)  # type: ignore[arg-type]
    return chains_first({name: sites.get(name, x) for name, x in chains_last(positions).items()})


def _at_a_bound(chains: Chains) -> int:
    """The most chains in which one leaf's natural form no longer follows its unconstrained one."""
    target, free = chains.target, chains.states.position
    transform, random = fetch(target.transform), np.random.default_rng(0)
    shifts = jax.tree.map(
        lambda x: random.uniform(0.5, 1.5, x.shape) * np.maximum(1, abs(x) / 16), free
    )

    def natural(sign: int) -> list[Array]:
        moved = jax.tree.map(lambda x, by: (x + sign * by).astype(x.dtype), free, shifts)
        found = fetch(_sites(target, moved)) if transform is None else transform.forward(moved, 1)
        return [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(found)]

    def count(constrained: bool, size: int, here: Array, *sides: Array) -> int:
        if not constrained:
            return 0
        blur = FEW_SPACINGS * abs(np.spacing(here)) + _UNDERFLOW * np.finfo(here.dtype).tiny
        following = [(abs(side - here) > blur).sum(axis=1) for side in sides]
        return int((np.minimum(*following) < min(size, here.shape[1])).sum())

    sizes = map(math.prod, chains.space.shapes)
    with np.errstate(all="ignore"):
        return max(map(count, target.form.constrained, sizes, *map(natural, (0, -1, 1))))


def require_precision(chains: Chains, compiled: Kernel) -> None:
    """The chains have run under the kernel `compiled`, whose loop may spare another program."""
    evaluator = through_loop(chains.replace(kernel=compiled))
    refuse_infinite(np.asarray(chains.states.log_density) == np.inf, chains)
    job, tile = enter(chains, None)
    flags = imprecise_chains(job, tile.state)
    if flags.mean() > 0.5:
        raise FloatingPointError(imprecision_message(flags))
    if names := _too_narrow(job.target, tile.state):
        raise FloatingPointError(
            f"The target is narrower than the rounding of {', '.join(names[:5])}. {USE_X64} "
            "Or subtract a typical value from the parameter."
        )
    require_deterministic(chains.target, chains.kernel, chains.states.position)
    if any(dtype.kind == "f" for dtype in chains.space.dtypes) and _rough(chains, evaluator):
        raise FloatingPointError(imprecision_message(np.ones(chains.num_chains, bool)))
    if any(job.target.form.constrained) and _at_a_bound(chains) > 3 + 0.005 * chains.num_chains:
        raise FloatingPointError(
            f"Much of the target lies within rounding of a constraint's bound, or underflows "
            f"there. {USE_X64} Or write the density in an unconstrained parameter."
        )
    require_small_rounding(chains)
