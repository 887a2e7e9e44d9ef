"""Designs that a simpler analysis judges wrongly, published systems, and the files of format 1."""

import json
from pathlib import Path

import pytest

import jaxopt_ima as ima
from jaxsweep.errors import InputError

FORMAT_1 = Path(__file__).with_name("format_1")
WHOLE = {"name": "p", "frame": 10, "period": 10}


def checked(tasks, partition=WHOLE, nodes=(), **rest):
    rows = [{"name": name, **row} for name, row in tasks.items()]
    system = ima.System(tasks=rows, partitions=[partition], nodes=nodes, **rest)
    places = {"partitions": {"p": nodes[0]["name"]}} if nodes else {}
    return ima.check(system, {"tasks": dict.fromkeys(tasks, "p"), **places})


def test_jitter_lets_two_jobs_of_a_more_urgent_task_crowd_together():
    design = checked(
        {"a": {"wcet": 2, "period": 5, "jitter": 2.5}, "b": {"wcet": 2, "period": 10, "deadline": 5.5}}
    )
    assert design.finish == {"a": 4.5, "b": 6}
    assert [(fault.items, fault.excess) for fault in design.violations] == [(("b",), 0.5)]


@pytest.mark.parametrize("period", [10, None])
def test_equal_priorities_delay_each_other(period):
    tasks = {
        name: {"wcet": wcet, "period": period, "deadline": 9, "priority": 7}
        for name, wcet in zip("ab", (1, 5))
    }
    design = checked(tasks)
    assert design.finish == {"a": 6, "b": 6}
    assert [row["priority"] for row in design.task_rows()] == [1, 1]


def test_a_partition_without_a_period_has_the_frame_of_its_own_node():
    nodes = [{"name": "quick", "frame": 8}, {"name": "slow", "frame": 80}]
    design = checked({"t": {"wcet": 2, "period": 8}}, {"name": "p", "frame": 3}, nodes)
    assert (design.feasible, design.finish) == (True, {"t": 7})


def test_release_at_the_window_spares_the_wait_but_not_the_switch():
    def design(switch=0, **task):
        nodes = [{"name": "n", "frame": 20, "switch": switch}]
        return checked({"t": {"wcet": 3, "period": 40, **task}}, {"name": "p", "frame": 5}, nodes)

    assert design().finish == design(offset=2).finish == {"t": 18}
    assert design(release="window").finish == {"t": 3}
    assert design(1, release="window").finish == {"t": 4}
    assert design(release="window", offset=4).finish == {"t": 18}
    assert [fault.rule for fault in design(release="window", period=50).violations] == ["periods"]


def test_tasks_that_run_once_must_fit_the_frame_less_the_switch():
    [fault] = checked(
        {"t": {"wcet": 10, "deadline": 99}}, WHOLE, [{"name": "n", "frame": 10, "switch": 1}]
    ).violations
    assert (fault.rule, fault.excess) == ("time", 1)


def test_priorities_against_the_deadlines_are_refused_until_their_order_is_stated(tmp_path):
    def loaded(**keys):
        tasks = [{"name": f"t{rank}", "wcet": 1, "period": 5 * rank, "priority": rank} for rank in (1, 2, 3)]
        (tmp_path / "s.json").write_text(json.dumps({"tasks": tasks, "partitions": [WHOLE], **keys}))
        return ima.check(ima.load(tmp_path / "s.json"), {"tasks": {task["name"]: "p" for task in tasks}})

    with pytest.raises(InputError, match="priority_order"):
        loaded()
    assert loaded(priority_order="smallest-first").finish["t1"] == 1
    assert loaded(priority_order="largest-first").finish["t1"] == loaded(version=1).finish["t1"] == 3


def test_the_published_allocation_of_a_flight_management_system_passes(shared):
    design = ima.check(ima.load(shared / "ima/real/fms.yaml"), shared / "ima/real/fms.allocation.json")
    assert (design.feasible, design.headroom) == (True, 1)


def test_papabench_fits_windows_whose_periods_do_not_divide_one_another(shared):
    system = ima.load(shared / "ima/real/papabench.yaml")
    slow = ("navigation", "altitude_control", "link_fbw_send", "irq_gps")
    tasks = {task.name: "slow" if task.name in slow else "fast" for task in system.tasks}
    assert ima.check(system, {"tasks": tasks, "partitions": {"fast": "mcu0", "slow": "mcu0"}})


@pytest.mark.parametrize("saved", ["allocation.json", "solution.json"])
def test_what_the_first_release_saved_opens_as_the_same_design(saved):
    design = ima.check(ima.load(FORMAT_1 / "system.json"), FORMAT_1 / saved)
    then = json.loads((FORMAT_1 / "check.json").read_bytes())
    assert design.feasible
    assert (design.window_rows(), design.task_rows()) == (then["windows"], then["tasks"]["timing"])
