"""Ways around the slow cases of XLA's CPU convolution."""

import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxattack.core import winograd
from jaxattack.core.windows import Geometry, direct, window_taps

FEW_INPUTS, FEW_OUTPUTS = 16, 6  # channels, up to which `_by_blocks` saves more than its zeros cost
COLOURS = 4  # input channels, up to which it does so for any narrow output
WIDE = 32  # output channels, from which XLA uses its faster library
BLOCK = 8  # pixels at most: the floats in an AVX2 register
WEIGHTS_PER_PIXEL = 8  # in one tap, from which transposing a kernel costs more than scattering its products
CHUNK_FLOATS = 2**20  # of patches at a time in a kernel's gradient, so that they stay in the cache


def fastest_on_cpu(images: Array, kernel: Array, geometry: Geometry) -> Array:
    """With a kernel (rows, columns, C / groups, outputs)."""
    inputs, outputs = kernel.shape[2:]
    if 1 < geometry.groups == images.shape[3] == outputs:
        return _depthwise(images, kernel, geometry)
    if geometry.groups == 1 and images.size:
        if images.shape[1] < kernel.shape[0] or images.shape[2] < kernel.shape[1]:
            return _on_its_own(lambda: _by_taps(images, kernel, geometry))
        if winograd.pays(images, kernel, geometry):
            return _on_its_own(lambda: winograd.convolve(images, kernel, geometry, direct))
        narrow = (inputs <= FEW_INPUTS and outputs <= FEW_OUTPUTS) or (inputs <= COLOURS and outputs < WIDE)
        if narrow and geometry == Geometry(geometry.strides, geometry.padding):
            return _by_blocks(images, kernel, geometry)
    return direct(images, kernel, geometry)


def swapped_on_cpu(images: Array, kernel: Array, geometry: Geometry) -> Array:
    """With a kernel (rows, columns, outputs, C / groups), as in the gradient to a layer's input."""
    usual = kernel.swapaxes(2, 3)
    large = math.prod(kernel.shape[2:]) > WEIGHTS_PER_PIXEL * math.prod(images.shape[:3]) > 0
    if geometry.groups > 1 or not large or min(kernel.shape[2:]) < WIDE:
        return fastest_on_cpu(images, usual, geometry)
    stored = kernel[::-1, ::-1]  # which cancels the gradient's own mirroring, so that nothing is copied
    if winograd.pays(images, usual, geometry):
        return _on_its_own(lambda: winograd.convolve(images, stored, geometry, _by_scattering, mirrored=True))
    return _on_its_own(lambda: _by_scattering(images, stored, geometry))


def kernel_gradient_on_cpu(
    images: Array, cotangent: Array, shape: tuple[int, ...], geometry: Geometry
) -> Array:
    """The transpose of the convolution in its kernel of `shape` (rows, columns, C / groups, outputs)."""
    if geometry.groups > 1 or shape[2] < WIDE or not images.size:
        method = _depthwise if 1 < geometry.groups == images.shape[3] == shape[3] else direct
        kernel = jnp.zeros_like(images, shape=shape)
        return jax.linear_transpose(lambda kernel: method(images, kernel, geometry), kernel)(cotangent)[0]
    taps = math.prod(shape[:3])
    fitting = max(CHUNK_FLOATS // (math.prod(cotangent.shape[1:3]) * taps), 1)
    size = max(size for size in range(1, fitting + 1) if len(images) % size == 0)

    def add(total: Array, chunk: tuple[Array, Array]) -> tuple[Array, None]:
        patches = jnp.concatenate(window_taps(chunk[0], shape[:2], geometry), -1).reshape(-1, taps)
        turned = chunk[1].reshape(-1, shape[3]).T
        return total + _on_its_own(lambda: turned @ patches), None

    chunks = images.reshape(-1, size, *images.shape[1:]), cotangent.reshape(-1, size, *cotangent.shape[1:])
    return lax.scan(add, jnp.zeros_like(images, shape=(shape[3], taps)), chunks)[0].T.reshape(shape)


def _on_its_own(compute: Callable[[], Array]) -> Array:
    """`compute()` in a branch that is always taken, so that XLA neither fuses across it nor starts it early.

    Otherwise the scratch arrays of all layers are made at the start, and their page faults double the time.
    """
    result = jax.eval_shape(compute)
    return lax.cond(lax.optimization_barrier(True), compute, lambda: jnp.zeros(result.shape, result.dtype))


def _depthwise(images: Array, kernel: Array, geometry: Geometry) -> Array:
    taps = kernel.reshape(-1, 1, 1, 1, kernel.shape[3])
    return functools.reduce(jnp.add, map(jnp.multiply, window_taps(images, kernel.shape[:2], geometry), taps))


def _by_blocks(images: Array, kernel: Array, geometry: Geometry) -> Array:
    """Neighbouring pixels of a row as the channels of one, since few outputs leave vector registers empty."""
    count, height, width, outputs = jax.eval_shape(lambda: direct(images, kernel, geometry)).shape
    block, (down, across) = min(BLOCK, math.ceil(WIDE / outputs)), geometry.strides
    shifts = [(at * across, (block - 1 - at) * across) for at in range(block)]
    spread = [jnp.pad(kernel, ((0, 0), shift, (0, 0), (0, 0))) for shift in shifts]
    rows, (left, right) = geometry.padding
    blocked = Geometry((down, block * across), (rows, (left, right + -width % block * across)))
    found = direct(images, jnp.concatenate(spread, 3), blocked)
    return found.reshape(count, height, width + -width % block, outputs)[:, :, :width]


def _by_scattering(images: Array, kernel: Array, geometry: Geometry) -> Array:
    """Each pixel times each tap of a mirrored (rows, columns, outputs, C) kernel, then shifted and added."""
    rows, columns, outputs, channels = kernel.shape
    products = jnp.inner(images.reshape(-1, channels), kernel.reshape(-1, channels))
    by_tap = jnp.unstack(products.reshape(*images.shape[:3], rows * columns, outputs), axis=3)[::-1]
    shifted = (window_taps(maps, (rows, columns), geometry)[tap] for tap, maps in enumerate(by_tap))
    return functools.reduce(jnp.add, shifted)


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
