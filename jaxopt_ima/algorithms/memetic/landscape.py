"""An allocation problem as the tables that incremental (delta) evaluation of a swap reads.

Items that must be together form one *unit*, carried by the first of them. After the items come *dummies*, at
least one fixed in each bin, so that moving a unit is swapping it with a dummy. The cost, the `separate` rule
and the deadlines are all sums over pairs in one bin. So a unit acts on the others through rows of integers,
its `interaction`, and a bin through the sum over its units: the gain table of Kernighan and Lin's graph
partitioning, or the conflict table of TabuCol. Equation numbers are those of the MSQ-MODE paper.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ima.algorithms.memetic.rows import Rows, as_float, at, pack, pick, scatter_add
from jaxopt_ima.problems.allocation import AllocationProblem, Load
from jaxopt_ima.problems.arrays import product

COST, CONFLICTS = 0, 1  # the rows of `Interaction.pairs`
_VECTOR_WIDTH = 16  # int32 in the widest vector registers; rows are padded to a multiple


class ResourceTerms(NamedTuple):
    """One resource, such as time or memory."""

    demand: Array  # (1 or bins, width) of each unit
    capacity: Array  # (bins,)
    rate: Array  # (bins,) the utilization that a load of 1 adds
    per_item: Array  # 1 / the mean demand, to count an overload in items


class ItemData(NamedTuple):
    """Of each item or dummy. All but the first are 0 on the partition level."""

    demands: tuple[Array, ...]  # its unit's, of each resource, in the first bin
    wcet: Array
    cost: Array  # the same in units of cost
    period_class: Array
    first_peer: Array  # it delays the other tasks from this one on
    successor: Array  # the next task of the same unit, or a dummy
    per_item: Array  # 1 / the mean interference from one task above it, to count lateness in items


class Interaction(NamedTuple):
    """What a unit, or a bin, does to each other that shares its bin."""

    pairs: Array  # (rows, 1 or 2, width) cost, and conflicts if anything must be separate
    interference: Array | None  # (rows, points, width) on the task level


class Landscape(NamedTuple):
    """What stays fixed during a round. A rule that the problem lacks is None."""

    problem: AllocationProblem
    leader: Array  # (width,) who carries each item; a dummy carries itself
    resources: tuple[ResourceTerms, ...]  # time first
    item_data: Array  # (1, fields, width)
    conflicts: Array | None  # (width, width) int8: 1 where two units must be separate
    traffic: Array | None  # (width, width) the delay that two units save by sharing a node
    releases: Array | None  # (classes, points, width) of periodic tasks
    limit: Array | None  # (1 or bins, points, width) a task is in time if it keeps to one point's limit
    allowed: Array | None  # (bins, width)
    moved: Array | None  # (bins, width) how many of a unit's items have left their origin if it lies there
    base_cost: Array  # the cost if no two units shared a bin
    cost_scale: Array  # the typical cost of one move


def build_landscape(problem: AllocationProblem) -> Landscape:
    """The tables of `problem`. Their width is items + bins, rounded up."""
    items, bins = problem.items, problem.bins
    width = -(-(items + bins) // _VECTOR_WIDTH) * _VECTOR_WIDTH
    leader = jnp.arange(items) if problem.leader is None else problem.leader

    def by_unit(values: Array) -> Array:
        """(items, k) to (k, width), summed over each unit."""
        if problem.leader is None:
            return _padded(values.T, width)
        return jax.ops.segment_sum(values, leader, width).T

    def terms(load: Load) -> ResourceTerms:
        total = jnp.maximum(load.demand.max(axis=1).sum(), 1)
        return ResourceTerms(by_unit(load.demand), load.capacity, load.rate / problem.divisor, items / total)

    def by_pair(pairs: Array, values: Array) -> Array:
        first, second = leader[pairs].T
        cells = jnp.concatenate([first, second]), jnp.concatenate([second, first])
        both = jnp.zeros((width, width), values.dtype).at[cells]
        return (both.max if values.dtype == jnp.int8 else both.add)(jnp.tile(values * (first != second), 2))

    conflicts = traffic = releases = limit = allowed = moved = None
    if len(problem.separate):
        conflicts = by_pair(problem.separate, jnp.ones(len(problem.separate), jnp.int8))
    if problem.allowed is not None:
        allowed = by_unit((~problem.allowed).astype(jnp.int32)) == 0
    if problem.origin is not None and problem.max_moves is not None:
        origin = problem.origin[:, None]
        moved = by_unit(((origin >= 0) & (origin != jnp.arange(bins)[None])).astype(jnp.int32))
    if problem.periodic is not None:
        releases = _padded(problem.periodic.releases, width)

    resources = tuple(map(terms, problem.resources))
    item_data = ItemData(tuple(own.demand[0] for own in resources), *[jnp.zeros(width, jnp.int32)] * 6)
    base_cost, cost_scale = jnp.int32(0), jnp.float32(1)
    if len(problem.delays):
        traffic = by_pair(problem.delay_pairs, problem.delays)
        first, second = leader[problem.delay_pairs].T
        base_cost = (problem.delays * (first != second)).sum()
        neighbours = max(2 * len(problem.delays) / (items * bins), 1)
        cost_scale = jnp.maximum(base_cost / jnp.maximum((first != second).sum(), 1), 1) * neighbours**0.5
    if problem.wcet is not None:
        item_data, limit, base_cost = _timing(problem, item_data)
        cost_scale = jnp.maximum(item_data.cost.sum() / items, 1)
    return Landscape(
        problem=problem,
        leader=jnp.concatenate([leader, jnp.arange(items, width)]),
        resources=resources,
        item_data=pack(field[None] for field in jax.tree.leaves(item_data)),
        conflicts=conflicts,
        traffic=traffic,
        releases=releases,
        limit=limit,
        allowed=allowed,
        moved=moved,
        base_cost=base_cost,
        cost_scale=cost_scale,
    )


def item_data(space: Landscape, unit: Array | None = None) -> ItemData:
    """Those of units (lanes, 1), or else of all, (1, width)."""
    *whole, per_item = jnp.unstack(space.item_data if unit is None else pick(space.item_data, unit), axis=1)
    count = len(space.resources)
    return ItemData._make([tuple(whole[:count]), *whole[count:], as_float(per_item)])


def lateness(space: Landscape, interference: Rows, limits: Rows, task: ItemData) -> Array:
    """How late tasks are at their best points, in items; negative if they are in time.

    Where headroom counts, it is demand / supply − 1, times the items in a bin: that orders as headroom does.
    """
    if not space.problem.by_headroom:
        return product(functools.reduce(jnp.minimum, map(jnp.subtract, interference, limits)), task.per_item)
    shares = (
        (delay - limit).astype(jnp.float32) / jnp.maximum(limit + task.wcet, 1)
        for delay, limit in zip(interference, limits)
    )
    return product(functools.reduce(jnp.minimum, shares), items_a_bin(space))


def items_a_bin(space: Landscape) -> float:
    return space.problem.items / space.problem.bins


def interaction(space: Landscape, unit: Array, own: ItemData) -> Interaction:
    """The interactions of units (lanes, 1) with the data `own`. A dummy has none."""
    cost, interference = jnp.zeros((len(unit), len(space.leader)), jnp.int32), None
    if space.traffic is not None:
        cost = -at(space.traffic, unit[:, 0])
    if space.limit is not None:
        of_tasks = _task_interaction if space.problem.leader is None else _unit_interaction
        cost, interference = of_tasks(space, unit, own)
    if space.conflicts is None:
        return Interaction(cost[:, None], interference)
    conflicts = at(space.conflicts, unit).astype(jnp.int32)
    pairs = jnp.where(jnp.arange(2)[None, :, None] == COST, cost[:, None], conflicts)
    return Interaction(pairs, interference)


def _task_interaction(space: Landscape, task: Array, own: ItemData) -> tuple[Array, Array]:
    """Of two tasks in a partition, the lower waits for the higher (Eq. 1)."""
    other, count = jnp.arange(len(space.leader))[None], space.problem.items
    below = (other > task) & (other < count)
    above = jnp.where((other < task) & (task < count), item_data(space).cost, 0)
    delayed = below
    if space.problem.periodic is not None and space.problem.periodic.first_peer is not None:
        delayed = (other >= own.first_peer) & (other != task) & (other < count)
    interference = jnp.where(delayed, own.wcet, 0)[:, None]
    if space.releases is not None:
        interference *= at(space.releases, own.period_class[:, 0])
    return jnp.where(below, own.cost, above), interference


def _unit_interaction(space: Landscape, unit: Array, own: ItemData) -> tuple[Array, Array]:
    def add(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        task, cost, interference = carry
        member = item_data(space, task)
        more_cost, more_interference = _task_interaction(space, task, member)
        return member.successor, cost + more_cost, interference + more_interference

    start = own.successor, *_task_interaction(space, unit, own)
    _, cost, interference = jax.lax.while_loop(lambda carry: carry[0].min() < space.problem.items, add, start)
    cost = jnp.where(space.leader[None] == unit, 0, cost).T
    return scatter_add(jnp.zeros_like(cost), space.leader, cost).T, interference


def _padded(values: Array, width: int, filler: float = 0) -> Array:
    padding = [(0, 0)] * (values.ndim - 1) + [(0, width - values.shape[-1])]
    return jnp.pad(values, padding, constant_values=filler)


def _timing(problem: AllocationProblem, item_data: ItemData) -> tuple[ItemData, Array, Array]:
    """The tasks' data, the limits on their interference, and the cost if no two units shared a bin."""
    wcet, items, width = problem.wcet, problem.items, len(item_data.wcet)
    assert wcet is not None
    costs = (wcet + (1 << problem.cost_shift >> 1)) >> problem.cost_shift
    costs *= not problem.by_headroom  # that is no sum over pairs: the lanes treat it as a second target
    if (test := problem.periodic) is not None:
        if test.first_peer is not None:
            item_data = item_data._replace(first_peer=_padded(test.first_peer, width))
        item_data = item_data._replace(period_class=_padded(test.period_class, width))
        limit = test.supply.transpose(2, 0, 1) - wcet[None, None]
        by_class = jax.ops.segment_sum(wcet, test.period_class, len(test.releases))
        total = (by_class[:, None] * test.releases[:, 0]).sum(axis=0)
    else:
        assert problem.deadlines is not None
        limit, total = (problem.deadlines - wcet)[None, None], jnp.full(items, wcet.sum())
    waiting = jnp.ones_like(costs)  # for each task: itself, and those below it in its own unit
    if (leader := problem.leader) is not None:
        grouped = jnp.argsort(leader, stable=True)
        following = jnp.where(leader[grouped[1:]] == leader[grouped[:-1]], grouped[1:], items)
        item_data = item_data._replace(successor=jnp.full(width, items).at[grouped[:-1]].set(following))
        rank = jnp.zeros_like(grouped).at[grouped].set(jnp.arange(items))
        waiting += jax.ops.segment_max(rank, leader, items)[leader] - rank
    per_item = _padded(items / jnp.maximum(total, 1), width, 1)
    item_data = item_data._replace(wcet=_padded(wcet, width), cost=_padded(costs, width), per_item=per_item)
    return item_data, _padded(limit, width, 2**30), (costs * waiting).sum()
