"""Data in NumPy's .npz and .npy files."""

import contextlib
import dataclasses
import functools
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap, read_array

from jaxattack.core.inputs import as_images
from jaxattack.data.dataset import Entry, RawData
from jaxattack.data.tables import read_label_column
from jaxsweep.errors import InputError, naming

SUFFIXES = (".npz", ".npy")
IMAGE_WORDS = ("images", "image", "imgs", "x", "data", "inputs", "arr_0")
LABEL_WORDS = ("labels", "label", "y", "targets", "target", "arr_1")
MAX_BYTES = 16 * 2**30  # that an .npz file may unpack to

Shape = tuple[int, ...] | None


def read(entry: Entry, labels: Entry | None, split: str, shape: Shape = None) -> RawData:
    """An .npz file, or an .npy file with `labels` or the labels beside it. `shape` is the model's input."""
    path = Path(entry.name)
    if path.suffix.lower() == ".npz":
        return _read_npz(entry, labels, split, shape)
    images = _read_npy(entry)
    if not labels and not (beside := label_file(path.name, (other.name for other in path.parent.iterdir()))):
        raise InputError(f"{path} has no labels: put labels.npy beside it, or name their file with --labels")
    return _checked(images, _read_labels(labels or Entry.of(path.parent / str(beside))), entry.name, shape)


def label_file(images: str, others: Iterable[str]) -> str | None:
    """The name that goes with an .npy file of images: `y_test.npy` with `x_test.npy`, and so on."""
    stem, names = Path(images).stem.lower(), {name.lower(): name for name in others if name != images}
    word = rf"(?<![a-z])({'|'.join(IMAGE_WORDS)})(?![a-z])"
    stems = [*(re.sub(word, label, stem) for label in LABEL_WORDS), f"{stem}_labels", "labels"]
    wanted = (stem + suffix for stem in stems for suffix in (".npy", ".csv", ".txt"))
    return next((names[name] for name in wanted if name in names and Path(name).stem != stem), None)


def _read_labels(entry: Entry) -> np.ndarray:
    is_array = entry.name.lower().endswith(".npy")
    return _read_npy(entry) if is_array else np.array(read_label_column(entry.read(), entry.name))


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


def _read_npy(entry: Entry) -> np.ndarray:
    """The array; a file on disk is mapped, so that only the rows used are read."""
    with _reading(entry.name), entry.open() as file:
        return open_memmap(entry.name, "r") if entry.on_disk else read_array(file, allow_pickle=False)


def _read_npz(entry: Entry, labels: Entry | None, split: str, shape: Shape) -> RawData:
    name = entry.name
    with _reading(name), entry.open() as file, zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
            raise InputError(f"{name} unpacks to more than {MAX_BYTES >> 30} GiB: store the images as .npy")
        members = {member.removesuffix(".npy").lower(): member for member in archive.namelist()}

        def array(*words: str) -> np.ndarray:
            for key in (key for word in words for key in (word, f"{word}_{split}", f"{split}_{word}")):
                if key in members:
                    return _read_npy(Entry(f"{name}: {key}", functools.partial(archive.open, members[key])))
            raise InputError(f"{name} has no array named {words[0]!r}, only {', '.join(members) or 'none'}")

        names = tuple(array("class_names").astype(str).ravel().tolist()) if "class_names" in members else None
        given = _read_labels(labels) if labels else array(*LABEL_WORDS)
        found = _checked(array(*IMAGE_WORDS), given, name, shape)
    both = all(part in " ".join(members) for part in ("train", "test"))
    return dataclasses.replace(found, class_names=names, is_split=both and not members.keys() & IMAGE_WORDS)


def _checked(images: np.ndarray, labels: np.ndarray, name: str, shape: Shape) -> RawData:
    """Images as (N, H, W, C), uint8 or float32, with one label each."""
    images = images[..., None] if images.ndim == 3 else images
    if images.ndim != 4:
        raise InputError(f"{name}: images must have shape (N, H, W, C), not {images.shape}")
    if images.shape[1:] != shape and images.shape[1] in (1, 3) and images.shape[3] > 4:
        images = np.moveaxis(images, 1, -1)
    with naming(name):
        as_images(images[:1], images.shape[1:])
        images = images if images.dtype == np.uint8 else as_images(images, images.shape[1:])
    if labels.shape[:1] != images.shape[:1]:
        raise InputError(f"{name}: there are {len(images):,} images, but labels of shape {labels.shape}")
    return RawData(images, labels)
