"""Find the largest radius that a bound proves, from few evaluations of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

TOLERANCE = 2e-3  # how far below the largest provable radius the search may end
SMALLEST = 1e-30
MOST_BOUNDS = 48


class Search(NamedTuple):
    """Radii, and the shares of each margin that the bound gives up there, all as logarithms."""

    proved: Array
    failed: Array
    radius: Array  # the latest tried
    shares: Array
    trial: Array  # the next to try
    stride: Array  # the length of the step before the latest
    count: Array
    done: Array
    carried: Any


def largest_radius(
    shares_at: Callable[[Array, Any], tuple[Array, Any]],
    carried: Any,
    guess: Array,
    linear: Array,
    limit: Array,
) -> tuple[Array, Array, Any]:
    """The largest radius up to `limit` at which all shares are below 1, or 0; the evaluations; `carried`.

    `shares_at(radius, carried)` gives the share of each margin that may be lost within the radius. `linear`
    is that share for a unit of radius, to first order. Against the radius, on logarithmic axes, a share is
    nearly a line, so the secant method needs few steps. If `guess` is not above 0, nothing is evaluated.
    """
    top, aim = jnp.log(limit), TOLERANCE / 4

    def step(state: Search) -> Search:
        radius = state.trial
        shares, carried = shares_at(jnp.exp(radius), state.carried)
        holds = jnp.all(shares < 1)
        shares = jnp.log(jnp.clip(jnp.nan_to_num(shares, nan=1e30), 1e-30, 1e30))
        proved, failed = jnp.where(holds, radius, state.proved), jnp.where(holds, state.failed, radius)
        moved = radius - state.radius
        # With one point, the slope is guessed: 1 for the first-order part of a share, more for the rest.
        excess = jnp.clip(1 - linear * jnp.exp(radius - shares), 0, 1)
        slopes = jnp.where(state.count > 0, (shares - state.shares) / moved, 1 + 2 * excess)
        distance = jnp.min(-shares / jnp.maximum(slopes, 0.05))
        trial = radius + distance - aim
        inside = (trial > proved) & (trial < failed) & (abs(distance) < 0.75 * state.stride)
        growth = jnp.maximum(2 * abs(moved), TOLERANCE)
        outward = jnp.where(holds, radius + growth, radius - growth)
        fallback = jnp.where(jnp.isfinite(failed - proved), (proved + failed) / 2, outward)
        trial = jnp.where(inside | (state.count == 0), trial, fallback)
        trial = jnp.minimum(jnp.clip(trial, proved + TOLERANCE / 2, failed - TOLERANCE / 4), top)
        near = (state.count > 0) & (abs(moved) < 0.2) & (distance < 0.6 * TOLERANCE)
        done = (holds & near) | (failed - proved <= 0.99 * TOLERANCE) | (proved >= top)
        done |= (failed <= jnp.log(SMALLEST)) | (state.count + 1 >= MOST_BOUNDS)
        stride = jnp.where(state.count > 1, abs(moved), jnp.inf)
        trial = jnp.maximum(trial, jnp.log(SMALLEST))
        return Search(proved, failed, radius, shares, trial, stride, state.count + 1, done, carried)

    never, first = jnp.full_like(top, jnp.inf), jnp.minimum(jnp.log(guess), top)
    start = Search(
        -never, never, first, jnp.zeros_like(linear), first, never, jnp.int32(0), ~(guess > 0), carried
    )
    end = lax.while_loop(lambda state: ~state.done, step, start)
    return jnp.exp(end.proved), end.count, end.carried
