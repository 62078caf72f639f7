"""Put a fitted independence move to work, where it beats the tuned kernel or joins modes."""

import contextlib
from typing import Any

import jax
import numpy as np

from jaxmh.auto.request import Request
from jaxmh.auto.searching import roams_freely
from jaxmh.auto.state import Modes
from jaxmh.auto.thresholds import THRESHOLDS
from jaxmh.base.arrays import Array, PyTree, chains_last
from jaxmh.base.devices import fetch
from jaxmh.core.kernel import MH, Kernel
from jaxmh.diagnostics.diagnosis import OfDraws
from jaxmh.engine.advance import advance, drawn_space
from jaxmh.engine.chains import Chains
from jaxmh.engine.cost import GRADIENT_COST, draws_in_a_chunk, step_work
from jaxmh.engine.starts import first_states
from jaxmh.engine.supervisor import DeadlineExceededError, Supervisor
from jaxmh.kernels.combine import with_move
from jaxmh.proposals.fitted import FittedMove
from jaxmh.tuning.fitting import fit_mixture, holding_time, refit
from jaxmh.tuning.pilot import LOOKS, Pilot, run_pilot, survey

_LOCAL_GAP = 2  # untuned trajectories that cross about one sd


def _under(move: FittedMove, chains: Chains, points: Array) -> Chains:
    """The chains under `move`. The columns of `points` are draws from the target."""
    if chains.target.density.program.calls_python:
        # The fit's heavy tails reach hundreds of sds, where Python code may raise or exit.
        max_radius = THRESHOLDS.radius_margin * move.get_radius(points).max()
        move = move.replace(max_radius=np.asarray(max_radius, chains.space.dtype))
    return chains.replace(kernel=MH(move), states=chains.states.replace(gradient=None, extra=None))


def _run_trial(chains: Chains) -> tuple[Chains, PyTree]:
    """Return the chains after a trial run, and its draws."""
    supervisor, total = chains.supervisor or Supervisor(), THRESHOLDS.trial_draws
    max_length = draws_in_a_chunk(chains, 1, drawn_space(chains, chains.record))
    chunks = []
    supervisor.start_phase("trial run", total)
    for _, length in supervisor.split_steps(total, max_length):
        result = advance(chains, length, record=chains.record)
        chains = result.chains
        chunks.append(result.draws)
    if len(chunks) == 1:
        return chains.fetched(), chunks[0]
    return chains.fetched(), jax.tree.map(lambda *parts: np.concatenate(parts, 1), *fetch(chunks))


def _for_one_mode(local: Chains, pilot: Pilot, least_saving: float) -> Chains | None:
    to_beat, points = step_work(local) * pilot.steps_per_draw, pilot.pooled
    move = fit_mixture([points])
    chains = _under(move, local, points)
    # A fit does better on the points that it was made from than on others.
    overfit = np.exp(len(points) ** 2 * pilot.steps_per_draw / pilot.gap / (4 * points.shape[1]))
    hold = min(overfit, 8) * holding_time(move, points, pilot.log_densities.ravel())
    promised = step_work(chains) * (2 * hold - 1)
    if not (hold < THRESHOLDS.longest_hold and promised < (1 - least_saving) * to_beat):
        return None
    chains, trial = run_pilot(chains, 1 + int(hold))
    points = np.concatenate([points, trial.pooled], axis=1)
    move = refit(move, points)
    # Rare long stays, which a short pilot misses, show in how far the chains' means scatter.
    chains, draws = _run_trial(_under(move, chains, points))
    time = OfDraws(draws, may_be_constant=chains.record is not None).autocorrelation_time
    return chains if step_work(chains) * time < to_beat else None


def fitted_chains(chains: Chains, pilot: Pilot, least_saving: float) -> Chains | None:
    """The chains under the fitted move, or None if their own kernel is better.

    The move is compiled only if the draws at hand promise to save that share of work.
    """
    if chains.space.size > THRESHOLDS.largest_fitted:
        return None
    try:
        with np.errstate(all="ignore"):
            return _for_one_mode(chains, pilot, least_saving)
    except (np.linalg.LinAlgError, DeadlineExceededError):
        return None


def adopt_search_fit(move: FittedMove, chains: Chains) -> Chains | None:
    """Return the chains under the search's fit of one mode, or None if tuning may do better.

    With much data a posterior is close to that fit, and tuning would cost more than the draws. The
    fit is tested at points that the chains reach by local steps, which owe nothing to it.
    """
    gap = _LOCAL_GAP if chains.kernel.caches_gradient else chains.space.size
    try:
        chains, pilot = run_pilot(chains, gap)
    except DeadlineExceededError:
        return None
    with np.errstate(all="ignore"):
        hold = holding_time(move, pilot.pooled, pilot.log_densities.ravel())
    # No tuned kernel makes an effective draw with fewer than two gradients.
    if not 2 * hold - 1 < 2 * GRADIENT_COST:
        return None
    return _under(move, chains, pilot.pooled)


def _mixed(move: FittedMove, chains: Chains) -> Chains:
    """Chains that have moved between the modes, under the move as that run has refitted it."""
    chains = _under(move, chains, chains.space.ravel(chains_last(chains.states.position)))
    try:
        chains, trial = run_pilot(chains, THRESHOLDS.trial_draws // LOOKS)
    except DeadlineExceededError:
        return chains
    with np.errstate(all="ignore"), contextlib.suppress(np.linalg.LinAlgError):
        move = refit(move, trial.pooled)
    return _under(move, chains, trial.pooled)


def _beside(given: Kernel, chains: Chains) -> Chains:
    """The given kernel, with the chains' own move after each of its steps."""
    kernel = with_move(given, chains.kernel.proposals[0])
    states = first_states(chains.target, kernel, chains.states.position, chains.seed, chains.step)
    chains = chains.replace(kernel=kernel, states=states).fetched()
    return survey(chains, 1, THRESHOLDS.trial_draws)[0] if kernel.copies > 1 else chains


def joined_by(move: FittedMove, chains: Chains, request: Request) -> Chains:
    """Nothing else can weigh the modes against each other, so even a poor fit is taken."""
    mixed = _mixed(move, chains)
    return _beside(chains.kernel, mixed) if request.kernel_given else mixed


def rejoined_by(move: FittedMove, chains: Chains) -> Chains:
    """In place of the move that joins their modes now."""
    mixed = _mixed(move, chains)
    proposals = [*chains.kernel.proposals[:-1], *mixed.kernel.proposals]
    return chains.replace(kernel=chains.kernel.with_proposals(proposals), step=mixed.step)


def joined_by_pilots(
    chains: Chains, pilots: tuple[Pilot, ...], request: Request
) -> tuple[Chains, Modes] | None:
    """The same for modes that chains have explored, if a mixture can be fitted to them."""
    if chains.space.size > THRESHOLDS.largest_fitted or not roams_freely(request):
        return None
    try:
        with np.errstate(all="ignore"):
            mixed = _mixed(fit_mixture([pilot.pooled for pilot in pilots]), chains)
    except np.linalg.LinAlgError:
        return None
    move: Any = mixed.kernel.proposals[0]
    weights = ((move.weights - 0.1 / len(pilots)) / 0.9).clip(0)
    return _beside(chains.kernel, mixed) if request.kernel_given else mixed, Modes(move, weights)
