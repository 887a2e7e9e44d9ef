"""Objectives and violations of a whole population (Eq. 1–12).

Allocations are (items, population) integers in kernel order. With the population last, every loop is one
that XLA vectorises. All sums are of integers, so no result depends on their order.
"""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_ima.problems.arrays import BLOCK, look_up
from jaxopt_ima.problems.base import Scores
from jaxopt_ima.problems.periodic import DemandTest

if TYPE_CHECKING:
    from jaxopt_ima.problems.allocation import AllocationProblem, Load

LARGEST_TOTAL = 2**30  # of a sum, so that two of them still fit int32


def evaluate(problem: AllocationProblem, allocations: Array) -> Scores:
    """Score allocations (items, P). Time and memory are linear in P.

    The objectives are utilization (Eq. 5 or 11), and the sum in Eq. 6 or Eq. 12 in units of `cost_unit`. The
    violations are Eq. 16–17's terms: memory with any further resources, time, deadlines if any, and
    placement if any. With periodic tasks the second objective is 1 / headroom.
    """
    violations = []
    if problem.deadlines is not None:
        finish, time = _running_loads(allocations, problem.time.demand[:, 0], problem.bins)  # Eq. 1
        violations.append(_total_lateness(finish - problem.deadlines[:, None]))
    else:
        time = _loads(allocations, problem.time.demand, problem.bins)
    if (test := problem.periodic) is not None:
        shortfall, supply = _shortfall(test, allocations, problem.bins)
        violations.append(_total_lateness(shortfall.min(0)))
        finish, _ = _running_loads(allocations, test.wcet, problem.bins)
    if problem.by_headroom:
        ratios = (shortfall + supply).astype(jnp.float32) / jnp.maximum(supply, 1)
        cost = ratios.view(jnp.int32).min(0).max(0).view(jnp.float32)
        if problem.runs_once is not None:
            cost = jnp.where(problem.runs_once, _total_finish(problem, finish), cost)
    elif problem.wcet is None:
        apart = ~_shared_bins(allocations, problem.delay_pairs)
        cost = jnp.where(apart, problem.delays[:, None], 0).sum(0)  # Eq. 12
    else:
        cost = _total_finish(problem, finish)
    loads = [time, *(_loads(allocations, other.demand, problem.bins) for other in problem.resources[1:])]
    overtime, *overloads = map(_overload, problem.resources, loads)
    others = functools.reduce(operator.add, (excess.astype(jnp.float32) for excess in overloads))
    violations = [others, overtime, *violations]
    if misplaced := misplacements(problem, allocations):
        violations.append(functools.reduce(operator.add, misplaced))
    used = functools.reduce(operator.add, map(_weighted, problem.resources, loads))
    # Eq. 5, 11. These floats order as their bits do, and XLA finds the largest integer sooner.
    utilization = (used / problem.divisor[:, None]).view(jnp.int32).max(0).view(jnp.float32)
    return Scores((utilization, cost.astype(jnp.float32)), jnp.stack(violations).astype(jnp.float32))


def constraint_count(problem: AllocationProblem) -> int:
    """The number of rows in `Scores.violations`."""
    rules = problem.leader, problem.allowed, problem.max_moves
    has_placement = problem.separate.size > 0 or any(rule is not None for rule in rules)
    return 2 + (problem.wcet is not None) + has_placement


def _loads(allocations: Array, demand: Array, bins: int) -> Array:
    """(bins, P) sums of `demand`, which is (items, 1) or (items, bins)."""
    items, size = allocations.shape
    if max(items, bins) <= BLOCK:
        inside = allocations[:, None] == jnp.arange(bins)[None, :, None]
        return jnp.where(inside, demand[:, :, None], 0).sum(0)
    own = look_up(demand, allocations, axis=1) if demand.shape[1] > 1 else demand
    empty = jnp.zeros((bins, size), demand.dtype)
    cells = empty.at[allocations, jnp.arange(size)[None]]
    return cells.add(jnp.broadcast_to(own, allocations.shape), mode="promise_in_bounds")


