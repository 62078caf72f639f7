"""The cores and memory that this process may use. A container may have less than its host."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def _groups(controller: str) -> Iterator[Path]:
    """The folders of Linux's control groups, in both versions, from this process's own upwards."""
    with contextlib.suppress(OSError):
        for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                for group in (Path(name), *Path(name).parents):
                    yield _ROOT / "sys/fs/cgroup" / controllers / group.relative_to("/")


def _words(group: Path, *names: str) -> list[str]:
    return [word for name in names for word in (group / name).read_text().split()]


@functools.cache
def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for group in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # no quota reads "max" or -1
                quota, period = map(int, _words(group, *names))
                cores = min(cores or 1, math.ceil(quota / period)) if quota > 0 else cores
    return cores or 1


def free_memory() -> int:
    import psutil  # slow to load, and most runs are too small to need it

    free = int(psutil.virtual_memory().available)
    for group in _groups("memory"):
        for most, used, prefix in (
            ("max", "current", ""),
            ("limit_in_bytes", "usage_in_bytes", "total_"),
        ):
            with contextlib.suppress(OSError, ValueError):
                limit, usage, *stats = _words(
                    group, f"memory.{most}", f"memory.{used}", "memory.stat"
                )
                # Cached files count as used, but give way.
                cached = (
                    stats[stats.index(f"{prefix}{x}_file") + 1] for x in ("active", "inactive")
                )
                free = min(free, int(limit) - int(usage) + sum(map(int, cached)))
    return max(free, 0)
