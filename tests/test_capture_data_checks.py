"""Data that JAX would silently wrap, clamp or drop are rejected, unless they cannot matter."""

import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax import lax
from jax.ops import segment_sum
from jax.tree_util import Partial
from laws import KEY, normal

import jaxmh
from jaxmh.base.module import Module
from jaxmh.capture.function import Function

WALK = jaxmh.RandomWalk(1.0)
POSITION = np.array([0.5, -1.0, 2.0, 3.0], np.float32)
VALID_IDS = np.array([0, 1, 2, 3, 1])
ONE_BASED_IDS = np.array([1, 2, 3, 4, 1])
IS_OBSERVED = np.array([True, True, True, False, True])
EXPOSURES = np.array([4 * 10**8, 2 * 10**9, 9 * 10**9, 10**9])

BINDINGS = {
    "closure": lambda function, data: lambda x: function(data, x),
    "partial": Partial,
    "jit": lambda function, data: jax.jit(lambda x: function(data, x)),
}


def capture(function):
    return Function(function, "log_density").captured(POSITION)


def assert_matches_jit(function):
    np.testing.assert_allclose(
        capture(function)(POSITION), jax.jit(lambda x: function(x))(POSITION), rtol=1e-6
    )


def scan_sum(function, *sequences, reverse=False):
    def add_term(total, items):
        return total + function(*items), None

    return lax.scan(add_term, np.float32(0), sequences, reverse=reverse)[0]


def loop_sum(function, count):
    return lax.fori_loop(0, count, lambda i, total: total + function(i), np.float32(0))


def to_float(value):
    return jnp.asarray(value).astype(np.float32)


UNGUARDED_INDEXING = {
    "subscript": lambda ids, x: x[ids].sum(),
    "get": lambda ids, x: x.at[ids].get(mode=None).sum(),
    "scalar": lambda ids, x: x[ids[3]],
    "take": lambda ids, x: jnp.take(x, ids).sum(),
    "take_method": lambda ids, x: x.take(ids).sum(),
    "take_along_axis": lambda ids, x: jnp.take_along_axis(x, ids, 0).sum(),
    "add": lambda ids, x: normal(jnp.zeros(4, x.dtype).at[ids].add(x[0])),
    "set": lambda ids, x: normal(x.at[ids].set(0.0)),
    "segment_sum": lambda ids, x: normal(segment_sum(jnp.full(5, x[0]), ids, 4)),
    "dynamic_index": lambda ids, x: lax.dynamic_index_in_dim(x, ids[3], keepdims=False),
    "dynamic_update": lambda ids, x: normal(lax.dynamic_update_slice(x, x[:1], [ids[3]])),
    "second_axis": lambda ids, x: jnp.outer(jnp.tile(x, 2), x)[ids, ids].sum(),
    "beside_a_parameter": lambda ids, x: jnp.outer(x, x)[ids, x.argmax()].sum(),
    "data_table": lambda ids, x: x[0] * jnp.asarray(POSITION)[ids].sum(),
    "computed": lambda ids, x: x[jnp.sort(ids)].sum(),
    "float_ids": lambda ids, x: x[to_float(ids).astype(int)].sum(),
    "vmap": lambda ids, x: jax.vmap(lambda i: x[i])(ids).sum(),
    "vmap_rows": lambda ids, x: jax.vmap(lambda row, i: row[i])(jnp.tile(x, (5, 1)), ids).sum(),
    "scan": lambda ids, x: scan_sum(lambda i: x[i], ids),
    "reverse_scan": lambda ids, x: scan_sum(lambda i: x[i], ids, reverse=True),
    "nested_scan": lambda ids, x: scan_sum(
        lambda row: scan_sum(lambda i: x[i], row), jnp.stack([0 * ids, ids])
    ),
    "fori_loop": lambda ids, x: loop_sum(lambda i: x[jnp.asarray(ids)[i]], 5),
    "cond": lambda ids, x: lax.cond(x[0] > 0, lambda: x[ids].sum(), lambda: x[0]),
    "other_element_masked": lambda ids, x: jnp.where(np.arange(5) > 0, x[ids], 0).sum(),
    "masked_in_one_use": lambda ids, x: (lambda y: jnp.where(IS_OBSERVED, y, 0) + y)(x[ids]).sum(),
    "masked_by_a_parameter": lambda ids, x: jnp.where(x[0] > 0, x[ids], 0).sum(),
    "mixed_before_masking": lambda ids, x: jnp.where(IS_OBSERVED, jnp.cumsum(x[ids]), 0).sum(),
}


