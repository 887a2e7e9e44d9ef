"""Images to train on, and others to measure accuracy on."""

import dataclasses
import types
from typing import Any

import numpy as np

from jaxattack.data import Dataset, open_data
from jaxattack.data.dataset import LazyImages, rank_in_class
from jaxattack.data.fitting import MAX_BYTES

HELD_OUT = 10  # one image in this many, of each class


def open_for_training(source: str, test_source: str | None, **options: Any) -> tuple[Dataset, Dataset | None]:
    """The training set and a test set: `test_source`, else the source's own, else images held out.

    There is none if no class has enough images to spare one.
    """
    learn = open_data(source, split="train", **options)
    if test_source or learn.is_split:
        like = types.SimpleNamespace(input_shape=learn.images.shape[1:], class_names=learn.class_names)
        options.update(labels=None, limit=None)
        test = open_data(test_source or source, model=like, **options)
        return _rows(learn, None), test
    held = rank_in_class(learn.labels) % HELD_OUT == HELD_OUT - 1
    return _rows(learn, np.flatnonzero(~held)), _rows(learn, np.flatnonzero(held)) if held.any() else None


def _rows(data: Dataset, rows: np.ndarray | None) -> Dataset:
    """Some rows, or all. They are decoded once if they fit in memory, and else in every epoch."""
    chosen = np.arange(len(data.labels)) if rows is None else rows
    shape = (len(chosen), *data.images.shape[1:])
    lazy = LazyImages(lambda row: data.images[chosen[row]], shape, data.images.dtype)
    images = data.images[chosen] if 4 * np.prod(shape) <= MAX_BYTES else lazy
    return dataclasses.replace(data, images=images, labels=data.labels[chosen], files=None)
