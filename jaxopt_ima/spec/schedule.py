"""The schedule of one node: its partitions' budgets, and windows that are given or else built."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from jaxopt_ima.spec.checker import Violation, plain
from jaxopt_ima.spec.hosting import built_frame
from jaxopt_ima.spec.supply import Supply
from jaxopt_ima.spec.system import Node, Partition
from jaxopt_ima.spec.windows import MAX_WINDOWS, MajorFrame, Reservation, Window, given_frame, reservation_on

MAX_FAULTS = 20  # that are listed for one node's table


@dataclasses.dataclass(frozen=True)
class Schedule:
    """`frame` is None where a broken rule leaves the node no table."""

    node: Node
    length: Fraction  # of the major frame
    budgets: Mapping[str, Reservation]  # by partition
    frame: MajorFrame | None
    violations: tuple[Violation, ...] = ()

    def supply(self, partition: str) -> Supply:
        """Without a table, that of one whole window."""
        if self.frame and partition in self.frame.lanes:
            return self.frame.supplies[partition]
        return Supply.whole(*self.budgets[partition], Fraction(self.node.switch))


def number(value: Any) -> Fraction:
    """A number of an allocation file, exactly as it is written there."""
    return Fraction(str(value) if isinstance(value, float) else value)


def windows_in(allocation: Mapping[str, Any], node: str) -> list[Window] | None:
    """The table that an allocation gives for `node`, by start."""
    if (rows := allocation.get("windows", {}).get(node)) is None:
        return None
    windows = (
        Window(
            row["partition"], number(row["start"]), number(row["duration"]), row.get("period_start", False)
        )
        for row in rows
    )
    return sorted(windows, key=lambda window: window.start)


def schedule(
    node: Node,
    partitions: Sequence[Partition],
    allocation: Mapping[str, Any],
    planned: MajorFrame | None = None,
) -> Schedule:
    """The schedule of the `partitions` that lie on `node`, with what the `allocation` says of it.

    If that gives no windows, they are those that are `planned`, or else built.
    """
    length, switch = Fraction(node.frame or 0), Fraction(node.switch)
    budgets = {row.name: reservation_on(node, row) for row in partitions}
    faults = list(_contradictions(node, partitions, budgets, allocation))
    frame, windows = None, windows_in(allocation, node.name)
    listed = {window.partition for window in windows or ()}
    used = {name: budget for name, budget in budgets.items() if budget.frame or name in listed}
    # These two are rules of the level, which reports them.
    fits = sum(budget.frame / budget.period for budget in budgets.values()) <= 1
    divides = not any(
        length % period or period % Fraction(node.tick or period) for _, period in used.values()
    )
    if windows is not None:
        faults += (broken := list(itertools.islice(_malformed(node, length, budgets, windows), MAX_FAULTS)))
        if divides and not broken:
            frame = given_frame(length, switch, used, windows)
            faults += _shortfalls(node, budgets, frame)
            frame = frame if all(lane.spans for lane in frame.lanes.values()) else None
    elif fits and divides and (frame := planned or built_frame(length, switch, tuple(used.items()))) is None:
        text = f"the major frame of {node.name} would have more than the limit of {MAX_WINDOWS:,} windows"
        faults.append(_fault(node, tuple(budgets), f"{text}; shorten it, or lengthen the shortest period"))
    return Schedule(node, length, budgets, frame, tuple(faults))


def _fault(node: Node, names: tuple[str, ...], text: str, excess: Fraction = Fraction(1)) -> Violation:
    return Violation("windows", names, node.name, excess, text)


def _contradictions(
    node: Node,
    partitions: Sequence[Partition],
    budgets: Mapping[str, Reservation],
    allocation: Mapping[str, Any],
) -> Iterator[Violation]:
    """The allocation may repeat what the system states, and not change it."""
    stated: list[Any] = [(node.name, "frame", allocation.get("frames", {}).get(node.name), (node.frame,))]
    for row in partitions:
        given, budget = allocation.get("budgets", {}).get(row.name, {}), budgets[row.name]
        stated.append((row.name, "frame", given.get("frame"), (row.frame, budget.frame)))
        stated.append((row.name, "period", given.get("period"), (budget.period,)))
    for name, field, given, right in stated:
        if given is not None and number(given) not in right:
            value, ours = number(given), Fraction(right[0])
            text = f"the allocation gives {name} a {field} of {plain(value)}, and the system {plain(ours)}"
            yield Violation("budgets", (name,), node.name, abs(value - ours), text)


def _malformed(
    node: Node, length: Fraction, budgets: Mapping[str, Reservation], windows: Sequence[Window]
) -> Iterator[Violation]:
    tick, last, free = Fraction(node.tick or 0), "", Fraction(0)
    for window in windows:
        name, end, problems = window.partition, window.start + window.duration, []
        if name not in budgets:
            hint = "to have the windows built anew, delete `windows` from the allocation"
            problems.append((f"is on the wrong node, as {name} doesn't lie there; {hint}", Fraction(1)))
        if window.start < free:
            problems.append(
                (f"overlaps one of {last}, which ends at {plain(free)}", min(free, end) - window.start)
            )
        if end > length:
            problems.append((f"ends at {plain(end)}, after the major frame of {plain(length)}", end - length))
        if tick and (rest := window.start % tick or window.duration % tick):
            problems.append((f"doesn't start and last in whole ticks of {plain(tick)}", rest))
        for text, excess in problems:
            yield _fault(
                node, (name,), f"the window of {name} at {plain(window.start)} on {node.name} {text}", excess
            )
        last, free = (name, end) if end > free else (last, free)


def _shortfalls(node: Node, budgets: Mapping[str, Reservation], frame: MajorFrame) -> Iterator[Violation]:
    for name, lane in frame.lanes.items():
        amount, index = min((amount, index) for index, amount in enumerate(lane.amounts()))
        if (lacking := budgets[name].frame - amount * lane.unit) > 0:
            text = f"{name} gets {plain(amount * lane.unit)} on {node.name} in its period from"
            text += f" {plain(index * budgets[name].period)}, and its frame is {plain(budgets[name].frame)}"
            yield _fault(node, (name,), text, lacking)
    reserved = sum(budget.frame / budget.period for budget in budgets.values())
    if frame.load > (cap := Fraction(node.cap)) >= reserved:
        used, limit = frame.load * frame.length, cap * frame.length
        text = f"the windows of {node.name} last {plain(used)}, and it is capped at {plain(limit)}"
        yield Violation("time", tuple(budgets), node.name, used - limit, text, float(frame.load / cap - 1))
