"""What `sample` gives back."""

from typing import Self

import numpy as np

from jaxmh.auto.state import Modes
from jaxmh.base.arrays import Array, PyTree
from jaxmh.base.devices import fetch
from jaxmh.base.module import Module, static
from jaxmh.base.xla import without_debugging
from jaxmh.diagnostics.problems import Problem, verdict
from jaxmh.engine.chains import Chains
from jaxmh.engine.result import Result


class FoundModes(Module):
    """The modes that matter, heaviest first.

    Attributes:
        positions: their centres in the natural space, along a leading axis.
        weights: their shares of the mass.
        coverage: the share that the search knew before its last few rounds.
    """

    positions: PyTree
    weights: Array
    coverage: Array

    @classmethod
    def of(cls, modes: Modes, chains: Chains) -> Self | None:
        if modes.mixture is None:
            return None
        order = np.argsort(-modes.weights)
        centres = chains.space.unravel_last(modes.mixture.fits.margins.centre[order, :, 0])
        natural = fetch(chains.target.transform)
        centres = centres if natural is None else natural.forward(centres, 1)
        return cls(centres, modes.weights[order], np.float64(modes.coverage))

    def __len__(self) -> int:
        return len(self.weights)

    def __str__(self) -> str:
        weights = ", ".join(f"{weight:.3f}" for weight in self.weights[:8]) + ", ..." * (
            len(self) > 8
        )
        searched = f"; the search covered {self.coverage:.0%}" * bool(self.coverage >= 0)
        return f"{len(self)} modes, with weights {weights}{searched}"


class Samples(Result):
    """A `Result` with what `sample` chose and found.

    Attributes:
        problems: each reason not to trust the draws; empty if `converged`. Each is a string
            that also has a `kind`, the `parameters` that it concerns and a `remedy`.
        method: the kernel, in words. The kernel itself is `chains.kernel`.
        superchains: the number of blocks of chains that shared a start, or None.
        untested: what the checker could not test of the moves that you wrote.
        modes: their `weights`, `positions` and the search's `coverage`. None if there was no
            search, or its components could not stand for the target.
        report: the summary, if it had to be made while all processes were at hand.
    """

    problems: tuple[Problem, ...] = static()
    method: str = static()
    superchains: int | None = static()
    untested: tuple[str, ...] = static()
    modes: FoundModes | None
    report: str | None = static(default=None)

    @property
    def converged(self) -> bool:
        return not self.problems

    def summary(self) -> None:
        """Print the kernel, each parameter's moments, quantiles, ESS and R-hat, and the verdict."""
        self._require_single_concrete_run("summary()")
        print(self.report or self.described())

    @without_debugging
    def described(self) -> str:
        found = self.diagnosis(self.superchains)
        (chains, draws), rate = found.shape, fetch(self.accept_rate).mean()
        lines = [self.method]
        lines.append(f"{chains} chains × {draws} draws, thin {self.thin}, acceptance {rate:.2f}")
        if self.swap_rates is not None:
            swaps, trips = (x.mean(axis=0) for x in fetch((self.swap_rates, self.round_trips)))
            lines.append(
                f"swap rates from {swaps.min():.2f}, {trips.mean():.1f} round trips a chain"
            )
        if self.modes and len(self.modes) > 1:
            lines.append(str(self.modes))
        lines += [f"Not tested: {text}." for text in self.untested]
        return "\n".join([*lines, found.table(), verdict(self.problems)])
