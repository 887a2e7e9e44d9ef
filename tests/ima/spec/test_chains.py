"""Messages, chains and further resources; and exported designs under a simulation of the whole system."""

import bisect
import itertools
import json
import random
from fractions import Fraction
from xml.etree import ElementTree

import pytest

import jaxopt_ima as ima
from jaxopt_ima.spec.generator import planted
from jaxsweep.errors import InputError
from tests.ima.simulation import openings, run, usable_ticks

PLACES = {"tasks": {"a": "p", "b": "q", "c": "q"}, "partitions": {"p": "m", "q": "n"}}


def pipeline(deadline=200, stated=None, **rest):
    """a, b and c in a row, where b and c share a partition."""
    tables = {
        "tasks": [{"name": name, "wcet": 2, "period": period} for name, period in zip("abc", (20, 20, 40))],
        "partitions": [{"name": name, **(stated or {})} for name in "pq"],
        "nodes": [{"name": name, "tick": 1, "switch": 1} for name in "mn"],
        "messages": [{"from": "a", "to": "b", "delay": 3}, {"from": "b", "to": "c", "delay": 5}],
        "chains": [{"name": "flow", "tasks": ["a", "b", "c"], "deadline": deadline}],
    }
    return tables | rest


def test_a_chain_adds_periods_responses_and_the_messages_that_cross_nodes():
    system = ima.System(**pipeline(126, {"frame": 6, "period": 20}))
    apart = ima.check(system, PLACES)
    assert apart.finish == {"a": 17, "b": 17, "c": 19}
    assert [(fault.rule, fault.items, fault.excess) for fault in apart.violations] == [
        ("chain", ("flow",), 10)
    ]
    document = apart.document()
    assert document["chains"] == [
        {"chain": "flow", "latency": 136, "deadline": 126, "slack": -10, "tasks": [*"abc"]}
    ]
    assert document["partitions"]["communication_delay"] == 3
    beside = ima.check(system, PLACES | {"partitions": {"p": "n", "q": "n"}})
    assert (beside.chains, beside.document()["partitions"]["communication_delay"]) == ({"flow": 133}, 0)


def test_derived_budgets_grow_as_far_as_a_chain_needs():
    designs = [ima.check(ima.System(**pipeline(deadline)), PLACES) for deadline in (200, 140, 120, 105, 90)]
    assert [design.feasible for design in designs] == [True] * 4 + [False]
    loads = [sum(design.loads.values()) for design in designs[:4]]
    assert loads == sorted(set(loads))
    for design, name in itertools.product(designs[:4], "pq"):
        budgets = {key: budget._asdict() for key, budget in design.budgets.items()}
        budgets[name]["frame"] -= 1
        assert not ima.check(
            design.system, PLACES | {"budgets": json.loads(json.dumps(budgets, default=int))}
        )


def test_a_chains_partition_may_also_hold_a_task_that_runs_once():
    tables = pipeline(140)
    tables["tasks"].append({"name": "start", "wcet": 1, "deadline": 90})
    assert ima.check(ima.System(**tables), PLACES | {"tasks": PLACES["tasks"] | {"start": "p"}})


def test_resources_count_as_memory_does_and_pass_through_partitions_that_state_none(tmp_path):
    tables = pipeline(stated={"frame": 6, "period": 20, "resources": {"ports": 2}})
    for task in tables["tasks"]:
        task["resources"] = {"power": 5, "ports": 1.5}
    tables["nodes"][1] |= {"resources": {"power": 12, "ports": 4}, "cap": 0.75}
    design = ima.check(ima.System(**tables), PLACES)
    assert {(fault.rule, fault.bin): fault.excess for fault in design.violations} == {
        ("ports", "q"): 1,
        ("ports", "m"): 2,
        ("power", "m"): 5,
        ("power", "n"): 1,
    }
    ima.write_results(tmp_path, design)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("<th>power</th>", "10 of 12", "<h2>Chains"))


def test_tables_give_resources_messages_and_chains(tmp_path):
    tables = {
        "tasks": "Task,WCET,Period,Power (W),resources.ports\na,2,20,5,\nb,2,20,1.5,1\nc,2,40,-,2",
        "partitions": "Name\np\nq",
        "nodes": "Name,Tick,Switch,Resources\nm,1,1,power: 12; ports: 4\nn,1,1,power=9",
        "messages": "From,To,Delay\na,b,3\nb,c,5",
        "chains": "Name,Tasks,Deadline\nflow,a -> b -> c,200",
    }
    for name, text in tables.items():
        (tmp_path / f"{name}.csv").write_text(text)
    expected = pipeline()
    amounts = [
        {"power": 5},
        {"power": 1.5, "ports": 1},
        {"ports": 2},
        {"power": 12, "ports": 4},
        {"power": 9},
    ]
    for row, own in zip([*expected["tasks"], *expected["nodes"]], amounts):
        row["resources"] = own
    assert ima.load(tmp_path) == ima.System(**expected)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            {"messages": [{"from": "a", "to": "p", "delay": 1}]},
            "'p' is not among the tasks, but among the partitions",
        ),
        ({"chains": [{"name": "x", "tasks": ["a", "d"], "deadline": 9}]}, "'d' is not among the tasks"),
        ({"tasks": [{"name": name, "wcet": 1, "deadline": 5} for name in "abc"]}, "'a' has no period"),
        ({"nodes": []}, "frame: missing; it is derived only in a system with tasks and nodes"),
        ({"nodes": [{"name": "n", "resources": {"memory": 1}}]}, "a field of its own"),
        (
            {
                "nodes": [{"name": "n", "resources": {"ports": 1}}],
                "partitions": [{"name": "p", "resources": {"port": 1}}],
            },
            "did you mean 'ports'",
        ),
    ],
)
def test_wrong_messages_chains_and_resources_are_refused(tmp_path, change, cause):
    (tmp_path / "s.json").write_text(json.dumps(pipeline(**change)))
    with pytest.raises(InputError, match=cause):
        ima.load(tmp_path / "s.json")


