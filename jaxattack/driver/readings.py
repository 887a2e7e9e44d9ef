"""Other usual readings of a model's inputs and of the labels, to find one that fits far better."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxattack.driver.subject import Subject

LEAST_GAIN = 0.05  # of the images: a smaller gain is not worth stopping for, however certain
SIGNIFICANCE = 2.5  # standard deviations in McNemar's test
SCREENED = 16  # misclassified images on which every reading is tried
FINALISTS, FINAL_IMAGES = 2, 256  # the best of those, and the images on which they are then compared
NORMALISATIONS = (  # white, mean and deviation, for RGB pixels in [0, 1]
    (255, (), ()),
    (1, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),  # ImageNet, in PyTorch
    (1, (0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),  # CIFAR-10
    (1, (0.1307,), (0.3081,)),  # MNIST
    (1, (0.5,), (0.5,)),  # Inception's [-1, 1]
    (255, (0.485, 0.458, 0.408), ()),  # ImageNet, in Caffe
)


class Reading(NamedTuple):
    """A preprocessing on top of the model's own."""

    bgr: bool = False
    white: int = 1
    mean: tuple[float, ...] = ()
    deviation: tuple[float, ...] = ()

    def __call__(self, images: np.ndarray) -> np.ndarray:
        mean, deviation = np.array(self.mean or 0, np.float32), np.array(self.deviation or 1, np.float32)
        images = (images - mean) * (self.white / deviation)
        return np.ascontiguousarray(images[..., ::-1]) if self.bgr else images

    @property
    def options(self) -> str:
        numbers = {"--mean": self.mean, "--deviation": self.deviation}
        words = [f"{option} {','.join(map(str, values))}" for option, values in numbers.items() if values]
        return " ".join(["--channels bgr"] * self.bgr + ["--input-range 255"] * (self.white == 255) + words)


class Better(NamedTuple):
    options: str  # of the commands, which ask for this reading
    before: float  # accuracies, on the same images
    after: float


def usual_readings(channels: int, order_unknown: bool, range_unknown: bool) -> list[Reading]:
    """The preprocessings that a model may expect, where nothing says that it doesn't."""
    ranges = [each for each in NORMALISATIONS if range_unknown and len(each[1]) in (0, 1, channels)]
    orders = [False, True] if order_unknown and channels == 3 else [False]
    return [Reading(bgr, *each) for bgr, each in itertools.product(orders, [(1, (), ()), *ranges])][1:]


def could_gain(subject: Subject) -> bool:
    """Whether enough images are misclassified for any reading to be far better."""
    return _far_better(subject.correct, np.ones_like(subject.correct))


def better_reading(
    subject: Subject, readings: list[Reading], labellings: Mapping[str, np.ndarray]
) -> Better | None:
    """The best of these preprocessings and other labels (by their options), if it is far better."""

    def right(reading: Reading, rows: np.ndarray) -> np.ndarray:
        logits = subject.scorer.logits(reading(subject.images[rows]), np.arange(len(rows)))
        return logits.argmax(1) == subject.labels[rows]

    def trials() -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        for options, labels in labellings.items():
            yield options, subject.correct, subject.predicted == labels
        wrong, rows = (
            _evenly(np.flatnonzero(~subject.correct), SCREENED),
            _evenly(np.arange(count), FINAL_IMAGES),
        )
        for reading in sorted(readings, key=lambda reading: -right(reading, wrong).sum())[:FINALISTS]:
            yield reading.options, subject.correct[rows], right(reading, rows)

    count = len(subject.labels)
    found = [
        Better(options, old.mean(), new.mean()) for options, old, new in trials() if _far_better(old, new)
    ]
    return max(found, key=lambda better: better.after, default=None)


def _far_better(before: np.ndarray, after: np.ndarray) -> bool:
    gain = int(after.sum() - before.sum())
    return gain >= LEAST_GAIN * len(before) and gain >= SIGNIFICANCE * math.sqrt(np.sum(before != after))


def _evenly(rows: np.ndarray, most: int) -> np.ndarray:
    return rows[:: math.ceil(len(rows) / most)]
