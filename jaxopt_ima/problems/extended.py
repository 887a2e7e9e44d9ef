"""A problem with a user's own objectives and constraints added to it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ima.problems.base import Problem, Scores, scores_from
from jaxopt_ima.problems.coding import Coding
from jaxopt_ima.problems.evaluation import checked
from jaxopt_ima.problems.function import MOST_OBJECTIVES, as_vector
from jaxsweep.errors import InputError
from jaxsweep.pytree import static

Function = Callable[[Any, Array], Any]


class ExtendedProblem(Problem):
    """What `extend` returns. `counts` are its numbers of objectives and constraints."""

    base: Problem
    params: Any
    objectives: Function | None = static()
    constraints: Function | None = static()
    counts: tuple[int, int] = static()

    @property
    def stacked(self) -> bool:
        return self.base.stacked

    @property
    def num_variables(self) -> int:
        return self.base.num_variables

    @property
    def num_objectives(self) -> int:
        return self.counts[0]

    @property
    def num_constraints(self) -> int:
        return self.counts[1]

    def score(self, columns: Array) -> Scores:
        return scores_from(*self.measure(columns))

    def measure(self, columns: Array) -> tuple[Array, Array]:
        def added(own: Array, function: Function | None, what: str) -> Array:
            if function is None:
                return own
            each = jax.vmap(lambda row: as_vector(function(self.params, row), what), out_axes=1)
            return jnp.concatenate([own, each(self.without_padding(self.to_rows(columns)))])

        objectives, constraints = self.base.measure(columns)
        objectives = added(objectives, self.objectives, "objectives")
        return objectives, added(constraints, self.constraints, "constraints")

    def coding(self, name: str) -> Coding:
        return self.base.coding(name)

    def to_columns(self, rows: Array) -> tuple[Array, Array]:
        return self.base.to_columns(rows)

    def without_padding(self, rows: Array) -> Array:
        return self.base.without_padding(rows)

    def to_rows(self, columns: Array) -> Array:
        return self.base.to_rows(columns)


def extend(
    problem: Problem,
    *,
    objectives: Function | None = None,
    constraints: Function | None = None,
    params: Any = None,
) -> Problem:
    """Add your own objectives or constraints to a problem, after those that it has.

    Args:
        problem: any, such as a `task_problem`.
        objectives: `objectives(params, x)` gives one or more numbers to minimise, for one candidate (D,) as a
            front gives it. For an allocation that is each item's bin, as int32, both in the file's order.
            An item that `stack` added as padding is in bin -1.
        constraints: likewise, numbers that must be at most 0.
        params: any pytree of arrays, traced. A new function compiles again; new `params` don't.

    Returns:
        A problem for the five evolutionary algorithms. NaN or infinity counts as infeasible.

    >>> import jaxopt_ima as ima
    >>> def crowding(most, nodes):  # at most so many partitions on the first node
    ...     return (nodes == 0).sum() - most
    >>> problem = ima.extend(ima.partition_problem(ima.example()), constraints=crowding, params=2)
    >>> float(ima.evaluate(problem, [0, 0, 0, 1, 1, 2, 2]).constraints[-1])
    1.0
    """
    draft = ExtendedProblem(checked(problem), params, objectives, constraints, (0, 0))
    rows = jnp.zeros((1, problem.num_variables))
    found = jax.eval_shape(lambda own: own.measure(own.to_columns(rows)[0]), draft)
    if found[0].size > MOST_OBJECTIVES:
        raise InputError(f"that makes {found[0].size} objectives; the most is {MOST_OBJECTIVES}")
    return draft.replace(counts=(found[0].size, found[1].size))
