"""Search in rounds, for as long as they find modes that matter."""

from typing import NamedTuple

import numpy as np

from jaxmh.base.arrays import Array
from jaxmh.search.climbing import Summits, climb, same_hill
from jaxmh.search.clouds import Region, clouds
from jaxmh.search.shapes import frames, widths
from jaxmh.search.surface import Surface
from jaxmh.search.surroundings import surroundings
from jaxmh.search.weighing import Components, weigh
from jaxmh.tuning.restarts import negligible

_ROUND_WORK = 1e9  # operations
_MIN_POINTS, _MIN_EXPENSIVE_POINTS = 4096, 512  # in a round
_MOST_ROUNDS = 24
_QUIET_ROUNDS = 4  # in a row, after which the longest search stops
_MOST_RESUMED = 4  # times that a climb goes on; up a funnel it would never end
_CLEARLY = 0.2  # higher, in log density
_MOST_PROBED = 128
_MOST_MODES = 1024
_NEWS = 0.002  # the share of the mass that a round must find for the search to go on
_LEAST_WEIGHT = 1e-4  # of a mode that is kept
_RESOLVED = 30  # spacings of the floating-point numbers, in the narrowest mode that is believed
USABLE = 0.03  # the efficiency at which a component can stand for its mode


class Findings(NamedTuple):
    """What a search found.

    Attributes:
        modes: those that matter, heaviest first. None if no climb ended on one.
        coverage: the share of their mass that was known before the last few rounds.
        from_start: the first start lies on the hill of the heaviest.
    """

    modes: Components | None
    coverage: float
    from_start: bool


def start_widths(surface: Surface, start: Array) -> Array:
    """The density's own scale in each coordinate there, or 1 where it shows none.

    Of very many coordinates, only those whose values are furthest from order one are probed.
    """
    decades = abs(np.log10(np.where(start == 0, 1, abs(start))))
    probed = np.argsort(-decades, kind="stable")[:_MOST_PROBED]
    probed = probed if len(start) <= _MOST_PROBED else probed[decades[probed] > 2]
    width, lengths = np.ones(len(start)), np.where(start == 0, 1, abs(start) / 10)[probed]
    if len(probed):
        steps, height = np.zeros((1, len(probed), len(start))), surface(start[None])[0]
        steps[0, np.arange(len(probed)), probed] = lengths
        found = widths(surface, start[None], height, steps)[0] * lengths
        width[probed] = np.where((found > 0) & np.isfinite(height), found, 1)
    return width


