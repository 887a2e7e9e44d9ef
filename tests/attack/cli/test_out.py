"""`--out` beside, or inside, the user's data."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from jaxattack import load_data
from jaxattack.cli import main

# A black box: the brighter half of the image is its class. Nothing is compiled for it.
BOX = """
import numpy as np, jaxattack as ja
model = lambda: ja.BlackBox(lambda x: np.stack([x[:, :2].mean((1, 2, 3)), x[:, 2:].mean((1, 2, 3))], 1))
"""


@pytest.fixture
def attack(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("halves.py").write_text(BOX)
    for label, row in np.ndindex(2, 2):
        Path(f"own/{label}").mkdir(parents=True, exist_ok=True)
        image = np.repeat([130 + row, 120][:: 1 - 2 * label], 8).reshape(4, 4).astype(np.uint8)
        Image.fromarray(image).save(f"own/{label}/{row}.png")

    def call(*more):
        line = "attack --model halves:model --data own --queries 30 --attack square --epsilon 0.5 --json"
        monkeypatch.setattr(sys, "argv", ["jaxattack", *line.split(), *more])
        with mock.patch.dict(os.environ), pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capfd.readouterr()

    return call


def test_the_users_table_is_not_replaced_by_the_report(attack):
    Path("own/images.csv").write_text(table := "file,label\n0/0.png,0\n1/0.png,1\n")
    status, _, errors = attack("--out", "own")
    assert (status, Path("own/images.csv").read_text()) == (2, table)
    assert "--force" in errors


def test_a_report_inside_the_data_is_no_part_of_it(attack):
    before = load_data("own")
    status, output, _ = attack("--limit", "2", "--out", "own/report")
    assert (status, json.loads(output)["images"]) == (0, 2)
    assert list(Path("own/report/examples").glob("*.png"))
    np.testing.assert_equal(load_data("own"), before)
    for ledger in Path("own/report").glob(".*"):  # as the first release left it
        ledger.unlink()
    np.testing.assert_equal(load_data("own"), before)
