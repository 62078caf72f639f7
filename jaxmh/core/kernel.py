"""The `Kernel` protocol, and `MH`, which makes a kernel of a proposal and a rule."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.base.arrays import Array, PyTree, default_float, select
from jaxmh.base.blocks import Path, pick
from jaxmh.base.module import Module
from jaxmh.base.space import Space
from jaxmh.core.acceptance import Acceptance, Rule, decide, draw_threshold, metropolis
from jaxmh.core.noise import Stream
from jaxmh.core.proposal import Move, Proposal
from jaxmh.core.state import Info, State, moved_to
from jaxmh.core.tally import Tally
from jaxmh.core.target import Target

Infos = tuple[Info, ...]
Tallies = tuple[Tally, ...]


class Kernel(Module):
    """A Markov transition that leaves the target invariant, made of other kernels.

    By default it applies its `members` in turn. A subclass writes `noise` and `step`.
    """

    members: tuple["Kernel", ...]

    outermost = False  # it cannot be a member of another
    copies = 1  # how many positions each chain moves in a step

    def __init__(self, *kernels: Any) -> None:
        if len(kernels) == 1 and isinstance(kernels[0], list | tuple):
            kernels = tuple(kernels[0])
        self.members = tuple(map(as_kernel, kernels))
        if not self.members:
            raise ValueError(f"{type(self).__name__} needs at least one kernel.")
        if any(member.outermost for member in self.members):
            raise TypeError(
                "ParallelTempering goes around the whole kernel, not inside a part, and cannot be "
                "tempered or annealed again."
            )

    def bind(self, space: Space) -> tuple[Self, Space]:
        """As `Proposal.bind`."""
        given, members = space, []
        for member in self.members:
            member, space = member.bind(space)
            members.append(member)
        bound = self.replace(members=tuple(members))
        if space == given:
            return bound, space
        paths = [path for member in members for path in member.paths]
        for proposal, path in zip(bound.proposals, paths, strict=True):
            before, after = (Space.of(pick(each.example(), path)) for each in (given, space))
            if proposal.traits.local_change and before != after:
                raise TypeError(
                    f"{type(proposal).__name__} moves integers that another kernel would make "
                    "real. Put that kernel in a jaxmh.Block of the real parts."
                )
        return Kernel.bind(bound, space)

    def initial_extra(self, stream: Stream, space: Space) -> PyTree:
        """What it keeps besides the position: by default, what its members do."""
        extras = tuple(member.initial_extra(stream, space) for member in self.members)
        return extras if jax.tree.leaves(extras) else None

    def noise(self, stream: Stream, space: Space) -> PyTree:
        """All the random numbers of one step: by default a list with each member's."""
        return [member.noise(stream, space) for member in self.members]

    def step(self, noise: PyTree, state: State, target: Target) -> tuple[State, Infos]:
        """The next state, and one `Info` for each move."""
        infos: Infos = ()
        for index, own_noise in enumerate(noise):
            state, more = self.step_member(index, own_noise, state, target)
            infos += more
        return state, infos

    def step_member(
        self, index: int, noise: PyTree, state: State, target: Target
    ) -> tuple[State, Infos]:
        """One step of a member. No gradient is kept, since another could make it stale."""
        member, extras = self.members[index], state.extra
        own = state.replace(extra=extras and extras[index])
        own, infos = member.step(noise, with_gradient(member, own, target), target)
        extras = extras and (*extras[:index], own.extra, *extras[index + 1 :])
        return own.replace(gradient=None, extra=extras), infos

    def map_moves(self, change: Callable[["MH"], "MH"]) -> Self:
        """The same kernel with each move changed, in the order written."""
        return self.replace(members=tuple(member.map_moves(change) for member in self.members))

    # The rest is for the library.

    @property
    def moves(self) -> tuple["MH", ...]:
        return tuple(move for member in self.members for move in member.moves)

    @property
    def paths(self) -> tuple[Path, ...]:
        """The block that each move acts on."""
        return tuple(path for member in self.members for path in member.paths)

    @property
    def proposals(self) -> tuple[Proposal, ...]:
        return tuple(move.proposal for move in self.moves)

    @property
    def rules(self) -> list[Rule]:
        return [move.acceptance for move in self.moves]

    @property
    def group_size(self) -> int:
        return math.lcm(*(proposal.traits.group_size for proposal in self.proposals))

    @property
    def caches_gradient(self) -> bool:
        return not self.members and self.proposals[0].traits.gradient

    def with_proposals(self, proposals: Iterable[Proposal]) -> Self:
        rest = iter(proposals)
        return self.map_moves(lambda move: move.replace(proposal=next(rest)))

    def map_inner(self, change: Callable[["Kernel"], "Kernel"]) -> "Kernel":
        """Change the kernel, or if it is `outermost` what it holds."""
        return change(self)

    def initial_state(self, positions: PyTree, target: Target, extra: PyTree) -> State:
        """`extra` is from `initial_extra`, or from earlier states under another target."""
        state = target.evaluate(positions, gradient=self.caches_gradient)
        summed = any(proposal.traits.local_change for proposal in self.proposals)
        rounding = jnp.zeros_like(state.log_density) if summed else None
        return state.replace(rounding=rounding, extra=extra)

    def blank_tallies(self, zeros: Array) -> Tallies:
        return tuple(tally for member in self.members for tally in member.blank_tallies(zeros))

    def of_the_chain(self, reports: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
        """Of the infos or tallies, one for each move: those of the chain that gives the draws."""
        return reports

    def blocks(self, positions: PyTree) -> list[PyTree]:
        """The positions as each move sees them."""
        picked = zip(self.proposals, (pick(positions, path) for path in self.paths), strict=True)
        return [Space.of_chains(x).ravel(x) if p.traits.flat else x for p, x in picked]

    def views(self, state: State, target: Target) -> list[State]:
        """The state as each move sees it: its block, with the gradient there if it needs one."""
        views = []
        for move, path in zip(self.moves, self.paths, strict=True):
            view = state.replace(position=pick(state.position, path))
            view = view.replace(extra=None) if self.members else view
            view = with_gradient(move, view, target.on_block(path, state.position))
            views.append(view.raveled() if move.proposal.traits.flat else view)
        return views

    def adapter(self, settings: list[Any]) -> Any:
        """What tunes the kernel itself, besides its proposals."""
        return None

    def describe(self) -> str:
        return "; ".join(move.describe() for move in self.moves)


def with_gradient(kernel: Kernel, state: State, target: Target) -> State:
    """The state with a gradient if the kernel caches one and it has none."""
    if state.gradient is not None or not kernel.caches_gradient:
        return state
    return state.replace(gradient=target.evaluate(state.position, gradient=True).gradient)


def accept_or_reject(
    move: Move, threshold: Array, state: State, target: Target, rule: Acceptance
) -> tuple[State, Info]:
    change = target.tempered(move.candidate.log_density - state.log_density)
    log_u = change + jnp.asarray(move.log_correction).astype(change.dtype)
    info = decide(log_u, threshold, rule).replace(energy_error=move.energy_error)
    if move.kinetic_energy is not None:
        gained = jnp.where(info.accepted, -log_u, 0)
        info = info.replace(
            energy=move.kinetic_energy.astype(gained.dtype) - state.log_density + gained
        )
    after = moved_to(move.candidate, state, info.accepted)
    if state.extra is None:
        return after, info
    if move.if_accepted is None or move.if_rejected is None:
        raise TypeError("A proposal with a state gives its Move if_accepted= and if_rejected=.")
    extra = select(info.accepted, move.if_accepted, move.if_rejected)
    extra = jax.tree.map(lambda new, old: new.astype(old.dtype), extra, state.extra)
    return after.replace(extra=select(threshold < jnp.inf, extra, state.extra)), info


class MH(Kernel):
    """A proposal with an acceptance rule.

    Args:
        proposal: any jaxmh proposal.
        acceptance: `metropolis`, `barker`, or a function from log u to log α(u) that satisfies
            α(u) = u·α(1/u).
    """

    proposal: Proposal
    acceptance: Rule
    lazy: Array  # the chance of sitting a step out, which `sample` sets against a period

    def __init__(self, proposal: Proposal, acceptance: Acceptance = metropolis) -> None:
        if isinstance(proposal, Kernel):
            raise TypeError("A combined kernel takes no rule: give each of its moves its own.")
        if not isinstance(proposal, Proposal):
            raise TypeError(
                f"Expected a proposal such as jaxmh.RandomWalk(0.5), but got {proposal!r}. Wrap a "
                "function of your own in jaxmh.Symmetric, jaxmh.Asymmetric or jaxmh.Independent."
            )
        self._assign(members=(), proposal=proposal, acceptance=Rule.of(acceptance), lazy=None)

    def bind(self, space: Space) -> tuple[Self, Space]:
        proposal = self.proposal
        if any(type(leaf) in (int, float) for leaf in vars(proposal).values()):
            proposal = _with_arrays(proposal, space)
        proposal, space = proposal.bind(space)
        return self.replace(proposal=proposal, acceptance=self.acceptance.captured()), space

    def _own(self, space: Space) -> Space:
        return space.flat if self.proposal.traits.flat else space

    def initial_extra(self, stream: Stream, space: Space) -> PyTree:
        return self.proposal.initial_extra(stream, self._own(space))

    def noise(self, stream: Stream, space: Space) -> PyTree:
        threshold = draw_threshold(stream)
        threshold = threshold if self.lazy is None else threshold - jnp.log1p(-self.lazy)
        own = self.proposal.noise(stream, self._own(space))
        return (threshold, own), stream.words() if stream.noisy else None

    def step(self, noise: PyTree, state: State, target: Target) -> tuple[State, Infos]:
        ((threshold, own), words), proposal = noise, self.proposal
        space, target = Space.of_chains(state.position), target.replace(words=words)
        if ravel := proposal.traits.flat and not space.is_flat:
            state, target = state.raveled(), target.replace(raveled=space)
        if proposal.update is None:
            move = proposal.propose(own, state, target)
            state, info = accept_or_reject(move, threshold, state, target, self.acceptance)
        else:
            state, info = proposal.update((threshold, own), state, target, self.acceptance)
        return state.unraveled(space) if ravel else state, (info,)

    def map_moves(self, change: Callable[["MH"], "MH"]) -> Any:
        return change(self)

    @property
    def moves(self) -> tuple["MH", ...]:
        return (self,)

    @property
    def paths(self) -> tuple[Path, ...]:
        return ((),)

    def blank_tallies(self, zeros: Array) -> Tallies:
        traits = self.proposal.traits
        of_trajectories = zeros if traits.trajectory else None
        remainder = zeros.astype(np.float32) if traits.sweep else None
        return (Tally(zeros, zeros, None, of_trajectories, of_trajectories, None, remainder),)

    def describe(self) -> str:
        effort = self.proposal.effort()
        metric = ["dense"] * effort.dense + [f"rank {effort.rank}"] * bool(effort.rank)
        return self.proposal.describe([*metric, f"{self.acceptance.name} rule"])


def _with_arrays(proposal: Proposal, space: Space) -> Proposal:
    """A subclass's fields may have been given as Python numbers. Its scale is a real one."""
    real = space.dtype if space.dtype.kind == "f" else default_float()
    as_array = functools.partial(np.asarray, dtype=real)
    if proposal.traits.scale:
        scale = vars(proposal)["scale"]
        proposal = proposal.replace(scale=as_array(scale) if type(scale) is int else scale)
    kinds: dict[type, Any] = {float: as_array, int: np.int32}
    return jax.tree.map(lambda x: kinds.get(type(x), lambda same: same)(x), proposal)


def as_kernel(kernel: Kernel | Proposal, acceptance: Acceptance | None = None) -> Kernel:
    """A bare proposal stands for `MH(proposal)`."""
    if not isinstance(kernel, Kernel):
        return MH(kernel, metropolis if acceptance is None else acceptance)
    if acceptance is not None:
        raise ValueError(
            "This kernel already has its acceptance rule. Give the rule once: either "
            "MH(proposal, acceptance=rule), or a bare proposal with acceptance=rule."
        )
    return kernel
