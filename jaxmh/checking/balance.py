"""Test a proposal's correction by detailed balance.

Chains start from exact draws of a reference and take Metropolis steps towards it. If the correction
is right, every path is as likely as its reversal, so whatever changes sign with the direction of
time is a fair coin times a size.
"""

import functools

import numpy as np

from jaxmh.base.arrays import Array
from jaxmh.checking.evidence import Amendment, Round
from jaxmh.checking.prober import Prober
from jaxmh.checking.reference import Reference, Unstructured, UntestableError

_CLOUD_STEPS = (1, 6, 32)
_PATH_STEPS = 12
_LEAST_HITS = 8  # on one value, from different places, to call it an atom


def clouds(prober: Prober, anchors: Array) -> list[Array]:
    """Where chains get to from the anchors: in one draw, then as if the target were flat."""
    x, found = anchors[:, np.arange(prober.count) % anchors.shape[1]], []
    for step in range(1, _CLOUD_STEPS[-1] + 1):
        y, correction = prober.suggest(x)
        threshold = -np.inf if step == 1 else np.log(prober.random.random(prober.count))
        moved = np.where((correction > threshold) & prober.inside(y), y, x)
        if step in _CLOUD_STEPS:
            # Two steps in a row, since a walk on integers may be periodic.
            both = not prober.real.any() or (step > 1 and not prober.real.all())
            found.append(np.c_[x, moved] if both else moved)
        x = moved
    return found


def _atoms(prober: Prober, reference: Reference) -> Array:
    """For each free entry, up to two values that draws from different places hit exactly."""
    x = prober.rounded(reference.draw(prober.random, prober.count))
    y, correction = prober.suggest(x)
    usable = (correction > -30) & (reference.log_density(x) > -np.inf)
    atoms = np.full((2, len(reference.free), 1), np.nan)
    for place, row in enumerate(reference.free):
        values, hits = np.unique(y[row, usable & (y[row] != x[row])], return_counts=True)
        order = np.argsort(-hits)
        common = order[:2][hits[order[:2]] >= _LEAST_HITS]
        atoms[: len(common), place, 0] = values[common]
        rest = hits[order[len(common) :]]
        if rest.sum() > 1.1 * len(rest) + 3 or (len(common) and len(reference.discrete)):
            raise UntestableError("its real values lie on a grid, or depend on a discrete part")
    return atoms


def reference_for(prober: Prober, cloud: Array, by_entry: bool, alone: bool) -> Reference:
    reference = Reference(cloud, prober.spacing, prober.random, by_entry)
    if not (alone or by_entry) and reference.is_a_slice(prober.real):
        raise UntestableError("from one position it keeps to a slice of the space")
    if reference.copula:
        reference.copula.add_atoms(_atoms(prober, reference))
    return reference


_ENTRYWISE = (
    ("higher values", "lower values"),
    ("outlying values", "central values"),
    ("the highest values", "all but the highest values"),
    ("the lowest values", "all but the lowest values"),
    ("the value that draws stick to", "all but the value that draws stick to"),
)


def _marks(reference: Reference, x: Array) -> Array:
    """Shaped (kinds, entries, chains), with the kinds of `_ENTRYWISE`."""
    scores = reference.scores(x)
    return np.stack([scores, abs(scores), scores > 1.3, scores < -1.3, reference.at_atoms(x)])


def paths(prober: Prober, reference: Reference, amend: Amendment | None) -> Round:
    first = x = prober.rounded(reference.draw(prober.random, prober.count))
    start = current = np.where(prober.inside(x), reference.log_density(x), -np.inf)
    group = prober.proposal.traits.group_size
    # One half of an ensemble stands still, so that the other's paths are reversible.
    active = (current > -np.inf) & (np.arange(prober.count) % group < max(group // 2, 1))
    steps, turns, owed, moves = np.zeros_like(x), np.zeros_like(x), np.zeros(prober.count), 0
    for _ in range(_PATH_STEPS):
        y, correction = prober.suggest(x)
        correction = amend(x, y, correction) if amend else correction
        reached = reference.log_density(y)
        accepted = active & (
            np.log(prober.random.random(prober.count)) < reached - current + correction
        )
        accepted &= prober.inside(y) & (y != x).any(axis=0)
        y = np.where(accepted, y, x)
        steps += np.sign(y - x)
        here, there = x - reference.centre, y - reference.centre
        turns[1:] += np.sign(here[:-1] * there[1:] - here[1:] * there[:-1])
        owed += np.where(accepted, np.tanh(correction), 0)
        x, current, moves = y, np.where(accepted, reached, current), moves + accepted.sum()
    entrywise = np.r_[_marks(reference, x) - _marks(reference, first), [steps, turns]]
    entrywise = np.concatenate([entrywise, entrywise.sum(axis=1, keepdims=True)], axis=1)
    overall = [owed, np.where(active, current - start, 0).clip(-20, 20)]
    if len(reference.discrete) and not isinstance(reference.states, Unstructured):
        ends = (reference.states.rank(end[reference.discrete]) for end in (x, first))
        visits = [np.arange(min(reference.states.size, 64))[:, None] == end for end in ends]
        overall += list(visits[0].astype(float) - visits[1])
    statistics = np.r_[entrywise.reshape(-1, prober.count), overall]
    return Round(statistics, int(moves), functools.partial(_in_words, prober.names))


def _in_words(names: list[str], scores: Array) -> str:
    index = abs(scores[: (len(_ENTRYWISE) + 2) * (len(names) + 1)]).argmax()
    kind, entry = divmod(index, len(names) + 1)
    name = names[entry] if entry < len(names) else "all entries" if len(names) > 1 else names[0]
    if abs(scores[index]) < 4.5:
        return "chains that start in equilibrium leave it"
    if kind < len(_ENTRYWISE):
        return f"chains drift towards {_ENTRYWISE[kind][int(scores[index] < 0)]} of {name}"
    return f"chains circulate one way in {name}"
