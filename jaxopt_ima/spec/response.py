"""Response times and headroom of one partition's tasks, under preemptive fixed priorities on its windows.

Job q of a busy window finishes at the least w with supply(w) ≥ B + (q + 1)·C + Σ ⌈(w + Jⱼ)/Tⱼ⌉·Cⱼ, over the
other tasks of its priority or above (Joseph and Pandya; Tindell, Burns and Wellings). The results are exact.
Where a limit on effort below is reached they err on the safe side, except that a task which is known to be
late may be later still.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction

from jaxopt_ima.spec.busy_windows import BusyWindow, Demand, TaskTiming, busy_windows
from jaxopt_ima.spec.supply import Supply

__all__ = ["TaskTiming", "headroom", "in_time", "response_times"]

STEPS_PAST_DEADLINE = 200  # spent on learning how late a task is, once it is known to be late
MAX_JOBS = 2_000  # of one busy window; a linear bound covers the later ones
MAX_POINTS = 2_000  # times at which one job's ratio of supply to demand is tried
_MANY_TASKS = 32
_REMEMBERED = 8_192  # partitions; a search asks about the same ones again and again


def response_times(tasks: Sequence[TaskTiming], supply: Supply) -> tuple[int | None, ...]:
    """Each task's longest time from arrival to finish; None if that has no bound. `tasks` come by rank."""
    return _remembered_times(tuple(tasks), supply)


def in_time(tasks: Sequence[TaskTiming], supply: Supply) -> bool:
    """Whether every task meets its deadline. It stops at the first that doesn't."""
    ends = _times(tasks, supply, patience=0)
    return all(end is not None and end <= task.deadline for task, end in zip(tasks, ends))


def headroom(tasks: Sequence[TaskTiming], supply: Supply) -> Fraction:
    """The largest factor on all `wcet` that keeps every deadline (Lehoczky's critical scaling factor).

    `tasks` come by rank, and there is at least one. Blocking and jitter stay as they are.
    """
    return _remembered_headroom(tuple(tasks), supply)


@functools.lru_cache(_REMEMBERED)
def _remembered_times(tasks: tuple[TaskTiming, ...], supply: Supply) -> tuple[int | None, ...]:
    return tuple(_times(tasks, supply, STEPS_PAST_DEADLINE))


def _times(tasks: Sequence[TaskTiming], supply: Supply, patience: int) -> Iterator[int | None]:
    for task, level, cases in busy_windows(tasks, supply):
        if level.spare(supply) < (0 if task.period else 1):
            yield None
            continue
        worst, steps = 0, patience
        for case in cases:
            worst, steps = _worst_job(task, case, supply, worst, steps)
            if steps < 0:
                break
        yield worst


def _worst_job(task: TaskTiming, case: BusyWindow, supply: Supply, worst: int, steps: int) -> tuple[int, int]:
    """The larger of `worst` and the responses in this busy window, and the `steps` then left."""
    time = case.demand.earliest(supply, task.blocking + task.wcet, task) if case.critical else 1
    for job in _jobs(case, supply):
        arrival, own = case.arrival(job), task.blocking + (job + 1) * task.wcet
        if job == MAX_JOBS:
            rate, backlog, load, late = _linear_bound(task, case, supply, job)
            return max(
                worst, math.ceil((task.blocking + supply.total + backlog) / (rate - load)) - late
            ), steps
        while True:
            steps -= max(worst, time - arrival) > task.deadline
            needed = supply.time_for(case.start, own + case.interference(task, time))
            if needed <= time or steps < 0:
                break
            time = needed
        worst = max(worst, needed - arrival)
        if steps < 0 or time <= case.arrival(job + 1):
            break
    return worst, steps


def _jobs(case: BusyWindow, supply: Supply) -> Iterator[int]:
    """A busy window's jobs. One that comes a whole hyperperiod after another fares no worse."""
    yield 0
    if case.repeat:
        hyperperiod = math.lcm(supply.cycle, *(period for period, _ in case.demand.periodic))
        last = max([0, *case.demand.single]) + hyperperiod
        yield from itertools.takewhile(
            lambda job: case.arrival(job - len(case.phases)) < last, itertools.count(1)
        )


