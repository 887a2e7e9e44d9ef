"""Many runs of the search kernels: a grid over systems, levels, algorithms, parameters and seeds."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_ima.algorithms import ALGORITHMS
from jaxopt_ima.algorithms.base import Algorithm, Front, advance, optimize
from jaxopt_ima.problems.allocation import AllocationProblem, from_level
from jaxopt_ima.spec.checker import evaluate
from jaxopt_ima.spec.level import LEVELS, Level, kinds_of
from jaxopt_ima.spec.system import System
from jaxopt_ima.study.indicators import REFERENCE, hypervolume
from jaxsweep.devices import Devices, intermediate_sizes, replicate, spread, working_bytes
from jaxsweep.errors import InputError, suggest
from jaxsweep.files import StrPath
from jaxsweep.runs import runner
from jaxsweep.runs.folder import Sweep
from jaxsweep.runs.grid import Variant, by_compilation, named, variants
from jaxsweep.runs.job import RUNS, Block, Job, Measure, Tables, common_arguments, digest

# Evaluations in one device's share of a chunk: a few seconds' work, which is all that a kill can cost.
CPU_EVALUATIONS, ACCELERATOR_EVALUATIONS = 2**21, 2**28
LIVE_BYTES = 32  # for each element of a run's largest array
NOTE = (
    "utilization and cost (mean finish time, or communication delay) are each front's least, among the "
    "feasible runs. The hypervolume takes utilization as it is and cost as a share of the worst possible, "
    f"with the reference point ({REFERENCE}, {REFERENCE}); it is 0 for a run with nothing feasible."
)


def sweep(
    key: Array,
    systems: System | Sequence[System] | Mapping[str, System],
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
    """Run each algorithm `seeds` times on each level of each system, on all local devices.

    Seed s draws from `jax.random.fold_in(key, s)` in every setting, so settings compare in pairs. The result
    has `rows`, and the table "fronts": each run's `objectives` and `allocations`, checked on the host.

    Args:
        key: decides every run's draws.
        systems: one, a list, or a dictionary that names them.
        algorithms: a name or an `Algorithm`, a list of them, or a dictionary that names them.
        seeds: runs of each setting.
        vary: values for parameters. Traced ones share one compilation.
        levels: "tasks", "partitions" or both; by default those that a system has.
        snapshots: adds the table "snapshots": the `objectives` of the front at this many `generation`s.
        out: a folder to write, or to resume.
        chunk_size: the most runs in a chunk; by default a few seconds' work that fits in memory.
        progress: show a bar on standard error.
    """
    given = named(systems, lambda _: "system", "system")
    grid = variants(algorithms, vary, ALGORITHMS)
    arguments = common_arguments(key, seeds, grid)
    groups, blocks, hashes = by_compilation(grid), [], {}
    for name, system in given.items():
        own = _levels(name, system, levels)
        text = system.model_dump_json(exclude_defaults=True)
        hashes[name] = {"hash": digest(text), "levels": [level.kind for level in own]}
        for level in own:
            subject = {"system": name, "level": level.kind}
            problem = replicate(from_level(level), tuple(jax.local_devices()))
            blocks += [_block(key, subject, level, problem, group, seeds, snapshots) for group in groups]
    measures = [Measure("feasible"), Measure("hypervolume")]
    measures += [Measure(column, among="feasible") for column in ("utilization", "cost")]
    arguments |= {"systems": hashes, "snapshots": snapshots}
    job = Job("jaxopt-ima", arguments, blocks, ("system", "level"), list(vary or ()), measures, NOTE)
    return runner.run(job, out, chunk_size, progress)


def _levels(name: str, system: System, wanted: Sequence[str] | None) -> list[Level]:
    if not isinstance(system, System):
        raise InputError(f"{name} must be a System, as `load` gives, not {type(system).__name__}")
    kinds = dict.fromkeys([wanted] if wanted and isinstance(wanted, str) else wanted or kinds_of(system))
    for kind in kinds.keys() - LEVELS:
        raise InputError(f"there is no level {kind!r}: {suggest(kind, LEVELS)}")
    return [LEVELS[kind].build(system) for kind in kinds]


def _block(
    key: Array,
    subject: dict[str, str],
    level: Level,
    problem: AllocationProblem,
    group: list[Variant],
    seeds: int,
    snapshots: int,
) -> Block:
    devices = tuple(jax.local_devices())
    algorithm = group[0].method
    varied = {
        name: np.array([variant.values[name] for variant in group])
        for name in group[0].values
        if len({variant.values[name] for variant in group}) > 1
    }

    def chunk_size() -> int:
        largest = max(intermediate_sizes(optimize.trace(key, problem, algorithm).jaxpr))
        evaluations = algorithm.population_size * max(variant.method.generations for variant in group)
        each = (CPU_EVALUATIONS if jax.default_backend() == "cpu" else ACCELERATOR_EVALUATIONS) // evaluations
        return max(min(each, working_bytes(devices[:1]) // (LIVE_BYTES * largest)), 1) * len(devices)

    def start(first: int, last: int, size: int) -> Callable[[], Tables]:
        cell, seed = np.divmod(np.resize(np.arange(first, last), size), seeds)
        values = {name: column[cell] for name, column in varied.items()}
        found = jax.device_get(_runs(key, seed, values, problem, algorithm, snapshots, devices))
        front, history = jax.tree.map(lambda leaf: leaf[: last - first], found)
        return lambda: _tables(level, seed[: last - first], front, history)

    cells = [{**subject, "algorithm": variant.name, **variant.values} for variant in group]
    return Block(cells, len(group) * seeds, len(group) * seeds, chunk_size, start)


@functools.partial(jax.jit, static_argnames=("snapshots", "devices"))
def _runs(
    key: Array,
    seeds: Array,
    values: dict[str, Array],
    problem: AllocationProblem,
    algorithm: Algorithm,
    snapshots: int,
    devices: Devices,
) -> tuple[Front, Any]:
    def one(lane: Any, common: Any) -> tuple[Front, Any]:
        (seed, values), (key, problem, algorithm) = lane, common
        key, algorithm = jax.random.fold_in(key, seed), algorithm.replace(**values)
        if not snapshots:
            return optimize(key, problem, algorithm), None

        def stretch(state: Any, steps: Array) -> Any:
            state = advance(state, problem, algorithm, steps)
            front = algorithm.front(state, problem)
            return state, (front.objectives, front.valid)

        whole, rest = jnp.divmod(algorithm.generations, snapshots)
        parts = jnp.arange(1, snapshots + 1)
        generations = jnp.maximum(whole * parts + rest * parts // snapshots, 1)
        state, fronts = jax.lax.scan(stretch, algorithm.init(key, problem), jnp.diff(generations, prepend=0))
        return algorithm.front(state, problem), (generations, *fronts)

    return spread(jax.vmap(one, (0, None)), devices)((seeds, values), (key, problem, algorithm))


def _tables(level: Level, seeds: np.ndarray, front: Any, history: Any) -> Tables:
    """Check each allocation in exact arithmetic, and keep the objectives found there."""

    @functools.cache
    def judged(allocation: tuple[int, ...]) -> tuple[float, float]:
        evaluation = evaluate(level, allocation)
        return evaluation.objectives if evaluation.feasible else (np.nan, np.nan)

    objectives = np.full(front.objectives.shape, np.nan)
    checked = [judged(tuple(row)) for row in front.allocations[front.valid].tolist()]
    objectives[front.valid] = np.reshape(checked, (-1, 2))
    valid, least = ~np.isnan(objectives[..., 0]), np.fmin.reduce(objectives, axis=1)
    run, row = np.nonzero(valid)
    row = row[np.lexsort((objectives[run, row, 0], run))]
    fronts = {"run": run, "objectives": objectives[run, row], "allocations": front.allocations[run, row]}
    rows = {
        "seed": seeds,
        "feasible": valid.any(1),
        "points": valid.sum(1),
        "utilization": least[:, 0],
        "cost": least[:, 1],
        "hypervolume": hypervolume(objectives, valid, (0, 0), (1, _worst_cost(level))),
        "evaluations": front.evaluations.astype(np.int64),
    }
    tables: Tables = {RUNS: rows, "fronts": fronts}
    if history is not None:
        generations, seen, valid = history
        run, snapshot, _ = np.nonzero(valid)
        tables["snapshots"] = {
            "run": run,
            "generation": generations[run, snapshot],
            "objectives": seen[valid],
        }
    return tables


def _worst_cost(level: Level) -> float:
    """No feasible allocation passes the mean deadline, or the sum of all delays."""
    total = sum(level.timing.deadlines) if level.timing else sum(delay for *_, delay in level.delays)
    return float(total * level.cost_unit) or 1.0
