"""R-hat, the ESS and the verdict against the published statistics, as ArviZ computes them."""

import os
import subprocess
import sys

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.stats import norm, rankdata

import jaxmh
from jaxmh.diagnostics import convergence, entrywise, ranks, screening

TRANSFORMS = {
    "normal": lambda z: z,
    "log_normal": lambda z: np.exp(3 * z),
    "cauchy": lambda z: np.tan(np.pi * (norm.cdf(z) - 0.5)),
    "uniform": norm.cdf,
    "half_normal": abs,
    "large_offset": lambda z: 1e5 + z,
    "counts": lambda z: np.floor(np.exp(z)),
    "binary": lambda z: 1.0 * (z > 0.4),
    "mostly_one": lambda z: 1.0 * (z > -1.8),
    "spike_and_slab": lambda z: np.maximum(z, 0),
    "two_modes": lambda z: z + 1e3 * np.sign(z),
}


def simulate_chains(shape, coefficient, seed=0, rejection_rate=0.2):
    """Standard normal AR(1) chains that repeat a draw at each rejection."""
    random = np.random.default_rng(seed)
    noise = random.normal(size=shape)
    noise[:, 1:] *= np.sqrt(1 - coefficient**2)
    accepted_states = lfilter([1], [1, -coefficient], noise, axis=1)
    is_accepted = random.random(shape) >= rejection_rate
    is_accepted[:, 0] = True
    return np.take_along_axis(accepted_states, np.cumsum(is_accepted, axis=1) - 1, axis=1)


def apply_transforms(chains, dtype):
    return np.stack([transform(chains) for transform in TRANSFORMS.values()], -1).astype(dtype)


