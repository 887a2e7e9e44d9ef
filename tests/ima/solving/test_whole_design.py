"""`solve` answers for both levels at once: against brute force with `check`, and on known hard cases."""

import itertools
import random

import pytest

import jaxopt_ima as ima
from jaxopt_ima.solving.advice import enlarged
from jaxopt_ima.solving.reference import levels_within_design
from jaxopt_ima.spec.design import Design
from tests.ima.small_systems import every_feasible, pareto


def apart(system, tasks, partitions):
    return all(len({partitions[tasks[task]] for task in group}) == len(group) for group in system.replicas)


def tied_system(seed):
    """Three tasks, three partitions and two nodes, with every field that ties the levels together."""
    draw = random.Random(seed)

    def sometimes(chance, **fields):
        return fields if draw.random() < chance else {}

    periodic, priorities = draw.random() < 0.6, draw.random() < 0.3
    tasks = [
        {
            "name": f"t{index}",
            "wcet": draw.randint(1, 3),
            "deadline": draw.randint(6, 26) if periodic else draw.randint(2, 6),
        }
        | sometimes(0.9 * periodic, period=draw.choice([12, 24, 24, 20]))
        | sometimes(priorities, priority=draw.randint(0, 1))
        | sometimes(0.1, jitter=1)
        | sometimes(0.1, blocking=1)
        | sometimes(0.15, release="window", offset=draw.choice([0, 0, 1]))
        | sometimes(0.2, allowed=[f"p{draw.randrange(3)}"])
        for index in range(3)
    ]
    partitions = [
        {"name": f"p{index}", "frame": draw.randint(2, 5)}
        | sometimes(0.7, period=draw.choice([6, 8, 12, 12]))
        for index in range(3)
    ]
    nodes = [
        {"name": f"n{index}", "frame": draw.choice([12, 24, 24])}
        | sometimes(0.2, switch=draw.choice([0.5, 1]))
        | sometimes(0.15, tick=2)
        for index in range(2)
    ]
    delays = [{"from": "p0", "to": f"p{index}", "delay": draw.randint(0, 3)} for index in (1, 2)]
    rows = {
        "version": 2,
        "priority_order": "largest-first",
        "tasks": tasks,
        "partitions": partitions,
        "nodes": nodes,
    }
    origin = {
        "tasks": {f"t{index}": f"p{draw.randrange(3)}" for index in range(3)},
        "partitions": {f"p{index}": f"n{draw.randrange(2)}" for index in range(3)},
    }
    system = ima.System.model_validate(rows | {"delays": delays} | sometimes(0.3, replicas=[["t0", "t1"]]))
    return system, sometimes(0.25, origin=origin, max_moves=draw.randint(0, 4))


def every_design(system, limit):
    def allocations(items, bins):
        names = itertools.product([row.name for row in bins], repeat=len(items))
        return [dict(zip((row.name for row in items), chosen)) for chosen in names]

    for partitions in allocations(system.partitions, system.nodes):
        for tasks in allocations(system.tasks, system.partitions):
            design = Design(system, {"tasks": tasks, "partitions": partitions}, **limit)
            if design.feasible:
                yield design
            elif any(found.rule != "replicas" for found in design.levels["partitions"][1].violations):
                break


def agrees_with_brute_force(seed):
    system, limit = tied_system(seed)
    designs, solution = list(every_design(system, limit)), ima.solve(0, system, **limit)
    assert solution.feasible == bool(designs)
    assert bool(designs) != ("infeasible" in [level.status for level in solution])
    for tasks, partitions in itertools.product(solution.tasks.front, solution.partitions.front):
        design = ima.check(system, {"tasks": tasks.allocation, "partitions": partitions.allocation}, **limit)
        assert design.feasible
        assert design.levels["tasks"][1].objectives[1] <= tasks.cost
    for level in solution:
        truth = [tuple(map(float, point)) for point in pareto(one.levels[level.level][1] for one in designs)]
        if level.status == "optimal" and designs:
            assert [(point.utilization, point.cost) for point in level.front] == truth
        if designs:
            assert level.lower_bounds[0] <= truth[0][0]
            assert level.lower_bounds[1] <= truth[-1][1]
        if level.why_not and level.why_not.additions:
            assert any(every_design(enlarged(system, level.why_not.additions), limit))
            yield "advice"
        yield level.level, level.status


