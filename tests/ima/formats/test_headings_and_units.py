"""Headings in any spelling, columns too important to ignore, and values that name their unit."""

import json
from decimal import Decimal

import pytest

import jaxopt_ima as ima
from jaxsweep.errors import InputError

PARTITIONS = [{"name": "p", "frame": 2, "period": 10}]


@pytest.fixture
def load(tmp_path):
    def call(table, name="tasks.csv", columns=None, **keys):
        (tmp_path / name).write_text(table, "utf-8")
        (tmp_path / "s.json").write_text(json.dumps({"tasks": name, "partitions": PARTITIONS, **keys}))
        return ima.load(tmp_path / "s.json", columns)

    return call


@pytest.mark.parametrize(
    "headings",
    [
        "name,wcet,period,Relative deadline,Release jitter",
        "TaskName,ExecutionTime,TaskPeriod,RelativeDeadline,Jitter",
        "TASK_ID,WCETms,PeriodMs,rel-deadline-ms,MAXJITTER",
        "Process,Worst-case execution time,Cycle time,TIME_CAPACITY,jitter",
    ],
)
def test_usual_headings_in_any_spelling(load, headings):
    [task] = load(f"{headings}\na,1,50,7,2").tasks
    assert (task.name, task.wcet, task.period, task.deadline, task.jitter) == ("a", 1, 50, 7, 2)


@pytest.mark.parametrize(
    ("heading", "cell"),
    [
        ("MaxLatency", "2"),
        ("D", "2"),
        ("Echtzeit (ms)", "2"),
        ("Limit", "2 ms"),
        ("Pinned to", "x"),
        ("Home", "p"),
    ],
)
def test_a_column_like_timing_or_a_rule_must_be_mapped_or_dismissed(load, heading, cell):
    table = f"name,wcet,period,{heading},Owner,Ticket,CPU\na,1,50,{cell},me,7,0"
    with pytest.raises(InputError, match=r"\A[^\n]*looks like (timing|a rule).*ignore=.*\Z"):
        load(table)
    dismissed = load(table, columns={"ignore": heading}).source.dismissed
    assert dismissed == tuple(f"{name} (tasks)" for name in (heading, "Owner", "Ticket", "CPU"))


def test_the_ways_to_map_and_to_dismiss(load, tmp_path):
    table = "name,wcet,period,D\na,1,50,2"
    assert load(table, columns={"deadline": "D"}).tasks[0].deadline == 2
    assert load(table, columns={"deadline": ""}).tasks[0].deadline is None
    document = {"tasks": "tasks.csv", "partitions": PARTITIONS, "columns": {"ignore": ["D"]}}
    (tmp_path / "s.json").write_text(json.dumps(document))
    assert ima.load(tmp_path / "s.json").tasks[0].deadline is None


def test_values_with_units_of_their_own(load, tmp_path):
    text = """
    tasks:
      - {name: a, wcet: 500 µs, period: 250ms, memory: 1MiB}
      - {name: b, wcet: 2ms, period: 1s, memory: 8KiB}
    partitions: [{name: p, frame: FRAME, period: 0.01s}]
    """

    def times(frame, more=""):
        (tmp_path / "s.yaml").write_text(text.replace("FRAME", frame) + more, "utf-8")
        system = ima.load(tmp_path / "s.yaml")
        assert [task.memory for task in system.tasks] == [1024, 8]
        return system.units.time, [str(value) for task in system.tasks for value in (task.wcet, task.period)]

    assert times("5", "units: {time: ms}") == ("ms", ["0.5", "250", "2", "1000"])
    assert times("5ms") == ("µs", ["500", "250000", "2000", "1000000"])
    with pytest.raises(InputError, match=r"frame: 5 names no unit.*set units\.time"):
        times("5")
    tasks = load("name;wcet;Period (ms)\na;0,5ms;250\nb;1;1 s").tasks
    assert [(task.wcet, task.period) for task in tasks] == [(Decimal("0.5"), 250), (1, 1000)]


def test_a_unit_in_a_heading_is_never_dropped(load):
    [task] = load('name;"WCET (usecs, measured)";Period (m s)\na;1.500,0;2.000', units={"time": "ms"}).tasks
    assert (task.wcet, task.period) == (1.5, 2000)
    with pytest.raises(InputError, match="can't convert period from 10 ms to ms"):
        load("name,wcet,Period (10 ms)\na,1,5", units={"time": "ms"})


def test_a_table_saved_as_text(load):
    expected = load("name,wcet,period\nnav,1,50\nlog,2,80")
    assert load("name\twcet\tperiod\nnav\t1\t50\nlog\t2\t80\n", "tasks.txt") == expected
    assert load("name  wcet  period \nnav      1      50\nlog      2      80\n", "tasks.txt") == expected
    with pytest.raises(InputError, match="row 2: fewer cells than headings"):
        load("name wcet deadline period\nnav 1 50\n", "tasks.txt")


def test_a_folder_states_its_priority_order(tmp_path):
    (tmp_path / "tasks.txt").write_text("Task\tWCET\tPeriod\tPrio\ngyro\t1\t4\t1\nlog\t5\t40\t2\n")
    (tmp_path / "partitions.csv").write_text("name,frame,period\np,10,10\n")
    (tmp_path / "README.txt").write_text("Draft")
    with pytest.raises(InputError, match="priority_order"):
        ima.load(tmp_path)
    (tmp_path / "settings.csv").write_text("Author,me\nPriority order,smallest-first\n")
    assert ima.load(tmp_path).priority_order == "smallest-first"


def test_a_table_of_fixed_headings_is_converted_or_refused(tmp_path):
    from jaxopt_ima.formats.gathering import read_table

    (path := tmp_path / "windows.csv").write_text("Partition;Start (us);Duration\n'=p;1500;0,5 s\n")
    keys = ["partition"], ["start", "duration"], ["node"]
    assert read_table(path, *keys, "ms") == [{"partition": "=p", "start": Decimal("1.5"), "duration": 500}]
    with pytest.raises(InputError, match="row 2: start is in us"):
        read_table(path, *keys)
