"""Sparse-RS in L0 (Croce, Andriushchenko, Singh, Flammarion and Hein, 2022)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxattack.attacks.base import Goal
from jaxattack.attacks.score.pixels import PixelAttack, area, paint
from jaxattack.attacks.score.random_search import RandomSearch
from jaxattack.attacks.score.sampling import ranks, stage, to_index, uniforms
from jaxsweep.pytree import traced

# The authors' schedule: the steps, in a run of 10,000, at which the share is divided further.
BOUNDARIES = (50, 200, 500, 1000, 2000, 4000, 6000, 8000)
DIVISORS = (2, 4, 5, 6, 8, 10, 12, 15, 20)


class Pixels(NamedTuple):
    positions: Array  # (k,)
    colours: Array  # (k, C), each 0 or 1


class SparseRS(PixelAttack, RandomSearch):
    """Random search over `pixels` pixels at corners of the colour cube; each step redraws some of them.

    Args:
        pixels: the most pixels changed. Each value compiles again.
        queries: the budget of each image.
        share: α. A step redraws from half of this share of the pixels down to a twentieth of it.
    """

    share: float = traced(0.3, above=0)

    def render(self, solution: Pixels, goal: Goal) -> Array:
        return paint(goal.image, *solution)

    def start(self, key: Array, goal: Goal) -> tuple[Array, Pixels]:
        key, draws = uniforms(key, self.slots(goal), 1 + goal.image.shape[2])
        return key, _to_pixels(draws, goal)

    def propose(self, key: Array, best: Pixels, step: Array, goal: Goal) -> tuple[Array, Pixels]:
        slots, channels = best.colours.shape
        key, draws = uniforms(key, slots, 2 + channels)
        share = self.share / jnp.array(DIVISORS)[stage(step, self.queries, BOUNDARIES)]
        redrawn = ranks(draws[:, 0]) < jnp.maximum(jnp.floor(share * slots), 1)
        fresh = _to_pixels(draws[:, 1:], goal)
        positions = jnp.where(redrawn, fresh.positions, best.positions)
        return key, Pixels(positions, jnp.where(redrawn[:, None], fresh.colours, best.colours))


def _to_pixels(draws: Array, goal: Goal) -> Pixels:
    return Pixels(to_index(draws[:, 0], area(goal)), jnp.round(draws[:, 1:]))
