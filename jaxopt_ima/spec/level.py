"""One level of a system in exact integers: items that go into bins, by index in the file's order.

Each resource is scaled to the smallest integers that hold its demands exactly. Loads are then whole
numbers, so rounding a capacity or a deadline down changes no verdict, and units don't change the search.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Literal

from jaxopt_ima.spec.hosting import assumed_supplies
from jaxopt_ima.spec.response import TaskTiming
from jaxopt_ima.spec.supply import Supply, common_unit, whole_units
from jaxopt_ima.spec.windows import in_ticks, reservation_on
from jaxsweep.errors import InputError

if TYPE_CHECKING:  # the kernels import this module, and must not need pydantic
    from jaxopt_ima.spec.system import Delay, Node, Partition, System, Task

Group = tuple[int, ...]
INVERSE_HEADROOM = "inverse_headroom"


@dataclasses.dataclass(frozen=True)
class Resource:
    """An amount that adds up in a bin, such as time or memory. The integers may be of any size."""

    name: str
    weight: Fraction  # its share of utilization
    demand: tuple[tuple[int, ...], ...]  # (items, 1), or (items, bins) where it depends on the bin
    capacity: tuple[int, ...]  # (bins,) the largest load that fits, `cap` applied
    size: tuple[Fraction, ...]  # (bins,) what utilization divides a load by
    limit: tuple[Fraction, ...]  # (bins,) the capacity before rounding
    unit: tuple[Fraction, ...]  # (bins,) a load of 1 in the file's unit

    @property
    def depends_on_bin(self) -> bool:
        """Only on the node level, where some partitions have a period and others don't, or ticks differ."""
        return len(self.demand[0]) > 1

    def of(self, item: int, bin_: int) -> int:
        row = self.demand[item]
        return row[bin_ if len(row) > 1 else 0]


@dataclasses.dataclass(frozen=True)
class Timing:
    """The tasks' times, and what the partitions supply, in integers of `unit`."""

    unit: Fraction  # in the file's unit
    tasks: tuple[TaskTiming, ...]
    exact_deadlines: tuple[Fraction, ...]  # (tasks,) in the file's unit; those of `tasks` are rounded down
    order: tuple[int, ...]  # the tasks' indices, highest priority first
    supplies: tuple[Supply, ...] = ()  # (partitions,) empty where Eq. 1 is the exact test

    @functools.cached_property
    def wcet(self) -> tuple[int, ...]:
        """(tasks,) C. Without `supplies` it equals the level's demand of time."""
        return tuple(task.wcet for task in self.tasks)

    @functools.cached_property
    def deadlines(self) -> tuple[int, ...]:
        """(tasks,) D."""
        return tuple(task.deadline for task in self.tasks)

    @functools.cached_property
    def periods(self) -> tuple[int, ...]:
        """(tasks,) T, with 0 for a task that runs once."""
        return tuple(task.period for task in self.tasks)


@dataclasses.dataclass(frozen=True)
class Level:
    """Tasks into partitions, or partitions into nodes.

    Utilization is the largest, over the bins, of Σ weight · load / size over the resources (Eq. 5, 11). The
    second objective is `cost_unit` times an integer: the sum of Eq. 1's finish times (Eq. 6), or of the
    delays that cross nodes (Eq. 12). On a `periodic` level it is 1 / headroom instead.
    """

    kind: Literal["tasks", "partitions"]
    items: tuple[str, ...]
    bins: tuple[str, ...]
    resources: tuple[Resource, ...]  # time, memory, then the file's further ones, which have no weight
    has_memory: bool  # where memory doesn't count, its demands and its weight are 0
    cost_unit: Fraction
    periodic: bool = False  # on the task level, whether any task has a period
    timing: Timing | None = None  # on the task level
    delays: tuple[tuple[int, int, int], ...] = ()  # (i, j, both directions summed), with i < j
    separate: tuple[Group, ...] = ()  # groups may overlap, here and in `together`
    separate_rules: tuple[str, ...] = ()  # whence each group comes: "separate" or "replicas"
    together: tuple[Group, ...] = ()
    allowed: tuple[tuple[bool, ...], ...] | None = None  # (items, bins); None allows everything
    misfits: frozenset[tuple[int, int]] = frozenset()  # (item, bin) barred in `allowed` by a period alone
    origin: tuple[int, ...] | None = None  # an earlier allocation, with -1 for new items
    max_moves: int | None = None  # how many items may leave their bin in `origin`

    @property
    def time(self) -> Resource:
        return self.resources[0]

    @property
    def memory(self) -> Resource:
        return self.resources[1]

    @property
    def weight(self) -> Fraction:
        """Time's share of utilization."""
        return self.time.weight

    @property
    def cost_name(self) -> str:
        """The name of the second objective, as it is minimised."""
        return INVERSE_HEADROOM if self.periodic else LEVELS[self.kind].cost_name

    def named(self, allocation: Iterable[int]) -> dict[str, str]:
        return {item: self.bins[bin_] for item, bin_ in zip(self.items, allocation, strict=True)}

    def indexed(self, allocation: Mapping[str, str]) -> tuple[int, ...]:
        """Each item's bin, or -1 where `allocation` gives it none of this level's bins."""
        index = {name: position for position, name in enumerate(self.bins)}
        return tuple(index.get(allocation.get(item, ""), -1) for item in self.items)


