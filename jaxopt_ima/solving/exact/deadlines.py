"""Which sets of tasks are in time on one partition's windows, and with how much headroom."""

import functools
from collections.abc import Sequence

import numpy as np

from jaxopt_ima.solving.budget import Budget
from jaxopt_ima.spec.demand_table import DemandTable, demand_table
from jaxopt_ima.spec.response import TaskTiming, headroom, in_time
from jaxopt_ima.spec.supply import Fluid, Supply

_MOST_POINTS = 128  # with more, or with few sets, the analysis of each set is quicker than a table
_FEW_SETS = 32
_LOW_BITS = 11  # a set's demand is the sum of two look-ups, by the low and the high bits of its mask
_BLOCK = 2**14  # sets at once, to stay in the cache
# Nominal seconds, as measured.
_TASK_SECONDS, _POINT_SECONDS = 4e-5, 6e-9


def judged_sets(
    tasks: Sequence[TaskTiming], bits: Sequence[int], masks: np.ndarray, supply: Supply, budget: Budget
) -> tuple[np.ndarray, np.ndarray]:
    """For each set, whether it is in time, and if so 1 / its headroom.

    `tasks` come by rank. One is in the sets whose `masks` have its entry of `bits`, and in all if that is 0.
    """
    if len(masks) > _FEW_SETS and not isinstance(supply, Fluid) and (table := _table(tuple(tasks))).exact:
        return _by_table(table, bits, masks, supply, budget)
    budget.spend(sum(np.count_nonzero(masks & bit == bit) for bit in bits) * _TASK_SECONDS)
    fits, ratio = np.ones(len(masks), bool), np.zeros(len(masks))
    for index, mask in enumerate(masks.tolist()):
        budget.spend()
        if members := [task for task, bit in zip(tasks, bits) if mask & bit == bit]:
            fits[index] = in_time(members, supply)
            ratio[index] = 1 / headroom(members, supply) if fits[index] else np.inf
    return fits, ratio


@functools.lru_cache(64)
def _table(tasks: tuple[TaskTiming, ...]) -> DemandTable:
    return demand_table(tasks, _MOST_POINTS)


def _by_table(
    table: DemandTable, bits: Sequence[int], masks: np.ndarray, supply: Supply, budget: Budget
) -> tuple[np.ndarray, np.ndarray]:
    """A task must pass at some point after each closing of a window; that point may differ among them."""
    fits, ratio = np.ones(len(masks), bool), np.zeros(len(masks))
    for task, own_bit in enumerate(bits):
        times, points = np.unique(table.times[:, task], return_index=True)
        work = table.releases[:, points, task][table.period_class] * table.wcet[:, None]
        work[table.first_peer > table.first_peer[task]], work[task] = 0, table.wcet[task]
        by_bit = {bit: work[np.equal(bits, bit)].sum(axis=0) for bit in {0, *bits}}
        sums = [by_bit[0][None], 0 * by_bit[0][None]]
        for position in range(max(bits).bit_length()):
            half = position >= _LOW_BITS
            sums[half] = np.concatenate([sums[half], sums[half] + by_bit.get(1 << position, 0)])
        given = [[supply.given(start, time) for time in times.tolist()] for start in supply.closings]
        available = np.array(given, work.dtype) - table.blocking[task]
        holders = np.flatnonzero(fits & (masks & own_bit == own_bit))
        budget.spend(len(holders) * available.size * _POINT_SECONDS + 5 * _TASK_SECONDS)
        for start in range(0, len(holders), _BLOCK):
            block = holders[start : start + _BLOCK]
            demand = sums[0][masks[block] & 2**_LOW_BITS - 1] + sums[1][masks[block] >> _LOW_BITS]
            for limits in available:
                fits[block] &= (demand <= limits).any(axis=1)
                ratios = np.where(limits > 0, demand / np.maximum(limits, 1), np.inf).astype(float)
                ratio[block] = np.maximum(ratio[block], ratios.min(axis=1))
    return fits, ratio
