"""The structural similarity (SSIM) of one pair of images, as in Du, Liu and Yan."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_WINDOW, _SIGMA = 11, 1.5  # these four are the defaults of Wang et al. (2004)
_C1, _C2 = 0.01**2, 0.03**2


def ssim(image: Array, other: Array) -> Array:
    """Structural similarity (Eq. 25) of two (H, W, C) images in [0, 1], averaged over pixels and channels.

    The window is a Gaussian of 11 pixels with σ = 1.5. Borders are reflected, not cropped, so that a change
    there counts like any other, and images smaller than the window work.
    """
    return ssim_to(image)(other)


def ssim_to(image: Array) -> Callable[[Array], Array]:
    """`ssim(image, ·)`, with the image's own statistics taken once."""
    planes, mean, variance = _statistics(image)

    def similarity(other: Array) -> Array:
        # Eq. 25 in terms of the change, which loses no digits when the images are close.
        change = jnp.moveaxis(other - image, -1, 0)
        shift, change_square, product = _blur(jnp.stack([change, change**2, change * planes]))
        spread = change_square - shift**2
        covariance = variance + product - shift * mean
        luminance = 1 - shift**2 / (mean**2 + (mean + shift) ** 2 + _C1)
        return jnp.mean(luminance * (1 - spread / (2 * covariance + spread + _C2)))

    return similarity


def masking(image: Array) -> Array:
    """For each entry of `image`, the squared change that costs a unit of SSIM: large amid contrast."""
    return jnp.moveaxis(1 / _blur(1 / (2 * _statistics(image)[2] + _C2)), 0, -1)


def _statistics(image: Array) -> tuple[Array, Array, Array]:
    """The image as planes (C, H, W), with the mean and the variance around each entry."""
    planes = jnp.moveaxis(image, -1, 0)
    mean, square = _blur(jnp.stack([planes, planes**2]))
    return planes, mean, square - mean**2


def _blur(planes: Array) -> Array:
    """Filter the last two axes. Matrix products, since a convolution's gradient is slow in a loop on CPU."""
    for _ in range(2):
        window = _window_matrix(planes.shape[-1])
        planes = jnp.matmul(planes.reshape(-1, len(window)), window, precision=lax.Precision.HIGHEST).reshape(
            planes.shape
        )
        planes = jnp.swapaxes(planes, -1, -2)
    return planes


def _window_matrix(size: int) -> np.ndarray:
    """Column j holds the weights of the window around position j."""
    offsets = np.arange(_WINDOW) - _WINDOW // 2
    weights = np.exp(-0.5 * (offsets / _SIGMA) ** 2)
    sources = np.pad(np.arange(size), _WINDOW // 2, mode="symmetric")
    matrix = np.zeros((size, size), np.float32)
    for start, weight in enumerate(weights / weights.sum()):
        matrix[sources[start : start + size], np.arange(size)] += weight
    return matrix
