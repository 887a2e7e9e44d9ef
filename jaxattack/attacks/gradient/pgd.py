"""The fixed-radius baselines: FGSM (Goodfellow et al.), BIM (Kurakin et al.) and PGD (Madry et al.)."""

import functools

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxattack.attacks.base import Goal, Limits
from jaxattack.attacks.gradient import descent
from jaxattack.attacks.gradient.descent import DescentAttack, DescentState, LpAttack
from jaxattack.attacks.gradient.losses import Loss, loss_value
from jaxattack.core.box import into_box, unblocked
from jaxattack.core.model import Model
from jaxattack.core.norms import L1, ORDERS
from jaxsweep.pytree import static, traced

_PATH_LENGTH = 2.5  # the least length of all the steps together, in radii: enough to cross the ball
_FIRST_STRIDE = 0.5  # in radii: most images that fall at all then do so in the first few steps


class _InBall(LpAttack, DescentAttack):
    epsilon: float = traced(1.0, low=0)
    norm: float = static(2, choices=ORDERS)

    def limits(self, goal: Goal) -> Limits:
        return Limits(self.norm, self.epsilon)

    def _descend(
        self,
        state: DescentState,
        model: Model,
        goal: Goal,
        loss: Loss,
        stride: ArrayLike,
        steps: ArrayLike,
        confidence: ArrayLike,
    ) -> DescentState:
        logits, direction = descent.logits_and_grad(
            model, state.image, functools.partial(loss_value, loss, goal)
        )
        pixels = goal.image.ravel()
        move = stride * self.epsilon * self.lp.steepest(unblocked(pixels, state.change, direction))
        change = self.lp.project(pixels, state.change + move, self.epsilon)
        adversarial = descent.is_adversarial(goal, logits, confidence)
        return state.advance(
            adversarial,
            direction,
            change,
            descent.quantize_in_ball(goal, change, self.lp, self.epsilon),
            steps,
        )


class FGSM(_InBall):
    """The fast gradient (sign) method: one step of length `epsilon` up the loss.

    Args:
        epsilon: the radius of the ball, with pixels in [0, 1].
        norm: 1, 2 or `math.inf`. A new one compiles again.
        loss: "ce", "margin", "dlr", or a function of (logits, label). A new one compiles again.
    """

    loss: Loss = static("ce")

    def step(self, state: DescentState, model: Model, goal: Goal) -> DescentState:
        return self._descend(state, model, goal, self.loss, stride=1.0, steps=1, confidence=0.0)


class BIM(_InBall):
    """The basic iterative method: projected steps up the loss, from the clean image.

    Args:
        epsilon: the radius of the ball, with pixels in [0, 1].
        norm: 1, 2 or `math.inf`. A new one compiles again.
        steps: the most gradients an image.
        stride: the step size, as a share of `epsilon`; by default 2.5 / `steps`.
        confidence: an image is finished once it is misclassified by this many logits.
        loss: "ce", "margin", "dlr", or a function of (logits, label). A new one compiles again.
    """

    steps: int = traced(50, low=1)
    stride: float | None = traced(None, above=0)
    confidence: float = traced(0.0, low=0)
    loss: Loss = static("ce")

    def step(self, state: DescentState, model: Model, goal: Goal) -> DescentState:
        stride = self._default_stride(state.steps) if self.stride is None else self.stride
        return self._descend(state, model, goal, self.loss, stride, self.steps, self.confidence)

    def _default_stride(self, taken: Array) -> ArrayLike:
        return _PATH_LENGTH / self.steps


class PGD(BIM):
    """Projected gradient descent: `BIM` from a random point of the ball, with the same arguments.

    In L2 and L∞ the default `stride` starts at half of `epsilon` and falls linearly to nothing.

    Example:
        >>> import jax, jaxattack as ja
        >>> model, (images, labels) = ja.load_model("mnist-mlp"), ja.load_data("digits", limit=4)
        >>> result = ja.attack(jax.random.key(0), model, images, labels, ja.PGD(epsilon=2.0))
        >>> bool((result.l2 <= 2.0001).all())
        True
    """

    def _default_stride(self, taken: Array) -> ArrayLike:
        if self.lp is L1:
            return super()._default_stride(taken)
        return jnp.maximum(_FIRST_STRIDE, 2 * _PATH_LENGTH / (self.steps + 1)) * (1 - taken / self.steps)

    def init(self, key: Array, model: Model, goal: Goal) -> DescentState:
        noise = self.lp.sample(key, goal.image.size)
        change = into_box(goal.image.ravel(), jnp.float32(self.epsilon) * noise)
        return DescentState.start(goal)._replace(
            change=change, image=descent.quantize_in_ball(goal, change, self.lp, self.epsilon)
        )
