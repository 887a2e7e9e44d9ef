"""Scores of a user's own candidates, in the user's order and units."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ima.problems.base import Problem
from jaxsweep.errors import InputError


class Fitness(NamedTuple):
    """What `evaluate` returns; the leading axes are the candidates'."""

    objectives: Array  # (..., M) to minimise
    constraints: Array  # (..., K) each is met where it is at most 0

    @property
    def feasible(self) -> Array:
        """(...) whether every constraint is met, and every objective is finite."""
        return (self.constraints <= 0).all(-1) & jnp.isfinite(self.objectives).all(-1)


@jax.jit
def evaluate(problem: Problem, candidates: ArrayLike) -> Fitness:
    """Score candidates as the search kernels do.

    Args:
        problem: new numbers compile nothing; new shapes do.
        candidates: (..., D) in rows, as a front gives them. For an allocation that is each item's bin, both
            by the file's order. A row outside the bounds, or not whole where it must be, gets NaN scores.

    Returns:
        `objectives` (..., M), `constraints` (..., K) and `feasible` (...). An allocation's constraints say by
        how much it breaks each of: memory, time, deadlines if any, and placement rules if any.

    >>> import jaxopt_ima as ima
    >>> fitness = ima.evaluate(ima.partition_problem(ima.example()), [[0, 0, 0, 0, 0, 0, 0]])
    >>> float(fitness.objectives[0, 1]), bool(fitness.feasible[0])  # no delay, but the node is overloaded
    (0.0, False)
    """
    rows = as_rows(problem, candidates, "candidates")
    columns, known = problem.to_columns(rows.reshape(-1, problem.num_variables))
    found = (jnp.where(known[None], each, jnp.nan) for each in problem.measure(columns))
    return Fitness(*(each.T.reshape(*rows.shape[:-1], len(each)) for each in found))


def as_rows(problem: Problem, candidates: ArrayLike, name: str) -> Array:
    """The argument called `name` as an array (..., D)."""
    rows, count = jnp.asarray(candidates), checked(problem).num_variables
    if rows.shape[-1:] != (count,):
        raise InputError(f"{name} must be rows of {count} variables, not of shape {rows.shape}")
    return rows


def checked(problem: Problem) -> Problem:
    """`problem`, if it is one."""
    if not isinstance(problem, Problem):
        raise InputError(f"expected a Problem, such as a FunctionProblem, not {type(problem).__name__}")
    if problem.stacked:
        raise InputError(
            "this is a stack of problems: map over it, as in jax.vmap(optimize, (None, 0, None))"
        )
    return problem
