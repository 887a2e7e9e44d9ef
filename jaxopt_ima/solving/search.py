"""Run a search kernel in chunks, so that it keeps to a time limit, shows progress and can be stopped."""

import functools
import math
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxopt_ima.algorithms import ALGORITHMS
from jaxopt_ima.algorithms.archive import Archive
from jaxopt_ima.algorithms.base import Algorithm, Front, advance
from jaxopt_ima.algorithms.memetic import Memetic
from jaxopt_ima.problems.allocation import AllocationProblem, from_level
from jaxopt_ima.solving.budget import Budget
from jaxopt_ima.solving.exact.parts import Places
from jaxopt_ima.solving.search_sizes import islands, level_sizes
from jaxopt_ima.spec.level import Level
from jaxsweep.devices import device_plan
from jaxsweep.errors import InputError
from jaxsweep.registry import require_parameters
from jaxsweep.ui.terminal import progress_bar

_CHUNK_SECONDS = 0.1  # between two looks at the clock and at Ctrl-C
_MIGRATION_SECONDS = 0.05  # nominal ones between two migrations
_FEW_PAIRS = 31  # to keep apart; all counts up to this share one compilation
UNLIMITED = 2**31 - 1  # generations, where the clock ends a run


def configured(
    algorithm: str | Algorithm,
    parameters: Mapping[str, Any],
    level: Level | None = None,
    timed: bool = False,
    effort: float = 1.0,
) -> Algorithm:
    """The algorithm, with what the user left open chosen to suit `level`, or to use up a time limit."""
    if isinstance(algorithm, Algorithm):
        require_parameters([type(algorithm)], parameters)
        return algorithm.replace(**parameters)
    if not isinstance(algorithm, str):
        raise InputError(f"algorithm must be a name or an Algorithm, such as Memetic(), not {algorithm!r}")
    chosen = level_sizes(level, effort) if level and algorithm == "memetic" else {}
    if timed:
        chosen["generations"] = UNLIMITED
    return ALGORITHMS.build(algorithm, {**chosen, **parameters})


def search(
    key: Any, level: Level, algorithm: Algorithm, budget: Budget, show: bool, starts: Sequence[Places] = ()
) -> np.ndarray:
    """Allocations (n, items) that the kernel holds to be its front, or else its least-violating one.

    Against a clock, the algorithm is told after each chunk how many generations the time will allow, so that
    its schedule ends with the time. Compiling doesn't count against the budget.
    """
    rows = np.array(starts, np.int32) if starts else None
    return run_kernel(key, from_level(level), algorithm, budget, level.kind if show else "", rows)


def run_kernel(
    key: Any, problem: Any, algorithm: Algorithm, budget: Budget, title: str, starts: np.ndarray | None = None
) -> np.ndarray:
    """`search`, on any problem. A `title` shows progress."""
    began, most = time.monotonic(), int(algorithm.generations)
    kind = _Islands if isinstance(algorithm, Memetic) and islands() > 1 else _SingleRun
    key = np.uint32(key) if isinstance(key, int) else key
    run = kind(key, problem, algorithm.replace(generations=most))
    state = run.advance(run.start(starts), most, 0)
    budget.deadline += time.monotonic() - began
    budget = budget.with_grace()

    done, planned, began, seconds, latest = 0, most, time.monotonic(), budget.seconds, math.inf
    if budget.timed:
        run.advance(state, most, 1)  # only to learn the pace
        latest = time.monotonic() - began
    pace, began = latest if budget.timed else 0.0, time.monotonic()
    with progress_bar(f"Searching: {title}", 100, unit="%", show=bool(title)) as show_progress:
        shown = 0.0
        while done == 0 or (done < most and budget.seconds > pace / 2):
            if budget.timed:
                planned = min(done + max(int(budget.seconds / max(pace, 1e-6)), 1), most)
            steps, before = min(run.chunk(latest), planned - done), time.monotonic()
            state = run.advance(state, planned, steps)
            done, now = done + steps, time.monotonic()
            latest = (now - before) / steps
            pace = ((now - began) / done + latest) / 2
            share = 100 * min(max(done / most, (now - began) / max(seconds, 1e-9)), 1)
            show_progress(share - shown)
            shown = share
    front = jax.device_get(run.front(state))
    return front.allocations[front.valid] if front.valid.any() else front.allocations[:1]


