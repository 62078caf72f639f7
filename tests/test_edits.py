import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from laws import KEY, RULES, after, assert_frequencies, assert_same, rng, run
from scipy import stats

import jaxmh

DISTANCES = jnp.asarray(abs(rng().normal(size=5) - rng().normal(size=5)[:, None]))
TOURS = np.array(list(itertools.permutations(range(5))))
TABLE = jnp.asarray(rng().normal(size=(4, 3)))


def tour(order):
    return -jnp.sum(DISTANCES[order[1:], order[:-1]])


def by_difference(log_density):
    return jaxmh.Local(
        log_density,
        lambda x, sites, values: (
            log_density(x.ravel().at[sites].set(values).reshape(x.shape)) - log_density(x)
        ),
        reversal_change=lambda x, i, j: log_density(reverse(x, i, j)) - log_density(x),
    )


def reverse(x, first, last):
    places = jnp.arange(len(x), dtype=first.dtype)
    return x[jnp.where((places >= first) & (places <= last), first + last - places, places)]


def labels(x):
    return jnp.sum(TABLE[np.arange(4), x.ravel()]) + jnp.where(x[0, 0] == x[1, 1], 1.0, 0)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("wrap", [lambda f: f, by_difference])
@pytest.mark.parametrize("proposal", [jaxmh.Swap(), jaxmh.Reversal()])
def test_permutations_match_enumeration(proposal, wrap, rule):
    ends = after(wrap(tour), np.tile(np.arange(5), (30_000, 1)), jaxmh.MH(proposal, rule), 250)
    numbers = np.searchsorted(TOURS @ 5 ** np.arange(5)[::-1], ends @ 5 ** np.arange(5)[::-1])
    assert_frequencies(numbers, np.exp(jax.vmap(tour)(TOURS)))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("wrap", [lambda f: f, by_difference])
def test_labels_match_enumeration(wrap, rule):
    ends = after(
        wrap(labels), np.zeros((40_000, 2, 2), int), jaxmh.MH(jaxmh.SingleSite(3), rule), 200
    )
    states = np.array(list(itertools.product(range(3), repeat=4))).reshape(-1, 2, 2)
    assert_frequencies(
        ends.reshape(-1, 4) @ 3 ** np.arange(4)[::-1], np.exp(jax.vmap(labels)(states))
    )


@pytest.mark.parametrize(
    ("proposal", "start"),
    [(jaxmh.SingleSite(), [False, False]), (jaxmh.Swap(), [0, 1]), (jaxmh.Reversal(), [0, 1])],
)
def test_a_flat_target_is_not_periodic(proposal, start):
    ends = after(lambda x: 0.0, [start] * 4000, proposal, 50)
    assert_frequencies((ends[:, 0] ^ ends[:, 1] if ends.dtype == bool else ends[:, 0]) + 0, [1, 1])


@pytest.mark.parametrize("rule", RULES)
def test_an_integer_walk_is_tuned_and_gives_a_poisson_law(rule):
    def poisson(k):
        return jax.scipy.stats.poisson.logpmf(k.astype(float), 400.0)

    chains = jaxmh.warmup(
        jaxmh.start(KEY, poisson, [400] * 5000, jaxmh.MH(jaxmh.IntegerWalk(), rule))
    )
    assert 30 < chains.kernel.proposal.scale < 70
    cuts = np.arange(360, 441, 10)
    ends = np.digitize(jaxmh.run(chains, 1, 50).draws, cuts, right=True)
    assert_frequencies(ends, np.diff(stats.poisson(400).cdf(cuts), prepend=0, append=1))


WEIGHTS = jnp.asarray(rng().normal(size=500))


def field(x):
    return 3e4 + WEIGHTS @ x.astype(float)


def field_change(x, sites, values):
    return WEIGHTS[sites] @ (values - x[sites]).astype(float)


def test_a_local_step_never_evaluates_the_whole_density():
    calls = []

    def counted(x):
        jax.debug.callback(lambda: calls.append(1))
        return field(x)

    target, flip = jaxmh.Local(counted, field_change), jaxmh.SingleSite()
    chains = jaxmh.start(KEY, target, np.zeros((1, 500), int), flip)
    state = jaxmh.init(target, np.zeros(500, int), flip)
    jax.block_until_ready((jaxmh.run(chains, 10, 10), jaxmh.mh_step(KEY, state, target, flip)))
    assert len(calls) == 2


def test_the_cached_density_does_not_drift_in_float32():
    result = run(
        jaxmh.Local(field, field_change), np.zeros((4, 500), int), jaxmh.SingleSite(), 1, 10**6
    )
    exact = 3e4 + np.asarray(result.draws[:, 0]) @ np.asarray(WEIGHTS, float)
    np.testing.assert_allclose(result.chains.states.log_density, exact, atol=0.004)  # two spacings


def test_a_shortcut_serves_its_own_block_only():
    def log_density(p):
        return field(p["a"]) - field(p["b"])

    kernel = jaxmh.Cycle(*(jaxmh.Block(name, jaxmh.SingleSite()) for name in "ab"))
    local = jaxmh.Local(log_density, lambda p, *edit: field_change(p["a"], *edit), block="a")
    starts = dict.fromkeys("ab", np.zeros((2, 500), int))
    assert_same(after(local, starts, kernel, 100), after(log_density, starts, kernel, 100))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: run(jnp.sum, [[0, 2]], jaxmh.SingleSite()), "not one of SingleSite's values"),
        (lambda: run(jnp.sum, np.uint8([[1]]), jaxmh.SingleSite([-1, 1])), "cannot hold"),
        (lambda: jaxmh.SingleSite([1, 1]), "different values"),
        (lambda: run(jnp.sum, {"a": [[0]]}, jaxmh.SingleSite()), r"jaxmh\.Block"),
        (lambda: run(jnp.sum, [0], jaxmh.Swap()), "rearranges a vector"),
        (lambda: run(jnp.sum, [0.0], jaxmh.IntegerWalk()), "moves integers"),
        (lambda: run(jaxmh.Local(jnp.sum, lambda x, s, v: v), [[0]], jaxmh.SingleSite()), "scalar"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
