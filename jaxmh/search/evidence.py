"""`log_evidence`: the normalising constant, by importance sampling or by annealing (Neal, 2001)."""

import itertools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmh.base.arrays import Array, inside_trace, precise
from jaxmh.base.devices import fetch
from jaxmh.base.module import Module
from jaxmh.base.xla import without_debugging
from jaxmh.core.kernel import MH
from jaxmh.core.noise import seed_from
from jaxmh.core.target import Target
from jaxmh.diagnostics.problems import ConvergenceWarning
from jaxmh.engine.binding import bind
from jaxmh.engine.chains import Chains, require_chains
from jaxmh.engine.cost import step_work
from jaxmh.engine.probing import make_tolerant
from jaxmh.engine.result import Result
from jaxmh.engine.starts import evaluate_starts
from jaxmh.kernels.tempering import require_heatable
from jaxmh.proposals.hamiltonian import HMC
from jaxmh.proposals.random_walk import RandomWalk
from jaxmh.search.surface import Surface
from jaxmh.tuning.fitting import exact_draws, fit_mixture, normal_mixture
from jaxmh.tuning.pilot import run_pilot, survey
from jaxmh.tuning.warmup import tune

_FINE = 0.002  # the standard error at which importance sampling stops
_GOAL = 0.01  # the one that spares annealing
_DISCRETE_GOAL = 0.05
_WORK = 3e11  # operations that annealing may take
_PATHS = 256  # annealed at once
_LEAST_EFFECTIVE = 50  # weights, below which their scatter says little of the error
_HEAVIEST_TAIL = 0.7  # of the weights, as a Pareto shape (Vehtari et al., 2024)


class Evidence(NamedTuple):
    """What `log_evidence` found.

    Attributes:
        error: the standard error of `value`, or inf if none can be trusted.
        method: "importance sampling" or "annealing".
    """

    value: float
    error: float
    method: str


def _estimate(log_weights: Array, method: str) -> Evidence:
    """From independent weights whose mean is the evidence."""
    log_weights = np.sort(np.nan_to_num(log_weights, nan=-np.inf, neginf=-np.inf))
    if (most := log_weights[-1]) == -np.inf:
        return Evidence(-math.inf, math.inf, method)
    weights, count = np.exp(log_weights - most), len(log_weights)
    tail = log_weights[-int(min(count / 20, 3 * count**0.5)) - 1 :]
    effective, shape = weights.sum() ** 2 / (weights @ weights), np.mean(tail[1:] - tail[0])
    trusted = effective >= _LEAST_EFFECTIVE and shape < _HEAVIEST_TAIL
    # The density's own rounding sets a floor.
    error = math.hypot(weights.std() / weights.mean() / count**0.5, 1e-6 * (1 + abs(most)))
    return Evidence(float(most + np.log(weights.mean())), error if trusted else math.inf, method)


def _annealed(
    start: Callable[[], tuple[Chains, Array]],
    move: Callable[[Chains, float], tuple[Chains, Array]],
    goal: float,
    earlier: Evidence | None = None,
) -> Evidence:
    """Along ever longer paths from a reference to the target, until the weights are even enough.

    `start` gives chains that follow the reference, and the log ratio of the target to it there.
    `move` keeps reference^(1 - β) target^β invariant, and gives the same.
    """
    betas, spent, found = np.linspace(0, 1, 65) ** 2, 0.0, earlier
    while True:
        chains, ratios = start()
        log_weights, spreads = np.zeros(len(ratios)), []
        for before, beta in itertools.pairwise(betas):
            log_weights += (beta - before) * ratios
            spreads.append(np.std(ratios[np.isfinite(ratios)]) if np.isfinite(ratios).any() else 0)
            chains, ratios = move(chains, beta)
        estimate = _estimate(log_weights, "annealing")
        found = estimate if found is None or estimate.error <= found.error else found
        work = len(betas) * (len(ratios) * step_work(chains) + 1e7)
        spent, variance = spent + work, np.var(log_weights[np.isfinite(log_weights)])
        wanted = np.clip(1.3 * variance / min(goal**2 * len(ratios), 0.5), 2, 16)
        growth = min(float(np.nan_to_num(wanted, nan=2)), (_WORK - spent) / work)
        if found.error <= goal or growth < 2:
            return found
        # Equal steps in the distance between neighbouring laws.
        distance = np.r_[
            0, np.cumsum(np.diff(betas) * (np.array(spreads) + 0.1 * np.mean(spreads) + 1e-9))
        ]
        betas = np.interp(np.linspace(0, distance[-1], int(growth * len(betas))), distance, betas)


