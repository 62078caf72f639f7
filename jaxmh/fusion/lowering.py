"""Write the source of a `Program`, operation by operation."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jaxmh.base.arrays import Array, PyTree, key_as_words
from jaxmh.base.space import Space
from jaxmh.capture.batching import Row
from jaxmh.capture.program import Block, Op, Program, Type
from jaxmh.capture.replay import data_of
from jaxmh.capture.settings import apply_settings
from jaxmh.capture.tracing import Traced, trace
from jaxmh.fusion import elementwise, indexing, sums, views
from jaxmh.fusion.arrays import (
    SMALL,
    Flat,
    Indices,
    Slot,
    Values,
    assign,
    computed,
    constant,
    copy,
    in_memory,
    stored,
)
from jaxmh.fusion.definitions import definition
from jaxmh.fusion.source import Index, Source, Unsupported, c_type, literal

Known = dict[int, Any]

UNKNOWN_TRIPS = 8
_UNCHANGED = {"copy", "device_put", "name", "pvary", "random_clone", "reshard", "stage"}
_UNCHANGED |= {"sharding_constraint", "stop_gradient", "reduce_precision", "optimization_barrier"}


def _written_as(source: Source, out: Type, text: Callable[[Indices], str]) -> Values:
    return computed(source, out, lambda index: source.value(out[1], text(index), 0))


def _wrapped(source: Source, op: Op, out: Type, words: Values) -> Values:
    """A key is one 64-bit number, laid out as its two words are."""
    joined = "(unsigned long long){1} << 32 | {0}".format
    return _written_as(source, out, lambda i: joined(words((*i, 0)), words((*i, 1))))


def _unwrapped(source: Source, op: Op, out: Type, keys: Values) -> Values:
    return _written_as(source, out, lambda i: f"{keys(i[:-1])} >> 32 * {i[-1]}")


def _where(flags: Values, new: Values, old: Values) -> Values:
    """The flags have the leading axes of both."""
    return _written_as(flags.source, new.form, lambda i: f"{flags(i)} ? {new(i)} : {old(i)}")


def _write_row(stack: str, form: Type, at: Index, row: Values) -> None:
    copy(row, lambda index: f"{stack}[{row.source.flat((at, *index), form[0])}]")


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(elementwise.NAMES, elementwise.elementwise),
    **indexing.RULES,
    **sums.RULES,
    **views.RULES,
    "random_wrap": _wrapped,
    "random_unwrap": _unwrapped,
}


def traced(function: Callable[..., PyTree], forms: Sequence[Type]) -> Traced:
    examples = [jax.ShapeDtypeStruct(*form) for form in forms]
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return trace(function, [], Space.of(examples), None)


class Lowering:
    """Writes one kernel's programs.

    Attributes:
        tables: the programs' large constants, which the kernel takes as `t0`, `t1` and so on.
    """

    def __init__(self) -> None:
        self.source = Source()
        self.tables: list[Array] = []
        self._definitions: dict[Hashable, Traced] = {}

    def _constant(self, value: Array, form: Type) -> Values:
        c_type(form[1])
        if value.size <= SMALL and value.shape == form[0]:
            return constant(self.source, value)
        self.tables.append(value)
        table = in_memory(self.source, form, f"((const {c_type(form[1])}*)t{len(self.tables) - 1})")

        def load(place: Index) -> str:
            known = isinstance(place, int) and value.shape == form[0]
            return literal(value.flat[place], form[1]) if known else table.load(place)

        return Flat(self.source, form, load)

    def call(self, function: Traced, arguments: Sequence[Values]) -> list[Values]:
        program, data = function.program, function.data
        values = data_of(program, list(map(np.asarray, map(key_as_words, data))))
        values = {v: x.stack[x.number] if isinstance(x, Row) else x for v, x in values.items()}
        known = {v: self._constant(x, program.types[v]) for v, x in values.items()}
        return self._run(program, program.entries["value"].block, arguments, known)

    def _run(
        self, program: Program, block: Block, arguments: Sequence[Values], known: Known
    ) -> list[Values]:
        known, ops = known | dict(zip(block.inputs, arguments, strict=True)), block.ops
        while ops:
            ops = self._as_far_as_sums(program, ops, known)
        return [known[v] for v in block.outputs]

    def _as_far_as_sums(self, program: Program, ops: list[Op], known: Known) -> list[Op]:
        """Write all that needs no long sum, and then those sums together. Returns the rest."""
        later, long_sums = [], {}
        for op in ops:
            if any(v not in known for v in op.reads):
                later.append(op)
                continue
            inputs, forms = [known[v] for v in op.inputs], [program.types[v] for v in op.outputs]
            if op.blocks:
                blocks = [functools.partial(self._run, program, b, known=known) for b in op.blocks]
                made = getattr(self, f"_{op.name}")(op, forms, inputs, *blocks)
            else:
                made = self._primitive(op, forms, inputs)
            if isinstance(made, sums.Sum) and made.takes_one_pass:
                long_sums[op.outputs[0]] = made
                continue
            made = sums.reduced(self.source, made) if isinstance(made, sums.Sum) else made
            known.update(zip(op.outputs, made if isinstance(made, list) else [made], strict=True))
        known.update(sums.in_few_passes(self.source, long_sums))
        assert long_sums or not later
        return later

    def _primitive(self, op: Op, forms: list[Type], inputs: list[Any]) -> Any:
        if op.name == "reduce_precision":
            held = np.finfo(forms[0][1])
            if op.params["mantissa_bits"] < held.nmant or op.params["exponent_bits"] < held.nexp:
                raise Unsupported("it reduces precision")
        if op.name in _UNCHANGED:
            return inputs
        if op.name == "complex":  # which holds two halves of one hash, and so is made in one pass
            return stored(elementwise.elementwise(self.source, op, forms[0], *inputs))
        if op.name in _RULES:
            return _RULES[op.name](self.source, op, forms[0], *inputs)
        for _, dtype in (*forms, *(x.form for x in inputs)):
            c_type(dtype)
        key = op.kind, *(x.form for x in inputs)
        if key not in self._definitions:
            with apply_settings(op.settings):
                self._definitions[key] = traced(definition(op), [x.form for x in inputs])
        return self.call(self._definitions[key], inputs)

    def _scan(self, op: Op, forms: list[Type], inputs: list[Values], body: Any) -> list[Values]:
        source, count, length = self.source, op.params["carried"], op.params["length"]
        slots = list(map(Slot.holding, inputs[:count]))
        stacks = [(source.array(x[1], math.prod(x[0])), x) for x in forms[count:]]
        if length:
            with source.loop(length) as turn:
                at = source.index(length - 1, "-", turn) if op.params["reverse"] else turn
                rows = [views.row(x, 0, at) for x in inputs[count:]]
                made = body([slot.read() for slot in slots] + rows)
                for stack, row in zip(stacks, made[count:], strict=True):
                    _write_row(*stack, at, row)
                assign(slots, made[:count])
        return [x.read() for x in slots] + [in_memory(source, form, name) for name, form in stacks]

    def _while(
        self, op: Op, forms: list[Type], inputs: list[Values], test: Any, body: Any
    ) -> list[Values]:
        source, slots = self.source, list(map(Slot.holding, inputs))
        with source.block("while (true)", UNKNOWN_TRIPS):
            carry = [slot.read() for slot in slots]
            going = test(carry)[0]
            some = sums.Sum(((), going.dtype), going.shape, lambda _, j: going(j), "or")
            source.emit(f"if (!{sums.reduced(source, some)()}) break;", 1)
            made = body(carry)
            if going.size > 1:  # it was vmapped, and those that are done stay as they are
                made = [_where(going, new, old) for new, old in zip(made, carry, strict=True)]
            assign(slots, made)
        return [slot.read() for slot in slots]

    def _cond(self, op: Op, forms: list[Type], inputs: list[Values], *branches: Any) -> Any:
        slots, which = [Slot(self.source, form) for form in forms], inputs[0]()
        for number, branch in enumerate(branches):
            test = f"if ({which} <= {number})" * (number < len(branches) - 1)
            with self.source.block("else " * (number > 0) + test):
                for slot, values in zip(slots, branch([]), strict=True):
                    copy(values, slot.entry)
        return [slot.read() for slot in slots]
