"""The non-centred form of a hierarchical model: the same model in other coordinates."""

import copy
from typing import Any

import jax
import jax.numpy as jnp

from jaxmh.base.arrays import Array
from jaxmh.base.module import static
from jaxmh.capture.function import Function
from jaxmh.interop.numpyro.families import find_location_scale
from jaxmh.interop.numpyro.posterior import Posterior
from jaxmh.interop.numpyro.sites import Site, Sites, compute_log_prob, is_latent, list_layers


def centred_sites(centred: Posterior, position_spec: Sites) -> frozenset[str]:
    """Those outside `scan` and `cond` whose scale depends on another latent site."""

    def get_scales(posterior: Posterior, position: Sites) -> Sites:
        scales = {}
        for name, site in posterior.trace_model(position).items():
            if not is_latent(site) or site.get("_control_flow_done"):
                continue
            location_scale = find_location_scale(site["fn"])
            if location_scale is not None:
                scales[name] = location_scale.get_scale()
        return scales

    def dependent() -> dict[str, None]:
        captured = Function(jax.tree_util.Partial(get_scales, centred), "model").captured(
            position_spec
        )
        names = enumerate(sorted(captured.result.example()))
        return {name: None for n, name in names if captured.depends(slice(n, n + 1), slice(None))}

    return frozenset(jax.eval_shape(dependent))  # in a trace, its data is never computed


def _is_weighted(site: Site) -> bool:
    from numpyro.distributions import MaskedDistribution

    is_masked = any(isinstance(layer, MaskedDistribution) for layer in list_layers(site["fn"]))
    return is_masked or site["scale"] is not None


def _replace_base_log_prob(distribution: Any, log_prob: Array) -> Any:
    """Return a copy of `distribution` whose wrappers mask and sum a precomputed `log_prob`."""
    *wrappers, base = list_layers(distribution)
    replaced = copy.copy(base)
    replaced.log_prob = lambda *args, **kwargs: log_prob
    for wrapper in reversed(wrappers):
        inner = replaced
        replaced = copy.copy(wrapper)
        replaced.base_dist = inner
    return replaced


class NonCentredPosterior(Posterior):
    """A `Posterior` in which some sites have the coordinates z, where x = loc + scale * z.

    The model is not rewritten, so its handlers and shapes apply as in the centred form.

    Attributes:
        position_names: for each of those sites, the key of its z in a position.
    """

    position_names: tuple[tuple[str, str], ...] = static()

    def get_position_name(self, site_name: str) -> str:
        return dict(self.position_names).get(site_name, site_name)

    def is_non_centred(self, site_name: str) -> bool:
        return self.get_position_name(site_name) != site_name

    def compute_value(self, site: Site, coordinates: Array) -> Array:
        if not self.is_non_centred(site["name"]):
            return super().compute_value(site, coordinates)
        return find_location_scale(site["fn"]).transform(coordinates)

    def compute_latent_term(self, site: Site, coordinates: Array) -> Array:
        if not self.is_non_centred(site["name"]):
            return super().compute_latent_term(site, coordinates)
        location_scale = find_location_scale(site["fn"])
        prior = location_scale.prior
        family = location_scale.family

        # log p(x) is computed from z. Where scale is tiny, x rounds to loc, and a density that is
        # computed from x would be flat in z, and so improper.
        standard_log_prob = location_scale.compute_standard_log_prob(coordinates)
        if type(prior).log_prob is not family.log_prob:
            value = site["value"]
            standard_log_prob += prior.log_prob(value) - family.log_prob(prior, value)
        if not _is_weighted(site):
            return jnp.sum(standard_log_prob)  # the log Jacobian cancels exactly

        # `scale` and `mask` weight log p(x), and not the log Jacobian.
        log_jacobian = location_scale.compute_log_jacobian(coordinates)
        distribution = _replace_base_log_prob(site["fn"], standard_log_prob - log_jacobian)
        weighted_log_prob = compute_log_prob(site | {"fn": distribution})
        return jnp.sum(weighted_log_prob) + jnp.sum(log_jacobian)

    def convert_position(self, centred: Posterior, centred_position: Sites) -> Sites:
        """Return the position at which the sites have the values of `centred_position`."""
        trace = centred.trace_model(centred_position)
        position = dict(centred_position)
        for site_name, position_name in self.position_names:
            site = trace[site_name]
            del position[site_name]
            standard = find_location_scale(site["fn"]).standardize(site["value"])
            # A start in the middle of the priors can have scale 0, where every z gives x = loc.
            position[position_name] = jnp.where(jnp.isfinite(standard), standard, 0)
        return position


def _choose_position_names(
    centred: Posterior, site_names: frozenset[str], position_spec: Sites
) -> dict[str, str]:
    """Name each z as NumPyro's `LocScaleReparam` does. Checkpoints store these names."""
    from numpyro import handlers
    from numpyro.primitives import apply_stack

    position_names = {}
    used_names = set(position_spec)

    def choose_name(site: Site) -> None:
        if site["type"] != "sample" or site["name"] not in site_names:
            return
        # As a message, the name gets the prefixes of the enclosing `scope` handlers.
        message = {"type": "position_name", "name": f"{site['name']}_decentered", "value": ()}
        name = apply_stack(message)["name"]
        while name in used_names:
            name += "_"
        used_names.add(name)
        position_names[site["name"]] = name

    def run_model(posterior: Posterior, position: Sites) -> None:
        handlers.substitute(posterior.substitute_position(position), substitute_fn=choose_name)()

    jax.eval_shape(run_model, centred, position_spec)
    return position_names


def create_non_centred(
    centred: Posterior, site_names: frozenset[str], position_spec: Sites
) -> NonCentredPosterior:
    """Return `centred` with `site_names` non-centred. `position_spec` describes its position."""
    position_names = _choose_position_names(centred, site_names, position_spec)
    return NonCentredPosterior(
        model=centred.model,
        constrained_sites=centred.constrained_sites - site_names,
        angles=centred.angles,
        position_names=tuple(sorted(position_names.items())),
    )
