"""Check numerically that a non-centred posterior is the centred one in other coordinates."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.base.arrays import Array
from jaxmh.base.devices import fetch
from jaxmh.base.space import Space
from jaxmh.base.xla import without_debugging
from jaxmh.capture.function import Captured, Function
from jaxmh.interop.numpyro.decentring import NonCentredPosterior
from jaxmh.interop.numpyro.posterior import Posterior
from jaxmh.interop.numpyro.sites import Site, Sites, get_base_distribution

# The factor by which a difference may exceed the estimated rounding error of the log density.
_ROUNDING_FACTOR = 32


class _Comparison(NamedTuple):
    """Both forms of a model at one centred position.

    Attributes:
        position: the corresponding non-centred position.
        round_trip: the centred position to which `position` maps.
        density_error: the non-centred log density, minus the centred one and the log Jacobian.
        rounding_error: an estimate of the floating-point error in `density_error`.
    """

    position: Sites
    round_trip: Sites
    density_error: Array
    rounding_error: Array


class Verification(NamedTuple):
    """The result of `verify_non_centred`.

    Attributes:
        failure: the check that failed, or None if all passed.
        start: the start in non-centred coordinates.
    """

    failure: str | None
    start: Sites


def _differentiate_log_jacobian(
    function: Callable[[Array], Array], point: Array, event_size: int
) -> Array:
    """Return log |det| of a Jacobian that has one triangular block for each event.

    The diagonal takes `event_size` directional derivatives, so no Jacobian is stored.
    """
    events = point.reshape(-1, event_size)

    def sum_log_diagonal(index: Array) -> Array:
        tangent = jnp.zeros_like(events).at[:, index].set(1)
        _, derivative = jax.jvp(function, (point,), (tangent.reshape(point.shape),))
        diagonal = derivative.reshape(events.shape)[:, index]
        return jnp.log(jnp.abs(diagonal)).sum()

    return jax.lax.map(sum_log_diagonal, jnp.arange(event_size)).sum()


def _compute_centred_coordinates(
    non_centred: NonCentredPosterior, site: Site, coordinates: Array
) -> Array:
    from numpyro.distributions import biject_to

    return biject_to(site["fn"].support).inv(non_centred.compute_value(site, coordinates))


def _map_to_centred(non_centred: NonCentredPosterior, position: Sites) -> tuple[Sites, Array]:
    """Return the centred position, and the map's log Jacobian by automatic differentiation.

    A site's distribution depends only on earlier sites, so the Jacobian is block triangular and
    its determinant is the product of those of the sites.
    """
    trace = non_centred.trace_model(position)
    centred_position = dict(position)
    log_jacobians = []
    for site_name, position_name in non_centred.position_names:
        site = trace[site_name]
        coordinates = centred_position.pop(position_name)
        site_map = functools.partial(_compute_centred_coordinates, non_centred, site)
        centred_position[site_name] = site_map(coordinates)
        event_size = int(np.prod(get_base_distribution(site["fn"]).event_shape))
        log_jacobians.append(_differentiate_log_jacobian(site_map, coordinates, event_size))
    return centred_position, sum(log_jacobians)


def _perturb_last_bit(position: Sites) -> Sites:
    """Change each coordinate by about one rounding error, in a fixed pseudo-random direction."""
    generator = np.random.default_rng(0)

    def perturb(leaf: Array) -> Array:
        signs = generator.choice([-1, 1], leaf.shape)
        return leaf * (1 + signs * np.finfo(leaf.dtype).eps).astype(leaf.dtype)

    return jax.tree.map(perturb, position)


def _compare_forms(
    centred: Posterior, non_centred: NonCentredPosterior, centred_position: Sites
) -> _Comparison:
    position = non_centred.convert_position(centred, centred_position)
    round_trip, log_jacobian = _map_to_centred(non_centred, position)
    terms = jnp.stack(centred.compute_terms(round_trip))
    density_error = non_centred(position) - (terms.sum() + log_jacobian)

    perturbed_terms = jnp.stack(centred.compute_terms(_perturb_last_bit(round_trip)))
    input_error = jnp.abs(perturbed_terms - terms).sum()
    magnitude = jnp.abs(terms).sum() + jnp.abs(log_jacobian) + Space.of(position).size
    summation_error = jnp.finfo(terms.dtype).eps * magnitude
    return _Comparison(position, round_trip, density_error, input_error + summation_error)


@jax.jit
def _compare_each(compare: Captured, positions: Sites) -> _Comparison:
    return jax.lax.map(compare, positions)


def _get_draw_spec(posterior: Posterior, position_spec: Sites) -> Space:
    def compute_draw(traced_posterior: Posterior, position: Sites) -> Sites:
        return traced_posterior.natural(position)

    return Space.of(jax.eval_shape(compute_draw, posterior, position_spec))


def _find_failure(comparisons: _Comparison, positions: Sites) -> str | None:
    """The comparisons are written so that a NaN fails them."""
    for name, expected in positions.items():
        # The sum loc + scale * z can cancel, so its error is not relative to each element.
        magnitude = np.abs(expected).max(initial=1)
        tolerance = np.sqrt(np.finfo(expected.dtype).eps) * magnitude
        if not np.all(np.abs(comparisons.round_trip[name] - expected) <= tolerance):
            return f"the change of variables does not invert at the site {name!r}"
    error = np.abs(comparisons.density_error).max()
    tolerance = _ROUNDING_FACTOR * comparisons.rounding_error.max()
    if not error <= tolerance < np.inf:
        return f"the log densities differ by {error:.3g} (tolerance {tolerance:.3g})"
    return None


@without_debugging
def verify_non_centred(
    centred: Posterior, non_centred: NonCentredPosterior, start: Sites, positions: Sites
) -> Verification:
    """Check a change of variables against the original density, and convert the start.

    Args:
        centred: the original density.
        non_centred: the density under test.
        start: a centred position with a leading axis of size 1. It is converted, not checked.
        positions: centred positions of finite density, along a leading axis.

    Returns:
        The converted `start`, and a failure unless, at all `positions`, the draws have the same
        names and shapes, the map inverts, and the log densities differ by its log Jacobian.
    """
    centred_spec = Space.of(positions, slice(1, None)).example()
    compare = Function(jax.tree_util.Partial(_compare_forms, centred, non_centred), "model")
    captured = compare.captured(centred_spec)
    position_spec = captured.result.example().position
    expected_draw = _get_draw_spec(centred, centred_spec)
    actual_draw = _get_draw_spec(non_centred, position_spec)
    if actual_draw != expected_draw:
        return Verification(f"a draw is {actual_draw}, expected {expected_draw}", {})

    points = jax.tree.map(lambda *rows: np.concatenate(rows), start, positions)
    comparisons = fetch(_compare_each(captured, points))
    converted_start = jax.tree.map(lambda leaf: leaf[:1], comparisons.position)
    at_positions = jax.tree.map(lambda leaf: leaf[1:], comparisons)
    return Verification(_find_failure(at_positions, positions), converted_start)
