"""Every set of items that one bin can hold, in exact integers.

Sets grow one item at a time, by falling priority. A task delays none above it, so only the newcomer needs
a test, and a set that breaks a rule is never extended.
"""

import dataclasses
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from jaxopt_ima.solving.budget import Budget
from jaxopt_ima.solving.exact.parts import move_limit, open_bins, priority_order
from jaxopt_ima.spec.level import Level
from jaxopt_ima.spec.response import response_times

_VECTOR_ROUNDS = 40  # of the response-time iteration; the few sets that need more get it one by one


@dataclasses.dataclass(frozen=True)
class Contents:
    """(sets,) each."""

    mask: np.ndarray  # a bit for each unit that has a choice of bins
    load: np.ndarray  # utilization times `divisor`
    cost: np.ndarray  # this bin's part of the level's
    moves: np.ndarray
    divisor: int

    def where(self, chosen: np.ndarray) -> "Contents":
        return Contents(
            self.mask[chosen], self.load[chosen], self.cost[chosen], self.moves[chosen], self.divisor
        )

    def below(self, utilization: Fraction) -> "Contents":
        return self.where(self.load < math.ceil(utilization * self.divisor))

    @property
    def utilization(self) -> np.ndarray:
        """Rounded, so only to order the search."""
        return (self.load / self.divisor).astype(float)


def integers(largest: int) -> Any:
    """The narrowest type that holds `largest`."""
    return next((kind for kind in (np.int16, np.int32, np.int64) if largest <= np.iinfo(kind).max), object)


def largest_cost(level: Level) -> int:
    if level.timing:
        return len(level.items) * sum(level.timing.wcet)
    return sum(delay for *_, delay in level.delays)


def contents(level: Level, bin_: int, bits: Mapping[int, int], held: set[int], budget: Budget) -> Contents:
    """`bits` gives the bit of each item that has a choice; `held` are the items that can only lie here."""
    timing, limit = level.timing, move_limit(level)
    possible = held | {item for item in bits if bin_ in open_bins(level, [item])}
    items = [item for item in priority_order(level) if item in possible]
    resources = {"time": level.time, "memory": level.memory}
    rates = level.weight / level.time.size[bin_], (1 - level.weight) / level.memory.size[bin_]
    divisor = math.lcm(*(rate.denominator for rate in rates))
    factors = [int(rate * divisor) for rate in rates]
    totals = [sum(resource.of(item, bin_) for item in items) + 1 for resource in resources.values()]
    wide = integers(max(2**31, divisor, sum((factor + 1) * total for factor, total in zip(factors, totals))))
    costly = integers(max(2**31, largest_cost(level)))
    kinds = {"mask": np.int64, "moves": np.int32, "time": wide, "memory": wide}
    sets = {name: np.zeros(1, kind) for name, kind in (kinds | {"clock": costly, "cost": costly}).items()}
    delays: dict[int, list[tuple[int, int]]] = {}
    for first, second, delay in level.delays:
        delays.setdefault(second, []).append((first, delay))
    conflicts: dict[int, set[int]] = {item: set() for item in items}
    for group in level.separate:
        for item in conflicts.keys() & group:
            conflicts[item].update(group)

    seen, earlier = 0, list[int]()
    for item in items:
        bit = bits.get(item, 0)
        takes = sets["mask"] & bit == bit if seen & bit else np.ones(len(sets["mask"]), bool)
        stays = takes if bit & ~seen else ~takes
        new = {name: values[takes] for name, values in sets.items()}
        budget.spend(len(takes) * 3e-8)

        def holds(other: int, mask: np.ndarray = new["mask"]) -> np.ndarray:
            return mask & bits[other] != 0 if other in bits else np.full(len(mask), other in held)

        fits = np.ones(len(new["mask"]), bool)
        for name, resource in resources.items():
            new[name] += resource.of(item, bin_)
            fits &= new[name] <= resource.capacity[bin_]
        for other in conflicts[item].intersection(earlier):
            fits &= ~holds(other)
        if limit is not None and level.origin:
            new["moves"] += 0 <= level.origin[item] != bin_
            fits &= new["moves"] <= limit
        for other, delay in delays.get(item, ()):
            new["cost"][~holds(other)] += delay  # Eq. 12; the later of the two pays
        if timing:
            new["clock"] += timing.wcet[item]  # Eq. 1
            new["cost"] += new["clock"]  # Eq. 6
            fits &= new["clock"] <= timing.deadlines[item]
        if level.periodic and fits.any():
            above = {other: bits.get(other, 0) for other in earlier}
            fits[fits] = _meets_deadline(level, item, bin_, above, new["mask"][fits], budget)
        new["mask"] = new["mask"] | bit
        sets = {name: np.concatenate([sets[name][stays], new[name][fits]]) for name in sets}
        seen |= bit
        earlier.append(item)

    # A unit is here whole, or not at all.
    barred = sum({bits[item] for item in bits.keys() - set(items)})
    load = factors[0] * sets["time"] + factors[1] * sets["memory"]
    whole = sets["mask"] & barred == 0
    return Contents(sets["mask"], load, sets["cost"], sets["moves"], divisor).where(whole)


def _meets_deadline(
    level: Level, task: int, bin_: int, above: Mapping[int, int], masks: np.ndarray, budget: Budget
) -> np.ndarray:
    """For each set of the tasks `above`, given with their bits: `response_time`'s verdict on `task`."""
    timing = level.timing
    assert timing is not None
    supply, period, deadline = (
        timing.supplies[bin_].total,
        timing.supplies[bin_].period,
        timing.deadlines[task],
    )
    most = timing.wcet[task] + sum(
        -(-deadline // timing.periods[other]) * timing.wcet[other] for other in above
    )
    kind = integers(max(2**31, *timing.periods, deadline, most + (most // supply + 1) * period))
    by_period: dict[int, np.ndarray] = {}
    for other, bit in above.items():
        summed = by_period.setdefault(timing.periods[other], np.zeros(len(masks), kind))
        summed[masks & bit == bit] += timing.wcet[other]

    verdict, open_ = np.zeros(len(masks), bool), np.arange(len(masks))
    span = np.ones(len(masks), kind)
    for _ in range(_VECTOR_ROUNDS):
        budget.spend(len(open_) * (len(by_period) + 2) * 5e-9)
        work = np.full(len(open_), timing.wcet[task], kind)
        for every, summed in by_period.items():
            work -= -span // every * summed[open_]
        needed = work - (-work // supply) * (period - supply)
        verdict[open_[needed <= span]] = True
        going = (needed > span) & (needed <= deadline)
        open_, span = open_[going], needed[going]
        if not len(open_):
            break
    for index in open_:
        budget.spend(1e-4)
        higher = [other for other, bit in above.items() if masks[index] & bit == bit]
        finish = response_times([timing.tasks[one] for one in (*higher, task)], timing.supplies[bin_])[-1]
        verdict[index] = finish is not None and finish <= deadline
    return verdict
