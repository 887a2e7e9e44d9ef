"""Two other ways from unsized tasks to an allocation: sizing first, and one CP-SAT model of the whole.

Both are for systems like those of `generate(unsized=True)`: times in ms, deadlines equal to periods, and
nodes that are alike. Each returns only an allocation, which `check` then sizes exactly, as it does ours.
"""

import collections
import itertools
import math
import time
from fractions import Fraction
from typing import Any

from ortools.sat.python import cp_model

import jaxopt_ima as ima

Allocation = dict[str, dict[str, str]]

MICROSECONDS = 1000
MENU = (5, 10, 20)  # the model's periods in ms: harmonic, and the first divides every task's
RESPONSES = 5  # steps up to its period, one of which bounds the response of a task in a chain
WORKERS = 8  # CP-SAT's full portfolio, which does better than one worker a core


def sizing_first(system: ima.System, seconds: float) -> Allocation | None:
    """Group tasks of like period into partitions of like load, size each, then balance the nodes."""
    names = [row.name for row in system.partitions]
    tasks = sorted(system.tasks, key=lambda task: task.due)
    shares = {task.name: round(10**5 * task.wcet / task.due) for task in tasks}
    mean = sum(shares.values()) // len(names) + 1
    units = {task.name: (task,) for task in tasks}
    for group in (group for group in system.together if group[0] in units):
        merged = tuple({task.name: task for name in group for task in units[name]}.values())
        units |= {task.name: merged for task in merged}
    rivals = collections.defaultdict(set)
    for group in (*system.separate, *system.replicas):
        for name in group:
            rivals[name].update(group)
    band = dict(zip(shares, (total / mean - 0.5 for total in itertools.accumulate(shares.values()))))
    holders, filled = dict[str, str](), dict.fromkeys(names, 0)
    for unit in sorted(
        dict.fromkeys(units.values()), key=lambda unit: (not any(task.allowed for task in unit), -len(unit))
    ):
        size, taken = (
            sum(shares[task.name] for task in unit),
            {holders.get(name) for task in unit for name in rivals[task.name]},
        )
        open_ = [
            name
            for name in names
            if name not in taken and all(name in (task.allowed or names) for task in unit)
        ]
        if not open_:
            return None
        best = min(
            open_,
            key=lambda name: (
                max(filled[name] + size / 2 - mean, 0),
                abs(names.index(name) - band[unit[0].name]),
            ),
        )
        holders |= {task.name: best for task in unit}
        filled[best] += size

    node, model = system.nodes[0], cp_model.CpModel()
    sizes = dict.fromkeys(names, 0)
    for name in set(holders.values()):
        own = [task.model_copy(update={"allowed": None}) for task in tasks if holders[task.name] == name]
        alone = ima.System.model_validate({"tasks": own, "partitions": [{"name": name}], "nodes": [node]})
        places = {"tasks": {task.name: name for task in own}, "partitions": {name: node.name}}
        sizes[name] = math.ceil(10**5 * ima.check(alone, places).loads[node.name])
    hosts = _places(model, system, system.partitions, system.nodes)
    for group in system.replicas:
        for row in system.nodes:
            model.add_at_most_one(hosts[holders[task]][row.name] for task in group)
    fullest = model.new_int_var(0, 10**7, "")
    for row in system.nodes:
        model.add(sum(sizes[name] * hosts[name][row.name] for name in names) <= fullest)
    model.minimize(fullest)
    solver = _solved(model, seconds)
    return solver and {"tasks": holders, "partitions": _chosen(solver, hosts)}


