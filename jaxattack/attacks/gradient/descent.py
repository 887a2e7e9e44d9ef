"""What the gradient attacks share: losses, one look at the model, and a walk that stops at a success."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxattack.attacks.base import CROSSING, UNTARGETED, Found, Goal, GradientAttack
from jaxattack.core.box import Size, onto_grid
from jaxattack.core.model import Model

State = TypeVar("State")

COARSENESS = 1e-5
"""Rounding grows with the logits, so a closest example goes this share of the largest past `CROSSING`."""


def look(model: Model, image: Array, loss: Callable[[Array], Array]) -> tuple[Array, Array]:
    """One query: the logits at `image`, and the flat direction in which `loss(logits)` falls fastest."""

    def scored(point: Array) -> tuple[Array, Array]:
        logits = model.logits(point.reshape(1, *image.shape))[0]
        return -loss(logits), logits

    direction, logits = jax.grad(scored, has_aux=True)(image.ravel())
    return logits, finite(direction)


def finite(direction: Array) -> Array:
    return jnp.where(jnp.isfinite(direction), direction, 0)


def typed_like(state: State, moved: State) -> State:
    """`moved` with the types of `state`: with 64-bit JAX, a step's arithmetic widens some of them."""
    return jax.tree.map(lambda old, new: new.astype(old.dtype), state, moved)


def log_odds(goal: Goal, logits: Array) -> Array:
    """The log-odds of the label, or against the target.

    Its gradient points where cross-entropy's does, but doesn't vanish where the softmax saturates.
    """
    untargeted = goal.target == UNTARGETED
    own = jnp.arange(len(logits)) == jnp.where(untargeted, goal.label, goal.target)
    odds = jnp.where(own, logits, 0).sum() - jax.nn.logsumexp(jnp.where(own, -jnp.inf, logits))
    return jnp.where(untargeted, odds, -odds)


class Walk(NamedTuple):
    change: Array  # flat: where the search stands, off the 8-bit grid too
    image: Array  # what the model sees of it
    steps: Array
    done: Array
    had_gradient: Array
    rivals: "Rivals | None" = None

    @classmethod
    def start(cls, goal: Goal) -> "Walk":
        return cls(
            jnp.zeros(goal.image.size, jnp.float32),
            goal.image,
            jnp.int32(0),
            jnp.bool(False),
            jnp.bool(False),
        )

    def advance(self, won: Array, direction: Array, change: Array, image: Array, most: ArrayLike) -> "Walk":
        """Stay if `won`, else move on; after `most` steps the last move is left for the driver to judge."""
        moved = Walk(
            change,
            jnp.where(won, self.image, image),
            self.steps + 1,
            won | (self.steps + 1 >= most),
            self.had_gradient | jnp.any(direction != 0),
            self.rivals,
        )
        return typed_like(self, moved)


class WalkingAttack(GradientAttack):
    """An attack whose state is a `Walk`, with one query a step."""

    def init(self, key: Array, model: Model, goal: Goal) -> Walk:
        return Walk.start(goal)

    def finished(self, state: Walk) -> Array:
        return state.done

    def found(self, state: Walk, goal: Goal) -> Found:
        return Found(goal.snap(state.image), state.steps, state.had_gradient)


def crossed(goal: Goal, logits: Array, confidence: ArrayLike = 0.0) -> Array:
    return goal.margin(logits) < -CROSSING - confidence


def changed(goal: Goal, change: Array) -> Array:
    return goal.snap(goal.image + jnp.float32(change).reshape(goal.image.shape))


def shown(goal: Goal, change: Array, size: Size, level: ArrayLike) -> Array:
    """The image for a change of size `level`: if the goal asks for it, an 8-bit one that is no farther."""
    if goal.quantize:
        change = onto_grid(goal.image.ravel(), change, size, level)
    return changed(goal, change)


class Rivals(NamedTuple):
    """Which class a search aims at. The runner-up is not always the nearest, so several get a short trial."""

    trials: Array  # the most there will be
    current: Array
    tried: Array  # (classes,)
    best: Array  # the class whose trial ended with the least score,
    score: Array
    change: Array  # and where it ended

    @classmethod
    def start(cls, model: Model, goal: Goal, wanted: ArrayLike) -> "Rivals":
        classes = jax.eval_shape(model.logits, goal.image[None]).shape[-1]
        trials = jnp.where(goal.target == UNTARGETED, jnp.clip(wanted, 1, classes - 1), 1).astype(jnp.int32)
        nobody, none = jnp.int32(0), jnp.zeros(goal.image.size, jnp.float32)
        return cls(trials, nobody, jnp.arange(classes) == goal.label, nobody, jnp.float32(jnp.inf), none)

    def look(self, model: Model, goal: Goal, image: Array, fresh: Array) -> tuple["Rivals", Array, Array]:
        """`look` with the current class's margin; if `fresh`, turn first to the likeliest untried class."""
        logits, direction = look(
            model, image, lambda logits: self._opened(fresh, logits).margin(goal, logits)
        )
        return self._opened(fresh, logits), logits, direction

    def _opened(self, fresh: Array, logits: Array) -> "Rivals":
        current = jnp.where(
            fresh, jnp.int32(jnp.argmax(jnp.where(self.tried, -jnp.inf, logits))), self.current
        )
        return self._replace(current=current, tried=self.tried | (jnp.arange(len(logits)) == current))

    def closed(self, ended: Array, last: Array, score: Array, change: Array) -> "Rivals":
        """If a trial has `ended`, note its result; after the `last` one, return to the best class."""
        better = ended & (score < self.score)
        best = jnp.where(better, self.current, self.best)
        return Rivals(
            self.trials,
            jnp.where(last, best, self.current),
            self.tried,
            best,
            jnp.where(better, score, self.score),
            jnp.where(better, jnp.float32(change), self.change),
        )

    def margin(self, goal: Goal, logits: Array) -> Array:
        """The label's lead over the current class or, with a single trial, the goal's own margin."""
        classes = jnp.arange(len(logits))
        lead = jnp.where(classes == goal.label, logits, 0) - jnp.where(classes == self.current, logits, 0)
        return jnp.where(self.trials > 1, lead.sum(), goal.margin(logits))
