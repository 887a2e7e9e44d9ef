"""Quick proofs that a level has no allocation, in exact integers."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from jaxopt_ima.solving.exact.parts import only, open_bins, units
from jaxopt_ima.spec.checker import evaluate, plain
from jaxopt_ima.spec.level import LEVELS, Group, Level
from jaxopt_ima.spec.response import in_time

_MOST_BIN_SETS = 200  # each costs a pass over the items


@dataclasses.dataclass(frozen=True)
class Proof:
    """Why a level has no allocation."""

    reason: str
    items: Group  # these alone have no allocation


def quick_proof(level: Level) -> Proof | None:
    """A proof that takes no search, or None."""
    choices = {unit: open_bins(level, unit) for unit in units(level)}
    tests = _contradictory_rules, _fits_no_bin, _demand_exceeds_capacity
    proofs = itertools.chain(*(test(level, choices) for test in tests), _demand_exceeds_deadline(level))
    return next(proofs, None)


def listed(names: Sequence[str], most: int = 12) -> str:
    """Names for a message, cut short after `most`."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _named(level: Level, items: Sequence[int]) -> str:
    return listed([level.items[item] for item in items])


def _contradictory_rules(level: Level, choices: dict[Group, Sequence[int]]) -> Iterator[Proof]:
    unit_of = {item: unit for unit in choices for item in unit}
    for group in level.separate:
        first_of: dict[Group, int] = {}
        for item in group:
            if (other := first_of.setdefault(unit_of[item], item)) != item:
                yield Proof(f"{_named(level, (other, item))} must be both together and apart", unit_of[item])
        bins = set().union(*(choices[unit] for unit in first_of))
        if bins and len(bins) < len(group):
            reason = f"{_named(level, group)} need {len(group)} different {LEVELS[level.kind].bins}"
            yield Proof(f"{reason}, and have {len(bins)} to choose from", sum(first_of, ()))


def _fits_no_bin(level: Level, choices: dict[Group, Sequence[int]]) -> Iterator[Proof]:
    for unit, bins in choices.items():
        if not any(_fits_alone(level, unit, bin_) for bin_ in bins):
            who = _named(level, unit) + (", which must be together, fit" if len(unit) > 1 else " fits")
            reason = f"{who} none of the {LEVELS[level.kind].bins}, even alone"
            if broken := evaluate(only(level, unit), [bins[0] if bins else 0] * len(unit)).violations:
                reason += f"; for example, {broken[0].message}"
            yield Proof(reason, unit)


def _fits_alone(level: Level, unit: Group, bin_: int) -> bool:
    for resource in level.resources:
        if sum(resource.of(item, bin_) for item in unit) > resource.capacity[bin_]:
            return False
    if (timing := level.timing) is None:
        return True
    tasks = sorted(unit, key=timing.order.index) if len(unit) > 1 else unit
    if timing.supplies:
        return in_time([timing.tasks[task] for task in tasks], timing.supplies[bin_])
    finish = itertools.accumulate(timing.wcet[task] for task in tasks)
    return all(end <= timing.deadlines[task] for task, end in zip(tasks, finish))


def _demand_exceeds_capacity(level: Level, choices: dict[Group, Sequence[int]]) -> Iterator[Proof]:
    """The items that are confined to some bins need more than those have."""
    everywhere = frozenset(range(len(level.bins)))
    confined: dict[frozenset[int], list[int]] = {}
    for unit, open_ in choices.items():
        bins = everywhere if len(open_) == len(everywhere) else frozenset(open_)
        confined.setdefault(bins, []).extend(unit)
    smallest_first = sorted(confined.keys() - {everywhere}, key=lambda bins: (len(bins), sorted(bins)))
    for bins in [*smallest_first[:_MOST_BIN_SETS], everywhere]:
        items = [item for others, members in confined.items() if others <= bins for item in members]
        for resource in level.resources:
            name = resource.name
            places = bins if resource.depends_on_bin else (0,)
            demand = {item: min(resource.of(item, bin_) for bin_ in places) for item in items}
            needed, capacity = sum(demand.values()), sum(resource.capacity[bin_] for bin_ in bins)
            if needed <= capacity:
                continue
            largest = sorted(items, key=demand.__getitem__, reverse=True)
            sums = itertools.accumulate(demand[item] for item in largest)
            enough = set(largest[: next(count for count, load in enumerate(sums, 1) if load > capacity)])
            who, where = f"the {level.kind}", f"the {LEVELS[level.kind].bins}"
            if len(bins) < len(level.bins):
                where = listed([level.bins[bin_] for bin_ in sorted(bins)])
                who += f" that are confined to {where}"
            amounts, limit = f"more {name} than can be used in", sum(resource.limit[bin_] for bin_ in bins)
            if len(scales := {resource.unit[bin_] for bin_ in bins}) == 1:
                scale = scales.pop()
                usable = f"{plain(limit * scale)}"
                if needed <= limit:
                    usable = f"in steps of {plain(scale)} only {plain(capacity * scale)}"
                amounts = f"{plain(needed * scale)} of {name}, and {usable} can be used in"
            whole = [item for unit in choices if not enough.isdisjoint(unit) for item in unit]
            yield Proof(f"{who} need {amounts} {where}", tuple(sorted(whole)))


def _demand_exceeds_deadline(level: Level) -> Iterator[Proof]:
    """More work is due by some time than all the partitions can do until then."""
    if (timing := level.timing) is None or timing.supplies:
        return
    by_deadline = sorted(range(len(level.items)), key=timing.deadlines.__getitem__)
    capacities, due, full = sorted(level.time.capacity, reverse=True), 0, 0
    for count, task in enumerate(by_deadline, 1):
        due += timing.wcet[task]
        while capacities and capacities[-1] <= timing.deadlines[task]:
            full += capacities.pop()
        if due > (possible := full + len(capacities) * timing.deadlines[task]):
            reason = f"the tasks due by {plain(timing.exact_deadlines[task])} take {plain(due * timing.unit)}"
            reason += f", and the partitions can do {plain(possible * timing.unit)} by then"
            yield Proof(reason, tuple(sorted(by_deadline[:count])))
