"""The indicators, sweeps and comparisons on users' problems."""

import json

import jax
import moocore
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxopt_ima as ima
import jaxsweep
from jaxopt_ima.study.subjects import open_problem
from jaxsweep import InputError
from jaxsweep.ui.cli import application

FILE = """
import jaxopt_ima as ima
print("loading")
def evaluate(least, x):
    return x ** 2, least - x.sum()
problem = ima.FunctionProblem(evaluate, 0, [2, 2], 1.0, front=[[0, 1], [0.25, 0.25], [1, 0]])
"""


def run(*line):
    result = CliRunner().invoke(
        application("jaxopt_ima.cli", ""), list(map(str, line)), catch_exceptions=False
    )
    return json.loads(result.stdout)


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_the_hypervolume_counts_the_dominated_cells(count):
    draw = np.random.default_rng(0)
    points, valid = draw.integers(0, 7, (3, 6, count)).astype(float), draw.random((3, 6)) < 0.8
    points[0, 0], valid[2] = np.nan, False
    cells = np.indices((5,) * count).reshape(count, -1).T
    expected = ((points[:, :, None] <= cells).all(-1) & valid[..., None]).any(1).sum(1)
    np.testing.assert_allclose(ima.hypervolume(points, [5] * count, valid), expected)


def test_the_igd_equals_moocores_also_when_traced():
    points, front = np.random.default_rng(0).random((2, 9, 3)), np.eye(3)
    points[0, 4:] = np.inf
    expected = [moocore.igd(points[0, :4], front), moocore.igd(points[1], front)]
    np.testing.assert_allclose(ima.igd(points, front), expected)
    np.testing.assert_allclose(jax.jit(jax.vmap(ima.igd, (0, None)))(points, front), expected, rtol=1e-6)
    assert ima.igd(points[1], front, False) == np.inf


def test_a_file_of_the_user_is_swept_and_an_edit_is_another_sweep(tmp_path):
    (file := tmp_path / "mine.py").write_text(FILE)
    line = (
        "sweep",
        "--problem",
        f"{file}:problem",
        "--seeds",
        3,
        "--population",
        12,
        "--json",
        "--out",
        tmp_path / "out",
    )
    (cell,) = run(*line)["summary"]
    fronts = list(jaxsweep.load(tmp_path / "out").each("fronts"))
    for front in fronts:
        assert (front["variables"].sum(1) >= 1).all()
        np.testing.assert_allclose(front["variables"] ** 2, front["objectives"], rtol=1e-6)
    reference = open_problem(f"{file}:problem").front
    assert cell["igd_mean"] == pytest.approx(
        np.mean([moocore.igd(own["objectives"], reference) for own in fronts])
    )
    assert cell["igd_mean"] < 0.05
    for old, new in (("x ** 2", "x ** 3"), ("1.0, front", "1.5, front")):
        file.write_text(FILE.replace(old, new))
        with pytest.raises(InputError, match=r"another sweep: problems\..*hash"):
            run(*line)


def test_a_benchmark_is_compared(tmp_path):
    options = "--problem zdt1 --runs 6 --population 12 --generations 40 --json --out"
    runs = run("compare", "--algorithm", "msq-mode", *options.split(), tmp_path)["problem"]["algorithms"]
    front = ima.benchmark("zdt1").front
    assert runs[0]["igds"] == pytest.approx([moocore.igd(np.array(own), front) for own in runs[0]["fronts"]])
    assert runs[-1]["fronts"] == runs[0]["fronts"]  # without constraints, there are no stages
    assert "IGD" in (tmp_path / "comparison.html").read_text()


@pytest.mark.parametrize(
    ("text", "name", "cause"),
    [
        (FILE, ":problme", "did you mean 'problem'"),
        (FILE, "", "FILE.py:NAME"),
        ("\n1 / 0", ":x", "line 2: Zero"),
    ],
    ids=["name", "form", "error"],
)
def test_a_bad_file_is_named(tmp_path, text, name, cause):
    (tmp_path / "mine.py").write_text(text)
    with pytest.raises(InputError, match=cause):
        open_problem(f"{tmp_path / 'mine.py'}{name}")
