"""When draws can be trusted, with a table to read. Runs on the host."""

import collections
import functools
import statistics
from typing import Any

import numpy as np

from jaxmh.base.arrays import Array
from jaxmh.base.inputs import name_chains
from jaxmh.diagnostics.convergence import MIN_SPLIT_DRAWS
from jaxmh.diagnostics.problems import Problem, verdict

_RHAT_LIMIT = 1.01
LEAST_DRAWS = MIN_SPLIT_DRAWS
LEAST_ESS = 400  # below this, R-hat and the standard errors are themselves unreliable
_DISAGREEMENT = 1.2  # an R-hat that a longer run is unlikely to mend
_SD_ERROR = 0.04  # of the sd, beyond which heavy tails make it unreliable
_MEAN_ERROR = 0.2  # the same for the mean, whose standard error then has little meaning
_SURE = 0.25  # the most of a chain's draws in which an all but certain whole number may differ
QUANTILES = (0.05, 0.5, 0.95)
_ROWS = 40
_SMALL = 5  # entries of a variable that a long table shows


def _chi_square(degrees: int, chance: float) -> float:
    """The value that is passed with this chance, by Wilson and Hilferty's approximation."""
    score, variance = -statistics.NormalDist().inv_cdf(chance), 2 / (9 * degrees)
    return degrees * (1 - variance + score * variance**0.5) ** 3


