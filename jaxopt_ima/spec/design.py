"""One allocation of both levels, by name: checked exactly, with its windows and its tables."""

import dataclasses
import decimal
import functools
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from jaxopt_ima.spec.assumptions import assumptions
from jaxopt_ima.spec.checker import LEAST_HEADROOM, Evaluation, Violation, evaluate, plain
from jaxopt_ima.spec.hosting import assumed_supplies
from jaxopt_ima.spec.level import LEVELS, Level, partition_level, reported, task_level
from jaxopt_ima.spec.schedule import Schedule, schedule, windows_in
from jaxopt_ima.spec.supply import Supply
from jaxopt_ima.spec.system import MAX_DIGITS, Partition, System
from jaxopt_ima.spec.windows import Reservation, Window

FORMAT_VERSION = 2
Row = dict[str, Any]
Allocation = dict[str, dict[str, Any]]  # each level's items' bins; and any budgets, frames and windows


@dataclasses.dataclass(frozen=True)
class Design:
    """What `check` found; true if every rule holds. Times and amounts are Fractions in the system's units.

    Attributes:
        allocation: As it was given: for each level, each item's bin by name.
        violations: Every broken rule.
        finish, slack: By task, its response time and what is left to its deadline.
        headroom: The largest factor on all execution times that keeps every deadline.
        budgets, frames, windows: Each partition's frame and period; each node's major frame and its table.
        assumptions: What the verdict rests on, in words.
    """

    system: System = dataclasses.field(repr=False)
    allocation: Allocation
    origin: Mapping[str, Mapping[str, Any]] = dataclasses.field(
        default_factory=dict, repr=False
    )  # an earlier one
    max_moves: int | None = None

    @functools.cached_property
    def schedules(self) -> dict[str, Schedule]:
        """By node: the windows that the allocation gives, or else those that are built."""
        held: dict[str | None, list[Partition]] = {}
        for row in self.system.partitions:
            held.setdefault(self.allocation.get("partitions", {}).get(row.name), []).append(row)
        return {
            node.name: schedule(node, held.get(node.name, []), self.allocation) for node in self.system.nodes
        }

    @functools.cached_property
    def supplies(self) -> dict[str, Supply]:
        """By partition. One that lies on no node is taken to get a whole window."""
        real = {name: plan.supply(name) for plan in self.schedules.values() for name in plan.budgets}
        names = [row.name for row in self.system.partitions]
        assumed = dict(zip(names, assumed_supplies(self.system))) if len(real) < len(names) else {}
        return {name: real.get(name) or assumed[name] for name in names}

    @functools.cached_property
    def levels(self) -> dict[str, tuple[Level, Evaluation]]:
        """Each level that the system has, with what follows from its allocation on the real windows."""
        system, places = self.system, self.allocation
        levels = [task_level(system, list(self.supplies.values()))] if system.tasks else []
        levels += [partition_level(system, places.get("tasks"))] if system.nodes else []
        return {
            level.kind: (level, evaluate(level, level.indexed(places.get(level.kind, {}))))
            for level in levels
        }

    @property
    def feasible(self) -> bool:
        return not self.violations

    def __bool__(self) -> bool:
        return self.feasible

    @functools.cached_property
    def violations(self) -> tuple[Violation, ...]:
        """Every broken rule, and by how much."""
        found = [violation for _, result in self.levels.values() for violation in result.violations]
        found += [violation for plan in self.schedules.values() for violation in plan.violations]
        moved = tuple(move["name"] for move in self.moves)
        if self.max_moves is not None and (excess := len(moved) - self.max_moves) > 0:
            message = f"{len(moved)} move, and at most {self.max_moves} may"
            found.append(Violation("moves", moved, None, Fraction(excess), message, excess))
        return tuple(found)

    @functools.cached_property
    def finish(self) -> dict[str, Fraction | None]:
        """Each task's longest time from its arrival to its finish. None where that has no bound."""
        if "tasks" not in self.levels:
            return {}
        level, result = self.levels["tasks"]
        assert level.timing is not None
        unit = level.timing.unit
        return {task: None if end is None else end * unit for task, end in zip(level.items, result.finish)}

    @functools.cached_property
    def slack(self) -> dict[str, Fraction | None]:
        """Each task's deadline minus its `finish`."""
        ends = zip(self.system.tasks, self.finish.values())
        return {task.name: None if end is None else Fraction(task.due) - end for task, end in ends}

    @property
    def headroom(self) -> Fraction | None:
        """The largest factor on all execution times that keeps every deadline; None without periods."""
        if "tasks" not in self.levels or not self.levels["tasks"][0].periodic:
            return None
        factor = 1 / self.levels["tasks"][1].cost
        return factor if factor > LEAST_HEADROOM else Fraction(0)

    @property
    def budgets(self) -> dict[str, Reservation]:
        """The frame and the period of each partition that lies on a node."""
        return {name: budget for plan in self.schedules.values() for name, budget in plan.budgets.items()}

    @property
    def frames(self) -> dict[str, Fraction]:
        """The length of each node's major frame."""
        return {name: plan.length for name, plan in self.schedules.items()}

    @functools.cached_property
    def windows(self) -> dict[str, tuple[Window, ...]]:
        """The major frame of each node whose time and periods allow one."""
        return {name: plan.frame.windows for name, plan in self.schedules.items() if plan.frame}

    @property
    def assumptions(self) -> tuple[str, ...]:
        """What the verdict rests on, in words."""
        return tuple(assumptions(self.system))

    def saved(self) -> Allocation:
        """The content of an allocation file that fixes the whole design, in plain and exact numbers."""
        saved = {kind: self.allocation[kind] for kind in LEVELS if kind in self.allocation}
        if self.system.nodes:
            saved["budgets"] = {
                name: {"frame": _exact(q), "period": _exact(p)} for name, (q, p) in self.budgets.items()
            }
            saved["frames"] = {name: _exact(length) for name, length in self.frames.items()}
            saved["windows"] = {name: rows for name in self.schedules if (rows := self._saved_windows(name))}
        return saved

    def _saved_windows(self, node: str) -> list[Row]:
        frame = self.schedules[node].frame
        return [
            {
                "partition": window.partition,
                "start": _exact(window.start),
                "duration": _exact(window.duration),
            }
            | (
                {"period_start": window.period_start}
                if frame and frame.lanes[window.partition].marked
                else {}
            )
            for window in self.windows.get(node) or windows_in(self.allocation, node) or ()
        ]

    def task_rows(self) -> list[Row]:
        """`priority` is the one to configure: the largest runs first, and only the file's ties are ties."""
        return [dict(row) for row in self._task_rows]

    @functools.cached_property
    def _task_rows(self) -> list[Row]:
        if "tasks" not in self.levels:
            return []
        level, result = self.levels["tasks"]
        assert level.timing is not None
        priority = {}
        for held in result.members:
            ranks = {task: level.timing.tasks[task].rank for task in held}
            numbers = {
                rank: number for number, rank in enumerate(sorted(set(ranks.values()), reverse=True), 1)
            }
            priority |= {task: numbers[rank] for task, rank in ranks.items()}
        rows = []
        for index, task in enumerate(self.system.tasks):
            partition = self.allocation["tasks"].get(task.name)
            row = {"task": task.name, "partition": partition, **self._node_of(partition)}
            row |= {"priority": priority.get(index), "wcet": _number(task.wcet)}
            row |= {"period": _number(task.period)} if level.periodic else {}
            row["response_time" if level.periodic else "finish_time"] = _number(self.finish[task.name])
            row["deadline"] = _number(task.due)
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
        counted = [
            pair
            for pair in zip(level.resources, result.loads)
            if level.has_memory or pair[0].name != "memory"
        ]
        rows = []
        for index, name in enumerate(level.bins):
            row: Row = {"partition": name, **self._node_of(name)} if kind == "tasks" else {"node": name}
            for resource, loads in counted:
                label, unit = resource.name, resource.unit[index]
                row[f"{label}_used"] = plain(loads[index] * unit)
                row["frame" if label == "time" else label] = plain(resource.size[index] * unit)
            row["utilization"] = float(result.utilizations[index])
            rows.append(row | {kind: [level.items[member] for member in result.members[index]]})
        return rows

    def window_rows(self) -> list[Row]:
        return [
            {"node": node, **vars(window), "start": _exact(window.start), "duration": _exact(window.duration)}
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
            for kind in LEVELS
            for item, new in self.allocation.get(kind, {}).items()
            if (old := self.origin.get(kind, {}).get(item, new)) != new
        ]

    def document(self) -> dict[str, Any]:
        """What `check --json` prints."""
        violations = [violation.document() for violation in self.violations]
        document: Row = {"version": FORMAT_VERSION, "feasible": self.feasible, "violations": violations}
        for kind, (level, result) in self.levels.items():
            name, cost = reported(level.cost_name, float(result.cost))
            document[kind] = {
                "utilization": float(result.utilization),
                name: cost,
                "loads": self.load_rows(kind),
            }
        if self.system.tasks:
            document["tasks"]["timing"] = self.task_rows()
        document |= {"windows": self.window_rows(), "assumptions": list(self.assumptions)}
        if source := self.system.source:
            document["source"] = source._asdict()
        return document | ({"moves": self.moves} if self.origin else {})


def _exact(value: Fraction) -> int | float | str:
    """A decimal number; as text if no float prints it."""
    if value.denominator == 1 or Fraction(repr(float(value))) == value:
        return plain(value)
    with decimal.localcontext(prec=4 * MAX_DIGITS):
        return f"{decimal.Decimal(value.numerator) / value.denominator:f}"


def _number(value: Any) -> int | float | None:
    return None if value is None else plain(Fraction(value))
