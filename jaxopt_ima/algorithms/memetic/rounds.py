"""Restarts: where the lanes begin a round, and the ε-constraint on utilization that each works under."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ima.algorithms.archive import Archive
from jaxopt_ima.algorithms.memetic.landscape import Landscape, items_a_bin
from jaxopt_ima.algorithms.memetic.moves import Target
from jaxopt_ima.problems.allocation import AllocationProblem
from jaxopt_ima.problems.arrays import product
from jaxopt_ima.problems.draws import Draws

_LOW_END, _HIGH_END = 0.15, 0.1  # the shares of the lanes that extend the front's two ends
_NO_LIMIT = 1.1  # a target that no feasible allocation reaches
_LOW_END_STEP = 0.007  # how far below the least utilization found its lanes aim: within a few swaps' reach
_HEADROOM_STEP = 0.004  # likewise for headroom
_LOW_END_COST_WEIGHT = 0.3  # the lanes at the low end give up cost for utilization
_WIDEST_GAP = 0.1  # relative; a wider gap in the front is likely to be empty, and gets no more lanes


class RoundSchedule(NamedTuple):
    """(lanes, 1) each, for one round. Lanes differ, as a portfolio, so that some suit any system."""

    target: Array  # the utilization to stay below
    start: Array  # how far along the cooling the lane begins, from 0 to 1
    temperature_factor: Array
    adaptation_factor: Array  # on how fast its penalty weights change


def initial_targets(space: Landscape, quantile: Array) -> Array:
    """From about what perfect balance would give up to no limit, for `quantile` from 0 to 1."""
    even = jnp.float32(0)
    for resource in space.resources:
        sizes = 1 / jnp.maximum(resource.rate, 1e-30)
        relative = (sizes / sizes.max() * 2**19).astype(jnp.int32).sum() / 2**19
        even += space.problem.items / resource.per_item / (relative * sizes.max())
    return even + product(_NO_LIMIT - even, quantile**3)


def draw_targets(draws: Draws, archive: Archive, quantile: Array) -> tuple[Array, Array]:
    """Utilizations between the archive's points, more of them in its wide gaps, and a member near each."""
    used, cost = archive.objectives
    count = jnp.isfinite(cost).sum()
    inside = jnp.arange(1, len(cost)) < count
    gaps = jnp.minimum(used[1:] / (used[:-1] + 1e-30), (cost[:-1] + 1) / (cost[1:] + 1)) - 1
    gaps = jnp.where(inside, jnp.minimum(gaps, _WIDEST_GAP) * 2**16 + 1, 0).astype(jnp.int32)
    edges = jnp.cumsum(jnp.where(inside, 2 * gaps + gaps.sum() // count, 0))
    position = (quantile - _LOW_END) * (edges[-1] / (1 - _LOW_END - _HIGH_END))
    passed = (edges[None] <= position).sum(1, keepdims=True)
    left = jnp.where(quantile < _LOW_END, -1, jnp.minimum(passed, count - 1))
    low = used[jnp.maximum(left, 0)]
    high = jnp.where(quantile > 1 - _HIGH_END, _NO_LIMIT, used[jnp.minimum(left + 1, count - 1)])
    between, side = draws.uniform((2, *quantile.shape))
    return low + product(between, high - low), jnp.clip(left + (side < between), 0, count - 1)[:, 0]


def current_targets(space: Landscape, schedule: RoundSchedule, archive: Archive) -> tuple[Target, Array]:
    """Each lane's target now, and the weight of cost in its energy.

    The first lanes follow the front's low end as it moves, since one step a round wouldn't reach it.
    """
    size = len(schedule.target)
    at_low_end = (jnp.arange(size)[:, None] < max(round(_LOW_END * size), 1)) & (archive.violation == 0)
    below_front = archive.objectives[0][0] * (1 - product(_LOW_END_STEP, schedule.temperature_factor))
    cost_weight = jnp.where(at_low_end, _LOW_END_COST_WEIGHT, 1.0)
    utilization = jnp.where(at_low_end, below_front, schedule.target)
    if not space.problem.by_headroom:
        return Target(utilization, None), cost_weight
    # A little more headroom than the archive has within that utilization; any, where it has no such point.
    used, ratios = archive.objectives
    within = (used[None] <= utilization) & (archive.violation == 0)
    ratio = jnp.where(within, ratios[None], _NO_LIMIT).min(axis=1, keepdims=True)
    ratio = product(ratio, 1 - product(_HEADROOM_STEP, schedule.temperature_factor))
    return Target(utilization, product(ratio - 1, items_a_bin(space))), cost_weight


def exchange_bins(draws: Draws, space: Landscape, allocations: Array) -> Array:
    """A perturbation: two bins exchange their contents. That keeps the cost, and swaps would not find it."""
    one, other = draws.below((2, len(allocations), 1), space.problem.bins)
    trial = jnp.where(allocations == one, other, jnp.where(allocations == other, one, allocations))
    if space.allowed is None:
        return trial
    return jnp.where(space.allowed[trial, space.leader[None, : space.problem.items]], trial, allocations)


def coarsen(draws: Draws, problem: AllocationProblem, allocation: Array, cost: Array) -> Array:
    """Leaders for one round, which contract each node's heavy edges, as multilevel partitioning does.

    Such a cluster is too costly to break up, so moves of single partitions would never shift it.
    """
    index = jnp.arange(problem.items)
    leader = index if problem.leader is None else problem.leader
    first, second = problem.delay_pairs.T
    # The threshold is drawn from half to four times the cost of an item, so that clusters vary in size.
    large = problem.delays > cost / problem.items * jnp.exp2(3 * draws.uniform(()) - 1)
    second = jnp.where(large & (allocation[first] == allocation[second]), second, first)

    def merge(leader: Array) -> Array:
        ends = leader[first], leader[second]
        leader = leader.at[jnp.maximum(*ends)].min(jnp.minimum(*ends))
        return leader[leader]

    def unmerged(leader: Array) -> Array:
        return (leader[first] != leader[second]).any() | (leader[leader] != leader).any()

    return jax.lax.while_loop(unmerged, merge, leader)


def initial_allocations(draws: Draws, problem: AllocationProblem, size: int) -> Array:
    """(items, size), with units together and in bins that they may enter: at their origin, or at random."""
    shape, choices, counts = (problem.items, size), problem.choices, problem.choice_counts
    leader = jnp.arange(problem.items) if problem.leader is None else problem.leader
    if choices is None or counts is None:
        allocations = draws.below(shape, problem.bins)
    else:
        allocations = jnp.take_along_axis(choices, draws.below(shape, counts[:, None]), axis=1)
    if problem.origin is not None:
        origin = jax.ops.segment_max(problem.origin, leader, problem.items)[leader, None]
        stays = origin >= 0
        if choices is not None and counts is not None:
            open_ = jnp.arange(problem.bins)[None] < counts[:, None]
            stays &= ((choices == origin) & open_).any(1, keepdims=True)
        allocations = jnp.where(stays, origin, allocations)
    return allocations[leader]
