"""Our search for the closest adversarial example.

Like DDN and FMN it keeps to the decision boundary with ever shorter steps. Unlike them it doesn't adapt a
radius: each step solves for the radius at which the linearised margin is zero, inside the pixel box. That
converges so quickly that most of the budget is free for finding the nearest class.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxattack.attacks.base import CROSSING, Found, Goal, GradientAttack, Limits
from jaxattack.attacks.gradient.descent import COARSENESS, Rivals, changed, typed_like
from jaxattack.core.box import into_box, nearest_on_grid, unblocked
from jaxattack.core.model import Model
from jaxattack.core.norms import ORDERS, Norm
from jaxsweep.pytree import static, traced

_TINY = 1e-20
_MET = 1e-3  # an example this little beyond the certified radius ends the search
_HOPELESS = 1.8  # the trials stop at a class this many times as far as the nearest
_MOMENTUM = 0.6
_OVERTIME = 16  # further steps for an image that has no example yet


class _Tuning(NamedTuple):
    """Strides are shares of the distance to the boundary."""

    steps: int
    trial: int  # steps for each class
    trial_stride: float
    first_stride: float  # of the walk
    last_stride: float


# L1 takes short strides: a change that is thinned out slowly ends on better pixels.
_TUNINGS = {
    1: _Tuning(150, 10, 0.04, 0.2, 0.005),
    2: _Tuning(40, 4, 0.3, 1.0, 0.03),
    math.inf: _Tuning(80, 4, 0.3, 1.5, 0.03),
}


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
    change: Array  # flat, like the next three
    drift: Array  # a fading sum of the walk's gradients
    point: Array  # the change that the model sees next
    best: Array  # the least change known to succeed
    distance: Array  # its length, or infinity
    rivals: Rivals
    walking_from: Array  # the step at which the trials end
    ray: _Ray
    steps: Array
    done: Array
    had_gradient: Array


class MinimumNorm(GradientAttack):
    """The closest example that `steps` gradients find: by default 150 in L1, 40 in L2 and 80 in L∞.

    Up to `rivals` classes get a short trial from the clean image, then the search walks along the nearest
    one's boundary, and it closes by scaling its change until that just succeeds. An image that has no example
    by then gets up to 16 more steps.

    With `certified` the certified radius is computed first, unless `attack` is given `floors`: strides are
    never taken from a smaller distance, and an example that meets it ends the search.
    A new `norm` or `certified` compiles again.
    """

    norm: float = static(2, choices=ORDERS)
    steps: int | None = traced(None, low=4)
    rivals: int = traced(9, low=1)
    certified: bool = static(False)

    @property
    def floor_norm(self) -> float | None:
        return self.norm if self.certified else None

    def limits(self, goal: Goal) -> Limits:
        return Limits(self.norm)

    def init(self, key: Array, model: Model, goal: Goal) -> _Search:
        none, far, no = jnp.zeros(goal.image.size, jnp.float32), jnp.float32(jnp.inf), jnp.bool(False)
        ray = _Ray(jnp.float32(1), jnp.float32(0), far)
        trial, closing_from, _ = self._schedule(goal)
        rivals = Rivals.start(model, goal, jnp.minimum(self.rivals, 2 * closing_from // (3 * trial)))
        return _Search(none, none, none, none, far, rivals, rivals.trials * trial, ray, jnp.int32(0), no, no)

    def step(self, state: _Search, model: Model, goal: Goal) -> _Search:
        trial, closing_from, most = self._schedule(goal)
        on_trial, closing = state.steps < state.walking_from, state.steps >= closing_from
        pixels, steps = goal.image.ravel(), state.steps + 1
        image = (pixels + state.point).reshape(goal.image.shape)
        rivals, logits, direction = state.rivals.look(
            model, goal, image, on_trial & (state.steps % trial == 0)
        )

        crossing = CROSSING + COARSENESS * jnp.abs(logits).max()
        won, distance = goal.margin(logits) < -crossing, Norm.of(self.norm).length(state.point)
        closer = won & (distance < state.distance) & (closing | (not goal.quantize))
        distance = jnp.where(closer, distance, state.distance)
        excess = jnp.nan_to_num(rivals.margin(goal, logits) + 1.5 * crossing)

        drift = direction + _MOMENTUM * state.drift
        stride = self._stride(state, closing_from)
        change, estimate = self._slide(goal, state.change, direction, drift, excess, stride)
        ended = on_trial & (steps % trial == 0)
        last = ended & ((steps == state.walking_from) | (estimate > _HOPELESS * rivals.score))
        rivals = rivals.closed(ended, last, estimate, change)
        change = jnp.where(last, rivals.change, jnp.where(ended, 0, change))

        # Scaling may never cross, as when every changed pixel is at a wall, so overtime slides further out.
        overtime = steps >= most
        ray, least = (
            state.ray,
            (0.01 if goal.quantize else 2e-4) * 2.0 ** jnp.clip(state.steps - closing_from, 0, 10),
        )
        slope = jnp.sum(direction * unblocked(pixels, ray.scale * state.change, state.change))
        narrowed = ray.narrowed(won, excess / jnp.maximum(slope, _TINY), least)
        ray = _Ray(*(jnp.where(closing, new, old) for new, old in zip(narrowed, ray)))
        change = jnp.where(closing & ~overtime, state.change, change)
        point = into_box(pixels, ray.scale * change)
        if goal.quantize:
            point = jnp.where(steps >= closing_from, nearest_on_grid(pixels, point), point)
        moved = _Search(
            change,
            jnp.where(on_trial, 0, drift),
            point,
            jnp.where(closer, state.point, state.best),
            distance,
            rivals,
            jnp.where(last, steps, state.walking_from),
            ray,
            steps,
            (overtime & jnp.isfinite(distance))
            | (steps >= most + _OVERTIME)
            | (distance <= (1 + _MET) * goal.floor),
            state.had_gradient | jnp.any(direction != 0),
        )
        return typed_like(state, moved)

    def finished(self, state: _Search) -> Array:
        return state.done

    def found(self, state: _Search, goal: Goal) -> Found:
        change = jnp.where(jnp.isfinite(state.distance), state.best, state.point)
        return Found(changed(goal, change), state.steps, state.had_gradient)

    def _schedule(self, goal: Goal) -> tuple[Array, Array, Array]:
        """The steps in a trial, the step at which the closing begins, and the steps in all."""
        tuning = _TUNINGS[self.norm]
        most = jnp.int32(tuning.steps if self.steps is None else self.steps)
        closing = jnp.minimum(10 if goal.quantize else 3, most // 2)
        return jnp.clip(most // 8, 2, tuning.trial), most - closing, most

    def _stride(self, state: _Search, closing_from: Array) -> Array:
        tuning, walked = _TUNINGS[self.norm], state.steps - state.walking_from
        progress = jnp.minimum(walked / jnp.maximum(closing_from - state.walking_from - 1, 1), 1)
        walking = tuning.first_stride * (tuning.last_stride / tuning.first_stride) ** progress**2
        return jnp.where(walked < 0, tuning.trial_stride, walking)

    def _slide(
        self, goal: Goal, change: Array, direction: Array, drift: Array, excess: Array, stride: Array
    ) -> tuple[Array, Array]:
        """Step past the linearised boundary and shrink back onto it. Also gives the distance to expect."""
        pixels = goal.image.ravel()
        free = unblocked(pixels, change, direction)
        way, missing = (
            Norm.of(self.norm).steepest(free),
            jnp.where(jnp.any(free != 0), jnp.maximum(excess, 0), 0),
        )
        reach = Norm.of(self.norm).length(change) + missing / jnp.maximum(
            Norm.of(self.norm).dual.length(free), _TINY
        )
        to_boundary = missing / jnp.maximum(jnp.sum(free * way), _TINY) * way
        beyond = (
            stride
            * jnp.maximum(reach, goal.floor)
            * Norm.of(self.norm).steepest(unblocked(pixels, change, drift))
        )
        gain = jnp.sum(direction * change) + excess
        moved = Norm.of(self.norm).onto_plane(pixels, change + to_boundary + beyond, direction, gain)
        shortfall = jnp.maximum(gain / jnp.maximum(jnp.sum(direction * moved), _TINY), 1)
        return moved, Norm.of(self.norm).length(moved) * shortfall
