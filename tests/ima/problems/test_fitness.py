"""The evaluation kernels against the exact checker, which shares no code with them."""

import dataclasses
import random

import jax
import numpy as np
import pytest

import jaxopt_ima as ima
from jaxopt_ima.problems import fitness as evaluation
from jaxopt_ima.problems.allocation import from_level
from jaxopt_ima.spec import checker
from jaxopt_ima.spec.level import partition_level, task_level

evaluate = jax.jit(evaluation.evaluate)


def both(level, allocations=None, count=300, exact=True):
    """The kernel's scores and the checker's verdicts, whose objectives must agree."""
    if allocations is None:
        allocations = np.random.default_rng(0).integers(0, len(level.bins), (count, len(level.items)))
    problem, allocations = from_level(level), np.array(allocations, np.int32)
    scores = evaluate(problem, allocations[:, problem.order].T)
    assert len(scores.violations) == evaluation.constraint_count(problem)
    judged = [checker.evaluate(level, row) for row in allocations]
    objectives = np.column_stack([scores.objectives[0], scores.objectives[1] * problem.cost_unit])
    truth = np.array([each.objectives for each in judged])
    if level.periodic:  # a late allocation's headroom matters to nobody
        accepted = ~np.array(scores.violations).any(0)
        objectives, truth = objectives[accepted], truth[accepted]
    np.testing.assert_allclose(objectives[:, : 1 + exact], truth[:, : 1 + exact], rtol=2e-6)
    assert (objectives[:, 1] >= truth[:, 1] * (1 - 2e-6)).all()
    return np.array(scores.violations), judged


def excess(judged, rule):
    return [sum(fault.excess for fault in each.violations if fault.rule == rule) for each in judged]


def assert_same_verdicts(violations, judged):
    feasible = [each.feasible for each in judged]
    assert 0 < sum(feasible) < len(feasible)
    np.testing.assert_array_equal(~violations.any(0), feasible)


def system(**fields):
    return ima.System.model_validate(fields)


def rows(prefix, **columns):
    return [
        {"name": f"{prefix}{i}", **dict(zip(columns, row))} for i, row in enumerate(zip(*columns.values()))
    ]


@pytest.mark.parametrize("make", [task_level, partition_level])
def test_the_papers_system(make):
    level = make(ima.example())
    violations, judged = both(level)
    assert_same_verdicts(violations, judged)
    np.testing.assert_array_equal(
        violations[:2] * [[level.memory.unit[0]], [1]], [excess(judged, "memory"), excess(judged, "time")]
    )
    np.testing.assert_array_equal(violations[-1], 2 * np.array(excess(judged, "separate")))


