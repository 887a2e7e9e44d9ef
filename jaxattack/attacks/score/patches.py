"""The threat model of one square patch with a bounded L2 change."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxattack.attacks.base import Goal, Limits, ScoreAttack
from jaxsweep.pytree import static, traced

INSIDE = 1 - 2e-6
"""The share of a radius that is used, so that rounding leaves a change within it."""


class PatchAttack(ScoreAttack):
    """An attack that changes one square of side `patch`, by at most `epsilon` in L2."""

    patch: int | None = static(None, low=1)  # m; a tenth of the image's shorter side by default
    epsilon: float = traced(1.0, low=0)
    queries: int = traced(1000, low=1)

    def limits(self, goal: Goal) -> Limits:
        return Limits(norm=2, radius=self.epsilon, patch=self.side(goal))

    def side(self, goal: Goal) -> int:
        return self.patch or max(min(goal.image.shape[:2]) // 10, 1)

    def block(self, goal: Goal) -> tuple[int, int, int]:
        """The shape of a patch, cut to the image."""
        height, width, channels = goal.image.shape
        return min(self.side(goal), height), min(self.side(goal), width), channels


class PatchPopulation(PatchAttack):
    """A patch attack that hands over patches and their places, so that only what they change is computed."""

    @abc.abstractmethod
    def ask_patches(self, state: Any, goal: Goal) -> tuple[Array, Array, Any]:
        """The candidates' top left pixels (n, 2) and pixel values (n, d), and the state."""

    def ask(self, state: Any, goal: Goal) -> tuple[Array, Any]:
        corners, patches, state = self.ask_patches(state, goal)
        return paste(goal.image, corners, self.block(goal), patches), state


def cut(image: Array, corners: Array, block: tuple[int, ...]) -> Array:
    """The patches of an image whose top left pixels are `corners` (n, 2), each as a row of d values."""
    lines, starts, shape = _as_lines(image, corners, block)
    return jax.vmap(lambda start: jax.lax.dynamic_slice(lines, start, shape))(starts).reshape(
        len(corners), -1
    )


def paste(image: Array, corners: Array, block: tuple[int, ...], patches: Array) -> Array:
    """Copies (n, H, W, C) of an image, each with one of `patches` (n, d) at its corner."""
    lines, starts, shape = _as_lines(image, corners, block)
    copies = jax.vmap(jax.lax.dynamic_update_slice, (None, 0, 0))(lines, patches.reshape(-1, *shape), starts)
    return copies.reshape(-1, *image.shape)


def _as_lines(image: Array, corners: Array, block: tuple[int, ...]) -> tuple[Array, Array, tuple[int, int]]:
    """The same without an axis of channels: on a CPU, a short last axis is slow."""
    height, width, channels = block
    return image.reshape(len(image), -1), corners * jnp.array([[1, channels]]), (height, width * channels)


def lengths(rows: Array) -> Array:
    """The L2 norm (n, 1) of each row, never 0."""
    return jnp.sqrt(jnp.maximum(jnp.square(rows).sum(-1, keepdims=True), 1e-24))


def unit(rows: Array) -> Array:
    return rows / lengths(rows)


def project(changes: Array, clean: Array, radius: float) -> Array:
    """Shrink each change onto the L2 ball if it lies outside, and keep `clean + changes` in [0, 1]."""
    return jnp.clip(changes * jnp.minimum(1, INSIDE * radius / lengths(changes)), -clean, 1 - clean)


def stretch(directions: Array, clean: Array, radius: float) -> Array:
    """Changes along `directions` that use the radius: what [0, 1] clips away goes to the other values."""
    scale = radius / lengths(directions)
    for _ in range(2):
        scale *= jnp.minimum(radius / lengths(jnp.clip(scale * directions, -clean, 1 - clean)), 4) ** 1.5
    return project(jnp.clip(scale * directions, -clean, 1 - clean), clean, radius)
