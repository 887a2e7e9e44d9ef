"""Where a node's windows go, in integers. The first of these ways that succeeds is taken:

1. One whole window a period, at a fixed offset (Korst's strictly periodic scheduling).
2. Split windows, the same in each period. With harmonic periods this holds any load up to 100%.
3. For the partitions that are left, an even share of the gaps in each of their periods.
4. Earliest deadline first for all, which holds any load up to 100% with any periods (Liu and Layland).
"""

import bisect
import heapq
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxopt_ima.spec.supply import Span

BACKTRACKING_STEPS = 400  # enough to try all whole placings of about seven partitions
BACKTRACKING_DEPTH = 64  # with more partitions than this, so few steps would change nothing
REORDERINGS = 4  # periods that are each tried first, where the shortest first fails
PIECES = 4  # an even share has about so many windows a period: more shorten the waits little
SWITCHES_IN_A_PIECE = 10  # and none of them is made so short that it loses over a tenth to the switch

Need = tuple[int, int]  # Q in each P


class Placed(NamedTuple):
    """One partition's windows."""

    cycle: int  # after which they repeat
    spans: Sequence[Span]


def place(needs: Sequence[Need], switch: int = 0, fixed: Sequence[Placed] = ()) -> list[Placed] | None:
    """Windows for each of `needs`, around those that are `fixed`; None only if those, or the load, forbid."""
    order = _order(needs)
    placed = _first_fit(needs, order, switch, fixed)
    # Windows of the shortest period, side by side, may leave no room for a period that it doesn't divide.
    awkward = sorted({period for _, period in needs if period % needs[order[0]][1]})[:REORDERINGS]
    for period in awkward if len(placed) < len(needs) else ():
        other = sorted(order, key=lambda index: needs[index][1] != period)
        if len(retried := _first_fit(needs, other, switch, fixed)) == len(needs):
            placed, order = retried, other
            break
    if len(placed) < len(needs) or any(len(own.spans) > 1 for own in placed.values()):
        placed = _backtrack(needs, order, fixed) or placed
    cycle = math.lcm(*(period for _, period in needs), *(own.cycle for own in fixed))
    grain = math.gcd(
        *(time for need in needs for time in need), *(t for _, own in fixed for s in own for t in s)
    )
    for index in order:
        if index not in placed:
            gaps = _gaps(cycle, [*fixed, *placed.values()])
            if (spans := _even_share(needs[index], gaps, cycle, grain, switch)) is None:
                return None if fixed else _earliest_deadline_first(needs, cycle)
            placed[index] = Placed(cycle, spans)
    return [placed[index] for index in range(len(needs))]


def _order(needs: Sequence[Need]) -> list[int]:
    """Shortest period first. Among longer ones the longest windows go first, while the gaps are widest."""
    shortest = min((period for _, period in needs), default=0)
    return sorted(range(len(needs)), key=lambda i: (needs[i][1], -needs[i][0] * (needs[i][1] > shortest)))


def _gaps(period: int, taken: Iterable[Placed]) -> list[Span]:
    """The spans that are free in every `period`. From there, a cycle repeats with their gcd."""
    busy = []
    for cycle, spans in taken:
        step = math.gcd(period, cycle)
        for start, end in spans:
            first = start % step
            busy += [(time, time + end - start) for time in range(first - step, period, step)]
    gaps, time = [], 0
    for start, end in [*sorted(busy), (period, period)]:
        if start > time:
            gaps.append((time, start))
        time = max(time, end)
    return gaps


