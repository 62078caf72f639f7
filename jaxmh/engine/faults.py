"""What went wrong in a run, as counts and flags that can leave a trace."""

import functools
import operator
import warnings
from typing import Any

import jax
import numpy as np

from jaxmh.base.arrays import (
    Array,
    PyTree,
    any_per_chain,
    chains_first,
    chains_last,
    is_real,
    namespace,
)
from jaxmh.base.blocks import pick
from jaxmh.base.devices import Placement, fetch, over_chains
from jaxmh.base.inputs import USE_X64, name_chains
from jaxmh.base.module import Module
from jaxmh.base.space import Space
from jaxmh.core.kernel import Tallies
from jaxmh.core.state import State
from jaxmh.core.target import Target
from jaxmh.engine.chains import Chains
from jaxmh.engine.cost import only_edits
from jaxmh.engine.loop import Job

_COARSEST_LOG_DENSITY = 0.1  # rounding of this size starts to bend the acceptance ratio
FEW_SPACINGS = 8
_SHOWN_ELEMENTS = 8  # of a position, in a message
_LARGEST_LABEL = 1024  # whole numbers up to this are taken to be discrete, whatever their type


class PrecisionWarning(UserWarning):
    """The floating-point type is too coarse for the target."""


class InfiniteDensityError(FloatingPointError):
    """Chains moved to a log density of +inf.

    Attributes:
        positions: their unconstrained positions, chain axis first, if those are known.
    """

    positions: PyTree = None


class Faults(Module):
    """One entry for each chain.

    Attributes:
        nan_count: moves rejected because their acceptance ratio was NaN. This is harmless where
            the NaN marks points outside the support.
        divergent_count: HMC trajectories that blew up. Many of them mean a region that the
            chains rarely enter.
        invalid_start: the run began at a point where no chain should be.
        infinite: the chain met a log density of +inf and is held there.
        imprecise: at the last state, rounding swamps the log density or the step.
    """

    nan_count: Array
    divergent_count: Array
    invalid_start: Array
    infinite: Array
    imprecise: Array


@functools.lru_cache(maxsize=16)
def _precision(space: Space) -> Array:
    """The relative rounding of the entries of a flat position."""
    eps = [np.finfo(dtype).eps if dtype.kind == "f" else 0 for dtype in space.dtypes]
    return eps[0] if len(set(eps)) == 1 else space.per_entry(eps).astype(space.dtype)[:, None]


def imprecise_chains(job: Job, state: State) -> Array:
    """Of chains in the loop's layout, as below."""
    value, kernel = state.log_density, job.kernel
    flags = value < value
    # Sweeps, and moves that are told their own change, never subtract two large densities.
    sweeps = kernel.copies == 1 and all(proposal.traits.sweep for proposal in kernel.proposals)
    if not sweeps and not only_edits(kernel, job.target):
        size = abs(value)
        flags = (size > _COARSEST_LOG_DENSITY / np.finfo(value.dtype).eps.item()) & (size < np.inf)
    for proposal, path in zip(kernel.proposals, kernel.paths, strict=True):
        if proposal.traits.flat:
            block = pick(state.position, path)
            space = Space.of_chains(block)
            own = jax.tree.map(np.asarray, proposal) if isinstance(value, np.ndarray) else proposal
            flags = flags | own.lost_in_rounding(space.ravel(block), _precision(space))
    return flags


@functools.partial(jax.jit, static_argnums=2)
def _log_densities(target: Target, positions: PyTree, placement: Placement | None) -> Array:
    def of_own(target: Target, own: PyTree) -> tuple[Array, None]:
        return target.evaluate(chains_last(own)).log_density, None

    return over_chains(placement, of_own, target, chains_first(positions))[0]


def notices_rounding(
    target: Target,
    state: State,
    suspects: PyTree,
    placement: Placement | None,
    least: float = 1 / FEW_SPACINGS,
) -> Array:
    """For each chain, whether its density can tell if the `suspects` among its entries move to the
    next representable number. An infinite change means whole numbers, such as spins."""
    xp = namespace(state)

    def nudged(x: Array, suspect: Array) -> Array:
        return xp.where(suspect, x + xp.spacing(x), x) if is_real(x) else x

    def at(positions: PyTree) -> Array:
        values = _log_densities(target, positions, placement)
        return fetch(values) if xp is np else values

    # Two estimates can be compared only if they share their key.
    here = at(state.position) if target.form.noisy else state.log_density
    change = abs(at(jax.tree.map(nudged, state.position, suspects)) - here)
    return (change > least) & (change < np.inf)


