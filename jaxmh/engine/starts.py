"""First states: evaluate the starts and refuse those that no chain could leave."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmh.base.arrays import (
    Array,
    PyTree,
    any_per_chain,
    chains_first,
    chains_last,
    host_view,
    inside_trace,
    is_real,
    is_traced,
    namespace,
    select,
)
from jaxmh.base.devices import Placement, fetch, over_chains, vary, varying_axes
from jaxmh.base.inputs import name_chains
from jaxmh.core.kernel import Kernel
from jaxmh.core.noise import stream_aside
from jaxmh.core.state import State
from jaxmh.core.target import Target

# From positions as the loop holds them, to their log densities and gradients. Chain axis first.
Evaluator = Callable[[PyTree], State]

_ESTIMATES = 100  # that a start gets to find one above zero


def _initial_state(kernel: Kernel, target: Target, positions: PyTree, extra: Any) -> State:
    if not target.form.noisy:
        return kernel.initial_state(positions, target, extra)

    def estimated(turn: Array) -> State:
        words = (target.words[0] + turn, target.words[1])
        return kernel.initial_state(positions, target.replace(words=words), extra)

    def again(carry: tuple[Array, State]) -> tuple[Array, State]:
        turn, state = carry
        return turn + 1, select(state.log_density > -np.inf, state, estimated(turn))

    def wanting(carry: tuple[Array, State]) -> Array:
        return (carry[0] < _ESTIMATES) & ~(carry[1].log_density > -np.inf).all()

    blank = jax.tree.map(jax.numpy.zeros_like, jax.eval_shape(estimated, np.uint32(0)))
    blank = vary(blank.replace(log_density=blank.log_density - np.inf), varying_axes(positions))
    return jax.lax.while_loop(wanting, again, (np.uint32(0), blank))[1]


@functools.partial(jax.jit, static_argnames="placement")
def _evaluate(
    target: Target, kernel: Kernel, own: tuple[PyTree, Any, Any], placement: Placement | None
) -> tuple[State, dict[str, Array]]:
    def of_own(shared: tuple[Target, Kernel], own: Any) -> tuple[Any, None]:
        (target, kernel), (positions, extra, words) = shared, chains_last(own)
        state = _initial_state(kernel, target.replace(words=words), positions, extra)
        faults: dict[str, Array] = {}
        for proposal, block in zip(kernel.proposals, kernel.blocks(positions), strict=True):
            for reason, flags in proposal.start_faults(block).items():
                faults[reason] = flags | faults.get(reason, False)
        return (chains_first(state.replace(position=None)), faults), None

    return over_chains(placement, of_own, (target, kernel), own)[0]


def _inputs(
    target: Target, kernel: Kernel, positions: PyTree, seed: Array, step: Array, extra: Any
) -> tuple[PyTree, Any, Any]:
    """Positions as the loop holds them, the kernel's own state, and keys for a noisy target."""
    form, count = target.form, len(jax.tree.leaves(positions)[0])
    seed, step = (np.zeros(2, np.uint32) if x is None else host_view(x) for x in (seed, step))
    stream = stream_aside(seed, step, count)
    words = stream.words() if form.noisy else None
    if extra is None:
        extra = chains_first(kernel.initial_extra(stream.fork(np.ones(1, np.uint32)), form.space))
    held = form.space.ravel(chains_last(positions)).T if form.packed else positions
    return held, extra, words


def _with_positions(state: State, positions: PyTree, target: Target) -> State:
    packed = target.form.packed and state.gradient is not None
    gradient = target.form.space.unravel_last(state.gradient) if packed else state.gradient
    return state.replace(position=positions, gradient=gradient)


def blank_states(target: Target, kernel: Kernel, positions: PyTree) -> State:
    """States of the right form, found by tracing alone."""
    own = _inputs(target, kernel, positions, None, None, None)
    form = _evaluate.eval_shape(target, kernel, own, None)[0]
    blank = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), form)
    return _with_positions(blank, positions, target)


def evaluate_starts(
    target: Target,
    kernel: Kernel,
    positions: PyTree,
    seed: Array = None,
    step: Array = None,
    extra: Any = None,
    evaluator: Evaluator | None = None,
) -> tuple[State, dict[str, Array]]:
    """States, chain axis first, and each reason for which some cannot be starts.

    The log density of such a state is not finite, which is how a run in a trace can flag it.
    `extra` is that of earlier states at these positions.
    """
    positions = host_view(positions)
    own = _inputs(target, kernel, positions, seed, step, extra)
    found: Any
    if evaluator:
        found = evaluator(own[0]), {}, own[0]
    else:
        found = *_evaluate(target, kernel, own, Placement.of(positions)), own[0]
    from_host = namespace(positions) is np and not is_traced(found)
    state, faults, held = fetch(found) if from_host else found
    xp, value = namespace(state), state.log_density
    not_finite = jax.tree.map(lambda x: ~xp.isfinite(x) if is_real(x) else x != x, held)
    faults["the position is NaN or infinite"] = any_per_chain(chains_last(not_finite))
    unusable = jax.tree.reduce(operator.or_, faults)
    faults |= {
        "the log density is NaN": xp.isnan(value) & ~unusable,
        "the log density is -inf (outside the target's support)": value == -np.inf,
        "the log density is +inf": value == np.inf,
    }
    state = state.replace(log_density=xp.where(unusable, np.nan, value))
    return _with_positions(state, positions, target), faults


def _require_whole_groups(kernel: Kernel, positions: PyTree) -> None:
    count, group = len(jax.tree.leaves(positions)[0]), kernel.group_size
    if count % group:
        raise ValueError(
            f"This kernel moves chains in groups of {group}, but there are {count}. "
            "Use jaxmh.start or jaxmh.sample with a multiple of that, or change group_size=."
        )
    if (placement := Placement.of(positions)) and count % (placement.count * group):
        raise ValueError(
            f"Each device must hold whole groups of {group} chains, but there are "
            f"{count} chains on {placement.count} devices. Change their number or group_size=."
        )


def _way_out(target: Target, faults: dict[str, Array]) -> str:
    data = [x for x in target.density.data if is_real(x) and np.ndim(x)]
    everywhere = fetch(faults["the log density is NaN"]).all()
    if everywhere and any((x != x).any() for x in data):
        return (
            "The data that it reads holds NaN, or gives NaN before any parameter enters. Drop the "
            "missing values, or mask them before they reach the density."
        )
    return "Choose another start."


def first_states(
    target: Target,
    kernel: Kernel,
    positions: PyTree,
    seed: Array = None,
    step: Array = None,
    extra: Any = None,
    evaluator: Evaluator | None = None,
) -> State:
    """`evaluate_starts`, which outside a trace raises unless the chains can go on from there."""
    _require_whole_groups(kernel, positions)
    positions = target.form.space.cast(positions)
    states, faults = evaluate_starts(target, kernel, positions, seed, step, extra, evaluator)
    if inside_trace() or is_traced(states):
        return states
    reasons = [
        reason + (f" for {name_chains(flags)}" if flags.size > 1 else "")
        for reason, flags in fetch(faults).items()
        if np.any(flags)
    ]
    if reasons:
        raise ValueError(f"Cannot start here: {'; '.join(reasons)}. {_way_out(target, faults)}")
    for proposal, path in zip(kernel.proposals, kernel.paths, strict=True):
        proposal.check_target(target.replace(path=path), target.form.space, kernel.proposals)
    return states
