"""The benchmark suites against pymoo, and against points that their authors give."""

import numpy as np
import pytest

import jaxopt_ima as ima
from jaxopt_ima.problems.suites import BENCHMARKS


def scores(name, x):
    definition = BENCHMARKS[name]
    if definition.evaluate:
        return definition.evaluate(np, x)
    objectives = definition.objectives(np, *definition.split(np, x))
    return objectives, definition.constraints(np, *objectives)


@pytest.mark.parametrize("name", [name for name in BENCHMARKS if not name.startswith("lir")])
def test_scores_and_bounds_equal_pymoos(name):
    get_problem = pytest.importorskip("pymoo.problems").get_problem
    theirs = get_problem(name, n_var=BENCHMARKS[name].variables)
    rows = np.random.default_rng(0).uniform(theirs.xl, theirs.xu, (30, theirs.n_var))
    for ours, expected in zip(
        zip(*(scores(name, row) for row in rows)), theirs.evaluate(rows, return_values_of=["F", "G"])
    ):
        np.testing.assert_allclose(ours, expected, rtol=1e-9, atol=1e-9)
    lower, upper = BENCHMARKS[name].bounds
    np.testing.assert_allclose([lower, upper], [theirs.xl[[0, -1]], theirs.xu[[0, -1]]])


@pytest.mark.parametrize("name", ["mw1", "mw3", "mw6", "zdt3", "dtlz2"])
@pytest.mark.filterwarnings("ignore:divide by zero")  # in pymoo's MW6
def test_fronts_equal_pymoos(name):
    theirs = pytest.importorskip("pymoo.problems").get_problem(name).pareto_front()
    assert ima.igd(ima.benchmark(name).front, theirs) < (0.015 if name == "dtlz2" else 0.003)


def test_the_compiled_function_is_the_formula():
    rows = np.random.default_rng(0).random((5, 15), np.float32)
    expected = zip(*(scores("mw5", row.astype(float)) for row in rows))
    for ours, theirs in zip(ima.evaluate(ima.benchmark("MW-5"), rows), expected):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4)


def test_lircmop11s_front_is_its_seven_published_points():
    published = [[1.3965, 0.1591], [1.043, 0.5127], [0.6894, 0.8662], [0.3359, 1.2198], [0.0106, 1.6016]]
    published += [[0, 2.191], [1.873, 0]]
    front = ima.benchmark("lircmop11").front
    assert ima.igd(front, published) < 0.003 and ima.igd(published, front) < 0.02


def test_lircmop5_by_hand():
    x = np.tile([0.0, 1.0], 15)  # on the front's end, since sin 0 = 0 and cos 0 = 1
    x[2] = 0.1
    objectives, constraints = scores("lircmop5", x)
    np.testing.assert_allclose(objectives, [0.8057, 1.7057])
    assert constraints[0] == pytest.approx(0.1 - 0.6886**2 / 2 / 4 - 0.9**2 / 2 / 16)
