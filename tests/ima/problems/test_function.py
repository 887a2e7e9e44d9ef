"""Users' functions as problems, from the definition to the front."""

import jax
import jax.numpy as jnp
import moocore
import numpy as np
import pytest

import jaxopt_ima as ima
from jaxopt_ima.problems.coding import Mutation
from jaxopt_ima.problems.draws import Draws
from jaxsweep import InputError

KEY = jax.random.key(0)


def mixed(least, x):
    """The best is 2.25 at (3, ½, anything in the lower half); the upper half of the last variable is NaN."""
    value = (x[0] - 1.5) ** 2 + (x[1] - 0.5) ** 2 + 0 * jnp.sqrt(0.5 - x[2])
    return value, [least - x[0]]


MIXED = ima.FunctionProblem(mixed, [-5.5, 0, 0], [9, 1, 1], params=2.2, integer=[True, False, False])


def simplex(_, x):
    """The front is the plane on which the objectives add up to 1."""
    return x[:-1] / x[:-1].sum() * (1 + 5 * (x[-1] - 0.5) ** 2), ()


def test_mixed_variables_reach_the_optimum_past_nan():
    algorithm = ima.MSQMODE(population_size=16, generations=80, archive_size=4, scale=0.6, crossover_rate=0.9)
    start = [[7, 0.25, 0.25], [40, 2, 0.75]]
    states = ima.history(KEY, MIXED, algorithm, start, record=lambda state: state)
    states = jax.device_get(states)
    np.testing.assert_array_equal(states.population.genes[0, :, :2].T, [start[0], [9, 1, 0.75]])
    assert np.allclose(states.memory.agents.scale, 0.6) and np.allclose(
        states.memory.agents.crossover_rate, 0.9
    )
    assert (np.diff(states.archive.objectives[0][states.archive.violation == 0, 0]) <= 0).all()
    front = algorithm.front(jax.tree.map(lambda leaf: leaf[-1], states), MIXED)
    assert front.valid.tolist() == [True, False, False, False]
    assert front.variables[0, 0] == 3 and front.variables[0, 2] <= 0.5
    assert front.objectives[0, 0] == pytest.approx(2.25, abs=1e-3)


@pytest.mark.parametrize(
    ("algorithm", "count"), [(ima.NSGA2, 3), (ima.CCMO, 3), (ima.PPS, 3), (ima.CMOEAD, 5)]
)
@pytest.mark.slow
def test_the_baselines_spread_over_a_front_of_many_objectives(algorithm, count):
    problem = ima.FunctionProblem(simplex, 0.01, np.ones(count + 1))
    front = jax.device_get(ima.optimize(KEY, problem, algorithm(24, 60, archive_size=24)))
    assert front.valid.all() and moocore.is_nondominated(front.objectives).all()
    np.testing.assert_allclose(ima.evaluate(problem, front.variables).objectives, front.objectives, rtol=1e-5)
    assert np.median(front.objectives.sum(1)) < 1.02
    reference = np.random.default_rng(0).dirichlet(np.ones(count), 300)
    assert ima.igd(front.objectives, reference) < ima.igd(reference[:24], reference[24:])


def test_children_never_land_where_a_cosine_changes_its_sign():
    coding = ima.FunctionProblem(simplex, [0, 0.3], [1, 0.3]).coding("real")
    ones = coding.from_fractions(np.full((2, 500), 2**16 - 1, np.uint16))
    children = np.array(coding.mutate(Draws(np.uint32([1, 2]), 0), ones, (), Mutation(1, 1, 0)))
    assert children[0].max() > 1 - 1e-6 and jnp.cos(np.pi / 2 * children[0]).min() > 0
    assert (children[1] == np.float32(0.3)).all()


def test_ten_objectives_and_many_constraints_trace_in_64_bits():
    problem = ima.FunctionProblem(lambda _, x: (x[:10], np.arange(40) * x[10]), 0, np.ones(11))
    with jax.enable_x64(True):
        front = jax.eval_shape(ima.optimize, KEY, problem, ima.MSQMODE(archive_size=200))
    assert (front.objectives.shape, front.variables.dtype) == ((200, 10), np.float32)


def test_evaluate_marks_rows_that_are_no_candidates():
    fitness = ima.evaluate(MIXED, [[3, 0.5, 0], [2, 0.5, 0], [3.5, 0.5, 0], [3, 2, 0], [3, 0.5, 1]])
    assert fitness.feasible.tolist() == [True, False, False, False, False]
    np.testing.assert_allclose(fitness.constraints[:3, 0], [-0.8, 0.2, np.nan], rtol=1e-5)


def test_stacked_functions_keep_their_own_params():
    batch = ima.stack([MIXED, MIXED.replace(params=5.0)])
    assert jax.vmap(ima.evaluate, (0, None))(batch, np.array([3, 0, 0])).feasible.tolist() == [True, False]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ima.FunctionProblem(simplex, [0, 2], [1, 1]), "variable 1 runs from 2 to 1"),
        (lambda: ima.FunctionProblem(simplex, [0, 0], [1, np.inf]), "variable 1"),
        (lambda: ima.FunctionProblem(simplex, [0, 0.2], [1, 0.8], integer=True), "variable 1"),
        (lambda: ima.FunctionProblem(simplex, [0, 0], [1, 1, 1]), "one entry a variable"),
        (lambda: ima.FunctionProblem(simplex, 0, np.ones(12)), "11 objectives"),
        (lambda: ima.FunctionProblem(lambda _, x: x, 0, [1, 1]), r"return \(objectives, constraints\)"),
        (lambda: ima.FunctionProblem(lambda _, x: (x, x > 0), 0, [1, 1]), "constraints .* not bool"),
        (lambda: ima.optimize(KEY, MIXED, ima.Memetic()), "Memetic"),
        (lambda: ima.optimize(KEY, MIXED, ima.NSGA2(coding="categorical")), "for allocations"),
        (lambda: ima.optimize(KEY, MIXED, ima.NSGA2(4), np.zeros((5, 3))), "5 rows"),
        (lambda: ima.optimize(KEY, ima.stack([MIXED]), ima.NSGA2()), "vmap"),
        (lambda: ima.stack([MIXED, ima.FunctionProblem(simplex, 0, np.ones(3))]), "problem 1 differs"),
        (lambda: ima.benchmark("mw15"), "did you mean"),
    ],
)
def test_mistakes_are_named(make, cause):
    with pytest.raises(InputError, match=cause):
        make()


def test_a_users_rules_bind_an_allocation():
    def spread(_, nodes):
        return jnp.bincount(nodes, length=3).max()

    base = ima.partition_problem(ima.example())
    problem = ima.extend(base, objectives=spread, constraints=lambda node, x: abs(x[0] - node), params=2)
    everything = np.indices((3,) * 7).reshape(7, -1).T
    fitness = jax.device_get(ima.evaluate(base, everything))
    kept = fitness.feasible & (everything[:, 0] == 2)
    crowding = (everything[:, :, None] == np.arange(3)).sum(1).max(1)
    expected = moocore.filter_dominated(np.column_stack([fitness.objectives, crowding])[kept])
    front = jax.device_get(ima.optimize(KEY, problem, ima.MSQMODE(40, 200, 16, coding="categorical")))
    np.testing.assert_allclose(front.objectives[front.valid], np.unique(expected, axis=0), rtol=1e-6)
