"""What the gradient attacks share: the gradient query, and a descent that stops at a success."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxattack.attacks.base import CROSSING, UNTARGETED, Found, Goal, GradientAttack
from jaxattack.attacks.gradient.losses import Loss, margin_weights, require_loss
from jaxattack.core.box import TINY, Size, into_box, onto_grid
from jaxattack.core.model import Model
from jaxattack.core.norms import L1, L2, LINF, Norm
from jaxattack.core.smoothing import measure_widths, smoothed

COARSENESS = 1e-5
"""Rounding grows with the logits, so a closest example goes this share of the largest past `CROSSING`."""
# In L2 and L1 an attack gathers its change on few pixels, and moves the layers further than noise does.
_SMOOTHING = {LINF: 0.5, L2: 2.0, L1: 6.0}


def flat_logits(model: Model, goal: Goal) -> Callable[[Array], Array]:
    """The model as a function from one flat image to its logits (classes,)."""
    return lambda point: model.logits(point.reshape(1, *goal.image.shape))[0]


def logits_and_grad(
    model: Model, image: Array, loss: Callable[[Array], Array], widths: Array | None = None
) -> tuple[Array, Array]:
    """One query: the logits at `image`, and the flat direction in which `loss(logits)` falls fastest.

    With `widths`, the direction is that of the smoothed model.
    """

    def scored(point: Array) -> tuple[Array, Array]:
        batch = point.reshape(1, *image.shape)
        logits = (model.logits(batch) if widths is None else smoothed(model.logits, batch, widths))[0]
        return -loss(logits), logits

    direction, logits = jax.grad(scored, has_aux=True)(image.ravel())
    return logits, zero_nonfinite(direction)


def zero_nonfinite(direction: Array) -> Array:
    return jnp.where(jnp.isfinite(direction), direction, 0)


def smoothing_widths(key: Array, model: Model, goal: Goal, norm: Norm, radius: ArrayLike) -> Array:
    """Widths for `smoothed`, for each unit of radius, as measured under random signs of length `radius`."""
    pixels, radius = goal.image.ravel(), jnp.maximum(jnp.float32(radius), TINY)
    noise = jax.random.rademacher(key, pixels.shape, jnp.float32) * radius / norm.diagonal(pixels.size)
    widths = measure_widths(flat_logits(model, goal), pixels, pixels + into_box(pixels, noise))
    return _SMOOTHING[norm] * widths / radius


class DescentState(NamedTuple):
    change: Array  # flat: where the search stands, off the 8-bit grid too
    image: Array  # what the model sees of it
    steps: Array
    done: Array
    had_gradient: Array
    rivals: "TargetSelection | None" = None

    @classmethod
    def start(cls, goal: Goal) -> Self:
        change, false = jnp.zeros(goal.image.size, jnp.float32), jnp.bool(False)
        return cls(change, goal.image, steps=jnp.int32(0), done=false, had_gradient=false)

    def advance(
        self, adversarial: Array, direction: Array, change: Array, image: Array, max_steps: ArrayLike
    ) -> Self:
        """Stay if `adversarial`, else move on. The driver judges the move that follows the last gradient."""
        moved = self._replace(
            change=change,
            image=jnp.where(adversarial, self.image, image),
            steps=self.steps + 1,
            done=adversarial | (self.steps + 1 >= max_steps),
            had_gradient=self.had_gradient | jnp.any(direction != 0),
        )
        return optax.tree.cast_like(moved, self)  # with 64-bit JAX, a step widens some types


class LossAttack(GradientAttack):
    """An attack that may have a static field `loss`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_loss(getattr(self, "loss", "margin"), type(self).__name__)


class LpAttack(LossAttack):
    """An attack with a static field `norm`, the order that users give."""

    if TYPE_CHECKING:

        @property
        def norm(self) -> float: ...

    @property
    def lp(self) -> Norm:
        return Norm.of(self.norm)