def _frozen(job: Job, before: State, after: State, accepted: Array, placement: Any) -> Array:
    """The signs of rounding in entries that hardly moved."""
    leaves, structure = jax.tree.flatten(after.position)
    # Edits leave most entries still, and cost far less than the evaluation below.
    if not any(map(is_real, leaves)) or only_edits(job.kernel, job.target):
        return False

    def still(old: Array, new: Array) -> Array:
        near = FEW_SPACINGS * np.finfo(new.dtype).eps if is_real(new) else None
        return new != new if near is None else abs(new - old) <= near * abs(new)

    def unlabelled(flags: Array, x: Array) -> Array:
        return flags & ~((x == x.round()) & (abs(x) <= _LARGEST_LABEL)) if is_real(x) else flags

    def harmless(suspects: list[Array]) -> bool:
        """On the host, spare a run the evaluation: chains that accept nothing show that anyway."""
        return isinstance(accepted, np.ndarray) and not (any_per_chain(suspects) & accepted).any()

    suspects = list(map(still, jax.tree.leaves(before.position), leaves))
    if harmless(suspects) or harmless(suspects := list(map(unlabelled, suspects, leaves))):
        return False
    return notices_rounding(job.target, after, jax.tree.unflatten(structure, suspects), placement)


def find_faults(
    job: Job, before: State, after: State, tallies: Tallies, placement: Placement | None
) -> Faults:
    xp, value = namespace(after.log_density), after.log_density
    nans, accepted = (
        functools.reduce(operator.add, x)
        for x in zip(*((t.nan, t.accepted) for t in tallies), strict=True)
    )
    divergent = sum((t.divergent for t in tallies if t.divergent is not None), xp.zeros_like(nans))
    imprecise = imprecise_chains(job, after) | _frozen(job, before, after, accepted > 0, placement)
    return Faults(nans, divergent, ~xp.isfinite(before.log_density), value == np.inf, imprecise)


def imprecision_message(flags: Array) -> str:
    return (
        f"Rounding swamps the log density or the steps of {name_chains(flags)}, so their draws "
        f"cannot be trusted. {USE_X64} Or drop large constants from the log density, centre the "
        "parameters, and start nearer the bulk of the target."
    )


def describe_position(target: Target, position: PyTree) -> str:
    """Return the first elements of one unconstrained position as text, in the natural space."""
    transform = fetch(target.transform)
    with np.errstate(all="ignore"):
        natural = position if transform is None else transform.forward(position)
    names = Space.of(natural).names()
    values = np.concatenate([np.ravel(leaf).astype(float) for leaf in jax.tree.leaves(natural)])
    pairs = zip(names[:_SHOWN_ELEMENTS], values, strict=False)
    text = ", ".join(f"{name} = {value:.6g}" for name, value in pairs)
    if len(names) > _SHOWN_ELEMENTS:
        text += ", ..."
    if transform is None and any(target.form.constrained):
        text += " (unconstrained)"
    return text


def refuse_infinite(infinite: Array, chains: Chains | None = None) -> None:
    """Raise `InfiniteDensityError` if `infinite` flags any of the `chains`."""
    infinite = fetch(infinite)
    if not infinite.any():
        return
    positions = None
    example = ""
    if chains is not None:
        positions = jax.tree.map(lambda leaf: leaf[infinite], fetch(chains.states.position))
        first_position = jax.tree.map(lambda leaf: leaf[0], positions)
        example = f" (the first is at {describe_position(chains.target, first_position)})"
    error = InfiniteDensityError(
        f"The log density is +inf at the position of {name_chains(infinite)}{example}, and no "
        "chain can leave such a point. Look for a pole or an overflow in log_density."
    )
    error.positions = positions
    raise error


def report(faults: Faults) -> None:
    """Outside a trace, raise or warn instead of leaving a flag to be noticed."""
    faults = faults if isinstance(faults.infinite, np.ndarray) else fetch(faults)
    refuse_infinite(faults.infinite)
    if faults.invalid_start.any():
        raise ValueError(
            f"The log density is not finite at the start of {name_chains(faults.invalid_start)}. "
            "Call jaxmh.start outside jit to see why."
        )
    if faults.imprecise.any():
        warnings.warn(imprecision_message(faults.imprecise), PrecisionWarning, stacklevel=5)
