"""Both levels at once, with the budgets that follow from them, as arrays for the kernels.

A candidate is more than an allocation: it also picks each node's *ladder*, a chain of harmonic periods, each
partition's rung on it, and spare budget that shortens a chain's latency. Its load is then a close estimate of
what `check` derives, in float32; `check` has the last word.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ima.problems import fitness
from jaxopt_ima.problems.allocation import AllocationProblem, Load
from jaxopt_ima.problems.base import Problem, Scores
from jaxopt_ima.problems.coding import Coding
from jaxsweep.errors import InputError
from jaxsweep.pytree import PyTree

SPARE_STEP = 2.0**-9  # of a period: the unit of `Candidate.spare`
_ROUNDING = 1e-4  # relative errors below this are float32's, and must not cost a tick or a period
_NEVER = 1e9  # in periods: a budget or a response that nothing reaches
_LEAST_VIOLATION = 0.1  # what breaking a rule by however little counts for, in tasks
_LATENESS_WEIGHT = 10.0  # a chain that is a tenth late counts as one misplaced task


class Candidate(NamedTuple):
    """int32. A column of the archive is these, end to end."""

    holder: Array  # (tasks,) each task's partition
    host: Array  # (partitions,) each partition's node
    rung: Array  # (partitions,) the longest period that it wants, as an index into a ladder
    spare: Array  # (partitions,) budget beyond the least
    ladder: Array  # (nodes,)


class Estimate(NamedTuple):
    utilizations: Array  # (nodes,)
    cost: Array  # communication, as a share of all there is
    violation: Array  # in about misplaced tasks


class Chains(PyTree):
    """Padded to one length, with steps that take no time."""

    tasks: Array  # (chains, steps)
    real: Array  # (chains, steps) bool
    transit: Array  # (chains, steps − 1) the delay if a task and the next lie on different nodes
    allowance: Array  # (chains,) the deadline, less the tasks' periods and jitters
    deadline: Array  # (chains,)


class DesignProblem(Problem):
    """Tasks into partitions and partitions into nodes. All is in the file's order, and times in one unit."""

    tasks: AllocationProblem  # the rules and resources of each level; neither's time counts
    partitions: AllocationProblem
    passed_up: tuple[Load, ...]  # what tasks need of their node
    weights: Array  # (2,) of time and of memory in a node's utilization
    memory_shares: tuple[Array, Array, Array]  # of each task, of each partition, and 1 / each node's

    own: Array  # (tasks,) int32 C + B
    interference: Array  # (tasks, points, tasks) int32: what a leader's unit adds to each task's demand
    times: Array  # (points, tasks)
    at_opening: Array | None  # (points, tasks) bool: the point counts from the opening of a window
    rate: Array  # (tasks,) C / T
    work: Array | None  # (tasks,) C, where no task has a period and all must fit one window
    phased_period: Array | None  # (tasks,) T, where it must be a multiple of the partition's period; else 0

    frame: Array  # (partitions,) a stated budget, or 0
    cap: Array  # (partitions,)
    period: Array  # (partitions, nodes) one that is not ours to choose, or 0
    ladders: Array  # (ladders, rungs) rising; rungs of one index are alike on all ladders
    ladder_choices: Array  # (nodes, ladders) those that suit the node's frame, repeated to fill the row
    natural_rung: Array  # (tasks,) the longest period that doesn't pass the task's deadline
    tick: Array  # (nodes,)
    switch: Array  # (nodes,)
    node_cap: Array  # (nodes,)

    messages: Array  # (messages, 2) tasks
    message_costs: Array  # (messages,) as shares of all communication, like the next
    delay_costs: Array  # for `partitions.delay_pairs`
    neighbours: Array  # (tasks, few) tasks that it exchanges messages with, or itself
    replicas: Array  # (pairs, 2)
    chains: Chains | None
    max_moves: Array | None  # on both levels together

    @property
    def sizes(self) -> tuple[int, ...]:
        """Of a `Candidate`'s fields."""
        return self.tasks.items, *[self.partitions.items] * 3, self.partitions.bins

    @property
    def num_variables(self) -> int:
        return sum(self.sizes)

    @property
    def num_objectives(self) -> int:
        return 2

    @property
    def num_constraints(self) -> int:
        return 1

    def candidate(self, column: Array) -> Candidate:
        ends = [sum(self.sizes[: index + 1]) for index in range(len(self.sizes) - 1)]
        return Candidate(*jnp.split(column, ends))

    def sums(self, holder: Array) -> tuple[Array, Array]:
        """Each partition's interference with every task, (partitions, points, tasks); and each task's own."""
        table = jax.ops.segment_sum(self.interference, holder, self.partitions.items)
        return table, jnp.take_along_axis(table, holder[None, None], axis=0)[0]

    def score(self, columns: Array) -> Scores:
        def one(column: Array) -> Estimate:
            candidate = self.candidate(column)
            return estimate(self, candidate, self.sums(candidate.holder)[1])

        found = jax.lax.map(one, columns.T)
        return Scores((found.utilizations.max(axis=1), found.cost), found.violation[None])

    def measure(self, columns: Array) -> tuple[Array, Array]:
        objectives, violations = self.score(columns)
        return jnp.stack(objectives), violations

    def coding(self, name: str) -> Coding:
        raise InputError("only `auto` and `memetic` search both levels together")

    def to_columns(self, rows: Array) -> tuple[Array, Array]:
        return rows.T.astype(jnp.int32), jnp.ones(len(rows), bool)


