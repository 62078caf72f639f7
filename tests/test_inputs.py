import jax
import jax.numpy as jnp
import numpy as np
import pytest
from laws import KEY, assert_same, gamma3, keys, normal, run

import jaxmh

WALK = jaxmh.RandomWalk(1.0)
CONTINUOUS = [
    WALK,
    jaxmh.LogNormalWalk(0.5),
    jaxmh.HMC(1, 2),
    jaxmh.Symmetric(lambda key, x: x + jax.random.normal(key, x.shape, x.dtype)),
    jaxmh.Independent(lambda key: jax.random.normal(key, (2,)), normal),
]


@pytest.mark.parametrize("proposal", CONTINUOUS)
def test_starts_as_people_give_them_act_like_arrays(proposal):
    clean = jnp.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    expected = run(normal, clean, proposal, 5).draws
    whole = np.asarray(clean, int)
    for starts in (whole, whole.tolist(), list(whole), whole.astype(float), clean.astype(int)):
        assert_same(run(normal, starts, proposal, 5).draws, expected)
    assert_same(jaxmh.init(normal, [1, 2], proposal), jaxmh.init(normal, clean[0], proposal))


def test_containers_keep_their_structure():
    starts = {"a": {"b": [0, 1]}, "c": (np.zeros((2, 3)), [jnp.zeros(2), jnp.zeros((2, 1))])}
    shapes = jax.tree.map(lambda x: str(x.shape), run(normal, starts, WALK, 1e1).draws)
    assert shapes == {"a": {"b": "(2, 10)"}, "c": ("(2, 10, 3)", ["(2, 10)", "(2, 10, 1)"])}


@pytest.mark.parametrize("scale", [0, -1, np.nan, np.inf])
@pytest.mark.parametrize(
    "build",
    [
        *(jaxmh.RandomWalk, jaxmh.LogNormalWalk, jaxmh.DifferentialEvolution),
        *(jaxmh.MALA, jaxmh.BarkerProposal, jaxmh.HMC),
        lambda scale: jaxmh.Symmetric(normal, scale=scale),
        lambda scale: jaxmh.Independent(normal, normal, scale=scale),
    ],
)
def test_every_proposal_refuses_a_bad_scale(build, scale):
    with pytest.raises(ValueError, match="scale must be positive and finite"):
        build(scale)


def go(log_density=normal, positions=((0.0, 0.0),) * 3, proposal=WALK, **options):
    return run(log_density, np.array(positions), proposal, **options)


