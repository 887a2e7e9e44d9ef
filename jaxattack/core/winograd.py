"""Winograd's F(4 × 4, 3 × 3) convolution (Lavin and Gray, 2016): a quarter of the multiplications."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

TILE = 4
# Interpolation points. With these, float32 loses about a digit less than with the usual 0, ±1, ±2.
POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)
FEWEST_CHANNELS = 256  # below this, or with fewer tiles, the transforms cost more than they save
FEWEST_TILES = 48  # which share the transform of the kernel


def pays(images: Array, kernel: Array) -> bool:
    """Whether this beats XLA's own CPU convolution, given stride 1 and one pixel of padding."""
    count, height, width, _ = images.shape
    tiles = count * math.ceil(height / TILE) * math.ceil(width / TILE)
    return kernel.shape[:2] == (3, 3) and min(kernel.shape[2:]) >= FEWEST_CHANNELS and tiles >= FEWEST_TILES


def convolve(images: Array, kernel: Array) -> Array:
    """(N, H, W, C) with (3, 3, C, outputs) to (N, H, W, outputs), with one pixel of zero padding."""
    count, height, width, channels = images.shape
    down, across = math.ceil(height / TILE), math.ceil(width / TILE)
    to_data, to_kernel, to_output = (jnp.asarray(np.kron(m, m), images.dtype) for m in _transforms())
    margins = (1, down * TILE + 1 - height), (1, across * TILE + 1 - width)
    padded = jnp.pad(images, ((0, 0), *margins, (0, 0)))

    # Tiles overlap by two pixels. Their 36 positions lead, so that each transform is one matrix product.
    spans = (TILE + 2, TILE + 2, count, down, across)
    row, column, image, tile_row, tile_column = jnp.indices(spans)
    pixel = (image * padded.shape[1] + tile_row * TILE + row) * padded.shape[2] + tile_column * TILE + column
    tiles = padded.reshape(-1, channels).at[pixel.ravel()].get(mode="promise_in_bounds")

    data = (to_data @ tiles.reshape(36, -1)).reshape(36, -1, channels)
    weights = (to_kernel @ kernel.reshape(9, -1)).reshape(36, channels, -1)
    output = (to_output @ (data @ weights).reshape(36, -1)).reshape(TILE, TILE, count, down, across, -1)
    whole = output.transpose(2, 3, 0, 4, 1, 5).reshape(count, down * TILE, across * TILE, -1)
    return whole[:, :height, :width]


def _transforms() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Bᵀ, G and Aᵀ of y = Aᵀ[(Gg) ⊙ (Bᵀd)], from evaluating polynomials at `POINTS` and at infinity."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(POINTS, terms, increasing=True), np.eye(terms)[-1]])

    return np.linalg.inv(evaluation(TILE + 2)).T, evaluation(3), evaluation(TILE).T
