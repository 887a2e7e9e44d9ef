"""How an ONNX file wants its images: the order of the axes, and the range of the pixels."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxattack.core.inputs import CHANNELS
from jaxattack.models.onnx.reading import OnnxGraph, OnnxNode
from jaxsweep.errors import InputError

TO_CHANNELS_FIRST = (0, 3, 1, 2)
TO_CHANNELS_LAST = (0, 2, 3, 1)
ARITHMETIC = ("Add", "Sub", "Mul", "Div")
# A graph's own normalisation is meant for 0-255 if it divides by more than 16, the geometric mean of the two
# ranges, or if it subtracts a mean that pixels in [0, 1] can't come near.
LARGEST_UNIT_DIVISOR, LARGEST_UNIT_MEAN = 16, 4


@dataclasses.dataclass(frozen=True)
class Conventions:
    """The file's input is `pixels * scale + offset`, by channel, in this layout and with `rank` axes."""

    layout: str | None  # None only for flat inputs, where grey images need none
    rank: int
    batch: int | None  # if fixed
    shape: tuple[int, ...] | None  # (H, W, C), if fixed
    scale: tuple[float, ...]
    offset: tuple[float, ...]
    assumed_range: bool  # neither the file nor an option said what the pixels' range is

    def normalise(self, images: Any) -> Any:
        """NumPy or JAX images (N, H, W, C), in the file's units."""
        if len(self.scale) not in (1, images.shape[3]):
            raise InputError(
                f"mean and deviation have {len(self.scale)} values, for {images.shape[3]} channels"
            )
        if set(self.scale) != {1}:
            images = images * np.array([[[self.scale]]], np.float32)
        return images + np.array([[[self.offset]]], np.float32) if any(self.offset) else images

    def arrange(self, images: Any) -> Any:
        """NumPy or JAX images (N, H, W, C), with the file's axes."""
        if self.layout is None and images.shape[3] > 1:
            raise InputError(
                "the model takes flat rows: say how colours are ordered with --layout nchw or nhwc"
            )
        if self.rank == 3:
            return images[..., 0]
        images = images.transpose(TO_CHANNELS_FIRST) if self.layout == "nchw" else images
        return images.reshape(len(images), -1) if self.rank == 2 else images


def read_conventions(
    graph: OnnxGraph,
    layout: str | None = None,
    input_range: float | None = None,
    mean: Any = None,
    deviation: Any = None,
) -> Conventions:
    declared = graph.input_shape or (None,) * 4
    if len(declared) not in (2, 3, 4):
        raise InputError(f"{graph.name} takes an input of shape {declared}, which is not a batch of images")
    if layout is not None and (layout := str(layout).lower()) not in ("nchw", "nhwc"):
        raise InputError(f"layout must be 'nchw' or 'nhwc', not {layout!r}")
    sides: tuple[int | None, ...] = (None,)
    if len(declared) == 4:
        layout = layout or _layout(graph, declared)
        sides = (*declared[2:], declared[1]) if layout == "nchw" else declared[1:]
    elif len(declared) == 3:
        sides = (*declared[1:], 1)
    shape = tuple(side for side in sides if side) if all(sides) else None

    if input_range not in (None, 1, 255):
        raise InputError(f"input_range must be 1 or 255, not {input_range!r}")
    normalised = mean is not None or deviation is not None
    white = input_range or (1 if normalised else _input_range(graph))
    try:
        mean, deviation = np.broadcast_arrays(
            np.ravel(0.0 if mean is None else mean).astype(float),
            np.ravel(1.0 if deviation is None else deviation).astype(float),
        )
    except ValueError:
        raise InputError("mean and deviation must each be one number, or one for each channel") from None
    if not (mean.size and np.isfinite([mean, deviation]).all() and (deviation > 0).all()):
        raise InputError("mean must be finite and deviation above 0")
    if white == 1 and mean.max() > 1:
        raise InputError(
            "mean is above 1: give mean and deviation for pixels in [0, 1], or add --input-range 255"
        )
    scale, offset = tuple(((white or 1) / deviation).tolist()), tuple((-mean / deviation).tolist())
    return Conventions(layout, len(declared), declared[0], shape, scale, offset, white is None)


def _preprocessing_nodes(graph: OnnxGraph) -> Iterator[tuple[OnnxNode, int]]:
    """The nodes that the images pass through before the graph forks, and which input they are."""
    value = graph.input
    computing = [node for node in graph.nodes if node.operation != "Shape"]
    while len(users := [node for node in computing if value in node.inputs]) == 1:
        yield users[0], users[0].inputs.index(value)
        value = users[0].outputs[0]


def _layout(graph: OnnxGraph, declared: tuple[int | None, ...]) -> str:
    axes: tuple[int, ...] = (0, 1, 2, 3)
    for node, _ in _preprocessing_nodes(graph):
        if node.operation == "Conv" and axes in ((0, 1, 2, 3), TO_CHANNELS_FIRST):
            return "nchw" if axes[1] == 1 else "nhwc"
        if node.operation == "Transpose":
            axes = tuple(axes[axis] for axis in node.attributes.get("perm", (3, 2, 1, 0)))
        elif node.operation not in (*ARITHMETIC, "Cast", "Identity", "Pad", "Clip"):
            break
    first, last = declared[1] in CHANNELS, declared[3] in CHANNELS
    if first == last:
        raise InputError(
            f"{graph.name} takes shape {declared}, which may have channels first or last: "
            "pass --layout nchw or nhwc (layout=)"
        )
    return "nchw" if first else "nhwc"


def _input_range(graph: OnnxGraph) -> int | None:
    """255 or 1, if the graph begins by normalising: whichever it brings nearer to the unit scale."""
    if graph.input_dtype.kind in "iu":
        return 255
    scale, offset = 1.0, 0.0
    for node, position in _preprocessing_nodes(graph):
        if node.operation in ("Cast", "Identity", "Transpose", "Reshape", "Flatten", "Unsqueeze", "Gather"):
            continue
        if node.operation == "BatchNormalization" and {*node.inputs[3:5]} <= graph.constants.keys():
            mean, variance = (float(np.mean(graph.constants[name])) for name in node.inputs[3:5])
            scale, offset = scale / max(variance, 1e-12) ** 0.5, (offset - mean) / max(variance, 1e-12) ** 0.5
            break
        if node.operation not in ARITHMETIC or (other := node.inputs[1 - position]) not in graph.constants:
            break
        number = float(np.mean(graph.constants[other], dtype=float))
        if node.operation in ("Add", "Sub"):
            offset += -number if node.operation == "Sub" else number
        elif number and (node.operation == "Mul" or position == 0):
            factor = number if node.operation == "Mul" else 1 / number
            scale, offset = scale * factor, offset * factor
    centre = abs(offset / scale)  # the input that becomes 0
    if abs(scale) < 1 / LARGEST_UNIT_DIVISOR or centre > LARGEST_UNIT_MEAN:
        return 255
    return 1 if centre or scale != 1 else None