def estimate(problem: DesignProblem, candidate: Candidate, interference: Array) -> Estimate:
    """One candidate, given each task's `interference` (points, tasks) from its own partition."""
    holder, host = candidate.holder, candidate.host
    node = _at(host, holder)
    tick, switch = _at(problem.tick, host), _at(problem.switch, host)
    stated = _at(problem.period.ravel(), jnp.arange(len(host)) * len(problem.tick) + host)
    rungs = _at(candidate.ladder, host) * problem.ladders.shape[1] + candidate.rung
    period = jnp.where(stated > 0, stated, _at(problem.ladders.ravel(), rungs))

    demand = (interference + problem.own[None]).astype(jnp.float32)
    own_period, own_switch = _at(period, holder), _at(switch, holder)
    needed = _least_budgets(problem, demand, own_period, own_switch)
    net = jnp.zeros_like(period).at[holder].max(needed, mode="promise_in_bounds")
    used = net > 0
    load = _summed(problem.rate, holder, len(host)) * period
    load += 0 if problem.work is None else _summed(problem.work, holder, len(host))
    least = jnp.maximum(jnp.maximum(net, load) + switch, load / problem.cap) * used
    spare = candidate.spare * SPARE_STEP * period * used
    derived = jnp.ceil((jnp.minimum(least, 2 * period) + spare) / tick * (1 - _ROUNDING)) * tick
    budget = jnp.where(problem.frame > 0, problem.frame, derived)
    short = jnp.minimum(least, 4 * period) * (1 - _ROUNDING) / jnp.minimum(budget + ~used, period) - 1

    # A window that is longer than the gaps between those of the shortest period is split, at a switch each.
    nodes = len(problem.tick)
    shortest = jnp.full(nodes, jnp.inf).at[host].min(jnp.where(budget > 0, period, jnp.inf))
    is_shortest = period == _at(shortest, host)
    gap = _at(shortest - _summed(budget * is_shortest, host, nodes), host)
    splits = jnp.where(is_shortest | (problem.frame > 0), 0, jnp.floor(budget / jnp.maximum(gap, tick)))
    loads = _summed((budget + splits * switch) / period, host, nodes)

    tasks_a_node = len(holder) / nodes
    violation = (
        _hinge(short).sum() + _hinge((loads / problem.node_cap * (1 - _ROUNDING) - 1) * tasks_a_node).sum()
    )
    violation += _broken_rules(problem, candidate, node)
    if problem.phased_period is not None:
        multiples = problem.phased_period / own_period
        violation += (jnp.abs(multiples - jnp.round(multiples)) > _ROUNDING).sum()
    if problem.chains is not None:
        violation += _late_chains(problem, demand, own_period, _at(budget - switch, holder), node)

    of_tasks, of_partitions, per_node = problem.memory_shares
    memory = _summed(_summed(of_tasks, holder, len(host)) + of_partitions, host, nodes) * per_node
    cost = _crossing(node, problem.messages, problem.message_costs)
    cost += _crossing(host, problem.partitions.delay_pairs, problem.delay_costs)
    return Estimate(problem.weights[0] * loads + problem.weights[1] * memory, cost, violation)


