"""A folder of saved states and draws, and `load`, which reads it without the model.

The folder holds the last two `state-N`, and `draws-ATTEMPT-FIRST-LAST` that are each written once.
Draws that are split over devices have one of those for each shard, with its first chain appended.
"""

import itertools
import os
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxmh.base.arrays import Array, PyTree
from jaxmh.base.space import Space
from jaxmh.diagnostics.problems import Problem
from jaxmh.diagnostics.running import Statistics
from jaxmh.engine.backends.pool import empty_like
from jaxmh.storage import encoding
from jaxmh.storage.encoding import Named, named
from jaxmh.storage.migration import migrated
from jaxmh.storage.store import FORMAT, DamagedError, Store

# From the number of chains and the bytes of their draws, the chains that this process keeps.
Kept = Callable[[int, int], list[slice]]

_PIECE = 2**27  # bytes of draws in one file; writing and checking it takes several copies
_SECONDS = 60.0
_WORK_PER_WRITE = 30  # by default, sampling runs this many times as long as the last write took


def _finished(store: Store, stem: str) -> list[str]:
    return [name for name in store.names() if name.startswith(stem) and "." not in name]


def _file(name: str) -> str:
    """The name that the shards of some draws share."""
    return "-".join(name.split("-")[:4])


def _stem(counts: dict[str, Any]) -> str:
    return f"draws-{counts['attempt']:03}-"


def _have(counts: dict[str, Any]) -> int:
    return counts["steps"] // counts["thin"]


def _num_chains(arrays: Named) -> int:
    return len(arrays["states.log_density"])


class Snapshot(NamedTuple):
    """A state, with the `readable` first draws, which lie in `files` and their shards.

    `draws` is their leaves, and then their transitions: NaN where none were saved.
    """

    name: str
    arrays: Named
    facts: dict[str, Any]
    format: int = FORMAT
    draws: PyTree = None
    readable: int = 0
    files: tuple[str, ...] = ()
    damage: str = ""

    @property
    def counts(self) -> Any:
        """Of the draws, or None during warm-up."""
        return self.facts["counts"]

    @property
    def num_chains(self) -> int:
        return _num_chains(self.arrays)

    def statistics(self, space: Space) -> Statistics | None:
        if "statistics.origin" not in self.arrays:
            return None
        return encoding.statistics_from(
            self.arrays, space, self.num_chains, self.counts["superchains"]
        )


def _all_chains(num_chains: int, size: int) -> list[slice]:
    return [slice(0, num_chains)]


def _fill(leaves: list[Array], shard: list[Array], first: int, rows: list[slice]) -> None:
    """Copy those of the `rows` that a shard has, which begins at the chain `first`."""
    for own in rows:
        low, high = max(own.start, first), min(own.stop, first + len(shard[0]))
        for leaf, part in zip(leaves, shard, strict=True) if low < high else ():
            leaf[low:high] = part[low - first : high - first]


def _read(store: Store, name: str, kept: Kept) -> Snapshot:
    format, *contents = store.read(name)
    snapshot = Snapshot(name, *migrated(format, *contents), format)
    if (facts := snapshot.facts)["counts"] is None or facts["settings"]["statistics"]:
        return snapshot
    space, have = encoding.space_from(facts["settings"]["record"]), _have(snapshot.counts)
    shape, files, done = (snapshot.num_chains, have), [], 0
    leaves = [*empty_like(space, shape), np.empty((*shape, 3), np.float32)]
    damage = f"some of the {_stem(snapshot.counts)}* in {store.folder} are missing"
    rows = kept(snapshot.num_chains, sum(leaf.nbytes for leaf in leaves))
    for file, shards in itertools.groupby(_finished(store, _stem(snapshot.counts)), _file):
        (first, last), chains = map(int, file.split("-")[2:]), 0
        if first != done or last > have:
            continue
        try:
            # Every process checks every shard, so that all settle on the same state.
            for shard in shards:
                parts, start = list(store.read(shard)[1].values()), int(shard[len(file) + 1 :] or 0)
                parts += [np.full((len(parts[0]), 1, 1), np.nan)] * (len(parts) < len(leaves))
                _fill([leaf[:, first:last] for leaf in leaves], parts, start, rows)
                chains += len(parts[0])
        except DamagedError as error:
            damage = str(error)
        if chains != snapshot.num_chains:
            break
        files.append(file)
        done = last
    return snapshot._replace(
        draws=leaves, readable=done, files=tuple(files), damage=damage * (done < have)
    )


