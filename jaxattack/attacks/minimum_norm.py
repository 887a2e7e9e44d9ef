"""Our search for the closest adversarial example.

Like DDN and FMN it keeps to the decision boundary with ever shorter steps. Unlike them it doesn't adapt a
radius: each step solves for the radius at which the linearised margin is zero, inside the pixel box. That
converges so quickly that most of the budget is free for finding the nearest class.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxattack.attacks.base import CROSSING, Found, Goal, GradientAttack, Limits
from jaxattack.attacks.descent import Rivals, changed
from jaxattack.attacks.geometry import DUAL, heading, into_box, nearest_on_grid, onto_plane, unblocked
from jaxattack.metrics import NORMS, length
from jaxattack.models.model import Model
from jaxsweep.pytree import static, traced

_TINY = 1e-20
_MET = 1e-3  # an example this little beyond the certified radius ends the search


class _Ray(NamedTuple):
    """The closing search over multiples of the last change."""

    scale: Array
    short: Array  # the largest scale known to fail
    enough: Array  # the least scale known to succeed, or infinity

    def narrowed(self, won: Array, newton: Array, least: Array) -> "_Ray":
        """Take Newton's step if it stays in the bracket; with no success yet, grow by `least` or more."""
        short, enough = jnp.where(won, self.short, self.scale), jnp.where(won, self.scale, self.enough)
        guess = self.scale + newton
        inward = jnp.where((short < guess) & (guess < enough), guess, (short + enough) / 2)
        outward = jnp.maximum(jnp.minimum(guess, 2 * self.scale), (1 + least) * self.scale)
        return _Ray(jnp.where(jnp.isfinite(enough), inward, outward), short, enough)


class _Search(NamedTuple):
    change: Array  # flat, like `point` and `best`
    point: Array  # the change that the model sees next
    rivals: Rivals
    ray: _Ray
    best: Array  # the least change known to succeed
    distance: Array  # its length, or infinity
    steps: Array
    done: Array
    had_gradient: Array


class MinimumNorm(GradientAttack):
    """The closest example that `steps` gradients find, after a short trial of up to `rivals` classes.

    With `certified` it first computes the certified radius: no step aims below it, and an example that meets
    it ends the search. A new `norm` or `certified` compiles again.
    """

    norm: float = static(2, choices=NORMS)
    steps: int = traced(50, low=4)
    rivals: int = traced(9, low=1)
    certified: bool = static(False)
    trial: int = traced(2)
    s0: float = traced(0.5)
    s1: float = traced(0.5)
    s2: float = traced(0.02)
    pw: float = traced(1.0)

    @property
    def floor_norm(self) -> float | None:
        return self.norm if self.certified else None

    def limits(self, goal: Goal) -> Limits:
        return Limits(self.norm)

    def init(self, key: Array, model: Model, goal: Goal) -> _Search:
        none, far, no = jnp.zeros(goal.image.size, jnp.float32), jnp.float32(jnp.inf), jnp.bool(False)
        ray = _Ray(jnp.float32(1), jnp.float32(0), far)
        return _Search(none, none, Rivals.start(model, goal), ray, none, far, jnp.int32(0), no, no)

    def step(self, state: _Search, model: Model, goal: Goal) -> _Search:
        # Three phases: trials from the clean image, a walk along the best one's boundary, and the closing.
        closing_from = self.steps - jnp.minimum(10 if goal.quantize else 3, self.steps // 2)
        trials = state.rivals.trials(goal, jnp.minimum(self.rivals, 2 * closing_from // (3 * self.trial)))
        walking_from = trials * self.trial
        on_trial, closing = state.steps < walking_from, state.steps >= closing_from
        pixels, fresh = goal.image.ravel(), on_trial & (state.steps % self.trial == 0)
        image = (pixels + state.point).reshape(goal.image.shape)
        rivals, logits, direction = state.rivals.look(model, goal, image, fresh)

        crossing = CROSSING + 1e-5 * jnp.abs(logits).max()  # large logits round more coarsely
        won, distance = goal.margin(logits) < -crossing, length(state.point, self.norm)
        closer = won & (distance < state.distance) & (closing | (not goal.quantize))
        excess = jnp.nan_to_num(rivals.margin(goal, logits) + 1.5 * crossing)

        progress = jnp.clip(
            (state.steps - walking_from) / jnp.maximum(closing_from - walking_from - 1, 1), 0, 1
        )
        stride = jnp.where(on_trial, self.s0, self.s1 * (self.s2 / self.s1) ** (progress**self.pw))
        change, estimate = self._slide(goal, state.change, direction, excess, stride)
        ended, last = on_trial & ((state.steps + 1) % self.trial == 0), state.steps + 1 == walking_from
        rivals = rivals.closed(ended, last, estimate, change)
        change = jnp.where(closing, state.change, jnp.where(last, rivals.change, jnp.where(ended, 0, change)))

        slope = jnp.sum(direction * unblocked(pixels, state.ray.scale * state.change, state.change))
        least = (0.01 if goal.quantize else 2e-4) * 2.0 ** jnp.maximum(state.steps - closing_from, 0)
        ray = state.ray.narrowed(won, excess / jnp.maximum(slope, _TINY), least)
        ray = _Ray(*(jnp.where(closing, new, old) for new, old in zip(ray, state.ray)))
        point = into_box(pixels, ray.scale * change)
        if goal.quantize:
            point = jnp.where(state.steps + 1 >= closing_from, nearest_on_grid(pixels, point), point)
        return _Search(
            change,
            point,
            rivals,
            ray,
            jnp.where(closer, state.point, state.best),
            jnp.where(closer, distance, state.distance),
            state.steps + 1,
            (state.steps + 1 >= self.steps) | (closer & (distance <= (1 + _MET) * goal.floor)),
            state.had_gradient | jnp.any(direction != 0),
        )

    def finished(self, state: _Search) -> Array:
        return state.done

    def found(self, state: _Search, goal: Goal) -> Found:
        change = jnp.where(jnp.isfinite(state.distance), state.best, state.point)
        return Found(changed(goal, change), state.steps, state.had_gradient)

    def _slide(
        self, goal: Goal, change: Array, direction: Array, excess: Array, stride: Array
    ) -> tuple[Array, Array]:
        """Step past the linearised boundary and shrink back onto it. Also gives the distance to expect."""
        pixels = goal.image.ravel()
        free = unblocked(pixels, change, direction)
        way, missing = heading(free, self.norm), jnp.maximum(excess, 0)
        reach = length(change, self.norm) + missing / jnp.maximum(length(free, DUAL[self.norm]), _TINY)
        forward = missing / jnp.maximum(jnp.sum(free * way), _TINY) + stride * jnp.maximum(reach, goal.floor)
        gain = jnp.sum(direction * change) + excess
        moved = onto_plane(pixels, change + forward * way, self.norm, direction, gain)
        shortfall = jnp.maximum(gain / jnp.maximum(jnp.sum(direction * moved), _TINY), 1)
        return moved, length(moved, self.norm) * shortfall
