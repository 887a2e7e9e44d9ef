"""Our search for the closest adversarial example."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxattack.attacks.base import CROSSING, Found, Goal, GradientAttack, Limits
from jaxattack.attacks.descent import Rivals
from jaxattack.attacks.geometry import DUAL, heading, into_box, nearest_on_grid, onto_plane, unblocked
from jaxattack.metrics import NORMS, length
from jaxattack.models.model import Model
from jaxsweep.pytree import static, traced

_TINY = 1e-20


class _Ray(NamedTuple):
    """The closing search over multiples of the last change."""

    scale: Array
    short: Array  # the largest scale known to fail
    enough: Array  # the least scale known to succeed, or infinity


class _Search(NamedTuple):
    change: Array
    image: Array  # what the model sees next
    rivals: Rivals
    ray: _Ray
    best: Array  # the closest example so far
    distance: Array  # its distance, or infinity
    steps: Array
    done: Array
    had_gradient: Array


class MinimumNorm(GradientAttack):
    """doc"""

    norm: float = static(2, choices=NORMS)
    steps: int = traced(50, low=4)
    rivals: int = traced(3, low=1)
    certified: bool = static(False)
    trial: int = traced(4)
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
        zero, far, no = jnp.float32(0), jnp.float32(jnp.inf), jnp.bool_(False)
        rivals, ray = Rivals.start(model, goal), _Ray(zero + 1, zero, far)
        return _Search(
            jnp.zeros_like(goal.image), goal.image, rivals, ray, goal.image, far, jnp.int32(0), no, no
        )

    def step(self, state: _Search, model: Model, goal: Goal) -> _Search:
        closing_from = self.steps - jnp.minimum(10 if goal.quantize else 3, self.steps // 2)
        trials = state.rivals.trials(goal, jnp.minimum(self.rivals, closing_from // (3 * self.trial)))
        walking_from = jnp.minimum(trials * self.trial, closing_from)
        on_trial, closing = state.steps < walking_from, state.steps >= closing_from
        fresh = on_trial & (state.steps % self.trial == 0)

        rivals, logits, direction = state.rivals.look(model, goal, state.image, fresh)
        crossing = CROSSING + 1e-5 * jnp.abs(logits).max()  # large logits round more coarsely
        won = goal.margin(logits) < -crossing
        distance = length(state.image - goal.image, self.norm)
        closer = won & (distance < state.distance) & (closing | (not goal.quantize))
        excess = jnp.nan_to_num(rivals.margin(goal, logits)) + 1.5 * crossing

        progress = (state.steps - walking_from) / jnp.maximum(closing_from - walking_from - 1, 1)
        stride = jnp.where(
            on_trial, self.s0, self.s1 * (self.s2 / self.s1) ** (jnp.clip(progress, 0, 1) ** self.pw)
        )
        change, estimate = self._slide(goal, state.change, direction, excess, stride)
        ended, last = on_trial & ((state.steps + 1) % self.trial == 0), state.steps + 1 == walking_from
        rivals = rivals.closed(ended, last, estimate, change)
        change = jnp.where(ended, jnp.where(last, rivals.change, 0), change)

        change = jnp.where(closing, state.change, change)
        slope = jnp.sum(direction * unblocked(goal.image, state.ray.scale * change, change))
        ray = _narrow(
            state.ray, won, excess / jnp.maximum(slope, _TINY), state.steps - closing_from, goal.quantize
        )
        ray = _Ray(*(jnp.where(closing, new, old) for new, old in zip(ray, state.ray)))
        moved = ray.scale * change
        image = goal.image + into_box(goal.image, moved)
        if goal.quantize:
            on_grid = goal.snap(goal.image + nearest_on_grid(goal.image, moved))
            image = jnp.where(state.steps + 1 >= closing_from, on_grid, image)
        return _Search(
            change,
            jnp.clip(image, 0, 1),
            rivals,
            ray,
            jnp.where(closer, state.image, state.best),
            jnp.where(closer, distance, state.distance),
            state.steps + 1,
            state.steps + 1 >= self.steps,
            state.had_gradient | jnp.any(direction != 0),
        )

    def finished(self, state: _Search) -> Array:
        return state.done

    def found(self, state: _Search, goal: Goal) -> Found:
        image = jnp.where(jnp.isfinite(state.distance), state.best, state.image)
        return Found(goal.snap(image), state.steps, state.had_gradient)

    def _slide(
        self, goal: Goal, change: Array, direction: Array, excess: Array, stride: Array
    ) -> tuple[Array, Array]:
        """Step past the linearised boundary and shrink back onto it. Also gives the distance to expect."""
        free = unblocked(goal.image, change, direction)
        way, missing = heading(free, self.norm), jnp.maximum(excess, 0)
        reach = length(change, self.norm) + missing / jnp.maximum(length(free, DUAL[self.norm]), _TINY)
        forward = missing / jnp.maximum(jnp.sum(free * way), _TINY) + stride * jnp.maximum(reach, goal.floor)
        gain = jnp.sum(direction * change) + excess
        moved = onto_plane(goal.image, change + forward * way, self.norm, direction, gain)
        shortfall = jnp.maximum(gain / jnp.maximum(jnp.sum(direction * moved), _TINY), 1)
        return moved, length(moved, self.norm) * shortfall


def _narrow(ray: _Ray, won: Array, newton: Array, rounds: Array, coarse: bool) -> _Ray:
    short, enough = jnp.where(won, ray.short, ray.scale), jnp.where(won, ray.scale, ray.enough)
    least = (0.01 if coarse else 1e-4) * 2.0 ** jnp.maximum(rounds, 0) * ray.scale
    outward = ray.scale + jnp.clip(newton, least, ray.scale)
    guess = ray.scale + newton
    inward = jnp.where((short < guess) & (guess < enough), guess, (short + enough) / 2)
    return _Ray(jnp.where(jnp.isfinite(enough), inward, outward), short, enough)