def test_no_status_is_false_and_no_design_is_missed():
    seen = {outcome for seed in range(24) for outcome in agrees_with_brute_force(seed)}
    assert seen == {
        "advice",
        *itertools.product(("tasks", "partitions"), ("optimal", "feasible", "infeasible")),
    }


@pytest.mark.parametrize(
    "name",
    [
        *(
            f"faults/{name}"
            for name in ("slow_node.yaml", "non_harmonic.yaml", "split_late.yaml", "all_late.json")
        ),
        *(f"ima/real/{name}.yaml" for name in ("fms", "papabench", "rosace")),
    ],
)
def test_every_choice_on_offer_passes_check(shared, name):
    system = ima.load(shared / name)
    solution = ima.solve(0, system)
    assert solution.feasible
    for points in itertools.product(*(level.front for level in solution)):
        assert ima.check(system, {level.level: point.allocation for level, point in zip(solution, points)})


def test_a_limit_on_moves_proves_nothing_false(shared):
    system, origin = (
        ima.load(shared / "faults/moves.yaml"),
        {"tasks": {"t": "p"}, "partitions": {"p": "a", "q": "a"}},
    )
    level = ima.solve(0, system, origin=origin, max_moves=5).partitions
    assert (level.status, level.front[0].utilization) == ("feasible", 0.8)
    assert level.lower_bounds[0] <= 0.4


def test_advice_is_possible_and_leaves_room_on_the_node(shared):
    assert not ima.solve(0, ima.load(shared / "faults/advice.json")).feasible
    rows = {
        "tasks": [{"name": "t", "wcet": 6, "deadline": 9}],
        "partitions": [{"name": "p", "frame": 5}, {"name": "q", "frame": 4}],
        "nodes": [{"name": "n", "frame": 9.5}],
    }
    for system in (ima.System.model_validate(rows), ima.load(shared / "faults/advice.json")):
        added = ima.solve(0, system).tasks.why_not.additions
        assert not added or ima.solve(0, enlarged(system, added)).feasible
        assert system.nodes[0].name != "n" or [(a.name, a.amount) for a in added] == [("p", 1), ("n", 0.5)]


def pair_of_replicas(**changes):
    """The best places for the replicas, p0 and p1, must share a node."""
    rows = {
        "tasks": [{"name": name, "wcet": 1, "deadline": 5} for name in "ab"],
        "partitions": [{"name": f"p{index}", "frame": frame} for index, frame in enumerate((9, 9, 2))],
        "nodes": [{"name": "n0", "frame": 30}, {"name": "n1", "frame": 30}],
        "replicas": [["a", "b"]],
        "together": [["p0", "p1"]],
    }
    return ima.System.model_validate(rows | changes)


def test_replicas_leave_their_best_partitions_where_the_nodes_demand_it():
    system = pair_of_replicas()
    solution = ima.solve(0, system)
    assert "p2" in solution.tasks.front[0].allocation.values()
    assert apart(system, solution.tasks.front[0].allocation, solution.partitions.front[0].allocation)


def test_levels_that_are_each_feasible_may_be_infeasible_together():
    for changes in ({"together": [["p0", "p1", "p2"]]}, {"nodes": [{"name": "n0", "frame": 30}]}):
        solution = ima.solve(0, pair_of_replicas(**changes))
        assert (solution.tasks.status, solution.partitions.status) == ("feasible", "infeasible")
        assert "replicas a" in solution.partitions.why_not.reason


def test_studies_search_each_level_within_a_whole_design():
    levels = levels_within_design(pair_of_replicas(together=[["p0", "p1", "p2"]]))
    assert not any(map(every_feasible, levels.values()))
    system = pair_of_replicas()
    tasks, partitions = levels_within_design(system).values()
    design = ima.allocation_of(ima.solve(0, system))
    assert every_feasible(tasks)
    for level in (tasks, partitions):
        for found in every_feasible(level):
            assert ima.check(system, design | {level.kind: level.named(found.allocation)})
