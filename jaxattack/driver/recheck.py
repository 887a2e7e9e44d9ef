"""The verdict on each search's result, reached outside the search."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxattack.attacks.base import UNTARGETED, Attack, Goal, Limits
from jaxattack.attacks.loop import CONFIRMED
from jaxattack.core.inputs import LEVELS
from jaxattack.core.metrics import ssim
from jaxattack.driver.pool import Harvest
from jaxattack.driver.results import DISTANCES, STATUSES, AttackResult
from jaxattack.driver.scoring import Scorer, count_in, disagree

BUDGET_ROUNDING = 1e-5  # relative
EXACT_RADIUS = 1e-4  # relative
EXACT_SSIM = 1e-3
PIXEL_ROUNDING = 1e-7


def unattacked(goals: Goal, logits: np.ndarray) -> AttackResult:
    """The result after the clean pass, for `recheck` to fill in."""
    count, finite = len(logits), np.isfinite(logits).all(1)
    predicted = logits.argmax(1)
    correct = finite & (predicted == goals.label)
    status = np.full(count, "interrupted", f"U{max(map(len, STATUSES))}")
    status[~correct], status[~finite] = "misclassified", "bad_scores"
    l1, l2, linf = np.zeros((3, count))
    queries, l0, similarity = np.ones(count, np.int64), np.zeros(count, np.int64), np.ones(count)
    images, floor = np.array(goals.image), np.asarray(goals.floor)
    return AttackResult(images, status, queries, correct, predicted, l0, l1, l2, linf, similarity, floor)


def recheck(result: AttackResult, harvest: Harvest, scorer: Scorer, goals: Goal, method: Attack) -> None:
    """Measure the harvest against the attack's limits, score it again, and enter it in `result`."""
    rows, found = harvest.rows, harvest.found
    goals = jax.tree.map(lambda leaf: leaf[rows], goals)
    images, clean = np.array(found.image, np.float32), np.asarray(goals.image)
    valid = ((images >= 0) & (images <= 1)).all((1, 2, 3))
    images[~valid] = clean[~valid]
    if goals.quantize:  # to the last bit, what reading the saved image gives
        images[:] = np.rint(images * LEVELS) / LEVELS
    change = images.astype(np.float64) - clean
    measures = {
        name: np.linalg.norm(change.reshape(len(rows), -1), norm, axis=1) for norm, name in DISTANCES.items()
    }
    # Padded to a power of two, so that few shapes are compiled.
    padded = np.resize(np.arange(len(rows)), 1 << (len(rows) - 1).bit_length())
    measured = _similarity_and_limits(*jax.tree.map(lambda leaf: leaf[padded], (goals, images)), method)
    measures["ssim"], limits = jax.tree.map(lambda leaf: np.asarray(leaf)[: len(rows)], measured)
    kept, met = _within(limits, change.any(3), measures)
    valid &= kept

    status = np.where(valid, "not_found", "rejected").astype(result.status.dtype)
    if (scored := np.flatnonzero(valid & (found.queries > 0))).size:
        logits = scorer.logits(images, scored, count_in(result.queries, rows))
        margins, searched = (
            margins_of(logits, goals.label[scored], goals.target[scored]),
            harvest.margins[scored],
        )
        causes = {
            "bad_scores": np.isnan(margins),
            "unstable_model": np.isfinite(searched) & disagree(margins, searched),
            "unreachable": ~met[scored] & (not goals.quantize),
            "success": margins < CONFIRMED,
        }
        status[scored] = np.select(list(causes.values()), list(causes), "not_found")
        result.predicted[rows[scored]] = logits.argmax(1)
    status[~found.had_gradient & (status != "success")] = "no_gradient"
    for name, values in {"adversarial": images, **measures}.items():
        getattr(result, name)[rows[valid]] = values[valid]
    result.status[rows] = status


def margins_of(logits: np.ndarray, labels: Any, targets: Any) -> np.ndarray:
    """Each image's margin, apart from the kernels' own; NaN where a score is not finite."""
    finite, targeted = np.isfinite(logits).all(1), targets != UNTARGETED
    own = np.arange(len(logits)), np.where(targeted, targets, labels)
    rivals = np.where(finite[:, None], logits, 0)
    score, rivals[own] = rivals[own], -np.inf
    return np.where(finite, np.where(targeted, rivals.max(1) - score, score - rivals.max(1)), np.nan)


@jax.jit
def _similarity_and_limits(goals: Goal, images: Array, method: Attack) -> tuple[Array, Limits]:
    return jax.vmap(ssim)(goals.image, images), jax.vmap(method.limits)(goals)


def _within(
    limits: Any, changed: np.ndarray, measures: dict[str, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Which images keep their limits, and which meet those that are exact. `changed` is (N, H, W)."""
    kept, met = np.ones((2, len(changed)), bool)
    if limits.radius is not None:
        distance = measures[DISTANCES[limits.norm[0]]]
        rounding = limits.radius * np.where(limits.exact, EXACT_RADIUS, BUDGET_ROUNDING) + PIXEL_ROUNDING
        kept &= distance <= limits.radius + rounding
        met &= distance >= limits.radius - rounding
    if limits.ssim is not None:
        kept &= measures["ssim"] >= limits.ssim - EXACT_SSIM
        met &= measures["ssim"] <= limits.ssim + EXACT_SSIM
    if limits.pixels is not None:
        kept &= changed.sum((1, 2)) <= limits.pixels
    if limits.patch is not None:
        for axis in (1, 2):
            lines = np.asarray(changed.any(axis))
            extent = lines.shape[1] - lines[:, ::-1].argmax(1) - lines.argmax(1)
            kept &= ~lines.any(1) | (extent <= limits.patch)
    return kept, met | ~limits.exact
