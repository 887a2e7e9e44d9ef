"""Our search for the closest adversarial example.

Like DDN (Rony et al. 2019) and FMN (Pintor et al. 2021) it keeps to the decision boundary with ever shorter
steps. Unlike them it doesn't adapt a radius: as in FAB (Croce and Hein 2020), each step projects on the
linearised boundary, inside the pixel box. That converges so quickly that most of the budget is free for
finding the nearest class.
"""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxattack.attacks.base import CROSSING, Found, Goal, Limits
from jaxattack.attacks.gradient.descent import (
    COARSENESS,
    LpAttack,
    TargetSelection,
    perturb,
    smoothing_widths,
)
from jaxattack.attacks.gradient.losses import Loss
from jaxattack.core.box import into_box, nearest_on_grid, unblocked
from jaxattack.core.model import Model
from jaxattack.core.norms import L1, L2, LINF, ORDERS
from jaxsweep.pytree import static, traced

_TINY = 1e-20  # divisors here meet numerators far above 1
_GAP_TOLERANCE = 1e-3  # an example this little beyond the certified radius ends the search
_PRUNING_RATIO = 1.8  # the trials stop at a class this many times as far as the nearest
_MOMENTUM = 0.6  # heavy ball: averages out the zigzag between linear regions along the boundary
_AIM = 1.5  # steps aim this many crossing margins past the boundary, so that a near miss still succeeds
_LINE_SEARCH_STEPS, _GRID_LINE_SEARCH_STEPS = 3, 10  # rounding makes Newton's steps unreliable
_LEAST_GROWTH, _GRID_LEAST_GROWTH = 2e-4, 0.01  # of a failing scale; doubled at each of the next steps
_GROWTH_DOUBLINGS = 10
_PROBE = 0.05  # a change to every pixel, under which the smoothing's widths are measured
_SMOOTHING = 0.5  # less than at a fixed radius: the slope has to say how far the boundary is
_EXTRA_STEPS = 16  # further steps for an image that has no example yet


class _StepSchedule(NamedTuple):
    """Step sizes (strides) are shares of the distance to the boundary."""

    steps: int
    trial: int  # steps for each class
    trial_stride: float
    first_stride: float  # of the refinement, which anneals to the last
    last_stride: float


# L1 takes short strides: a change that is thinned out slowly ends on better pixels.
_SCHEDULES = {
    L1: _StepSchedule(150, 10, 0.04, 0.2, 0.005),
    L2: _StepSchedule(40, 4, 0.3, 1.0, 0.03),
    LINF: _StepSchedule(80, 4, 0.3, 1.5, 0.03),
}


class _LineSearch(NamedTuple):
    """The final line search over multiples of the last change: Newton's method, safeguarded by bisection."""

    scale: Array
    low: Array  # the largest scale known to fail
    high: Array  # the least scale known to succeed, or infinity

    def narrowed(self, adversarial: Array, newton: Array, least: Array) -> "_LineSearch":
        """Take Newton's step if it stays in the bracket; with no success yet, grow by `least` or more."""
        low = jnp.where(adversarial, self.low, self.scale)
        high = jnp.where(adversarial, self.scale, self.high)
        guess = self.scale + newton
        inward = jnp.where((low < guess) & (guess < high), guess, (low + high) / 2)
        outward = jnp.maximum(jnp.minimum(guess, 2 * self.scale), (1 + least) * self.scale)
        return _LineSearch(jnp.where(jnp.isfinite(high), inward, outward), low, high)


class _MinimumNormState(NamedTuple):
    change: Array  # flat, like the next three
    momentum: Array  # a decaying sum of the refinement's gradients
    point: Array  # the change that the model sees next
    best: Array  # the least change known to succeed
    distance: Array  # its length, or infinity
    widths: Array | None  # of the smoothing, for each unit of distance
    rivals: TargetSelection
    refining_from: Array  # the step at which the trials end
    line_search: _LineSearch
    steps: Array
    done: Array
    had_gradient: Array


