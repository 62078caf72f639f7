import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernels import KERNELS, MIXED, log_q_scaled, noise, scaled
from laws import KEY, assert_mean, gamma3, normal, rng
from proposals_by_users import AWKWARD, MISTAKES, hard_core, log_normal, one_site, walk

import jaxmh
from jaxmh.checking import report as check

WALK = jaxmh.RandomWalk()


def all_but_a_few_slow(names):
    return [
        pytest.param(name, marks=[pytest.mark.slow] * bool(index % 6))
        for index, name in enumerate(names)
    ]


@pytest.mark.parametrize("name", all_but_a_few_slow(MISTAKES))
def test_a_planted_mistake_is_caught(name):
    report = jaxmh.check_proposal(KEY, *MISTAKES[name])
    assert not report.ok
    assert str(report).startswith("PROBLEM: ")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("swapped arguments", "upside down"),
        ("no Jacobian", "lower values.*needs the Jacobian"),
        ("clipping at a bound", "stick to 0"),
        ("one scalar of noise for all", r"x\[0\] and x\[1\] by the same random number"),
        ("a count reflected at zero", "x from [01] to [01]"),
    ],
)
def test_the_report_says_what_is_wrong(name, words):
    assert re.search(words, str(jaxmh.check_proposal(KEY, *MISTAKES[name])))


@pytest.mark.slow
@pytest.mark.parametrize("name", AWKWARD)
def test_an_awkward_but_right_proposal_passes(name, thorough):
    for seed in range(5 if thorough else 1):
        assert jaxmh.check_proposal(jax.random.key(seed), *AWKWARD[name]).problems == ()


@pytest.mark.parametrize("name", all_but_a_few_slow(KERNELS))
def test_every_shipped_kernel_passes(name, thorough):
    build, law = KERNELS[name]
    for seed in range(100 if thorough else 1):
        position = jax.tree.map(lambda x: x[0], law.draw(rng(seed), 1))
        given = {"log_density": law.log_density} if law is MIXED or seed % 2 else {}
        report = jaxmh.check_proposal(jax.random.key(seed), build(jaxmh.barker), position, **given)
        assert report.problems == ()
        assert "SpinSweep" in name or report.untested == ()


def test_what_cannot_be_tested_is_said():
    assert "curved surface" in jaxmh.check_proposal(KEY, *AWKWARD["on a sphere"]).untested[0]
    assert "10000 entries" in jaxmh.check_proposal(KEY, WALK, np.zeros(10**6)).untested[0]


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (lambda log_u: jnp.minimum(2 * log_u, 0), r"not u·α\(1/u\)"),
        (lambda log_u: log_u / 2, "above 1"),
        (lambda log_u: jnp.minimum(jnp.exp(log_u), 1), "above 1"),
        (lambda log_u: jnp.log(jnp.exp(log_u) / (1 + jnp.exp(log_u))), "NaN"),
    ],
)
def test_a_wrong_rule_is_refused_everywhere(rule, words):
    assert not jaxmh.check_proposal(KEY, jaxmh.MH(WALK, rule), 0.0).ok
    for call in (
        lambda: jaxmh.sample(KEY, normal, 0.0, jaxmh.Cycle(WALK, jaxmh.MH(WALK, rule))),
        lambda: jaxmh.start(KEY, normal, [0.0], jaxmh.ParallelTempering(WALK, acceptance=rule)),
        lambda: jax.jit(lambda x: jaxmh.init(normal, x, jaxmh.MH(WALK, rule)))(0.0),
        lambda: jaxmh.mh_step(KEY, jaxmh.init(normal, 0.0, WALK), normal, WALK, rule),
    ):
        with pytest.raises(ValueError, match=words):
            call()


def ring(spins):
    return 0.4 * jnp.sum(spins * jnp.roll(spins, 1)).astype(float)


def flip_change(factor, wrap):
    def change(spins, sites, values):
        right = (sites + 1) % len(spins) if wrap else sites + 1
        pull = spins[sites - 1] + spins.at[right].get(mode="fill", fill_value=0)
        return factor * jnp.sum((values - spins[sites]) * pull).astype(float)

    return change


