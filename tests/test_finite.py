import jax
import numpy as np
import pytest
from laws import KEY, RULES, after, assert_frequencies, rng, run, weighted

import jaxmh


def assert_transitions(weights, proposal, Q, rule):
    size = len(weights)
    np.testing.assert_allclose(proposal.matrix(), Q, atol=1e-7)
    starts = np.repeat(np.arange(size), 10_000)
    ends = after(weighted(weights), starts, jaxmh.MH(proposal, rule), 1)
    for row, probabilities in zip(
        ends.reshape(size, -1), jaxmh.transition_matrix(np.log(weights), Q, rule), strict=True
    ):
        assert_frequencies(row, probabilities)


def cycle(size):
    return [(node, (node + 1) % size) for node in range(size)]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("lazy", [None, 0.3])
@pytest.mark.parametrize("seed", range(3))
def test_random_matrices_give_their_exact_transitions(seed, lazy, rule):
    random = rng(seed)
    ring = np.roll(np.eye(7), 1, axis=1)
    Q = (0.2 + random.random((7, 7))) * (random.random((7, 7)) < 0.4) + ring + ring.T
    Q /= Q.sum(axis=1, keepdims=True)
    assert ((Q > 0) & (Q.T == 0)).any(), "some moves should be one-way"
    expected = Q if lazy is None else (1 - lazy) * Q + lazy * np.eye(7)
    assert_transitions(0.2 + random.random(7), jaxmh.MatrixProposal(Q, lazy=lazy), expected, rule)


@pytest.mark.parametrize("rule", RULES)
def test_a_graph_walk_gives_its_exact_transitions(rule):
    edges = [(0, 1), (1, 0), (0, 2), (1, 2), (2, 3), (3, 3), (2, 4), (2, 4)]
    linked = np.zeros((5, 5))
    linked[tuple(np.transpose(edges))] = 1
    linked = np.maximum(linked, linked.T)
    Q = linked / linked.sum(axis=1, keepdims=True)
    assert_transitions(np.array([1, 2, 3, 1, 0.5]), jaxmh.GraphWalk(edges), Q, rule)


@pytest.mark.parametrize("rule", RULES)
def test_a_star_gets_its_weights_and_needs_the_degree_term(rule):
    weights, walk = [1, 2, 3, 4, 5], jaxmh.GraphWalk([(0, leaf) for leaf in range(1, 5)])

    def ends(proposal):
        return after(weighted(weights), np.zeros(20_000, int), jaxmh.MH(proposal, rule), 400)

    assert_frequencies(ends(walk), weights)
    with pytest.raises(AssertionError):
        assert_frequencies(ends(walk.replace(log_corrections=0 * walk.log_corrections)), weights)


@pytest.mark.parametrize(
    "proposal",
    [
        jaxmh.GraphWalk(cycle(6)),
        jaxmh.MatrixProposal([[0, 1], [1, 0]]),
        jaxmh.MatrixProposal([[1e-9, 1 - 1e-9], [1 - 1e-9, 1e-9]]),
    ],
)
def test_periodic_walks_are_made_aperiodic(proposal):
    weights = np.ones(proposal.num_states)
    draws = run(weighted(weights), np.zeros(5000, int), proposal, 100, thin=2).draws
    assert_frequencies(draws[:, -1], weights)


def test_laziness_can_be_turned_off():
    walk = jaxmh.GraphWalk(cycle(6), lazy=0)
    assert set(np.unique(run(weighted(np.ones(6)), [0], walk, 100, thin=2).draws)) == {0, 2, 4}


def test_a_graph_takes_memory_in_proportion_to_its_edges():
    size = 200_000
    star = jaxmh.GraphWalk(np.c_[np.zeros(size, int), np.arange(1, size + 1)])
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(star)) < 32 * size


def test_small_integer_types_are_kept():
    draws = run(weighted(np.ones(256)), np.uint8([255]), jaxmh.GraphWalk(cycle(256)), 50).draws
    assert draws.dtype == np.uint8
    assert set(np.diff(draws[0]).tolist()) <= {0, 1, 255}


def test_one_state_is_a_chain():
    for proposal in (jaxmh.GraphWalk([], num_nodes=1), jaxmh.MatrixProposal([[1]])):
        assert run(weighted([1.0]), [0], proposal, 2).draws.tolist() == [[0, 0]]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jaxmh.GraphWalk([(0, 1), (1, 2), (2, 0), (3, 4)]), "2 pieces"),
        (lambda: jaxmh.GraphWalk(cycle(3), num_nodes=4), "2 pieces"),
        (lambda: jaxmh.GraphWalk([(0, 10**12)]), "pieces"),
        (lambda: jaxmh.GraphWalk([(0, 1), (1, -1)]), r"\[1, -1\] is outside"),
        (lambda: jaxmh.GraphWalk(cycle(3), num_nodes=2), "outside nodes 0..1"),
        (lambda: jaxmh.GraphWalk([(0, 0.5)]), "whole numbers"),
        (lambda: jaxmh.GraphWalk(np.ones((3, 3))), r"\(m, 2\)"),
        (lambda: jaxmh.GraphWalk(cycle(3), lazy=1), "lazy"),
        (lambda: jaxmh.MatrixProposal(np.eye(2)), "2 pieces"),
        (lambda: jaxmh.MatrixProposal(np.roll(np.eye(3), 1, 1)), "3 pieces"),
        (lambda: jaxmh.MatrixProposal([[0.5, 0.5], [0.5, 0.4]]), "row 1 sums to 0.9"),
        (lambda: jaxmh.MatrixProposal([[1.5, -0.5], [0.5, 0.5]]), "negative"),
        (lambda: jaxmh.MatrixProposal([[0.5, 0.5]]), "square"),
    ],
)
def test_bad_tables_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_bad_starts_and_cut_supports_are_refused():
    path, flat = jaxmh.GraphWalk([(0, 1), (1, 2)]), weighted([1, 1, 1])
    with pytest.raises(ValueError, match=r"outside 0\.\.2 for chains 1, 2"):
        jaxmh.start(KEY, flat, [0, 3, -1], path)
    with pytest.raises(TypeError, match="one integer"):
        jaxmh.start(KEY, flat, [0.5], path)
    with pytest.raises(ValueError, match="weight zero cut"):
        jaxmh.start(KEY, weighted([1, 0, 1]), [0], path)
    assert np.max(run(weighted([1, 1, 0]), [0], path, 100).draws) == 1


def test_combined_tables_must_have_the_same_states():
    kernel = jaxmh.Cycle(jaxmh.GraphWalk([(0, 1)]), jaxmh.GraphWalk([(0, 1), (1, 2)]))
    with pytest.raises(ValueError, match="same number of states"):
        jaxmh.start(jax.random.key(0), lambda k: 0.0, [0], kernel)
