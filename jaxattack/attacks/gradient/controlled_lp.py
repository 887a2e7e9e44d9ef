"""An adversarial example at an exact Lp distance (Du, Liu and Yan, Algorithm 1)."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.fft import dctn
from jax.typing import ArrayLike

from jaxattack.attacks.base import Goal, Limits
from jaxattack.attacks.gradient.descent import Rivals, Walk, WalkingAttack, crossed, finite, shown
from jaxattack.core.box import unblocked
from jaxattack.core.model import Model
from jaxattack.core.norms import ORDERS, Norm
from jaxsweep.errors import InputError
from jaxsweep.pytree import static, traced

_DEFAULT_RADIUS = 1.0
_L1_STRIDE = 0.25  # a full stride would stake everything on the few pixels that one gradient favours
_STRIDE = 0.5  # of the radius, on the sphere; it falls to nothing at the last step


class ControlledLp(WalkingAttack):
    """An example at exactly `radius` from the image, or at exactly `tau` beyond its certified radius ε_NNS.

    Algorithm 1 grows the change in `growth` steps. It is tried against up to `rivals` classes, and what is
    left of `steps` gradients moves the best try along the sphere; `steps=growth` gives Algorithm 1 alone.
    `alpha` weighs the DCT term. `direction` is "margin", or "bound" for the gradient of the bound gap.
    With neither `radius` nor `tau` the radius is 1. A new `norm` or `direction` compiles again.
    """

    radius: float | None = traced(None, low=0)
    tau: float | None = traced(None, low=0)
    norm: float = static(2, choices=ORDERS)
    alpha: float = traced(0.0, low=0)
    steps: int = traced(50, low=1)
    growth: int = traced(3, low=1)
    rivals: int = traced(9, low=1)
    direction: str = static("margin", choices=("margin", "bound"))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.radius is not None and self.tau is not None:
            raise InputError("ControlledLp: give radius or tau, not both")

    @property
    def floor_norm(self) -> float | None:
        return self.norm if self.tau is not None or self.direction == "bound" else None

    def limits(self, goal: Goal) -> Limits:
        return Limits(self.norm, self._radius(goal), exact=True)

    def init(self, key: Array, model: Model, goal: Goal) -> Walk:
        fitting = 3 * self.steps // (5 * (self.growth + 1))  # the walk keeps two fifths of the steps
        wanted = 1 if self.direction == "bound" else jnp.minimum(self.rivals, fitting)
        return Walk.start(goal)._replace(rivals=Rivals.start(model, goal, wanted))

    def step(self, state: Walk, model: Model, goal: Goal) -> Walk:
        assert state.rivals is not None
        growth = jnp.minimum(self.growth, self.steps)
        period = growth + 1  # a trial's last step looks at where it has landed
        walking_from = period * state.rivals.trials
        on_trial, position = state.steps < walking_from, state.steps % period
        growing, fresh = on_trial & (position < growth), on_trial & (position == 0)
        rivals, logits, direction = state.rivals.look(model, goal, state.image, fresh)
        if self.direction == "bound":
            direction = -finite(self._bound_gradient(model, goal, state.image))
        pull = lax.cond(
            self.alpha == 0,
            lambda: direction,
            lambda: (
                direction + jnp.float32(self.alpha) * dctn(state.image, axes=(0, 1), norm="ortho").ravel()
            ),  # Eq. 16 and 20-22
        )

        pixels, radius = goal.image.ravel(), self._radius(goal)
        first = jnp.where((goal.floor > 0) & (growth > 1), jnp.minimum(goal.floor, radius), radius / growth)
        share = (radius - first) / jnp.maximum(growth - 1, 1)  # Algorithm 1, lines 4 and 9
        left = jnp.minimum((self.steps - state.steps) / jnp.maximum(self.steps - walking_from, 1), 1)
        stride = jnp.where(growing, jnp.where(fresh, first, share), _STRIDE * radius * left)
        stride *= _L1_STRIDE if self.norm == 1 else 1
        way = Norm.of(self.norm).steepest(unblocked(pixels, state.change, pull))
        change, score = state.change + stride * way, goal.margin(logits)
        if (
            self.norm == 1
        ):  # a short trial ends far from sparse, so half of what a long step promises counts too
            promising = Norm.of(self.norm).project(pixels, state.change + radius * way, radius)
            score = rivals.margin(goal, logits) - jnp.sum(direction * (promising - state.change)) / 2

        ended, last = on_trial & ~growing, state.steps + 1 == walking_from
        rivals = rivals.closed(ended, last, score, change)
        reach = jnp.where(
            growing, radius - (growth - 1 - position) * share, jnp.where(ended & ~last, 0, radius)
        )
        change = Norm.of(self.norm).onto_sphere(pixels, jnp.where(last, rivals.change, change), reach)
        image = shown(goal, change, Norm.of(self.norm).length, reach)
        won = crossed(goal, logits) & ~growing
        return state._replace(rivals=rivals).advance(won, direction, change, image, self.steps)

    def _bound_gradient(self, model: Model, goal: Goal, image: Array) -> Array:
        """Of Eq. 19's gap, over a ball of radius ε_NNS around `image`."""
        from jaxattack.bounds.scores import bound_gap

        return jax.grad(bound_gap, 1)(model, image, goal.label, goal.target, goal.floor, self.norm).ravel()

    def _radius(self, goal: Goal) -> ArrayLike:
        if self.tau is not None:
            return goal.floor + self.tau  # Definition 6
        return _DEFAULT_RADIUS if self.radius is None else self.radius
