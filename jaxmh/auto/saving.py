"""The state of `sample` as a checkpoint holds it, and back."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxmh.auto import identity
from jaxmh.auto.devices import divides, room_on_devices
from jaxmh.auto.preemption import Notice, PreemptedError, deferred_sigterm
from jaxmh.auto.processes import leads, require_agreement
from jaxmh.auto.request import Request
from jaxmh.auto.resuming import covers_starts
from jaxmh.auto.settings import collect_parameters
from jaxmh.auto.state import Counts, Modes, SamplingState, nothing_yet
from jaxmh.base.arrays import PyTree, namespace
from jaxmh.base.devices import Placement, fetch, from_each
from jaxmh.checking.report import require_sound
from jaxmh.diagnostics.problems import Problem
from jaxmh.engine.chains import Chains
from jaxmh.engine.loop import note_form
from jaxmh.engine.starts import blank_states
from jaxmh.engine.supervisor import LoopState, Supervisor
from jaxmh.storage import names
from jaxmh.storage.checkpoint import Checkpoint, Snapshot
from jaxmh.storage.encoding import filled, named
from jaxmh.tuning.pilot import Pilot

_NOTE_FIELDS = ("unjoined_modes", "refined", "untested", "is_warmup_cut")


def _restored(saved: Snapshot, request: Request, supervisor: Supervisor) -> SamplingState:
    arrays, facts, counts = saved.arrays, saved.facts, saved.counts
    kernel, fallback = (
        filled(name, names.blank_kernel(kind, request.given_kernel), arrays)
        for name, kind in zip(("kernel", "fallback"), facts["kernels"], strict=True)
    )
    positions = filled("states.position", request.space.example(), arrays)
    states = filled("states", blank_states(request.target, kernel, positions), arrays)
    result = filled("result", nothing_yet(None), arrays).replace(
        chains=Chains(states, request.target, kernel, request.seed, arrays["step"], supervisor),
        draws=saved.draws and request.recorded.structure.unflatten(saved.draws[:-1]),
        transitions=saved.draws[-1] if saved.draws and note_form(kernel) else None,
    )
    if counts is not None:
        problems = counts["problems"] and [Problem(*fields) for fields in counts["problems"]]
        counts = Counts(**counts | {"problems": problems})
        blank = request.blank_statistics(counts.superchains)
        result = result.replace(statistics=saved.statistics(request.recorded) or blank)
    pilots = filled("pilots", (Pilot(0, 0, 0, 0),) * facts["pilots"], arrays)
    pilots = tuple(
        x._replace(gap=int(x.gap), divergence_rate=float(x.divergence_rate)) for x in pilots
    )
    mixture = names.BLANK_MIXTURE if "modes.weights" in arrays else None
    modes = filled("modes", Modes(mixture, None, None), arrays)
    modes = modes._replace(coverage=float(arrays.get("modes.coverage", "nan")))
    parts = result, fallback, arrays["spread_out"], modes, arrays.get("labels"), pilots
    return SamplingState(facts["stage"], *parts, counts=counts, **facts["notes"])


def _check_user_code(state: SamplingState, request: Request) -> SamplingState:
    """Run the checks that the saved run may have skipped with `check=False`."""
    chains = state.chains
    is_tuned = state.counts is not None
    untested = require_sound(
        request.seed, chains.kernel, chains.target, chains.states.position, settled=is_tuned
    )
    return state._replace(untested=untested) if is_tuned else state


class Saver:
    """All processes call it together, since arrays may span them. Each writes its own draws."""

    def __init__(
        self, checkpoint: Checkpoint, notice: Notice, request: Request, on: Placement | None
    ):
        self._checkpoint, self._notice = checkpoint, notice
        self._request, self._placement = request, on
        self._identity = identity.of(request, on)
        self._far = identity.far_probes(request, on)
        self._parameters = collect_parameters(request)
        self._saved_format: int | None = None
        self._has_same_starts: bool | None = True

    def open(self, supervisor: Supervisor) -> tuple[SamplingState | None, list[LoopState]]:
        """What there is to resume. Nothing is changed until the first save."""
        on, group_size = self._placement, self._request.kernel.group_size
        room = room_on_devices(on, self._request.num_chains, group_size) if on else 0

        def stay_split(num_chains: int, size: int) -> bool:
            return size <= room and divides(on, num_chains, group_size)

        def kept(count: int, size: int) -> list[slice]:
            return on.own_rows(count) if on and stay_split(count, size) else [slice(0, count)]

        saved, folder = self._checkpoint.open(kept), self._checkpoint.folder
        seen = {str(folder): int(saved.name[6:]) if saved else 0}
        complaint = "The processes do not see the same {}. Use a shared disk."
        require_agreement(self._placement, seen, complaint)
        if saved is None:
            return None, []
        if changed := identity.differences(self._request, self._identity, saved, self._placement):
            raise ValueError(
                f"{folder} holds a run with another {' and '.join(changed)}, and is left as it is. "
                "Call sample as that run did, or choose another folder."
            )
        if saved.facts["stage"] is None:
            return None, []
        if on and saved.draws and stay_split(saved.num_chains, sum(x.nbytes for x in saved.draws)):
            saved = saved._replace(draws=on.split(saved.draws))
        journal = [
            LoopState(outline, done, filled(f"journal[{n}]", [0] * len(outline[-1]), saved.arrays))
            for n, (outline, done) in enumerate(saved.facts["journal"])
        ]
        state = _restored(saved, self._request, supervisor)
        self._saved_format = saved.format
        self._has_same_starts = identity.has_same_starts(self._request, self._identity, saved)
        if self._request.options.check and not saved.facts.get("checked"):
            state = _check_user_code(state, self._request)
        return state, journal

    def require_covered_starts(self, state: SamplingState, supervisor: Supervisor) -> None:
        """Raise `ValueError` if this call's starts lead to mass that the opened `state` lacks."""
        request, has_same_starts = self._request, self._has_same_starts
        if has_same_starts:
            return
        if self._saved_format == 1:  # that release had no search, so none may contradict it
            options = dataclasses.replace(request.options, search=False)
            request = dataclasses.replace(request, options=options)
        if covers_starts(state, request, supervisor, require_proof=has_same_starts is False):
            return
        argument = "position" if request.spread else "positions"
        raise ValueError(
            f"{self._checkpoint.folder} holds a run with another {argument}, and is left as it is. "
            f"With this call's {argument}= and search={self._request.options.search}, chains reach "
            "a region that the saved chains do not visit. Use the saved run's starts, with a fixed "
            "seed if they are random, or choose another directory."
        )

    def save_if_due(self, state: SamplingState, journal: list[LoopState]) -> None:
        flags = np.array([self._checkpoint.due, self._notice.given])
        due, preempted = from_each(self._placement, flags).any(axis=0)
        if due or preempted:
            self.save(state, journal)
        if preempted:
            self._notice.given = True
            raise PreemptedError

    def save(self, state: SamplingState, journal: list[LoopState]) -> None:
        result, chains, counts = state.result, state.chains.fetched(), state.counts
        parts = {
            "journal": [loop.leaves for loop in journal],
            "states": chains.states,
            "step": chains.step,
            "kernel": chains.kernel,
            "fallback": state.fallback,
            "spread_out": state.spread_out,
            "pilots": state.pilots,
            "modes": state.modes,
            "labels": state.labels,
            "statistics": result.statistics,
            "result": result.keeping((None, None)).replace(chains=None, statistics=None),
        }
        positions = chains.states.position
        arrays = identity.probes(self._request, positions)
        arrays |= self._far or identity.probe_around_chains(
            self._request, self._placement, positions
        )
        arrays |= self._parameters
        for name, part in parts.items():
            arrays |= named(name, part)
        problems = counts and counts.problems and [x.__getnewargs__() for x in counts.problems]
        given, kernels = self._request.given_kernel, (chains.kernel, state.fallback)
        facts = self._identity | {
            "stage": state.stage,
            "journal": [[loop.outline, loop.done] for loop in journal],
            "kernels": [names.kind_of(kernel, given) for kernel in kernels],
            "pilots": len(state.pilots),
            "notes": {x: getattr(state, x) for x in _NOTE_FIELDS},
            "counts": counts and counts._asdict() | {"problems": problems},
        }

        def shards(first: int, last: int) -> dict[int, PyTree]:
            draws, on = state.kept(first, last), self._placement
            split = divides(on, chains.num_chains, chains.kernel.group_size)
            if on and split and namespace(draws) is not np:
                return on.own_shards(draws)
            whole = fetch(draws)
            return {0: whole} if leads(on) else {}

        self._checkpoint.save(arrays, facts, shards)


@contextlib.contextmanager
def saving(
    folder: Any, every: float | None, request: Request, on: Placement | None
) -> Iterator[Saver | None]:
    """Hold the folder against other writers, and SIGTERM until the next save."""
    if folder is None:
        yield None
        return
    checkpoint = Checkpoint(folder, every, leads(on), lambda: from_each(on, True))
    with deferred_sigterm() as notice, contextlib.ExitStack() as stack:
        if lock := leads(on) and checkpoint.lock():
            stack.callback(lock.release)
        if not from_each(on, bool(lock)).any():
            raise BlockingIOError(
                f"Another job is writing to {checkpoint.folder}. Wait for it, or choose another "
                "folder. jaxmh.load reads what it has saved."
            )
        yield Saver(checkpoint, notice, request, on)
