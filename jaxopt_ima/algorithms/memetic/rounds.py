"""Where the lanes start a round, and what each aims for."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ima.algorithms.archive import Archive
from jaxopt_ima.algorithms.draws import Draws
from jaxopt_ima.algorithms.memetic.landscape import Landscape
from jaxopt_ima.problems.allocation import Problem
from jaxopt_ima.problems.arrays import product

_LOW_END, _HIGH_END = 0.15, 0.1  # the shares of the lanes that push the front's two ends
_NO_LIMIT = 1.1
_LEAD, _LITTLE_CARE = 0.007, 0.3


class Plan(NamedTuple):
    """(lanes, 1) each, for one round. Lanes differ, so that some suit whatever the system is like."""

    target: Array  # the utilization to stay below
    start: Array  # how far along the cooling the lane begins, from 0 to 1
    warmth: Array  # a factor on its temperatures
    haste: Array  # and on how fast its weights change


def blind_targets(land: Landscape, spread: Array) -> Array:
    """From about what perfect balance would give up to no limit, for `spread` from 0 to 1."""
    even = jnp.float32(0)
    for need in (land.time, land.memory):
        sizes = 1 / jnp.maximum(need.rate, 1e-30)
        relative = (sizes / sizes.max() * 2**19).astype(jnp.int32).sum() / 2**19
        even += land.problem.items / need.per_item / (relative * sizes.max())
    return even + product(_NO_LIMIT - even, spread**3)


def targets(draws: Draws, archive: Archive, spread: Array) -> tuple[Array, Array]:
    """Utilizations between the archive's points, more of them in its wide gaps, and a member near each."""
    used, cost = archive.utilization, archive.cost
    count = jnp.isfinite(cost).sum()
    inside = jnp.arange(1, len(cost)) < count
    room = jnp.minimum(used[1:] / (used[:-1] + 1e-30), (cost[:-1] + 1) / (cost[1:] + 1)) - 1
    room = jnp.where(inside, jnp.minimum(room, 0.1) * 2**16 + 1, 0).astype(jnp.int32)
    edges = jnp.cumsum(jnp.where(inside, 2 * room + room.sum() // count, 0))
    position = (spread - _LOW_END) * (edges[-1] / (1 - _LOW_END - _HIGH_END))
    left = jnp.where(
        spread < _LOW_END, -1, jnp.minimum((edges[None] <= position).sum(1, keepdims=True), count - 1)
    )
    low = used[jnp.maximum(left, 0)]
    high = jnp.where(spread > 1 - _HIGH_END, _NO_LIMIT, used[jnp.minimum(left + 1, count - 1)])
    between, side = draws.uniform((2, *spread.shape))
    return low + product(between, high - low), jnp.clip(left + (side < between), 0, count - 1)[:, 0]


def aims(plan: Plan, archive: Archive) -> tuple[Array, Array]:
    """Each lane's target now, and how much it cares for cost.

    The first lanes chase the front's low end as it moves, since one step a round wouldn't reach it.
    """
    size = len(plan.target)
    chases = (jnp.arange(size)[:, None] < max(round(_LOW_END * size), 1)) & (archive.violation == 0)
    ahead = archive.utilization[0] * (1 - product(_LEAD, plan.warmth))
    return jnp.where(chases, ahead, plan.target), jnp.where(chases, _LITTLE_CARE, 1.0)


def traded(draws: Draws, land: Landscape, allocations: Array) -> Array:
    """Two bins trade all that they hold. That keeps the cost, and no series of swaps finds it."""
    one, other = draws.below((2, len(allocations), 1), land.problem.bins)
    trial = jnp.where(allocations == one, other, jnp.where(allocations == other, one, allocations))
    if land.allowed is None:
        return trial
    return jnp.where(land.allowed[trial, land.leader[None, : land.problem.items]], trial, allocations)


def clusters(draws: Draws, problem: Problem, allocation: Array, cost: Array) -> Array:
    """Leaders for one round, which also bind the partitions that share a node and a large delay.

    Such a cluster is too costly to break up, so moves of single partitions would never shift it.
    """
    index = jnp.arange(problem.items)
    leader = index if problem.leader is None else problem.leader
    first, second = problem.delay_pairs.T
    large = problem.delays > cost / problem.items * jnp.exp2(3 * draws.uniform(()) - 1)
    second = jnp.where(large & (allocation[first] == allocation[second]), second, first)

    def merge(leader: Array) -> Array:
        ends = leader[first], leader[second]
        leader = leader.at[jnp.maximum(*ends)].min(jnp.minimum(*ends))
        return leader[leader]

    def unsettled(leader: Array) -> Array:
        return (leader[first] != leader[second]).any() | (leader[leader] != leader).any()

    return jax.lax.while_loop(unsettled, merge, leader)


def first_allocations(draws: Draws, problem: Problem, size: int) -> Array:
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
            stays &= ((choices == origin) & (jnp.arange(problem.bins)[None] < counts[:, None])).any(
                1, keepdims=True
            )
        allocations = jnp.where(stays, origin, allocations)
    return allocations[leader]
