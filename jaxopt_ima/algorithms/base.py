"""What a search algorithm is, and the one loop that runs any of them."""

import abc
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ima.problems.allocation import Problem
from jaxsweep.pytree import PyTree, static, traced


class Front(NamedTuple):
    """What one run has found. n is the algorithm's `archive_size`."""

    allocations: Array  # (n, items) int32: each item's bin, both by the file's order
    objectives: Array  # (n, 2) float32: utilization, and the second objective in the file's unit
    valid: Array  # (n,) the rows that are feasible, distinct and non-dominated
    violation: Array  # float32: 0 if a row is valid; else that of row 0, the least-violating allocation seen
    evaluations: Array  # float32, since long runs pass 2³¹: how many allocations the run has tried


class Algorithm(PyTree, abc.ABC):
    """The base class of the search kernels. Its methods see one run; callers batch them with `vmap`.

    A run is `init`, then `generations` times `step`; `front` may be taken after any step. The state is any
    pytree of fixed shapes and types. Only the fields declared `static` compile again when they change.
    """

    population_size: int = static(100, low=4, high=2**24)
    generations: int = traced(150, low=1, high=2**31 - 1)
    archive_size: int = static(100, low=2, high=2**14)

    @abc.abstractmethod
    def init(self, key: Array, problem: Problem) -> Any: ...

    @abc.abstractmethod
    def step(self, state: Any, problem: Problem) -> Any:
        """One more generation. Steps past `generations` go on searching."""

    @abc.abstractmethod
    def front(self, state: Any, problem: Problem) -> Front: ...


def advance(state: Any, problem: Problem, algorithm: Algorithm, steps: ArrayLike) -> Any:
    """The state `steps` generations later. `steps` is traced; how a run is cut up doesn't change it."""
    return jax.lax.fori_loop(0, steps, lambda _, state: algorithm.step(state, problem), state)


@jax.jit
def optimize(key: Array, problem: Problem, algorithm: Algorithm) -> Front:
    """One whole run, as one compiled loop. Batch it over keys, or over an algorithm's numbers, with `vmap`.

    >>> keys = jax.random.split(jax.random.key(0), 30)
    >>> fronts = jax.jit(jax.vmap(optimize, (0, None, None)))(keys, problem, MSQMODE())  # doctest: +SKIP
    """
    state = advance(algorithm.init(key, problem), problem, algorithm, algorithm.generations)
    return algorithm.front(state, problem)
