"""The first stage: search for modes, and start the chains from what was found."""

from typing import Any

import jax
import numpy as np

from jaxmh.auto import settling, sizes
from jaxmh.auto.precision import require_deterministic
from jaxmh.auto.request import Request
from jaxmh.auto.scattering import repeat_chains, scattered, varying_entries
from jaxmh.auto.state import Modes, SamplingState, nothing_yet
from jaxmh.auto.thresholds import THRESHOLDS
from jaxmh.base.arrays import Array, PyTree, chains_last
from jaxmh.base.blocks import pick
from jaxmh.base.space import Space
from jaxmh.checking.report import require_sound
from jaxmh.core.kernel import MH, Kernel
from jaxmh.core.noise import stream_aside
from jaxmh.core.proposal import written_by_user
from jaxmh.engine.chains import Chains, chains_at
from jaxmh.engine.standstill import through_loop
from jaxmh.engine.starts import Evaluator, blank_states
from jaxmh.engine.supervisor import DeadlineExceededError, Supervisor
from jaxmh.proposals.random_walk import RandomWalk
from jaxmh.search.rounds import USABLE, Findings, search_modes, start_widths
from jaxmh.search.surface import Surface
from jaxmh.search.weighing import Components
from jaxmh.tuning.fitting import exact_draws
from jaxmh.tuning.warmup import DENSE_UP_TO, start_compiling


def roams_freely(request: Request) -> bool:
    """Whether the kernel's space is all real vectors. Only then does every mode belong."""
    kernel, space = request.kernel, request.space
    numbers = space.structure.unflatten(range(len(space.shapes)))
    moved = set(jax.tree.leaves([pick(numbers, path) for path in kernel.paths]))
    return len(moved) == len(space.shapes) and all(
        p.traits.flat and not p.traits.own_support and not written_by_user(p)
        for p in kernel.proposals
    )


def may_probe_far(request: Request) -> bool:
    """Whether the density may be evaluated at points that no chain proposes.

    Python code can end the process at such a point, which nothing can catch. So unless the caller
    asks for a search, a `Callback` with starts for every chain is spared them.
    """
    if request.options.search is not None:
        return request.options.search
    return request.spread or not request.target.density.program.calls_python


def as_rows(request: Request, free: PyTree) -> Array:
    return request.space.ravel(chains_last(free)).T.astype(float)


def bounded_if_wide(request: Request) -> Array | None:
    """The coordinates whose natural values stop at both ends, or None to stay near the starts."""
    if not (request.spread or request.options.search):
        return None
    space, transform = request.space, request.target.transform
    if transform is None:
        return np.zeros(space.size, bool)
    far = space.unravel_last(np.repeat([[-30.0], [-15], [15], [30]], space.size, axis=1))
    ends = [
        (abs(x[0] - x[1]) + abs(x[3] - x[2]) < 1e-3 * abs(x[2] - x[1])) & (x.shape == free.shape)
        for x, free in zip(*map(jax.tree.leaves, (transform.forward(far, 1), far)), strict=True)
    ]
    leaves = zip(ends, space.shapes, strict=True)
    return np.concatenate(
        [x.ravel() if x.shape == s else np.zeros(s, bool).ravel() for x, s in leaves]
    )


def resampled(surface: Surface, move: Any, count: int, random: np.random.Generator) -> Array:
    """Rows that follow the target about as well as importance weights can make them."""
    x = exact_draws(move, 8 * count, random).T.astype(surface.dtype)
    log_ratios = surface(x)[0] - move.log_density(x.T.astype(float))
    order = np.argsort(-np.nan_to_num(log_ratios, nan=-np.inf) - random.gumbel(size=len(x)))
    valid = order[np.isfinite(log_ratios[order])]
    return x[random.permutation(np.resize(valid if len(valid) else order, count))]


