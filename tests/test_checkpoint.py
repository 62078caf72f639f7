import collections
import contextlib
import json
import shutil
import signal
import sys
import threading
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
import released_runs
from jax.tree_util import Partial
from laws import KEY, assert_mean, assert_same, normal, two_modes

import jaxmh
from jaxmh.auto import identity, monitor
from jaxmh.storage.store import Store

pytestmark = pytest.mark.usefixtures("short_pieces")

WALK = jaxmh.RandomWalk(1.0)
MODES = two_modes((-9, 9), 0.3)
Pair = collections.namedtuple("Pair", ["z", "a"])


def shifted(mean, x):
    return normal(x - mean)


def fit(folder, key=KEY, mean=1.0, position=(0.0, 0.0), kernel=WALK, **options):
    options = {"num_chains": 32, "num_draws": 400, "num_warmup": 20, "thin": 5} | options
    target = Partial(shifted, np.array(mean))
    return jaxmh.sample(key, target, np.array(position), kernel, checkpoint=folder, **options)


def in_pieces(folder, **options):
    return fit(folder, num_draws=1200, tune=False, **options)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def numbers(result):
    return jax.tree.leaves(result), result.method, result.thin, result.problems


class CrashError(Exception):
    pass


@contextlib.contextmanager
def saving_once(turn, error=CrashError):
    """Stop `sample` at the given one of its chances to save. Yields a count of them."""
    turns = []

    def save_then_stop(self):
        turns.append(None)
        if len(turns) == turn:
            self.save()
            raise error

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(monitor.Monitor, "_save_if_due", save_then_stop)
        yield turns