def _first_fit(
    needs: Sequence[Need], order: Sequence[int], switch: int, fixed: Sequence[Placed]
) -> dict[int, Placed]:
    """Each goes into the first gap that holds it, or else into several. One that can't is left out."""
    placed: dict[int, Placed] = {}
    gaps, length = list[Span](), 0
    for index in order:
        needed, period = needs[index]
        if period != length:
            gaps, length = _gaps(period, [*fixed, *placed.values()]), period
        chosen = next(([gap] for gap, (start, end) in enumerate(gaps) if end - start >= needed), None)
        if chosen is None and sum(end - start for start, end in gaps) < needed:
            continue
        spans = []
        # Each piece costs a switch, so where that takes time the widest gaps go first.
        for gap in chosen or sorted(range(len(gaps)), key=lambda gap: switch * (gaps[gap][0] - gaps[gap][1])):
            start, end = gaps[gap]
            if used := min(end - start, needed):
                spans.append((start, start + used))
                gaps[gap], needed = (start + used, end), needed - used
        placed[index] = Placed(period, sorted(spans))
    return placed


def _backtrack(
    needs: Sequence[Need], order: Sequence[int], fixed: Sequence[Placed]
) -> dict[int, Placed] | None:
    """Whole windows for all, if a short depth-first search over the gaps finds them."""
    kinds = {
        period: max(need for need, own in needs if own == period) for period in {own for _, own in needs}
    }
    clash = any(a + b > math.gcd(p, q) for p, a in kinds.items() for q, b in kinds.items() if p < q)
    if clash or len(needs) > BACKTRACKING_DEPTH:
        return None
    harmonic = not fixed and all(q % p == 0 for p in kinds for q in kinds if p < q)
    steps = BACKTRACKING_STEPS

    def extend(placed: list[Placed]) -> list[Placed] | None:
        nonlocal steps
        if len(placed) == len(order):
            return placed
        needed, period = needs[order[len(placed)]]
        roomy = [(start, end) for start, end in _gaps(period, [*fixed, *placed]) if end - start >= needed]
        if harmonic:  # to all that follow, gaps of one length are alike
            starts = sorted({end - start: start for start, end in reversed(roomy)}.values())
        else:
            starts = sorted({time for start, end in roomy for time in (start, end - needed)})
        for start in starts if placed or fixed else starts[:1]:
            if (steps := steps - 1) >= 0 and (
                found := extend([*placed, Placed(period, [(start, start + needed)])])
            ):
                return found
        return None

    return dict(zip(order, extend([]) or ())) or None


def _even_share(need: Need, gaps: Sequence[Span], cycle: int, grain: int, switch: int) -> list[Span] | None:
    """In each period, pieces of the gaps in proportion to their lengths, in whole `grain`s."""
    budget, period = need
    shortest = -(-max(budget // PIECES, SWITCHES_IN_A_PIECE * switch, 1) // grain) * grain
    ends, spans = [end for _, end in gaps], []
    for begin in range(0, cycle, period):
        near = gaps[bisect.bisect_right(ends, begin) : bisect.bisect_left(ends, begin + period) + 1]
        inside = [
            (max(start, begin), min(end, begin + period)) for start, end in near if start < begin + period
        ]
        free, passed, taken = sum(end - start for start, end in inside), 0, 0
        if free < budget:
            return None
        for start, end in inside:
            passed += end - start
            if (behind := -(-budget * passed // (free * grain)) * grain - taken) > 0:
                piece = min(max(behind, shortest), end - start, budget - taken)
                spans.append((start, start + piece))
                taken += piece
    return spans


def _earliest_deadline_first(needs: Sequence[Need], cycle: int) -> list[Placed] | None:
    spans: list[list[Span]] = [[] for _ in needs]
    releases = sorted(
        (time, index) for index, (_, period) in enumerate(needs) for time in range(0, cycle, period)
    )
    ready: list[list[int]] = []  # deadline, release, index and what is left; the earlier release wins a tie
    now = 0
    for time, released in [*releases, (cycle, -1)]:
        while ready and now < time:
            deadline, release, index, left = job = ready[0]
            end, own = min(now + left, time), spans[index]
            if now + left > deadline:
                return None
            own.append((own.pop()[0] if now > release and own and own[-1][1] == now else now, end))
            job[3], now = left - (end - now), end
            if not job[3]:
                heapq.heappop(ready)
        now = time
        if released >= 0:
            heapq.heappush(ready, [time + needs[released][1], time, released, needs[released][0]])
    return None if ready else [Placed(cycle, own) for own in spans]
