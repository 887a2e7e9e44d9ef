"""What a sweep runs on: a level of a system, or any problem. Each checks and scores its fronts."""

import abc
import contextlib
import functools
import runpy
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxopt_ima.problems.allocation import from_level
from jaxopt_ima.problems.base import Problem
from jaxopt_ima.problems.evaluation import checked, evaluate
from jaxopt_ima.problems.suites import benchmark
from jaxopt_ima.solving.reference import levels_within_design
from jaxopt_ima.spec.bulk_checker import BulkChecker
from jaxopt_ima.spec.level import LEVELS, Level, kinds_of
from jaxopt_ima.spec.system import System
from jaxopt_ima.study.indicators import REFERENCE, igd, scaled_hypervolume
from jaxsweep.errors import InputError, suggest
from jaxsweep.runs.job import Measure, Table, digest, program_digest

_CHECKED_AT_ONCE = 1024
_LEVELS_NOTE = (
    "utilization and cost (mean finish time, 1 / headroom, or communication delay) are each front's least, "
    "among the feasible runs. The hypervolume takes utilization as it is and cost as a share of the worst "
    f"possible, with the reference point ({REFERENCE}, {REFERENCE}); it is 0 for a run with nothing feasible."
)
_PROBLEMS_NOTE = (
    "Each objective is a front's least, among the feasible runs. The IGD is measured to a problem's "
    f"reference front. The hypervolume scales that front to [0, 1], with the reference point at {REFERENCE}."
)


class Subject(abc.ABC):
    """A problem, and the host's part in its runs."""

    labels: dict[str, str]  # the leading columns of its rows
    problem: Problem
    variables_column: str  # of the table "fronts"

    @abc.abstractmethod
    def checked(self, variables: np.ndarray) -> np.ndarray:
        """The objectives (n, M) of candidates (n, D) that a kernel holds feasible; NaN for any that isn't."""

    @abc.abstractmethod
    def columns(self, objectives: np.ndarray) -> Table:
        """What a row says of each front (runs, n, M), whose unused rows are NaN."""


class LevelSubject(Subject):
    variables_column = "allocations"

    def __init__(self, name: str, level: Level) -> None:
        self.labels, self.level, self.problem = (
            {"system": name, "level": level.kind},
            level,
            from_level(level),
        )

    @functools.cached_property
    def _checker(self) -> BulkChecker:
        return BulkChecker(self.level)

    def checked(self, variables: np.ndarray) -> np.ndarray:
        """In exact arithmetic."""
        return self._checker.objectives(variables)

    def columns(self, objectives: np.ndarray) -> Table:
        level, least = self.level, np.fmin.reduce(objectives, axis=1)
        # No feasible allocation passes a headroom of 1, the mean deadline, or the sum of all delays.
        total = sum(level.timing.deadlines) if level.timing else sum(delay for *_, delay in level.delays)
        worst = 1.0 if level.periodic else float(total * level.cost_unit) or 1.0
        volume = scaled_hypervolume(objectives, True, (0, 0), (1, worst))
        return {"utilization": least[:, 0], "cost": least[:, 1], "hypervolume": volume}


class ProblemSubject(Subject):
    """`width` is the most objectives in the sweep, and `scored` whether any problem has a front."""

    variables_column = "variables"

    def __init__(self, name: str, problem: Problem, width: int, scored: bool) -> None:
        self.labels, self.problem, self.width, self.scored = {"problem": name}, problem, width, scored

    def checked(self, variables: np.ndarray) -> np.ndarray:
        """By the problem's own function, outside the search, in batches of one shape."""
        parts = [np.zeros((0, self.problem.num_objectives))]
        for start in range(0, len(variables), _CHECKED_AT_ONCE):
            rows = variables[start : start + _CHECKED_AT_ONCE]
            found = jax.device_get(evaluate(self.problem, np.resize(rows, (_CHECKED_AT_ONCE, rows.shape[1]))))
            parts.append(
                np.where((found.constraints <= 0).all(1)[:, None], found.objectives, np.nan)[: len(rows)]
            )
        return np.concatenate(parts)

    def columns(self, objectives: np.ndarray) -> Table:
        front, nothing = reference_of(self.problem), np.full(len(objectives), np.nan)
        columns = dict.fromkeys(("igd", "hypervolume") if self.scored else (), nothing)
        if front is not None:
            columns["igd"] = igd(objectives, front)
            columns["hypervolume"] = scaled_hypervolume(objectives, True, front.min(0), front.max(0))
        least = [*np.fmin.reduce(objectives, axis=1).T, *[nothing] * self.width]
        return columns | {f"objective_{index + 1}": least[index] for index in range(self.width)}