def _of_finite_space(chains: Chains, random: np.random.Generator) -> Evidence:
    """From the uniform law, with the chains' own kernel."""
    kernel, target, space = chains.kernel, chains.target, chains.space
    kernel = kernel.members[0] if kernel.outermost else kernel
    require_heatable(kernel)
    uniform = [
        p.uniform for p, path in zip(kernel.proposals, kernel.paths, strict=True) if not path
    ]
    if not (known := [draw for draw in uniform if draw(random, space, 1)]):
        raise ValueError(
            "log_evidence needs real positions, with constraints= for their support, or a finite "
            "space that SingleSite, SpinSweep, GraphWalk or MatrixProposal moves as a whole. Sum "
            "out the discrete parts of a mix."
        )
    log_size = known[0](random, space, 1)[1]  # type: ignore[index]

    def start() -> tuple[Chains, Array]:
        positions = space.cast(known[0](random, space, _PATHS)[0])  # type: ignore[index]
        states, _ = evaluate_starts(target, kernel, positions)
        step = random.integers(2**32, size=2, dtype=np.uint32)
        return Chains(states, target, kernel, chains.seed, step), precise(states.log_density)

    def move(chains: Chains, beta: float) -> tuple[Chains, Array]:
        heated = chains.replace(target=target.replace(beta=np.asarray(beta, np.float32)))
        chains, seen, _ = survey(heated, 1, 1 if kernel.proposals[0].traits.sweep else space.size)
        return chains, precise(seen.log_density[0])

    found = _annealed(start, move, _DISCRETE_GOAL)
    return found._replace(value=found.value + log_size)


def _state(target: Target, x: Array, gradient: bool) -> Any:
    held = x[:, None] if target.form.packed else target.form.space.unravel(x[:, None])
    return target.evaluate(held, gradient=gradient)


@jax.custom_jvp
def _log_density(target: Target, x: Array) -> Array:
    return _state(target, x, False).log_density[0].astype(x.dtype)


@_log_density.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    found = _state(primals[0], primals[1], True)
    return found.log_density[0].astype(primals[1].dtype), found.gradient[:, 0] @ tangents[1]


class _Between(Module):
    """The log density of reference^(1 - β) target^β, in the reference's whitened coordinates."""

    target: Target
    mean: Array
    frame: Array
    beta: Array

    def __call__(self, z: Array) -> Array:
        x = self.mean + (self.frame @ z if self.frame.ndim == 2 else self.frame * z)
        return self.beta * _log_density(self.target, x) - (1 - self.beta) * (z @ z) / 2