def _running_loads(allocations: Array, demand: Array, bins: int) -> tuple[Array, Array]:
    """The load of each item's bin once that item is in, (items, P), and the final loads, (bins, P)."""
    items, size = allocations.shape
    blocks = -(-items // BLOCK)
    length = -(-items // blocks)
    up_to = np.tri(length, dtype=bool).T[None, :, :, None]
    padding = (0, blocks * length - items)
    places = jnp.pad(allocations, (padding, (0, 0))).reshape(blocks, length, size)
    demands = jnp.pad(demand, padding).reshape(blocks, length, 1)
    counted = jnp.where(up_to, demands[..., None], 0)
    running = jnp.where(places[:, :, None] == places[:, None], counted, 0).sum(1)
    added = jax.vmap(_loads, (0, 0, None))(places, demands, bins)
    if blocks == 1:
        return running[0], added[0]
    loads = added.cumsum(0)
    return (running + look_up(loads - added, places, axis=1)).reshape(-1, size)[:items], loads[-1]


def _shortfall(test: DemandTest, allocations: Array, bins: int) -> tuple[Array, Array]:
    """By how much demand exceeds supply at each task's points, and that supply: (points, tasks, P) each."""
    last_peer = None  # of each task's priority in its partition
    if test.first_peer is not None:
        tasks, size = allocations.shape
        cells = test.first_peer[:, None] * bins + allocations, jnp.arange(size)[None]
        index = jnp.broadcast_to(jnp.arange(tasks)[:, None], allocations.shape)
        last_peer = jnp.zeros((tasks * bins, size), index.dtype).at[cells].max(index)[cells]

    def add_class(index: Array, demand: Array) -> Array:
        wcet = jnp.where(test.period_class == index, test.wcet, 0)
        running = _running_loads(allocations, wcet, bins)[0]
        above = (running if last_peer is None else look_up(running, last_peer, axis=0)) - wcet[:, None]
        return demand + test.releases[index][:, :, None] * above[None].astype(demand.dtype)

    classes, points, _ = test.releases.shape
    supply = look_up(test.supply, jnp.broadcast_to(allocations, (points, *allocations.shape)), axis=2)
    return jax.lax.fori_loop(0, classes, add_class, test.wcet[None, :, None] - supply), supply


def _total_finish(problem: AllocationProblem, finish: Array) -> Array:
    """The sum in Eq. 6."""
    return ((finish + (1 << problem.cost_shift >> 1)) >> problem.cost_shift).sum(0)


def _total_lateness(lateness: Array) -> Array:
    return jnp.clip(lateness, 0, LARGEST_TOTAL // len(lateness)).sum(0)


def _overload(resource: Load, loads: Array) -> Array:
    """Eq. 2–3, 8–9."""
    return jnp.maximum(loads - resource.capacity[:, None], 0).sum(0)


def _weighted(resource: Load, loads: Array) -> Array:
    # The floor keeps XLA from fusing this product into the sum that follows, and costs no accuracy.
    return jnp.floor(loads.astype(jnp.float32) * resource.rate[:, None])


def _shared_bins(allocations: Array, pairs: Array) -> Array:
    first, second = (
        allocations.at[items].get(mode="promise_in_bounds") for items in jnp.unstack(pairs, axis=1)
    )
    return first == second


def misplacements(problem: AllocationProblem, allocations: Array) -> list[Array]:
    """A count (P,) for each kind of placement rule that the problem has."""
    counts = []
    if len(problem.separate):
        real = problem.separate[:, :1] != problem.separate[:, 1:]  # `stack` pads with pairs of one item
        counts.append(
            2 * (real & _shared_bins(allocations, problem.separate)).sum(0)
        )  # Eq. 4, 10: both orders
    if problem.leader is not None:
        counts.append((allocations != allocations[problem.leader]).sum(0))
    if problem.allowed is not None:
        counts.append((~look_up(problem.allowed, allocations, axis=1)).sum(0))
    if problem.origin is not None and problem.max_moves is not None:
        moves = ((allocations != problem.origin[:, None]) & (problem.origin[:, None] >= 0)).sum(0)
        counts.append(jnp.maximum(moves - problem.max_moves, 0))
    return counts
