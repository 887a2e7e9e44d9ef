"""The losses of the gradient attacks: each maps logits (classes,) to a number that falls towards a win."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxattack.attacks.base import UNTARGETED, Goal
from jaxattack.core.box import TINY
from jaxsweep.errors import InputError

Loss = str | Callable[[Array, Array], Array]
"""A key of `LOSSES`, or a training loss of one image's logits (classes,) and a class."""


def log_odds(goal: Goal, logits: Array) -> Array:
    """The log-odds of the label, or against the target.

    Its gradient points where cross-entropy's does, but doesn't vanish where the softmax saturates.
    """
    untargeted, logits = goal.target == UNTARGETED, logits / goal.unit
    own = jnp.arange(len(logits)) == jnp.where(untargeted, goal.label, goal.target)
    odds = jnp.where(own, logits, 0).sum() - jax.nn.logsumexp(jnp.where(own, -jnp.inf, logits))
    return jnp.where(untargeted, odds, -odds)


def logits_ratio(goal: Goal, logits: Array) -> Array:
    """The difference of logits ratio (Croce and Hein 2020), negated. Two classes get the margin."""
    if len(logits) < 3:
        return goal.margin(logits)
    top = lax.top_k(logits, min(len(logits), 4))[0]
    untargeted = goal.target == UNTARGETED
    lead = jnp.where(untargeted, goal.margin(logits) * goal.unit, logits[goal.label] - logits[goal.target])
    return lead / (top[0] - jnp.where(untargeted, top[2], top[2:].mean()) + 1e-12 * goal.unit)


LOSSES: dict[str, Callable[[Goal, Array], Array]] = {
    "ce": log_odds,
    "margin": Goal.margin,
    "dlr": logits_ratio,
}


def require_loss(loss: Loss, attack: str) -> None:
    if not callable(loss) and loss not in LOSSES:
        names = ", ".join(map(repr, LOSSES))
        raise InputError(f"{attack}: loss must be {names} or a function of (logits, label), not {loss!r}")


def loss_value(loss: Loss, goal: Goal, logits: Array) -> Array:
    """What the attack lowers: a user's loss of the target, or the negative of that of the label."""
    if isinstance(loss, str):
        return LOSSES[loss](goal, logits)
    untargeted = goal.target == UNTARGETED
    return jnp.where(untargeted, -1, 1) * loss(logits, jnp.where(untargeted, goal.label, goal.target))


def margin_weights(loss: Loss, goal: Goal, logits: Array) -> Array:
    """The loss's gradient by the logits, at the margin's scale: for steps that are sized by the margin."""
    weights = jax.grad(loss_value, 2)(loss, goal, logits)
    return 2 * weights / (jnp.maximum(jnp.abs(weights).sum(), TINY) * goal.unit)
