"""The error and cost of `log_evidence`, beside BlackJAX's tempered SMC and nested sampler."""

import math

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from hard_targets import FAMILIES
from measure import describe_machine, print_header, timed
from scipy.special import logsumexp

import jaxmh

TARGETS = ["widths 0.1 and 1, 3 dimensions", "225 modes", "two bananas"]
KEYS = 10
PARTICLES = 4096


def tempered_smc(log_prior, log_likelihood):
    def move(key, state, log_density, scale):
        def step(key, x):
            size_key, key = jax.random.split(key)  # of any size, since the modes' widths differ
            size = 10 ** jax.random.uniform(size_key, minval=-2)
            return size * scale * jax.random.normal(key, x.shape)

        return blackjax.additive_step_random_walk.build_kernel()(key, state, log_density, step)

    def run(key, points):
        def step(carry):
            key, state, total = carry
            key, own = jax.random.split(key)
            sampler = smc(state.particles.std(axis=0))
            state, info = sampler.step(own, state)
            return key, state, total + info.log_likelihood_increment

        def smc(scale):
            return blackjax.adaptive_tempered_smc(
                log_prior,
                log_likelihood,
                move,
                blackjax.additive_step_random_walk.init,
                {"scale": scale[None]},
                blackjax.smc.resampling.systematic,
                target_ess=0.8,
                num_mcmc_steps=5 * points.shape[1],
            )

        first = key, smc(points[0]).init(points), 0.0
        return jax.lax.while_loop(lambda carry: carry[1].tempering_param < 1, step, first)[2]

    return run


def nested(log_prior, log_likelihood):
    def run(key, points):
        steps = max(5, 2 * points.shape[1])
        sampler = blackjax.nss(log_prior, log_likelihood, steps, num_delete=len(points) // 4)

        def step(carry):
            key, own = jax.random.split(carry[0])
            return key, sampler.step(own, carry[1])[0]

        def unfinished(carry):
            return carry[1].integrator.logZ_live > carry[1].integrator.logZ - 3

        sums = jax.lax.while_loop(unfinished, step, (key, sampler.init(points)))[1].integrator
        return jnp.logaddexp(sums.logZ, sums.logZ_live)

    return run


def peer(make, hard):
    """It needs a prior, and gets a normal one twice as wide as the exact draws."""
    mean, sd = hard.exact.mean(axis=0), 2 * hard.exact.std(axis=0)

    def log_prior(x):
        return jax.scipy.stats.norm.logpdf(x, mean, sd).sum()

    run = make(log_prior, lambda x: hard.log_density(x) - log_prior(x))

    @jax.jit
    def estimate(key):
        key, own = jax.random.split(key)
        return run(key, mean + sd * jax.random.normal(own, (PARTICLES, len(mean))))

    return estimate


def ours(hard):
    def estimate(key):
        return jaxmh.log_evidence(key, jaxmh.sample(key, hard.log_density, **hard.options)).value

    return estimate


def measured(estimate, exact):
    """The median seconds after compilation, and the root mean square error."""
    estimate(jax.random.key(KEYS))
    runs = np.array([timed(lambda k=k: estimate(jax.random.key(k))) for k in range(KEYS)])
    return np.median(runs[:, 0]), np.mean((runs[:, 1] - exact) ** 2) ** 0.5


def exact_ising(side, beta):
    """The log partition function of a periodic square lattice (Kaufman, 1949)."""
    angles = np.pi * np.arange(2 * side) / side
    gammas = np.arccosh(math.cosh(2 * beta) / math.tanh(2 * beta) - np.cos(angles))
    gammas[0] = 2 * beta + math.log(math.tanh(beta))
    factors = [2 * f(side * gammas[n::2] / 2) for f in (np.cosh, np.sinh) for n in (0, 1)]
    total = logsumexp(np.log(np.abs(factors)).sum(axis=1), b=np.sign(factors).prod(axis=1))
    return total + side**2 / 2 * math.log(2 * math.sinh(2 * beta)) - math.log(2)


def main():
    print(describe_machine("blackjax"))
    print_header("target", "jaxmh", "tempered SMC", "nested", "gain at equal error")
    for name in TARGETS:
        hard = FAMILIES[name](np.random.default_rng(0))
        estimators = ours(hard), peer(tempered_smc, hard), peer(nested, hard)
        found = [measured(estimate, hard.log_evidence) for estimate in estimators]
        costs = [seconds * error**2 for seconds, error in found]
        ratio = min(costs[1:]) / costs[0]
        gain = f"{ratio:.0f}×" if ratio < 1000 else "over 1000×"
        cells = [f"{error:.4f} in {seconds:.2f} s" for seconds, error in found]
        print("|", " | ".join([name, *cells, gain]), "|", flush=True)

    print_header("32 × 32 Ising at β", "exact log Z", "miss", "standard error", "seconds")
    sites = np.arange(32**2).reshape(32, 32)
    edges = np.concatenate([np.c_[sites.ravel(), np.roll(sites, 1, n).ravel()] for n in (0, 1)])
    for beta in (0.3, 0.44, 0.6):
        key, model, exact = jax.random.key(0), jaxmh.Ising(edges, beta=beta), exact_ising(32, beta)
        result = jaxmh.run(
            jaxmh.start(key, model, np.ones((16, 32**2), np.int8), jaxmh.SpinSweep(model))
        )
        seconds, found = timed(lambda key=key, result=result: jaxmh.log_evidence(key, result))
        cells = f"{exact:.2f} | {found.value - exact:+.3f} | {found.error:.3f} | {seconds:.0f}"
        print(f"| {beta} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