def _linear_bound(
    task: TaskTiming, case: BusyWindow, supply: Supply, job: int
) -> tuple[Fraction, Fraction, Fraction, int]:
    """Straight lines around the steps: supply(t) ≥ rate·t − total, and the work before `job` finishes is at
    most backlog + load·t. The last value is its arrival, or earlier. Later jobs have no worse a bound."""
    streams, count = case.demand.periodic.items(), len(case.phases)
    ahead = sum(Fraction(wcet * (period - phase), period) for (period, phase), wcet in streams)
    backlog = (job + count) * task.wcet + sum(case.demand.single.values()) + ahead
    load = case.demand.exact_load() - Fraction(task.wcet * count, case.repeat)
    return Fraction(supply.total, supply.cycle), Fraction(backlog), load, case.arrival(job) - case.repeat


@functools.lru_cache(_REMEMBERED)
def _remembered_headroom(tasks: tuple[TaskTiming, ...], supply: Supply) -> Fraction:
    if not supply.total:
        return Fraction(0)
    # No factor is above these: the least urgent task, which most often decides, alone; and the rate.
    factor = Fraction(tasks[-1].deadline, tasks[-1].wcet)
    demand = Demand()
    for task in tasks:
        demand.add(task.wcet, task.period, 0)
    if demand.periodic:
        factor = min(factor, Fraction(supply.total, supply.cycle) / demand.exact_load())
    if len(tasks) > _MANY_TASKS:  # the last one first, so that most others need only a look at their deadline
        [(task, _, cases)] = collections.deque(busy_windows(tasks, supply), maxlen=1)
        factor = _least_factor(task, cases, supply, factor)
    mixed = demand.periodic and demand.single  # only then do the cases depend on the factor
    for again in range(2 if mixed else 1):
        for task, _, cases in busy_windows(tasks, supply, max(factor, Fraction(1)) if again else 1):
            factor = _least_factor(task, cases, supply, factor)
    return max(factor, Fraction(in_time(tasks, supply))) if factor < 1 else factor


def _least_factor(
    task: TaskTiming, cases: Iterable[BusyWindow], supply: Supply, factor: Fraction
) -> Fraction:
    """The smaller of `factor` and what this task allows."""
    for case in cases:
        for job in _jobs(case, supply):
            due, following = case.arrival(job) + task.deadline, case.arrival(job + 1)
            if job == MAX_JOBS:
                rate, backlog, load, late = _linear_bound(task, case, supply, job)
                due = late + task.deadline
                sure = max(rate * due - supply.total - task.blocking, Fraction(0))
                factor = min(factor, sure / (backlog + load * due))
                break
            factor = _best_ratio(task, case, supply, job, due, factor)
            if due <= following or _best_ratio(task, case, supply, job, following, factor) >= factor:
                break
    return factor


def _best_ratio(
    task: TaskTiming, case: BusyWindow, supply: Supply, job: int, due: int, enough: Fraction
) -> Fraction:
    """The largest (supply − B) / demand at any time up to `due`, or `enough` if that is smaller."""
    if due <= 0:
        return Fraction(0)
    own, start = (job + 1) * task.wcet, case.start
    top, bottom = 0, 1
    time, point = 1, due
    for _ in range(MAX_POINTS):
        if point:
            given, work = supply.given(start, point) - task.blocking, own + case.interference(task, point)
            if given * enough.denominator >= enough.numerator * work:
                return enough
            top, bottom = (given, work) if given * bottom > top * work else (top, bottom)
        if time > due:
            break
        # The response-time iteration, at the best factor so far, skips the times that can't equal it.
        work = (own + case.interference(task, time)) * top // bottom
        needed = supply.time_for(start, max(work + task.blocking, 1))
        point = case.demand.next_release(time, due) if needed <= time else 0
        time = point + 1 if point else needed
    return Fraction(top) / bottom
