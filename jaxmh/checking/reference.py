"""A distribution on the places that a proposal visits, with exact draws and a known density.

Its fit to the visits affects only the power of a test. What matters is that it keeps to the
proposal's own space, which may be bounded, ordered, a simplex, or a set of discrete states.
"""

import numpy as np

from jaxmh.base.arrays import Array

_LEAST_VALUES = 32  # an entry with fewer is held fixed
_SCORES = np.array([-2.9, -2.0, -1.3, -0.65, 0.0, 0.65, 1.3, 2.0, 2.9])  # of the knots
_MOST_CORRELATED = 32
_ROUNDINGS = 30


class UntestableError(Exception):
    """The space is of a kind on which no reference can be built."""


def _normal_cdf(scores: Array) -> Array:
    from scipy.special import ndtr

    return ndtr(scores)


def _standard(x: Array) -> Array:
    centred = x - x.mean(axis=1, keepdims=True)
    return centred / (centred.std(axis=1, keepdims=True) + 1e-300)


class Visited:
    """Whole-number entries: the visited states, each as often as it was visited."""

    def __init__(self, cloud: Array, random: np.random.Generator) -> None:
        self._cloud, self._weights = cloud, random.integers(2**63, size=len(cloud), dtype=np.uint64)
        self._keys, self._counts = np.unique(self._key(cloud), return_counts=True)
        self.size, self._ranks = len(self._keys), np.argsort(np.argsort(-self._counts))

    def _key(self, x: Array) -> Array:
        return (self._weights[:, None] * x.astype(np.int64).view(np.uint64)).sum(axis=0)

    def draw(self, random: np.random.Generator, count: int) -> Array:
        return self._cloud[:, random.integers(self._cloud.shape[1], size=count)]

    def _index(self, keys: Array) -> Array:
        return np.searchsorted(self._keys, keys).clip(max=self.size - 1)

    def rank(self, x: Array) -> Array:
        """From 0 for the most visited state."""
        return self._ranks[self._index(self._key(x))]

    def log_density(self, x: Array) -> Array:
        index = self._index(keys := self._key(x))
        return np.where(self._keys[index] == keys, np.log(self._counts[index]), -np.inf)


class Unstructured(Visited):
    """Whole-number entries, each on its own, where there are too many states to meet one twice."""

    def _key(self, x: Array) -> Array:
        return self._weights[:, None] + x.astype(np.int64).view(np.uint64)

    def draw(self, random: np.random.Generator, count: int) -> Array:
        picks = random.integers(self._cloud.shape[1], size=(len(self._cloud), count))
        return np.take_along_axis(self._cloud, picks, axis=1)

    def log_density(self, x: Array) -> Array:
        return super().log_density(x).sum(axis=0)


