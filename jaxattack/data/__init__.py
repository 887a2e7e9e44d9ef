"""Labelled images from files, folders, archives or a name. Nothing here imports JAX or loads a pickle."""

import contextlib
import dataclasses
import numbers
import os
from pathlib import Path
from typing import Any

import numpy as np

from jaxattack.core.inputs import as_images
from jaxattack.data import arrays, downloads, folders
from jaxattack.data.classes import ORDERS, Classes, number_labels, order_note, read_classes
from jaxattack.data.dataset import Dataset, Entry, RawData, rank_in_class
from jaxattack.data.fitting import MAX_BYTES, Fit, Size, as_size
from jaxsweep.errors import InputError, naming, suggest
from jaxsweep.files import StrPath

__all__ = ["Dataset", "load_data", "open_data"]

DIGITS = Entry.of(Path(__file__).with_name("digits.npz"))
NAMES = ("digits", *downloads.NAMES)


def load_data(source: StrPath = "digits", **options: Any) -> tuple[np.ndarray, np.ndarray]:
    """Read a labelled data set into memory.

    Args:
        source: "digits", "mnist", "cifar10", an .npz or .npy file, a folder, an archive, or a CSV of labels.
        options: those of `jaxattack.data.open_data`, such as `limit`, `resize` and `classes`.

    Returns:
        Images, float32 (N, H, W, C) in [0, 1], and their labels, int32 (N,).

    >>> import jaxattack as ja
    >>> images, labels = ja.load_data("digits", limit=3)
    >>> images.shape, labels.tolist()
    ((3, 28, 28, 1), [7, 2, 1])
    """
    data = open_data(source, **options)
    return in_memory(data), data.labels


def in_memory(data: Dataset) -> np.ndarray:
    """All of the images, as float32."""
    if (size := 4 * int(np.prod(data.images.shape))) > MAX_BYTES:
        raise InputError(
            f"{len(data.labels):,} images of shape {data.images.shape[1:]} take {size / 2**30:.0f} GiB, "
            f"and the most is {MAX_BYTES >> 30}: use --limit or --resize (`open_data` reads in batches)"
        )
    return as_images(data.images[:], data.images.shape[1:])


def open_data(
    source: StrPath = "digits",
    *,
    limit: int | None = None,
    resize: Size | None = None,
    crop: Size | None = None,
    classes: Classes | None = None,
    labels: StrPath | None = None,
    split: str = "test",
    model: Any = None,
) -> Dataset:
    """Open a data set, leaving photos on disk until `images[...]` asks for them.

    Args:
        source: "digits", "mnist", "cifar10", an .npz or .npy file, a folder, an archive, or a CSV of labels.
        limit: the first images; from class folders, as evenly as possible from every class.
        resize: scale the shorter side to this many pixels, or the image to (height, width).
        crop: then cut this size out of the centre.
        classes: names in the order of the model's outputs, a dict from name to output, or a file of either;
            "sorted" for text order (0, 1, 10, 2), or "from-1" for labels that count from 1.
        labels: the file with the labels, where it is not found by its name.
        split: "train" or "test", where the source holds both.
        model: photos are fitted to its `input_shape`, and names are looked up in its `class_names`.

    Returns:
        A `Dataset`, whose images (N, H, W, C) are uint8, or floats in [0, 1].
    """
    if limit is not None and (not isinstance(limit, numbers.Integral) or limit < 1):
        raise InputError(f"limit must be a whole number from 1, not {limit!r}")
    if split not in ("train", "test"):
        raise InputError(f"split must be 'train' or 'test', not {split!r}")
    hints = getattr(model, "data_hints", None)
    fit = Fit(as_size("resize", resize), as_size("crop", crop), getattr(model, "input_shape", None), hints)
    mapping = (
        classes
        if classes is None or (isinstance(classes, str) and classes in ORDERS)
        else read_classes(classes)
    )
    name = os.fspath(source)
    found = _find(name, Path(labels).expanduser() if labels else None, split, fit.shape, limit)
    with naming(name):
        known, aliases = getattr(model, "class_names", None), hints and hints.class_aliases
        outputs, class_names, order = number_labels(found, mapping, known, aliases)
    rows = np.arange(len(outputs))[:limit]
    if found.by_class:
        rows = np.sort(np.argsort(rank_in_class(outputs), kind="stable")[:limit])
    with naming(name) if isinstance(found.images, np.ndarray) else contextlib.nullcontext():
        images, note = fit.apply(found.images, rows)
    files = tuple(found.files[row] for row in rows) if found.files else None
    notes = tuple(filter(None, (*found.notes, order_note(order, outputs, class_names), note)))
    return Dataset(images, outputs[rows], class_names, files, order, notes, found.is_split)


def _find(
    name: str, labels: Path | None, split: str, shape: tuple[int, ...] | None, limit: int | None
) -> RawData:
    path = Path(name).expanduser()
    if name in NAMES:
        if labels:
            raise InputError(f"{name} comes with its labels; for a folder of that name, write ./{name}")
        if name == "digits":
            return dataclasses.replace(arrays.read(DIGITS, None, split), class_names=downloads.DIGIT_NAMES)
        return downloads.read(name, split)
    if not name or not path.exists():
        hint = "" if path.suffix or len(path.parts) > 1 else f", nor a known name; {suggest(name, NAMES)}"
        raise InputError(f"{name}: no such file or folder{hint}")
    if labels and not labels.is_file():
        raise InputError(f"{labels}: no such file")
    if path.is_file() and path.suffix.lower() in arrays.SUFFIXES:
        return arrays.read(Entry.of(path), Entry.of(labels) if labels else None, split, shape, limit)
    return folders.read(path, labels, split, shape, limit)
