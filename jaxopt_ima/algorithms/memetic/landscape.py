"""A problem as the local search sees it.

Items that must be together form one *unit*, carried by the first of them. After the items come the *holes*,
at least one fixed in each bin, so that moving a unit is swapping it with a hole. The cost, the `separate`
rule and the deadlines are all sums over pairs in one bin. So a unit acts on the others through rows of
integers, its `effect`, and a bin through the sum of its units' effects.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ima.algorithms.memetic.rows import added, at, floats, packed, pick
from jaxopt_ima.problems.allocation import Load, Problem

COST, CLASHES = 0, 1  # the rows of `Effect.pairs`


class Need(NamedTuple):
    """Time or memory."""

    demand: Array  # (1 or bins, width) of each unit
    capacity: Array  # (bins,)
    rate: Array  # (bins,) the utilization that a load of 1 adds
    per_item: Array  # 1 / the mean demand, to count an overload in items


class Traits(NamedTuple):
    """Of each item or hole. All but the first two are 0 on the partition level."""

    time: Array  # its unit's demand, in the first bin
    memory: Array
    wcet: Array
    cost: Array  # the same in units of cost
    period_class: Array
    successor: Array  # the next task of the same unit, or a hole
    per_item: Array  # 1 / the mean wait that one task above causes it, to count lateness in items


class Effect(NamedTuple):
    """What a unit, or a bin, does to each other that shares its bin."""

    pairs: Array  # (rows, 1 or 2, width) cost, and clashes if anything must be separate
    wait: Array | None  # (rows, points, width) on the task level


class Landscape(NamedTuple):
    problem: Problem
    leader: Array  # (width,) who carries each item; a hole carries itself
    time: Need
    memory: Need
    traits: Array  # (1, fields, width)
    clashes: Array | None  # (width, width) int8: 1 where two units must be separate
    traffic: Array | None  # (width, width) the delay that two units save by sharing a node
    releases: Array | None  # (classes, points, width) of periodic tasks
    limit: Array | None  # (1 or bins, points, width): a task is in time if at any point it waits no longer
    allowed: Array | None  # (bins, width)
    away: Array | None  # (bins, width) how many of a unit's items have left their origin if it lies there
    base_cost: Array  # the cost if no two units shared a bin
    cost_step: Array  # the typical cost of one move


def landscape(problem: Problem) -> Landscape:
    items, bins = problem.items, problem.bins
    width = -(-(items + bins) // 16) * 16  # whole vector registers
    leader = jnp.arange(items) if problem.leader is None else problem.leader

    def by_unit(values: Array) -> Array:
        """(items, k) to (k, width), summed over each unit."""
        if problem.leader is None:
            return _padded(values.T, width)
        return jax.ops.segment_sum(values, leader, width).T

    def need(load: Load) -> Need:
        total = jnp.maximum(load.demand.max(axis=1).sum(), 1)
        return Need(by_unit(load.demand), load.capacity, load.rate / problem.divisor, items / total)

    def by_pair(pairs: Array, values: Array) -> Array:
        first, second = leader[pairs].T
        cells = jnp.concatenate([first, second]), jnp.concatenate([second, first])
        both = jnp.zeros((width, width), values.dtype).at[cells]
        return (both.max if values.dtype == jnp.int8 else both.add)(jnp.tile(values * (first != second), 2))

    clashes = traffic = releases = limit = allowed = away = None
    if len(problem.separate):
        clashes = by_pair(problem.separate, jnp.ones(len(problem.separate), jnp.int8))
    if problem.allowed is not None:
        allowed = by_unit((~problem.allowed).astype(jnp.int32)) == 0
    if problem.origin is not None and problem.max_moves is not None:
        origin = problem.origin[:, None]
        away = by_unit(((origin >= 0) & (origin != jnp.arange(bins)[None])).astype(jnp.int32))
    if problem.periodic is not None:
        releases = _padded(problem.periodic.releases, width)

    time, memory = need(problem.time), need(problem.memory)
    traits = Traits(time.demand[0], memory.demand[0], *[jnp.zeros(width, jnp.int32)] * 5)
    base_cost, cost_step = jnp.int32(0), jnp.float32(1)
    if len(problem.delays):
        traffic = by_pair(problem.delay_pairs, problem.delays)
        first, second = leader[problem.delay_pairs].T
        base_cost = (problem.delays * (first != second)).sum()
        neighbours = max(2 * len(problem.delays) / (items * bins), 1)
        cost_step = jnp.maximum(base_cost / jnp.maximum((first != second).sum(), 1), 1) * neighbours**0.5
    if problem.wcet is not None:
        traits, limit, base_cost = _timing(problem, traits)
        cost_step = jnp.maximum(traits.cost.sum() / items, 1)
    return Landscape(
        problem=problem,
        leader=jnp.concatenate([leader, jnp.arange(items, width)]),
        time=time,
        memory=memory,
        traits=packed(field[None] for field in traits),
        clashes=clashes,
        traffic=traffic,
        releases=releases,
        limit=limit,
        allowed=allowed,
        away=away,
        base_cost=base_cost,
        cost_step=cost_step,
    )


def traits(land: Landscape, unit: Array | None = None) -> Traits:
    """Those of units (lanes, 1), or else of all, (1, width)."""
    *whole, per_item = jnp.unstack(land.traits if unit is None else pick(land.traits, unit), axis=1)
    return Traits._make([*whole, floats(per_item)])


def effect(land: Landscape, unit: Array, own: Traits) -> Effect:
    """The effects of units (lanes, 1) with the traits `own`. A hole has none."""
    cost, wait = jnp.zeros((len(unit), len(land.leader)), jnp.int32), None
    if land.traffic is not None:
        cost = -at(land.traffic, unit[:, 0])
    if land.limit is not None:
        cost, wait = (_task_effect if land.problem.leader is None else _unit_effect)(land, unit, own)
    if land.clashes is None:
        return Effect(cost[:, None], wait)
    clashes = at(land.clashes, unit).astype(jnp.int32)
    return Effect(jnp.where(jnp.arange(2)[None, :, None] == COST, cost[:, None], clashes), wait)


def _task_effect(land: Landscape, task: Array, own: Traits) -> tuple[Array, Array]:
    """Of two tasks in a partition, the lower waits for the higher (Eq. 1)."""
    other, count = jnp.arange(len(land.leader))[None], land.problem.items
    below = (other > task) & (other < count)
    above = jnp.where((other < task) & (task < count), traits(land).cost, 0)
    wait = jnp.where(below, own.wcet, 0)[:, None]
    if land.releases is not None:
        wait *= at(land.releases, own.period_class[:, 0])
    return jnp.where(below, own.cost, above), wait


def _unit_effect(land: Landscape, unit: Array, own: Traits) -> tuple[Array, Array]:
    def add(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        task, cost, wait = carry
        member = traits(land, task)
        more_cost, more_wait = _task_effect(land, task, member)
        return member.successor, cost + more_cost, wait + more_wait

    start = own.successor, *_task_effect(land, unit, own)
    _, cost, wait = jax.lax.while_loop(lambda carry: carry[0].min() < land.problem.items, add, start)
    cost = jnp.where(land.leader[None] == unit, 0, cost).T
    return added(jnp.zeros_like(cost), land.leader, cost).T, wait


def _padded(values: Array, width: int, filler: float = 0) -> Array:
    padding = [(0, 0)] * (values.ndim - 1) + [(0, width - values.shape[-1])]
    return jnp.pad(values, padding, constant_values=filler)


def _timing(problem: Problem, traits: Traits) -> tuple[Traits, Array, Array]:
    """The tasks' traits, the limits on their waits, and the cost if no two units shared a partition."""
    wcet, items, width = problem.wcet, problem.items, len(traits.time)
    assert wcet is not None
    costs = (wcet + (1 << problem.cost_shift >> 1)) >> problem.cost_shift
    if (test := problem.periodic) is not None:
        traits = traits._replace(period_class=_padded(test.period_class, width))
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
        traits = traits._replace(successor=jnp.full(width, items).at[grouped[:-1]].set(following))
        rank = jnp.zeros_like(grouped).at[grouped].set(jnp.arange(items))
        waiting += jax.ops.segment_max(rank, leader, items)[leader] - rank
    per_item = _padded(items / jnp.maximum(total, 1), width, 1)
    traits = traits._replace(wcet=_padded(wcet, width), cost=_padded(costs, width), per_item=per_item)
    return traits, _padded(limit, width, 2**30), (costs * waiting).sum()
