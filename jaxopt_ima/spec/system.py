"""A system as its owner describes it: named, validated, and with every number an exact decimal."""

import bisect
import collections
import difflib
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    StringConstraints,
    ValidationInfo,
    field_validator,
    model_validator,
)

from jaxsweep.errors import suggest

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
MAX_DIGITS = 24  # before the decimal point, and twice as many after it
DOUBTFUL_ODDS = 3  # pairs of tasks against deadline order for each one in it; a few exceptions are usual
# A resource's name becomes that of a rule and of a column, so it can't be one of these.
RESERVED = {
    *("time", "memory", "frame", "period", "utilization", "task", "tasks", "partition", "partitions", "node"),
    *("deadline", "chain", "windows", "budgets", "periods", "allowed", "unplaced", "moves"),
    *("separate", "together", "replicas", "deadlines"),
}
GROUPS = ("separate", "together", "replicas")

Place = tuple[str | int, ...]  # a table, then a row's index and a field
Fault = tuple[Place, str]


def _bounded(number: Decimal) -> Decimal:
    if number.adjusted() >= MAX_DIGITS or -int(number.as_tuple().exponent) > 2 * MAX_DIGITS:
        raise ValueError(f"has more than {MAX_DIGITS} digits before the point or {2 * MAX_DIGITS} after it")
    return number


def _hexadecimal(value: Any) -> Any:
    written_so = isinstance(value, str) and re.fullmatch(r"0[xX][\da-fA-F]{1,16}", value)
    return int(value, 16) if written_so else value


def _printable(name: str) -> str:
    if re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", name):
        raise ValueError(f"{name!r} holds a line break or another control character")
    return as_name(name)


Name = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200), AfterValidator(_printable)
]
Amount = Annotated[Decimal, Field(ge=0), AfterValidator(_bounded), BeforeValidator(_hexadecimal)]
Positive = Annotated[Decimal, Field(gt=0), AfterValidator(_bounded), BeforeValidator(_hexadecimal)]
Share = Annotated[Decimal, Field(ge=0, le=1), AfterValidator(_bounded)]
Cap = Annotated[Decimal, Field(gt=0, le=1), AfterValidator(_bounded)]
Rank = Annotated[Decimal, AfterValidator(_bounded)]
Names = Annotated[tuple[Name, ...], Field(min_length=1)]
Group = Annotated[tuple[Name, ...], Field(min_length=2)]


class _Amounts(dict[str, Decimal]):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def _resources(amounts: dict[str, Decimal]) -> _Amounts:
    for name in amounts.keys() & RESERVED:
        raise ValueError(
            f"{name!r} can't name a resource" + "; it is a field of its own" * (name == "memory")
        )
    return _Amounts(amounts)


Amounts = Annotated[dict[Name, Amount], AfterValidator(_resources)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)


def _within_period(value: Decimal | None, info: ValidationInfo) -> Decimal | None:
    period = info.data.get("period")
    if value is not None and period is not None and value > period:
        raise ValueError(f"{value} is longer than the period, {period}")
    return value


class _Holder(Record):
    """A row with the fields `memory` and `resources`."""

    def amount(self, resource: str) -> Decimal:
        """What it needs or has of memory or of a further resource; 0 if it doesn't say."""
        amounts = {"memory": vars(self)["memory"], **(vars(self)["resources"] or {})}
        return amounts.get(resource) or Decimal(0)


class Task(_Holder):
    name: Name
    wcet: Positive = Field(description="Worst-case execution time")
    memory: Amount | None = None
    resources: Amounts | None = Field(
        None, description="Further amounts that it needs, such as {power: 12, ports: 4}"
    )
    period: Positive | None = Field(None, description="Time between arrivals; without one the task runs once")
    deadline: Positive | None = Field(None, description="From the arrival; by default the period")
    priority: Rank | None = Field(
        None, description="See priority_order; by default the shortest deadline runs first"
    )
    jitter: Amount = Field(Decimal(0), description="How late after its arrival it may be released")
    blocking: Amount = Field(Decimal(0), description="Its longest wait for a less urgent task")
    release: Literal["any", "window"] | None = Field(
        None, description="At any time, the default with a period; or as a window of its partition opens"
    )
    offset: Amount = Field(
        Decimal(0), description="From that opening to its arrival; `any` covers every offset"
    )
    allowed: Names | None = Field(None, description="The only partitions that may hold the task")

    @property
    def at_window(self) -> bool:
        """Whether it arrives at a known time after a window opens."""
        return self.release == "window" or (self.release is None and not self.period)

    @property
    def due(self) -> Decimal:
        """The deadline, stated or not."""
        return self.deadline or self.period or Decimal(0)


class Partition(_Holder):
    name: Name
    period: Positive | None = Field(
        None, description="Derived where `frame` is; else by default the frame of its node"
    )
    frame: Positive | None = Field(None, description="Processor time in each period; derived if absent")
    memory: Positive | None = None
    resources: Amounts | None = Field(
        None, description="Further amounts that it holds, such as {power: 12, ports: 4}"
    )
    cap: Cap = Field(Decimal(1), description="The share of its time and other resources that may be used")
    allowed: Names | None = Field(None, description="The only nodes that may hold the partition")

    _frame = field_validator("frame")(_within_period)


class Node(_Holder):
    name: Name
    tick: Positive | None = Field(None, description="Windows start and last in whole ticks")
    switch: Amount = Field(Decimal(0), description="Time lost at the start of each window")
    frame: Positive | None = Field(None, description="Length of the major frame; derived if absent")
    memory: Positive | None = None
    resources: Amounts | None = Field(
        None, description="Further amounts that it has, such as {power: 12, ports: 4}"
    )
    cap: Cap = Field(Decimal(1), description="The share of its time and other resources that may be used")

    @field_validator("frame")
    @classmethod
    def _whole_ticks(cls, frame: Decimal | None, info: ValidationInfo) -> Decimal | None:
        if frame and (tick := info.data.get("tick")) and Fraction(frame) % Fraction(tick):
            raise ValueError(f"{frame} is not a whole number of ticks of {tick}")
        return frame


