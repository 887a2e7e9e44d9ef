"""A system as its owner describes it: named, validated, and with every number an exact decimal."""

import re
from collections.abc import Sequence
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

from jaxopt_ima.spec.consistency import MAX_ROWS, as_name, inconsistencies

MAX_DIGITS = 24  # before the decimal point, and twice as many after it
# A resource's name becomes that of a rule and of a column, so it can't be one of these.
RESERVED = {
    *("time", "memory", "frame", "period", "utilization", "task", "tasks", "partition", "partitions", "node"),
    *("deadline", "chain", "windows", "budgets", "periods", "allowed", "unplaced", "moves"),
    *("separate", "together", "replicas", "deadlines"),
}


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