def symmetric(draw):
    return go(proposal=jaxmh.Symmetric(draw))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxmh.RandomWalk({"a": [1, -1]}), "scale must be positive"),
        (lambda: jaxmh.RandomWalk(1, "gauss"), "increment must be one of"),
        (lambda: jaxmh.RandomWalk(1, "student_t", df=0), "df must be positive"),
        (lambda: jaxmh.RandomWalk(cholesky=[[2, 1], [1, 2]]), "lower triangular"),
        (lambda: go(proposal=jaxmh.RandomWalk(np.ones(3))), r"float32\[3\], which does not fit"),
        (lambda: go(proposal=jaxmh.RandomWalk(np.ones((2, 2)))), "cholesky="),
        (lambda: go(proposal=jaxmh.RandomWalk(cholesky=np.eye(3))), "holds 2 numbers"),
        (lambda: go(proposal=lambda key, x: x), "jaxmh.Symmetric"),
        (lambda: go(proposal=jaxmh.RandomWalk), "Expected a proposal"),
        (lambda: go(lambda x: -(x**2)), r"shape \(2,\)"),
        (lambda: go(lambda x: None), "returned a NoneType"),
        (lambda: go(lambda x: x[0] > 0), "dtype bool"),
        (lambda: go(3.0), "log_density must be a function"),
        (lambda: go(positions=np.zeros((0, 2))), "at least one chain"),
        (lambda: go(positions=0.0), "leading axis"),
        (lambda: go(positions=["a"]), "real numbers or integers"),
        (lambda: go(positions=[2**40]), "too large for int32"),
        (lambda: go(positions=np.zeros(2, np.float16)), "Half precision"),
        (lambda: run(normal, {"a": [0], "b": [0, 1]}, WALK), "same leading axis"),
        (lambda: go(positions=[0, np.nan, 1]), "NaN or infinite for chain 1"),
        (lambda: go(gamma3, [1, -1, 2, -2]), "-inf .* for chains 1, 3"),
        (lambda: go(jnp.log, [1, -1]), "density is NaN for chain 1"),
        (lambda: go(lambda x: 1 / x, [1, 0]), r"\+inf for chain 1"),
        (lambda: go(proposal=jaxmh.LogNormalWalk()), "positive for chains 0, 1, 2"),
        (lambda: go(proposal=jaxmh.Independent(lambda key: jnp.ones(2), gamma3)), "log_q is not"),
        (lambda: jaxmh.init(gamma3, -1.0, WALK), "outside the target's support"),
        (lambda: symmetric(lambda key, x: x[0]), r"float32\[2\], but returned float32\[\]"),
        (lambda: symmetric(lambda key, x: x.astype(int)), r"returned int32\[2\]"),
        (lambda: symmetric(lambda key, x: (x, 0.0)), "must return a position like"),
        (lambda: go(proposal=jaxmh.Corrected(lambda key, x: x)), r"\(y, log_correction\)"),
        (lambda: go(proposal=jaxmh.Asymmetric(lambda k, x: x, lambda y, x: 0.0)), "`given`"),
        (lambda: go(proposal=jaxmh.Asymmetric(lambda k, x: x, lambda y, given: y)), "log_q must"),
        (lambda: go(proposal=jaxmh.MH(WALK, lambda x: jnp.minimum(2 * x, 0))), "wrong law"),
        (lambda: go(thin=0), "thin must be a whole number"),
        (lambda: go(num_draws=2.5), "num_draws must be a whole number"),
        (lambda: go(num_draws=2, thin=2**30), "at most 2147483647 steps"),
        (lambda: go(key=0), r"jax\.random\.key\(0\)"),
        (lambda: go(key=keys(2)), "one JAX key"),
        (lambda: jaxmh.run(go()), r"result\.chains"),
        (lambda: jax.jit(jaxmh.run)(go().chains, 5), "static argument"),
    ],
)
@pytest.mark.usefixtures("float32")
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.usefixtures("float32")
def test_draws_that_cannot_fit_are_refused_before_the_run(wrap):
    chains = jaxmh.start(KEY, normal, np.zeros((4096, 100)), WALK)
    with pytest.raises(MemoryError, match=r"152,587\.9 GiB.*thin="):
        wrap(lambda chains: jaxmh.run(chains, 10**8))(chains)


def pole(x):
    return jnp.where(x > 1, jnp.inf, normal(x))


def test_an_infinite_density_is_an_error_or_in_a_trace_a_flag():
    with pytest.raises(FloatingPointError, match=r"\+inf"):
        run(pole, np.zeros(8), WALK, 200)
    assert jax.jit(lambda: run(pole, np.zeros(8), WALK, 200))().faults.infinite.all()


def test_bad_starts_are_flagged_in_a_trace():
    starts, walk = np.float32([1, np.nan, -1]), jaxmh.LogNormalWalk()
    faults = jax.jit(lambda x: run(normal, x, walk, 5).faults)(starts)
    assert faults.invalid_start.tolist() == [False, True, True]
    with pytest.raises(ValueError, match="start of chains 1, 2"):
        jaxmh.run(jax.jit(lambda x: jaxmh.start(KEY, normal, x, walk))(starts))


@pytest.mark.parametrize(
    ("log_density", "start", "scale"),
    [(lambda x: 1e8 + normal(x), 0.0, 1.0), (lambda x: normal((x - 1e6) / 0.01), 1e6, 0.02)],
)
@pytest.mark.usefixtures("float32")
def test_float32_that_is_too_coarse_is_reported(log_density, start, scale):
    def attempt():
        return run(log_density, np.full(8, start), jaxmh.RandomWalk(scale), 50)

    with pytest.warns(jaxmh.PrecisionWarning, match="float64"):
        attempt()
    assert jax.jit(attempt)().faults.imprecise.all()
    with jax.enable_x64(True):
        assert not attempt().faults.imprecise.any()
