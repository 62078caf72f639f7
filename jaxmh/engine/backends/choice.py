"""Which back end serves which chains, and why."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmh.base.arrays import PyTree, inside_trace, is_traced, on_host
from jaxmh.base.devices import from_each
from jaxmh.base.space import Space
from jaxmh.capture.function import Captured
from jaxmh.engine.backends.backend import Backend, Choice
from jaxmh.engine.backends.fused import Fused, scan_for
from jaxmh.engine.backends.guard import fault_in_replay
from jaxmh.engine.backends.threads import Threads
from jaxmh.engine.backends.xla import Xla
from jaxmh.engine.chains import Chains
from jaxmh.fusion import cuda

_ON_THREADS = Threads(), Choice("threads", "the chains are on one CPU, outside a trace")


def suits_threads(asked: str, device: Any) -> bool:
    return device.platform == "cpu" and asked != "xla" and cuda.card_of(device) is None


def _obstacle(chains: Chains) -> str | None:
    """To one kernel, as far as that shows without generating it."""
    if chains.backend == "xla":
        return 'backend="xla" was asked for'
    if cuda.card_of(chains.device) is None:
        return "the chains are not on an NVIDIA GPU"
    if chains.backend == "auto" and inside_trace():
        return 'inside a trace no replay can guard a kernel, so it takes backend="fused"'
    if chains.kernel.group_size > 1:
        return "the chains look at each other"
    data = [x for x in jax.tree.leaves(chains.target) if not is_traced(x)]
    if not all(getattr(x, "is_fully_replicated", True) for x in data):
        return "the data is split over devices"
    return None


def _fused(xla: Xla, chains: Chains, record: Captured | None) -> tuple[Fused | None, str]:
    card, device, forced = cuda.card_of(chains.device), chains.device, chains.backend == "fused"
    chains = chains.replace(supervisor=None)
    scan = scan_for(Space.of((chains, record)))
    if isinstance(scan, str):
        return None, f"the step cannot be one kernel: {scan}"
    assert card is not None
    load = -(-chains.num_chains // (xla.placement.count if xla.placement else 1)), card.cores
    gain, team = scan.work.gain(*load), scan.work.best_team(*load)
    if gain < 1 and not forced:
        return None, "the step's arithmetic costs more than its launches"
    backend = Fused(xla.placement, True, scan=scan, card=card, team=team)
    if inside_trace():
        return backend, 'backend="fused" was asked for; inside a trace it is not replayed'
    if fault := fault_in_replay(backend, chains, record, device):
        return None, fault
    why = 'backend="fused" was asked for' if forced else "launches would cost more than arithmetic"
    return backend, f"{why}, and a replay agreed with XLA"


def choose_backend(
    chains: Chains,
    record: Captured | None,
    others: PyTree = None,
    as_stepped: Callable[[Backend, Chains], Chains] | None = None,
) -> tuple[Backend, Choice]:
    """For these chains, with the reason.

    Args:
        others: the run's further inputs.
        as_stepped: gives the chains with the form of kernel that steps will take, if not theirs.
    """
    if supervisor := chains.supervisor:
        chains, threads = chains.replace(backend=supervisor.backend), not supervisor.placement
    else:
        threads = not inside_trace() and on_host((chains, record, others))
        threads = threads and suits_threads(chains.backend, chains.device)
    if threads:
        return _ON_THREADS
    xla = Xla.of(chains)
    if reason := _obstacle(chains):
        return xla, Choice("xla", reason)
    fused, reason = _fused(xla, as_stepped(xla, chains) if as_stepped else chains, record)
    everywhere = inside_trace() or from_each(xla.placement, np.bool_(fused is not None)).all()
    if fused is not None and everywhere:
        return fused, Choice("fused", reason)
    return xla, Choice("xla", reason if fused is None else "another process cannot use its kernel")