class Diagnosis:
    """Flat arrays with one entry for each of `names`, and the reasons not to trust the draws."""

    names: Any
    mean: Array
    sd: Array
    ess: Array
    quantiles: Array  # (entries, 3), or None if only moments were kept
    _checks: Array  # as `convergence.checks`, with the entries last
    _real: Array  # entries that take values other than whole numbers
    _sd_error: Array
    _stuck: Array  # chains
    _twins: Array

    def __init__(
        self, chains: int, length: int, superchains: int | None, may_be_constant: Array
    ) -> None:
        """`may_be_constant` marks the entries that are allowed to be constant."""
        self._chains, self._length = chains, length
        self._superchains, self._may_be_constant = superchains, may_be_constant

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of chains and of draws."""
        return self._chains, self._length

    @property
    def checkable(self) -> bool:
        return self._superchains is not None or self._length >= LEAST_DRAWS

    @property
    def _screened_checks(self) -> Array:
        """`_checks`, except that an entry that passes the limits may have bounds that show it."""
        return self._checks

    @property
    def rhat(self) -> Array:
        return self._checks[0]

    @property
    def bulk_ess(self) -> Array:
        return self._checks[1]

    @property
    def tail_ess(self) -> Array:
        return self._checks[2]

    @property
    def reliable_sd(self) -> Array:
        """False where a few far draws carry so much of the variance that it is unknown."""
        return ~(self._real & (self._sd_error > _SD_ERROR))

    @property
    def reliable_mean(self) -> Array:
        return ~(self._real & (self._sd_error > _MEAN_ERROR))

    @functools.cached_property
    def rhat_limit(self) -> float:
        """1.01 for one entry, and as much more as the worst of many scores by chance."""
        groups = self._superchains or 2 * self._chains
        ratio = _chi_square(groups - 1, 0.01 / len(self.names)) / _chi_square(groups - 1, 0.01)
        return 1 + (_RHAT_LIMIT - 1) * ratio

    @property
    def mcse(self) -> Array:
        return self.sd / np.sqrt(self.ess)

    @property
    def _well_defined(self) -> Array:
        return np.isfinite(self.mean)

    @functools.cached_property
    def _settled(self) -> Array:
        rhat, _, _, rare_fraction = self._screened_checks
        constant = np.isnan(rhat) & self._may_be_constant
        constant = constant & self._well_defined if constant.any() else constant
        # A rare flip of an indicator says nothing of how well the chains mix.
        nearly = (rare_fraction > 0) & (rare_fraction < _SURE) & ~np.isnan(rhat)
        return constant | (nearly & ~self._real if nearly.any() else nearly)

    def _get_max_rhat(self, checks: Array) -> float:
        rhat = np.nan_to_num(checks[0][~self._settled], nan=np.inf, posinf=np.inf)
        return float(rhat.max(initial=0))

    def _get_min_rank_ess(self, checks: Array) -> float:
        rank_ess = np.nan_to_num(np.fmin(checks[1], checks[2])[~self._settled])
        return float(rank_ess.min(initial=np.inf))

    @property
    def worst_rhat(self) -> float:
        screened = self._get_max_rhat(self._screened_checks)  # exact if it fails
        return screened if screened >= self.rhat_limit else self._get_max_rhat(self._checks)

    @property
    def least_ess(self) -> float:
        return float(np.nan_to_num(self.ess[~self._settled]).min(initial=np.inf))

    @property
    def autocorrelation_time(self) -> float:
        """Of the slowest entry, from the scatter of the half chains' means. Needs many chains."""
        return (self._get_max_rhat(self._checks) ** 2 - 1) * (self._length // 2) + 1

    @property
    def least_rank_ess(self) -> float:
        """In the bulk or a tail."""
        return self._get_min_rank_ess(self._checks)

    @property
    def _rank_ess(self) -> Array:
        return np.fmin(self.bulk_ess, self.tail_ess)

    def has_rank_ess(self, min_ess: float) -> bool:
        """Whether `least_rank_ess` is at least `min_ess`. Bounds usually spare computing it."""
        lower_bound = self._get_min_rank_ess(self._screened_checks)
        return lower_bound >= min_ess or self.least_rank_ess >= min_ess

    def has_ess(self, wanted: float) -> bool:
        """Whether every entry has this `ess`. The bulk and tail ESS give no bound on it."""
        return self.least_ess >= wanted

    def _problem(
        self, kind: str, badness: Array, bad: Array, values: Array, form: str, **facts: Any
    ) -> list[Problem]:
        """If any entries are `bad`: one problem that shows the worst, each with its value."""
        order = [i for i in np.argsort(-np.nan_to_num(badness, nan=np.inf)) if bad[i]]
        named = ", ".join(f"{self.names[i]} ({values[i]:{form}})" for i in order[:5])
        named += f" and {len(order) - 5} more" if len(order) > 5 else ""
        return [Problem.of(kind, named, [self.names[i] for i in order], **facts)] if order else []

    def lacking_ess(self, wanted: float) -> list[Problem]:
        if self.has_ess(wanted):
            return []
        low = ~(self.ess >= wanted) & ~self._settled
        return self._problem("low ESS", -self.ess, low, self.ess, ".0f", limit=wanted)

    def lacking_rank_ess(self, wanted: float) -> list[Problem]:
        if self.has_rank_ess(wanted):
            return []
        low, ess = ~(self._rank_ess >= wanted) & ~self._settled, self._rank_ess
        return self._problem("low ESS", -ess, low, ess, ".0f", limit=wanted)

    @functools.cached_property
    def problems(self) -> list[Problem]:
        if not self.checkable:
            return [Problem.of("too few draws")]
        of_chains = {"stuck chains": self._stuck, "identical chains": self._twins}
        found = [Problem.of(kind, name_chains(x)) for kind, x in of_chains.items() if np.any(x)]
        if self._get_max_rhat(self._screened_checks) < self.rhat_limit:
            return found + self.lacking_rank_ess(LEAST_ESS)
        rhat = self._screened_checks[0]  # exact wherever it fails
        high = ~(rhat < self.rhat_limit) & ~self._settled
        constant = high & np.isnan(rhat) & (self.sd == 0)
        broken = high & ~np.isfinite(self.mean)
        found += self._problem("constant", self.sd, constant, self.mean, "g")
        found += self._problem("not finite", self.sd, broken, self.mean, "g")
        high &= ~constant & ~broken
        kind = "slow mixing" if (rhat[high] <= _DISAGREEMENT).all() else "disagreement"
        return found + self._problem(kind, rhat, high, rhat, ".3f", limit=self.rhat_limit)

    @property
    def converged(self) -> bool:
        return not self.problems

    @functools.cached_property
    def _variables(self) -> dict[str, list[int]]:
        found = collections.defaultdict(list)
        for index, name in enumerate(self.names):
            found[name.partition("[")[0]].append(index)
        return found

    def _shown(self) -> Array:
        if len(self.names) <= _ROWS:
            return np.arange(len(self.names))
        badness, turn = np.nan_to_num(self.rhat, nan=np.inf), np.zeros(len(self.names), int)
        badness[self._settled] = 0
        for entries in self._variables.values():
            if len(entries) > _SMALL or len(self._variables) > _ROWS // _SMALL:
                turn[entries] = np.argsort(np.argsort(-badness[entries], kind="stable"))
        rows = np.lexsort((-badness, turn))[:_ROWS]
        return np.sort(rows[turn[rows] < _SMALL])

    def _left_out(self, rows: Array) -> list[str]:
        """A line for each of the first few variables that are not shown whole."""
        lines, shown = [], set(rows)
        for name, entries in self._variables.items():
            if rest := [i for i in entries if i not in shown and not self._settled[i]]:
                lines.append(
                    f"({name}: {len(rest)} more, with means from {self.mean[rest].min():.4g} to "
                    f"{self.mean[rest].max():.4g}, ESS at least {self._rank_ess[rest].min():.0f} "
                    f"and R-hat at most {self.rhat[rest].max():.3f})"
                )
        more = [f"({len(self.names) - len(rows)} more, all with a lower R-hat)"]
        return lines if len(lines) <= 2 * _SMALL else more

    def table(self) -> str:
        """One row for each entry, or for 40 of them: small variables whole, and of each large one
        the entries with the highest R-hat."""
        rows = self._shown()
        width = max(len(self.names[row]) for row in rows)
        columns = {"mean": (self.mean, "10.5g"), "sd": (self.sd, "9.4g")}
        if self.quantiles is not None:
            columns |= {
                f"{q:.0%}": (x, "10.4g") for q, x in zip(QUANTILES, self.quantiles.T, strict=True)
            }
            sizes = {"ess_bulk": (self.bulk_ess, "9.0f"), "ess_tail": (self.tail_ess, "9.0f")}
        else:
            sizes = {"ess": (self.ess, "9.0f")}
        columns |= {"mcse": (self.mcse, "8.2g"), **sizes, "r_hat": (self.rhat, "6.3f")}
        doubted = {"mean": ~self.reliable_mean, "sd": ~self.reliable_sd}

        def cell(name: str, row: int) -> str:
            values, form = columns[name]
            return f"{values[row]:{form}}{'*' if name in doubted and doubted[name][row] else ' '}"

        head = (f"{name:>{form.split('.')[0]}} " for name, (_, form) in columns.items())
        lines = [(" " * (width + 1) + "".join(head)).rstrip()]
        for i in rows:
            lines.append(f"{self.names[i]:{width}} {''.join(cell(x, i) for x in columns)}".rstrip())
        if doubted["sd"][rows].any():
            lines.append("* unreliable, since heavy tails let a few draws decide it: use quantiles")
        if self.quantiles is None:
            lines.append("(Only moments were kept, so the checks assume a finite variance.)")
        return "\n".join(lines + self._left_out(rows))

    def __repr__(self) -> str:
        return f"{self.table()}\n{verdict(self.problems)}"
