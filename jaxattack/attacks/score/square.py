"""The Square attack (Andriushchenko, Croce, Flammarion and Hein, 2020), in L∞ and L2.

A square's side shrinks as the search goes on, so squares are masks over the image, not slices.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattack.attacks.base import Goal, Limits
from jaxattack.attacks.score.patches import INSIDE
from jaxattack.attacks.score.random_search import RandomSearch
from jaxattack.attacks.score.sampling import stage, to_index, to_sign, uniforms
from jaxsweep.pytree import static, traced

HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # the authors' steps, in a run of 10,000
TILES = 5  # bumps along the shorter side at the start, in L2


class Square(RandomSearch):
    """Random search with square-shaped updates, within `epsilon` in `norm`.

    Args:
        epsilon: the largest change, with pixels in [0, 1].
        norm: 2 or `math.inf`. Each compiles apart.
        queries: the budget of each image.
        share: p, the first squares' share of the image.
    """

    epsilon: float = traced(1.0, low=0)
    norm: float = static(2, choices=(2, math.inf))
    queries: int = traced(1000, low=1)
    share: float = traced(0.8, above=0, high=1)

    def limits(self, goal: Goal) -> Limits:
        return Limits(norm=self.norm, radius=self.epsilon)

    def render(self, solution: Array, goal: Goal) -> Array:
        return solution

    def start(self, key: Array, goal: Goal) -> tuple[Array, Array]:
        height, width, channels = goal.image.shape
        if self.norm == math.inf:
            key, stripes = uniforms(key, 1, width, channels)
            return key, self._push(to_sign(stripes), goal)
        side = max(min(height, width) // TILES, 1)
        down, across = height // side, width // side
        key, draws = uniforms(key, down, 1, across, 1, 1 + channels)
        bump = _bump(jnp.arange(side), jnp.arange(side), side, True)
        tiles = jnp.where(draws[..., :1] < 0.5, bump[None, :, None, :, None], bump.T[None, :, None, :, None])
        change = (tiles * to_sign(draws[..., 1:])).reshape(down * side, across * side, channels)
        borders = [(spare // 2, spare - spare // 2) for spare in (height % side, width % side, 0)]
        return key, self._fill(jnp.pad(change, borders), goal)

    def propose(self, key: Array, best: Array, step: Array, goal: Goal) -> tuple[Array, Array]:
        height, width, channels = best.shape
        key, draws = uniforms(key, 5 + channels)
        signs = to_sign(draws[None, None, 5:])
        share = self.share * 0.5 ** stage(step, self.queries, HALVINGS)
        side = jnp.round(jnp.sqrt(share * height * width)).astype(jnp.int32)
        side = jnp.clip(side if self.norm == math.inf else jnp.maximum(side, 3) | 1, 1, min(height, width))
        rows, columns, window = _window(draws[:2], side, best.shape)
        if self.norm == math.inf:
            # A square that is there already would waste the query: take its opposite.
            signs = jnp.where((window & (self._push(signs, goal) != best)).any(), signs, -signs)
            return key, jnp.where(window, self._push(signs, goal), best)

        # The change in a second window, and whatever the box has clipped, moves into the first.
        change, emptied = best - goal.image, _window(draws[2:4], side, best.shape)[2]
        bump = _bump(rows, columns, side, draws[4] < 0.5)
        fresh = _unit(signs * bump[:, :, None] + _unit(window * change))
        unused = jnp.maximum(self.epsilon**2 - jnp.square(change).sum(), 0) / channels
        mass = unused + jnp.square((window | emptied) * change).sum((0, 1), keepdims=True)
        return key, self._fill(jnp.where(window, fresh * jnp.sqrt(mass), ~emptied * change), goal)

    def _push(self, signs: Array, goal: Goal) -> Array:
        return jnp.clip(goal.image + self.epsilon * signs, 0, 1)

    def _fill(self, change: Array, goal: Goal) -> Array:
        return jnp.clip(goal.image + INSIDE * self.epsilon * _unit(change, (0, 1, 2)), 0, 1)


def _window(draws: Array, side: Array, shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """A random square: each row's and column's offset from its corner, and its mask (H, W, 1)."""
    rows, columns = (jnp.arange(size) - to_index(draw, size - side + 1) for size, draw in zip(shape, draws))
    return rows, columns, _within(rows, side)[:, None, None] & _within(columns, side)[None, :, None]


def _within(offsets: Array, side: Array | int) -> Array:
    return (offsets >= 0) & (offsets < side)


def _bump(rows: Array, columns: Array, side: Array | int, upright: Array | bool) -> Array:
    """η at these offsets: a hill above or beside a pit, of norm 1. Ring k around a centre adds 1/(k + 1)²."""
    totals = jnp.asarray(np.cumsum(np.r_[0, 1 / np.arange(1, len(rows) + 2) ** 2]), jnp.float32)
    half = side // 2

    def profile(offsets: Array, halved: Array | bool) -> tuple[Array, Array]:
        in_pit = halved & (offsets >= half)
        centre = jnp.where(in_pit, half + (side - half) // 2, jnp.where(halved, half // 2, half))
        rings = totals[half + 1] - jnp.take(totals, jnp.abs(offsets - centre), mode="clip")
        return _within(offsets, side) * rings, in_pit

    (down, low), (across, right) = profile(rows, upright), profile(columns, jnp.logical_not(upright))
    heights, pit = jnp.minimum(down[:, None], across[None, :]), low[:, None] | right[None, :]
    return (_unit(~pit * heights) - _unit(pit * heights)) / math.sqrt(2)


def _unit(values: Array, axes: tuple[int, ...] = (0, 1)) -> Array:
    return values / jnp.sqrt(jnp.square(values).sum(axes, keepdims=True) + 1e-24)
