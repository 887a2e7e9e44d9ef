"""`solve`: both levels of a system, by any method, with every result checked again in exact arithmetic."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxopt_ima.algorithms import ALGORITHMS
from jaxopt_ima.solving.both_levels import solve_levels
from jaxopt_ima.solving.budget import interruptible
from jaxopt_ima.solving.coupling import Coupling, Origin, limited
from jaxopt_ima.solving.exact.dynamic_programme import MOST_WORK, work
from jaxopt_ima.solving.exact.lower_bounds import lower_bounds
from jaxopt_ima.solving.explanation import explained
from jaxopt_ima.solving.joint.solver import JointSolver
from jaxopt_ima.solving.level_solver import LevelSolver, Outcome
from jaxopt_ima.solving.solution import LevelSolution, Point, Solution
from jaxopt_ima.spec.assumptions import assumptions
from jaxopt_ima.spec.level import LEVELS, Level, kinds_of
from jaxsweep.errors import InputError, suggest

if TYPE_CHECKING:
    from jax import Array

    from jaxopt_ima.algorithms.base import Algorithm
    from jaxopt_ima.spec.system import System

_JOINT_METHODS = "auto", "exact", "memetic"
_BUILT_WINDOWS = (
    "Proofs and bounds hold for the stated budgets, on the windows that `check` builds. A table of your own, "
    "with more and shorter windows, may serve a task better."
)
# More tasks take seconds to place, which the node level's search gives up.
_FULL_EFFORT_TASKS, _LEAST_EFFORT = 500, 0.25


def solve(
    key: Array | int,
    system: System,
    algorithm: str | Algorithm = "auto",
    *,
    parameters: Mapping[str, Any] | None = None,
    time_limit: float | None = None,
    origin: Origin | None = None,
    max_moves: int | None = None,
    progress: bool = False,
) -> Solution:
    """The Pareto fronts of both levels, or the reason why there are none.

    Where budgets are derived, or there are messages or chains, it is one front of whole designs. Ctrl-C
    returns the best so far.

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
    together = bool(system.tasks and system.nodes and (system.derived or system.messages or system.chains))
    if together and name not in _JOINT_METHODS:
        raise InputError(
            f"{name} searches one level at a time; derived budgets, messages and chains need auto"
        )
    if parameters or not isinstance(algorithm, str):
        from jaxopt_ima.solving.search import configured

        configured("memetic" if name in ("auto", "exact") else algorithm, parameters)

    with interruptible() as stop:
        seed = int(key) if isinstance(key, numbers.Integral) else key
        effort = min(max(_FULL_EFFORT_TASKS / max(len(system.tasks), 1), _LEAST_EFFORT), 1.0)
        solver = LevelSolver(
            seed, algorithm, name, parameters, time_limit or math.inf, progress, stop, effort
        )
        solution = (_together if together else _level_by_level)(solver, system, origin, max_moves)
        kept_windows = system.tasks and system.nodes and origin and origin.get("windows")
        if kept_windows and not (together or solution.feasible):  # they may serve where built ones don't
            solution = again if (again := _together(solver, system, origin, max_moves)).feasible else solution
        return dataclasses.replace(solution, interrupted=stop.interrupt.is_set())


def _together(solver: LevelSolver, system: System, origin: Origin | None, max_moves: int | None) -> Solution:
    level = JointSolver(solver, system, origin, max_moves).solve()
    proofs = [_BUILT_WINDOWS] * (level.status in ("optimal", "infeasible") and not system.derived)
    return Solution(None, level, assumptions=tuple(dict.fromkeys([*assumptions(system), *proofs])))


def _level_by_level(
    solver: LevelSolver, system: System, origin: Origin | None, max_moves: int | None
) -> Solution:
    coupling = Coupling(system, origin, max_moves) if system.tasks and system.nodes else None
    if coupling:
        levels = [coupling.relaxed_tasks, coupling.nodes]
    else:
        levels = [limited(LEVELS[kind].build(system), origin, max_moves) for kind in kinds_of(system)]
    for level in levels:
        if solver.name == "exact" and work(level) > MOST_WORK:
            size = f"{len(level.items)} {level.kind} on {len(level.bins)} {LEVELS[level.kind].bins}"
            raise InputError(f"too large for exact: {size}, where about 19 on 10 is the limit; use auto")
    outcomes = solve_levels(solver, coupling) if coupling else [solver.solve(levels[0])]
    named: dict[str, LevelSolution] = {
        level.kind: _named(solver, outcome, level) for outcome, level in zip(outcomes, levels)
    }
    if not all(outcome.front for outcome in outcomes):
        named = explained(solver, system, outcomes, named, origin, max_moves)
    periodic = any(task.period or not task.at_window for task in system.tasks)
    proofs = [_BUILT_WINDOWS] * bool(coupling and (periodic or not coupling.fixed_supply))
    return Solution(named.get("tasks"), named.get("partitions"), assumptions=(*assumptions(system), *proofs))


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
    if origin and not origin.keys() <= {*LEVELS, "budgets", "frames", "windows"}:
        raise InputError("origin must look like {'tasks': {'t1': 'p5'}, 'partitions': {'p1': 'n2'}}")
    if max_moves is not None and not (isinstance(max_moves, int) and max_moves >= 0 and origin is not None):
        raise InputError(f"max_moves needs an origin, and must be a whole number from 0, not {max_moves!r}")


def _named(solver: LevelSolver, outcome: Outcome, bounding: Level) -> LevelSolution:
    """`bounding` is a relaxation of the level, whatever the other level does."""
    level, bounds = outcome.level, None
    front = tuple(Point(*found.objectives, level.named(found.allocation)) for found in outcome.front)
    if front:
        bounds = (front[0].utilization, front[-1].cost) if outcome.complete else lower_bounds(bounding)
    return LevelSolution(
        level.kind,
        outcome.status,
        outcome.method,
        front,
        bounds,
        note=outcome.note,
        seconds=solver.used.get(level.kind, 0.0),
        periodic=level.periodic,
    )
