"""Data in NumPy's .npz and .npy files."""

import contextlib
import dataclasses
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from jaxattack.core.inputs import as_images
from jaxattack.data.dataset import Found
from jaxattack.data.tables import read_label_column
from jaxsweep.errors import InputError

SUFFIXES = (".npz", ".npy")
IMAGE_WORDS = ("images", "image", "imgs", "x", "data", "inputs", "arr_0")
LABEL_WORDS = ("labels", "label", "y", "targets", "target", "arr_1")
MOST_BYTES = 16 * 2**30  # that an .npz file may unpack to

Shape = tuple[int, ...] | None


def read(path: Path, labels: Path | None, split: str, shape: Shape) -> Found:
    if path.suffix.lower() == ".npz":
        return read_npz(path, split, shape, labels=labels)
    images = read_npy(path, str(path))
    if labels is None:
        beside = label_file(path.name, (other.name for other in path.parent.iterdir()))
        if beside is None:
            raise InputError(
                f"{path} has no labels: put labels.npy beside it, or name their file with --labels"
            )
        labels = path.with_name(beside)
    return checked(images, _read_labels(labels), str(path), shape)


def label_file(images: str, others: Iterable[str]) -> str | None:
    """The name that goes with an .npy file of images: `y_test.npy` with `x_test.npy`, and so on."""
    stem, names = Path(images).stem.lower(), {name.lower(): name for name in others if name != images}
    word = rf"(?<![a-z])({'|'.join(IMAGE_WORDS)})(?![a-z])"
    stems = [*(re.sub(word, label, stem) for label in LABEL_WORDS), f"{stem}_labels", "labels"]
    wanted = (stem + suffix for stem in stems for suffix in (".npy", ".csv", ".txt"))
    return next(
        (names[name] for name in wanted if name in names and Path(name).stem != Path(images).stem), None
    )


def _read_labels(path: Path) -> np.ndarray:
    if path.suffix.lower() == ".npy":
        return read_npy(path, str(path))
    return np.array(read_label_column(path.read_bytes(), str(path)))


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


def read_npy(file: Path | IO[bytes], name: str) -> np.ndarray:
    """The array; a file on disk is mapped, so that only the rows used are read."""
    with _reading(name):
        if isinstance(file, Path):
            return np.lib.format.open_memmap(file, "r")
        return np.lib.format.read_array(file, allow_pickle=False)


def read_npz(
    file: Path | IO[bytes], split: str, shape: Shape = None, *, name: str = "", labels: Path | None = None
) -> Found:
    name = name or str(file)
    with _reading(name), zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > MOST_BYTES:
            raise InputError(f"{name} unpacks to more than {MOST_BYTES >> 30} GiB: store the images as .npy")
        members = {member.removesuffix(".npy").lower(): member for member in archive.namelist()}

        def array(words: tuple[str, ...]) -> np.ndarray:
            keys = [key for word in words for key in (word, f"{word}_{split}", f"{split}_{word}")]
            key = next((key for key in keys if key in members), None)
            if key is None:
                raise InputError(
                    f"{name} has no array named {words[0]!r}, only {', '.join(members) or 'nothing'}"
                )
            with archive.open(members[key]) as member:
                return read_npy(member, f"{name}: {key}")

        class_names = (
            tuple(array(("class_names",)).astype(str).ravel().tolist()) if "class_names" in members else None
        )
        given = _read_labels(labels) if labels else array(LABEL_WORDS)
        found = checked(array(IMAGE_WORDS), given, name, shape, class_names)
    is_split = all(any(part in key for key in members) for part in ("train", "test"))
    return dataclasses.replace(found, is_split=is_split and members.keys().isdisjoint(IMAGE_WORDS))


def checked(
    images: np.ndarray,
    labels: np.ndarray,
    name: str,
    shape: Shape,
    class_names: tuple[str, ...] | None = None,
) -> Found:
    """Images as (N, H, W, C), uint8 or float32, with one label each."""
    try:
        if images.ndim == 3:
            images = images[..., None]
        elif (
            images.ndim == 4
            and images.shape[1:] != shape
            and images.shape[1] in (1, 3)
            and images.shape[3] > 4
        ):
            images = np.moveaxis(images, 1, -1)
        if images.ndim != 4:
            raise InputError(f"images must have shape (N, H, W, C), not {images.shape}")
        as_images(images[:1], images.shape[1:])
        images = images if images.dtype == np.uint8 else as_images(images, images.shape[1:])
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if labels.shape[:1] != images.shape[:1]:
        raise InputError(f"{name}: there are {len(images):,} images, but labels of shape {labels.shape}")
    return Found(images, labels, class_names)
