"""Allocations of both levels that take no kernel: all of a small system, one of a huge one, neighbours."""

import dataclasses
import itertools
from collections.abc import Container, Hashable, Iterator, Sequence
from fractions import Fraction

from jaxopt_ima.solving.construction import constructed
from jaxopt_ima.solving.exact.parts import Places, confined, moves, open_bins, units
from jaxopt_ima.solving.joint.relaxation import without_sizes
from jaxopt_ima.spec.level import Level, partition_level, task_level
from jaxopt_ima.spec.supply import Supply
from jaxopt_ima.spec.system import Node, Partition, System

Pair = tuple[Places, Places]  # of the tasks, and of the partitions


def every_pair(
    system: System, tasks: Level, nodes: Level, max_moves: int | None, most: int
) -> list[Pair] | None:
    """All that keep `allowed`, `together` and the limit on moves, but for symmetry; None if over `most`."""
    in_rules = {item for group in (*nodes.separate, *nodes.together) for item in group}
    in_rules |= {item for *pair, _ in nodes.delays for item in pair}
    in_rules |= {item for item, old in enumerate(nodes.origin or ()) if old >= 0}
    # A partition that holds no task and needs nothing can lie anywhere.
    needless = {
        p for p, row in enumerate(system.partitions) if not (row.frame or row.memory or row.resources)
    }
    pairs: list[Pair] = []
    # Where windows may be split, the file's order decides whose are, so no two partitions are alike.
    splits = not system.derives_frames and len({row.period for row in system.partitions}) > 1
    unique = range(len(system.partitions)) if splits else in_rules
    holders = _allocations(tasks, _kinds(tasks, system.partitions, unique), most)
    for places in holders or ():
        left = None if max_moves is None else max_moves - moves(tasks, places)
        idle = {p: open_bins(nodes, [p])[:1] for p in needless - in_rules - set(places)}
        level = confined(dataclasses.replace(nodes, max_moves=left), idle)
        if (hosts := _allocations(level, _kinds(nodes, system.nodes, ()), most - len(pairs), idle)) is None:
            return None
        pairs += [(places, own) for own in hosts]
    return None if holders is None else pairs


def constructed_pair(system: System, tasks: Level, nodes: Level) -> Pair:
    """Partitions dealt evenly, and tasks by `constructed`, as if a node's partitions had even shares."""
    if not system.derived:
        hosts = next(constructed(nodes))
    else:
        even = partition_level(without_sizes(system, min(Fraction(task.wcet) for task in system.tasks)))
        weights = [Fraction(1), *[Fraction(0)] * len(even.resources)]
        resources = tuple(dataclasses.replace(own, weight=w) for own, w in zip(even.resources, weights))
        hosts = next(constructed(dataclasses.replace(even, resources=resources, origin=nodes.origin)))
    if system.derived and not tasks.origin and any(task.period for task in system.tasks):
        period = min(Fraction(task.due) for task in system.tasks)
        supplies = [
            Supply.whole(Fraction(row.frame), Fraction(row.period))
            if row.frame and row.period
            else Supply.whole(period * Fraction(system.nodes[host].cap) / hosts.count(host), period)
            for row, host in zip(system.partitions, hosts)
        ]
        tasks = task_level(without_sizes(system), supplies)
    groups = [group for rule, group in zip(tasks.separate_rules, tasks.separate) if rule == "replicas"]
    # The replicas of a group divide the nodes among them.
    own = {
        task: {p for p, host in enumerate(hosts) if host % len(group) == turn}
        for group in groups
        for turn, task in enumerate(group)
        if not tasks.origin or tasks.origin[task] < 0
    }
    return next(constructed(confined(tasks, own))), hosts


def neighbours(pair: Pair, tasks: Level, nodes: Level) -> Iterator[Pair]:
    """Each move of one unit on either level, and then each swap of two."""
    for swapping, (index, level) in itertools.product((False, True), enumerate((tasks, nodes))):
        places, groups = pair[index], units(level)
        if swapping:
            changes = ({a: places[b[0]], b: places[a[0]]} for a, b in itertools.combinations(groups, 2))
        else:
            changes = ({unit: bin_} for unit in groups for bin_ in range(len(level.bins)))
        for change in changes:
            if all(
                bin_ != places[unit[0]] and bin_ in open_bins(level, unit) for unit, bin_ in change.items()
            ):
                new = {item: bin_ for unit, bin_ in change.items() for item in unit}
                changed = tuple(new.get(item, bin_) for item, bin_ in enumerate(places))
                yield (changed, pair[1]) if level is tasks else (pair[0], changed)


def _kinds(level: Level, rows: Sequence[Partition | Node], unique: Container[int]) -> list[Hashable]:
    """Equal for bins that could trade names."""
    occupied = set(level.origin or ())
    columns = list(zip(*set(level.allowed))) if level.allowed else [()] * len(rows)
    return [
        index if index in unique or index in occupied else (row.model_dump_json(exclude={"name"}), column)
        for index, (row, column) in enumerate(zip(rows, columns))
    ]


def _allocations(
    level: Level, kinds: Sequence[Hashable], most: int, idle: Container[int] = ()
) -> list[Places] | None:
    """Of empty bins of one kind only the first is tried. `idle` items leave a bin as good as empty."""
    choices = {unit: open_bins(level, unit) for unit in units(level)}
    fixed = {item: bins[0] for unit, bins in choices.items() if len(bins) == 1 for item in unit}
    occupied = {bin_ for item, bin_ in fixed.items() if item not in idle}
    origin, limit = level.origin or (-1,) * len(level.items), level.max_moves
    partial: list[tuple[dict[int, int], int]] = [
        ({}, sum(0 <= origin[i] != bin_ for i, bin_ in fixed.items()))
    ]
    for unit, bins in ((unit, bins) for unit, bins in choices.items() if len(bins) != 1):
        longer = []
        for places, moved in partial:
            used = occupied.union(places.values())
            first_empty = {kinds[bin_]: bin_ for bin_ in reversed(bins) if bin_ not in used}
            for bin_ in sorted({*used.intersection(bins), *first_empty.values()}):
                total = moved + sum(0 <= origin[item] != bin_ for item in unit)
                if limit is None or total <= limit:
                    longer.append((places | dict.fromkeys(unit, bin_), total))
            if len(longer) > most:
                return None
        partial = longer
    if len(partial) > most:
        return None
    return [tuple(bin_ for _, bin_ in sorted((fixed | places).items())) for places, _ in partial]
