"""Trace a function, and part its program from its data."""

import contextlib
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmh.base.arrays import Array, PyTree, inside_trace, is_traced, on_host
from jaxmh.base.space import Space
from jaxmh.capture.bounds import find_index_error
from jaxmh.capture.convert import Converter
from jaxmh.capture.dataflow import DataflowGraph, DataValues
from jaxmh.capture.folding import in_numpy, is_folded
from jaxmh.capture.index_sites import mark_index_sites
from jaxmh.capture.narrowing import find_overflow_error, record_overflows
from jaxmh.capture.outline import Outliner
from jaxmh.capture.program import Program, intern
from jaxmh.capture.refs import discharge_refs, snapshot_refs
from jaxmh.capture.replay import Loops, bound, replay
from jaxmh.capture.settings import requires_x64

_REMEMBERED = 64
_FEW_OPERATIONS = 12


class _Recipe(NamedTuple):
    """A program, and how to make its data from a function's arrays, which it does not hold.

    Attributes:
        prelude: computes the variables `derived`, which depend on data alone.
        places: for the variables that are such arrays, which one.
        scalars: the values of the others.
        reusable: it serves every trace with the same outline, whatever its arrays.
        graph: the whole function, for the checks of its data.
        has_index_sites: the graph has indexing operations to check.
    """

    program: Program
    prelude: Program
    derived: list[int]
    places: dict[int, int]
    scalars: dict[int, Any]
    reusable: bool
    graph: DataflowGraph
    has_index_sites: bool

    def get_source_values(self, arrays: list[Any]) -> dict[int, Any]:
        """Return the values of the variables that no operation defines, other than arguments."""
        values = self.program.literals | self.prelude.literals | self.scalars
        return values | {variable: arrays[index] for variable, index in self.places.items()}

    def derive_values(self, source_values: dict[int, Any]) -> dict[int, Any]:
        if not self.derived:
            return {}
        return dict(zip(self.derived, _evaluated(self.prelude, source_values), strict=True))


_recipes: dict[Hashable, _Recipe] = {}
_lock = threading.Lock()


def _preserve_dtype(array: Array) -> Array:
    """A function may enable x64 locally. `jit` would narrow its 64-bit data if left in NumPy."""
    if isinstance(array, jax.Array) or jax.enable_x64.value or not requires_x64(array.dtype):
        return array
    with jax.enable_x64(True):
        return jax.device_put(array)


def _packed(program: Program, values: dict[int, Any]) -> list[Array]:
    def own(variable: int) -> Array:
        # A copy, since the owner may edit a NumPy array, and since JAX would go on handing out its
        # conversion of that array for as long as anyone holds it.
        value, dtype = values[variable], program.types[variable][1]
        return value if isinstance(value, jax.Array) else np.array(value, dtype)

    def vector(variables: list[int]) -> Array:
        entries, dtype = list(map(own, variables)), program.types[variables[0]][1]
        return (jax.numpy if is_traced(entries) else np).array(entries, dtype)

    return list(map(_preserve_dtype, [*map(own, program.arrays), *map(vector, program.scalars)]))


def _evaluated(prelude: Program, values: dict[int, Any]) -> list[Array]:
    """In NumPy as far as that will do, to spare a compilation. A few other operations are quicker
    to compile one by one than with all the rest."""
    block, types = prelude.entries[""].block, prelude.types
    made = prelude.literals | {v: values[v] for v in prelude.data}
    used = (types[v][1] for v in (*made, *(v for op in block.ops for v in op.outputs)))
    unfolded = (op for op in block.ops if not is_folded(op, types))
    others = {(op.kind, *(types[v] for v in op.inputs)) for op in unfolded}
    plain = all(isinstance(dtype, np.dtype) for dtype in used) and all(
        op.primitive for op in block.ops
    )
    if inside_trace() or not (on_host(made) and plain and len(others) <= _FEW_OPERATIONS):
        return replay(intern(prelude), "", Loops(), _packed(prelude, values), [])
    made = {v: np.asarray(x, types[v][1]) for v, x in made.items()}
    for op in block.ops:
        given = [made[v] for v in op.inputs]
        value = in_numpy(op, types, given)
        made.update(zip(op.outputs, bound(op, given) if value is None else [value], strict=True))
    return [np.asarray(made[v]) for v in block.outputs]


def _gradient(closed: Any, first: int, varied: tuple[int, ...]) -> Callable[..., Any]:
    def value(chosen: list[Array], leaves: list[Array]) -> Array:
        for number, leaf in zip(varied, chosen, strict=True):
            leaves[first + number] = leaf
        return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *leaves)[0]

    def with_gradient(*leaves: Array) -> tuple[Array, list[Array]]:
        found, slopes = jax.value_and_grad(value)([leaves[first + n] for n in varied], list(leaves))
        by_leaf = dict(zip(varied, slopes, strict=True))
        return found, [by_leaf.get(number) for number in range(len(leaves) - first)]

    return with_gradient


