"""An adversarial example at an exact Lp distance (Du, Liu and Yan, Algorithm 1)."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.fft import dctn
from jax.typing import ArrayLike

from jaxattack.attacks.base import Goal, Limits
from jaxattack.attacks.gradient import descent
from jaxattack.attacks.gradient.descent import DescentAttack, DescentState, LpAttack, TargetSelection
from jaxattack.attacks.gradient.losses import Loss
from jaxattack.core.box import unblocked
from jaxattack.core.model import Model
from jaxattack.core.norms import L1, ORDERS
from jaxsweep.errors import InputError
from jaxsweep.pytree import static, traced

_DEFAULT_RADIUS = 1.0
_L1_STRIDE = 0.25  # a full stride would stake everything on the few pixels that one gradient favours
_STRIDE = 0.5  # of the radius, on the sphere; it falls to nothing at the last step


class ControlledLp(LpAttack, DescentAttack):
    """An example at an exact distance from the image, with pixels in [0, 1].

    Algorithm 1 is tried against several classes, and the gradients that are left refine the best try by
    projected descent on the sphere (Eq. 14 and 18). `steps=growth` gives Algorithm 1 alone.

    Args:
        radius: the distance; 1 if neither this nor `tau` is given.
        tau: the distance beyond each image's certified radius ε_NNS.
        norm: 1, 2 or `math.inf`. A new one compiles again.
        alpha: the weight of the DCT term in Eq. 16.
        steps: the most gradients an image.
        growth: the steps in which Algorithm 1 grows the change.
        rivals: the most classes to try.
        direction: "margin", or "bound" for the gradient of Eq. 19's bound gap. A new one compiles again.
        loss: "margin", or one of `PGD`'s, which then picks the class too. A new one compiles again.
        certificate: the method of `certify` that gives ε_NNS. "complete" is the nearest to the true radius.

    Example:
        >>> import jax, jaxattack as ja
        >>> model, (images, labels) = ja.load_model("mnist-mlp"), ja.load_data("digits", limit=4)
        >>> result = ja.attack(jax.random.key(0), model, images, labels, ja.ControlledLp(radius=1.5))
        >>> bool(abs(result.l2[result.correct] - 1.5).max() < 1e-3)
        True
    """

    radius: float | None = traced(None, low=0)
    tau: float | None = traced(None, low=0)
    norm: float = static(2, choices=ORDERS)
    alpha: float = traced(0.0, low=0)
    steps: int = traced(50, low=1)
    growth: int = traced(3, low=1)
    rivals: int = traced(9, low=1)
    direction: str = static("margin", choices=("margin", "bound"))
    loss: Loss = static("margin")
    certificate: str = static("crown", choices=("ibp", "crown", "tight", "complete"))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.radius is not None and self.tau is not None:
            raise InputError("ControlledLp: give radius or tau, not both")

    @property
    def floor_norm(self) -> float | None:
        return self.norm if self.tau is not None or self.direction == "bound" else None

    @property
    def floor_method(self) -> str:
        return self.certificate

    def limits(self, goal: Goal) -> Limits:
        return Limits(self.norm, self._radius(goal), exact=True)

    def init(self, key: Array, model: Model, goal: Goal) -> DescentState:
        fitting = 3 * self.steps // (5 * (self.growth + 1))  # the refinement keeps two fifths of the steps
        wanted = (
            1 if self.direction == "bound" or self.loss != "margin" else jnp.minimum(self.rivals, fitting)
        )
        return DescentState.start(goal)._replace(rivals=TargetSelection.start(model, goal, wanted))

    def step(self, state: DescentState, model: Model, goal: Goal) -> DescentState:
        assert state.rivals is not None
        growth = jnp.minimum(self.growth, self.steps)
        period = growth + 1  # a trial's last step looks at where it has landed
        refining_from = period * state.rivals.trials
        on_trial, position = state.steps < refining_from, state.steps % period
        growing, new_trial = on_trial & (position < growth), on_trial & (position == 0)
        rivals, logits, direction = state.rivals.logits_and_grad(
            model, goal, state.image, new_trial, self.loss
        )
        if self.direction == "bound":
            direction = -descent.zero_nonfinite(self._bound_gradient(model, goal, state.image))
        weighted = lax.cond(self.alpha == 0, lambda: direction, lambda: direction + self._dct(state.image))

        pixels, radius = goal.image.ravel(), self._radius(goal)
        first = jnp.where((goal.floor > 0) & (growth > 1), jnp.minimum(goal.floor, radius), radius / growth)
        share = (radius - first) / jnp.maximum(growth - 1, 1)  # Algorithm 1, lines 4 and 9
        left = jnp.minimum((self.steps - state.steps) / jnp.maximum(self.steps - refining_from, 1), 1)
        stride = jnp.where(growing, jnp.where(new_trial, first, share), _STRIDE * radius * left)
        stride *= _L1_STRIDE if self.lp is L1 else 1
        unit_step = self.lp.steepest(unblocked(pixels, state.change, weighted))
        change, score = state.change + stride * unit_step, goal.margin(logits)
        if self.lp is L1:
            # A short trial ends far from sparse, so half of what a long step promises counts too.
            promising = self.lp.project(pixels, state.change + radius * unit_step, radius)
            score = rivals.margin(goal, logits) - jnp.sum(direction * (promising - state.change)) / 2

        ended, last = on_trial & ~growing, state.steps + 1 == refining_from
        rivals = rivals.record_trial(ended, last, score, change)
        grown = radius - (growth - 1 - position) * share
        target_length = jnp.where(growing, grown, jnp.where(ended & ~last, 0, radius))
        change = self.lp.onto_sphere(pixels, jnp.where(last, rivals.change, change), target_length)
        image = descent.quantize_within(goal, change, self.lp.length, target_length)
        adversarial = descent.is_adversarial(goal, logits) & ~growing
        return state._replace(rivals=rivals).advance(adversarial, direction, change, image, self.steps)

    def _dct(self, image: Array) -> Array:
        return jnp.float32(self.alpha) * dctn(image, axes=(0, 1), norm="ortho").ravel()  # Eq. 16 and 20-22

    def _bound_gradient(self, model: Model, goal: Goal, image: Array) -> Array:
        """Of Eq. 19's gap, over a ball of radius ε_NNS around `image`."""
        from jaxattack.bounds.scores import bound_gap

        return jax.grad(bound_gap, 1)(model, image, goal.label, goal.target, goal.floor, self.norm).ravel()

    def _radius(self, goal: Goal) -> ArrayLike:
        if self.tau is not None:
            return goal.floor + self.tau  # Definition 6
        return _DEFAULT_RADIUS if self.radius is None else self.radius
