"""Moves of the user's own: edits, involutions and preconditioned walks."""

import runpy
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from laws import KEY, after, assert_law, assert_mean, assert_same, keys, normal, rng, run
from scipy import stats

import jaxmh
from jaxmh.base.space import Space
from jaxmh.capture.function import Function
from jaxmh.core.noise import example_key, seed_from, stream_aside

EXAMPLES = Path(__file__).parent.parent / "examples"
JUMP = types.SimpleNamespace(**runpy.run_path(EXAMPLES / "reversible_jump.py"))
PULLS = np.linspace(-1, 1, 12).reshape(6, 2)


def pulled(x):
    return normal(x - PULLS)


def pulled_change(x, sites, values):
    pulls = jnp.ravel(PULLS)[sites]
    return normal(values - pulls) - normal(x.ravel()[sites] - pulls)


def nudge_row(key, x, scale=1.0):
    which, step = jax.random.split(key)
    row = jax.random.randint(which, (), 0, len(x))
    return 2 * row + jnp.arange(2), x[row] + scale * jax.random.normal(step, (2,))


def nudge_entry(key, x):
    which, step = jax.random.split(key)
    site = jax.random.randint(which, (), -x.size, 0)
    return site, x.ravel()[site] + jax.random.normal(step)


def _draws(key, x, scale):
    parts = jax.random.split(key, (2, 3))
    picked = jax.random.categorical(parts[0, 0], x)
    own = jax.random.fold_in(parts[0, 1], picked)
    return (
        jax.random.normal(own) + scale * jax.random.laplace(parts[0, 2], x.shape).sum(),
        jax.random.gamma(parts[1, 0], 2.0) * x[picked],
        jax.random.bits(parts[1, 1], (2, 2), np.uint8),
        jax.vmap(jax.random.uniform)(jax.random.split(parts[1, 2], 500)).reshape(-1, 5).sum(1),
    )


