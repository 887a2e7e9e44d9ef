"""Keeping a change to one image inside the pixel box [0, 1], at a given size, or on the 8-bit grid."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxattack.core.inputs import LEVELS

Size = Callable[[Array], Array]
"""How large a change is: 0 for none, and about twice as much for twice the change."""

TINY = 1e-30  # keeps a divisor from 0, and is still a normal float32
_TOLERANCE = 4e-6  # relative; about what float32 sums over an image can resolve
_MOST_ROUNDS = 48  # every other late round halves the bracket, and float32 has 24 bits
_PURE_SECANT_ROUNDS = 8  # enough on nearly every path
_MOST_STRETCH = 1024.0  # by then all but negligible entries are at a wall
_GRID_BISECTIONS = 12  # finds a scale under 4 to 1/1024, finer than one 8-bit level


def into_box(image: Array, change: Array) -> Array:
    """`change`, clipped so that `image + change` lies in [0, 1]."""
    return jnp.clip(change, -image, 1 - image)


def unblocked(image: Array, change: Array, direction: Array) -> Array:
    """`direction` without the entries that push against a wall of the box: the projected gradient."""
    return jnp.where(jnp.where(direction > 0, change < 1 - image, change > -image), direction, 0)


def stretch(
    image: Array, change: Array, size: Size, level: ArrayLike, tolerance: float = _TOLERANCE
) -> Array:
    """Scale `change`, clipped to the box, until its size is `level`.

    Where no scale is enough it turns towards the box's farthest corner, and ends there if that is too near.
    """
    corner = jnp.where(image < 0.5, 1 - image, -image)
    change = jnp.where(jnp.any(change != 0), change, corner)
    change *= level / jnp.maximum(size(change), TINY)

    def path(scale: Array) -> Array:
        turn = jnp.maximum(scale / _MOST_STRETCH - 1, 0)
        return (1 - turn) * into_box(image, scale * change) + turn * corner

    return path(secant_root(lambda scale: size(path(scale)), level, 2 * _MOST_STRETCH, tolerance))


def nearest_on_grid(image: Array, change: Array) -> Array:
    """The change to the nearest 8-bit image, for an `image` that is one itself."""
    return jnp.round(into_box(image, change) * LEVELS) / LEVELS


def onto_grid(image: Array, change: Array, size: Size, level: ArrayLike) -> Array:
    """The largest rounded multiple of `change` whose size is at most `level`.

    Rounding towards zero would be safe too, but wipes out a change of about one level a pixel.
    """

    def bisect(round_: Array, scale: Array) -> Array:
        larger = scale + jnp.float32(2.0 ** (1 - round_))
        return jnp.where(size(nearest_on_grid(image, larger * change)) <= level * (1 + 1e-6), larger, scale)

    return nearest_on_grid(image, lax.fori_loop(0, _GRID_BISECTIONS, bisect, jnp.float32(0)) * change)


def secant_root(value: Size, level: ArrayLike, most: float = 1.0, tolerance: float = _TOLERANCE) -> Array:
    """Where in [0, most] `value`, which is 0 at 0, rises to `level`; `most` if it stays below.

    The secant method from 1, which ends exactly on piecewise linear paths, safeguarded by bisection (Dekker).
    """

    def refine(search: Any) -> Any:
        rounds, _, at, before, miss_before, low, high = search
        miss = jnp.float32(value(at) - level)
        low, high = jnp.where(miss < 0, at, low), jnp.where(miss < 0, high, at)
        done = (jnp.abs(miss) <= tolerance * level) | (high - low <= 2e-7 * high)
        secant = at - miss * (at - before) / jnp.where(miss == miss_before, TINY, miss - miss_before)
        # Late secant steps may creep along one side of the bracket, so every other one is a halving.
        trusted = (low < secant) & (secant < high) & ((rounds < _PURE_SECANT_ROUNDS) | (rounds % 2 == 0))
        following = jnp.where(trusted, secant, jnp.minimum((low + high) / 2, 8 * at))
        return rounds + 1, done, jnp.where(done, at, following), at, miss, low, high

    zero, none = jnp.float32(0), jnp.float32(level) <= 0
    start = jnp.int32(0), none, jnp.where(none, zero, 1), zero, -jnp.float32(level), zero, zero + most
    return lax.while_loop(lambda search: ~search[1] & (search[0] < _MOST_ROUNDS), refine, start)[2]
