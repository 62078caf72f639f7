"""Draws that know their model, and so can predict and give ArviZ the data and the likelihood."""

import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from jaxmh.auto.result import Samples
from jaxmh.base.arguments import parse_flag
from jaxmh.base.arrays import Array, PyTree
from jaxmh.base.devices import fetch
from jaxmh.base.inputs import as_count
from jaxmh.base.module import static
from jaxmh.base.space import Space
from jaxmh.base.xla import without_debugging
from jaxmh.capture.function import Function
from jaxmh.core.noise import as_key, seed_from
from jaxmh.core.state import Memo
from jaxmh.engine.memory import require_room, room_on
from jaxmh.interop.arviz import spaced
from jaxmh.interop.numpyro.posterior import log_joint
from jaxmh.interop.numpyro.predictive import has_missing_data, predict_sites
from jaxmh.interop.numpyro.sites import Sites, compute_log_prob, has_data

_MOST_BYTES = 2**28  # of what is made for each draw and each observation, by default
_BATCH_BYTES = 2**24
_MIN_EXPORTED_DRAWS = 32  # for each chain: ArviZ estimates autocorrelations from half chains


def _for_each_draw(function: Callable[..., PyTree], draws: PyTree, size: int) -> PyTree:
    """`function(number, draw)` in batches, for a model whose sites take `size` bytes."""
    shape = jax.tree.leaves(draws)[0].shape[:2]
    rows, total = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), draws), shape[0] * shape[1]
    batch, mapped, found = (
        min(total, max(_BATCH_BYTES // size, 1)),
        jax.jit(jax.vmap(function)),
        None,
    )
    for first in range(0, total, batch):
        numbers = np.arange(batch, dtype=np.uint32) + min(first, total - batch)
        made = fetch(mapped(numbers, jax.tree.map(lambda x, at=numbers: x[at], rows)))
        found = found or jax.tree.map(lambda x: np.empty((total, *x.shape[1:]), x.dtype), made)
        jax.tree.map(lambda into, x, at=numbers: into.__setitem__(at, x), found, made)
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), found)


def _observed(trace: Any) -> dict[str, Any]:
    """The sites with data. A `factor` has none."""
    return {name: site for name, site in trace.items() if has_data(site)}


