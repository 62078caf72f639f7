"""Tune a proposal's scale."""

from typing import Any, Self

import numpy as np

from jaxmh.base.arrays import Array, host_view, namespace
from jaxmh.core.acceptance import Rule, log_chances
from jaxmh.core.adapter import Adapter, Round, Setting, Window

LOG_STEP_RANGE = 40.0  # keeps a step finite on a target that accepts everything

_SPREADS = np.linspace(0.1, 4, 196, dtype=np.float32)[:, None]
_NODES = np.linspace(-6, 6, 241, dtype=np.float32)
_WEIGHTS = np.exp(-0.5 * _NODES**2) / np.exp(-0.5 * _NODES**2).sum()


def best_rate(rule: Rule, jump_exponent: float) -> tuple[Array, Array]:
    """The most efficient acceptance rate, and the highest that the rule allows.

    In high dimension log u is N(-σ²/2, σ²), and a chain's speed is σ^jump_exponent times its
    acceptance rate (Agrawal, Vats, Łatuszyński and Roberts, 2023).
    """
    log_u = np.append(_SPREADS * _NODES - _SPREADS**2 / 2, np.float32(0))
    log_alpha = rule(log_u) if rule.function is None else host_view(log_chances(rule, log_u))
    xp = namespace(log_alpha)
    alpha = xp.exp(log_alpha).astype(np.float32)
    rates = (alpha[:-1].reshape(len(_SPREADS), -1) * _WEIGHTS).sum(axis=1)
    return rates[xp.argmax(_SPREADS[:, 0] ** jump_exponent * rates)], alpha[-1]


class StepSize(Adapter):
    """Multiplies a proposal's scale until its acceptance rate is the best one."""

    log_step: Array
    best_rate: Array
    highest_rate: Array

    @classmethod
    def start(cls, setting: Setting) -> Self:
        return cls(setting.zero, setting.best_rate, setting.highest_rate)

    def nudge(self, accepted: Array, gain: Array) -> Array:
        """About a Newton step on logit(rate) against log(step), but linear in what was seen, so
        that the noise of a few chains averages out."""
        accepted = namespace(accepted).minimum(accepted, 1)  # an estimate, on a noisy target
        slope = self.best_rate * (1 - self.best_rate / self.highest_rate)
        return 0.35 * gain * (accepted - self.best_rate) / slope

    def after(self, accepted: Array, gain: Array) -> Self:
        log_step = self.log_step + self.nudge(accepted, gain)
        return self.replace(log_step=log_step.clip(-LOG_STEP_RANGE, LOG_STEP_RANGE))

    def update(self, seen: Round) -> Self:
        return self.after(seen.rates.accepted, seen.gain)

    def apply(self, proposal: Any, window: Window) -> Any:
        return proposal.scaled(namespace(self).exp(self.log_step))
