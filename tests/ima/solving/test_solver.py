"""The driver: budgets, Ctrl-C, units and odd systems."""

import itertools
import json
import signal
import types
from decimal import Decimal

import jax
import numpy as np
import pytest

import jaxopt_ima as ima
from jaxopt_ima.solving import budget, level_solver, search
from jaxopt_ima.solving.search_sizes import level_sizes
from jaxopt_ima.spec.level import task_level
from jaxsweep.devices import planned
from jaxsweep.errors import InputError

SYSTEM = ima.generate(0, 40, 6, 0, slack=0.05)
SHORT = {"generations": 12}


def changed(system, change):
    data = system.model_dump(exclude_none=True)
    change(data)
    return ima.System.model_validate(data)


@pytest.fixture(scope="module")
def solved():
    return ima.solve(0, SYSTEM, parameters=SHORT)


def test_auto_searches_where_exact_does_not_fit(solved):
    level = solved.tasks
    assert (level.status, level.method, solved.partitions) == ("feasible", "memetic", None)
    assert all(ima.check(SYSTEM, {"tasks": point.allocation}).feasible for point in level.front)
    assert all(a.utilization < b.utilization and a.cost > b.cost for a, b in itertools.pairwise(level.front))
    assert level.lower_bounds[0] <= level.front[0].utilization < 1.05 * level.lower_bounds[0]
    assert set(json.loads(json.dumps(solved.document()))["tasks"]["front"][0]) == {
        "utilization",
        "mean_finish_time",
        "allocation",
    }


def test_the_seed_decides(solved):
    assert ima.solve(jax.random.key(0), SYSTEM, parameters=SHORT) == solved
    assert ima.solve(1, SYSTEM, parameters=SHORT) != solved


def test_a_run_in_chunks_equals_the_kernels_own():
    system, algorithm = (
        ima.generate(0, 0, 9, 3),
        ima.NSGA2(population_size=16, generations=40, archive_size=16),
    )
    front = ima.optimize(jax.random.key(7), ima.partition_problem(system), algorithm)
    level = ima.solve(7, system, algorithm).partitions
    assert (level.status, level.method) == ("feasible", "nsga2")
    np.testing.assert_allclose(
        [(p.utilization, p.cost) for p in level.front], front.objectives[front.valid], 1e-6
    )


def test_units_do_not_change_the_search(solved):
    def rescale(data):
        for row in (*data["tasks"], *data["partitions"]):
            row["memory"] *= 10**10
            row.update(
                {
                    field: row[field] * Decimal("0.1")
                    for field in ("wcet", "deadline", "frame")
                    if field in row
                }
            )

    front = ima.solve(0, changed(SYSTEM, rescale), parameters=SHORT).tasks.front
    assert [point.allocation for point in front] == [point.allocation for point in solved.tasks.front]


@pytest.mark.parametrize("parameters", [{}, {"generations": 10**9}])
def test_a_time_limit_ends_a_search_of_any_length(solved, monkeypatch, parameters):
    run, clock = search._Islands.advance, types.SimpleNamespace(now=0.0, generations=0)
    clock.monotonic = lambda: clock.now

    def advance(islands, state, generations, steps):
        clock.now += steps * 0.01 if clock.now else 5.0  # the first call compiles
        clock.generations += steps
        assert clock.generations < 1000
        return run(islands, state, generations, steps)

    monkeypatch.setattr(search._Islands, "advance", advance)
    for module in (budget, level_solver, search):
        monkeypatch.setattr(module, "time", clock)
    level = ima.solve(0, SYSTEM, parameters=parameters, time_limit=0.3).tasks
    assert level.status == "feasible"
    assert 28 <= clock.generations <= 31
    assert level.seconds == pytest.approx(clock.generations * 0.01, abs=1e-6)


def test_an_accelerator_gets_as_many_lanes_as_fit():
    level = task_level(SYSTEM)
    on_cpu = level_sizes(level, 1)["population_size"]
    with planned(accelerator=True, memory=2**34):
        assert level_sizes(level, 1)["population_size"] >= 32 * on_cpu
    with planned(accelerator=True, memory=2**18):
        assert level_sizes(level, 1)["population_size"] < on_cpu


def test_ctrl_c_returns_the_best_so_far(solved, monkeypatch):
    run, calls = search._Islands.advance, itertools.count()

    def interrupting(*arguments):
        if next(calls) == 4:
            signal.raise_signal(signal.SIGINT)
        return run(*arguments)

    monkeypatch.setattr(search._Islands, "advance", interrupting)
    monkeypatch.setattr(
        signal, "getsignal", lambda _: signal.default_int_handler
    )  # a runner may ignore SIGINT
    solution = ima.solve(0, SYSTEM, parameters={"generations": 10**9})
    assert solution.interrupted
    assert solution.tasks.status == "feasible"
    assert next(calls) == 6