def _recipe(traces: dict[str, Any], arguments: Space, arrays: list[Any], count: int) -> _Recipe:
    """The first `count` of `arrays` are inputs of the traces. Those that a derivative rule closes
    over are added to the list."""
    converter = Converter()
    held = zip(arrays[:count], traces["value"][0].in_avals, strict=False)
    inputs = [converter.add_data(*pair) for pair in held]
    for name, (closed, result) in traces.items():
        pure = discharge_refs(closed)
        converter.add(name, pure, inputs, arguments.structure, jax.tree.structure(result))
    program = converter.program()
    derived = [v for v in program.data if v not in converter.values]
    prelude, initial_count = converter.prelude(derived), len(arrays)
    # An input may be the same object as a closed-over array in this call, and not in the next.
    known = {id(x): n for n, x in enumerate(arrays) if n >= count}
    places, scalars = dict(zip(inputs, range(count), strict=True)), {}
    for variable in {*program.data, *prelude.data} - {*derived, *inputs}:
        value = converter.values[variable]
        if variable in converter.scalars:
            scalars[variable] = value
        else:
            places[variable] = known.get(id(value), len(arrays))
            arrays += [value] * (id(value) not in known)
    reusable = len(arrays) == initial_count and not converter.embeds_data
    graph = DataflowGraph(converter.get_full_block("value"), converter.types)
    has_index_sites = any(op.index_site for op in graph.block.walk())
    return _Recipe(program, prelude, derived, places, scalars, reusable, graph, has_index_sites)


class Traced(NamedTuple):
    """`closed_over` is the data that was not among the function's own arrays."""

    program: Program
    data: list[Array]
    closed_over: list[Any]


def _get_recipe(
    closed: Any, result: PyTree, inputs: list[Any], arguments: Space, varied: tuple[int, ...] | None
) -> tuple[_Recipe, list[Any]]:
    """Return the recipe for a jaxpr, from the cache if possible, and the arrays that it takes."""
    count = len(inputs) - len(arguments.shapes)
    consts: list[Any] = []
    outliner = Outliner(consts, differentiated=varied is not None)
    options = varied, jax.default_matmul_precision.value, jax.enable_x64.value
    key = outliner(closed), arguments, jax.tree.structure(result), options
    arrays = [*inputs[:count], *consts]
    if (recipe := _recipes.get(key)) is not None:
        return recipe, arrays
    traces = {"value": (closed, result)}
    if varied is not None:
        gradient = jax.make_jaxpr(_gradient(closed, count, varied), return_shape=True)
        traces["gradient"] = gradient(*inputs)
    recipe = _recipe(traces, arguments, arrays, count)
    if outliner.complete and recipe.reusable:
        with _lock:
            _recipes[key] = recipe
            if len(_recipes) > _REMEMBERED:
                del _recipes[next(iter(_recipes))]
    return recipe, arrays


def _trace_and_check(
    function: Callable[..., PyTree],
    arrays: list[Any],
    arguments: Space,
    varied: tuple[int, ...] | None,
) -> Traced | Exception:
    inputs, count = [*arrays, *jax.tree.leaves(arguments.example())], len(arrays)
    # Left to itself, a GPU would round the factors of a product to 10 bits.
    with jax.default_matmul_precision(jax.default_matmul_precision.value or "highest"):
        with record_overflows(arrays) as overflows, mark_index_sites():
            # JAX caches a trace for as long as its function lives, and this one ends here.
            closed, result = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*inputs)
        recipe, arrays = _get_recipe(snapshot_refs(closed), result, inputs, arguments, varied)
    has_tracers = is_traced(arrays)
    values = recipe.get_source_values(arrays)
    if overflows:
        sources = [variable for variable in recipe.graph.block.reads if variable in recipe.places]
        with jax.core.eval_context():
            message = find_overflow_error(overflows, DataValues(recipe.graph, values), sources)
        if message:
            return ValueError(message)
    with contextlib.nullcontext() if has_tracers else jax.core.eval_context():
        tracers = {v: x for v, x in values.items() if isinstance(x, jax.core.Tracer)}
        values |= {v: jax.lax.stop_gradient(x) for v, x in tracers.items()}
        values |= recipe.derive_values(values)
        data = _packed(recipe.program, values)
    if recipe.has_index_sites:
        with jax.core.eval_context():
            message = find_index_error(DataValues(recipe.graph, values))
        if message:
            return IndexError(message)
    scalars = [value for _, value in sorted(recipe.scalars.items())]
    return Traced(intern(recipe.program), data, [*arrays[count:], *scalars])


def trace(
    function: Callable[..., PyTree],
    arrays: list[Any],
    arguments: Space,
    varied: tuple[int, ...] | None,
) -> Traced:
    """Of `function(*arrays, *leaves of the arguments)`.

    The gradient by the `varied` leaves is taken now, or a custom rule would be traced later.

    Raises:
        ValueError: data that can affect the result overflow their 32-bit dtype.
        IndexError: an index that follows from the data is out of range, and can affect the result.
    """
    outcome = _trace_and_check(function, arrays, arguments, varied)
    # A traceback that held the jaxpr would keep JAX's conversions of the NumPy arrays alive, and
    # JAX would reuse them after the user has corrected the arrays in place.
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