def _newest(store: Store, whole: bool, kept: Kept = _all_chains) -> Snapshot | None:
    """The last state that can be read, with all of its draws if it must be `whole`."""
    damage = []
    for name in reversed(_finished(store, "state")):
        try:
            snapshot = _read(store, name, kept)
        except DamagedError as error:
            damage.append(str(error))
            continue
        damage += [snapshot.damage] * bool(snapshot.damage)
        if not (whole and snapshot.damage):
            if damage:
                warnings.warn(f"{damage[0]}, so what came before it is used.", stacklevel=2)
            return snapshot
    if damage:
        raise DamagedError(
            f"Cannot use this checkpoint: {damage[0]}. Nothing was changed. If only draws are "
            "damaged, jaxmh.load reads those before them. To start anew, choose another folder."
        )
    return None


class Checkpoint:
    """The folder of one call of `sample`. Of several processes, one `leads`, and `meet` waits for
    them all."""

    def __init__(
        self, folder: Any, every: float | None, leads: bool, meet: Callable[[], object]
    ) -> None:
        self._store, self._every, self._leads, self._meet = Store(folder), every, leads, meet
        self.folder, self.lock = self._store.folder, self._store.lock
        self._next = time.monotonic() + (_SECONDS if every is None else every)
        self._last: Snapshot | None = None
        self._older: set[str] = set()  # files that only the state before the last needs
        self._number, self._tidy = 0, False

    def open(self, kept: Kept) -> Snapshot | None:
        """The draws of the chains that are not kept are left blank, and take no memory."""
        if (saved := _newest(self._store, True, kept)) is not None:
            self._last, self._number = saved._replace(arrays={}, draws=None), int(saved.name[6:])
        return saved

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next

    def _needed(self) -> set[str]:
        return {self._last.name, *self._last.files} if self._last else set()

    def _remove(self, unwanted: Callable[[str], bool]) -> None:
        for name in self._store.names() if self._leads else ():
            if unwanted(_file(name)) or "." in name:
                self._store.remove(name)

    def save(
        self, arrays: Named, facts: dict[str, Any], shards: Callable[[int, int], dict[int, PyTree]]
    ) -> None:
        """`shards(first, last)` gives the draws that this process is to write, by their first
        chains. Only new ones are asked for. The state follows them, and completes the save."""
        began, counts, last, store = time.monotonic(), facts["counts"], self._last, self._store
        if not self._tidy:  # after a write that was cut short, or found damaged
            self._remove(lambda name: name not in self._needed())
            self._meet()
        self._tidy, self._number = False, self._number + 1
        have = _have(counts) if counts and not facts["settings"]["statistics"] else 0
        same = have and last and last.counts and last.counts["attempt"] == counts["attempt"]
        first, files = (last.readable, last.files) if last and same else (0, ())
        name, before = f"state-{self._number:09}", self._needed()
        each = encoding.space_from(facts["settings"]["record"]).nbytes * _num_chains(arrays)
        for low, high in itertools.pairwise([*range(first, have, max(_PIECE // each, 1)), have]):
            files = (*files, f"{_stem(counts)}{low:012}-{high:012}")
            for chain, draws in shards(low, high).items():
                store.write(files[-1] + f"-{chain:09}" * bool(chain), named("draws", draws), {})
        self._meet()
        if self._leads:
            store.write(name, arrays, facts)
        self._last = Snapshot(name, {}, facts, readable=have, files=files)
        self._remove((self._older - before).__contains__)
        self._meet()  # no process goes on, or exits, before the save counts
        self._older, self._tidy, ended = before - self._needed(), True, time.monotonic()
        pause = max(_SECONDS, _WORK_PER_WRITE * (ended - began))
        self._next = ended + (pause if self._every is None else self._every)


class Saved(NamedTuple):
    """What `load` found."""

    draws: PyTree = None
    statistics: Statistics | None = None
    accept_rate: Array = None
    thin: int | None = None
    problems: list[Problem] | None = None


def load(folder: str | os.PathLike[str]) -> Saved:
    """Read a checkpoint of `sample`, finished or not, without its model.

    The result has `draws`, `statistics`, `accept_rate`, `thin` and `problems`, as `Samples` does
    but in NumPy. All are None during warm-up, and `problems` is until the run has finished.
    Containers of your own, such as a `NamedTuple`, come back as dicts.
    """
    saved = _newest(Store(folder), whole=False)
    if saved is None:
        raise FileNotFoundError(f"There is no jaxmh checkpoint in {folder}.")
    if saved.counts is None:
        return Saved()
    space = encoding.space_from(saved.facts["settings"]["record"])
    draws = saved.draws and space.structure.unflatten(
        x[:, : saved.readable] for x in saved.draws[:-1]
    )
    problems = None if saved.damage else saved.counts["problems"]
    problems = problems and [Problem(*fields) for fields in problems]
    rate = saved.arrays.get("result.accept_rate")
    return Saved(draws, saved.statistics(space), rate, saved.counts["thin"], problems)
