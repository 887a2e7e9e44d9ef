"""The whole Pareto front of a small level, proved, by a dynamic programme over subsets.

It is the ε-constraint method. One pass finds the least cost among the allocations below a given utilization,
by a min-plus subset convolution for each bin: table b holds, for every set of units, the least cost of
putting it into the first b bins. The next pass must beat that allocation's utilization, and so on until a
pass finds nothing. Every comparison that decides is between integers.

Headroom is that of the worst partition, so there the convolution is min-max, on the ranks of the sets'
headrooms. Two that round to one float64 count as equal.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from jaxopt_ima.solving.budget import Budget
from jaxopt_ima.solving.exact.contents import Contents, contents, integers, largest_cost
from jaxopt_ima.solving.exact.parts import move_limit, open_bins, units
from jaxopt_ima.spec.level import Level

MOST_UNITS = 22  # a table of 2²² entries for each bin still fits in memory
MOST_WORK = 3e10  # pairs of subsets in one pass
SECONDS_PER_PAIR = 1.7e-10  # measured on one core
_BEAM = 48  # ties followed while tracing back; more seldom saves a pass
_BYTES_AT_ONCE = 2**22  # a block that stays in the cache


class _Optimum(NamedTuple):
    utilization: Fraction
    cost: int
    masks: tuple[int, ...]  # (bins,)


def work(level: Level) -> float:
    """The pairs of subsets that one pass weighs, or their equal in other labour; infinite past any limit."""
    free = sum(len(open_bins(level, unit)) != 1 for unit in units(level))
    if free > MOST_UNITS:
        return float("inf")
    limit, bins = move_limit(level) or 0, len(level.bins)
    width = 200 if _cost_type(level) is object else 1 + (_cost_type(level) is np.int64)
    merges = max(bins - 2, 0) * (3.0**free + 1e5) * width * (limit + 1) * (limit + 2) / 2
    return merges + 2.0**free * (300 * bins * (limit + 1) + 100 * (len(level.items) - free))


def exact_front(level: Level, budget: Budget) -> Iterator[tuple[int, ...]]:
    """Allocations of falling utilization, among which is the whole front unless the budget runs out."""
    choices = {unit: open_bins(level, unit) for unit in units(level)}
    free = [unit for unit, bins in choices.items() if len(bins) != 1]
    bits = {item: 1 << position for position, unit in enumerate(free) for item in unit}
    places = {item: bins[0] for unit, bins in choices.items() if len(bins) == 1 for item in unit}
    sets = [
        contents(level, bin_, bits, {item for item in places if places[item] == bin_}, budget)
        for bin_ in range(len(level.bins))
    ]
    if level.periodic:
        values = np.unique(np.concatenate([bin_sets.cost for bin_sets in sets]))
        sets = [dataclasses.replace(own, cost=np.searchsorted(values, own.cost)) for own in sets]
    least_cost = functools.partial(_least_cost, level, len(free), budget)

    found, ties, floor = least_cost(sets), 0, -1.0
    while found:
        chosen = {item: bin_ for bin_, mask in enumerate(found.masks) for item in bits if mask & bits[item]}
        yield tuple(bin_ for _, bin_ in sorted((places | chosen).items()))
        sets = [bin_sets.below(found.utilization) for bin_sets in sets]
        following = None
        # Where many allocations cost the same, halving finds the best of them in fewer passes.
        while ties > 1 and not following:
            between = np.concatenate([bin_sets.utilization for bin_sets in sets])
            if len(between := np.unique(between[between > floor])) < 4:
                break
            middle = between[len(between) // 2]
            following = least_cost([bin_sets.below(Fraction(middle)) for bin_sets in sets])
            if not following or following.cost > found.cost:
                following, floor = None, middle
        following = following or least_cost(sets)
        ties, floor = (ties + 1, floor) if following and following.cost == found.cost else (0, -1.0)
        found = following


def _cost_type(level: Level) -> type:
    return integers(2 * (largest_cost(level) + 1))


def _least_cost(level: Level, free: int, budget: Budget, sets: Sequence[Contents]) -> _Optimum | None:
    """An allocation of least cost that is made of `sets`; of several, one of low utilization."""
    if not all(len(bin_sets.mask) for bin_sets in sets):
        return None
    infinite, kind, layers = largest_cost(level) + 1, _cost_type(level), (move_limit(level) or 0) + 1
    combine = np.maximum if level.periodic else np.add
    # tables[b][k, mask]: with at most k moves
    tables = [np.full((layers, 2**free), infinite, kind)]
    tables[0][:, 0] = 0
    for bin_sets in sets[:-1]:
        budget.spend(layers * 2**free * 3e-8)
        own = np.full((layers, 2**free), infinite, kind)
        own[bin_sets.moves, bin_sets.mask] = bin_sets.cost
        if len(tables) == 1:
            tables.append(np.minimum.accumulate(own, axis=0))
            continue
        merged = np.full_like(own, infinite)
        for total in range(layers):
            for moves in range(total + 1):
                _merge(tables[-1][total - moves], own[moves], merged[total], combine, infinite, budget)
        tables.append(merged)
    return _trace_back(tables, sets, combine, infinite, budget)


@functools.cache
def _disjoint_pairs(bits: int) -> tuple[np.ndarray, np.ndarray]:
    """All 3**bits of them, sorted by their union."""
    first = second = np.zeros(1, int)
    for bit in 1 << np.arange(bits):
        first, second = np.r_[first, first | bit, first], np.r_[second, second, second | bit]
    order = np.argsort(first | second, kind="stable")
    return first[order], second[order]


@functools.cache
def _views(bits: int, subset: int) -> tuple[tuple, tuple]:
    """In an array with an axis for each bit: the sets that avoid `subset`, and those joined with it."""
    inside = [subset >> bit & 1 for bit in reversed(range(bits))]
    avoiding, joined = (tuple(side if bit else slice(None) for bit in inside) for side in (0, 1))
    return avoiding, joined


def _merge(
    first: np.ndarray, second: np.ndarray, out: np.ndarray, combine: np.ufunc, infinite: int, budget: Budget
) -> None:
    """out[A ∪ B] = min(combine(first[A], second[B])) over disjoint A and B.

    Pairs of the masks' low bits lie along the last axis, which NumPy vectorises; the high bits are looped.
    """
    bits = len(first).bit_length() - 1
    low = min(bits, max(bits // 2, 8))
    high = bits - low
    first, second, out = (table.reshape(2**high, 2**low) for table in (first, second, out))
    left, right = _disjoint_pairs(low)
    possible = (first.min(axis=0)[left] < infinite) & (second.min(axis=0)[right] < infinite)
    left, right = left[possible], right[possible]
    subsets = np.flatnonzero((second < infinite).any(axis=1)).tolist()
    pairs = sum(2 ** (high - subset.bit_count()) for subset in subsets) + 10 * 2**high
    columns = max(_BYTES_AT_ONCE // (2**high * first.itemsize), 1024)
    for start in range(0, len(left), columns):
        some_left, some_right = left[start : start + columns], right[start : start + columns]
        budget.spend(len(some_left) * pairs * SECONDS_PER_PAIR * first.itemsize / 2 + 5e-6 * len(subsets))
        known = first.take(some_left, axis=1).reshape(*[2] * high, -1)
        best = np.full_like(known, infinite)
        for subset in subsets:
            avoiding, joined = _views(high, subset)
            costs = combine(known[avoiding], second[subset].take(some_right))
            np.minimum(best[joined], costs, out=best[joined])
        unions, starts = np.unique(some_left | some_right, return_index=True)
        best = np.minimum.reduceat(best.reshape(2**high, -1), starts, axis=1)
        out[:, unions] = np.minimum(out[:, unions], best)


def _trace_back(
    tables: Sequence[np.ndarray], sets: Sequence[Contents], combine: np.ufunc, infinite: int, budget: Budget
) -> _Optimum | None:
    """Follow the cheapest choices from the last bin to the first, keeping the least utilized ways."""
    layers, size = tables[0].shape
    ways = {(size - 1, layers - 1): (0.0, tuple[int, ...]())}  # what is left to place and to move
    least = None
    for table, bin_sets in zip(tables[::-1], sets[::-1]):
        used, costs, longer = bin_sets.utilization, bin_sets.cost.astype(table.dtype), []
        for (left, moves), (peak, path) in ways.items():
            budget.spend(len(used) * 2e-9 + 3e-5)
            inside = np.flatnonzero((bin_sets.mask & ~left == 0) & (bin_sets.moves <= moves))
            before = table[moves - bin_sets.moves[inside], left ^ bin_sets.mask[inside]]
            totals = combine(before, costs[inside])
            if not len(inside) or totals.min() >= infinite:
                return None
            # Under a maximum, the other bins may cost as much as the worst does.
            least = totals.min() if combine is np.add or least is None else least
            tight = inside[totals <= least]
            for index in tight[np.argsort(used[tight], kind="stable")[:_BEAM]].tolist():
                rest = left ^ int(bin_sets.mask[index]), moves - int(bin_sets.moves[index])
                longer.append((max(peak, used[index]), (index, *path), rest))
        ways = {}
        for peak, path, rest in sorted(longer):
            if len(ways) < _BEAM:
                ways.setdefault(rest, (peak, path))
    chosen = list(zip(sets, min(ways.values())[1]))
    return _Optimum(
        utilization=max(Fraction(int(bin_sets.load[index]), bin_sets.divisor) for bin_sets, index in chosen),
        cost=(sum if combine is np.add else max)(int(bin_sets.cost[index]) for bin_sets, index in chosen),
        masks=tuple(int(bin_sets.mask[index]) for bin_sets, index in chosen),
    )