@pytest.mark.parametrize("binding", BINDINGS)
@pytest.mark.parametrize("name", UNGUARDED_INDEXING)
def test_out_of_range_index_is_rejected_after_valid_data(name, binding):
    bind = functools.partial(BINDINGS[binding], UNGUARDED_INDEXING[name])
    capture(bind(VALID_IDS))
    with pytest.raises(IndexError, match="Index 4 is out of range for an axis of length 4"):
        capture(bind(ONE_BASED_IDS))


def mask_padding(terms):
    return jnp.where(IS_OBSERVED, terms, 0)


WEIGHTS = IS_OBSERVED.astype(np.float32)
GUARDED_INDEXING = {
    "clip": lambda ids, x: x.at[ids].get(mode="clip").sum(),
    "scalar_clip": lambda ids, x: x.at[ids[3]].get(mode="clip"),
    "fill": lambda ids, x: x.at[ids].get(**{"mode": "fill", "fill_value": 0}).sum(),
    "take_wrap": lambda ids, x: jnp.take(x, ids, mode="wrap").sum(),
    "take_fill": lambda ids, x: jnp.nansum(jnp.take(x, ids, mode="fill")),
    "take_along_axis": lambda ids, x: jnp.take_along_axis(x, ids, 0, "clip").sum(),
    "drop": lambda ids, x: normal(x.at[ids].add(x[0], mode="drop")),
    "vmap_drop": lambda ids, x: normal(
        jax.vmap(functools.partial(segment_sum, num_segments=4, mode="drop"), (0, None))(
            jnp.full((2, 5), x[0]), ids
        )
    ),
    "scan_clip": lambda ids, x: scan_sum(lambda i: x.at[i].get(mode="clip"), ids),
    "vmap_of_jit_clip": lambda ids, x: jax.vmap(jax.jit(lambda i: x.at[i].get(mode="clip")))(
        ids
    ).sum(),
    "negative": lambda ids, x: x[-ids].sum(),
    "unused": lambda ids, x: (x[ids], normal(x))[1],
    "where": lambda ids, x: mask_padding(jnp.exp(x[ids]) - x[0]).sum(),
    "where_on_ids": lambda ids, x: jnp.where((ids < 4) & (x[0] > 0), x[ids], 0).sum(),
    "sum_where": lambda ids, x: jnp.sum(x[ids] ** 2, where=IS_OBSERVED),
    "zero_weight": lambda ids, x: (WEIGHTS * x[ids]).sum(),
    "dot": lambda ids, x: WEIGHTS @ jnp.outer(x, x)[ids] @ x,
    "rows": lambda ids, x: mask_padding((jnp.outer(x, x)[ids].T * x[:, None]).sum(0)).sum(),
    "sliced_off": lambda ids, x: x[ids][:3].sum(),
    "selected": lambda ids, x: x[ids][IS_OBSERVED].sum(),
    "zero_update": lambda ids, x: normal(segment_sum(mask_padding(x[ids]), ids, 4)),
    "extra_segment": lambda ids, x: normal(segment_sum(x[ids], ids, 5)[:4]),
    "scan_where": lambda ids, x: scan_sum(lambda i, m: jnp.where(m, x[i], 0), ids, IS_OBSERVED),
    "scan_cond": lambda ids, x: scan_sum(
        lambda i: lax.cond(i < 4, lambda: x[i], lambda: x[0]), ids
    ),
    "scan_outputs": lambda ids, x: mask_padding(lax.map(lambda i: x[i], ids)).sum(),
    "last_carry": lambda ids, x: lax.scan(lambda y, i: (x[i + 1], y), x[0], jnp.arange(4))[1].sum(),
    "loop_counter": lambda ids, x: loop_sum(lambda i: jnp.where(i < 3, x[i + 1], 0), 4),
    "bincount": lambda ids, x: normal(jnp.bincount(ids, jnp.full(5, x[0]), length=4)),
    "repeat": lambda ids, x: normal(jnp.repeat(x, ids[:4], total_repeat_length=6)),
    "nonzero": lambda ids, x: normal(x[jnp.nonzero(ids > 1, size=2)]),
    "interp": lambda ids, x: jnp.interp(to_float(ids), np.arange(4, dtype=x.dtype), x).sum(),
}


