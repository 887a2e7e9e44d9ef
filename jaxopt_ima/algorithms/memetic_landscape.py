"""A problem as `Memetic`'s local search sees it.

Items that must be together form one *unit*, carried by the first of them. After the items come the *holes*,
one fixed in each bin, so that moving a unit is swapping it with a hole. Arrays are `width` = items + bins
wide. The cost, the `separate` rule and the deadlines are all sums over pairs in one bin, so a unit acts on
the others through one row of integers for each (`effect`), and a bin through the sum of its units' rows.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ima.problem import Load, Problem

COST, CLASHES, DELAY = 0, 1, 2  # rows of an effect; from DELAY on, one for each point of the deadline test


class Need(NamedTuple):
    """Time or memory."""

    demand: Array  # (1 or bins, width) of each unit
    capacity: Array  # (bins,)
    rate: Array  # (bins,) the utilization that a load of 1 adds
    per_item: Array  # 1 / the mean demand, to count an overload in items


class Deadlines(NamedTuple):
    """A task is in time if, at any of its points, the delay from tasks above it is within the limit."""

    limit: Array  # (1 or bins, points, width)
    per_item: Array  # (width,) 1 / the mean delay that one task above causes, to count lateness in items


class Landscape(NamedTuple):
    problem: Problem
    leader: Array  # (width,) who carries each item
    successor: Array  # (items,) the next item of the same unit, or -1
    time: Need
    memory: Need
    clashes: Array | None  # (width, width) int8: 1 where two units must be separate
    traffic: Array | None  # (width, width) the delay that two units save by sharing a node
    deadlines: Deadlines | None
    allowed: Array | None  # (bins, width)
    away: Array | None  # (bins, width) how many of a unit's items have left their origin if it lies there
    base_cost: Array  # the cost if no two units shared a bin
    cost_step: Array  # the typical cost of one move


def landscape(problem: Problem) -> Landscape:
    items, bins = problem.items, problem.bins
    index = jnp.arange(items)
    leader = index if problem.leader is None else problem.leader
    width = items + bins

    def by_unit(values: Array) -> Array:
        """(items, k) to (k, width), summed over each unit."""
        if problem.leader is None:
            return jnp.pad(values, ((0, bins), (0, 0))).T
        return jax.ops.segment_sum(values, leader, width).T

    def need(load: Load) -> Need:
        total = jnp.maximum(load.demand.max(axis=1).sum(), 1)
        return Need(by_unit(load.demand), load.capacity, load.rate / problem.divisor, items / total)

    def by_pair(pairs: Array, values: Array) -> Array:
        first, second = leader[pairs].T
        values = jnp.where(first == second, 0, values)
        empty = jnp.zeros((width, width), values.dtype)
        both = empty.at[jnp.concatenate([first, second]), jnp.concatenate([second, first])]
        return (both.max if values.dtype == jnp.int8 else both.add)(jnp.tile(values, 2))

    clashes = traffic = allowed = away = None
    if len(problem.separate):
        clashes = by_pair(problem.separate, jnp.ones(len(problem.separate), jnp.int8))
    if problem.allowed is not None:
        allowed = by_unit((~problem.allowed).astype(jnp.int32)) == 0
    if problem.origin is not None and problem.max_moves is not None:
        origin = problem.origin[:, None]
        away = by_unit(((origin >= 0) & (origin != jnp.arange(bins)[None])).astype(jnp.int32))

    successor, base_cost, cost_step = jnp.full(items, -1), jnp.int32(0), jnp.float32(1)
    if problem.leader is not None:
        grouped = jnp.argsort(leader, stable=True)
        follows = leader[grouped[1:]] == leader[grouped[:-1]]
        successor = successor.at[grouped[:-1]].set(jnp.where(follows, grouped[1:], -1))
    if len(problem.delays):
        traffic = by_pair(problem.delay_pairs, problem.delays)
        base_cost = traffic.sum(dtype=jnp.uint32) // 2
        neighbours = jnp.maximum(2 * len(problem.delays) / (items * bins), 1)
        cost_step = jnp.maximum(problem.delays.sum() / len(problem.delays), 1) * jnp.sqrt(neighbours)
    if problem.wcet is not None:
        wcet = _costs(problem)
        base_cost = wcet.sum()
        cost_step = jnp.maximum(base_cost / items, 1)
        if problem.leader is not None:
            # Each task also waits for those above it in its own unit.
            ends = jnp.zeros(items, jnp.int32).at[leader].max(jnp.argsort(grouped))
            base_cost += (wcet * (ends[leader] - jnp.argsort(grouped))).sum()
    return Landscape(
        problem=problem,
        leader=jnp.concatenate([leader, jnp.arange(items, width)]),
        successor=successor,
        time=need(problem.time),
        memory=need(problem.memory),
        clashes=clashes,
        traffic=traffic,
        deadlines=_deadlines(problem),
        allowed=allowed,
        away=away,
        base_cost=base_cost.astype(jnp.int32),
        cost_step=cost_step,
    )


def channels(problem: Problem) -> int:
    """How many rows an effect has."""
    if problem.periodic is not None:
        return DELAY + problem.periodic.releases.shape[1]
    return DELAY + (problem.deadlines is not None)


def effect(land: Landscape, unit: Array) -> Array:
    """(channels, width): what `unit` adds to the cost, clashes and delay of each other in its bin."""
    problem, width = land.problem, len(land.leader)
    nothing = jnp.zeros(width, jnp.int32)
    clashes = nothing if land.clashes is None else at(land.clashes, unit).astype(jnp.int32)
    if problem.wcet is None:
        return jnp.stack([nothing if land.traffic is None else -at(land.traffic, unit), clashes])
    cost, delay = _task_effect(problem, unit)
    if problem.leader is not None:

        def add(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            task, cost, delay = carry
            more_cost, more_delay = _task_effect(problem, task)
            return land.successor[task], cost + more_cost, delay + more_delay

        second = land.successor.at[unit].get(mode="fill", fill_value=-1)
        _, cost, delay = jax.lax.while_loop(lambda carry: carry[0] >= 0, add, (second, cost, delay))
        cost = jax.ops.segment_sum(jnp.where(land.leader == unit, 0, cost), land.leader, width)
    return jnp.concatenate([cost[None], clashes[None], delay])


def at(table: Array, *index: Array | int) -> Array:
    """`table[index]` without the wrapping and clamping that would double the cost of a small look-up."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def of_bin(table: Array, bin_: Array, *index: Array) -> Array:
    """Look up a table whose first axis has one entry for each bin, or one for all."""
    if len(table) > 1:
        return at(table, bin_, *index)
    return at(table[0], *index) if index else table[0]


