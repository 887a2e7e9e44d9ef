"""What `checker.evaluate` finds, for thousands of allocations at once: exact, and independent of the kernels.

Sums are of integers: int64 where they stay under 2⁵³, else Python's. One division then gives the float
nearest to each objective. Deadlines are judged by Eq. 1, or by Lehoczky's scheduling points, all of them. A
level for which neither is exact, as with offsets or deadlines past the period, is checked one allocation at a
time.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxopt_ima.spec.checker import evaluate
from jaxopt_ima.spec.level import Group, Level, Timing
from jaxopt_ima.spec.response import MAX_POINTS

_EXACT = 2**53  # a float holds every integer below it
_CELLS_AT_ONCE = 2**18  # allocations × items, so that the arrays stay in the cache
_LEAST_AT_ONCE = 512  # allocations, to outweigh Python's loop over the tasks
_LARGEST_TABLE = 2**24  # entries in all the tables of scheduling points


class _TaskPoints(NamedTuple):
    """The times at which one task may have finished. The floats are whole."""

    stream: int  # its own: tasks of one period and jitter are released together
    releases: np.ndarray  # (streams, points) the jobs of a task of each stream until then
    supply: np.ndarray  # (bins, starts, points) the time given by then, less the blocking; 0 at least


class BulkChecker:
    """Prepared once for a level."""

    def __init__(self, level: Level) -> None:
        self.level, timing = level, level.timing
        self.points = _scheduling_points(timing) if timing and level.periodic else None
        self.vectorised = not (timing and timing.supplies) or self.points is not None
        shares = [[size and own.weight / size for size in own.size] for own in level.resources]
        divisors = [math.lcm(*(rate.denominator for rate in column)) for column in zip(*shares)]
        rates = [[int(rate * divisor) for rate, divisor in zip(row, divisors)] for row in shares]
        totals = [sum(map(max, own.demand)) for own in level.resources]
        cost = sum(timing.wcet) * len(level.items) if timing else sum(delay for *_, delay in level.delays)
        largest = max(
            sum((total + 1) * max(*row, 1) for total, row in zip(totals, rates)),
            (cost + 1) * level.cost_unit.numerator,
            level.cost_unit.denominator,
            *divisors,
        )
        self.kind: Any = np.int64 if largest < _EXACT else object
        self.rates, self.divisors = np.array(rates, self.kind), np.array(divisors, self.kind)
        self.demands = [np.array(own.demand, self.kind) for own in level.resources]
        capacities = [
            [min(most, total) for most in own.capacity] for own, total in zip(level.resources, totals)
        ]
        self.capacities = np.array(capacities, self.kind)
        self.separate, self.together = list(_by_size(level.separate)), list(_by_size(level.together))
        self.allowed = None if level.allowed is None else np.array(level.allowed)
        self.delays = np.array(level.delays, self.kind).reshape(-1, 3)

    def objectives(self, allocations: np.ndarray) -> np.ndarray:
        """(n, 2) for allocations (n, items) by index, with NaN for each that breaks a rule."""
        found = np.full((len(allocations), 2), np.nan)
        rows = np.flatnonzero(((allocations >= 0) & (allocations < len(self.level.bins))).all(1))
        size = max(_CELLS_AT_ONCE // len(self.level.items), _LEAST_AT_ONCE)
        for start in range(0, len(rows), size):
            part = rows[start : start + size]
            found[part] = (self._together if self.vectorised else self._one_by_one)(allocations[part])
        return found

    def _one_by_one(self, allocations: np.ndarray) -> np.ndarray:
        distinct, where = np.unique(allocations, axis=0, return_inverse=True)
        judged = (evaluate(self.level, row) for row in distinct)
        return np.array([each.objectives if each.feasible else (np.nan, np.nan) for each in judged])[where]

    def _together(self, allocations: np.ndarray) -> np.ndarray:
        places, count, bins = np.ascontiguousarray(allocations.T), len(allocations), len(self.level.bins)
        cells = places + bins * np.arange(count)  # each item's bin among those of all the allocations
        feasible, used = self._keeps_rules(places), 0
        for demand, capacity, rate in zip(self.demands, self.capacities, self.rates):
            loads = np.zeros(count * bins, self.kind)
            own = np.take_along_axis(demand, places, 1) if demand.shape[1] > 1 else demand.repeat(count, 1)
            np.add.at(loads, cells.ravel(), own.ravel())
            feasible &= (loads.reshape(count, bins) <= capacity).all(1)
            used += loads.reshape(count, bins) * rate
        if self.points is not None:
            cost = self._inverse_headroom(self.points, places, cells)
            feasible &= cost <= 1
        else:
            total, in_time = self._total_cost(places, cells)
            cost, feasible = (
                total * self.level.cost_unit.numerator / self.level.cost_unit.denominator,
                feasible & in_time,
            )
        return np.where(feasible[:, None], np.column_stack([(used / self.divisors).max(1), cost]), np.nan)

    def _total_cost(self, places: np.ndarray, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sum in Eq. 6 or Eq. 12, and whether Eq. 1's finish times meet the deadlines."""
        first, second = self.delays[:, :2].T.astype(int)
        total = self.delays[:, 2] @ (places[first] != places[second])
        clocks, in_time = np.zeros(len(total) * len(self.level.bins), self.kind), np.ones(len(total), bool)
        if timing := self.level.timing:
            for task in timing.order:
                clocks[cells[task]] = finish = clocks[cells[task]] + timing.wcet[task]
                total += finish
                in_time &= finish <= timing.deadlines[task]
        return total, in_time

    def _inverse_headroom(
        self, points: Sequence[_TaskPoints], places: np.ndarray, cells: np.ndarray
    ) -> np.ndarray:
        """The worst task's least ratio of demand to supply. Rounding keeps the ratios' order."""
        timing: Any = self.level.timing
        worst = np.zeros(places.shape[1])
        work = np.zeros((len(worst) * len(self.level.bins), len(points[0].releases)))
        for _, same_rank in itertools.groupby(timing.order, lambda task: timing.tasks[task].rank):
            for task in (peers := list(same_rank)):
                work[cells[task], points[task].stream] += timing.wcet[task]
            for task in peers:
                demand = work.take(cells[task], axis=0) @ points[task].releases
                with np.errstate(divide="ignore"):
                    ratios = demand[:, None] / points[task].supply.take(places[task], axis=0)
                np.maximum(worst, ratios.min(2).max(1), out=worst)
        return worst

    def _keeps_rules(self, places: np.ndarray) -> np.ndarray:
        level, kept = self.level, np.ones(places.shape[1], bool)
        for groups in self.separate:
            members = places[groups] if len(groups) == 2 else np.sort(places[groups], axis=0)
            kept &= (members[1:] != members[:-1]).all((0, 1))
        for groups in self.together:
            kept &= (places[groups[1:]] == places[groups[:1]]).all((0, 1))
        if self.allowed is not None:
            kept &= np.take_along_axis(self.allowed, places, 1).all(0)
        if level.origin is not None and level.max_moves is not None:
            origin = np.array(level.origin)[:, None]
            kept &= ((places != origin) & (origin >= 0)).sum(0) <= level.max_moves
        return kept