class Subjects(NamedTuple):
    """All that a sweep runs on."""

    each: Sequence[Subject]
    hashes: dict[str, Any]  # for the manifest
    measures: Sequence[Measure]
    note: str


def subjects_of(given: Mapping[str, Any], levels: Sequence[str] | None) -> Subjects:
    """The `levels` of some systems; or some problems."""
    for name, thing in given.items():
        if not isinstance(thing, System | Problem):
            raise InputError(
                f"{name} must be a System, as `load` gives, or a Problem, not {type(thing).__name__}"
            )
    if all(isinstance(thing, System) for thing in given.values()):
        return _of_systems(given, levels)
    if levels or any(isinstance(thing, System) for thing in given.values()):
        raise InputError("give either systems, with their levels, or problems: their rows have other columns")
    width = max(checked(problem).num_objectives for problem in given.values())
    scored = [reference_of(problem) is not None for problem in given.values()]
    each = [ProblemSubject(name, problem, width, any(scored)) for name, problem in given.items()]
    hashes = {name: {"hash": _digest_of(problem)} for name, problem in given.items()}
    least = [Measure(f"objective_{index + 1}", among="feasible") for index in range(width)]
    measures = [Measure("igd", among="feasible"), Measure("hypervolume")] if all(scored) else least
    return Subjects(each, {"problems": hashes}, [Measure("feasible"), *measures], _PROBLEMS_NOTE)


def reference_of(problem: Problem) -> np.ndarray | None:
    """A problem's reference front, if it has one."""
    front = getattr(problem, "front", None)
    return None if front is None else np.asarray(front, float)


def open_problem(text: str) -> Problem:
    """What `--problem` names: a benchmark, or in `FILE.py:NAME` a problem or a function that returns one."""
    file, colon, name = text.rpartition(":")
    if text.endswith(".py") or (colon and not file.endswith(".py")):
        raise InputError(f"--problem {text}: expected a benchmark such as mw3, or FILE.py:NAME")
    if not colon:
        return benchmark(text)
    path = Path(file).expanduser().resolve(strict=True)
    sys.path.insert(0, str(path.parent))  # as `python FILE.py` would
    try:
        with contextlib.redirect_stdout(sys.stderr):  # standard output is the command's
            names = runpy.run_path(str(path))
            found = names[name]() if callable(names.get(name)) else names.get(name)
    except Exception as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise InputError(f"{file}{f', line {lines[-1]}' if lines else ''}: {cause}") from None
    if not isinstance(found, Problem):
        known = [each for each, thing in names.items() if isinstance(thing, Problem)]
        raise InputError(
            f"{file} has no Problem called {name!r}" + (f": {suggest(name, known)}" if known else "")
        )
    return found


def _of_systems(systems: Mapping[str, System], wanted: Sequence[str] | None) -> Subjects:
    each, hashes = [], {}
    for name, system in systems.items():
        kinds = dict.fromkeys([wanted] if wanted and isinstance(wanted, str) else wanted or kinds_of(system))
        for kind in kinds.keys() - LEVELS:
            raise InputError(f"there is no level {kind!r}: {suggest(kind, LEVELS)}")
        levels = levels_within_design(system)
        each += [LevelSubject(name, levels.get(kind) or LEVELS[kind].build(system)) for kind in kinds]
        hashes[name] = {"hash": digest(system.model_dump_json(exclude_defaults=True)), "levels": list(kinds)}
    measures = [Measure("feasible"), Measure("hypervolume")]
    measures += [Measure(column, among="feasible") for column in ("utilization", "cost")]
    return Subjects(each, {"systems": hashes}, measures, _LEVELS_NOTE)


def _digest_of(problem: Problem) -> str:
    return program_digest(evaluate, problem, np.zeros((1, problem.num_variables), np.float32))
