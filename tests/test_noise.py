import jax
import jax.numpy as jnp
import numpy as np
import pytest
from laws import KEY, Z_LIMIT, assert_frequencies, assert_law, rng
from scipy import stats

from jaxmh.base.threefry import threefry
from jaxmh.core import noise
from jaxmh.core.noise import Stream, add_steps, integer_below, seed_from

CHAINS = np.arange(50_000, dtype=np.uint32)


def stream(step=(0, 0), key=KEY, chains=CHAINS, xp=np):
    return Stream(xp.asarray(seed_from(key)), np.array(step, np.uint32), chains)


@pytest.mark.parametrize("xp", [np, jnp])
@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [  # Random123's known answers for threefry2x32 with 20 rounds
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0xFFFFFFFF,) * 2, (0xFFFFFFFF,) * 2, (0x1CB996FC, 0xBB002BE7)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_matches_its_published_vectors(xp, key, counter, expected):
    key, counter = (tuple(xp.asarray(np.array(words, np.uint32))) for words in (key, counter))
    assert tuple(map(int, threefry(key, counter))) == expected


@pytest.mark.parametrize(
    ("draw", "law"),
    [
        (lambda s: s.normal(21), stats.norm()),
        (lambda s: s.normal(1), stats.norm()),
        (lambda s: s.centred_uniform(5), stats.uniform(-1, 2)),
        (lambda s: s.uniform(), stats.uniform()),
        (lambda s: s.student_t(4, np.float32(2.5)), stats.t(2.5)),
    ],
)
def test_noise_has_its_law_in_jax_and_numpy(draw, law):
    values = jax.jit(lambda: draw(stream(xp=jnp)))()
    assert_law(values, law)
    np.testing.assert_allclose(draw(stream()), values, rtol=1e-4, atol=1e-3)


def test_noise_is_uncorrelated_across_slots_steps_chains_and_keys():
    first = stream()
    rows = [*first.normal(4), *first.normal(2), first.uniform()]
    rows += [*stream((1, 0)).normal(4), *stream((0, 1)).normal(4)]
    rows += [*stream(key=jax.random.key(1)).normal(4), *stream(chains=CHAINS + 1).normal(4)]
    correlation = np.corrcoef(np.r_[rows, (np.array(rows) - np.mean(rows, 1)[:, None]) ** 2])
    np.fill_diagonal(correlation, 0)
    correlation[np.abs(np.subtract(*np.indices(correlation.shape))) == len(rows)] = 0
    assert abs(correlation).max() < (Z_LIMIT + 1) / np.sqrt(len(CHAINS))


def test_directions_lie_on_the_unit_circle():
    sine, cosine = noise._direction(rng().integers(2**32, size=100_000, dtype=np.uint32))
    np.testing.assert_allclose(np.hypot(sine, cosine), 1, atol=4e-7)


def test_the_accept_step_uniform_is_never_zero(monkeypatch):
    zeros = np.zeros(1, np.uint32)
    monkeypatch.setattr(Stream, "words", lambda self: (zeros, zeros))
    assert stream().uniform() == 2.0**-64


def test_integer_below_is_exact():
    high, low = rng().integers(2**32, size=(2, 1000), dtype=np.uint32)
    bound = rng(1).integers(1, 2**31, size=1000, dtype=np.int32)
    exact = (high.astype(object) * 2**32 + low.astype(object)) * bound.astype(object) >> 64
    assert integer_below((jnp.asarray(high), jnp.asarray(low)), bound).tolist() == exact.tolist()
    assert_frequencies(integer_below(stream(xp=jnp).words(), 7), np.ones(7))


def test_the_step_count_carries_into_its_high_word():
    assert add_steps(np.array([2**32 - 2, 7], np.uint32), 5).tolist() == [3, 8]


def test_keys_of_every_kind_give_seeds():
    assert seed_from(jax.random.PRNGKey(0)).tolist() == seed_from(KEY).tolist()
    seeds = {tuple(seed_from(jax.random.key(n, impl="rbg")).tolist()) for n in range(4)}
    assert len(seeds) == 4
