"""One step of one chain."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmh.base.arrays import PyTree, add_chain_axis, drop_chain_axis, host_view, is_traced, to_jax
from jaxmh.base.inputs import as_arrays
from jaxmh.base.space import Space
from jaxmh.base.xla import without_debugging
from jaxmh.capture.function import is_function
from jaxmh.core.acceptance import Acceptance
from jaxmh.core.density import LogDensity
from jaxmh.core.kernel import Kernel, as_kernel
from jaxmh.core.noise import stream_from
from jaxmh.core.proposal import Proposal
from jaxmh.core.state import NO_MEMO, Info, Memo, State
from jaxmh.core.target import Target
from jaxmh.engine.binding import bind
from jaxmh.engine.starts import first_states


class _Given(NamedTuple):
    """What the captures depend on.

    Attributes:
        nodes: the kernel's arrays and functions, which `design` puts together.
        sources: the leaves of the user's functions, which `forms` put together.
    """

    nodes: list[Any]
    design: Any
    sources: list[Any]
    forms: Any

    @classmethod
    def of(cls, log_density: LogDensity, kernel: Kernel, position: PyTree) -> "_Given":
        nodes, design = jax.tree.flatten(kernel, is_function)
        functions = list(filter(is_function, nodes))
        sources, structure = jax.tree.flatten((log_density, functions))
        sized = [*jax.tree.leaves(position), *(nodes if functions else [])]
        shapes = [(getattr(x, "shape", None), getattr(x, "dtype", None)) for x in sized]
        return cls(nodes, design, sources, (structure, design, shapes))

    def same_as(self, other: "_Given") -> bool:
        def same(new: Any, old: Any) -> bool:
            if type(new) is float and type(old) is float:
                return new.hex() == old.hex()  # == confuses 0.0 with -0.0
            return new is old or (type(new) in _BY_VALUE and type(new) is type(old) and new == old)

        return self.forms == other.forms and all(map(same, self.sources, other.sources))


_BY_VALUE = (int, bool, str, type(_Given.of))  # the last is that of a bound method


class _Captures(NamedTuple):
    given: _Given
    target: Target
    functions: list[Any]

    @classmethod
    def of(cls, given: _Given, target: Target, bound: Kernel) -> "_Captures":
        parts = target, list(filter(is_function, jax.tree.leaves(bound, is_function)))
        if is_traced(parts):
            return cls(given, *parts)
        with jax.core.eval_context():
            return cls(given, *to_jax(parts))

    @property
    def memo(self) -> Memo:
        """Tracers must not outlive their trace in it."""
        if is_traced((self.given.sources, self.target, self.functions)):
            return NO_MEMO
        return Memo(self._replace(given=self.given._replace(nodes=[])))


@without_debugging
def init(log_density: LogDensity, position: PyTree, proposal: Proposal | Kernel) -> State:
    """The state of one chain at `position`.

    It captures the log density and caches its value, so **call `init` again whenever the target
    changes**. Outside a trace, a start that the chain could not leave raises `ValueError`; inside
    one, its `log_density` is not finite.
    """
    position, kernel = as_arrays(position, "position"), as_kernel(proposal)
    target, bound = bind(log_density, None, kernel, Space.of(position))
    states = first_states(target, bound, jax.tree.map(operator.itemgetter(None), position))
    state = to_jax(jax.tree.map(operator.itemgetter(0), host_view(states)))
    captures = _Captures.of(_Given.of(log_density, kernel, state.position), target, bound)
    return state.replace(memo=captures.memo)


@without_debugging
def mh_step(
    key: Any,
    state: State,
    log_density: LogDensity,
    proposal: Proposal | Kernel,
    acceptance: Acceptance | None = None,
) -> tuple[State, Info]:
    """Propose a move and accept or reject it. Pure and jit-compiled.

    Args:
        key: a JAX key, fresh for every step and chain.
        state: from `init` or an earlier step **with the same target**.
        log_density: a function of one position that returns a scalar.
        proposal: a proposal, or any one-chain kernel.
        acceptance: the rule for a bare proposal, `metropolis` by default.
    """
    if not isinstance(state, State):
        raise TypeError(
            f"state must come from jaxmh.init(log_density, position, proposal), but got "
            f"{type(state).__name__}."
        )
    kernel, memo = as_kernel(proposal, acceptance), state.memo
    given, captures = _Given.of(log_density, kernel, state.position), memo.contents
    if captures is None or not given.same_as(captures.given):
        if np.ndim(state.log_density) or kernel.group_size > 1:
            raise ValueError(
                "mh_step moves one chain. Use jax.vmap for many, and jaxmh.run for ensembles."
            )
        captures = _Captures.of(given, *bind(log_density, None, kernel, Space.of(state.position)))
        memo = captures.memo
    functions = iter(captures.functions)
    nodes = [next(functions) if is_function(node) else node for node in given.nodes]
    moved, info = _step(key, state.replace(memo=NO_MEMO), captures.target, nodes, given.design)
    return moved.replace(memo=memo), info


@functools.partial(jax.jit, static_argnums=4)
def _step(key: Any, state: State, target: Target, nodes: Any, design: Any) -> tuple[State, Info]:
    kernel, space = design.unflatten(nodes).bind(Space.of(state.position))
    stream, state = stream_from(key, target.form.noisy), add_chain_axis(state)

    def initial(state: State) -> State:
        return kernel.initial_state(
            state.position, target, kernel.initial_extra(stream.fork(0), space)
        )

    if space != Space.of_chains(state.position) or (
        Space.of(jax.eval_shape(initial, state)).structure != Space.of(state).structure
    ):
        raise ValueError("This state was made for another proposal: call jaxmh.init again.")
    moved, infos = kernel.step(
        jax.lax.optimization_barrier(kernel.noise(stream, space)), state, target
    )
    return jax.lax.stop_gradient(drop_chain_axis((moved, _overall(kernel.of_the_chain(infos)))))


def _overall(infos: tuple[Info, ...]) -> Info:
    """For several moves: whether any was accepted, and the mean chance of those tried."""
    if len(infos) == 1:
        return infos[0]
    accepted = jnp.stack([info.accepted.astype(bool) for info in infos]).any(axis=0)
    chances = jnp.stack([info.accept_prob.astype(np.float32) for info in infos])
    tried = jnp.stack([jnp.ones(1, bool) if info.tried is None else info.tried for info in infos])
    nan = jnp.stack([info.nan for info in infos]).any(axis=0)
    return Info(accepted, chances.mean(axis=0, where=tried), nan, moves=infos)