CALLS = {
    "default": (normal, {"a": 0.0, "b": np.ones(2)}, {"constraints": {"b": jaxmh.positive}}),
    "modes": (MODES, np.zeros(2), {"num_chains": 64}),
    "repeated": (normal, np.zeros(3), {"kernel": jaxmh.RandomWalk(0.3), "tune": False}),
    "retuned": (normal, np.zeros(5), {"kernel": jaxmh.RandomWalk(1e-3), "num_warmup": 6}),
    "copied": (normal, 0.0, {"kernel": WALK, "num_chains": 1024, "num_draws": 50}),
    "statistics": (
        normal,
        np.zeros(2),
        {"statistics": jaxmh.Statistics(covariance=True, bins=[-1, 0, 1]), "min_ess": 3e4},
    ),
    "tempered": (MODES, 0.0, {"kernel": jaxmh.ParallelTempering(WALK), "num_chains": 16}),
    "spins": (jaxmh.Ising([(0, 1), (1, 2)], beta=0.2), np.ones(3, np.int8), {}),
    "wide apart": (normal, 0.0, {"kernel": WALK, "num_draws": 20, "thin": 1001, "num_warmup": 40}),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[] if n in ("default", "statistics") else pytest.mark.slow)
        for n in CALLS
    ],
)
def test_a_run_stopped_again_and_again_gives_the_same_bits(name, tmp_path):
    log_density, position, options = CALLS[name]

    def call(**more):
        with warnings.catch_warnings(action="ignore", category=jaxmh.ConvergenceWarning):
            return jaxmh.sample(KEY, log_density, position, **{"num_chains": 32} | options, **more)

    with saving_once(0) as turns:
        unbroken = call(checkpoint=tmp_path / "unbroken")
    assert_same(numbers(call()), numbers(unbroken))
    tmp_path /= "broken"
    made = 0
    for stop in sorted({*range(1, len(turns), len(turns) // 7), len(turns) - 3, len(turns) - 1}):
        with saving_once(stop - made), pytest.raises(CrashError):
            call(checkpoint=tmp_path)
        made = stop
    with saving_once(0) as rest:
        assert_same(numbers(call(checkpoint=tmp_path)), numbers(unbroken))
    assert len(rest) == len(turns) - made, "no finished work is done twice"
    before = contents(tmp_path)
    assert_same(numbers(call(checkpoint=tmp_path)), numbers(unbroken))
    assert contents(tmp_path) == before
    saved = jaxmh.load(tmp_path)
    assert_same(jax.tree.leaves(saved[:2]), jax.tree.leaves((unbroken.draws, unbroken.statistics)))


def test_asking_for_more_extends_a_finished_run(tmp_path):
    first, longer = fit(tmp_path), fit(tmp_path, num_draws=700)
    assert_same(longer.draws, fit(None, num_draws=700).draws)
    assert_same(fit(tmp_path).draws, first.draws)
    assert jaxmh.load(tmp_path).draws.shape == (32, 700, 2)
    richer = fit(tmp_path, num_draws=700, min_ess=30_000)
    assert jaxmh.ess(richer.draws).min() >= 30_000
    assert_same(richer.draws[:, :700], longer.draws)


@pytest.mark.slow
def test_draws_that_were_handed_out_are_never_discarded(tmp_path):
    options = {"kernel": jaxmh.RandomWalk(0.01), "tune": False, "thin": 1}
    with pytest.warns(jaxmh.ConvergenceWarning):
        first = fit(tmp_path, max_steps=400, **options)
    with pytest.warns(jaxmh.ConvergenceWarning):
        assert_same(fit(tmp_path, num_draws=500, **options).draws[:, :400], first.draws)


def test_every_draw_is_written_once_and_two_states_are_kept(tmp_path):
    in_pieces(tmp_path, checkpoint_every=0)
    ends = [name.split("-")[2:] for name in Store(tmp_path).names() if name.startswith("draws")]
    assert len(ends) > 3
    assert [int(first) for first, _ in ends] == [0, *(int(last) for _, last in ends[:-1])]
    assert len(list(tmp_path.glob("state-*"))) == 2


def test_load_needs_no_model_and_keeps_the_structure(tmp_path):
    start = {"../odd/name": Pair(0.0, np.zeros(2)), "b": (0.0, None, np.zeros(0))}
    result = jaxmh.sample(KEY, normal, start, WALK, num_chains=16, checkpoint=str(tmp_path / "a b"))
    saved = jaxmh.load(tmp_path / "a b")
    assert (saved.problems, saved.thin) == ([], result.thin)
    assert_same(saved.draws["b"], result.draws["b"])
    assert_same(dict(saved.draws["../odd/name"]), result.draws["../odd/name"]._asdict())
    with pytest.raises(FileNotFoundError):
        jaxmh.load(tmp_path / "nothing")


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"mean": 1.01}, "log density"),
        ({"key": jax.random.key(1)}, "key"),
        ({"position": (0.0, 0.0, 0.0)}, "position"),
        ({"num_chains": 33}, "num_chains"),
        ({"thin": 4}, "thin"),
        ({"kernel": jaxmh.MALA()}, "kernel"),
        ({"kernel": jaxmh.MH(WALK, jaxmh.barker)}, "kernel"),
        ({"kernel": jaxmh.RandomWalk(2.0)}, "kernel"),
        ({"statistics": True}, "statistics"),
        ({"record": lambda state: 2 * state.position}, "record"),
        ({"record": lambda state: -state.position}, "record"),
        ({"record": lambda state: state.position[::-1]}, "record"),
        ({"constraints": jaxmh.interval(-9, 9)}, "constraints"),
    ],
)
def test_another_run_is_refused_and_left_untouched(change, named, finished, tmp_path):
    with saving_once(0 if finished else 5), contextlib.suppress(CrashError):
        fit(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"another {named}"):
        fit(tmp_path, **change)
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_small_change_to_a_large_density_is_refused(tmp_path):
    def call(mean):
        jaxmh.sample(KEY, lambda x: normal(x - mean) - 7e4, 0.0, WALK, checkpoint=tmp_path)

    call(0.0)
    with pytest.raises(ValueError, match="another log density"):
        call(0.1)


def walled(wall, x):
    return np.where(abs(x) < wall, -0.5 * (x / 0.1) ** 2, -np.inf)


@pytest.mark.parametrize("seen_by", ["data", "operations", "an upgrade", "a callback"])
def test_a_change_where_no_chain_has_been_is_refused(seen_by, tmp_path, monkeypatch):
    def call(wall, power=2):
        def target(x):
            return jax.numpy.where(x**power < wall**power, normal(x / 0.1), -np.inf)

        if seen_by == "a callback":
            target = jaxmh.Callback(lambda x: walled(wall, x), vectorized=True)
        return jaxmh.sample(KEY, target, 0.0, WALK, num_chains=32, checkpoint=tmp_path).draws

    first = call(2.0)
    if seen_by == "an upgrade":
        monkeypatch.setattr(identity, "_software", lambda: "another")
    named = seen_by if seen_by in ("data", "operations") else "values or its support"
    with pytest.raises(ValueError, match=f"another log density .its {named} differ"):
        call(2.0, 4) if seen_by == "operations" else call(10.0)
    assert_same(call(2.0), first)


