"""Time per chain-step of a normal random walk: jaxmh against BlackJAX and TFP.

Runs unchanged on a CPU or a GPU, and skips peers that are not installed.
"""

import argparse
import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from measure import best_times, describe_machine, geometric_mean, installed, print_header, timed
from step_peers import blackjax_walk, scan_keeping, tfp_walk

import jaxmh

COLUMNS = ("target", "chains × dim", "thin", "interface", "jaxmh", "BlackJAX", "TFP")
PEERS = {"blackjax": ("blackjax", blackjax_walk), "tfp": ("tensorflow_probability", tfp_walk)}


def normal(x):
    return -0.5 * jnp.sum(x * x)


def quartic(x):
    return -jnp.sum((x * x - 1) ** 2)


def coupled(x):
    return -0.5 * jnp.sum(x * x) - jnp.sum((x[1:] - x[:-1]) ** 2)


def scalar_leaves(x):
    return -0.5 * sum(value * value for value in x.values())


_rng = np.random.default_rng(0)
_FEATURES = _rng.normal(size=(1000, 25)).astype(np.float32)
_LABELS = (_rng.random(1000) < 0.5).astype(np.float32)


def logistic(w):
    logits = _FEATURES @ w
    return jnp.sum(_LABELS * logits - jax.nn.softplus(logits)) - 0.5 * jnp.sum(w * w)


@dataclasses.dataclass
class Case:
    log_density: Callable
    chains: int
    dim: int
    draws: int
    thin: int = 1
    interface: str = "run"

    @property
    def scale(self):
        return 0.03 if self.log_density is logistic else 1.5 / self.dim**0.5

    def positions(self):
        if self.log_density is scalar_leaves:
            return {f"p{i}": jnp.zeros(self.chains) for i in range(self.dim)}
        return jnp.zeros((self.chains, self.dim))


HEADLINE = [
    Case(normal, 4096, 1, 2000),
    Case(quartic, 65536, 1, 40, thin=10),
    Case(normal, 1000, 2, 4000),
    Case(quartic, 10007, 3, 100, thin=7),
    Case(normal, 4096, 10, 400),
    Case(normal, 4096, 10, 40, thin=10),
    Case(coupled, 65536, 8, 50),
    Case(normal, 2048, 24, 400),
    Case(coupled, 3000, 37, 40, thin=5),
    Case(normal, 1024, 100, 300),
    Case(normal, 1024, 100, 30, thin=10),
    Case(quartic, 1500, 200, 100),
    Case(normal, 20000, 200, 4, thin=5),
]
NEVER_SLOWER = [
    Case(logistic, 1024, 25, 100),
    Case(logistic, 4, 25, 3000),
    Case(normal, 1, 1, 100000),
    Case(normal, 1, 100, 30000),
    Case(normal, 4, 10, 30000),
    Case(normal, 3, 1000, 3000),
    Case(normal, 16, 10, 3000, thin=10),
    Case(scalar_leaves, 1024, 30, 300),
    Case(normal, 4096, 1, 2000, interface="jit(run)"),
    Case(normal, 4096, 10, 400, interface="jit(run)"),
    Case(normal, 1024, 100, 30, thin=10, interface="jit(run)"),
    Case(logistic, 1024, 25, 100, interface="jit(run)"),
    Case(normal, 4096, 1, 1000, interface="vmap(mh_step)"),
    Case(normal, 4096, 10, 200, interface="vmap(mh_step)"),
    Case(normal, 1024, 100, 200, interface="vmap(mh_step)"),
]


def jaxmh_walk(case):
    walk, log_density = jaxmh.RandomWalk(case.scale), case.log_density

    def with_run(key, positions):
        chains = jaxmh.start(key, log_density, positions, walk)
        return jaxmh.run(chains, case.draws, case.thin).draws

    def step(key, states):
        one = jax.vmap(lambda key, state: jaxmh.mh_step(key, state, log_density, walk)[0])
        return one(jax.random.split(key, case.chains), states)

    def with_steps(key, positions):
        states = jax.vmap(lambda x: jaxmh.init(log_density, x, walk))(positions)
        return scan_keeping(step, states, key, case.draws, case.thin)

    forms = {"run": with_run, "jit(run)": jax.jit(with_run), "vmap(mh_step)": jax.jit(with_steps)}
    return forms[case.interface]


def compare(case, peers, repeats):
    """Print one row. Returns the gains over the better peer, in speed and in compile time."""
    if case.interface == "vmap(mh_step)":
        peers = [name for name in peers if name == "blackjax"]
    samplers = {"jaxmh": jaxmh_walk(case)} | {p: jax.jit(PEERS[p][1](case)) for p in peers}
    key, positions = jax.random.key(0), case.positions()
    calls = {name: lambda go=go: go(key, positions) for name, go in samplers.items()}
    jax.clear_caches()
    first = {name: timed(call)[0] for name, call in calls.items()}
    best = best_times(calls, repeats)
    compiling = {name: max(first[name] - best[name], 1e-3) for name in calls}
    gains = [min((t[p] for p in peers), default=np.nan) / t["jaxmh"] for t in (best, compiling)]
    steps = case.chains * case.draws * case.thin
    times = [f"{best[n] / steps * 1e9:.3g}" if n in best else "" for n in ("jaxmh", *PEERS)]
    shape = [case.log_density.__name__, f"{case.chains} × {case.dim}", case.thin, case.interface]
    cells = [*shape, *times, f"{gains[0]:.1f}×", f"{compiling['jaxmh']:.2f}", f"{gains[1]:.1f}×"]
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return gains


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--chains", type=int, help="run only the cases with this many")
    options = parser.parse_args()
    peers = [name for name in options.peers if installed(PEERS[name][0])]
    print(describe_machine("blackjax", "tfp-nightly"))
    for name in peers:  # pay for imports and first-use set-up before any timing
        jax.jit(PEERS[name][1](Case(normal, 2, 2, 2)))(jax.random.key(0), jnp.zeros((2, 2)))
    jaxmh_walk(Case(normal, 2, 2, 2))(jax.random.key(0), jnp.zeros((2, 2)))
    for title, cases in (("Cheap targets", HEADLINE), ("Other uses", NEVER_SLOWER)):
        print(f"\n{title}, nanoseconds per chain-step")
        print_header(*COLUMNS, "gain", "compile, s", "compile gain")
        cases = [case for case in cases if options.chains in (None, case.chains)]
        speed, compiling = np.transpose([compare(case, peers, options.repeats) for case in cases])
        print(
            f"\nGain: geometric mean {geometric_mean(speed):.1f}×, least {min(speed):.1f}×. "
            f"Compile gain: least {min(compiling):.1f}×."
        )


if __name__ == "__main__":
    main()
