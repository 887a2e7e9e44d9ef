"""Allocation files: one made by hand, one that `solve` saved, or its whole solution."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxopt_ima.formats.documents import read_document
from jaxopt_ima.formats.reading import MAX_SHOWN, refusal
from jaxopt_ima.solving.choice import allocation_of, choose
from jaxopt_ima.solving.solution import COST_NAMES, LevelSolution, Point, Solution
from jaxopt_ima.spec.system import System, as_name
from jaxsweep.errors import InputError, suggest
from jaxsweep.files import StrPath

log = logging.getLogger("jaxopt_ima")

Allocation = dict[str, dict[str, str]]  # for each level that the system has, each item's bin
BINS = {"tasks": "partitions", "partitions": "nodes"}


def read_allocation(
    system: System, path: StrPath, picks: Mapping[str, str] | None = None, *, earlier: bool = False
) -> tuple[Allocation, Solution | None]:
    """The allocation in a file, and the fronts if the file is a saved solution; `picks` chooses among them.

    An `earlier` allocation may name what the system no longer has.
    """
    document, solution = read_document(Path(path)), None
    if any(isinstance(part, dict) and isinstance(part.get("front"), list) for part in document.values()):
        try:
            solution = _solution(document)
            saved = {kind: str(number) for kind, number in document.get("picked", {}).items()}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path}: not a solution as `solve` saves it ({error!r})") from None
        chosen = choose(solution, {**saved, **(picks or {})})
        document = {"version": document.get("version", 1), **allocation_of(solution, chosen)}
    elif picks:
        raise InputError(f"{path}: --pick needs the fronts in a solution.json, and this is one allocation")
    return validated(system, document, str(path), earlier=earlier), solution


def validated(
    system: System, document: Mapping[str, Any], source: str, *, earlier: bool = False
) -> Allocation:
    """Refuse what isn't an allocation of `system`. Items may be left out."""
    if isinstance(document.get("partitions"), list):
        raise InputError(f'{source}: looks like a system; an allocation is {{"tasks": {{"t1": "p5"}}, ...}}')
    known = ("tasks", "partitions", "version")
    faults = [f"{key}: unknown key; {suggest(str(key), known)}" for key in document if key not in known]
    if document.get("version", 1) not in (1, "1"):
        faults.append(f"version: {document['version']} is not one that this release reads; it reads 1")
    allocation: Allocation = {}
    gone = []
    for kind, holders in BINS.items():
        items, bins = ({row.name: None for row in getattr(system, table)} for table in (kind, holders))
        if not isinstance(entries := document.get(kind) or {}, Mapping):
            faults.append(f"{kind}: expected a mapping from {kind} to {holders}")
            continue
        places: dict[str, str] = {}
        for item, place in ((as_name(item), as_name(place)) for item, place in entries.items()):
            name, table, choices = (place, holders, bins) if item in items else (item, kind, items)
            if item in places:
                faults.append(f"{kind}: {item!r} is given twice")
            elif item in items and place in bins:
                places[item] = place
            elif earlier:
                gone.append(name)
            else:
                hint = f"; {suggest(name, choices)}" if choices and len(faults) < MAX_SHOWN else ""
                faults.append(f"{kind}, {item}: {name!r} is not among the system's {table}{hint}")
        if items and bins:
            allocation[kind] = places
    if earlier and not faults and not any(allocation.values()):
        faults.append("places none of this system's tasks or partitions")
    if faults:
        raise refusal([f"{source}: {fault}" for fault in faults])
    if gone:
        log.warning("%s: no longer in the system: %s", source, ", ".join(dict.fromkeys(gone)))
    return allocation


def _solution(document: Mapping[str, Any]) -> Solution:
    def level(kind: str) -> LevelSolution | None:
        if (part := document.get(kind)) is None:
            return None
        front = tuple(
            Point(float(point["utilization"]), float(point[COST_NAMES[kind]]), dict(point["allocation"]))
            for point in part["front"]
        )
        return LevelSolution(kind, part["status"], str(part.get("method", "")), front)

    return Solution(level("tasks"), level("partitions"))
