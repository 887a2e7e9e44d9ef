"""Results in words and tables, for the terminal and the report alike."""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from jaxopt_ima.solving.solution import LevelSolution
from jaxopt_ima.spec.level import LEVELS
from jaxopt_ima.spec.system import System

MEANINGS = {
    "optimal": "the whole front, proved",
    "feasible": "the best found, not proved",
    "infeasible": "proved to have no allocation",
    "unknown": "no allocation found, and none ruled out",
}


def title(level: LevelSolution) -> str:
    return "Whole designs" if level.whole else LEVELS[level.level].title


def headline(level: LevelSolution) -> str:
    return f"{title(level)}: {level.status} ({MEANINGS[level.status]}; {level.method})"


def remarks(level: LevelSolution) -> Iterator[str]:
    """Lower bounds and notes; where nothing is feasible, why not and what would help."""
    if level.lower_bounds and level.status == "feasible":
        utilization, cost = (
            f"{label(name)} {shown(value)}" for name, value in level.objectives(*level.lower_bounds).items()
        )
        yield (
            f"Lower bound: {utilization}. Upper bound: {cost}."
            if level.periodic
            else f"Lower bounds: {utilization}, {cost}."
        )
    if level.note:
        yield level.note
    if why := level.why_not:
        yield f"Why not: {why.reason}"
        if why.items:
            yield f"These {'' if level.whole else level.level + ' '}conflict: {shown(list(why.items), 40)}"
        if why.rules:
            yield f"Under these rules: {'; '.join(why.rules[:40])}{'; ...' if why.rules[40:] else ''}"
        if why.additions:
            more = (f"{added.amount:.15g} more {added.field} for {added.name}" for added in why.additions)
            yield f"The least added capacity found to help: {' and '.join(more)}"


def growth(headroom: Fraction) -> str:
    """As a percentage, rounded down."""
    return f"{(headroom - 1) * 1000 // 1 / 10:g}%"


def units_line(system: System) -> str:
    named = [f"{quantity} in {unit}" for quantity, unit in system.units if unit]
    return f" ({', '.join(named)})" if named else ""


def label(key: str) -> str:
    return key.replace("_", " ")


def shown(value: Any, most: int = 12) -> str:
    """A cell for people: a short decimal in full, any other to about five digits."""
    if isinstance(value, float) and float(f"{value:.11g}") == value:
        return f"{value:.11g}"
    if isinstance(value, float):
        return f"{value:.5g}" if abs(value) < 1e4 else f"{value:.1f}".removesuffix(".0")
    if isinstance(value, list):
        more = f" and {len(value) - most} more" if value[most:] else ""
        return ", ".join(value[:most]) + more
    return "-" if value is None else str(value)


def table(rows: Sequence[Mapping[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """The header and the cells of rows that have the same keys."""
    cells = [[f"{x:.5f}" if key == "utilization" else shown(x) for key, x in row.items()] for row in rows]
    return [label(key) for key in rows[0]], cells


def front_rows(level: LevelSolution, chosen: int | None) -> list[dict[str, Any]]:
    return [
        {"point": index + 1, **level.objectives(point.utilization, point.cost)}
        | {"": "chosen" if index == chosen else ""}
        for index, point in enumerate(level.front)
    ]
