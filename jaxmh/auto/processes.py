"""Keep the processes of one call of `sample` in step, and end them together."""

import collections
import contextlib
import os
import sys
import threading
from collections.abc import Iterator

import jax
import numpy as np

from jaxmh.base.arrays import PyTree
from jaxmh.base.devices import Placement, from_each, processes_of, spans_processes
from jaxmh.base.xla import coordinator
from jaxmh.capture.function import checksum

_GRACE = 15.0  # seconds for a process to meet the same error by itself
_calls: collections.Counter[tuple[int, ...]] = collections.Counter()


def leads(placement: Placement | None) -> bool:
    """Whether this is the one process that prints and writes."""
    return jax.process_index() == processes_of(placement)[0]


def require_agreement(
    placement: Placement | None, trees: dict[str, PyTree], complaint: str
) -> None:
    """Raise unless all processes hold the same numbers. `complaint` takes the names that differ."""
    if spans_processes(placement):
        own_sums = [checksum(jax.tree.leaves(tree)) for tree in trees.values()]
        sums = from_each(placement, np.array(own_sums, np.uint32))
        if names := [name for name, own in zip(trees, sums.T, strict=True) if np.ptp(own)]:
            raise ValueError(complaint.replace("{}", " and ".join(names), 1))


@contextlib.contextmanager
def failing_together(placement: Placement | None) -> Iterator[None]:
    """An error in one process ends the others. They would wait for it in a collective, where
    nothing can be raised."""
    if not spans_processes(placement):
        yield
        return
    members, left, client = processes_of(placement), threading.Event(), coordinator()
    _calls[members] += 1
    board = f"jaxmh/{checksum([np.array(members)])}/{_calls[members]}/"

    def watch() -> None:
        while not left.wait(2):
            if (failures := client.key_value_dir_get(board)) and not left.wait(_GRACE):
                print(failures[0][1], file=sys.stderr, flush=True)
                os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except BaseException as error:
        me = jax.process_index()
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # the coordinator may be what failed
            client.key_value_set(f"{board}{me}", f"jaxmh: process {me} failed with {error!r:.2000}")
        raise
    finally:
        left.set()
