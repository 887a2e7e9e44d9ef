"""`ima.evaluate` against the exact checker."""

import numpy as np
import pytest

import jaxopt_ima as ima
from jaxopt_ima.spec import checker
from jaxopt_ima.spec.level import task_level
from jaxsweep import InputError


def test_rows_are_scored_in_the_files_order_and_units():
    system = ima.example()
    rows = np.random.default_rng(0).integers(0, 7, (2, 30, 18))
    rows[1, -2:, 3] = -1, 7
    fitness = ima.evaluate(ima.task_problem(system), rows)
    exact = [checker.evaluate(task_level(system), row) for row in rows[0]]
    np.testing.assert_allclose(fitness.objectives[0], [each.objectives for each in exact], rtol=1e-6)
    assert fitness.feasible[0].tolist() == [each.feasible for each in exact]
    assert np.isnan(fitness.objectives[1, -2:]).all()
    assert not fitness.feasible[1, -2:].any()


def test_rows_of_another_length_are_refused():
    with pytest.raises(InputError, match="rows of 18 variables"):
        ima.evaluate(ima.task_problem(ima.example()), np.zeros((18, 5), int))
