import dataclasses
import json
import random
from decimal import Decimal
from fractions import Fraction

import pytest

import jaxopt_ima as ima
from jaxopt_ima.spec.checker import evaluate
from jaxopt_ima.spec.level import partition_level, task_level
from jaxsweep.errors import InputError


def system_of(**tables):
    """Rows are given by name."""
    named = {
        table: [{"name": name, **row} for name, row in rows.items()]
        if table in ("tasks", "partitions", "nodes")
        else rows
        for table, rows in tables.items()
    }
    return ima.System.model_validate(named)


def broken(design):
    return sorted((found.rule, found.items, found.excess) for found in design.violations)


def test_objectives_equal_the_papers_equations():
    system, draws = ima.example(), random.Random(0)
    for _ in range(20):
        holder = {task.name: draws.choice(system.partitions).name for task in system.tasks}
        node = {partition.name: draws.choice(system.nodes).name for partition in system.partitions}
        document = ima.check(system, {"tasks": holder, "partitions": node}).document()
        tasks = sorted(system.tasks, key=lambda task: task.deadline)
        finish = [
            sum(a.wcet for a in tasks[: i + 1] if holder[a.name] == holder[b.name])
            for i, b in enumerate(tasks)
        ]
        use = [
            sum(t.wcet / p.frame + t.memory / p.memory for t in tasks if holder[t.name] == p.name)
            for p in system.partitions
        ]
        assert document["tasks"]["mean_finish_time"] == pytest.approx(float(sum(finish)) / 18)
        assert document["tasks"]["utilization"] == pytest.approx(float(max(use)) / 2)
        crossing = sum(row.delay for row in system.delays if node[row.source] != node[row.to])
        assert document["partitions"]["communication_delay"] == crossing


@pytest.mark.parametrize(("extra", "expected"), [(0, []), (1, [("memory", ("a", "b"), 1)])])
def test_a_full_partition_fits_and_one_byte_more_does_not(extra, expected):
    tasks = {
        "a": {"wcet": 0.1, "memory": 7 * 10**9 + extra, "deadline": 0.3},
        "b": {"wcet": 0.2, "memory": 3 * 10**9, "deadline": 0.3},
    }
    system = system_of(tasks=tasks, partitions={"p": {"frame": 0.3, "memory": 10**10}})
    design = ima.check(system, {"tasks": {"a": "p", "b": "p"}})
    assert broken(design) == expected
    assert design.slack == {"a": Fraction(1, 5), "b": 0}


def test_units_do_not_change_the_integers():
    data = ima.example().model_dump(exclude_none=True)
    factors = {"memory": 2**30, **dict.fromkeys(("wcet", "deadline", "frame", "delay"), Decimal("1e-9"))}
    for table in ("tasks", "partitions", "nodes", "delays"):
        data[table] = [
            {key: value * factors.get(key, 1) for key, value in row.items()} for row in data[table]
        ]
    for build in task_level, partition_level:
        plain, scaled = build(ima.example()), build(ima.System.model_validate(data))
        assert plain.delays == scaled.delays
        for first, second in (plain.time, scaled.time), (plain.memory, scaled.memory):
            assert dataclasses.replace(first, unit=second.unit) == second


def test_each_broken_rule_is_listed_with_its_excess():
    system = system_of(
        tasks={
            "a": {"wcet": 3, "deadline": 9, "allowed": ["q"]},
            "b": {"wcet": 6, "deadline": 8.5},
            "c": {"wcet": 1, "deadline": 0.75},
            "d": {"wcet": 1, "deadline": 9},
        },
        partitions={"p": {"frame": 10, "cap": 0.8, "period": 30}, "q": {"frame": 5, "period": 20}},
        nodes={"n": {"frame": 40}},
        separate=[["a", "b", "c"]],
        together=[["b", "c"]],
        replicas=[["a", "c"]],
    )
    allocation = {"tasks": {"a": "p", "b": "p", "c": "q"}, "partitions": {"p": "n", "q": "n"}}
    assert broken(ima.check(system, allocation)) == [
        ("allowed", ("a",), 1),
        ("deadline", ("c",), Fraction(1, 4)),
        ("periods", ("p",), 1),
        ("replicas", ("p", "q"), 1),
        ("separate", ("a", "b"), 1),
        ("time", ("b", "a"), 1),
        ("together", ("b", "c"), 1),
        ("unplaced", ("d",), 1),
    ]


def test_moves_count_only_old_items():
    level = dataclasses.replace(partition_level(ima.example()), origin=(0, 0, 0, 1, 1, -1, -1), max_moves=1)
    [moves] = [found for found in evaluate(level, [1, 1, 0, 1, 1, 2, 2]).violations if found.rule == "moves"]
    assert (moves.items, moves.excess) == (("p1", "p2"), 1)


def test_a_nearly_full_partition_in_nanoseconds_is_analysed_at_once():
    tasks = {"fast": {"wcet": 10**9 - 1, "period": 10**9}, "slow": {"wcet": 10**9, "period": 10**18}}
    system = system_of(tasks=tasks, partitions={"p": {"frame": 1, "period": 1}})
    assert ima.check(system, {"tasks": dict.fromkeys(tasks, "p")}).slack == {"fast": 1, "slow": 0}


def test_a_task_that_runs_once_waits_through_a_split_window():
    partitions = {"fast": {"frame": 2, "period": 5}, "slow": {"frame": 6}}
    system = system_of(
        tasks={"a": {"wcet": 4, "deadline": 5}}, partitions=partitions, nodes={"n": {"frame": 10}}
    )
    design = ima.check(system, {"tasks": {"a": "slow"}, "partitions": dict.fromkeys(partitions, "n")})
    assert broken(design) == [("deadline", ("a",), 1)]


def test_rosace_has_its_known_response_times(shared, tmp_path):
    frames = {"plant": 1500, "log": 2200, "rest": 1200}
    document = {
        "tasks": str(shared / "ima" / "outside" / "rosace_tasks.csv"),
        "partitions": [{"name": name, "frame": frame} for name, frame in frames.items()],
        "nodes": [{"name": "n", "frame": 5000}],
    }
    (tmp_path / "rosace.json").write_text(json.dumps(document))
    system = ima.load(tmp_path / "rosace.json")
    known = {"ENGINE": 3663, "AIRCRAFT_DYN": 4213, "ELEVATOR": 4641, "LOGGING": 4800}
    tasks = {task.name: "plant" if task.name in known else "rest" for task in system.tasks} | {
        "LOGGING": "log"
    }
    design = ima.check(system, {"tasks": tasks, "partitions": dict.fromkeys(frames, "n")})
    assert design.feasible
    assert known.items() <= design.finish.items()


def test_unknown_names_in_an_allocation_are_refused():
    with pytest.raises(InputError, match=r"'t111' is not among .* 't11'\?\n.*p1: 'n11' is not among .* 'n1'"):
        ima.check(ima.example(), {"tasks": {"t111": "p1"}, "partitions": {"p1": "n11"}})
