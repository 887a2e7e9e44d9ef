"""Decoding photos as people have them."""

import contextlib
import warnings
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, ImageOps

from jaxattack.data.dataset import Entry
from jaxsweep.errors import InputError

SUFFIXES = (".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".webp", ".tif", ".tiff")
FORMATS = ("PNG", "JPEG", "BMP", "WEBP", "TIFF")  # the only decoders that a file may reach
MAX_PIXELS = 80_000_000
GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B")
SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations that swap width and height


@contextlib.contextmanager
def _opened(entry: Entry) -> Iterator[Image.Image]:
    try:
        with entry.open() as file, Image.open(file, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.mode == "F":
                raise InputError(f"{entry.name} holds floats, whose range is unknown: use an .npz file")
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{entry.name} is past the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{entry.name} is damaged, or not an image: remove or replace it") from None
    except Exception as error:  # decoders and archives raise many kinds
        raise InputError(f"{entry.name} can't be read: {error}") from None


def shapes(entries: list[Entry]) -> list[tuple[int, int, int]]:
    """Each photo's upright (height, width, channels), from its header alone."""

    def shape(entry: Entry) -> tuple[int, int, int]:
        with _opened(entry) as image:
            # Asked for EXIF that is not in its header, a PNG would decode itself to look for it.
            has_exif = image.format != "PNG" or "exif" in image.info
            sideways = has_exif and image.getexif().get(ExifTags.Base.Orientation) in SIDEWAYS
            height, width = image.size if sideways else image.size[::-1]
            return height, width, 1 if image.mode in GREY_MODES else 3

    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        return [shape(entry) for entry in entries]


def decode(entry: Entry, channels: int) -> Image.Image:
    """The upright photo in 8-bit grey or RGB. What is transparent shows white."""
    with _opened(entry) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
            image = Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("L" if channels == 1 else "RGB")
