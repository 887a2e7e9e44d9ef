"""Adam on estimated gradients: ZOO (Chen et al., 2017) and AutoZOOM (Tu et al., 2019).

Both minimise ‖δ‖₂² + c · margin, so neither has a radius. Only the margin's gradient is estimated.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxattack.attacks.base import LEVELS, Goal, Limits, ScoreAttack
from jaxattack.attacks.score.sampling import to_sign, uniforms
from jaxsweep.pytree import static, traced

BETA_1, BETA_2 = 0.9, 0.999  # Adam's usual decay rates


class Variables(NamedTuple):
    """What Adam keeps. Each coordinate counts its own steps, since ZOO moves only a few at a time."""

    values: Array
    mean: Array
    square: Array
    steps: Array


class ZOOState(NamedTuple):
    key: Array
    variables: Variables
    probed: Array  # ZOO's coordinates, or AutoZOOM's direction


class _Estimating(ScoreAttack):
    queries: int = traced(1000, low=1)
    rate: float = traced(0.01, above=0)
    weight: float = traced(10.0, above=0)  # c
    probe: float = traced(1e-4, above=0)  # h, the step of a finite difference

    def limits(self, goal: Goal) -> Limits:
        return Limits()

    def _probe(self, goal: Goal) -> Array:
        """A step that the 8-bit grid doesn't round away."""
        return jnp.maximum(self.probe, 2 / LEVELS if goal.quantize else 0)

    def _descend(self, old: Variables, margin_slope: Array, distance_slope: Array) -> Variables:
        gradient = distance_slope + self.weight * jnp.nan_to_num(margin_slope, posinf=0, neginf=0)
        mean = BETA_1 * old.mean + (1 - BETA_1) * gradient
        square = BETA_2 * old.square + (1 - BETA_2) * gradient**2
        steps = old.steps + 1
        move = mean / (1 - BETA_1**steps) / (jnp.sqrt(square / (1 - BETA_2**steps)) + 1e-8)
        return Variables(old.values - self.rate * move, mean, square, steps)


class ZOO(_Estimating):
    """Central differences on `coordinates` random values a step, each of which costs two queries.

    Args:
        queries: the budget of each image.
        rate: Adam's learning rate.
        weight: c, the margin's weight against the squared L2 distance.
        probe: h, the step of a finite difference, with pixels in [0, 1].
        coordinates: those moved in a step. Each value compiles again.
    """

    coordinates: int = static(128, low=1)

    def init(self, key: Array, goal: Goal) -> ZOOState:
        chosen = jnp.zeros(min(self.coordinates, goal.image.size), jnp.int32)
        return ZOOState(key, _zeros(goal.image.size), chosen)

    def ask(self, state: ZOOState, goal: Goal) -> tuple[Array, ZOOState]:
        key, draws = uniforms(state.key, goal.image.size)
        chosen = jax.lax.top_k(draws, len(state.probed))[1]
        offsets = self._probe(goal) * jnp.array([1, -1], jnp.float32)[None, :, None]
        nudged = chosen[:, None, None] == jnp.arange(goal.image.size)[None, None]
        candidates = (goal.image.ravel() + state.variables.values)[None, None] + nudged * offsets
        return jnp.clip(candidates, 0, 1).reshape(-1, *goal.image.shape), state._replace(
            key=key, probed=chosen
        )

    def tell(self, state: ZOOState, margins: Array, goal: Goal) -> ZOOState:
        old = jax.tree.map(lambda whole: whole[state.probed], state.variables)
        clean, probe = goal.image.ravel()[state.probed], self._probe(goal)
        span = jnp.minimum(probe, clean + old.values) + jnp.minimum(probe, 1 - clean - old.values)
        new = self._descend(old, (margins[::2] - margins[1::2]) / span, 2 * old.values)
        new = new._replace(values=jnp.clip(new.values, -clean, 1 - clean))
        variables = jax.tree.map(lambda whole, part: whole.at[state.probed].set(part), state.variables, new)
        return state._replace(variables=variables)


class AutoZOOM(_Estimating):
    """One random direction a step, two queries, in an image `reduction` times smaller a side.

    Args:
        queries: the budget of each image.
        rate: Adam's learning rate.
        weight: c, the margin's weight against the squared L2 distance.
        probe: h, the step of a finite difference, with pixels in [0, 1].
        reduction: each value compiles again.
    """

    probe: float = traced(1e-3, above=0)
    reduction: int = static(4, low=1)

    def init(self, key: Array, goal: Goal) -> ZOOState:
        height, width, channels = goal.image.shape
        variables = _zeros(math.ceil(height / self.reduction), math.ceil(width / self.reduction), channels)
        return ZOOState(key, variables, variables.values)

    def ask(self, state: ZOOState, goal: Goal) -> tuple[Array, ZOOState]:
        key, draws = uniforms(state.key, *state.probed.shape)
        values, direction = state.variables.values, to_sign(draws)
        pair = jnp.stack([values, values + self._probe(goal) * direction])
        return jax.vmap(_decode, (0, None))(pair, goal), state._replace(key=key, probed=direction)

    def tell(self, state: ZOOState, margins: Array, goal: Goal) -> ZOOState:
        distance = jax.grad(lambda values: jnp.square(_decode(values, goal) - goal.image).sum())
        slope = (margins[1] - margins[0]) / self._probe(goal) * state.probed
        return state._replace(
            variables=self._descend(state.variables, slope, distance(state.variables.values))
        )


def _decode(values: Array, goal: Goal) -> Array:
    return jnp.clip(goal.image + jax.image.resize(values, goal.image.shape, "bilinear"), 0, 1)


def _zeros(*shape: int) -> Variables:
    return Variables(*(jnp.zeros(shape, jnp.float32) for _ in Variables._fields))
