"""Independent draws from a heavy-tailed fit to the target, mixed with local steps."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.adapters.metric import Metric
from jaxmh.base.arrays import Array, matmul, namespace
from jaxmh.base.module import Module
from jaxmh.base.space import Space
from jaxmh.core.hooks import Effort
from jaxmh.core.noise import Stream
from jaxmh.core.proposal import Move, Proposal
from jaxmh.core.state import State
from jaxmh.core.target import Target
from jaxmh.core.traits import Traits
from jaxmh.proposals.random_walk import RandomWalk

_LOCAL_SHARE = 0.04
_DF = 4  # χ² with four degrees of freedom is the log of a product of two uniforms


def log_radial(square: Array, size: int, core: Array, tail: Array, tail_share: Array) -> Array:
    """Log density, at a squared radius, of a normal mixed with a Student-t, times (2π)^(size/2)."""
    xp, power = namespace(square, core), (_DF + size) / 2
    constant = math.lgamma(power) - math.lgamma(_DF / 2) - size / 2 * math.log(_DF / 2)
    normal = xp.log1p(-tail_share) - size * xp.log(core) - square * (0.5 / core**2)
    heavy = xp.log(tail_share) + constant - size * xp.log(tail)
    return xp.logaddexp(normal, heavy - power * xp.log(1 + square * (1 / (_DF * tail**2))))


class Margins(Module):
    """x = centre + spread · w · (1 + flare · |w|), with fields as columns.

    For normal w, a flare gives one side of one coordinate an exponential tail.
    """

    centre: Array
    spread: Array
    flare_below: Array
    flare_above: Array

    def _flared(self, values: Array) -> Array:
        return namespace(values).where(values < 0, -self.flare_below, self.flare_above) * values

    def forward(self, w: Array) -> Array:
        return self.centre + self.spread * w * (1 + self._flared(w))

    def inverse(self, x: Array) -> tuple[Array, Array]:
        """w for each column of x, and dx / dw in units of `spread`."""
        standard = (x - self.centre) * (1 / self.spread)
        slope = namespace(x).sqrt(1 + 4 * self._flared(standard))
        return 2 * standard / (1 + slope), slope


class Fit(Module):
    """The law of `margins.forward(factor @ z)`, where z has the density `log_radial`.

    With a leading axis on every field, it is a stack of such laws.
    """

    margins: Margins
    factor: Array
    inverse_factor: Array
    log_determinant: Array  # of the factor and the spreads
    core: Array
    tail: Array
    tail_share: Array

    def subset(self, chosen: Any) -> Self:
        return jax.tree.map(lambda field: field[chosen], self)

    def get_squared_radius(self, x: Array) -> Array:
        """Return |z|² for the columns of x without the flares, so that it scales with distance."""
        z = matmul(self.inverse_factor, (x - self.margins.centre) / self.margins.spread)
        return (z * z).sum(axis=-2)

    def log_density(self, x: Array) -> Array:
        """At the columns of x, times (2π)^(size/2)."""
        w, slope = self.margins.inverse(x)
        z = matmul(self.inverse_factor, w)
        shape = (field[..., None] for field in (self.core, self.tail, self.tail_share))
        radial = log_radial((z * z).sum(axis=-2), len(x), *shape)
        return radial - namespace(z).log(slope.prod(axis=-2)) - self.log_determinant[..., None]


class FittedMove(Proposal):
    """Mostly a fresh draw from a mixture of `fits`, one for each mode; now and then a random-walk
    step, so that a chain can always leave a place where the mixture is too thin.

    Attributes:
        max_radius: if set, fresh draws are made only from and to points within this radius of
            some fit, and the density is not evaluated at others.
    """

    fits: Fit
    weights: Array
    max_radius: Array = None

    traits = Traits(flat=True, warmup_steps=400)

    @property
    def ignores_position(self) -> bool:
        return True

    def effort(self) -> Effort:
        return Effort(dense=True, noise=1.5 + len(self.weights))

    def describe(self, details: list[str]) -> str:
        modes = f" to {len(self.weights)} modes" * (len(self.weights) > 1)
        return f"Independence move with a heavy-tailed fit{modes}, mixed with a random walk"

    def for_another_target(self) -> Proposal:
        """The fit would hold chains at the old target. A walk of its shape can follow the new."""
        if len(self.weights) > 1:
            return self
        fit = self.fits.subset(0)
        walk = RandomWalk(2.38 / len(fit.factor) ** 0.5 * fit.margins.spread[:, 0])
        return walk.replace(metric=Metric(fit.factor))

    def approximation(self) -> Self:
        return self

    def only(self, chosen: Any) -> Self:
        weights = self.weights[chosen]
        return type(self)(self.fits.subset(chosen), weights / weights.sum())

    def log_density(self, x: Array) -> Array:
        if len(self.weights) == 1:
            return self.fits.subset(0).log_density(x)
        xp = namespace(self, x)
        terms = xp.log(self.weights)[:, None] + self.fits.log_density(x)
        most = xp.maximum(terms.max(axis=0), -1e30)
        return most + xp.log(xp.exp(terms - most).sum(axis=0))

    def get_radius(self, x: Array) -> Array:
        """Return the radius of each column in the coordinates of the nearest fit."""
        return self.fits.get_squared_radius(x).min(axis=0) ** 0.5

    def likeliest(self, x: Array) -> Array:
        """On the host, the component that best explains each column."""
        return (np.log(self.weights)[:, None] + self.fits.log_density(x)).argmax(axis=0)

    def drawn(self, uniforms: Array, normal: Array, local: Array) -> Array:
        """A point for each column of this noise, or where `local` is set a step."""
        xp, (coin, first, second, pick) = namespace(self, normal), uniforms
        fit = self.fits.subset(0)
        if several := len(self.weights) > 1:
            which = (pick > xp.cumsum(self.weights)[:-1, None]).astype(np.int32).sum(axis=0)
            fit = jax.tree.map(lambda x: xp.moveaxis(xp.asarray(x)[which], 0, -1), self.fits)
            fit = fit.replace(margins=jax.tree.map(lambda x: x[:, 0], fit.margins))
        heavy = fit.tail * xp.sqrt(-_DF / 2 / xp.log(first * second))
        radius = xp.where(coin < fit.tail_share, heavy, fit.core)
        # Local steps take many sizes, since the places that need them can be narrow.
        z = xp.where(local, 3 / len(normal) ** 0.5 * first, radius) * normal
        w = (fit.factor * z).sum(axis=1) if several else matmul(fit.factor, z)
        return xp.where(local, fit.margins.spread * w, fit.margins.forward(w))

    def noise(self, stream: Stream, space: Space) -> tuple[Array, Array, Array]:
        coin, *others = (0.5 + 0.5 * stream.centred_uniform(4)).astype(space.dtype)
        normal, local = stream.normal(space.size).astype(space.dtype), coin > 1 - _LOCAL_SHARE
        drawn = self.drawn([coin / (1 - _LOCAL_SHARE), *others], normal, local)
        return local, drawn, self.log_density(drawn)

    def propose(self, noise: tuple[Array, Array, Array], state: State, target: Target) -> Move:
        (local, drawn, log_q), x = noise, state.position
        proposed = jnp.where(local, x + drawn, drawn)
        if self.max_radius is not None:
            # The condition is symmetric in the two points, so the move stays reversible.
            radius = jnp.maximum(self.get_radius(x), self.get_radius(drawn))
            is_allowed = local | (radius <= self.max_radius)
            proposed = jnp.where(is_allowed, proposed, x)
            log_q = jnp.where(is_allowed, log_q, -jnp.inf)
        candidate = target.evaluate(proposed)
        # Far enough out, the product of slopes overflows and log q reads -inf.
        correction = jnp.where(log_q > -jnp.inf, self.log_density(x) - log_q, -jnp.inf)
        return Move(candidate, jnp.where(local, 0, correction))