@pytest.mark.parametrize("name", GUARDED_INDEXING)
def test_guarded_index_is_accepted(name):
    capture(BINDINGS["closure"](GUARDED_INDEXING[name], ONE_BASED_IDS))
    assert_matches_jit(Partial(GUARDED_INDEXING[name], ONE_BASED_IDS))


def test_mode_is_checked_for_each_call_of_one_line():
    def log_density(mode, x):
        return normal(x.at[ONE_BASED_IDS].add(1.0, mode=mode))

    for _ in range(2):
        capture(Partial(log_density, "drop"))
        with pytest.raises(IndexError, match=r"at test_capture_data_checks.py:\d+"):
            capture(Partial(log_density, None))


@pytest.mark.parametrize(
    ("log_density", "message"),
    [
        (lambda x: x[np.array([0, -5])].sum(), "Index -5 is"),
        (lambda x: x[-6], "Index -6 is"),
        (lambda x: jnp.take(x, np.array([-5])).sum(), "Index -5 is"),
        (lambda x: segment_sum(x, np.array([0, 1, -1, 1]), 2).sum(), "Index -1 is"),
        (lambda x: lax.dynamic_slice(x, [3], [2]).sum(), "A slice of 2 from index 3 is"),
        (lambda x: (x[np.array([99, 4])] * np.float32([0, 1])).sum(), "Index 4 is"),
    ],
)
def test_error_shows_the_index_as_written(log_density, message):
    with pytest.raises(IndexError, match=message):
        capture(log_density)


def group_means(ids, x):
    return normal(x[ids] - 1) + normal(x)


def test_every_interface_rejects_one_based_ids():
    valid, invalid = Partial(group_means, VALID_IDS), Partial(group_means, ONE_BASED_IDS)
    chains = jaxmh.start(KEY, valid, np.zeros((2, 4)), WALK)
    state = jaxmh.init(valid, POSITION, WALK)
    calls = [
        lambda: jaxmh.sample(KEY, invalid, POSITION),
        lambda: chains.with_target(invalid),
        lambda: jaxmh.mh_step(KEY, state, invalid, WALK),
        lambda: jaxmh.run(chains, record=lambda state: state.position[ONE_BASED_IDS]),
        lambda: jax.jit(lambda x: jaxmh.init(invalid, x, WALK))(POSITION),
    ]
    for call in calls:
        with pytest.raises(IndexError, match=r"Index 4 .* length 4"):
            call()


def test_traced_indices_are_not_checked():
    def get_log_density(ids):
        return jaxmh.init(Partial(group_means, ids), POSITION, WALK).log_density

    expected = group_means(ONE_BASED_IDS, jnp.asarray(POSITION))
    assert jax.jit(get_log_density)(ONE_BASED_IDS) == pytest.approx(expected)


def test_ids_can_be_corrected_in_place_while_the_error_is_held():
    ids = ONE_BASED_IDS.copy()
    with pytest.raises(IndexError) as error:
        capture(lambda x: group_means(ids, x))
    ids -= 1
    assert_matches_jit(lambda x: group_means(ids, x))
    assert error.value.__traceback__


def test_checks_compile_nothing(compilations):
    for name in ("subscript", "take", "segment_sum", "vmap", "scan", "fori_loop"):
        capture(Partial(UNGUARDED_INDEXING[name], VALID_IDS))
    for name in ("where", "zero_weight", "scan_where"):
        capture(Partial(GUARDED_INDEXING[name], ONE_BASED_IDS))
    assert compilations == []


def test_a_capture_in_another_thread_leaves_the_checks_enabled():
    def log_density(x):
        thread = threading.Thread(target=capture, args=[normal])
        thread.start()
        thread.join()
        return x[ONE_BASED_IDS].sum()

    with pytest.raises(IndexError):
        capture(log_density)


def poisson_rate(exposures, x):
    return normal(x * to_float(exposures) / 1e8)


class PoissonRate(Module):
    exposures: np.ndarray

    def __call__(self, x):
        return poisson_rate(self.exposures, x)


