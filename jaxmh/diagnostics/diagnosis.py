"""What a verdict rests on, found from draws or from running statistics."""

import functools

import jax
import numpy as np

from jaxmh.base.arrays import Array, PyTree, host_view, is_real, namespace
from jaxmh.base.devices import fetch
from jaxmh.base.inputs import is_array_literal
from jaxmh.base.space import Space
from jaxmh.diagnostics import angles, convergence, screening
from jaxmh.diagnostics.angles import Angles, Turns
from jaxmh.diagnostics.running import Statistics, require_single_run
from jaxmh.diagnostics.verdict import LEAST_ESS, QUANTILES, Diagnosis

_CHANCE = 1e-6
_HEAVY = 12  # a kurtosis beyond that of an exponential tail


def _flat(tree: PyTree) -> Array:
    return np.concatenate([np.ravel(leaf) for leaf in fetch(jax.tree.leaves(tree))])


def _changed(leaves: tuple[Array, ...], later: slice, earlier: slice) -> Array:
    """For each chain and draw in `later`, whether anything differs from that in `earlier`."""
    changes = [(x[:, later] != x[:, earlier]).any(axis=tuple(range(2, x.ndim))) for x in leaves]
    return np.any(fetch(changes), axis=0)


def _stuck_beyond_chance(paces: Array, chances: float) -> Array:
    """Chains that never moved, given the share of their chances that all took."""
    stuck = paces == 0
    # The slower chains set the pace, since one in a sticky spot is expected among thousands.
    pace = np.quantile(paces[~stuck], 0.05) if not stuck.all() else 1
    return stuck & (len(paces) * (1 - pace) ** chances < _CHANCE)


