"""Test a target's local changes against its full density."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.base.arrays import Array
from jaxmh.base.devices import fetch
from jaxmh.base.space import Space
from jaxmh.checking.prober import affordable, among, log_densities, stream_for
from jaxmh.core.target import Target
from jaxmh.engine.cost import density_cost
from jaxmh.proposals.edits import EditProposal

_STEPS = 32
_HOPELESS = -50.0  # changes below this are all rejected alike
_MOST_NUMBERS = 2**24


@jax.jit
def _edit(proposal: EditProposal, target: Target, x: Array, seed: Array, turn: Array) -> Any:
    noise = proposal.noise(stream_for(seed, turn, x), Space.of_chains(x))
    edit, correction = proposal.corrected_edit(proposal.with_corners(noise, len(x)), x)
    sound = jnp.broadcast_to(correction > -jnp.inf, x.shape[-1:])
    stated = jnp.where(sound, among(target, x).change(proposal, x, *edit), 0)
    return proposal.apply(x, edit, sound), stated, edit


def wrong_change(
    proposal: EditProposal, target: Target, anchors: Array, seed: Array, budget: float
) -> str | None:
    """An edit, near the anchors, whose stated change is wrong by more than rounding."""
    work = density_cost(target).work
    count = min(
        affordable(budget, work + 100 * anchors[..., 0].size),
        max(16, _MOST_NUMBERS // anchors[..., 0].size),
    )
    x = anchors[..., np.arange(count) % anchors.shape[-1]]
    current = fetch(log_densities(target, x))
    rounding = 100 * np.finfo(current.dtype).eps
    for turn in range(_STEPS):
        y, stated, edit = fetch(_edit(proposal, target, x, seed, np.uint32(turn)))
        reached = fetch(log_densities(target, y))
        true = reached.astype(float) - current
        counted = [np.fmax(change, _HOPELESS) for change in (stated, true)]
        typical = abs(counted[1][np.isfinite(true)]).max(initial=0)
        allowed = 1e-3 * (typical + 1) + rounding * np.fmax(
            abs(current), np.nan_to_num(abs(reached), posinf=0)
        )
        wrong = np.isfinite(current) & (abs(counted[0] - counted[1]) > allowed)
        if wrong.any():
            at = wrong.argmax()
            name = proposal.traits.local_change
            call = ", ".join(str(part[..., at].tolist()) for part in edit)
            return (
                f"{name}(x, {call}) gives {stated[at]:.6g}, but log_density changes by "
                f"{true[at]:.6g}, at x = {np.array2string(x[..., at], threshold=20)}"
            )
        usable = np.isfinite(reached)
        x, current = np.where(usable, y, x), np.where(usable, reached, current)
    return None
