"""`sample`: start, tune, run and check in one call."""

import contextlib
import os
import time
import warnings
from typing import Any

import jax

from jaxmh.auto import devices as hardware
from jaxmh.auto import identity, sizes
from jaxmh.auto.monitor import Monitor
from jaxmh.auto.processes import failing_together, leads, require_agreement
from jaxmh.auto.progress import Progress
from jaxmh.auto.request import Options, Request, is_number
from jaxmh.auto.result import FoundModes, Samples
from jaxmh.auto.saving import saving
from jaxmh.auto.stages import run_stages
from jaxmh.base.arguments import parse_optional_flag
from jaxmh.base.arrays import PyTree, inside_trace
from jaxmh.base.devices import Placement, fetch, spans_processes
from jaxmh.base.inputs import as_arrays
from jaxmh.base.space import Space
from jaxmh.base.xla import without_debugging
from jaxmh.capture.function import with_origins
from jaxmh.core.constraint import Constraints, unconstrain
from jaxmh.core.density import LogDensity, as_density
from jaxmh.core.kernel import MH, Kernel, as_kernel
from jaxmh.core.noise import seed_from
from jaxmh.core.proposal import Proposal
from jaxmh.core.target import Target
from jaxmh.diagnostics.problems import ConvergenceWarning, Problem, advice, verdict
from jaxmh.diagnostics.running import Statistics, as_statistics
from jaxmh.engine.binding import Record, bind, capture_record
from jaxmh.engine.chains import as_backend, as_positions, placed
from jaxmh.engine.memory import require_room
from jaxmh.proposals.hamiltonian import HMC
from jaxmh.proposals.random_walk import RandomWalk


def _require_real(space: Space) -> None:
    if any(dtype.kind != "f" for dtype in space.dtypes):
        raise TypeError(
            f"The start {space} holds integers, and there is no kernel to say what they mean. For "
            "a continuous target, write the start as floats: 0.0 for 0. For a discrete one, give "
            "a kernel: SingleSite(3) for labels 0..2, IntegerWalk() for counts, Swap() for a "
            'permutation, GraphWalk(edges), or Cycle(Block("k", SingleSite(2)), Block("x", HMC())) '
            "for a mix."
        )


def _bound(
    log_density: LogDensity, transform: Constraints | None, kernel: Any, space: Space
) -> tuple[Target, Kernel]:
    """The default is HMC if the density can be differentiated, else a random walk."""
    if kernel is not None:
        return bind(log_density, transform, as_kernel(kernel), space)
    _require_real(space)
    if not as_density(log_density).noisy:
        # If the density itself is at fault, the same error comes again below.
        with contextlib.suppress(TypeError, ValueError, NotImplementedError):
            return bind(log_density, transform, MH(HMC(num_steps=2)), space)
    return bind(log_density, transform, MH(RandomWalk(0.1)), space)


def _require_workable(request: Request, placement: Placement | None) -> None:
    recorded, asked, count = request.recorded, request.options.num_chains, request.num_chains
    if asked not in (None, count):
        raise ValueError(f"positions holds {count} starts, but num_chains is {asked}.")
    if not recorded.size:
        raise ValueError("record keeps nothing, so sample would have nothing to check or return.")
    if request.statistics is None:
        draws = request.options.first_draws
        require_room(recorded, count, draws, lambda: hardware.room_for_results(request, placement))
    elif request.statistics.space is not None:
        raise ValueError("sample takes new Statistics. To add to earlier ones, use jaxmh.run.")
    else:
        request.statistics.bind(recorded, 1)
    request.options.require_limited_counts()  # last, since a lack of memory has more remedies


