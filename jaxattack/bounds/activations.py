"""Nonlinear operations and their linear relaxations.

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

MASKED = -1e30  # stands for an entry that can't be the maximum; finite, so that 0 times it is 0
# Steps of the exchange algorithm. A smooth curve's tangent point converges more slowly than a knot is found.
SMOOTH_EXCHANGES, PIECEWISE_EXCHANGES = 6, 4
CHORD_RESOLUTION = 1e-4  # relative; a shorter chord's slope is mostly rounding, so the tangent is taken


class Relaxation(NamedTuple):
    """lower_slope · Δx + lower_offset ≤ Δy ≤ upper_slope · Δx + upper_offset."""

    lower_slope: Array
    lower_offset: Array
    upper_slope: Array
    upper_offset: Array


@dataclasses.dataclass(eq=False)
class Activation(Node):
    """A nonlinear node with one parent, whose value is its pre-activation."""

    # Whether it stands after another activation with no sum between, so that intervals lose nothing.
    stacked: bool = dataclasses.field(default=False, init=False)
    # Whether such an activation follows, which needs good bounds on all that passes through.
    feeds_stacked: bool = dataclasses.field(default=False, init=False)
    convex = False  # whether `error` is convex in the ends of the interval

    def interval(self, centre: Array, bounds: Interval) -> Interval:
        """The range of Δy."""
        raise NotImplementedError

    def relax(self, centre: Array, bounds: Interval, anchor: Array) -> Relaxation:
        """Lines that enclose the function within `bounds`, and are tightest at the change `anchor`."""
        raise NotImplementedError

    def unstable(self, centre: Array, bounds: Interval) -> Array:
        """A mask of the inputs on which tighter bounds would help."""
        raise NotImplementedError

    def slope(self, centre: Array) -> Array:
        """The derivative at the centre."""
        raise NotImplementedError

    def error(self, centre: Array, bounds: Interval) -> Interval:
        """The range of Δy - slope(centre) · Δx."""
        raise NotImplementedError

    def push(self, slope: Array, change: Array) -> Array:
        """The output's change along the tangent."""
        return slope * change

    def pull(self, coefficients: Array, lines: Relaxation) -> tuple[Array, Array]:
        """Coefficients on the input and an offset that bound coefficients · Δy from below."""
        # Products, since XLA's CPU code for a choice between two broadcast arrays is not vectorised.
        positive, negative = jnp.maximum(coefficients, 0), jnp.minimum(coefficients, 0)
        offset = jnp.sum(positive * lines.lower_offset + negative * lines.upper_offset)
        return positive * lines.lower_slope + negative * lines.upper_slope, offset


class Relu(Activation):
    """max(x, 0)."""

    convex = True

    def change(self, centre: Array, change: Array) -> Array:
        """Δy, without the cancellation of relu(centre + Δx) - relu(centre)."""
        return jnp.maximum(change + jnp.minimum(centre, 0), -jnp.maximum(centre, 0))

    def interval(self, centre: Array, bounds: Interval) -> Interval:
        return self.change(centre, bounds[0]), self.change(centre, bounds[1])

    def relax(self, centre: Array, bounds: Interval, anchor: Array) -> Relaxation:
        """The triangle's chord above; below, the piece that holds the anchor (CROWN's adaptive slope)."""
        low, high = centre + bounds[0], centre + bounds[1]
        stable = (low >= 0) | (high <= 0)
        below = jnp.where(stable, high > 0, centre + anchor > 0).astype(centre.dtype)
        above = jnp.where(stable, below, high / jnp.where(stable, 1, high - low))
        value = jnp.maximum(centre, 0)
        upper_offset = jnp.where(stable, 0, -above * bounds[0] - value)
        return Relaxation(below, jnp.where(below > 0, centre, 0) - value, above, upper_offset)

    def unstable(self, centre: Array, bounds: Interval) -> Array:
        dead = centre + bounds[1] <= 0
        return ~dead if self.feeds_stacked else ~(dead | (centre + bounds[0] >= 0))

    def slope(self, centre: Array) -> Array:
        return (centre > 0).astype(centre.dtype)

    def error(self, centre: Array, bounds: Interval) -> Interval:
        overshoot = jnp.where(centre > 0, -centre - bounds[0], centre + bounds[1])
        return jnp.zeros_like(centre), jnp.maximum(overshoot, 0)


