"""Potts models, QUBOs, and graphs as people hold them."""

import itertools

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest
from kernels import LABELS, POTTS
from laws import KEY, after, assert_frequencies, assert_mean, rng
from scipy import sparse

import jaxmh

SPINS = np.array(list(itertools.product([-1, 1], repeat=4)))
EDGES, WEIGHTS = [(0, 1), (0, 2), (1, 2)], [0.5, -2.0, 3.0]
UPPER = sparse.coo_array((WEIGHTS, tuple(np.transpose(EDGES))), shape=(4, 4))


def named_graph(names):
    graph = nx.Graph()
    graph.add_nodes_from(names)
    graph.add_weighted_edges_from(
        (names[a], names[b], x) for (a, b), x in zip(EDGES, WEIGHTS, strict=True)
    )
    return graph


def shuffled_graph():
    graph = nx.empty_graph([3, 1, 0, 2])
    graph.add_edges_from(named_graph(range(4)).edges(data=True))
    return graph


@pytest.mark.parametrize(
    "graph",
    [
        UPPER,
        UPPER.T.tocsc(),
        sparse.csr_matrix(UPPER + UPPER.T),
        named_graph("zayb"),
        shuffled_graph(),
    ],
)
def test_a_graph_in_any_form_gives_the_same_model(graph):
    expected = jaxmh.Ising(EDGES, 2 * np.array(WEIGHTS), np.arange(4), num_nodes=4)
    found = jaxmh.Ising(graph, 2, np.arange(4))
    np.testing.assert_allclose(jax.vmap(found)(SPINS), jax.vmap(expected)(SPINS), atol=1e-6)


def test_a_walk_on_a_networkx_grid_visits_all_of_it():
    walk = jaxmh.GraphWalk(nx.grid_2d_graph(5, 5))
    assert_frequencies(after(lambda node: 0.0, np.zeros(5000, int), walk, 400), np.ones(25))


@pytest.mark.parametrize(
    ("graph", "error", "text"),
    [
        (nx.DiGraph(EDGES), TypeError, "undirected"),
        (nx.grid_2d_graph(3, 3).edges, ValueError, "Give a NetworkX graph whole"),
        (np.ones((3, 3)), ValueError, "adjacency matrix"),
        (UPPER + 2 * UPPER.T, ValueError, "symmetric"),
        (sparse.eye_array(3), ValueError, "to itself"),
        ({0: [1], 1: [0]}, TypeError, "pairs"),
    ],
)
def test_what_could_be_misread_is_refused(graph, error, text):
    with pytest.raises(error, match=text):
        jaxmh.Ising(graph)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, lambda Q: dict(np.ndenumerate(Q))])
def test_an_ising_model_from_a_qubo(form):
    Q, bits = rng().normal(size=(4, 4)), (SPINS + 1) // 2
    values = np.asarray(jax.vmap(jaxmh.Ising.from_qubo(form(Q), beta=0.7))(SPINS))
    assert np.ptp(values + 0.7 * np.einsum("si,ij,sj->s", bits, Q, bits)) < 1e-5


@pytest.mark.parametrize("field", [0.3, [0.1, 0.5, -1], rng().normal(size=(4, 3))])
def test_the_potts_density_and_its_changes(field):
    model, labels = (
        jaxmh.Potts(dict(zip(EDGES, WEIGHTS, strict=True)), 3, field=field, beta=0.5, num_nodes=4),
        [2, 0, 2, 1],
    )
    own = np.broadcast_to(field, (4, 3))[range(4), labels].sum()
    assert model(labels) == pytest.approx(0.5 * (WEIGHTS[1] + own), abs=1e-5)
    assert model([3, 0, 0, 0]) == model([0.5, 0, 0, 0]) == -np.inf
    assert jaxmh.check_proposal(KEY, jaxmh.SingleSite(3), labels, log_density=model).ok


def test_tempered_sweeps_of_labels_reach_their_law():
    kernel = jaxmh.ParallelTempering(jaxmh.SpinSweep(POTTS), [1, 0.5])
    LABELS.check(after(POTTS, np.zeros((8192, 4), np.int8), kernel, 100))


@pytest.mark.parametrize("count", [2, 5, 300])
def test_sample_sweeps_a_potts_chain(count):
    """On a tree, each edge joins equal labels independently."""
    beta = np.log(count)
    model = jaxmh.Potts(nx.path_graph(10), count, beta=beta)
    starts = rng().integers(count, size=(128, 10))
    options = {"record": lambda state: state.log_density} if count > 5 else {}
    result = jaxmh.sample(KEY, model, positions=starts, thin=1 + count // 5, **options)
    assert result.converged
    equal = result.draws / (9 * beta) if options else jnp.diff(result.draws) == 0
    assert_mean(np.mean(equal, axis=tuple(range(1, equal.ndim))), count / (2 * count - 1))


def test_labels_that_do_not_fit_are_refused():
    model = jaxmh.Potts(EDGES, 200)
    with pytest.raises(TypeError, match="cannot hold 200 labels"):
        jaxmh.start(KEY, model, np.zeros((2, 3), np.int8), jaxmh.SpinSweep(model))
    with pytest.raises(ValueError, match="a like"):
        jaxmh.start(KEY, model, np.zeros((2, 3), int), jaxmh.SpinSweep(jaxmh.Potts(EDGES, 3)))