class _SingleRun:
    """One run of any algorithm. Its state is the kernel's, with the front so far."""

    def __init__(self, key: Any, problem: Any, algorithm: Any) -> None:
        self.key, self.problem, self.algorithm = key, problem, algorithm

    def start(self, rows: np.ndarray | None) -> Any:
        return _start(self.key, None, self.problem, self.algorithm, rows), None

    def chunk(self, seconds_a_step: float) -> int:
        return max(int(_CHUNK_SECONDS / max(seconds_a_step, 1e-5)), device_plan().steps_per_call)

    def advance(self, state: Any, generations: int, steps: int) -> Any:
        algorithm = self.algorithm.replace(generations=generations)
        return jax.block_until_ready(_continue(state[0], self.problem, algorithm, steps))

    def front(self, state: Any) -> Front:
        return state[1]


class _Islands(_SingleRun):
    """`Memetic`'s lanes as an island model: threads pass their archives round a ring at fixed generations.

    A move is too short for XLA to gain by splitting it over cores; it loses, so that is switched off.
    """

    def __init__(self, key: Any, problem: Any, algorithm: Any) -> None:
        self.count = islands()
        lanes = max(-(-algorithm.population_size // self.count), 4)
        # A level is searched again with a few more pairs to keep apart. Repeats spare a new compilation.
        if isinstance(problem, AllocationProblem) and (count := len(problem.separate)):
            pairs = np.resize(problem.separate, (1 << max(count - 1, _FEW_PAIRS).bit_length(), 2))
            problem = problem.replace(separate=jax.device_put(pairs))
        super().__init__(key, problem, algorithm.replace(population_size=lanes))

    def start(self, rows: np.ndarray | None) -> Any:
        return [
            (_start(self.key, index, self.problem, self.algorithm, rows), None) for index in range(self.count)
        ]

    def chunk(self, seconds_a_step: float) -> int:
        nominal = self.algorithm.seconds(self.problem)
        return max(round(_MIGRATION_SECONDS / nominal), 1)

    def advance(self, state: Any, generations: int, steps: int) -> Any:
        algorithm = self.algorithm.replace(generations=generations)

        def one(index: int) -> Any:
            own, migrants = state[index][0], state[index - 1][0].archive
            return jax.block_until_ready(_continue_island(own, migrants, self.problem, algorithm, steps))

        if not steps:  # compile once
            return list(map(one, range(self.count)))
        with ThreadPoolExecutor(self.count) as pool:
            return list(pool.map(one, range(self.count)))

    def front(self, state: Any) -> Front:
        return self.advance(state, 1, 0)[0][1]


@jax.jit
def _start(key: Any, island: int | None, problem: AllocationProblem, algorithm: Algorithm, rows: Any) -> Any:
    key = jax.random.key(key) if key.shape == () and key.dtype == np.uint32 else key
    state = algorithm.init(key if island is None else jax.random.fold_in(key, island), problem)
    return state if rows is None else algorithm.start_from(state, problem, problem.to_columns(rows)[0])


@jax.jit
def _continue(state: Any, problem: AllocationProblem, algorithm: Algorithm, steps: int) -> tuple[Any, Front]:
    state = advance(state, problem, algorithm, steps)
    return state, algorithm.front(state, problem)


@functools.partial(jax.jit, compiler_options={"xla_disable_hlo_passes": "cpu-parallel-task-assigner"})
def _continue_island(
    state: Any, migrants: Archive, problem: AllocationProblem, algorithm: Memetic, steps: int
) -> tuple[Any, Front]:
    return _continue(algorithm.adopt(state, migrants), problem, algorithm, steps)
