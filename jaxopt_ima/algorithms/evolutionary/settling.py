"""PPS's test that a population has stopped moving (Eq. 20–22), which MSQ-MODE borrows."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ima.problems.base import Objectives

_LEAST_SCALE = 1e-6  # Δ


def new_history(window: int, objectives: int) -> Array:
    """(window + 1, 2 × M): the ideal and nadir points of the last generations, newest last."""
    return jnp.zeros((window + 1, 2 * objectives), jnp.float32)


def record(history: Array, objectives: Objectives) -> Array:
    both = jnp.stack(objectives)
    return jnp.concatenate([history[1:], jnp.concatenate([both.min(1), both.max(1)])[None]])


def has_settled(history: Array, recorded: Array, threshold: ArrayLike) -> Array:
    """Whether rₖ ≤ ε, once the `recorded` generations span the window."""
    old, new = history[0], history[-1]
    still = jnp.abs(new - old) <= threshold * jnp.maximum(jnp.abs(old), _LEAST_SCALE)
    return (recorded >= len(history)) & still.all()
