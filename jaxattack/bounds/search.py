"""Find the largest radius that a bound proves, from few evaluations of it.

A safeguarded secant method in log-log space. The ratio of a margin's proved drop to its clean value is close
to `linear · radius + excess · radiusᵖ`. The search fits that to its last two points and tries the root; if
the steps stop shrinking, it bisects, as Brent's method does.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

TOLERANCE = 2e-3  # how far below the largest provable radius the search may end
SMALLEST = 1e-30  # radius; its products with weights still lie within float32's range
MOST_BOUNDS = 48  # evaluations: enough to bisect that whole range down to the tolerance
USUAL_POWER = 2.6  # p until two points are known; about what MLPs of three layers show


class RadiusTrial(NamedTuple):
    radius: Array  # its logarithm, as of every radius here
    ratios: Array


class RadiusSearch(NamedTuple):
    proved: Array
    failed: Array
    latest: RadiusTrial
    trial: Array  # the radius to try next
    last_step: Array  # the length of the step to the latest point
    tried: Array
    done: Array
    carried: Any


def largest_radius(
    ratios_at: Callable[[Array, Any], tuple[Array, Any]],
    carried: Any,
    guess: Array,
    linear: Array,
    limit: Array,
) -> tuple[Array, Array]:
    """The largest radius up to `limit` at which all ratios are below 1, or 0; and the evaluations it took.

    `ratios_at(radius, carried)` gives the part of each margin that may be lost within the radius, and what
    the next call gets. `linear` is that ratio for a unit of radius, to first order. If `guess` is not above
    0, nothing is evaluated.
    """
    top, bottom = jnp.log(limit), jnp.log(SMALLEST)

    def step(state: RadiusSearch) -> RadiusSearch:
        radius, first = state.trial, state.tried == 0
        ratios, carried = ratios_at(jnp.minimum(jnp.exp(radius), limit), state.carried)
        holds = jnp.all(ratios < 1)
        proved, failed = jnp.where(holds, radius, state.proved), jnp.where(holds, state.failed, radius)
        point = RadiusTrial(radius, jnp.clip(jnp.nan_to_num(ratios, nan=1e30), 1e-30, 1e30))
        distance, moved = _to_root(state.latest, point, linear, first), abs(radius - state.latest.radius)
        trial = radius + distance - TOLERANCE / 4
        converging = (trial > proved) & (trial < failed) & (abs(distance) < 0.75 * state.last_step)
        outward = radius + jnp.where(holds, 1, -1) * jnp.maximum(2 * moved, TOLERANCE)
        fallback = jnp.where(jnp.isfinite(failed - proved), (proved + failed) / 2, outward)
        trial = jnp.where(converging | (first & jnp.isfinite(trial)), trial, fallback)
        trial = jnp.clip(trial, proved + TOLERANCE / 2, failed - TOLERANCE / 4)
        close = holds & ~first & (moved < 0.2) & (distance < 0.6 * TOLERANCE)
        done = close | (failed - proved <= 0.99 * TOLERANCE) | (proved >= top) | (failed <= bottom)
        last_step, count = jnp.where(state.tried > 1, moved, jnp.inf), state.tried + 1
        trial = jnp.clip(trial, bottom, top)
        return RadiusSearch(
            proved, failed, point, trial, last_step, count, done | (count >= MOST_BOUNDS), carried
        )

    infinite, trial = jnp.full_like(top, jnp.inf), jnp.minimum(jnp.log(guess), top)
    latest, count, done = RadiusTrial(trial, linear), jnp.int32(0), ~(guess > 0)
    start = RadiusSearch(
        -infinite, infinite, latest, trial, last_step=infinite, tried=count, done=done, carried=carried
    )
    end = lax.while_loop(lambda state: ~state.done, step, start)
    return jnp.minimum(jnp.exp(end.proved), limit), end.tried


def _to_root(before: RadiusTrial, now: RadiusTrial, linear: Array, first: Array) -> Array:
    """How far from the latest radius the first ratio reaches 1, by the fitted curves."""
    then, part = linear * jnp.exp(before.radius), linear * jnp.exp(now.radius)
    convex = (now.ratios > 1.02 * part) & (first | (before.ratios > 1.02 * then))
    then, part = jnp.where(convex, then, 0), jnp.where(convex, part, 0)  # a box may make a ratio concave
    excess = jnp.log(now.ratios - part)
    power = (excess - jnp.log(before.ratios - then)) / (now.radius - before.radius)
    power = jnp.fmax(jnp.where(first, jnp.where(convex, USUAL_POWER, 1), power), 0.05)

    def newton(_: int, distance: Array) -> Array:
        curved = excess + power * distance
        total = jnp.logaddexp(jnp.log(part) + distance, curved)
        return distance - total / (1 + (power - 1) * jnp.exp(curved - total))

    return lax.fori_loop(0, 5, newton, jnp.zeros_like(part)).min()
