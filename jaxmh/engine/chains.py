"""`Chains`, everything a run needs."""

from typing import Any, Self

import jax
import numpy as np

from jaxmh.base.arrays import Array, PyTree, is_traced, to_jax
from jaxmh.base.devices import Placement, fetch, vary, varying_axes
from jaxmh.base.inputs import as_arrays
from jaxmh.base.module import Module, static
from jaxmh.base.space import Space
from jaxmh.base.xla import without_debugging
from jaxmh.capture.function import with_origins
from jaxmh.core.density import LogDensity
from jaxmh.core.kernel import Kernel, as_kernel
from jaxmh.core.proposal import Proposal
from jaxmh.core.state import State
from jaxmh.core.target import Target
from jaxmh.engine.binding import bind
from jaxmh.engine.starts import Evaluator, evaluate_starts, first_states
from jaxmh.engine.supervisor import Supervisor


class Chains(Module):
    """Many chains with their target, kernel and source of randomness, as one pytree.

    Attributes:
        states: a `State` whose leaves have the chain axis first.
        seed: two uint32 words derived from the key.
        step: the number of steps taken, as (low, high) uint32 words.
        backend: the one that was asked for, as in `start`.
    """

    states: State
    target: Target
    kernel: Kernel
    seed: Array
    step: Array
    supervisor: Supervisor | None = static(default=None)
    backend: str = static(default="auto")

    @property
    def num_chains(self) -> int:
        return int(self.states.log_density.shape[-1])

    @property
    def num_steps(self) -> int:
        """The steps taken so far. Not available in a trace."""
        require_chains(self)
        low, high = np.asarray(self.step).tolist()
        return int(low + (high << 32))

    @property
    def positions(self) -> PyTree:
        """Where the chains are, in the natural space; `states.position` is unconstrained."""
        batch_rank = self.states.log_density.ndim - 1

        def constrain(transform: Any, positions: PyTree) -> PyTree:
            return positions if transform is None else transform.forward(positions, 1)

        for _ in range(batch_rank):  # each run of a vmapped batch has its own bounds
            constrain = jax.vmap(constrain)
        return constrain(self.target.transform, self.states.position)

    @without_debugging
    def with_target(self, log_density: LogDensity, kernel: Kernel | Proposal | None = None) -> Self:
        """The same chains under a new log density, with all that they cache evaluated anew. Pure.

        Positions, constraints, the tuned kernel and the random numbers carry on. New data or
        weights of the same shape compile nothing.

        Args:
            kernel: a new one as well. `Gibbs` draws need this, since they belong to one target.
        """
        require_chains(self)
        old, extra = self.kernel, self.states.extra
        new = kernel or old.with_proposals(p.for_another_target() for p in old.proposals)
        target, new = bind(log_density, self.target.transform, as_kernel(new), self.space)
        if target.form.space != self.space:
            raise TypeError(
                f"This kernel moves {target.form.space}, but the chains hold {self.space}."
            )
        designs = [(k.copies, list(map(type, k.proposals))) for k in (old, new)]
        extra = extra if designs[0] == designs[1] else None
        target = placed(target, like=self.states)
        states = first_states(target, new, self.states.position, self.seed, self.step, extra)
        return placed(self.replace(target=target, kernel=new, states=states), like=self.states)

    @property
    def placement(self) -> Placement | None:
        """The devices over which the steps are split, as far as that can be seen."""
        return self.supervisor.placement if self.supervisor else Placement.of(self.states)

    @property
    def device(self) -> Any:
        """One of this process's that take the steps. In a trace, the default is assumed."""
        value = self.states.log_density
        if is_traced(value):
            return jax.local_devices()[0]
        if self.supervisor and self.supervisor.placement:
            return self.supervisor.placement.mesh.local_devices[0]
        if isinstance(value, jax.Array):
            return next(iter(value.sharding.addressable_devices))
        return jax.local_devices(backend="cpu")[0]

    @property
    def platform(self) -> str:
        return jax.default_backend() if is_traced(self.states.log_density) else self.device.platform

    @property
    def record(self) -> Any:
        """That of the run which is likely to follow. Steps that keep nothing use its program."""
        return self.supervisor.record if self.supervisor else self.target.default_record

    @property
    def space(self) -> Space:
        return self.target.form.space

    def refreshed(self) -> Self:
        """With log densities that are sums of changes evaluated anew. Such a sum keeps the rounding
        of its largest terms, and those of a bad start can be huge."""
        if not self.target.changes:
            return self
        given = self.states.position, self.seed, self.step, self.states.extra
        return self.replace(states=evaluate_starts(self.target, self.kernel, *given)[0])

    def subset(self, indices: Array) -> Self:
        return self.replace(states=jax.tree.map(lambda leaf: leaf[indices], self.states))

    def bare(self) -> Self:
        """With only what a run changes."""
        return self.replace(target=None, kernel=None, seed=None)

    def fetched(self) -> Self:
        """With states, kernel and random numbers in NumPy. The user's data stays where it is."""
        states, seed, step = fetch((self.states, self.seed, self.step))
        kernel = with_origins(fetch(self.kernel), self.kernel)
        return self.replace(states=states, kernel=kernel, seed=seed, step=step)

    def ready_to_loop(self) -> Self:
        """Inside the caller's `shard_map`, with states that vary wherever steps will make them."""
        axes = varying_axes((self.states, self.kernel, self.seed, self.step))
        return self.replace(states=vary(self.states, axes))


def placed(tree: PyTree, like: PyTree) -> PyTree:
    """`to_jax` of a tree that holds captured functions."""
    return with_origins(to_jax(tree, like), tree)


def as_positions(positions: PyTree) -> PyTree:
    positions = as_arrays(positions, "positions")
    counts = {leaf.shape[:1] for leaf in jax.tree.leaves(positions)}
    if len(counts) != 1 or counts == {()}:
        raise ValueError(
            "Every leaf of positions needs the same leading axis, one entry for each chain, but "
            f"got {Space.of(positions)}."
        )
    return positions


def as_backend(name: Any) -> str:
    if name not in ("auto", "xla", "fused"):
        raise ValueError(f'backend must be "auto", "xla" or "fused", but got {name!r}.')
    return name


def require_chains(chains: Any) -> None:
    if not isinstance(chains, Chains):
        raise TypeError(
            f"Expected the Chains of jaxmh.start or result.chains, not {type(chains).__name__}."
        )
    if chains.states.log_density.ndim != 1:
        raise ValueError(
            "These Chains were made under jax.vmap, so run them under jax.vmap too, or select one "
            "run with jax.tree.map(lambda x: x[0], chains)."
        )


def chains_at(
    seed: Array, target: Target, free: PyTree, kernel: Kernel, evaluator: Evaluator | None = None
) -> Chains:
    """New chains at positions in the space of this bound kernel."""
    states = first_states(target, kernel, free, seed, evaluator=evaluator)
    return Chains(states, target, kernel, seed, np.zeros(2, np.uint32))
