"""The least budget with which a partition's tasks keep their deadlines, in one whole window a period."""

import dataclasses
import functools
import math
from fractions import Fraction
from typing import Any

import numpy as np

from jaxopt_ima.spec.response import TaskTiming, in_time
from jaxopt_ima.spec.supply import Supply

POINTS = 128  # the latest times before a deadline at which demand is tried; more almost never lower a budget


@dataclasses.dataclass(frozen=True)
class Workload:
    """A partition's tasks on a node, in integers of one unit."""

    tasks: tuple[TaskTiming, ...]  # by rank
    cap: Fraction
    tick: int
    switch: int
    periodic: bool  # whether any task of the system has a period; if none has, the tasks must fit one frame

    @functools.cached_property
    def rate(self) -> Fraction:
        """Σ C/T."""
        return sum((Fraction(task.wcet, task.period) for task in self.tasks if task.period), Fraction(0))

    @functools.cached_property
    def simple(self) -> bool:
        """Whether `bounds` is exact: no task has a known phase, or a deadline beyond its period."""
        return all(task.offset is None and task.deadline <= (task.period or math.inf) for task in self.tasks)

    def suits(self, period: Any) -> Any:
        """Whether the rules of release allow `period`, an integer or an array."""
        return math.gcd(*(task.period for task in self.tasks if task.offset is not None)) % period == 0

    def holds(self, supply: Supply) -> bool:
        """Whether `check` accepts the tasks on `supply`, which is in their unit."""
        if self.periodic:
            return self.rate * supply.period <= self.cap * supply.budget and in_time(self.tasks, supply)
        work = sum(task.wcet for task in self.tasks)
        return work <= min(self.cap * supply.budget, Fraction(supply.usable)) and in_time(self.tasks, supply)

    def least(self, period: int, low: int = 0) -> int:
        """The least budget in whole ticks, from `low` on; above `period` if there is none."""

        def suffices(ticks: int) -> bool:
            times = Fraction(ticks * self.tick), Fraction(period), Fraction(self.switch)
            return self.holds(Supply.whole(*times).rescaled(Fraction(1)))

        low, high, step = max(low // self.tick, 1), period // self.tick + 1, 1
        while low < high:  # galloping, since `low` is most often right
            middle = min(low + step - 1, (low + high) // 2)
            low, high, step = (low, middle, step) if suffices(middle) else (middle + 1, high, 2 * step)
        return low * self.tick

    def bounds(self, periods: np.ndarray) -> np.ndarray:
        """For each of the `periods` a start for `least`: by the load, and the unphased tasks' first jobs."""
        work = 0 if self.periodic else sum(task.wcet for task in self.tasks)
        load = (
            (periods.astype(object) * self.rate.numerator, self.rate.denominator)
            if self.periodic
            else (work, 1)
        )
        net = (periods * 0 - (-load[0] // load[1])).astype(periods.dtype)
        capped = -(-load[0] * self.cap.denominator // (load[1] * self.cap.numerator))
        unphased = [task for task in self.tasks if task.offset is None]
        for index, task in enumerate(unphased):
            others = [other for at, other in enumerate(unphased) if at != index and other.rank <= task.rank]
            times, demands = _demand_points(task, others, periods.dtype)
            # Most tasks ask no more than an earlier one did, and the deadline alone shows that.
            more = (needed(demands[-1], times[-1], periods) > net) & (net <= periods)
            net[more] = np.maximum(
                net[more], needed(demands[:, None], times[:, None], periods[more]).min(axis=0)
            )
        budgets = np.maximum(
            np.maximum(net, 1) + self.switch, np.minimum(capped, periods + 1).astype(periods.dtype)
        )
        return -(-budgets // self.tick) * self.tick


def needed(work: Any, time: Any, period: Any) -> Any:
    """The inverse of `Supply.least` for one window: the least Q that is sure to supply `work` by `time`.

    With k = ⌊t/P⌋ that supply is the larger of k·Q and (k + 1)·Q − ((k + 1)·P − t). Takes arrays.
    """
    whole = time // period
    last_cut = -((time - work - (whole + 1) * period) // (whole + 1))
    return np.where(whole > 0, np.minimum(-(-work // np.maximum(whole, 1)), last_cut), last_cut)


def _demand_points(task: TaskTiming, others: list[TaskTiming], kind: Any) -> tuple[np.ndarray, np.ndarray]:
    """The times at which the first job's demand steps up, then its deadline; and the demand by each."""
    due, streams = max(task.deadline - task.jitter, 0), dict[tuple[int, int], int]()
    for other in others:
        streams[other.period, other.jitter] = streams.get((other.period, other.jitter), 0) + other.wcet
    steps = {
        time
        for period, jitter in streams
        if period
        for time in range((due + jitter) // period * period - jitter, 0, -period)[:POINTS]
    }
    times = np.array(sorted(steps | {due})[-POINTS:], kind)
    demands = times * 0 + task.blocking + task.wcet
    for (period, jitter), wcet in streams.items():
        demands += -(-(times + jitter) // period) * wcet if period else wcet
    return times, demands