def _by_size(groups: Sequence[Group]) -> Iterator[np.ndarray]:
    """The groups of each size, as (members, groups)."""
    for _, alike in itertools.groupby(sorted(groups, key=len), len):
        yield np.array(list(alike)).T


def _scheduling_points(timing: Timing) -> list[_TaskPoints] | None:
    """Each task's deadline and every release before it; None where those don't decide, or are too many."""
    tasks, supplies = timing.tasks, timing.supplies
    if any(
        task.offset is not None or 0 < task.period < task.deadline or task.jitter >= task.deadline
        for task in tasks
    ):
        return None
    longest = max(task.deadline + task.jitter for task in tasks) + max(task.jitter for task in tasks)
    if max(longest, sum((longest // (task.period or longest) + 1) * task.wcet for task in tasks)) >= _EXACT:
        return None
    streams = sorted({(task.period, task.jitter) for task in tasks})
    starts, entries = max(len(supply.closings) for supply in supplies), 0

    @functools.cache
    def given(time: int) -> list[list[int]]:
        return [[own.given(start, time) for start in (own.closings * starts)[:starts]] for own in supplies]

    @functools.cache
    def tables(due: int, blocking: int) -> tuple[np.ndarray, np.ndarray] | None:
        nonlocal entries
        earlier = [range(period - jitter, due, period) for period, jitter in streams if period]
        if sum(map(len, earlier)) >= MAX_POINTS:
            return None
        times = np.array(sorted({due, *itertools.chain(*earlier)}))
        if (entries := entries + len(times) * (len(streams) + starts * len(supplies))) > _LARGEST_TABLE:
            return None
        releases = [-(-(times + jitter) // period) if period else times * 0 + 1 for period, jitter in streams]
        supply = np.array(list(map(given, times.tolist())), float).transpose(1, 2, 0)
        return np.array(releases, float), np.ascontiguousarray(np.maximum(supply - blocking, 0))

    found = []
    for task in tasks:
        if (own := tables(task.deadline - task.jitter, task.blocking)) is None:
            return None
        found.append(_TaskPoints(streams.index((task.period, task.jitter)), *own))
    return found
