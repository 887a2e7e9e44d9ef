"""A problem scores the same inside a stack as alone."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxopt_ima as ima
from jaxopt_ima.problems.allocation import from_level
from jaxopt_ima.spec import checker
from jaxopt_ima.spec.level import LEVELS
from jaxsweep import InputError


@pytest.mark.parametrize("kind", LEVELS)
def test_systems_of_other_sizes_and_rules_keep_their_scores(kind):
    systems = [
        ima.generate(0, 9, 3, 2, slack=0.6),
        ima.generate(1, 12, 5, 3, slack=0.6, rules=True),
        ima.generate(2, 7, 4, 2, slack=0.6, periodic=True),
    ]
    levels = list(map(LEVELS[kind].build, systems))
    levels[0] = dataclasses.replace(levels[0], origin=(0,) * len(levels[0].items), max_moves=6)
    batch = ima.stack(map(from_level, levels))

    @jax.jit
    @jax.vmap
    def sample(problem):
        fractions = np.random.default_rng(0).integers(0, 2**16, (problem.num_variables, 200), np.uint16)
        rows = problem.to_rows(problem.coding("real").decode(jax.numpy.asarray(fractions)))
        return rows, ima.evaluate(problem, rows)

    rows, fitness = jax.device_get(sample(batch))
    for index, level in enumerate(levels):
        exact = [checker.evaluate(level, row[: len(level.items)]) for row in rows[index]]
        feasible = np.array([each.feasible for each in exact])
        assert feasible.any()
        np.testing.assert_array_equal(fitness.feasible[index], feasible)
        expected = np.array([each.objectives for each in exact])
        np.testing.assert_allclose(fitness.objectives[index, feasible], expected[feasible], rtol=1e-4)


def test_the_two_levels_do_not_stack():
    with pytest.raises(InputError, match="not both"):
        ima.stack([ima.task_problem(ima.example()), ima.partition_problem(ima.example())])


def test_a_users_constraint_counts_no_padding():
    batch = ima.stack(ima.partition_problem(ima.generate(0, 20, count, 2)) for count in (3, 5))

    def on_first_node(problem):
        counted = ima.extend(problem, constraints=lambda _, nodes: (nodes == 0).sum())
        return ima.evaluate(counted, np.zeros(5, int)).constraints[-1]

    assert jax.vmap(on_first_node)(batch).tolist() == [3, 5]
