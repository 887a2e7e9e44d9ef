"""What `attack` returns."""

import dataclasses
from typing import Any

import numpy as np

from jaxattack.attacks.statuses import STATUSES as STATUSES
from jaxattack.core.norms import Norm

COLUMNS = ("status", "success", "correct", "predicted", "queries", "l0", "l1", "l2", "linf", "ssim", "floor")
VERDICTS = ("success", "not_found")
"""The statuses that follow a fair try at a rightly classified image."""


@dataclasses.dataclass(frozen=True)
class AttackResult:
    """What `attack` found, as NumPy arrays with one entry an image. Distances are on the scale of [0, 1]."""

    adversarial: np.ndarray  # (N, H, W, C): the example if `success`, else the best try or the clean image
    status: np.ndarray  # keys of STATUSES
    queries: np.ndarray  # images that the model scored, the clean pass and the re-check included
    correct: np.ndarray  # whether the clean image is classified rightly
    predicted: np.ndarray  # the class of `adversarial`
    l0: np.ndarray  # changed values: a colour pixel counts up to three times
    l1: np.ndarray
    l2: np.ndarray
    linf: np.ndarray
    ssim: np.ndarray
    floor: np.ndarray  # ε_NNS, where the attack asked for it; else 0
    margin: np.ndarray  # of `adversarial`, in units of logits: negative once it fools the model
    interruption: BaseException | None = None  # Ctrl-C, or what a BlackBox raised

    @property
    def success(self) -> np.ndarray:
        """Where (N,) an example was found and confirmed."""
        return self.status == "success"

    @property
    def success_rate(self) -> float:
        """The share of the rightly classified images that fell; NaN if there are none."""
        return float(self.success[self.correct].mean()) if self.correct.any() else float("nan")

    def distance(self, norm: float) -> np.ndarray:
        """Each example's distance (N,) from its image, in the norm of order 0, 1, 2 or `math.inf`."""
        return self.l0 if norm == 0 else getattr(self, Norm.of(norm).column)

    def columns(self) -> dict[str, Any]:
        """Everything but the images, for a table with a row an image."""
        return {name: getattr(self, name) for name in COLUMNS}
