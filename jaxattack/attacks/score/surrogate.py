"""PatchSearch's scored patches, and the slope of a Gaussian process fitted to them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxattack.attacks.score.patches import unit
from jaxattack.attacks.score.sampling import ranks

NEIGHBOURS = 32  # patches in a fit
RIDGE = 0.003


class Patches(NamedTuple):
    corners: Array  # (n, 2)
    contents: Array  # (n, d): the changes, scaled to norm 1
    gains: Array  # (n,): how far each lowered the margin; -inf if it has not been scored

    def take(self, rows: Array) -> "Patches":
        return Patches(*(column.at[rows].get(mode="promise_in_bounds") for column in self))


def blank(count: int, size: int) -> Patches:
    contents, gains = jnp.zeros((count, size), jnp.float32), jnp.full(count, -jnp.inf, jnp.float32)
    return Patches(jnp.zeros((count, 2), jnp.int32), contents, gains)


def slope(archive: Patches, parent: Patches, reach: float) -> Array:
    """The unit direction (1, d) along the sphere in which one patch's gain is expected to grow fastest.

    The process is fitted to the ranks of the gains, so neither their scale nor their rounding matters.
    `reach` is the distance, in pixels, over which patches tell of one another.
    """
    closeness = jnp.where(archive.gains > -jnp.inf, _log_kernel(archive, parent, reach)[:, 0], -jnp.inf)
    closeness, rows = jax.lax.top_k(closeness, NEIGHBOURS)
    near = archive.take(rows)
    scored = near.gains > -jnp.inf
    values = scored * ((scored.sum() - 1) / 2 - ranks(-near.gains))
    kernel = (scored[:, None] & scored[None]) * jnp.exp(_log_kernel(near, near, reach))
    factor = jax.lax.linalg.cholesky(
        kernel + RIDGE * jnp.eye(NEIGHBOURS, dtype=jnp.float32), symmetrize_input=False
    )
    weights = jax.scipy.linalg.cho_solve((factor, True), values.astype(jnp.float32))
    gradient = (jnp.exp(closeness) * weights)[None] @ near.contents
    return unit(gradient - parent.contents * (gradient * parent.contents).sum())


def resemblance(first: Patches, second: Patches, reach: float) -> Array:
    """For each pair, 1 if the two are much the same patch in the same place, falling to 0."""
    alike, apart = _compare(first, second, reach)
    return jnp.clip((alike - 0.3) / 0.4, 0, 1) * jnp.exp(-apart)


def _log_kernel(first: Patches, second: Patches, reach: float) -> Array:
    alike, apart = _compare(first, second, reach)
    return alike - 1 - apart


def _compare(first: Patches, second: Patches, reach: float) -> tuple[Array, Array]:
    """The contents' cosines, and half the corners' squared distances in units of `reach`."""
    down, across = (first.corners[:, axis, None] - second.corners[None, :, axis] for axis in (0, 1))
    apart = jnp.minimum((down**2 + across**2) / (2 * reach**2), 16)  # capped: denormal numbers are slow
    return jnp.matmul(first.contents, second.contents.T, precision="highest"), apart