@pytest.mark.parametrize(("factor", "wrap"), [(0.4, True), (0.2, True), (-0.4, True), (0.4, False)])
def test_a_local_change_is_compared_with_the_density(factor, wrap):
    target, flips = jaxmh.Local(ring, flip_change(factor, wrap)), jaxmh.SingleSite([-1, 1])
    report = jaxmh.check_proposal(KEY, flips, np.ones(30, int), log_density=target)
    assert report.ok == ((factor, wrap) == (0.4, True))
    if not report.ok:
        with pytest.raises(ValueError, match=r"change\(x, .* but log_density changes by"):
            jaxmh.sample(KEY, target, np.ones(30, int), flips)


@pytest.mark.parametrize("whole_tour_handled", [True, False])
@pytest.mark.slow
def test_the_corner_cases_of_a_reversal_are_tried(whole_tour_handled):
    points = rng().random(60)
    distance = jnp.asarray(abs(points[:, None] - points))

    def change(order, first, last):
        before, a, b, after = order[first - 1], order[first], order[last], order[(last + 1) % 60]
        saved = distance[before, a] + distance[b, after] - distance[before, b] - distance[a, after]
        return jnp.where(whole_tour_handled & (last - first == 59), 0, saved)

    target = jaxmh.Local(lambda x: -distance[x, jnp.roll(x, 1)].sum(), reversal_change=change)
    report = jaxmh.check_proposal(KEY, jaxmh.Reversal(), np.arange(60), log_density=target)
    assert report.ok == whole_tour_handled


def labelled(p):
    """Thirty labels, each with the log odds x."""
    return normal(p["x"]) + jnp.sum(p["k"].astype(p["x"].dtype) * p["x"] - jax.nn.softplus(p["x"]))


def labels_at(factor):
    def draw(key, p):
        return jax.random.bernoulli(key, jax.nn.sigmoid(factor * p["x"]), (30,)).astype(int)

    return jaxmh.Cycle(jaxmh.Block("k", jaxmh.Gibbs(draw)), jaxmh.Block("x", WALK))


def normal_with(sd):
    def draw(key, p):
        return 2 * p["k"].astype(p["x"].dtype) + sd * noise(key, p["x"])

    return jaxmh.Cycle(jaxmh.Block("k", jaxmh.SingleSite()), jaxmh.Block("x", jaxmh.Gibbs(draw)))


@pytest.mark.parametrize("factor", [1, 1.5])
@pytest.mark.parametrize(
    ("build", "log_density", "position"),
    [
        (normal_with, MIXED.log_density, {"k": 0, "x": 1.0}),
        (labels_at, labelled, {"k": np.arange(30) % 2, "x": 1.0}),
    ],
)
@pytest.mark.slow
def test_a_gibbs_draw_is_compared_with_the_density(build, log_density, position, factor):
    report = jaxmh.check_proposal(KEY, build(factor), position, log_density=log_density)
    assert (report.ok, report.untested) == (factor == 1, ())


def test_sample_refuses_a_wrong_gibbs_draw():
    with pytest.raises(ValueError, match="Gibbs on 'x': draw is not from the target's conditional"):
        jaxmh.sample(KEY, MIXED.log_density, {"k": 0, "x": 0.0}, normal_with(1.5))


def test_sample_refuses_a_wrong_proposal_unless_told_not_to_check():
    with pytest.raises(ValueError, match=r"wrong law.*Jacobian.*check=False"):
        jaxmh.sample(KEY, gamma3, 1.0, jaxmh.Symmetric(scaled))
    unchecked = jaxmh.sample(KEY, gamma3, 1.0, jaxmh.Symmetric(scaled), check=False)
    assert_mean(unchecked.draws.mean(axis=1), 2)
    right = jaxmh.sample(KEY, gamma3, 1.0, jaxmh.Asymmetric(scaled, log_q_scaled))
    assert_mean(right.draws.mean(axis=1), 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["variance for sd", "clipping at a bound", "one key for two leaves", "biased bits"]
)
def test_sample_catches_other_kinds(name):
    proposal, position = MISTAKES[name]
    with pytest.raises(ValueError, match="wrong law"):
        jaxmh.sample(KEY, normal, position, proposal)


