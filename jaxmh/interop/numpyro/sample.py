"""`sample` for a NumPyro model."""

import copy
import functools
import inspect
import logging
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmh.auto.devices import choose_placement
from jaxmh.auto.request import is_number
from jaxmh.auto.result import Samples
from jaxmh.auto.sample import sample
from jaxmh.auto.thresholds import THRESHOLDS
from jaxmh.base.devices import Placement, fetch, from_each
from jaxmh.base.inputs import as_arrays, as_count
from jaxmh.base.space import Space
from jaxmh.capture.function import Function
from jaxmh.core.state import Memo
from jaxmh.diagnostics.problems import ConvergenceWarning, Problem, advice, verdict
from jaxmh.engine.chains import as_positions
from jaxmh.interop.arviz import spaced
from jaxmh.interop.numpyro.decentring import centred_sites, create_non_centred
from jaxmh.interop.numpyro.posterior import Posterior
from jaxmh.interop.numpyro.result import ModelSamples
from jaxmh.interop.numpyro.sites import Sites
from jaxmh.interop.numpyro.starts import find_start
from jaxmh.interop.numpyro.verification import verify_non_centred

_OWN = {"position", "positions", "record", "init_strategy"}  # the model's, if it takes one
_OPTIONS = set(inspect.signature(sample).parameters) - _OWN - {"key", "log_density", "constraints"}
_STOPPED = {"interrupted", "out of time"}
_VERIFIED_POSITIONS = 8
_MIN_SECONDS = 1e-3  # `sample` needs a positive limit, also once the deadline has passed

logger = logging.getLogger(__name__)


class _StepBudgets(NamedTuple):
    """The `max_steps` of each form of a hierarchical model. None is the default of `sample`.

    Attributes:
        repeat_centred: whether the centred form gets the default budget if both forms fail.
    """

    centred: int | None
    non_centred: int | None
    repeat_centred: bool


