"""The cheap deadline test of `spec.demand_table`, in the kernels' int32."""

from typing import TYPE_CHECKING, Any

import numpy as np
from jax import Array

from jaxopt_ima.spec.demand_table import demand_table
from jaxsweep.errors import InputError
from jaxsweep.pytree import PyTree, static

if TYPE_CHECKING:
    from jaxopt_ima.spec.level import Level


class DemandTest(PyTree):
    """Tasks are in kernel order. No demand at any point overflows."""

    wcet: Array  # (tasks,) C
    period_class: Array  # (tasks,) tasks of one period and jitter share a class
    releases: Array  # (classes, points, tasks) the jobs of a task of the class, until the task's point
    supply: Array  # (points, tasks, partitions) what the partition is sure of by then, less the blocking
    first_peer: Array | None  # (tasks,) the first task of the same priority; None if no two share one
    headroom: bool = static()  # whether the second objective is 1 / headroom, and not Eq. 6


def demand_test(level: "Level", largest: int) -> tuple[Any, int]:
    """The tables, in NumPy, with no demand much above `largest`, and their unit of time in the timing's."""
    timing = level.timing
    assert timing is not None
    table = demand_table([timing.tasks[task] for task in timing.order])
    most_releases = np.maximum(table.releases.max(axis=(1, 2)), 1)[table.period_class].astype(object)
    if most_releases.sum() > largest // 2:
        raise InputError(f"the periods are too far apart: over {largest // 2:,} releases in one deadline")
    step = max(-(-(most_releases * table.wcet).sum() // largest), 1)
    # A ratio of demand to supply needs the supply in full; a verdict would do with a capped one.
    step = max(step, int(table.times.max()) // (2**31 - 1) + 1) if level.periodic else step
    columns = {
        supply: np.clip(table.available(supply) // step, 0, 2**31 - 1).astype(np.int32)
        for supply in set(timing.supplies)
    }
    supply = np.stack([columns[supply] for supply in timing.supplies], axis=-1)
    tied = (table.first_peer != np.arange(len(table.wcet))).any()
    tables: Any = [
        values.astype(np.int32) for values in (-(-table.wcet // step), table.period_class, table.releases)
    ]
    first_peer: Any = table.first_peer if tied else None
    return DemandTest(tables[0], tables[1], tables[2], supply, first_peer, level.periodic), step  # type: ignore[arg-type]
