"""The periods and budgets that load one node least: a branch and bound over harmonic periods.

Each partition's load Q(P)/P is tabulated over the candidate periods. A branch gives one partition a period,
and leaves the others those that divide it or that it divides; its bound is the sum of their least loads. A
leaf counts with its real windows: where one must be split, its budget pays for the extra switches. A local
search then tries, for one partition at a time, periods that are not harmonic with the rest.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from jaxopt_ima.spec.budgets import Workload
from jaxopt_ima.spec.placement import Need, Placed, place
from jaxopt_ima.spec.windows import MAX_WINDOWS, Lane

EVERY_TICK = 2_500  # up to so many candidate periods all are tried; past that, short and round ones
ROUND_BELOW = 250  # a round period is below this many ticks, or tens of ticks, or hundreds, and so on
FRACTIONS = 32  # Q(P)/P dips at a task's period or deadline, or three of them, over 1, 2, ... this
REACH = 5  # times a partition's shortest deadline: at a longer period its load is above 80%
BRANCHES = 1_500  # enough to finish for about eight partitions; then the best so far stands
TABLES = 60  # leaves whose windows are laid out
REPAIRS = 6  # rounds of raising the budgets of partitions that their real windows fail
LONGER = 4  # times, at most, that a period which is not harmonic may lengthen the major frame
_WORTHWHILE = 1e-3  # the least gain in load for which a period leaves the harmonic ones
_TIE = 1e-7  # loads that differ by less are equal, and the longer period that divides the tasks' wins
_LATE, _UNSUITED = 1e1, 1e3  # added to the load at a period where no budget will do, or that a rule forbids


class Request(NamedTuple):
    """One partition. Its `frame` and `period` are 0 where they are to be derived."""

    workload: Workload
    frame: int = 0
    period: int = 0
    kept: Placed | None = None  # windows that must stay where they are

    @property
    def once_a_frame(self) -> bool:
        """Whether its period is the major frame: it has a stated frame, or no task that asks for a period."""
        return not self.period and (bool(self.frame) or self.indifferent)

    @property
    def indifferent(self) -> bool:
        return all(not task.period and task.offset is not None for task in self.workload.tasks)


class Sized(NamedTuple):
    length: int  # of the major frame
    needs: tuple[Need, ...]  # Q and P of each request


@functools.lru_cache(4096)
def size_node(requests: tuple[Request, ...], length: int, shortest: int, cap: Fraction) -> Sized:
    """The least load for at least one request, in the integers of their workloads. It may exceed the node.

    `length` is the major frame, or 0 to derive it. No derived period is below `shortest`. A node's `cap`
    matters only where nothing else fixes its frame.
    """
    if length:
        requests = tuple(own._replace(period=length) if own.once_a_frame else own for own in requests)
    if not any(own.once_a_frame for own in requests) or any(
        own.once_a_frame and not own.indifferent for own in requests
    ):
        return _Search(requests, length, shortest).run()
    # A longer frame would lower the load without end: take the shortest that holds all, and their deadlines.
    rest = tuple(own for own in requests if not own.once_a_frame)
    tick = requests[0].workload.tick
    step, needs = size_node(rest, 0, shortest, cap) if rest else (tick, ())
    spare = cap - sum(Fraction(*need) for need in needs)
    loose = [own for own in requests if own.once_a_frame]
    ends = [task.deadline for own in loose for task in own.workload.tasks]
    work = sum(
        own.frame or own.workload.least(tick << 200) for own in loose if own.frame or own.workload.tasks
    )
    least = max([*ends, work / spare if spare > 0 and work < tick << 199 else 1])
    return size_node(requests, math.ceil(Fraction(least) / step) * step, shortest, cap)


def candidate_periods(times: Iterable[int], tick: int, shortest: int, longest: int) -> set[int]:
    """Whole ticks from `shortest` to `longest`. `times` are the periods and deadlines to be divided."""
    low, high = max(-(-shortest // tick), 1), max(longest // tick, 1)
    if high - low < EVERY_TICK:
        return {count * tick for count in range(min(low, high), high + 1)}
    counts = {digits * 10**power for power in range(len(str(high))) for digits in range(1, ROUND_BELOW)}
    parts = itertools.product(times, (1, 3), range(1, FRACTIONS + 1))
    counts |= {*range(EVERY_TICK // 4), *(time * whole // (part * tick) for time, whole, part in parts)}
    return {count * tick for count in counts if low <= count <= high}


@dataclasses.dataclass
class _Search:
    requests: tuple[Request, ...]
    length: int
    shortest: int

    def __post_init__(self) -> None:
        self.switch, self.tick = self.requests[0].workload.switch, self.requests[0].workload.tick
        # A row of the search is a set of partitions that get one period: first those of the major frame's.
        top = [index for index, own in enumerate(self.requests) if own.once_a_frame]
        free = [index for index, own in enumerate(self.requests) if not own.period and index not in top]
        free.sort(key=lambda index: self._urgency(self.requests[index]))
        self.rows, self.has_top = [top] * bool(top) + [[index] for index in free], bool(top)
        self.stated = {own.period for own in self.requests if own.period}
        self.periods = self._candidates()
        self.bounds: dict[int, np.ndarray] = {}
        self.best: tuple[float, Sized | None] = math.inf, None
        self.chosen: dict[int, Need] = {}  # the best one's needs, before its windows raised any
        self.tables = TABLES

    @staticmethod
    def _urgency(request: Request) -> int:
        return min((task.deadline for task in request.workload.tasks), default=0)

    def _candidates(self) -> np.ndarray:
        open_ = [self.requests[index] for row in self.rows for index in row]
        tasks = [own.workload.tasks for own in open_]
        common = math.lcm(*self.stated)
        # Past its longest deadline a partition's load only rises, and far past its shortest it is near 1.
        ends = (max((task.deadline for task in own), default=0) for own in tasks)
        reach = [
            min(end, REACH * self._urgency(own)) + own.frame + self.switch for end, own in zip(ends, open_)
        ]
        reach += [task.period for own in tasks for task in own if task.offset is not None]
        longest = min(max([*reach, self.tick]), self.length or math.inf)
        times = {
            time for own in tasks for task in (*own[:3], *own[-1:]) for time in (task.period, task.deadline)
        }
        found = candidate_periods(times, self.tick, self.shortest, int(longest)) | self.stated
        # The divisors of all that a period must divide.
        phased = (math.gcd(*(task.period for task in own if task.offset is not None)) for own in tasks)
        wholes = {self.length, *self.stated, *phased} - {0}
        pairs = itertools.product(wholes, range(1, ROUND_BELOW))
        parts = {whole // part for whole, part in pairs if whole % (part * self.tick) == 0}
        found |= {period for period in parts if period >= self.shortest or period in wholes}
        found |= {common} if self.stated else set()
        found = {
            period
            for period in found
            if self.length % period == 0 and self.length // period <= MAX_WINDOWS
            if period in self.stated or all(period % own == 0 or own % period == 0 for own in self.stated)
        } or {self.length or common}
        numbers = [*found, *(max(task[:6]) for own in tasks for task in own)]
        heavy = any(own.workload.rate > 1 for own in open_)
        return np.array(sorted(found), object if heavy or max(numbers, default=0) > 2**44 else np.int64)

    def _loads(self, index: int) -> np.ndarray:
        """Q/P at each candidate, or a bound below it."""
        (workload, frame, *_), periods = self.requests[index], self.periods
        budgets = self.bounds[index] = workload.bounds(periods) if workload.tasks else periods * 0
        late = (budgets > np.minimum(periods, frame or periods)) | (frame > periods)
        loads = ((frame or np.minimum(budgets, periods)) / periods).astype(float)
        divides = math.gcd(*(task.period for task in workload.tasks)) % periods == 0
        preference = _TIE / 100 * (~divides + (periods[0] / periods).astype(float) / 2)
        return loads + preference + _LATE * late + _UNSUITED * ~workload.suits(periods)

    def _budget(self, index: int, period: int, bound: int | None = None) -> tuple[int, bool]:
        """The partition's exact budget at `period`, and whether it is too little."""
        workload, frame, *_ = self.requests[index]
        least = 0 if frame and not self.has_top else _least(workload, period, bound) if workload.tasks else 0
        return frame or min(least, period), least > min(frame or period, period)

    def run(self) -> Sized:
        fixed = {
            i: (self._budget(i, own.period)[0], own.period)
            for i, own in enumerate(self.requests)
            if own.period
        }
        if not self.rows:
            self._leaf(fixed, 0.0)
        else:
            loads = np.array([sum(map(self._loads, row)) for row in self.rows])
            if self.has_top:
                loads[0] += _UNSUITED * (self.periods % math.lcm(*self.stated) != 0)
            self._branch_and_bound(loads, fixed)
            self._descend(loads)
        assert self.best[1] is not None
        return self.best[1]

    def _branch_and_bound(self, loads: np.ndarray, fixed: dict[int, Need]) -> None:
        base = sum(budget / period for budget, period in fixed.values())
        # An entry: its bound, its parent's needs and load, the column it takes, and those left to the rest.
        shared = np.argmin(loads.sum(axis=0)).reshape(1)  # one period for all gives the first incumbent
        stack: list[Any] = [
            (0.0, 0, fixed, base, None, columns) for columns in (np.arange(loads.shape[1]), shared)
        ]
        for _ in range(BRANCHES + 3 * len(self.rows)):
            while stack and stack[-1][0] >= self.best[0] - _TIE:
                stack.pop()
            if not stack or not self.tables:
                break
            _, depth, needs, spent, column, columns = stack.pop()
            if column is not None:
                period, needs = int(self.periods[column]), dict(needs)
                for index in self.rows[depth - 1]:
                    budget, late = self._budget(index, period, int(self.bounds[index][column]))
                    needs[index], spent = (budget, period), spent + budget / period + _LATE * late
                spent += _UNSUITED * (loads[depth - 1, column] >= _UNSUITED)
            if depth == len(self.rows):
                self._leaf(needs, spent - sum(budget / period for budget, period in needs.values()))
            elif (spent_at_least := spent + self._switches(needs)) < self.best[0] - _TIE:
                children = self._children(
                    loads[depth:, columns], columns, spent_at_least, self.has_top and not depth
                )
                stack += [(bound, depth + 1, needs, spent, *child) for bound, *child in reversed(children)]

    def _descend(self, loads: np.ndarray) -> None:
        """Give one partition another period while that lowers the load, the greatest gain first."""
        self.tables = TABLES
        while not self.has_top and self.tables and (start := self.best[1]) and self.best[0] < _LATE:
            periods, moves = self.periods, []
            near = periods // np.gcd(periods, start.length) <= LONGER
            for (index,), row in zip(self.rows, loads):
                gains = float(Fraction(*start.needs[index])) - row
                at = np.flatnonzero(near & (gains > _WORTHWHILE))
                # Windows whose periods don't divide one another must fit side by side in their gcd.
                for other, (budget, period) in enumerate(start.needs):
                    common = np.gcd(periods[at], period)
                    harmonic = (common == period) | (common == periods[at]) | (other == index)
                    at = at[harmonic | (self.bounds[index][at] + budget <= common)]
                moves += [(gains[column], index, column) for column in at]
            for _, index, best in sorted(moves, reverse=True)[: 4 * TABLES]:
                budget, late = self._budget(index, int(periods[best]), int(self.bounds[index][best]))
                if self.tables and not late:
                    self._leaf(self.chosen | {index: (budget, int(periods[best]))}, 0.0, harmonic=False)
                if self.best[1] is not start:
                    break
            else:
                return

    def _children(self, loads: np.ndarray, columns: np.ndarray, spent: float, top: bool) -> list[Any]:
        """For each period that the first row may take: the bound, its column and those left; best first."""
        excess = loads - (least := loads.min(axis=1))[:, None]
        useful = excess < self.best[0] - _TIE - spent - least.sum()
        own, kept = np.flatnonzero(useful[0]), useful.any(axis=0)
        taken, periods = self.periods[columns[own], None], self.periods[columns[kept]]
        harmonic = (taken % periods == 0) | ((periods % taken == 0) & (not top))
        bounds = spent + loads[0, own]
        for row in loads[1:, kept] if len(own) else ():
            bounds += np.where(harmonic, row, np.inf).min(axis=1)
        best_first = (at for at in np.argsort(bounds) if bounds[at] < self.best[0] - _TIE)
        return [(bounds[at], columns[own[at]], columns[kept][harmonic[at]]) for at in best_first]

    def _switches(self, needs: dict[int, Need]) -> float:
        """The load of the switches that windows longer than any gap will cost."""
        shortest = min((period for _, period in needs.values()), default=0)
        gap = shortest - sum(budget for budget, period in needs.values() if period == shortest)
        derived = (
            need for index, need in needs.items() if not self.requests[index].frame and need[1] > shortest
        )
        return (
            sum((budget - 1) // gap * self.switch / period for budget, period in derived) if gap > 0 else 0.0
        )

    def _leaf(self, chosen: dict[int, Need], penalty: float, harmonic: bool = True) -> None:
        needs = [chosen[index] for index in range(len(self.requests))]
        if sum(q / p for q, p in needs) + penalty + harmonic * self._switches(chosen) >= self.best[0] - _TIE:
            return
        length = self.length or math.lcm(*(period for _, period in needs))
        if sum(length // period for _, period in needs) > MAX_WINDOWS:
            penalty += _LATE
        elif penalty < 1:
            served = self._repair(needs, harmonic)
            penalty += _LATE * (not served) + _WORTHWHILE * (not harmonic)
        if (load := sum(budget / period for budget, period in needs) + penalty) < self.best[0]:
            self.best, self.chosen = (
                (load - _WORTHWHILE * (not harmonic), Sized(length, tuple(needs))),
                chosen,
            )

    def _repair(self, needs: list[Need], harmonic: bool) -> bool:
        """Raise derived budgets until their real windows serve; whether they do, or overfill the node."""
        self.tables -= 1
        moving = [index for index, own in enumerate(self.requests) if own.kept is None]
        kept = [own.kept for own in self.requests if own.kept is not None]
        for round_ in range(REPAIRS):
            if sum(Fraction(*need) for need in needs) > 1:
                return harmonic
            if (placed := place([needs[index] for index in moving], self.switch, kept)) is None:
                return False
            if not harmonic and any(own.cycle != needs[index][1] for index, own in zip(moving, placed)):
                return False  # windows that shift from period to period are not worth the gain
            failing = [(i, own) for i, own in zip(moving, placed) if not self._serves(i, needs[i], own)]
            if not failing or any(self.requests[index].frame for index, _ in failing):
                return not failing
            for index, own in failing:
                budget, period = needs[index]
                splits = -(-len(own.spans) * period // own.cycle) - 1
                more = (
                    splits * self.switch
                    if splits * self.switch and not round_
                    else max(self.switch, budget >> 7 << round_)
                )
                needs[index] = budget + max(-(-more // self.tick), 1) * self.tick, period
        return False

    def _serves(self, index: int, need: Need, placed: Placed) -> bool:
        if placed.cycle == need[1] and len(placed.spans) == 1:
            return True  # as it was sized, or as it is stated
        one = Fraction(1)
        return self.requests[index].workload.holds(
            Lane(one, need[1], *placed).supply(one * self.switch).rescaled(one)
        )


@functools.lru_cache(16_384)
def _least(workload: Workload, period: int, bound: int | None) -> int:
    if bound is None:
        bound = int(workload.bounds(np.array([period], object))[0])
    return bound if workload.simple else workload.least(period, bound)
