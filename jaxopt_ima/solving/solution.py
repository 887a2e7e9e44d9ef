"""What `solve` returns: plain Python, by name, in the file's units."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

from jaxopt_ima.spec.level import INVERSE_HEADROOM, LEVELS, reported

Status = Literal["optimal", "feasible", "infeasible", "unknown"]
FORMAT_VERSION = 2


@dataclasses.dataclass(frozen=True)
class Point:
    """One allocation that keeps every rule, with its objectives as the exact check computed them."""

    utilization: float
    cost: float  # minimised: mean finish time or 1 / headroom for tasks, communication delay for partitions
    allocation: dict[str, str]
    design: dict[str, Any] | None = None  # where both levels are searched together: all that `check` takes
    changes: int = 0  # how many of an earlier design's frames, budgets and windows differ in `design`


@dataclasses.dataclass(frozen=True)
class Closest:
    """The least-violating allocation that was found, and a sentence for each rule that it breaks."""

    allocation: dict[str, str]
    broken: tuple[str, ...]
    design: dict[str, Any] | None = None  # as in `Point`


@dataclasses.dataclass(frozen=True)
class Addition:
    """More capacity for one partition or node."""

    name: str
    field: str  # "frame", "memory" or the name of a resource
    amount: float


@dataclasses.dataclass(frozen=True)
class WhyNot:
    """Why a level has no allocation, and what would give it one."""

    reason: str  # the proof in a sentence, or what was tried
    items: tuple[str, ...] = ()  # a small set of tasks or partitions, proved not to fit under `rules`
    rules: tuple[str, ...] = ()
    additions: tuple[Addition, ...] = ()  # with all of these together, a whole design passes `check`


@dataclasses.dataclass(frozen=True)
class LevelSolution:
    """The result for one level. `front` rises in utilization, and is empty unless one was found."""

    level: str  # "tasks" or "partitions"
    status: Status
    method: str
    front: tuple[Point, ...] = ()
    lower_bounds: tuple[float, float] | None = None  # no allocation has less utilization, or less cost
    closest: Closest | None = None  # these two are set when `front` is empty
    why_not: WhyNot | None = None
    note: str = ""  # what else a reader should know, such as that the search was cut short
    seconds: float = dataclasses.field(default=0.0, compare=False)
    periodic: bool = False  # whether `cost` is 1 / headroom

    @property
    def whole(self) -> bool:
        """Whether its points are whole designs."""
        return any(point and point.design for point in (*self.front[:1], self.closest))

    @property
    def cost_name(self) -> str:
        """What `cost` is."""
        return INVERSE_HEADROOM if self.periodic else LEVELS[self.level].cost_name

    def objectives(self, utilization: float, cost: float) -> dict[str, float]:
        """Both by name, as users see them: headroom, and not its inverse."""
        return dict([("utilization", utilization), reported(self.cost_name, cost)])

    def document(self) -> dict[str, Any]:
        """This level's part of `solve --json`. It holds no times, so that equal runs print equal text."""
        document: dict[str, Any] = {
            "status": self.status,
            "method": self.method,
            "front": [
                self.objectives(point.utilization, point.cost)
                | {"allocation": point.allocation}
                | ({"design": point.design, "changes": point.changes} if point.design else {})
                for point in self.front
            ],
        }
        if self.lower_bounds:
            document["lower_bounds"] = self.objectives(*self.lower_bounds)
        if self.lower_bounds and self.periodic:
            document["upper_bounds"] = {"headroom": document["lower_bounds"].pop("headroom")}
        if self.closest:
            document["least_violating"] = {
                name: value for name, value in vars(self.closest).items() if value is not None
            }
        if self.why_not:
            document["why_not"] = dataclasses.asdict(self.why_not)
        if self.note:
            document["note"] = self.note
        return document


@dataclasses.dataclass(frozen=True)
class Solution:
    """What `solve` found on each level: a status, a front and lower bounds.

    A level that the system lacks is None, and iterating gives those that it has.
    Any point of one front may be combined with any point of the other: each such design passes `check`.

    Where budgets are derived, or there are messages or chains, `tasks` is None, and each point of
    `partitions` is a whole design.
    """

    tasks: LevelSolution | None
    partitions: LevelSolution | None
    interrupted: bool = False  # Ctrl-C ended the search early
    assumptions: tuple[str, ...] = ()  # what `optimal`, `infeasible` and the bounds rest on, in words

    def __iter__(self) -> Iterator[LevelSolution]:
        return (level for level in (self.tasks, self.partitions) if level is not None)

    @property
    def feasible(self) -> bool:
        return all(level.front for level in self)

    def document(self) -> dict[str, Any]:
        """What `solve --json` prints."""
        levels = {level.level: level.document() for level in self}
        return {
            "version": FORMAT_VERSION,
            **levels,
            "interrupted": self.interrupted,
            "assumptions": list(self.assumptions),
        }
