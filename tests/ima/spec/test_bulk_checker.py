"""Many allocations at once against one at a time: the same verdicts, and the same floats."""

import dataclasses
from fractions import Fraction

import numpy as np
import pytest

import jaxopt_ima as ima
from jaxopt_ima.spec.bulk_checker import BulkChecker
from jaxopt_ima.spec.checker import evaluate
from jaxopt_ima.spec.level import LEVELS, task_level
from jaxopt_ima.spec.supply import Supply


def agree(level, count=80):
    """The checker, and how many of the allocations are feasible."""
    rows = np.random.default_rng(0).integers(0, len(level.bins), (count, len(level.items)))
    rows[0, 0] = -1
    judged = [evaluate(level, row) for row in rows]
    checker = BulkChecker(level)
    expected = [each.objectives if each.feasible else (np.nan, np.nan) for each in judged]
    np.testing.assert_array_equal(checker.objectives(rows), expected)
    return checker, sum(each.feasible for each in judged)


@pytest.mark.parametrize("kind", LEVELS)
@pytest.mark.parametrize("periodic", [False, True])
def test_generated_systems_with_every_rule(kind, periodic):
    level = LEVELS[kind].build(ima.generate(3, 9, 4, 3, slack=0.6, periodic=periodic, rules=True))
    origin = (-1, *[0] * (len(level.items) - 1))
    level = dataclasses.replace(level, origin=origin, max_moves=len(origin) - 2)
    checker, feasible = agree(level, 600)
    assert checker.vectorised and 0 < feasible < 599


def test_periodic_tasks_with_jitter_blocking_ties_and_split_windows():
    split = Supply(Fraction(1), 8, 10, 8, 10, ((0, 3), (4, 9)), (0,))
    supplies, found = [split, Supply.whole(Fraction(4), Fraction(5), Fraction(1, 2))], []
    for seed in range(30):
        draw = np.random.default_rng(seed)
        tasks = []
        for index in range(5):
            period, jitter, blocking, priority = draw.integers([12, 0, 0, 0], [45, 4, 3, 4]).tolist()
            task = {"name": f"t{index}", "wcet": int(draw.integers(1, 5)), "deadline": period - index % 3}
            tasks.append(task | {"period": period if index else None, "jitter": jitter, "blocking": blocking})
            tasks[-1] |= {"priority": priority, "release": "any"}
        tasks[1] |= {"deadline": 60} if seed == 0 else {}
        partitions = [{"name": name, "frame": 8, "period": 10} for name in "ab"]
        document = {"tasks": tasks, "partitions": partitions, "priority_order": "largest-first"}
        checker, feasible = agree(task_level(ima.System.model_validate(document), supplies), 30)
        assert checker.vectorised == (seed > 0)
        found.append(feasible)
    assert 100 < sum(found) < 800


def test_integers_past_a_float_are_compared_exactly():
    tasks = [
        {"name": f"t{index}", "wcet": 10**14 + index, "deadline": 10**15, "memory": 1} for index in range(4)
    ]
    partitions = [{"name": f"p{i}", "frame": 2 * 10**14 + 3, "memory": 997 + i} for i in range(2)]
    checker, feasible = agree(
        task_level(ima.System.model_validate({"tasks": tasks, "partitions": partitions}))
    )
    assert checker.kind is object and 0 < feasible < 30
