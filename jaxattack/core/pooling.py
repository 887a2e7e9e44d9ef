"""Pooling of (N, H, W, C) maps, without XLA's gradient of a windowed maximum, which is slow on CPU."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxattack.core.windows import Geometry, Pair, window_taps


def max_pool(maps: Array, window: Pair, geometry: Geometry) -> Array:
    """The largest value in each window of (rows, columns) pixels: (N, H', W', C). Padding never wins."""
    if geometry == Geometry(strides=window):
        return _tiles(maps, window).max((2, 4))
    return _sliding_max(maps, window, geometry)


def sum_pool(maps: Array, window: Pair, geometry: Geometry) -> Array:
    """The sum of each window of (rows, columns) pixels: (N, H', W', C)."""
    if geometry == Geometry(strides=window):
        return _tiles(maps, window).sum((2, 4))
    return _reduce_window(maps, 0.0, lax.add, window, geometry)


def _tiles(maps: Array, window: Pair) -> Array:
    """Whole, disjoint windows, on axes 2 and 4."""
    (count, height, width, channels), (rows, columns) = maps.shape, window
    whole = maps[:, : height - height % rows, : width - width % columns]
    return whole.reshape(count, height // rows, rows, width // columns, columns, channels)


def _reduce_window(maps: Array, start: float, combine: Any, window: Pair, geometry: Geometry) -> Array:
    shape, strides, dilations = (
        (1, *pair, 1) for pair in (window, geometry.strides, geometry.kernel_dilation)
    )
    margins = [(0, 0), *geometry.padding, (0, 0)]
    return lax.reduce_window(maps, start, combine, shape, strides, margins, window_dilation=dilations)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _sliding_max(maps: Array, window: Pair, geometry: Geometry) -> Array:
    return _reduce_window(maps, -np.inf, lax.max, window, geometry)


@_sliding_max.defjvp
def _(window: Pair, geometry: Geometry, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (maps,), (tangent,) = primals, tangents
    largest = _sliding_max(maps, window, geometry)

    def by_index(tangent: Array) -> Array:
        places = _places_of(largest, maps, window, geometry)
        return tangent.ravel().at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def native(tangent: Array) -> Array:  # its transpose, unlike a scatter's, is deterministic on a GPU
        return jax.jvp(lambda x: _reduce_window(x, -np.inf, lax.max, window, geometry), (maps,), (tangent,))[
            1
        ]

    return largest, lax.platform_dependent(tangent, cpu=by_index, default=native)


def _places_of(largest: Array, maps: Array, window: Pair, geometry: Geometry) -> Array:
    """Where in `maps.ravel()` each window first has its largest value."""
    height, width, channels = maps.shape[1:]
    (above, _), (left, _) = geometry.padding
    image, row, column, channel = jnp.indices(largest.shape, sparse=True)
    row, column = row * geometry.strides[0] - above, column * geometry.strides[1] - left
    corners = ((image * height + row) * width + column) * channels + channel
    down, across = np.indices(window).reshape(2, -1) * np.array(geometry.kernel_dilation)[:, None]
    offsets = jnp.zeros(largest.shape, corners.dtype)
    for values, offset in reversed(
        list(zip(window_taps(maps, window, geometry, -np.inf), down * width + across))
    ):
        offsets = jnp.where(values == largest, int(offset) * channels, offsets)
    return jnp.clip(corners + offsets, 0, maps.size - 1)
