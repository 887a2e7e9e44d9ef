"""DeepFool (Moosavi-Dezfooli et al.): step to the nearest linearised boundary until the class changes."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxattack.attacks.base import CROSSING, UNTARGETED, Goal, Limits
from jaxattack.attacks.gradient import descent
from jaxattack.attacks.gradient.descent import DescentAttack, DescentState, LpAttack
from jaxattack.attacks.gradient.losses import Loss, margin_weights
from jaxattack.core.box import into_box, nearest_on_grid, unblocked
from jaxattack.core.inputs import LEVELS
from jaxattack.core.model import Model
from jaxattack.core.norms import LINF, ORDERS
from jaxsweep.pytree import static, traced

_LONG_STEP = 16  # times the step that would reach the boundary if the box did not clip it
_LEAST_LEVELS = 0.25  # on the 8-bit grid, a few such steps change the rounded image


class DeepFool(LpAttack, DescentAttack):
    """A close example, from the shortest steps to a linearised boundary that the pixel box allows.

    Args:
        norm: 1, 2 or `math.inf`. A new one compiles again.
        steps: the most steps. Each is one query, with a gradient for every candidate class.
        overshoot: how far a step goes past the boundary, as a share of its length.
        candidates: how many of the likeliest other classes are considered. A new number compiles again.
        loss: "margin", or one of `PGD`'s, which then picks the class too. A new one compiles again.
    """

    norm: float = static(2, choices=ORDERS)
    steps: int = traced(50, low=1)
    overshoot: float = traced(0.02, low=0)
    candidates: int = static(9, low=1)
    loss: Loss = static("margin")

    def limits(self, goal: Goal) -> Limits:
        return Limits(self.norm)

    def step(self, state: DescentState, model: Model, goal: Goal) -> DescentState:
        logits, pull_back = jax.vjp(descent.flat_logits(model, goal), state.image.ravel())
        pixels = goal.image.ravel()
        untargeted, classes = goal.target == UNTARGETED, len(logits)
        own = jax.nn.one_hot(jnp.where(untargeted, goal.label, goal.target), classes, dtype=logits.dtype)
        _, others = lax.top_k(jnp.where(own > 0, -jnp.inf, logits), min(self.candidates, classes - 1))
        leads = own[None] - jax.nn.one_hot(others, classes, dtype=logits.dtype)
        leads *= jnp.where(untargeted, 1, -1) / goal.unit
        margins = (leads * logits[None]).sum(1) + goal.slack
        if self.loss != "margin":
            leads, margins = margin_weights(self.loss, goal, logits)[None], goal.margin(logits)[None]
        gradients = descent.zero_nonfinite(jax.vmap(pull_back)(-leads)[0])
        directions = jax.vmap(unblocked, (None, None, 0))(pixels, state.change, gradients)
        distances = margins / jax.vmap(self.lp.dual.length)(directions)
        # Any one rival will do, but a target has to pass them all, the farthest first.
        chosen = jnp.where(untargeted, jnp.argmin(distances), jnp.argmax(distances))

        direction, gain = directions[chosen], margins[chosen] + 2 * CROSSING
        unit_step = self.lp.steepest(direction)
        if self.lp is not LINF:  # a step longer than any that is wanted, for the projection to shrink
            unit_step *= _LONG_STEP * gain / jnp.maximum(self.lp.dual.length(direction), 1e-20)
        move = descent.zero_nonfinite(self.lp.onto_plane(pixels + state.change, unit_step, direction, gain))
        if goal.quantize:  # shorter steps would leave the rounded image as it is
            move *= jnp.maximum(_LEAST_LEVELS / LEVELS / jnp.maximum(LINF.length(move), 1e-20), 1)
        change = into_box(pixels, state.change + (1 + self.overshoot) * move)
        image = descent.perturb(goal, nearest_on_grid(pixels, change) if goal.quantize else change)
        return state.advance(descent.is_adversarial(goal, logits), direction, change, image, self.steps)
