"""From a system to a `DesignProblem`, in NumPy."""

import collections
import dataclasses
import itertools
import math
import random
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import numpy as np

from jaxopt_ima.problems.allocation import AllocationProblem, Load, from_level, narrowed
from jaxopt_ima.problems.design import Chains, DesignProblem
from jaxopt_ima.problems.fitness import LARGEST_TOTAL
from jaxopt_ima.spec.demand_table import demand_table
from jaxopt_ima.spec.level import Level, task_times, task_timings
from jaxopt_ima.spec.planning import clock
from jaxopt_ima.spec.supply import common_unit, whole_units
from jaxopt_ima.spec.system import System
from jaxopt_ima.spec.windows import in_ticks

_LADDERS, _RUNGS = 32, 24
_COMMON_TIMES = 10  # the tasks' most frequent periods and deadlines, whose fractions are candidate periods
_FRACTIONS = 1, 2, 3, 4, 5, 8, 10, 16, 20, 32, 64
_NEIGHBOURS = 4  # of a task, by the delay of their messages


def design_problem(
    system: System, tasks: Level, partitions: Level, weight: Fraction, max_moves: int | None
) -> DesignProblem:
    """`tasks` and `partitions` give each level's rules; `weight` is time's share of a node's utilization."""
    rules = _rules(tasks)
    unit = common_unit(itertools.chain(*map(task_times, system.tasks)))
    timing, step = _timing(system, unit, None if rules.leader is None else np.asarray(rules.leader))

    def times(values: Any) -> np.ndarray:
        return np.array([float(Fraction(value or 0) / (unit * step)) for value in values])

    ticks = [tick for tick, _ in _clocks(system)]
    rungs, ladders, choices = period_ladders(system)
    periodic = any(task.period for task in system.tasks)

    def period_on(row: Any, node: Any, tick: Fraction) -> Any:
        if row.period and node.frame and node.frame % row.period:
            return tick  # no budget fits that, so only an empty partition lies there
        return row.period or ((row.frame or not periodic) and node.frame)

    def memory(rows: Sequence[Any]) -> np.ndarray:
        return np.array([float(row.memory or 0) for row in rows])

    index = {task.name: number for number, task in enumerate(system.tasks)}
    total = sum(float(row.delay) for row in (*system.messages, *system.delays)) or 1.0
    pairs = (pair for group in system.replicas for pair in itertools.combinations(map(index.get, group), 2))
    phased = [task.at_window and task.period for task in system.tasks]
    fields = timing | {
        "passed_up": tuple(_passed_up(system, name) for name in system.passed_up),
        "weights": np.array([float(weight), float(1 - weight)]),
        "memory_shares": (
            memory(system.tasks) * ("memory" in system.passed_up),
            memory(system.partitions),
            1 / np.maximum(memory(system.nodes), 1e-30) * (weight < 1),
        ),
        "rate": np.array([float(task.wcet / task.period) if task.period else 0.0 for task in system.tasks]),
        "work": None if periodic else times(task.wcet for task in system.tasks),
        "phased_period": times(phased) if any(phased) else None,
        "frame": times(row.frame and in_ticks(row.frame, system.nodes[0].tick) for row in system.partitions),
        "cap": np.array([float(row.cap) for row in system.partitions]),
        "period": np.array(
            [times(map(period_on, [row] * len(ticks), system.nodes, ticks)) for row in system.partitions]
        ),
        "ladders": np.array([times(ladder) for ladder in ladders]),
        "ladder_choices": choices,
        "natural_rung": np.maximum(
            np.searchsorted(times(rungs), times(t.due for t in system.tasks), "right") - 1, 0
        ),
        "tick": times(ticks),
        "switch": times(node.switch for node in system.nodes),
        "node_cap": np.array([float(node.cap) for node in system.nodes]),
        "messages": np.array([(index[row.source], index[row.to]) for row in system.messages], int).reshape(
            -1, 2
        ),
        "message_costs": np.array([float(row.delay) / total for row in system.messages]),
        "delay_costs": np.array(
            [float(delay * partitions.cost_unit) / total for *_, delay in partitions.delays]
        ),
        "neighbours": _neighbours(system, index),
        "replicas": np.array(list(pairs), int).reshape(-1, 2),
        "chains": _chains(system, index, times) if system.chains else None,
        "max_moves": max_moves,
    }
    return jax.device_put(DesignProblem(rules, _rules(partitions), **jax.tree.map(narrowed, fields)))


def _rules(level: Level) -> AllocationProblem:
    """In the file's order, with no time, and no limit of its own on moves."""
    problem = from_level(dataclasses.replace(level, timing=None, periodic=False))
    counted = (
        load for load, own in zip(problem.resources[1:], level.resources[1:]) if any(map(any, own.demand))
    )
    return problem.replace(resources=tuple(counted), max_moves=None)


