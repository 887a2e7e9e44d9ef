"""A node's major frame: its table of windows, built or as an integrator gives it, and what that supplies."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

from jaxopt_ima.spec.placement import Placed, place
from jaxopt_ima.spec.supply import Span, Supply, common_unit, whole_units

if TYPE_CHECKING:  # the kernels import this module, and must not need pydantic
    from jaxopt_ima.spec.system import Node, Partition

MAX_WINDOWS = 100_000  # in one major frame


@dataclasses.dataclass(frozen=True)
class Window:
    partition: str
    start: Fraction  # from the start of the major frame, in the file's unit
    duration: Fraction
    period_start: bool = False  # the first of the partition's windows in a period


class Reservation(NamedTuple):
    """A partition's budget: `frame` in each `period`, in the file's unit."""

    frame: Fraction
    period: Fraction


def in_ticks(time: Decimal | Fraction, tick: Decimal | Fraction | None) -> Fraction:
    """`time`, rounded up to whole ticks."""
    return math.ceil(Fraction(time) / Fraction(tick)) * Fraction(tick) if tick else Fraction(time)


def reservation_on(node: Node, partition: Partition) -> Reservation:
    """What `partition` takes of `node`: whole ticks, and without a period once in the major frame."""
    return Reservation(
        in_ticks(partition.frame or Fraction(0), node.tick), Fraction(partition.period or node.frame or 0)
    )


@dataclasses.dataclass(frozen=True)
class Lane:
    """One partition's windows on a node, as integers of `unit`. Its periods count from `phase`."""

    unit: Fraction
    period: int
    cycle: int
    spans: Sequence[Span]
    phase: int = 0
    marked: Sequence[int] = ()  # the starts that the integrator flagged as those of periods

    def amounts(self, lost: int = 0) -> list[int]:
        """For each period of the cycle, the time in its windows, each less `lost`."""
        amounts = [0] * (self.cycle // self.period)
        for start, end in self.spans:
            start, end = start + lost - self.phase, end - self.phase
            for index in range(
                start // self.period, -(-end // self.period) if start < end else start // self.period
            ):
                inside = min(end, (index + 1) * self.period) - max(start, index * self.period)
                amounts[index % len(amounts)] += inside
        return amounts

    @functools.cached_property
    def openings(self) -> Sequence[int]:
        """For each period, when its first window opens; the period's own start if none does."""
        starts = [start + shift for shift in (0, self.cycle) for start, _ in self.spans] + [3 * self.cycle]
        begins = range(self.phase, self.phase + self.cycle, self.period)
        firsts = ((begin, starts[bisect.bisect_left(starts, begin)]) for begin in begins)
        return self.marked or [first if first < begin + self.period else begin for begin, first in firsts]

    def supply(self, switch: Fraction) -> Supply:
        """In its shortest cycle and largest unit, so that tables of one shape give equal supplies."""
        lost, zero, cycle = int(switch / self.unit), self.openings[0], self.cycle
        moved = (((start + lost - zero) % cycle, end - start - lost) for start, end in self.spans)
        spans = [(start, start + length) for start, length in moved if length > 0]
        spans = sorted(
            [(s, min(e, cycle)) for s, e in spans] + [(0, e - cycle) for _, e in spans if e > cycle]
        )
        openings = [time - zero for time in self.openings]
        while repeats := next((n for n in _factors(len(openings)) if _repeats(spans, openings, cycle, n)), 0):
            spans, openings = spans[: len(spans) // repeats], openings[: len(openings) // repeats]
            cycle //= repeats
        sizes = min(self.amounts()), self.period, min(self.amounts(lost)), cycle
        supply = Supply(self.unit, *sizes, tuple(spans), tuple(openings))
        return supply.rescaled(self.unit * math.gcd(*sizes, *openings, *itertools.chain(*spans)))


def _factors(count: int) -> Iterator[int]:
    return (factor for factor in range(2, count + 1) if count % factor == 0)


def _repeats(spans: Sequence[Span], openings: Sequence[int], cycle: int, times: int) -> bool:
    shift = cycle // times
    later = [(start - shift, end - shift) for start, end in spans[len(spans) // times :]]
    evenly = all(b - a == shift for a, b in zip(openings, openings[len(openings) // times :]))
    return evenly and len(spans) % times == 0 and later == spans[: len(later)]


@dataclasses.dataclass(frozen=True)
class MajorFrame:
    """The windows of one node."""

    length: Fraction
    switch: Fraction
    lanes: Mapping[str, Lane]  # by partition

    @functools.cached_property
    def supplies(self) -> dict[str, Supply]:
        return {name: lane.supply(self.switch) for name, lane in self.lanes.items()}

    @property
    def load(self) -> Fraction:
        """The share of the frame that lies in windows."""
        shares = (Fraction(sum(e - s for s, e in lane.spans), lane.cycle) for lane in self.lanes.values())
        return sum(shares, Fraction(0))

    @property
    def count(self) -> int:
        return sum(
            len(lane.spans) * (self.length // (lane.cycle * lane.unit)) for lane in self.lanes.values()
        )

    @functools.cached_property
    def windows(self) -> tuple[Window, ...]:
        """All of them, by start."""
        rows = []
        for name, lane in self.lanes.items():
            firsts = {time % lane.cycle for time in lane.openings}
            for start, end in lane.spans:
                duration = (end - start) * lane.unit
                times = range(start, int(self.length / lane.unit), lane.cycle)
                rows += [(time, Window(name, time * lane.unit, duration, start in firsts)) for time in times]
        return tuple(window for _, window in sorted(rows, key=lambda row: row[0]))


def build_frame(
    length: Fraction, switch: Fraction, budgets: Mapping[str, Reservation], kept: Sequence[Window] = ()
) -> MajorFrame | None:
    """Windows for the `budgets`, around those that are `kept`. They depend on nothing else, not on the tasks.

    None if a period doesn't divide `length`, the load doesn't fit, or there would be too many windows.
    """
    if any(length % period for _, period in budgets.values()) or too_many(length, budgets):
        return None
    if sum(frame / period for frame, period in budgets.values()) > 1:
        return None
    old = given_frame(length, switch, {w.partition: budgets[w.partition] for w in kept}, kept).lanes
    times = itertools.chain([length, switch], *budgets.values(), *((w.start, w.duration) for w in kept))
    unit = common_unit(times)
    lanes = {name: _rescaled(lane, unit) for name, lane in old.items()}
    needs = {name: whole_units(budget, unit) for name, budget in budgets.items() if name not in old}
    fixed = [Placed(lane.cycle, lane.spans) for lane in lanes.values()]
    if (placed := place([(q, p) for q, p in needs.values()], int(switch / unit), fixed)) is None:
        return None
    lanes |= {name: Lane(unit, need[1], *own) for (name, need), own in zip(needs.items(), placed)}
    frame = MajorFrame(length, switch, lanes)
    return frame if frame.count <= MAX_WINDOWS else None


def too_many(length: Fraction, budgets: Mapping[str, Reservation]) -> bool:
    return sum(length // period for _, period in budgets.values()) > MAX_WINDOWS


def _rescaled(lane: Lane, unit: Fraction) -> Lane:
    factor = int(lane.unit / unit)
    spans = [(start * factor, end * factor) for start, end in lane.spans]
    marked = [time * factor for time in lane.marked]
    return Lane(unit, lane.period * factor, lane.cycle * factor, spans, lane.phase * factor, marked)


def given_frame(
    length: Fraction, switch: Fraction, budgets: Mapping[str, Reservation], windows: Sequence[Window]
) -> MajorFrame:
    """An integrator's table, which lies within `length` without overlaps, and whose periods divide it.

    A partition's periods count from the start of the frame; or, if it then lacks time in one, from its own
    first window. Windows flagged `period_start` open them, if there is one for each period.
    """
    times = [time for window in windows for time in (window.start, window.duration)]
    unit = common_unit([length, switch, *times, *itertools.chain(*budgets.values())])
    spans: dict[str, list[Span]] = {name: [] for name in budgets}
    marked: dict[str, list[int]] = {name: [] for name in budgets}
    whole, cycle = whole_units(times, unit), int(length / unit)
    for window, start, duration in zip(windows, whole[::2], whole[1::2]):
        spans[window.partition].append((start, start + duration))
        marked[window.partition] += [start] * window.period_start
    lanes = {}
    for name, budget in budgets.items():
        (needed, period), own, flags = whole_units(budget, unit), sorted(spans[name]), sorted(marked[name])
        flags = flags if len(flags) == cycle // period else []
        phases = [0, *(start % period for start in flags[:1] or [start for start, _ in own[:1]])]
        tried = [Lane(unit, period, cycle, own, phase, flags) for phase in phases]
        lanes[name] = next((lane for lane in tried if min(lane.amounts()) >= needed), tried[0])
    return MajorFrame(length, switch, lanes)
