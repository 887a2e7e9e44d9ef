"""One allocation of both levels, by name: checked exactly, with its windows and its tables."""

import collections
import dataclasses
import decimal
import functools
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from jaxopt_ima.spec.assumptions import assumptions
from jaxopt_ima.spec.chains import late_chains, sampling_wait, transit
from jaxopt_ima.spec.checker import LEAST_HEADROOM, Evaluation, Violation, evaluate, plain
from jaxopt_ima.spec.given import NodePlan
from jaxopt_ima.spec.hosting import assumed_supplies
from jaxopt_ima.spec.level import LEVELS, Level, partition_level, reported, task_level
from jaxopt_ima.spec.planning import Planner
from jaxopt_ima.spec.schedule import Schedule, number, schedule, windows_in
from jaxopt_ima.spec.spreading import spread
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
        loads, chains: By node, the share of its time that is taken; by chain, its latency.
        moves, changes: What differs from the earlier allocation `origin`.
        assumptions: What the verdict rests on, in words.
    """

    system: System = dataclasses.field(repr=False)
    allocation: Allocation
    origin: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict, repr=False)
    max_moves: int | None = None
    spreads: bool = False

    def spread(self) -> "Design":
        """The design in which derived budgets take each node's spare time, to maximise the headroom."""
        return dataclasses.replace(self, spreads=True)

    @functools.cached_property
    def _planned(self) -> tuple[System, dict[str, NodePlan]]:
        if not (self.system.derived or (self.system.nodes and self.origin.get("windows"))):
            return self.system, {}
        planner = Planner(self.system, self.allocation, self.origin)
        plans = spread(planner) if self.spreads else planner.plans
        return planner.sized(plans), plans

    @property
    def sized(self) -> System:
        """The system, with all that it leaves to be derived filled in."""
        return self._planned[0]

    @functools.cached_property
    def schedules(self) -> dict[str, Schedule]:
        """By node: the windows that the allocation gives, or else those that are built."""
        held: dict[str | None, list[Partition]] = collections.defaultdict(list)
        for row in self.sized.partitions:
            held[self.allocation.get("partitions", {}).get(row.name)].append(row)
        planned = {name: plan.frame for name, plan in self._planned[1].items()}
        return {
            node.name: schedule(node, held[node.name], self.allocation, planned.get(node.name))
            for node in self.sized.nodes
        }

    @functools.cached_property
    def supplies(self) -> dict[str, Supply]:
        """By partition. One that lies on no node is taken to get a whole window."""
        real = {name: plan.supply(name) for plan in self.schedules.values() for name in plan.budgets}
        names = [row.name for row in self.system.partitions]
        assumed = dict(zip(names, assumed_supplies(self.sized))) if len(real) < len(names) else {}
        return {name: real.get(name) or assumed[name] for name in names}

    @functools.cached_property
    def levels(self) -> dict[str, tuple[Level, Evaluation]]:
        """Each level that the system has, with what follows from its allocation on the real windows."""
        system, places = self.sized, self.allocation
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
        found += late_chains(self.system, self.chains)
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

    @functools.cached_property
    def chains(self) -> dict[str, Fraction | None]:
        """Each chain's longest latency from end to end. None where that has no bound."""
        tasks, holders = {task.name: task for task in self.system.tasks}, self.allocation.get("tasks", {})
        latencies: dict[str, Fraction | None] = {}
        for chain, delay in zip(self.system.chains, transit(self.system, self.allocation).values()):
            ends = [end for name in chain.tasks if (end := self.finish[name]) is not None]
            waits = (
                sampling_wait(tasks[name], self.supplies.get(holders.get(name, ""))) for name in chain.tasks
            )
            latencies[chain.name] = delay + sum(ends) + sum(waits) if len(ends) == len(chain.tasks) else None
        return latencies

    @functools.cached_property
    def loads(self) -> dict[str, Fraction]:
        """The share of each node's time that its partitions' budgets take."""
        shares = {name: [q / p for q, p in plan.budgets.values()] for name, plan in self.schedules.items()}
        return {name: sum(own, Fraction(0)) for name, own in shares.items()}

    @property
    def budgets(self) -> dict[str, Reservation]:
        """The frame and the period of each partition that lies on a node."""
        return {name: budget for plan in self.schedules.values() for name, budget in plan.budgets.items()}

    @property
    def frames(self) -> dict[str, Fraction]:
        """The length of each node's major frame. One with nothing to run has none, unless it states it."""
        plans = zip(self.system.nodes, self.schedules.values())
        return {
            node.name: plan.length
            for node, plan in plans
            if node.frame or self.loads[node.name] or self.windows.get(node.name)
        }

    @functools.cached_property
    def windows(self) -> dict[str, tuple[Window, ...]]:
        """The major frame of each node whose time and periods allow one."""
        return {name: plan.frame.windows for name, plan in self.schedules.items() if plan.frame}

    @property
    def assumptions(self) -> tuple[str, ...]:
        """What the verdict rests on, in words."""
        return tuple(dict.fromkeys(assumptions(self.system)))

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
        priority: dict[int, int] = {}
        for held in result.members:
            ranks = {task: level.timing.tasks[task].rank for task in held}
            numbers = {rank: place for place, rank in enumerate(sorted(set(ranks.values()), reverse=True), 1)}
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
                if label == "time" and kind == "tasks" and self.sized is not self.system:
                    row["period"] = _number(self.sized.partitions[index].period)
            row["utilization"] = float(result.utilizations[index])
            rows.append(row | {kind: [level.items[member] for member in result.members[index]]})
        return rows

    def chain_rows(self) -> list[Row]:
        """Each chain's latency and slack."""
        rows = []
        for chain, latency in zip(self.system.chains, self.chains.values()):
            row = {"chain": chain.name, "latency": _number(latency), "deadline": _number(chain.deadline)}
            slack = None if latency is None else plain(Fraction(chain.deadline) - latency)
            rows.append(row | {"slack": slack, "tasks": list(chain.tasks)})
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

    @property
    def changes(self) -> list[Row]:
        """The major frames, budgets and windows that `origin` states and that are now otherwise."""
        if not (old := self.origin).keys() - LEVELS.keys() or not self.system.nodes:
            return []
        then, now = _times(old), _times(self.saved())
        pairs = ((key, value, now.get(key, "none")) for key, value in then.items())
        return [
            {"name": key[0], "what": key[1], "from": was, "to": new} for key, was, new in pairs if was != new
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
        if self.system.nodes:
            document |= {key: value for key, value in self.saved().items() if key in ("budgets", "frames")}
        if self.system.chains:
            document["chains"] = self.chain_rows()
        if source := self.system.source:
            document["source"] = source._asdict()
        return document | ({"moves": self.moves, "changes": self.changes} if self.origin else {})


def _times(allocation: Mapping[str, Any]) -> dict[tuple[str, str], Any]:
    """What an allocation file says of times, by node or partition and by kind."""
    times: dict[tuple[str, str], Any] = {
        (node, "frame"): _exact(number(length)) for node, length in allocation.get("frames", {}).items()
    }
    for name, budget in allocation.get("budgets", {}).items():
        times |= {(name, field): _exact(number(value)) for field, value in budget.items()}
    for node in allocation.get("windows", {}):
        for window in windows_in(allocation, node) or ():
            span = f"{_exact(window.start)} to {_exact(window.start + window.duration)} on {node}"
            times.setdefault((window.partition, "windows"), []).append(span)
    return times


def _exact(value: Fraction) -> int | float | str:
    """A decimal number; as text if no float prints it."""
    if value.denominator == 1 or Fraction(repr(float(value))) == value:
        return plain(value)
    with decimal.localcontext(prec=4 * MAX_DIGITS):
        return f"{decimal.Decimal(value.numerator) / value.denominator:f}"


def _number(value: Any) -> int | float | None:
    return None if value is None else plain(Fraction(value))