def _plan_step_budgets(options: dict[str, Any]) -> _StepBudgets | None:
    """Divide `max_steps` between the two forms. Return None if it suffices for only one run."""

    def get_count(name: str, default: int) -> int:
        value = options.get(name)
        return default if value is None else as_count(value, name)

    thin = get_count("thin", 1)
    if options.get("max_steps") is not None:
        max_steps = as_count(options["max_steps"], "max_steps")
        steps_per_run = get_count("num_draws", THRESHOLDS.draws) * thin
        if max_steps < 2 * steps_per_run:
            return None
        return _StepBudgets(max_steps // 2, max_steps // 2, repeat_centred=False)
    if options.get("min_ess") is not None or options.get("num_draws") is not None:
        return _StepBudgets(None, None, repeat_centred=False)
    # The centred form gets a small budget first, since the other may need far fewer steps.
    return _StepBudgets(THRESHOLDS.centred_steps * thin, None, repeat_centred=True)


def _copy_arrays(value: Any) -> Any:
    """Copy the NumPy arrays and tables in a model's argument, also within plain containers."""
    if type(value) is dict:
        return {name: _copy_arrays(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copy_arrays, value))
    is_mutable = isinstance(value, np.ndarray) or hasattr(type(value), "to_numpy")
    return copy.deepcopy(value) if is_mutable else value


def _is_final(result: Samples) -> bool:
    return result.converged or any(problem.kind in _STOPPED for problem in result.problems)


def _add_timeout_problem(result: Samples) -> Samples:
    """Say why a run that failed its checks was not tried again."""
    draw_count = result.diagnosis(result.superchains).shape[1]
    return result.replace(problems=(Problem.of("out of time", count=draw_count), *result.problems))


class _Call:
    """The arguments of `sample_numpyro`, for each form in which the model may be tried."""

    def __init__(self, key: Any, model: Function, options: dict[str, Any]) -> None:
        self._key, self._options, self._began = key, options, time.monotonic()
        own = {name: options.pop(name, None) for name in _OWN}
        self._record, self._rows, position = own["record"], own["positions"], own["position"]
        if position is not None and self._rows is not None:
            raise TypeError(
                "Give either one position, or positions= with one start for each chain."
            )
        if not all(x is None or isinstance(x, dict) for x in (position, self._rows)):
            raise TypeError("A start is a dict with the natural values of some latent sites.")
        given = position and jax.tree.map(lambda x: x[None], fetch(as_arrays(position, "position")))
        given = given or (self._rows and fetch(as_positions(self._rows)))
        self.start = find_start(model, own["init_strategy"], given)
        angles = frozenset(self.start.angles)
        self._centred = Posterior(model, angles | frozenset(self.start.bounded), angles)

    def _get_remaining_seconds(self) -> Any:
        """Return the rest of `max_seconds`. An invalid value is left for `sample` to report."""
        max_seconds: Any = self._options.get("max_seconds")
        if not is_number(max_seconds, 0) or max_seconds == 0:
            return max_seconds
        return max(max_seconds - (time.monotonic() - self._began), _MIN_SECONDS)

    def _is_deadline_exceeded(self, result: Samples) -> bool:
        """All processes that made `result` get the same answer, since they retry together."""
        remaining_seconds = self._get_remaining_seconds()
        if remaining_seconds is None:
            return False
        chains = result.chains
        placement = choose_placement(self._options.get("devices"), None, chains.target, "auto")
        return bool(from_each(placement, remaining_seconds <= _MIN_SECONDS).any())

    def _sample(self, posterior: Posterior, free: Sites, **changes: Any) -> Samples:
        options = self._options | changes
        options["max_seconds"] = self._get_remaining_seconds()
        if self._record is not None:
            record = Function(self._record, "record")
            options["record"] = jax.tree_util.Partial(Posterior.seen_by, posterior, record)
        if not self._rows:
            options["position"] = jax.tree.map(lambda x: x[0], free)
        else:
            placement = Placement.of(self._rows)
            options["positions"] = placement.split(free) if placement else free
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            return sample(self._key, posterior, **options)

    def _sample_centred(self, **changes: Any) -> Samples:
        return self._sample(self._centred, self.start.free, **changes)

    def _sample_non_centred(
        self, site_names: frozenset[str], first: Samples, max_steps: int | None
    ) -> Samples | None:
        """Return None if the change of variables fails verification, or the time runs out."""
        if self._is_deadline_exceeded(first):
            return None
        # The chains of the failed run are where the two densities have to agree.
        chain_indices = spaced(first.chains.num_chains, _VERIFIED_POSITIONS)
        positions = jax.tree.map(lambda leaf: leaf[chain_indices], fetch(first.chains.positions))
        position_spec = Space.of(positions, slice(1, None)).example()
        posterior = create_non_centred(self._centred, site_names, position_spec)
        verification = verify_non_centred(self._centred, posterior, self.start.free, positions)
        if verification.failure is not None:
            logger.info("The non-centred form is not used: %s.", verification.failure)
            return None
        if self._is_deadline_exceeded(first):
            return None

        checkpoint = self._options.get("checkpoint")
        if checkpoint is not None:
            checkpoint = Path(checkpoint, ".non-centred")
        start = verification.start
        result = self._sample(posterior, start, checkpoint=checkpoint, max_steps=max_steps)
        listed_names = ", ".join(sorted(site_names))
        return result.replace(method=f"{result.method}, with {listed_names} non-centred")

    def _centred_sites(self) -> frozenset[str]:
        """A kernel, and starts for every chain, belong to the model as it was given."""
        if self._options.get("kernel") is not None or self._rows:
            return frozenset()
        return centred_sites(self._centred, Space.of(self.start.free, slice(1, None)).example())

    def run(self) -> Samples:
        """Sample the model as written, and if that fails its checks, in non-centred form."""
        budgets = _plan_step_budgets(self._options)
        site_names = self._centred_sites()
        if budgets is None or not site_names:
            return self._sample_centred()
        first = self._sample_centred(max_steps=budgets.centred)
        if _is_final(first):
            return first
        second = self._sample_non_centred(site_names, first, budgets.non_centred)
        if second is not None and _is_final(second):
            return second
        result = first if second is None else second
        if self._is_deadline_exceeded(result):
            return _add_timeout_problem(result)
        if not budgets.repeat_centred:
            return result
        last = self._sample_centred()
        return last if last.converged or second is None else second


def sample_numpyro(
    key: Any, model: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> ModelSamples:
    """`sample` the posterior of `model(*args, **kwargs)`.

    Draws are a dict of the latent and deterministic sites in their natural space. Kernels and
    `chains.positions` are in NumPyro's unconstrained one. A centred hierarchical model that fails
    its checks is tried again in non-centred form.

    Args:
        key: a JAX random key.
        model: a NumPyro model.
        *args: its positional arguments.
        **kwargs: options of `sample`, such as `num_draws`, go to it, and all others to the model.
            `max_seconds` and `max_steps` limit the whole call, both forms together. `position` and
            `positions` are dicts with the natural values of some latent sites; the others start as
            NumPyro's `init_strategy` says, by default in the middle of their priors. `record` sees
            a draw as its state's position.

    Returns:
        As `sample`, with `predictive`, and with the data and the log likelihood in `to_arviz`.

    Raises:
        ValueError: if the model has no latent site, a discrete one or a subsampled plate, if the
            shapes at a site broadcast into another model, or if a start is invalid.
        TypeError: if both the model and `sample` take one of the keywords.

    Example:
        >>> def model(y):
        ...     mean = numpyro.sample("mean", dist.Normal(0, 10))
        ...     numpyro.sample("y", dist.Normal(mean, 1), obs=y)
        >>> result = jaxmh.sample_numpyro(jax.random.key(0), model, np.array([1.0, 2.0]))
        >>> result.draws["mean"].mean()
    """
    taken = set(inspect.signature(model).parameters)
    options = {name: kwargs.pop(name) for name in (_OPTIONS | (_OWN - taken)) & set(kwargs)}
    if shared := set(options) & taken:
        raise TypeError(
            f"Both the model and sample take {sorted(shared)}. Pass lambda: model(...) with the "
            "model's own arguments filled in."
        )
    # The result runs the model again, by when the caller may have reused its buffers.
    args = tuple(map(_copy_arrays, args))
    kwargs = _copy_arrays(kwargs)
    bound = functools.partial(model, *args, **kwargs) if args or kwargs else model
    call = _Call(key, Function(bound, "model"), options)
    result = ModelSamples(**vars(call.run()), source=Memo((model, bound, tuple(call.start.free))))
    if problems := result.problems:
        warnings.warn(f"{verdict(problems)} {advice(problems)}", ConvergenceWarning, stacklevel=2)
    return result
