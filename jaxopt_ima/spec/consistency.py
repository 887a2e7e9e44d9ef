"""Faults between the rows of a system: names, references, missing fields and limits."""

from __future__ import annotations

import bisect
import collections
import difflib
import unicodedata
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from jaxsweep.errors import suggest

if TYPE_CHECKING:
    from jaxopt_ima.spec.system import System

MAX_ROWS = {
    "tasks": 20_000,
    "partitions": 1_000,
    "nodes": 256,
    "delays": 250_000,
    "messages": 250_000,
    "chains": 5_000,
}
MAX_RESOURCES = 16
MAX_PERIODS = 2_000  # different ones among the tasks: exact loads grow with their least common multiple
DOUBTFUL_ODDS = 3  # pairs of tasks against deadline order for each one in it; a few exceptions are usual
GROUPS = ("separate", "together", "replicas")

Place = tuple[str | int, ...]  # a table, then a row's index and a field
Fault = tuple[Place, str]


def inconsistencies(data: Mapping[str, Any]) -> Iterator[Fault]:
    """Faults between rows. Takes plain data and skips what is malformed, so that one pass finds all."""
    tables = {table: _entries(data.get(table), dict) for table in MAX_ROWS}
    kinds: dict[str, str] = {}
    for table in ("tasks", "partitions", "nodes"):
        for index, row in tables[table].items():
            if (name := as_name(row.get("name"))) in kinds:
                yield (table, index, "name"), f"{name!r} is already a name among the {kinds[name]}"
            elif name:
                kinds[name] = table
    if not data.get("tasks") and not data.get("nodes"):
        yield (), "a system needs tasks or nodes, with its partitions"
    yield from _missing_fields(tables)
    yield from _wrong_references(data, tables, kinds)
    yield from _wrong_chains(tables)
    yield from _lone_resources(tables)


def _wrong_chains(tables: Mapping[str, dict[int, Any]]) -> Iterator[Fault]:
    once = {as_name(row.get("name")) for row in tables["tasks"].values() if "period" not in row}
    names: set[str] = set()
    for index, row in tables["chains"].items():
        if (name := as_name(row.get("name"))) in names - {""}:
            yield ("chains", index, "name"), f"{name!r} is already a name among the chains"
        names.add(name)
        for task in sorted(once.intersection(map(as_name, _entries(row.get("tasks"), object).values()))):
            yield ("chains", index, "tasks"), f"{task!r} has no period, and a chain's tasks need one"


def _lone_resources(tables: Mapping[str, dict[int, Any]]) -> Iterator[Fault]:
    """A resource counts between two tables. One that nearly has another table's name is misspelt."""
    first: dict[str, dict[str, int]] = collections.defaultdict(dict)  # by resource and table, a row
    for table in ("tasks", "partitions", "nodes"):
        for index, row in tables[table].items():
            for name in row["resources"] if isinstance(row.get("resources"), dict) else ():
                first[as_name(name)].setdefault(table, index)
    if len(first) > MAX_RESOURCES:
        yield (), f"more than the limit of {MAX_RESOURCES} resources"
        return
    for name, rows in first.items():
        others = {other.casefold(): other for other in first if first[other].keys() - rows.keys()}
        if len(rows) == 1 and (near := difflib.get_close_matches(name.casefold(), others, 1, 0.8)):
            yield (
                (*rows.copy().popitem(), "resources"),
                f"no other table has {name!r}; did you mean {others[near[0]]!r}?",
            )


def _missing_fields(tables: Mapping[str, dict[int, Any]]) -> Iterator[Fault]:
    tasks = tables["tasks"]
    all_or_none = [("tasks", field) for field in ("priority", "memory")]
    for table, field in [*all_or_none, ("partitions", "memory"), ("nodes", "memory")]:
        lacking = [index for index, row in tables[table].items() if field not in row]
        if len(lacking) < len(tables[table]):
            yield from (((table, row, field), f"missing, though other {table} have one") for row in lacking)
    if len({as_name(row.get("period")) for row in tasks.values()}) > MAX_PERIODS:
        yield ("tasks",), f"more than the limit of {MAX_PERIODS:,} different periods"
    lacking = [index for index, row in tasks.items() if "deadline" not in row and "period" not in row]
    yield from ((("tasks", index, "deadline"), "missing") for index in lacking)
    if not tasks or not tables["nodes"]:
        lacking = [index for index, row in tables["partitions"].items() if "frame" not in row]
        text = "missing; it is derived only in a system with tasks and nodes"
        yield from ((("partitions", index, "frame"), text) for index in lacking)
    if not tables["nodes"] and any(map(_outlasts_window, tasks.values())):
        text = "missing; where no node is given, tasks with a period, jitter, blocking or offset need it"
        lacking = [index for index, row in tables["partitions"].items() if "period" not in row]
        yield from ((("partitions", index, "period"), text) for index in lacking)


