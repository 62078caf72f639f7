"""Validation of boolean arguments, and of fields that `Module.replace` may have changed."""

from typing import Any

import numpy as np

from jaxmh.base.arrays import is_traced, on_host
from jaxmh.base.inputs import as_positive


def parse_flag(value: Any, name: str) -> bool:
    """Convert a Python, NumPy or JAX boolean, or the integer 0 or 1, to `bool`.

    Other values raise `TypeError`, because `bool` would read the string "no" as true.
    """
    if isinstance(value, bool):
        return value
    if is_traced(value):
        raise TypeError(f"{name} selects a program, so it cannot be traced: make it static.")
    if isinstance(value, int) or hasattr(value, "dtype"):
        array = np.asarray(value)
        if array.ndim == 0 and array.dtype.kind in "biu" and array.item() in (0, 1):
            return bool(array)
    raise TypeError(f"{name} must be True or False, but got {value!r}.")


def parse_optional_flag(value: Any, name: str) -> bool | None:
    """As `parse_flag`, for an argument whose default is None."""
    if value is None:
        return None
    return parse_flag(value, name)


def require_positive_fields(module: object, *names: str) -> None:
    """Raise `ValueError` unless each named field is None, or positive and finite.

    Traced values and values on an accelerator are skipped: they cannot be read inside a trace.
    """
    for name in names:
        value = getattr(module, name)
        if value is not None and on_host(value):
            as_positive(value, f"{type(module).__name__}.{name}")