OVERFLOWING = {
    "operator": lambda x: normal(x * EXPOSURES / 1e8),
    "partial": Partial(poisson_rate, EXPOSURES),
    "module": PoissonRate(EXPOSURES),
    "jit": jax.jit(functools.partial(poisson_rate, EXPOSURES)),
    "jit_argument": lambda x: jax.jit(poisson_rate)(EXPOSURES, x),
    "temporary": lambda x: poisson_rate(EXPOSURES[::-1] + 0, x),
    "unsigned": lambda x: poisson_rate(EXPOSURES.astype(np.uint64), x),
    "element": lambda x: x[0] * EXPOSURES[2],
    "scalar_input": Partial(poisson_rate, EXPOSURES[2]),
    "pandas": lambda x: poisson_rate(pd.Series(EXPOSURES), x),
    "pandas_input": Partial(poisson_rate, pd.Series(EXPOSURES)),
    "list_of_arrays": lambda x: poisson_rate(jnp.array([EXPOSURES, EXPOSURES]), x),
    "cast_to_int": lambda x: poisson_rate(jnp.asarray(EXPOSURES, int), x),
    "function": lambda x: normal(x - jnp.log(EXPOSURES)),
    "scan": lambda x: scan_sum(lambda exposure: poisson_rate(exposure, x), EXPOSURES),
    "vmap": lambda x: jax.vmap(poisson_rate)(EXPOSURES, x).sum(),
    "cond": lambda x: lax.cond(x[0] > 0, poisson_rate, lambda *_: x[0], EXPOSURES, x),
    "index": lambda x: x[EXPOSURES].sum(),
    "gathered": lambda x: poisson_rate(jnp.asarray(EXPOSURES)[np.array([2, 2, 0, 1])], x),
}


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("name", OVERFLOWING)
def test_integer_overflow_is_rejected_every_time(name):
    for _ in range(2):
        with (
            jax.numpy_dtype_promotion("standard"),
            pytest.raises(ValueError, match=r"int64 array.* 9000000000, .*jax_enable_x64"),
        ):
            capture(OVERFLOWING[name])


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("exposures", [9 * 10**9, EXPOSURES.tolist()])
def test_overflow_of_python_integers_names_x64(exposures):
    with pytest.raises((OverflowError, ValueError), match="jax_enable_x64"):
        capture(Partial(poisson_rate, exposures))


@pytest.mark.usefixtures("float32")
@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize("binding", BINDINGS)
def test_float_overflow_is_rejected_unless_it_is_only_compared(binding):
    masses = np.array([np.nan, np.inf, 2e40, 1.0])
    with pytest.raises(
        ValueError, match=r"float64 array '(masses|data)' of shape \(4,\) holds 2e\+40"
    ):
        capture(BINDINGS[binding](lambda data, x: normal(x / data), masses))
    assert_matches_jit(BINDINGS[binding](lambda data, x: normal(jnp.minimum(x, data)[1:]), masses))
    with pytest.raises(ValueError, match="too large for float32"):
        jaxmh.init(normal, masses, WALK)


def hash_ids(ids):
    return to_float(ids.astype(np.uint32) * np.uint32(2654435761) >> 24)


HARMLESS = {
    "unread": Partial(lambda ids, x: normal(x), EXPOSURES),
    "only_its_shape": lambda x: normal(x) / len(jnp.asarray(EXPOSURES)),
    "unread_column": Partial(
        lambda table, x: poisson_rate(table[:, 1], x), np.stack([EXPOSURES, np.arange(4)], axis=1)
    ),
    "masked": lambda x: poisson_rate(jnp.where(EXPOSURES < 2**31, EXPOSURES, 0), x),
    "scaled_in_numpy": lambda x: normal(x * (EXPOSURES / 1e8)),
    "cast_to_float": lambda x: normal(x * jnp.asarray(EXPOSURES, float)),
    "hash": lambda x: normal(x * hash_ids(jnp.asarray(EXPOSURES))),
    "hash_input": Partial(lambda ids, x: normal(x * hash_ids(ids)), EXPOSURES),
    "cast_to_uint32": lambda x: normal(x * hash_ids(jnp.asarray(EXPOSURES, np.uint32))),
    "seed": lambda x: normal(x - jax.random.normal(jax.random.key(2**40 + 1), (4,))),
    "sentinel": lambda x: jnp.where(x[0] > 0, normal(x), np.finfo(float).min),
}


