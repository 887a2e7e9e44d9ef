"""Random search over a patch's position and content: the plain baseline under AS-ES's limits."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxattack.attacks.base import Goal
from jaxattack.attacks.score.patches import PatchAttack, cut, paste, stretch, unit
from jaxattack.attacks.score.random_search import RandomSearch
from jaxattack.attacks.score.sampling import to_index, to_normal, uniforms

RESTARTS = 0.75  # the share of new patches at first: the place matters more than the content
MUTATION = 0.4  # the noise's norm, against a content of norm 1


class Patch(NamedTuple):
    corner: Array  # (1, 2)
    direction: Array  # (1, d), of norm 1


class RandomPatch(PatchAttack, RandomSearch):
    """Each step draws a whole new patch anywhere, or mutates the best one, at the full radius.

    New patches are three steps in four at first, and none at the end of the budget.

    Args:
        patch: the side in pixels; by default a tenth of the image's shorter side. Each value compiles again.
        epsilon: the largest L2 change, with pixels in [0, 1].
        queries: the budget of each image.
    """

    def render(self, solution: Patch, goal: Goal) -> Array:
        clean = cut(goal.image, solution.corner, self.block(goal))
        changed = clean + stretch(solution.direction, clean, self.epsilon)
        return paste(goal.image, solution.corner, self.block(goal), changed)[0]

    def start(self, key: Array, goal: Goal) -> tuple[Array, Patch]:
        key, _, patch = self._draw(key, goal)
        return key, patch

    def propose(self, key: Array, best: Patch, step: Array, goal: Goal) -> tuple[Array, Patch]:
        key, coin, fresh = self._draw(key, goal)
        jump = coin < RESTARTS * (1 - step / self.queries)
        mutated = unit(best.direction + MUTATION * fresh.direction)
        return key, Patch(
            jnp.where(jump, fresh.corner, best.corner), jnp.where(jump, fresh.direction, mutated)
        )

    def _draw(self, key: Array, goal: Goal) -> tuple[Array, Array, Patch]:
        block = self.block(goal)
        key, draws = uniforms(key, 3 + math.prod(block))
        positions = jnp.array([size - side + 1 for size, side in zip(goal.image.shape[:2], block)])
        return key, draws[0], Patch(to_index(draws[1:3], positions)[None], unit(to_normal(draws[None, 3:])))
