"""The log density at many wild points, in batches of one size, so that one program serves all."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator

import jax
import numpy as np

from jaxmh.base.arrays import Array
from jaxmh.base.devices import Placement, fetch, over_chains
from jaxmh.base.xla import CALLBACK_ERRORS
from jaxmh.capture.rounding import PERTURBATION_GAIN
from jaxmh.core.target import Target
from jaxmh.engine.cost import GRADIENT_COST, density_cost, is_accelerated, is_expensive
from jaxmh.engine.probing import MAX_ITERATIONS, estimate_rounding_errors, make_tolerant
from jaxmh.engine.starts import Evaluator
from jaxmh.engine.supervisor import Supervisor
from jaxmh.tuning.restarts import negligible

_BATCH_WORK = 2**24  # operations
_EXPENSIVE_BATCH = 16  # points; fewer do not fill the CPU's vectors
_PYTHON_BATCH = 64  # points; nothing shows how slow a Python function is
_HOST_WORK = 300  # that NumPy spends on one coordinate of a point
_RETRIES = 8  # calls that may be spent on a batch in which some point raises


@functools.partial(jax.jit, static_argnums=(2, 3))
def _evaluate(target: Target, x: Array, gradient: bool, placement: Placement | None) -> Array:
    def of_own(target: Target, x: Array) -> tuple[Array, None]:
        form, target = target.form, target.replace(most_turns=MAX_ITERATIONS)
        state = target.evaluate(x.T if form.packed else form.space.unravel(x.T), gradient=gradient)
        return (state.log_density, state.gradient.T if gradient else None), None

    return over_chains(placement, of_own, target, x)[0]


@contextlib.contextmanager
def _unlogged() -> Iterator[None]:
    """JAX logs every exception of a callback, with its traceback."""
    logger = logging.getLogger("jax._src.callback")
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


class Surface:
    """Where the density is NaN or +inf, or raises, it counts as -inf.

    Each batch observes the supervisor's deadline and reports progress to it.

    Attributes:
        work: the operations that one point costs.
        is_expensive: callers should ask for as few points as will do.
        evaluations: so far.
        has_artefacts: some value has been rejected as an artefact of rounding.
        best_point: that of the highest log density so far.
    """

    def __init__(
        self,
        target: Target,
        placement: Placement | None,
        safe: Array,
        evaluator: Evaluator | None = None,
        supervisor: Supervisor | None = None,
        exhaustive: bool = False,
    ) -> None:
        """`safe` is a point at which the density does not raise. An `evaluator` spares a
        compilation, but does not stop a loop in the density that never ends.

        An exception that is not a `Callback`'s, such as a solver's, fails a whole batch. Only an
        `exhaustive` surface then isolates every failing point; another gives up on the last few.
        """
        self._evaluator = evaluator
        self._supervisor = supervisor or Supervisor()
        self._max_retries = math.inf if exhaustive else _RETRIES
        self._target, self._placement, self._safe = make_tolerant(target), placement, safe
        self.size, self.dtype = target.form.space.size, target.form.space.dtype
        self.precision = float(max(np.finfo(dtype).eps for dtype in target.form.space.dtypes))
        self.has_gradient = target.form.packed and "gradient" in target.density.program.entries
        work, self.evaluations = density_cost(target).work * GRADIENT_COST**self.has_gradient, 0
        fast = placement and is_accelerated(target, placement.platform)
        gain = 32 * placement.count if placement and fast else 1
        self.work = work / gain + _HOST_WORK * (self.size + 2)
        self.is_expensive = is_expensive(target, placement.platform if placement else "cpu")
        self._batch = gain * 2 ** int(np.log2(np.clip(_BATCH_WORK / work, 32, 512)))
        if self.is_expensive:
            self._batch = _EXPENSIVE_BATCH
        elif target.density.program.calls_python:
            self._batch = _PYTHON_BATCH
        # Padding short batches would cost more than compiling a program for one point.
        self._has_single_program = self.is_expensive and not (evaluator or placement)
        if self._has_single_program and density_cost(target).prefers_sequential:
            self._target = self._target.replace(sequential=True)
        self.best_point, self._best_value = safe, -np.inf
        self._verified_value = np.inf  # a lower bound on the highest real log density, once set
        self.has_artefacts = False

    def _call(self, x: Array) -> tuple[Array, Array]:
        self._supervisor.check_deadline()
        if self._evaluator:
            state = self._evaluator(x.astype(self.dtype))
            values, slopes = state.log_density, state.gradient
        else:
            width = 1 if self._has_single_program and len(x) == 1 else self._batch
            batch = np.empty((width, self.size), self.dtype)
            batch[: len(x)], batch[len(x) :] = x, self._safe
            outputs = _evaluate(self._target, batch, self.has_gradient, self._placement)
            values, slopes = fetch(outputs)
        self.evaluations += len(x)
        self._supervisor.report_evaluations(len(x))
        return values[: len(x)], None if slopes is None else slopes[: len(x)]

    def verify_above(self, trusted_value: float) -> None:
        """From now on, count a value as -inf if only rounding makes it exceed `trusted_value`."""
        self._verified_value = trusted_value

    def estimate_rounding_errors(self, x: Array, values: Array) -> Array:
        """Return a rough sd of the rounding error in the log densities `values` at the rows `x`."""
        positions = self._target.form.space.unravel_last(x)
        return estimate_rounding_errors(self._target, positions, values)

    def _reject_artefacts(self, x: Array, values: Array) -> Array:
        """Return `values`, with -inf for those that rounding error alone can explain.

        Far from the mass, rounding can make maxima that are higher than every real one. So each
        new record is verified, and after one has failed, every value that could matter.
        """
        margin = negligible(self.size)
        min_value = self._verified_value + (-3 * margin if self.has_artefacts else margin)
        suspects = np.flatnonzero(values > min_value)
        if not len(suspects):
            return values
        errors = self.estimate_rounding_errors(x[suspects], values[suspects])
        max_errors = PERTURBATION_GAIN * errors
        lower_bounds = values[suspects] - max_errors
        is_artefact = (max_errors > margin) & (lower_bounds < self._verified_value - margin)
        self._verified_value = max(self._verified_value, lower_bounds.max())
        values[suspects[is_artefact]] = -np.inf
        if is_artefact.any() and not self.has_artefacts:
            self.has_artefacts = True
            return self._reject_artefacts(x, values)
        return values

    def _split_rows(self, row_count: int) -> Iterator[slice]:
        for first in range(0, row_count, self._batch):
            last = min(first + self._batch, row_count)
            if self._has_single_program and last - first < self._batch / 2:
                yield from (slice(row, row + 1) for row in range(first, last))
            else:
                yield slice(first, last)

    def __call__(self, points: Array) -> tuple[Array, Array]:
        """Values, and gradients or None, for rows with any leading axes."""
        x = points.reshape(-1, self.size)
        values, slopes = np.full(len(x), -np.inf), np.zeros(x.shape) if self.has_gradient else None
        with _unlogged():
            for rows in self._split_rows(len(x)):
                waiting, spare = [rows], self._max_retries
                while waiting:
                    part = waiting.pop(0)
                    try:
                        values[part], own = self._call(x[part])
                    except CALLBACK_ERRORS as error:
                        if "KeyboardInterrupt" in str(error) or not self.evaluations:
                            raise
                        middle, spare = (part.start + part.stop) // 2, spare - 1
                        if spare > 0 and middle > part.start:
                            waiting += [slice(part.start, middle), slice(middle, part.stop)]
                        continue
                    if slopes is not None:
                        slopes[part] = own
        values = self._reject_artefacts(x, np.where(values < np.inf, values, -np.inf))
        if values.max(initial=-np.inf) > self._best_value:
            self.best_point, self._best_value = x[values.argmax()].copy(), values.max()
        values = values.reshape(points.shape[:-1])
        return values, None if slopes is None else slopes.reshape(points.shape)
