"""Dominance and SPEA2's truncation for any number of objectives, by comparing all pairs.

Points are M arrays (n,). An empty place has infinite objectives.
"""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_ima.problems.arrays import over_pairs, product, take
from jaxopt_ima.problems.base import Objectives

_FARTHEST = np.iinfo(np.int32).max
_MOST_EUCLIDEAN = 3  # objectives. With more, the points farthest from the front would seem the least crowded


def covers(first: Objectives, second: Objectives) -> Array:
    """Weak Pareto dominance: no worse in any objective. The arrays broadcast."""
    return functools.reduce(operator.and_, map(operator.le, first, second))


def dominates(first: Objectives, second: Objectives) -> Array:
    """Pareto dominance: no worse in any objective, and better in one."""
    return covers(first, second) & functools.reduce(operator.or_, map(operator.lt, first, second))


def total(terms: Iterable[Array]) -> Array:
    """A sum in the given order, whatever the shapes."""
    return functools.reduce(operator.add, terms)


def extent(values: Array, counted: Array) -> tuple[Array, Array]:
    """The least of the `counted` values, and their range, or 1 if they have none."""
    low, high = jnp.where(counted, values, jnp.inf).min(), jnp.where(counted, values, -jnp.inf).max()
    return jnp.where(high >= low, low, 0), jnp.where(high > low, high - low, 1)


def normalized(points: Objectives, by: Objectives, counted: Array) -> Objectives:
    """`points` on the scale on which the `counted` ones of `by` span [0, 1]."""
    scales = (extent(values, counted) for values in by)
    return tuple((values - low) / span for values, (low, span) in zip(points, scales))


def squared_length(steps: list[Array]) -> Array:
    """Of the step from a point to another. It is Euclidean, or with many objectives shift-based (Li, Yang and
    Liu 2014): only the objectives in which the point is the better one count."""
    if len(steps) > _MOST_EUCLIDEAN:
        steps = [jnp.maximum(step, 0) for step in steps]
    return total(product(step, step) for step in steps)


def truncate(points: Objectives, alive: Array, size: int) -> tuple[Array, Array]:
    """Which of the `alive` points stay if only `size` may, and the squared distance at which some went.

    SPEA2 drops one of the nearest two points, that whose second neighbour is nearer, and starts again. Here a
    round drops one of each of the nearest pairs at once, so that one round is nearly always enough.
    """
    count = len(alive)
    index, shift = jnp.arange(count, dtype=jnp.int32), count.bit_length()
    points = tuple(jnp.where(alive, values, 0) for values in normalized(points, points, alive))

    def nearest_beyond(others: Any, own: Any) -> Array:
        (*theirs, other), (*mine, own_index, last) = others, own
        # Distances order as their bits do. The lowest bits name the neighbour.
        squares = squared_length(list(map(operator.sub, theirs, mine))).view(jnp.int32)
        keys = squares & -(1 << shift) | other
        return jnp.where((keys > last) & (other != own_index), keys, _FARTHEST).min(1)

    def drop(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        alive = carry[0]
        others = *points, jnp.where(alive, index, _FARTHEST)
        first = over_pairs(nearest_beyond, others, (*points, index, jnp.full(count, -1, jnp.int32))).min(0)
        second = over_pairs(nearest_beyond, others, (*points, index, first)).min(0) >> shift
        neighbour, first = jnp.minimum(first & (1 << shift) - 1, count - 1), first >> shift
        theirs = take(first, neighbour), take(second, neighbour)
        tie = jnp.where(second == theirs[1], index > neighbour, second < theirs[1])
        crowded = alive & jnp.where(first == theirs[0], tie, first < theirs[0])
        keys = jnp.where(crowded, first << shift | index, _FARTHEST)
        place = over_pairs(lambda theirs, mine: (theirs < mine).sum(1), keys, keys).sum(0)
        dropped = crowded & (place < alive.sum() - size)
        return alive & ~dropped, (jnp.where(dropped, first, 0).max() << shift).view(jnp.float32)

    return jax.lax.while_loop(lambda carry: carry[0].sum() > size, drop, (alive, jnp.float32(0)))