def _costs(problem: Problem) -> Array:
    assert problem.wcet is not None
    return (problem.wcet + ((1 << problem.cost_shift) >> 1)) >> problem.cost_shift


def _task_effect(problem: Problem, task: Array) -> tuple[Array, Array]:
    """Of two tasks in a partition, the lower waits for the higher (Eq. 1). A hole has no effect."""
    assert problem.wcet is not None
    holes = (0, problem.bins)
    other = jnp.arange(problem.items + problem.bins)
    costs, wcet = jnp.pad(_costs(problem), holes), at(jnp.pad(problem.wcet, holes), task)
    real = (other < problem.items) & (task < problem.items) & (other != task)
    cost = jnp.where(real, jnp.where(other < task, costs, at(costs, task)), 0)
    delay = jnp.where(real & (other > task), wcet, 0)[None]
    if (test := problem.periodic) is not None:
        releases = jnp.pad(test.releases, ((0, 0), (0, 0), holes))
        delay *= at(releases, at(jnp.pad(test.period_class, holes), task))
    return cost, delay


def _deadlines(problem: Problem) -> Deadlines | None:
    if problem.wcet is None:
        return None
    if (test := problem.periodic) is not None:
        limit = test.supply.transpose(2, 0, 1) - test.wcet[None, None]
        by_class = jax.ops.segment_sum(test.wcet, test.period_class, len(test.releases))
        total = (by_class[:, None] * test.releases[:, 0]).sum(axis=0)
    else:
        assert problem.deadlines is not None
        limit, total = (problem.deadlines - problem.wcet)[None, None], problem.wcet.sum()
    per_item = jnp.broadcast_to(problem.items / jnp.maximum(total, 1), (problem.items,))
    holes = (0, problem.bins)
    return Deadlines(
        jnp.pad(limit, ((0, 0), (0, 0), holes), constant_values=2**30),
        jnp.pad(per_item, holes, constant_values=1),
    )
