"""Winograd's F(4, 3) convolution (Lavin and Gray, 2016) down the rows: half the multiplications.

Six convolutions along a row stand for twelve. Transforming the columns as well would halve them again, but
on a CPU its extra passes over memory cost more than that saves.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxattack.core.windows import Geometry

Method = Callable[[Array, Array, Geometry], Array]

TILE = 4  # rows of output
# Interpolation points. With these, float32 loses about a digit less than with the usual 0, ±1, ±2.
POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)
FEWEST_CHANNELS = 32  # below this, the transforms cost more than they save
FEWEST_PIXELS = 192  # in the batch: they share the transform of the kernel
FEWEST_PRODUCTS = 2**24  # in the layer; a smaller one is not worth the longer compilation


def pays(images: Array, kernel: Array, geometry: Geometry) -> bool:
    """Whether this applies, and beats XLA's own CPU convolution."""
    rows = images.shape[1] + sum(geometry.padding[0]) - 2
    pixels = images.shape[0] * rows * images.shape[2]
    return (
        kernel.shape[0] == 3
        and geometry == Geometry(padding=geometry.padding)
        and min(kernel.shape[2:]) >= FEWEST_CHANNELS
        and -rows % TILE <= rows / 3  # the last tile's spare rows are computed too
        and pixels >= FEWEST_PIXELS
        and pixels * kernel.size >= FEWEST_PRODUCTS
    )


def convolve(
    images: Array, kernel: Array, geometry: Geometry, method: Method, mirrored: bool = False
) -> Array:
    """(N, H, W, C) maps with a kernel of three rows, at stride 1. `method` convolves along one row.

    If `mirrored`, the kernel's last row meets the top pixel.
    """
    (count, height, width, channels), ((above, below), sides) = images.shape, geometry.padding
    rows = height + above + below - 2
    tiles = math.ceil(rows / TILE)
    margins = [(0, 0, 0), (above, (tiles + 1) * TILE - height - above, 0), (0, 0, 0), (0, 0, 0)]
    tiled = lax.pad(images, jnp.zeros((), images.dtype), margins).reshape(count, -1, TILE, width, channels)
    to_data, to_kernel, to_output = (matrix.astype(images.dtype) for matrix in _transforms())

    def at_point(factors: tuple[Array, Array]) -> Array:
        inputs = [tiled[:, row // TILE : row // TILE + tiles, row % TILE] for row in range(TILE + 2)]
        data, weights = (
            _combined(factors[0], inputs),
            _combined(factors[1], jnp.split(kernel, 3)[:: -1 if mirrored else 1]),
        )
        return method(data, weights, Geometry(padding=((0, 0), sides)))

    products = lax.map(at_point, (to_data, to_kernel))  # a loop compiles in half the time, and runs as fast
    output = _combined(to_output.T.reshape(-1, 1, 1, TILE, 1, 1), list(products[:, :, :, None]))
    return lax.collapse(output, 1, 3)[:, :rows]


def _combined(factors: Any, arrays: Sequence[Array]) -> Array:
    return functools.reduce(jnp.add, (array * factor for factor, array in zip(factors, arrays)))


def _transforms() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Bᵀ, G and Aᵀ of y = Aᵀ[(Gg) ⊙ (Bᵀd)], from evaluating polynomials at `POINTS` and at infinity."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(POINTS, terms, increasing=True), np.eye(terms)[-1]])

    return np.linalg.inv(evaluation(TILE + 2)).T, evaluation(3), evaluation(TILE).T
