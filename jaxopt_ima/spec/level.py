"""One level of a system in exact integers: items that go into bins, by index in the file's order.

Each resource is scaled to the smallest integers that hold its demands exactly. Loads are then whole
numbers, so rounding a capacity or a deadline down changes no verdict, and units don't change the search.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Literal

from jaxopt_ima.spec.system import Node, Partition, System, Task
from jaxsweep.errors import InputError

Group = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Resource:
    """Time or memory. The integers may be of any size."""

    demand: tuple[tuple[int, ...], ...]  # (items, 1), or (items, bins) where it depends on the bin
    capacity: tuple[int, ...]  # (bins,) the largest load that fits, `cap` applied
    size: tuple[Fraction, ...]  # (bins,) what utilization divides a load by
    limit: tuple[Fraction, ...]  # (bins,) the capacity before rounding
    unit: tuple[Fraction, ...]  # (bins,) a load of 1 in the file's unit

    @property
    def depends_on_bin(self) -> bool:
        """True only on the node level, where some partitions have a period and others don't."""
        return len(self.demand[0]) > 1

    def of(self, item: int, bin_: int) -> int:
        row = self.demand[item]
        return row[bin_ if len(row) > 1 else 0]


@dataclasses.dataclass(frozen=True)
class Timing:
    """When tasks finish, in ticks. For tasks that run once, `wcet` equals the level's time demand."""

    tick: Fraction  # in the file's unit
    wcet: tuple[int, ...]  # (tasks,) C
    deadlines: tuple[int, ...]  # (tasks,) D, rounded down
    exact_deadlines: tuple[Fraction, ...]  # (tasks,) in the file's unit
    order: tuple[int, ...]  # the tasks' indices, highest priority first
    periods: tuple[int, ...] = ()  # (tasks,) T; empty where tasks run once, like the next two
    supply: tuple[int, ...] = ()  # (partitions,) Q, at most P
    supply_periods: tuple[int, ...] = ()  # (partitions,) P


@dataclasses.dataclass(frozen=True)
class Level:
    """Tasks into partitions, or partitions into nodes.

    Utilization is the largest, over the bins, of weight · time load / size + (1 − weight) · memory load /
    size (Eq. 5, 11). The second objective is `cost_unit` times an integer: the sum of Eq. 1's finish times
    (Eq. 6), or of the delays that cross nodes (Eq. 12).
    """

    kind: Literal["tasks", "partitions"]
    items: tuple[str, ...]
    bins: tuple[str, ...]
    time: Resource
    memory: Resource  # where memory doesn't count, demands are 0, sizes 1 and `weight` is 1
    has_memory: bool
    weight: Fraction
    cost_unit: Fraction
    timing: Timing | None = None  # on the task level
    delays: tuple[tuple[int, int, int], ...] = ()  # (i, j, both directions summed), with i < j
    separate: tuple[Group, ...] = ()  # groups may overlap, here and in `together`
    separate_rules: tuple[str, ...] = ()  # whence each group comes: "separate", "replicas" or "periods"
    together: tuple[Group, ...] = ()
    allowed: tuple[tuple[bool, ...], ...] | None = None  # (items, bins); None allows everything
    misfits: frozenset[tuple[int, int]] = frozenset()  # (item, bin) barred in `allowed` by a period alone
    origin: tuple[int, ...] | None = None  # an earlier allocation, with -1 for new items
    max_moves: int | None = None  # how many items may leave their bin in `origin`

    @property
    def periodic(self) -> bool:
        """Whether response times, not Eq. 1's finish times, must meet the deadlines."""
        return bool(self.timing and self.timing.periods)

    @property
    def cost_name(self) -> str:
        """The name of the second objective."""
        return LEVELS[self.kind].cost_name

    def named(self, allocation: Iterable[int]) -> dict[str, str]:
        return {item: self.bins[bin_] for item, bin_ in zip(self.items, allocation, strict=True)}

    def indexed(self, allocation: Mapping[str, str]) -> tuple[int, ...]:
        """Each item's bin, or -1 where `allocation` gives it none of this level's bins."""
        index = {name: position for position, name in enumerate(self.bins)}
        return tuple(index.get(allocation.get(item, ""), -1) for item in self.items)


