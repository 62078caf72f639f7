"""Short runs that look at the chains now and then, with the program that tuning uses."""

from typing import NamedTuple

import jax
import numpy as np

from jaxmh.base.arrays import Array, precise
from jaxmh.base.devices import fetch
from jaxmh.base.space import Space
from jaxmh.core.kernel import Kernel, Tallies
from jaxmh.core.noise import add_steps
from jaxmh.core.state import State
from jaxmh.engine.backends.choice import choose_backend
from jaxmh.engine.chains import Chains
from jaxmh.engine.cost import steps_in_a_chunk
from jaxmh.engine.faults import refuse_infinite
from jaxmh.engine.loop import Tile, enter, leave, mean_acceptance
from jaxmh.engine.supervisor import Supervisor

LOOKS = 16
_MOST_SEEN = 4096  # chains


def survey(chains: Chains, looks: int, gap: int) -> tuple[Chains, State, Tallies]:
    """Take `looks * gap` steps.

    Returns the chains, the first 4096's states with positions shaped (looks, entries, chains), and
    tallies, all in NumPy.
    """
    backend, chains = choose_backend(chains, chains.record)[0], chains.fetched()
    job, tile = enter(chains, chains.record)
    loop, space = backend.loop(job, tile, 1, None), Space.of_chains(tile.state.position)
    count, chunks = min(chains.num_chains, _MOST_SEEN), -(-gap // steps_in_a_chunk(chains))

    supervisor = chains.supervisor or Supervisor()

    def chunk(index: int, carry: tuple[Tile, State]) -> tuple[Tile, State]:
        (tile, seen), first, last = carry, index * gap // chunks, (index + 1) * gap // chunks
        for offset, length in supervisor.split_steps(last - first):
            tile = fetch(loop(job, tile, add_steps(chains.step, first + offset), length)[0])
        watched = jax.tree.map(lambda leaf: leaf[..., :count], tile.state)
        seen.position[index // chunks] = space.ravel(watched.position)
        seen.log_density[index // chunks] = watched.log_density
        return tile, seen

    seen = State(
        np.zeros((looks, space.size, count), space.dtype),
        np.zeros((looks, count), tile.state.log_density.dtype),
    )

    def acceptance(index: int, carry: tuple[Tile, State]) -> float:
        return mean_acceptance(chains.kernel, carry[0], (index + 1) * gap // chunks)

    loops = looks * chunks, looks * gap
    tile, seen = supervisor.repeat(*loops, chunk, (tile, seen), acceptance, optional=looks == 1)
    after = chains.replace(states=leave(job, tile), step=add_steps(chains.step, looks * gap))
    return after, seen, chains.kernel.of_the_chain(tile.tallies)


class Pilot(NamedTuple):
    """Unconstrained positions shaped (looks, entries, chains), `gap` steps apart."""

    points: Array
    log_densities: Array
    gap: int
    divergence_rate: float

    @property
    def pooled(self) -> Array:
        return np.concatenate(self.points, axis=1)

    @property
    def with_log_density(self) -> Array:
        """With the log density as one more entry, unless it is flat."""
        extra = [self.log_densities[:, None]] * bool(np.ptp(self.log_densities, axis=0).any())
        return precise(np.concatenate([self.points, *extra], axis=1))

    @property
    def drifting(self) -> bool:
        """Whether the chains' centre, spread or log density moved by more than noise."""
        x = self.with_log_density
        x -= np.median(x[-1], axis=-1, keepdims=True)
        values = np.concatenate([x, abs(x)], axis=1)
        change = values[-LOOKS // 4 :].mean(axis=0) - values[: LOOKS // 4].mean(axis=0)
        error = change.std(axis=-1) / change.shape[-1] ** 0.5
        chance = 5 + 32 / (change.shape[-1] - 1)  # Student's t, as rare as 5 sds of a normal
        drift = abs(change.mean(axis=-1))
        return bool(np.any((drift > chance * error) & (drift > 0.1 * values[-1].std(axis=-1))))

    @property
    def steps_per_draw(self) -> float:
        """Roughly the autocorrelation time of the slowest coordinate, in location or spread."""
        x = precise(self.points)
        x = np.concatenate([x, abs(x - x.mean(axis=(0, 2), keepdims=True))], axis=1)
        jumps = (np.diff(x, axis=0) ** 2).mean(axis=(0, 2))
        return float(
            self.gap * np.max(np.maximum(4 * x.var(axis=(0, 2)) / (jumps + 1e-300) - 1, 1))
        )

    @property
    def scattered(self) -> bool:
        """Whether some chain keeps far from the rest, as measured by their own scatter."""
        x = self.with_log_density
        away = abs(x.mean(axis=0) - np.median(x[-1], axis=-1, keepdims=True))
        return bool(np.any(away > 4 * np.median(x.std(axis=0), axis=-1, keepdims=True)))

    def sluggish(self, kernel: Kernel) -> bool:
        """Whether the kernel is far slower than it would be on a whitened normal target."""
        size, leapfrogs = self.points.shape[1], trajectory_length(kernel)
        if leapfrogs:
            return bool(leapfrogs * self.steps_per_draw > 8 * size**0.25 + 4)
        return bool(self.steps_per_draw > 10 * (size**0.5 if kernel.caches_gradient else size) + 10)


def trajectory_length(kernel: Kernel) -> float:
    """The longest of its moves', in steps; or zero."""
    efforts = [proposal.effort() for proposal in kernel.proposals if proposal.traits.trajectory]
    return max((effort.evaluations - 0.5 for effort in efforts), default=0)


@np.errstate(over="ignore")  # chains drift without end on an improper target
def run_pilot(chains: Chains, gap: int) -> tuple[Chains, Pilot]:
    chains, states, tallies = survey(chains, LOOKS, gap)
    refuse_infinite(chains.states.log_density == np.inf, chains)
    # A parameter may be huge, but one whose spread is as huge has no bulk.
    x, huge = precise(states.position), np.finfo(states.position.dtype).max ** 0.5
    escaped = ~(abs(x) < huge).all(axis=(0, 2)) & ~(x.std(axis=(0, 2)) < abs(x.mean(axis=(0, 2))))
    if escaped.any():
        names = np.array(chains.space.names())[escaped]
        raise FloatingPointError(
            f"Chains ran off towards infinity in {', '.join(names[:5])}. The target is probably "
            "improper there: give it a prior, or check the sign of the log density."
        )
    counts = [tally.divergent.mean() for tally in tallies if tally.divergent is not None]
    divergent = float(sum(counts)) / (LOOKS * gap)
    return chains, Pilot(states.position, states.log_density, gap, divergent)