def test_what_a_kernel_claims_is_checked(monkeypatch):
    monkeypatch.setattr(search, "search", lambda *_: np.zeros((1, 40), int))
    monkeypatch.setattr(level_solver, "EXPLANATION_SECONDS", 1e-9)
    level = ima.solve(0, SYSTEM).tasks
    assert (level.status, level.front) == ("unknown", ())
    assert "p1 needs" in level.closest.broken[0]


def test_the_milp_finds_what_the_search_missed(monkeypatch):
    monkeypatch.setattr(search, "search", lambda *_: np.zeros((1, 30), int))
    level = ima.solve(0, ima.generate(0, 30, 3, 0)).tasks
    assert (level.status, level.method) == ("feasible", "milp")


def test_the_milp_proves_what_the_search_cannot(solved):
    def crowd(data):
        data["separate"] = [(f"t{a}", f"t{b}") for a, b in itertools.combinations(range(1, 6), 2)]
        for task in data["tasks"][:5]:
            task["allowed"] = ["p1", "p2", "p3", "p4"]

    level = ima.solve(0, changed(SYSTEM, crowd), parameters=SHORT).tasks
    assert level.status == "infeasible"
    assert level.why_not.items == ("t1", "t2", "t3", "t4", "t5")


@pytest.mark.parametrize(("extra", "status"), [(0, "optimal"), (1, "infeasible")])
def test_a_full_partition_fits_and_one_byte_more_does_not(extra, status):
    tasks = [
        {"name": "a", "wcet": 0.1, "memory": 10**10 + 1, "deadline": 0.3},
        {"name": "b", "wcet": 0.2, "memory": 10**10 + extra, "deadline": 0.3},
    ]
    partitions = [{"name": "p", "frame": 0.3, "memory": 2 * 10**10 + 1}]
    assert (
        ima.solve(0, ima.System.model_validate({"tasks": tasks, "partitions": partitions})).tasks.status
        == status
    )


def test_one_partition_on_one_node_is_proved_at_any_size():
    assert [level.status for level in ima.solve(0, ima.generate(0, 500, 1, 1))] == ["optimal", "optimal"]


@pytest.mark.parametrize("limit", [0, 1, 2])
def test_new_tasks_join_a_design_with_few_moves(limit):
    system = ima.generate(5, 9, 3, 0, slack=0.5)
    old = dict(list(ima.solve(0, system).tasks.front[0].allocation.items())[:7])
    level = ima.solve(0, system, origin={"tasks": {**old, "gone": "p1"}}, max_moves=limit).tasks
    assert level.status == "optimal"
    assert max(sum(point.allocation[task] != old[task] for task in old) for point in level.front) <= limit


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"algorithm": "memetik"}, "did you mean 'memetic'"),
        ({"time_limit": 0}, "above 0"),
        ({"time_limit": float("nan")}, "above 0"),
        ({"max_moves": 1}, "needs an origin"),
        ({"origin": {"t1": "p1"}}, "origin must look like"),
        ({"parameters": {"population": 8}}, "did you mean 'population_size'"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        ima.solve(0, SYSTEM, **arguments)


@pytest.mark.parametrize(
    ("crowded", "limit", "moved"), [(False, 2, 0), (True, 2, 1), (True, 1, 1), (True, 0, None)]
)
def test_partitions_move_only_if_they_must_and_count_against_the_limit(crowded, limit, moved):
    rows = {
        "tasks": [{"name": f"t{index}", "wcet": 1, "deadline": 9} for index in range(6)],
        "partitions": [{"name": f"p{index}", "frame": 9} for index in range(3)],
        "nodes": [{"name": "n0", "frame": 20 if crowded else 30}, {"name": "n1", "frame": 30}],
    }
    old = {
        "tasks": {f"t{index}": "p0" for index in range(6)},
        "partitions": {f"p{i}": "n0" for i in range(3)},
    }
    solution = ima.solve(0, ima.System.model_validate(rows), origin=old, max_moves=limit)
    if moved is None:
        assert solution.partitions.status == "infeasible"
        return
    moves = [
        max(len(point.allocation.items() - old[level.level].items()) for point in level.front)
        for level in solution
    ]
    assert moves == [limit - moved, moved]
    assert solution.partitions.status == ("optimal" if limit == moved else "feasible")
