"""Capacity that would give a system a design. Each piece of advice is tried on the whole design first."""

import decimal
import math
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction

from pydantic import ValidationError

from jaxopt_ima.solving.budget import Budget
from jaxopt_ima.solving.coupling import Coupling, Origin, limited
from jaxopt_ima.solving.exact import milp
from jaxopt_ima.solving.exact.parts import Places
from jaxopt_ima.solving.solution import Addition
from jaxopt_ima.spec.checker import Evaluation, evaluate, plain
from jaxopt_ima.spec.design import Design
from jaxopt_ima.spec.level import LEVELS, Level, partition_level, task_level
from jaxopt_ima.spec.response import in_time
from jaxopt_ima.spec.supply import Supply
from jaxopt_ima.spec.system import System

Remedy = tuple[Fraction, tuple[Addition, ...], Places]  # its size as a sum of shares, and what it admits
_TRIES = 3  # allocations of each level


def additions(
    system: System,
    candidates: Mapping[str, Sequence[Places]],
    origin: Origin | None,
    max_moves: int | None,
    budget: Budget,
) -> tuple[Addition, ...]:
    """The least capacity found, as a share of what there is, with which a design passes `check`.

    `candidates` are allocations of each level that are feasible or nearly so. Larger partitions may overfill
    their nodes, so the node level is solved again, and may get more too.
    """
    found, unchanged = [], [(Fraction(0), (), ())]
    tasks = limited(task_level(system), origin, max_moves) if system.tasks else None
    for size, added, places in _remedies(system, tasks, candidates["tasks"]) if tasks else unchanged:
        if (larger := enlarged(system, added)) is None:
            continue
        allocation, nodes, rows = {"tasks": tasks.named(places)} if tasks else {}, None, []
        if system.nodes:
            nodes = limited(partition_level(larger), origin, max_moves)
            nodes = Coupling(larger, origin, max_moves).nodes_for([places]) if tasks else nodes
            again = milp.least_overload(budget.part(0.2), nodes) if tasks else None
            rows = [*candidates["partitions"], *([again] if again else ())]
        for more, further, hosts in _remedies(larger, nodes, rows) if nodes else unchanged:
            allocation |= {"partitions": nodes.named(hosts)} if nodes else {}
            final = enlarged(larger, further)
            if final and Design(final, dict(allocation), origin or {}, max_moves).feasible:
                found.append((size + more, added + further))
                break
        if found and not budget.seconds:
            break
    return min(found, key=lambda pair: pair[0])[1] if found else ()


def enlarged(system: System, added: Sequence[Addition]) -> System | None:
    """The system with these additions; None if that is no system, as with a frame above its period."""
    if not added:
        return system
    data = system.model_dump(exclude_none=True)
    rows = {row["name"]: row for row in (*data["partitions"], *data["nodes"])}
    with decimal.localcontext(prec=100):
        for addition in added:
            row = rows[addition.name]
            (row if addition.field in row else row["resources"])[addition.field] += Decimal(
                str(addition.amount)
            )
    try:
        return System.model_validate(data)
    except ValidationError:
        return None


def _remedies(system: System, level: Level, allocations: Sequence[Places]) -> list[Remedy]:
    """For the few allocations that need least: what must be added for each to hold on its level."""
    curable = {"deadline" if level.periodic else "", *(resource.name for resource in level.resources)}
    remedies = []
    for places in dict.fromkeys(allocations):
        evaluation = evaluate(level, places)
        if all(violation.rule in curable for violation in evaluation.violations):
            shortfalls = list(_shortfalls(system, level, evaluation))
            size = sum((share for share, _ in shortfalls), Fraction(0))
            remedies.append((size, tuple(addition for _, addition in shortfalls), places))
    return sorted(remedies, key=lambda remedy: remedy[0])[:_TRIES]


def _shortfalls(system: System, level: Level, evaluation: Evaluation) -> Iterator[tuple[Fraction, Addition]]:
    broken = {violation.bin for violation in evaluation.violations}
    for bin_, row in enumerate(getattr(system, LEVELS[level.kind].bins)):
        for resource, loads in zip(level.resources, evaluation.loads) if row.name in broken else ():
            unit, is_time = resource.unit[bin_], resource is level.time
            size, load = resource.size[bin_] * unit, loads[bin_] * unit
            # What `cap` holds back grows with the size; what switches take doesn't.
            needed = max(load / Fraction(row.cap), size + load - resource.limit[bin_] * unit)
            if is_time and level.periodic:
                needed = max(needed, _least_budget(level, bin_, evaluation.members[bin_]))
            if needed > size and is_time and level.kind == "partitions" and row.tick:
                needed = math.ceil(needed / Fraction(row.tick)) * Fraction(row.tick)
            if needed > size:
                # A partition's size is its frame in whole ticks, which may be above the stated one.
                amount = _rounded_up(needed - (Fraction(row.frame) if is_time else size))
                yield (
                    (needed - size) / (size or needed),
                    Addition(row.name, "frame" if is_time else resource.name, amount),
                )


def _least_budget(level: Level, bin_: int, tasks: Sequence[int]) -> Fraction:
    """The shortest window in which these tasks are in time; past the period if there is none."""
    timing = level.timing
    assert timing is not None
    own, held = timing.supplies[bin_], [timing.tasks[task] for task in tasks]
    period, switch = own.period * own.unit, (own.budget - own.usable) * own.unit
    low, high = own.budget, own.period + 1
    while low < high:  # the numbers may be too large for `bisect`
        middle = (low + high) // 2 if low > own.budget else low
        suffices = in_time(held, Supply.whole(middle * own.unit, period, switch).rescaled(own.unit))
        low, high = (low, middle) if suffices else (middle + 1, high)
    return low * own.unit


def _rounded_up(amount: Fraction) -> float:
    """To a decimal that a float prints exactly."""
    with decimal.localcontext(prec=12, rounding=decimal.ROUND_CEILING):
        return plain(Fraction(Decimal(amount.numerator) / amount.denominator))
