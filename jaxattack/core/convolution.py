"""The convolution that the Flax networks and imported ONNX models share.

Accelerators get one plain `conv_general_dilated`. XLA's CPU convolution is up to a hundred times slower
than usual when it is depthwise, on a map smaller than its kernel, and inside a loop on any layout but
NHWC/HWIO, such as those that automatic differentiation emits. So the CPU has its own branch, and the
gradient to the input is another call of `convolve`. Only reverse-mode differentiation is defined.
"""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxattack.core import winograd

Pair = tuple[int, int]
FEW_INPUTS, FEW_OUTPUTS = (
    16,
    6,
)  # channels, up to which `_by_blocks` saves more than its zeros cost
BLOCK = 8  # pixels: the floats in an AVX2 register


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


@jax.jit(static_argnums=2)
def convolve(images: Array, kernel: Array, geometry: Geometry) -> Array:
    """A two-dimensional convolution layer that avoids XLA's slow cases on CPU.

    Args:
        images: (N, H, W, C).
        kernel: (rows, columns, C / groups, outputs). It is not flipped.
        geometry: strides, padding, dilations and groups. A new one compiles again.

    Returns:
        Feature maps (N, H', W', outputs).

    >>> import jax.numpy as jnp, jaxattack as ja
    >>> ja.convolve(jnp.ones((1, 8, 8, 3)), jnp.ones((3, 3, 3, 16)), ja.Geometry(strides=(2, 2))).shape
    (1, 3, 3, 16)
    """
    return _convolve(images, kernel, geometry)


def convolve_transposed(cotangent: Array, kernel: Array, geometry: Geometry, size: Pair) -> Array:
    """The transpose of `convolve` on maps of `size` = (H, W): from (N, H', W', outputs) to (N, H, W, C)."""
    rows, columns, inputs, _ = kernel.shape
    grouped = kernel[::-1, ::-1].reshape(rows, columns, inputs, geometry.groups, -1)
    turned = grouped.transpose(0, 1, 4, 3, 2).reshape(rows, columns, -1, geometry.groups * inputs)

    def padding(axis: int) -> Pair:
        reach = _dilated(kernel.shape[axis], geometry.kernel_dilation[axis])
        wanted = _dilated(size[axis], geometry.input_dilation[axis])
        given = _dilated(cotangent.shape[1 + axis], geometry.strides[axis])
        before = reach - 1 - geometry.padding[axis][0]
        return before, wanted + reach - 1 - given - before

    reverse = geometry._replace(
        strides=geometry.input_dilation, input_dilation=geometry.strides, padding=(padding(0), padding(1))
    )
    return convolve(cotangent, turned, reverse)


def _dilated(length: int, dilation: int) -> int:
    return (length - 1) * dilation + 1


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve(images: Array, kernel: Array, geometry: Geometry) -> Array:
    @jax.custom_batching.custom_vmap
    def on_cpu(images: Array, kernel: Array) -> Array:
        return _fastest_on_cpu(images, kernel, geometry)

    @on_cpu.def_vmap
    def _(_: int, batched: list[bool], images: Array, kernel: Array) -> tuple[Array, bool]:
        if batched[1]:
            axes = (0 if batched[0] else None, 0, None)
            return jax.vmap(_fastest_on_cpu, axes)(images, kernel, geometry), True
        # The lanes join the batch, so that the method is chosen for the work there really is.
        joined = on_cpu(lax.collapse(images, 0, 2), kernel)
        return joined.reshape(*images.shape[:2], *joined.shape[1:]), True

    direct = functools.partial(_direct, geometry=geometry)
    return lax.platform_dependent(images, kernel, cpu=on_cpu, default=direct)


def _fastest_on_cpu(images: Array, kernel: Array, geometry: Geometry) -> Array:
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
    return _direct(images, kernel, geometry)


def _direct(images: Array, kernel: Array, geometry: Geometry) -> Array:
    return lax.conv_general_dilated(images, kernel, *geometry[:4], ("NHWC", "HWIO", "NHWC"), geometry.groups)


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


def _depthwise(images: Array, kernel: Array, geometry: Geometry) -> Array:
    taps = kernel.reshape(-1, 1, 1, 1, kernel.shape[3])
    return functools.reduce(jnp.add, map(jnp.multiply, window_taps(images, kernel.shape[:2], geometry), taps))


def _by_blocks(images: Array, kernel: Array, geometry: Geometry) -> Array:
    """Neighbouring pixels of a row as the channels of one, since few outputs leave vector registers empty."""
    count, height, width, outputs = jax.eval_shape(lambda: _direct(images, kernel, geometry)).shape
    spread = [jnp.pad(kernel, ((0, 0), (at, BLOCK - 1 - at), (0, 0), (0, 0))) for at in range(BLOCK)]
    rows, (left, right) = geometry.padding
    blocked = Geometry((1, BLOCK), (rows, (left, right + -width % BLOCK)))
    found = _direct(images, jnp.concatenate(spread, 3), blocked)
    return found.reshape(count, height, width + -width % BLOCK, outputs)[:, :, :width]


def _by_taps(images: Array, kernel: Array, geometry: Geometry) -> Array:
    """One matrix product for each tap of the kernel, over only the pixels that the tap meets."""
    zero = jnp.zeros((), images.dtype)
    gaps = [(0, 0, dilation - 1) for dilation in (1, *geometry.input_dilation, 1)]
    total = jnp.zeros(jax.eval_shape(lambda: _direct(images, kernel, geometry)).shape, images.dtype)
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


def _forward(images: Any, kernel: Any, geometry: Geometry) -> tuple[Array, Any]:
    # Attacks never ask for the kernel's gradient; then the images need not be kept, only their size.
    kept = images.value if kernel.perturbed else None
    size = jnp.empty((0, *images.value.shape[1:3]))
    return convolve(images.value, kernel.value, geometry), (kept, size, kernel.value)


def _backward(geometry: Geometry, residuals: Any, cotangent: Array) -> tuple[Array, Array | None]:
    images, size, kernel = residuals
    to_images = convolve_transposed(cotangent, kernel, geometry, size.shape[1:])
    if images is None:
        return to_images, None

    def transposed(method: Any) -> Any:
        return lambda: jax.vjp(lambda weights: method(images, weights, geometry), kernel)[1](cotangent)[0]

    return to_images, lax.platform_dependent(cpu=transposed(_fastest_on_cpu), default=transposed(_direct))


_convolve.defvjp(_forward, _backward, symbolic_zeros=True)
