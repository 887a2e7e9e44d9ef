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
    def by_comparison(maps: Array) -> Array:
        places = window_taps(maps, window, geometry, -np.inf)
        return functools.reduce(lambda best, other: jnp.where(other > best, other, best), places)

    return jax.jvp(by_comparison, primals, tangents)
