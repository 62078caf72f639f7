"""A captured program equals the function under `jax.jit`, whatever was traced before."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.tree_util import Partial
from laws import KEY, assert_mean, normal

import jaxmh
from jaxmh.base.module import Module
from jaxmh.base.space import Space
from jaxmh.capture import tracing
from jaxmh.capture.function import Function, Origin, capture
from jaxmh.capture.replay import Loops

SIZE = 3
FLOAT = np.float32
WALK = jaxmh.RandomWalk(1.0)


def scale_tangent_with_defjvps(function, factor):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvps(lambda tangent, result, x: factor * tangent)
    return wrapped


def scale_tangent_with_defjvp(function, factor):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda primals, tangents: (function(*primals), factor * tangents[0]))
    return wrapped


def scale_cotangent(function, factor):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda x: (function(x), None), lambda _, cotangent: (factor * cotangent,))
    return wrapped


def draw_uniform(is_partitionable, key):
    with jax.threefry_partitionable(is_partitionable):
        return jax.random.uniform(key, (SIZE,), FLOAT)


def to_int8(data):
    return (jnp.clip(data, -1, 1) * 120).astype(np.int8)


def multiply_into_int32(data):
    return lax.mul(to_int8(data), to_int8(data), out_dtype=np.int32).astype(FLOAT) / 1e4


def scan_rows(x, data, scalar):
    def update(carry, item):
        return jnp.tanh(scalar * carry + item[0] * item[1]), carry

    return x + lax.scan(update, x[0], (x, data))[1]


def read_ref(x, data, scalar):
    with jax.core.eval_context():
        ref = jax.new_ref(jnp.full(SIZE, scalar, FLOAT))
    return x * ref[...] + data


def call_on_platform(x, data, scalar):
    offsets = np.full(SIZE, scalar, FLOAT)
    branch = jax.jit(lambda x: x + offsets)
    return lax.platform_dependent(x, cpu=branch, default=branch)


# Each maps a vector, a data array and a Python float to a vector.
LAYERS = [
    lambda x, data, scalar: x - data,
    lambda x, data, scalar: jnp.sin(x * data) * scalar,
    lambda x, data, scalar: x * jnp.log1p(jnp.square(data)) + jnp.sum(data),
    lambda x, data, scalar: jax.jit(lambda x: x + data * scalar)(x),
    lambda x, data, scalar: jax.checkpoint(lambda x: jnp.tanh(x + data))(x),
    lambda x, data, scalar: lax.cond(x[0] > data[0], lambda: x * scalar, lambda: x - data),
    lambda x, data, scalar: jax.nn.softplus(x + data) + jax.nn.relu(x),
    lambda x, data, scalar: jnp.tanh(x) * lax.stop_gradient(x + data),
    lambda x, data, scalar: x + jnp.copysign(data, scalar),
    lambda x, data, scalar: x + x.at[np.array([0, 7, 1])].get(mode="fill", fill_value=scalar),
    lambda x, data, scalar: x[jnp.argsort(data)] * data[::-1],
    lambda x, data, scalar: scale_tangent_with_defjvps(jnp.sin, scalar)(x),
    lambda x, data, scalar: scale_tangent_with_defjvps(jax.nn.relu, scalar)(x),
    lambda x, data, scalar: scale_tangent_with_defjvps(lambda x: x / 2, scalar)(x),
    lambda x, data, scalar: scale_tangent_with_defjvp(jnp.tanh, scalar)(x),
    lambda x, data, scalar: scale_cotangent(jnp.cos, scalar)(x + data),
    lambda x, data, scalar: x * multiply_into_int32(data),
    lambda x, data, scalar: x + (to_int8(data) ** 3 // 7).astype(FLOAT) / 20,
    lambda x, data, scalar: x * to_int8(data).astype(jnp.bfloat16).astype(FLOAT) / 100,
    lambda x, data, scalar: x + draw_uniform(scalar > 0, jax.random.key(1)),
    scan_rows,
    read_ref,
    call_on_platform,
]
SCALARS = [0.0, -0.0, 0.5, -1.5, 2.0]
LAYER_COUNT = 3


def create_function(layers, closed_over, scalars):
    def evaluate(arguments, x):
        for layer, data, scalar in zip(layers, closed_over, scalars, strict=True):
            x = layer(x, data, scalar)
        return jnp.sum(jnp.sin(x) + x * arguments[0] - jnp.cos(x * arguments[1]))

    return evaluate


def generate_calls(random, layers):
    """Yield functions that differ only in their data, their scalars or which arrays are aliased."""
    arrays = [random.normal(size=SIZE).astype(FLOAT) for _ in range(6)]
    pool = [*map(jnp.asarray, arrays[:4]), arrays[4], arrays[5].astype(np.float64)]
    scalars = random.choice(SCALARS, LAYER_COUNT).tolist()
    closed_over = [pool[i] for i in random.integers(len(pool), size=LAYER_COUNT)]
    for change in ("aliased", "arguments", "closed_over", "scalars"):
        arguments = [pool[i] for i in random.integers(4, size=2)]
        if change == "aliased":
            arguments = closed_over[:2]
        elif change == "closed_over":
            closed_over = [pool[i] for i in random.integers(len(pool), size=LAYER_COUNT)]
        elif change == "scalars":
            scalars = [-scalar for scalar in scalars]
        yield create_function(layers, closed_over, scalars), arguments


@pytest.mark.usefixtures("float32")
def test_random_programs_match_jit_in_any_order(thorough):
    random, calls = np.random.default_rng(1), []
    for _ in range(10 if thorough else 1):
        indices = np.resize(random.permutation(len(LAYERS)), (8, LAYER_COUNT))
        for row in indices:
            calls += generate_calls(random, [LAYERS[index] for index in row])
    for index in random.permutation(len(calls)):
        function, arguments = calls[index]
        x = random.normal(size=SIZE).astype(FLOAT)
        origin = Origin(Function(Partial(function, arguments), "f"), Space.of(((x,), {})), (0,))
        value, (gradient_value, [gradient]) = evaluate_entries(capture(origin), x)
        expected_value, expected_gradient = jax.jit(jax.value_and_grad(function, 1))(arguments, x)
        assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)
        assert_close([value, gradient_value], [expected_value] * 2, err_msg=f"call {index}")
        assert_close(gradient, expected_gradient, err_msg=f"call {index}")


@jax.jit
def evaluate_entries(captured, x):
    return captured(x), captured.call("gradient", Loops(), x)


def get_special_values(dtype):
    if dtype.kind == "f":
        return np.array([0, -0.0, 1, -1, 0.5, -2.5, 3, 80, 1e30, np.inf, -np.inf, np.nan], dtype)
    limits = np.iinfo(dtype)
    return np.array(
        [0, 1, 2, 7, 100, limits.max, limits.min, limits.min + 5, limits.max - 6], dtype
    )


UNARY = [
    lax.neg,
    lax.square,
    lambda x: x**3,
    lambda x: x.astype(np.int16),
    lambda x: x.astype(bool),
]
FLOAT_UNARY = [lax.abs, lax.exp, lax.log, lax.log1p, lax.sqrt, lax.tanh, lax.lgamma, lax.logistic]
BINARY = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min, lax.lt, lax.eq]


@pytest.mark.parametrize("dtype", [np.dtype(name) for name in ("f4", "i1", "u4")], ids=str)
def test_folding_matches_xla_on_special_values(dtype):
    values = get_special_values(dtype)
    right_values = values if dtype.kind == "f" else values[values > 0]
    left, right = np.array(list(itertools.product(values, right_values))).T

    def evaluate(left, right):
        unary = UNARY + FLOAT_UNARY * (dtype.kind == "f")
        binary = BINARY + [lax.pow] * (dtype.kind == "f")
        return [f(left) for f in unary] + [f(left, right) for f in binary]

    folded = Function(Partial(evaluate, left, right), "f").captured()()
    for index, expected in enumerate(jax.jit(evaluate)(left, right)):
        np.testing.assert_allclose(folded[index], expected, 1e-5, 1e-6, err_msg=f"output {index}")


@pytest.mark.parametrize(
    ("function", "data"),
    [
        (lambda x: lax.mul(x, x, out_dtype=np.int32), np.int8([100, -100])),
        (lambda x: x * lax.mul(np.int8(100), np.int8(100), out_dtype=np.int32), np.int32([1])),
        (lambda x: x**201, np.int8([3, -3])),
        (lambda x: lax.div(x, x - 1), np.int32([0, 1, -7])),
        (lambda x: jnp.log(x) + (x > 0).astype(FLOAT), FLOAT([1e-40, 1])),
        (lambda x: x.astype(FLOAT) * jnp.sum(x).astype(FLOAT), np.float16([1000, 0.25])),
        (lambda x: x + x, np.ones(2, jnp.bfloat16)),
    ],
)
def test_operations_on_data_that_numpy_computes_differently(function, data):
    captured = Function(Partial(function, data), "f").captured()
    np.testing.assert_array_equal(captured(), jax.jit(function)(data))


def test_an_argument_that_once_aliased_a_closed_over_array():
    prior_mean = jnp.zeros(())[None]

    def log_density(observed, x):
        return normal(x - observed) + normal(x - prior_mean)

    for observed in (prior_mean, prior_mean + 10):
        chains = jaxmh.start(KEY, Partial(log_density, observed), np.zeros((256, 1)), WALK)
    assert_mean(jaxmh.run(chains, 1, 300).draws[:, 0, 0], 5)


def test_a_module_that_subtracts_its_initial_weights():
    initial_weights = jnp.zeros(1)

    class Shifted(Module):
        weights: jax.Array

        def __call__(self, x):
            return normal(x - (self.weights - initial_weights))

    chains = jaxmh.start(KEY, Shifted(initial_weights), np.zeros((256, 1)), WALK)
    chains = chains.with_target(Shifted(initial_weights + 3))
    assert_mean(jaxmh.run(chains, 1, 300).draws[:, 0, 0], 3)


@pytest.mark.parametrize("function", [jax.nn.relu, lambda x: x])
def test_only_a_defjvps_rule_changes(function):
    for factor in (1.0, 2.0):
        state = jaxmh.init(scale_tangent_with_defjvps(function, factor), 1.0, jaxmh.MALA())
        assert state.gradient == factor


def test_builtin_rules_do_not_prevent_caching(monkeypatch):
    def log_density(x):
        return -jax.nn.relu(x) - jax.nn.softplus(x)

    expected = jaxmh.init(log_density, 1.0, jaxmh.MALA()).gradient
    monkeypatch.setattr(tracing, "Converter", None)
    assert jaxmh.init(log_density, 1.0, jaxmh.MALA()).gradient == expected


def test_a_product_of_int8_data_into_int32():
    def log_density(counts, x):
        return x * lax.mul(counts, counts, out_dtype=np.int32).astype(x.dtype)

    assert jaxmh.init(Partial(log_density, np.int8(100)), 1.0, WALK).log_density == 10_000


def test_threefry_layout_is_that_of_the_function():
    def create_keys():
        return jax.random.split(jax.random.key(0), 2)

    for is_partitionable in (True, False):
        draw = functools.partial(draw_uniform, is_partitionable)

        def log_density(x, draw=draw):
            return normal(x - draw(jax.random.key(0)))

        position = np.zeros(SIZE, FLOAT)
        expected = jax.jit(log_density)(position)
        assert jaxmh.init(log_density, position, WALK).log_density == pytest.approx(expected)
        on_chains = Function(draw, "draw").captured(jax.random.key(0)).on_chains(create_keys())
        np.testing.assert_array_equal(on_chains.T, jax.vmap(draw)(create_keys()))


@pytest.mark.usefixtures("float32")
def test_a_function_that_enables_x64_locally():
    def log_density(x):
        with jax.enable_x64(True):
            shifted = x.astype(np.float64) + 1e10
            return normal(shifted - np.array([1e10, 1e10 + 1])).astype(FLOAT)

    chains = jaxmh.start(KEY, log_density, np.ones((4, 2)), WALK)
    states = jaxmh.run(chains, 5).chains.states
    expected = jax.vmap(normal)(states.position - FLOAT([0, 1]))
    np.testing.assert_allclose(states.log_density, expected, atol=1e-4)


def test_a_ref_is_read_at_each_capture_and_never_written():
    mean = jax.new_ref(jnp.zeros(2))

    def log_density(x):
        mean[1] += x
        return normal(x - mean[0]) + mean[1]

    for value in (1.0, 3.0):
        mean[0] = value
        states = jaxmh.start(KEY, log_density, np.full(2, 2.0), jaxmh.MALA()).states
        np.testing.assert_allclose(states.log_density, 1.5)
        np.testing.assert_allclose(states.gradient, value - 1)
    assert mean[1] == 0


def test_stop_gradient_survives_replay():
    def get_log_density(x):
        return jaxmh.init(lambda x: x * lax.stop_gradient(x), x, WALK).log_density

    assert jax.grad(get_log_density)(3.0) == 3


def test_mh_step_tells_zero_from_negative_zero():
    def log_density(zero, x):
        return jnp.copysign(1.0, zero) + 0 * x

    state = jaxmh.init(Partial(log_density, -0.0), 0.0, WALK)
    state, _ = jaxmh.mh_step(KEY, state, Partial(log_density, 0.0), WALK)
    assert state.log_density == 1


def test_a_loop_over_data_stays_in_its_branch():
    def log_density(step, x):
        def count_steps():
            return lax.while_loop(lambda total: total < 5, lambda total: total + step, 0 * step)

        return lax.cond(step > 0, lambda: x * count_steps(), lambda: x)

    captured = Function(Partial(log_density, FLOAT(2)), "f").captured(FLOAT(1))
    assert captured(FLOAT(1)) == 6
    # With step=0 the loop never ends, so it must not be evaluated ahead of the branch.
    assert captured.program.has_while
