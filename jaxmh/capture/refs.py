"""Replace a function's mutable `jax.Ref`s by values."""

from typing import Any

import jax
from jax.extend.core import subjaxprs

from jaxmh.base.arrays import Array
from jaxmh.base.xla import discharge_state


def snapshot_refs(closed: Any) -> Any:
    """Return a jaxpr that closes over the current values of refs, in place of the refs.

    A closed-over ref is data like any other array: every evaluation starts from the value that it
    has now, and writes to it are visible only within that evaluation.
    """
    snapshots = {id(x): x[...] for x in closed.consts if isinstance(x, jax.Ref)}
    if not snapshots:
        return closed

    def evaluate_with_local_refs(*inputs: Array) -> list[Array]:
        consts = [jax.new_ref(snapshots[id(x)]) if id(x) in snapshots else x for x in closed.consts]
        return jax.core.eval_jaxpr(closed.jaxpr, consts, *inputs)

    return jax.make_jaxpr(evaluate_with_local_refs)(*closed.in_avals)


def _creates_refs(jaxpr: Any) -> bool:
    if any(eqn.primitive.name in ("new_ref", "empty_ref") for eqn in jaxpr.eqns):
        return True
    return any(map(_creates_refs, subjaxprs(jaxpr)))


def discharge_refs(closed: Any) -> Any:
    """Return a jaxpr without local refs. It loses custom rules, so differentiate it first."""
    return discharge_state(closed) if _creates_refs(closed.jaxpr) else closed
