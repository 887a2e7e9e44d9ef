"""Views of a level that the exact method, the proofs and the explanations share."""

import dataclasses
from collections.abc import Container, Iterable, Mapping, Sequence

from jaxopt_ima.spec.level import Group, Level

Places = tuple[int, ...]  # each item's bin


def units(level: Level) -> list[Group]:
    """The items, in the sets that `together` binds; groups that overlap merge."""
    unit_of = {item: {item} for item in range(len(level.items))}
    for group in level.together:
        merged = set().union(*(unit_of[item] for item in group))
        unit_of.update(dict.fromkeys(merged, merged))
    return [tuple(sorted(unit)) for item, unit in unit_of.items() if item == min(unit)]


def open_bins(level: Level, unit: Iterable[int]) -> Sequence[int]:
    """The bins that `allowed`, and a `max_moves` of 0, leave to all of `unit`."""
    bins: Sequence[int] = range(len(level.bins))
    for item in unit:
        if level.allowed and not all(level.allowed[item]):
            bins = [bin_ for bin_ in bins if level.allowed[item][bin_]]
        if level.max_moves == 0 and level.origin and level.origin[item] >= 0:
            bins = [bin_ for bin_ in bins if bin_ == level.origin[item]]
    return bins


def move_limit(level: Level) -> int | None:
    """`max_moves`, where it rules anything out."""
    if level.origin is None or level.max_moves is None:
        return None
    return level.max_moves if level.max_moves < sum(old >= 0 for old in level.origin) else None


def priority_order(level: Level) -> Sequence[int]:
    """Tasks by falling priority; partitions as the file has them."""
    return level.timing.order if level.timing else range(len(level.items))


def moves(level: Level, allocation: Places) -> int:
    """How many items lie elsewhere than in the level's `origin`."""
    return sum(0 <= old != new for old, new in zip(level.origin or (), allocation))


def confined(level: Level, bins: Mapping[int, Container[int]]) -> Level:
    """The level in which each item of `bins` is allowed in no others; itself, if that changes nothing."""
    before = level.allowed or ((True,) * len(level.bins),) * len(level.items)
    allowed = tuple(
        tuple(open_ and bin_ in bins[item] for bin_, open_ in enumerate(row)) if item in bins else row
        for item, row in enumerate(before)
    )
    return level if allowed == before else dataclasses.replace(level, allowed=allowed)


def only(level: Level, items: Iterable[int]) -> Level:
    """The level without its other items. If that has no allocation, nor has the whole."""
    index = {item: new for new, item in enumerate(sorted(items))}

    def picked(values: Sequence | None) -> tuple:
        return tuple(values[item] for item in index) if values else ()

    def within(group: Group) -> Group:
        return tuple(index[item] for item in group if item in index)

    separate = [(rule, within(group)) for rule, group in zip(level.separate_rules, level.separate)]
    separate = [(rule, group) for rule, group in separate if len(group) > 1]
    if timing := level.timing:
        timing = dataclasses.replace(
            timing,
            tasks=picked(timing.tasks),
            exact_deadlines=picked(timing.exact_deadlines),
            order=within(timing.order),
        )
    return dataclasses.replace(
        level,
        items=picked(level.items),
        resources=tuple(dataclasses.replace(own, demand=picked(own.demand)) for own in level.resources),
        timing=timing,
        delays=tuple(
            (index[a], index[b], delay) for a, b, delay in level.delays if a in index and b in index
        ),
        separate=tuple(group for _, group in separate),
        separate_rules=tuple(rule for rule, _ in separate),
        together=tuple(group for group in map(within, level.together) if len(group) > 1),
        allowed=picked(level.allowed) or None,
        misfits=frozenset((index[item], bin_) for item, bin_ in level.misfits if item in index),
        origin=picked(level.origin) or None,
    )
