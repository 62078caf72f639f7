"""Update every spin of an Ising or Potts model, many at a time."""

import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmh.base.arrays import Array, PyTree, is_traced, rows
from jaxmh.base.colouring import Stack, lay_out
from jaxmh.base.module import static
from jaxmh.base.space import Space
from jaxmh.base.threefry import Words, made_once, threefry
from jaxmh.core.acceptance import Rule, decide
from jaxmh.core.density import Density
from jaxmh.core.noise import Stream
from jaxmh.core.proposal import Proposal
from jaxmh.core.state import Info, State, moved_to
from jaxmh.core.target import Target
from jaxmh.core.traits import Traits

# A rule that accepts for sure at u = 1 flips a free spin at every sweep, and can trap a ring in
# a cycle of states. Leaving each site alone now and then makes every state reachable.
_SKIP = 0.05
_UNROLLED = 16  # neighbours that are summed in one kernel


class SpinModel(Density):
    """A log density of terms for sites and for edges, as a sweep reads it.

    Attributes:
        blank: a value that no spin has, and that adds nothing to its neighbours' terms.
        random_bits: for each site in a sweep: 16 for the accept step, and the rest for `proposed`.
    """

    edges: Array
    coupling: Array
    field: Array
    beta: Array
    offsets: Array  # node i's edges are entries offsets[i]:offsets[i + 1] of the next two
    neighbours: Array
    edge_numbers: Array
    graph: tuple[int, int] = static()  # the number of nodes, and a checksum of the edges

    blank = random_bits = 0

    @property
    def values(self) -> Array:
        """That a spin can take, in the narrowest type."""
        raise NotImplementedError

    def bond_change(self, new: Array, old: Array, other: Array) -> Array:
        """Of an edge's term, in units of its coupling."""
        raise NotImplementedError

    def site_term(self, sites: Array, values: Array) -> Array:
        raise NotImplementedError

    def proposed(self, old: Array, bits: Array) -> Array:
        """A symmetric move, which leaves `blank` as it is."""
        raise NotImplementedError

    @property
    def num_nodes(self) -> int:
        return self.graph[0]

    def structure(self) -> Self:
        return self.replace(edges=None, offsets=None, neighbours=None, edge_numbers=None)

    def default_kernel(self) -> "SpinSweep":
        return SpinSweep(self)


def entries(parameter: Array, indices: Array) -> Array:
    """Of a parameter that may be one number for all."""
    return parameter if parameter.ndim == 0 else jnp.asarray(parameter).at[indices].get(mode="clip")


