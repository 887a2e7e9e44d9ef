"""An adversarial example at an exact structural similarity (Du, Liu and Yan, Section 5)."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxattack.attacks.base import Goal, Limits
from jaxattack.attacks.gradient.descent import Walk, WalkingAttack, crossed, finite, log_odds, look, shown
from jaxattack.core.box import stretch, unblocked
from jaxattack.core.metrics import masking, ssim_to
from jaxattack.core.model import Model
from jaxattack.core.norms import L2
from jaxsweep.pytree import traced

_STRIDE = 0.5  # of the change's own length, falling to nothing at the last step


class ControlledSSIM(WalkingAttack):
    """An example whose SSIM to the clean image is `ssim`, from up to `steps` gradients.

    Each step descends Eq. 26's Lagrangian, with the multiplier that leaves SSIM as it is to first order, and
    then scales the change until SSIM is on target. Nothing compiles again.
    """

    ssim: float = traced(0.9, above=0, high=1)
    steps: int = traced(50, low=1)

    def limits(self, goal: Goal) -> Limits:
        return Limits(ssim=self.ssim, exact=True)

    def step(self, state: Walk, model: Model, goal: Goal) -> Walk:
        logits, direction = look(model, state.image, functools.partial(log_odds, goal))  # Eq. 27
        pixels, cheap, compare = goal.image.ravel(), masking(goal.image).ravel(), ssim_to(goal.image)

        def similarity(change: Array) -> Array:
            return compare(goal.image + change.reshape(goal.image.shape))

        def size(change: Array) -> Array:
            return jnp.sqrt(jnp.maximum(1 - similarity(change), 0))

        normal = finite(jax.grad(similarity)(state.change))
        free = unblocked(pixels, state.change, direction)
        normal = jnp.where(free != 0, normal, 0)
        multiplier = finite(jnp.sum(cheap * free * normal) / jnp.sum(cheap * normal**2))  # ϱ
        started = state.steps > 0
        way = L2.steepest(cheap * (free - jnp.where(started, multiplier, 0) * normal))
        stride = _STRIDE * (1 - state.steps / self.steps) * L2.length(state.change)
        level = jnp.sqrt(1 - jnp.float32(self.ssim))
        change = stretch(pixels, state.change + jnp.where(started, stride, 1) * way, size, level, 1e-4)
        image = shown(goal, change, size, level)
        return state.advance(crossed(goal, logits) & started, direction, change, image, self.steps)