class DescentAttack(LossAttack):
    """An attack whose state is a `DescentState`, with one query a step."""

    def init(self, key: Array, model: Model, goal: Goal) -> DescentState:
        return DescentState.start(goal)

    def finished(self, state: DescentState) -> Array:
        return state.done

    def found(self, state: DescentState, goal: Goal) -> Found:
        return Found(goal.snap(state.image), state.steps, state.had_gradient)


def is_adversarial(goal: Goal, logits: Array, confidence: ArrayLike = 0.0) -> Array:
    return goal.margin(logits) < -CROSSING - confidence / goal.unit


def perturb(goal: Goal, change: Array) -> Array:
    return goal.snap(goal.image + jnp.float32(change).reshape(goal.image.shape))


def quantize_within(goal: Goal, change: Array, size: Size, level: ArrayLike) -> Array:
    """The image for a change of size `level`: if the goal asks for it, an 8-bit one that is no farther."""
    if goal.quantize:
        change = onto_grid(goal.image.ravel(), change, size, level)
    return perturb(goal, change)


def quantize_in_ball(goal: Goal, change: Array, norm: Norm, radius: ArrayLike) -> Array:
    """The image for a change that lies in the ball. Rounding makes it no longer."""
    return quantize_within(goal, change, norm.length, jnp.minimum(norm.length(change), radius))


class TargetSelection(NamedTuple):
    """Which class a search aims at, as in MultiTargeted (Gowal et al. 2019).

    The runner-up is not always the nearest class, so several get a short trial, and the best one the rest.
    """

    trials: Array  # the most there will be
    current: Array
    tried: Array  # (classes,)
    best: Array  # the class whose trial ended with the least score,
    score: Array
    change: Array  # and where it ended

    @classmethod
    def start(cls, model: Model, goal: Goal, wanted: ArrayLike) -> Self:
        classes = jax.eval_shape(model.logits, goal.image[None]).shape[-1]
        trials = jnp.where(goal.target == UNTARGETED, jnp.clip(wanted, 1, classes - 1), 1).astype(jnp.int32)
        zero, change = jnp.int32(0), jnp.zeros(goal.image.size, jnp.float32)
        tried = jnp.arange(classes) == goal.label
        return cls(trials, current=zero, tried=tried, best=zero, score=jnp.float32(jnp.inf), change=change)

    def logits_and_grad(
        self,
        model: Model,
        goal: Goal,
        image: Array,
        new_trial: Array,
        loss: Loss,
        widths: Array | None = None,
    ) -> tuple[Self, Array, Array]:
        """One query on the current class's margin. A `new_trial` turns to the likeliest untried class."""

        def objective(logits: Array) -> Array:
            if loss == "margin":
                return self._next_class(new_trial, logits).margin(goal, logits)
            return jnp.sum(logits * margin_weights(loss, goal, jax.lax.stop_gradient(logits)))

        logits, direction = logits_and_grad(model, image, objective, widths)
        return self._next_class(new_trial, logits), logits, direction

    def _next_class(self, new_trial: Array, logits: Array) -> Self:
        likeliest = jnp.int32(jnp.argmax(jnp.where(self.tried, -jnp.inf, logits)))
        current = jnp.where(new_trial, likeliest, self.current)
        return self._replace(current=current, tried=self.tried | (jnp.arange(len(logits)) == current))

    def record_trial(self, ended: Array, last: Array, score: Array, change: Array) -> Self:
        """If a trial has `ended`, note its result; after the `last` one, return to the best class."""
        better = ended & (score < self.score)
        best = jnp.where(better, self.current, self.best)
        return self._replace(
            current=jnp.where(last, best, self.current),
            best=best,
            score=jnp.where(better, score, self.score),
            change=jnp.where(better, jnp.float32(change), self.change),
        )

    def margin(self, goal: Goal, logits: Array) -> Array:
        """The label's lead over the current class or, with a single trial, the goal's own margin."""
        classes = jnp.arange(len(logits))
        lead = jnp.where(classes == goal.label, logits, 0) - jnp.where(classes == self.current, logits, 0)
        return jnp.where(self.trials > 1, lead.sum() / goal.unit + goal.slack, goal.margin(logits))
