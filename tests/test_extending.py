"""The classes of the manual's page on extending, and wrong ones like them."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from laws import KEY, assert_law, assert_mean, assert_same, gamma3, normal, rng
from scipy import stats

import jaxmh

PAGE = (Path(__file__).parent.parent / "docs" / "extending.md").read_text()
BLOCKS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
MANUAL = {"__name__": __name__}
exec("\n".join(BLOCKS[:3]), MANUAL)
Persistent, Softplus = MANUAL["Persistent"], MANUAL["Softplus"]


class Unreversed(Persistent):
    def propose(self, noise, state, target):
        move = super().propose(noise, state, target)
        return move.replace(if_rejected=-move.if_rejected)


class Walk(jaxmh.Proposal):
    scale: jax.Array
    drift: jax.Array = 0.0

    traits = jaxmh.Traits(flat=True, scale=True)

    def noise(self, stream, space):
        return stream.normal(space.size).astype(space.dtype)

    def propose(self, noise, state, target):
        return jaxmh.Move(target.evaluate(state.position + self.scale * (noise + self.drift)))


class BiasedWalk(jaxmh.RandomWalk):
    def noise(self, stream, space):
        return super().noise(stream, space) + 0.3 * self.reach()


class Greedy(jaxmh.Kernel):
    """Steps twice and keeps the better end."""

    def noise(self, stream, space):
        return [jaxmh.Kernel.noise(self, stream, space) for _ in range(2)]

    def step(self, noise, state, target):
        (a, infos), (b, _) = (jaxmh.Kernel.step(self, own, state, target) for own in noise)
        better = a.log_density > b.log_density
        return jax.tree.map(lambda x, y: jnp.where(better, x, y), a, b), infos


class NoJacobian(Softplus):
    def log_jacobian(self, free):
        return 0 * free


class NoInverse(Softplus):
    def inverse(self, x):
        return jnp.log(x)


def in_blocks(proposal):
    return jaxmh.Mixture(jaxmh.Block("a", proposal), jaxmh.Block(["b"], proposal))


@pytest.mark.parametrize("wrap", [jaxmh.MH, in_blocks, lambda p: jaxmh.Cycle(p, Walk(1))])
def test_a_proposal_with_a_state_keeps_exact_draws_exact(wrap):
    def ends(proposal):
        starts = {"a": rng().normal(size=(20_000, 2)), "b": rng(1).normal(size=20_000)}
        chains = jaxmh.start(KEY, normal, starts, wrap(proposal))
        return np.column_stack(jax.tree.leaves(jaxmh.run(chains, 1, 30).chains.positions))

    assert_law(ends(Persistent(1.8, 0.9)), stats.norm())
    with pytest.raises(AssertionError):
        assert_law(ends(Unreversed(1.8, 0.9)), stats.norm())


def test_its_state_goes_through_steps_cuts_targets_and_annealing():
    proposal = Persistent(0.5, 0.9)
    state = jaxmh.init(normal, [1.0, 2.0], proposal)
    moved, _ = jaxmh.mh_step(KEY, state, normal, proposal)
    assert moved.extra.shape == (2,)
    assert (moved.extra != state.extra).all()
    chains = jaxmh.start(KEY, normal, np.ones((8, 2)), proposal)
    whole = jaxmh.run(chains, 10).chains
    assert_same(jaxmh.run(jaxmh.run(chains, 3).chains, 7).chains, whole)
    assert_same(whole.with_target(lambda x: normal(x - 1)).states.extra, whole.states.extra)
    assert abs(jaxmh.anneal(chains, np.geomspace(1, 1e4, 300)).position).max() < 0.05


@pytest.mark.parametrize(
    "warm", [jaxmh.warmup, pytest.param(jax.jit(jaxmh.warmup), marks=pytest.mark.slow)]
)
def test_a_tuner_of_ones_own_and_the_default_one(warm):
    def tuned(proposal):
        starts = rng().normal(size=(256, 2))
        return warm(jaxmh.start(KEY, lambda x: normal(x / np.array([1.0, 10])), starts, proposal))

    chains = tuned(Persistent())
    assert jaxmh.run(chains).accept_rate.mean() == pytest.approx(0.9, abs=0.03)
    assert np.divide(*chains.kernel.proposal.scale) == pytest.approx(0.1, rel=0.2)
    assert jaxmh.run(tuned(Walk(100))).accept_rate.mean() == pytest.approx(0.35, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [jaxmh.MH, lambda p: jaxmh.ParallelTempering(p, [1, 0.7])])
def test_sample_checkpoints_and_extends_them(wrap, tmp_path):
    def call(num_draws, **options):
        options |= {"constraints": Softplus(), "num_chains": 64, "thin": 5, "num_draws": num_draws}
        return jaxmh.sample(KEY, gamma3, np.ones(2), wrap(Persistent()), **options)

    call(500, checkpoint=tmp_path)
    longer = call(800, checkpoint=tmp_path)
    assert_same(longer.draws, call(800).draws)
    assert_mean(longer.draws.mean(axis=1), 3)


@pytest.mark.parametrize(
    ("kernel", "constraint", "message"),
    [
        (Walk(1, 0.3), None, "Walk: draw disagrees with its correction"),
        (BiasedWalk(), None, "BiasedWalk: draw disagrees"),
        (None, NoJacobian(), "NoJacobian: log_jacobian is not"),
        (None, NoInverse(), "NoInverse: inverse does not undo"),
        pytest.param(Unreversed(), None, "reversed by a rejection", marks=pytest.mark.slow),
        pytest.param(Greedy(Walk(1)), None, "Greedy: chains that start in", marks=pytest.mark.slow),
    ],
)
def test_sample_refuses_wrong_ones(kernel, constraint, message):
    with pytest.raises(ValueError, match=f"wrong law.*{message}"):
        jaxmh.sample(KEY, normal, np.ones(2), kernel, constraints=constraint, num_chains=64)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_right_ones_pass_the_checker(seed):
    scale, size = 10.0 ** (seed - 2), 1 + 3 * seed
    assert jaxmh.check_proposal(jax.random.key(seed), Persistent(scale, 0.95), np.ones(size)).ok


def test_fields_are_declared_and_assigned_once():
    class Forgetful(jaxmh.Proposal):
        def __init__(self):
            self.width = 1

    with pytest.raises(AttributeError, match="Declare width"):
        Forgetful()
    with pytest.raises(AttributeError, match="replace"):
        Walk(1).scale = 2