def test_a_second_job_on_one_folder_is_refused(tmp_path):
    held = Store(tmp_path).lock()
    with pytest.raises(BlockingIOError, match="Another job"):
        fit(tmp_path)
    held.release()
    assert fit(tmp_path).converged


@pytest.mark.parametrize("name", ["run[1]", "a*b?", "q#%20|", "a\\b", "x.__lock", "link/../x"])
def test_any_path_serves(name, tmp_path):
    (tmp_path / "deep" / "down").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "deep" / "down")
    (tmp_path / name / "lost+found").mkdir(parents=True)
    assert_same(fit(tmp_path / name).draws, jaxmh.load((tmp_path / name).resolve()).draws)
    assert (tmp_path / name / "lost+found").exists()


def test_a_save_that_cannot_be_read_back_does_not_count(tmp_path, monkeypatch):
    first, read = fit(tmp_path), Store.read

    def spoil_then_read(self, name):
        if name.endswith("500"):
            damage(tmp_path / name, "flip")
        return read(self, name)

    monkeypatch.setattr(Store, "read", spoil_then_read)
    with pytest.raises(OSError, match="Could not write"):
        fit(tmp_path, num_draws=500)
    assert_same(jaxmh.load(tmp_path).draws, first.draws)


@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
def test_sigterm_saves_calls_the_programs_handler_and_exits(tmp_path, monkeypatch):
    def terminate_while_drawing(self, state):
        if state.counts and state.counts.have and not heard:
            signal.raise_signal(signal.SIGTERM)
        note(self, state)

    note, heard = monitor.Monitor.note, []
    before = signal.signal(signal.SIGTERM, lambda *_: heard.append(jaxmh.load(tmp_path).draws))
    monkeypatch.setattr(monitor.Monitor, "note", terminate_while_drawing)
    try:
        with pytest.raises(SystemExit, match="143"):
            in_pieces(tmp_path)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert 0 < heard[0].shape[1] < 1200
    assert_same(in_pieces(tmp_path).draws, in_pieces(None).draws)


