"""What a search algorithm is, and the one loop that runs any of them."""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ima.problems.base import Problem
from jaxopt_ima.problems.evaluation import as_rows, checked
from jaxsweep.errors import InputError
from jaxsweep.pytree import PyTree, static, traced


class Front(NamedTuple):
    """What one run has found. n is the algorithm's `archive_size`; `vmap` puts its own axes first.

    Attributes:
        variables: (n, D) the candidates, by rising first objective. An allocation is int32: each item's bin,
            both by the file's order. It is also called `allocations`.
        objectives: (n, M) float32, infinite in empty rows. An allocation has utilization, and the second
            objective in the file's unit.
        valid: (n,) the rows that are feasible, distinct and non-dominated.
        violation: 0 if a row is valid; else that of row 0, the least-violating candidate seen.
        evaluations: how many candidates the run has tried; float32, since long runs pass 2³¹.
    """

    variables: Array
    objectives: Array
    valid: Array
    violation: Array
    evaluations: Array

    @property
    def allocations(self) -> Array:
        return self.variables


class Algorithm(PyTree, abc.ABC):
    """The base class of the search kernels. Its methods see one run; callers batch them with `vmap`.

    A run is `init`, then `generations` times `step`; `front` may be taken after any step. The state is any
    pytree of fixed shapes and types. Only the fields declared `static` compile again when they change.

    Args:
        population_size: candidates evaluated in a generation. Static.
        generations: steps in a run.
        archive_size: the most points in the front. Static.
    """

    population_size: int = static(100, low=4, high=2**24)
    generations: int = traced(150, low=1, high=2**31 - 1)
    archive_size: int = static(100, low=2, high=2**14)

    @abc.abstractmethod
    def init(self, key: Array, problem: Problem) -> Any:
        """The state before the first generation."""

    @abc.abstractmethod
    def step(self, state: Any, problem: Problem) -> Any:
        """One more generation. Steps past `generations` go on searching."""

    @abc.abstractmethod
    def front(self, state: Any, problem: Problem) -> Front:
        """The best that the run has seen so far."""

    def start_from(self, state: Any, problem: Problem, columns: Array) -> Any:
        """The state that `init` gave, with candidates (D, n) to start from."""
        raise InputError(f"{type(self).__name__} takes no starting population")


def advance(state: Any, problem: Problem, algorithm: Algorithm, steps: ArrayLike) -> Any:
    """The state `steps` generations later. `steps` is traced; how a run is cut up doesn't change it."""
    return jax.lax.fori_loop(0, steps, lambda _, state: algorithm.step(state, problem), state)


@jax.jit
def optimize(key: Array, problem: Problem, algorithm: Algorithm, start: ArrayLike | None = None) -> Front:
    """One whole run, as one compiled loop. Batch it over keys, or over an algorithm's numbers, with `vmap`.

    Args:
        key: all the run's draws follow from it.
        problem: new numbers compile nothing; new shapes do.
        algorithm: likewise, but for its static fields.
        start: (n, D) candidates for the first generation, at most `population_size`, such as an earlier
            front's. They are moved into the bounds; the rest of the generation is drawn as usual.

    Returns:
        The non-dominated points among the least-violating that the run has seen.

    >>> import jax, jaxopt_ima as ima
    >>> problem = ima.partition_problem(ima.example())
    >>> front = ima.optimize(jax.random.key(0), problem, ima.MSQMODE(population_size=20, generations=30))
    >>> front.objectives.shape, bool(front.valid.any())
    ((100, 2), True)
    """
    state = advance(_initial(key, problem, algorithm, start), problem, algorithm, algorithm.generations)
    return algorithm.front(state, problem)


def history(
    key: Array,
    problem: Problem,
    algorithm: Algorithm,
    start: ArrayLike | None = None,
    *,
    snapshots: int | None = None,
    record: Callable[[Any], Any] | None = None,
) -> Any:
    """The run that `optimize` makes, with its front after each generation.

    Args:
        key: as for `optimize`, like the next three.
        problem: any.
        algorithm: any.
        start: candidates for the first generation.
        snapshots: keep only this many, evenly spaced and ending with the last generation. Static; needed
            where `generations` is traced, as it is in an algorithm passed through `jit`.
        record: `record(state)` is kept in place of the front: any pytree, such as `state.population`. Static.

    Returns:
        A `Front`, or what `record` gives, with a leading axis over the generations or snapshots.

    >>> import jax, jaxopt_ima as ima
    >>> algorithm = ima.MSQMODE(population_size=20, generations=30)
    >>> fronts = ima.history(jax.random.key(0), ima.partition_problem(ima.example()), algorithm)
    >>> fronts.objectives.shape, int(fronts.evaluations[2])
    ((30, 100, 2), 60)
    """
    if snapshots is None and isinstance(algorithm.generations, jax.core.Tracer):
        raise InputError("history needs `snapshots` where the algorithm's `generations` is traced")
    if snapshots is not None and snapshots < 1:
        raise InputError(f"snapshots must be at least 1, not {snapshots}")
    return _recorded(key, problem, algorithm, start, snapshots or int(algorithm.generations), record)


def snapshot_generations(generations: Any, snapshots: int) -> Array:
    """(snapshots,) how many generations are done at each."""
    whole, rest = jnp.divmod(generations, snapshots)
    parts = jnp.arange(1, snapshots + 1)
    return jnp.maximum(whole * parts + rest * parts // snapshots, 1)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _recorded(
    key: Array, problem: Problem, algorithm: Algorithm, start: Any, snapshots: int, record: Any
) -> Any:
    def stretch(state: Any, steps: Array) -> Any:
        state = advance(state, problem, algorithm, steps)
        return state, record(state) if record else algorithm.front(state, problem)

    steps = jnp.diff(snapshot_generations(algorithm.generations, snapshots), prepend=0)
    return jax.lax.scan(stretch, _initial(key, problem, algorithm, start), steps)[1]


def _initial(key: Array, problem: Problem, algorithm: Algorithm, start: ArrayLike | None) -> Any:
    state = algorithm.init(key, checked(problem))
    if start is None:
        return state
    rows = as_rows(problem, start, "start").reshape(-1, problem.num_variables)
    if len(rows) > algorithm.population_size:
        raise InputError(f"start has {len(rows)} rows, and the population only {algorithm.population_size}")
    return algorithm.start_from(state, problem, problem.to_columns(rows)[0]) if len(rows) else state
