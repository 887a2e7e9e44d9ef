"""Each level's rules where no budget is known yet, and the proofs and bounds that follow from them."""

import itertools
import math
from fractions import Fraction

from jaxopt_ima.solving.coupling import Coupling, Origin, limited
from jaxopt_ima.spec.checker import plain
from jaxopt_ima.spec.level import Level, partition_level, task_level, task_times
from jaxopt_ima.spec.supply import Supply, common_unit, whole_units
from jaxopt_ima.spec.system import System

_ROOMY = 10**12  # times the stated periods: a frame that limits nothing


def relaxed_levels(system: System, origin: Origin | None, max_moves: int | None) -> tuple[Level, Level]:
    """The task level and the node level. Every design keeps the rules of both."""
    if not system.derived and not (origin or {}).get("windows"):
        coupling = Coupling(system, origin, max_moves)
        return coupling.relaxed_tasks, coupling.nodes
    stand_in, unit = without_sizes(system), common_unit(itertools.chain(*map(task_times, system.tasks)))
    if not any(task.period for task in system.tasks):
        unit = Fraction(sum(task.wcet for task in system.tasks)) * _ROOMY  # they must fit one window
    levels = (
        task_level(stand_in, [Supply.whole(unit, unit)] * len(system.partitions)),
        partition_level(stand_in),
    )
    return limited(levels[0], origin, max_moves), limited(levels[1], origin, max_moves)


def without_sizes(system: System, frame: Fraction = Fraction(0)) -> System:
    """A stand-in, not validated, in which derived budgets are `frame` and derived major frames hold any."""
    times = [
        Fraction(time)
        for time in (*(p.period for p in system.partitions), *(n.tick for n in system.nodes))
        if time
    ]
    roomy = math.lcm(*whole_units(times, unit := common_unit(times))) * unit * _ROOMY
    partitions = (
        row if row.frame else row.model_copy(update={"frame": frame, "period": None})
        for row in system.partitions
    )
    passed_up, nodes = system.passed_up, []
    for node in system.nodes:
        resources = {name: amount for name, amount in (node.resources or {}).items() if name not in passed_up}
        nodes.append(node.model_copy(update={"frame": node.frame or roomy, "resources": resources}))
    return system.model_copy(update={"partitions": tuple(partitions), "nodes": tuple(nodes)})


def time_weight(system: System) -> Fraction:
    """Time's share of a node's utilization, as `check` counts it."""
    counts_memory = system.nodes[0].memory and (system.partitions[0].memory or "memory" in system.passed_up)
    stated = not system.derived or "partitions" in system.weights.model_fields_set
    return Fraction(system.weights.partitions) if counts_memory and stated else Fraction(1)


def least_load(system: System) -> float:
    """No design's fullest node has less: the mean of the tasks' own loads, and the largest."""
    rates = [float(task.wcet / task.period) for task in system.tasks if task.period]
    return max([math.fsum(rates) / len(system.nodes), *rates]) * (1 - 1e-9)


def excess(system: System) -> str | None:
    """A proof, in words, that the nodes together are too few or too small."""
    if len(largest := max(system.replicas, key=len, default=())) > len(system.nodes):
        return (
            f"the replicas {', '.join(largest)} need {len(largest)} nodes, and there are {len(system.nodes)}"
        )
    load = sum(Fraction(task.wcet) / Fraction(task.period) for task in system.tasks if task.period)
    if load > (caps := sum(Fraction(node.cap) for node in system.nodes)):
        return f"the tasks need {float(load):.6g} processors, and the nodes have {plain(Fraction(caps))}"
    for name in system.passed_up:
        needed = sum(Fraction(task.amount(name)) for task in system.tasks)
        if needed > (
            usable := sum(Fraction(node.amount(name)) * Fraction(node.cap) for node in system.nodes)
        ):
            amounts = plain(Fraction(needed)), plain(Fraction(usable))
            return f"the tasks need {amounts[0]} of {name}, and {amounts[1]} can be used in the nodes"
    return None
