"""Bringing images to one size."""

import collections
import dataclasses
import numbers
from typing import Any

import numpy as np
from PIL import Image

from jaxattack.core.inputs import DataHints, as_images
from jaxattack.data import photos
from jaxattack.data.dataset import Entry, LazyImages
from jaxsweep.errors import InputError

Pair = tuple[int, int]
Size = int | Pair | str
Images = np.ndarray | LazyImages
LONGEST_SIDE = 8192
MAX_BYTES = 8 * 2**30  # of float32 pixels in memory at once


def as_size(option: str, size: Any) -> int | Pair | None:
    """A side, or (height, width), from a number, a pair or text such as "224" or "32x48"."""
    if size is None:
        return None
    if isinstance(size, str):
        sides = [int(side) if side.strip().isdecimal() else 0 for side in size.lower().split("x")]
    else:
        sides = list(size) if isinstance(size, tuple | list) else [size]
    whole = all(isinstance(side, numbers.Integral) and 1 <= side <= LONGEST_SIDE for side in sides)
    if not whole or len(sides) not in (1, 2):
        raise InputError(f"{option} must be a side from 1 to {LONGEST_SIDE}, or HEIGHTxWIDTH, not {size!r}")
    return int(sides[0]) if len(sides) == 1 else (int(sides[0]), int(sides[1]))


def _pixels(images: np.ndarray) -> Images:
    """As uint8, or as checked float32. Floats that would not fit in memory are converted when indexed."""
    shape = images.shape[1:]
    as_images(images[:1], shape)
    if images.dtype.kind == "f" and 4 * images.size > MAX_BYTES:
        return LazyImages(lambda row: as_images(images[row, None], shape)[0], images.shape, np.dtype("f4"))
    return images if images.dtype == np.uint8 else as_images(images, shape)


@dataclasses.dataclass(frozen=True)
class Fit:
    """Resize, then centre crop, as in torchvision's `Resize` and `CenterCrop`. Sizes are in pixels."""

    resize: int | Pair | None
    crop: int | Pair | None
    shape: tuple[int, ...] | None  # the model's (H, W, C)
    hints: DataHints | None = None  # which hold for photos, where no size is given

    def apply(self, images: np.ndarray | list[Entry], rows: np.ndarray) -> tuple[Images, str]:
        """The chosen rows at one size, and a note if they were resized unasked."""
        if isinstance(images, np.ndarray):
            return self._arrays(_pixels(images[: len(rows)])), ""
        entries = [images[row] for row in rows]
        if self.hints and self.shape and not (self.resize or self.crop):
            resize, interpolation, _ = self.hints
            own = dataclasses.replace(self, resize=resize, crop=(self.shape[0], self.shape[1]))
            return own._photos(entries)[
                0
            ], f"The photos got the model's own resize ({resize}, {interpolation}) and crop"
        return self._photos(entries)

    def _arrays(self, images: Images) -> Images:
        if not (self.resize or self.crop):
            return images
        size = self._size(images.shape[1:3])

        def read(row: int) -> np.ndarray:
            planes = np.moveaxis(images[row], -1, 0)
            return np.stack([self._cut(Image.fromarray(plane), size, "the images") for plane in planes], -1)

        return LazyImages(read, (len(images), *size, images.shape[3]), images.dtype)

    def _photos(self, entries: list[Entry]) -> tuple[LazyImages, str]:
        shapes = photos.shapes(entries)
        sizes = collections.Counter(shape[:2] for shape in shapes)
        size = self._size(sizes.most_common(1)[0][0])
        channels = self.shape[2] if self.shape else max(shape[2] for shape in shapes)
        if channels not in (1, 3):
            raise InputError(f"the model takes {channels} channels, and photos give 1 or 3: use an .npz file")
        for entry, shape in zip(entries, shapes):
            self._scaled(shape[:2], size, entry.name)

        def read(row: int) -> np.ndarray:
            return np.atleast_3d(self._cut(photos.decode(entries[row], channels), size, entries[row].name))

        unasked = 0 if self.resize or self.crop else len(entries) - sizes[size]
        note = f"{unasked:,} of {len(entries):,} photos were scaled and cropped to {size[0]} x {size[1]}"
        return LazyImages(read, (len(entries), *size, channels), np.dtype(np.uint8)), note if unasked else ""

    def _size(self, commonest: tuple[int, ...]) -> Pair:
        """The final size: the crop, else the exact resize, else the model's, else a square, else as found."""
        if self.crop:
            return (self.crop, self.crop) if isinstance(self.crop, int) else self.crop
        if isinstance(self.resize, tuple):
            return self.resize
        if self.shape:
            return self.shape[0], self.shape[1]
        return (self.resize, self.resize) if self.resize else (commonest[0], commonest[1])

    def _scaled(self, given: Pair, size: Pair, name: str) -> Pair:
        """The size of an image before its centre is cut out."""
        if isinstance(self.resize, tuple):
            height, width = self.resize
        elif self.resize:  # the longer side is rounded down, as in torchvision
            height, width = (side * self.resize // min(given) for side in given)
        elif self.crop:
            height, width = given
        else:  # just large enough to cover `size`
            height, width = np.maximum(size, (given[0] * size[1] // given[1], given[1] * size[0] // given[0]))
        if height < size[0] or width < size[1]:
            problem = f"can't cut {size[0]} x {size[1]} out of {height} x {width}"
            raise InputError(f"{name}: {problem}; use a larger --resize")
        return int(height), int(width)

    def _cut(self, image: Image.Image, size: Pair, name: str) -> np.ndarray:
        height, width = self._scaled((image.height, image.width), size, name)
        top, left = round((height - size[0]) / 2), round((width - size[1]) / 2)
        # Scaling only the part that is kept also keeps a long, thin image from growing huge.
        box = np.array([(left, top), (left + size[1], top + size[0])]) * image.size / (width, height)
        method = Image.Resampling[self.hints.interpolation.upper() if self.hints else "BILINEAR"]
        return np.asarray(image.resize(size[::-1], method, tuple(box.flat)))
