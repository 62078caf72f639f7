"""Predicates and accessors for the sites of a NumPyro trace."""

from collections.abc import Callable
from typing import Any

import jax

from jaxmh.base.arrays import Array

Model = Callable[[], Any]
Site = dict[str, Any]
Trace = dict[str, Site]
Sites = dict[str, Array]  # values by site name

# The key of `site["infer"]` under which NumPyro's `scan` stores the iteration index.
SCAN_INDEX = "_scan_current_index"


def is_latent(site: Site) -> bool:
    return bool(site["type"] == "sample" and not site["is_observed"])


def is_factor(site: Site) -> bool:
    """Whether the site is a `numpyro.factor`, which NumPyro represents as an observed site."""
    from numpyro.distributions import Unit

    return site["type"] == "sample" and isinstance(get_base_distribution(site["fn"]), Unit)


def has_data(site: Site) -> bool:
    return bool(site["type"] == "sample" and site["is_observed"] and not is_factor(site))


def list_layers(distribution: Any) -> list[Any]:
    """Return `distribution` and each one that it reshapes or masks, outermost first."""
    from numpyro import distributions as dist

    wrapper_types = (dist.Independent, dist.ExpandedDistribution, dist.MaskedDistribution)
    layers = [distribution]
    while isinstance(layers[-1], wrapper_types):
        layers.append(layers[-1].base_dist)
    return layers


def get_base_distribution(distribution: Any) -> Any:
    """Return `distribution` without the wrappers of `to_event`, `expand`, plates and masks."""
    return list_layers(distribution)[-1]


def get_base_support(distribution: Any) -> Any:
    """Return the support of `distribution` without the wrappers that add event axes."""
    from numpyro.distributions import constraints

    support = distribution.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def compute_log_prob(site: Site) -> Array:
    """Return the pointwise terms that a sample site adds to the log joint density."""
    log_prob = site["fn"].log_prob(site["value"])
    if site["scale"] is None:
        return log_prob
    return site["scale"] * log_prob


def apply_with_bijection(function: Callable[..., Array], site: Site, *arrays: Array) -> Array:
    """Return `function(bijection, *arrays)` for the bijection onto the support of a traced site.

    The trace of a `scan` stacks each parameter of the distribution along a new leading axis. The
    stacked bounds of a support need not broadcast, so each iteration is evaluated separately.
    """
    from numpyro.distributions import biject_to

    def apply(distribution: Any, *arguments: Array) -> Array:
        return function(biject_to(distribution.support), *arguments)

    if SCAN_INDEX in site["infer"]:
        return jax.vmap(apply)(site["fn"], *arrays)
    return apply(site["fn"], *arrays)