@without_debugging
def sample(
    key: Any,
    log_density: LogDensity,
    position: PyTree = None,
    kernel: Kernel | Proposal | None = None,
    *,
    positions: PyTree = None,
    num_chains: int | None = None,
    num_draws: int | None = None,
    num_warmup: int | None = None,
    thin: int | None = None,
    tune: bool = True,
    search: bool | None = None,
    constraints: PyTree = None,
    min_ess: float | None = None,
    max_steps: int | None = None,
    max_seconds: float | None = None,
    check: bool = True,
    record: Record | None = None,
    statistics: Statistics | bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: float | None = None,
    devices: Any = None,
    backend: str = "auto",
    progress: bool | None = None,
) -> Samples:
    """Draw from a target, and warn with `ConvergenceWarning` if the draws cannot be trusted.

    On Ctrl-C it returns the draws that are finished, with that warning.

    Args:
        position: one position, around which the starts are spread.
        kernel: by default chosen by a pilot run, for real positions.
        positions: instead of `position`, one start for each chain, used as given.
        num_chains: by default 64 to 512 on a CPU, by cost, and 4096 on accelerators.
        num_draws: for each chain. By default 1000, or 400 if steps are costly or `min_ess` is set.
        num_warmup: by default as many steps as the chains need to settle.
        thin: steps between draws. By default 1, or for moves that change a few entries one sweep
            over all of them.
        tune: if false, the kernel stays as it is and warm-up only moves the chains.
        search: look for modes before tuning. By default it goes far and wide, but with `positions`
            only uphill from them; `True` goes wide from those too.
        constraints: as in `start`.
        min_ess: keep drawing until every parameter has this effective sample size.
        max_steps: the budget for each chain after warm-up, by default 8 times the first run, and
            up to 1000 times where steps are cheap. A run that fails its checks is repeated with
            more thinning within it.
        max_seconds: return after about this long with the draws that there are, and their verdict.
            Compilation cannot be cut short. If the limit is reached, the draws depend on the clock.
        check: test the proposals, Gibbs draws and local changes that you wrote, before and after
            warm-up, and raise `ValueError` if one clearly fails. See `check_proposal`.
        record: as in `run`. The checks are of what is recorded.
        statistics: as in `run`.
        checkpoint: a folder to save in. The same call carries on from it, or extends it if it
            asks for more. SIGTERM saves and exits.
        checkpoint_every: seconds between saves; by default 60, or more if saves are slow.
        devices: those to split the chains over. By default the ones that `positions` is sharded
            over, or else every accelerator of every process.
        backend: as in `start`.
        progress: whether to show a bar once the work takes two seconds. By default there is one in
            a terminal or a notebook, and elsewhere a line now and then.
    """
    began = time.monotonic()
    if inside_trace():
        raise TypeError("sample decides on the host. Under jit or vmap, use start, warmup and run.")
    if (position is None) == (positions is None):
        raise TypeError("Give either one position, or positions= with one start for each chain.")
    kernel = as_density(log_density).default_kernel() if kernel is None else kernel
    if kernel is None and not tune:
        raise ValueError("tune=False keeps a given kernel as it is, but no kernel was given.")
    if checkpoint_every is not None and (checkpoint is None or not is_number(checkpoint_every, 0)):
        raise ValueError("checkpoint_every is a number of seconds, and needs checkpoint=folder.")
    progress = parse_optional_flag(progress, "progress")
    options = Options(
        num_chains,
        num_draws,
        num_warmup,
        thin,
        tune,
        min_ess,
        max_steps,
        check,
        search,
        max_seconds,
        as_backend(backend),
    )
    seed, kept = fetch(seed_from(key)), as_statistics(statistics)
    if positions is None:
        natural = jax.tree.map(lambda leaf: leaf[None], fetch(as_arrays(position, "position")))
    else:
        natural = fetch(as_positions(positions))

    with jax.set_mesh(None), contextlib.ExitStack() as stack:
        transform, free = unconstrain(constraints, natural)
        space = Space.of(free, slice(1, None))
        own_target, first = _bound(log_density, fetch(transform), kernel, space)
        placement = hardware.choose_placement(devices, positions, own_target, backend)
        stack.enter_context(failing_together(placement))
        target = placement.shared(own_target) if placement else placed(own_target, None)
        target, platform = target.replace(transform=fetch(transform)), "cpu"
        count = len(jax.tree.leaves(free)[0])
        if positions is None:
            platform = placement.platform if placement else platform
            count = options.num_chains or sizes.default_chains(target, first, platform)
        request = Request(
            seed=seed,
            target=target,
            free=target.form.space.cast(fetch(free)),
            spread=positions is None,
            sharded=Placement.of(positions) is not None,
            num_chains=count,
            kernel=with_origins(fetch(first), first),
            kernel_given=kernel is not None,
            record=capture_record(record, own_target),
            statistics=kept,
            options=options,
        )
        if spans_processes(placement):
            shared = identity.to_agree_on(request, own_target, checkpoint is not None)
            require_agreement(placement, shared, "Every process must give sample the same {}.")
        _require_workable(request, placement)
        with (
            saving(checkpoint, checkpoint_every, request, placement) as saver,
            contextlib.closing(Progress(leads(placement) and progress, options.max_seconds)) as bar,
        ):
            monitor = Monitor(request, placement, bar, saver, began)
            has_verified_starts = monitor.verify_starts()
            state = run_stages(request, monitor)
        if not has_verified_starts:
            state = state.counting(problems=[*state.counts.problems, Problem.of("other starts")])
        counts, starts = state.counts, position if positions is None else positions
        target = placed(own_target if placement else target, None)
        chains = state.chains.replace(target=target, supervisor=None, backend=backend)
        result = state.so_far(request).replace(chains=chains)
        result = hardware.delivered(result, placement, starts)
    if problems := tuple(counts.problems):
        warnings.warn(f"{verdict(problems)} {advice(problems)}", ConvergenceWarning, stacklevel=3)
    samples = Samples(
        **vars(result),
        problems=problems,
        method=chains.kernel.describe(),
        superchains=counts.superchains,
        untested=tuple(state.untested),
        modes=FoundModes.of(state.modes, chains),
    )
    # Reading arrays that span processes takes them all, and later only one may ask.
    whole = result.accept_rate.is_fully_addressable
    return samples if whole else samples.replace(report=samples.described())