def _identical(leaves: tuple[Array, ...]) -> Array:
    """Moving chains that repeat another one. Discrete chains can do that by chance."""
    twins = np.zeros(len(leaves[0]), bool)
    for leaf in filter(is_real, leaves):
        ends = fetch(leaf[:, :: max(leaf.shape[1] // 3, 1)]).reshape(len(leaf), -1)
        ends = np.nan_to_num(ends, posinf=0, neginf=0)
        weights = np.random.default_rng(0).random(ends.shape[1])
        _, label, counts = np.unique(
            (ends * weights).sum(1), return_inverse=True, return_counts=True
        )
        for group in np.flatnonzero(counts > 1):
            members = np.flatnonzero(label == group)
            leaf = fetch(leaf)
            paths = leaf[members].reshape(len(members), leaf.shape[1], -1)
            if (paths[1:] == paths[0]).all() and (paths[0] != paths[0].round()).any():
                twins[members] |= len(np.unique(paths[0], axis=0)) > 3
    return twins


def _uncut(leaf: Array, turn: tuple[Array, Array] | None) -> Array:
    if turn is None:
        return leaf
    period = np.broadcast_to(turn[1] - turn[0], leaf.shape[2:]).astype(leaf.dtype)
    some = fetch(leaf[:, :: max(leaf.shape[1] // 16, 1)])
    middle = angles.centre(some.reshape(-1, *period.shape), period)[None, None]
    return middle + angles.shortest(leaf - middle, period[None, None])


class OfDraws(Diagnosis):
    def __init__(
        self,
        draws: PyTree,
        superchains: int | None = None,
        may_be_constant: Array = False,
        turns: Turns | None = None,
    ) -> None:
        arrays = jax.tree.map(
            lambda x: x if isinstance(x, jax.Array) else np.asarray(x),
            draws,
            is_leaf=is_array_literal,
        )
        # A tuple, since the statistics would read a list of NumPy arrays as one array.
        self._leaves = host_view(tuple(jax.tree.leaves(arrays)))
        leading_shapes = {leaf.shape[:2] for leaf in self._leaves}
        if len(leading_shapes) != 1 or self._leaves[0].ndim < 2:
            raise ValueError(
                "A diagnosis needs draws with leaves shaped (chains, draws, ...), all with the "
                f"same numbers of chains and draws, but got {Space.of(arrays)}."
            )
        chains, length = self._leaves[0].shape[:2]
        superchains = convergence.validate_superchains(superchains, self._leaves)
        self._space = Space.of(arrays, slice(2, None))
        self._angles = Angles.of(fetch(turns), self._space, float)
        if turns:
            self._leaves = tuple(map(_uncut, self._leaves, fetch(turns)))
        super().__init__(chains, length, superchains, may_be_constant)

    @functools.cached_property
    def names(self) -> list[str]:
        return self._space.names()

    @functools.cached_property
    def mean(self) -> Array:
        wide = np.float64 if namespace(self._leaves) is np else None
        return self._wrapped(_flat([x.mean(axis=(0, 1), dtype=wide) for x in self._leaves]))

    def _wrapped(self, values: Array) -> Array:
        return self._angles.wrapped(values) if self._angles else values

    @functools.cached_property
    def sd(self) -> Array:
        return _flat(convergence.standard_deviation(self._leaves))

    @functools.cached_property
    def _checks(self) -> Array:
        if not self.checkable:
            return np.full((4, len(self.names)), np.nan)
        return _flat(convergence.checks(self._leaves, self._superchains)).reshape(-1, 4).T

    @functools.cached_property
    def _screened_checks(self) -> Array:
        is_computed = "_checks" in vars(self)
        if is_computed or not screening.should_screen(self._leaves, self._superchains):
            return self._checks
        checks = screening.screen_draws(self._leaves, self._superchains, self.rhat_limit, LEAST_ESS)
        return _flat(checks).reshape(-1, 4).T

    @functools.cached_property
    def quantiles(self) -> Array:
        return self._wrapped(convergence.compute_quantiles(self._leaves, QUANTILES).T).T

    @functools.cached_property
    def ess(self) -> Array:
        if self._length >= convergence.MIN_SPLIT_DRAWS:
            return _flat(convergence.ess(self._leaves))
        # Too short for autocorrelations: count each chain once.
        return np.where(self.sd > 0, self._chains, np.nan)

    @functools.cached_property
    def _real(self) -> Array:
        first = _flat([fetch(leaf[:, 0])[0] for leaf in self._leaves]).astype(float)
        return first != first.round()

    @property
    def _well_defined(self) -> Array:
        """An entry may be one infinity throughout, as padding is."""
        if (finite := np.isfinite(self.mean)).all():
            return finite
        return finite | _flat([(x == x[:1, :1]).all(axis=(0, 1)) for x in fetch(self._leaves)])

    @functools.cached_property
    def _sd_error(self) -> Array:
        error, kurtosis = _flat(convergence.tails(self._leaves)).reshape(-1, 2).T
        return np.where(kurtosis > _HEAVY, error, 0)

    @functools.cached_property
    def _stuck(self) -> Array:
        if self._length < 2 or _changed(self._leaves, slice(-1, None), slice(1)).all():
            return False
        moves = _changed(self._leaves, slice(1, None), slice(-1))
        return _stuck_beyond_chance(moves.mean(axis=1), self._length - 1)

    @functools.cached_property
    def _twins(self) -> Array:
        return _identical(self._leaves)


class OfStatistics(Diagnosis):
    def __init__(
        self,
        statistics: Statistics,
        may_be_constant: Array = False,
        accept_rate: Array = None,
        thin: int = 1,
    ) -> None:
        require_single_run(statistics.batch_shape, "statistics", "diagnose")
        length = round(float(statistics.count) / statistics.num_chains)
        super().__init__(statistics.num_chains, length, statistics.superchains, may_be_constant)
        self.names, self.mean = statistics.names, _flat(statistics.mean)
        self.sd, self.ess = _flat(statistics.variance) ** 0.5, _flat(statistics.ess)
        self._checks = np.stack([_flat(statistics.rhat), self.ess, self.ess, 1 + 0 * self.ess])
        noise = 3 * float(statistics.count) ** -0.5
        error = statistics.relative_sd_error if statistics.num_chains >= 32 else 0 * self.sd
        self._sd_error, self.quantiles = np.where(error > noise, error, 0), None
        kinds = jax.tree.map(lambda x: np.full(x.shape, is_real(x)), statistics.space.example())
        self._real, self._twins = _flat(kinds), False
        self._stuck = accept_rate is not None and _stuck_beyond_chance(
            fetch(accept_rate), length * thin
        )


def diagnose(draws: PyTree | Statistics, superchains: int | None = None) -> Diagnosis:
    """Check R-hat and the ESS, and of draws also whether chains are stuck or identical.

    Of draws, `rhat`, `bulk_ess` and `tail_ess` (at the 5% and 95% quantiles) are those of Vehtari
    et al. (2021), as ArviZ computes them.

    Args:
        draws: a pytree with leaves shaped (chains, draws, ...), or running `Statistics`. Draws
            from `jax.vmap` have a batch axis before the chains: select one run first.
        superchains: for draws, as in `rhat`.

    Returns:
        An object with `.converged`, `.problems`, `.names`, and `.mean`, `.sd`, `.mcse`, `.ess`,
        `.bulk_ess`, `.tail_ess`, `.rhat` and `.reliable_sd` as flat arrays. It prints as a table.

    Raises:
        ValueError: if the leaves do not share axes of chains and draws, if `superchains` does not
            divide the number of chains, or if the `Statistics` are empty or of a batch of runs.

    Example:
        >>> draws = np.random.default_rng(0).normal(size=(4, 1000, 3))
        >>> jaxmh.diagnose(draws).converged
        True
    """
    return OfStatistics(draws) if isinstance(draws, Statistics) else OfDraws(draws, superchains)
