"""Find a model's latent sites, and a start for each: the user's, or the middle of its prior."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.base.arrays import Array
from jaxmh.base.devices import fetch
from jaxmh.capture.function import Captured, Function
from jaxmh.interop.numpyro.posterior import CIRCLE, with_fixed_keys
from jaxmh.interop.numpyro.shapes import check_site_shapes
from jaxmh.interop.numpyro.sites import (
    SCAN_INDEX,
    Sites,
    apply_with_bijection,
    get_base_distribution,
    get_base_support,
    is_latent,
)


def _middle(prior: Any) -> Array:
    """The median where the mean is far out or infinite, and else the mean. NaN if unknown."""
    from numpyro import distributions as dist

    prior = get_base_distribution(prior)
    if isinstance(prior, dist.TransformedDistribution):
        inner = jnp.broadcast_to(_middle(prior.base_dist), prior.base_dist.shape())
        return functools.reduce(lambda x, transform: transform(x), prior.transforms, inner)
    if isinstance(prior, dist.HalfCauchy):
        return prior.scale
    try:
        return prior.loc if isinstance(prior, dist.Cauchy | dist.StudentT) else prior.mean
    except (NotImplementedError, ValueError):
        return np.nan


def _require_workable(name: str, site: Any) -> None:
    if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
        raise ValueError(f"The plate {name!r} subsamples, but a sampler needs all the data.")
    if is_latent(site) and site["fn"].support.is_discrete:
        raise ValueError(
            f"The site {name!r} is discrete and has no data. Pass its data, sum it out (as "
            "MixtureSameFamily does), or write the density for jaxmh.sample and use Block."
        )


def _starting_value(given: Sites, site: Any) -> Array:
    from numpyro.distributions import biject_to

    _require_workable(site["name"], site)
    if not is_latent(site):
        return None
    shape, onto = site["fn"].shape(site["kwargs"]["sample_shape"]), biject_to(site["fn"].support)
    if site["name"] in given:
        value = jnp.asarray(given[site["name"]], float)
        if (index := site["infer"].get(SCAN_INDEX)) is not None:
            value = value[index] if value.ndim > len(shape) else value
        if value.shape not in ((), shape):
            raise ValueError(
                f"The site {site['name']!r} has shape {shape}, but its start has {value.shape}."
            )
        return jnp.broadcast_to(value, shape)
    free = onto.inv(jnp.broadcast_to(jnp.asarray(_middle(site["fn"]), float), shape))
    return onto(jnp.where(jnp.isfinite(free), free, 0))


def trace_at(model: Function, given: Sites, strategy: Callable[..., Any] | None = None) -> Any:
    """Sites that are not `given` start as NumPyro's `strategy` says, or in the prior's middle."""
    from numpyro import handlers

    substituted_names = set()

    def value(site: Any) -> Array:
        substituted_names.add(site["name"])
        check_site_shapes(site)
        chosen = strategy(site) if strategy and site["name"] not in given else None
        return _starting_value(given, site) if chosen is None else chosen

    seeded = handlers.seed(with_fixed_keys(model.unwrap()), 0)
    trace = handlers.trace(handlers.substitute(seeded, substitute_fn=value)).get_trace()
    for name, site in trace.items():
        if is_latent(site) and name not in substituted_names:
            raise ValueError(
                f"The latent site {name!r} is renamed outside its scan or cond, where NumPyro "
                "cannot set its value. Move the scope handler into the body function."
            )
    return trace


class Start(NamedTuple):
    """The latent sites: unconstrained, by the kind of their support."""

    real: Sites
    angles: Sites
    bounded: Sites

    @property
    def free(self) -> Sites:
        return self.real | self.angles | self.bounded


def _start(model: Function, strategy: Function | None, given: Sites) -> Start:
    from numpyro.distributions import constraints

    start = Start({}, {}, {})
    for name, site in trace_at(model, given, strategy and strategy.unwrap()).items():
        _require_workable(name, site)
        if is_latent(site):
            kind, value = type(get_base_support(site["fn"])), site["value"]
            if kind is type(constraints.circular):
                start.angles[name] = CIRCLE.inverse(value)
            else:
                own = start.real if kind is type(constraints.real) else start.bounded
                own[name] = apply_with_bijection(lambda onto, x: onto.inv(x), site, value)
    return start


@jax.jit
def _for_each(find: Captured, rows: Sites) -> Start:
    return jax.vmap(find, axis_size=None if rows else 1)(rows)


def find_start(model: Function, strategy: Any, given: Sites | None) -> Start:
    """With a leading axis of chains, as `given` has."""
    given = given or {}
    strategy = strategy and Function(strategy, "init_strategy")
    find = Function(jax.tree_util.Partial(_start, model, strategy), "model")
    captured = find.captured(
        jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), given)
    )
    if not captured.result.shapes:
        raise ValueError("The model has no latent site to sample.")
    start = fetch(_for_each(captured, given))
    if unknown := set(given) - set(start.free):
        raise ValueError(
            f"The start names {sorted(unknown)}, but the latent sites are {list(start.free)}."
        )
    if outside := [name for name in given if not np.isfinite(start.free[name]).all()]:
        raise ValueError(f"The start of {outside} is not strictly inside the support of its prior.")
    random = np.random.default_rng(0)
    angles = {name: CIRCLE.with_auxiliary(x, random) for name, x in start.angles.items()}
    return start._replace(angles=angles)
