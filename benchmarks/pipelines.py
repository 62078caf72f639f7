"""A training loop against one written by hand, and a NumPy likelihood against emcee."""

import functools
import runpy
from pathlib import Path

import emcee
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from measure import best_times, describe_machine, print_header, timed
from scipy import stats

import jaxmh

HELIUM = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "helium.py"))
WALKERS, BURN_IN, STEPS = 64, 500, 2000


def walk_by_hand(model, key, x, scale):
    """As a JAX expert would: one draw of noise for all walkers, and the density cached."""

    def step(carry, key):
        (x, value), (first, second) = carry, jax.random.split(key)
        y = x + scale * jax.random.normal(first, x.shape)
        proposed = jax.vmap(model)(y)
        accept = jnp.log(jax.random.uniform(second, value.shape)) < proposed - value
        return (jnp.where(accept[:, None, None], y, x), jnp.where(accept, proposed, value)), None

    keys = jax.random.split(key, HELIUM["SWEEP"] + 1)
    return keys[0], jax.lax.scan(step, (x, jax.vmap(model)(x)), keys[1:])[0][0]


def training():
    model, state, chains = HELIUM["set_up"]()
    scale = chains.kernel.proposal.scale.reshape(2, 3)

    def train_by_hand(model, state, walkers):
        walkers = walk_by_hand(model, *walkers, scale)
        return *HELIUM["improve"](model, state, walkers[1]), walkers

    def move(model, state, chains):
        return model, state, 0, jaxmh.run(chains.with_target(model), 1, HELIUM["SWEEP"]).chains

    def move_by_hand(model, state, walkers):
        return model, state, 0, walk_by_hand(model, *walkers, scale)

    def loop(step, walkers):
        now = model, state
        for _ in range(100):
            *now, _, walkers = step(*now, walkers)
        return walkers

    print_header("helium, ms an epoch", "jaxmh", "by hand", "gain")
    for label, ours, theirs in [
        ("moving the walkers", eqx.filter_jit(move), move_by_hand),
        ("the whole epoch", HELIUM["train"], train_by_hand),
    ]:
        walkers = jax.random.key(0), chains.positions
        loops = {
            "ours": functools.partial(loop, ours, chains),
            "theirs": functools.partial(loop, eqx.filter_jit(theirs), walkers),
        }
        ours, theirs = best_times(loops, 4).values()
        print(f"| {label} | {10 * ours:.2f} | {10 * theirs:.2f} | {theirs / ours:.2f}× |")


_T = np.linspace(0, 4, 50)
_Y = 3 * np.exp(-0.8 * _T) + 0.5 + 0.1 * np.random.default_rng(0).standard_t(4, 50)


def _residuals(p):
    curve = p[..., :1] * np.exp(-p[..., 1:2] * _T) + p[..., 2:3]
    return (_Y - curve) * np.exp(-p[..., 3:])


def in_numpy(p):
    return -2.5 * np.log1p(_residuals(p) ** 2 / 4).sum(-1) - 50 * p[..., 3] - (p**2).sum(-1) / 50


def in_scipy(p):
    return stats.t.logpdf(_residuals(p), 4).sum(-1) - 50 * p[..., 3] - (p**2).sum(-1) / 50


def callback_row(function, vectorized):
    guess, steps = np.array([3, 0.8, 0.5, -2.3]), STEPS if vectorized else STEPS // 2
    starts = guess + 0.01 * np.random.default_rng(0).normal(size=(WALKERS, 4))
    target, key = jaxmh.Callback(function, vectorized=vectorized), jax.random.key(0)

    def with_emcee(move):
        sampler = emcee.EnsembleSampler(WALKERS, 4, function, moves=move, vectorize=vectorized)
        seconds = timed(lambda: sampler.run_mcmc(starts, BURN_IN + steps))[0]
        ess = jaxmh.ess(sampler.get_chain(discard=BURN_IN).swapaxes(0, 1)).min()
        return seconds / (BURN_IN + steps), ess / seconds

    peers = [with_emcee(move) for move in (emcee.moves.StretchMove(), emcee.moves.DEMove())]
    their_step, their_rate = min(step for step, _ in peers), max(rate for _, rate in peers)
    cold, result = timed(lambda: jaxmh.sample(key, target, guess))
    later = timed(lambda: jaxmh.sample(key, target, guess))[0]
    chains = jaxmh.start(key, target, starts, jaxmh.RandomWalk(0.02))
    step = min(timed(lambda: jaxmh.run(chains, 300))[0] for _ in range(3)) / 300
    ess = jaxmh.ess(result.draws).min()
    cells = [
        function.__name__[3:] + (", vectorised" if vectorized else ", one at a time"),
        f"{step * 1e6:.0f} / {their_step * 1e6:.0f}",
        f"{ess / later:,.0f} / {their_rate:,.0f}",
        f"{ess / later / their_rate:.1f}×",
        f"{ess / cold / their_rate:.1f}×",
    ]
    print("|", " | ".join(cells), "|", flush=True)


def main():
    print(describe_machine("equinox", "emcee"))
    training()
    print_header(
        "likelihood", "µs a step: jaxmh / emcee", "ESS/s: jaxmh / emcee", "gain", "with compilation"
    )
    for function, vectorized in ((in_numpy, True), (in_scipy, True), (in_numpy, False)):
        callback_row(function, vectorized)


if __name__ == "__main__":
    main()
