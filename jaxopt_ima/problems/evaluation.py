"""Scores of a user's own candidates, in the order and units of the user's file."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ima.problems.allocation import AllocationProblem
from jaxsweep.errors import InputError


class Fitness(NamedTuple):
    """What `evaluate` returns; the leading axes are the candidates'."""

    objectives: Array  # (..., M) to minimise
    constraints: Array  # (..., K) each is met where it is at most 0

    @property
    def feasible(self) -> Array:
        """(...) whether every constraint is met."""
        return (self.constraints <= 0).all(-1)


@jax.jit
def evaluate(problem: AllocationProblem, candidates: ArrayLike) -> Fitness:
    """Score candidates as the search kernels do.

    Args:
        problem: new numbers compile nothing; new shapes do.
        candidates: (..., items) in rows, as a front gives them: each item's bin, both by the file's order.
            A row that names no bin of the problem gets NaN scores, and is not feasible.

    Returns:
        `objectives` (..., 2) in the file's units, and `constraints` (..., K), by how much each is broken:
        memory, time, deadlines if there are any, and placement rules if there are any.

    >>> import jaxopt_ima as ima
    >>> fitness = ima.evaluate(ima.partition_problem(ima.example()), [[0, 0, 0, 0, 0, 0, 0]])
    >>> float(fitness.objectives[0, 1]), bool(fitness.feasible[0])  # no delay, but the node is overloaded
    (0.0, False)
    """
    rows = jnp.asarray(candidates)
    if rows.shape[-1:] != (problem.items,):
        raise InputError(f"candidates must be rows of {problem.items} variables, not of shape {rows.shape}")
    columns = rows.reshape(-1, problem.items).T[problem.order]
    bins = jnp.clip(columns.astype(jnp.int32), 0, problem.bins - 1)
    scores, known = problem.score(bins), (bins == columns).all(0, keepdims=True)
    found = jnp.stack([scores.utilization, scores.cost * problem.cost_unit]), scores.violations
    return Fitness(
        *(jnp.where(known, each, jnp.nan).T.reshape(*rows.shape[:-1], len(each)) for each in found)
    )
