"""`check_proposal`, and the checks that `sample` makes of what the user wrote."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxmh.base.arrays import Array, PyTree, chains_last, inside_trace
from jaxmh.base.blocks import Path, pick
from jaxmh.base.devices import fetch
from jaxmh.base.inputs import as_arrays
from jaxmh.base.module import is_shipped
from jaxmh.base.space import Space
from jaxmh.base.xla import without_debugging
from jaxmh.checking.draws import stays_positive
from jaxmh.checking.edits import wrong_change
from jaxmh.checking.examine import Finding, examine
from jaxmh.checking.invariance import drifts
from jaxmh.checking.jacobian import constraint_fault
from jaxmh.checking.prober import Prober, columns, log_densities
from jaxmh.core.acceptance import rule_fault
from jaxmh.core.density import LogDensity
from jaxmh.core.kernel import Kernel, as_kernel
from jaxmh.core.noise import seed_from, stream_aside
from jaxmh.core.proposal import Proposal, written_by_user
from jaxmh.core.target import Target
from jaxmh.engine.binding import bind_kernel, capture_target

# Operations in one of the hundred or so calls that a check makes.
_THOROUGH, _QUICK = 1e8, 1e7
_LARGEST = 10_000  # entries


@dataclasses.dataclass(frozen=True)
class Report:
    """What `check_proposal` found.

    Attributes:
        problems: what is wrong, in words.
        untested: what could not be tested, and why.
    """

    problems: tuple[str, ...]
    untested: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = [f"PROBLEM: {text}." for text in self.problems] or ["No problem was found."]
        return "\n".join([*lines, *(f"Not tested: {text}." for text in self.untested)])


def _overlap(space: Space, one: Path, other: Path) -> bool:
    places = space.structure.unflatten(range(len(space.shapes)))
    return bool(set(jax.tree.leaves(pick(places, one))) & set(jax.tree.leaves(pick(places, other))))


def _entries(space: Space, path: Path) -> Array:
    places = range(len(space.shapes))
    block = jax.tree.leaves(pick(space.structure.unflatten(places), path))
    return space.per_entry([place in block for place in places])


def _of_constrained(prober: Prober, anchors: Array, leaves: list[bool]) -> Iterator[Finding]:
    entries = prober.space.per_entry(leaves)
    if entries.any() and (name := stays_positive(prober, anchors[:, :1], entries)):
        yield Finding(
            "wrong",
            f"draw keeps {name} positive, but it acts in the unconstrained space, where a positive "
            "parameter is its logarithm. Move on all real numbers, or drop the constraint",
        )


def _of_invariance(kernel: Kernel, part: PyTree, seed: Array, budget: float) -> Iterator[Finding]:
    space = Space.of_chains(part)
    real = all(dtype.kind == "f" for dtype in space.dtypes)
    if not real or space.size > _LARGEST or any(p.traits.conditional for p in kernel.proposals):
        yield Finding("gap", "its effect over many steps, which is tested on real numbers alone")
    elif text := drifts(kernel, space, columns(space, part)[:, :1], seed, budget):
        hint = "A state of its own, such as a momentum, must be reversed by a rejection"
        yield Finding("wrong", text if kernel.members else f"{text}. {hint}")


def _parts(kernel: Kernel, path: Path = ()) -> Iterator[tuple[Kernel, Path]]:
    """The kernel and all within it, each with the block that it sees."""
    yield kernel, path
    for member in kernel.members:
        own = kernel.paths[0][: len(kernel.paths[0]) - len(kernel.members[0].paths[0])]
        yield from _parts(member, path + own)


def _findings(
    seed: Array, kernel: Kernel, target: Target | None, positions: PyTree, level: str
) -> Iterator[Finding]:
    """Of all moves at the `level` "thorough", and else of what the user wrote. A Gibbs draw need be
    accurate only where chains have "settled". The chain axis is last."""
    space, first = Space.of_chains(positions), jax.tree.map(lambda x: x[..., :1], positions)
    thorough = level == "thorough"
    budget = _THOROUGH if thorough else _QUICK

    def of_move(move: Any, path: Path) -> Iterator[Finding]:
        proposal, traits = move.proposal, move.proposal.traits
        part, own = pick(positions, path), target and target.on_block(path, first)
        doubted = own and own.knows_change(proposal, path) and (thorough or own.structure is None)
        if own and doubted and (text := wrong_change(proposal, own, part, seed, budget)):
            yield Finding("wrong", text)
        if not thorough and not (written_by_user(proposal) and (level or not traits.conditional)):
            return
        if traits.sweep:
            yield Finding("gap", "a sweep, which is not one reversible move")
        elif traits.conditional and own is None:
            yield Finding("gap", "the draw, for want of log_density=")
        elif (within := Space.of_chains(part)).size > _LARGEST:
            yield Finding("gap", f"a position of more than {_LARGEST} entries")
        else:
            alone = sum(_overlap(space, path, other) for other in kernel.paths) == 1
            prober = Prober(proposal, within, own, seed, budget, path)
            anchors = prober.anchors(columns(within, part))
            others = zip(kernel.proposals, kernel.paths, strict=True)
            for block in (x for p, x in others if p.traits.flat and not alone and not path):
                anchors = prober.off_zero(anchors, _entries(space, block))
            if target and alone and not traits.conditional:
                yield from _of_constrained(prober, anchors, target.constrained_leaves(path))
            yield from examine(prober, anchors, alone, thorough)
            if level and move.initial_extra(stream_aside(seed, 0 * seed, 1), within) is not None:
                yield from _of_invariance(move, part, seed, budget)

    for part, path in _parts(kernel):
        name = type(part if part.members else part.proposals[0]).__name__
        found: Iterator[Finding] = iter([])
        if not part.members:
            found = of_move(part, path)
        elif level and not is_shipped(part):
            found = _of_invariance(part, pick(positions, path), seed, budget)
        name += f" on {', '.join(map(repr, path))}" if path else ""
        yield from (Finding(kind, f"{name}: {text}") for kind, text in found)


def _of_constraints(seed: Array, target: Target, positions: PyTree) -> Iterator[Finding]:
    constraints = target.transform.of_leaves if target.transform else []
    for constraint, leaf in zip(constraints, jax.tree.leaves(positions), strict=False):
        users = constraint and not is_shipped(constraint)
        if constraint and users and (text := constraint_fault(constraint, leaf[0], seed)):
            yield Finding("wrong", f"{type(constraint).__name__}: {text}")


def require_sound(
    seed: Array, kernel: Kernel, target: Target, positions: PyTree, settled: bool
) -> tuple[str, ...]:
    """Raise if a part that the user wrote clearly fails near these positions, chain axis first.

    Returns what could not be tested.
    """
    untested = []
    with np.errstate(all="ignore"):
        found = itertools.chain(
            _of_constraints(seed, target, positions),
            _findings(seed, kernel, target, chains_last(positions), "settled" * settled),
        )
        for kind, text in found:
            if kind == "wrong":
                raise ValueError(
                    f"The chains would have the wrong law. {text}. jaxmh.check_proposal repeats "
                    "this test; if you have proved it mistaken, pass check=False."
                )
            untested += [text] * (kind == "gap")
    return tuple(untested)


@without_debugging
def check_proposal(
    key: Any,
    proposal: Proposal | Kernel,
    position: PyTree,
    *,
    log_density: LogDensity | None = None,
) -> Report:
    """Test, near `position`, that a proposal's draws agree with the correction that it states.

    The report has `.ok`, `.problems` in words, and what was `.untested`. A correct proposal fails
    with a chance under one in a million.

    Args:
        proposal: or a whole kernel, whose every move and acceptance rule is then tested.
        log_density: confines the test to the target's support. `Gibbs` draws and the changes of a
            `Local` target are tested against it.
    """
    if inside_trace():
        raise TypeError("check_proposal decides on the host: call it outside jit and vmap.")
    position = fetch(as_arrays(position, "position"))
    kernel, space = bind_kernel(as_kernel(proposal), Space.of(position), None)
    positions = jax.tree.map(lambda leaf: leaf[..., None], space.cast(position))
    if not np.isfinite(columns(space, positions)).all():
        raise ValueError("position must be finite.")
    target = None
    if log_density is not None:
        target = capture_target(log_density, None, kernel, space, gradients=False)
    if target and not np.isfinite(log_densities(target, positions)).all():
        raise ValueError("position must be in the target's support, but log_density is not finite.")
    found = [Finding("wrong", text) for text in map(rule_fault, kernel.rules) if text]
    with np.errstate(all="ignore"):
        found += _findings(fetch(seed_from(key)), kernel, target, positions, "thorough")
    return Report(
        tuple(finding.text for finding in found if finding.kind != "gap"),
        tuple(finding.text for finding in found if finding.kind == "gap"),
    )