def _outlasts_window(task: Mapping[str, Any]) -> bool:
    """Whether it may have to wait for its partition's next window."""
    stated = (task.get(field) for field in ("jitter", "blocking", "offset"))
    return "period" in task or task.get("release") == "any" or any(stated)


def doubtful_priorities(system: System) -> Iterator[Fault]:
    """Priorities that mostly run against the deadlines were probably numbered from the most urgent.

    A file that states version 1 has no choice to make: there the largest runs first.
    """
    stated_old = "version" in system.model_fields_set and int(system.version) == 1
    if system.priority_order or stated_old or not system.tasks or system.tasks[0].priority is None:
        return
    by_deadline = collections.defaultdict(list)
    for task in system.tasks:
        by_deadline[task.due].append(task.priority or Decimal(0))
    earlier, against, along = list[Decimal](), 0, 0  # pairs, as in Kendall's tau
    for deadline in sorted(by_deadline):
        against += sum(bisect.bisect_left(earlier, priority) for priority in by_deadline[deadline])
        along += sum(
            len(earlier) - bisect.bisect_right(earlier, priority) for priority in by_deadline[deadline]
        )
        for priority in by_deadline[deadline]:
            bisect.insort(earlier, priority)
    if against > DOUBTFUL_ODDS * along:
        text = "the smaller priorities go with the shorter deadlines, but by default the largest runs first"
        yield (
            ("tasks",),
            f"{text}; set priority_order to smallest-first, or to largest-first if that is meant",
        )


def _wrong_references(
    data: Mapping[str, Any], tables: Mapping[str, dict[int, Any]], kinds: Mapping[str, str]
) -> Iterator[Fault]:
    suggestions = 20  # each one reads all names

    def refer(place: Place, value: Any, *wanted: str) -> Iterator[Fault]:
        nonlocal suggestions
        name = as_name(value)
        if not name or kinds.get(name) in wanted:
            return
        text = f"{name!r} is not among the {' or '.join(wanted)}"
        choices = [known for known, kind in kinds.items() if kind in wanted] if suggestions > 0 else []
        suggestions -= 1
        if name in kinds:
            yield place, f"{text}, but among the {kinds[name]}"
        else:
            yield place, f"{text}; {suggest(name, choices)}" if choices else text

    for table, holders in (("tasks", "partitions"), ("partitions", "nodes")):
        for index, row in tables[table].items():
            for name in _entries(row.get("allowed"), object).values():
                yield from refer((table, index, "allowed"), name, holders)
    for table, ends in (("delays", "partitions"), ("messages", "tasks")):
        for index, row in tables[table].items():
            for end in ("from", "to"):
                yield from refer((table, index, end), row.get(end), ends)
    for index, row in tables["chains"].items():
        for name in _entries(row.get("tasks"), object).values():
            yield from refer(("chains", index, "tasks"), name, "tasks")
    for rule in GROUPS:
        wanted = ("tasks",) if rule == "replicas" else ("tasks", "partitions")
        for index, group in _entries(data.get(rule), list | tuple).items():
            names = [name for member in group if (name := as_name(member))]
            for name in names:
                yield from refer((rule, index), name, *wanted)
            if len(set(names)) < len(names):
                yield (rule, index), "names one member twice"
            if {"tasks", "partitions"} <= {kinds.get(name) for name in names} & set(wanted):
                yield (rule, index), "mixes tasks and partitions"


def _entries(rows: Any, kind: Any) -> dict[int, Any]:
    listed = rows if isinstance(rows, list | tuple) else ()
    return {index: row for index, row in enumerate(listed) if isinstance(row, kind)}


def as_name(value: Any) -> str:
    """The one spelling of a name: no spaces around it, accents composed. Empty where `value` is no name."""
    if not isinstance(value, str | int | Decimal):
        return ""
    return unicodedata.normalize("NFC", str(value).replace("\xa0", " ").strip())
