"""A user's function before and after it is captured."""

import pickle
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmh.base.arrays import Array, PyTree, is_traced, key_as_words
from jaxmh.base.module import Constant, Module, static
from jaxmh.base.space import Space
from jaxmh.base.xla import without_debugging
from jaxmh.capture.chainwise import on_chains
from jaxmh.capture.program import Block, Program
from jaxmh.capture.replay import Loops, replay
from jaxmh.capture.tracing import trace


class Function(Module):
    """A callable as it was given, with its arrays as leaves."""

    arrays: list[Any]
    constants: tuple[Constant | None, ...] = static()
    structure: Any = static()

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be a function, but got {type(function).__name__}.")
        leaves, self.structure = jax.tree.flatten(function)
        leaves = [leaf.to_numpy() if hasattr(leaf, "to_numpy") else leaf for leaf in leaves]
        # A network branches on its Python floats (a dropout rate); a Partial's are plain data.
        floats = (float,) if isinstance(function, jax.tree_util.Partial | Module) else ()
        traced = (jax.Array, np.ndarray, np.number, *floats)
        self.arrays = [leaf for leaf in leaves if isinstance(leaf, traced)]
        self.constants = tuple(None if isinstance(x, traced) else Constant(x) for x in leaves)

    def unwrap(self) -> Any:
        arrays = iter(self.arrays)
        return self.structure.unflatten(
            next(arrays) if constant is None else constant.value for constant in self.constants
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.unwrap()(*args, **kwargs)

    def captured(self, *forms: PyTree, **named: PyTree) -> "Captured":
        """Traced for arguments of these shapes and dtypes."""
        return capture(Origin(self, Space.of((forms, named)), None))


class Origin(NamedTuple):
    """What a capture is made from.

    Attributes:
        arguments: the form of (args, kwargs).
        gradient: if set, the numbers of the argument leaves by which the result's first leaf is
            to be differentiated.
    """

    function: Function
    arguments: Space
    gradient: tuple[int, ...] | None


class Captured(Module):
    """A function's program, with all that it read as leaves.

    Attributes:
        origin: not part of the pytree, so that no cache of JAX's holds the user's function. It is
            None after a trace.
        closed_over: likewise: if asked for, a checksum of the data that was not in its pytree.
    """

    data: list[Array]
    program: Program = static()
    origin = None  # type: Origin | None
    closed_over = 0

    @property
    def arguments(self) -> Space:
        return self.program.signature[0]

    @property
    def result(self) -> Space:
        return self.program.signature[1]

    def depends(self, results: slice, arguments: slice) -> bool:
        """Whether these leaves of its result depend on these leaves of its arguments."""
        block = self.program.entries["value"].block
        needed = Block((), block.ops, block.outputs[results]).pruned().reads
        return not set(needed).isdisjoint(block.inputs[arguments])

    def call(self, entry: str, loops: Loops, /, *args: Any, **kwargs: Any) -> Any:
        made = replay(self.program, entry, loops, self.data, jax.tree.leaves((args, kwargs)))
        return self.program.entries[entry].result.unflatten(made)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call("value", Loops(), *args, **kwargs)

    def on_chains(self, *args: Any) -> Any:
        """For arguments that have the chain axis last."""
        made = on_chains(self.program, "value", self.data, jax.tree.leaves(args), [])
        return self.result.structure.unflatten(made)

    @property
    def _early(self) -> tuple[int, ...]:
        """The leaves of the first argument, and of the keywords."""
        count, named = len(self.arguments.shapes), len(jax.tree.leaves(self.arguments.example()[1]))
        return 0, *range(count - named, count)

    def ahead(self, keys: Array, /, **kwargs: Any) -> list[Array]:
        """Of a function of a key and more: for each chain, the random numbers that do not depend
        on the rest."""
        return on_chains(self.program, (self._early, 0), self.data, [keys], jax.tree.leaves(kwargs))

    def completed(self, ahead: list[Array], /, *args: Any, **kwargs: Any) -> Any:
        given = jax.tree.leaves((args, kwargs, ahead))
        made = replay(self.program, (self._early, 1), Loops(), self.data, given)
        return self.result.structure.unflatten(made)

    def captured(self, *forms: PyTree, **named: PyTree) -> "Captured":
        """Itself, if it takes such arguments."""
        if (wanted := Space.of((forms, named))) == self.arguments:
            return self
        if self.origin is None:
            raise ValueError(
                f"This kernel's function was traced for {self.arguments}, and cannot take "
                f"{wanted}. Build the kernel again from your function."
            )
        return self.origin.function.captured(*forms, **named)

    def __reduce__(self) -> tuple[Any, ...]:
        """The data travels. The program is traced again, if the function can follow."""
        try:
            origin = pickle.dumps(self.origin)
        except Exception:  # whatever the function's own pickling raises
            origin = pickle.dumps(None)
        return _unpickled, (self.data, self.program.digest, origin)

    def __copy__(self) -> "Captured":
        return self

    def __deepcopy__(self, memo: Any) -> "Captured":
        return self


class _Lost(Program):
    """Stands for a program whose function did not survive pickling."""

    def __init__(self, digest: str) -> None:
        self.digest, self.calls_python = digest, True

    def __getattr__(self, name: str) -> Any:
        if name not in ("entries", "types", "signature"):
            raise AttributeError(name)
        raise ValueError(
            "These chains were pickled without a function of yours, which could not be pickled or "
            "has changed. Hand it over again: chains.with_target(log_density), or "
            "chains.with_target(log_density, kernel) if the kernel holds one too."
        )


def _unpickled(data: list[Array], digest: str, pickled: bytes) -> Captured:
    try:
        again = capture(pickle.loads(pickled))
    except Exception:  # the draws must arrive, whatever became of the function
        return Captured(data, _Lost(digest))
    return (
        again.replace(data=data)
        if again.program.digest == digest
        else Captured(data, _Lost(digest))
    )


def is_function(node: Any) -> bool:
    return isinstance(node, Function | Captured)


def with_origins(tree: PyTree, source: PyTree) -> PyTree:
    """Give a tree that was made from `source` the origins that flattening dropped."""
    known = list(filter(is_function, jax.tree.leaves(source, is_function)))
    if not known:
        return tree
    origins = (getattr(function, "origin", None) for function in known)
    nodes, structure = jax.tree.flatten(tree, is_function)
    nodes = [x.replace(origin=next(origins)) if is_function(x) else x for x in nodes]
    return jax.tree.unflatten(structure, nodes)


def checksum(arrays: Iterable[Array], total: int = 0) -> int:
    """Of those that this process can see."""
    for array in arrays:
        if not is_traced(array) and getattr(array, "is_fully_addressable", True):
            total = zlib.crc32(np.ascontiguousarray(key_as_words(array)).view(np.uint8), total)
    return total


@without_debugging
def capture(origin: Origin, checksummed: bool = False) -> Captured:
    function, arguments, varied = origin
    count = len(function.arrays)

    def flat(*leaves: Array) -> PyTree:
        args, kwargs = arguments.structure.unflatten(leaves[count:])
        return function.replace(arrays=list(leaves[:count]))(*args, **kwargs)

    program, data, closed_over = trace(flat, function.arrays, arguments, varied)
    return Captured(data, program).replace(
        origin=None if is_traced((data, function)) else origin,
        closed_over=checksum(closed_over) if checksummed else 0,
    )
