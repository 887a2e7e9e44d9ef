"""From two fronts to one design."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxopt_ima.solving.solution import Point, Solution
from jaxopt_ima.spec.level import LEVELS
from jaxsweep.errors import InputError

RULES = ("balanced", "utilization", "cost")


def parse_picks(texts: Iterable[str]) -> dict[str, str]:
    """The options `--pick [LEVEL=]POINT`, by level."""
    picks: dict[str, str] = {}
    for text in texts:
        found = re.fullmatch(rf"(?:(tasks|partitions)=)?({'|'.join(RULES)}|[1-9][0-9]{{0,8}})", text)
        if not found:
            raise InputError(
                f"--pick {text}: expected [tasks=|partitions=] and a point's number or {', '.join(RULES)}"
            )
        picks |= dict.fromkeys([found[1]] if found[1] else LEVELS, found[2])
    return picks


def choose(
    solution: Solution,
    picks: Mapping[str, str | int] | None = None,
    origin: Mapping[str, Mapping[str, str]] | None = None,
) -> dict[str, int]:
    """The index of one point on each front that isn't empty.

    Args:
        solution: As `solve` gives it.
        picks: For "tasks" and for "partitions": a point's number from 1, "utilization" or "cost" for the
            best of that objective, or "balanced", the default.
        origin: An earlier allocation. The default is then balanced among the points that move least.
            On a front of whole designs it is the least utilization, among those that change least.

    Returns:
        Indices from 0 by level, for `allocation_of`.
    """
    chosen = {}
    for level in solution:
        front, pick = level.front, str((picks or {}).get(level.level, ""))
        if not front:
            continue
        numbers = {str(index + 1): index for index in range(len(front))}
        named = {**numbers, "utilization": 0, "balanced": _balanced(front, {})}
        named["cost"] = min(range(len(front)), key=lambda index: front[index].cost)
        named[""] = (
            _steadiest(front, origin or {})
            if level.whole
            else _balanced(front, (origin or {}).get(level.level, {}))
        )
        if pick not in named:
            raise InputError(f"can't pick {level.level}={pick}: that front has the points 1 to {len(front)}")
        chosen[level.level] = named[pick]
    return chosen


def allocation_of(solution: Solution, chosen: Mapping[str, int] | None = None) -> dict[str, dict[str, Any]]:
    """The allocation at the `chosen` points, by default the recommended ones.

    Args:
        solution: As `solve` gives it.
        chosen: An index into each level's front, as `choose` gives them.

    Returns:
        What `check` takes. A level with no feasible allocation gives its least-violating one.
    """
    indices = choose(solution) if chosen is None else chosen
    found = {
        level.level: level.front[indices[level.level]] if level.front else level.closest for level in solution
    }
    if (point := found.get("partitions")) and point.design:
        return copy.deepcopy(point.design)
    return {kind: point.allocation if point else {} for kind, point in found.items()}


def _steadiest(front: Sequence[Point], origin: Mapping[str, Mapping[str, str]]) -> int:
    def changes(index: int) -> tuple[int, int]:
        design = front[index].design or {}
        olds = ((design[kind], item, old) for kind in LEVELS for item, old in origin.get(kind, {}).items())
        return sum(new.get(item, old) != old for new, item, old in olds), front[index].changes

    return min(range(len(front)), key=changes)


def _balanced(front: Sequence[Point], origin: Mapping[str, str]) -> int:
    """The point nearest the ideal one (compromise programming), each objective as a share of its worst.

    Scaling by the front's range instead would pay any price in one objective for a trifle in the other.
    """
    first, last = front[0], front[-1]

    def rank(index: int) -> tuple[int, float]:
        point = front[index]
        moves = sum(point.allocation.get(item, place) != place for item, place in origin.items())
        across = (point.utilization - first.utilization) / (last.utilization or 1)
        down = (point.cost - last.cost) / (first.cost or 1)
        return moves, across**2 + down**2

    return min(range(len(front)), key=rank)
