"""`solve`: both levels of a system, by any method, with every result checked again in exact arithmetic."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxopt_ima.algorithms import ALGORITHMS
from jaxopt_ima.solving import why_not
from jaxopt_ima.solving.both_levels import solve_levels
from jaxopt_ima.solving.budget import interruptible
from jaxopt_ima.solving.exact import milp
from jaxopt_ima.solving.exact.dynamic_programme import MOST_WORK, work
from jaxopt_ima.solving.exact.lower_bounds import lower_bounds
from jaxopt_ima.solving.level_solver import LevelSolver, Outcome, non_dominated
from jaxopt_ima.solving.solution import Closest, LevelSolution, Point, Solution, WhyNot
from jaxopt_ima.spec.checker import evaluate
from jaxopt_ima.spec.level import LEVELS, Level, kinds_of
from jaxsweep.errors import InputError, suggest

if TYPE_CHECKING:
    from jax import Array

    from jaxopt_ima.algorithms.base import Algorithm
    from jaxopt_ima.spec.system import System

_SMALL = 600  # items × bins up to which the least-violating allocation is sought without a kernel


def solve(
    key: Array | int,
    system: System,
    algorithm: str | Algorithm = "auto",
    *,
    parameters: Mapping[str, Any] | None = None,
    time_limit: float | None = None,
    origin: Mapping[str, Mapping[str, str]] | None = None,
    max_moves: int | None = None,
    progress: bool = False,
) -> Solution:
    """The Pareto fronts of both levels, or the reason why there are none.

    Ctrl-C returns the best so far.

    Args:
        key: A JAX key or a seed.
        system: As `load` gives it.
        algorithm: "auto" (the exact method where it fits, else `Memetic`), "exact", a name such as
            "msq-mode", or an `Algorithm`.
        parameters: Sets the algorithm's fields, where not None.
        time_limit: Seconds of search for each level, compiling not counted. Without it the budget is a count
            of generations, and the same key gives the same result.
        origin: An earlier allocation by name, such as `{"tasks": {"t1": "p5"}}`.
        max_moves: How many items of `origin` may move; partitions do only if they must.
        progress: Whether to show progress bars.

    Returns:
        A Solution, whose every point has passed the exact check.

    >>> import jaxopt_ima as ima
    >>> solution = ima.solve(0, ima.generate(0, tasks=6, partitions=3, nodes=2, slack=0.3))
    >>> [level.status for level in solution]
    ['optimal', 'optimal']
    """
    name = algorithm if isinstance(algorithm, str) else ALGORITHMS.name_of(algorithm)
    if isinstance(algorithm, str) and name not in (names := ("auto", "exact", *ALGORITHMS)):
        raise InputError(f"unknown algorithm {name!r}: {suggest(name, names)}")
    _check_arguments(key, system, time_limit, origin, max_moves)
    parameters = {field: value for field, value in (parameters or {}).items() if value is not None}
    levels = [LEVELS[kind].build(system) for kind in kinds_of(system)]
    for index, level in enumerate(levels):
        if origin and origin.get(level.kind):
            old = level.indexed(origin[level.kind])
            levels[index] = dataclasses.replace(level, origin=old, max_moves=max_moves)
        if name == "exact" and work(levels[index]) > MOST_WORK:
            size = f"{len(level.items)} {level.kind} on {len(level.bins)} {LEVELS[level.kind].bins}"
            raise InputError(f"too large for exact: {size}, where about 19 on 10 is the limit; use auto")
    if parameters or not isinstance(algorithm, str):
        from jaxopt_ima.solving.search import configured

        configured("memetic" if name in ("auto", "exact") else algorithm, parameters, levels[0], timed=False)

    with interruptible() as stop:
        seed = int(key) if isinstance(key, numbers.Integral) else key
        solver = LevelSolver(seed, algorithm, name, parameters, time_limit or math.inf, progress, stop)
        outcomes = solve_levels(solver, levels)
        frames_fixed = any(partition.period for partition in system.partitions)
        named = {outcome.level.kind: _named(solver, outcome, frames_fixed) for outcome in outcomes}
        return Solution(named.get("tasks"), named.get("partitions"), stop.interrupt.is_set())


def _check_arguments(key: Any, system: Any, time_limit: Any, origin: Any, max_moves: Any) -> None:
    if isinstance(key, numbers.Integral):
        if not 0 <= int(key) < 2**32:
            raise InputError(f"a seed must be from 0 to {2**32 - 1}, not {key}")
    elif not hasattr(key, "dtype") or key.shape != (() if "key" in str(key.dtype) else (2,)):
        raise InputError("solve takes one JAX key or a seed first, as in solve(jax.random.key(0), system)")
    if not hasattr(system, "partitions"):
        raise InputError(f"solve takes a System, as load() gives, not a {type(system).__name__}")
    if time_limit is not None and not (isinstance(time_limit, numbers.Real) and float(time_limit) > 0):
        raise InputError(f"the time limit must be a number of seconds above 0, not {time_limit!r}")
    if origin and not origin.keys() <= LEVELS.keys():
        raise InputError("origin must look like {'tasks': {'t1': 'p5'}, 'partitions': {'p1': 'n2'}}")
    if max_moves is not None and not (isinstance(max_moves, int) and max_moves >= 0 and origin is not None):
        raise InputError(f"max_moves needs an origin, and must be a whole number from 0, not {max_moves!r}")


def _named(solver: LevelSolver, outcome: Outcome, frames_fixed: bool) -> LevelSolution:
    level, seconds = outcome.level, solver.used.get(outcome.level.kind, 0.0)
    result = LevelSolution(level.kind, outcome.status, outcome.method, note=outcome.note, seconds=seconds)
    if not outcome.front:
        closest, reasons = _explained(solver, outcome, frames_fixed and level.kind == "partitions")
        return dataclasses.replace(result, closest=closest, why_not=reasons)
    front = tuple(Point(*found.objectives, level.named(found.allocation)) for found in outcome.front)
    ends = front[0].utilization, front[-1].cost
    bounds = ends if outcome.complete else lower_bounds(_without_replicas(level))
    return dataclasses.replace(result, front=front, lower_bounds=bounds)


def _without_replicas(level: Level) -> Level:
    """Bounds must hold wherever the replicas lie."""
    own = len(level.separate) - level.separate_rules.count("replicas")  # these come last
    return dataclasses.replace(
        level, separate=level.separate[:own], separate_rules=level.separate_rules[:own]
    )


def _explained(solver: LevelSolver, outcome: Outcome, frames_fixed: bool) -> tuple[Closest | None, WhyNot]:
    level, proof = outcome.level, outcome.proof
    candidates = [outcome.closest] if outcome.closest else []
    if not candidates and len(level.items) * len(level.bins) <= _SMALL:
        candidates.append(why_not.nearest(level, solver.explanation_budget()))
    elif not candidates:
        timed = solver.time_limit < math.inf
        budget = solver.explanation_budget() if timed else solver.stop.restarted(math.inf)
        candidates += solver.search(level, budget, effort=0.2)
    budget = solver.explanation_budget()
    if relaxed := milp.least_overload(budget.part(0.3), level):
        candidates.append(evaluate(level, relaxed))
    # An allocation that these stumble on is not the result of the method that was asked for.
    nearest = min((one for one in candidates if not one.feasible), key=lambda one: one.severity, default=None)
    closest = None
    if nearest:
        closest = Closest(level.named(nearest.allocation), tuple(rule.message for rule in nearest.violations))
    if non_dominated(candidates):
        reason = f"{outcome.method} found no allocation in its budget, but there is one; try auto"
        return closest, WhyNot(reason)
    additions = why_not.additions(level, candidates, frames_fixed)
    if proof is None:
        reason = "the search found no allocation, and no proof that there is none; more time may help"
        return closest, WhyNot(reason, additions=additions)
    items, rules = why_not.conflict(level, proof, budget) if proof.items else ((), ())
    return closest, WhyNot(proof.reason, items, rules, additions)