def _choose_exported_draws(
    chain_count: int, draw_count: int, bytes_per_draw: int
) -> tuple[Array, Array]:
    """Return the indices of evenly spaced chains and draws whose log likelihood fits in memory.

    Thinning loses less information than dropping chains, so chains are dropped last.
    """
    max_total = _MOST_BYTES // max(bytes_per_draw, 1)
    draw_indices = spaced(draw_count, max(max_total // chain_count, _MIN_EXPORTED_DRAWS))
    chain_indices = spaced(chain_count, max(max_total // len(draw_indices), 1))
    return chain_indices, draw_indices


def _merge_transitions(transitions: Array, draw_indices: Array) -> Array:
    """Return `Result.transitions` for thinned draws: each covers the steps since the one before.

    The last also counts the divergences after it, so that thinning hides none.
    """
    divergences, acceptance, energy = np.moveaxis(transitions, -1, 0)
    first_indices = np.concatenate([[0], draw_indices[:-1] + 1])
    merged_divergences = np.add.reduceat(divergences, first_indices, axis=1)
    acceptance_sums = np.add.reduceat(acceptance[:, : draw_indices[-1] + 1], first_indices, axis=1)
    mean_acceptance = acceptance_sums / (draw_indices + 1 - first_indices)
    merged = np.stack([merged_divergences, mean_acceptance, energy[:, draw_indices]], axis=-1)
    return merged.astype(transitions.dtype)


def _plate_dims(name: str, site: Any) -> list[str]:
    """A deterministic site does not say where its batch axes end, so its sizes must."""
    shape, plates = np.shape(site["value"]), site["cond_indep_stack"]
    dims = [f"{name}_dim_{axis}".replace("/", ".") for axis in range(len(shape))]
    for event in [site["fn"].event_dim] if site["type"] == "sample" else range(len(shape)):
        axes = [len(shape) - event + plate.dim for plate in plates]
        if all(
            0 <= at < len(shape) and shape[at] == x.size for at, x in zip(axes, plates, strict=True)
        ):
            for axis, plate in zip(axes, plates, strict=True):
                dims[axis] = plate.name.replace("/", ".") + "_" * (plate.name in ("chain", "draw"))
            break
    return dims


class ModelSamples(Samples):
    """The `Samples` of `sample_numpyro`.

    Attributes:
        source: the model, the same with its arguments, and the names of its latent sites.
    """

    source: Memo = static(default=Memo())

    def _latents(self) -> Sites:
        if self.source.contents is None or self.recorded or self.draws is None:
            raise ValueError(
                "This needs the model and the draws of all its sites, which a pickled result and "
                "one made with record= or statistics= do not have."
            )
        return fetch({name: self.draws[name] for name in self.source.contents[2]})

    @without_debugging
    def predictive(
        self, key: Any, /, *args: Any, num_draws: int | None = None, **kwargs: Any
    ) -> Sites:
        """Posterior predictive draws of the observed and the deterministic sites.

        Args:
            key: a JAX random key.
            *args: with `kwargs`, new arguments of the model, such as new predictors. If they leave
                a site without data, it is drawn given the data of the others, as by NumPyro's
                `Predictive`. Otherwise, and without arguments, all observed sites are drawn again.
            num_draws: for each chain, evenly spaced; by default all, or as many as fit in 256 MiB.

        Returns:
            A dict of arrays by site name, shaped (chains, draws, ...).

        Raises:
            ValueError: if the result was pickled, or made with `record=` or `statistics=`.

        Example:
            >>> replicated = result.predictive(jax.random.key(1))["response"]
            >>> at_new_dose = result.predictive(jax.random.key(1), np.array([2.0]))["response"]
        """
        draws, (model, bound, _) = self._latents(), self.source.contents
        replicate = True
        if args or kwargs:
            bound = functools.partial(model, *args, **kwargs)
            replicate = not has_missing_data(bound, Space.of(draws, slice(2, None)).example())
        root = as_key(tuple(fetch(seed_from(key))))
        predict = functools.partial(predict_sites, bound, replicate, root)

        one, (chains, length) = Space.of(draws, slice(2, None)), jax.tree.leaves(draws)[0].shape[:2]
        # A capture checks the new arguments as `sample_numpyro` checked the old.
        # It also evaluates what follows from constant keys, which the draws will use again.
        with jax.debug_key_reuse(False):
            form = Function(predict, "model").captured(np.uint32(0), one.example()).result
        fitting = max(_MOST_BYTES // (chains * form.nbytes + 1), 1)
        chosen = spaced(length, fitting if num_draws is None else as_count(num_draws, "num_draws"))
        require_room(form, chains, len(chosen), lambda: room_on([]))
        some = jax.tree.map(lambda x: x[:, chosen], draws)
        return _for_each_draw(predict, some, one.nbytes + form.nbytes)

    def _select_draws(self, chain_indices: Array, draw_indices: Array) -> Self:
        """Return a copy for export, with only these chains and draws."""
        draws, transitions, accept_rate, faults = fetch((*self.kept, self.accept_rate, self.faults))
        draw_count = jax.tree.leaves(draws)[0].shape[1]
        if (len(chain_indices), len(draw_indices)) == (len(accept_rate), draw_count):
            return self
        if transitions is not None:
            transitions = _merge_transitions(transitions[chain_indices], draw_indices)
        return self.replace(
            draws=jax.tree.map(lambda leaf: leaf[np.ix_(chain_indices, draw_indices)], draws),
            transitions=transitions,
            accept_rate=accept_rate[chain_indices],
            faults=jax.tree.map(lambda leaf: leaf[chain_indices], faults),
            thin=self.thin * math.ceil(draw_count / len(draw_indices)),
        )

    @without_debugging
    def to_arviz(self, *, coords: Any = None, dims: Any = None, log_likelihood: bool = True) -> Any:
        """Export as any result does, with `observed_data` and with the plates as dimensions.

        Args:
            coords: labels along a dimension, such as `{"school": ["A", "B"]}`.
            dims: the dimensions of a variable, such as `{"theta": ["school"]}`.
            log_likelihood: whether to add the pointwise log likelihood. If it would take over
                256 MiB, every group holds the same evenly spaced subset of the draws, because
                ArviZ pairs them. The `chain` and `draw` coordinates give their indices.

        Returns:
            A `DataTree`, or before ArviZ 1 an `InferenceData`.

        Raises:
            ValueError: if no draws were kept, if `dims` names an unknown variable, or if a
                variable has the name of a dimension.

        Example:
            >>> arviz.loo(result.to_arviz())
        """
        log_likelihood = parse_flag(log_likelihood, "log_likelihood")
        if self.source.contents is None or self.recorded or self.draws is None:
            return super().to_arviz(coords=coords, dims=dims)
        draws, model, plates = self._latents(), self.source.contents[1], {}

        def data(sites: Sites) -> Sites:
            trace = log_joint(model, sites)[1]
            named = [name for name in (*self.draws, *_observed(trace)) if name in trace]
            plates.update({name: _plate_dims(name, trace[name]) for name in named})
            return {name: site["value"] for name, site in _observed(trace).items()}

        def pointwise(_: Array, sites: Sites) -> Sites:
            trace = log_joint(model, sites)[1]
            return {name: compute_log_prob(site) for name, site in _observed(trace).items()}

        first = jax.tree.map(lambda x: x[0, 0], draws)
        observed = fetch(jax.jit(data)(first))
        size = Space.of((first, observed)).nbytes
        exported = self
        groups = {}
        coords = dict(coords or {})
        if observed:
            groups["observed_data"] = observed
        if observed and log_likelihood:
            chain_count, draw_count = jax.tree.leaves(draws)[0].shape[:2]
            bytes_per_draw = Space.of(jax.eval_shape(pointwise, 0, first)).nbytes
            indices = _choose_exported_draws(chain_count, draw_count, bytes_per_draw)
            for dimension, selected in zip(("chain", "draw"), indices, strict=True):
                labels = coords.get(dimension)
                coords[dimension] = selected if labels is None else np.asarray(labels)[selected]
            exported = self._select_draws(*indices)
            draws = exported._latents()
            groups["log_likelihood"] = _for_each_draw(pointwise, draws, size)
        known = _for_each_draw(lambda _, sites: {"lp": log_joint(model, sites)[0]}, draws, size)
        return exported._exported(known, groups, coords, plates | dict(dims or {}))
