"""Compare jaxprs and their parameters by what they compute."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal

from jaxmh.base.module import Constant
from jaxmh.base.xla import get_defjvps_rules
from jaxmh.capture.index_sites import get_index_site
from jaxmh.capture.provenance import is_jax_library_file
from jaxmh.capture.settings import get_settings

_TAKE_USERS_FUNCTIONS = ("control_flow", "experimental")  # such as `custom_root` and `odeint`


def is_jax_own(traced: Any) -> bool:
    """Whether a jaxpr or a rule is JAX's own, and so the same whatever the user has assigned."""
    source = getattr(traced, "jaxpr", traced).debug_info.func_filename or ""
    return is_jax_library_file(source) and not any(part in source for part in _TAKE_USERS_FUNCTIONS)


def _identify_jvp_rule(eqn: Any) -> Hashable:
    """Return a key for the rule of a `custom_jvp` call, or None if the gradient must be traced."""
    rule, primal = eqn.params["jvp_jaxpr_fun"], eqn.params["call_jaxpr"]
    if not is_jax_own(primal):
        return None
    if is_jax_own(rule):
        return rule.debug_info.func_src_info
    # `defjvps` wraps the rules of `jax.nn.relu` and those of users in the same function.
    rules = get_defjvps_rules(rule)
    if rules is None:
        return None
    files = [getattr(getattr(x, "__code__", None), "co_filename", "") for x in rules if x]
    return rules if all(map(is_jax_library_file, files)) else None


class Outliner:
    """Makes values that are equal where the originals are.

    Attributes:
        consts: if a list, it collects the arrays that jaxprs close over, which are then left out.
        differentiated: whether derivative rules affect what is computed.
        complete: False once a derivative rule is met that has yet to be traced.
        has_consts: True once a jaxpr is met that closes over an array.
    """

    def __init__(self, consts: list[Any] | None = None, differentiated: bool = True) -> None:
        self.consts, self.complete = consts, True
        self.differentiated = differentiated
        self.has_consts = False
        self._places: dict[int, int] = {}

    def __call__(self, value: Any) -> Hashable:
        if value is None or type(value) in (int, str):
            return value
        if isinstance(value, list | tuple):
            return tuple(map(self, value))
        if isinstance(value, dict):
            return tuple((name, self(x)) for name, x in value.items())
        if isinstance(value, float):  # == confuses 0.0 with -0.0, and no NaN with another
            return "float", value.hex()
        if isinstance(value, np.ndarray | np.generic):
            return value.dtype, value.shape, value.tobytes()
        return self._jaxpr(value) if hasattr(value, "eqns") else Constant(value)

    def _const(self, value: Any) -> Hashable:
        self.has_consts = True
        if self.consts is None:
            return self(value)
        if id(value) not in self._places:
            self._places[id(value)] = len(self.consts)
            self.consts.append(value)
        return self._places[id(value)]

    def _params(self, eqn: Any) -> Hashable:
        if eqn.primitive.name == "custom_jvp_call" and not self.differentiated:
            return self(eqn.params["call_jaxpr"])
        if "jvp_jaxpr_fun" in eqn.params and (rule := _identify_jvp_rule(eqn)):
            return self(eqn.params | {"jvp_jaxpr_fun": None}), rule
        self.complete &= not eqn.primitive.name.startswith(("custom_jvp", "custom_vjp"))
        return self(eqn.params)

    def _outline_operation(self, eqn: Any) -> Hashable:
        return eqn.primitive, self._params(eqn), get_settings(eqn.ctx), get_index_site(eqn)

    def _jaxpr(self, closed: Any) -> Hashable:
        jaxpr: Any = getattr(closed, "jaxpr", closed)
        numbers: dict[Any, int] = {}

        def name(atom: Any) -> Hashable:
            if not isinstance(atom, Literal):
                return numbers.setdefault(atom, len(numbers))
            return self._const(atom.val) if np.ndim(atom.val) else self(np.asarray(atom.val))

        def named(atoms: Sequence[Any]) -> Hashable:
            return tuple((name(atom), atom.aval) for atom in atoms)

        consts = tuple(map(self._const, getattr(closed, "consts", [])))
        inputs = named([*jaxpr.constvars, *jaxpr.invars])
        body = tuple(
            (self._outline_operation(eqn), named([*eqn.invars, *eqn.outvars])) for eqn in jaxpr.eqns
        )
        return consts, inputs, body, named(jaxpr.outvars)
