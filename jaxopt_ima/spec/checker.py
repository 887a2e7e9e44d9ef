"""One level's objectives (MSQ-MODE's Eq. 5, 6, 11, 12) and broken rules, in exact arithmetic on the host."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any

from jaxopt_ima.spec.level import Level, Resource
from jaxopt_ima.spec.response import headroom, response_times
from jaxsweep.errors import InputError

LEAST_HEADROOM = Fraction(1, 10**9)  # stands for none at all, so that its inverse is finite


def plain(number: Fraction) -> int | float:
    """For JSON and for people: an exact integer where the number is whole."""
    return number.numerator if number.denominator == 1 else float(number)


@dataclasses.dataclass(frozen=True)
class Violation:
    """One broken rule."""

    rule: str  # such as time, memory, deadline or separate; the manual lists them
    items: tuple[str, ...]
    bin: str | None
    excess: Fraction | None  # in the file's unit, or a count of items; None for a task that never finishes
    message: str
    severity: float = 1.0  # the excess as a share of its limit, to compare rules of different units

    def document(self) -> dict[str, Any]:
        """One of the `violations` in `check --json`."""
        place = {"rule": self.rule, "items": list(self.items), "in": self.bin}
        return place | {
            "excess": None if self.excess is None else plain(self.excess),
            "message": self.message,
        }


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """All that follows from one allocation of one level."""

    allocation: tuple[int, ...]
    members: tuple[tuple[int, ...], ...]  # each bin's items; tasks by falling priority
    loads: tuple[tuple[int, ...], ...]  # (resources, bins) in the level's integers
    utilizations: tuple[Fraction, ...]  # (bins,)
    cost: Fraction  # mean finish time or communication delay, in the file's unit; or 1 / headroom
    finish: tuple[int | None, ...]  # (tasks,) response times in the timing's unit; None if unbounded
    violations: tuple[Violation, ...]

    @property
    def time_loads(self) -> tuple[int, ...]:
        return self.loads[0]

    @property
    def memory_loads(self) -> tuple[int, ...]:
        return self.loads[1]

    @property
    def feasible(self) -> bool:
        return not self.violations

    @property
    def utilization(self) -> Fraction:
        return max(self.utilizations)

    @property
    def objectives(self) -> tuple[float, float]:
        return float(self.utilization), float(self.cost)

    @property
    def severity(self) -> float:
        """Ranks infeasible allocations; the lower, the nearer to feasible."""
        return sum(violation.severity for violation in self.violations)


def evaluate(level: Level, allocation: Iterable[int]) -> Evaluation:
    """Objectives and broken rules of an allocation by index. An item in bin -1 counts as unplaced."""
    places = tuple(map(int, allocation.tolist() if hasattr(allocation, "tolist") else allocation))
    if len(places) != len(level.items) or not -1 <= min(places) <= max(places) < len(level.bins):
        raise InputError(f"an allocation needs {len(level.items)} indices from 0 to {len(level.bins) - 1}")
    members: list[list[int]] = [[] for _ in level.bins]
    for item in level.timing.order if level.timing else range(len(places)):
        if places[item] >= 0:
            members[places[item]].append(item)
    loads = tuple(_loads(resource, members) for resource in level.resources)
    weighted = [(resource, own) for resource, own in zip(level.resources, loads) if resource.weight]
    utilizations = tuple(
        sum(
            (r.weight * own[bin_] / r.size[bin_] for r, own in weighted if own[bin_] and r.size[bin_]),
            Fraction(0),
        )
        for bin_ in range(len(members))
    )
    cost, finish = _timed(level, members)
    cost += level.cost_unit * sum(
        delay for first, second, delay in level.delays if places[first] != places[second]
    )
    violations = (
        *(
            found
            for resource, own in zip(level.resources, loads)
            for found in _overloads(level, resource, own, members)
        ),
        *_late_tasks(level, places, finish),
        *_broken_groups(level, places),
        *_misplaced(level, places),
    )
    return Evaluation(places, tuple(map(tuple, members)), loads, utilizations, cost, finish, violations)


def _loads(resource: Resource, members: Sequence[Sequence[int]]) -> tuple[int, ...]:
    demand, stride = resource.demand, resource.depends_on_bin
    return tuple(sum([demand[item][bin_ * stride] for item in held]) for bin_, held in enumerate(members))


def _timed(level: Level, members: Sequence[Sequence[int]]) -> tuple[Fraction, tuple[int | None, ...]]:
    """The task level's second objective, and the times that must meet the deadlines."""
    if (timing := level.timing) is None:
        return Fraction(0), ()
    finish: list[int | None] = [None] * len(timing.tasks)
    total, factors = 0, []
    for partition, held in enumerate(members):
        tasks = [timing.tasks[task] for task in held]
        clocks = list(itertools.accumulate(task.wcet for task in tasks))  # Eq. 1
        total += sum(clocks)  # Eq. 6
        for task, end in zip(
            held, response_times(tasks, timing.supplies[partition]) if timing.supplies else clocks
        ):
            finish[task] = end
        if level.periodic and tasks:
            factors.append(headroom(tasks, timing.supplies[partition]))
    cost = (
        1 / max(min(factors, default=Fraction(0)), LEAST_HEADROOM)
        if level.periodic
        else total * level.cost_unit
    )
    return cost, tuple(finish)