@dataclasses.dataclass(eq=False)
class Elementwise(Activation):
    """Any function of each entry whose distance from a line is extreme at known points.

    For any slope, the offsets that make lines of that slope enclose it are then exact.
    """

    bends: Sequence[Array] = ()  # where it may bend or jump
    beside_jumps: Sequence[Array] = ()  # just before and after each that may be a jump
    tangency: Callable[[Array], Sequence[Array]] | None = None  # where its smooth parts have a given slope

    @property
    def knots(self) -> list[Array]:
        return [*self.bends, *self.beside_jumps]

    def min_residual(
        self, centre: Array, bounds: Interval, weight: Array, slope: Array
    ) -> tuple[Array, Array]:
        """The minimum of weight · (Δy - slope · Δx), and the x at which it lies."""
        low, high, value = centre + bounds[0], centre + bounds[1], self.function(centre)
        inner = [*self.knots, *(self.tangency(lax.stop_gradient(slope)) if self.tangency else ())]

        def residual(point: Array) -> Array:
            return weight * (self.function(point) - value - slope * (point - centre))

        points = jnp.clip(jnp.stack(jnp.broadcast_arrays(low, high, *inner)), low[None], high[None])
        residuals = jax.vmap(residual)(points)
        least = residuals.min(0)
        return least, jnp.where(residuals == least[None], points, high[None]).min(0)

    def _residual_range(self, centre: Array, bounds: Interval, slope: Array) -> Interval:
        below, above = (self.min_residual(centre, bounds, jnp.asarray(sign), slope)[0] for sign in (1, -1))
        return jnp.minimum(below, 0), jnp.maximum(-above, 0)

    def interval(self, centre: Array, bounds: Interval) -> Interval:
        return self._residual_range(centre, bounds, jnp.zeros_like(centre))

    def error(self, centre: Array, bounds: Interval) -> Interval:
        low, high = self._residual_range(centre, bounds, self.slope(centre))
        is_linear = self._is_linear(centre, bounds)
        return jnp.where(is_linear, 0, low), jnp.where(is_linear, 0, high)

    def relax(self, centre: Array, bounds: Interval, anchor: Array) -> Relaxation:
        """On each side, the line that is tightest at the anchor, by a Remez-style exchange.

        It joins one point of the curve left of that to one right of it. From the two ends, each step
        swaps one of them for the point at which the curve lies farthest on the wrong side.
        """
        low, high = centre + bounds[0], centre + bounds[1]
        middle, is_linear = centre + anchor, self._is_linear(centre, bounds)
        steps = SMOOTH_EXCHANGES if self.tangency else PIECEWISE_EXCHANGES
        tangent = self.slope(jnp.where(is_linear, (low + high) / 2, middle))

        def side(sign: Array) -> tuple[Array, Array]:
            def exchange(step: int, state: tuple[Array, ...]) -> tuple[Array, ...]:
                left, right, best_slope, best_offset = state
                apart = (right - left > CHORD_RESOLUTION * abs(middle) + 1e-12) & (step > 0) & ~is_linear
                chord = (self.function(right) - self.function(left)) / jnp.where(apart, right - left, 1)
                slope = jnp.where(apart, chord, tangent)
                offset, point = self.min_residual(centre, bounds, sign, slope)
                gain = offset - best_offset + sign * (slope - best_slope) * (middle - centre)
                better = (step == 0) | (gain > 1e-6 * abs(offset))
                left = jnp.where(apart & (point < middle), point, left)
                right = jnp.where(apart & (point >= middle), point, right)
                best = jnp.where(better, slope, best_slope), jnp.where(better, offset, best_offset)
                return left, right, *best

            start = (low, high, tangent, jnp.zeros_like(low))
            *_, slope, offset = lax.fori_loop(0, steps, exchange, start)
            return slope, jnp.where(is_linear, 0, sign * jnp.minimum(offset, 0))

        slopes, offsets = jax.vmap(side)(jnp.array([1, -1], centre.dtype))
        return Relaxation(slopes[0], offsets[0], slopes[1], offsets[1])

    def _is_linear(self, centre: Array, bounds: Interval) -> Array:
        low, high = centre + bounds[0], centre + bounds[1]
        clear = [(high < knot) | (low > knot) for knot in self.knots]
        return functools.reduce(jnp.logical_and, clear, jnp.isfinite(low + high) & (self.tangency is None))

    def unstable(self, centre: Array, bounds: Interval) -> Array:
        return ~self._is_linear(centre, bounds) | (self.feeds_stacked & (self.slope(centre) != 0))

    def slope(self, centre: Array) -> Array:
        return jax.jvp(self.function, (centre,), (jnp.ones_like(centre),))[1]


