"""The content of an allocation file, held against the system that it is for."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from jaxopt_ima.formats.gathering import read_table
from jaxopt_ima.formats.reading import MAX_SHOWN, WORDING, refusal
from jaxopt_ima.spec.consistency import as_name
from jaxopt_ima.spec.design import Allocation
from jaxopt_ima.spec.level import LEVELS, kinds_of
from jaxopt_ima.spec.system import Amount, Name, Positive, Record, System
from jaxopt_ima.spec.windows import MAX_WINDOWS
from jaxsweep.errors import InputError, suggest

log = logging.getLogger("jaxopt_ima")


class _BudgetRow(Record):
    frame: Amount | None = None
    period: Positive | None = None


class _WindowRow(Record):
    partition: Name
    start: Amount
    duration: Positive
    period_start: bool = False


# The keys that fix the times: whose names they are keyed by, and what stands under each name.
_TIMES: dict[str, tuple[str, Any]] = {
    "budgets": ("partitions", _BudgetRow),
    "frames": ("nodes", Positive),
    "windows": ("nodes", Annotated[list[_WindowRow], Field(max_length=MAX_WINDOWS)]),
}


def validated(
    system: System, document: Mapping[str, Any], source: str, *, earlier: bool = False
) -> Allocation:
    """Refuse what isn't an allocation of `system`. Items may be left out."""
    if isinstance(document.get("partitions"), list):
        raise InputError(f'{source}: looks like a system; an allocation is {{"tasks": {{"t1": "p5"}}, ...}}')
    known = (*LEVELS, *_TIMES, "version")
    faults = [f"{key}: unknown key; {suggest(str(key), known)}" for key in document if key not in known]
    if document.get("version", 1) not in (1, 2, "1", "2"):
        faults.append(f"version: {document['version']} is not one that this release reads; it reads 1 and 2")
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
    for key in (key for key in _TIMES if document.get(key)):
        allocation[key] = _times(system, key, document[key], faults, gone if earlier else None)
    if faults:
        raise refusal([f"{source}: {fault}" for fault in faults])
    if gone:
        log.warning("%s: no longer in the system: %s", source, ", ".join(dict.fromkeys(gone)))
    return allocation


def read_windows(system: System, path: Path, allocation: Mapping[str, Any]) -> Allocation:
    """`allocation`, with the table at `path` in place of its own windows.

    What it leaves unplaced follows where that is certain: a partition lies on the node of its windows, and a
    task in the only partition that may hold it.
    """
    if not system.nodes:
        raise InputError(f"{path}: the system has no nodes, so it has no windows")
    single = len(system.nodes) == 1
    texts, optional = ("partition", "node")[: 2 - single], ("period_start", "node")[: 1 + single]
    windows: dict[str, list[Any]] = {node.name: [] for node in system.nodes}
    hosts = {}
    for row in read_table(path, texts, ("start", "duration"), optional, system.units.time):
        node = as_name(row.pop("node", system.nodes[0].name))
        windows.setdefault(node, []).append({key: value for key, value in row.items() if value != ""})
        hosts[as_name(row["partition"])] = node
    given = validated(system, {"windows": windows}, str(path))["windows"]
    choices = {
        task.name: task.allowed or [row.name for row in system.partitions[:2]] for task in system.tasks
    }
    certain = {
        "tasks": {task: only[0] for task, only in choices.items() if len(only) == 1},
        "partitions": hosts,
    }
    places = {kind: certain[kind] | allocation.get(kind, {}) for kind in kinds_of(system)}
    frames = {"frames": allocation["frames"]} if "frames" in allocation else {}
    return {**places, **frames, "windows": given}


def _times(
    system: System, key: str, entries: Any, faults: list[str], gone: list[str] | None
) -> dict[str, Any]:
    """The budgets, frames or windows as plain data. Unknown names go to `gone`, or else to `faults`."""
    table, content = _TIMES[key]
    adapter: TypeAdapter[Any] = TypeAdapter(dict[Name, content], config={"coerce_numbers_to_str": True})  # type: ignore[valid-type]
    try:
        found = adapter.dump_python(adapter.validate_python(entries), exclude_none=True)
    except ValidationError as error:
        for fault in error.errors()[:MAX_SHOWN]:
            place = ", ".join(
                f"row {step + 1}" if isinstance(step, int) else step for step in (key, *fault["loc"])
            )
            wording = WORDING.get(fault["type"], "{message}")
            faults.append(
                f"{place}: "
                + wording.format(input=str(fault["input"])[:40], message=fault["msg"], **fault.get("ctx", {}))
            )
        return {}
    names = {kind: {row.name: None for row in getattr(system, kind)} for kind in (table, "partitions")}

    def known(name: str, kind: str) -> bool:
        if name not in names[kind] and gone is not None:
            gone.append(name)
        elif name not in names[kind] and len(faults) < MAX_SHOWN:
            hint = f"; {suggest(name, names[kind])}" if names[kind] else ""
            faults.append(f"{key}: {name!r} is not among the system's {kind}{hint}")
        return name in names[kind]

    found = {name: value for name, value in found.items() if known(name, table)}
    if key == "windows":
        return {
            node: [row for row in rows if known(row["partition"], "partitions")]
            for node, rows in found.items()
        }
    return found
