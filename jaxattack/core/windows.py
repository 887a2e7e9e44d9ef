"""Where the window of a convolution or a pooling goes on (N, H, W, C) maps."""

import itertools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

Pair = tuple[int, int]


class Geometry(NamedTuple):
    """Where a convolution's window goes: the arguments of `lax.conv_general_dilated`, for (rows, columns).

    Attributes:
        strides: pixels between neighbouring windows.
        padding: zeros ((above, below), (left, right)).
        input_dilation: spacing of the input's pixels, as in a transposed convolution.
        kernel_dilation: spacing of the kernel's taps.
        groups: independent groups of channels.
    """

    strides: Pair = (1, 1)
    padding: tuple[Pair, Pair] = ((0, 0), (0, 0))
    input_dilation: Pair = (1, 1)
    kernel_dilation: Pair = (1, 1)
    groups: int = 1


def dilated(length: int, dilation: int) -> int:
    """The pixels that `length` pixels span when they lie `dilation` apart."""
    return (length - 1) * dilation + 1


def direct(
    images: Array, kernel: Array, geometry: Geometry, precision: Any = None, layout: str = "HWIO"
) -> Array:
    """XLA's own convolution, with the kernel's axes in this `layout`."""
    axes = "NHWC", layout, "NHWC"
    return lax.conv_general_dilated(images, kernel, *geometry[:4], axes, geometry.groups, precision=precision)


def window_taps(maps: Array, window: tuple[int, ...], geometry: Geometry, filler: float = 0.0) -> list[Array]:
    """For each place in the window, row by row, the pixels that it meets: each (N, H', W', C)."""
    margins = [(*margin, dilation - 1) for margin, dilation in zip(geometry.padding, geometry.input_dilation)]
    # Without the barrier XLA would work out the padding again for each place.
    padded = lax.optimization_barrier(
        lax.pad(maps, jnp.asarray(filler, maps.dtype), [(0, 0, 0), *margins, (0, 0, 0)])
    )
    count, height, width, channels = padded.shape
    down, across = (range(0, size * step, step) for size, step in zip(window, geometry.kernel_dilation))
    return [
        lax.slice(
            padded,
            (0, row, column, 0),
            (count, height - down[-1] + row, width - across[-1] + column, channels),
            (1, *geometry.strides, 1),
        )
        for row, column in itertools.product(down, across)
    ]