class MinimumNorm(LpAttack):
    """The closest example that a local search along the decision boundary finds.

    Several classes get a short trial from the clean image, the nearest one's boundary is refined, and a line
    search scales the change until it just succeeds.

    Args:
        norm: 1, 2 or `math.inf`. A new one compiles again.
        steps: gradients an image; by default 150 in L1, 40 in L2 and 80 in L∞. An image that has no example
            by then gets up to 16 more.
        rivals: the most classes to try.
        certified: compute the certified radius first, unless `attack` is given `floors`. Steps are never
            sized by a smaller distance, and an example that meets it ends the search. Compiles again.
        loss: "margin", or one of `PGD`'s, which then picks the class too. A new one compiles again.
        smooth: follow the gradients of a smoothed model, which pass through rounding, steps and dead ReLUs.
            Examples are still judged on the model itself. Compiles again.

    Example:
        >>> import jax, jaxattack as ja
        >>> model, (images, labels) = ja.load_model("mnist-mlp"), ja.load_data("digits", limit=4)
        >>> result = ja.attack(jax.random.key(0), model, images, labels, ja.MinimumNorm())
        >>> bool(result.success[result.correct].all())
        True
    """

    norm: float = static(2, choices=ORDERS)
    steps: int | None = traced(None, low=4)
    rivals: int = traced(9, low=1)
    certified: bool = static(False)
    loss: Loss = static("margin")
    smooth: bool = static(False)

    @property
    def floor_norm(self) -> float | None:
        return self.norm if self.certified else None

    def limits(self, goal: Goal) -> Limits:
        return Limits(self.norm)

    def init(self, key: Array, model: Model, goal: Goal) -> _MinimumNormState:
        zeros, infinity = jnp.zeros(goal.image.size, jnp.float32), jnp.float32(jnp.inf)
        trial, line_search_from, _ = self._schedule(goal)
        fitting = 2 * line_search_from // (3 * trial)  # trials take at most two thirds of the steps
        rivals = TargetSelection.start(
            model, goal, jnp.minimum(self.rivals, fitting) if self.loss == "margin" else 1
        )
        probe = _PROBE * self.lp.diagonal(goal.image.size)
        return _MinimumNormState(
            change=zeros,
            momentum=zeros,
            point=zeros,
            best=zeros,
            distance=infinity,
            widths=smoothing_widths(key, model, goal, self.lp, probe) if self.smooth else None,
            rivals=rivals,
            refining_from=rivals.trials * trial,
            line_search=_LineSearch(scale=jnp.float32(1), low=jnp.float32(0), high=infinity),
            steps=jnp.int32(0),
            done=jnp.bool(False),
            had_gradient=jnp.bool(False),
        )

    def step(self, state: _MinimumNormState, model: Model, goal: Goal) -> _MinimumNormState:
        trial, line_search_from, max_steps = self._schedule(goal)
        on_trial, in_line_search = state.steps < state.refining_from, state.steps >= line_search_from
        pixels, steps = goal.image.ravel(), state.steps + 1
        image = (pixels + state.point).reshape(goal.image.shape)
        new_trial = on_trial & (state.steps % trial == 0)
        fading = jnp.clip(
            (line_search_from - state.steps) / jnp.maximum(line_search_from - state.refining_from, 1), 0, 1
        )
        distance = self.lp.length(state.point)
        spread = jnp.where(distance > 0, distance, _PROBE * self.lp.diagonal(pixels.size))
        widths = None if state.widths is None else state.widths * jnp.float32(_SMOOTHING * fading * spread)
        rivals, logits, direction = state.rivals.logits_and_grad(
            model, goal, image, new_trial, self.loss, widths
        )

        crossing = CROSSING + COARSENESS * jnp.abs(logits).max() / goal.unit
        adversarial = goal.margin(logits) < -crossing
        closer = adversarial & (distance < state.distance) & (in_line_search | (not goal.quantize))
        distance = jnp.where(closer, distance, state.distance)
        excess = jnp.nan_to_num(rivals.margin(goal, logits) + _AIM * crossing)

        momentum = direction + _MOMENTUM * state.momentum
        stride = self._stride(state, line_search_from)
        change, estimate = self._boundary_step(goal, state.change, direction, momentum, excess, stride)
        ended = on_trial & (steps % trial == 0)
        last = ended & ((steps == state.refining_from) | (estimate > _PRUNING_RATIO * rivals.score))
        rivals = rivals.record_trial(ended, last, estimate, change)
        change = jnp.where(last, rivals.change, jnp.where(ended, 0, change))

        # Scaling may never cross, as when every changed pixel is at a wall, so extra steps move further out.
        extra_step = steps >= max_steps
        line_search, growth = state.line_search, (_GRID_LEAST_GROWTH if goal.quantize else _LEAST_GROWTH)
        least = growth * 2.0 ** jnp.clip(state.steps - line_search_from, 0, _GROWTH_DOUBLINGS)
        slope = jnp.sum(direction * unblocked(pixels, line_search.scale * state.change, state.change))
        narrowed = line_search.narrowed(adversarial, excess / jnp.maximum(slope, _TINY), least)
        line_search = optax.tree.where(in_line_search, narrowed, line_search)
        change = jnp.where(in_line_search & ~extra_step, state.change, change)
        point = into_box(pixels, line_search.scale * change)
        if goal.quantize:
            point = jnp.where(steps >= line_search_from, nearest_on_grid(pixels, point), point)
        proved_closest = distance <= (1 + _GAP_TOLERANCE) * goal.floor
        moved = _MinimumNormState(
            change=change,
            momentum=jnp.where(on_trial, 0, momentum),
            point=point,
            best=jnp.where(closer, state.point, state.best),
            distance=distance,
            widths=state.widths,
            rivals=rivals,
            refining_from=jnp.where(last, steps, state.refining_from),
            line_search=line_search,
            steps=steps,
            done=(extra_step & jnp.isfinite(distance)) | (steps >= max_steps + _EXTRA_STEPS) | proved_closest,
            had_gradient=state.had_gradient | jnp.any(direction != 0),
        )
        return optax.tree.cast_like(moved, state)

    def finished(self, state: _MinimumNormState) -> Array:
        return state.done

    def found(self, state: _MinimumNormState, goal: Goal) -> Found:
        change = jnp.where(jnp.isfinite(state.distance), state.best, state.point)
        return Found(perturb(goal, change), state.steps, state.had_gradient)

    def _schedule(self, goal: Goal) -> tuple[Array, Array, Array]:
        """The steps in a trial, the step at which the line search begins, and the steps in all."""
        schedule = _SCHEDULES[self.lp]
        max_steps = jnp.int32(schedule.steps if self.steps is None else self.steps)
        wanted = _GRID_LINE_SEARCH_STEPS if goal.quantize else _LINE_SEARCH_STEPS
        searching = jnp.minimum(wanted, max_steps // 2)
        return jnp.clip(max_steps // 8, 2, schedule.trial), max_steps - searching, max_steps

    def _stride(self, state: _MinimumNormState, line_search_from: Array) -> Array:
        schedule, refined = _SCHEDULES[self.lp], state.steps - state.refining_from
        progress = jnp.minimum(refined / jnp.maximum(line_search_from - state.refining_from - 1, 1), 1)
        annealed = schedule.first_stride * (schedule.last_stride / schedule.first_stride) ** progress**2
        return jnp.where(refined < 0, schedule.trial_stride, annealed)

    def _boundary_step(
        self, goal: Goal, change: Array, direction: Array, momentum: Array, excess: Array, stride: Array
    ) -> tuple[Array, Array]:
        """Step past the linearised boundary and shrink back onto it. Also gives the distance to expect."""
        pixels = goal.image.ravel()
        free = unblocked(pixels, change, direction)
        unit_step = self.lp.steepest(free)
        missing = jnp.where(jnp.any(free != 0), jnp.maximum(excess, 0), 0)
        target_length = self.lp.length(change) + missing / jnp.maximum(self.lp.dual.length(free), _TINY)
        to_boundary = missing / jnp.maximum(jnp.sum(free * unit_step), _TINY) * unit_step
        tangent_step = self.lp.steepest(unblocked(pixels, change, momentum))
        beyond = stride * jnp.maximum(target_length, goal.floor) * tangent_step
        gain = jnp.sum(direction * change) + excess
        moved = self.lp.onto_plane(pixels, change + to_boundary + beyond, direction, gain)
        shortfall = jnp.maximum(gain / jnp.maximum(jnp.sum(direction * moved), _TINY), 1)
        return moved, self.lp.length(moved) * shortfall
