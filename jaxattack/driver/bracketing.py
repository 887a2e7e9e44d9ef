"""Both ends of each image's distance to a misclassification: a proof below, an example above."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax import Array

from jaxattack.attacks.base import Attack
from jaxattack.attacks.gradient.minimum_norm import MinimumNorm
from jaxattack.attacks.score.sparse_rs import SparseRS
from jaxattack.attacks.score.square import Square
from jaxattack.bounds.nodes import UnsupportedOperation
from jaxattack.core.model import BlackBox, Model
from jaxattack.core.norms import Norm
from jaxattack.driver.attacking import attack_subject
from jaxattack.driver.certification import certify_subject, plan_for
from jaxattack.driver.results import STATUSES, VERDICTS, AttackResult
from jaxattack.driver.subject import Subject, prepare

_BOUND_RATE = 5e10  # a plan's floating-point operations that two CPU cores get through in a second
_SLOW_IMAGE, _SLOW_RUN = 1.0, 120.0  # estimated seconds; past both, "auto" settles for cheaper bounds
_RUNGS = 9  # radii, each half the one before, at which attacks that see only scores are tried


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
    bound_method: str | None = None  # what proved `lower`
    missing: list[str] = dataclasses.field(default_factory=list)  # in words, what could not be done and why

    @property
    def success(self) -> np.ndarray:
        return self.status == "success"


def bracket(
    key: Array,
    model: Model | BlackBox,
    images: Any,
    labels: Any,
    norm: float = 2,
    *,
    method: str | None = "auto",
    steps: int | None = None,
    queries: int = 1000,
    radii: Sequence[float] = (),
    batch_size: int | None = None,
    quantize: bool = False,
    progress: bool = False,
) -> Bracket:
    """Certify each image, and search for its closest example with `steps` gradients of `MinimumNorm`.

    Args:
        key, model, images, labels, batch_size, quantize, progress: as in `attack`.
        norm: 1, 2 or `math.inf`.
        method: one of `certify`'s, None for no bounds, or "auto": CROWN, with interval bounds for the hidden
            layers where it would take over a second an image and two minutes in all, by an estimate.
        queries: for each image and radius, where gradients lead nowhere and score-based attacks take over.
        radii: sizes at which those attacks are tried, beside a ladder of their own.

    Returns:
        A `Bracket`, with distances in pixel units. What could not be done is listed in its `missing`.
    """
    Norm.of(norm)
    subject = prepare(model, images, labels, batch_size)
    return bracket_subject(key, subject, norm, method, steps, queries, radii, quantize, progress)


def bracket_subject(
    key: Array,
    subject: Subject,
    norm: float = 2,
    method: str | None = "auto",
    steps: int | None = None,
    queries: int = 1000,
    radii: Sequence[float] = (),
    quantize: bool = False,
    progress: bool = False,
) -> Bracket:
    """`bracket`, on inputs that are prepared already."""
    model, images, found = subject.model, subject.images, _unexamined(norm, subject)
    search, ladder = MinimumNorm(norm, steps), list(_ladder(norm, images.shape[1:], queries, radii))
    searched = subject.quantized() if quantize else subject

    if isinstance(model, BlackBox):
        name = model.name or "The model"
        found.missing.append(f"{name} gives only scores, no bounds and no gradients: nothing is certified.")
    else:
        _certify(found, subject, method, progress)
        result = attack_subject(key, searched, search, None, quantize, progress, floors=found.lower)
        _enter(found, np.arange(len(images)), result, images)

    left = found.correct & np.isin(found.status, ("no_gradient", "not_found"))
    if left.any():
        found.missing.append(
            f"Gradients gave no example for {left.sum()} images. Attacks that see only scores took over, "
            "so the true distances may be far smaller than those found."
        )
    for radius, rung in ladder:
        rows = np.flatnonzero(left & ~(found.upper <= radius * (1 + 1e-5)) & (found.lower < radius))
        if rows.size:
            result = attack_subject(key, searched.take(rows), rung, None, quantize, progress)
            _enter(found, rows, result, images)
            left[rows] = result.success
    for status, count in zip(*np.unique(found.status[np.isnan(found.upper)], return_counts=True)):
        found.missing.append(f"{count} images got no fair attack: {STATUSES[status]}.")
    return found


def _unexamined(norm: float, subject: Subject) -> Bracket:
    images, finite, predicted, correct = subject.images, subject.finite, subject.predicted, subject.correct
    status = np.where(correct, "no_gradient", np.where(finite, "misclassified", "bad_scores")).astype(object)
    lower, upper = np.zeros(len(images)), np.where(finite & ~correct, 0.0, np.nan)
    return Bracket(norm, lower, upper, images.copy(), status, predicted, predicted.copy(), correct)


def _certify(found: Bracket, subject: Subject, method: str | None, progress: bool) -> None:
    if method is None:
        found.missing.append("Bounds were not asked for: nothing is certified.")
        return
    if subject.scorer.random or subject.scorer.depends_on_batch:
        found.missing.append(f"{subject.notes[-1]} Nothing is certified.")
        return
    inner = "auto"
    try:
        if method == "auto":
            method, each = "crown", plan_for(subject.model, subject.images.shape[1:]).work / _BOUND_RATE
            if each > _SLOW_IMAGE and (seconds := each * found.correct.sum()) > _SLOW_RUN:
                inner = "interval"
                found.missing.append(
                    f"Full CROWN would take about {seconds / 60:,.0f} minutes on two cores, so the hidden "
                    "layers got interval bounds, which are far looser. --method crown runs it in full."
                )
        certificate = certify_subject(subject, found.norm, method, inner=inner, progress=progress)
    except UnsupportedOperation as error:
        found.missing.append(f"Nothing is certified: {error}")
        return
    found.lower[:] = np.where(found.correct, certificate.radius, 0)
    found.bound_method = "crown-ibp" if method == "crown" and certificate.inner == "interval" else method
    for status, message in certificate.messages.items():
        if status not in ("certified", "misclassified"):
            found.missing.append(f"Bounds on {np.sum(certificate.status == status)} images: {message}")


def _enter(found: Bracket, rows: np.ndarray, result: AttackResult, images: np.ndarray) -> None:
    """Keep what `result`, an attack on `rows`, has improved."""
    if result.interruption is not None:
        raise result.interruption
    # From the image as given, which a search among 8-bit images has rounded.
    distance = Norm.of(found.norm).distances(images[rows], result.adversarial)
    distance[~result.success] = np.inf
    if (inside := rows[distance < found.lower[rows]]).size:
        raise RuntimeError(f"a bound is wrong: image {inside[0]} has an example inside its certified radius")
    open_ = found.correct[rows] & ~found.success[rows]
    found.status[rows[open_]] = result.status[open_]
    found.upper[rows[open_]] = np.where(np.isin(result.status[open_], VERDICTS), np.inf, np.nan)
    closer = distance < found.upper[rows]
    found.upper[rows[closer]], found.adversarial[rows[closer]] = distance[closer], result.adversarial[closer]
    found.adversarial_class[rows[closer]] = result.predicted[closer]


def _ladder(
    norm: float, shape: tuple[int, ...], queries: int, radii: Sequence[float]
) -> Iterator[tuple[float, Attack]]:
    """Attacks that see only scores, the largest radius first. An image leaves the ladder where it stands."""
    widest = 0.5 * Norm.of(norm).diagonal(math.prod(shape))  # every entry moves by half its range
    for radius in sorted({*(widest / 2**rung for rung in range(_RUNGS)), *radii}, reverse=True):
        if norm != 1:
            yield radius, Square(radius, norm, queries)
        elif pixels := min(int(radius / shape[-1]), 64):  # Square has no L1 form
            yield radius, SparseRS(pixels=pixels, queries=queries)
