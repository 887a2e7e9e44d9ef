"""Every set of items that one bin can hold, in exact integers.

Sets grow one item at a time, by falling priority. Only the newcomer needs a test, and a set that breaks a
rule is never extended. Deadlines that Eq. 1 doesn't decide are judged on the finished sets.
"""

import dataclasses
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from jaxopt_ima.solving.budget import Budget
from jaxopt_ima.solving.exact.deadlines import judged_sets
from jaxopt_ima.solving.exact.parts import move_limit, open_bins, priority_order
from jaxopt_ima.spec.level import Level


@dataclasses.dataclass(frozen=True)
class Contents:
    """(sets,) each."""

    mask: np.ndarray  # a bit for each unit that has a choice of bins
    load: np.ndarray  # utilization times `divisor`
    cost: np.ndarray  # this bin's part of the level's; on a periodic level 1 / its headroom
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
    if level.periodic:
        return 2**29  # of the ranks that stand for headrooms
    if level.timing:
        return len(level.items) * sum(level.timing.wcet)
    return sum(delay for *_, delay in level.delays)


def contents(level: Level, bin_: int, bits: Mapping[int, int], held: set[int], budget: Budget) -> Contents:
    """`bits` gives the bit of each item that has a choice; `held` are the items that can only lie here."""
    timing, limit = level.timing, move_limit(level)
    possible = held | {item for item in bits if bin_ in open_bins(level, [item])}
    items = [item for item in priority_order(level) if item in possible]
    sizes = [(resource.weight, resource.size[bin_]) for resource in level.resources]
    rates = [weight / size if size else Fraction(0) for weight, size in sizes]
    divisor = math.lcm(*(rate.denominator for rate in rates))
    factors = [int(rate * divisor) for rate in rates]
    totals = [sum(resource.of(item, bin_) for item in items) + 1 for resource in level.resources]
    wide = integers(max(2**31, divisor, sum((factor + 1) * total for factor, total in zip(factors, totals))))
    costly = integers(max(2**31, largest_cost(level)))
    kinds: dict[str | int, Any] = {"mask": np.int64, "moves": np.int32, "clock": costly, "cost": costly}
    kinds |= dict.fromkeys(range(len(factors)), wide)  # the load of each resource
    sets = {name: np.zeros(1, kind) for name, kind in kinds.items()}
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
        for index, resource in enumerate(level.resources):
            new[index] += resource.of(item, bin_)
            fits &= new[index] <= resource.capacity[bin_]
        for other in conflicts[item].intersection(earlier):
            fits &= ~holds(other)
        if limit is not None and level.origin:
            new["moves"] += 0 <= level.origin[item] != bin_
            fits &= new["moves"] <= limit
        for other, delay in delays.get(item, ()):
            new["cost"][~holds(other)] += delay  # Eq. 12; the later of the two pays
        if timing and not level.periodic:
            new["clock"] += timing.wcet[item]  # Eq. 1
            new["cost"] += new["clock"]  # Eq. 6
        if timing and not timing.supplies:
            fits &= new["clock"] <= timing.deadlines[item]
        new["mask"] = new["mask"] | bit
        sets = {name: np.concatenate([sets[name][stays], new[name][fits]]) for name in sets}
        seen |= bit
        earlier.append(item)

    # A unit is here whole, or not at all.
    barred = sum({bits[item] for item in bits.keys() - set(items)})
    load: Any = sum(factor * sets[index] for index, factor in enumerate(factors))
    whole = sets["mask"] & barred == 0
    found = Contents(sets["mask"], load, sets["cost"], sets["moves"], divisor).where(whole)
    if not timing or not timing.supplies or not items:
        return found
    tasks, own_bits = [timing.tasks[item] for item in items], [bits.get(item, 0) for item in items]
    fits, ratio = judged_sets(tasks, own_bits, found.mask, timing.supplies[bin_], budget)
    return (dataclasses.replace(found, cost=ratio) if level.periodic else found).where(fits)
