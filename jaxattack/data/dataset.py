"""What the readers find, and what `open_data` makes of it."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, Literal, Self

import numpy as np

from jaxsweep.files import StrPath

# How labels became outputs: by `classes`; by known class names; names that are numbers were taken as
# such; names were sorted; or the source stores outputs.
ClassOrder = Literal["given", "model", "numeric", "sorted", "labels"]


@dataclasses.dataclass(frozen=True)
class Entry:
    """A file in a folder or an archive."""

    name: str  # for messages
    open: Callable[[], IO[bytes]]
    on_disk: bool = False  # so that `name` is its path

    @classmethod
    def of(cls, path: StrPath) -> Self:
        """The entry of a file on disk."""
        return cls(str(path), lambda: Path(path).open("rb"), on_disk=True)

    def read(self) -> bytes:
        """The whole content."""
        with self.open() as file:
            return file.read()


@dataclasses.dataclass(frozen=True)
class RawData:
    """Images and labels as a source holds them."""

    images: np.ndarray | list[Entry]
    labels: np.ndarray  # numbers or text
    class_names: tuple[str, ...] | None = None
    files: list[str] | None = None
    by_class: bool = False  # sorted by class, so that the first few are no sample
    notes: tuple[str, ...] = ()
    is_split: bool = False

    def noting(self, *notes: object) -> Self:
        """With further notes; those that are false are left out."""
        return dataclasses.replace(self, notes=(*self.notes, *map(str, filter(None, notes))))


@dataclasses.dataclass(frozen=True)
class LazyImages:
    """Images that are read when indexed, by a number, a slice or an array of rows."""

    read: Callable[[int], np.ndarray]
    shape: tuple[int, ...]
    dtype: np.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        rows = np.arange(len(self))[index]
        images = np.empty((rows.size, *self.shape[1:]), self.dtype)

        def fill(positions: np.ndarray) -> None:
            for position in positions:
                images[position] = self.read(int(rows.flat[position]))

        with ThreadPoolExecutor() as pool:  # decoding releases the interpreter's lock
            list(pool.map(fill, np.array_split(np.arange(rows.size), max(1, min(rows.size // 8, 32)))))
        return images.reshape(*rows.shape, *self.shape[1:])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Images of one size, their labels as the model's outputs, and how they were read."""

    images: np.ndarray | LazyImages  # (N, H, W, C): uint8, or floats in [0, 1]
    labels: np.ndarray  # int32 (N,)
    class_names: tuple[str, ...] | None  # by label
    files: tuple[str, ...] | None  # each photo's path inside the source
    class_order: ClassOrder
    notes: tuple[str, ...]  # each guess that was made, and what was skipped or resized
    is_split: bool  # whether the source has a training and a test set, of which this is one

    @property
    def alphabetical(self) -> bool:
        """Whether the names were numbered by sorting, for want of anything better."""
        return self.class_order == "sorted"


def rank_in_class(labels: np.ndarray) -> np.ndarray:
    """For each image, how many of its class come before it."""
    order = np.argsort(labels, kind="stable")
    ranks = np.empty(len(labels), int)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks
