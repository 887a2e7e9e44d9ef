"""Checks of the images and labels that users pass."""

from typing import Any, NamedTuple

import numpy as np

from jaxsweep.errors import InputError

LEVELS = 255
ROUNDING = 1e-5  # how far outside [0, 1] a float may lie and still count as 0 or 1
CHANNELS = (1, 3, 4)


class DataHints(NamedTuple):
    """How a model's authors prepare photos and name classes. `load_data(..., model=)` follows it."""

    resize: int | tuple[int, int]  # the shorter side, or (height, width), before the centre is cut out
    interpolation: str  # one of Pillow's filters, such as "bicubic"
    class_aliases: tuple[tuple[str, ...], ...] | None = None  # further names of each class, such as n01440764


def as_pixels(images: Any) -> Any:
    """NumPy or JAX images as float32, with uint8 scaled to [0, 1]."""
    return images.astype(np.float32) / LEVELS if images.dtype == np.uint8 else images.astype(np.float32)


def as_images(images: Any, input_shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Images as float32 (N, H, W, C) in [0, 1]. Converts what is certain and refuses what is not."""
    try:
        array = np.asarray(images)
    except ValueError as error:
        raise InputError(f"images must all have one size: {error}") from None
    if array.dtype.kind not in "buif" and array.dtype.name != "bfloat16":
        raise InputError(f"images must be numbers, not {array.dtype}")
    if not array.size:
        raise InputError(f"there are no images: the array has shape {array.shape}")
    array = _channels_last(array, input_shape and tuple(input_shape))
    if array.dtype == np.uint8:
        return as_pixels(array)
    low, high = float(array.min()), float(array.max())
    if not np.isfinite([low, high]).all():
        raise InputError("images hold NaN or infinite values")
    if array.dtype.kind in "ui" and low >= 0 and 1 < high <= LEVELS:
        return as_pixels(array.astype(np.uint8))
    if low < -ROUNDING:
        raise InputError(
            f"images run from {low:.3g} to {high:.3g}, as if normalised: "
            "pass pixels in [0, 1], and normalise inside the model"
        )
    if high > 1 + ROUNDING:
        raise InputError(
            f"images run from {low:.3g} to {high:.3g}, not within [0, 1]: "
            "if they are in 0-255, divide by 255 or pass uint8"
        )
    array = array.astype(np.float32, copy=False)
    return array if low >= 0 and high <= 1 else array.clip(0, 1)


def _channels_last(images: np.ndarray, wanted: tuple[int, ...] | None) -> np.ndarray:
    came = images.shape
    if images.ndim == 3 and (came[1:] == wanted[:2] if wanted else came[2] not in CHANNELS):
        images = images[..., None]
    if images.ndim != 4:
        raise InputError(f"images must have shape (N, H, W, C), not {came}; for one image, pass image[None]")
    if wanted and images.shape[1:] != wanted:
        images = np.moveaxis(images, 1, -1)
        if images.shape[1:] != wanted:
            raise InputError(
                f"the model takes images of shape (H, W, C) = {wanted}, but these are {came[1:]}"
            )
    elif not wanted and images.shape[1] in (1, 3) and min(images.shape[2:]) > max(CHANNELS):
        raise InputError(
            f"images of shape {came} seem to have channels first: pass images.transpose(0, 2, 3, 1), "
            "or give the model its input_shape"
        )
    return images


def as_labels(labels: Any, count: int, classes: int | None = None, name: str = "labels") -> np.ndarray:
    """One class index an image, as int32 (count,). A column, or one-hot rows, are converted."""
    array = np.asarray(labels)
    if array.dtype.kind not in "buif":
        raise InputError(
            f"{name} must be class indices, not {array.dtype} such as {array.ravel()[:1].tolist()}"
        )
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all():
        array = array.argmax(1)
    if array.shape != (count,):
        raise InputError(f"{name} must have shape ({count},), one an image, not {array.shape}")
    limit = classes or np.iinfo(np.int32).max
    wrong = np.flatnonzero(~((array >= 0) & (array < limit) & (array == np.floor(array.astype(float)))))
    if wrong.size:
        allowed = f"from 0 to {classes - 1}, the model's classes" if classes else "from 0"
        raise InputError(
            f"{name} must be whole numbers {allowed}, but image {wrong[0]} has {array[wrong[0]]}"
        )
    return array.astype(np.int32)
