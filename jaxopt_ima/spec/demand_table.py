"""The cheap deadline test, as tables: the one place that derives it from the timing analysis.

It is Lehoczky, Sha and Ding's test at scheduling points. A task is in time if, at some time t up to its
deadline, its partition's supply less its blocking covers its own time plus ⌈(t + Jⱼ)/Tⱼ⌉·Cⱼ for each other
task j of its priority or above. The least ratio of the two sides is 1 / its headroom.

The test is sufficient on windows that open evenly. It is exact where tasks may be released at any time, no
deadline passes its period, and the tables have room for every point and period. This module is free of JAX.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxopt_ima.spec.response import TaskTiming
from jaxopt_ima.spec.supply import Supply

POINTS = 8  # more seldom accept more, and each costs a kernel as much as the first
CLASSES = 32
ANY_TIME = -1

Stream = tuple[int, int]  # a period, 0 for one job, and a jitter
Point = tuple[int, int, int]  # its time; where it starts; and jobs that each stream may carry in


class DemandTable(NamedTuple):
    """Tasks by falling priority, in the integers of their timing; of type object where int64 won't do."""

    wcet: np.ndarray  # (tasks,) C
    blocking: np.ndarray  # (tasks,)
    first_peer: np.ndarray  # (tasks,) the first task of the same priority: it and all later ones are delayed
    period_class: np.ndarray  # (tasks,) tasks of one period and jitter share a class
    times: np.ndarray  # (points, tasks) t
    starts: np.ndarray  # (points, tasks) where t begins: this long after a window opens, or at ANY_TIME
    releases: np.ndarray  # (classes, points, tasks) jobs of a task of the class that compete until then
    exact: bool

    def available(self, supply: Supply, tasks: Any = slice(None)) -> np.ndarray:
        """(points, tasks) what `supply` is sure to leave these tasks and those above them, by each point."""
        times, starts = self.times[:, tasks], self.starts[:, tasks]
        given = np.array(supply.least(times))
        for cell in zip(*np.nonzero(starts != ANY_TIME)):
            start, time = int(starts[cell]), int(times[cell])
            given[cell] = min(supply.given(opening + start, time) for opening in supply.openings) // 1
        return given - self.blocking[tasks]


def demand_table(tasks: Sequence[TaskTiming], points: int = POINTS, classes: int = CLASSES) -> DemandTable:
    """The tables of `tasks`, which come by rank, with at most so many `points` and `classes`."""
    streams, period_class = _classes(tasks, classes)
    ranks = np.array([task.rank for task in tasks])
    first_peer, after_peers = (np.searchsorted(ranks, ranks, side) for side in ("left", "right"))
    # The classes in the order of their first tasks: those that delay a task are the first few.
    first_task = np.unique(period_class, return_index=True)[1]
    by_first_task = [streams[index] for index in np.argsort(first_task)]
    counts = np.searchsorted(np.sort(first_task), after_peers)
    unaligned = [index for index, task in enumerate(tasks) if task.offset != 0 or task.jitter]

    @functools.cache
    def times(due: int, count: int, carried: bool) -> list[int]:
        above = [(period, 0 if carried else jitter) for period, jitter in by_first_task[:count] if period]
        return _scheduling_points(due, sorted(above, reverse=True), points + 1)

    def points_of(task: TaskTiming, count: int, aligned: bool) -> list[Point]:
        due = max(min(task.deadline, task.period or task.deadline) - task.jitter, 0)
        anywhere = [(time, ANY_TIME, 0) for time in times(due, count, False)]
        if task.offset is None:
            return anywhere
        if aligned:  # every busy window then starts as a window opens
            return [(time, 0, 0) for time, *_ in anywhere]
        # From the task's own release. Each task above it is in time, so at most one earlier job is left.
        phased = [(time, task.offset + task.jitter, 1) for time in times(due, count, True)]
        return [point for pair in itertools.zip_longest(phased, anywhere) for point in pair if point]

    aligned = after_peers <= min(unaligned, default=len(tasks))
    rows = list(map(points_of, tasks, counts.tolist(), aligned.tolist()))
    longest = max(map(len, rows))
    width = min(longest, points)
    # Releases are at most the longest time, so this bounds every demand.
    extent = max(
        task.deadline + task.period + task.jitter + task.blocking + (task.offset or 0) for task in tasks
    )
    shortest = min((period for period, _ in streams if period), default=extent)
    largest = max(2 * extent, (2 * extent // shortest + 2) * sum(task.wcet for task in tasks))
    kind = np.int64 if largest < 2**62 else object
    time, starts, carried = np.array([(row + row[:1] * width)[:width] for row in rows], kind).T
    releases = [
        carried - (-(time + jitter * (1 - carried)) // period) if period else np.ones_like(time)
        for period, jitter in streams
    ]
    exact = longest <= points and len(streams) == len({(task.period, task.jitter) for task in tasks})
    exact &= all(task.offset is None and task.deadline <= (task.period or task.deadline) for task in tasks)
    wcet, blocking = np.array([(task.wcet, task.blocking) for task in tasks], kind).T
    return DemandTable(wcet, blocking, first_peer, period_class, time, starts, np.stack(releases), exact)


def _classes(tasks: Sequence[TaskTiming], most: int) -> tuple[list[Stream], np.ndarray]:
    """At most `most` streams, and each task's. Neighbours merge: shortest period, longest jitter."""
    own = [(task.period, task.jitter) for task in tasks]
    once, periodic = sorted({s for s in own if not s[0]}), sorted({s for s in own if s[0]})
    length = max(-(-len(periodic) // (most - bool(once))), 1)
    groups = [once] * bool(once) + [
        periodic[start : start + length] for start in range(0, len(periodic), length)
    ]
    index = {stream: number for number, group in enumerate(groups) for stream in group}
    streams = [(group[0][0], max(jitter for _, jitter in group)) for group in groups]
    return streams, np.array([index[stream] for stream in own])


def _scheduling_points(due: int, streams: Sequence[Stream], most: int) -> list[int]:
    """The deadline, then the last release of each stream, longest period first, then the last but one..."""
    found = {due: None}
    for back in itertools.count():
        releases = [((due + jitter) // period - back) * period - jitter for period, jitter in streams]
        found |= dict.fromkeys(time for time in releases if time > 0)
        if len(found) >= most or max(releases, default=0) <= 0:
            break
    return list(found)[:most]