def _shaped(kernel: Kernel, frame: Array) -> Kernel:
    """A lone move whose first steps suit this frame, or these widths."""
    if kernel.members:
        return kernel
    sds, size = frame if frame.ndim == 1 else np.linalg.norm(frame, axis=1), len(frame)
    factor = None
    if frame.ndim == 2 and size <= DENSE_UP_TO:
        unit = frame / sds[:, None]
        factor = np.linalg.cholesky(unit @ unit.T + 1e-10 * np.eye(size))
    return kernel.with_proposals([kernel.proposals[0].shaped(0.5 * sds / size**0.25, factor)])


def _gradient_misleads(surface: Surface, x: Array) -> bool:
    """Whether in some coordinate it misses most of what holds these draws together, as it does
    for a density that falls in jumps. For a smooth one, Stein's identity makes the pull one."""
    pulls = -(x - x.mean(axis=0)) * surface(x)[1]
    return bool((pulls.mean(axis=0) + 4 * pulls.std(axis=0) / len(x) ** 0.5 < 0.3).any())


def serves(modes: Components | None) -> bool:
    """Whether the components can stand for the target."""
    return modes is not None and modes.weights @ (1 / modes.efficiency.clip(1e-9)) < 1 / USABLE


def count_tuned_chains(request: Request) -> int:
    if not request.spread:
        return request.num_chains
    tuned = sizes.count_tuned(request.num_chains, request.kernel)
    return tuned if request.options.tune else min(tuned, request.num_chains)


def _evaluator(request: Request, supervisor: Any) -> Evaluator | None:
    """By the loop that tuning needs, which begins to compile now if it has not yet."""
    if not (request.spread and request.options.tune):
        return None
    target, kernel, zero = request.target, request.kernel, 0 * request.seed
    count = count_tuned_chains(request)
    states = blank_states(target, kernel, repeat_chains(request.free, count))
    blank = Chains(states, target, kernel, zero, zero, supervisor)
    return through_loop(start_compiling(blank, settling.dense_choice(blank)))


def surface_for(request: Request, supervisor: Any, safe: Array) -> Surface:
    # The loop is slower for many points, and at a wild one a `while` in it might never end.
    program = request.target.density.program
    apart = program.has_while or program.length < THRESHOLDS.long_program
    apart &= request.space.size <= THRESHOLDS.largest_fitted
    evaluator = None if apart else _evaluator(request, supervisor)
    return Surface(request.target, supervisor.placement, safe, evaluator, supervisor)


def _searched(
    request: Request,
    count: int,
    surface: Surface,
    width: Array,
    supervisor: Supervisor,
    evaluator: Evaluator | None,
) -> tuple[Any, ...]:
    """The starts, the kernel, the modes, and each chain's mode if they must be explored apart."""
    space, kernel, given = request.space, request.kernel, as_rows(request, request.free)
    random = np.random.default_rng([*request.seed, 1])
    found = Findings(None, np.nan, False)
    if space.size <= THRESHOLDS.largest_fitted:
        bounded = bounded_if_wide(request)
        found = search_modes(surface, given, width, bounded, request.seed)
    modes, x, labels = found.modes, None if request.spread else given, None
    if modes is not None and serves(modes):
        main = modes.subset([0])
        kernel, several = _shaped(kernel, main.frame[0]), len(modes.mean) > 1
        draws = resampled(surface, main.mixture(space.dtype), count, random)
        x = draws if several or x is None else x
        if surface.has_gradient and not request.kernel_given and _gradient_misleads(surface, draws):
            kernel = _shaped(MH(RandomWalk()).bind(space)[0], main.frame[0])
    else:
        extreme = (abs(np.log10(width)) > THRESHOLDS.ordinary_decades) & (given[0] != 0)
        units = np.where(extreme, width, 1)
        kernel = _shaped(kernel, units) if extreme.any() else kernel
        if x is None:
            free = scattered(
                request, count, supervisor, evaluator, units if extreme.any() else None
            )
            x = as_rows(request, free)
        if modes is not None and (
            len(modes.mean) > 1 or not (found.from_start or not request.spread)
        ):
            # Chains must show what these are worth. One share of them stays as it is.
            modes = modes.subset(slice(THRESHOLDS.most_explored))
            labels = np.arange(count) % (len(modes.mean) + (len(modes.mean) == 1))
            for k in range(len(modes.mean)):
                own = modes.subset([k]).mixture(space.dtype)
                x[labels == k] = resampled(surface, own, int(np.sum(labels == k)), random)
        modes = None
    return space.unravel_last(x), kernel, Modes.of(modes, found.coverage, space.dtype), labels


