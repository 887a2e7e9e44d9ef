"""What `bracket` returns: for each image, a proof below and an example above its distance to an error."""

import dataclasses
from typing import Self

import numpy as np

from jaxattack.core.norms import Norm
from jaxattack.driver.results import VERDICTS, AttackResult
from jaxattack.driver.subject import Subject

AT_RADIUS = 1 + 1e-5
"""An example that was placed at a radius exactly may measure this much more."""


@dataclasses.dataclass
class Bracket:
    """For each image, `lower` and `upper` bounds on the least change that misclassifies it."""

    norm: float
    lower: np.ndarray  # the certified radius; 0 if the image is misclassified or nothing was proved
    upper: np.ndarray  # the example's distance; 0 if misclassified, inf if none was found, NaN if no fair try
    adversarial: np.ndarray  # (N, H, W, C): the closest example found, or else the clean image
    status: np.ndarray  # the attacks' verdict: a key of `results.STATUSES`
    predicted: np.ndarray  # the class of the clean image
    adversarial_class: np.ndarray  # the class of `adversarial`
    correct: np.ndarray  # whether the clean image is classified rightly
    found_by: np.ndarray  # the attack that found `adversarial`, or ""
    proved_by: np.ndarray  # the method that proved `lower`, or ""
    bound_method: str | None = None  # the bounds that were tried on every image
    missing: list[str] = dataclasses.field(default_factory=list)  # in words, what could not be done and why
    notes: list[str] = dataclasses.field(default_factory=list)  # what else a reader should know
    attacks_finished: bool = True  # false if the time limit or Ctrl-C cut them short
    interruption: BaseException | None = None  # Ctrl-C

    @classmethod
    def unexamined(cls, norm: float, subject: Subject) -> Self:
        """What the clean pass alone tells."""
        finite, predicted, correct, count = (
            subject.finite,
            subject.predicted,
            subject.correct,
            len(subject.labels),
        )
        status = np.where(correct, "interrupted", np.where(finite, "misclassified", "bad_scores")).astype(
            object
        )
        lower, upper = np.zeros(count), np.where(finite & ~correct, 0.0, np.nan)
        found_by, proved_by = np.full((2, count), "", object)
        return cls(
            norm,
            lower,
            upper,
            subject.images.copy(),
            status,
            predicted,
            predicted.copy(),
            correct,
            found_by,
            proved_by,
        )

    @property
    def success(self) -> np.ndarray:
        """Where (N,) an example was found and confirmed."""
        return self.status == "success"

    def undecided(self, radius: float | np.ndarray) -> np.ndarray:
        """Which images (N,) have neither a proof nor an example at `radius`, one number or one an image."""
        return self.correct & (self.lower < radius) & ~(self.upper <= radius * AT_RADIUS)

    def enter_attack(
        self, rows: np.ndarray, images: np.ndarray, result: AttackResult, name: str
    ) -> np.ndarray:
        """Keep what an attack on `rows` has improved, and tell which of them (len(rows),) came closer."""
        open_ = self.correct[rows] & np.isnan(self.upper[rows]) & (result.status != "interrupted")
        self.status[rows[open_]] = np.where(result.success, "not_found", result.status)[open_]
        self.upper[rows[open_]] = np.where(np.isin(result.status[open_], VERDICTS), np.inf, np.nan)
        closer, won = np.zeros(len(rows), bool), result.success
        closer[won] = self.enter_examples(
            rows[won], images, result.adversarial[won], result.predicted[won], name
        )
        return closer

    def enter_examples(
        self, rows: np.ndarray, images: np.ndarray, examples: np.ndarray, classes: np.ndarray, name: str
    ) -> np.ndarray:
        """Keep those of the confirmed examples for `images[rows]` that are closer than the ones so far."""
        distance = Norm.of(self.norm).distances(images[rows], examples)
        closer = ~(distance >= self.upper[rows])
        rows = rows[closer]
        self.upper[rows], self.adversarial[rows] = distance[closer], examples[closer]
        self.adversarial_class[rows], self.found_by[rows], self.status[rows] = (
            classes[closer],
            name,
            "success",
        )
        self._require_order()
        return closer

    def enter_proofs(self, rows: np.ndarray, radii: np.ndarray, name: str) -> None:
        """Keep those of the certified radii of `rows` that are larger than the ones so far."""
        larger = radii > self.lower[rows]
        self.lower[rows[larger]], self.proved_by[rows[larger]] = radii[larger], name
        self._require_order()

    def _require_order(self) -> None:
        if (inside := np.flatnonzero(self.upper < self.lower)).size:
            raise RuntimeError(
                f"a bound is wrong: image {inside[0]} has an example inside its certified radius"
            )
