"""Run a model forward from one posterior draw."""

import functools
from typing import Any

import jax
import numpy as np

from jaxmh.base.arrays import Array
from jaxmh.interop.numpyro.posterior import with_fixed_keys
from jaxmh.interop.numpyro.sites import Model, Site, Sites, Trace, has_data, is_factor, is_latent


def _request_key() -> Array:
    """Return a key from the `seed` handler of the enclosing `scan` or `cond`, or None outside one.

    `numpyro.prng_key()` would return the constant that `with_fixed_keys` gives to modules.
    """
    from numpyro.primitives import apply_stack

    message = {"type": "prng_key", "args": (), "kwargs": {"rng_key": None}, "value": None}
    return apply_stack(message)["kwargs"]["rng_key"]


def _discard_data(draw_index: Array, site: Site) -> None:
    """Make an observed site a latent one, which NumPyro then samples."""
    if not has_data(site):
        return
    key = _request_key()
    if key is not None:
        # A `seed` handler in the model itself gives every posterior draw the same keys.
        key = jax.random.fold_in(key, draw_index)
    site["kwargs"]["rng_key"] = key
    site["is_observed"] = False
    site["value"] = None


def _trace_model(model: Model, latents: Sites, key: Array) -> Trace:
    from numpyro import handlers

    substituted = handlers.substitute(with_fixed_keys(model), latents)
    return handlers.trace(handlers.seed(substituted, key)).get_trace()


def has_missing_data(model: Model, latents: Sites) -> bool:
    """Return whether the model samples anything once its `latents` are given.

    That is a site without data, or the iterations of a `scan` beyond the end of the series on
    which it is conditioned, which is NumPyro's way to forecast.
    """
    from numpyro.primitives import Messenger

    series: Sites = {}
    missing_sites = []

    class SeriesRecorder(Messenger):  # type: ignore[misc]
        def process_message(self, message: Any) -> None:
            if message["type"] != "control_flow":
                return
            for handler_name, data in message["kwargs"]["substitute_stack"]:
                if handler_name == "condition" and isinstance(data, dict):
                    series.update(data)

    def is_forecast(site: Site) -> bool:
        if site["type"] != "sample" or site["name"] not in series:
            return False
        data_shape = np.shape(series[site["name"]])
        value_shape = np.shape(site["value"])
        return len(data_shape) == len(value_shape) and data_shape[:1] < value_shape[:1]

    def find_missing_sites(values: Sites) -> None:
        for name, site in _trace_model(SeriesRecorder(model), values, jax.random.key(0)).items():
            if (is_latent(site) and name not in values) or is_forecast(site):
                missing_sites.append(name)

    jax.eval_shape(find_missing_sites, latents)
    return bool(missing_sites)


def predict_sites(
    model: Model, replicate: bool, key: Array, draw_index: Array, latents: Sites
) -> Sites:
    """Return the sample and deterministic sites other than `latents`, for one posterior draw.

    Args:
        model: the model with its arguments.
        replicate: whether observed sites are sampled again, in place of keeping their data.
        key: the key of all draws.
        draw_index: the index of this draw.
        latents: its latent sites.
    """
    from numpyro import handlers

    if replicate:
        # Of all handlers, `scan` and `cond` apply only `substitute` and `condition` inside their
        # bodies. Any other sees a site too late to pass its new value to the next iteration.
        discard = functools.partial(_discard_data, draw_index)
        model = handlers.substitute(model, substitute_fn=discard)
    trace = _trace_model(model, latents, jax.random.fold_in(key, draw_index))
    return {
        name: site["value"]
        for name, site in trace.items()
        if site["type"] in ("sample", "deterministic")
        and name not in latents
        and not is_factor(site)
    }