@pytest.mark.parametrize("partitionable", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_numbers_drawn_ahead_are_those_of_jax_random(partitionable):
    x, scale = jnp.asarray(rng().normal(size=(7, 4))), jnp.asarray(0.5)
    with jax.threefry_partitionable(partitionable), jax.debug_key_reuse(False):
        draw = Function(_draws, "draw").captured(example_key(), x[0], scale=scale)
        ahead = jax.jit(draw.ahead)(keys(7), scale=scale)
        finish = jax.jit(jax.vmap(lambda *args: draw.completed(*args, scale=scale), (-1, 0, 0)))
        expected = jax.jit(jax.vmap(_draws, (0, 0, None)))(keys(7), x, scale)
        assert ahead
        for own, other in zip(finish(ahead, keys(7), x), expected, strict=True):
            np.testing.assert_allclose(own, other, 1e-5, 1e-5)


def test_keys_keep_every_bit_on_their_way_through_complex_numbers():
    """One word in 128 reads as a NaN or a subnormal number."""

    def bits(key):
        return jax.random.bits(jax.random.split(key, 3)[1], (2,), np.uint32)

    ahead = jax.jit(Function(bits, "draw").captured(example_key()).ahead)(keys(20_000))
    assert_same(ahead[0].T, jax.vmap(bits)(keys(20_000)))


def test_edits_of_two_sizes_use_the_changes_and_keep_the_law():
    kernel = jaxmh.Cycle(jaxmh.Edit(nudge_row), jaxmh.Edit(nudge_entry))
    starts = PULLS + rng().normal(size=(4000, 6, 2))
    local, full = (
        run(t, starts, kernel, 1, 60) for t in (jaxmh.Local(pulled, pulled_change), pulled)
    )
    assert len(local.chains.target.changes) == 2
    assert np.isclose(local.draws, full.draws, atol=1e-4).mean() > 0.99
    assert_law(np.asarray(local.draws) - PULLS, stats.norm())
    exact = jax.vmap(pulled)(local.chains.positions)
    np.testing.assert_allclose(local.chains.states.log_density, exact, atol=1e-4)


def test_sample_tunes_an_edit_and_counts_in_sweeps():
    target, move = jaxmh.Local(pulled, pulled_change), jaxmh.Edit(nudge_row, scale=1e-3)
    result = jaxmh.sample(KEY, target, np.zeros((6, 2), int), move, num_chains=64)
    assert result.converged
    assert result.thin % 6 == 0
    assert 1 < result.chains.kernel.proposal.scale < 4
    assert_mean(result.draws.mean(axis=1), PULLS)


def test_warm_up_forgets_the_rounding_of_a_bad_start():
    target, move = jaxmh.Local(pulled, pulled_change), jaxmh.Edit(nudge_row, scale=300.0)
    chains = jaxmh.warmup(jaxmh.start(KEY, target, np.full((64, 6, 2), 3e3), move), 4000)
    np.testing.assert_allclose(chains.states.log_density, jax.vmap(pulled)(chains.positions), 1e-5)


@pytest.mark.slow
def test_two_hundred_indicators_converge_unthinned():
    logits = jnp.linspace(-4, 4, 200)
    result = jaxmh.sample(
        KEY, lambda x: logits @ x.astype(float), np.zeros(200, int), jaxmh.SingleSite()
    )
    assert result.converged
    assert_mean(result.draws.mean(axis=1), jax.nn.sigmoid(logits))


@pytest.mark.parametrize(
    ("draw", "error", "text"),
    [
        (lambda key, x: x, TypeError, "must return the arrays"),
        (lambda key, x: (0.0, 1.0), ValueError, "integer sites"),
        (lambda key, x: (jnp.arange(2), 1.0), ValueError, "one value for each"),
        (lambda key, x: (nudge_entry(key, x)[0] + 14, 1.0), ValueError, "outside the 12 entries"),
        (lambda key, x: (0, x[0, 0] + jax.random.normal(key) + 0.3), ValueError, "not symmetric"),
    ],
)
def test_a_faulty_edit_is_refused(draw, error, text):
    with pytest.raises(error, match=text):
        jaxmh.sample(KEY, pulled, np.zeros((6, 2)), jaxmh.Edit(draw))


def test_a_wrong_change_is_refused_and_an_unused_one_reported():
    halved = jaxmh.Local(pulled, lambda *edit: pulled_change(*edit) / 2)
    with pytest.raises(ValueError, match="but log_density changes by"):
        jaxmh.sample(KEY, halved, np.zeros((6, 2)), jaxmh.Edit(nudge_row))
    with pytest.warns(UserWarning, match="No move uses the changes"):
        jaxmh.start(KEY, halved, np.zeros((4, 6, 2)), jaxmh.RandomWalk())


def test_an_edit_that_is_not_defined_is_rejected():
    for draw in (lambda key, x: (12, 1.0), lambda key, x: (jnp.zeros(2, int), jnp.arange(2.0))):
        result = run(jaxmh.Local(pulled, pulled_change), np.ones((3, 6, 2)), jaxmh.Edit(draw), 5)
        assert (result.draws == 1).all()
        assert (result.faults.nan_count == 5).all()


def _split(p, u):
    """One number becomes two, with a Jacobian of 2; or two become one."""
    (a, b), one = p["x"], p["k"] == 1
    x = jnp.where(one, jnp.stack([a - u, a + u]), jnp.stack([(a + b) / 2, u]))
    return {"k": 3 - p["k"], "x": x}, jnp.where(one, b, (b - a) / 2)


def test_an_involution_derives_its_jacobian():
    """Under a density that is the same for both values of k, they are equally likely."""
    move = jaxmh.Involution(
        _split, lambda key, p: jax.random.normal(key), lambda u, given: normal(u)
    )
    starts = {"k": np.ones(4000, int), "x": rng().normal(size=(4000, 2))}
    assert_mean(after(lambda p: normal(p["x"]), starts, move, 200)["k"] == 1, 0.5)


def _log_q_with(change):
    return lambda u, given: JUMP.log_q(u, given) + change(u, given)


def _without_refill(p, u):
    return JUMP.jump(p, u)[0], {"birth": ~u["birth"], "value": u["value"]}


MISTAKES = {
    "a factor of 2": {
        "log_q": _log_q_with(lambda u, p: jnp.where(u["birth"], np.log(2).item(), 0))
    },
    "no heed of the ends": {
        "log_q": _log_q_with(lambda u, p: jnp.where(p["k"] % 3 == 1, np.log(0.5).item(), 0))
    },
    "a normaliser left out": {"log_q": _log_q_with(lambda u, p: jnp.where(u["birth"], 1.1, 0))},
    "the padding's density left out": {
        "log_q": _log_q_with(lambda u, p: jnp.where(u["birth"], 0, u["value"] ** 2 / 2 + 0.92))
    },
    "no inverse": {"function": _without_refill},
}


def _jump(**changes):
    parts = {"function": JUMP.jump, "draw": JUMP.draw, "log_q": JUMP.log_q} | changes
    return JUMP.kernel(jaxmh.Involution(**parts))


@pytest.mark.parametrize(
    "name",
    [name if "2" in name else pytest.param(name, marks=pytest.mark.slow) for name in MISTAKES],
)
def test_mistakes_in_birth_and_death_are_caught(name):
    text = "its own inverse" if name == "no inverse" else "disagrees with log_q"
    with pytest.raises(ValueError, match=text):
        jaxmh.sample(KEY, JUMP.log_density, JUMP.START, _jump(**MISTAKES[name]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_right_birth_and_death_is_tested_and_passes(seed):
    report = jaxmh.check_proposal(
        jax.random.key(seed), _jump(), JUMP.START, log_density=JUMP.log_density
    )
    assert report.ok
    assert not report.untested


def test_a_move_that_is_not_undone_is_never_made():
    move = jaxmh.Involution(
        lambda x, u: (x + u, u), lambda key, x: 1 + jax.random.uniform(key), lambda u, given: 0.0
    )
    result = run(normal, np.zeros(4), move, 5)
    assert (result.draws == 0).all()
    assert (result.faults.nan_count == 5).all()
    with pytest.raises(ValueError, match="a pair like the one it is given"):
        run(
            normal,
            np.zeros(4),
            jaxmh.Involution(lambda x, u: x, lambda key, x: 1.0, lambda u, given: 0.0),
        )


@pytest.mark.slow
@pytest.mark.parametrize("statistics", [False, True])
def test_padding_that_never_moves_does_not_fail_a_run(statistics):
    """Slots beyond the first few are never used, and only a birth or a death changes a slot."""

    def log_density(p):
        value = normal(p["means"]) - 3.0 * (p["k"].astype(float) - 1) ** 2
        return jnp.where((p["k"] >= 1) & (p["k"] <= 12), value, -jnp.inf)

    def draw(key, p):
        coin, value = jax.random.split(key)
        return {"birth": jax.random.bernoulli(coin), "value": jax.random.normal(value)}

    move = jaxmh.Involution(JUMP.jump, draw, lambda u, given: normal(u["value"]))
    first = jaxmh.Edit(lambda key, x: (0, x[0] + 2 * jax.random.normal(key)))
    target = jaxmh.Padded(log_density, lambda p: {"means": jnp.arange(12) < p["k"]})
    kernel, start = jaxmh.Cycle(move, jaxmh.Block("means", first)), {"k": 1, "means": np.ones(12)}
    result = jaxmh.sample(KEY, target, start, kernel, num_chains=64, statistics=statistics)
    assert result.converged
    means = result.statistics.mean["means"] if statistics else result.draws["means"]
    assert (means[..., 6:] == 0).all()


def _noise(key, x):
    return jax.random.normal(key, x.shape)


@pytest.mark.parametrize(
    ("draw", "valid"),
    [
        (lambda key, x: x + 0.3 * _noise(key, x), True),
        (lambda key, x: 0.9 * x + jax.random.cauchy(key, x.shape), True),
        (lambda key, x: x * jnp.exp(_noise(key, x)), False),
        (lambda key, x: jnp.clip(x + _noise(key, x), -1e6, 1e6), False),
        (lambda key, x: x + (z := _noise(key, x)) - z.mean(), False),
        (lambda key, x: x + jnp.round(1e5 * _noise(key, x)), False),
        (lambda key, x: x + 0.1 * jnp.round(3 * _noise(key, x)), False),
        (lambda key, x: x + jnp.arange(1.0, 6) * _noise(key, x), False),
        (_noise, False),
    ],
)
def test_only_a_plain_walk_through_the_whole_space_is_preconditioned(draw, valid):
    move, space = jaxmh.Symmetric(draw).bind(Space.of(jnp.zeros(5)))
    stream = stream_aside(np.asarray(seed_from(KEY)), np.zeros(2, np.uint32), 1024)
    assert (move.preconditioned(stream, space).centre is not None) == valid


@pytest.mark.parametrize("scale", [0.5, pytest.param(None, marks=pytest.mark.slow)])
def test_a_users_walk_samples_a_badly_scaled_target_and_resumes(scale, tmp_path):
    def log_density(p):
        return normal((p["a"] - 50) / 100) + normal((p["b"] - p["a"] / 100) / 0.05)

    def draw(key, p, scale=1.0):
        a, b = scale * jax.random.normal(key, (2,))
        return {"a": p["a"] + a, "b": p["b"] + b}

    def fit(num_draws):
        move, options = (
            jaxmh.Symmetric(draw, scale=scale),
            {"num_chains": 64, "checkpoint": tmp_path},
        )
        return jaxmh.sample(
            KEY, log_density, {"a": 0.0, "b": 0.0}, move, num_draws=num_draws, **options
        )

    first, longer = fit(2000), fit(2500)
    assert first.converged
    assert first.thin == 1
    assert_same(longer.draws["a"][:, :2000], first.draws["a"])
    assert_mean(((longer.draws["a"][:, 2000:] - 50) ** 2).mean(axis=1), 100**2)
    assert longer.accept_rate.mean() > 0.2