def reported(cost_name: str, cost: float) -> tuple[str, float]:
    """A second objective's name and value as users see them. Its own inverse, as to the value."""
    return (
        ("headroom", 1 / cost if cost else math.inf) if cost_name == INVERSE_HEADROOM else (cost_name, cost)
    )


def task_timings(system: System, unit: Fraction) -> tuple[TaskTiming, ...]:
    """The tasks in integers of `unit`. Their ranks count from 0, and are equal only for equal priorities."""
    sign = 1 if system.priority_order == "smallest-first" else -1
    keys = [
        (task.due, index) if task.priority is None else (sign * Fraction(task.priority), 0)
        for index, task in enumerate(system.tasks)
    ]
    ranks = {key: rank for rank, key in enumerate(sorted(set(keys)))}
    timings = []
    for task, key in zip(system.tasks, keys):
        wcet, period, deadline, jitter, blocking, offset = whole_units(task_times(task), unit)
        timings.append(
            TaskTiming(
                wcet, period, deadline, ranks[key], jitter, blocking, offset if task.at_window else None
            )
        )
    return tuple(timings)


def task_times(task: Task) -> tuple[Any, ...]:
    """All that a unit of time must divide."""
    return task.wcet, task.period or 0, task.due, task.jitter, task.blocking, task.offset


def task_level(system: System, supplies: Sequence[Supply] | None = None) -> Level:
    """Tasks into partitions, which get these `supplies`; by default `assumed_supplies`.

    Replicas are kept in different partitions.
    """
    tasks, partitions = system.tasks, system.partitions
    if not tasks:
        raise InputError("the system has no tasks, so it has no task level")
    _require_sizes(system)
    supplies = assumed_supplies(system) if supplies is None else supplies
    periodic = any(task.period for task in tasks)
    frames = [supply.budget * supply.unit for supply in supplies]
    if periodic:
        # Σ C·P/T ≤ Q, divided by P: a task's demand is then the same in every partition.
        rates = [
            [Fraction(task.wcet) / Fraction(task.period) if task.period else Fraction(0)] for task in tasks
        ]
        usable = [supply.unit * supply.total * supply.period / supply.cycle for supply in supplies]
        time = _resource("time", rates, frames, partitions, [s.period * s.unit for s in supplies], usable)
    else:
        usable = [supply.usable * supply.unit for supply in supplies]
        time = _resource("time", [[task.wcet] for task in tasks], frames, partitions, usable=usable)
    if simple := _follows_equation_1(tasks, supplies):
        unit = common_unit(task.wcet for task in tasks)
    else:
        unit = common_unit([*itertools.chain(*map(task_times, tasks)), *(supply.unit for supply in supplies)])
    timings = task_timings(system, unit)
    order = tuple(sorted(range(len(tasks)), key=lambda task: timings[task].rank))
    rescaled = () if simple else tuple(supply.rescaled(unit) for supply in supplies)
    timing = Timing(unit, timings, tuple(Fraction(task.due) for task in tasks), order, rescaled)
    level = _level("tasks", system, tasks, partitions, time, unit / len(tasks))
    level = _separating(level, "replicas", _groups(system.replicas, level.items))
    level = dataclasses.replace(level, timing=timing, periodic=periodic)
    tied = {
        index: task.period for index, task in enumerate(timings) if task.period and task.offset is not None
    }
    return _barring(level, tied, lambda period: [supply.arrivals(period) is None for supply in rescaled])


