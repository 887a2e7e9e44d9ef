"""What a search algorithm is, and the one loop that runs any of them."""

import abc
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ima.problems.allocation import AllocationProblem
from jaxsweep.pytree import PyTree, static, traced


class Front(NamedTuple):
    """What one run has found. n is the algorithm's `archive_size`; `vmap` puts its own axes first.

    Attributes:
        allocations: (n, items) int32, each item's bin, both by the file's order.
        objectives: (n, 2) float32: utilization, and the second objective in the file's unit.
        valid: (n,) the rows that are feasible, distinct and non-dominated.
        violation: 0 if a row is valid; else that of row 0, the least-violating allocation seen.
        evaluations: how many allocations the run has tried; float32, since long runs pass 2³¹.
    """

    allocations: Array
    objectives: Array
    valid: Array
    violation: Array
    evaluations: Array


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
    def init(self, key: Array, problem: AllocationProblem) -> Any:
        """The state before the first generation."""

    @abc.abstractmethod
    def step(self, state: Any, problem: AllocationProblem) -> Any:
        """One more generation. Steps past `generations` go on searching."""

    @abc.abstractmethod
    def front(self, state: Any, problem: AllocationProblem) -> Front:
        """The best that the run has seen so far."""


def advance(state: Any, problem: AllocationProblem, algorithm: Algorithm, steps: ArrayLike) -> Any:
    """The state `steps` generations later. `steps` is traced; how a run is cut up doesn't change it."""
    return jax.lax.fori_loop(0, steps, lambda _, state: algorithm.step(state, problem), state)


@jax.jit
def optimize(key: Array, problem: AllocationProblem, algorithm: Algorithm) -> Front:
    """One whole run, as one compiled loop. Batch it over keys, or over an algorithm's numbers, with `vmap`.

    Args:
        key: all the run's draws follow from it.
        problem: new numbers compile nothing; new shapes do.
        algorithm: likewise, but for its static fields.

    Returns:
        The non-dominated points among the least-violating that the run has seen.

    >>> import jax, jaxopt_ima as ima
    >>> problem = ima.partition_problem(ima.example())
    >>> front = ima.optimize(jax.random.key(0), problem, ima.MSQMODE(population_size=20, generations=30))
    >>> front.objectives.shape, bool(front.valid.any())
    ((100, 2), True)
    """
    state = advance(algorithm.init(key, problem), problem, algorithm, algorithm.generations)
    return algorithm.front(state, problem)