def task_level(system: System) -> Level:
    """Tasks into partitions. Replicas are kept in different partitions."""
    tasks, partitions = system.tasks, system.partitions
    if not tasks:
        raise InputError("the system has no tasks, so it has no task level")
    wcet = [Fraction(task.wcet) for task in tasks]
    frames = [Fraction(partition.frame) for partition in partitions]
    periods = [Fraction(task.period) for task in tasks if task.period]
    supply_periods = [_supply_period(system, partition) for partition in partitions] if periods else []
    supply = list(map(min, frames, supply_periods))
    if periods:
        # Σ C·P/T ≤ Q, divided by P: a task's demand is then the same in every partition.
        time = _resource([[c / t] for c, t in zip(wcet, periods)], frames, partitions, supply_periods)
    else:
        time = _resource([[c] for c in wcet], frames, partitions)
    tick = common_unit([*wcet, *periods, *supply, *supply_periods])
    deadlines = tuple(Fraction(task.deadline or task.period or 0) for task in tasks)
    ranks = deadlines if tasks[0].priority is None else [-Fraction(task.priority or 0) for task in tasks]
    timing = Timing(
        tick=tick,
        wcet=_whole(wcet, tick),
        deadlines=_whole(deadlines, tick),
        exact_deadlines=deadlines,
        order=tuple(sorted(range(len(tasks)), key=ranks.__getitem__)),
        periods=_whole(periods, tick),
        supply=_whole(supply, tick),
        supply_periods=_whole(supply_periods, tick),
    )
    level = _level("tasks", system, tasks, partitions, time, tick / len(tasks))
    level = _separating(level, "replicas", _groups(system.replicas, level.items))
    return dataclasses.replace(level, timing=timing)


def partition_level(system: System, tasks: Sequence[int] | Mapping[str, str] | None = None) -> Level:
    """Partitions into nodes. Given the allocation of the `tasks`, those that hold replicas are kept apart."""
    partitions, nodes = system.partitions, system.nodes
    if not nodes:
        raise InputError("the system has no nodes, so it has no partition level")
    frames = [Fraction(node.frame) for node in nodes]
    periods = {index: Fraction(row.period) for index, row in enumerate(partitions) if row.period}
    shares = [Fraction(row.frame) / periods.get(index, 1) for index, row in enumerate(partitions)]
    if len(periods) == len(partitions):
        time = _resource([[share] for share in shares], frames, nodes, frames)
    elif periods:
        loads = [[share * (f if i in periods else 1) for f in frames] for i, share in enumerate(shares)]
        time = _resource(loads, frames, nodes)
    else:
        time = _resource([[share] for share in shares], frames, nodes)
    delays, unit = _delays(system)
    level = _level("partitions", system, partitions, nodes, time, unit)
    level = _with_periods(dataclasses.replace(level, delays=delays), periods, frames)
    if tasks is None or not system.replicas:
        return level
    names = [task.name for task in system.tasks]
    if isinstance(tasks, Mapping):
        index = {name: position for position, name in enumerate(level.items)}
        tasks = [index.get(tasks.get(name, ""), -1) for name in names]
    holders = [{int(tasks[task]) for task in group} - {-1} for group in _groups(system.replicas, names)]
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


def common_unit(values: Iterable[Fraction]) -> Fraction:
    """The largest number of which every value is a whole multiple; 1 if all are zero."""
    ratios = {value.as_integer_ratio() for value in values}
    return Fraction(math.gcd(*(top for top, _ in ratios)) or 1, math.lcm(*(bottom for _, bottom in ratios)))


