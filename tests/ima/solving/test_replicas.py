"""`replicas` ties the two levels together."""

import itertools

import jaxopt_ima as ima
from jaxopt_ima.spec.level import partition_level, task_level
from tests.ima.small_systems import every_feasible, pareto, small_system


def apart(system, tasks, partitions):
    return all(len({partitions[tasks[task]] for task in group}) == len(group) for group in system.replicas)


def test_statuses_and_fronts_agree_with_brute_force_over_both_levels():
    seen = set()
    for seed in range(70):
        system = small_system(seed, tasks=4, partitions=3, replicas=True)
        levels = task_level(system), partition_level(system)
        designs = [
            pair
            for pair in itertools.product(*map(every_feasible, levels))
            if apart(system, *(level.named(found.allocation) for level, found in zip(levels, pair)))
        ]
        solution = ima.solve(0, system)
        assert solution.feasible == bool(designs)
        assert designs or "infeasible" in [level.status for level in solution]
        for tasks, partitions in itertools.product(solution.tasks.front, solution.partitions.front):
            assert ima.check(
                system, {"tasks": tasks.allocation, "partitions": partitions.allocation}
            ).feasible
        for index, level in enumerate(solution):
            seen.add((level.level, level.status))
            if level.status == "optimal":
                truth = [tuple(map(float, point)) for point in pareto(pair[index] for pair in designs)]
                assert [(point.utilization, point.cost) for point in level.front] == truth
    assert len(seen) == 6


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
    assert solution.tasks.status == "feasible"
    assert apart(system, solution.tasks.front[0].allocation, solution.partitions.front[0].allocation)


def test_levels_that_are_each_feasible_may_be_infeasible_together():
    for changes in ({"together": [["p0", "p1", "p2"]]}, {"nodes": [{"name": "n0", "frame": 30}]}):
        solution = ima.solve(0, pair_of_replicas(**changes))
        assert (solution.tasks.status, solution.partitions.status) == ("feasible", "infeasible")
        assert "replicas a" in solution.partitions.why_not.reason