class _Search:
    """Keeps every summit that it has met, whatever its mass, so as not to climb it again."""

    def __init__(self, surface: Surface, random: np.random.Generator) -> None:
        self.surface, self.random, size = surface, random, surface.size
        self.min_points = _MIN_EXPENSIVE_POINTS if surface.is_expensive else _MIN_POINTS
        affordable = max(_ROUND_WORK / surface.work, self.min_points)
        self.points = int(min(affordable, 2**18))
        each = (20 + size) * (1 if surface.has_gradient else 1 + size)
        self.climbers = int(np.clip(min(affordable / each, 1e5 / size**2), 8, 384))
        blank = np.zeros((0, size)), np.zeros(0), np.zeros((0, size, size)), np.zeros(0, bool)
        self.summits, self.frames = Summits(*blank), blank[2]
        self.log_mass, self.first_seen = np.zeros(0), np.zeros(0, int)

    def _promising(self, points: Array) -> Array:
        """Those to climb from: where uphill leads away from the nearest summit, the highest and
        some at random."""
        heights, slopes = self.surface(points)
        chosen = np.flatnonzero(np.isfinite(heights))
        if len(self.log_mass):
            known = self.summits.position[
                np.argsort(-self.log_mass)[: max(1, 2**24 // len(points))]
            ]
            x, nearest = points[chosen], np.zeros(len(chosen), int)
            if len(known) > 1:
                spread = np.median(abs(x[::64] - known[0]), axis=0) + 1e-300
                own, other = (((y - known[0]) / spread).astype(np.float32) for y in (x, known))
                nearest = (own @ other.T - (other * other).sum(axis=1) / 2).argmax(axis=1)
            homewards = known[nearest] - x
            if slopes is None:
                away = self.surface(x + 0.02 * homewards)[0] < heights[chosen]
            else:
                away = np.einsum("ni,ni->n", slopes[chosen], homewards) < 0
            chosen = chosen[away]
        if len(chosen) <= self.climbers:
            return chosen
        highest = np.argpartition(-heights[chosen], half := self.climbers // 2)
        return chosen[
            np.r_[highest[:half], self.random.choice(highest[half:], half, replace=False)]
        ]

    def _keep(self, chosen: Array) -> None:
        self.summits, self.frames = self.summits.subset(chosen), self.frames[chosen]
        self.log_mass, self.first_seen = self.log_mass[chosen], self.first_seen[chosen]

    def add(self, ends: Summits, turn: int) -> None:
        """Take in the ends of climbs. Those that stopped short on a curved ridge would pass for
        modes of their own, so the ones that matter climb on, from the shape measured there."""
        self._take_in(ends.subset(np.isfinite(ends.height)), turn)
        for _ in range(_MOST_RESUMED):
            least = self.log_mass.max(initial=-np.inf) - negligible(self.surface.size)
            if len(rivals := np.flatnonzero(self.log_mass > least)) < 2:
                return
            units = np.linalg.norm(self.frames[rivals], axis=2)
            shapes, starts = self.frames[rivals] / units[..., None], self.summits.subset(rivals)
            ends = climb(self.surface, starts.position, units, shapes @ shapes.mT)
            rose = ends.height > starts.height + _CLEARLY
            is_artefact = ends.height == -np.inf  # the surface has since rejected it
            if not (rose | is_artefact).any():
                return
            turns = self.first_seen[rivals[rose]]
            self._keep(np.delete(np.arange(len(self.log_mass)), rivals[rose | is_artefact]))
            self._take_in(ends.subset(rose), turns)

    def _take_in(self, ends: Summits, turn: Array) -> None:
        old, surface = len(self.log_mass), self.surface
        both = Summits(*map(np.concatenate, zip(self.summits, ends, strict=True)))
        if len(both.height) == old:
            return
        # A known summit yields only to one that is clearly higher.
        known = np.arange(len(both.height)) < old
        order = np.argsort(-both.height - _CLEARLY * known, kind="stable")
        roots = np.empty_like(order)
        roots[order] = order[same_hill(surface, both.position[order], both.height[order])]
        first_seen = np.r_[self.first_seen, np.full(len(ends.height), turn)]
        np.minimum.at(first_seen, roots, first_seen.copy())
        kept = np.unique(roots)
        new = both.subset(fresh := kept[kept >= old])
        shapes, log_mass = np.full(both.covariance.shape, np.nan), np.full(len(roots), -np.inf)
        shapes[:old], log_mass[:old] = self.frames, self.log_mass
        rough = np.nan_to_num(new.height + np.linalg.slogdet(new.covariance)[1] / 2, nan=-np.inf)
        least = max([*self.log_mass, *rough[new.smooth], -np.inf]) - 3 * negligible(surface.size)
        worth = np.argsort(-rough)[: max(8, np.sum(rough > least))]
        if len(worth):
            own = new.subset(worth)
            shapes[fresh[worth]] = found = frames(surface, own.position, own.height, own.covariance)
            blur = _RESOLVED * surface.precision * abs(own.position)
            usable = np.isfinite(found).all(axis=(1, 2))
            inverse = np.linalg.pinv(
                np.nan_to_num(found / np.linalg.norm(found, axis=2)[..., None])
            )
            usable &= (abs(inverse) * (blur / np.linalg.norm(found, axis=2))[:, None] < 1).all(
                (1, 2)
            )
            mass = own.height + np.linalg.slogdet(found)[1]
            log_mass[fresh[worth]] = np.where(usable & (mass < np.inf), mass, -np.inf)
        for own in fresh[np.isfinite(log_mass[fresh])] if old else ():
            # One that lies within a few steps of a known summit is no news.
            apart = np.linalg.lstsq(shapes[own], (both.position[:old] - both.position[own]).T)[0]
            near = (apart * apart).sum(axis=0) < 16 + 4 * surface.size
            first_seen[own] = first_seen[:old].min(initial=first_seen[own], where=near)
        self.summits, self.frames = both, shapes
        self.log_mass, self.first_seen = log_mass, first_seen
        self._keep(kept[np.argsort(-log_mass[kept], kind="stable")][:_MOST_MODES])

    def look(self, region: Region, count: int, turn: int) -> None:
        if np.isfinite(self.log_mass).any():
            known, weights = np.isfinite(self.log_mass), np.exp(self.log_mass - self.log_mass[0])
            chances = weights[known] ** 0.5
            region = region._replace(
                centres=np.r_[region.centres, self.summits.position[known]],
                chances=np.r_[region.chances / region.chances.sum(), chances / chances.sum()],
                widths=np.r_[region.widths, np.linalg.norm(self.frames[known], axis=2)],
            )
        points, scales = clouds(region, count, self.random)
        chosen = np.sort(self._promising(points))
        self.add(climb(self.surface, points[chosen], scales[chosen]), turn)

    def is_limited_by_rounding(self) -> bool:
        """Whether the heaviest summits include peaks of noise, of which every round finds more."""
        if not self.surface.has_artefacts or not len(self.log_mass):
            return False
        heaviest = self.summits.subset(self.log_mass > self.log_mass[0] + np.log(_NEWS))
        if not len(heaviest.height):
            return False
        errors = self.surface.estimate_rounding_errors(heaviest.position, heaviest.height)
        return bool(np.any(errors > _CLEARLY))

    def share_since(self, turn: int) -> float:
        """Of the mass, in summits that were first seen in this round or later."""
        if not np.isfinite(self.log_mass).any():
            return 0.0
        weights = np.exp(self.log_mass - self.log_mass[0])
        return float(weights[self.first_seen >= turn].sum() / weights.sum())

    def components(self) -> Components | None:
        """Laplace's approximations of those that could matter, and of what surrounds them."""
        size, best = self.surface.size, self.log_mass.max(initial=-np.inf)
        if best == -np.inf:
            return None
        rows = []
        for rank in np.flatnonzero(self.log_mass > best - negligible(size)):
            x, _, _, smooth = self.summits.subset(rank)
            rows.append((x, self.frames[rank], self.log_mass[rank], 0.0, smooth))
        usable, peaks = np.flatnonzero(self.log_mass > -np.inf), len(rows)
        for rank in usable[np.argsort(-self.summits.height[usable])[:8]]:
            x = self.summits.position[rank]
            for shape in surroundings(self.surface, x, self.frames[rank], self.random):
                others = (row for n, row in enumerate(rows) if n != rank or n >= peaks)
                if not any(_alike(*shape, *row[:2]) for row in others):
                    rows.append((*shape, best, 0.0, False))
        return Components(*map(np.array, zip(*rows, strict=True)))


def _alike(mean: Array, frame: Array, other_mean: Array, other_frame: Array) -> bool:
    """Whether the other component is about as wide, and reaches this one's centre."""
    squares = np.linalg.solve(other_frame, np.c_[frame, mean - other_mean]) ** 2 / len(mean)
    return bool(squares[:, :-1].sum() < 10 and squares[:, -1].sum() < 4)


def _weighed(search: _Search, min_modes: int) -> Components | None:
    modes = search.components()
    if modes is None or len(modes.mean) < min_modes:
        return None
    size, laplace = search.surface.size, modes.log_mass
    for _ in range(4):
        min_count = search.min_points // 2
        count = int(np.clip(200 * (size + 10), min_count, max(search.points // 4, min_count)))
        count = max(count * min(len(laplace), 4), 256 * len(laplace))
        modes = weigh(search.surface, modes, count, search.random)
        if not (alive := modes.log_mass > modes.log_mass.max() - negligible(size)).any():
            return None
        # Few effective draws say less of a smooth mode's mass than its curvature does.
        unsure = modes.smooth & (modes.efficiency < USABLE) & (modes.log_mass > -np.inf)
        mass = np.where(unsure, np.maximum(laplace, modes.log_mass), modes.log_mass)
        modes, laplace = (
            modes._replace(log_mass=mass).subset(alive | unsure),
            laplace[alive | unsure],
        )
        if modes.efficiency.min() > 0.5:
            break
    trusted = modes.efficiency >= USABLE
    least = np.where(trusted, _LEAST_WEIGHT, np.exp(-negligible(size)))
    modes = modes.subset((trusted | modes.smooth) & (modes.weights >= least))
    return modes.subset(np.argsort(-modes.log_mass)) if len(modes.mean) else None


def search_modes(
    surface: Surface,
    starts: Array,
    width: Array,
    bounded: Array | None,
    seed: Array,
    min_modes: int = 1,
) -> Findings:
    """Climb from the `starts`, and from far and wide unless `bounded` is None.

    `width` is from `start_widths`. If there are fewer than `min_modes` modes, they are not weighed
    and none is returned.
    """
    search, turn, quiet = _Search(surface, np.random.default_rng(seed)), 0, 0
    _, first = np.unique(starts, axis=0, return_index=True)
    starts = starts[np.sort(first)[:: -(-len(first) // 1024)]]
    units = np.tile(width, (len(starts), 1))
    ends = climb(surface, starts, units)
    ends = ends.subset(np.isfinite(ends.height))
    surface.verify_above(ends.height.max(initial=-np.inf))
    search.add(ends, 0)
    if bounded is not None:
        region = Region(starts, np.ones(len(starts)), units, bounded)
        # The longer it has been finding modes, the longer it must find none before it stops.
        while turn < _MOST_ROUNDS and (turn < 2 or quiet < min(turn - quiet, _QUIET_ROUNDS)):
            if turn >= 2 and search.is_limited_by_rounding():
                break
            turn += 1
            search.look(region, search.points // (1 if turn > 1 else 8), turn)
            quiet = quiet + 1 if search.share_since(turn) < _NEWS else 0
    coverage = 1 - search.share_since(turn + 1 - min(turn // 2, _QUIET_ROUNDS))
    from_start = False
    if len(ends.height) and len(search.log_mass):
        pair = np.stack([search.summits.position[0], ends.position[0]])
        from_start = (
            same_hill(surface, pair, np.r_[search.summits.height[0], ends.height[0]])[1] == 0
        )
    return Findings(_weighed(search, min_modes), coverage, bool(from_start))
