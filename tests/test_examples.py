"""Every example, and every Python block of the manual, runs and gives its known answer."""

import re
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import jax
import matplotlib
import numpy as np
import pytest
from laws import assert_frequencies, assert_mean

import jaxmh

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text()
]

pytestmark = pytest.mark.slow
matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def _as_a_user_would(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.numpy_dtype_promotion("standard"):
        yield


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual_runs(page):
    """A page's blocks share one namespace, and carry their own assertions."""
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert blocks
    exec(compile("\n".join(blocks), page.name, "exec"), {"__name__": "__main__"})


def test_demo():
    np.testing.assert_allclose(example("demo")["moments"], [0, 1, 3], atol=0.03)
    assert Path("demo.png").stat().st_size > 10_000


def test_asymmetric():
    np.testing.assert_allclose(list(example("asymmetric")["means"].values()), [3, 2], atol=0.02)


def test_graph():
    found = example("graph")
    np.testing.assert_allclose(found["sampled"], found["exact"], atol=0.01)


def test_rules():
    found, metropolis, barker = example("rules"), jaxmh.metropolis, jaxmh.barker
    assert found["variances"]["uneven", metropolis] < found["variances"]["uneven", barker]
    assert (found["periods"]["flat", metropolis], found["periods"]["flat", barker]) == (2, 1)


def test_ising():
    found = example("ising")
    (energy, size), betas = found["measured"], found["betas"]
    away, cold = abs(betas - 0.44) > 0.03, betas > 0.47
    np.testing.assert_allclose(energy[away], found["exact"](betas)[0][away], atol=0.005)
    np.testing.assert_allclose(size[cold], found["exact"](betas)[1][cold], atol=0.005)


def test_tour():
    found = example("tour")
    assert sorted(found["best"]) == list(range(100))
    length = -float(found["log_density"](found["best"]))
    assert length == pytest.approx(-float(found["found"].log_density.max()), abs=1e-3)
    assert length < 8.2  # optimal tours of 100 random cities average 7.8


def test_change_point():
    found = example("change_point")
    assert abs(found["sampled"] - found["exact"]).sum() / 2 < 0.01


def test_particles():
    found = example("particles")
    result = found["result"]
    assert result.converged
    assert result.thin % found["COUNT"] == 0
    exact = jax.vmap(found["log_density"])(result.chains.positions)
    np.testing.assert_allclose(result.chains.states.log_density, exact, atol=0.02)


def test_reversible_jump():
    found = example("reversible_jump")
    assert found["result"].converged
    assert_mean(
        (found["result"].draws["k"][..., None] == np.arange(2, 5)).mean(1), found["exact"][1:]
    )


def test_potts():
    found = example("potts")
    assert np.mean(found["restored"] == found["image"].ravel()) > 0.9


def test_helium(compilations):
    found = example("helium")
    assert found["energy"] == pytest.approx(found["EXACT"], abs=0.004)
    assert compilations.count("jit(train)") == 1


def test_calibration():
    found = example("calibration")
    for ranks in found["ranks"].T:
        assert_frequencies(ranks, np.ones(found["CHAINS"] + 1))
    with pytest.raises(AssertionError):
        assert_frequencies(found["ranks_under_a_wrong_prior"][:, 1], np.ones(found["CHAINS"] + 1))


def test_particle_filter():
    found = example("particle_filter")
    draws = found["result"].draws
    assert_mean(draws.mean(axis=1), found["mean"])
    assert_mean(((draws - found["mean"]) ** 2).mean(axis=1), found["variance"])


def printed_by(name):
    """In a process of its own, for an example that changes JAX's settings."""
    command = [sys.executable, ROOT / "examples" / f"{name}.py"]
    return subprocess.check_output(command, text=True)


def test_pymc_model():
    found, exact = map(float, re.findall(r"\d+\.\d+", printed_by("pymc_model").splitlines()[-1]))
    assert found == pytest.approx(exact, abs=0.01)


def test_cluster():
    assert "Converged" in printed_by("cluster")
    np.testing.assert_allclose(jaxmh.load("checkpoint").statistics.variance, 1, atol=0.02)


def test_the_api_reference_covers_every_public_name():
    subprocess.run([sys.executable, ROOT / "docs" / "reference.py", "api"], check=True)
    page = Path("api/index.html").read_text()
    assert [name for name in jaxmh.__all__ if f'id="{name}"' not in page] == []
    assert 'id="Chains.with_target"' in page
    assert 'id="HMC.propose"' not in page
    assert all(getattr(jaxmh, name).__doc__ for name in jaxmh.__all__)


def test_the_wheel_works_outside_the_checkout():
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()],
        cwd=ROOT,
        check=True,
    )
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        wheel.extractall()
    assert Path("jaxmh/py.typed").exists()
    program = "import jaxmh; print(jaxmh.__file__, jaxmh.init(abs, -2, jaxmh.HMC()).log_density)"
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.split() == [str(Path("jaxmh/__init__.py").resolve()), "2.0"]


def test_the_manuals_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / file).exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", (page.parent / file).read_text(), re.MULTILINE)
                assert anchor in [h.lower().replace("`", "").replace(" ", "-") for h in headings]
