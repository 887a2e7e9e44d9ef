"""A model's clean, certified and attacked accuracy, from each image's bracket."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from jaxattack.core.model import BlackBox, Model
from jaxattack.core.norms import Norm
from jaxattack.driver.bracketing import bracket_subject, warn_if_interrupted
from jaxattack.driver.brackets import AT_RADIUS, Bracket
from jaxattack.driver.subject import Subject, prepare
from jaxsweep.devices import Devices
from jaxsweep.errors import InputError
from jaxsweep.files import StrPath

FORMAT_VERSION = 1
DEFAULT_EPSILONS = {
    1: (1.0, 2.0, 5.0, 10.0, 20.0),
    2: (0.1, 0.25, 0.5, 1.0, 2.0),
    math.inf: (1 / 255, 2 / 255, 4 / 255, 8 / 255, 0.1),
}


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """What `evaluate` found: certified and attacked accuracy at any ε, as shares of all the images.

    The true robust accuracy lies between the two.
    """

    subject: Subject  # the model, images and labels
    bracket: Bracket
    epsilons: tuple[float, ...]

    @property
    def clean_accuracy(self) -> float:
        """The share of the images that are classified rightly."""
        return float(self.bracket.correct.mean())

    def certified_accuracy(self, epsilon: float) -> float:
        """The share that no change of size `epsilon` can misclassify."""
        return float(self._certified(epsilon).mean())

    def attacked_accuracy(self, epsilon: float) -> float:
        """The share with no example found within `epsilon`. An image with no fair try needs a certificate."""
        return float(self._standing(epsilon).mean())

    def class_name(self, index: int) -> str:
        names = self.subject.class_names
        return names[index] if index < len(names) else str(index)

    def summary(self) -> dict[str, Any]:
        """The figures, for all images and by class, as `jaxattack evaluate --json` prints them."""
        labels = self.subject.labels
        return {
            "version": FORMAT_VERSION,
            "model": self.subject.model.name,
            "data": self.subject.data_name,
            "norm": self.bracket.norm,
            **self._figures(np.ones(len(labels), bool)),
            "bound_method": self.bracket.bound_method,
            "statuses": _counts(self.bracket.status),
            "found_by": _counts(self.bracket.found_by),
            "attacks_finished": self.bracket.attacks_finished,
            "missing": self.bracket.missing,
            "notes": self.bracket.notes,
            "classes": [
                {"label": label, "name": self.class_name(label), **self._figures(labels == label)}
                for label in np.unique(labels).tolist()
            ],
        }

    def save(self, folder: StrPath, *, force: bool = False) -> None:
        """Write evaluation.json, images.csv, report.html and examples/*.png, in place of earlier results.

        Without `force`, a file there that is not our own unchanged output raises InputError.
        """
        from jaxattack.reports.evaluation_files import write_evaluation  # matplotlib is slow to import

        write_evaluation(folder, self, force)

    def _certified(self, epsilon: float) -> np.ndarray:
        return self.bracket.correct & (self.bracket.lower >= epsilon)

    def _standing(self, epsilon: float) -> np.ndarray:
        return (self.bracket.upper > epsilon * AT_RADIUS) | self._certified(epsilon)

    def _figures(self, chosen: np.ndarray) -> dict[str, Any]:
        found = self.bracket
        return {
            "images": int(chosen.sum()),
            "clean_accuracy": float(found.correct[chosen].mean()),
            "robustness": [
                {
                    "epsilon": epsilon,
                    "certified_accuracy": float(self._certified(epsilon)[chosen].mean()),
                    "attacked_accuracy": float(self._standing(epsilon)[chosen].mean()),
                    "proved_by": _counts(found.proved_by[chosen & self._certified(epsilon)]),
                    "broken_by": _counts(found.found_by[chosen & ~self._standing(epsilon)]),
                }
                for epsilon in self.epsilons
            ],
            "median_bracket": {
                "lower": _median(found.lower[chosen & found.correct]),
                "upper": _median(found.upper[chosen & found.correct]),
            },
        }


def _counts(names: np.ndarray) -> dict[str, int]:
    return dict(collections.Counter(sorted(filter(None, names))))


def _median(distances: np.ndarray) -> float:
    known = distances[~np.isnan(distances)]
    return float(np.median(known)) if known.size else math.nan


def evaluate(
    key: Array,
    model: Model | BlackBox,
    images: Any,
    labels: Any,
    norm: float = 2,
    epsilons: Sequence[float] | None = None,
    *,
    class_names: Sequence[str] | None = None,
    data_name: str | None = None,
    files: Sequence[str] | None = None,
    batch_size: int | None = None,
    devices: Devices = None,
    **options: Any,
) -> Evaluation:
    """Measure a model's clean, certified and attacked accuracy.

    Args:
        key: seeds the attacks.
        model: a `Model` or a `BlackBox`.
        images: (N, H, W, C), uint8 or floats in [0, 1].
        labels: (N,) class indices.
        norm: 1, 2 or `math.inf`.
        epsilons: the sizes of change to report at, with pixels in [0, 1]; by default five usual ones.
        class_names, data_name, files: for the report. `files` says where each image came from.
        batch_size: the most images in one call of the model.
        devices: JAX devices to spread each batch over.
        options: those of `bracket`, such as `method`, `time_limit` and `surrogate`.

    Returns:
        An `Evaluation`.

    >>> import jax, jaxattack as ja
    >>> model, (images, labels) = ja.load_model("mnist-mlp"), ja.load_data("digits", limit=4)
    >>> evaluation = ja.evaluate(jax.random.key(0), model, images, labels, epsilons=[5.0], method=None)
    >>> evaluation.clean_accuracy, evaluation.attacked_accuracy(5.0)
    (1.0, 0.0)
    """
    Norm.of(norm)
    subject = prepare(
        model, images, labels, batch_size, devices, class_names=class_names, files=files, data_name=data_name
    )
    evaluation = evaluate_subject(key, subject, norm, epsilons, **options)
    warn_if_interrupted(evaluation.bracket)
    return evaluation


def evaluate_subject(
    key: Array, subject: Subject, norm: float, epsilons: Sequence[float] | None, **options: Any
) -> Evaluation:
    """`evaluate`, on inputs that are prepared already."""
    chosen = np.unique(np.asarray(DEFAULT_EPSILONS.get(norm, ()) if epsilons is None else epsilons, float))
    if not (np.isfinite(chosen) & (chosen >= 0)).all():
        raise InputError(f"epsilons must be finite and at least 0, not {epsilons!r}")
    subject = subject.probed()
    found = bracket_subject(key, subject, norm, radii=chosen.tolist(), **options)
    return Evaluation(subject, found, tuple(chosen.tolist()))
