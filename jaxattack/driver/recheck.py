"""The verdict on each search's result, reached outside the search."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxattack.attacks.base import Attack, Goal, Limits
from jaxattack.attacks.loop import CONFIRMED
from jaxattack.core.inputs import LEVELS
from jaxattack.core.metrics import ssim
from jaxattack.core.norms import L1, L2, LINF, Norm
from jaxattack.driver.lanes import Task
from jaxattack.driver.pool import Finished, take
from jaxattack.driver.results import STATUSES, AttackResult
from jaxattack.driver.scoring import Scorer, count_in, margins_of, size_for
from jaxattack.driver.subject import Subject

BUDGET_ROUNDING = 1e-5  # relative: float32's error in the norm of a large image
EXACT_RADIUS = 1e-4  # relative: how near a projection must come to a radius that is to be met
EXACT_SSIM = 1e-3  # the same for SSIM, absolute
INSTABILITY = 0.01  # in units of logits, and relative: more than even half precision explains
CHECKED_SIZES = [32, 4]  # batches are padded to these, so that few shapes are compiled
PIXEL_ROUNDING = 1e-7  # float32's spacing below 1


def unattacked(subject: Subject, floor: np.ndarray, margins: np.ndarray) -> AttackResult:
    """The result after the clean pass, for `recheck` to fill in."""
    count = len(floor)
    status = np.full(count, "interrupted", f"U{max(map(len, STATUSES))}")
    status[~subject.correct], status[~subject.finite] = "misclassified", "bad_scores"
    images, queries, l0 = np.array(subject.images), np.ones(count, np.int64), np.zeros(count, np.int64)
    sizes: dict[str, Any] = {norm.column: np.zeros(count) for norm in (L1, L2, LINF)} | {
        "ssim": np.ones(count)
    }
    return AttackResult(
        images, status, queries, subject.correct, subject.predicted, l0, **sizes, floor=floor, margin=margins
    )


def recheck(result: AttackResult, unchecked: list[Finished], scorer: Scorer, tasks: Task) -> None:
    """Measure the examples against the attack's limits, score them again, and move them to `result`."""
    rows, found, searched = jax.tree.map(lambda *parts: np.concatenate(parts), *unchecked)
    unchecked.clear()
    goals, methods, _ = take(tasks, rows)
    images, clean = np.array(found.image, np.float32), np.asarray(goals.image)
    valid = ((images >= 0) & (images <= 1)).all((1, 2, 3))
    images[~valid] = clean[~valid]
    if goals.quantize:  # to the last bit, what reading the saved image gives
        images[:] = np.rint(images * LEVELS) / LEVELS
    changed = images != clean
    measures = {norm.column: norm.distances(clean, images) for norm in (L1, L2, LINF)}
    measures["l0"] = changed.sum((1, 2, 3))
    size = size_for(len(rows), CHECKED_SIZES)
    batches = np.resize(np.arange(len(rows)), (math.ceil(len(rows) / size), size))
    parts = jax.device_get(
        [_similarity_and_limits(*take((goals, images, methods), some)) for some in batches]
    )
    measures["ssim"], limits = jax.tree.map(lambda *leaves: np.concatenate(leaves)[: len(rows)], *parts)
    kept, met = _within(limits, changed.any(3), measures)
    valid &= kept

    status = np.where(valid, "not_found", "rejected").astype(result.status.dtype)
    if (scored := np.flatnonzero(valid & (found.queries > 0))).size:
        own = take(goals, scored)
        logits = scorer.judge(images, scored, own.label, own.target, count_in(result.queries, rows))
        margins, searched = margins_of(logits, own.label, own.target) / own.unit, searched[scored] - own.slack
        agree = np.isclose(margins, searched, INSTABILITY, INSTABILITY + own.slack) | scorer.random
        causes = {
            "bad_scores": np.isnan(margins),
            "unstable_model": np.isfinite(searched) & ~agree,
            "unreachable": ~met[scored] & (not goals.quantize),
            "success": margins < CONFIRMED,
        }
        status[scored] = np.select(list(causes.values()), list(causes), "not_found")
        result.predicted[rows[scored]], result.margin[rows[scored]] = logits.argmax(1), margins
    status[~found.had_gradient & (status != "success")] = "no_gradient"
    for name, values in {"adversarial": images, **measures}.items():
        getattr(result, name)[rows[valid]] = values[valid]
    result.status[rows] = status


@jax.jit
def _similarity_and_limits(goals: Goal, images: Array, methods: Attack) -> tuple[Array, Limits]:
    return jax.vmap(ssim)(goals.image, images), jax.vmap(type(methods).limits)(methods, goals)


def _within(
    limits: Any, changed: np.ndarray, measures: dict[str, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Which images keep their limits, and which meet those that are exact. `changed` is (N, H, W)."""
    kept, met = np.ones((2, len(changed)), bool)
    if limits.radius is not None:
        distance = measures[Norm.of(limits.norm[0]).column]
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
