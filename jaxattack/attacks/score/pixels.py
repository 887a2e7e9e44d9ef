"""The threat model of a few pixels, each free to take any colour."""

import jax.numpy as jnp
from jax import Array

from jaxattack.attacks.base import Goal, Limits, ScoreAttack
from jaxsweep.pytree import static, traced


class PixelAttack(ScoreAttack):
    """An attack that changes at most `pixels` pixels. Each new `pixels` compiles again."""

    pixels: int = static(10, low=1)
    queries: int = traced(1000, low=1)

    def limits(self, goal: Goal) -> Limits:
        return Limits(pixels=self.pixels)

    def slots(self, goal: Goal) -> int:
        """How many pixels a solution lists."""
        return min(self.pixels, area(goal))


def area(goal: Goal) -> int:
    return goal.image.shape[0] * goal.image.shape[1]


def paint(image: Array, positions: Array, colours: Array) -> Array:
    """The image with `colours` (k, C) at the flat `positions` (k,). Positions past the end are ignored."""
    pixels = image.reshape(-1, image.shape[-1])
    # The first of two colours for one pixel wins; a scatter alone leaves that open on accelerators.
    repeated = jnp.tril(positions[:, None] == positions[None, :], -1).any(1)
    return (
        pixels.at[jnp.where(repeated, len(pixels), positions)].set(colours, mode="drop").reshape(image.shape)
    )
