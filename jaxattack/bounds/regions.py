"""The set of allowed changes to an input, and the least value of a linear function on it."""

import jax.numpy as jnp
from jax import Array, lax

from jaxattack.core.inputs import ROUNDING
from jaxattack.core.norms import L1, L2, LINF, Norm
from jaxsweep.pytree import PyTree, static

Interval = tuple[Array, Array]
# Steps towards the best Lagrange multiplier: for hidden layers, where speed counts, and for the last bound.
# Any multiplier gives a sound bound.
L1_BISECTIONS, L2_ITERATIONS = (8, 24), (0, 6)


class Region(PyTree):
    """Changes δ with ‖δ‖ ≤ epsilon and, if there is a box, -down ≤ δ ≤ up. It always holds δ = 0."""

    epsilon: Array
    down: Array | None
    up: Array | None
    norm: Norm = static(LINF)

    @classmethod
    def around(cls, image: Array, epsilon: Array | float, norm: Norm, box: bool) -> "Region":
        """The ball around an image, cut to pixels in [0, 1] if `box`."""
        image = image.astype(float)
        down, up = (jnp.maximum(image, 0), jnp.maximum(1 - image, 0)) if box else (None, None)
        return cls(jnp.asarray(epsilon, image.dtype), down, up, norm)

    def interval(self, shape: tuple[int, ...]) -> Interval:
        """How far each entry can move on its own."""
        if self.down is None or self.up is None:
            return jnp.full(shape, -self.epsilon), jnp.full(shape, self.epsilon)
        return -jnp.minimum(self.down, self.epsilon), jnp.minimum(self.up, self.epsilon)

    def project(self, change: Array) -> Array:
        """A point of the region near `change`."""
        change = jnp.clip(change, *self.interval(change.shape))
        if self.norm is LINF:
            return change
        return change * jnp.minimum(1, self.epsilon / (self.norm.length(change) + 1e-30))

    def minimum(self, coefficients: Array, *, exact: bool = False) -> Array:
        """A lower bound of coefficients · δ. `exact` takes more steps, after which it is exact."""
        sizes = jnp.abs(coefficients).ravel()
        if self.down is None or self.up is None:
            return -self.epsilon * (safe_norm(sizes**2) if self.norm is L2 else self.norm.dual.length(sizes))
        headroom = jnp.where(coefficients.ravel() > 0, self.down.ravel(), self.up.ravel())
        if self.norm is LINF:
            return -jnp.sum(sizes * jnp.minimum(headroom, self.epsilon))
        # In units of epsilon, so that nothing underflows when it is tiny.
        headroom = jnp.minimum(headroom * (1 / jnp.maximum(self.epsilon, 1e-18)), 1)
        if self.norm is L1:
            return -self.epsilon * _largest_in_l1(sizes, headroom, L1_BISECTIONS[exact])
        return -self.epsilon * _largest_in_l2(sizes, headroom, L2_ITERATIONS[exact])


def in_pixel_range(image: Array) -> Array:
    """Whether all pixels lie in [0, 1], up to rounding. Compiled code can't raise, so it must check this."""
    return ((image >= -ROUNDING) & (image <= 1 + ROUNDING)).all()


def safe_norm(squares: Array) -> Array:
    """√Σ, never too small through underflow, and with a finite gradient."""
    return jnp.sqrt(squares.sum() + squares.size * jnp.finfo(squares.dtype).tiny)


def _largest_in_l2(sizes: Array, headroom: Array, steps: int) -> Array:
    """An upper bound of sizes · d over 0 ≤ d ≤ room, ‖d‖₂ ≤ 1: the Lagrangian's maximum, for any λ > 0."""

    def refit(_: int, multiplier: Array) -> Array:
        free = sizes < multiplier * headroom
        left = 1 - jnp.where(free, 0, jnp.where(sizes > 0, headroom, 0) ** 2).sum()
        return safe_norm(jnp.where(free, sizes, 0) ** 2) * lax.rsqrt(jnp.maximum(left, 1e-6))

    multiplier = safe_norm(jnp.where(headroom > 0, sizes, 0) ** 2)
    if steps:
        multiplier = lax.stop_gradient(lax.fori_loop(0, steps, refit, lax.stop_gradient(multiplier)))
    change = jnp.minimum(sizes * (1 / multiplier), headroom)
    return jnp.sum(change * (sizes - multiplier / 2 * change)) + multiplier / 2


def _largest_in_l1(sizes: Array, headroom: Array, steps: int) -> Array:
    """The same over ‖d‖₁ ≤ 1. The best λ is the size at which the budget, spent largest first, runs out."""
    sizes = jnp.where(headroom > 0, sizes, 0)

    def halve(_: int, bracket: Interval) -> Interval:
        middle = (bracket[0] + bracket[1]) / 2
        overspent = jnp.where(sizes > middle, headroom, 0).sum() >= 1
        return jnp.where(overspent, middle, bracket[0]), jnp.where(overspent, bracket[1], middle)

    largest = lax.stop_gradient(sizes.max())
    _, high = lax.fori_loop(0, steps, halve, (jnp.zeros_like(largest), largest))
    multiplier = jnp.where(sizes <= high, sizes, 0).max()
    return multiplier + jnp.sum(headroom * jnp.where(sizes <= multiplier, 0, sizes - multiplier))