def _least_budgets(problem: DesignProblem, demand: Array, period: Array, switch: Array) -> Array:
    """(tasks,) the net budget with which each is in time: `spec.budgets.needed`, in floats."""
    whole = jnp.floor(problem.times / period[None] + _ROUNDING)
    rest, per_period = problem.times - whole * period[None], 1 / jnp.maximum(whole, 1 / _NEVER)
    needed = jnp.minimum(demand * per_period, (demand + period[None] - rest) / (whole + 1))
    if problem.at_opening is not None:  # the window comes first in each period, and not last
        first = jnp.maximum(demand / (whole + 1), (demand - jnp.maximum(rest - switch[None], 0)) * per_period)
        needed = jnp.where(problem.at_opening, first, needed)
    return _least(needed)


def _late_chains(problem: DesignProblem, demand: Array, period: Array, net: Array, node: Array) -> Array:
    """A response is at most the time that the windows take to supply the demand at a point that they meet."""
    chains = problem.chains
    assert chains is not None
    tasks = chains.tasks.ravel()
    demand, times, period, net = demand[:, tasks], problem.times[:, tasks], period[tasks], net[tasks]
    ends = demand + jnp.ceil(demand / jnp.maximum(net, 1e-3)[None] - _ROUNDING) * (period - net)[None]
    responses = _least(jnp.where(ends <= times * (1 + _ROUNDING), ends, times[:1])).reshape(
        chains.tasks.shape
    )
    hosts = node[chains.tasks]
    latency = (responses * chains.real).sum(1) + (chains.transit * (hosts[:, 1:] != hosts[:, :-1])).sum(1)
    return _hinge(_LATENESS_WEIGHT * (latency - chains.allowance) / chains.deadline).sum()


def _broken_rules(problem: DesignProblem, candidate: Candidate, node: Array) -> Array:
    total = _crossing(node, problem.replicas, -jnp.ones(len(problem.replicas))) + len(problem.replicas)
    moves = jnp.int32(0)
    loads = [(load, node) for load in problem.passed_up]
    for level, places in ((problem.tasks, candidate.holder), (problem.partitions, candidate.host)):
        total += sum(count[0] for count in fitness.misplacements(level, places[:, None]))
        loads += [(load, places) for load in level.resources]
        moves += 0 if level.origin is None else ((level.origin >= 0) & (level.origin != places)).sum()
    for load, places in loads:
        excess = _summed(load.demand[:, 0], places, len(load.capacity)) - load.capacity
        total += _hinge(excess * (len(places) / jnp.maximum(load.demand.sum(), 1))).sum()
    return total if problem.max_moves is None else total + jnp.maximum(moves - problem.max_moves, 0)


def _crossing(places: Array, pairs: Array, costs: Array) -> Array:
    if not len(pairs):
        return jnp.float32(0)
    return jnp.where(_at(places, pairs[:, 0]) != _at(places, pairs[:, 1]), costs, 0).sum()


def _at(values: Array, index: Array) -> Array:
    return values.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _summed(values: Array, bins: Array, count: int) -> Array:
    return (
        jnp.zeros(count, values.dtype)
        .at[bins]
        .add(values, mode="promise_in_bounds", wrap_negative_indices=False)
    )


def _least(values: Array) -> Array:
    """Over a short first axis, written out so that it fuses."""
    return functools.reduce(jnp.minimum, jnp.unstack(values))


def _hinge(excess: Array) -> Array:
    return jnp.where(excess > 0, excess + _LEAST_VIOLATION, 0)
