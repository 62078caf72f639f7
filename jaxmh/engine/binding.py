"""Where users' functions are handed over: bind the kernel, and capture the target for it."""

from collections.abc import Callable
from typing import Any

import jax

from jaxmh.base.arrays import Array, PyTree
from jaxmh.base.blocks import pick
from jaxmh.base.module import Module, is_shipped, static
from jaxmh.base.space import Space
from jaxmh.capture.function import Captured, Function, Origin, capture
from jaxmh.core.acceptance import require_valid
from jaxmh.core.constraint import Constraints
from jaxmh.core.density import LogDensity, Unconstrained, as_density, as_log_value
from jaxmh.core.kernel import Kernel
from jaxmh.core.noise import example_key
from jaxmh.core.state import State
from jaxmh.core.target import Form, Target

Record = Callable[[State], PyTree]


def _natural_space(transform: Constraints | None, space: Space) -> Space:
    if transform is None:
        return space
    return Space.of(jax.eval_shape(Constraints.forward, transform, space.example()))


def bind_kernel(
    kernel: Kernel, space: Space, transform: Constraints | None
) -> tuple[Kernel, Space]:
    """With its functions captured, and the space with the dtypes that it needs."""
    kernel, space = kernel.bind(space)
    if any(proposal.traits.conditional for proposal in kernel.proposals):
        whole = _natural_space(transform, space)
        kernel = kernel.with_proposals(p.with_position(whole) for p in kernel.proposals)
    return kernel, space


def _takes_vectors(kernel: Kernel) -> bool:
    """Whether the whole kernel works as well on flat positions, which cost fewer operations."""
    if not kernel.members:
        return kernel.proposals[0].traits.flat
    plain = is_shipped(kernel) and kernel.copies == 1 and not any(kernel.paths)
    return plain and all(map(_takes_vectors, kernel.members))


def _varied_leaves(kernel: Kernel, space: Space) -> tuple[int, ...]:
    numbers = space.structure.unflatten(range(len(space.shapes)))
    pairs = zip(kernel.proposals, kernel.paths, strict=True)
    blocks = [pick(numbers, path) for proposal, path in pairs if proposal.traits.gradient]
    return tuple(n for n in sorted(set(jax.tree.leaves(blocks))) if space.dtypes[n].kind == "f")


class _Change(Module):
    change: Function
    name: str = static()

    def __call__(self, *args: PyTree) -> Array:
        return as_log_value(self.change(*args), self.name)


def _changes(log_density: LogDensity, kernel: Kernel, form: Form) -> dict[str, Captured]:
    changes: dict[str, Captured] = {}
    proposal: Any
    for proposal, path in zip(kernel.proposals, kernel.paths, strict=True):
        name = proposal.traits.local_change
        if name and path == form.edited and (change := as_density(log_density).change(name)):
            edit = proposal.example_edit(pick(form.natural.example(), path).dtype)
            function = Function(_Change(Function(change, name), name), name)
            changes[proposal.change_name] = function.captured(form.natural.example(), *edit)
    return changes


def capture_target(
    log_density: LogDensity,
    transform: Constraints | None,
    kernel: Kernel,
    space: Space,
    gradients: bool = True,
) -> Target:
    """With the gradients and the changes that this bound kernel will ask for."""
    function, known = Function(log_density, "log_density"), as_density(log_density)
    packed = _takes_vectors(kernel) and len(set(space.dtypes)) == 1
    constrained = [c is not None for c in transform.of_leaves] if transform else None
    form = Form(
        space,
        _natural_space(transform, space),
        packed,
        tuple(constrained or known.constrained(space)),
        known.noisy,
        () if known.edited_block is None else (known.edited_block,),
    )
    varied = () if known.noisy or not gradients else _varied_leaves(kernel, space)
    arguments = Space.of(((form.held.example(), *[example_key()] * known.noisy), {}))

    def captured(guarded: bool) -> Captured:
        free = Unconstrained(function, transform, space if packed else None, guarded)
        gradient = ((0,) if packed else varied) if varied else None
        return capture(Origin(Function(free, "log_density"), arguments, gradient))

    density = captured(False)
    density = captured(True) if transform and density.program.calls_python else density
    changes = _changes(log_density, kernel, form)
    target = Target(density, form, transform, changes, known.structure(), None)
    turns = [c.turn if c else None for c in transform.of_leaves] if transform else []
    if (record := known.default_record()) and (recorder := capture_record(record, target)):
        target, turns = (
            target.replace(default_record=recorder),
            known.turns(recorder.result) or turns,
        )
    if used := known.used():
        target = target.replace(used=Function(used, "used").captured(form.natural.example()))
    return target.replace(turns=turns) if any(turns) else target


def bind(
    log_density: LogDensity, transform: Constraints | None, kernel: Kernel, space: Space
) -> tuple[Target, Kernel]:
    """Both checked against each other. The settled space is the target's."""
    kernel, space = bind_kernel(kernel, space, transform)
    require_valid(kernel.rules)
    target = capture_target(log_density, transform, kernel, space)
    for proposal, path in zip(kernel.proposals, kernel.paths, strict=True):
        if proposal.traits.own_support and any(target.constrained_leaves(path)):
            raise ValueError(
                f"{type(proposal).__name__} assumes its own support, but under constraints= "
                "kernels move in an unconstrained space. Drop the constraints, or use RandomWalk."
            )
    as_density(log_density).note_unused(set(target.changes))
    return target, kernel


class _ReadsMoreError(Exception):
    pass


class _PositionAndDensity(State):
    """Most records read no more, and their programs then serve every kernel."""

    def __getattribute__(self, name: str) -> Any:
        if name in ("gradient", "rounding", "extra"):
            raise _ReadsMoreError
        return super().__getattribute__(name)


class _OfNaturalState(Module):
    """A record of one chain's state as the user thinks of it, without the Jacobian."""

    record: Function
    transform: Constraints | None
    packed: Space | None = static()

    def __call__(self, position: PyTree, log_density: Array, *more: PyTree) -> PyTree:
        state = State(position, log_density, *more)
        state = state if self.packed is None else state.unraveled(self.packed)
        if self.transform is not None:
            log_density -= self.transform.log_jacobian(state.position).astype(log_density.dtype)
            natural = self.transform.forward(state.position)
            state = state.replace(position=natural, log_density=log_density, gradient=None)
        state = state if more else _PositionAndDensity(state.position, state.log_density)
        return jax.tree.map(jax.numpy.asarray, self.record(state))


def capture_record(record: Record | None, target: Target, states: Any = None) -> Captured | None:
    """A function of the fields of a state as the loop holds it. None keeps positions.

    Given chains' `states`, it may read more than the position and its log density.
    """
    if record is None:
        return target.default_record
    form, function = target.form, Function(record, "record")
    natural = _OfNaturalState(function, target.transform, form.space if form.packed else None)

    def captured(*more: PyTree) -> Captured:
        arguments = form.held.example(), target.density.result.example()[0], *more
        return capture(Origin(Function(natural, "record"), Space.of((arguments, {})), None), True)

    try:
        return captured()
    except _ReadsMoreError:
        one = Space.of(states, slice(1, None)).example() if states else State(None, None)
    packed = form.packed and one.gradient is not None
    return captured(form.held.example() if packed else one.gradient, one.rounding, one.extra)


def is_own(record: Captured | None, target: Target) -> bool:
    """Whether the user chose this record."""
    default = target.default_record
    return record is not None and (default is None or record.program is not default.program)


def keep_nothing(target: Target) -> Captured | None:
    return capture_record(lambda state: None, target)
