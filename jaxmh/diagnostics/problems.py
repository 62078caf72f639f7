"""Reasons not to trust draws, as values."""

from collections.abc import Iterable
from typing import Any, Self

from jaxmh.base.inputs import USE_X64

_MODES = (
    "Look for several modes (jaxmh.ParallelTempering can join them) or an improper target, and "
    "check that the kernel reaches everywhere."
)
_LONGER = "Raise max_steps=, or reparameterise to straighten curved ridges."

# For each kind: its text, where {} stands for the subjects, and its remedy.
_KINDS = {
    "too few draws": (
        "fewer than 4 draws from each chain cannot be checked",
        "Ask for more draws.",
    ),
    "stuck chains": ("{} never moved", _MODES),
    "identical chains": ("{} are identical", "Give each chain its own random numbers."),
    "constant": ("{} never changed", _MODES),
    "not finite": (
        "{} is not finite",
        "Look for an overflow or an invalid operation in what is recorded.",
    ),
    "disagreement": ("R-hat is not under {limit:.4g} for {}", _MODES),
    "slow mixing": ("R-hat is not under {limit:.4g} for {}", _LONGER),
    "low ESS": ("ESS is under {limit:g} for {}", _LONGER),
    "search": (
        "the search was still finding modes when its budget ended, after {count}",
        "Narrow the priors or bounds, or give starts in every mode as positions=.",
    ),
    "missed mode": (
        "chains came upon a narrow mode with {share:.0%} of the mass, which the draws do not weigh",
        "Raise max_steps=, so that the run can be made again with jumps to it.",
    ),
    "divergences": (
        "{count} trajectories ({share:.2%}) diverged, so part of the target may be missed",
        "Divergences mark very high curvature: reparameterise (a hierarchical model in "
        "non-centred form), use constraints= in place of walls, or try float64.",
    ),
    "overflow": (
        "overflow or rounding in {dtype} makes the log density NaN or -inf beside the draws, as at "
        "{}, so the mass there is missing",
        "Write the density in a stable form, with jnp.logaddexp, jax.nn.log_sigmoid, logsumexp or "
        "logcdf in place of the log of an exp, a probability or a product. In float32, "
        "jax_enable_x64 may be enough.",
    ),
    "rounding": (
        "{dtype} cannot resolve the log density: its rounding error is about {error:.2g} at {}",
        f"{USE_X64} Or rewrite the large terms that cancel there, or keep the parameters from "
        "there with a prior or a constraint.",
    ),
    "improper": (
        "the log density does not fall as {} goes to infinity, so the target is improper",
        "Add a proper prior for those parameters: the data do not bound them, as in a logistic "
        "regression with separated classes.",
    ),
    "modes": ("warm-up found {count} modes, which so few chains cannot weigh", _MODES),
    "unchecked": ("the log density around the draws was not probed", "Allow more time."),
    "other starts": (
        "max_seconds ran out before these starts were compared with those of the checkpoint",
        "Allow more time, or use the saved run's starts.",
    ),
    "out of time": ("max_seconds ran out after {count} draws", "Allow more time."),
    "interrupted": ("interrupted after {count} draws", "They are returned unchecked."),
}


class ConvergenceWarning(UserWarning):
    """The budget was spent without getting an answer that can be trusted."""


class Problem(str):
    """One reason not to trust the draws. As a string, it says what was seen.

    Attributes:
        kind: a short name, such as "slow mixing" or "divergences".
        parameters: the names of the entries that it concerns, worst first.
        remedy: what to try.
    """

    kind: str
    parameters: tuple[str, ...]
    remedy: str

    def __new__(cls, text: str, kind: str, parameters: Iterable[str], remedy: str) -> Self:
        problem = super().__new__(cls, text)
        problem.kind, problem.parameters, problem.remedy = kind, tuple(parameters), remedy
        return problem

    def __getnewargs__(self) -> tuple[Any, ...]:
        return str(self), self.kind, self.parameters, self.remedy

    def advising(self, remedy: str) -> Self:
        return type(self)(self, self.kind, self.parameters, remedy)

    @classmethod
    def of(
        cls, kind: str, subjects: str = "", parameters: Iterable[str] = (), **facts: Any
    ) -> Self:
        text, remedy = _KINDS[kind]
        return cls(text.format(subjects, **facts), kind, parameters, remedy)


def verdict(problems: Iterable[Problem]) -> str:
    reasons = "; ".join(problems)
    return f"NOT CONVERGED: {reasons}." if reasons else "Converged: every check passed."


def advice(problems: Iterable[Problem]) -> str:
    return " ".join(dict.fromkeys(problem.remedy for problem in problems))
