import sys

import pytest
from laws import KEY, assert_same, normal

import jaxmh
from jaxmh.auto import progress


def fit(**options):
    return jaxmh.sample(KEY, normal, 0.0, jaxmh.MALA(), num_chains=32, **options)


@pytest.fixture
def long_work(monkeypatch, short_pieces):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)


@pytest.mark.usefixtures("long_work")
@pytest.mark.parametrize("place", ["terminal", "notebook", "asked"])
def test_the_bar_shows_and_changes_no_bit(place, monkeypatch, capsys):
    quiet = fit()
    assert capsys.readouterr() == ("", ""), "a log gets nothing"
    if place == "terminal":
        monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    if place == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", sys)
    assert_same(fit(progress=place == "asked" or None).draws, quiet.draws)
    printed = capsys.readouterr()
    assert all(
        text in printed.err for text in ("warm-up", "sampling", " steps/s", "<", "acceptance 0.")
    )
    assert not printed.out
    fit(progress=False)
    assert capsys.readouterr() == ("", "")


def test_a_short_run_is_quiet(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 3600)
    fit(progress=True)
    assert capsys.readouterr() == ("", "")
