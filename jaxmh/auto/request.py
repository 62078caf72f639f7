"""What a call of `sample` asks for, checked and in clean form."""

import dataclasses
import math
import numbers
from typing import Any

from jaxmh.auto.thresholds import THRESHOLDS
from jaxmh.base.arguments import parse_flag, parse_optional_flag
from jaxmh.base.arrays import Array, PyTree
from jaxmh.base.inputs import as_count
from jaxmh.base.space import Space
from jaxmh.capture.function import Captured
from jaxmh.core.kernel import Kernel
from jaxmh.core.target import Target
from jaxmh.diagnostics.running import Statistics
from jaxmh.engine.cost import MAX_STEPS, steps_in_a_sweep

_COUNTS = {"num_chains": 1, "num_draws": 1, "num_warmup": 0, "thin": 1, "max_steps": 1}

# Each is at most MAX_STEPS, so indices fit int32, and num_draws * thin fits the 64-bit step count.
_LIMITED_COUNTS = ("num_chains", "num_draws", "num_warmup", "thin")


def is_number(value: Any, least: float) -> bool:
    return isinstance(value, numbers.Real) and least <= float(value) < math.inf


def exclude_from_identity(reason: str) -> dict[str, str]:
    """Return the metadata of a field that may differ between calls on one checkpoint.

    Every other field of `Options` and `Request` is saved and compared. `reason` says why this one
    cannot invalidate the saved draws.
    """
    return {"excluded_from_identity": reason}


def get_identity_fields(instance: Any) -> dict[str, Any]:
    """Return the fields of an `Options` or a `Request` that a checkpoint compares, by name."""
    return {
        field.name: getattr(instance, field.name)
        for field in dataclasses.fields(instance)
        if "excluded_from_identity" not in field.metadata
    }


@dataclasses.dataclass(frozen=True)
class Options:
    """As in `sample`."""

    num_chains: int | None
    num_draws: int | None = dataclasses.field(
        metadata=exclude_from_identity("the saved draws are extended or truncated")
    )
    num_warmup: int | None
    thin: int | None
    tune: bool
    min_ess: float | None = dataclasses.field(
        metadata=exclude_from_identity("the saved draws are extended")
    )
    max_steps: int | None = dataclasses.field(
        metadata=exclude_from_identity("the saved draws are extended or truncated")
    )
    check: bool = dataclasses.field(
        metadata=exclude_from_identity("a resumed run makes the checks that were skipped")
    )
    search: bool | None
    max_seconds: float | None = dataclasses.field(
        metadata=exclude_from_identity("it limits one call, not the run")
    )
    backend: str = dataclasses.field(
        metadata=exclude_from_identity("all back ends sample the same distribution")
    )

    def __post_init__(self) -> None:
        values = vars(self)
        for name, least in _COUNTS.items():
            if values[name] is not None:
                values[name] = as_count(values[name], name, least)
        for name in ("min_ess", "max_seconds"):
            if (value := values[name]) is not None and not (is_number(value, 0) and value > 0):
                raise ValueError(f"{name} must be a positive number, but got {value!r}.")
            values[name] = value and float(value)
        values["tune"] = parse_flag(self.tune, "tune") and self.num_warmup != 0
        values["check"] = parse_flag(self.check, "check")
        values["search"] = parse_optional_flag(self.search, "search")
        self._require_sufficient_max_steps()

    def require_limited_counts(self) -> None:
        for name in _LIMITED_COUNTS:
            count = getattr(self, name)
            if count is not None and count > MAX_STEPS:
                raise ValueError(f"{name} must be at most {MAX_STEPS}, but got {count}.")

    def _require_sufficient_max_steps(self) -> None:
        required_steps = (self.num_draws or 1) * (self.thin or 1)
        if self.max_steps is None or required_steps <= self.max_steps:
            return
        factors = {"num_draws": self.num_draws, "thin": self.thin}
        arguments = [f"{name}={value}" for name, value in factors.items() if value is not None]
        raise ValueError(
            f"With {' and '.join(arguments)}, each chain needs {required_steps} steps after "
            f"warm-up, but max_steps={self.max_steps}. Raise max_steps, or request fewer steps."
        )

    @property
    def first_draws(self) -> int:
        """The number of draws in the first attempt. The default is reduced to fit `max_steps`."""
        if self.num_draws is not None:
            return self.num_draws
        default_draws = THRESHOLDS.fewer_draws if self.min_ess else THRESHOLDS.draws
        if self.max_steps is None:
            return default_draws
        return min(default_draws, self.max_steps // (self.thin or 1))

    @property
    def goal(self) -> list[Any]:
        """The options that may change between two calls on one checkpoint."""
        return [self.num_draws, self.min_ess, self.max_steps]


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `sample`.

    Attributes:
        free: the unconstrained starts, chain axis first: one to `spread` around, or all of them.
        sharded: the starts were split over devices, and the results are to be.
        kernel: the given one, or else the default to begin with.
    """

    seed: Array
    target: Target
    free: PyTree
    spread: bool
    sharded: bool = dataclasses.field(
        metadata=exclude_from_identity("random numbers do not depend on the devices")
    )
    num_chains: int
    kernel: Kernel
    kernel_given: bool
    record: Captured | None
    statistics: Statistics | None
    options: Options

    @property
    def given_kernel(self) -> Kernel | None:
        return self.kernel if self.kernel_given else None

    @property
    def space(self) -> Space:
        return self.target.form.space

    @property
    def thin(self) -> int:
        """That of the first attempt. By default a draw is a sweep, as far as `max_steps` allows."""
        options, sweep = self.options, steps_in_a_sweep(self.kernel, self.space)
        most = max(options.max_steps // options.first_draws, 1) if options.max_steps else sweep
        return options.thin or min(sweep, most)

    @property
    def recorded(self) -> Space:
        """The form of one draw."""
        return self.target.form.natural if self.record is None else self.record.result

    def blank_statistics(self, superchains: int | None) -> Statistics | None:
        return self.statistics and self.statistics.replace(superchains=superchains)
