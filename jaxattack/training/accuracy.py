"""Clean accuracy, and the batching that it shares with training."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxattack.core.inputs import as_images, as_labels
from jaxattack.core.model import BlackBox, Model
from jaxattack.driver.scoring import scorer_for
from jaxsweep.ui.terminal import progress_bar

BATCH_VALUES = 128 * 32 * 32 * 3  # pixel values in a batch


def in_batches(
    function: Callable[[Any], Any], images: Any, label: str = "", *, pad: bool = True
) -> np.ndarray:
    """`function` of all images, in batches. With `pad` they have one size, and so compile once.

    A `label` shows progress.
    """
    count = len(images)
    batches = -(-count // max(1, BATCH_VALUES // int(np.prod(images.shape[1:]))))
    size, results = -(-count // batches), []
    with progress_bar(label, count, unit="images", show=bool(label)) as advance:
        for first in range(0, count, size):
            batch = np.asarray(images[first : first + size])
            whole = np.resize(batch, (size, *batch.shape[1:])) if pad else batch
            results.append(np.asarray(function(whole))[: len(batch)])
            advance(len(batch))
    return np.concatenate(results)


def accuracy(model: Model | BlackBox, images: Any, labels: Any, *, progress: bool = False) -> float:
    """The share of the images that the model classifies as labelled. They are read a batch at a time."""
    scorer = scorer_for(model, as_images(images[:1], model.input_shape).shape[1:])
    logits = in_batches(
        lambda batch: scorer.clean_logits(as_images(batch, model.input_shape)),
        images,
        "Classifying" if progress else "",
        pad=isinstance(model, Model),
    )
    return float(np.mean(logits.argmax(1) == as_labels(labels, *logits.shape)))
