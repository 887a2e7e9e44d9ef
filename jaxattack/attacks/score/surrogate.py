"""PatchSearch's scored patches, and the gradient of a local Gaussian process fitted to them."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxattack.attacks.score.patches import unit
from jaxattack.attacks.score.sampling import ranks
from jaxsweep.devices import device_plan

NEIGHBOURS = 32  # patches in a fit, whose cost is cubic in them
RIDGE = 0.003  # the noise's variance, which keeps the fit stable when patches nearly repeat
UNRELATED, COSINE_RANGE = (
    0.3,
    0.4,
)  # contents count as unrelated below this cosine, and the same that far above
MOST_EXPONENT = 16  # denormal numbers are slow


class Patches(NamedTuple):
    corners: Array  # (n, 2)
    contents: Array  # (n, d): the changes, scaled to norm 1
    gains: Array  # (n,): how far each lowered the margin; -inf if it has not been scored

    def take(self, rows: Array) -> "Patches":
        return Patches(*(column.at[rows].get(mode="promise_in_bounds") for column in self))


def blank(count: int, block: tuple[int, ...]) -> Patches:
    """`count` unscored patches of shape `block`."""
    contents = jnp.zeros((count, math.prod(block)), jnp.float32)
    return Patches(jnp.zeros((count, 2), jnp.int32), contents, jnp.full(count, -jnp.inf, jnp.float32))


def gain_gradient(archive: Patches, parent: Patches, bandwidth: float) -> Array:
    """The unit direction (1, d) along the sphere in which one patch's gain is expected to grow fastest.

    The process is fitted to the ranks of the gains, so neither their scale nor their rounding matters.
    `bandwidth` is the distance, in pixels, over which patches tell of one another.
    """
    closeness = jnp.where(archive.gains > -jnp.inf, _log_kernel(archive, parent, bandwidth)[:, 0], -jnp.inf)
    closeness, rows = jax.lax.top_k(closeness, NEIGHBOURS)
    near = archive.take(rows)
    scored = near.gains > -jnp.inf
    values = scored * ((scored.sum() - 1) / 2 - ranks(-near.gains))
    kernel = (scored[:, None] & scored[None]) * jnp.exp(_log_kernel(near, near, bandwidth))
    # On a CPU, a batch of LAPACK calls would keep the driver to one stream: see `blocks_threads`.
    solve = _solve if device_plan().accelerator else jax.custom_batching.sequential_vmap(_solve)
    weights = solve(kernel + RIDGE * jnp.eye(NEIGHBOURS, dtype=jnp.float32), values.astype(jnp.float32))
    gradient = (jnp.exp(closeness) * weights)[None] @ near.contents
    return unit(gradient - parent.contents * (gradient * parent.contents).sum())


def _solve(matrix: Array, values: Array) -> Array:
    return jax.scipy.linalg.cho_solve((jax.lax.linalg.cholesky(matrix, symmetrize_input=False), True), values)


def similarity(first: Patches, second: Patches, bandwidth: float) -> Array:
    """For each pair, 1 if the two are much the same patch in the same place, falling to 0."""
    cosine, distance = _compare(first, second, bandwidth)
    return jnp.clip((cosine - UNRELATED) / COSINE_RANGE, 0, 1) * jnp.exp(-distance)


def _log_kernel(first: Patches, second: Patches, bandwidth: float) -> Array:
    cosine, distance = _compare(first, second, bandwidth)
    return cosine - 1 - distance


def _compare(first: Patches, second: Patches, bandwidth: float) -> tuple[Array, Array]:
    """The contents' cosines, and half the corners' squared distances in units of `bandwidth`."""
    down, across = (first.corners[:, axis, None] - second.corners[None, :, axis] for axis in (0, 1))
    distance = jnp.minimum((down**2 + across**2) / (2 * bandwidth**2), MOST_EXPONENT)
    return jnp.matmul(first.contents, second.contents.T, precision="highest"), distance
