"""A node's major frame as a table of windows."""

import dataclasses
from collections.abc import Sequence
from fractions import Fraction

from jaxopt_ima.spec.system import Node, Partition
from jaxsweep.errors import InputError

MAX_WINDOWS = 100_000  # in one major frame

Span = tuple[Fraction, Fraction]  # start and duration


@dataclasses.dataclass(frozen=True)
class Window:
    partition: str
    start: Fraction  # from the start of the major frame, in the file's unit
    duration: Fraction
    period_start: bool  # the first of the partition's windows in a period


def period_on(node: Node, partition: Partition) -> Fraction:
    return Fraction(partition.period or node.frame)


def patterns(node: Node, partitions: Sequence[Partition]) -> dict[str, list[Span]]:
    """Each partition's windows in its first period. Needs periods that divide, and a load of at most 100%.

    The response times hold only if a partition gets the same spans in every period. So the shortest period
    is filled first, and what stays free repeats across the next longer one. A window is split only where
    no gap is long enough; among equal periods the longest windows go first, while the gaps are widest.
    """
    shortest = min((period_on(node, partition) for partition in partitions), default=Fraction(1))

    def turn(partition: Partition) -> tuple[Fraction, Fraction]:
        period = period_on(node, partition)
        return period, -Fraction(partition.frame) * (period > shortest)

    free, length, found = [(Fraction(0), shortest)], shortest, {}
    for partition in sorted(partitions, key=turn):
        period, needed = period_on(node, partition), Fraction(partition.frame)
        repeats = period // length
        _limit(node, repeats * len(free))
        free = [(start + repeat * length, span) for repeat in range(repeats) for start, span in free]
        length = period
        taken = []
        roomy = [gap for gap, (_, span) in enumerate(free) if span >= needed]
        for gap in roomy[:1] or range(len(free)):
            start, span = free[gap]
            if used := min(span, needed):
                taken.append((start, used))
                free[gap], needed = (start + used, span - used), needed - used
        free = [(start, span) for start, span in free if span]
        found[partition.name] = taken
    return found


def major_frame(node: Node, partitions: Sequence[Partition]) -> tuple[Window, ...]:
    """All windows of the `partitions` on `node`, by start."""
    first = patterns(node, partitions)
    periods = {partition.name: period_on(node, partition) for partition in partitions}
    repeats = {name: Fraction(node.frame) // period for name, period in periods.items()}
    _limit(node, sum(repeats[name] * len(spans) for name, spans in first.items()))
    windows = (
        Window(name, start + repeat * periods[name], duration, piece == 0)
        for name, spans in first.items()
        for repeat in range(repeats[name])
        for piece, (start, duration) in enumerate(spans)
    )
    return tuple(sorted(windows, key=lambda window: window.start))


def elapsed(spans: Sequence[Span], work: Fraction) -> Fraction:
    """Time from the opening of the first of `spans` until they have given `work`."""
    for start, duration in spans[:-1]:
        if work <= duration:
            return start + work - spans[0][0]
        work -= duration
    return spans[-1][0] + work - spans[0][0]


def _limit(node: Node, count: int) -> None:
    if count > MAX_WINDOWS:
        limit = f"the major frame of {node.name} would have more than the limit of {MAX_WINDOWS:,} windows"
        raise InputError(f"{limit}; shorten it, or lengthen the shortest period")