@pytest.mark.slow
def test_sample_checks_again_at_the_tuned_scale():
    forgot_scale = jaxmh.Asymmetric(
        lambda key, x, scale: 0.9 * x + scale * noise(key, x),
        lambda y, given, scale: log_normal(y, 0.9 * given, 1.0),
        scale=1.0,
    )
    assert jaxmh.check_proposal(KEY, forgot_scale, 0.0).ok
    with pytest.raises(ValueError, match="disagrees with log_q"):
        jaxmh.sample(KEY, lambda x: normal(x / 3), 0.0, forgot_scale)


def outside_a_hole(key, x):
    y = walk(key, x)
    return jnp.where(y @ y > 1, y, x)


@pytest.mark.slow
def test_a_wall_that_only_the_proposal_knows_is_no_false_alarm():
    result = jaxmh.sample(KEY, normal, np.ones(2), jaxmh.Symmetric(outside_a_hole))
    assert_mean(np.sum(result.draws**2, axis=2).mean(axis=1), 3)
    assert jaxmh.sample(KEY, normal, np.zeros(20, int), jaxmh.Symmetric(hard_core)).converged
    assert jaxmh.sample(KEY, normal, np.zeros(20, int), jaxmh.Symmetric(one_site(0.5))).converged


def test_shipped_parts_are_not_checked(monkeypatch):
    monkeypatch.setattr(check, "Prober", None)
    monkeypatch.setattr(check, "wrong_change", None)
    assert jaxmh.sample(KEY, normal, 0.0, WALK).converged
    assert jaxmh.sample(KEY, jaxmh.Ising([(0, 1)]), [1, 1], jaxmh.SingleSite([-1, 1])).converged


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxmh.check_proposal(KEY, walk, 0.0), "jaxmh.Symmetric"),
        (lambda: jaxmh.check_proposal(KEY, WALK, np.nan), "finite"),
        (lambda: jaxmh.check_proposal(KEY, WALK, -1.0, log_density=gamma3), "support"),
        (lambda: jax.jit(lambda x: jaxmh.check_proposal(KEY, WALK, x))(0.0), "outside jit"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    "proposal",
    [
        jaxmh.Asymmetric(scaled, log_q_scaled),
        jaxmh.Independent(lambda key: 3 * jax.random.exponential(key), lambda y: -y / 3),
        jaxmh.Independent(
            lambda key: jnp.exp(jax.random.normal(key)), lambda y: log_q_scaled(y, 1)
        ),
    ],
)
def test_a_move_on_positive_numbers_is_refused_under_constraints(proposal):
    with pytest.raises(ValueError, match="keeps x positive"):
        jaxmh.sample(KEY, gamma3, 2.0, proposal, constraints=jaxmh.positive)


@pytest.mark.slow
def test_a_narrow_independent_move_far_from_zero_is_not():
    fit = jaxmh.Independent(lambda key: 6 + jax.random.normal(key), lambda y: normal(y - 6))
    result = jaxmh.sample(
        KEY, lambda x: log_q_scaled(x, 400), 400.0, fit, constraints=jaxmh.positive
    )
    assert_mean(np.log(result.draws).mean(axis=1), np.log(400))


def rescaling(power):
    def draw(key, p):
        z = 0.3 * noise(key, p["log_sd"])
        return {"log_sd": p["log_sd"] + z, "x": p["x"] * jnp.exp(z)}, power * z

    return jaxmh.Cycle(jaxmh.Corrected(draw), WALK)


@pytest.mark.slow
@pytest.mark.parametrize("x", [[0, 0, 0], [1, 1, 1], [0.3, -1, 2]])
def test_a_joint_rescaling_beside_another_move_is_judged_on_the_whole_space(x):
    start = {"log_sd": 0.0, "x": np.array(x, float)}
    assert jaxmh.check_proposal(KEY, rescaling(3), start).ok
    assert_mean(np.mean(jaxmh.sample(KEY, normal, start, rescaling(3)).draws["x"] ** 2, axis=1), 1)
    with pytest.raises(ValueError, match="wrong law"):
        jaxmh.sample(KEY, normal, start, rescaling(1))
