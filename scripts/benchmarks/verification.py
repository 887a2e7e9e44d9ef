"""`verify` on the adversarially trained networks of the verification papers.

    python -m scripts.benchmarks.verification mnist|cifar10 [SECONDS] [FILE]

counts the verdicts on a network's 200 images, with SECONDS each (30). It resumes from FILE, if one is given.
"""

import collections
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxattack as ja
from jaxsweep.files import write_json
from scripts import SHARED
from scripts.benchmarks.harness import Row, timed
from scripts.samples import rightly_classified

NETWORKS = {"mnist": ("mnist_cnn_a_adv", 0.3), "cifar10": ("cifar10_cnn_a_mix", 2 / 255)}
SAVED_EVERY = 25  # images


def problem(data: str, count: int) -> tuple[Any, Any, Any, float]:
    name, epsilon = NETWORKS[data]
    images, labels = ja.load_data(SHARED / f"models/robust/{data}_200.npz", limit=count)
    return ja.load_model(SHARED / f"models/robust/{name}.onnx"), images, labels, epsilon


def tally(statuses: Any) -> str:
    return ", ".join(f"{count} {status}" for status, count in sorted(collections.Counter(statuses).items()))


def case_verify() -> Iterator[Row]:
    for data, (name, _) in NETWORKS.items():
        given = problem(data, 24)
        first, warm, status = timed(lambda given=given: ja.verify(*given, work=1e11).status.tolist(), 1)
        yield Row(f"{name}, 24 images, 10¹¹ operations each", "verify", first, warm, tally(status))


def case_certify_complete() -> Iterator[Row]:
    model = ja.load_model("mnist-mlp")
    images, labels = rightly_classified(model, *ja.load_data("digits", limit=32), 8)
    for method in ("tight", "complete"):
        first, warm, radius = timed(lambda m=method: ja.certify(model, images, labels, method=m).radius, 0)
        yield Row(
            f"mnist-mlp, L2, 8 {method} radii", "certify", first, warm, f"mean radius {radius.mean():.4g}"
        )


def count_verdicts(data: str, seconds: str = "30", file: str | None = None) -> None:
    model, images, labels, epsilon = problem(data, 200)
    statuses = json.loads(Path(file).read_text()) if file and Path(file).exists() else []
    for first in range(len(statuses), len(images), SAVED_EVERY):
        some = slice(first, first + SAVED_EVERY)
        statuses += ja.verify(
            model, images[some], labels[some], epsilon, time_limit=float(seconds)
        ).status.tolist()
        if file:
            write_json(Path(file), statuses)
        print(f"{len(statuses)} images: {tally(statuses)}", flush=True)


if __name__ == "__main__":
    count_verdicts(*sys.argv[1:])
