"""CornerSearch (Croce and Hein, 2019): score single pixels, then combine the best.

An edit is one pixel at one corner of the colour cube, numbered position × corners + corner.
"""

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxattack.attacks.base import Goal
from jaxattack.attacks.score.pixels import PixelAttack, area, paint
from jaxattack.attacks.score.sampling import RESERVED, to_index, uniforms
from jaxsweep.pytree import static

GENERATION = 16
GOLDEN_SECTION = 0.382  # the stride, as a share of all edits, that spreads any part of a walk most evenly
COLOUR_BITS = 3  # further channels repeat the first three, lest the corners outnumber any budget


class CornerSearchState(NamedTuple):
    key: Array
    spent: Array
    cursor: Array  # the next edit of the first phase
    shortlist: Array  # the best single edits, best first
    margins: Array  # theirs
    singles: Array  # the edits that the last generation tried, if it was in the first phase


class CornerSearch(PixelAttack):
    """Tries each pixel at each colour corner, then random sets of 2 to `pixels` of the `shortlist` best.

    The first phase gets at most half of the budget. It walks through the edits from a random start in long
    strides, so that any part of it is a sample without repeats from the whole image.

    Args:
        pixels: the most pixels changed. Each value compiles again.
        queries: the budget of each image.
        shortlist: N, the single edits that sets are drawn from. Each value compiles again.
    """

    shortlist: int = static(100, low=1)  # N

    def init(self, key: Array, goal: Goal) -> CornerSearchState:
        key, start = uniforms(key)
        shortlist = jnp.zeros(min(self.shortlist, _edits(goal)), jnp.int32)
        margins = jnp.full(len(shortlist), jnp.inf, jnp.float32)
        cursor = to_index(start, _edits(goal))
        return CornerSearchState(
            key, jnp.int32(0), cursor, shortlist, margins, jnp.zeros(GENERATION, jnp.int32)
        )

    def ask(self, state: CornerSearchState, goal: Goal) -> tuple[Array, CornerSearchState]:
        slots, total = self.slots(goal), _edits(goal)
        stride = next(
            step for step in itertools.count(round(GOLDEN_SECTION * total)) if math.gcd(step, total) == 1
        )
        walk = (
            state.cursor + jnp.array([n * stride % total for n in range(GENERATION + 1)], jnp.int32)
        ) % total

        key, draws = uniforms(state.key, GENERATION, slots)
        known = jnp.clip(state.spent, 1, len(state.shortlist))
        sets = state.shortlist[to_index(1 - jnp.sqrt(draws), known)]  # place i has chance (2N − 2i + 1)/N²

        first = self._first_phase(goal)
        index = (state.spent + jnp.arange(GENERATION))[:, None]
        progress = (index - first) / jnp.maximum(self.queries - RESERVED - first, 1)
        sizes = jnp.where(index < first, 1, 2 + jnp.floor(progress * (slots - 1)))
        positions, corners = jnp.divmod(jnp.where(index < first, walk[:-1, None], sets), _corners(goal))
        positions = jnp.where(jnp.arange(slots)[None] < sizes, positions, area(goal))
        bits = jnp.arange(goal.image.shape[2])[None, None] % COLOUR_BITS
        colours = (corners[:, :, None] >> bits & 1).astype(jnp.float32)
        candidates = jax.vmap(paint, (None, 0, 0))(goal.image, positions, colours)
        return candidates, state._replace(key=key, cursor=walk[-1], singles=walk[:-1])

    def tell(self, state: CornerSearchState, margins: Array, goal: Goal) -> CornerSearchState:
        single = state.spent + jnp.arange(GENERATION) < self._first_phase(goal)
        pooled = jnp.concatenate([state.margins, jnp.where(single & ~jnp.isnan(margins), margins, jnp.inf)])
        best, places = jax.lax.top_k(-pooled, len(state.shortlist))
        shortlist = jnp.concatenate([state.shortlist, state.singles])[places]
        return state._replace(spent=state.spent + GENERATION, shortlist=shortlist, margins=-best)

    def _first_phase(self, goal: Goal) -> Array:
        budget = self.queries - RESERVED
        return jnp.clip(
            budget if self.pixels == 1 else budget // 2, min(GENERATION, _edits(goal)), _edits(goal)
        )


def _corners(goal: Goal) -> int:
    return 2 ** min(goal.image.shape[2], COLOUR_BITS)


def _edits(goal: Goal) -> int:
    return area(goal) * _corners(goal)
