"""One allocation of both levels, by name: checked exactly, with its windows and its tables."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

from jaxopt_ima.spec.checker import Evaluation, Violation, evaluate, lateness, plain
from jaxopt_ima.spec.level import Level, partition_level, task_level
from jaxopt_ima.spec.system import Node, Partition, System
from jaxopt_ima.spec.windows import Window, elapsed, major_frame, patterns

FORMAT_VERSION = 1
Row = dict[str, Any]
Allocation = dict[str, dict[str, str]]  # for each level that the system has, each item's bin


@dataclasses.dataclass(frozen=True)
class Design:
    """What `check` found; true if every rule holds. Times and amounts are Fractions in the system's units.

    Attributes:
        allocation: For each level, each item's bin by name.
        violations: Every broken rule.
        finish, slack: By task, its response time and what is left to its deadline.
        windows: By node, its major frame.
    """

    system: System = dataclasses.field(repr=False)
    allocation: Allocation
    origin: Mapping[str, Mapping[str, str]] = dataclasses.field(repr=False)  # an earlier allocation
    max_moves: int | None

    @functools.cached_property
    def levels(self) -> dict[str, tuple[Level, Evaluation]]:
        """Each level that the system has, by name, with what follows from its allocation."""
        system, places = self.system, self.allocation
        levels = [task_level(system)] if system.tasks else []
        levels += [partition_level(system, places.get("tasks"))] if system.nodes else []
        return {level.kind: (level, evaluate(level, level.indexed(places[level.kind]))) for level in levels}

    @property
    def feasible(self) -> bool:
        return not self.violations

    def __bool__(self) -> bool:
        return self.feasible

    @functools.cached_property
    def violations(self) -> tuple[Violation, ...]:
        """Every broken rule, and by how much."""
        found = [violation for _, result in self.levels.values() for violation in result.violations]
        late = {violation.items for violation in found if violation.rule == "deadline"}
        for task, slack in self.slack.items():
            if slack is not None and slack < 0 and (task,) not in late:
                end = self.finish[task] or Fraction(0)
                missed = lateness(task, self.allocation["tasks"][task], end, end + slack)
                found.append(dataclasses.replace(missed, message=f"{missed.message}, as its window is split"))
        moved = tuple(move["name"] for move in self.moves)
        if self.max_moves is not None and (excess := len(moved) - self.max_moves) > 0:
            message = f"{len(moved)} move, and at most {self.max_moves} may"
            found.append(Violation("moves", moved, None, Fraction(excess), message, excess))
        return tuple(found)

    @functools.cached_property
    def finish(self) -> dict[str, Fraction | None]:
        """Each task's worst response time, or its finish time where tasks run once. None for never."""
        if "tasks" not in self.levels:
            return {}
        level, result = self.levels["tasks"]
        assert level.timing is not None
        tick = level.timing.tick
        # Eq. 1 takes a window to be whole. A task that runs once waits through the breaks of a split one.
        frames = () if level.periodic else self._frames()
        spans = {name: spans for node, held in frames for name, spans in patterns(node, held).items()}
        ends: dict[str, Fraction | None] = {}
        for task, ticks in zip(level.items, result.finish):
            window = spans.get(self.allocation["tasks"].get(task, ""))
            ends[task] = None if ticks is None else elapsed(window, ticks * tick) if window else ticks * tick
        return ends

    @functools.cached_property
    def slack(self) -> dict[str, Fraction | None]:
        """Each task's deadline minus its `finish`."""
        return {
            task.name: None if end is None else Fraction(task.deadline or task.period or 0) - end
            for task, end in zip(self.system.tasks, self.finish.values())
        }

    @functools.cached_property
    def windows(self) -> dict[str, tuple[Window, ...]]:
        """The major frame of each node whose time and periods allow one."""
        return {node.name: major_frame(node, held) for node, held in self._frames()}

    def _frames(self) -> Iterator[tuple[Node, list[Partition]]]:
        if "partitions" in self.levels:
            _, result = self.levels["partitions"]
            broken = {found.bin for found in result.violations if found.rule in ("time", "periods")}
            for node, members in zip(self.system.nodes, result.members):
                if node.name not in broken:
                    yield node, [self.system.partitions[member] for member in members]

    def task_rows(self) -> list[Row]:
        """`priority` is the one to configure: distinct in each partition, and the highest runs first."""
        if "tasks" not in self.levels:
            return []
        level, result = self.levels["tasks"]
        priority = {task: len(held) - rank for held in result.members for rank, task in enumerate(held)}
        rows = []
        for index, task in enumerate(self.system.tasks):
            partition = self.allocation["tasks"].get(task.name)
            row = {"task": task.name, "partition": partition, **self._node_of(partition)}
            row |= {"priority": priority.get(index), "wcet": _number(task.wcet)}
            row |= {"period": _number(task.period)} if level.periodic else {}
            row["response_time" if level.periodic else "finish_time"] = _number(self.finish[task.name])
            row["deadline"] = _number(task.deadline or task.period)
            rows.append(row | {"slack": _number(self.slack[task.name])})
        return rows

    def tightest(self, count: int) -> list[Row]:
        """The rows of the tasks whose slack is the smallest share of their deadline."""
        rows = self.task_rows()
        rows.sort(key=lambda row: -float("inf") if row["slack"] is None else row["slack"] / row["deadline"])
        return rows[:count]

    def load_rows(self, kind: str) -> list[Row]:
        """The load of each partition (`kind` "tasks") or each node ("partitions")."""
        if kind not in self.levels:
            return []
        level, result = self.levels[kind]
        resources = [("time", level.time, result.time_loads), ("memory", level.memory, result.memory_loads)]
        rows = []
        for index, name in enumerate(level.bins):
            row: Row = {"partition": name, **self._node_of(name)} if kind == "tasks" else {"node": name}
            for label, resource, loads in resources[: 1 + level.has_memory]:
                unit = resource.unit[index]
                row[f"{label}_used"] = plain(loads[index] * unit)
                row["frame" if label == "time" else label] = plain(resource.size[index] * unit)
            row["utilization"] = float(result.utilizations[index])
            rows.append(row | {kind: [level.items[member] for member in result.members[index]]})
        return rows

    def window_rows(self) -> list[Row]:
        return [
            {"node": node, **vars(window), "start": plain(window.start), "duration": plain(window.duration)}
            for node, windows in self.windows.items()
            for window in windows
        ]

    def _node_of(self, partition: str | None) -> Row:
        return {"node": self.allocation["partitions"].get(partition or "")} if self.system.nodes else {}

    @property
    def moves(self) -> list[Row]:
        """The tasks and partitions that lie elsewhere in `origin`."""
        return [
            {"name": item, "from": old, "to": new}
            for kind, places in self.allocation.items()
            for item, new in places.items()
            if (old := self.origin.get(kind, {}).get(item, new)) != new
        ]

    def document(self) -> dict[str, Any]:
        """What `check --json` prints."""
        violations = [violation.document() for violation in self.violations]
        document: Row = {"version": FORMAT_VERSION, "feasible": self.feasible, "violations": violations}
        for kind, (level, result) in self.levels.items():
            objectives = dict(zip(("utilization", level.cost_name), result.objectives))
            document[kind] = objectives | {"loads": self.load_rows(kind)}
        if self.system.tasks:
            document["tasks"]["timing"] = self.task_rows()
        return document | {"windows": self.window_rows()} | ({"moves": self.moves} if self.origin else {})


def _number(value: Any) -> int | float | None:
    return None if value is None else plain(Fraction(value))
