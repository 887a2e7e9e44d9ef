"""A user's own function as a problem."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_ima.problems.base import Problem, Scores, scores_from
from jaxopt_ima.problems.coding import Coding
from jaxopt_ima.problems.real_coding import RealCoding
from jaxsweep.errors import InputError
from jaxsweep.pytree import static

MOST_OBJECTIVES = 10  # beyond it, nearly no point dominates another
_LARGEST_INTEGER = 2**22  # float32 holds its halves exactly
_LARGEST_BOUND = 1e37  # so that a sum of a few variables stays finite


class FunctionProblem(Problem):
    """Minimise a JAX function of real, integer or mixed variables, under its constraints.

    Args:
        evaluate: `evaluate(params, x)` scores one candidate `x` (D,), which is float32 even where it is
            whole. It returns the objectives (M,), 1 to 10 of them, and the constraints (K,), which are met
            where they are at most 0; K may be 0. NaN or infinity counts as infeasible. Static: a new function
            compiles again, so pass data in `params`, not in a closure.
        lower: (D,) the least value of each variable.
        upper: (D,) the greatest. One of the two may be a number.
        params: any pytree of arrays, traced.
        integer: whether the variables are whole numbers: one flag, or one a variable.
        front: (n, M) the best known objectives, if any. `sweep` and `compare` measure the IGD to them.

    >>> import jax, jax.numpy as jnp, jaxopt_ima as ima
    >>> def evaluate(least, x):
    ...     return x**2, jnp.array([least - x.sum()])
    >>> problem = ima.FunctionProblem(evaluate, [0, 0], [2, 2], params=1.0)
    >>> problem.num_variables, problem.num_objectives, problem.num_constraints
    (2, 2, 1)
    """

    evaluate: Callable[[Any, Array], tuple[Any, Any]] = static()
    lower: Any  # type: ignore[misc]  # `static()` gives no default
    upper: Any  # type: ignore[misc]
    params: Any = None
    integer: Any = False
    front: Any = None

    def __post_init__(self) -> None:
        if not callable(self.evaluate):
            raise InputError(f"evaluate must be a function of (params, x), not {self.evaluate!r}")
        vars(self).update(_box(self.lower, self.upper, self.integer))
        if not 1 <= self.num_objectives <= MOST_OBJECTIVES:
            raise InputError(f"evaluate gives {self.num_objectives} objectives; 1 to {MOST_OBJECTIVES} work")
        if self.front is not None:
            vars(self)["front"] = front = self.front if _is_traced(self.front) else np.asarray(self.front)
            if front.shape[1:] != (self.num_objectives,) or not len(front):
                raise InputError(f"front must be rows of {self.num_objectives} objectives, not {front.shape}")

    @property
    def stacked(self) -> bool:
        return self.lower.ndim > 1

    @property
    def num_variables(self) -> int:
        return self.lower.shape[-1]

    @property
    def num_objectives(self) -> int:
        return self._shapes()[0].size

    @property
    def num_constraints(self) -> int:
        return self._shapes()[1].size

    def score(self, columns: Array) -> Scores:
        return scores_from(*self.measure(columns))

    def measure(self, columns: Array) -> tuple[Array, Array]:
        return jax.vmap(self._one, (None, 1), 1)(self.params, columns)

    def coding(self, name: str) -> Coding:
        if name != "real":
            raise InputError(f"coding {name!r} is for allocations; a FunctionProblem takes 'real'")
        return RealCoding(self.lower, self.upper, self.integer)

    def to_columns(self, rows: Array) -> tuple[Array, Array]:
        given = rows.T.astype(jnp.float32)
        inside = jnp.clip(jnp.nan_to_num(given), self.lower[:, None], self.upper[:, None])
        columns = self.coding("real").decode(inside)
        return columns, (columns == given).all(0)

    def _one(self, params: Any, x: Array) -> tuple[Array, Array]:
        result = self.evaluate(params, x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise InputError("evaluate must return (objectives, constraints); with no constraints, return ()")
        return as_vector(result[0], "objectives"), as_vector(result[1], "constraints")

    def _shapes(self) -> tuple[Any, Any]:
        def first(params: Any, lower: Array) -> tuple[Array, Array]:
            for _ in range(lower.ndim - 1):  # the axes of a stack
                params, lower = jax.tree.map(lambda leaf: leaf[0], (params, lower))
            return self._one(params, lower)

        return jax.eval_shape(first, self.params, self.lower)


def as_vector(values: Any, what: str) -> Array:
    """What a user's function gave for one candidate, as floats (n,): None, a number, a list or a vector."""
    vector = jnp.atleast_1d(jnp.asarray(() if values is None else values))
    if vector.ndim > 1 or vector.dtype == bool:
        raise InputError(
            f"the {what} of one candidate must be a vector of numbers, not {vector.dtype}{list(vector.shape)}"
        )
    return vector.astype(jnp.result_type(vector, jnp.float32))


def _is_traced(values: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def _box(lower: Any, upper: Any, integer: Any) -> dict[str, Any]:
    """The bounds as float32 (D,), and the flags as (D,), or None if no variable is whole."""
    xp: Any = jnp if _is_traced((lower, upper, integer)) else np
    given = xp.asarray(lower, xp.float32), xp.asarray(upper, xp.float32), xp.asarray(integer, bool)
    shapes = {each.shape for each in given} - {()}
    if len(shapes) != 1 or len(shape := min(shapes)) != 1 or not shape[0]:
        found = ", ".join(str(each.shape) for each in given)
        raise InputError(f"lower, upper and integer must have one entry a variable, not the shapes {found}")
    lower, upper, flags = (xp.broadcast_to(each, shape) for each in given)
    lower, upper = xp.where(flags, xp.ceil(lower), lower), xp.where(flags, xp.floor(upper), upper)
    if xp is np:
        largest = np.where(flags, _LARGEST_INTEGER, _LARGEST_BOUND)
        for index in np.flatnonzero(~((-largest <= lower) & (lower <= upper) & (upper <= largest))):
            raise InputError(
                f"variable {index} runs from {lower[index]:g} to {upper[index]:g}: its lower bound must be "
                f"at most its upper bound, and both within ±{largest[index]:.7g}"
            )
    any_whole = _is_traced(integer) or np.any(integer)
    return {"lower": lower, "upper": upper, "integer": flags if any_whole else None}
