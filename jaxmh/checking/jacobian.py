"""Test a constraint of the user's own against its derivative."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.base.arrays import Array
from jaxmh.core.constraint import Constraint

_POINTS = 16
_LARGEST = 1000  # entries whose Jacobian is formed


@jax.jit
def _errors(constraint: Constraint, points: Array) -> tuple[Array, Array]:
    def of_one(free: Array) -> tuple[Array, Array]:
        x = constraint.forward(free)
        astray = abs(constraint.inverse(x) - free).max()
        # With more entries than `free`, the measure on the set is the user's to choose.
        if x.size != free.size or x.size > _LARGEST:
            return astray, 0 * astray
        matrix = jax.jacfwd(constraint.forward)(free).reshape(x.size, x.size)
        return astray, jnp.sum(constraint.log_jacobian(free)) - jnp.linalg.slogdet(matrix)[1]

    return jax.vmap(of_one)(points)


def constraint_fault(constraint: Constraint, free: Array, seed: Array) -> str | None:
    """Near `free`, one leaf of one position."""
    offsets = np.random.default_rng(seed).uniform(-1, 1, (_POINTS, *free.shape))
    astray, excess = map(np.asarray, _errors(constraint, (free + offsets).astype(free.dtype)))
    if np.median(astray) > 0.01 * (1 + abs(free).max()):
        return "inverse does not undo forward"
    excess = excess[np.isfinite(excess)]  # a constant does no harm
    if len(excess) and np.median(abs(excess - np.median(excess))) > 0.01 + 1e-4 * free.size:
        return "log_jacobian is not log |det d forward / d free|"
    return None
