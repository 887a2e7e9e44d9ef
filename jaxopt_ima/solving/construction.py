"""A first allocation of a large level, built one unit at a time in NumPy: list scheduling with a test of fit.

Units that rules bind go first, while there is room. Tasks then follow by falling priority, so that few of
those already placed are delayed; partitions by falling size. A unit that fits nowhere pushes another out.
"""

import functools
from collections.abc import Iterator

import numpy as np

from jaxopt_ima.solving.exact.parts import Places, priority_order, units
from jaxopt_ima.spec.demand_table import demand_table
from jaxopt_ima.spec.level import Group, Level

CONSTRUCTED_ABOVE = 500  # items; up to here the annealer does as well from random starts
_MOST_TRIES = 48  # bins whose deadlines are tested for one unit
_MOST_EJECTIONS = 20_000  # tried in all: a few seconds, after which the level is likely too full


def constructed(level: Level) -> Iterator[Places]:
    """Two allocations, which may break rules: one balances utilization, and one lowers the cost."""
    tables = _Tables(level)
    for balanced in (True, False):
        yield _Packing(tables, balanced).fill()


class _Tables:
    """What no placing changes. Items keep the level's indices."""

    def __init__(self, level: Level) -> None:
        self.level, self.timing = level, level.timing
        self.demands, self.capacities, self.rates = [], [], []
        for resource in level.resources:
            step = sum(map(max, resource.demand)) // 2**62 + 1  # rounding errs on the safe side
            self.demands.append(np.array([[-(-value // step) for value in row] for row in resource.demand]))
            self.capacities.append(np.array([min(limit // step, 2**62) for limit in resource.capacity]))
            self.rates.append(
                np.array([float(size and resource.weight * step / size) for size in resource.size])
            )
        self.rivals: dict[int, list[Group]] = {}
        for group in level.separate:
            for item in group:
                self.rivals.setdefault(item, []).append(group)
        self.traffic = np.zeros((len(level.items),) * 2 if level.delays else 0)
        most = max((delay for *_, delay in level.delays), default=1)
        for first, second, delay in level.delays:
            self.traffic[first, second] = self.traffic[second, first] = delay / most
        self.position = np.argsort(priority_order(level))
        if timing := level.timing:
            self.test = demand_table([timing.tasks[task] for task in timing.order])
            self.supplies = timing.supplies
        self._row = functools.cache(np.array)

    def allowed(self, item: int) -> np.ndarray | bool:
        return self._row(self.level.allowed[item]) if self.level.allowed else True

    def available(self, rank: int, bin_: int) -> np.ndarray:
        """(points,) for the task of this rank. Without supplies, Eq. 1 gives it all until its deadline."""
        return (
            self.test.available(self.supplies[bin_], [rank])[:, 0]
            if self.supplies
            else self.test.times[:, rank]
        )


class _Packing:
    def __init__(self, tables: _Tables, balanced: bool) -> None:
        self.tables, self.balanced, level = tables, balanced, tables.level
        self.places = np.full(len(level.items), -1)
        self.loads = np.zeros((len(level.resources), len(level.bins)), np.int64)
        self.held: list[list[Group]] = [[] for _ in level.bins]
        self.ejections = _MOST_EJECTIONS
        self.failures = np.zeros(len(level.bins))  # of late: a bin with a poor supply is tried last
        if level.timing:
            self.ranks = [np.zeros(0, int)] * len(level.bins)  # of each bin's tasks
            self.slack = np.zeros_like(tables.test.times)  # (points, tasks) supply less demand

    def fill(self) -> Places:
        tables, level = self.tables, self.tables.level
        sizes = sum(demand.max(axis=1) * rate.mean() for demand, rate in zip(tables.demands, tables.rates))
        turn = tables.position if level.timing else -np.asarray(sizes)
        origin = level.origin or (-1,) * len(level.items)

        def freedom(unit: Group) -> tuple:
            choices = np.count_nonzero(tables.allowed(unit[0])) if level.allowed else 0
            return origin[unit[0]] < 0, choices, -len(unit), turn[unit[0]]

        for unit in sorted(units(level), key=freedom):
            if not self._place(unit, origin[unit[0]]) and not self._place_by_ejection(unit):
                self.places[list(unit)] = -2
        unplaced = np.flatnonzero(self.places < 0)
        self.places[unplaced] = [np.argmax(tables.allowed(item)) for item in unplaced]
        return tuple(self.places.tolist())

    def _place(self, unit: Group, preferred: int = -1, avoided: int = -1) -> bool:
        tables, loads = self.tables, self.loads + self._demand(unit)
        fits = self._open(unit) & (loads <= tables.capacities).all(axis=0)
        score = (loads * tables.rates).sum(axis=0)
        if not self.balanced and tables.level.periodic:  # headroom: the share of the time that is used
            score = loads[0] / np.maximum(tables.capacities[0], 1)
        elif not self.balanced and tables.timing:  # the earliest finish, unless another resource runs short
            fullest = (loads / np.maximum(tables.capacities, 1)).max(axis=0)
            score = loads[0] / max(loads[0].max(), 1) + fullest**8
        elif not self.balanced and tables.level.delays:
            placed = np.flatnonzero(self.places >= 0)
            saved = tables.traffic[list(unit)].sum(axis=0)[placed]
            score = 1e-3 * score - np.bincount(self.places[placed], saved, len(score))
        if preferred >= 0:
            score[preferred] = -np.inf
        score = np.where(fits & (np.arange(len(score)) != avoided), score + self.failures, np.inf)
        self.failures *= 0.99
        for _ in range(_MOST_TRIES):
            if score[bin_ := int(score.argmin())] == np.inf:
                break
            if self._insert(unit, bin_):
                return True
            score[bin_] = np.inf
            self.failures[bin_] += 0.1
        return False

    def _place_by_ejection(self, unit: Group) -> bool:
        tables, demand = self.tables, self._demand(unit)
        excess = ((self.loads + demand) / np.maximum(tables.capacities, 1)).max(axis=0)
        for bin_ in np.argsort(np.where(self._open(unit), excess, np.inf))[:_MOST_TRIES].tolist():
            for other in self.held[bin_][::-1][:_MOST_TRIES] if self._open(unit)[bin_] else ():
                after = self.loads[:, bin_] + demand[:, bin_] - self._demand(other)[:, bin_]
                self.ejections -= 1
                if self.ejections < 0:
                    return False
                if any(load > capacity[bin_] for load, capacity in zip(after, tables.capacities)):
                    continue
                self._remove(other, bin_)
                if self._insert(unit, bin_):
                    if self._place(other, avoided=bin_):
                        return True
                    self._remove(unit, bin_)
                self._insert(other, bin_)
        return False

    def _demand(self, unit: Group) -> np.ndarray:
        """(resources, bins)"""
        demand = np.zeros_like(self.loads)
        for row, values in zip(demand, self.tables.demands):
            row += values[unit[0]] if len(unit) == 1 else values[list(unit)].sum(axis=0)
        return demand

    def _open(self, unit: Group) -> np.ndarray:
        open_ = np.ones(len(self.held) + 2, bool)  # the last two stand for items that have no bin
        for item in unit:
            open_[:-2] &= self.tables.allowed(item)
            for group in self.tables.rivals.get(item, ()):
                open_[self.places[list(group)]] = False
        return open_[:-2]

    def _insert(self, unit: Group, bin_: int) -> bool:
        """Put `unit` into the bin, unless a task would then be late."""
        if self.tables.timing:
            ranks = self.tables.position[list(unit)].tolist()
            for rank in ranks:
                self._enter(rank, bin_)
            if (self.slack[:, self.ranks[bin_]].max(axis=0) < 0).any():
                for rank in ranks:
                    self._leave(rank, bin_)
                return False
        self.places[list(unit)] = bin_
        self.loads[:, bin_] += self._demand(unit)[:, bin_]
        self.held[bin_].append(unit)
        return True

    def _remove(self, unit: Group, bin_: int) -> None:
        for rank in self.tables.position[list(unit)].tolist() if self.tables.timing else ():
            self._leave(rank, bin_)
        self.places[list(unit)] = -1
        self.loads[:, bin_] -= self._demand(unit)[:, bin_]
        self.held[bin_].remove(unit)

    def _enter(self, rank: int, bin_: int) -> None:
        test, others = self.tables.test, self.ranks[bin_]
        above = others[test.first_peer[others] <= rank]
        interference = test.wcet[above] @ test.releases[test.period_class[above], :, rank]
        self.slack[:, rank] = self.tables.available(rank, bin_) - test.wcet[rank] - interference
        self._delay(rank, others, 1)
        self.ranks[bin_] = np.append(others, rank)

    def _leave(self, rank: int, bin_: int) -> None:
        self.ranks[bin_] = self.ranks[bin_][self.ranks[bin_] != rank]
        self._delay(rank, self.ranks[bin_], -1)

    def _delay(self, rank: int, others: np.ndarray, sign: int) -> None:
        test = self.tables.test
        if len(below := others[others >= test.first_peer[rank]]):
            self.slack[:, below] -= sign * test.wcet[rank] * test.releases[test.period_class[rank]][:, below]
