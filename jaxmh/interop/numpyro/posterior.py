"""A model as a log density over its unconstrained latent sites."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.base.arrays import Array, PyTree
from jaxmh.base.module import static
from jaxmh.base.space import Space
from jaxmh.capture.function import Function
from jaxmh.core.density import Density
from jaxmh.core.state import State
from jaxmh.interop.numpyro.sites import (
    SCAN_INDEX,
    Model,
    Site,
    Sites,
    Trace,
    apply_with_bijection,
    compute_log_prob,
    is_latent,
)
from jaxmh.targets.directions import Periodic

CIRCLE = Periodic(np.float64(-math.pi), np.float64(math.pi))


def with_fixed_keys(model: Model) -> Model:
    """`param` and `module` sites then keep their initial values, as under NumPyro's own MCMC."""
    from numpyro.primitives import Messenger

    class FixedKeys(Messenger):  # type: ignore[misc]
        def process_message(self, site: Any) -> None:
            if site["type"] == "prng_key" and site["value"] is None:
                site["value"] = jax.random.key(0)

    return FixedKeys(model)


def log_joint(model: Model, sites: Sites) -> tuple[Array, Any]:
    """At natural values of the latent sites, with the model's trace."""
    from numpyro.infer.util import log_density

    return log_density(with_fixed_keys(model), (), {}, sites)


def _compute_log_jacobian(bijection: Any, coordinates: Array, value: Array) -> Array:
    return jnp.sum(bijection.log_abs_det_jacobian(coordinates, value))


class Posterior(Density):
    """The model's log joint density plus the log Jacobian of the map from a position to the sites.

    NumPyro's `potential_energy` adds each log Jacobian as a `factor`, which the model's `scale`
    and `mask` handlers then weight. That changes the distribution, so they are added here.

    Attributes:
        constrained_sites: the latent sites whose support is not all real numbers.
        angles: those on a circle, which move as under `jaxmh.periodic`. The others are mapped
            onto their supports by NumPyro's bijections.
    """

    model: Function
    constrained_sites: frozenset[str] = static()
    angles: frozenset[str] = static()

    def get_position_name(self, site_name: str) -> str:
        """Return the key of a latent site's coordinates in a position."""
        return site_name

    def compute_value(self, site: Site, coordinates: Array) -> Array:
        """Return the constrained value of a latent site."""
        from numpyro.distributions import biject_to

        if site["name"] in self.angles:
            return CIRCLE.forward(coordinates)
        return biject_to(site["fn"].support)(coordinates)

    def compute_latent_term(self, site: Site, coordinates: Array) -> Array:
        """Return what a traced latent site adds to the log density, with its log Jacobian."""
        log_prob = jnp.sum(compute_log_prob(site))
        if site["name"] in self.angles:
            return log_prob + CIRCLE.log_jacobian(coordinates).sum()
        if site["name"] in self.constrained_sites:
            terms = apply_with_bijection(_compute_log_jacobian, site, coordinates, site["value"])
            return log_prob + jnp.sum(terms)
        return log_prob

    def substitute_position(self, position: Sites) -> Model:
        """Return the unchanged model with its latent sites at the values that `position` gives."""
        from numpyro import handlers

        def get_value(site: Site) -> Array:
            if not is_latent(site):
                return None
            coordinates = position[self.get_position_name(site["name"])]
            iteration = site["infer"].get(SCAN_INDEX)
            if iteration is not None:
                coordinates = coordinates[iteration]
            return self.compute_value(site, coordinates)

        return handlers.substitute(with_fixed_keys(self.model.unwrap()), substitute_fn=get_value)

    def trace_model(self, position: Sites) -> Trace:
        from numpyro import handlers

        return handlers.trace(self.substitute_position(position)).get_trace()

    def compute_terms(self, position: Sites) -> list[Array]:
        """Return the scalar that each sample site adds to the log density."""
        terms = []
        for name, site in self.trace_model(position).items():
            if is_latent(site):
                coordinates = position[self.get_position_name(name)]
                terms.append(self.compute_latent_term(site, coordinates))
            elif site["type"] == "sample":
                terms.append(jnp.sum(compute_log_prob(site)))
        return terms

    def __call__(self, free: Sites) -> Array:
        return sum(self.compute_terms(free))

    def natural(self, free: Sites) -> Sites:
        """The latent and the deterministic sites."""
        return {
            name: site["value"]
            for name, site in self.trace_model(free).items()
            if is_latent(site) or site["type"] == "deterministic"
        }

    def drawn(self, state: State) -> Sites:
        return self.natural(state.position)

    def seen_by(self, record: Function, state: State) -> PyTree:
        """What the user's `record` makes of a draw, and of its log joint density."""
        sites = self.drawn(state)
        return record(State(sites, log_joint(self.model.unwrap(), sites)[0]))

    def default_record(self) -> Callable[[State], Sites]:
        return jax.tree_util.Partial(Posterior.drawn, self)

    def constrained(self, space: Space) -> list[bool]:
        return [name in self.constrained_sites for name in sorted(space.example())]

    def turns(self, drawn: Space) -> list[tuple[Array, Array] | None]:
        return [CIRCLE.turn if name in self.angles else None for name in sorted(drawn.example())]
