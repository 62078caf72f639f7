"""Acceptance rules, and the one accept step that every kernel goes through."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.base.arrays import Array, default_float, is_traced, namespace
from jaxmh.base.module import Module, static
from jaxmh.capture.function import Captured, Function
from jaxmh.core.noise import Stream
from jaxmh.core.state import Info

Acceptance = Callable[[Array], Array]


def metropolis(log_u: Array) -> Array:
    """log min(1, u). It gives the lowest asymptotic variance of any rule."""
    return namespace(log_u).minimum(log_u, 0.0)


def barker(log_u: Array) -> Array:
    """log u / (1 + u). It stays below one, which makes every chain aperiodic."""
    xp = namespace(log_u)
    return xp.minimum(log_u, 0.0) - xp.log1p(xp.exp(-xp.abs(log_u)))


_SHIPPED = {"metropolis": metropolis, "barker": barker}


class Rule(Module):
    """An acceptance rule that works elementwise. `function` is None for the shipped ones."""

    function: Function | Captured | None
    name: str = static()

    @classmethod
    def of(cls, acceptance: Any) -> Self:
        if isinstance(acceptance, cls):
            return acceptance
        name = getattr(acceptance, "__name__", type(acceptance).__name__)
        shipped = acceptance is _SHIPPED.get(name)
        return cls(None if shipped else Function(acceptance, "acceptance"), name)

    def captured(self) -> Self:
        if self.function is None:
            return self
        log_u = jax.ShapeDtypeStruct((), default_float())
        return self.replace(function=self.function.captured(log_u))

    def __call__(self, log_u: Array) -> Array:
        if self.function is None:
            return _SHIPPED[self.name](log_u)
        return jnp.vectorize(self.function)(log_u.astype(default_float()))


log_chances = jax.jit(Rule.__call__)


def rule_fault(rule: Rule) -> str | None:
    """Why a rule would give the wrong law, from a grid. A traced rule cannot be seen."""
    if rule.function is None or is_traced(rule):
        return None
    ratios = np.r_[np.geomspace(1e-3, 30, 40), 100, 1000]
    log_u = np.r_[-ratios[::-1], 0, ratios].astype(default_float())
    with jax.core.eval_context():
        found = log_chances(rule, log_u)
    log_alpha = np.asarray(found, float).reshape(len(log_u))
    alpha, downhill = np.exp(log_alpha.clip(max=1)), log_u < 0
    # Compared as chances, so that a rule may underflow where its move is hopeless anyway.
    owed = alpha[::-1] * np.exp(log_u.clip(max=0))
    checks = {
        "is NaN": np.isnan(alpha),
        "is above 1": log_alpha > 1e-5,
        "is not u·α(1/u)": downhill & ~np.isclose(alpha, owed, 1e-3, 1e-30),
        "is 0, so no chain would move": (log_u == 0) & (alpha == 0),
    }
    for complaint, wrong in checks.items():
        if wrong.any():
            nearest = min(log_u[wrong], key=abs)
            return f"acceptance maps log u to log α, but at {nearest:.3g}, α(u) {complaint}"
    return None


def require_valid(rules: Iterable[Rule]) -> None:
    for fault in filter(None, map(rule_fault, rules)):
        raise ValueError(f"The chains would have the wrong law: {fault}.")


def draw_threshold(stream: Stream) -> Array:
    """The noise of the accept step: the log of a uniform number that is never zero.

    For a chain that is to skip the move it is +inf.
    """
    threshold = jnp.log(stream.uniform())
    return threshold if stream.active is None else jnp.where(stream.active, threshold, jnp.inf)


def decide(log_u: Array, threshold: Array, acceptance: Acceptance) -> Info:
    """Accept with probability α(u), elementwise. A ratio of NaN or zero is never accepted."""
    # Clipping spares a rule the inf - inf that it would meet on leaving a zero of the target.
    log_alpha = acceptance(jnp.minimum(log_u, 1e30)).astype(log_u.dtype)
    log_alpha = jnp.where(log_u > -jnp.inf, log_alpha, log_u)
    nan = jnp.isnan(log_alpha)
    return Info(
        accepted=threshold.astype(log_u.dtype) <= log_alpha,
        accept_prob=jnp.where(nan, 0.0, jnp.exp(log_alpha)),
        nan=nan,
    )