def _whole(values: Iterable[Fraction], unit: Fraction) -> tuple[int, ...]:
    return tuple(value // unit for value in values)


def _resource(
    demand: Sequence[Sequence[Fraction]],
    sizes: Sequence[Fraction],
    bins: Sequence[Partition | Node],
    factors: Sequence[Fraction] | None = None,
) -> Resource:
    """An item's load in a bin, in the unit of `sizes`, is its demand times the bin's factor."""
    unit = common_unit(itertools.chain.from_iterable(demand))
    units = tuple(unit * factor for factor in factors or [Fraction(1)] * len(bins))
    size = tuple(whole / one for whole, one in zip(sizes, units))
    limit = tuple(whole * Fraction(row.cap) for whole, row in zip(size, bins))
    return Resource(tuple(_whole(row, unit) for row in demand), tuple(map(int, limit)), size, limit, units)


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
    demand = [[Fraction(has_memory and (item.memory or 0))] for item in items]
    sizes = [Fraction((has_memory and row.memory) or 1) for row in bins]
    anywhere = (True,) * len(bins)
    allowed = tuple(
        tuple(map(set(item.allowed).__contains__, bin_names)) if item.allowed else anywhere for item in items
    )
    level = Level(
        kind=kind,
        items=names,
        bins=bin_names,
        time=time,
        memory=_resource(demand, sizes, bins),
        has_memory=has_memory,
        weight=Fraction(getattr(system.weights, kind) if has_memory else 1),
        cost_unit=cost_unit,
        together=_groups(system.together, names),
        allowed=None if all(row == anywhere for row in allowed) else allowed,
    )
    return _separating(level, "separate", _groups(system.separate, names))


def _groups(groups: Iterable[Sequence[str]], names: Sequence[str]) -> tuple[Group, ...]:
    """Those of `groups` that are made of `names`, by index."""
    index = {name: position for position, name in enumerate(names)}
    return tuple(tuple(index[name] for name in group) for group in groups if group[0] in index)


def _separating(level: Level, rule: str, groups: Sequence[Group]) -> Level:
    rules = level.separate_rules + (rule,) * len(groups)
    return dataclasses.replace(level, separate=(*level.separate, *groups), separate_rules=rules)


def _supply_period(system: System, partition: Partition) -> Fraction:
    """A partition without a period runs once in its node's frame; the longest frame is the worst case."""
    frames = (node.frame for node in system.nodes if not partition.allowed or node.name in partition.allowed)
    return Fraction(partition.period or max(frames))


def _delays(system: System) -> tuple[tuple[tuple[int, int, int], ...], Fraction]:
    index = {partition.name: position for position, partition in enumerate(system.partitions)}
    exact = {delay: Fraction(delay) for delay in {row.delay for row in system.delays}}
    unit = common_unit(exact.values())
    whole = dict(zip(exact, _whole(exact.values(), unit)))
    totals: dict[tuple[int, int], int] = {}
    for row in system.delays:
        first, second = sorted((index[row.source], index[row.to]))
        if first != second and row.delay:
            totals[first, second] = totals.get((first, second), 0) + whole[row.delay]
    return tuple((*pair, total) for pair, total in sorted(totals.items())), unit


def _with_periods(level: Level, periods: Mapping[int, Fraction], frames: Sequence[Fraction]) -> Level:
    """A period must divide its node's frame, and the periods on one node must divide one another."""
    unit = common_unit([*periods.values(), *frames])
    ticks, lengths = dict(zip(periods, _whole(periods.values(), unit))), _whole(frames, unit)
    clashes = [(i, j) for (i, a), (j, b) in itertools.combinations(ticks.items(), 2) if a % b and b % a]
    level = _separating(level, "periods", clashes)
    allowed = level.allowed or ((True,) * len(frames),) * len(level.items)
    pairs = itertools.product(ticks, range(len(frames)))
    misfits = frozenset((i, node) for i, node in pairs if lengths[node] % ticks[i] and allowed[i][node])
    if not misfits:
        return level
    rows = enumerate(allowed)
    allowed = tuple(tuple(ok and (i, node) not in misfits for node, ok in enumerate(row)) for i, row in rows)
    return dataclasses.replace(level, allowed=allowed, misfits=misfits)
