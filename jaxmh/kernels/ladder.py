"""Tune parallel tempering: the rungs of the ladder, and the steps on each.

A hot target can have quite another shape than the cold one, so every rung has its own scale for
each coordinate. Only the correlations are shared, and those come from the moves' own adapters.
"""

from typing import Any, Self

import jax
import numpy as np

from jaxmh.base.arrays import Array, matmul, namespace, precise
from jaxmh.base.blocks import pick
from jaxmh.base.module import Module
from jaxmh.base.space import Space
from jaxmh.core.adapter import LEAST_CHAINS, Setting
from jaxmh.core.kernel import Kernel, Tallies
from jaxmh.core.proposal import Proposal
from jaxmh.core.state import State
from jaxmh.core.step_size import LOG_STEP_RANGE, StepSize


def _log_spreads(proposal: Proposal, positions: Any) -> Array:
    """For each rung and coordinate: a low quantile of the distances between chains, which measures
    the width of one mode and not the gaps between several."""
    rungs = len(jax.tree.leaves(positions)[0])

    def side_by_side(leaf: Array) -> Array:
        return namespace(leaf).moveaxis(leaf, 0, -2).reshape(*leaf.shape[1:-1], -1)

    positions = jax.tree.map(side_by_side, positions)
    x = precise(proposal.coordinates(Space.of_chains(positions).ravel(positions)))
    xp, x = namespace(x), x.reshape(len(x), rungs, -1)
    gaps = xp.concatenate([abs(x[..., lag:] - x[..., :-lag]) for lag in (1, 2, 3)], axis=-1)
    return xp.log(xp.sort(gaps)[..., gaps.shape[-1] // 4]).T


class Ladder(Module):
    """`log_steps` and `log_spreads` hold, for each move, an array (rungs, coordinates or 1)."""

    rules: list[StepSize | None]
    log_betas: Array
    log_steps: list[Array]
    log_spreads: list[Array | None]
    looks: Array
    swaps_accepted: Array
    swaps_tried: Array

    @classmethod
    def start(cls, kernel: Any, settings: list[Setting]) -> Self:
        zero = settings[0].zero
        xp, rules, spreads = namespace(zero), [], []
        betas, steps = jax.tree.map(
            lambda x: xp.asarray(x).astype(zero.dtype), (kernel.betas, kernel.log_steps)
        )
        for proposal, setting in zip(kernel.proposals, settings, strict=True):
            rules.append(StepSize.start(setting) if proposal.traits.scale else None)
            shaped = proposal.coordinates(np.ones(1)) is not None
            zeros = xp.zeros((len(betas), setting.size), zero.dtype)
            spreads.append(zeros if shaped and setting.num_chains >= LEAST_CHAINS else None)
        steps = [x if zeros is None else x + zeros for x, zeros in zip(steps, spreads, strict=True)]
        return cls(rules, xp.log(betas), steps, spreads, zero, 0 * betas[1:], 0 * betas[1:])

    def apply(self, kernel: Any, tuned: list[Any], multiplier: Array) -> Kernel:
        """With this ladder, and all that the `tuned` proposals have learnt but their scales."""
        pairs = zip(kernel.proposals, tuned, strict=True)
        proposals = [
            new.replace(scale=old.scale) if old.traits.scale else new for old, new in pairs
        ]
        xp, dtype = namespace(multiplier), kernel.betas.dtype
        return kernel.with_proposals(proposals).replace(
            betas=xp.exp(self.log_betas).astype(dtype),
            log_steps=[(steps + xp.log(multiplier)).astype(dtype) for steps in self.log_steps],
        )

    def update(
        self, kernel: Any, state: State, tallies: Tallies, steps: Array, gain: Array
    ) -> Self:
        xp, log_steps, log_spreads = namespace(gain), list(self.log_steps), list(self.log_spreads)
        totals = [[x.sum(axis=-1) for x in tally.totals(steps, gain.dtype)] for tally in tallies]
        for move, rule in enumerate(self.rules):
            accepted, tried = totals[move]
            if rule is not None:
                nudge = xp.where(tried > 0, rule.nudge(accepted / xp.maximum(tried, 1), gain), 0)
                stepped = log_steps[move] + nudge[:, None]
                log_steps[move] = stepped.clip(-LOG_STEP_RANGE, LOG_STEP_RANGE)
            if (spreads := log_spreads[move]) is not None:
                positions = pick(state.extra.states.position, kernel.paths[move])
                log_spreads[move] = spreads + _log_spreads(kernel.proposals[move], positions)
        accepted, tried = totals[-1]
        return self.replace(
            log_steps=log_steps,
            log_spreads=log_spreads,
            looks=self.looks + 1,
            swaps_accepted=self.swaps_accepted + accepted,
            swaps_tried=self.swaps_tried + tried,
        )

    def _reshaped(self, log_steps: Array, log_spreads: Array | None, proposal: Any) -> Array:
        """Steps in proportion to the spreads, and as long as before."""
        if log_spreads is None:
            return log_steps
        xp = namespace(log_steps)
        wanted = log_spreads / self.looks - xp.log(precise(proposal.scale))
        excess = log_steps - wanted
        most = excess.max(axis=1, keepdims=True)
        reshaped = (
            wanted + most + 0.5 * xp.log(xp.exp(2 * (excess - most)).mean(axis=1, keepdims=True))
        )
        return xp.where(xp.isfinite(reshaped).all(axis=1, keepdims=True), reshaped, log_steps)

    def end_window(self, kernel: Any) -> Self:
        """Move the rungs towards equal shares of the summed rejection rates (Syed et al., 2022)."""
        xp, tried = namespace(self.looks), self.swaps_tried
        rejected = 1 - (self.swaps_accepted + 0.5) / (tried + 1)
        barrier = xp.concatenate([0 * tried[:1], xp.cumsum(rejected + 1e-3)])
        even = barrier[-1] * np.linspace(0, 1, len(barrier), dtype=barrier.dtype)
        goals = barrier + tried.min() / (tried.min() + 100) * (even - barrier)
        rungs = np.arange(len(barrier), dtype=barrier.dtype)
        blend = xp.maximum(1 - abs(xp.interp(goals, barrier, rungs)[:, None] - rungs[None]), 0)
        log_steps = map(self._reshaped, self.log_steps, self.log_spreads, kernel.proposals)
        return jax.tree.map(xp.zeros_like, self).replace(
            rules=self.rules,
            log_betas=xp.interp(goals, barrier, self.log_betas),
            log_steps=[matmul(blend, steps) for steps in log_steps],
        )