def _overloads(
    level: Level, resource: Resource, loads: Sequence[int], members: Sequence[Sequence[int]]
) -> Iterator[Violation]:
    rule = resource.name
    for bin_, load in enumerate(loads):
        if load > resource.capacity[bin_]:
            name, unit = level.bins[bin_], resource.unit[bin_]
            used, limit = load * unit, resource.limit[bin_] * unit
            has = "has" if resource.limit[bin_] == resource.size[bin_] else "may use"
            message = f"{name} needs {plain(used)} of {rule} and {has} {plain(limit)}"
            message += f": {plain(used - limit)} too much"
            items = tuple(level.items[item] for item in members[bin_])
            yield Violation(
                rule, items, name, used - limit, message, float(used / limit - 1) if limit else 1.0
            )


def _late_tasks(level: Level, places: Sequence[int], finish: Sequence[int | None]) -> Iterator[Violation]:
    if (timing := level.timing) is None:
        return
    for task, (ticks, deadline) in enumerate(zip(finish, timing.deadlines)):
        if (ticks is not None and ticks <= deadline) or places[task] < 0:
            continue
        name, holder, due = level.items[task], level.bins[places[task]], timing.exact_deadlines[task]
        if ticks is None:
            message = f"{name} may never finish in {holder}, which lacks the time for it and those above"
            yield Violation("deadline", (name,), holder, None, message)
        else:
            end = ticks * timing.unit
            message = f"{name} finishes at {plain(end)} in {holder}, {plain(end - due)} after its deadline"
            yield Violation("deadline", (name,), holder, end - due, message, float(1 - due / end))


def _broken_groups(level: Level, places: Sequence[int]) -> Iterator[Violation]:
    replicas = "are replicas" if level.kind == "tasks" else "hold replicas of one task"
    reasons = {"separate": "must be separate", "replicas": replicas}
    for rule, group in zip(level.separate_rules, level.separate):
        if len({places[item] for item in group}) == len(group):
            continue
        for bin_, names in _by_bin(level, places, group).items():
            if len(names) > 1:
                message = f"{', '.join(names)} share {bin_}, but {reasons[rule]}"
                yield Violation(rule, tuple(names), bin_, Fraction(len(names) - 1), message, len(names) - 1)
    for group in level.together:
        if len(spread := _by_bin(level, places, group)) > 1:
            members = tuple(level.items[item] for item in group)
            strays = sum(map(len, spread.values())) - max(map(len, spread.values()))
            message = f"{', '.join(members)} must be together, but lie in {', '.join(spread)}"
            yield Violation("together", members, None, Fraction(strays), message, strays)


def _by_bin(level: Level, places: Sequence[int], group: Sequence[int]) -> dict[str, list[str]]:
    spread: dict[str, list[str]] = {}
    for item in group:
        if places[item] >= 0:
            spread.setdefault(level.bins[places[item]], []).append(level.items[item])
    return spread


def _misplaced(level: Level, places: Sequence[int]) -> Iterator[Violation]:
    if -1 in places:
        names = tuple(name for name, bin_ in zip(level.items, places) if bin_ < 0)
        message = f"placed nowhere: {', '.join(names[:20])}{', ...' if names[20:] else ''}"
        yield Violation("unplaced", names, None, Fraction(len(names)), message, len(names))
    for item, bin_ in enumerate(places if level.allowed else ()):
        name, holder = level.items[item], level.bins[bin_]
        if (item, bin_) in level.misfits:
            message = f"the period of {name} doesn't divide the frame of {holder} in whole ticks"
            if level.timing:
                message = f"{name} has release: window, and its period is no multiple of that of {holder}"
            yield Violation("periods", (name,), holder, Fraction(1), message)
        elif level.allowed and bin_ >= 0 and not level.allowed[item][bin_]:
            yield Violation("allowed", (name,), holder, Fraction(1), f"{name} is not allowed in {holder}")
    if level.origin is not None and level.max_moves is not None:
        moved = tuple(name for name, old, new in zip(level.items, level.origin, places) if 0 <= old != new)
        if (excess := len(moved) - level.max_moves) > 0:
            message = f"{len(moved)} {level.kind} move, and at most {level.max_moves} may"
            yield Violation("moves", moved, None, Fraction(excess), message, excess)
