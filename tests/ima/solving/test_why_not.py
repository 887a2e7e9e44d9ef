"""Infeasible systems: the conflict, the least-violating allocation and the added capacity."""

import pytest

import jaxopt_ima as ima
from jaxopt_ima.solving.advice import enlarged
from jaxopt_ima.solving.coupling import Coupling
from jaxopt_ima.solving.exact.parts import only
from tests.ima.small_systems import every_feasible, small_system


def tasks_of(wcets, frames, deadline=100, **rules):
    tasks = [{"name": f"t{index}", "wcet": wcet, "deadline": deadline} for index, wcet in enumerate(wcets)]
    partitions = [{"name": f"p{index}", "frame": frame} for index, frame in enumerate(frames)]
    return ima.System.model_validate({"tasks": tasks, "partitions": partitions, **rules})


@pytest.mark.parametrize(
    ("system", "reason"),
    [
        (tasks_of([6, 6, 6], [8, 8]), "need 18 of time, and 16 can be used"),
        (tasks_of([1, 9], [8, 8]), "t1 fits none of the partitions"),
        (tasks_of([1, 1, 1], [8, 8], separate=[["t0", "t1", "t2"]]), "need 3 different partitions"),
        (tasks_of([1, 1], [8, 8], separate=[["t0", "t1"]], together=[["t0", "t1"]]), "together and apart"),
        (tasks_of([3, 3, 3], [9, 9], deadline=4), "due by 4 take 9"),
        (tasks_of([5, 5, 5], [8, 8]), "in steps of 5 only 10"),
        (tasks_of([5, 5, 6], [8, 8]), "exhaustive"),
    ],
)
def test_each_proof_gives_its_reason_and_the_nearest_allocation(system, reason):
    level = ima.solve(0, system).tasks
    assert (level.status, level.front) == ("infeasible", ())
    assert reason in level.why_not.reason
    assert len(level.closest.allocation) == len(system.tasks)
    assert level.closest.broken


def test_the_conflict_leaves_out_what_plays_no_part():
    triangle = [["t1", "t4"], ["t4", "t6"], ["t1", "t6"]]
    why = ima.solve(
        0, tasks_of([1] * 8, [9, 9], separate=[["t0", "t2"], *triangle, ["t3", "t4"]])
    ).tasks.why_not
    assert why.items == ("t1", "t4", "t6")
    assert why.rules == tuple(f"separate: {first}, {second}" for first, second in triangle)
    assert why.additions == ()


def test_the_least_addition_is_found():
    (addition,) = ima.solve(0, tasks_of([5, 5, 5, 0.5], [8, 9.25])).tasks.why_not.additions
    assert (addition.name, addition.field, addition.amount) == ("p1", "frame", 0.75)


def test_conflicts_are_true_and_minimal_and_additions_help():
    conflicts = remedies = 0
    for seed in range(60):
        system = small_system(seed)
        level, result = Coupling(system).relaxed_tasks, ima.solve(0, system).tasks
        if result.status != "infeasible":
            continue
        conflicts += 1
        assert result.closest.broken
        items = {level.items.index(name) for name in result.why_not.items}
        assert not items or not every_feasible(only(level, items))  # none where only both levels conflict
        assert len(items) == 1 or all(every_feasible(only(level, items - {item})) for item in items)
        if result.why_not.additions:
            remedies += 1
            assert ima.solve(0, enlarged(system, result.why_not.additions)).feasible
    assert conflicts > 10
    assert remedies > 3