def compute_reference(draws):
    """ArviZ's R-hat, bulk ESS, tail ESS, ESS of the mean and MCSE, for each entry."""
    rows = []
    for entry in np.moveaxis(draws, -1, 0):
        if np.ptp(entry) == 0:
            rows.append([np.nan] * 5)
            continue
        precise = entry.astype(np.float64)
        with np.errstate(all="ignore"):
            row = [
                arviz.rhat(entry),
                arviz.ess(entry, method="bulk"),
                arviz.ess(precise, method="tail", prob=(0.05, 0.95)),
                arviz.ess(precise, method="mean"),
                arviz.mcse(precise, method="mean"),
            ]
        rows.append([np.asarray(value).item() for value in row])
    return np.array(rows).T


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-9)])
@pytest.mark.parametrize(
    ("shape", "coefficient"),
    [
        ((4, 4200), 0.9),
        ((2, 1001), 0.995),
        ((3, 501), -0.7),
        ((16, 400), 0.5),
        ((64, 601), 0.7),
        ((1024, 10), 0.8),
        ((50, 7), 0.3),
        ((40, 4), 0.0),
    ],
)
def test_diagnosis_equals_arviz(shape, coefficient, dtype, tolerance):
    draws = apply_transforms(simulate_chains(shape, coefficient), dtype)
    expected = compute_reference(draws)
    diagnosis = jaxmh.diagnose(draws)
    diagnosis.problems  # noqa: B018 - the verdict's bounds must not leak into the statistics
    actual = [diagnosis.rhat, diagnosis.bulk_ess, diagnosis.tail_ess, diagnosis.ess, diagnosis.mcse]
    np.testing.assert_allclose(actual, expected, rtol=tolerance)
    np.testing.assert_allclose(jaxmh.rhat(draws), expected[0], rtol=tolerance / 50)
    quantiles = np.quantile(draws.astype(np.float64), [0.05, 0.5, 0.95], axis=(0, 1))
    np.testing.assert_allclose(diagnosis.quantiles, quantiles.T, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(("shape", "superchains"), [((4, 4201), None), ((32, 21), 4)])
def test_traced_statistics_equal_those_on_the_host(shape, superchains, monkeypatch):
    monkeypatch.setattr(entrywise, "_DEVICE_BLOCK_SIZE", 4 * np.prod(shape))
    draws = apply_transforms(simulate_chains(shape, 0.8), np.float32)
    draws[..., 0] = 2
    draws[0, 0, 1] = np.inf

    def compute_statistics(draws):
        quantile_inputs = entrywise.map_entries(convergence._select_sorted_values, draws, 1, (3, 9))
        return convergence.checks(draws, superchains), quantile_inputs

    for actual, expected in zip(
        jax.jit(compute_statistics)(draws), compute_statistics(draws), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_rhat_of_long_log_normal_chains_is_not_binned(wrap):
    draws = np.exp(simulate_chains((4, 4200), 0.5)).astype(np.float32)
    draws[0] *= 1.4
    expected = float(arviz.rhat(draws))
    assert wrap(jaxmh.rhat)(jnp.asarray(draws)) == pytest.approx(expected, abs=1e-6)


SHARDED_PROGRAM = """
import jax, numpy as np, jaxmh
from jax.sharding import NamedSharding, PartitionSpec

draws = np.random.default_rng(0).standard_cauchy((8, 4200, 2)).astype(np.float32)
draws[5, :, 1] += 2
expected = jaxmh.diagnose(draws)
mesh = jax.make_mesh((2, 2), ("rows", "columns"))
for spec in [("rows",), (("columns", "rows"),), ("rows", "columns")]:
    diagnosis = jaxmh.diagnose(jax.device_put(draws, NamedSharding(mesh, PartitionSpec(*spec))))
    for name in ("rhat", "bulk_ess", "tail_ess"):
        np.testing.assert_allclose(getattr(diagnosis, name), getattr(expected, name), rtol=1e-4)
"""


def test_sharded_draws_give_the_same_statistics():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run([sys.executable, "-c", SHARDED_PROGRAM], env=environment, check=True)


def test_the_table_shows_the_published_statistics():
    draws = np.exp(simulate_chains((64, 1000), 0.7))
    diagnosis = jaxmh.diagnose(draws)
    assert diagnosis.converged
    rhat, bulk_ess, tail_ess, _, _ = compute_reference(draws[..., None])[:, 0]
    row = diagnosis.table().splitlines()[1].split()
    assert row[-3:] == [f"{bulk_ess:.0f}", f"{tail_ess:.0f}", f"{rhat:.3f}"]


def test_one_chain_is_split_in_two():
    draws = simulate_chains((1, 3001), 0.6)
    halves = np.vstack([draws[:, :1500], draws[:, 1501:]])
    scores = norm.ppf((rankdata(halves).reshape(2, -1) - 3 / 8) / (3000 + 1 / 4))
    expected_rhat = float(arviz.rhat(scores, method="identity"))
    assert jaxmh.rhat(draws, of="location") == pytest.approx(expected_rhat, rel=1e-12)
    diagnosis = jaxmh.diagnose(draws)
    expected = compute_reference(draws[..., None])
    np.testing.assert_allclose([diagnosis.bulk_ess, diagnosis.tail_ess], expected[1:3], rtol=1e-9)


@pytest.mark.parametrize(
    "convert",
    [
        lambda z: z > 0.3,
        lambda z: (3 * z).astype(np.int8),
        lambda z: (3 * z).astype(np.int32) + 2 * 10**9,
        lambda z: (4e8 * z).astype(np.int32),
        lambda z: np.exp(5 * z).astype(np.uint64),
        lambda z: z.astype(np.float16),
    ],
)
def test_other_dtypes_equal_arviz(convert):
    draws = convert(simulate_chains((4, 500), 0.5))[..., None]
    diagnosis = jaxmh.diagnose(draws)
    actual = [diagnosis.rhat, diagnosis.bulk_ess, diagnosis.tail_ess, diagnosis.ess, diagnosis.mcse]
    np.testing.assert_allclose(actual, compute_reference(draws.astype(np.float64)), rtol=1e-4)


@pytest.mark.parametrize("outlier", [-1e30, 1e30])
def test_an_outlier_in_the_first_draw_does_not_merge_ranks(outlier):
    draws = simulate_chains((4, 500), 0.5).astype(np.float32)
    draws[0] += 1
    draws[0, 0] = outlier
    assert jaxmh.rhat(draws) == pytest.approx(float(arviz.rhat(draws)), abs=1e-6)


@pytest.mark.parametrize("count", [1, 2, 5, 100_001])
def test_the_score_table_holds_normal_quantiles(count):
    mean_ranks = np.arange(2 * count - 1) / 2 + 1
    expected = norm.ppf((mean_ranks - 3 / 8) / (count + 1 / 4))
    table = ranks.get_score_table(count, np.dtype(np.float64))
    np.testing.assert_allclose(table, expected, atol=1e-11, rtol=0)


def test_entries_and_leaves_keep_their_order_across_blocks(monkeypatch):
    draws = apply_transforms(simulate_chains((4, 100), 0.5), np.float32)
    expected = jaxmh.diagnose(draws).tail_ess
    monkeypatch.setattr(entrywise, "_HOST_BLOCK_SIZE", 800)
    leaves = [jnp.asarray(x) for x in np.split(draws, [5, 10, 10], axis=-1)]
    np.testing.assert_allclose(jaxmh.diagnose(leaves).tail_ess, expected, rtol=1e-5)
    np.testing.assert_allclose(jaxmh.diagnose(leaves[:2]).tail_ess, expected[:10], rtol=1e-5)


def test_a_high_rank_ess_does_not_stand_for_the_ess_of_the_mean():
    draws = simulate_chains((16, 4000), 0, rejection_rate=0)
    draws[0, 1000:1100] = 1e4
    diagnosis = jaxmh.diagnose(draws)
    assert diagnosis.least_rank_ess > 3 * 2000 > 2000 > diagnosis.least_ess
    assert [problem.kind for problem in diagnosis.lacking_ess(2000)] == ["low ESS"]


def simulate_borderline_draws(seed):
    """Draws on either side of the limits, with `superchains` for some seeds."""
    random = np.random.default_rng(seed)
    chain_count, length = [(4, 1500), (16, 401), (64, 200), (512, 12)][seed % 4]
    chains = simulate_chains((chain_count, length), random.choice([-0.5, 0, 0.5, 0.8, 0.9]), seed)
    chains[: chain_count // 4] *= random.choice([1, 1, 1.3, 1.6])
    chains[: chain_count // 4] += random.choice([0, 0, 0.2, 0.35])
    draws = apply_transforms(chains, random.choice([np.float32, np.float64]))
    return draws, 8 if seed % 8 in (3, 6, 7) else None


@pytest.mark.parametrize("seed", range(40))
def test_the_screen_bounds_the_exact_statistics(seed):
    draws, superchains = simulate_borderline_draws(seed)
    bounds = entrywise.map_entries(screening.bound_checks, draws, 1, superchains)
    exact = convergence.checks(draws, superchains)
    is_bounded = ~np.isnan(bounds).any(axis=1)
    assert is_bounded.sum() >= len(TRANSFORMS) - 1
    assert (bounds[is_bounded, 0] >= exact[is_bounded, 0]).all()
    assert (bounds[is_bounded, 1:3] <= exact[is_bounded, 1:3]).all()
    assert (bounds[is_bounded, 3] == exact[is_bounded, 3]).all()


@pytest.mark.parametrize("seed", range(16))
def test_the_screen_never_changes_the_verdict(seed, monkeypatch):
    draws, superchains = simulate_borderline_draws(seed)
    degenerate = np.zeros((*draws.shape[:2], 5), draws.dtype)
    degenerate[..., 1:3] = draws[..., :1]
    degenerate[0, 0, 1:4] = np.nan, np.inf, 1
    degenerate[..., 4] = np.arange(len(draws))[:, None]

    def check_convergence(min_draw_count):
        monkeypatch.setattr(screening, "_MIN_DRAW_COUNT", min_draw_count)
        verdicts = []
        extremes = []
        for tree in (draws[..., 0], draws[..., 3], draws, (draws, degenerate)):
            diagnosis = jaxmh.diagnose(tree, superchains)
            problems = diagnosis.problems + diagnosis.lacking_rank_ess(1700)
            verdicts.append([(str(problem), problem.parameters) for problem in problems])
            extremes.extend([diagnosis.worst_rhat, diagnosis.least_rank_ess])
        return verdicts, extremes

    with np.errstate(invalid="ignore"):
        screened_verdicts, screened_extremes = check_convergence(0)
        exact_verdicts, exact_extremes = check_convergence(np.inf)
    assert screened_verdicts == exact_verdicts
    np.testing.assert_allclose(screened_extremes, exact_extremes, rtol=1e-5)


def test_well_mixed_draws_pass_without_being_ranked(monkeypatch):
    chains = simulate_chains((128, 1000), 0.3)
    names = ("normal", "uniform", "half_normal", "counts", "binary")
    draws = {name: TRANSFORMS[name](chains).astype(np.float32) for name in names}
    monkeypatch.delattr(convergence, "Ranking")
    diagnosis = jaxmh.diagnose(draws)
    assert diagnosis.converged
    assert diagnosis.has_rank_ess(1000)


def test_inconsistent_arguments_of_diagnose_are_named():
    with pytest.raises(ValueError, match="same numbers of chains and draws"):
        jaxmh.diagnose({"a": np.zeros((4, 10)), "b": np.zeros((4, 20))})
    with pytest.raises(ValueError, match="cannot form 3 equal superchains"):
        jaxmh.diagnose(np.zeros((8, 10)), superchains=3)
