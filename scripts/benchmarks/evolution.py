"""The paper's algorithms beside pygmo's and pymoo's NSGA-II, and how their time grows."""

import functools
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jaxopt_ima as ima
from jaxopt_ima.algorithms import ALGORITHMS
from jaxopt_ima.problems.allocation import from_level
from jaxopt_ima.spec.level import LEVELS
from jaxopt_ima.study.indicators import gap
from scripts import SHARED
from scripts.benchmarks.harness import Row, command, timed
from scripts.benchmarks.scheduling_peers import pygmo_nsga2, pymoo_nsga2
from scripts.fronts import known_fronts

many = jax.jit(jax.vmap(ima.optimize, (0, None, None)))


def case_paper_tasks() -> Iterator[Row]:
    peers = {"pygmo NSGA-II": pygmo_nsga2, "pymoo NSGA-II": pymoo_nsga2}
    yield from _side_by_side("paper", "tasks", 30, ["msq-mode", "nsga2", "cmoead", "ccmo", "pps"], peers)


def case_paper_partitions() -> Iterator[Row]:
    yield from _side_by_side("paper", "partitions", 30, ["msq-mode", "nsga2"], {"pygmo NSGA-II": pygmo_nsga2})


def case_large_tasks() -> Iterator[Row]:
    yield from _side_by_side("large", "tasks", 10, ["msq-mode", "nsga2"], {"pygmo NSGA-II": pygmo_nsga2})


def case_categorical() -> Iterator[Row]:
    for name, runs in (("paper", 30), ("large", 10)):
        yield from _side_by_side(name, "tasks", runs, ["msq-mode"], {}, coding="categorical")


def case_growth() -> Iterator[Row]:
    """Each step is ten times the runs or the population of an earlier row."""
    problem = ima.task_problem(ima.example())
    sizes = {
        "msq-mode": [(30, 100), (300, 100), (1, 1_000), (1, 10_000), (1, 100_000)],
        "nsga2": [(1, 1_000), (1, 10_000)],
    }
    for name, shapes in sizes.items():
        for runs, size in shapes:
            keys = jax.random.split(jax.random.key(0), runs)
            algorithm = ALGORITHMS.build(name, {"population_size": size})
            first, warm, fronts = timed(functools.partial(many, keys, problem, algorithm))
            pace = f"{warm / np.sum(fronts.evaluations) * 1e9:.0f} ns an evaluation"
            yield Row(f"paper tasks, {runs} × population {size:,}, {name}", name, first, warm, pace)


def case_compare_command() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
        first, warm, printed = timed(lambda: command("jaxopt_ima", "compare", "--json"), repeats=1)
    levels = [json.loads(printed)[kind]["algorithms"] for kind in LEVELS]
    feasible = sum(row["feasible"] for rows in levels for row in rows)
    yield Row("jaxopt-ima compare: 480 runs", "ours", first, warm, f"{feasible} feasible")


def _side_by_side(
    name: str, kind: str, runs: int, ours: list[str], peers: dict[str, Callable[..., Any]], **parameters: Any
) -> Iterator[Row]:
    """Population 100 and 150 generations for all."""
    level = LEVELS[kind].build(ima.load(SHARED / "ima" / f"{name}.json"))
    reference = known_fronts(name)[kind]
    work = f"{name} {kind}, {runs} runs of 15,000 evaluations"
    keys, problem = jax.random.split(jax.random.key(0), runs), from_level(level)
    for algorithm in ours:
        first, warm, fronts = timed(
            functools.partial(many, keys, problem, ALGORITHMS.build(algorithm, parameters))
        )
        yield Row(work, algorithm, first, warm, _quality(gap(fronts.objectives, fronts.valid, reference)))
    for peer, run in peers.items():
        loading = timed(functools.partial(run, level, 0, generations=2), repeats=0)[0]
        start = time.perf_counter()
        records = [run(level, seed) for seed in range(runs)]
        warm = time.perf_counter() - start
        gaps = np.array([gap(record.front(), True, reference) for record in records])
        yield Row(work, peer, loading + warm, warm, _quality(gaps), peer=True)


def _quality(gaps: np.ndarray) -> str:
    feasible = gaps[np.isfinite(gaps)]
    return f"{len(feasible)} feasible" + (f", mean gap {abs(feasible.mean()):.1%}" if len(feasible) else "")
