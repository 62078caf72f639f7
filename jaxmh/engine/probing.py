"""Variants of a target for points that the library chooses, where the user's code may fail."""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmh.base.arrays import Array, PyTree, chains_last
from jaxmh.base.devices import fetch
from jaxmh.capture.program import Program
from jaxmh.capture.rewriting import rewrite_program
from jaxmh.capture.rounding import PERTURBATION_GAIN, perturb_program
from jaxmh.capture.saturation import saturate_program
from jaxmh.core.target import Target
from jaxmh.engine.backends.pool import run_in_background
from jaxmh.engine.cost import is_expensive
from jaxmh.engine.supervisor import Supervisor
from jaxmh.targets.callback import (
    count_tolerated_exceptions,
    saturate_callback,
    tolerate_exceptions,
)

MAX_ITERATIONS = 10_000  # of a loop in the density, which may never end at a point of ours
_BATCH_SIZE = 64  # for any number of points, since each size is a compilation

_Rewrite = Callable[[Program], Program]

# A variant, and with it its compiled code, lives as long as the original program.
_variants: weakref.WeakKeyDictionary[Program, dict[_Rewrite, Program]] = weakref.WeakKeyDictionary()


def _rewrite_target(target: Target, rewrite: _Rewrite) -> Target:
    program = target.density.program
    variants = _variants.setdefault(program, {})
    if rewrite not in variants:
        variant = rewrite(program)
        if variant is program:
            return target
        variants[rewrite] = variant
    return target.replace(density=target.density.replace(program=variants[rewrite]))


def _tolerate(program: Program) -> Program:
    return rewrite_program(program, tolerate_exceptions)


def make_tolerant(target: Target) -> Target:
    """Return `target` with a log density of NaN where a `Callback` raises."""
    if not target.density.program.calls_python:
        return target
    return _rewrite_target(target, _tolerate)


def count_exceptions(target: Target) -> int:
    """Return how many exceptions a target from `make_tolerant` has caught so far."""
    ops = target.density.program.entries["value"].block.walk()
    return sum(map(count_tolerated_exceptions, ops))


def _saturate(program: Program) -> Program:
    return saturate_program(rewrite_program(program, saturate_callback))


def make_saturating(target: Target) -> Target:
    """Return `target` in saturating arithmetic: see `capture/saturation.py`."""
    return _rewrite_target(target, _saturate)


def _evaluate_batch(target: Target, positions: PyTree) -> Array:
    positions = chains_last(positions)
    held = target.form.space.ravel(positions) if target.form.packed else positions
    return target.replace(most_turns=MAX_ITERATIONS).evaluate(held).log_density


_evaluate_optimized = jax.jit(_evaluate_batch)
# Probes are few, so optimising a cheap density would take longer than evaluating it.
_evaluate_unoptimized = jax.jit(
    _evaluate_batch, compiler_options={"xla_backend_optimization_level": 0}
)


def evaluate_in_batches(
    evaluate: Callable[[PyTree], Array], positions: PyTree, batch_size: int, supervisor: Supervisor
) -> Array:
    """Apply `evaluate` to batches of one size, observing the supervisor's deadline.

    `positions` are unconstrained, with the chain axis first. The result is in float64.
    """
    count = len(jax.tree.leaves(positions)[0])
    batches = []
    for first in range(0, count, batch_size):
        supervisor.check_deadline()
        indices = np.arange(first, first + batch_size) % count
        batch = jax.tree.map(operator.itemgetter(indices), positions)
        batches.append(fetch(evaluate(batch)))
        supervisor.report_evaluations(batch_size)
    return np.concatenate(batches)[:count].astype(float)


def _choose_program(target: Target) -> tuple[Any, int]:
    """Return the jitted function that evaluates probes, and its batch size."""
    if is_expensive(target, "cpu"):
        return _evaluate_optimized, 1
    return _evaluate_unoptimized, _BATCH_SIZE


def evaluate_probes(target: Target, positions: PyTree, supervisor: Supervisor | None) -> Array:
    """Return the log densities of a variant of a target, as in `evaluate_in_batches`."""
    function, batch_size = _choose_program(target)
    evaluate = functools.partial(function, target)
    positions = target.form.space.cast(positions)
    return evaluate_in_batches(evaluate, positions, batch_size, supervisor or Supervisor())


def _can_perturb(target: Target) -> bool:
    return not (target.form.noisy or target.density.program.calls_python)


def precompile_rounding_errors(target: Target, positions: PyTree) -> None:
    """Begin to compile, in the background, what `estimate_rounding_errors` will need."""
    if not _can_perturb(target):
        return
    function, batch_size = _choose_program(target)
    batch = jax.tree.map(lambda leaf: leaf[:1].repeat(batch_size, axis=0), positions)
    run_in_background(function.lower(_rewrite_target(target, perturb_program), batch).compile)


def estimate_rounding_errors(target: Target, positions: PyTree, log_densities: Array) -> Array:
    """Return a rough sd of the rounding error in each of the `log_densities` at `positions`.

    It is 0 where it cannot be told: for a value that is not finite, or that Python computes.
    """
    if not _can_perturb(target):
        return np.zeros(len(log_densities))
    perturbed = evaluate_probes(_rewrite_target(target, perturb_program), positions, None)
    with np.errstate(invalid="ignore"):
        errors = abs(perturbed - log_densities) / PERTURBATION_GAIN
    return np.where(np.isfinite(errors), errors, 0)
