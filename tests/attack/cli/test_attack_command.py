"""`jaxattack attack`, run in this process on a black box that counts."""

import csv
import json
import sys
import types

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from jaxattack import BlackBox, Model
from jaxsweep.errors import InputError
from jaxsweep.ui.cli import application

COUNT = 12
RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(100, 156, (COUNT, 8, 9, 1)).astype(np.uint8)
NAMES = ("dark", "<b>light</b>")
SMALL = "--patch", "2", "--queries", "60", "--batch-size", "5"


def scores(images):
    """Only the pixel in row 2, column 6 matters."""
    brightness = images[:, 2, 6, 0] - 0.5
    return np.stack([-brightness, brightness], 1)


LABELS = scores(IMAGES / 255).argmax(1)


@pytest.fixture
def box(tmp_path, monkeypatch):
    """box.run(*options) runs the command; the model raises `box.failure` after `box.patience` images."""
    box = types.ModuleType("counted")
    box.batches, box.patience, box.failure = [], np.inf, None

    def predict(images):
        if sum(box.batches) >= box.patience:
            raise box.failure
        box.batches.append(len(images))
        return scores(images)

    box.model = BlackBox(predict, class_names=NAMES, name="<i>box</i>")
    monkeypatch.setitem(sys.modules, "counted", box)
    monkeypatch.setattr("os.environ", {})  # the command sets the compile cache's variables
    np.savez(tmp_path / "data.npz", images=IMAGES, labels=LABELS)
    line = ["attack", "--model", "counted:model", "--data", str(tmp_path / "data.npz")]
    app = application("jaxattack.cli", "")
    box.run = lambda *options: CliRunner().invoke(app, [*line, *map(str, options)], catch_exceptions=False)
    return box


def test_the_files_agree_with_the_model_and_with_each_other(box, tmp_path):
    out = tmp_path / "out"
    summary = json.loads(box.run(*SMALL, "--json", "--out", out).stdout)
    assert summary == json.loads((out / "attack.json").read_text())
    assert summary["total_queries"] == sum(box.batches) and max(box.batches) == 5
    with (out / "images.csv").open(newline="") as file:
        broken = [row for row in csv.DictReader(file) if row["status"] == "success"]
    assert len(broken) == summary["successes"] > COUNT / 2

    changed = np.zeros((8, 9), int)
    for row in broken:
        example, index = np.asarray(Image.open(out / row["png"])), int(row["index"])
        assert scores(example[None, :, :, None] / 255).argmax() != LABELS[index]
        assert int(row["patch_row"]) in (1, 2) and int(row["patch_column"]) in (5, 6)
        changed += example != IMAGES[index, :, :, 0]
    assert summary["map"] == changed.tolist()
    costs = np.array([int(row["queries"]) for row in broken])
    curve = summary["curve"]
    assert curve["success_rate"] == [np.sum(costs <= queries) / COUNT for queries in curve["queries"]]
    page = (out / "report.html").read_text()
    assert page.count("data:image/png") == 2 and "<i>" not in page


def test_the_terminal_shows_the_curve_and_the_map(box):
    text = box.run(*SMALL, "--quantize").stdout
    assert "Success against queries" in text
    assert text.split("Where the changes fell")[1].splitlines()[3].split()[6] == "#"


def test_a_target_leaves_its_own_images_out(box):
    summary = json.loads(box.run(*SMALL, "--quantize", "--json", "--target", "dark").stdout)
    assert [row["index"] for row in summary["results"]] == np.flatnonzero(LABELS == 1).tolist()
    assert {row["predicted"] for row in summary["results"] if row["success"]} == {0}


@pytest.mark.parametrize(("failure", "status"), [(KeyboardInterrupt(), 130), (ConnectionError("quota"), 1)])
def test_finished_images_are_saved_after_an_interruption(box, tmp_path, failure, status):
    box.patience, box.failure = 200, failure
    ran = box.run(*SMALL, "--out", tmp_path / "out")
    summary = json.loads((tmp_path / "out" / "attack.json").read_text())
    assert ran.exit_code == status and "unfinished" in ran.stderr
    assert 0 < summary["successes"] == len(list((tmp_path / "out" / "examples").iterdir()))
    assert summary["attacked"] + summary["statuses"]["interrupted"] == COUNT


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--attack ases", "did you mean 'as-es'"),
        ("--epsilon -1", "epsilon must be at least 0"),
        ("--attack square --norm 1", "norm must be one of"),
        ("--attack square --patch 3", "'patch' is no parameter"),
        ("--attack pgd", "needs gradients"),
        ("--target 2", "--target must be"),
        ("--queries 5 --set queries=6", "both"),
    ],
)
def test_bad_options_are_named(box, options, cause):
    with pytest.raises(InputError, match=cause):
        box.run(*options.split())


def test_out_changes_no_figure(box, tmp_path):
    """A change of under half a level decides some images, which no PNG file can show."""
    box.model = Model(lambda _, images: images[:, 2, 6] - 0.5 - 1.9 / 255, name="model")
    images = IMAGES.copy()
    images[:, 2, 6, 0] = [129, 129, 130, 130, 131, 140] * 2
    labels = (images[:, 2, 6, 0] > 129).astype(int)
    np.savez(tmp_path / "data.npz", images=images, labels=labels)
    options = "--attack", "bim", "--epsilon", "1.7/255", "--target", "0", "--json"
    plain, saved = (json.loads(box.run(*options, *more).stdout) for more in ((), ("--out", tmp_path / "out")))
    assert plain == saved and saved["successes"] == 6 and "notes" in saved
    assert np.load(tmp_path / "out" / "examples.npz")["index"].tolist() == [2, 3, 4, 8, 9, 10]
    with (tmp_path / "out" / "images.csv").open(newline="") as file:
        pngs = {int(row["index"]): row["png"] for row in csv.DictReader(file) if row["png"]}
    assert pngs == {index: f"examples/{index:05}_1_as_0.png" for index in (2, 3, 8, 9)}
