"""Moving a change of one image within Lp balls and the pixel box, without sorting.

Each projection follows a path with one parameter, and solves for the point where a size reaches its level.
Clipping is part of the path, so it can't spoil the result afterwards. Any shape works, but pass flat arrays:
on CPU, sums over an array whose last axis is short take up to nine times as long.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxattack.core.inputs import LEVELS
from jaxattack.core.metrics import length

Size = Callable[[Array], Array]
"""How large a change is: 0 for none, and about twice as much for twice the change."""

DUAL = {1: math.inf, 2: 2, math.inf: 1}
_TINY = 1e-30
_ROUGH = 1e-3  # a relative tolerance, where a plain scaling or a later step makes up the rest
_MOST_ROUNDS = 48
_MOST_STRETCH = 1024.0


def into_box(image: Array, change: Array) -> Array:
    return jnp.clip(change, -image, 1 - image)


def unblocked(image: Array, change: Array, direction: Array) -> Array:
    """`direction` without the entries that push against a wall of the box."""
    return jnp.where(jnp.where(direction > 0, change < 1 - image, change > -image), direction, 0)


def heading(direction: Array, norm: float) -> Array:
    """A step of size 1 that gains most along `direction`. In L1 it is dense: a projection thins it out."""
    if norm == math.inf:
        return jnp.sign(direction)
    return direction / jnp.maximum(length(direction, DUAL[norm]), _TINY)


def into_ball(image: Array, change: Array, norm: float, radius: ArrayLike) -> Array:
    """The nearest change that lies in both the ball and the box."""
    if norm == math.inf:
        return into_box(image, jnp.clip(change, jnp.negative(radius), radius))
    path = _shrinking(image, change, norm)
    near = path(_solve(lambda share: length(path(share), norm), radius, tolerance=_ROUGH))
    return near * jnp.minimum(radius / jnp.maximum(length(near, norm), _TINY), 1)


def onto_sphere(image: Array, change: Array, norm: float, radius: ArrayLike) -> Array:
    """A change near `change`, in the box, of exactly this length (Eq. 14 and 18), if the box has one."""
    inside = change if norm == 2 else into_ball(image, change, norm, radius)
    return stretch(image, inside, lambda moved: length(moved, norm), radius)


def onto_plane(image: Array, change: Array, norm: float, direction: Array, gain: Array) -> Array:
    """Shrink `change` until its product with `direction` is only `gain`; a change short of that is kept."""
    path = _shrinking(image, change, norm)
    return path(
        _solve(lambda share: jnp.sum(direction * path(share)), jnp.maximum(gain, 0), tolerance=_ROUGH)
    )


def stretch(image: Array, change: Array, size: Size, level: ArrayLike, tolerance: float = 4e-6) -> Array:
    """Scale `change`, clipped to the box, until its size is `level`.

    Where no scale is enough it turns towards the box's farthest corner, and ends there if that is too near.
    """
    corner = jnp.where(image < 0.5, 1 - image, -image)
    change = jnp.where(jnp.any(change != 0), change, corner)
    change *= level / jnp.maximum(size(change), _TINY)

    def path(scale: Array) -> Array:
        turn = jnp.maximum(scale / _MOST_STRETCH - 1, 0)
        return (1 - turn) * into_box(image, scale * change) + turn * corner

    return path(_solve(lambda scale: size(path(scale)), level, 2 * _MOST_STRETCH, tolerance))


def nearest_on_grid(image: Array, change: Array) -> Array:
    """The change to the nearest 8-bit image, for an `image` that is one itself."""
    return jnp.round(into_box(image, change) * LEVELS) / LEVELS


def onto_grid(image: Array, change: Array, size: Size, level: ArrayLike) -> Array:
    """The largest rounded multiple of `change` whose size is at most `level`.

    Rounding towards zero would be safe too, but wipes out a change of about one level a pixel.
    """

    def halve(round_: Array, scale: Array) -> Array:
        larger = scale + jnp.float32(2.0 ** (1 - round_))
        return jnp.where(size(nearest_on_grid(image, larger * change)) <= level * (1 + 1e-6), larger, scale)

    return nearest_on_grid(image, lax.fori_loop(0, 12, halve, jnp.float32(0)) * change)


def _shrinking(image: Array, change: Array, norm: float) -> Callable[[Array], Array]:
    """The projections of `change` on the box and ever larger balls: none of it at 0, all of it at 1."""
    if norm == 2:
        return lambda share: into_box(image, share * change)
    largest = length(change, math.inf)

    def capped(cap: Array) -> Array:
        return jnp.clip(change, -cap * largest, cap * largest)

    # In L1 the cube spreads out the small thresholds, where most entries drop out.
    return lambda share: into_box(image, change - capped((1 - share) ** 3) if norm == 1 else capped(share))


def _solve(value: Size, level: ArrayLike, most: float = 1.0, tolerance: float = 4e-6) -> Array:
    """Where in [0, most] `value`, which is 0 at 0, rises to `level`; `most` if it stays below.

    Secant steps from 1, which end exactly on these piecewise linear paths, within a shrinking bracket.
    """

    def refine(search: Any) -> Any:
        rounds, _, at, before, miss_before, low, high = search
        miss = jnp.float32(value(at) - level)
        low, high = jnp.where(miss < 0, at, low), jnp.where(miss < 0, high, at)
        done = (jnp.abs(miss) <= tolerance * level) | (high - low <= 2e-7 * high)
        secant = at - miss * (at - before) / jnp.where(miss == miss_before, _TINY, miss - miss_before)
        # Late secant steps may creep along one side of the bracket, so every other one is a halving.
        trusted = (low < secant) & (secant < high) & ((rounds < 8) | (rounds % 2 == 0))
        following = jnp.where(trusted, secant, jnp.minimum((low + high) / 2, 8 * at))
        return rounds + 1, done, jnp.where(done, at, following), at, miss, low, high

    zero, none = jnp.float32(0), jnp.float32(level) <= 0
    start = jnp.int32(0), none, jnp.where(none, zero, 1), zero, -jnp.float32(level), zero, zero + most
    return lax.while_loop(lambda search: ~search[1] & (search[0] < _MOST_ROUNDS), refine, start)[2]
