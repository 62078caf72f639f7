"""Location-scale families as maps from a standard variable z to a value x."""

import functools
from typing import Any

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxmh.base.arrays import Array
from jaxmh.interop.numpyro.sites import get_base_distribution, get_base_support


class LocationScale:
    """x = loc + scale * z, for each element.

    Attributes:
        prior: the distribution of x, without wrappers.
        family: NumPyro's class of which `prior` is an instance, possibly through a subclass.
    """

    def __init__(self, prior: Any, family: Any) -> None:
        self.prior = prior
        self.family = family

    def get_scale(self) -> Array:
        return jnp.asarray(self.prior.scale)

    def transform(self, standard: Array) -> Array:
        return self.prior.loc + self.prior.scale * standard

    def standardize(self, value: Array) -> Array:
        return (value - self.prior.loc) / self.prior.scale

    def compute_log_jacobian(self, standard: Array) -> Array:
        """Return log |det dx/dz| for each event of `prior`."""
        return jnp.broadcast_to(jnp.log(self.prior.scale), standard.shape)

    def compute_standard_log_prob(self, standard: Array) -> Array:
        """Return the log density of z for each event of `prior`, if x follows `family`."""
        shape_parameters = set(self.family.arg_constraints) - {"loc", "scale"}
        parameters = {name: getattr(self.prior, name) for name in shape_parameters}
        return self.family(loc=0.0, scale=1.0, **parameters).log_prob(standard)


class LogLocationScale(LocationScale):
    """x = exp(loc + scale * z), for a standard normal z."""

    def transform(self, standard: Array) -> Array:
        return jnp.exp(super().transform(standard))

    def standardize(self, value: Array) -> Array:
        return super().standardize(jnp.log(value))

    def compute_log_jacobian(self, standard: Array) -> Array:
        return super().compute_log_jacobian(standard) + super().transform(standard)

    def compute_standard_log_prob(self, standard: Array) -> Array:
        from numpyro.distributions import Normal

        return Normal().log_prob(standard)


class MultivariateLocationScale(LocationScale):
    """x = loc + scale_tril @ z, for a standard normal vector z."""

    def get_scale(self) -> Array:
        # NumPyro's log density reads only the lower triangle.
        return jnp.tril(self.prior.scale_tril)

    def transform(self, standard: Array) -> Array:
        return self.prior.loc + jnp.einsum("...ij,...j->...i", self.get_scale(), standard)

    def standardize(self, value: Array) -> Array:
        solve = functools.partial(solve_triangular, lower=True)
        solve_batch = jnp.vectorize(solve, signature="(n,n),(n)->(n)")
        return solve_batch(self.get_scale(), value - self.prior.loc)

    def compute_log_jacobian(self, standard: Array) -> Array:
        diagonal = jnp.diagonal(self.prior.scale_tril, axis1=-2, axis2=-1)
        return jnp.broadcast_to(jnp.log(diagonal).sum(axis=-1), standard.shape[:-1])

    def compute_standard_log_prob(self, standard: Array) -> Array:
        from numpyro.distributions import Normal

        return Normal().log_prob(standard).sum(axis=-1)


def find_location_scale(distribution: Any) -> Any:
    """Return the `LocationScale` of a site's distribution, or None if its family has none."""
    from numpyro import distributions as dist

    map_types = {
        dist.Normal: LocationScale,
        dist.StudentT: LocationScale,
        dist.Cauchy: LocationScale,
        dist.Laplace: LocationScale,
        dist.Logistic: LocationScale,
        dist.Gumbel: LocationScale,
        dist.LogNormal: LogLocationScale,
        dist.MultivariateNormal: MultivariateLocationScale,
    }
    prior = get_base_distribution(distribution)
    for family, map_type in map_types.items():
        if not isinstance(prior, family):
            continue
        # The map is onto the support of the family, which a subclass may have narrowed.
        if type(get_base_support(prior)) is type(get_base_support(family)):
            return map_type(prior, family)
    return None