def _timing(system: System, unit: Fraction, leader: np.ndarray | None) -> tuple[dict[str, Any], int]:
    """The demand test's fields, and their unit of time in `unit`."""
    timings = task_timings(system, unit)
    order = np.argsort([task.rank for task in timings], kind="stable")
    table, position = demand_table([timings[task] for task in order]), np.argsort(order)
    most = np.maximum(table.releases.max(axis=(1, 2)), 1)[table.period_class].astype(object)
    step = ((most * table.wcet).sum() + table.blocking.max()) // LARGEST_TOTAL + 1
    wcet, blocking = (np.array(-(-values // step), np.int32) for values in (table.wcet, table.blocking))
    index = np.arange(len(order))
    delays = (index[None] >= table.first_peer[:, None]) & (index[None] != index[:, None])
    releases = np.minimum(table.releases, LARGEST_TOTAL).astype(np.int32)
    interference = (releases[table.period_class] * (wcet[:, None] * delays)[:, None])[position][..., position]
    for task in np.flatnonzero(leader != index) if leader is not None else ():
        interference[leader[task]] += interference[task]  # type: ignore[index]
        interference[task] = 0
    at_opening = (table.starts == 0)[:, position]
    return {
        "own": (wcet + blocking)[position],
        "interference": interference,
        "times": (table.times / step).astype(float)[:, position],
        "at_opening": at_opening if at_opening.any() else None,
    }, step


def _clocks(system: System) -> list[tuple[Fraction, Fraction]]:
    kinds = {(node.tick, node.switch): node for node in system.nodes}
    clocks = {kind: clock(system, node) for kind, node in kinds.items()}
    return [clocks[node.tick, node.switch] for node in system.nodes]


def period_ladders(system: System) -> tuple[list, list[list], np.ndarray]:
    """The rungs' nominal periods; chains of harmonic periods, with one for each rung; and those of each node.

    A ladder takes candidates in a random order that favours the tasks' own periods, while they stay harmonic.
    """
    tick, shortest = map(max, zip(*_clocks(system)))
    counts = collections.Counter(
        Fraction(time) for task in system.tasks for time in (task.period, task.due) if time
    )
    stated = [Fraction(row.period) for row in system.partitions if row.period]
    frames = list(dict.fromkeys(Fraction(node.frame or 0) for node in system.nodes))
    common = [
        *counts.most_common(_COMMON_TIMES),
        (min(counts), 1),
        *((time, 1) for time in {*stated, *frames} - {0}),
    ]
    appeal: dict[int, float] = collections.defaultdict(float)  # of each candidate, in ticks
    for (time, count), part in itertools.product(common, _FRACTIONS):
        if (ticks := time / part // tick) * tick >= shortest:
            appeal[ticks] += count / part
    appeal = appeal or {math.ceil(shortest / tick): 1.0}
    rungs = sorted(sorted(appeal, key=appeal.__getitem__)[-_RUNGS:])
    draw, ladders, suits = random.Random(0), [], []
    for number in range(max(_LADDERS, len(frames))):
        frame = frames[number % len(frames)] // tick
        # Every other ladder is harmonic with the stated periods, which derived ones beside them must be.
        taken = [
            period // tick for period in draw.sample(stated, min(len(stated), number // len(frames) % 2))
        ]
        for ticks in sorted(appeal, key=lambda ticks: draw.expovariate(appeal[ticks])):
            if frame % ticks == 0 and all(
                ticks % other == 0 or other % ticks == 0 for other in taken if other
            ):
                taken.append(ticks)
        taken = sorted(filter(None, taken)) or [frame or 1]
        ladders.append(
            [max((own for own in taken if own <= rung), default=taken[0]) * tick for rung in rungs]
        )
        suits.append(frames[number % len(frames)])
    choices = [
        np.resize(np.flatnonzero([own == (node.frame or 0) for own in suits]), len(ladders))
        for node in system.nodes
    ]
    return [rung * tick for rung in rungs], ladders, np.array(choices)


def _passed_up(system: System, name: str) -> Any:
    needs, sizes = ([Fraction(row.amount(name)) for row in rows] for rows in (system.tasks, system.nodes))
    unit = common_unit(needs)
    unit *= sum(needs) // unit // LARGEST_TOTAL + 1
    limits = whole_units((size * Fraction(node.cap) for size, node in zip(sizes, system.nodes)), unit)
    demand: Any = np.array([[math.ceil(need / unit)] for need in needs])
    capacity: Any = np.array([min(limit, 2**31 - 1) for limit in limits])
    return Load(demand, capacity, 0.0 * capacity)


def _neighbours(system: System, index: dict[str, int]) -> np.ndarray:
    found: list[list[int]] = [[] for _ in index]
    for row in sorted(system.messages, key=lambda row: -row.delay):
        found[index[row.source]].append(index[row.to])
        found[index[row.to]].append(index[row.source])
    return np.array([np.resize(own or [task], _NEIGHBOURS) for task, own in enumerate(found)])


def _chains(system: System, index: dict[str, int], times: Any) -> Any:
    delays: dict[tuple[str, str], Any] = collections.defaultdict(int)
    for row in system.messages:
        delays[row.source, row.to] += row.delay
    steps = max(len(chain.tasks) for chain in system.chains)
    padded = [(*chain.tasks, *chain.tasks[-1:] * steps)[:steps] for chain in system.chains]
    rows = [[system.tasks[index[name]] for name in chain.tasks] for chain in system.chains]
    waits = (sum((task.period or 0) + task.jitter for task in own) for own in rows)
    deadlines = times(chain.deadline for chain in system.chains)
    fields: Any = (
        np.array([[index[name] for name in names] for names in padded]),
        np.array([np.arange(steps) < len(own) for own in rows]),
        np.array([times(delays[pair] for pair in itertools.pairwise(names)) for names in padded]),
        deadlines - times(waits),
        deadlines,
    )
    return Chains(*fields)