def _search_until_deadline(
    request: Request, count: int, supervisor: Supervisor, evaluator: Evaluator | None
) -> tuple[Any, ...]:
    """As `_searched`. If time runs out, the chains start at the best point that was seen."""
    first_start = as_rows(request, request.free)[0]
    surface = surface_for(request, supervisor, first_start)
    width = None
    try:
        width = start_widths(surface, first_start)
        return _searched(request, count, surface, width, supervisor, evaluator)
    except DeadlineExceededError:
        free = request.free
        if request.spread:
            free = request.space.unravel_last(np.tile(surface.best_point, (count, 1)))
        is_searchable = request.space.size <= THRESHOLDS.largest_fitted
        kernel = request.kernel if width is None else _shaped(request.kernel, width)
        return free, kernel, Modes(coverage=0.0 if is_searchable else np.nan), None


def _scale_to_starts(request: Request) -> Kernel:
    """Return the default kernel, with first steps no longer than the starts are apart."""
    sds = as_rows(request, request.free).std(axis=0)
    if request.kernel_given or not sds.all():
        return request.kernel
    default_scale = vars(request.kernel.proposals[0])["scale"]
    return _shaped(request.kernel, np.minimum(sds, default_scale))


def _preconditioned(request: Request, kernel: Kernel) -> Kernel:
    def of_move(proposal: Any, path: Any) -> Any:
        space = Space.of(pick(request.space.example(), path))
        stream = stream_aside(request.seed, np.ones(2, np.uint32), max(1024, 8 * space.size))
        return proposal.preconditioned(stream, space)

    return kernel.with_proposals(map(of_move, kernel.proposals, kernel.paths))


def search(request: Request, supervisor: Supervisor) -> SamplingState:
    """The chains to tune on, which may be fewer or more than those that will draw."""
    free, kernel, target, options = request.free, request.kernel, request.target, request.options
    count, modes, labels = count_tuned_chains(request), Modes(), None
    evaluator = _evaluator(request, supervisor)
    require_deterministic(target, kernel, repeat_chains(free, count if request.spread else 1))
    if options.tune and may_probe_far(request) and not target.form.noisy and roams_freely(request):
        with np.errstate(all="ignore"):
            outcome = _search_until_deadline(request, count, supervisor, evaluator)
        free, kernel, modes, labels = outcome
    elif request.spread:
        free = scattered(request, count, supervisor, evaluator)
    elif target.density.program.calls_python:
        kernel = _scale_to_starts(request)
    evaluator = evaluator if kernel.caches_gradient else None
    chains = chains_at(request.seed, target, free, kernel, evaluator)
    chains = chains.replace(supervisor=supervisor).fetched()
    if options.check:
        require_sound(request.seed, kernel, target, request.free, settled=False)
    if options.tune and kernel.copies == 1:
        kernel = _preconditioned(request, kernel)
        chains = chains.replace(kernel=kernel)
    if not request.kernel_given and chains.states.gradient is not None:
        slopes = as_rows(request, chains.states.gradient)
        if (
            count > 1
            and not slopes.any(axis=0).all()
            and np.ptp(as_rows(request, free), axis=0).all()
        ):
            kernel = MH(RandomWalk(vars(kernel.proposals[0])["scale"])).bind(request.space)[0]
            chains = chains.replace(kernel=kernel, states=chains.states.replace(gradient=None))
    spread_out = varying_entries(chains.positions)
    return SamplingState("tune", nothing_yet(chains), kernel, spread_out, modes, labels)
