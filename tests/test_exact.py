import numpy as np
import pytest
from laws import RULES, assert_mean, rng, run, weighted

import jaxmh


def random_problem(seed, size=6):
    random = rng(seed)
    Q = (
        random.random((size, size)) * (random.random((size, size)) < 0.6)
        + np.eye(size, k=1)
        + np.eye(size, k=-1)
    )
    return random.normal(size=size), Q / Q.sum(axis=1, keepdims=True)


def test_two_states_by_hand():
    flip, log_weights = [[0, 1], [1, 0]], np.log([1, 3])
    np.testing.assert_allclose(jaxmh.transition_matrix(log_weights, flip), [[0, 1], [1 / 3, 2 / 3]])
    P = jaxmh.transition_matrix(log_weights, flip, jaxmh.barker)
    np.testing.assert_allclose(P, [[0.25, 0.75]] * 2)
    chain = jaxmh.FiniteChain([[0.9, 0.1], [0.3, 0.7]])
    np.testing.assert_allclose(chain.stationary, [0.75, 0.25])
    assert (chain.period, chain.spectral_gap) == (1, pytest.approx(0.4))
    np.testing.assert_allclose(chain.distance_to_stationarity(3), 0.75 * 0.6 ** np.arange(4))
    np.testing.assert_allclose(chain.distance_to_stationarity(1, start=0), [0.25, 0.15])
    assert chain.asymptotic_variance([0, 1]) == pytest.approx(0.1875 * 1.6 / 0.4)


@pytest.mark.parametrize("seed", range(5))
def test_detailed_balance_and_peskuns_order(seed):
    log_weights, Q = random_problem(seed)
    law, values = np.exp(log_weights) / np.exp(log_weights).sum(), rng(seed).normal(size=6)
    chains = [jaxmh.FiniteChain(jaxmh.transition_matrix(log_weights, Q, rule)) for rule in RULES]
    for chain in chains:
        np.testing.assert_allclose(law[:, None] * chain.P, (law[:, None] * chain.P).T, atol=1e-15)
        np.testing.assert_allclose(chain.stationary, law)
    assert chains[0].asymptotic_variance(values) < chains[1].asymptotic_variance(values)


def test_periods():
    ring = jaxmh.GraphWalk([(node, (node + 1) % 6) for node in range(6)], lazy=0)
    periodic, cured = (
        jaxmh.FiniteChain(jaxmh.transition_matrix(np.zeros(6), ring, r)) for r in RULES
    )
    assert (periodic.period, periodic.spectral_gap, cured.period) == (2, 0, 1)
    assert jaxmh.FiniteChain(np.roll(np.eye(3), 1, axis=1)).period == 3


def test_far_apart_modes_and_states_of_weight_zero():
    log_weights = np.array([0, -200, 1, -np.inf, -np.inf])
    P = jaxmh.transition_matrix(log_weights, jaxmh.GraphWalk([(0, 1), (1, 2), (2, 3), (3, 4)]))
    law = np.exp(log_weights)
    np.testing.assert_allclose(jaxmh.FiniteChain(P).stationary, law / law.sum(), rtol=1e-10)


@pytest.mark.slow
def test_the_samplers_variance_is_the_exact_one():
    log_weights, Q = random_problem(0)
    proposal = jaxmh.MatrixProposal(Q, lazy=0.5)
    chain = jaxmh.FiniteChain(jaxmh.transition_matrix(log_weights, proposal))
    starts = rng().choice(6, 8000, p=chain.stationary)
    means = np.mean(
        np.asarray(run(weighted(chain.stationary), starts, proposal, 3000).draws), axis=1
    )
    scaled = 3000 * (means - chain.stationary @ np.arange(6)) ** 2
    assert_mean(scaled, chain.asymptotic_variance(np.arange(6)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxmh.FiniteChain(np.eye(2)), "2 sets of states"),
        (lambda: jaxmh.transition_matrix([0], np.eye(2)), "each of Q's 2 states"),
        (lambda: jaxmh.transition_matrix([0, 0], np.ones((2, 2))), "must sum to 1"),
        (lambda: jaxmh.transition_matrix(np.zeros(10**6), None), "at most 4096"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
