"""Weights in safetensors files, under names such as `params/features/conv1_1/kernel`."""

from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from jaxsweep.errors import InputError
from jaxsweep.files import atomic

Weights = dict[str, np.ndarray]
SCALE = ".scale"
FORMAT = "1"


def write_arrays(path: Path, arrays: Weights, **metadata: str) -> None:
    contiguous = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    with atomic(path) as file:
        file.write(safetensors.numpy.save(contiguous, {"format": FORMAT, **metadata}))


def read_arrays(path: Path, prefix: str = "") -> tuple[Weights, dict[str, str]]:
    """The arrays whose names begin with `prefix`, and the file's metadata."""
    if not path.is_file():
        raise InputError(f"{path} is missing")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged or not a safetensors file ({error})") from None


def to_int8(weights: Weights) -> Weights:
    """Round each kernel to int8, with a scale for each output channel. Vectors stay as they are."""
    stored = dict(weights)
    for name, array in weights.items():
        if array.ndim > 1:
            largest = np.abs(array).max(tuple(range(array.ndim - 1)))
            scale = np.where(largest > 0, largest / 127, 1).astype(np.float32)
            stored |= {name: np.rint(array / scale).astype(np.int8), name + SCALE: scale}
    return stored


def to_float(stored: Weights) -> Weights:
    """The float32 weights that `stored` stands for."""
    return {
        name: array * stored[name + SCALE] if name + SCALE in stored else array
        for name, array in stored.items()
        if not name.endswith(SCALE)
    }
