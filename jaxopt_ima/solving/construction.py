"""A first allocation of a large level, built one unit at a time in NumPy: list scheduling with a test of fit.

Units that rules bind go first, while there is room. Tasks then follow by falling priority, so that few of
those already placed are delayed; partitions by falling size. A unit that fits nowhere pushes another out.
Sampled swaps then level the fullest bins.
"""

import functools
from collections.abc import Iterator

import numpy as np

from jaxopt_ima.solving.exact.parts import Places, priority_order, units
from jaxopt_ima.spec.demand_table import demand_table
from jaxopt_ima.spec.level import Group, Level

CONSTRUCTED_ABOVE = 500  # items; up to here the annealer does as well from random starts
_MOST_TRIES = 48  # bins whose deadlines are tested for one unit
_STEPS_A_BIN, _MOST_STEPS = 16, 12_000  # of levelling; a step takes about half a millisecond
_OWN_SAMPLE, _OTHER_SAMPLE = 12, 256  # items of the fullest bin and of the others that a step pairs
_SWAPS_TRIED, _PATIENCE = 3, 6  # in a step; and steps that fail before a bin is left as it is
_MOST_EJECTIONS = 20_000  # tried in all: a few seconds, after which the level is likely too full


def constructed(level: Level) -> Iterator[Places]:
    """Two allocations, which may break rules: one balances utilization, and one lowers the cost."""
    tables = _Tables(level)
    for balanced in (True, False):
        packing = _Packing(tables, balanced)
        packing.fill()
        if balanced:
            packing.level_out(np.array(tables.rates))
        elif level.periodic:  # the share of a partition's time that is used is the main part of its headroom
            packing.level_out(np.eye(len(tables.rates))[:, :1] / np.maximum(tables.capacities[0], 1))
        yield packing.allocation()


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

    def fill(self) -> None:
        tables, level = self.tables, self.tables.level
        sizes = sum(demand.max(axis=1) * rate.mean() for demand, rate in zip(tables.demands, tables.rates))
        turn = tables.position if level.timing else -np.asarray(sizes)
        origin = level.origin or (-1,) * len(level.items)

        def freedom(unit: Group) -> tuple:
            choices = np.count_nonzero(tables.allowed(unit[0])) if level.allowed else 0
            return origin[unit[0]] < 0, choices, -len(unit), turn[unit[0]]

        for unit in sorted(units(level), key=freedom):
            if not self._place(unit, origin[unit[0]]):
                self._place_by_ejection(unit)

    def allocation(self) -> Places:
        """With the items that found no room in the first bin that is open to them."""
        places = enumerate(self.places.tolist())
        return tuple(
            bin_ if bin_ >= 0 else int(np.argmax(self.tables.allowed(item))) for item, bin_ in places
        )

    def level_out(self, rates: np.ndarray) -> None:
        """Lower the largest Σ rate · load, for `rates` (resources, bins), by swaps with the fullest bin."""
        tables, draw = self.tables, np.random.default_rng(0)
        if tables.level.origin or self.places.min() < 0 or any(own.shape[1] > 1 for own in tables.demands):
            return
        # The last column is no item: to swap with it is to move.
        demands = np.pad(np.array(tables.demands)[..., 0], ((0, 0), (0, 1)))
        single = np.array([unit[0] for held in self.held for unit in held if len(unit) == 1], int)
        stuck = np.zeros(len(self.held))  # steps that failed since the bin last changed
        for _ in range(min(_STEPS_A_BIN * len(self.held), _MOST_STEPS) if len(single) else 0):
            scores = (self.loads * rates).sum(axis=0)
            fullest = int(np.where(stuck < _PATIENCE, scores, -1).argmax())
            own = draw.permutation([unit[0] for unit in self.held[fullest] if len(unit) == 1])[:_OWN_SAMPLE]
            others = np.append(draw.choice(single, _OTHER_SAMPLE), [-1] * (_OTHER_SAMPLE // 8))
            bins = np.where(others < 0, draw.integers(len(scores), size=len(others)), self.places[others])
            change = demands[:, own.astype(int), None] - demands[:, None, others]
            here = scores[fullest] - np.tensordot(rates[:, fullest], change, 1)
            there = scores[bins] + (rates[:, None, bins] * change).sum(axis=0)
            room = np.array(tables.capacities) - self.loads
            fits = ((change <= room[:, None, bins]) & (-change <= room[:, fullest, None, None])).all(axis=0)
            after = np.where(fits & (bins != fullest), np.maximum(here, there), np.inf)
            stuck[fullest] += 1
            for _ in range(_SWAPS_TRIED if len(own) else 0):
                mine, theirs = best = np.unravel_index(after.argmin(), after.shape)
                if after[best] >= scores[fullest] * (1 - 1e-9):
                    break
                if self._swap(int(own[mine]), fullest, int(others[theirs]), int(bins[theirs])):
                    stuck[[fullest, bins[theirs]]] = 0
                    break
                after[:, theirs] = np.inf

    def _swap(self, item: int, source: int, other: int, destination: int) -> bool:
        """Swap two items, or move one if `other` is −1, unless that breaks a rule."""
        trips = [((item,), source, destination), ((other,), destination, source)][: 1 + (other >= 0)]
        for unit, old, _ in trips:
            self._remove(unit, old)
        done = [trip for trip in trips if self._open(trip[0])[trip[2]] and self._insert(trip[0], trip[2])]
        if len(done) < len(trips):
            for unit, _, new in done:
                self._remove(unit, new)
            for unit, old, _ in trips:
                self._insert(unit, old)
        return len(done) == len(trips)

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
        open_ = np.ones(len(self.held) + 1, bool)  # the last stands for items that have no bin
        for item in unit:
            open_[:-1] &= self.tables.allowed(item)
            for group in self.tables.rivals.get(item, ()):
                open_[self.places[list(group)]] = False
        return open_[:-1]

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