@pytest.mark.parametrize(("tasks", "partitions"), [(70, 5), (75, 40)])
def test_levels_too_large_for_one_block(tasks, partitions):
    level = task_level(ima.generate(1, tasks, partitions, 2))
    violations, judged = both(level, count=20)
    assert violations[:3].any(1).all()
    units = level.memory.unit[0], level.time.unit[0], level.timing.unit
    for row, rule, unit in zip(violations, ("memory", "time", "deadline"), units):
        np.testing.assert_array_equal(row, [total // unit for total in excess(judged, rule)])


def test_every_placement_rule():
    tasks = rows("t", wcet=[1] * 6, deadline=[9, 7, 8, 6, 9, 7])
    tasks[1]["allowed"] = ["p0", "p2"]
    rules = {"together": [["t0", "t5"], ["t5", "t1"]], "separate": [["t2", "t3", "t4"]]}
    level = task_level(system(tasks=tasks, partitions=rows("p", frame=[9, 9, 9]), **rules))
    level = dataclasses.replace(level, origin=(0, 1, 2, -1, 0, 0), max_moves=2)
    assert_same_verdicts(*both(level, np.indices((3,) * 6).reshape(6, -1).T))


def periodic_level(seed, periods):
    draw = random.Random(seed)
    chosen = [*periods, *draw.choices(periods, k=4)]
    tasks = rows(
        "t",
        period=chosen,
        wcet=[draw.randint(1, max(2 * period // len(chosen) // 2, 1)) for period in chosen],
        deadline=[draw.randint(period * 3 // 4, period) for period in chosen],
        priority=[draw.randint(0, 3) - period // 20 for period in chosen],
    )
    return task_level(system(tasks=tasks, partitions=rows("p", frame=[3, 5, 4], period=[10, 10, 12])))


@pytest.mark.parametrize("seed", range(4))
def test_the_periodic_test_is_exact_while_its_points_suffice(seed):
    violations, judged = both(periodic_level(seed, [20, 30, 50, 70]))
    np.testing.assert_array_equal(
        violations[2] > 0, [any(f.rule == "deadline" for f in each.violations) for each in judged]
    )
    assert_same_verdicts(violations, judged)


def test_the_periodic_test_stays_safe_with_more_periods_than_classes():
    violations, judged = both(periodic_level(0, list(range(100, 2000, 47))), count=100, exact=False)
    accepted, feasible = ~violations.any(0), np.array([each.feasible for each in judged])
    assert feasible[accepted].all()
    assert feasible.mean() < 1
    assert accepted.sum() > 0.8 * feasible.sum() > 0


@pytest.mark.parametrize("periods", [(10, 20, 40, None), (None,)])
def test_the_kernels_test_is_safe_with_every_field(periods):
    accepted = feasible = 0
    for seed in range(4):
        draw = random.Random(seed)
        choices = {"period": periods, "wcet": (1, 2), "deadline": (6, 9, 20, 45), "priority": (0, 1, 2)}
        choices |= {
            "jitter": (0, 0, 1),
            "blocking": (0, 0, 1),
            "offset": (0, 0, 2),
            "release": ("any", "window"),
        }
        tasks = rows("t", **{field: draw.choices(values, k=5) for field, values in choices.items()})
        level = task_level(system(tasks=tasks, partitions=rows("p", frame=[6, 4, 3], period=[10, 5, 10])))
        violations, judged = both(level, count=40, exact=False)
        verdicts = np.array([each.feasible for each in judged])
        assert verdicts[~violations.any(0)].all()
        accepted, feasible = accepted + (~violations.any(0)).sum(), feasible + verdicts.sum()
    assert accepted > 0.5 * feasible > 0


def test_loads_that_depend_on_the_node():
    partitions = rows("p", frame=[2, 3, 8, 10, 1], period=[10, 20, None, None, 15])
    delays = [{"from": "p0", "to": "p3", "delay": 0.1}, {"from": "p3", "to": "p2", "delay": 0.25}]
    level = partition_level(system(partitions=partitions, nodes=rows("n", frame=[20, 60, 30]), delays=delays))
    assert level.time.depends_on_bin
    assert_same_verdicts(*both(level))


@pytest.mark.parametrize(("capacity", "fits"), [(3 * 10**10, True), (3 * 10**10 - 1, False)])
def test_a_load_equal_to_its_capacity_fits_and_one_byte_more_does_not(capacity, fits):
    tasks = rows("t", wcet=["0.1", "0.2"], memory=[10**10, 2 * 10**10], deadline=["0.3", "0.3"])
    level = task_level(system(tasks=tasks, partitions=rows("p", frame=["0.3"], memory=[capacity])))
    violations, _ = both(level, [[0, 0]])
    assert (not violations.any()) == fits


@pytest.mark.parametrize("period", [None, 4 * 10**12])
def test_numbers_past_int32_round_to_the_safe_side(period):
    draw = random.Random(0)
    wcet, memory = ([draw.randrange(10**11, 10**12) for _ in range(8)] for _ in range(2))
    tasks = rows("t", wcet=wcet, memory=memory, deadline=[4 * 10**12] * 8, period=[period] * 8)
    sizes = [sum(memory[:4]) - 1, 10**15]
    partitions = rows("p", frame=[39 * 10**11] * 2, period=[period] * 2, memory=sizes)
    allocations = np.indices((2,) * 8).reshape(8, -1).T
    assert_same_verdicts(*both(task_level(system(tasks=tasks, partitions=partitions)), allocations))


def test_units_change_nothing_but_the_cost_unit():
    document = ima.example().model_dump()
    for row in (*document["tasks"], *document["partitions"], *document["nodes"]):
        row |= {
            field: row[field] * 10**9 for field in ("wcet", "deadline", "frame", "memory") if field in row
        }
    plain, scaled = ima.task_problem(ima.example()), ima.task_problem(system(**document))
    assert scaled.cost_unit == pytest.approx(plain.cost_unit * 1e9)
    jax.tree.map(np.testing.assert_array_equal, scaled.replace(cost_unit=plain.cost_unit), plain)
