"""A log density that also knows how a small edit changes it."""

import warnings
from collections.abc import Callable
from typing import Any

from jaxmh.base.arrays import Array, PyTree
from jaxmh.base.module import static
from jaxmh.capture.function import Function
from jaxmh.core.density import Density


class Local(Density):
    """A log density with shortcuts, so that an edit need not evaluate all of it.

    Args:
        change: `change(x, sites, values)` is log π(y) - log π(x), where y is x with those flat
            `sites` set to `values`. `SingleSite` passes one site, `Swap` two, maybe equal, and an
            `Edit` as many as it draws.
        reversal_change: `reversal_change(x, first, last)` is the same for `Reversal`, which
            reverses `x[first : last + 1]`, with first ≤ last.
        block: if the moves act inside a `Block`, its name. `x` is still the whole position.
    """

    log_density: Function
    log_density_change: Function | None
    reversal_change: Function | None
    edited_block: Any = static()

    def __init__(
        self,
        log_density: Callable[..., Any],
        change: Callable[..., Any] | None = None,
        *,
        reversal_change: Callable[..., Any] | None = None,
        block: Any = None,
    ) -> None:
        if change is None and reversal_change is None:
            raise TypeError("Local needs change= or reversal_change=.")
        self._assign(
            log_density=Function(log_density, "log_density"),
            log_density_change=None if change is None else Function(change, "change"),
            reversal_change=reversal_change and Function(reversal_change, "reversal_change"),
            edited_block=block,
        )

    def change(self, name: str) -> Function | None:
        return self.log_density_change if name == "change" else self.reversal_change

    def note_unused(self, used: set[str]) -> None:
        if not used:
            warnings.warn(
                "No move uses the changes of this Local, so every step evaluates the whole "
                "density. change= serves jaxmh.Edit, SingleSite and Swap, and reversal_change= "
                "serves Reversal. Inside a Block, Local needs its name as block=.",
                stacklevel=6,
            )

    def __call__(self, position: PyTree) -> Array:
        return self.log_density(position)
