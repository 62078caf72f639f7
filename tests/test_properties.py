"""Seeded random pytrees, dtypes, kernels, chain counts and thinning."""

import collections

import jax
import numpy as np
import pytest
from laws import assert_same, normal, rng

import jaxmh

Pair = collections.namedtuple("Pair", ["b", "a"])
SHAPES = [(), (1,), (3,), (2, 3), (1, 1, 2), (17,)]


def random_tree(random, leaf, depth=2):
    if depth == 0 or random.random() < 0.3:
        return leaf(SHAPES[random.integers(len(SHAPES))])
    first, second = (random_tree(random, leaf, depth - 1) for _ in range(2))
    forms = [{"z": first, "a": second}, (first, None, second), Pair(first, second), {"x": first}]
    return forms[random.integers(len(forms))]


def jiggle(key, position):
    leaves, form = jax.tree.flatten(position)
    keys = jax.random.split(key, len(leaves))
    moved = (
        x + jax.random.normal(k, x.shape, x.dtype) / 3 for k, x in zip(keys, leaves, strict=True)
    )
    return form.unflatten(moved)


def log_density(position):
    return normal(jax.tree.map(lambda x: x.astype(float), position))


def random_case(seed):
    random = rng(seed)
    count = int(random.choice([1, 2, 7, 16, 33, 100, 1031]))
    kernels = [
        jaxmh.RandomWalk(0.3, random.choice(["normal", "uniform", "bactrian", "student_t"]).item()),
        jaxmh.MALA(0.3),
        jaxmh.MH(jaxmh.HMC(0.3, 2), jaxmh.barker),
        jaxmh.Symmetric(jiggle),
        jaxmh.Mixture(jaxmh.BarkerProposal(0.3), jaxmh.RandomWalk(0.2)),
        jaxmh.ParallelTempering(jaxmh.RandomWalk(0.3), [1, 0.5]),
        jaxmh.IntegerWalk(0.4),
    ]
    kernel = kernels[seed % len(kernels)]
    whole = isinstance(kernel, jaxmh.IntegerWalk)
    dtypes = [np.int8, np.int16, np.int32] if whole else [np.float32, np.float64]

    def leaf(shape):
        return random.normal(size=(count, *shape)).astype(dtypes[random.integers(len(dtypes))])

    return (
        random_tree(random, leaf),
        kernel,
        int(random.integers(2, 40)),
        int(random.integers(2, 9)),
    )


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed > 1)) for seed in range(14)]
)
def test_a_run_keeps_its_contract(seed, wide):
    starts, kernel, num_draws, thin = random_case(seed + 7 * wide)
    with jax.enable_x64(wide):
        chains = jaxmh.start(jax.random.key(seed), log_density, starts, kernel)
        every, thinned = jaxmh.run(chains, num_draws * thin), jaxmh.run(chains, num_draws, thin)
        summed = jaxmh.run(chains, num_draws, thin, statistics=True).statistics
        tuned = jaxmh.warmup(chains, 10)
        held = jax.tree.map(lambda x: x.astype(jax.dtypes.canonicalize_dtype(x.dtype)), starts)
        if isinstance(kernel, jaxmh.IntegerWalk):  # a narrow type would cut the target off
            held = jax.tree.map(lambda x: x.astype(np.int32), held)
        cached = jax.vmap(log_density)(thinned.chains.positions)
    draws = jax.device_get(thinned.draws)

    def form(tree, without=None):
        return jax.tree.map(lambda x: f"{x.dtype}{np.delete(x.shape, without or [])}", tree)

    assert form(draws, without=[1]) == form(held) == form(tuned.positions)
    assert {x.shape[1] for x in jax.tree.leaves(draws)} == {num_draws}
    assert_same(jax.tree.map(lambda x: x[:, -1], draws), thinned.chains.positions)
    assert thinned.chains.num_steps == num_draws * thin
    assert np.asarray(thinned.accept_rate).any()
    np.testing.assert_allclose(thinned.chains.states.log_density, cached, rtol=1e-4)
    leaves = map(jax.tree.leaves, (draws, jax.device_get(every.draws), summed.mean))
    for kept, unthinned, mean in zip(*leaves, strict=True):
        # Another program may round otherwise, and so part a few paths.
        assert np.isclose(kept, unthinned[:, thin - 1 :: thin], atol=1e-3).mean() > 0.99
        np.testing.assert_allclose(mean, kept.mean(axis=(0, 1), dtype=float), atol=1e-3)
