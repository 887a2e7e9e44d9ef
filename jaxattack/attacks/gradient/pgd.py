"""The fixed-radius baselines: FGSM (Goodfellow et al.), BIM (Kurakin et al.) and PGD (Madry et al.)."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxattack.attacks.base import Goal, Limits
from jaxattack.attacks.gradient.descent import Walk, WalkingAttack, crossed, log_odds, look, shown
from jaxattack.core.box import into_box, unblocked
from jaxattack.core.model import Model
from jaxattack.core.norms import ORDERS, Norm
from jaxsweep.pytree import static, traced

_PATH = 2.5  # the least length of all the steps together, in radii: enough to cross the ball


class _InBall(WalkingAttack):
    epsilon: float = traced(1.0, low=0)
    norm: float = static(2, choices=ORDERS)

    def limits(self, goal: Goal) -> Limits:
        return Limits(self.norm, self.epsilon)

    def _shown(self, goal: Goal, change: Array) -> Array:
        size = Norm.of(self.norm).length
        return shown(goal, change, size, jnp.minimum(size(change), self.epsilon))

    def _descend(
        self,
        state: Walk,
        model: Model,
        goal: Goal,
        stride: ArrayLike,
        steps: ArrayLike,
        confidence: ArrayLike,
    ) -> Walk:
        logits, direction = look(model, state.image, functools.partial(log_odds, goal))
        pixels = goal.image.ravel()
        move = stride * self.epsilon * Norm.of(self.norm).steepest(unblocked(pixels, state.change, direction))
        change = Norm.of(self.norm).project(pixels, state.change + move, self.epsilon)
        won = crossed(goal, logits, confidence)
        return state.advance(won, direction, change, self._shown(goal, change), steps)


class FGSM(_InBall):
    """One step of size `epsilon`, in pixel units, up the cross-entropy. A new `norm` compiles again."""

    def step(self, state: Walk, model: Model, goal: Goal) -> Walk:
        return self._descend(state, model, goal, stride=1.0, steps=1, confidence=0.0)


class BIM(_InBall):
    """Up to `steps` steps up the cross-entropy from the clean image, within `epsilon` of it.

    A step is `stride` × `epsilon` long, by default 2.5 / `steps` of it. An image is finished once it is
    misclassified by `confidence` logits. Only a new `norm` compiles again.
    """

    steps: int = traced(50, low=1)
    stride: float | None = traced(None, above=0)
    confidence: float = traced(0.0, low=0)

    def step(self, state: Walk, model: Model, goal: Goal) -> Walk:
        stride = self._usual_stride(state.steps) if self.stride is None else self.stride
        return self._descend(state, model, goal, stride, self.steps, self.confidence)

    def _usual_stride(self, taken: Array) -> ArrayLike:
        return _PATH / self.steps


class PGD(BIM):
    """`BIM` from a random point of the ball.

    In L2 and L∞ the default stride starts at half of `epsilon` and falls evenly to nothing, so that most
    images that fall at all do so in the first few steps.
    """

    def _usual_stride(self, taken: Array) -> ArrayLike:
        if self.norm == 1:
            return super()._usual_stride(taken)
        return jnp.maximum(0.5, 2 * _PATH / (self.steps + 1)) * (1 - taken / self.steps)

    def init(self, key: Array, model: Model, goal: Goal) -> Walk:
        draws = jax.random.uniform(key, (goal.image.size + 1,), jnp.float32, -1, 1)
        noise = draws[1:]
        if self.norm != math.inf:
            noise *= draws[0] / Norm.of(self.norm).length(noise)
        change = into_box(goal.image.ravel(), jnp.float32(self.epsilon) * noise)
        return Walk.start(goal)._replace(change=change, image=self._shown(goal, change))
