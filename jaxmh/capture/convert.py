"""Turn jaxprs into a `Program` and its data.

Calls are inlined, so no lazy derivative rule is left. Arrays and scalars become data at any depth.
Whatever depends on data alone is computed once, as XLA would have done for constants.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxmh.capture.addressing import READS, WRITES
from jaxmh.capture.batching import with_sums
from jaxmh.capture.folding import in_numpy
from jaxmh.capture.index_sites import get_index_site
from jaxmh.capture.outline import Outliner, is_jax_own
from jaxmh.capture.program import Block, Entry, Op, Program, Type, Variables
from jaxmh.capture.settings import get_settings, requires_x64

_CALLS = {"jit", "closed_call", "core_call", "eval_jaxpr", "checkpoint", "remat2"}
_CALLS |= {"custom_jvp_call", "custom_vjp_call"}
_VIEWS = {"broadcast_in_dim", "iota", "reshape", "slice", "squeeze", "platform_index", "pvary"}
_CHEAP_POWERS = (-2, -1, -0.5, 0.5, 1, 2, 3)  # which XLA rewrites if it sees them


class Converter:
    """Collects the entries of one program.

    Attributes:
        values: the data, as the function held it.
        invariant: the operations on data alone, in order.
        embeds_data: an operation's parameters hold a jaxpr with arrays, which are not in `values`.
    """

    def __init__(self) -> None:
        self.types: list[Type] = []
        self.values: dict[int, Any] = {}
        self.invariant: list[Op] = []
        self.embeds_data = False
        self._block_depth = 0
        self._entries: dict[str, Entry] = {}
        self._literals: dict[int, Any] = {}  # part of the program
        self.scalars: set[int] = set()  # numbers in the source, and what follows from them
        self._constant: set[int] = set()  # all that depends on no argument
        self._masks: set[int] = set()  # data that were boolean, and are now floating-point
        self._seen: dict[Hashable, int] = {}

    def _new(self, aval: Any) -> int:
        self.types.append((getattr(aval, "shape", ()), getattr(aval, "dtype", None)))
        return len(self.types) - 1

    def add_data(self, value: Any, aval: Any) -> int:
        """Return a new variable for `value`, even if the same object already has one."""
        variable = self._new(aval)
        self.values[variable] = value
        self._constant.add(variable)
        return variable

    def data(self, value: Any, aval: Any) -> int:
        """A closed-over value is held once, however often it is met."""
        if id(value) not in self._seen:
            self._seen[id(value)] = self.add_data(value, aval)
        return self._seen[id(value)]

    def _scalar(self, value: Any, in_program: bool) -> int:
        if in_program and (key := (value.dtype, value.tobytes())) in self._seen:
            return self._seen[key]
        variable = self.add_data(value := value.copy(), value)
        self.scalars.add(variable)
        if in_program:
            self._seen[key], self._literals[variable] = variable, value
        return variable

    def _telling(self, name: str, inputs: list[int]) -> bool:
        """Whether XLA makes far better code if it knows the second operand."""
        if name not in ("pad", "pow", "div", "rem") or inputs[1] not in self.scalars:
            return False
        value = self.values[inputs[1]]
        return name == "pad" or (
            value in _CHEAP_POWERS if name == "pow" else value.dtype.kind != "f"
        )

    def _is_movable(self, op: Op) -> bool:
        """A callback may raise and a while loop may not end, so both stay in their branch."""
        nested_ops = list(Block((), [op], ()).walk())
        if any(nested.pinned or "callback" in nested.name for nested in nested_ops):
            return False
        is_in_branch = self._block_depth > 1  # the entry's block is the first
        return not (is_in_branch and any(nested.name == "while" for nested in nested_ops))

    def _emit(self, op: Op, ops: list[Op]) -> Variables:
        scalar = op.outputs and not self.types[op.outputs[0]][0]
        if scalar and op.inputs and op.primitive and self.scalars.issuperset(op.inputs):
            value = in_numpy(op, self.types, [self.values[v] for v in op.inputs])
            if value is not None:
                return (self._scalar(value, all(v in self._literals for v in op.inputs)),)
        if self._is_movable(op) and self._constant.issuperset(op.reads):
            self._constant.update(op.outputs)
            self.invariant.append(op)
            if op.name not in _VIEWS:  # which cost nothing where they are used
                return op.outputs
        ops.append(op)
        return op.outputs

    def _block(self, closed: Any, outer: Sequence[int], own: bool) -> Block:
        """Its first inputs are the variables `outer`."""
        inputs = tuple(map(self._new, closed.in_avals[len(outer) :]))
        ops: list[Op] = []
        self._block_depth += 1
        outputs = self._inline(closed, [*outer, *inputs], ops, own)
        self._block_depth -= 1
        return Block(inputs, ops, outputs)

    def _control(self, eqn: Any, inputs: list[int], own: bool) -> tuple[Any, ...] | None:
        """The parameters, inputs and blocks of a loop or a branch."""
        name, p = eqn.primitive.name, eqn.params
        if name == "scan":
            body = p["jaxpr"]
            mapped = sum(
                a.aval.ndim > b.ndim for a, b in zip(eqn.invars, body.in_avals, strict=True)
            )
            carried = sum(
                a.aval.ndim == b.ndim for a, b in zip(eqn.outvars, body.out_avals, strict=True)
            )
            fixed = len(inputs) - mapped - carried
            params = {key: p[key] for key in ("length", "reverse", "unroll")} | {"carried": carried}
            return params, inputs[fixed:], [self._block(body, inputs[:fixed], own)]
        if name == "while":
            middle, last = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]
            test = self._block(p["cond_jaxpr"], inputs[:middle], own)
            return {}, inputs[last:], [test, self._block(p["body_jaxpr"], inputs[middle:last], own)]
        if name == "cond" and p.get("branches_platforms") is None:
            return {}, inputs[:1], [self._block(b, inputs[1:], own) for b in p["branches"]]
        return None

    def _is_mask(self, name: str, inputs: list[int], outputs: Variables) -> bool:
        if name in ("broadcast_in_dim", "reshape"):
            return inputs[0] in self._masks
        if name != "convert_element_type" or inputs[0] not in self._constant:
            return False
        return self.types[inputs[0]][1] == np.bool_ and self.types[outputs[0]][1].kind == "f"

    def _multiply_by_mask(self, eqn: Any, inputs: list[int], ops: list[Op]) -> Variables:
        """Emit a product with boolean data as a selection, or return () for any other product.

        XLA does so too, which makes False * NaN zero. It would not see the boolean here, since
        the conversion is computed once, outside the program.
        """
        avals = [atom.aval for atom in eqn.invars]
        if inputs[0] not in self._masks:
            inputs, avals = inputs[::-1], avals[::-1]
        if inputs[0] not in self._masks or eqn.outvars[0].aval.dtype != avals[1].dtype:
            return ()
        selection = jax.make_jaxpr(lambda mask, x: jnp.where(mask != 0, x, 0))(*avals)
        return self._inline(selection, inputs, ops, own=True)

    def _equation(self, eqn: Any, inputs: list[int], ops: list[Op], own: bool) -> Sequence[int]:
        name, params, primitive, blocks = eqn.primitive.name, eqn.params, eqn.primitive, []
        if name in _CALLS:
            called = params.get("jaxpr") or params["call_jaxpr"]
            return self._inline(called, inputs, ops, is_jax_own(called))
        if name == "custom_linear_solve":
            lengths = params["const_lengths"]
            first = lengths.matvec + lengths.vecmat
            needed = inputs[first : first + lengths.solve] + inputs[sum(lengths) :]
            return self._inline(params["jaxprs"].solve, needed, ops, own)
        if name == "mul" and (masked := self._multiply_by_mask(eqn, inputs, ops)):
            return masked
        outputs = tuple(self._new(v.aval) for v in eqn.outvars)
        if self._is_mask(name, inputs, outputs):
            self._masks.update(outputs)
        # A replayed program can be differentiated by its arguments, but not by its data.
        is_redundant_stop = name == "stop_gradient" and inputs[0] in self._constant
        same = name in ("convert_element_type", "copy") or is_redundant_stop
        if same and self.types[inputs[0]] == self.types[outputs[0]]:
            return inputs
        if self._telling(name, inputs):
            inputs[1] = self._scalar(self.values[inputs[1]], True)
        if control := self._control(eqn, inputs, own):
            primitive, (params, inputs, blocks) = None, control
        outliner, settings = Outliner(), get_settings(eqn.ctx)
        if any(requires_x64(self.types[v][1]) for v in (*inputs, *outputs)):
            settings = settings._replace(enable_x64=True)
        kind = primitive or name, outliner(params), settings
        self.embeds_data |= outliner.has_consts
        op = Op(
            name=name,
            primitive=primitive,
            params=params,
            kind=kind,
            inputs=tuple(inputs),
            outputs=outputs,
            blocks=tuple(blocks),
            pinned=bool(eqn.effects),
            settings=settings,
            index_site=get_index_site(eqn) if name in READS or name in WRITES else None,
        )
        return self._emit(op, ops)

    def _inline(self, closed: Any, inputs: Sequence[int], ops: list[Op], own: bool) -> Variables:
        """The numbers in JAX's `own` functions never change, and stay in the program."""
        jaxpr = getattr(closed, "jaxpr", closed)
        consts = zip(jaxpr.constvars, getattr(closed, "consts", []), strict=True)
        names = {variable: self.data(value, variable.aval) for variable, value in consts}
        names.update(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> int:
            if not isinstance(atom, Literal):
                return names[atom]
            aval: Any = atom.aval
            if aval.shape or not isinstance(aval.dtype, np.dtype):
                return self.data(atom.val, aval)
            with np.errstate(over="ignore"):  # a literal such as -1e300 stands for -inf
                return self._scalar(np.asarray(atom.val).astype(aval.dtype), own)

        for eqn in jaxpr.eqns:
            made = self._equation(eqn, list(map(read, eqn.invars)), ops, own)
            names.update(zip(eqn.outvars, made, strict=True))
        return tuple(map(read, jaxpr.outvars))

    def add(self, name: str, closed: Any, data: Sequence[int], arguments: Any, result: Any) -> None:
        """An entry whose jaxpr takes `data`, and then the arguments."""
        block = with_sums(self._block(closed, data, False).pruned(), self.types)
        self._entries[name] = Entry(block, arguments, result)

    def program(self) -> Program:
        return Program(self._entries, self.types, self._literals)

    def get_full_block(self, name: str) -> Block:
        """Return an entry's block, preceded by the operations on data alone that it needs."""
        block = self._entries[name].block
        return block._replace(ops=[*self.invariant, *block.ops]).pruned()

    def prelude(self, outputs: Sequence[int]) -> Program:
        """The program that makes these variables from `values`."""
        block = Block((), self.invariant, tuple(outputs)).pruned()
        return Program({"": Entry(block, None, None)}, self.types, self._literals)
