"""A problem as `Memetic`'s local search sees it.

Items that must be together form one *unit*, carried by the first of them. After the items come the *holes*,
at least one fixed in each bin, so that moving a unit is swapping it with a hole. The cost, the `separate` rule
and the deadlines are all sums over pairs in one bin. So a unit acts on the others through rows of integers,
its `effect`, and a bin through the sum of its units' effects.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ima.problem import Load, Problem


class Need(NamedTuple):
    """Time or memory."""

    demand: Array  # (1 or bins, width) of each unit
    capacity: Array  # (bins,)
    rate: Array  # (bins,) the utilization that a load of 1 adds
    per_item: Array  # 1 / the mean demand, to count an overload in items


class Tasks(NamedTuple):
    """A task is in time if, at any of its points, the wait for the tasks above it is within the limit."""

    wcet: Array  # (width,)
    costs: Array  # (width,) the same in units of cost
    period_class: Array | None  # (width,)
    releases: Array | None  # (classes, points, width)
    limit: Array  # (1 or bins, points, width)
    per_item: Array  # (width,) 1 / the mean wait that one task above causes, to count lateness in items
    successor: Array | None  # (width,) the next task of the same unit, or a hole


class Effect(NamedTuple):
    """What a unit, or a bin, does to each other that shares its bin. None where the problem has no such thing."""

    cost: Array  # (rows, width)
    clashes: Array | None  # (rows, width)
    wait: Array | None  # (rows, points, width)


class Landscape(NamedTuple):
    problem: Problem
    leader: Array  # (width,) who carries each item; a hole carries itself
    time: Need
    memory: Need
    clashes: Array | None  # (width, width) int8: 1 where two units must be separate
    traffic: Array | None  # (width, width) the delay that two units save by sharing a node
    tasks: Tasks | None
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

    clashes = traffic = tasks = allowed = away = None
    if len(problem.separate):
        clashes = by_pair(problem.separate, jnp.ones(len(problem.separate), jnp.int8))
    if problem.allowed is not None:
        allowed = by_unit((~problem.allowed).astype(jnp.int32)) == 0
    if problem.origin is not None and problem.max_moves is not None:
        origin = problem.origin[:, None]
        away = by_unit(((origin >= 0) & (origin != jnp.arange(bins)[None])).astype(jnp.int32))

    base_cost, cost_step = jnp.int32(0), jnp.float32(1)
    if len(problem.delays):
        traffic = by_pair(problem.delay_pairs, problem.delays)
        first, second = leader[problem.delay_pairs].T
        base_cost = (problem.delays * (first != second)).sum()
        neighbours = max(2 * len(problem.delays) / (items * bins), 1)
        cost_step = jnp.maximum(problem.delays.sum() / len(problem.delays), 1) * neighbours**0.5
    if problem.wcet is not None:
        tasks, base_cost = _tasks(problem, width)
        cost_step = jnp.maximum(tasks.costs.sum() / items, 1)
    leader = jnp.concatenate([leader, jnp.arange(items, width)])
    time, memory = need(problem.time), need(problem.memory)
    return Landscape(
        problem, leader, time, memory, clashes, traffic, tasks, allowed, away, base_cost, cost_step
    )


def effect(land: Landscape, unit: Array) -> Effect:
    """The effects of units (lanes, 1). A hole has none."""
    clashes = None if land.clashes is None else at(land.clashes, unit[:, 0]).astype(jnp.int32)
    if (tasks := land.tasks) is None:
        nothing = jnp.zeros((len(unit), len(land.leader)), jnp.int32)
        return Effect(nothing if land.traffic is None else -at(land.traffic, unit[:, 0]), clashes, None)
    cost, wait = _task_effect(tasks, land.problem.items, unit)
    if (successor := tasks.successor) is not None:
        hole = land.problem.items

        def add(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            task, cost, wait = carry
            more_cost, more_wait = _task_effect(tasks, hole, task)
            return at(successor, task), cost + more_cost, wait + more_wait

        start = at(successor, unit), cost, wait
        _, cost, wait = jax.lax.while_loop(lambda carry: carry[0].min() < hole, add, start)
        cost = jnp.zeros_like(cost).at[:, land.leader].add(jnp.where(land.leader[None] == unit, 0, cost))
    return Effect(cost, clashes, wait)


def at(table: Array, index: Array) -> Array:
    """`table[index]` without the wrapping that would double the cost of a small look-up."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _padded(values: Array, width: int, filler: float = 0) -> Array:
    padding = [(0, 0)] * (values.ndim - 1) + [(0, width - values.shape[-1])]
    return jnp.pad(values, padding, constant_values=filler)


def _task_effect(tasks: Tasks, count: int, task: Array) -> tuple[Array, Array]:
    """Of two tasks in a partition, the lower waits for the higher (Eq. 1)."""
    other = jnp.arange(len(tasks.wcet))[None]
    below = (other > task) & (other < count)
    above = jnp.where((other < task) & (task < count), tasks.costs[None], 0)
    wait = jnp.where(below, at(tasks.wcet, task), 0)[:, None]
    if tasks.releases is not None and tasks.period_class is not None:
        wait *= at(tasks.releases, at(tasks.period_class, task[:, 0]))
    return jnp.where(below, at(tasks.costs, task), above), wait


def _tasks(problem: Problem, width: int) -> tuple[Tasks, Array]:
    """And the cost if no two units shared a partition."""
    wcet, items = problem.wcet, problem.items
    assert wcet is not None
    costs = (wcet + (1 << problem.cost_shift >> 1)) >> problem.cost_shift
    period_class = releases = successor = None
    if (test := problem.periodic) is not None:
        period_class, releases = _padded(test.period_class, width), _padded(test.releases, width)
        limit = test.supply.transpose(2, 0, 1) - wcet[None, None]
        by_class = jax.ops.segment_sum(wcet, test.period_class, len(test.releases))
        total = (by_class[:, None] * test.releases[:, 0]).sum(axis=0)
    else:
        assert problem.deadlines is not None
        limit, total = (problem.deadlines - wcet)[None, None], jnp.full(items, wcet.sum())
    waiting = 1  # for each task: itself, and those below it in its own unit
    if (leader := problem.leader) is not None:
        grouped = jnp.argsort(leader, stable=True)
        follows = leader[grouped[1:]] == leader[grouped[:-1]]
        successor = jnp.full(width, items).at[grouped[:-1]].set(jnp.where(follows, grouped[1:], items))
        rank = jnp.zeros_like(grouped).at[grouped].set(jnp.arange(items))
        waiting += jax.ops.segment_max(rank, leader, items)[leader] - rank
    tasks = Tasks(
        wcet=_padded(wcet, width),
        costs=_padded(costs, width),
        period_class=period_class,
        releases=releases,
        limit=_padded(limit, width, 2**30),
        per_item=_padded(items / jnp.maximum(total, 1), width, 1),
        successor=successor,
    )
    return tasks, (costs * waiting).sum()
