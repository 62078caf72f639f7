"""Search again, from where the chains have been.

They try far more points within the known modes than the search did. One that lands on a narrow
mode there is held by it, which is too rare for R-hat to notice.
"""

import jax
import numpy as np

from jaxmh.auto.request import Request
from jaxmh.auto.searching import as_rows, bounded_if_wide, serves, surface_for
from jaxmh.auto.state import Modes, SamplingState
from jaxmh.auto.thresholds import THRESHOLDS
from jaxmh.base.arrays import Array, PyTree, namespace
from jaxmh.base.devices import fetch, pooled
from jaxmh.engine.chains import Chains
from jaxmh.engine.cost import is_expensive
from jaxmh.search.rounds import Findings, search_modes, start_widths
from jaxmh.search.weighing import Components
from jaxmh.tuning.pilot import survey

_MOST_DRAWS = 1024  # of each scout, among which its longest stay is looked for


def _some(draws: PyTree, chains: Array, places: Array) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[chains[:, None], places], draws)


_some_on_devices = jax.jit(lambda *args: pooled(_some, *args))


def _longest_stays(state: SamplingState, request: Request, chains: Array) -> Array:
    """For each of these chains, the row that it drew most often."""
    draws, have = state.result.draws, state.counts.have
    places = np.arange(0, have, -(-have // _MOST_DRAWS))
    draws = fetch((_some if namespace(draws) is np else _some_on_devices)(draws, chains, places))
    sums = sum(x.reshape(*x.shape[:2], -1).sum(axis=2, dtype=float) for x in jax.tree.leaves(draws))
    found = (np.unique(own, return_index=True, return_counts=True) for own in np.asarray(sums))
    longest = [first[counts.argmax()] for _, first, counts in found]
    held = jax.tree.map(lambda leaf: leaf[np.arange(len(chains)), longest], draws)
    transform = request.target.transform
    return as_rows(request, held if transform is None else transform.inverse(held, 1))


def _climbed(state: SamplingState, request: Request, count: int, min_modes: int) -> Findings:
    """The modes above the known ones, and above the `count` chains that accept least.

    A first search that the deadline ended has a coverage of 0, and is made in full here.
    """
    coverage = state.modes.coverage
    if np.isnan(coverage):
        return Findings(None, coverage, False)
    chains, known = state.chains.fetched(), state.modes.mixture
    slowest = np.argsort(fetch(state.result.accept_rate), kind="stable")
    starts = [as_rows(request, chains.subset(slowest[:count]).states.position)]
    if request.record is None and request.statistics is None:
        starts.append(_longest_stays(state, request, slowest[: min(count, THRESHOLDS.scouts)]))
    if coverage == 0:
        starts.append(as_rows(request, request.free))
    rows = np.concatenate([known.fits.margins.centre[..., 0], *starts] if known else starts)
    surface = surface_for(request, chains.supervisor, safe := starts[0][0])
    width, seed = start_widths(surface, safe), np.r_[chains.seed, chains.step]
    if coverage == 0:
        return search_modes(surface, rows, width, bounded_if_wide(request), seed, min_modes)
    return search_modes(surface, rows, width, None, seed, min_modes)._replace(coverage=coverage)


def _are_more(found: Components, known: Modes) -> bool:
    return len(found.mean) > known.count and serves(found)


@np.errstate(all="ignore")
def find_missed_weight(state: SamplingState, request: Request) -> tuple[float, float]:
    """Return the weight of new modes that the chains do not weigh, and the search's coverage."""
    expensive = is_expensive(request.target, state.chains.platform)
    count = THRESHOLDS.expensive_scouts if expensive else THRESHOLDS.scouts
    found, coverage, _ = _climbed(state, request, count, state.modes.count + 1)
    if found is None or not _are_more(found, state.modes):
        return 0.0, coverage
    mixture, mode_count = found.mixture(np.dtype(float)), len(found.mean)

    def assign_modes(chains: Chains) -> Array:
        first_chains = chains.subset(slice(THRESHOLDS.most_sorted))
        return mixture.likeliest(as_rows(request, first_chains.states.position).T)

    chains = state.chains.fetched()
    labels = assign_modes(chains)
    chain_counts = np.bincount(labels, minlength=mode_count)
    fractions = chain_counts / len(labels)
    is_underweighted = found.weights > 4 * fractions

    # A narrow mode at the median of the draws can hold many chains and still pass a rank-normalised
    # R-hat. A run that passes spans 100 autocorrelation times, so these steps span several.
    later_labels = assign_modes(survey(chains, 1, max(state.counts.steps // 20, 1))[0])
    stay_counts = np.bincount(labels[labels == later_labels], minlength=mode_count)
    holds_chains = (fractions <= 0.5) & (stay_counts > chain_counts * (1 + fractions) / 2)
    return float(found.weights[is_underweighted | holds_chains].sum()), coverage


@np.errstate(all="ignore")
def revised_modes(state: SamplingState, request: Request) -> Modes | None:
    """After a failed run: more modes than were known, or one where they were parts of a curved
    ridge. None if the known ones stand."""
    known = state.modes
    found, coverage, _ = _climbed(state, request, THRESHOLDS.most_sorted, 1)
    if found is not None and _are_more(found, known):
        return Modes.of(found, coverage, request.space.dtype)
    if found is not None and len(found.mean) == 1 < known.count and not request.kernel_given:
        return Modes(coverage=coverage)
    return None
