"""`--out` loses no file, and leaves one design in a folder."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from jaxopt_ima.cli import main

SYSTEM = {
    "tasks": "tasks.csv",
    "partitions": [{"name": "p", "frame": 10}, {"name": "q", "frame": 100}],
    "nodes": [{"name": "m", "frame": 200}, {"name": "n", "frame": 200}],
    "units": {"time": "ms"},
}
TASKS = "name,wcet,deadline\na,4,20\nb,5,20\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("s.json").write_text(json.dumps(SYSTEM))
    Path("tasks.csv").write_text(TASKS)
    for name, node in ("apart", "n"), ("joined", "m"):
        places = {"tasks": {"a": "p", "b": "q"}, "partitions": {"p": "m", "q": node}}
        Path(f"{name}.json").write_text(json.dumps(places))

    def call(line):
        monkeypatch.setattr(sys, "argv", ["jaxopt-ima", *shlex.split(line)])
        with mock.patch.dict(os.environ), pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capfd.readouterr().err

    return call


def files(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def assert_needs_force(run, line, cause):
    before = files()
    status, errors = run(line)
    assert (status, files()) == (2, before)
    assert cause in errors and "--force" in errors
    assert run(f"{line} --force")[0] == 0
    assert files() != before


def test_a_closed_pipe_costs_neither_files_nor_the_exit_status(run):
    reader, writer = os.pipe()
    os.close(reader)
    line = [sys.executable, "-m", "jaxopt_ima", "solve", "s.json", "--out", "o"]
    assert subprocess.run(line, stdout=writer, stderr=writer).returncode == 0
    os.close(writer)
    assert {"solution.json", "allocation.json", "report.html"} <= {path.name for path in files("o")}


def test_ctrl_c_is_said_and_exits_with_130(run):
    with mock.patch("jaxopt_ima.cli.options.open_system", side_effect=KeyboardInterrupt):
        assert run("check s.json apart.json") == (130, "Interrupted.\n")


def test_users_files_are_replaced_only_with_force(run):
    Path("mine.yaml").write_text("my system")
    assert_needs_force(run, "generate --out mine.yaml", "mine.yaml is not recorded")
    assert run("generate --seed 1 --out mine.yaml")[0] == 0
    assert run("export s.json apart.json --out xml")[0] == 0
    Path("xml/m.xml").write_text("edited")
    assert_needs_force(run, "export s.json apart.json --out xml", "m.xml has been changed")
    assert run("check s.json apart.json --out c")[0] == 0
    assert_needs_force(run, "solve s.json --from c/allocation.json --out c", "allocation.json is an input")
    assert_needs_force(run, "export s.json joined.json --out tasks.csv", "tasks.csv")


def test_a_second_export_leaves_no_node_of_the_first(run):
    for node in "mn":
        run(f"export s.json apart.json --node {node} --out xml")
    assert {path.name for path in files("xml")} == {"m.xml", "n.xml"}
    run("export s.json joined.json --out xml")
    assert {path.name for path in files("xml")} == {"m.xml"}


def test_a_folder_holds_one_design(run):
    Path("tasks.csv").write_text(TASKS + "heavy,125,130\n")
    assert run("solve s.json --out o")[0] == 1
    Path("tasks.csv").write_text(TASKS)
    assert run("solve s.json --pick tasks=utilization --out o")[0] == 0
    assert not {"no_solution.json", "least_violating.json"} & {path.name for path in files("o")}
    assert (
        run("export s.json o/solution.json --out o")[0]
        == run("check s.json o/allocation.json --out o")[0]
        == 0
    )
    assert Path("o/solution.json").exists() and list(Path("o").glob("*.xml"))
    assert_needs_force(
        run, "check s.json o/solution.json --pick tasks=cost --out o", "solution.json is an input"
    )
    design, allocation = (
        json.loads(Path(f"o/{name}.json").read_text()) for name in ("solution", "allocation")
    )
    assert design["design"]["tasks"] == allocation["tasks"] == design["tasks"]["front"][-1]["allocation"]
    assert not list(Path("o").glob("*.xml"))


def test_a_folder_of_the_first_release_is_replaced_whole_with_force(run):
    run("check s.json apart.json --out o")
    for ledger in Path("o").glob(".*"):
        ledger.unlink()
    shutil.copy("joined.json", "o/least_violating.json")
    assert_needs_force(run, "solve s.json --out o", "not recorded")
    assert not Path("o/least_violating.json").exists()
    assert run("check s.json joined.json --out o")[0] == 0
