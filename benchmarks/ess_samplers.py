"""Samplers for the posterior benchmarks.

Each of `PEERS` returns `warm(seed) -> tuned`, `draw(tuned, num_draws) -> raw` and `natural(raw)`,
with leaves shaped (chains, draws, ...). Peers get one JAX device for each core, and their loops are
compiled whole, once, which is faster than their own front ends.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from posteriors import ORDERED, POSITIVE, UNIT, constrain, uniform_starts

PEER_WARMUP = 1000


def jaxmh_sample(posterior, seed, **options):
    import jaxmh

    kinds = {POSITIVE: jaxmh.positive, UNIT: jaxmh.interval(0, 1), ORDERED: jaxmh.ordered}
    constraints = {name: kinds[kind] for name, kind in posterior.constraints.items()}
    start, _ = constrain(posterior, uniform_starts(posterior, seed), np)
    key = jax.random.key(seed)
    return jaxmh.sample(key, posterior.log_density, start, constraints=constraints, **options)


def free_density(posterior):
    def log_density(free):
        position, log_jacobian = constrain(posterior, free)
        return posterior.log_density(position) + log_jacobian

    return log_density


def target_acceptance(posterior):
    """NUTS is reliably right on the one float64 posterior only with very small steps."""
    return 0.99 if posterior.needs_x64 else 0.8


def _on_all_cores(posterior, warm_one, step_one, chains, pooled=False):
    """`warm_one(key, x)` gives (state, parameters), and `step_one(key, state, parameters)` the
    next state and its position. If `pooled`, they take all of a device's chains at once."""
    devices = jax.local_device_count()

    def draw_one(num_draws, key, tuned):
        step = functools.partial(step_one, parameters=tuned[1])
        keys = jax.random.split(key, num_draws)
        return jax.lax.scan(lambda state, key: step(key, state), tuned[0], keys)[1]

    shape = (devices,) if chains == 1 else (devices, chains)
    key_shape = (devices,) if pooled else shape

    def lift(function):
        return jax.pmap(function if len(key_shape) == 1 else jax.vmap(function))

    warm_all = lift(warm_one)
    draw_all = functools.cache(lambda n: lift(functools.partial(draw_one, n)))

    def warm(seed):
        starts = uniform_starts(posterior, seed, *shape)
        flat = np.concatenate([starts[name].reshape(*shape, -1) for name in sorted(starts)], -1)
        return warm_all(jax.random.split(jax.random.key(seed), key_shape), flat)

    def draw(tuned, num_draws):
        return draw_all(num_draws)(jax.random.split(jax.random.key(99), key_shape), tuned)

    def natural(flat):
        flat = np.asarray(flat).swapaxes(1, 2) if pooled else np.asarray(flat)
        return natural_draws(posterior, flat.reshape(-1, *flat.shape[-2:]))

    return warm, draw, natural


def natural_draws(posterior, flat):
    _, unravel = ravel_pytree(uniform_starts(posterior, 0))
    return jax.jit(jax.vmap(jax.vmap(lambda x: constrain(posterior, unravel(x))[0])))(flat)


def flat_density(posterior):
    _, unravel = ravel_pytree(uniform_starts(posterior, 0))
    return lambda x: free_density(posterior)(unravel(x))


def numpyro_nuts(posterior, dense, chains):
    from numpyro.infer import NUTS

    log_density = flat_density(posterior)
    kernel = NUTS(
        potential_fn=lambda x: -log_density(x),
        dense_mass=dense,
        target_accept_prob=target_acceptance(posterior),
    )

    def step(key, state, parameters):
        state = kernel.sample(state, (), {})
        return state, state.z

    def warm(key, x):
        state = kernel.init(key, PEER_WARMUP, x)
        return jax.lax.scan(lambda s, _: (step(None, s, None)[0], None), state, length=PEER_WARMUP)

    return _on_all_cores(posterior, warm, step, chains)


def blackjax_nuts(posterior, dense):
    import blackjax

    log_density = flat_density(posterior)
    adaptation = blackjax.window_adaptation(
        blackjax.nuts,
        log_density,
        is_mass_matrix_diagonal=not dense,
        target_acceptance_rate=target_acceptance(posterior),
    )

    def step(key, state, parameters):
        state, _ = blackjax.nuts(log_density, **parameters).step(key, state)
        return state, state.position

    return _on_all_cores(posterior, lambda k, x: adaptation.run(k, x, PEER_WARMUP)[0], step, 1)


def blackjax_chees(posterior, chains=64):
    import blackjax
    import optax

    log_density, functions = flat_density(posterior), {}
    adaptation = blackjax.chees_adaptation(log_density, chains, mass_matrix_estimation="diagonal")

    def warm(key, x):
        optimiser = optax.adam(0.1, b1=0, b2=0.95)
        (states, parameters), _ = adaptation.run(key, x, 0.01, optimiser, PEER_WARMUP // 2)
        functions.update({k: v for k, v in parameters.items() if callable(v)})
        return states, {k: v for k, v in parameters.items() if not callable(v)}

    def step(key, states, parameters):
        kernel = blackjax.dhmc(log_density, **parameters, **functions).step
        states, _ = jax.vmap(kernel)(jax.random.split(key, chains), states)
        return states, states.position

    return _on_all_cores(posterior, warm, step, chains, pooled=True)


PEERS = {
    "NumPyro NUTS, diagonal": functools.partial(numpyro_nuts, dense=False, chains=1),
    "NumPyro NUTS, dense": functools.partial(numpyro_nuts, dense=True, chains=1),
    "NumPyro NUTS, diagonal, vectorised": functools.partial(numpyro_nuts, dense=False, chains=16),
    "NumPyro NUTS, dense, vectorised": functools.partial(numpyro_nuts, dense=True, chains=16),
    "BlackJAX NUTS, diagonal": functools.partial(blackjax_nuts, dense=False),
    "BlackJAX NUTS, dense": functools.partial(blackjax_nuts, dense=True),
    "BlackJAX ChEES": blackjax_chees,
}


def numpyro_front_end(posterior, seed, dense, num_draws):
    """NumPyro as its users call it, with one chain for each core."""
    from numpyro.infer import MCMC, NUTS

    log_density, chains = free_density(posterior), jax.local_device_count()
    kernel = NUTS(
        potential_fn=lambda free: -log_density(free),
        dense_mass=dense,
        target_accept_prob=target_acceptance(posterior),
    )
    mcmc = MCMC(
        kernel, num_warmup=PEER_WARMUP, num_samples=num_draws, num_chains=chains, progress_bar=False
    )
    starts = jax.tree.map(jnp.asarray, uniform_starts(posterior, seed, chains))
    mcmc.run(jax.random.key(seed), init_params=starts)
    return mcmc.get_samples(group_by_chain=True)
