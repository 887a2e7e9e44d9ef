"""A model and its images, checked and classified once, as every driver takes them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxattack.core.inputs import LEVELS, as_images, as_labels
from jaxattack.core.model import BlackBox, Model
from jaxattack.driver.scoring import HALF_ROUNDING, ROUNDING, BlackBoxScorer, Scorer, scorer_for
from jaxattack.driver.stochastic import BATCH_NOTE, RANDOM_NOTE, differ
from jaxsweep.devices import Devices
from jaxsweep.errors import InputError

PROBED_QUERIES = 4  # a black box's queries may cost money


@dataclasses.dataclass(frozen=True)
class Subject:
    """What is attacked or certified. `prepare` makes one at the edge; nothing below checks it again."""

    scorer: Scorer
    images: np.ndarray  # float32 (N, H, W, C) in [0, 1]
    labels: np.ndarray  # int32 (N,)
    logits: np.ndarray  # (N, classes), of the clean images
    class_names: Sequence[str] = ()
    files: Sequence[str] | None = None  # where the images are photos
    model_name: str | None = None
    data_name: str | None = None
    guesses: Sequence[str] = ()  # what the files did not say, and was assumed

    @property
    def model(self) -> Model | BlackBox:
        """The classifier, which by now knows whether its scores are probabilities."""
        return self.scorer.model

    @property
    def predicted(self) -> np.ndarray:
        return self.logits.argmax(1)

    @property
    def finite(self) -> np.ndarray:
        return np.isfinite(self.logits).all(1)

    @property
    def correct(self) -> np.ndarray:
        return self.finite & (self.predicted == self.labels)

    @property
    def accuracy(self) -> float:
        return float(self.correct.mean())

    @property
    def notes(self) -> list[str]:
        """What a reader of the figures must know: each guess, and how the model is scored."""
        return [
            *self.guesses,
            *[RANDOM_NOTE] * self.scorer.random,
            *[BATCH_NOTE] * self.scorer.depends_on_batch,
        ]

    def take(self, rows: np.ndarray) -> "Subject":
        """The images at the indices `rows`, which may repeat."""
        arrays = {name: getattr(self, name)[rows] for name in ("images", "labels", "logits")}
        return dataclasses.replace(self, **arrays, files=self.files and [self.files[row] for row in rows])

    def quantized(self) -> "Subject":
        """The nearest 8-bit images. Only those that rounding changes are classified again."""
        images, logits = np.rint(self.images * LEVELS) / LEVELS, self.logits.copy()
        if (rows := np.flatnonzero((images != self.images).any((1, 2, 3)))).size:
            logits[rows] = self.scorer.judge(images, rows, self.labels[rows])
        return dataclasses.replace(self, images=images, logits=logits)

    def probed(self) -> "Subject":
        """Spend a few queries to find out whether a black box is random, or depends on its batch."""
        if not isinstance(box := self.model, BlackBox) or box.random or self.scorer.depends_on_batch:
            return self
        rows = np.arange(len(self.labels))[:PROBED_QUERIES]
        again = self.scorer.logits(self.images, rows)
        if not differ(again, self.logits[rows], HALF_ROUNDING):
            return self
        random = differ(self.scorer.logits(self.images, rows), again, ROUNDING)
        scorer = BlackBoxScorer(
            dataclasses.replace(box, random=random), self.scorer.batch_size if random else 1
        )
        scorer.depends_on_batch = not random
        return dataclasses.replace(
            self, scorer=scorer, logits=scorer.calibrate(self.images, self.labels, self.logits)
        )


def prepare(
    model: Model | BlackBox,
    images: Any,
    labels: Any,
    batch_size: int | None = None,
    devices: Devices = None,
    *,
    quantize: bool = False,
    class_names: Sequence[str] | None = None,
    **names: Any,
) -> Subject:
    """Check what a user passed, and classify the images: one query each.

    Args:
        images: (N, H, W, C), uint8 or floats in [0, 1].
        labels: (N,) class indices.
        batch_size: the most images in one call of the model.
        devices: JAX devices to spread each batch over.
        quantize: round the images to 8 bits first.
        class_names: one for each class; by default the model's.
        names: `files`, `model_name` and `data_name`, for reports.
    """
    require_model(model)
    images, labels = checked_inputs(model, images, labels, quantize)  # before any query is paid for
    scorer = scorer_for(model, images.shape[1:], batch_size, devices)
    return classify(
        scorer, images, labels, class_names=tuple(class_names or model.class_names or ()), **names
    )


def checked_inputs(model: Model | BlackBox, images: Any, labels: Any, quantize: bool) -> tuple[Any, Any]:
    """Images and labels as the drivers take them, rounded to 8 bits if asked or if the model needs it."""
    images = as_images(images, model.input_shape)
    images = np.rint(images * LEVELS) / LEVELS if quantize or model.whole_levels else images
    return images, as_labels(labels, len(images))


def classify(scorer: Scorer, images: np.ndarray, labels: np.ndarray, **names: Any) -> Subject:
    """The subject of inputs that are checked already."""
    logits = scorer.clean_logits(images)
    labels = as_labels(labels, *logits.shape)
    return Subject(scorer, images, labels, scorer.calibrate(images, labels, logits), **names)


def require_model(model: Any) -> None:
    if not isinstance(model, Model | BlackBox):
        raise InputError(f"model must be a Model or a BlackBox, not {type(model).__name__}: wrap it in one")
