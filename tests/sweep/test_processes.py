"""Sweeps from the command line: killed, on several devices, and in several processes."""

import csv
import os
import random
import socket
import subprocess
import sys
import time

import pytest

SWEEPS = {
    "jaxopt_ima": "--algorithm msq-mode --level partitions --population 12 --seeds 60 "
    "--vary generations=5,200 --chunk-size 6",
    "jaxattack": "--attack pgd --set steps=5 --set norm=2 --vary epsilon=1,2 --limit 12 --chunk-size 6",
}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path_factory.mktemp("xla")), "JAX_PLATFORMS": "cpu"}

    def begin(package, out, *more, devices=1):
        line = [sys.executable, "-m", package, "sweep", *SWEEPS[package].split(), "--out", str(out), *more]
        environment = {**os.environ, **cache, "JAX_NUM_CPU_DEVICES": str(devices)}
        return subprocess.Popen(line, env=environment, stdout=subprocess.DEVNULL)

    return begin


@pytest.fixture(scope="module")
def left_alone(start, tmp_path_factory):
    folders = {package: tmp_path_factory.mktemp(package) for package in SWEEPS}
    assert [start(package, folder).wait() for package, folder in folders.items()] == [0, 0]
    return {package: rows(folder) for package, folder in folders.items()}


def rows(folder):
    lines = csv.DictReader((folder / "results.csv").read_text().splitlines())
    return [{name: value for name, value in line.items() if "seconds" not in name} for line in lines]


def assert_same(package, found, expected):
    if package == "jaxattack":
        found, expected = (
            [{name: float(v) if "." in v else v for name, v in row.items() if name != "l0"} for row in table]
            for table in (found, expected)
        )
        expected = [pytest.approx(row, abs=1e-3) for row in expected]
    assert found == expected


@pytest.mark.slow
def test_a_killed_sweep_resumes_to_the_same_rows_and_repeats_no_finished_chunk(start, left_alone, tmp_path):
    def chunks():
        return {path.name: path.stat().st_mtime_ns for path in tmp_path.glob("chunks/*.npz")}

    kept, moments = {}, random.Random(0)
    for _ in range(2):
        process, wanted = start("jaxopt_ima", tmp_path), len(kept) + moments.randint(1, 5)
        while len(chunks()) < wanted and process.poll() is None:
            time.sleep(0.001)
        process.kill()
        process.wait()
        kept = chunks() | kept
    assert kept and start("jaxopt_ima", tmp_path).wait() == 0
    assert kept.items() <= chunks().items()
    assert rows(tmp_path) == left_alone["jaxopt_ima"]


@pytest.mark.parametrize("package", SWEEPS)
@pytest.mark.slow
def test_four_devices_give_the_same_rows(package, start, left_alone, tmp_path):
    assert start(package, tmp_path, devices=4).wait() == 0
    assert (tmp_path / "manifest.json").read_text().count('"cpu"') == 4
    assert_same(package, rows(tmp_path), left_alone[package])


@pytest.mark.parametrize("package", SWEEPS)
@pytest.mark.slow
def test_two_processes_give_the_same_rows(package, start, left_alone, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    joined = ["--coordinator", address, "--processes", "2", "--process"]
    processes = [start(package, tmp_path, *joined, str(index)) for index in range(2)]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    assert '"processes": 2' in (tmp_path / "manifest.json").read_text()
    assert_same(package, rows(tmp_path), left_alone[package])