def _of_real_space(chains: Chains, random: np.random.Generator) -> Evidence:
    size, dtype = chains.space.size, chains.space.dtype
    count = max(chains.num_chains, _PATHS)
    known = next(filter(None, (p.approximation() for p in chains.kernel.proposals)), None)
    many = chains.subset(np.arange(count) % chains.num_chains)
    points = run_pilot(many, 1 if known else max(4, size // 8))[1].pooled.astype(float)
    dense = 10 * size < points.shape[1]
    frame = np.linalg.cholesky(np.atleast_2d(np.cov(points))) if dense else points.std(axis=1)
    mean, found = points.mean(axis=1), None
    surface = Surface(chains.target, None, points[:, 0], exhaustive=True)
    surface.verify_above(surface(points[:, :1].T)[0].item())
    if dense:
        fit = known or (
            fit_mixture([points])
            if size <= 64
            else normal_mixture(mean[None], frame[None], np.ones(1), float)
        )
        log_weights: list[Array] = []
        while len(log_weights) < 64 and surface.evaluations * surface.work < _WORK / 30:
            x = exact_draws(fit, 8192, random).astype(dtype).astype(float)
            log_weights.append(
                surface(x.T)[0] - fit.log_density(x) + size / 2 * math.log(2 * math.pi)
            )
            if len(log_weights).bit_count() == 1:  # at each doubling
                found = _estimate(np.concatenate(log_weights), "importance sampling")
                if found.error <= _FINE and len(log_weights) > 1:
                    break
        # With several modes, no path from one normal could do better.
        if found and (found.error <= _GOAL or (known and len(known.weights) > 1)):
            return found

    log_volume = np.log(np.diag(frame) if dense else frame).sum() + size / 2 * math.log(2 * math.pi)
    local = HMC(size**-0.25, 1.5 * size**0.25) if surface.has_gradient else RandomWalk(size**-0.5)
    path = _Between(chains.target, mean.astype(dtype), frame.astype(dtype), dtype.type(1))

    def at(beta: float, z: Array, kernel: Any) -> Chains:
        between, space = path.replace(beta=dtype.type(beta)), chains.space.flat
        target, kernel = bind(between, None, kernel, space)
        step = random.integers(2**32, size=2, dtype=np.uint32)
        return Chains(
            evaluate_starts(target, kernel, z.astype(dtype))[0], target, kernel, chains.seed, step
        )

    def ratios(z: Array) -> Array:
        x = mean + (z @ frame.T if dense else z * frame)
        return surface(x)[0] + 0.5 * (precise(z) ** 2).sum(axis=1)

    white = np.linalg.solve(frame, points - mean[:, None]).T if dense else (points.T - mean) / frame
    kernel = tune(at(1, white[-_PATHS:], MH(local)), 100, False, settled=True).kernel

    def start() -> tuple[Chains, Array]:
        z = random.standard_normal((4 * _PATHS, size))
        return at(1, z, kernel), ratios(z)

    def move(chains: Chains, beta: float) -> tuple[Chains, Array]:
        steps = 1 if surface.has_gradient else 3 * size
        chains = survey(at(beta, chains.states.position, kernel), 1, steps)[0]
        return chains, ratios(chains.states.position)

    shifted = found and found._replace(value=found.value - log_volume)
    found = _annealed(start, move, 2 * _GOAL, shifted)
    return found._replace(value=float(found.value + log_volume))


@without_debugging
def log_evidence(key: Any, result: Result) -> Evidence:
    """The log of the integral of exp(log density) over the natural space, or of its sum.

    It has a `.value` and a standard `.error`. If no error can be trusted, that is inf, and there is
    a `ConvergenceWarning`. To compare models, keep the constants in their densities.

    Args:
        result: of `sample`, or of `run` on chains that have converged.
    """
    if inside_trace():
        raise TypeError("log_evidence decides on the host: call it outside jit and vmap.")
    chains: Any = getattr(result, "chains", result)
    require_chains(chains)
    chains.target.require_exact("log_evidence")
    seed = fetch(seed_from(key)) ^ np.uint32(0x65766964)  # `sample` may have had this key
    # Both estimators choose points of their own, which may lie outside the support.
    chains = chains.fetched().replace(seed=seed, target=make_tolerant(chains.target))
    random = np.random.default_rng(seed)
    leaves, traits = (
        jax.tree.leaves(chains.states.position),
        [p.traits for p in chains.kernel.proposals],
    )
    with np.errstate(all="ignore"):
        if any(x.own_support for x in traits) or any((x == x.round()).all() for x in leaves):
            found = _of_finite_space(chains, random)
        else:
            found = _of_real_space(chains, random)
    if found.error == math.inf or not getattr(result, "converged", True):
        cause = "a few weights decide it" if found.error == math.inf else "the run did not converge"
        message = f"The evidence has no standard error that can be trusted, since {cause}."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return found._replace(error=math.inf)
    return found
