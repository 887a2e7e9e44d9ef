"""Both levels searched together: derived budgets, messages, chains and resources."""

import pytest

import jaxopt_ima as ima
from jaxopt_ima.solving.joint import annealing, solver
from jaxsweep.errors import InputError
from tests.ima.small_systems import pareto
from tests.ima.solving.test_whole_design import every_design


def small(frame=None, nodes=2, **changes):
    rows = {
        "tasks": [
            {"name": f"t{index}", "wcet": wcet, "period": period}
            for index, (wcet, period) in enumerate([(1, 10), (3, 20), (2, 10), (5, 40)])
        ],
        "partitions": [{"name": name, "frame": frame, "period": frame and 10} for name in "pq"],
        "nodes": [
            {"name": f"n{index}", "frame": frame and 20, "tick": 0.5, "switch": 0.5} for index in range(nodes)
        ],
        "messages": [{"from": "t0", "to": "t1", "delay": 2}, {"from": "t2", "to": "t3", "delay": 1}],
        "chains": [{"name": "c", "tasks": ["t0", "t1"], "deadline": 58}],
        "separate": [["t1", "t2"]],
    }
    return ima.System.model_validate(rows | changes)


def assert_checked(system, level, **limit):
    assert level.front
    for point in level.front:
        design = ima.check(system, point.design, **limit)
        assert design.feasible, design.violations
        assert design.levels["partitions"][1].objectives == (point.utilization, point.cost)


@pytest.mark.parametrize(("frame", "status"), [(None, "feasible"), (5, "optimal")])
def test_a_small_system_gets_the_front_of_brute_force(frame, status):
    system = small(frame)
    solution = ima.solve(0, system)
    assert (solution.tasks, solution.partitions.status) == (None, status)
    assert_checked(system, solution.partitions)
    truth = pareto(design.levels["partitions"][1] for design in every_design(system, {}))
    assert [(p.utilization, p.cost) for p in solution.partitions.front] == [
        tuple(map(float, p)) for p in truth
    ]
    assert solution.partitions.lower_bounds[0] <= truth[0][0]
    assert ima.allocation_of(solution) == solution.partitions.front[0].design


def test_the_generic_avionics_platform_needs_no_kernel(shared, monkeypatch):
    monkeypatch.setattr(annealing, "search_designs", None)
    system = ima.load(shared / "ima/real/gap.yaml")
    level = ima.solve(0, system).partitions
    assert_checked(system, level)
    assert level.front[0].utilization <= 0.9494


def test_the_annealer_keeps_every_rule_and_nears_the_raw_load():
    data = ima.generate(1, 36, 8, 3, slack=0.35, rules=True, unsized=True).model_dump(exclude_none=True)
    for index, task in enumerate(data["tasks"]):
        task["resources"] = {"power": 1 + index % 3}
    for node in data["nodes"]:
        node["resources"] = {"power": 32}
    data["partitions"][0].update(frame=1.5, period=10)
    system = ima.System.model_validate(data)
    level = ima.solve(0, system, parameters={"generations": 100}).partitions
    assert level.method == "memetic"
    assert_checked(system, level)
    assert level.front[0].utilization < 1.1 * level.lower_bounds[0]
    assert level.front[-1].cost < level.front[0].cost


def test_a_system_past_the_annealers_size_gets_a_constructed_design(monkeypatch):
    monkeypatch.setattr(solver, "_ANNEALED_UP_TO", 10)
    data = ima.generate(1, 60, 8, 4, slack=0.4, unsized=True).model_dump(exclude={"chains"})
    system = ima.System.model_validate(data | {"replicas": [["t1", "t2"]]})
    level = ima.solve(0, system).partitions
    assert level.method == "constructed"
    assert_checked(system, level)


@pytest.mark.parametrize("max_moves", [0, 2])
def test_a_new_task_leaves_the_certified_windows_where_they_are(max_moves):
    before = small()
    origin, data = ima.allocation_of(ima.solve(0, before)), before.model_dump(exclude_none=True)
    data["tasks"] += ({"name": "new", "wcet": 1, "period": 40},)
    data["partitions"] += ({"name": "r"},)
    system, limit = ima.System.model_validate(data), {"origin": origin, "max_moves": max_moves}
    solution = ima.solve(0, system, **limit)
    assert_checked(system, solution.partitions, **limit)
    design = ima.check(system, ima.allocation_of(solution, ima.choose(solution, origin=origin)), **limit)
    assert (design.moves, design.changes) == ([], [])


@pytest.mark.parametrize(
    ("changes", "status", "reason"),
    [
        ({"nodes": 1, "replicas": [["t0", "t1"]]}, "infeasible", "need 2 nodes"),
        ({"separate": [["t0", "t1", "t2"]]}, "infeasible", "need 3 different partitions"),
        ({"chains": [{"name": "c", "tasks": ["t0", "t1"], "deadline": 31}]}, "unknown", "harmonic periods"),
        (
            {"frame": 5, "chains": [{"name": "c", "tasks": ["t0", "t1"], "deadline": 31}]},
            "infeasible",
            "was tried",
        ),
    ],
)
def test_no_design_says_why(changes, status, reason):
    system = small(**changes)
    solution = ima.solve(0, system)
    assert solution.partitions.status == status
    assert reason in solution.partitions.why_not.reason
    assert not ima.check(system, ima.allocation_of(solution))


def test_the_papers_methods_are_refused():
    with pytest.raises(InputError, match="one level at a time"):
        ima.solve(0, small(), "nsga2")
