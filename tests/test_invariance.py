"""Every shipped kernel, under every rule, keeps exact draws exact; planted errors do not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernels import KERNELS, PROPOSALS, exact_chains
from laws import keep_nothing

import jaxmh
from jaxmh.core import acceptance, kernel
from jaxmh.kernels import tempering
from jaxmh.proposals import sweep

CHAINS, STEPS = 20_000, 30


def lazy(log_u):
    """A rule of the user's own."""
    return jnp.minimum(log_u, 0) - 0.3


def assert_invariant(name, rule, plant=lambda kernel: kernel, backend="auto"):
    chains = exact_chains(name, CHAINS, rule)
    chains = chains.replace(kernel=plant(chains.kernel), backend=backend)
    # Hot replicas begin as copies of the cold one, and need time to spread.
    steps = 10 * STEPS if name == "ParallelTempering" else STEPS
    result = jaxmh.run(chains, steps, record=keep_nothing)
    before, after = jax.device_get((chains.positions, result.chains.positions))
    if np.mean(jax.tree.leaves(before)[0] != jax.tree.leaves(after)[0]) < 0.1:
        pytest.fail("Chains that hardly move keep any law.")
    KERNELS[name][1].check(after)
    return result


@pytest.mark.parametrize(
    "rule",
    [jaxmh.metropolis, *(pytest.param(r, marks=pytest.mark.slow) for r in (jaxmh.barker, lazy))],
)
@pytest.mark.parametrize("name", KERNELS)
def test_exact_draws_stay_exact(name, rule):
    assert_invariant(name, rule)


def recast(part, **methods):
    """A copy in a new subclass, for which no program is cached."""
    copy = object.__new__(type("Planted", (type(part),), methods))
    vars(copy).update(vars(part))
    return copy


CORRECTED = [
    *("LogNormalWalk", "MALA", "BarkerProposal", "HMC", "FittedMove"),
    *("Asymmetric", "Independent", "Corrected", "GraphWalk", "MatrixProposal"),
    *("Edit", "Involution", "preconditioned walk"),
]


@pytest.mark.slow
@pytest.mark.parametrize("factor", [-1, 0.7])
@pytest.mark.parametrize("name", CORRECTED)
def test_a_wrong_correction_trips_the_grid(name, factor):
    def propose(self, *args):
        move = type(PROPOSALS[name][0]).propose(self, *args)
        return move.replace(log_correction=factor * move.log_correction)

    def plant(kernel):
        return kernel.with_proposals([recast(kernel.proposal, propose=propose)])

    with pytest.raises(AssertionError):
        assert_invariant(name, jaxmh.metropolis, plant)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("ParallelTempering", tempering),
        ("SpinSweep", sweep),
        *((name, kernel) for name in ("normal walk", "DifferentialEvolution", "Swap", "Mixture")),
    ],
)
def test_a_wrong_ratio_trips_the_grid(name, module, monkeypatch):
    def plant(kernel):
        monkeypatch.setattr(module, "decide", lambda u, *rest: acceptance.decide(0.7 * u, *rest))
        return recast(kernel)

    with pytest.raises(AssertionError):
        assert_invariant(name, jaxmh.barker, plant)
