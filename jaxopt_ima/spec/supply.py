"""The processor time that a partition's windows supply: the one supply-bound function of the package."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any, Self

import numpy as np

Span = tuple[int, int]  # start and end


def common_unit(values: Iterable[Any]) -> Fraction:
    """The largest number of which every value is a whole multiple; 1 if all are zero."""
    ratios = {value.as_integer_ratio() for value in values}
    return Fraction(math.gcd(*(top for top, _ in ratios)) or 1, math.lcm(*(bottom for _, bottom in ratios)))


def whole_units(values: Iterable[Any], unit: Fraction) -> tuple[int, ...]:
    """How many times `unit` goes into each exact number, rounded down."""
    ratios = (value.as_integer_ratio() for value in values)
    return tuple(top * unit.denominator // (bottom * unit.numerator) for top, bottom in ratios)


@dataclasses.dataclass(frozen=True)
class Supply:
    """When a partition's tasks can run, as integers of `unit`. Time 0 is the opening of its first window."""

    unit: Fraction  # in the file's unit of time
    budget: int  # Q: the least that its windows last in a period, switches included
    period: int  # P
    usable: int  # the least that is left of a period's windows after the switches
    cycle: int  # a multiple of the period, after which all repeats
    spans: tuple[Span, ...]  # the windows of one cycle, each less its switch
    openings: tuple[int, ...]  # for each period of the cycle, when its first window opens

    @classmethod
    def whole(cls, budget: Fraction, period: Fraction, switch: Fraction = Fraction(0)) -> Self:
        """One window of `budget` in each `period`, which loses `switch` at its start."""
        unit = common_unit((budget, period, switch))
        length, every, lost = whole_units((budget, period, switch), unit)
        end = min(length, every)
        return cls(unit, length, every, max(end - lost, 0), every, ((lost, end),) * (lost < end), (0,))

    def rescaled(self, unit: Fraction) -> Self:
        """The same supply in another unit, which must divide all its times."""
        if unit == self.unit:
            return self
        top, bottom = (self.unit / unit).as_integer_ratio()
        sizes = (size * top // bottom for size in (self.budget, self.period, self.usable, self.cycle))
        spans = tuple((start * top // bottom, end * top // bottom) for start, end in self.spans)
        return type(self)(unit, *sizes, spans, tuple(time * top // bottom for time in self.openings))  # type: ignore[call-arg, arg-type]

    @property
    def is_whole(self) -> bool:
        """Whether it is one window, at the same place in each period."""
        return self.cycle == self.period and len(self.spans) == 1

    @functools.cached_property
    def _sums(self) -> tuple[list[int], list[int]]:
        """Each span's start, and the time supplied before it; the last sum is the cycle's."""
        lengths = (end - start for start, end in self.spans)
        return [start for start, _ in self.spans], [0, *itertools.accumulate(lengths)]

    @property
    def total(self) -> int:
        """The time supplied in a cycle."""
        return self._sums[1][-1]

    @functools.cached_property
    def closings(self) -> tuple[int, ...]:
        """The ends of the windows. Of all spans of one length, one that starts at these supplies least."""
        starts = set(self._sums[0])
        return tuple(end for _, end in self.spans if end % self.cycle not in starts) or (0,)

    def given(self, start: int, length: int) -> Any:
        """The time supplied in the `length` after `start`."""
        return self._until(start + length) - self._until(start)

    def time_for(self, start: int, work: int) -> int:
        """How long after `start` the supply reaches `work`. Both `work` and `total` must be above 0."""
        starts, sums = self._sums
        cycles, rest = divmod(self._until(start) + work - 1, sums[-1])
        index = bisect.bisect_right(sums, rest) - 1
        return cycles * self.cycle + starts[index] + rest + 1 - sums[index] - start

    def least(self, length: Any) -> Any:
        """The supply-bound function: the time that any span of `length`, an integer or an array, is sure of.

        For one window of Q in each P this is ⌊t/P⌋·Q + max(0, t mod P − (P − Q)) (Shin and Lee's, for a
        window that doesn't move).
        """
        if not isinstance(length, np.ndarray):
            return min(self.given(start, length) for start in self.closings)
        kind = object if int(length.max(initial=0)) + 2 * self.cycle >= 2**62 else np.int64
        starts, sums = (np.array(values, kind) for values in self._sums)
        least = length.astype(kind) * bool(self.spans)
        for start in self.closings if self.spans else ():
            end = length.astype(kind) + start
            index = np.maximum(np.searchsorted(starts, end % self.cycle, side="right") - 1, 0)
            within = np.minimum(
                np.maximum(sums[index] + end % self.cycle - starts[index], 0), sums[index + 1]
            )
            least = np.minimum(least, end // self.cycle * self.total + within - self._until(start))
        return least.astype(length.dtype)

    def arrivals(self, period: int) -> tuple[Sequence[int], int] | None:
        """When windows open for a task of this `period`, and after how long that repeats.

        None unless it is a multiple of the partition's period.
        """
        if period % self.period:
            return None
        repeat = math.lcm(period, self.cycle)
        return [self.opening(time // self.period) for time in range(0, repeat, period)], repeat

    def opening(self, index: int) -> int:
        """When the first window of the period `index` opens."""
        cycles, rest = divmod(index, len(self.openings))
        return cycles * self.cycle + self.openings[rest]

    def _until(self, time: int) -> int:
        starts, sums = self._sums
        cycles, rest = divmod(time, self.cycle)
        index = bisect.bisect_right(starts, rest) - 1
        return cycles * sums[-1] + (
            min(sums[index] + rest - starts[index], sums[index + 1]) if index >= 0 else 0
        )


class Fluid(Supply):
    """The same rate with no breaks. No windows of that rate serve tasks with `release: any` better."""

    is_whole = False

    def given(self, start: int, length: int) -> Fraction:
        return Fraction(length * self.total, self.cycle)

    def least(self, length: Any) -> Any:
        if isinstance(length, np.ndarray):
            return (length.astype(object) * self.total // self.cycle).astype(length.dtype)
        return length * self.total // self.cycle

    def time_for(self, start: int, work: int) -> int:
        return -(-work * self.cycle // self.total)

    def arrivals(self, period: int) -> tuple[Sequence[int], int]:
        return [0], period