@pytest.mark.parametrize("seed", range(3))
def test_a_generated_unsized_system_has_the_design_that_it_was_built_around(seed):
    document, allocation = planted(seed, 24, 6, 2, 0.1, False, True, True)
    system = ima.System.model_validate(document)
    assert system.derived and system.chains and system.messages and system.replicas
    assert ima.check(system, allocation)


def random_system(draw):
    tasks = []
    for index in range(6):
        period = draw.choice([20, 30, 40, 60, 75, 120])
        task = {"name": f"t{index}", "wcet": draw.randint(1, period // 10), "period": period}
        tasks.append(
            task | draw.choice([{}, {}, {"jitter": 4}, {"release": "window"}, {"deadline": period + 9}])
        )
        tasks[-1] |= {"period": 60} if "release" in tasks[-1] else {}
    path = draw.sample(tasks, 3)
    names, periods = [task["name"] for task in path], sum(task["period"] for task in path)
    system = ima.System(
        tasks=tasks,
        partitions=[{"name": f"p{index}"} for index in range(4)],
        nodes=[{"name": name, "tick": 1, "switch": 1} for name in "mn"],
        messages=[{"from": a, "to": b, "delay": draw.randint(1, 5)} for a, b in itertools.pairwise(names)],
        chains=[{"name": "c", "tasks": names, "deadline": int(periods * draw.uniform(1.4, 1.9))}],
        units={"time": "ms"},
    )
    holders = {task["name"]: f"p{draw.randrange(4)}" for task in tasks}
    return system, {"tasks": holders, "partitions": {f"p{index}": draw.choice("mn") for index in range(4)}}


def exported_tables(design):
    """Each partition's windows, period and major frame in ms, as the XML gives them."""
    for node in (node for node, windows in design.windows.items() if windows):
        module = ElementTree.fromstring(ima.configuration(design, node)).find("Module_Schedule")

        def ms(element, name):
            return int(Fraction(element.get(f"{name}Seconds")) * 1000)

        for own in module:
            windows = [(ms(row, "WindowStart"), ms(row, "WindowDuration")) for row in own]
            yield own.get("PartitionName"), windows, ms(own, "Period"), ms(module, "MajorFrame")


def simulated_jobs(design, draw, span=1200):
    """By task, the arrival, release and finish of each job, with random phases and jitters."""
    tasks, jobs = {task.name: task for task in design.system.tasks}, {}
    for name, windows, period, frame in exported_tables(design):
        rows = sorted(
            (row for row in design.task_rows() if row["partition"] == name), key=lambda row: -row["priority"]
        )
        opens, own = list(itertools.islice(openings(windows, frame, period), span // period)), []
        for row in rows:
            task, every = tasks[row["task"]], row["period"]
            arrivals = (
                opens[:: every // period] if task.at_window else range(draw.randrange(every), span, every)
            )
            own += [(row, time, time + draw.choice([0, int(task.jitter)])) for time in arrivals]
        ends = run(
            usable_ticks(windows, frame, 1),
            [(release, row["wcet"]) for row, _, release in own],
            0,
            span + 150,
        )
        for (row, arrival, release), end in zip(own, ends):
            jobs.setdefault(row["task"], []).append((arrival, release, end))
    return jobs


def test_exported_windows_meet_every_deadline_and_chain_that_check_accepts():
    draw, accepted, closest = random.Random(0), 0, 0
    for _ in range(25):
        if not (design := ima.check(*random_system(draw))):
            continue
        accepted, system = accepted + 1, design.system
        node = {
            task: design.allocation["partitions"][holder]
            for task, holder in design.allocation["tasks"].items()
        }
        for candidate in (design, design.spread()) if accepted < 5 else (design,):
            jobs, chain = simulated_jobs(candidate, draw), system.chains[0]
            for task in system.tasks:
                assert (
                    max(end - arrival for arrival, _, end in jobs[task.name])
                    <= candidate.finish[task.name]
                    <= task.due
                )
            delays = [0, *(int(row.delay) * (node[row.source] != node[row.to]) for row in system.messages)]
            for event in range(150, 500):
                time = event
                for name, delay in zip(chain.tasks, delays):  # a job may read as early as its release
                    time = jobs[name][bisect.bisect_left(jobs[name], time + delay, key=lambda job: job[1])][2]
                assert time - event <= candidate.chains["c"] <= chain.deadline
                closest = max(closest, (time - event) / candidate.chains["c"])
    assert accepted > 15
    assert closest > 0.8
