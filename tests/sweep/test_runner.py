"""The runner, on a job whose rows are known."""

import csv
import errno
import json
import os
import shutil
from pathlib import Path

import filelock
import numpy as np
import pytest
from scipy import stats

import jaxsweep
from jaxsweep import InputError
from jaxsweep.runs import runner
from jaxsweep.runs.job import RUNS, Block, Job, Measure

VALUES = np.random.default_rng(0).normal(size=20)


def job(started=None, fail_at=None, **arguments):
    def start(first, last, size):
        if first == fail_at:
            raise KeyboardInterrupt
        if started is not None:
            started.append(first)
        values = VALUES[first:last]
        extras = {"run": np.flatnonzero(values > 0), "value": values[values > 0]}
        return lambda: {RUNS: {"value": values, "positive": values > 0}, "extras": extras}

    cells = [{"name": "=1+1", "rate": 0.5}, {"name": "<script>$x^$", "rate": np.inf}]
    measures = [Measure("value"), Measure("positive")]
    return Job("test", arguments, [Block(cells, 20, 20, lambda: 4, start)], ["name"], ["rate"], measures, "")


def test_a_folder_holds_the_rows_and_their_intervals(tmp_path):
    runner.run(job(), tmp_path)
    sweep = jaxsweep.load(tmp_path)
    np.testing.assert_array_equal(sweep.rows["value"], VALUES)
    assert list(sweep.rows["rate"]) == [0.5] * 10 + [np.inf] * 10
    assert [list(each["value"]) for each in sweep.each("extras")] == [[v] * int(v > 0) for v in VALUES]
    assert list(sweep.of(6, "extras")["value"]) == [VALUES[6]]
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert [float(row["value"]) for row in rows] == list(VALUES) and rows[0]["name"] == "'=1+1"
    assert "<script>" not in (tmp_path / "summary.html").read_text()
    assert (tmp_path / "summary-rate.png").exists()

    first = next(csv.DictReader((tmp_path / "summary.csv").read_text().splitlines()))
    student = stats.ttest_1samp(VALUES[:10], 0).confidence_interval()
    wilson = stats.binomtest(int((VALUES[:10] > 0).sum()), 10).proportion_ci(method="wilson")
    for column, interval in (("value", student), ("positive", wilson)):
        assert [float(first[f"{column}_{end}"]) for end in ("low", "high")] == pytest.approx(list(interval))


def test_a_stopped_sweep_resumes_with_its_own_chunks(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        runner.run(job(fail_at=12), tmp_path)
    partial = jaxsweep.load(tmp_path)
    assert not partial.complete and len(partial.rows["run"]) == 12
    started = []
    sweep = runner.run(job(started), tmp_path, chunk_size=7)
    assert started == [12, 16] and sweep.complete
    np.testing.assert_array_equal(sweep.rows["value"], VALUES)


def test_a_full_disk_is_named_and_loses_no_finished_chunk(tmp_path, monkeypatch):
    def fsync(descriptor):
        if len(list(tmp_path.glob("chunks/*.npz"))) == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space left.*chunks"):
        patch.setattr(os, "fsync", fsync)
        runner.run(job(), tmp_path)
    assert len(list((tmp_path / "chunks").iterdir())) == 2
    started = []
    runner.run(job(started), tmp_path)
    assert started == [8, 12, 16]


def test_another_sweep_is_refused_with_the_difference(tmp_path):
    runner.run(job(method={"rate": 1}), tmp_path)
    with pytest.raises(InputError, match=r"method\.rate is 1 there and 2 here"):
        runner.run(job(method={"rate": 2}), tmp_path)


def test_a_folder_in_use_is_refused(tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="another process"):
        runner.run(job(), tmp_path)


def test_files_that_no_sweep_wrote_are_kept(tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(InputError, match=r"results\.csv"):
        runner.run(job(), tmp_path)
    assert (tmp_path / "results.csv").read_text() == "mine"


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="format 2"):
        jaxsweep.load(tmp_path)


def test_a_temporary_folder_goes_with_its_sweep():
    sweep = runner.run(job(), None)
    folder = sweep.folder
    assert len(sweep.rows["value"]) == 20
    del sweep
    assert not folder.exists()


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:100], lambda data: b"", lambda data: data.replace(VALUES[5].tobytes(), bytes(8))],
)
def test_a_damaged_chunk_is_named_and_then_computed_again(tmp_path, damage, monkeypatch):
    monkeypatch.setattr("jaxsweep.runs.summary.write_results", lambda *_: None)
    path = list(runner.run(job(), tmp_path).chunks())[1].path
    path.write_bytes(damage(path.read_bytes()))
    assert not jaxsweep.load(tmp_path).complete
    with pytest.raises(InputError, match=r"000000004\.npz is damaged"):
        list(jaxsweep.load(tmp_path).parts())
    started = []
    np.testing.assert_array_equal(runner.run(job(started), tmp_path).rows["value"], VALUES)
    assert started == [4]


def test_a_folder_of_the_first_release_opens_whole_and_is_not_resumed(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "old")
    sweep = jaxsweep.load(folder)
    written = list(csv.DictReader((folder / "results.csv").read_text().splitlines()))
    assert sweep.complete and len(written) == 4
    assert {name: list(map(str, column.tolist())) for name, column in sweep.rows.items()} == {
        name: [row[name] for row in written] for name in written[0]
    }
    assert [front["allocations"].shape for front in sweep.each("fronts")] == [
        (n, 7) for n in sweep.rows["points"]
    ]
    with pytest.raises(InputError, match="results differ"):
        runner.run(job(), folder)
    assert jaxsweep.load(folder).complete
