"""Many runs of the search kernels: a grid over systems or problems, algorithms, parameters and seeds."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxopt_ima.algorithms import ALGORITHMS
from jaxopt_ima.algorithms.base import Algorithm, Front, history, optimize, snapshot_generations
from jaxopt_ima.problems.base import Problem
from jaxopt_ima.spec.system import System
from jaxopt_ima.study.subjects import Subject, Subjects, subjects_of
from jaxsweep.devices import Devices, device_plan, even_size, fitting_size, out_of_memory, replicate, spread
from jaxsweep.files import StrPath
from jaxsweep.runs import runner
from jaxsweep.runs.folder import Sweep
from jaxsweep.runs.grid import Variant, by_compilation, named, variants
from jaxsweep.runs.job import RUNS, Block, Job, Tables, common_arguments

# Evaluations in one device's share of a chunk: a few seconds' work, which is all that a kill can cost.
CPU_EVALUATIONS, ACCELERATOR_EVALUATIONS = 2**21, 2**28


def sweep(
    key: Array,
    systems: System | Problem | Sequence[System | Problem] | Mapping[str, System | Problem],
    algorithms: Any,
    *,
    seeds: int = 30,
    vary: Mapping[str, Iterable[Any]] | None = None,
    levels: Sequence[str] | None = None,
    snapshots: int = 0,
    out: StrPath | None = None,
    chunk_size: int | None = None,
    progress: bool = False,
) -> Sweep:
    """Run each algorithm `seeds` times on each level of each system, or on each problem, on all local
    devices.

    Seed s draws from `jax.random.fold_in(key, s)` in every setting, so settings compare in pairs. The result
    has `rows`, and the table "fronts": each run's `objectives` and `allocations`, checked on the host.
    A problem's fronts have `variables` instead, and are scored again outside the search.

    Args:
        key: decides every run's draws.
        systems: one, a list, or a dictionary that names them; or problems likewise.
        algorithms: a name or an `Algorithm`, a list of them, or a dictionary that names them.
        seeds: runs of each setting.
        vary: values for parameters. Traced ones share one compilation.
        levels: "tasks", "partitions" or both; by default those that a system has.
        snapshots: adds the table "snapshots": the `objectives` of the front at this many `generation`s.
        out: a folder to write, or to resume.
        chunk_size: the most runs in a chunk; by default a few seconds' work that fits in memory.
        progress: show a bar on standard error.
    """
    given = named(systems, lambda each: "problem" if isinstance(each, Problem) else "system", "system")
    grid = variants(algorithms, vary, ALGORITHMS)
    job = job_of(key, subjects_of(given, levels), grid, seeds, snapshots)
    return runner.run(job, out, chunk_size, progress)


def job_of(key: Array, subjects: Subjects, grid: Sequence[Variant], seeds: int, snapshots: int) -> Job:
    """The runs of `sweep`, for the runner."""
    arguments, groups = common_arguments(key, seeds, grid), by_compilation(grid)
    blocks = [_block(key, subject, group, seeds, snapshots) for subject in subjects.each for group in groups]
    arguments |= {**subjects.hashes, "snapshots": snapshots}
    labels = list(subjects.each[0].labels)
    return Job(
        "jaxopt-ima", arguments, blocks, labels, list(grid[0].values), subjects.measures, subjects.note
    )


def _block(key: Array, subject: Subject, group: list[Variant], seeds: int, snapshots: int) -> Block:
    devices = tuple(jax.local_devices())
    algorithm, problem = group[0].method, replicate(subject.problem, devices)
    varied = {
        name: np.array([variant.values[name] for variant in group])
        for name in group[0].values
        if len({variant.values[name] for variant in group}) > 1
    }

    def arguments(runs: np.ndarray) -> tuple[Any, ...]:
        cell, seed = np.divmod(runs, seeds)
        values = {name: column[cell] for name, column in varied.items()}
        return key, seed, values, problem, algorithm, snapshots, devices

    def chunk_size() -> int:
        evaluations = algorithm.population_size * max(variant.method.generations for variant in group)
        most = (
            ACCELERATOR_EVALUATIONS if device_plan(devices).accelerator else CPU_EVALUATIONS
        ) // evaluations
        size = even_size(len(group) * seeds, max(most, 1) * len(devices))
        return fitting_size(lambda size: _runs.lower(*arguments(np.arange(size))), size, devices)

    def computed(runs: np.ndarray) -> Any:
        """One call and one transfer; or two of half the size, if the device's memory is short."""
        try:
            return jax.device_get(_runs(*arguments(runs)))
        except jax.errors.JaxRuntimeError as error:
            if not out_of_memory(error) or len(runs) == 1:
                raise
        return jax.tree.map(lambda *parts: np.concatenate(parts), *map(computed, np.array_split(runs, 2)))

    def start(first: int, last: int, size: int) -> Callable[[], Tables]:
        runs = np.arange(first, last)
        front, seen = jax.tree.map(lambda leaf: leaf[: len(runs)], computed(np.resize(runs, size)))
        return lambda: _tables(subject, runs % seeds, front, seen)

    cells = [{**subject.labels, "algorithm": variant.name, **variant.values} for variant in group]
    return Block(cells, len(group) * seeds, len(group) * seeds, chunk_size, start)


@functools.partial(jax.jit, static_argnames=("snapshots", "devices"))
def _runs(
    key: Array,
    seeds: Array,
    values: dict[str, Array],
    problem: Problem,
    algorithm: Algorithm,
    snapshots: int,
    devices: Devices,
) -> tuple[Front, Any]:
    def one(lane: Any, common: Any) -> tuple[Front, Any]:
        (seed, values), (key, problem, algorithm) = lane, common
        key, algorithm = jax.random.fold_in(key, seed), algorithm.replace(**values)
        if not snapshots:
            return optimize(key, problem, algorithm), None
        fronts = history(key, problem, algorithm, snapshots=snapshots)
        generations = snapshot_generations(algorithm.generations, snapshots)
        return jax.tree.map(lambda leaf: leaf[-1], fronts), (generations, fronts.objectives, fronts.valid)

    return spread(jax.vmap(one, (0, None)), devices)((seeds, values), (key, problem, algorithm))


def _tables(subject: Subject, seeds: np.ndarray, front: Any, snapshots: Any) -> Tables:
    """Check each point of each front again, and keep the objectives found there."""
    objectives = np.full(front.objectives.shape, np.nan)
    objectives[front.valid] = subject.checked(front.variables[front.valid])
    valid = ~np.isnan(objectives[..., 0])
    run, row = np.nonzero(valid)
    row = row[np.lexsort((objectives[run, row, 0], run))]
    fronts = {
        "run": run,
        "objectives": objectives[run, row],
        subject.variables_column: front.variables[run, row],
    }
    rows = {
        "seed": seeds,
        "feasible": valid.any(1),
        "points": valid.sum(1),
        **subject.columns(objectives),
        "evaluations": front.evaluations.astype(np.int64),
    }
    tables: Tables = {RUNS: rows, "fronts": fronts}
    if snapshots is not None:
        generations, seen, valid = snapshots
        run, snapshot, _ = np.nonzero(valid)
        tables["snapshots"] = {
            "run": run,
            "generation": generations[run, snapshot],
            "objectives": seen[valid],
        }
    return tables
