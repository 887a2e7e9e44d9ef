"""A node's plan, and what an allocation file states or implies of it."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from jaxopt_ima.spec.schedule import number, schedule, windows_in
from jaxopt_ima.spec.supply import common_unit, whole_units
from jaxopt_ima.spec.system import Node, Partition
from jaxopt_ima.spec.windows import MajorFrame, Reservation, Window
from jaxsweep.errors import InputError

Budgets = dict[str, Reservation]


class NodePlan(NamedTuple):
    length: Fraction
    budgets: Budgets  # a partition that takes no time has a frame of 0
    frame: MajorFrame | None
    kept: tuple[Window, ...] = ()  # of an earlier design

    @property
    def load(self) -> Fraction:
        return sum((frame / period for frame, period in self.budgets.values()), Fraction(0))


def read_off(
    node: Node,
    rows: Sequence[Partition],
    length: Fraction | None,
    stated: Mapping[str, Any],
    allocation: Mapping[str, Any],
) -> NodePlan:
    """From a given table: a partition's period is that of its windows, and its frame their least sum."""
    windows = windows_in(allocation, node.name) or []
    if not length and all(period for _, period in stated.values()):
        unit = common_unit(period for _, period in stated.values())
        length = math.lcm(*whole_units((period for _, period in stated.values()), unit)) * unit
        length *= math.ceil(max(window.start + window.duration for window in windows) / length)
    if not length:
        raise InputError(f"the windows of {node.name} need its `frame`, or `frames` in the allocation")
    budgets = {}
    for name, (frame, period) in stated.items():
        own = [window for window in windows if window.partition == name]
        period = period or (length if frame or not own else length / _repetitions(own, length))
        budgets[name] = Reservation(Fraction(0) if frame is None else frame, period)
    table = table_in(node, rows, length, budgets, allocation)
    for name, (frame, _) in stated.items():
        if frame is None and table and name in table.lanes:
            lane = table.lanes[name]
            budgets[name] = budgets[name]._replace(frame=min(lane.amounts()) * lane.unit)
    return NodePlan(length, budgets, table)


def table_in(
    node: Node, rows: Sequence[Partition], length: Fraction, budgets: Budgets, allocation: Mapping[str, Any]
) -> MajorFrame | None:
    """The node's windows in `allocation`, if they are well formed."""
    rows = [row.model_copy(update=budgets[row.name]._asdict()) for row in rows if row.name in budgets]
    windows = {"windows": allocation.get("windows", {})}
    return schedule(node.model_copy(update={"frame": length}), rows, windows).frame


def stated_time(own: Any, given: Any) -> Fraction | None:
    """What the system states, or else what the allocation does."""
    return Fraction(own) if own is not None else None if given is None else number(given)


def times_in(allocation: Mapping[str, Any]) -> list[Fraction]:
    """All that a unit of time must divide."""
    found = [*allocation.get("frames", {}).values()]
    found += [value for row in allocation.get("budgets", {}).values() for value in row.values()]
    found += [
        row[key]
        for rows in allocation.get("windows", {}).values()
        for row in rows
        for key in ("start", "duration")
    ]
    return [number(value) for value in set(found)]


def _repetitions(windows: list[Window], length: Fraction) -> int:
    """How many periods a partition's windows make up: as they are flagged, or as often as they repeat."""
    unit = common_unit([length, *(time for window in windows for time in (window.start, window.duration))])
    if (flagged := sum(window.period_start for window in windows)) and length / unit % flagged == 0:
        return flagged
    counts = (count for count in range(len(windows), 0, -1) if len(windows) % count == 0)
    return next(
        n for n in counts if len({(w.start % (length / n), w.duration) for w in windows}) * n == len(windows)
    )
