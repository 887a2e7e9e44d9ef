"""Data in NumPy's .npz and .npy files."""

import contextlib
import dataclasses
import functools
import math
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from jaxattack.data.dataset import Entry, RawData
from jaxattack.data.tables import Labels, read_label_column
from jaxsweep.errors import InputError

SUFFIXES = (".npz", ".npy")
IMAGE_WORDS = ("images", "image", "imgs", "x", "data", "inputs", "arr_0")
LABEL_WORDS = ("labels", "label", "y", "targets", "target", "arr_1")
MAX_BYTES = 16 * 2**30  # that an .npz file may unpack to

Shape = tuple[int, ...] | None


def read(
    entry: Entry, labels: Entry | None, split: str, shape: Shape = None, limit: int | None = None
) -> RawData:
    """An .npz file, or an .npy file with `labels` or the labels beside it.

    `shape` is the model's input. Images past `limit` may be left out, but not their labels.
    """
    path = Path(entry.name)
    if path.suffix.lower() == ".npz":
        return _read_npz(entry, labels, split, shape, limit)
    images = _read_npy(entry, limit)
    if not labels and not (beside := label_file(path.name, (other.name for other in path.parent.iterdir()))):
        raise InputError(f"{path} has no labels: put labels.npy beside it, or name their file with --labels")
    return _checked(*images, _read_labels(labels or Entry.of(path.parent / str(beside))), entry.name, shape)


def label_file(images: str, others: Iterable[str]) -> str | None:
    """The name that goes with an .npy file of images: `y_test.npy` with `x_test.npy`, and so on."""
    stem, names = Path(images).stem.lower(), {name.lower(): name for name in others if name != images}
    word = rf"(?<![a-z])({'|'.join(IMAGE_WORDS)})(?![a-z])"
    stems = [*(re.sub(word, label, stem) for label in LABEL_WORDS), f"{stem}_labels", "labels"]
    wanted = (stem + suffix for stem in stems for suffix in (".npy", ".csv", ".txt"))
    return next((names[name] for name in wanted if name in names and Path(name).stem != stem), None)


def _read_labels(entry: Entry) -> Labels:
    if entry.name.lower().endswith(".npy"):
        return Labels(_read_npy(entry)[0], None, f"Labels are from {entry.name}")
    return read_label_column(entry.read(), entry.name)


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (InputError, PermissionError):
        raise
    except Exception as error:  # NumPy, zipfile and zlib each have their own
        if re.search("pickle|objects", str(error)):
            raise InputError(f"{name} is not plain NumPy arrays; pickled objects are never loaded") from None
        raise InputError(f"{name} is damaged or not a NumPy file: {error}") from None


def _read_npy(entry: Entry, limit: int | None = None) -> tuple[np.ndarray, int]:
    """An array with at least its first `limit` rows, and how many rows it has. A file on disk is mapped."""
    with _reading(entry.name), entry.open() as file:
        if limit and not entry.on_disk and npy.read_magic(file) == (1, 0):
            shape, transposed, dtype = npy.read_array_header_1_0(file)
            if shape and shape[0] > limit and not transposed and not dtype.hasobject:
                content = file.read(limit * math.prod(shape[1:]) * dtype.itemsize)
                return np.frombuffer(content, dtype).reshape(limit, *shape[1:]), shape[0]
        file.seek(0)
        array = (
            npy.open_memmap(entry.name, "r") if entry.on_disk else npy.read_array(file, allow_pickle=False)
        )
        return array, len(array) if array.ndim else 0


def _read_npz(entry: Entry, labels: Entry | None, split: str, shape: Shape, limit: int | None) -> RawData:
    name = entry.name
    with _reading(name), entry.open() as file, zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
            raise InputError(f"{name} unpacks to more than {MAX_BYTES >> 30} GiB: store the images as .npy")
        members = {member.removesuffix(".npy").lower(): member for member in archive.namelist()}
        used: list[str] = []

        def array(*words: str, limit: int | None = None) -> tuple[np.ndarray, int]:
            for key in (key for word in words for key in (word, f"{word}_{split}", f"{split}_{word}")):
                if key in members:
                    used.append(key)
                    return _read_npy(
                        Entry(f"{name}: {key}", functools.partial(archive.open, members[key])), limit
                    )
            raise InputError(f"{name} has no array named {words[0]!r}, only {', '.join(members) or 'none'}")

        names = tuple(array("class_names")[0].astype(str).flat) if "class_names" in members else None
        given = _read_labels(labels) if labels else Labels(array(*LABEL_WORDS)[0], None, "")
        given = given._replace(class_names=given.class_names or (names and tuple(map(str, names))))
        found = _checked(*array(*IMAGE_WORDS, limit=limit), given, name, shape)
    both = all(part in " ".join(members) for part in ("train", "test"))
    found = found.noting(
        len(members) > len(used) and f"Of the arrays in {name}, {' and '.join(used)} were read"
    )
    return dataclasses.replace(found, is_split=both and not members.keys() & IMAGE_WORDS)


def _checked(images: np.ndarray, count: int, labels: Labels, name: str, shape: Shape) -> RawData:
    """Images as (N, H, W, C), still unread, and `count` labels. `Fit` checks the pixels that are used."""
    images = images[..., None] if images.ndim == 3 else images
    if images.ndim != 4:
        raise InputError(f"{name}: images must have shape (N, H, W, C), not {images.shape}")
    if planar := images.shape[1:] != shape and images.shape[1] in (1, 3) and images.shape[3] > 4:
        images = np.moveaxis(images, 1, -1)
    if labels.values.shape[:1] != (count,):
        raise InputError(f"{name}: there are {count:,} images, but labels of shape {labels.values.shape}")
    note = planar and images.shape[3] > 1 and "The images were taken to have channels first"
    return RawData(images, labels.values, labels.class_names).noting(labels.note, note)
