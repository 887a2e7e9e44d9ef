"""Nonlinear operations, and the lines that enclose them.

Every method takes the input's `centre` and the interval of its change. A NaN in either gives NaN.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxattack.bounds.nodes import Node
from jaxattack.bounds.regions import Interval

NEVER = -1e30  # stands for an entry that can't be the maximum


class Relaxation(NamedTuple):
    """lower_slope · Δx + lower_offset ≤ Δy ≤ upper_slope · Δx + upper_offset."""

    lower_slope: Array
    lower_offset: Array
    upper_slope: Array
    upper_offset: Array


@dataclasses.dataclass(eq=False)
class Activation(Node):
    # Whether it stands after another activation with no sum between, so that intervals lose nothing.
    direct: bool = dataclasses.field(default=False, init=False)
    # Whether such an activation follows, which needs good bounds on all that passes through.
    followed: bool = dataclasses.field(default=False, init=False)
    convex = False  # whether `error` is convex in the ends of the interval

    def interval(self, centre: Array, bounds: Interval) -> Interval:
        raise NotImplementedError

    def relax(self, centre: Array, bounds: Interval, typical: Array) -> Relaxation:
        """Lines that enclose the function within `bounds`, and are close at the `typical` change."""
        raise NotImplementedError

    def undecided(self, centre: Array, bounds: Interval) -> Array:
        """The inputs on which tighter bounds would help."""
        raise NotImplementedError

    def slope(self, centre: Array) -> Array:
        """The derivative at the centre."""
        raise NotImplementedError

    def error(self, centre: Array, bounds: Interval) -> Interval:
        """The range of Δy - slope(centre) · Δx."""
        raise NotImplementedError

    def push(self, slope: Array, change: Array) -> Array:
        return slope * change

    def pull(self, coefficients: Array, lines: Relaxation) -> tuple[Array, Array]:
        """Coefficients on the input and an offset that bound coefficients · Δy from below."""
        # Products, since XLA's CPU code for a choice between two broadcast arrays is not vectorised.
        positive, negative = jnp.maximum(coefficients, 0), jnp.minimum(coefficients, 0)
        offset = jnp.sum(positive * lines.lower_offset + negative * lines.upper_offset)
        return positive * lines.lower_slope + negative * lines.upper_slope, offset


class Relu(Activation):
    convex = True

    def change(self, centre: Array, change: Array) -> Array:
        return jnp.maximum(change + jnp.minimum(centre, 0), -jnp.maximum(centre, 0))

    def interval(self, centre: Array, bounds: Interval) -> Interval:
        return self.change(centre, bounds[0]), self.change(centre, bounds[1])

    def relax(self, centre: Array, bounds: Interval, typical: Array) -> Relaxation:
        """The chord above; below, whichever of the two pieces holds the typical point."""
        low, high = centre + bounds[0], centre + bounds[1]
        stable = (low >= 0) | (high <= 0)
        below = jnp.where(stable, high > 0, centre + typical > 0).astype(centre.dtype)
        above = jnp.where(stable, below, high / jnp.where(stable, 1, high - low))
        value = jnp.maximum(centre, 0)
        upper_offset = jnp.where(stable, 0, -above * bounds[0] - value)
        return Relaxation(below, below * centre - value, above, upper_offset)

    def undecided(self, centre: Array, bounds: Interval) -> Array:
        dead = centre + bounds[1] <= 0
        return ~dead if self.followed else ~(dead | (centre + bounds[0] >= 0))

    def slope(self, centre: Array) -> Array:
        return (centre > 0).astype(centre.dtype)

    def error(self, centre: Array, bounds: Interval) -> Interval:
        overshoot = jnp.where(centre > 0, -centre - bounds[0], centre + bounds[1])
        return jnp.zeros_like(centre), jnp.maximum(overshoot, 0)


@dataclasses.dataclass(eq=False)
class Curve(Activation):
    """Any function of each entry whose distance from a line is extreme at known points.

    For any slope, the offsets that make lines of that slope enclose it are then exact.
    """

    knots: Sequence[Array] = ()  # where it may bend or jump
    touching: Callable[[Array], Sequence[Array]] | None = None  # where its smooth parts have a given slope

    def lowest(self, centre: Array, bounds: Interval, weight: Array, slope: Array) -> tuple[Array, Array]:
        """The minimum of weight · (Δy - slope · Δx), and the x at which it lies."""
        low, high, value = centre + bounds[0], centre + bounds[1], self.function(centre)
        inner = [*self.knots, *(self.touching(lax.stop_gradient(slope)) if self.touching else ())]

        def height(point: Array) -> Array:
            return weight * (self.function(point) - value - slope * (point - centre))

        least, place = height(low), low
        for point in (high, *(jnp.clip(jnp.broadcast_to(point, low.shape), low, high) for point in inner)):
            other = height(point)
            least, place = jnp.minimum(least, other), jnp.where(other < least, point, place)
        return least, place

    def _gaps(self, centre: Array, bounds: Interval, slope: Array) -> Interval:
        below, above = (self.lowest(centre, bounds, jnp.asarray(sign), slope)[0] for sign in (1, -1))
        return jnp.minimum(below, 0), jnp.maximum(-above, 0)

    def interval(self, centre: Array, bounds: Interval) -> Interval:
        return self._gaps(centre, bounds, jnp.zeros_like(centre))

    def error(self, centre: Array, bounds: Interval) -> Interval:
        low, high = self._gaps(centre, bounds, self.slope(centre))
        straight = self._straight(centre, bounds)
        return jnp.where(straight, 0, low), jnp.where(straight, 0, high)

    def relax(self, centre: Array, bounds: Interval, typical: Array) -> Relaxation:
        """On each side, the line that is closest at the typical point.

        It joins one point of the curve left of that to one right of it. From the two ends, each step
        swaps one of them for the point at which the curve lies farthest on the wrong side.
        """
        low, high = centre + bounds[0], centre + bounds[1]
        middle, straight = centre + typical, self._straight(centre, bounds)
        tangent = self.slope(jnp.where(straight, (low + high) / 2, middle))

        def side(sign: Array) -> tuple[Array, Array]:
            def exchange(step: int, state: tuple[Array, ...]) -> tuple[Array, ...]:
                left, right, best_slope, best_offset = state
                apart = (right - left > 1e-4 * abs(middle) + 1e-12) & (step > 0) & ~straight
                chord = (self.function(right) - self.function(left)) / jnp.where(apart, right - left, 1)
                slope = jnp.where(apart, chord, tangent)
                offset, point = self.lowest(centre, bounds, sign, slope)
                gain = offset - best_offset + sign * (slope - best_slope) * (middle - centre)
                better = (step == 0) | (gain > 1e-6 * abs(offset))
                left = jnp.where(apart & (point < middle), point, left)
                right = jnp.where(apart & (point >= middle), point, right)
                return (
                    left,
                    right,
                    jnp.where(better, slope, best_slope),
                    jnp.where(better, offset, best_offset),
                )

            start = (low, high, tangent, jnp.zeros_like(low))
            *_, slope, offset = lax.fori_loop(0, 6 if self.touching else 4, exchange, start)
            return slope, jnp.where(straight, 0, sign * jnp.minimum(offset, 0))

        slopes, offsets = jax.vmap(side)(jnp.array([1, -1], centre.dtype))
        return Relaxation(slopes[0], offsets[0], slopes[1], offsets[1])

    def _straight(self, centre: Array, bounds: Interval) -> Array:
        low, high = centre + bounds[0], centre + bounds[1]
        clear = [(high < knot) | (low > knot) for knot in self.knots]
        return functools.reduce(jnp.logical_and, clear, jnp.isfinite(low + high) & (self.touching is None))

    def undecided(self, centre: Array, bounds: Interval) -> Array:
        return ~self._straight(centre, bounds) | (self.followed & (self.slope(centre) != 0))

    def slope(self, centre: Array) -> Array:
        return jax.jvp(self.function, (centre,), (jnp.ones_like(centre),))[1]


def tanh_touching(slope: Array) -> list[Array]:
    point = jnp.arccosh(jnp.maximum(lax.rsqrt(jnp.maximum(slope, 1e-30)), 1))
    return [-point, point]


def sigmoid_touching(slope: Array) -> list[Array]:
    return [2 * point for point in tanh_touching(4 * slope)]


class Maximum(Activation):
    """The largest entry of each window. `windows` lays the input out as (entries of a window, *shape)."""

    convex = True

    def __init__(self, parent: Node, shape: tuple[int, ...], windows: Callable[[Array], Array]) -> None:
        super().__init__((parent,), shape, lambda array: self._entries(array).max(0))
        self.windows = windows

    def _entries(self, array: Array) -> Array:
        return jnp.where(self.windows(jnp.ones_like(array)) > 0, self.windows(array), NEVER)  # 0 is padding

    def _ranges(self, centre: Array, bounds: Interval) -> Interval:
        """Each entry's interval, from the maximum at the centre."""
        entries = self._entries(centre)
        gaps = entries - entries.max(0, keepdims=True)
        return gaps + self.windows(bounds[0]), gaps + self.windows(bounds[1])

    def scatter(self, entries: Array) -> Array:
        """The transpose of `windows`."""
        return jax.vjp(self.windows, jnp.zeros(self.parents[0].shape, entries.dtype))[1](entries)[0]

    def interval(self, centre: Array, bounds: Interval) -> Interval:
        low, high = self._ranges(centre, bounds)
        return low.max(0), high.max(0)

    def relax(self, centre: Array, bounds: Interval, typical: Array) -> Relaxation:
        """Below, the entry that is typically largest. Above, c + Σ relu(x - c), by the ReLUs' chords."""
        low, high = self._ranges(centre, bounds)
        falls = self.windows(bounds[0])
        chosen = _first_largest(low - falls + self.windows(typical))
        rest = high
        for _ in range(2):
            rest = jnp.where(_first_largest(rest), NEVER, rest)
        level = jnp.maximum(low.max(0), rest.max(0))[None]  # c
        beneath = high <= level
        above = jnp.where(beneath, 0, (high - level) / jnp.where(beneath, 1, high - low))
        lower_offset = jnp.where(chosen, low - falls, 0).sum(0)
        return Relaxation(chosen.astype(centre.dtype), lower_offset, above, level[0] - (above * falls).sum(0))

    def undecided(self, centre: Array, bounds: Interval) -> Array:
        low, high = self._ranges(centre, bounds)
        contending = ~(high < low.max(0, keepdims=True))
        contending &= self.followed | (contending.sum(0, keepdims=True) > 1)
        return self.scatter(contending.astype(centre.dtype)) > 0

    def slope(self, centre: Array) -> Array:
        return _first_largest(self._entries(centre)).astype(centre.dtype)

    def error(self, centre: Array, bounds: Interval) -> Interval:
        (low, high), top = self._ranges(centre, bounds), self.slope(centre) > 0
        overshoot = jnp.where(top, NEVER, high).max(0) - jnp.where(top, low, 0).sum(0)
        return jnp.zeros_like(overshoot), jnp.maximum(overshoot, 0)

    def push(self, slope: Array, change: Array) -> Array:
        return (slope * self.windows(change)).sum(0)

    def pull(self, coefficients: Array, lines: Relaxation) -> tuple[Array, Array]:
        widened = Relaxation(lines[0], lines[1][None], lines[2], lines[3][None])
        entries, offset = super().pull(coefficients[None], widened)
        return self.scatter(entries), offset


def _first_largest(entries: Array) -> Array:
    return lax.broadcasted_iota(jnp.int32, entries.shape, 0) == entries.argmax(0, keepdims=True)
