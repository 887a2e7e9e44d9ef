"""Clean accuracy."""

from typing import Any

import numpy as np

from jaxattack.core.batching import map_batches
from jaxattack.core.inputs import as_images, as_labels
from jaxattack.core.model import BlackBox, Model
from jaxattack.driver.scoring import scorer_for


def accuracy(model: Model | BlackBox, images: Any, labels: Any, *, progress: bool = False) -> float:
    """The share of the images that the model classifies as labelled. They are read a batch at a time."""
    scorer = scorer_for(model, as_images(images[:1], model.input_shape).shape[1:])
    logits = map_batches(
        lambda batch: scorer.clean_logits(as_images(batch, model.input_shape)),
        images,
        progress="Classifying" if progress else "",
        pad=isinstance(model, Model),
    )
    return float(np.mean(logits.argmax(1) == as_labels(labels, *logits.shape)))
