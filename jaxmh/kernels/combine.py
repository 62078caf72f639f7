"""Cycles, random mixtures and blocks of kernels."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.base.arguments import parse_flag, require_positive_fields
from jaxmh.base.arrays import Array, PyTree, on_host
from jaxmh.base.blocks import Path, pick, put
from jaxmh.base.inputs import as_positive
from jaxmh.base.module import static
from jaxmh.base.space import Space
from jaxmh.core.kernel import Infos, Kernel, Tallies
from jaxmh.core.noise import Stream
from jaxmh.core.proposal import Proposal
from jaxmh.core.state import Info, State
from jaxmh.core.target import Target


class Cycle(Kernel):
    """One step applies each of the kernels in turn."""

    def __init__(self, *kernels: Any) -> None:
        super().__init__(*kernels)


def _only_where(tried: Array, info: Info) -> Info:
    """An untried move has a threshold of +inf, so it was not accepted. Blank the rest too."""
    error = None if info.energy_error is None else jnp.where(tried, info.energy_error, 1)
    return info.replace(
        accept_prob=jnp.where(tried, info.accept_prob, 0),
        nan=info.nan & tried,
        energy_error=error,
        tried=tried if info.tried is None else info.tried & tried,
    )


class Mixture(Kernel):
    """One step applies one of the kernels, chosen at random.

    Args:
        weights: one positive number for each kernel, equal by default.
        shared: make one choice for all chains, and compute only that kernel. By default each
            chain chooses for itself, and a step costs as much as all the kernels together.
    """

    weights: Array
    shared: bool = static()

    def __init__(self, *kernels: Any, weights: Any = None, shared: bool = False) -> None:
        super().__init__(*kernels)
        weights = [1.0] * len(self.members) if weights is None else weights
        weights = as_positive(list(weights) if isinstance(weights, tuple) else weights, "weights")
        self._require_weight_for_each_member(weights)
        self.weights = (weights / weights.sum()).astype(np.float32)
        self.shared = parse_flag(shared, "shared")

    def _require_weight_for_each_member(self, weights: Array) -> None:
        if np.shape(weights) != (len(self.members),):
            raise ValueError(
                f"weights needs one number for each of the {len(self.members)} kernels."
            )

    def bind(self, space: Space) -> tuple[Self, Space]:
        self._require_weight_for_each_member(self.weights)
        require_positive_fields(self, "weights")
        parse_flag(self.shared, "shared")
        if on_host(self.weights) and not np.isclose(np.asarray(self.weights).sum(), 1):
            raise ValueError(
                f"Mixture.weights must sum to 1, but got {self.weights}. Only the constructor "
                "normalises them."
            )
        return super().bind(space)

    def noise(self, stream: Stream, space: Space) -> PyTree:
        coin = stream.uniform()
        coin = jnp.full_like(coin, stream.shared_uniform()) if self.shared else coin
        choice = (coin > jnp.cumsum(self.weights)[:-1, None]).astype(np.int32).sum(axis=0)
        noises = []
        for index, member in enumerate(self.members):
            with stream.only_for(choice == index):
                noises.append((choice == index, member.noise(stream, space)))
        return noises

    def step_member(
        self, index: int, noise: PyTree, state: State, target: Target
    ) -> tuple[State, Infos]:
        chosen, own_noise = noise
        step = functools.partial(super().step_member, index, own_noise, target=target)
        if self.shared:
            blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, state)[1])
            state, infos = jax.lax.cond(chosen[0], step, lambda same: (same, blank), state)
        else:
            state, infos = step(state)
        return state, tuple(_only_where(chosen, info) for info in infos)

    def blank_tallies(self, zeros: Array) -> Tallies:
        return tuple(tally.replace(tried=zeros) for tally in super().blank_tallies(zeros))


class Block(Kernel):
    """A kernel that moves one part of the position, with the rest held fixed.

    Args:
        name: a key of a dict, or a field or index of a tuple or list. The kernel then sees that
            value as its position. With a list of names it sees a dict of them.
    """

    path: Path = static()

    def __init__(self, name: Any, kernel: Kernel | Proposal) -> None:
        super().__init__(kernel)
        self._assign(path=(tuple(name) if isinstance(name, list | tuple) else name,))

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(self.path + path for path in super().paths)

    def _within(self, space: Space) -> Space:
        return Space.of(pick(space.example(), self.path))

    def bind(self, space: Space) -> tuple[Self, Space]:
        bound, inner = super().bind(self._within(space))
        return bound, Space.of(put(space.example(), self.path, inner.example()))

    def initial_extra(self, stream: Stream, space: Space) -> PyTree:
        return super().initial_extra(stream, self._within(space))

    def noise(self, stream: Stream, space: Space) -> PyTree:
        return super().noise(stream, self._within(space))

    def step(self, noise: PyTree, state: State, target: Target) -> tuple[State, Infos]:
        whole = state.position
        part = state.replace(position=pick(whole, self.path))
        part, infos = super().step(noise, part, target.on_block(self.path, whole))
        return part.replace(position=put(whole, self.path, part.position)), infos


def with_move(kernel: Kernel, proposal: Proposal) -> Kernel:
    """The kernel, and after each of its steps one of this bound proposal."""
    return kernel.map_inner(lambda inner: Cycle(inner, proposal))