def cp_sat(system: ima.System, seconds: float, hint: Allocation | None) -> Allocation | None:
    """Both levels, periods and budgets in one model, with deadlines and chains; started at `hint`."""
    began, model = time.monotonic(), cp_model.CpModel()
    holders = _places(model, system, system.tasks, system.partitions)
    hosts = _places(model, system, system.partitions, system.nodes)
    tick, switch = (
        int((value or 0) * MICROSECONDS) for value in (system.nodes[0].tick, system.nodes[0].switch)
    )
    tasks = sorted(system.tasks, key=lambda task: task.due)
    wcet = {task.name: int(task.wcet * MICROSECONDS) for task in tasks}
    period = {task.name: int(task.due) for task in tasks}
    classes = sorted(set(period.values()))
    chained = sorted({name for chain in system.chains for name in chain.tasks})
    steps = {
        name: [period[name] * step // RESPONSES // MENU[0] * MENU[0] for step in range(1, RESPONSES + 1)]
        for name in chained
    }
    bounds = {name: {span: model.new_bool_var("") for span in spans if span} for name, spans in steps.items()}
    longest, node_loads = MENU[-1] * MICROSECONDS, collections.defaultdict(list)

    for row in system.partitions:
        here = {name: own[row.name] for name, own in holders.items()}
        runs = {every: model.new_bool_var("") for every in MENU}
        ticks = {every: model.new_int_var(0, every * MICROSECONDS // tick, "") for every in MENU}
        model.add_at_most_one(runs.values())
        for every in MENU:
            model.add(ticks[every] <= every * MICROSECONDS // tick * runs[every])
            model.add(tick * ticks[every] >= switch * runs[every])
        work = {every: model.new_int_var(0, every * MICROSECONDS, "") for every in classes}
        for every in classes:
            model.add(work[every] == sum(wcet[name] * here[name] for name in here if period[name] == every))

        def spare(span: int, rank: int, runs: Any = runs, ticks: Any = ticks, work: Any = work) -> Any:
            """The supply of the whole periods in `span`, less the demand of the classes before `rank`."""
            supply = sum(span // every * (tick * ticks[every] - switch * runs[every]) for every in MENU)
            return supply - sum(-(-span // every) * work[every] for every in classes[:rank])

        for rank, every in enumerate(classes):  # the last task of a period decides for all of that period
            spans = {every, *(every // other * other for other in classes[:rank])}
            met = [model.new_bool_var("") for _ in range(len(spans) + 1)]
            model.add_bool_or(met)
            model.add(work[every] == 0).only_enforce_if(met[-1])
            for span, flag in zip(spans, met):
                model.add(spare(span, rank + 1) >= 0).only_enforce_if(flag)
        for name in chained:
            peers = [other for other in period if period[other] == period[name]]
            own = sum(wcet[other] * here[other] for other in peers[: peers.index(name) + 1])
            for span, flag in bounds[name].items():
                if span < period[name]:
                    model.add(spare(span, classes.index(period[name])) >= own).only_enforce_if(
                        flag, here[name]
                    )
        load = sum(MENU[-1] // every * tick * ticks[every] for every in MENU)
        model.add(
            spare(math.lcm(*classes, *MENU), len(classes)) >= 0
        )  # implied, and it tightens the relaxation
        shares = {node: model.new_int_var(0, longest, "") for node in hosts[row.name]}
        model.add(sum(shares.values()) == load)
        for node, share in shares.items():
            model.add(share <= longest * hosts[row.name][node])
            node_loads[node].append(share)

    ends = {}
    for name in {*chained, *itertools.chain(*system.replicas)}:
        ends[name] = model.new_int_var(0, len(system.nodes) - 1, "")
        for partition, flag in holders[name].items():
            model.add(
                ends[name] == sum(at * on for at, on in enumerate(hosts[partition].values()))
            ).only_enforce_if(flag)
    for group in system.replicas:
        model.add_all_different(ends[name] for name in group)
    delays = {(row.source, row.to): int(row.delay * MICROSECONDS) for row in system.messages}
    for own in bounds.values():
        model.add_exactly_one(own.values())
    for chain in system.chains:
        latency = (
            sum(
                period[name] + sum(span * flag for span, flag in bounds[name].items()) for name in chain.tasks
            )
            * MICROSECONDS
        )
        for first, second in itertools.pairwise(chain.tasks):
            crosses = model.new_bool_var("")
            model.add(ends[first] == ends[second]).only_enforce_if(~crosses)
            latency += delays.get((first, second), 0) * crosses
        model.add(latency <= int(Fraction(chain.deadline) * MICROSECONDS))
    fullest = model.new_int_var(0, longest, "")
    for shares_here in node_loads.values():
        model.add(sum(shares_here) <= fullest)
    model.minimize(fullest)
    for places, kind in ((holders, "tasks"), (hosts, "partitions")) if hint else ():
        for item, own in places.items():
            for bin_, flag in own.items():
                model.add_hint(flag, bool(hint) and hint[kind][item] == bin_)  # type: ignore[index]
    solver = _solved(model, seconds - (time.monotonic() - began))
    return solver and {"tasks": _chosen(solver, holders), "partitions": _chosen(solver, hosts)}


def _places(model: Any, system: ima.System, items: Any, bins: Any) -> dict[str, dict[str, Any]]:
    """A flag for each item in each bin, under `allowed`, `separate` and `together`."""
    flags = {item.name: {row.name: model.new_bool_var("") for row in bins} for item in items}
    for item in items:
        model.add_exactly_one(flags[item.name].values())
        model.add_bool_or(flags[item.name][name] for name in item.allowed or flags[item.name])
    for row in bins:
        for group in (group for group in system.separate if group[0] in flags):
            model.add_at_most_one(flags[name][row.name] for name in group)
        for first, second in (
            pair for group in system.together if group[0] in flags for pair in itertools.pairwise(group)
        ):
            model.add(flags[first][row.name] == flags[second][row.name])
    return flags


def _solved(model: Any, seconds: float) -> Any:
    solver = cp_model.CpSolver()
    solver.parameters.max_time_in_seconds, solver.parameters.num_workers = max(seconds, 0.1), WORKERS
    return solver if solver.solve(model) in (cp_model.OPTIMAL, cp_model.FEASIBLE) else None


def _chosen(solver: Any, flags: dict[str, dict[str, Any]]) -> dict[str, str]:
    return {
        item: next(name for name, flag in own.items() if solver.value(flag)) for item, own in flags.items()
    }
