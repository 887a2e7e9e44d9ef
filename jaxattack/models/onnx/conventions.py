"""How an ONNX file wants its images: the order of the axes, and the range of the pixels."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxattack.core.inputs import CHANNELS
from jaxattack.models.onnx.reading import OnnxGraph, OnnxNode
from jaxsweep.errors import InputError

TO_CHANNELS_FIRST = (0, 3, 1, 2)
TO_CHANNELS_LAST = (0, 2, 3, 1)
USUAL_SIDES = (224, 32, 28)
SHORTEST_FLAT_IMAGE = 16  # numbers; a shorter vector is no image, and keeps the shape that the file gives it
ARITHMETIC = ("Add", "Sub", "Mul", "Div")
# A graph's own normalisation is meant for 0-255 if it divides by more than 16, the geometric mean of the two
# ranges, or if it subtracts a mean that pixels in [0, 1] can't come near.
LARGEST_UNIT_DIVISOR, LARGEST_UNIT_MEAN = 16, 4


@dataclasses.dataclass(frozen=True)
class Conventions:
    """The file's input is `pixels * scale + offset`, by channel, in this layout."""

    layout: str | None  # None only for flat inputs, where grey images need none
    declared: tuple[int | None, ...]  # the input's axes after the batch's; None where any size will do
    flat: bool  # whether an image is one row of numbers, whatever axes of size 1 surround it
    batch: int | None  # if fixed
    scale: tuple[float, ...]
    offset: tuple[float, ...]
    assumed_range: bool  # neither the file nor an option said what the pixels' range is

    @property
    def sides(self) -> tuple[int | None, ...]:
        """(H, W, C), with None where the file leaves it open."""
        if self.flat:
            return None, None, None
        first, *others = self.declared
        return (*others, first) if len(others) == 2 and self.layout == "nchw" else (*self.declared, 1)[:3]

    @property
    def shape(self) -> tuple[int, ...] | None:
        """(H, W, C), if fixed."""
        return tuple(side for side in self.sides if side) if all(self.sides) else None

    @property
    def size(self) -> int:
        """The numbers in an image, or 0 if that is open."""
        return math.prod(side or 0 for side in self.declared)

    def likely_shapes(self) -> list[tuple[int, ...]]:
        """Shapes (H, W, C) that the file may take."""
        if self.flat and self.size:
            return [(self.size // len(self.scale), 1, len(self.scale))]
        guesses = [(side, side, channels) for side in USUAL_SIDES for channels in (3, 1)]
        return list(dict.fromkeys(tuple(map(lambda a, b: a or b, self.sides, guess)) for guess in guesses))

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
        if self.flat and self.layout is None and images.shape[3] > 1:
            raise InputError(
                "the model takes flat rows: say how colours are ordered with --layout nchw or nhwc"
            )
        if len(self.declared) == 2 and not self.flat:
            return images[..., 0]
        images = images.transpose(TO_CHANNELS_FIRST) if self.layout == "nchw" else images
        if not self.flat:
            return images
        if self.size not in (0, size := math.prod(images.shape[1:])):
            raise InputError(f"the model takes rows of {self.size} numbers, but these images have {size}")
        return images.reshape(len(images), *(side or -1 for side in self.declared))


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
    flat = len(declared) == 2 or _is_flattened_vector(graph, declared[1:])
    if len(declared) == 4 and not flat:
        layout = layout or _layout(graph, declared)

    normalised = mean is not None or deviation is not None
    white = input_range if input_range is not None else 1 if normalised else _input_range(graph)
    scale, offset = pixel_scaling(1 if white is None else white, mean, deviation)
    offset = (-128.0,) if graph.input_dtype == np.int8 else offset
    if graph.input_dtype.kind in "iu" and (normalised or white != 255):
        raise InputError(
            f"{graph.name} takes whole pixel levels ({graph.input_dtype}), so nothing can scale them"
        )
    # Such a file scales by the range of its batch, which would make an image's scores depend on the others.
    alone = any(node.operation == "DynamicQuantizeLinear" for node in graph.nodes)
    batch = declared[0] or (1 if alone else None)
    return Conventions(layout, declared[1:], flat, batch, scale, offset, white is None)


def pixel_scaling(white: float, mean: Any, deviation: Any) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's scale and offset of `white * (pixels - mean) / deviation`."""
    if white not in (1, 255):
        raise InputError(f"input_range must be 1 or 255, not {white!r}")
    try:
        mean, deviation = np.broadcast_arrays(
            np.ravel(0.0 if mean is None else mean).astype(float),
            np.ravel(1.0 if deviation is None else deviation).astype(float),
        )
    except ValueError:
        raise InputError("mean and deviation must each be one number, or one for each channel") from None
    if not (mean.size and np.isfinite([mean, deviation]).all() and (deviation > 0).all()):
        raise InputError("mean must be finite and deviation above 0")
    if mean.max() > 1:
        advice = ",".join(f"{value / 255:.4g}" for value in mean)
        raise InputError(
            f"mean is of pixels in [0, 1], whatever the input range: if yours is in 0-255, give {advice}, "
            "and either divide the deviation by 255 too or add --input-range 255"
        )
    return tuple((white / deviation).tolist()), tuple((-mean * (white / deviation)).tolist())


def _is_flattened_vector(graph: OnnxGraph, sides: tuple[int | None, ...]) -> bool:
    """Whether the input has one long axis, as (784, 1) has, and is reshaped before anything but scaling."""
    long = [side for side in sides if side != 1]
    steps = (node.operation for node, _ in _preprocessing_nodes(graph))
    first = next((step for step in steps if step not in (*ARITHMETIC, "Cast", "Identity")), None)
    return (
        len(long) == 1
        and (long[0] or 0) >= SHORTEST_FLAT_IMAGE
        and first in ("Flatten", "Reshape", "Squeeze")
    )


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
