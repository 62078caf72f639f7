"""The contract: `lax.scan` for each of many chains, with each chain in a team of threads."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmh.base.arrays import Array, PyTree, key_as_words
from jaxmh.base.devices import vary, varying_axes
from jaxmh.base.space import Space
from jaxmh.capture.program import Type
from jaxmh.capture.tracing import Traced
from jaxmh.fusion.arrays import SMALL, Flat, Slot, Values, assign, computed, copy, in_memory
from jaxmh.fusion.cuda import ENTRY, Card
from jaxmh.fusion.estimate import WARP, Work, in_xla
from jaxmh.fusion.lowering import Lowering, traced
from jaxmh.fusion.source import Index, Source, Unsupported, c_type

Forms = tuple[Any, tuple[Type, ...], tuple[Type, ...]]

_MOST_PARAMETERS = 500  # pointers, in a kernel's 4 KiB
_MOST_AHEAD = 2 * SMALL  # entries of a later step's input that a thread holds
_UINT = np.dtype(np.uint32)

_HEAD = """\
#define TEAM {team}
template <class To, class From> __device__ inline To reread(From x) {{
  To y; memcpy(&y, &x, sizeof y); return y;
}}
extern "C" __global__ void {entry}({parameters}) {{
const long long chains = sizes[0];
const long long number = ((long long)blockIdx.x * blockDim.x + threadIdx.x) / TEAM;
const int rows = sizes[1], member = threadIdx.x % TEAM;
if (number >= chains * sizes[2]) return;
const long long set = number / chains, chain = number % chains;
const unsigned team = ~0u >> ({warp} - TEAM) << (threadIdx.x % {warp} - member);
"""


class Body(NamedTuple):
    """Leaves of the carry, and of what is kept, have the chain axis last. Nothing may mix chains.

    Attributes:
        step: `step(shared, carry, x) -> carry`.
        keep: `keep(shared, carry) -> (carry, row)`.
        inputs: `inputs(shared, first_carry, index) -> x`. Since it needs no earlier step, each
            member of a team can make it for another one.
    """

    step: Callable[[PyTree, PyTree, PyTree], PyTree]
    keep: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]
    inputs: Callable[[PyTree, PyTree, Array], PyTree] = lambda shared, carry, index: index


def in_xla_loop(
    body: Body, shared: PyTree, carry: PyTree, stride: Array, rows: int
) -> tuple[PyTree, PyTree]:
    """What a `FusedScan` computes."""

    def step(index: Array, now: PyTree) -> PyTree:
        return body.step(shared, now, body.inputs(shared, carry, index))

    def row(now: PyTree, first: Array) -> tuple[PyTree, PyTree]:
        return body.keep(shared, lax.fori_loop(first * stride, (first + 1) * stride, step, now))

    return lax.scan(row, carry, jnp.arange(rows, dtype=np.uint32))


def forms_of(shared: PyTree, carry: PyTree) -> Forms:
    """All that a kernel depends on."""
    held = jax.dtypes.canonicalize_dtype
    space = Space.of(shared)
    of_all = tuple(
        (x, held(dtype, True)) for x, dtype in zip(space.shapes, space.dtypes, strict=True)
    )
    own = tuple(((*x.shape[:-1], 1), held(x.dtype, True)) for x in jax.tree.leaves(carry))
    return jax.tree.structure((shared, carry)), of_all, own


def _inputs_read(function: Traced) -> set[int]:
    block = function.program.entries["value"].block
    read = set(block._replace(inputs=()).reads)
    return {number for number, variable in enumerate(block.inputs) if variable in read}


def _axis_order(shape: tuple[int, ...]) -> list[int]:
    """Of shared data in memory. A team divides the longest axis, and reads neighbouring words."""
    return sorted(range(len(shape)), key=shape.__getitem__)


def _laid_out(data: Array) -> Array:
    return key_as_words(jnp.transpose(data, _axis_order(np.shape(data))))


def _of_all(source: Source, name: str, form: Type) -> Values:
    order = _axis_order(form[0])
    memory = in_memory(source, (tuple(form[0][axis] for axis in order), form[1]), name)
    return Values(source, form, lambda index: memory([index[axis] for axis in order]), cheap=True)


def _of_a_chain(source: Source, name: str, form: Type) -> Flat:
    def load(place: Index) -> str:
        return source.variable(form[1], f"{name}[{place} * chains]", 1)

    return Flat(source, form, load)


def _store(name: str, values: Values, row: Index = 0) -> None:
    """All members of a team write the same numbers."""
    first, flat = f"(long long){row} * {values.size}", values.source.flat
    copy(values, lambda index: f"{name}[({first} + {flat(index, values.shape)}) * chains]")


def _forms_made(function: Traced) -> tuple[Any, list[Type]]:
    result = function.program.signature[1]
    return result.structure, list(zip(result.shapes, result.dtypes, strict=True))


def _made_in_turn(
    source: Source, held: list[Slot], number: str, make: Callable[[str], list[Values]]
) -> list[Values]:
    """The input of step `number`. Every `TEAM` steps, each member makes that of one of them."""
    with source.block(f"if ({number} % TEAM == 0)", shared=True):
        assign(held, make(f"{number} + member"))

    def passed(own: Values) -> Values:
        maker = f"{number} % TEAM"
        return computed(source, own.form, lambda i: source.of_member(own.dtype, own(i), maker))

    return [passed(slot.read()) for slot in held]


class FusedScan:
    """Takes `stride` steps for each row that it keeps.

    Nothing but the forms of `shared` and of one chain's carry is part of the kernel.

    Args:
        forms: from `forms_of(shared, carry)`.

    Raises:
        Unsupported: with the reason.
    """

    def __init__(self, body: Body, forms: Forms) -> None:
        self.forms = structure, of_all, own = forms

        def flat(function: Callable[..., PyTree], rest: Any, others: list[Type]) -> Traced:
            def of_leaves(*leaves: Array) -> PyTree:
                count = structure.num_leaves
                more = [rest.unflatten(leaves[count:])] if rest is not None else []
                return function(*structure.unflatten(leaves[:count]), *more)

            return traced(of_leaves, [*of_all, *own, *others])

        making = flat(body.inputs, jax.tree.structure(0), [((), _UINT)])
        stepping, keeping = flat(body.step, *_forms_made(making)), flat(body.keep, None, [])
        self._result, self._outputs = _forms_made(keeping)
        if any(not isinstance(dtype, np.dtype) for _, dtype in self._outputs):
            raise Unsupported("it keeps random keys")
        used = set().union(*map(_inputs_read, (making, stepping, keeping)))
        self._used = [n for n, form in enumerate(of_all) if n in used and 0 not in form[0]]
        lowering = self._write(making, stepping, keeping)
        source, self._tables = lowering.source, lowering.tables
        self._body = "\n".join(filter(None, source.lines))
        launches, operations = in_xla(stepping.program)
        operations += in_xla(making.program)[1]
        self.work = Work(source.alone, source.shared, source.joins, launches, operations)
        if len(self._parameters()) > _MOST_PARAMETERS:
            raise Unsupported("it has too many arrays")

    def _write(self, making: Traced, stepping: Traced, keeping: Traced) -> Lowering:
        lowering, (_, of_all, own) = Lowering(), self.forms
        source, count = lowering.source, len(own)
        shared = [_of_all(source, f"s{number}", form) for number, form in enumerate(of_all)]
        first = [_of_a_chain(source, f"c{number}", form) for number, form in enumerate(own)]
        slots, inputs = list(map(Slot.holding, first)), _forms_made(making)[1]
        sizes = [math.prod(shape) for shape, _ in inputs]
        ahead = max(sizes, default=0) <= SMALL and sum(sizes) <= _MOST_AHEAD
        held = [Slot(source, form) for form in inputs if ahead]

        def make(text: str) -> list[Values]:
            index = computed(source, ((), _UINT), lambda _: source.value(_UINT, text))
            return lowering.call(making, [*shared, *first, index])

        source.alone = 0  # only the loop counts
        with source.loop("rows", trips=1) as row:
            with source.loop("(int)stride[0]", trips=1) as turn:
                step = source.value(_UINT, f"{row} * stride[0] + {turn}")
                x = _made_in_turn(source, held, step, make) if ahead else make(step)
                now = [slot.read() for slot in slots]
                assign(slots, lowering.call(stepping, [*shared, *now, *x]))
            made = lowering.call(keeping, [*shared, *(slot.read() for slot in slots)])
            for number, values in enumerate(made[count:], count):
                _store(f"o{number}", values, row)
            assign(slots, made[:count])
        with source.block(trips=0):
            for number, slot in enumerate(slots):
                _store(f"o{number}", slot.read())
        return lowering

    def _parameters(self) -> list[tuple[str, Type]]:
        """After `sizes`. An empty array is left out."""
        _, of_all, own = self.forms
        named = [("stride", ((), _UINT)), *((f"s{n}", of_all[n]) for n in self._used)]
        named += [(f"t{n}", (x.shape, x.dtype)) for n, x in enumerate(self._tables)]
        named += [(f"c{n}", form) for n, form in enumerate(own)]
        named += [(f"o{n}", form) for n, form in enumerate(self._outputs)]
        return [(name, form) for name, form in named if math.prod(form[0])]

    def source(self, team: int, in_sets: Sequence[bool] = ()) -> str:
        """`in_sets` says which operands differ between the sets of chains that `vmap` makes."""
        declared, offsets = ["const int* __restrict__ sizes"], []
        for number, (name, (shape, dtype)) in enumerate(self._parameters()):
            declared.append(f"{'const ' * (name[0] != 'o')}{c_type(dtype)}* __restrict__ {name}")
            varies, own = name[0] == "o" or any(in_sets[number : number + 1]), name[0] in "co"
            kept = name[0] == "o" and int(name[1:]) >= len(self.forms[2])
            size = f"{math.prod(shape)}{' * chains' * own}{' * rows' * kept}"
            offsets.append(f"{name} += set * {size if varies else 0}{' + chain' * own};\n")
        head = _HEAD.format(team=team, entry=ENTRY, parameters=", ".join(declared), warp=WARP)
        return f"{head}{''.join(offsets)}{self._body}\n}}\n"

    def __call__(
        self, card: Card, team: int, shared: PyTree, carry: PyTree, stride: Array, rows: int
    ) -> tuple[PyTree, PyTree]:
        of_all, own = jax.tree.leaves(shared), jax.tree.leaves(carry)
        chains = own[0].shape[-1]
        operands = [jnp.asarray(stride, np.uint32), *(_laid_out(of_all[n]) for n in self._used)]
        operands = [jnp.asarray(x)[None] for x in (*operands, *self._tables, *own) if np.size(x)]
        results = [
            ((rows,) * (number >= len(own)) + (*shape[:-1], chains), dtype)
            for number, (shape, dtype) in enumerate(self._outputs)
        ]

        @jax.custom_batching.custom_vmap
        def launch(*operands: Array) -> list[Array]:
            """Each has a leading axis: of the sets, or of one that they share."""
            sets, sizes = max(map(len, operands)), [len(x) > 1 for x in operands]
            forms = [
                jax.ShapeDtypeStruct((sets, *x), dtype) for x, dtype in results if math.prod(x)
            ]
            counts = np.array([chains, rows, sets], np.int32)
            source = self.source(team, sizes)
            return list(card.launch(source, [counts, *operands], forms, sets * chains * team))

        launch.def_vmap(functools.partial(_as_more_sets, launch))
        made = iter(vary(launch(*operands), varying_axes(operands)))
        return self._result.unflatten(
            next(made)[0] if math.prod(x[0]) else jnp.zeros(*x) for x in results
        )


def _as_more_sets(launch: Any, count: int, batched: Sequence[bool], *operands: Array) -> Any:
    sets = max(x.shape[int(own)] for x, own in zip(operands, batched, strict=True))

    def merged(x: Array, own: bool) -> Array:
        if not own and len(x) == 1:
            return x
        x = x if own else x[None]
        return lax.collapse(jnp.broadcast_to(x, (count, sets, *x.shape[2:])), 0, 2)

    made = launch(*map(merged, operands, batched))
    return [x.reshape(count, sets, *x.shape[1:]) for x in made], [True] * len(made)