def tanh_tangency(slope: Array) -> list[Array]:
    """The two points at which tanh has this slope."""
    point = jnp.arccosh(jnp.maximum(lax.rsqrt(jnp.maximum(slope, 1e-30)), 1))
    return [-point, point]


def sigmoid_tangency(slope: Array) -> list[Array]:
    """The same for the logistic function."""
    return [2 * point for point in tanh_tangency(4 * slope)]


class Maximum(Activation):
    """The largest entry of each window. `windows` lays the input out as (entries of a window, *shape)."""

    convex = True

    def __init__(self, parent: Node, shape: tuple[int, ...], windows: Callable[[Array], Array]) -> None:
        super().__init__((parent,), shape, lambda array: self._padded(array, -jnp.inf).max(0))
        self.windows = windows

    def _padded(self, array: Array, padding: float) -> Array:
        return jnp.where(self.windows(jnp.ones_like(array)) > 0, self.windows(array), padding)

    def entries(self, array: Array) -> Array:
        """The windows' values, with `MASKED` for padding."""
        return jnp.maximum(self._padded(array, MASKED), MASKED)  # the model may pad with -inf itself

    def _ranges(self, centre: Array, bounds: Interval) -> Interval:
        """Each entry's interval, from the maximum at the centre."""
        entries = self.entries(centre)
        gaps = entries - entries.max(0, keepdims=True)
        return gaps + self.windows(bounds[0]), gaps + self.windows(bounds[1])

    def scatter(self, entries: Array) -> Array:
        """The transpose of `windows`."""
        return jax.vjp(self.windows, jnp.zeros(self.parents[0].shape, entries.dtype))[1](entries)[0]

    def interval(self, centre: Array, bounds: Interval) -> Interval:
        low, high = self._ranges(centre, bounds)
        return low.max(0), high.max(0)

    def relax(self, centre: Array, bounds: Interval, anchor: Array) -> Relaxation:
        """Below, the entry that is largest at the anchor. Above, c + Σ relu(x - c), by the ReLUs' chords."""
        low, high = self._ranges(centre, bounds)
        lows = self.windows(bounds[0])
        chosen = _first_largest(low - lows + self.windows(anchor))
        rest = high
        for _ in range(2):
            rest = jnp.where(_first_largest(rest), MASKED, rest)
        pivot = jnp.maximum(low.max(0), rest.max(0))[None]  # c
        dominated = high <= pivot
        above = jnp.where(dominated, 0, (high - pivot) / jnp.where(dominated, 1, high - low))
        lower_offset = jnp.where(chosen, low - lows, 0).sum(0)
        return Relaxation(chosen.astype(centre.dtype), lower_offset, above, pivot[0] - (above * lows).sum(0))

    def unstable(self, centre: Array, bounds: Interval) -> Array:
        low, high = self._ranges(centre, bounds)
        contending = ~(high < low.max(0, keepdims=True))
        contending &= self.feeds_stacked | (contending.sum(0, keepdims=True) > 1)
        return self.scatter(contending.astype(centre.dtype)) > 0

    def slope(self, centre: Array) -> Array:
        return _first_largest(self.entries(centre)).astype(centre.dtype)

    def error(self, centre: Array, bounds: Interval) -> Interval:
        (low, high), top = self._ranges(centre, bounds), self.slope(centre) > 0
        overshoot = jnp.where(top, MASKED, high).max(0) - jnp.where(top, low, 0).sum(0)
        return jnp.zeros_like(overshoot), jnp.maximum(overshoot, 0)

    def push(self, slope: Array, change: Array) -> Array:
        return (slope * self.windows(change)).sum(0)

    def pull(self, coefficients: Array, lines: Relaxation) -> tuple[Array, Array]:
        widened = Relaxation(lines[0], lines[1][None], lines[2], lines[3][None])
        entries, offset = super().pull(coefficients[None], widened)
        return self.scatter(entries), offset


def _first_largest(entries: Array) -> Array:
    return lax.broadcasted_iota(jnp.int32, entries.shape, 0) == entries.argmax(0, keepdims=True)