def _require_sizes(system: System) -> None:
    if system.derived:
        raise InputError(
            "the system leaves frames or amounts to be derived, so its levels can't be taken one by one: "
            "use `solve`, or state them"
        )


def _follows_equation_1(tasks: Sequence[Task], supplies: Sequence[Supply]) -> bool:
    """Whether each task finishes just after its own time and that of the tasks above it."""
    if any(
        task.period or task.jitter or task.blocking or task.offset or not task.at_window for task in tasks
    ):
        return False
    tied = tasks[0].priority is not None and len({task.priority for task in tasks}) < len(tasks)
    return not tied and all(s.cycle == s.period and all(start == 0 for start, _ in s.spans) for s in supplies)


def partition_level(system: System, tasks: Sequence[int] | Mapping[str, str] | None = None) -> Level:
    """Partitions into nodes.

    Given the allocation of the `tasks`, messages count as delays, and holders of replicas are kept apart.
    """
    partitions, nodes = system.partitions, system.nodes
    if not nodes:
        raise InputError("the system has no nodes, so it has no partition level")
    _require_sizes(system)
    names, index = [task.name for task in system.tasks], {row.name: at for at, row in enumerate(partitions)}
    if isinstance(tasks, Mapping):
        tasks = [index.get(tasks.get(name, ""), -1) for name in names]
    holder = {} if tasks is None else dict(zip(names, map(int, tasks)))
    delays, unit = _delays([*system.delays, *(system.messages if holder else ())], index | holder)
    level = _level("partitions", system, partitions, nodes, _node_time(partitions, nodes), unit)
    clocks = [(Fraction(node.frame or 0), Fraction(node.tick or 0)) for node in nodes]
    level = _barring(
        dataclasses.replace(level, delays=delays),
        {index: Fraction(row.period) for index, row in enumerate(partitions) if row.period and row.frame},
        lambda period: [bool(frame % period or (tick and period % tick)) for frame, tick in clocks],
    )
    holders = [{holder[task] for task in group} - {-1} for group in system.replicas if holder]
    groups = sorted({tuple(sorted(group)) for group in holders if len(group) > 1})
    return _separating(level, "replicas", groups)


@dataclasses.dataclass(frozen=True)
class LevelKind:
    """What tells the two levels apart. `items` and `bins` are tables of a System, and words for messages."""

    items: str
    bins: str
    cost_name: str  # of the second objective
    build: Callable[[System], Level]

    @property
    def title(self) -> str:
        """Such as "Tasks to partitions"."""
        return f"{self.items.capitalize()} to {self.bins}"


LEVELS = {
    "tasks": LevelKind("tasks", "partitions", "mean_finish_time", task_level),
    "partitions": LevelKind("partitions", "nodes", "communication_delay", partition_level),
}


def kinds_of(system: System) -> list[str]:
    """The names of the levels that `system` has, the lower first."""
    return [name for name, kind in LEVELS.items() if getattr(system, name) and getattr(system, kind.bins)]


def _node_time(partitions: Sequence[Partition], nodes: Sequence[Node]) -> Resource:
    """What each partition takes of each node's major frame."""
    frames, kinds = (
        [Fraction(node.frame or 0) for node in nodes],
        {(node.frame, node.tick): node for node in nodes},
    )
    with_period = {bool(row.period) for row in partitions}
    if len(with_period) == 1 and len({tick for _, tick in kinds}) == 1:
        shares = [
            [in_ticks(row.frame or Fraction(0), nodes[0].tick) / Fraction(row.period or 1)]
            for row in partitions
        ]
        return _resource("time", shares, frames, nodes, frames if with_period.pop() else None)
    columns = {}
    for kind, node in kinds.items():
        budgets = (reservation_on(node, row) for row in partitions)
        columns[kind] = [frame * Fraction(node.frame or 0) / period for frame, period in budgets]
    return _resource("time", list(zip(*(columns[node.frame, node.tick] for node in nodes))), frames, nodes)


