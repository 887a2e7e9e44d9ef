"""The moments at which a task's worst busy window may start, and the work that then competes with it.

A busy window is a span in which work of the task's priority or above is always pending (Lehoczky). Moving
its start later within a window, or earlier between two, never helps the task. So the worst one starts as a
window closes, or as a task of known phase is released, as in Tindell's analysis of offsets. Tasks with
`release: any` are all released right then, each as late after its arrival as its jitter allows.
"""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from jaxopt_ima.spec.supply import Supply

MAX_STARTS = 5_000  # that are tried for one task; past this, tasks count as if released at any time
_VECTOR_STREAMS = 48  # from here on NumPy sums them faster than Python
_INT64_SAFE = 2**58
_SCALE = 1 << 256  # loads in fixed point: as fractions they grow with the periods' least common multiple


class TaskTiming(NamedTuple):
    """A task, in the integers of its partition's supply."""

    wcet: int  # C
    period: int  # T; 0 for a task that runs once
    deadline: int  # D, from the arrival
    rank: int = 0  # the smallest runs first, and equal ones delay each other
    jitter: int = 0  # J
    blocking: int = 0  # B
    offset: int | None = None  # of its arrival from the opening of a window; None if it may come at any time


class Demand:
    """The request-bound function Σ ⌈(t − phase)/T⌉·C of streams of jobs, from the start of a busy window."""

    def __init__(self) -> None:
        self.periodic: dict[tuple[int, int], int] = collections.defaultdict(int)  # C by T and phase
        self.single: dict[int, int] = collections.defaultdict(int)  # C by phase
        self.load = 0  # Σ C/T times _SCALE, each term rounded down
        self.terms = self.extent = 0  # how many those are; a bound on every number and on the sum of all C
        self.blocking = 0  # the longest of any of the tasks
        self._array = np.zeros((3, 0), np.int64)

    def add(self, wcet: int, period: int, phase: int) -> None:
        if not period:
            self.single[phase] += wcet
            return
        self.periodic[period, phase] += wcet
        self.load += wcet * _SCALE // period
        self.terms += 1
        self.extent += wcet + period + abs(phase)
        if self._array.size and self.extent < _INT64_SAFE and self._array.shape[1] < 2 * len(self.periodic):
            self._array = np.append(self._array, [[wcet], [period], [phase]], axis=1)
        elif self._array.size:
            self._array = self._array[:, :0]

    def __call__(self, time: int) -> int:
        work = sum([wcet for phase, wcet in self.single.items() if phase < time]) if self.single else 0
        if (array := self._vectors(time)) is not None:
            return work - int((array[2] - time) // array[1] @ array[0])
        return work - sum(
            [(phase - time) // period * wcet for (period, phase), wcet in self.periodic.items()]
        )

    def next_release(self, time: int, limit: int) -> int:
        """The first release at or after `time`, or `limit` if that is earlier."""
        if (array := self._vectors(time)) is not None:
            waits = [int(((array[2] - time) % array[1]).min())]
        else:
            waits = [(phase - time) % period for period, phase in self.periodic]
        return time + min([limit - time, *waits, *(phase - time for phase in self.single if phase >= time)])

    def exact_load(self) -> Fraction:
        return sum((Fraction(wcet, period) for (period, _), wcet in self.periodic.items()), Fraction(0))

    def spare(self, supply: Supply, scale: Fraction | int = 1) -> int:
        """The sign of the supply's rate minus `scale` times the load."""
        rate = supply.total * _SCALE * scale.denominator // (supply.cycle * scale.numerator)
        if abs(difference := rate - self.load) <= self.terms + 1:
            difference = (Fraction(supply.total, supply.cycle) - scale * self.exact_load()).numerator
        return (difference > 0) - (difference < 0)

    def earliest(self, supply: Supply, work: int, own: TaskTiming) -> int:
        """A time before which no supply covers `work` beside the others' load, if no phase is above 0."""
        others = self.load - (own.period and own.wcet * _SCALE // own.period)
        burst = supply.total * (len(supply.closings) > 1)
        return max((work - burst) * _SCALE // (supply.total * _SCALE // supply.cycle + 1 - others), 1)

    def _vectors(self, time: int) -> np.ndarray | None:
        if len(self.periodic) < _VECTOR_STREAMS or self.load > _SCALE or time + self.extent >= _INT64_SAFE:
            return None
        if not self._array.size:
            self._array = np.array([(wcet, *stream) for stream, wcet in self.periodic.items()], np.int64).T
        return self._array


class BusyWindow(NamedTuple):
    """One case to analyse for a task. Times count from `start`."""

    start: int  # on the supply's clock
    demand: Demand  # of the task and of all that may run before it
    phases: Sequence[int]  # the arrivals of the task's first jobs, in order
    repeat: int  # after which those repeat; 0 for a task that runs once
    critical: bool  # no phase of `demand` is above 0

    def arrival(self, job: int) -> int:
        rounds, index = divmod(job, len(self.phases))
        return self.phases[index] + rounds * self.repeat

    def interference(self, task: TaskTiming, time: int) -> int:
        """The other tasks' work that is released before `time`."""
        if not self.repeat:
            return self.demand(time) - task.wcet * (self.phases[0] < time)
        return self.demand(time) + task.wcet * sum([(phase - time) // self.repeat for phase in self.phases])


Pattern = tuple[int, int | None, int]  # period, offset and jitter: tasks that share these are one stream


def busy_windows(
    tasks: Sequence[TaskTiming], supply: Supply, scale: Fraction | int = 1
) -> Iterator[tuple[TaskTiming, Demand, Iterable[BusyWindow]]]:
    """Each of a partition's `tasks`, which come by rank, with the demand of its level and its cases.

    That demand is as if all came at any time. Use both before taking the next task. The cases hold for
    execution times that are up to `scale` times as long.
    """
    patterns: dict[Pattern, int] = collections.defaultdict(int)
    unphased, phased = Demand(), False
    # Against strict periods, windows that open unevenly are as much more jitter.
    drifts = [time - index * supply.period for index, time in enumerate(supply.openings)]
    drift = max(drifts) - min(drifts)
    for _, same_rank in itertools.groupby(tasks, lambda task: task.rank):
        peers = [_without_misfit(task, supply) for task in same_rank]
        phases = [-task.jitter - drift * (task.offset is not None and task.period > 0) for task in peers]
        for task, phase in zip(peers, phases):
            patterns[task.period, task.offset, task.jitter] += task.wcet
            unphased.add(task.wcet, task.period, phase)
            unphased.blocking = max(unphased.blocking, task.blocking)
            phased |= task.offset is not None
        starts = _starts(patterns, supply, unphased, scale) if phased else None
        cases = [(start, once, _demand(patterns, supply, start, once)) for start, once in starts or ()]
        for task, phase in zip(peers, phases):
            if starts is None:
                own = [BusyWindow(start, unphased, [phase], task.period, True) for start in supply.closings]
                yield task, unphased, own
            else:
                pattern = task.period, task.offset, task.jitter
                streams = (
                    (start, demand, _stream(pattern, supply, start, once)) for start, once, demand in cases
                )
                yield (
                    task,
                    unphased,
                    [BusyWindow(s, d, *stream, False) for s, d, stream in streams if stream[0]],
                )


def _without_misfit(task: TaskTiming, supply: Supply) -> TaskTiming:
    """A period that is no multiple of the partition's breaks a rule of its own, and leaves no known phase."""
    misfit = task.offset is not None and task.period and not supply.arrivals(task.period)
    return task._replace(offset=None) if misfit else task


def _stream(pattern: Pattern, supply: Supply, start: int, once: int | None) -> tuple[list[int], int]:
    """The arrivals of the first jobs that can be released from `start` on, and when they repeat."""
    period, offset, jitter = pattern
    if offset is None:
        return [-jitter], period
    if not period:
        return [once + offset - start] if once is not None and once + offset + jitter >= start else [], 0
    openings, repeat = supply.arrivals(period) or ((), 0)
    return sorted((opening + offset + jitter - start) % repeat - jitter for opening in openings), repeat


def _demand(patterns: Mapping[Pattern, int], supply: Supply, start: int, once: int | None) -> Demand:
    demand = Demand()
    for pattern, wcet in patterns.items():
        phases, repeat = _stream(pattern, supply, start, once)
        for phase in phases:
            demand.add(wcet, repeat, phase)
    return demand


def _starts(
    patterns: Mapping[Pattern, int], supply: Supply, unphased: Demand, scale: Fraction | int
) -> list[tuple[int, int | None]] | None:
    """Each start, with the opening at which the tasks that run once arrive; None if there are too many."""
    streams: list[tuple[Sequence[int], int, int]] = []  # moments, when they repeat, and a shift
    delays = set()
    for period, offset, jitter in patterns:
        if offset is not None and period:
            streams.append((*(supply.arrivals(period) or ((), 1)), offset + jitter))
        elif offset is not None:
            delays.add(offset + jitter)
    if any(offset is None for _, offset, _ in patterns):
        streams.append((supply.closings, supply.cycle, 0))
    hyperperiod = math.lcm(supply.cycle, *(repeat for _, repeat, _ in streams))
    count = sum(len(moments) * (hyperperiod // repeat) for moments, repeat, _ in streams)
    if count > MAX_STARTS:
        return None
    moments = sorted(
        {
            (moment + shift + time) % hyperperiod
            for own, repeat, shift in streams
            for moment in own
            for time in range(0, hyperperiod, repeat)
        }
    )
    starts: list[tuple[int, int | None]] = [(moment, None) for moment in moments]
    if not delays:
        return starts
    # Tasks that run once may arrive in any period, and in a busy window that began long before.
    reach = _longest_busy_window(unphased, supply, scale, hyperperiod) if moments else 0
    periods = hyperperiod // supply.period
    if periods * (len(delays) + len(moments) * (reach + max(delays)) // hyperperiod) > MAX_STARTS:
        return None
    for once in map(supply.opening, range(periods)):
        first, last = once - reach, once + max(delays)
        rounds = range(first // hyperperiod * hyperperiod, last + 1, hyperperiod) if moments else ()
        near = {time + moment for time in rounds for moment in moments if first <= time + moment <= last}
        starts += [(start, once) for start in sorted(near | {once + delay for delay in delays})]
    return starts


def _longest_busy_window(demand: Demand, supply: Supply, scale: Fraction | int, hyperperiod: int) -> int:
    """How far back a start can matter. One that lies a hyperperiod of all tasks later is never better."""
    longest = math.lcm(hyperperiod, *(period for period, _ in demand.periodic))
    time = 1
    for _ in range(MAX_STARTS if supply.total else 0):
        work = math.ceil(demand(time) * scale) + demand.blocking
        needed = max(supply.time_for(start, work) for start in supply.closings)
        if needed <= time or needed >= longest:
            return min(needed, longest)
        time = needed
    return longest
