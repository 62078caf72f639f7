"""Test what balance cannot: a state that a proposal keeps, and a kernel of the user's own.

Chains start from exact draws of the density exp(-x⁴), and must still follow it after many steps.
They are compared with fresh draws, so each difference is a fair coin times a size.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.base.arrays import Array, PyTree, chains_first, chains_last
from jaxmh.base.devices import fetch
from jaxmh.base.space import Space
from jaxmh.checking.evidence import FALSE_ALARM, beyond, sums_of
from jaxmh.checking.prober import affordable, columns
from jaxmh.core.kernel import Kernel
from jaxmh.engine.advance import advance
from jaxmh.engine.binding import bind
from jaxmh.engine.chains import Chains
from jaxmh.engine.starts import evaluate_starts

_STEPS = 24
_WIDTHS = (0.5, 0.8, 1.2, 2.0, 5.0)  # of the target, in steps; some reject often and some seldom


def _quartic(centre: PyTree, width: PyTree, x: PyTree) -> Array:
    """On a normal target, several mistakes all but cancel."""
    powers = jax.tree.map(lambda c, w, x: jnp.sum(((x - c) / w) ** 4), centre, width, x)
    return -sum(term.astype(np.float32) for term in jax.tree.leaves(powers))


def drifts(kernel: Kernel, space: Space, centre: Array, seed: Array, budget: float) -> str | None:
    """How the chains leave equilibrium, if they do. `centre` is one column."""
    random = np.random.default_rng(seed)
    count = affordable(10 * budget, 40 * _STEPS * space.size, kernel.group_size)

    def moved(x: Array, width: Array, steps: int) -> Array:
        quartic = jax.tree_util.Partial(
            _quartic, *(space.unravel(v[:, 0]) for v in (centre, width))
        )
        target, bound = bind(quartic, None, kernel, space)
        step = random.integers(2**32, size=2, dtype=np.uint32)
        states, _ = evaluate_starts(target, bound, chains_first(space.unravel(x)), seed, step)
        after = advance(Chains(states, target, bound, seed, step), steps).chains
        return columns(space, chains_last(fetch(after.states.position)))

    jumps = moved(centre.repeat(count, axis=1), np.full_like(centre, 1e15), 1) - centre
    step = np.sqrt((jumps**2).mean(axis=1, keepdims=True))

    def exact(width: Array) -> Array:
        sizes = random.gamma(0.25, size=(space.size, count)) ** 0.25
        return columns(
            space, space.unravel(centre + width * random.choice([-1, 1], sizes.shape) * sizes)
        )

    for factor in _WIDTHS if np.isfinite(step).all() else ():
        width = factor * space.size**0.25 * np.where(step > 0, step, 1)
        ends = moved(exact(width), width, _STEPS), exact(width)
        found, fresh = (((x - centre) / width).clip(-2, 2) for x in ends)
        differences = [(found**power - fresh**power).mean(axis=0) for power in (1, 2)]
        if beyond(sums_of(np.nan_to_num(differences)), FALSE_ALARM):
            return (
                f"chains that start in equilibrium move by {found.mean() / fresh.std():.2f} sd, "
                f"and their variance changes by {found.var() / fresh.var() - 1:+.0%}"
            )
    return None
