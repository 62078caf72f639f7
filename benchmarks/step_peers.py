"""Normal random-walk samplers from other libraries, set up as their experts would.

Each builder returns `go(key, positions) -> draws`, not yet jitted. Draws stay in the peer's own
(draws, chains, ...) order, so no peer pays for a transpose.
"""

import jax
import jax.numpy as jnp


def scan_keeping(step, state, key, num_draws, thin):
    """The loop users write around `step(key, states) -> states`."""

    def one_draw(state, key):
        if thin == 1:
            state = step(key, state)
        else:
            keys = jax.random.split(key, thin)
            state, _ = jax.lax.scan(lambda s, k: (step(k, s), None), state, keys)
        return state, state.position

    return jax.lax.scan(one_draw, state, jax.random.split(key, num_draws))[1]


def blackjax_walk(case):
    import blackjax

    noise = blackjax.mcmc.random_walk.normal(jnp.asarray(case.scale))
    walk = blackjax.additive_step_random_walk(case.log_density, noise)

    def step(key, states):
        return jax.vmap(walk.step)(jax.random.split(key, case.chains), states)[0]

    def go(key, positions):
        return scan_keeping(step, jax.vmap(walk.init)(positions), key, case.draws, case.thin)

    return go


def tfp_walk(case):
    from tensorflow_probability.substrates import jax as tfp

    def go(key, positions):
        parts, structure = jax.tree.flatten(positions)
        kernel = tfp.mcmc.RandomWalkMetropolis(
            lambda *parts: jax.vmap(case.log_density)(structure.unflatten(parts)),
            tfp.mcmc.random_walk_normal_fn(case.scale),
        )
        return tfp.mcmc.sample_chain(
            case.draws,
            parts,
            kernel=kernel,
            num_burnin_steps=case.thin - 1,
            num_steps_between_results=case.thin - 1,
            trace_fn=None,
            seed=key,
        )

    return go
