"""Decoding photos as people have them."""

import contextlib
import functools
import warnings
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, ImageOps

from jaxattack.data.dataset import Entry
from jaxsweep.errors import InputError

# Pillow knows these, but hands them to another program (EPS) or can't decode them.
_NOT_PHOTOS = ("EPS", "WMF", "HDF5", "GRIB", "BUFR", "MPEG", "IPTC")
MAX_PIXELS = 80_000_000
GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L")
SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations that swap width and height


@functools.cache
def formats() -> dict[str, str]:
    """The decoder for each file suffix that Pillow reads, PNG and JPEG first. A file may reach no other."""
    known = {".png": "PNG", ".jpg": "JPEG"} | Image.registered_extensions()
    return {suffix: name for suffix, name in known.items() if name in Image.OPEN and name not in _NOT_PHOTOS}


@functools.cache
def _decoders() -> tuple[str, ...]:
    return tuple(dict.fromkeys(formats().values()))


@contextlib.contextmanager
def _opened(entry: Entry) -> Iterator[Image.Image]:
    try:
        with entry.open() as file, Image.open(file, formats=_decoders()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if (
                image.mode == "F"
                or _tag(image, "BitsPerSample", 8) > 16
                or _tag(image, "SampleFormat", 1) != 1
            ):
                kind = "floats, or signed or 32-bit integers, whose range is unknown"
                raise InputError(f"{entry.name} holds {kind}: save it in 8 or 16 bits, or use an .npz file")
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{entry.name} is past the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{entry.name} is damaged, or not an image: remove or replace it") from None
    except Exception as error:  # decoders and archives raise many kinds
        raise InputError(f"{entry.name} can't be read: {error}") from None


def _tag(image: Image.Image, name: str, default: int) -> int:
    """The first value of a TIFF's tag."""
    value = getattr(image, "tag_v2", {}).get(ExifTags.Base[name], default)
    return value[0] if isinstance(value, tuple) else value


def shapes(entries: list[Entry]) -> list[tuple[int, int, int]]:
    """Each photo's upright (height, width, channels), from its header alone."""

    def shape(entry: Entry) -> tuple[int, int, int]:
        with _opened(entry) as image:
            # Asked for EXIF that is not in its header, a PNG would decode itself to look for it.
            has_exif = image.format != "PNG" or "exif" in image.info
            sideways = has_exif and image.getexif().get(ExifTags.Base.Orientation) in SIDEWAYS
            # Newer releases of Pillow give a TIFF's `size` upright already; its tags give it as stored.
            stored = _tag(image, "ImageLength", image.height), _tag(image, "ImageWidth", image.width)
            height, width = stored[::-1] if sideways else stored
            return height, width, 1 if image.mode in GREY_MODES else 3

    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        return [shape(entry) for entry in entries]


def decode(entry: Entry, channels: int) -> Image.Image:
    """The upright photo in 8-bit grey or RGB. What is transparent shows white."""
    with _opened(entry) as image:
        white, inverted = (
            2 ** _tag(image, "BitsPerSample", 16) - 1,
            not _tag(image, "PhotometricInterpretation", 1),
        )
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # over 8 bits: `convert` would clip, and min-is-white is not undone
            levels = np.rint(np.asarray(image) * (255 / white)).clip(0, 255).astype(np.uint8)
            image = Image.fromarray(255 - levels if inverted else levels)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("L" if channels == 1 else "RGB")
