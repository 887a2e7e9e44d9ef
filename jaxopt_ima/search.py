"""Run a search kernel in chunks, so that it keeps to a time limit, shows progress and can be stopped."""

import math
import time
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxopt_ima.algorithms import ALGORITHMS
from jaxopt_ima.algorithms.base import Algorithm, Front, advance
from jaxopt_ima.budget import Budget
from jaxopt_ima.level import Level
from jaxopt_ima.problem import Problem, from_level
from jaxsweep.errors import InputError
from jaxsweep.terminal import progress_bar

_CHUNK_SECONDS = 0.1
_UNLIMITED = 2**31 - 1


def configured(
    algorithm: str | Algorithm, parameters: Mapping[str, Any], level: Level, timed: bool, effort: float = 1.0
) -> Algorithm:
    """The algorithm, with what the user left open chosen to suit `level`. A time limit replaces that count."""
    if isinstance(algorithm, Algorithm):
        return algorithm.replace(**parameters)
    if not isinstance(algorithm, str):
        raise InputError(f"algorithm must be a name or an Algorithm, such as Memetic(), not {algorithm!r}")
    chosen = {}
    if algorithm == "memetic":
        from jaxopt_ima.algorithms.memetic import suited

        chosen = suited(len(level.items), len(level.bins), effort)
    if timed:
        chosen["generations"] = _UNLIMITED
    return ALGORITHMS.build(algorithm, {**chosen, **parameters})


@jax.jit
def _start(key: Any, problem: Problem, algorithm: Algorithm) -> Any:
    is_seed = key.shape == () and key.dtype == np.uint32
    return algorithm.init(jax.random.key(key) if is_seed else key, problem)


@jax.jit
def _continue(state: Any, problem: Problem, algorithm: Algorithm, steps: int) -> tuple[Any, Front]:
    state = advance(state, problem, algorithm, steps)
    return state, algorithm.front(state, problem)


def search(key: Any, level: Level, algorithm: Algorithm, budget: Budget, show: bool) -> np.ndarray:
    """Allocations (n, items) that the kernel holds to be its front, or else its least-violating one.

    Against a clock, the algorithm is told after each chunk how many generations the time will allow, so that
    its schedule ends with the time. Compiling doesn't count against the budget.
    """
    began, problem = time.monotonic(), from_level(level)
    algorithm = algorithm.replace(generations=(most := int(algorithm.generations)))
    state = _start(np.uint32(key) if isinstance(key, int) else key, problem, algorithm)
    state, front = jax.block_until_ready(_continue(state, problem, algorithm, 0))
    budget.deadline += time.monotonic() - began
    budget = budget.with_grace()

    def run(steps: int) -> tuple[Any, Front, float]:
        began = time.monotonic()
        later, front = jax.block_until_ready(_continue(state, problem, algorithm, steps))
        return later, front, max(time.monotonic() - began, 1e-6) / steps

    done, steps, seconds, pace = 0, 1, budget.seconds, run(1)[2] if budget.timed else 0.0
    with progress_bar(f"Searching: {level.kind}", 100, unit="%", show=show) as show_progress:
        shown, began = 0.0, time.monotonic()
        while done < most and (done == 0 or budget.seconds > pace / 2):
            if budget.timed:
                expected = done + max(math.floor(budget.seconds / pace), 1)
                algorithm = algorithm.replace(generations=min(expected, most))
            steps = min(steps, algorithm.generations - done)
            state, front, latest = run(steps)
            done += steps
            pace = ((time.monotonic() - began) / done + latest) / 2
            steps = max(min(int(_CHUNK_SECONDS / latest), 8 * steps), 1)
            share = 100 * min(max(done / most, (time.monotonic() - began) / max(seconds, 1e-9)), 1)
            show_progress(share - shown)
            shown = share
    allocations, valid = np.asarray(front.allocations), np.asarray(front.valid)
    return allocations[valid] if valid.any() else allocations[:1]
