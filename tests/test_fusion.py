"""Generated kernels compute what XLA does: each primitive, and random programs made of them."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from emulated_card import CHECKED, EmulatedCard, scanned_both_ways
from fusable import FAMILIES, random_program
from jax import lax

from jaxmh.base.arrays import each_chain
from jaxmh.fusion import definitions, lowering
from jaxmh.fusion.scan import Body, FusedScan, forms_of, in_xla_loop
from jaxmh.fusion.source import Unsupported


@pytest.fixture(autouse=True)
def _as_users_have_it():
    with jax.numpy_dtype_promotion("standard"), jax.debug_key_reuse(False):
        yield


def assert_close(fused, expected, tolerance=None):
    assert jax.tree.structure(fused) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves_with_path(fused), jax.tree.leaves(expected), strict=True)
    for (path, own), other in pairs:
        allowed = tolerance or (2e-4 if own.dtype == np.float32 else 1e-9)
        check = functools.partial(np.testing.assert_allclose, rtol=allowed, atol=allowed)
        check = check if own.dtype.kind == "f" else np.testing.assert_array_equal
        check(own, other, err_msg=jax.tree_util.keystr(path), strict=True)


def assert_fuses(function, own, shared=(), team=1, tolerance=None):
    """`function(*own, *shared)` is of one chain, and `own` has the chain axis last."""

    def keep(shared, own):
        return own, each_chain(lambda *x: function(*x, *shared), *own)

    inputs = jax.tree.map(jnp.asarray, (shared, own))
    assert_close(*scanned_both_ways(Body(lambda _, x, __: x, keep), *inputs, team=team), tolerance)


def _unless_small(name):
    small = re.match(r"real|random|\w+\[(4|5, 3|'int32')\]", name)
    return pytest.param(name, marks=[] if small else [pytest.mark.slow])


@pytest.mark.parametrize("name", list(map(_unless_small, FAMILIES)))
def test_each_primitive(name):
    assert_fuses(*FAMILIES[name]())


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_each_primitive_in_float64_and_in_teams(name, x64):
    assert_fuses(*FAMILIES[name](), team=4)


@pytest.mark.slow
def test_the_families_leave_out_no_primitive(monkeypatch, x64):
    seen, original = set(), lowering.Lowering._primitive

    def noting(self, op, *args):
        seen.add(op.name)
        return original(self, op, *args)

    monkeypatch.setattr(lowering.Lowering, "_primitive", noting)
    for function, own, *shared in (family() for family in FAMILIES.values()):
        arguments = [x[..., 0] for x in own] + list(*shared)
        forms = [(x.shape, x.dtype) for x in map(jnp.asarray, arguments)]
        writer = lowering.Lowering()
        given = [lowering.in_memory(writer.source, form, "x") for form in forms]
        writer.call(lowering.traced(function, forms), given)
    known = {*lowering._RULES, *definitions.DEFINITIONS}
    # These depend on the release of JAX, or are worked out before the kernel is written.
    assert known - seen <= {"empty", "fma", "fmuladd", "log2"}


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))]
)
def test_random_programs_and_their_gradients(seed):
    function, own, shared = random_program(seed)
    assert_fuses(function, own, shared, team=2 ** (seed % 6), tolerance=2e-3)


def _walk(shared, carry, index):
    """A carry in memory, which is edited in place, and a sum that a team shares."""
    x, total = carry
    place = (7 * index + total.astype(np.uint32)) % 40
    x = x.at[place, jnp.arange(x.shape[-1])].add(1.0)
    return x, total + (x * shared[:, None]).sum(axis=0)


def _first(shared, carry):
    return (carry[0], carry[1] % 50), carry[0][:2]


WALK = Body(_walk, _first)


def _walkers(count):
    random = np.random.default_rng(count)
    return jnp.arange(40.0) % 3, (
        jnp.asarray(random.integers(0, 4, (40, count)) * 1.0),
        jnp.zeros(count),
    )


@pytest.mark.parametrize(("chains", "team"), [(1, 1), (67, 1), (3, 32), (35, 4)])
def test_any_number_of_chains_steps_and_rows(chains, team):
    for stride, rows in [(3, 4), (0, 2), (9, 1)]:
        assert_close(*scanned_both_ways(WALK, *_walkers(chains), stride, rows, team))


@pytest.mark.parametrize(("size", "team"), [(3, 1), (3, 8), (40, 8)])
def test_each_step_gets_its_own_input_whoever_makes_it(size, team):
    def inputs(shared, first, index):
        numbers = first[0][:size] * (index + 1.0) + (shared[:, None] * first[0]).sum(axis=0)
        return {"numbers": numbers, "flag": index % 3 == 0}

    def step(shared, carry, x):
        return carry[0] + 1, carry[1] / 2 + jnp.where(x["flag"], 1, -1) * x["numbers"].sum(axis=0)

    body = Body(step, lambda shared, carry: (carry, carry[1]), inputs)
    assert_close(*scanned_both_ways(body, *_walkers(5), stride=3, rows=7, team=team))


def test_vmap_makes_one_launch_of_many_sets():
    weights, carry = _walkers(5)
    scan = FusedScan(WALK, forms_of(weights, carry))
    fused = functools.partial(scan, EmulatedCard(options=CHECKED), 2, rows=3)
    expected = functools.partial(in_xla_loop, WALK, rows=3)

    def over_sets(run):
        inner = jax.vmap(lambda shift, stride: run(weights + shift, carry, stride), (0, None))
        return jax.vmap(inner, (None, 0))(jnp.arange(4.0), jnp.array([2, 3], np.uint32))

    assert_close(*jax.device_get((over_sets(fused), over_sets(expected))))
    assert str(jax.make_jaxpr(lambda: over_sets(fused))()).count("pure_callback") == 1


@pytest.mark.parametrize("length", [40, 2100])
def test_a_density_and_its_gradient_take_one_pass_over_the_data(length):
    def both(x, y):
        def log_density(x):
            return jnp.logaddexp(-((y - x[0]) ** 2), -((y - x[1]) ** 2) / x[2]).mean()

        return jax.value_and_grad(log_density)(x), (y > x[0]).sum(), jnp.outer(y, x).max()

    def keep(y, x):
        return x, each_chain(lambda x: both(x, y), x)

    x, y = jnp.arange(1.0, 7).reshape(3, 2), jnp.sin(jnp.arange(1.0 * length))
    assert_fuses(both, [x], [y], team=4)
    source = FusedScan(Body(lambda _, x, __: x, keep), forms_of(y, x)).source(4)
    assert source.count("gap > 0") == 1


def test_a_long_sum_keeps_its_precision(float32):
    terms = np.full(300_000, 0.1, np.float32)
    assert_fuses(lambda x, y: jnp.sum(x * y), [np.ones(2)], [terms], tolerance=3e-5)


def test_new_data_and_sizes_need_no_new_source():
    sources = [FusedScan(WALK, forms_of(*_walkers(n))).source(2) for n in (3, 1000)]
    assert sources[0] == sources[1]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: jnp.linalg.eigvalsh(x), "eigh"),
        (lambda x: x.astype(jnp.bfloat16) + 1, "bfloat16"),
        (lambda x: abs(lax.complex(x, x) * 1j), "complex"),
        (lambda x: jax.pure_callback(np.sin, x, x), "pure_callback"),
        (lambda x: x.at[0].apply(jnp.sin), "scatters"),
        (lambda x: lax.scan(lambda x, _: (jnp.sin(x), x), x, length=5000)[1].sum(), "KiB"),
    ],
)
def test_what_cannot_be_generated_says_why(function, reason):
    with pytest.raises(Unsupported, match=reason):
        assert_fuses(function, [np.ones((2, 2, 3))])


def test_random_bits_follow_the_layout_that_they_were_traced_with():
    def draw_both_layouts(seed):
        with jax.threefry_partitionable(False):
            original_layout = jax.random.bits(jax.random.key(seed), (3,), np.uint32)
        return original_layout, jax.random.bits(jax.random.key(seed), (3,), np.uint32)

    assert_fuses(draw_both_layouts, [np.arange(4, dtype=np.int32)])
