"""The kernels' deadline test for periodic tasks, as tables.

A task meets its deadline exactly if, at some time t up to it, its partition's sure supply covers its own time
plus ⌈t/Tⱼ⌉·Cⱼ for each task j above it. Only the deadline and multiples of those periods need trying. The
tables hold up to `POINTS` such times and `CLASSES` periods; beyond that the test is sufficient, not exact.
"""

from typing import Any

import numpy as np
from jax import Array

from jaxopt_ima.spec.level import Timing
from jaxsweep.errors import InputError
from jaxsweep.pytree import PyTree

POINTS = 8
CLASSES = 32


class DemandTest(PyTree):
    """Tasks are in kernel order. No demand at any point overflows."""

    wcet: Array  # (tasks,) C
    period_class: Array  # (tasks,) tasks of one period share a class
    releases: Array  # (classes, points, tasks) ⌈t/T⌉ of the class at the task's point t
    supply: Array  # (points, tasks, partitions) what the partition is sure of by then


def demand_test(timing: Timing, largest: int) -> tuple[Any, int]:
    """The tables, in NumPy, with no demand much above `largest`, and the ticks in their unit of time."""
    wcet, periods, deadlines = (
        np.array(values, object)[list(timing.order)]
        for values in (timing.wcet, timing.periods, timing.deadlines)
    )
    distinct = np.unique(periods)
    # A task counts as released with the next shorter period that has a class.
    classes = distinct[:: -(-len(distinct) // CLASSES)]
    period_class = np.searchsorted(classes, periods, side="right") - 1
    first_task = [int(np.argmax(period_class == index)) for index in range(len(classes))]
    rows = [
        _points(deadline, [period for period, first in zip(classes, first_task) if first < task])
        for task, deadline in enumerate(deadlines)
    ]
    count = max(map(len, rows))
    points = np.array([row + row[:1] * (count - len(row)) for row in rows], object).T
    releases = -(-points[None] // classes[:, None, None])

    most_releases = np.maximum(releases.max(axis=(1, 2)), 1)[period_class]
    if most_releases.sum() > largest // 2:
        raise InputError(f"the periods are too far apart: over {largest // 2:,} releases in one deadline")
    step = max(-(-(most_releases * wcet).sum() // largest), 1)
    times, where = np.unique(points, return_inverse=True)
    sure = np.stack([supply.least(times) for supply in timing.supplies], axis=1)
    supply = np.minimum(sure // step, 2**31 - 1).astype(np.int32)[where.reshape(points.shape)]
    tables: Any = (-(-wcet // step), period_class, releases, supply)
    return DemandTest(*(table.astype(np.int32) for table in tables)), step


def _points(deadline: int, periods: list[int]) -> list[int]:
    """The deadline, then the last multiple of each period, longest first, then the last but one..."""
    multiples = ((deadline // period - back) * period for back in range(POINTS) for period in periods[::-1])
    return list(dict.fromkeys([deadline, *(time for time in multiples if time > 0)]))[:POINTS]
