"""Where a call of `sample` stands: all that a checkpoint needs in order to go on."""

from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxmh.auto.request import Request
from jaxmh.base.arrays import Array, PyTree
from jaxmh.core.kernel import Kernel
from jaxmh.diagnostics.problems import Problem
from jaxmh.diagnostics.running import Statistics
from jaxmh.engine.binding import is_own
from jaxmh.engine.chains import Chains
from jaxmh.engine.faults import Faults
from jaxmh.engine.result import Result
from jaxmh.tuning.pilot import Pilot


class Counts(NamedTuple):
    """Plain numbers about the draws. Steps and draws are those of one chain.

    Attributes:
        first_draws: the length with which an attempt begins.
        left: what remains of the `budget` once the `wanted` draws are made.
        goal: `Options.goal` of the call that set these.
        failures: for each cause of an earlier failure, how bad it was.
        attempt: how many runs failed their checks before this one.
        handed_out: the draws were returned before, so no failed check may discard them.
        retry: for the stage of that name, the cause, how bad it is, and whether to tune again.
        problems: the verdict, once there is one.
    """

    thin: int
    first_draws: int
    wanted: int
    budget: int
    left: int
    goal: list[Any]
    superchains: int | None
    failures: dict[str, float]
    attempt: int = 0
    steps: int = 0
    handed_out: bool = False
    retry: list[Any] | None = None
    problems: list[Problem] | None = None

    @property
    def have(self) -> int:
        return self.steps // self.thin


class Modes(NamedTuple):
    """What the search found, if its components can stand for the target.

    Attributes:
        mixture: a `FittedMove`, whose own weights are evened out a little.
        coverage: as in `Findings`; NaN if there was no search.
    """

    mixture: Any = None
    weights: Array = None
    coverage: Any = np.nan

    @classmethod
    def of(cls, modes: Any, coverage: float, dtype: Any) -> Self:
        return cls(modes and modes.mixture(dtype), modes and modes.weights, coverage)

    @property
    def count(self) -> int:  # type: ignore[override]
        return 1 if self.weights is None else len(self.weights)


class SamplingState(NamedTuple):
    """What the stages hand on.

    Attributes:
        stage: the one that comes next, or "done".
        result: the chains, and the steps so far. Its draws may have room for more than are made.
        fallback: the kernel for the case that the chains' own one disappoints.
        spread_out: for each entry of the position, whether its starts differed.
        labels: until tuning, each chain's mode, if those must be explored one by one.
        pilots: from tuning until the kernel is chosen, one for each mode.
        unjoined_modes: how many modes the kernel cannot move between.
        refined: steps were made finer, against divergences.
        untested: what the checker could not test of the user's moves.
        is_warmup_cut: the deadline ended tuning, so the checks of precision wait for the verdict.
        counts: None during warm-up.
    """

    stage: str
    result: Result
    fallback: Kernel
    spread_out: Array
    modes: Modes
    labels: Array = None
    pilots: tuple[Pilot, ...] = ()
    unjoined_modes: int = 1
    refined: bool = False
    untested: tuple[str, ...] = ()
    is_warmup_cut: bool = False
    counts: Any = None

    @property
    def chains(self) -> Chains:
        return self.result.chains

    def then(self, stage: str, chains: Chains | None = None, **changes: Any) -> Self:
        result = self.result if chains is None else self.result.replace(chains=chains)
        return self._replace(stage=stage, result=result, **changes)

    def counting(self, **changes: Any) -> Self:
        return self._replace(counts=self.counts._replace(**changes))

    def kept(self, first: int, last: int) -> PyTree:
        """That part of `Result.kept`."""

        def part(leaf: Array) -> Array:
            return leaf if (first, last) == (0, leaf.shape[1]) else leaf[:, first:last]

        return jax.tree.map(part, self.result.kept)

    def so_far(self, request: Request) -> Result:
        """With the wanted draws."""
        own = is_own(request.record, request.target)
        result = self.result.keeping(self.kept(0, self.counts.wanted))
        return result.replace(recorded=own, thin=self.counts.thin)


def nothing_yet(chains: Any, statistics: Statistics | None = None) -> Result:
    return Result(None, chains, Faults(*[None] * 5), None, None, None, None, statistics)
