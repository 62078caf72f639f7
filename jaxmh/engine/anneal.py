"""Simulated annealing: the sampling loop under a rising β, keeping each chain's best state."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.base.arrays import Array, PyTree, chains_last, host_view, inside_trace, select
from jaxmh.base.inputs import as_count, as_positive
from jaxmh.base.module import Module
from jaxmh.base.space import Space
from jaxmh.base.xla import without_debugging
from jaxmh.core.kernel import Infos, Kernel
from jaxmh.core.noise import Stream
from jaxmh.core.state import State
from jaxmh.core.target import Target
from jaxmh.engine.advance import advance, require_countable
from jaxmh.engine.binding import keep_nothing
from jaxmh.engine.chains import Chains, placed, require_chains
from jaxmh.engine.faults import refuse_infinite
from jaxmh.kernels.tempering import heated, require_heatable


class Annealed(Module):
    """What `anneal` found."""

    position: PyTree
    log_density: Array
    chains: Chains


class _Annealing(Kernel):
    """Its states' `extra` is the best position and density so far, and the kernel's own."""

    betas: Array
    first_step: Array
    steps_per_beta: Array

    def __init__(self, chains: Chains, betas: Array, steps_per_beta: int) -> None:
        super().__init__(chains.kernel)
        require_heatable(self)
        self._assign(
            betas=betas, first_step=chains.step[0], steps_per_beta=np.uint32(steps_per_beta)
        )

    def noise(self, stream: Stream, space: Space) -> PyTree:
        beta = jnp.asarray(self.betas)[(stream.step_word - self.first_step) // self.steps_per_beta]
        return beta, heated(self.members[0], beta).noise(stream, space)

    def step(self, noise: PyTree, state: State, target: Target) -> tuple[State, Infos]:
        (beta, own_noise), (best, extra) = noise, state.extra
        state, infos = heated(self.members[0], beta).step(
            own_noise, state.replace(extra=extra), target.replace(beta=beta)
        )
        here = State(jax.tree.leaves(state.position), state.log_density)
        best = select(here.log_density > best.log_density, here, best)
        return state.replace(extra=(best, state.extra)), infos


@without_debugging
def anneal(chains: Chains, betas: Any, steps_per_beta: int = 1) -> Annealed:
    """Search for the target's maximum by sampling π^β for each of `betas` in turn. Pure.

    Scales are those for β = 1, and shrink as 1 / √β. The result has the best `position` that each
    chain visited, the target's own `log_density` there, and the `chains` as they were left.
    """
    require_chains(chains)
    betas = as_positive(list(betas) if isinstance(betas, tuple) else betas, "betas")
    if np.ndim(betas) != 1:
        raise ValueError("betas must be a schedule, such as np.geomspace(0.1, 100, 1000).")
    if chains.target.transform is not None:
        raise ValueError(
            "Under constraints= the chains' density includes a Jacobian, which moves its maximum. "
            "To anneal, drop them and return -inf outside the support."
        )
    each = as_count(steps_per_beta, "steps_per_beta")
    require_countable(len(betas) * each)
    form, states = chains.target.form, host_view(chains.states)
    held = form.space.ravel(chains_last(states.position)).T if form.packed else states.position
    extra = State(jax.tree.leaves(held), states.log_density), states.extra
    cooling = chains.replace(
        kernel=_Annealing(chains, betas, each), states=states.replace(extra=extra)
    )
    after = advance(cooling, len(betas) * each, record=keep_nothing(chains.target)).chains
    best, extra = after.states.extra
    if not inside_trace():
        refuse_infinite(best.log_density == np.inf)
    held = form.held.structure.unflatten(best.position)
    position = form.space.unravel_last(held) if form.packed else held
    after = after.replace(kernel=chains.kernel, states=after.states.replace(extra=extra))
    return placed(Annealed(position, best.log_density, after), like=chains.states)