@pytest.mark.usefixtures("float32")
@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize("name", HARMLESS)
def test_overflow_that_cannot_affect_the_result_is_accepted(name):
    assert_matches_jit(HARMLESS[name])


def test_exposures_are_rejected_without_x64_and_exact_with_it():
    exposures = EXPOSURES.copy()

    def log_density(rate):
        return normal(rate * exposures / 1e8)

    with jax.numpy_dtype_promotion("standard"):
        message = r"int64 array 'exposures' of shape \(4,\) holds 9000000000"
        with jax.enable_x64(False), pytest.raises(ValueError, match=message):
            jaxmh.sample(KEY, log_density, 1.0)
        with jax.enable_x64(True):
            value = jaxmh.init(log_density, 1.0, WALK).log_density
            assert value == pytest.approx(-0.5 * np.sum((EXPOSURES / 1e8) ** 2))


def test_a_conversion_from_before_x64_was_enabled_is_not_used():
    exposures = EXPOSURES.copy()
    log_density = BINDINGS["closure"](poisson_rate, exposures)
    with jax.enable_x64(False):
        earlier_trace = jax.make_jaxpr(log_density)(POSITION)
    with jax.enable_x64(True):
        if jax.make_jaxpr(log_density)(POSITION).consts[0] is not earlier_trace.consts[0]:
            pytest.skip("this JAX converts the array again")
        with pytest.raises(ValueError, match="use a copy"):
            capture(log_density)


def grouped_model(ids, exposures, is_observed=True):
    rates = numpyro.sample("rates", dist.Normal().expand([4]))
    with numpyro.handlers.mask(mask=is_observed):
        numpyro.sample("y", dist.Normal(rates[ids] * to_float(exposures)), obs=np.ones(5))


@pytest.mark.usefixtures("float32")
def test_numpyro_model_arguments_are_checked():
    with jax.numpy_dtype_promotion("standard"):
        with pytest.raises(IndexError, match=r"Index 4 .* length 4"):
            jaxmh.sample_numpyro(KEY, grouped_model, ONE_BASED_IDS, 1)
        with pytest.raises(ValueError, match="holds 9000000000"):
            jaxmh.sample_numpyro(KEY, grouped_model, VALID_IDS, EXPOSURES[VALID_IDS])


def test_numpyro_masks_guard_padding():
    def log_density(rates):
        arguments = ONE_BASED_IDS, 1, IS_OBSERVED
        return numpyro.infer.util.log_density(grouped_model, arguments, {}, {"rates": rates})[0]

    with jax.numpy_dtype_promotion("standard"):
        assert_matches_jit(log_density)


PADDED_IDS = np.array([0, 1, 2, 3, 99, 99])
IS_VALID = PADDED_IDS < 4


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.take(x, PADDED_IDS, fill_value=0).sum(),
        lambda x: jnp.where(IS_VALID, jnp.cumsum(x[PADDED_IDS]), 0).sum(),
        lambda x: jax.nn.logsumexp(x[PADDED_IDS] + jnp.where(IS_VALID, 0, -np.inf)),
        lambda x: jax.nn.logsumexp(x + np.array([0, 0, 0, -1e300])),
    ],
)
def test_deliberate_fills_and_sentinels_are_accepted(function):
    position = jnp.arange(4.0)
    with np.errstate(over="ignore"):
        state = jaxmh.init(function, position, jaxmh.RandomWalk())
        np.testing.assert_allclose(state.log_density, jax.jit(function)(position), 1e-6)


def test_padding_that_a_cumulative_sum_carries_forward_is_refused():
    def log_density(x):
        return jnp.where(IS_VALID[::-1], jnp.cumsum(x[PADDED_IDS[::-1]]), 0).sum()

    with pytest.raises(IndexError, match="Index 99"):
        jaxmh.init(log_density, np.zeros(4), jaxmh.RandomWalk())


def test_a_boolean_factor_masks_nan_as_under_jit():
    def log_density(mask, x):
        return jnp.sum(mask.astype(x.dtype) * jnp.log(x))

    target = jax.tree_util.Partial(log_density, np.array([True, False]))
    state = jaxmh.init(target, np.array([2.0, -1.0]), jaxmh.MALA())
    np.testing.assert_allclose(state.log_density, np.log(2), 1e-6)
    np.testing.assert_allclose(state.gradient, [0.5, 0], 1e-6)