def test_a_folder_with_other_files_is_refused(tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    with pytest.raises(FileExistsError, match=r"thesis\.tex"):
        fit(tmp_path)
    with pytest.raises(NotADirectoryError):
        fit(tmp_path / "thesis.tex")
    assert contents(tmp_path) == {tmp_path / "thesis.tex": b"years of work"}


def damage(entry, how):
    """Orbax also leaves files that it never reads, so only large draws can be aimed at."""
    files = [path for path in entry.rglob("*") if path.is_file()]
    data = sorted((f for f in files if f.parent.name == "d"), key=lambda path: path.stat().st_size)
    for path in {"flip": data, "flip the values": data[-1:]}.get(how, []):
        path.write_bytes(bytes(byte ^ (at % 50 == 7) for at, byte in enumerate(path.read_bytes())))
    for path in files if how == "truncate" else []:
        path.write_bytes(path.read_bytes()[:20])
    for path in data if how == "lose" else []:
        path.unlink()


@pytest.mark.parametrize("how", ["flip", "truncate", "lose"])
@pytest.mark.parametrize("stem", ["state", "draws"])
def test_a_damaged_last_checkpoint_falls_back_to_the_one_before(stem, how, tmp_path):
    fit(tmp_path)
    whole = fit(tmp_path, num_draws=500)
    damage(max(tmp_path.glob(f"{stem}-*")), how)
    with pytest.warns(UserWarning, match="is damaged, so what came before"):
        assert_same(fit(tmp_path, num_draws=500).draws, whole.draws)
    assert_same(jaxmh.load(tmp_path).draws, whole.draws)


def test_damaged_early_draws_are_an_error_and_those_before_them_can_be_read(tmp_path):
    whole = in_pieces(tmp_path, checkpoint_every=0)
    second = sorted(tmp_path.glob("draws-*"))[1]
    damage(second, "flip the values")
    before = contents(tmp_path)
    with pytest.raises(OSError, match=f"{second.name} is damaged"):
        in_pieces(tmp_path)
    with pytest.warns(UserWarning, match="damaged"):
        assert_same(jaxmh.load(tmp_path).draws, whole.draws[:, : int(second.name.split("-")[2])])
    assert contents(tmp_path) == before


def test_a_full_disk_is_a_clear_error_and_nothing_earlier_is_lost(tmp_path):
    resource = pytest.importorskip("resource")
    first, limits = fit(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="is the disk full"):
            fit(tmp_path, num_draws=2000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same(jaxmh.load(tmp_path).draws, first.draws)
    assert_same(fit(tmp_path, num_draws=2000).draws, fit(None, num_draws=2000).draws)


def test_a_newer_format_is_refused(tmp_path):
    fit(tmp_path)
    notes = max(tmp_path.glob("state-*")) / "_CHECKPOINT_METADATA"
    written = json.loads(notes.read_text())
    written["custom_metadata"]["format"] += 1
    notes.write_text(json.dumps(written))
    with pytest.raises(ValueError, match="newer jaxmh"):
        fit(tmp_path)


@pytest.mark.parametrize("kept", ["draws", "statistics"])
def test_format_1_opens_and_extends(kept, tmp_path):
    """The folders were written by the first release. Never write them again."""
    shutil.unpack_archive(Path(__file__).parent / "format_1.tar.gz", tmp_path, filter="data")
    saved, target = jaxmh.load(tmp_path / kept), Partial(shifted, np.float32(1))
    options = {"num_chains": 16, "num_draws": 400, "statistics": kept == "statistics"}
    with jax.enable_x64(False):
        result = jaxmh.sample(KEY, target, np.zeros(2), checkpoint=tmp_path / kept, **options)
    if kept == "draws":
        assert_same(result.draws[:, :300], saved.draws)
    else:
        assert (saved.statistics.count, result.statistics.count) == (16 * 300, 16 * 400)
    np.testing.assert_allclose(jaxmh.diagnose(saved.statistics or saved.draws).mean, 1, atol=0.1)


@pytest.mark.parametrize(
    ("written", "name"),
    [
        pytest.param(written, name, marks=[pytest.mark.slow] * (name not in ("fitted", "warm-up")))
        for written, names in released_runs.ARCHIVES.items()
        for name in names
    ],
)
def test_every_kind_of_run_in_every_format_opens_whole_and_extends(written, name, tmp_path):
    archive = Path(__file__).parent / f"{written}.tar.gz"
    shutil.unpack_archive(archive, tmp_path, filter="data")
    with np.load(tmp_path / "returned.npz") as file:
        returned = [file[key] for key in sorted(file) if key.startswith(f"{name}.")]
    saved, count = jaxmh.load(tmp_path / name), released_runs.DRAWS
    found = saved.statistics
    kept = (found.mean, found.covariance, found.histogram) if found else saved.draws
    assert_same(jax.tree.leaves(kept), returned)

    longer = released_runs.call(name, tmp_path / name, 5 * count)
    assert longer.converged
    if found:
        assert longer.statistics.count == 5 * found.count
        assert (longer.statistics.histogram > 4 * found.histogram).all()
    elif returned:
        assert longer.thin == saved.thin
        for old, new in zip(returned, jax.tree.leaves(longer.draws), strict=True):
            assert_same(old, np.asarray(new)[:, :count])
            assert_mean(np.mean(new[:, count:], axis=1) - old.mean(axis=1), 0)
    else:
        assert_mean(longer.draws.mean(axis=1), 1)
    assert_same(jax.tree.leaves(jaxmh.load(tmp_path / name).draws), jax.tree.leaves(longer.draws))


def test_ctrl_c_returns_the_finished_draws_and_saves_them(tmp_path):
    with saving_once(0) as turns:
        whole = in_pieces(tmp_path / "whole")
    with (
        saving_once(len(turns) - 2, KeyboardInterrupt),
        pytest.warns(jaxmh.ConvergenceWarning, match="interrupted after"),
    ):
        cut = in_pieces(tmp_path / "cut")
    count = cut.draws.shape[1]
    assert 0 < count < 1200
    assert not cut.converged
    assert_same(cut.draws, whole.draws[:, :count])
    assert_same(jaxmh.load(tmp_path / "cut").draws, cut.draws)
    with saving_once(3, KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "early")
    assert jaxmh.load(tmp_path / "early").draws is None


@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
@pytest.mark.usefixtures("interruptible")
def test_a_real_ctrl_c_ends_a_long_run(monkeypatch):
    note = monitor.Monitor.note

    def interrupt_soon(self, state):
        note(self, state)
        if state.counts and state.counts.have and not timer.ident:
            timer.start()

    timer = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    monkeypatch.setattr(monitor.Monitor, "note", interrupt_soon)
    with pytest.warns(jaxmh.ConvergenceWarning, match="interrupted after"):
        result = fit(None, num_draws=10**7, statistics=True)
    assert result.chains.num_steps > 5 * result.statistics.count / 32 > 0