class Copula:
    """Real entries: normal scores, mapped piecewise linearly between the visited extremes.

    Attributes:
        atoms: for each entry, two values that carry a tenth of its mass each, or NaN.
    """

    def __init__(self, cloud: Array) -> None:
        levels = np.r_[0, _normal_cdf(_SCORES[1:-1]), 1]
        self._knots = np.array([np.quantile(np.unique(row), levels) for row in cloud])
        self._slopes = np.diff(_SCORES) / np.diff(self._knots)
        self.atoms, self._factor = np.full((2, len(cloud), 1), np.nan), None
        if 1 < len(cloud) <= min(_MOST_CORRELATED, cloud.shape[1] / 16):
            correlation = 0.9999 * np.corrcoef(self.scores(cloud)[0]) + 1e-4 * np.eye(len(cloud))
            self._factor = np.linalg.cholesky(correlation)

    def add_atoms(self, atoms: Array) -> None:
        if not np.isnan(atoms).all():
            self.atoms, self._factor = atoms, None

    def scores(self, x: Array) -> tuple[Array, Array]:
        """And their slopes in x."""
        piece = sum((x > knot[:, None]).view(np.int8) for knot in self._knots.T[1:-1])
        rows = np.arange(len(x))[:, None]
        slopes = self._slopes[rows, piece]
        return _SCORES[piece] + slopes * (x - self._knots[rows, piece]), slopes

    def draw(self, random: np.random.Generator, count: int) -> Array:
        """Some correlated draws fall outside, where the density is zero."""
        from scipy.special import ndtri

        shape, rows = (len(self._knots), count), np.arange(len(self._knots))[:, None]
        if self._factor is None:
            low, high = _normal_cdf(_SCORES[[0, -1]])
            scores = ndtri(random.uniform(low, high, shape))
        else:
            scores = self._factor @ random.standard_normal(shape)
        piece = np.searchsorted(_SCORES[1:-1], scores)
        x = self._knots[rows, piece] + (scores - _SCORES[piece]) / self._slopes[rows, piece]
        # The odds of each atom against the rest are 1 to 8, whether there are one or two.
        ticket = random.random(shape) * (8 + (~np.isnan(self.atoms)).sum(axis=0))
        return np.where(ticket < 8, x, np.where(ticket < 9, *self.atoms))

    def log_density(self, x: Array) -> Array:
        scores, slopes = self.scores(x)
        white = scores if self._factor is None else np.linalg.solve(self._factor, scores)
        terms = np.where(abs(scores) <= _SCORES[-1], np.log(slopes) - white**2 / 2, -np.inf)
        at_atom = np.log((2 * np.pi) ** 0.5 * np.ptp(_normal_cdf(_SCORES)) / 8)
        return np.where((x == self.atoms).any(axis=0), at_atom, terms).sum(axis=0)


def _independent_rows(cloud: Array, noise: Array) -> Array:
    """Rows of which the others are affine functions, up to the rounding `noise` of each."""
    from scipy.linalg import qr

    size, count = cloud.shape
    standard, blur = _standard(cloud), _ROUNDINGS * np.linalg.norm(noise / cloud.std(axis=1))
    if 4 * size > count:
        if np.ptp(cloud.sum(axis=0)) < _ROUNDINGS * noise.sum() or _on_a_sphere(cloud, noise):
            raise UntestableError("its many entries are tied by a constraint")
        return np.arange(size)
    triangle, order = qr(standard.T / count**0.5, mode="r", pivoting=True)
    rows = np.sort(order[abs(np.diag(triangle)) > min(blur, 0.1)])
    terms = np.r_[standard[rows], _standard(standard[rows] ** 2)]
    bent = np.linalg.svd(terms / count**0.5, compute_uv=False)[-1] < blur
    if bent or (len(rows) < size and _on_a_sphere(cloud, noise)):
        raise UntestableError("it keeps to a curved surface, or moves by little more than rounding")
    return rows


def _on_a_sphere(cloud: Array, noise: Array) -> bool:
    return bool(np.ptp((cloud**2).sum(axis=0)) < _ROUNDINGS * noise @ abs(cloud).max(axis=1))


def whole_rows(cloud: Array, spacing: Array) -> Array:
    """Entries that are whole numbers, and not merely for want of precision."""
    return (cloud == cloud.round()).all(axis=1) & (spacing * abs(cloud).max(axis=1) < 0.5)


