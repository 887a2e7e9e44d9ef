"""From unsized tasks to a whole design: the fullest node's load, beside CP-SAT's in the same time."""

import math
import time
from collections.abc import Iterator
from typing import Any

import jaxopt_ima as ima
from scripts import SHARED
from scripts.benchmarks.harness import Row, timed

SIZES = [(30, 6, 2), (60, 10, 3), (100, 16, 4), (150, 20, 5), (200, 24, 6)]  # tasks, partitions and nodes
FIRST_SEED = 1900


def case_unsized() -> Iterator[Row]:
    """The peers get the time of our first call, compiling included. CP-SAT's start, sizing first, is free."""
    from scripts.benchmarks.design_peers import cp_sat, sizing_first

    for seed, size in enumerate(SIZES, FIRST_SEED):
        system = ima.generate(seed, *size, rules=True, unsized=True)
        raw = sum(task.wcet / task.due for task in system.tasks) / len(system.nodes)
        work = "{} tasks, {} unsized partitions, {} nodes".format(*size) + f"; raw load {raw:.2%}"
        first, _, solution = timed(lambda system=system: ima.solve(0, system), 0)
        yield Row(work, "`solve`", first, first, _load(system, ima.allocation_of(solution)))
        began = time.perf_counter()
        start = sizing_first(system, first)
        middle = time.perf_counter()
        best = cp_sat(system, first, start)
        yield Row(work, "CP-SAT", math.nan, time.perf_counter() - middle, _load(system, best), peer=True)
        yield Row(work, "sizing first", math.nan, middle - began, _load(system, start), peer=True)


def case_avionics_platform() -> Iterator[Row]:
    system = ima.load(SHARED / "ima" / "real" / "gap.yaml")
    first, _, solution = timed(lambda: ima.solve(0, system), 0)
    yield Row(
        "The Generic Avionics Platform", "`solve`", first, first, _load(system, ima.allocation_of(solution))
    )


def _load(system: ima.System, allocation: Any) -> str:
    if not allocation:
        return "no allocation"
    design = ima.check(system, allocation)
    load = f"fullest node {float(max(design.loads.values())):.2%}"
    return load if design else f"{load}, but breaks: {design.violations[0].rule}"
