"""The content of an allocation file, held against the system that it is for."""

import logging
from collections.abc import Mapping
from typing import Any

from jaxopt_ima.formats.reading import MAX_SHOWN, refusal
from jaxopt_ima.spec.design import Allocation
from jaxopt_ima.spec.level import LEVELS
from jaxopt_ima.spec.system import System, as_name
from jaxsweep.errors import InputError, suggest

log = logging.getLogger("jaxopt_ima")


def validated(
    system: System, document: Mapping[str, Any], source: str, *, earlier: bool = False
) -> Allocation:
    """Refuse what isn't an allocation of `system`. Items may be left out."""
    if isinstance(document.get("partitions"), list):
        raise InputError(f'{source}: looks like a system; an allocation is {{"tasks": {{"t1": "p5"}}, ...}}')
    known = (*LEVELS, "version")
    faults = [f"{key}: unknown key; {suggest(str(key), known)}" for key in document if key not in known]
    if document.get("version", 1) not in (1, "1"):
        faults.append(f"version: {document['version']} is not one that this release reads; it reads 1")
    allocation: Allocation = {}
    gone = []
    for kind, level in LEVELS.items():
        holders = level.bins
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
