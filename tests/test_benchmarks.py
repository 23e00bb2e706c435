"""The benchmark suite: it runs, it rejects wrong answers, and the docs show its saved results."""

import importlib
import inspect
import json
import shutil
import subprocess
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxsvd

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "experiments" / "benchmarks"


@pytest.fixture(scope="module")
def suite():
    """The scripts import one another by bare names, which must not outlive these tests."""
    names = [path.stem for path in FOLDER.glob("*.py")]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(FOLDER)
        patch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        yield types.SimpleNamespace(**{name: importlib.import_module(name) for name in names})
    for name in names:
        del sys.modules[name]


def run(*arguments):
    command = [sys.executable, FOLDER / "run.py", "--small", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_every_public_function_is_timed(suite):
    public = {name for name in jaxsvd.__all__ if inspect.isfunction(getattr(jaxsvd, name))}
    public.add("optax.orthogonalize")
    assert {row.name.split("`")[1] for row in suite.run.rows(["functions"])} == public


def test_rows_have_distinct_names_and_finite_references(suite):
    rows = list(suite.run.rows(small=True))
    assert len({(row.section, row.name) for row in rows}) == len(rows)
    for row in rows:
        if row.way != "scan":
            assert np.isfinite(suite.measure.Contest(row, None).exact).all(), row.name


def test_a_small_run_saves_its_rows_and_resumes(tmp_path):
    names = "^svd, 6000 x 1100|^kabsch_loss, (grad|scan)"
    run("--results", tmp_path, "--match", names)
    (path,) = tmp_path.iterdir()
    header, *records = map(json.loads, path.read_text().splitlines())
    assert header["jax"] == jax.__version__
    assert [record["section"] for record in records] == ["targets", "functions", "loops"]
    for record in records:
        assert record["seconds"] > 0 and any(record["formulas"].values()), record
    left = run("--results", tmp_path, "--match", "^kabsch_loss", "--resume", "--list")
    assert left.splitlines() == ["functions: kabsch_loss, jitted", "loops: kabsch_loss, vmap"]


@pytest.mark.parametrize("way", ["jit", "grad", "vmap"])
def test_each_side_is_judged_by_the_reference_alone(suite, way):
    def right(xp, A):
        return A * A

    def wrong(xp, A):
        # Under `grad` only the derivative is off.
        return A * jax.lax.stop_gradient(A) if way == "grad" else 1.001 * A * A

    m = suite.measure
    peers = [m.Peer(f.__name__, f, arrays="jax") for f in (right, wrong)]
    source = suite.inputs.Input(suite.inputs.gaussian, (6, 4))
    with jax.enable_x64(False):
        record = m.measure(m.Row("", "", m.Case(lambda A: wrong(np, A), right, peers), source, way))
    assert record["seconds"] is None
    assert record["formulas"]["wrong in JAX"] is None
    assert record["formulas"]["right in JAX"] > 0


def test_publishing_shows_losses_failures_and_peers_of_the_other_run(suite, tmp_path):
    def save(version, name, seconds, **libraries):
        header = {"device": "2 CPU cores", "jax": version}
        record = {"section": "shapes", "name": name, "seconds": seconds, "first": 1.0}
        run = suite.results.Run(tmp_path / f"{version}.jsonl", header)
        run.save(record | {"libraries": libraries, "formulas": {"Gram": 8.0}})

    save("0.12.2", "wins", 9.0)
    save("0.12.2", "wins", 1.0, ARPACK=4.0)
    save("0.12.2", "loses", 4.0, ARPACK=6.0)
    save("0.9.0", "wins", None, ARPACK=3.0)
    save("0.9.0", "loses", 1.0, PyTorch=1.0, ARPACK=None)
    (tmp_path / "docs/images").mkdir(parents=True)
    for page in ("README.md", "docs/performance.md"):
        shutil.copy(ROOT / page, tmp_path / page)
    suite.report.publish(suite.results.load_all(tmp_path), tmp_path)
    page = (tmp_path / "docs/performance.md").read_text("utf-8")
    assert "| wins | 1000 | 1.0 | 4.0x ARPACK | 8.0x Gram | **fails** |" in page
    assert "| loses | 4000 | 1.0 | **0.25x** PyTorch | 2.0x Gram | 1.0x |" in page
    summary = "| 2 | 2.1x | 1.0x | **0.25x** | 1.0x, 1.0x, **1 failed** |"
    assert summary in (tmp_path / "README.md").read_text("utf-8")
    assert (tmp_path / "docs/images/performance.png").stat().st_size > 0


def test_the_docs_show_the_saved_results(suite):
    for path, text in suite.report.pages(suite.results.load_all(FOLDER / "results"), ROOT):
        assert path.read_text("utf-8") == text, "run experiments/benchmarks/run.py --publish"
