"""`solve`, `check` and `export`, as a user runs them."""

import csv
import ctypes
import hashlib
import html
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import pytest
import xmlschema

import jaxopt_ima as ima
from jaxopt_ima.cli import main
from jaxopt_ima.solving.level_solver import LevelSolver
from jaxsweep.version import __version__

ROOT = Path(__file__).parents[3]
NAMES = ["Kabine Süd", "a<b&c", "=1+1", "<script>document.title='run'</script>", "[red]$x_$"]
ODD = {
    "name": NAMES[3],
    "tasks": [
        {"name": f"{name} task", "wcet": 1 + index, "deadline": 20} for index, name in enumerate(NAMES)
    ],
    "partitions": [{"name": name, "frame": 10} for name in NAMES[:4]],
    "nodes": [{"name": NAMES[4], "frame": 50}],
    "units": {"time": "ms"},
}


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """run("solve ...") gives the exit status, standard output and standard error, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def call(line, **documents):
        for name, document in documents.items():
            Path(f"{name}.json").write_text(json.dumps(document))
        monkeypatch.setattr(sys, "argv", ["jaxopt-ima", *shlex.split(line)])
        with mock.patch.dict(os.environ), pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capfd.readouterr()

    return call


def saved(path):
    return json.loads(Path(path).read_bytes())


def test_the_manuals_walk_through(run):
    shutil.copytree(ROOT / "examples", "examples")
    manual = (ROOT / "docs" / "scheduling.md").read_text(encoding="utf-8")
    for line in re.findall(r"^\$ jaxopt-ima (.*)", manual, re.MULTILINE):
        assert run(line)[0] == 0, line
    first, later = saved("design/allocation.json"), saved("next/allocation.json")
    nodes = {first["partitions"][first["tasks"][task]] for task in ("attitude_a", "attitude_b")}
    assert nodes == {ElementTree.parse(f"design/{node}.xml").getroot().get("ModuleName") for node in nodes}
    assert nodes == {"left", "right"}
    first = saved("examples/drone/certified.json")
    assert later["tasks"].keys() - first["tasks"].keys() == {"flight_recorder"}
    moved = [
        name
        for level in ("tasks", "partitions")
        for name in first[level]
        if first[level][name] != later[level][name]
    ]
    assert len(moved) <= 1
    cheapest = saved("design/solution.json")["partitions"]["front"][-1]["design"]
    assert saved("other/allocation.json") == {"version": 2, **cheapest}
    assert sum(first["budgets"][name] != budget for name, budget in later["budgets"].items()) == 1


def test_an_integrators_table_of_windows_is_checked_reported_and_exported(run):
    system = {
        "tasks": [{"name": "t", "wcet": 1, "period": 20, "deadline": 10}],
        "partitions": [{"name": "=p", "frame": 4}],
        "nodes": [{"name": "n", "frame": 20}],
        "units": {"time": "ms"},
    }
    assert run("check s.json a.json", s=system, a={"tasks": {"t": "=p"}, "partitions": {"=p": "n"}})[0] == 1
    Path("own.csv").write_text("Partition;Start (us);Duration (ms)\n=p;0;2,5\n=p;10000;1,5\n")
    status, output, _ = run("check s.json a.json --windows own.csv --json --out out")
    assert (status, json.loads(output)["tasks"]["timing"][0]["response_time"]) == (0, 9.5)
    for saved_form in ("out/allocation.json", "out/windows.csv"):
        assert run(f"check s.json {saved_form} --json")[1] == output
    assert 'WindowStartSeconds="0.01"' in run("export s.json own.csv")[1]
    page = Path("out/report.html").read_text(encoding="utf-8")
    digest = hashlib.sha256(Path("s.json").read_bytes()).hexdigest()
    parts = [
        "keeps every rule",
        "may grow by 50%",
        "<h2>Windows",
        "s.json",
        digest,
        __version__,
        "no switch is stated",
    ]
    assert sorted(parts, key=page.index) == parts


def test_rosace_from_its_unedited_table_to_xml(run, shared):
    outside = shared / "ima" / "outside"
    system = {
        "tasks": str(outside / "rosace_tasks.csv"),
        "partitions": [{"name": f"p{frame}", "frame": frame, "period": 5000} for frame in (1500, 2200, 1200)],
        "nodes": [{"name": "computer", "frame": 5000}],
    }
    status, output, _ = run("solve rosace.json --column wcet=Execution --json --out out", rosace=system)
    assert (status, json.loads(output)["tasks"]["status"]) == (0, "optimal")
    assert "LOGGING" in Path("out/report.html").read_text(encoding="utf-8")
    assert run("export rosace.json out/allocation.json --time-unit us --out node.xml")[0] == 0
    assert ElementTree.parse("node.xml").find("Module_Schedule").get("MajorFrameSeconds") == "0.005"
    xmlschema.validate("node.xml", outside / "arinc653-schema.xsd")


def test_names_stay_text_on_the_terminal_in_tables_and_in_a_browser(run, browser):
    status, output, _ = run("solve odd.json --out out", odd=ODD)
    assert status == 0
    with Path("out/windows.csv").open(encoding="utf-8") as file:
        assert [row["partition"] for row in csv.DictReader(file)] == [*NAMES[:2], "'=1+1", NAMES[3]]
    page = browser("out/report.html")
    assert all(name in output and f">{html.escape(name, quote=False)}<" in page for name in NAMES)
    assert "<script" not in page
    assert page.count('class="window"') == 4
    assert [source[:14] for source in re.findall(r'(?:src|href)="([^"]*)"', page)] == ["data:image/png"]


@pytest.mark.parametrize("lacking", ["tasks", "nodes"])
def test_a_missing_level_is_skipped(run, lacking):
    system = {key: value for key, value in ODD.items() if key != lacking}
    status, output, _ = run("solve system.json --json --out out", system=system)
    kept = ["partitions", "budgets", "frames", "windows"] if lacking == "tasks" else ["tasks"]
    assert (status, list(json.loads(output)["design"])) == (0, kept)
    assert run("check system.json out/allocation.json")[0] == 0


def test_no_allocation_says_why_and_spares_the_earlier_design(run):
    run("solve system.json --out out", system=ODD)
    before = Path("out/allocation.json").read_bytes()
    heavy = {**ODD, "tasks": [*ODD["tasks"], {"name": "heavy", "wcet": 12, "deadline": 20}]}
    status, output, _ = run("solve system.json --out out", system=heavy)
    assert status == 1
    assert all(text in output for text in ("infeasible", "conflict: heavy", "2 more frame", "2 too much"))
    assert Path("out/allocation.json").read_bytes() == before
    status, output, _ = run("check system.json out/least_violating.json --json")
    assert (status, [(found["rule"], found["excess"]) for found in json.loads(output)["violations"]]) == (
        1,
        [("time", 2)],
    )
    assert run("export system.json out/least_violating.json")[:2] == (1, "")


def test_a_new_task_moves_no_more_than_allowed(run):
    tasks = [{"name": name, "wcet": wcet, "deadline": 10} for name, wcet in zip("abc", (4, 4, 8))]
    system = {"tasks": tasks, "partitions": [{"name": name, "frame": 10} for name in "pq"]}
    system["nodes"] = [{"name": name, "frame": 20} for name in "mn"]
    old = {"tasks": {"a": "p", "b": "q", "gone": "q"}, "partitions": {"p": "m", "q": "m"}}
    status, output, _ = run("solve system.json --from old.json --json", system=system, old=old)
    assert (status, json.loads(output)["design"]) == (1, None)
    status, output, _ = run("solve system.json --from old.json --max-moves 1 --json --out out")
    assert (status, len(json.loads(output)["moves"])) == (0, 1)
    assert "moves: 1 move" in run("check system.json out/allocation.json --from old.json")[1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("solve missing.yaml", "missing.yaml: No such file"),
        ("solve system.json --max-moves 1", "needs --from"),
        ("solve system.json --column wect=C", "did you mean 'wcet'"),
        ("solve system.json --pick best", "--pick best: expected"),
        ("solve system.json --pick partitions=2", "has the points 1 to 1"),
        ("solve system.json --out system.json", "system.json: File exists"),
        ("check system.json system.json", "looks like a system"),
    ],
)
def test_bad_input_exits_with_2(run, line, cause):
    status, output, errors = run(line, system={key: ODD[key] for key in ("tasks", "partitions", "nodes")})
    assert (status, output) == (2, "")
    assert cause in errors
    assert len(errors.splitlines()) <= 2


def test_ctrl_c_in_solve_keeps_the_result_and_says_so(run, monkeypatch):
    exact = LevelSolver._exact

    def interrupted(solver, level, budget):
        outcome = exact(solver, level, budget)
        if level.kind == "partitions":
            solver.stop.interrupt.set()
        return outcome

    monkeypatch.setattr(LevelSolver, "_exact", interrupted)
    status, out, err = run("solve s.json --json --out o", s=ODD)
    assert (status, json.loads(out)["interrupted"]) == (130, True)
    assert "Interrupted" in err
    assert run("check s.json o/allocation.json")[0] == 0


def test_the_milp_solver_prints_nothing(shared, capfd):
    ima.solve(0, ima.load(shared / "faults/milp_prints.json"))
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == ""


def test_a_front_of_whole_designs_is_saved_picked_and_spread(run):
    tasks = [{"name": name, "wcet": 2, "period": 10} for name in "ab"]
    rows = {
        "tasks": tasks,
        "partitions": [{"name": "p"}, {"name": "q"}],
        "nodes": [{"name": "m"}, {"name": "n"}],
    }
    status, out, _ = run(
        "solve s.json --out o", s=rows | {"messages": [{"from": "a", "to": "b", "delay": 1}]}
    )
    assert (status, "Whole designs" in out) == (0, True)
    least = saved("o/allocation.json")
    assert len(set(least["partitions"].values())) == 2
    other = json.loads(run("check s.json o/solution.json --pick cost --json")[1])
    assert (other["feasible"], other["partitions"]["communication_delay"]) == (True, 0)
    spread = json.loads(run("solve s.json --spread --json")[1])["design"]
    assert spread["budgets"]["p"]["frame"] > least["budgets"]["p"]["frame"]
