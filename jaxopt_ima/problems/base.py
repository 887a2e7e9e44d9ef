"""What a search algorithm may ask of a problem.

Kernels keep the population on the last axis, so that every loop is one that XLA vectorises: candidates are
*columns* (D, P). Users give and get *rows* (n, D).
"""

import abc
import functools
import operator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_ima.problems.coding import Coding
from jaxsweep.pytree import PyTree

Objectives = tuple[Array, ...]
"""One array for each of the M objectives; all are minimised."""

_LONGEST_UNROLLED = 16


class Scores(NamedTuple):
    """float32, for each of P candidates. One that has no scores has infinite violations."""

    objectives: Objectives  # M × (P,) finite; `Problem.objective_units` turns them into the user's units
    violations: Array  # (max(K, 1), P) by how much each constraint is broken; 0 where it is met

    @property
    def violation(self) -> Array:
        """(P,) zero exactly where the candidate is feasible."""
        if self.violations.shape[-2] > _LONGEST_UNROLLED:
            return self.violations.sum(-2)
        return functools.reduce(operator.add, jnp.unstack(self.violations, axis=-2))


class Problem(PyTree, abc.ABC):
    """What `optimize` and `evaluate` take: variables, their scores, and operators that suit them.

    A problem is a pytree of arrays, so new numbers compile nothing, and `vmap` runs over a `stack` of them.
    `FunctionProblem`, `benchmark`, `task_problem`, `partition_problem` and `extend` make one.
    """

    @property
    @abc.abstractmethod
    def num_variables(self) -> int:
        """D."""

    @property
    @abc.abstractmethod
    def num_objectives(self) -> int:
        """M."""

    @property
    @abc.abstractmethod
    def num_constraints(self) -> int:
        """K, which may be 0."""

    @abc.abstractmethod
    def score(self, columns: Array) -> Scores:
        """The scores of candidates (D, P), as a search sees them."""

    @abc.abstractmethod
    def measure(self, columns: Array) -> tuple[Array, Array]:
        """Their objectives (M, P) and constraints (K, P), as the user sees them."""

    @abc.abstractmethod
    def coding(self, name: str) -> Coding:
        """The genes and operators that an algorithm's `coding` names."""

    @abc.abstractmethod
    def to_columns(self, rows: Array) -> tuple[Array, Array]:
        """The user's candidates (n, D) as columns within the bounds, and which (n,) needed no change."""

    def without_padding(self, rows: Array) -> Array:
        """Rows (P, D) with -1 for each variable that `stack` added."""
        return rows

    def to_rows(self, columns: Array) -> Array:
        """Candidates (D, n) as the user's rows."""
        return columns.T

    @property
    def stacked(self) -> bool:
        """Whether this is a `stack`, seen from outside `vmap`."""
        return False

    @property
    def objective_units(self) -> tuple[Array | float, ...]:
        """What a score of 1 is worth in each of the user's objectives."""
        return (1.0,) * self.num_objectives

    @property
    def penalty_scale(self) -> tuple[Array | float, ...] | None:
        """Factors that bring positive objectives to the unit of a violation, if the two compare at all."""
        return None


def scores_from(objectives: Array, constraints: Array) -> Scores:
    """Scores of a user's objectives (M, P) and constraints (K, P). NaN or infinity counts as infeasible."""
    objectives, violations = objectives.astype(jnp.float32), jnp.maximum(constraints, 0).astype(jnp.float32)
    if not len(violations):
        violations = jnp.zeros_like(objectives[:1])
    scored = jnp.isfinite(objectives).all(0) & jnp.isfinite(violations).all(0)
    return Scores(
        tuple(jnp.where(scored, values, 0) for values in objectives),
        jnp.where(scored[None], violations, jnp.inf),
    )
