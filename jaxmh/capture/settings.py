"""The JAX options that an equation was traced under, and that decide what it computes."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

_64_BIT_DTYPES = frozenset(map(np.dtype, ["int64", "uint64", "float64", "complex128"]))


class Settings(NamedTuple):
    """The values of the options of the same names in `jax`.

    An equation's context also holds its mesh and compiler hints. They do not affect its value, and
    a program is replayed on other meshes, so they are left out.

    Attributes:
        enable_x64: True for an equation with a 64-bit type, and else None, since either will do.
    """

    threefry_partitionable: bool
    allow_f16_reductions: bool
    enable_x64: bool | None = None


@functools.lru_cache(maxsize=64)
def get_settings(equation_context: Any) -> Settings:
    """Return the settings in an equation's `ctx`."""
    with equation_context.manager:
        return Settings(jax.threefry_partitionable.value, jax.allow_f16_reductions.value)


def requires_x64(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype in _64_BIT_DTYPES


@contextlib.contextmanager
def apply_settings(settings: Settings | None) -> Iterator[None]:
    """Trace or evaluate under `settings`. None keeps the current ones."""
    with contextlib.ExitStack() as stack:
        for name, value in settings._asdict().items() if settings else ():
            option = getattr(jax, name)
            if value is not None and option.value != value:
                stack.enter_context(option(value))
        yield
