"""A weight vector for each individual, such that individuals with near indices have near weights."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_ima.problems.arrays import look_up, product

_LEAST_WEIGHT = 1e-3  # so that no objective is ignored


def weights_of(size: int, objectives: int, index: Array) -> Array:
    """(M, ...) the weights of the individuals `index` among `size`, to a common factor.

    With two objectives, individual i of N has (N − i − ½, i + ½).
    """
    if objectives == 2:
        return jnp.stack([size - index - 0.5, index + 0.5]).astype(jnp.float32)
    table = _simplex(size, objectives).reshape(objectives, *[1] * (index.ndim - 1), size)
    return look_up(jnp.asarray(table), index[None], axis=-1)


def tchebycheff(objectives: Array, weights: Array) -> Array:
    """The largest weighted objective, for both (M, ...). With two objectives, the optimum lies on the ray of
    the swapped weights; with more, dividing keeps the rays as even as the weights (Qi et al. 2014)."""
    terms = map(product if len(weights) == 2 else jnp.divide, objectives, weights)
    return functools.reduce(jnp.maximum, terms)


def scaled_objectives(objectives: Array, best_of: Array, worst_of: Array) -> Array:
    """(M, n) objectives from 0 at the least of some candidates (n,) to 1 at the greatest of some."""
    ideal = jnp.where(best_of[None], objectives, jnp.inf).min(1, keepdims=True)
    nadir = jnp.where(worst_of[None], objectives, -jnp.inf).max(1, keepdims=True)
    return (objectives - jnp.where(jnp.isfinite(ideal), ideal, 0)) / jnp.where(
        nadir > ideal, nadir - ideal, 1
    )


@functools.lru_cache(maxsize=8)
def _simplex(size: int, objectives: int) -> np.ndarray:
    """(M, size) points spread evenly over the simplex, for any size, in the order of a k-d tree's leaves."""
    points, left = np.zeros((objectives, size)), np.ones(size)
    # Hammersley-like points of the cube, with Roberts's generalised golden ratio, broken off a unit stick.
    ratio = max(np.roots([1, *[0] * max(objectives - 3, 0), -1, -1]).real)
    for axis in range(objectives - 1):
        share = (np.arange(size) + 0.5) * (ratio**-axis if axis else 1 / size) % 1
        points[axis] = left * (1 - share ** (1 / (objectives - 1 - axis)))
        left = left - points[axis]
    points[-1] = left
    # Stretched by half of their spacing, the outer points reach the edges.
    margin = size ** (-1 / max(objectives - 1, 1)) / objectives / 2
    points = np.maximum(points - margin, 0)
    points = np.maximum(points / points.sum(0), _LEAST_WEIGHT)
    for depth in range(size.bit_length()):
        cell = (np.arange(size) << depth) // size
        starts = np.flatnonzero(np.diff(cell, prepend=-1))
        width = np.maximum.reduceat(points, starts, axis=1) - np.minimum.reduceat(points, starts, axis=1)
        widest = np.repeat(width.argmax(0), np.diff(starts, append=size))
        points = points[:, np.lexsort((points[widest, np.arange(size)] * (-1) ** (cell + 1), cell))]
    return points.astype(np.float32)
