"""Adversarial examples as PNG files that are still adversarial when they are read back."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jaxattack.attacks.base import CROSSING, UNTARGETED
from jaxattack.attacks.gradient.descent import COARSENESS
from jaxattack.core.inputs import LEVELS, as_pixels
from jaxattack.driver.scoring import margins_of, scorer_for
from jaxattack.driver.subject import Subject
from jaxsweep.files import StrPath, atomic

PNG_CHANNELS = (1, 2, 3, 4)
_ROUNDING_PASSES = 14


def to_bytes(images: np.ndarray) -> np.ndarray:
    """The nearest uint8 images to floats on the scale of [0, 1]."""
    return np.rint(np.clip(images, 0, 1) * LEVELS).astype(np.uint8)


def to_png(image: np.ndarray) -> bytes:
    """One (H, W, C) float image, rounded to 8 bits."""
    buffer = io.BytesIO()
    Image.fromarray(to_bytes(image[..., 0] if image.shape[-1] == 1 else image)).save(buffer, "png")
    return buffer.getvalue()


def to_eight_bits(subject: Subject, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least multiple of each example's change that is misclassified in 8 bits, and where one is."""
    images, labels = subject.images, subject.labels
    best, untargeted = np.array(images), np.full_like(labels, UNTARGETED)
    short, enough = np.zeros(len(images)), np.full(len(images), np.inf)
    for round_ in range(_ROUNDING_PASSES):
        growing = np.isinf(enough)
        scale = np.where(growing, 1 + 0.004 * (3.0**round_ - 1), (np.maximum(short, 0.9) + enough) / 2)
        moved = images + scale.astype(np.float32)[:, None, None, None] * (examples - images)
        rounded = as_pixels(to_bytes(moved))
        logits = subject.scorer.judge(rounded, np.arange(len(images)), labels)
        won = margins_of(logits, labels, untargeted) < -CROSSING - COARSENESS * np.abs(logits).max(1)
        best[won], enough[won], short[~won] = rounded[won], scale[won], scale[~won]
    return best, np.isfinite(enough)


def save_examples(
    folder: StrPath,
    subject: Subject,
    examples: np.ndarray,
    chosen: np.ndarray,
    targets: Any = None,
    predicted: np.ndarray | None = None,
    indices: np.ndarray | None = None,
) -> dict[int, tuple[str, int]]:
    """Save the `chosen` (a mask) examples as INDEX_LABEL_as_CLASS.png; give each one's file name and class.

    Each file is decoded and classified alone first, and is left out unless it is still adversarial.
    `predicted` spares a black box those calls: it gives classes already confirmed on these very 8-bit images.
    `indices` are the images' places in the data, if not their rows.
    """
    folder, labels, saved = Path(folder), subject.labels, {}
    scorer = (
        subject.scorer
        if subject.scorer.random
        else scorer_for(subject.model, examples.shape[1:], batch_size=1)
    )
    wanted = None if targets is None else np.broadcast_to(targets, len(examples))
    for row in map(int, np.flatnonzero(chosen) if examples.shape[-1] in PNG_CHANNELS else []):
        png = to_png(examples[row])
        if predicted is None:
            decoded = np.asarray(Image.open(io.BytesIO(png))).reshape(1, *examples.shape[1:])
            logits = scorer.judge(as_pixels(decoded), np.arange(1), labels[[row]])[0]
            taken_for = int(logits.argmax() if logits.max() > logits[labels[row]] else labels[row])
        else:
            taken_for = int(predicted[row])
        if taken_for != labels[row] and (wanted is None or taken_for == wanted[row]):
            saved[row] = (
                f"{row if indices is None else indices[row]:05d}_{labels[row]}_as_{taken_for}.png",
                taken_for,
            )
            with atomic(folder / saved[row][0]) as file:
                file.write(png)
    return saved