class Delay(Record):
    """Counts once if the two partitions lie on different nodes."""

    model_config = ConfigDict(serialize_by_alias=True)
    source: Name = Field(alias="from")
    to: Name
    delay: Amount


class Message(Delay):
    """Counts once if the two tasks end on different nodes."""


class Chain(Record):
    """Periodic tasks, each of which reads what the one before has written."""

    name: Name
    tasks: Names
    deadline: Positive = Field(description="From an input of the first task to an output of the last")


class Weights(Record):
    """The processor's share of utilization on each level; the rest is memory's."""

    tasks: Share = Decimal("0.5")
    partitions: Share = Decimal("0.5")


class Units(Record):
    """Labels for reports. Export needs the time unit: s, ms, us or ns."""

    time: Name | None = None
    memory: Name | None = None


_RECORDS: dict[str, type[Record]] = {
    "tasks": Task,
    "partitions": Partition,
    "nodes": Node,
    "delays": Delay,
    "messages": Message,
    "chains": Chain,
}
_COLUMNS = {
    table: {field.alias or name: field.is_required() for name, field in record.model_fields.items()}
    for table, record in _RECORDS.items()
}
FIELDS = {table: tuple(columns) for table, columns in _COLUMNS.items()}
REQUIRED = {table: tuple(filter(columns.get, columns)) for table, columns in _COLUMNS.items()}


class Inconsistent(ValueError):
    """Rows that are each well formed, but don't agree with one another."""


class Source(NamedTuple):
    """A system's files, for reports. It plays no part in whether two systems are equal."""

    name: str
    sha256: str
    dismissed: tuple[str, ...] = ()  # columns that were not read


class System(Record):
    """Tasks, partitions and nodes, with the rules that bind them.

    The fields are the keys of a system file, and rows may be given as dicts. Numbers become exact decimals,
    in the `units` of time and memory. A fault raises pydantic's ValidationError, which is a ValueError.

    >>> import jaxopt_ima as ima
    >>> system = ima.System(partitions=[{"name": "p", "frame": 0.1}], nodes=[{"name": "n", "frame": 10}])
    >>> system.partitions[0].frame
    Decimal('0.1')
    """

    model_config = ConfigDict(
        json_schema_extra={"description": "Tasks, partitions and nodes, with the rules that bind them."}
    )

    version: Literal[1, 2, "1", "2"] = Field(1, description="Version of this format; 2 only adds fields")
    name: Name | None = Field(None, description="A title for reports")
    tasks: tuple[Task, ...] = Field((), max_length=MAX_ROWS["tasks"])
    partitions: tuple[Partition, ...] = Field(min_length=1, max_length=MAX_ROWS["partitions"])
    nodes: tuple[Node, ...] = Field((), max_length=MAX_ROWS["nodes"])
    separate: tuple[Group, ...] = Field((), description="No two of a group share a partition, or a node")
    together: tuple[Group, ...] = Field((), description="All of a group share a partition, or a node")
    replicas: tuple[Group, ...] = Field((), description="Tasks that must end on different nodes")
    delays: tuple[Delay, ...] = Field((), max_length=MAX_ROWS["delays"])
    messages: tuple[Message, ...] = Field((), max_length=MAX_ROWS["messages"])
    chains: tuple[Chain, ...] = Field((), max_length=MAX_ROWS["chains"])
    priority_order: Literal["largest-first", "smallest-first"] | None = Field(
        None, description="Which priority is the most urgent; by default the largest, as in ARINC 653"
    )
    weights: Weights = Field(default_factory=Weights)
    units: Units = Field(default_factory=Units)

    _source: Source | None = PrivateAttr(None)

    @property
    def source(self) -> Source | None:
        """Where `load` read it."""
        return self._source

    @property
    def derived(self) -> bool:
        """Whether some frame, or some partition's amount of a resource, follows from the allocation."""
        return self.derives_frames or bool(self.passed_up)

    @property
    def derives_frames(self) -> bool:
        """Whether a partition or a node leaves its frame out."""
        return any(row.frame is None for row in self.partitions) or any(
            row.frame is None for row in self.nodes
        )

    @property
    def passed_up(self) -> tuple[str, ...]:
        """The resources that tasks and nodes state and no partition does: each needs its tasks' sum.

        Memory is among them only where a frame is derived, since in format 1 it doesn't count there.
        """
        tasks, partitions, nodes = (
            self.resource_names(rows) for rows in (self.tasks, self.partitions, self.nodes)
        )
        sized = not self.derives_frames
        return tuple(n for n in tasks if n in nodes and n not in partitions and not (sized and n == "memory"))

    @staticmethod
    def resource_names(rows: Sequence[Task | Partition | Node]) -> list[str]:
        """The resources beside time that some of `rows` state, memory first."""
        further = dict.fromkeys(name for row in rows for name in row.resources or ())
        return ["memory"] * bool(rows and rows[0].memory is not None) + [*further]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, System) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def with_source(self, source: Source) -> Self:
        """A copy that knows where it was read."""
        copy = self.model_copy()
        copy._source = source
        return copy

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if faults := list(inconsistencies(self.model_dump(exclude_none=True))):
            raise Inconsistent("; ".join(f"{'.'.join(map(str, place))}: {text}" for place, text in faults))
        return self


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
