"""Ways around the slow cases of XLA's CPU convolution."""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxattack.core import winograd
from jaxattack.core.windows import Geometry, direct, window_taps

FEW_INPUTS, FEW_OUTPUTS = (
    16,
    6,
)  # channels, up to which `_by_blocks` saves more than its zeros cost
BLOCK = 8  # pixels: the floats in an AVX2 register


def fastest_on_cpu(images: Array, kernel: Array, geometry: Geometry) -> Array:
    if 1 < geometry.groups == images.shape[3] == kernel.shape[3]:
        return _depthwise(images, kernel, geometry)
    if geometry.groups == 1 and images.size:
        if images.shape[1] < kernel.shape[0] or images.shape[2] < kernel.shape[1]:
            return _by_taps(images, kernel, geometry)
        if geometry == Geometry(padding=((1, 1), (1, 1))) and winograd.pays(images, kernel):
            return winograd.convolve(images, kernel)
        few_channels = kernel.shape[2] <= FEW_INPUTS and kernel.shape[3] <= FEW_OUTPUTS
        if few_channels and geometry == Geometry(padding=geometry.padding):
            return _by_blocks(images, kernel, geometry)
    return direct(images, kernel, geometry)


def _depthwise(images: Array, kernel: Array, geometry: Geometry) -> Array:
    taps = kernel.reshape(-1, 1, 1, 1, kernel.shape[3])
    return functools.reduce(jnp.add, map(jnp.multiply, window_taps(images, kernel.shape[:2], geometry), taps))


def _by_blocks(images: Array, kernel: Array, geometry: Geometry) -> Array:
    """Neighbouring pixels of a row as the channels of one, since few outputs leave vector registers empty."""
    count, height, width, outputs = jax.eval_shape(lambda: direct(images, kernel, geometry)).shape
    spread = [jnp.pad(kernel, ((0, 0), (at, BLOCK - 1 - at), (0, 0), (0, 0))) for at in range(BLOCK)]
    rows, (left, right) = geometry.padding
    blocked = Geometry((1, BLOCK), (rows, (left, right + -width % BLOCK)))
    found = direct(images, jnp.concatenate(spread, 3), blocked)
    return found.reshape(count, height, width + -width % BLOCK, outputs)[:, :, :width]


def _by_taps(images: Array, kernel: Array, geometry: Geometry) -> Array:
    """One matrix product for each tap of the kernel, over only the pixels that the tap meets."""
    zero = jnp.zeros((), images.dtype)
    gaps = [(0, 0, dilation - 1) for dilation in (1, *geometry.input_dilation, 1)]
    total = jnp.zeros(jax.eval_shape(lambda: direct(images, kernel, geometry)).shape, images.dtype)
    images = lax.pad(images, zero, gaps)
    for tap in itertools.product(*map(range, kernel.shape[:2])):
        window, margins = [], []
        for axis in (0, 1):
            stride, length = geometry.strides[axis], total.shape[1 + axis]
            offset = tap[axis] * geometry.kernel_dilation[axis] - geometry.padding[axis][0]
            met = [out for out in range(length) if 0 <= out * stride + offset < images.shape[1 + axis]]
            if met:
                window.append(slice(met[0] * stride + offset, met[-1] * stride + offset + 1, stride))
                margins.append((met[0], length - 1 - met[-1], 0))
        if len(window) == 2:
            product = images[:, window[0], window[1]] @ kernel[tap]
            total += lax.pad(product, zero, [(0, 0, 0), *margins, (0, 0, 0)])
    return total
