"""Draws and rankings for attacks that only see scores, written to be cheap in a small generation."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

RESERVED = 2
"""Queries of a budget that no search gets: the clean image and the final re-check."""


def uniforms(key: Array, *shape: int) -> tuple[Array, Array]:
    """The next key, and draws from (0, 1).

    An attack takes all of a generation's draws from one call: each call of the generator is a loop of
    its own, to be compiled and run.
    """
    key, own = jax.random.split(key)
    return key, jax.random.uniform(own, shape, jnp.float32, 2.0**-24)


def to_index(draws: Array, count: ArrayLike) -> Array:
    """Uniform draws as whole numbers below `count`."""
    return jnp.minimum(draws * count, jnp.asarray(count) - 1).astype(jnp.int32)


def to_sign(draws: Array) -> Array:
    return jnp.where(draws < 0.5, jnp.float32(-1), jnp.float32(1))


def to_normal(draws: Array) -> Array:
    return 2**0.5 * jax.lax.erf_inv(2 * draws - 1)


def to_choice(draws: Array, weights: Array) -> Array:
    """Uniform draws (n,) as indices into `weights`, each as likely as its weight."""
    totals = jnp.cumsum(weights)
    return (totals[None, :-1] < draws[:, None] * totals[-1]).sum(1, dtype=jnp.int32)


def ranks(values: Array) -> Array:
    """Each value's place, from 0 for the least; ties keep their order. Quadratic, but faster than a sort."""
    values = jnp.where(jnp.isnan(values), jnp.inf, values)
    own, other = values[:, None], values[None, :]
    earlier = jnp.tri(len(values), k=-1, dtype=bool)
    return ((other < own) | ((other == own) & earlier)).sum(1, dtype=jnp.int32)


def stage(step: Array, queries: ArrayLike, boundaries: tuple[int, ...]) -> Array:
    """How many `boundaries` a search has passed, once its budget is rescaled to 10,000 steps."""
    return (jnp.floor(step * (10_000 / jnp.asarray(queries))) > jnp.array(boundaries)).sum()