def _resource(
    name: str,
    demand: Sequence[Sequence[Any]],
    sizes: Sequence[Fraction],
    bins: Sequence[Partition | Node],
    factors: Sequence[Fraction] | None = None,
    usable: Sequence[Fraction] | None = None,
) -> Resource:
    """An item's load in a bin, in the unit of `sizes` and `usable`, is its demand times the bin's factor."""
    unit = common_unit(itertools.chain.from_iterable(demand))
    units = tuple(unit * factor for factor in factors or [Fraction(1)] * len(bins))
    size = tuple(whole / one for whole, one in zip(sizes, units))
    limits = (min(whole * Fraction(row.cap), most) for whole, row, most in zip(sizes, bins, usable or sizes))
    limit = tuple(most / one for most, one in zip(limits, units))
    whole = tuple(whole_units(row, unit) for row in demand)
    return Resource(name, Fraction(0), whole, tuple(map(int, limit)), size, limit, units)


def _level(
    kind: Literal["tasks", "partitions"],
    system: System,
    items: Sequence[Task | Partition],
    bins: Sequence[Partition | Node],
    time: Resource,
    cost_unit: Fraction,
) -> Level:
    """What both levels have alike."""
    names, bin_names = tuple(item.name for item in items), tuple(row.name for row in bins)
    has_memory = items[0].memory is not None and bins[0].memory is not None
    demand = [[(has_memory and item.memory) or 0] for item in items]
    sizes = [Fraction((has_memory and row.memory) or 1) for row in bins]
    anywhere = (True,) * len(bins)
    rows = {
        own: tuple(map(set(own).__contains__, bin_names)) for own in {item.allowed for item in items} if own
    }
    allowed = tuple(rows[item.allowed] if item.allowed else anywhere for item in items)
    weight = Fraction(getattr(system.weights, kind) if has_memory else 1)
    weighted = [(time, weight), (_resource("memory", demand, sizes, bins), 1 - weight)]
    offered = set(system.resource_names(bins)) - {"memory"}
    for name in filter(offered.__contains__, system.resource_names(items)):
        needs, has = [[item.amount(name)] for item in items], [Fraction(row.amount(name)) for row in bins]
        weighted.append((_resource(name, needs, has, bins), Fraction(0)))
    level = Level(
        kind=kind,
        items=names,
        bins=bin_names,
        resources=tuple(dataclasses.replace(resource, weight=share) for resource, share in weighted),
        has_memory=has_memory,
        cost_unit=cost_unit,
        together=_groups(system.together, names),
        allowed=None if all(map(all, rows.values())) else allowed,
    )
    return _separating(level, "separate", _groups(system.separate, names))


def _groups(groups: Iterable[Sequence[str]], names: Sequence[str]) -> tuple[Group, ...]:
    """Those of `groups` that are made of `names`, by index."""
    index = {name: position for position, name in enumerate(names)}
    return tuple(tuple(index[name] for name in group) for group in groups if group[0] in index)


def _separating(level: Level, rule: str, groups: Sequence[Group]) -> Level:
    rules = level.separate_rules + (rule,) * len(groups)
    return dataclasses.replace(level, separate=(*level.separate, *groups), separate_rules=rules)


def _delays(
    rows: Sequence[Delay], index: Mapping[str, int]
) -> tuple[tuple[tuple[int, int, int], ...], Fraction]:
    """`index` gives the partition at each end: its own, or a task's; -1 for none."""
    exact = {delay: Fraction(delay) for delay in {row.delay for row in rows}}
    unit = common_unit(exact.values())
    whole = dict(zip(exact, whole_units(exact.values(), unit)))
    totals: dict[tuple[int, int], int] = {}
    for row in rows:
        first, second = sorted((index[row.source], index[row.to]))
        if 0 <= first != second and row.delay:
            totals[first, second] = totals.get((first, second), 0) + whole[row.delay]
    return tuple((*pair, total) for pair, total in sorted(totals.items())), unit


def _barring(level: Level, periods: Mapping[int, Any], unsuited: Callable[[Any], list[bool]]) -> Level:
    """Keep each item of `periods` out of the bins that are `unsuited` to its period."""
    barred = {period: bins for period in set(periods.values()) if any(bins := unsuited(period))}
    allowed, misfits = list(level.allowed or ((True,) * len(level.bins),) * len(level.items)), set()
    for item, period in periods.items():
        if period in barred:
            misfits |= {(item, bin_) for bin_, no in enumerate(barred[period]) if no and allowed[item][bin_]}
            allowed[item] = tuple(fits and not no for fits, no in zip(allowed[item], barred[period]))
    return (
        dataclasses.replace(level, allowed=tuple(allowed), misfits=frozenset(misfits)) if misfits else level
    )