class _Sweep(NamedTuple):
    """One sweep of some chains, whose spins are in the sweep's own order.

    Attributes:
        sites: the site in each row.
        key: each chain's, for the 16 leading bits of its sites' uniform numbers.
        rest: the part below those, as in `Stream.log_uniform`.
        unit: what makes their sum a threshold's exponential.
    """

    model: SpinModel
    beta: Array
    rule: Rule
    sites: Array
    key: Words
    rest: Array
    unit: Array

    def bits(self, first: Array, count: int) -> list[Array]:
        """From one hash for each of `count` rows after `first`, the bits of several sites."""
        counters = first + jnp.arange(count, dtype=np.uint32)[:, None]
        high, low, counters = jnp.broadcast_arrays(self.key[0][None], self.key[1][None], counters)
        words = threefry((high, low), (counters, jnp.zeros_like(counters)))
        # A CPU is faster with the hashes in a loop of their own. A GPU never stores them.
        words = lax.platform_dependent(*words, cpu=made_once, default=lambda *same: same)
        each = self.model.random_bits
        return [x >> shift & np.uint32(2**each - 1) for x in words for shift in range(0, 32, each)]

    def bond_changes(self, spins: Array, group: Stack, new: Array, old: Array) -> Array:
        model, width, dtype = self.model, len(group.edges), self.beta.dtype

        def of_slot(slot: Any) -> Array:
            others = rows(spins, group.neighbours[slot]).astype(np.int32)
            shape = (1,) * (others.ndim - 2) + old.shape
            gain = model.bond_change(new.reshape(shape), old.reshape(shape), others)
            if not model.coupling.ndim:
                return gain
            return entries(model.coupling, group.edges[slot][..., None]) * gain.astype(dtype)

        unrolled = 0 < width <= _UNROLLED
        total: Array = sum(map(of_slot, range(width))) if unrolled else of_slot(...).sum(axis=0)
        return total if model.coupling.ndim else model.coupling * total.astype(dtype)

    def steps(self, spins: Array, first: Array, group: Stack, bits: Array) -> Array:
        """What to add to the spins of the group's sites, which are the rows from `first`."""
        old, sites = (lax.dynamic_slice_in_dim(x, first, len(bits)) for x in (spins, self.sites))
        model, old, sites = self.model, old.astype(np.int32), sites[:, None]
        new = model.proposed(old, bits >> 16)
        change = self.bond_changes(spins, group, new, old)
        change += model.site_term(sites, new) - model.site_term(sites, old)
        leading = (bits & 0xFFFF).astype(np.int32).astype(np.float32)
        threshold = jnp.log((leading + self.rest[None]) * self.unit[None])
        return jnp.where(decide(self.beta * change, threshold, self.rule).accepted, new - old, 0)

    def update_group(self, carry: tuple[Array, Array, Array], group: Stack) -> tuple[Any, None]:
        """One hash serves a site in each part of the group, and one word takes their steps, so
        that one kernel can make the noise and use it."""
        spins, first, changes = carry
        parts, count = 64 // self.model.random_bits, group.neighbours.shape[1]
        each, field = -(-count // parts), 32 // parts
        # The last part reaches back over its neighbour, whose sites it leaves alone.
        starts = [min(start, count - each) for start in range(0, count, each)]
        packed, moved = np.int32(0), np.int32(0)
        for part, (start, bits) in enumerate(zip(starts, self.bits(first, each), strict=False)):
            own = Stack(*(x[:, start : start + each] for x in group))
            steps = self.steps(spins, first + start, own, bits)
            if overlap := part * each - start:
                steps = jnp.where(jnp.arange(each)[:, None] < overlap, 0, steps)
            packed |= (steps & 2**field - 1) << part * field
        packed = lax.optimization_barrier(packed)
        for part, start in enumerate(starts):
            steps = (packed << 32 - (part + 1) * field) >> 32 - field
            new = lax.dynamic_slice_in_dim(spins, first + start, each) + steps.astype(spins.dtype)
            spins = lax.dynamic_update_slice_in_dim(spins, new, first + start, 0)
            moved += (steps != 0).astype(np.int32)
        return (spins, first + count, changes + moved.sum(axis=0).astype(np.float32)), None


class SpinSweep(Proposal):
    """One step proposes to change every spin, one colour class of the graph at a time.

    Only the graph is taken from `model`. Couplings, fields and β are those of the chains' target,
    which must be a like model on the same edges. Under `barker` an `Ising` gets the heat bath;
    under any other rule each site sits out one sweep in twenty, which keeps the chain ergodic.
    """

    traits = Traits(own_support=True, sweep=True, warmup_steps=800)

    sites: Array
    rows: Array
    stacks: list[Stack]
    graph: tuple[int, int] = static()
    values: tuple[int, ...] = static()
    blank: int = static()

    def __init__(self, model: SpinModel) -> None:
        if not isinstance(model, SpinModel):
            raise TypeError(
                f"SpinSweep takes a jaxmh.Ising or Potts, but got {type(model).__name__}."
            )
        tables = (model.offsets, model.neighbours, model.edge_numbers)
        if is_traced(tables):
            raise TypeError("SpinSweep colours the graph on the host: build it outside jit.")
        sites, rows, stacks = lay_out(*map(np.asarray, tables))
        self._store(sites=sites, rows=rows, stacks=stacks)
        self._assign(graph=model.graph, values=tuple(model.values.tolist()), blank=model.blank)

    def bind(self, space: Space) -> tuple[Self, Space]:
        if (
            space.shapes != ((self.graph[0],),)
            or space.structure.num_nodes != 1
            or space.dtype.kind not in "if"
        ):
            raise TypeError(f"SpinSweep moves a flat vector of {self.graph[0]} spins, not {space}.")
        if space.dtype.kind == "i" and np.iinfo(space.dtype).max < self.values[-1]:
            raise TypeError(f"{space.dtype} cannot hold {len(self.values)} labels: use int32.")
        return self, space

    def _model(self, target: Target) -> SpinModel:
        model = target.structure
        alike = isinstance(model, SpinModel) and tuple(model.values.tolist()) == self.values
        if not alike or model.graph != self.graph or target.path:
            raise ValueError(
                "SpinSweep needs the target itself to be a like jaxmh.Ising or Potts on the same "
                "edges. For any other density on spins, use jaxmh.SingleSite([-1, 1])."
            )
        return model

    def check_target(self, target: Target, space: Space, proposals: tuple[Proposal, ...]) -> None:
        self._model(target)

    def uniform(self, random: Any, space: Space, count: int) -> tuple[Array, float]:
        drawn = random.choice(self.values, (count, space.size))
        return drawn, space.size * math.log(len(self.values))

    def scatter(self, stream: Stream, positions: Array, radius: Array, absolute: bool) -> Array:
        places = (0.5 + 0.5 * stream.centred_uniform(len(positions))) * len(self.values)
        drawn = np.array(self.values)[places.astype(int) % len(self.values)]
        return np.where(np.isin(positions, self.values), drawn, positions)

    def noise(self, stream: Stream, space: Space) -> tuple[Words, Array]:
        """A key for each chain's sites, and the low part of all their uniform numbers."""
        return stream.words(), stream.uniform()

    def working(self, state: State) -> State:
        """Only the spins, in the sweep's own order."""
        # XLA's CPU code handles bytes one by one unless there are 64 in a row.
        narrow = self.values[-1] < 127 and state.position.shape[-1] % 64 == 0
        sites, dtype = jnp.asarray(self.sites), np.int8 if narrow else np.int32
        spins = rows(state.position, sites.clip(0)).astype(dtype)
        return State(None, None, extra=jnp.where(sites[:, None] < 0, self.blank, spins))

    def resting(self, working: State, like: State, target: Target) -> State:
        position = rows(working.extra, self.rows).astype(like.position.dtype)
        return moved_to(target.evaluate(position), like, jnp.ones(position.shape[-1], bool))

    def update(
        self, noise: PyTree, state: State, target: Target, acceptance: Rule
    ) -> tuple[State, Info]:
        if state.position is not None:
            swept, info = self.update(noise, self.working(state), target, acceptance)
            return self.resting(swept, state, target), info
        (gate, (key, rest)), model = noise, self._model(target)
        heat_bath = acceptance.function is None and acceptance.name == "barker"
        unit = jnp.where(gate < jnp.inf, 2.0**-16 / (1 - (0 if heat_bath else _SKIP)), gate)
        beta = target.tempered(jnp.asarray(model.beta))
        sweep = _Sweep(model, beta, acceptance, self.sites, key, rest, unit)
        carry = (state.extra, jnp.zeros((), np.uint32), jnp.zeros_like(gate))
        for stack in self.stacks:
            carry, _ = lax.scan(sweep.update_group, carry, stack, unroll=len(stack.edges) <= 2)
        share = carry[2] / model.num_nodes
        return state.replace(extra=carry[0]), Info(
            share, share.astype(beta.dtype), jnp.isnan(share)
        )
