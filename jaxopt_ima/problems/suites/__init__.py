"""The standard suites of test problems, with reference fronts."""

import functools
from typing import Any

import numpy as np

from jaxopt_ima.problems.function import FunctionProblem
from jaxopt_ima.problems.suites import lircmop, mw, unconstrained
from jaxopt_ima.problems.suites.definition import reference_front
from jaxsweep.errors import InputError, suggest

BENCHMARKS = mw.SUITE | lircmop.SUITE | unconstrained.SUITE


def benchmark(name: str, variables: int | None = None) -> FunctionProblem:
    """A standard test problem, with its reference front.

    Args:
        name: "mw1" to "mw14" (Ma and Wang 2019), "lircmop1" to "lircmop14" (Fan et al. 2019), or without
            constraints "zdt1" to "zdt4", "zdt6" and "dtlz1" to "dtlz4". Case and dashes don't matter.
        variables: how many; by default the suite's usual number.

    Returns:
        The problem. Its `front` (n, M) is computed from the definition, evenly spaced, in float64.

    >>> import jaxopt_ima as ima
    >>> problem = ima.benchmark("mw3")
    >>> problem.num_variables, problem.num_constraints, problem.front.shape[1]
    (15, 2, 2)
    """
    key = str(name).lower().replace("-", "").replace("_", "")
    if key not in BENCHMARKS:
        raise InputError(f"there is no benchmark {name!r}: {suggest(key, BENCHMARKS)}")
    definition = BENCHMARKS[key]
    count = definition.variables if variables is None else variables
    if not isinstance(count, int | np.integer) or count <= definition.positions + 1:
        raise InputError(f"{key} needs at least {definition.positions + 2} variables, not {count!r}")
    lower, upper = (np.where(np.arange(count) < definition.positions, *each) for each in definition.bounds)
    return FunctionProblem(definition, lower, upper, front=_front(key).copy())


@functools.cache
def _front(name: str) -> Any:
    return reference_front(BENCHMARKS[name])
