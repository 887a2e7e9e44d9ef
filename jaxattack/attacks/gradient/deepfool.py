"""DeepFool (Moosavi-Dezfooli et al.): step to the nearest linearised boundary until the class changes."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxattack.attacks.base import CROSSING, UNTARGETED, Goal, Limits
from jaxattack.attacks.gradient.descent import Walk, WalkingAttack, changed, crossed, finite
from jaxattack.core.box import into_box, nearest_on_grid, unblocked
from jaxattack.core.inputs import LEVELS
from jaxattack.core.model import Model
from jaxattack.core.norms import LINF, ORDERS, Norm
from jaxsweep.pytree import static, traced


class DeepFool(WalkingAttack):
    """A close example, from up to `steps` steps that each go `overshoot` past a linearised boundary.

    A step is one query, and takes a gradient for each of the `candidates` likeliest other classes. It is the
    shortest one that the pixel box allows. A new `norm` or `candidates` compiles again.
    """

    norm: float = static(2, choices=ORDERS)
    steps: int = traced(50, low=1)
    overshoot: float = traced(0.02, low=0)
    candidates: int = static(9, low=1)

    def limits(self, goal: Goal) -> Limits:
        return Limits(self.norm)

    def step(self, state: Walk, model: Model, goal: Goal) -> Walk:
        logits, pull_back = jax.vjp(
            lambda point: model.logits(point.reshape(1, *goal.image.shape))[0], state.image.ravel()
        )
        pixels = goal.image.ravel()
        untargeted, classes = goal.target == UNTARGETED, len(logits)
        own = jax.nn.one_hot(jnp.where(untargeted, goal.label, goal.target), classes, dtype=logits.dtype)
        _, others = lax.top_k(jnp.where(own > 0, -jnp.inf, logits), min(self.candidates, classes - 1))
        leads = (own[None] - jax.nn.one_hot(others, classes, dtype=logits.dtype)) * jnp.where(
            untargeted, 1, -1
        )
        margins = (leads * logits[None]).sum(1)
        directions = jax.vmap(lambda lead: unblocked(pixels, state.change, finite(pull_back(-lead)[0])))(
            leads
        )
        distances = margins / jax.vmap(lambda direction: Norm.of(self.norm).dual.length(direction))(
            directions
        )
        # Any one rival will do, but a target has to pass them all, the farthest first.
        chosen = jnp.where(untargeted, jnp.argmin(distances), jnp.argmax(distances))

        direction, gain = directions[chosen], margins[chosen] + 2 * CROSSING
        way = Norm.of(self.norm).steepest(direction)
        if self.norm != math.inf:  # a step longer than any that is wanted, for the projection to shrink
            way *= 16 * gain / jnp.maximum(Norm.of(self.norm).dual.length(direction), 1e-20)
        move = finite(Norm.of(self.norm).onto_plane(pixels + state.change, way, direction, gain))
        if goal.quantize:  # shorter steps would leave the rounded image as it is
            move *= jnp.maximum(0.25 / LEVELS / jnp.maximum(LINF.length(move), 1e-20), 1)
        change = into_box(pixels, state.change + (1 + self.overshoot) * move)
        image = changed(goal, nearest_on_grid(pixels, change) if goal.quantize else change)
        return state.advance(crossed(goal, logits), direction, change, image, self.steps)
