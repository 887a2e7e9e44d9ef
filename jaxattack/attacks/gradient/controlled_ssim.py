"""An adversarial example at an exact structural similarity (Du, Liu and Yan, Section 5)."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxattack.attacks.base import Goal, Limits
from jaxattack.attacks.gradient import descent
from jaxattack.attacks.gradient.descent import DescentAttack, DescentState
from jaxattack.attacks.gradient.losses import Loss, loss_value
from jaxattack.core.box import stretch, unblocked
from jaxattack.core.metrics import masking, ssim_to
from jaxattack.core.model import Model
from jaxattack.core.norms import L2
from jaxsweep.pytree import static, traced

_STRIDE = 0.5  # of the change's own length, falling to nothing at the last step
_SIZE_TOLERANCE = 1e-4  # relative: well inside the 1e-3 of SSIM that the re-check allows


class ControlledSSIM(DescentAttack):
    """An example at an exact structural similarity to the clean image.

    Each step descends Eq. 26's Lagrangian, with the multiplier that leaves SSIM as it is to first order
    (gradient projection), and then scales the change until SSIM is on target.

    Args:
        ssim: the similarity to reach, above 0 and at most 1.
        steps: the most gradients an image.
        loss: "ce", "margin", "dlr", or a function of (logits, label). A new one compiles again.
    """

    ssim: float = traced(0.9, above=0, high=1)
    steps: int = traced(50, low=1)
    loss: Loss = static("ce")

    def limits(self, goal: Goal) -> Limits:
        return Limits(ssim=self.ssim, exact=True)

    def step(self, state: DescentState, model: Model, goal: Goal) -> DescentState:
        objective = functools.partial(loss_value, self.loss, goal)  # Eq. 27
        logits, direction = descent.logits_and_grad(model, state.image, objective)
        pixels, preconditioner, compare = goal.image.ravel(), masking(goal.image).ravel(), ssim_to(goal.image)

        def similarity(change: Array) -> Array:
            return compare(goal.image + change.reshape(goal.image.shape))

        def size(change: Array) -> Array:
            return jnp.sqrt(jnp.maximum(1 - similarity(change), 0))

        normal = descent.zero_nonfinite(jax.grad(similarity)(state.change))
        free = unblocked(pixels, state.change, direction)
        normal = jnp.where(free != 0, normal, 0)
        multiplier = descent.zero_nonfinite(
            jnp.sum(preconditioner * free * normal) / jnp.sum(preconditioner * normal**2)
        )  # ϱ
        started = state.steps > 0
        unit_step = L2.steepest(preconditioner * (free - jnp.where(started, multiplier, 0) * normal))
        stride = _STRIDE * (1 - state.steps / self.steps) * L2.length(state.change)
        level = jnp.sqrt(1 - jnp.float32(self.ssim))
        change = stretch(
            pixels, state.change + jnp.where(started, stride, 1) * unit_step, size, level, _SIZE_TOLERANCE
        )
        image = descent.quantize_within(goal, change, size, level)
        return state.advance(
            descent.is_adversarial(goal, logits) & started, direction, change, image, self.steps
        )