class Reference:
    """On whole positions. Entries are discrete, free, tied to the free ones, or held fixed."""

    def __init__(
        self, cloud: Array, spacing: Array, random: np.random.Generator, by_entry: bool
    ) -> None:
        """`spacing` is each entry's relative rounding.

        `by_entry` allows discrete states that were never visited, if there are very many.
        """
        self._first, noise = cloud[:, :1], spacing * abs(cloud).max(axis=1)
        varied = (np.diff(np.sort(cloud)) > 0).sum(axis=1) + 1
        whole = whole_rows(cloud, spacing)
        self.discrete = np.flatnonzero(whole & (varied > 1))
        real = np.flatnonzero(~whole & (varied >= _LEAST_VALUES))
        self.free = real[_independent_rows(cloud[real], noise[real])] if len(real) else real
        self._tied = np.setdiff1d(real, self.free)
        self._held = np.setdiff1d(np.arange(len(cloud)), np.r_[self.discrete, real])
        self.states, self.copula = Visited(cloud[self.discrete], random), None
        if by_entry and self.states.size > cloud.shape[1] / 4:
            self.states = Unstructured(cloud[self.discrete], random)
        self.centre, self._spread = cloud.mean(axis=1)[:, None], cloud.std(axis=1)[:, None] + 1e-300
        if len(self.free):
            self.copula = Copula(cloud[self.free])
            standard = (cloud - self.centre) / self._spread
            self._ties = (
                np.linalg.lstsq(standard[self.free].T, standard[self._tied].T)[0].T
                if len(self._tied)
                else None
            )
        self._real, steps = real, np.diff(cloud[real], axis=0)
        self._ordered = np.flatnonzero((steps >= 0).all(axis=1) | (steps <= 0).all(axis=1))
        self._directions = random.standard_normal((32 * (1 < len(real) <= 8), len(real)))
        walls = self._walls(cloud)
        self._low, self._high = walls.min(axis=1, keepdims=True), walls.max(axis=1, keepdims=True)

    def is_a_slice(self, real: Array) -> bool:
        """Whether it may be a line or plane through a larger space, as the rays of a rescaling
        are. The measure on such a slice is unknown. A simplex is taken to be the whole space."""
        if (real[self._held] & (self._first[self._held, 0] == 0)).any():
            return True
        if not len(self._tied):
            return False
        slopes = self._spread[self._tied] * self._ties / self._spread[self.free].T
        sums = self.centre[self._tied] - slopes @ self.centre[self.free]
        return not (np.allclose(slopes * (slopes + 1), 0, atol=1e-2) and np.allclose(sums, 1, 1e-2))

    def _walls(self, x: Array) -> Array:
        """Functions that a space's walls often bound. They are kept within their visited range."""
        real = x[self._real]
        walls = [x[self._tied], real[self._ordered + 1] - real[self._ordered]]
        walls += [self._directions @ (real / self._spread[self._real])]
        if len(real) > 1 and not len(self._tied):
            walls += [real.sum(axis=0)[None], (real**2).sum(axis=0)[None]]
        return np.concatenate(walls)

    def draw(self, random: np.random.Generator, count: int) -> Array:
        """Those of the draws whose density is not zero are exact."""
        x = self._first.repeat(count, axis=1)
        x[self.discrete] = self.states.draw(random, count)
        if self.copula:
            x[self.free] = self.copula.draw(random, count)
        if len(self._tied):
            standard = (x[self.free] - self.centre[self.free]) / self._spread[self.free]
            x[self._tied] = self.centre[self._tied] + self._spread[self._tied] * (
                self._ties @ standard
            )
        return x

    def log_density(self, x: Array) -> Array:
        walls, discrete = self._walls(x), x[self.discrete]
        inside = ((walls >= self._low) & (walls <= self._high)).all(axis=0)
        inside &= (x[self._held] == self._first[self._held]).all(axis=0)
        inside &= (discrete == discrete.round()).all(axis=0)
        value = self.states.log_density(discrete) if len(discrete) else 0.0
        return np.where(
            inside, value + (self.copula.log_density(x[self.free]) if self.copula else 0), -np.inf
        )

    def at_atoms(self, x: Array) -> Array:
        found = np.zeros(x.shape, bool)
        if self.copula:
            found[self.free] = (x[self.free] == self.copula.atoms).any(axis=0)
        return found

    def scores(self, x: Array) -> Array:
        """Every entry on a scale of about one."""
        scores = ((x - self.centre) / self._spread).clip(-4, 4)
        if self.copula:
            scores[self.free] = self.copula.scores(x[self.free])[0].clip(-4, 4)
        return scores
