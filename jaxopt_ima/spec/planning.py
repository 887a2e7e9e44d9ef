"""The budgets, periods and major frames that a system leaves out, for one allocation of both levels."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

from jaxopt_ima.spec.budgets import Workload
from jaxopt_ima.spec.chains import sampling_wait, transit
from jaxopt_ima.spec.given import Budgets, NodePlan, read_off, stated_time, table_in, times_in
from jaxopt_ima.spec.hosting import built_frame
from jaxopt_ima.spec.level import task_times, task_timings
from jaxopt_ima.spec.placement import Placed
from jaxopt_ima.spec.response import response_times
from jaxopt_ima.spec.schedule import windows_in
from jaxopt_ima.spec.sizing import Request, size_node
from jaxopt_ima.spec.supply import Supply, common_unit, whole_units
from jaxopt_ima.spec.system import Node, Partition, System
from jaxopt_ima.spec.windows import Reservation, Window, build_frame, in_ticks

TICKS_IN_A_DEADLINE = 1000  # at least, where no tick is stated: rounding a budget then costs 0.1% at most
FINE_TICKS = 500  # in the shortest deadline; with more, a free switch would drive the periods towards 0
PERIODS_IN_A_DEADLINE = 4  # at most, in that case
CHAIN_ROUNDS = 3  # that tighten only late chains; one more then holds all chains to their deadlines


def clock(system: System, node: Node) -> tuple[Fraction, Fraction]:
    """The tick of derived budgets on `node`, stated or assumed, and the shortest period that is derived."""
    times = [task.due for task in system.tasks] or [row.frame or Decimal(1) for row in system.partitions]
    urgent = Fraction(min(times))
    tick = Fraction(node.tick or Fraction(10) ** math.floor(math.log10(urgent / TICKS_IN_A_DEADLINE)))
    free = not node.switch and urgent > FINE_TICKS * tick
    return tick, in_ticks(urgent / PERIODS_IN_A_DEADLINE, tick) if free else tick


@dataclasses.dataclass
class Planner:
    """Sizes each node for the least load with which its tasks, and the chains, keep their deadlines.

    What the `allocation` states stands. What the earlier allocation `origin` states stands while it serves.
    """

    system: System
    allocation: Mapping[str, Any]
    origin: Mapping[str, Any]

    def __post_init__(self) -> None:
        system, hosts = self.system, self.allocation.get("partitions", {})
        self.nodes = {node.name: node for node in system.nodes}
        self.rows: dict[str, list[Partition]] = {name: [] for name in self.nodes}
        for row in system.partitions:
            self.rows.get(hosts.get(row.name), []).append(row)
        kinds = {(node.tick, node.switch): node for node in system.nodes}
        clocks = {kind: clock(system, node) for kind, node in kinds.items()}
        self.clocks = {node.name: clocks[node.tick, node.switch] for node in system.nodes}
        times = [
            *itertools.chain(
                *map(task_times, system.tasks),
                *clocks.values(),
                times_in(self.allocation),
                times_in(self.origin),
            )
        ]
        times += [time or 0 for row in system.partitions for time in (row.frame, row.period)]
        self.unit = common_unit(
            times + [time or 0 for node in system.nodes for time in (node.frame, node.switch)]
        )
        self.timings = dict(zip((task.name for task in system.tasks), task_timings(system, self.unit)))
        self.tasks = {task.name: task for task in system.tasks}
        self.held: dict[str, list[str]] = {row.name: [] for row in system.partitions}
        for name in sorted(self.timings, key=lambda name: self.timings[name].rank):
            self.held.get(self.allocation.get("tasks", {}).get(name), []).append(name)
        self.periodic = any(task.period for task in system.tasks)
        self.transit = transit(system, self.allocation)
        self.limits: dict[str, int] = {}  # on tasks' responses, for the chains' sake

    @functools.cached_property
    def plans(self) -> dict[str, NodePlan]:
        """By node."""
        plans = {name: self._plan(node) for name, node in self.nodes.items()}
        for round_ in range(CHAIN_ROUNDS + 1 if self.system.chains else 0):
            before = dict(self.limits)
            if not (changed := self._tighten(plans, everywhere=round_ == CHAIN_ROUNDS)):
                break
            plans |= {name: self._plan(self.nodes[name]) for name in changed}
            if before == self.limits:
                break
        for name in sorted(
            plans, key=lambda name: -plans[name].load
        ):  # the fullest gets a chain's slack first
            plans[name] = self._trimmed(name, plans)
        return plans

    def sized(self, plans: Mapping[str, NodePlan]) -> System:
        """The system that states what `plans` derive. It holds Fractions, and is not validated."""
        budgets = {name: budget for plan in plans.values() for name, budget in plan.budgets.items()}
        partitions, passed_up = [], self.system.passed_up
        for row in self.system.partitions:
            given = self.allocation.get("budgets", {}).get(row.name, {}).get("frame")
            # On no node it is judged as if it had a processor of its own.
            frame, period = budgets.get(row.name) or (
                row.period or self.unit,
                row.period or (None if row.frame else self.unit),
            )
            sums = {
                name: sum(Fraction(self.tasks[task].amount(name)) for task in self.held[row.name])
                / Fraction(row.cap)
                for name in passed_up
            }
            update = {
                "frame": stated_time(row.frame, given) or frame,
                "period": period,
                "memory": sums.pop("memory", row.memory),
            }
            partitions.append(
                row.model_copy(update=update | {"resources": {**(row.resources or {}), **sums}})
            )
        nodes = (node.model_copy(update={"frame": plans[name].length}) for name, node in self.nodes.items())
        tables = {"partitions": tuple(partitions), "nodes": tuple(nodes)}
        # Where frames are derived, a node's utilization is its load, unless the file weighs it otherwise.
        unweighted = self.system.derived and "partitions" not in self.system.weights.model_fields_set
        weights = self.system.weights.model_copy(update={"partitions": 1} if unweighted else {})
        return self.system.model_copy(update={**tables, "weights": weights})

    def derived(self, row: Partition) -> bool:
        """Whether its budget is ours to choose."""
        node = self.allocation.get("partitions", {}).get(row.name)
        given = self.allocation.get("budgets", {}).get(row.name, {})
        return row.frame is None and "frame" not in given and node not in self.allocation.get("windows", {})

    def workload(self, node: Node, row: Partition, limited: bool = True) -> Workload:
        """The partition's tasks in `unit`; `limited`, with the deadlines that the chains need."""
        timings = (
            (self.timings[name], self.limits.get(name) if limited else None) for name in self.held[row.name]
        )
        tasks = tuple(task if limit is None else task._replace(deadline=limit) for task, limit in timings)
        tick, switch = whole_units((self.clocks[node.name][0], node.switch), self.unit)
        return Workload(tasks, Fraction(row.cap), tick, switch, self.periodic)

    def replanned(self, node: Node, plan: NodePlan, budgets: Budgets) -> NodePlan:
        """`plan` with other budgets, and the windows that are built for them."""
        used, switch = (
            {name: budget for name, budget in budgets.items() if budget.frame},
            Fraction(node.switch),
        )
        if plan.kept:
            return plan._replace(budgets=budgets, frame=build_frame(plan.length, switch, used, plan.kept))
        return plan._replace(budgets=budgets, frame=built_frame(plan.length, switch, tuple(used.items())))

    def supply(self, node: Node, plan: NodePlan, name: str) -> Supply:
        """In integers of `unit`."""
        real = plan.frame and plan.frame.supplies.get(name)
        return (real or Supply.whole(*plan.budgets[name], Fraction(node.switch))).rescaled(self.unit)

    def holds(self, node: Node, plan: NodePlan, limited: bool = True) -> bool:
        """Whether the node's partitions fit, and their tasks keep their deadlines."""
        rows = self.rows[node.name]
        served = (self.workload(node, row, limited).holds(self.supply(node, plan, row.name)) for row in rows)
        return plan.frame is not None and plan.frame.load <= node.cap and all(served)

    def slacks(self, plans: Mapping[str, NodePlan]) -> list[Fraction | None]:
        """Of each chain; None where a response has no bound."""
        spans = self._spans(plans)
        totals = ([spans.get(name) for name in chain.tasks] for chain in self.system.chains)
        return [
            Fraction(chain.deadline) - self.transit[chain.name] - sum(sum(span) for span in own if span)
            if all(own)
            else None
            for chain, own in zip(self.system.chains, totals)
        ]

    def _spans(self, plans: Mapping[str, NodePlan]) -> dict[str, tuple[Fraction, Fraction]]:
        """The sampling wait and the response time of each task of a chain that has one."""
        spans = {}
        for node, row in self._chained:
            supply, names = self.supply(node, plans[node.name], row.name), self.held[row.name]
            for name, end in zip(names, response_times([self.timings[name] for name in names], supply)):
                if end is not None:
                    spans[name] = sampling_wait(self.tasks[name], supply), end * self.unit
        return spans

    @functools.cached_property
    def _chained(self) -> list[tuple[Node, Partition]]:
        names = {name for chain in self.system.chains for name in chain.tasks}
        pairs = ((self.nodes[node], row) for node, rows in self.rows.items() for row in rows)
        return [(node, row) for node, row in pairs if not names.isdisjoint(self.held[row.name])]

    def _tighten(self, plans: Mapping[str, NodePlan], everywhere: bool) -> set[str]:
        """Limit the responses along each late chain, or `everywhere`; returns the nodes that must follow.

        Each response gives up the same share of what it exceeds that on a processor of the partition's own.
        """
        slacks = self.slacks(plans)
        if not any(slack is not None and slack < 0 for slack in slacks):
            return set()
        spans, floors, hosts = self._spans(plans), dict[str, Fraction](), dict[str, str]()
        for node, row in self._chained:
            if self.derived(row) or plans[node.name].kept:
                names, alone = self.held[row.name], Supply.whole(self.unit, self.unit)
                ends = response_times([self.timings[name] for name in names], alone)
                floors |= {
                    name: end * self.unit + Fraction(node.switch) for name, end in zip(names, ends) if end
                }
                hosts |= dict.fromkeys(names, node.name)
        changed = set()
        for chain, slack in zip(self.system.chains, slacks):
            if slack is None or (slack >= 0 and not everywhere):
                continue
            excess = [
                (name, max(spans[name][1] - floors[name], Fraction(0)))
                for name in chain.tasks
                if name in floors
            ]
            if (total := sum(own for _, own in excess)) + slack < 0 or not total:
                continue  # no budget would mend it
            for name, own in excess:
                limit = (spans[name][1] + slack * own / total) // self.unit
                if limit < self.limits.get(name, self.timings[name].deadline):
                    self.limits[name] = limit
                    changed.add(hosts[name])
        return changed

    def _plan(self, node: Node) -> NodePlan:
        length = stated_time(node.frame, self.allocation.get("frames", {}).get(node.name))
        stated = {}
        for row in self.rows[node.name]:
            given = self.allocation.get("budgets", {}).get(row.name, {})
            frame = stated_time(row.frame, given.get("frame"))
            stated[row.name] = (
                frame and in_ticks(frame, node.tick),
                stated_time(row.period, given.get("period")),
            )
        if (windows := windows_in(self.allocation, node.name)) is not None and (windows or length):
            return read_off(node, self.rows[node.name], length, stated, self.allocation)
        old_length, old_budgets, old_windows = self._certified(node, length, stated)
        # As little as can be of a certified design is given up: first its windows, then its budgets.
        for kept in ([old_windows, ()] if old_windows else [()]) if old_budgets else ():
            if self.holds(node, plan := self._sized(node, old_length, stated | old_budgets, kept)):
                return plan
        return self._sized(node, length, stated)

    def _sized(
        self, node: Node, length: Fraction | None, stated: Mapping[str, Any], kept: tuple[Window, ...] = ()
    ) -> NodePlan:
        tick, shortest = self.clocks[node.name]
        whole, requests = whole_units((length or 0, shortest), self.unit), {}
        for row in self.rows[node.name]:
            frame, period = stated[row.name]
            if frame or (frame is None and self.held[row.name]):
                own = (
                    whole_units((w.start, w.start + w.duration), self.unit)
                    for w in kept
                    if w.partition == row.name
                )
                spans = tuple((start, end) for start, end in own)
                times = whole_units((frame or 0, period or 0), self.unit)
                requests[row.name] = Request(
                    self.workload(node, row), times[0], times[1], Placed(whole[0], spans) if spans else None
                )
        total, needs = (
            size_node(tuple(requests.values()), *whole, Fraction(node.cap)) if requests else (0, ())
        )
        length = total * self.unit or length or tick
        found = {name: Reservation(q * self.unit, p * self.unit) for name, (q, p) in zip(requests, needs)}
        budgets = {
            name: found.get(name, Reservation(Fraction(0), stated[name][1] or length)) for name in stated
        }
        return self.replanned(node, NodePlan(length, budgets, None, kept), budgets)

    def _certified(
        self, node: Node, length: Fraction | None, stated: Mapping[str, Any]
    ) -> tuple[Fraction | None, Budgets, tuple[Window, ...]]:
        """The major frame in `origin`, and the budgets and windows of the partitions that it still serves."""
        origin, budgets = self.origin, {}
        old = stated_time(None, origin.get("frames", {}).get(node.name)) or length
        if not old or old != (length or old) or old % Fraction(node.tick or old):
            return length, {}, ()
        for name, (frame, period) in stated.items():
            given = origin.get("budgets", {}).get(name, {})
            then = (
                stated_time(None, given.get("frame")) or frame,
                stated_time(None, given.get("period")) or period or old,
            )
            agrees = (
                then[0] and frame in (None, then[0]) and then[1] == (period or (old if frame else then[1]))
            )
            if agrees and origin.get("partitions", {}).get(name) == node.name and not old % then[1]:
                budgets[name] = Reservation(in_ticks(then[0], node.tick), then[1])
        rows = [row for row in origin.get("windows", {}).get(node.name, ()) if row["partition"] in budgets]
        own = {"windows": {node.name: rows}} if rows else {}
        plan = NodePlan(
            old, budgets, table_in(node, self.rows[node.name], old, budgets, own) if budgets else None
        )
        for row in (row for row in self.rows[node.name] if row.name in budgets):
            supply, workload = self.supply(node, plan, row.name), self.workload(node, row)
            enough = supply.budget * self.unit >= budgets[row.name].frame
            if not (enough and workload.suits(supply.period) and workload.holds(supply)):
                del budgets[row.name]
        windows = (windows_in(own, node.name) or ()) if plan.frame else ()
        return old, budgets, tuple(window for window in windows if window.partition in budgets)

    def _trimmed(self, name: str, plans: Mapping[str, NodePlan]) -> NodePlan:
        """Lower the budgets that split windows, or a chain's slack, have left above the least."""
        node, plan = self.nodes[name], plans[name]
        tick, kept = self.clocks[name][0], {window.partition for window in plan.kept}
        rows = [
            row
            for row in self.rows[name]
            if self.derived(row) and row.name not in kept and self.held[row.name]
        ]
        rows = [
            row
            for row in rows
            if self.origin.get("budgets", {}).get(row.name) is None or not self._as_before(row.name, plan)
            if not self.limits.keys().isdisjoint(self.held[row.name])
            or not self.supply(node, plan, row.name).is_whole
        ]
        accepts = self.acceptor(name, plans) if rows else None
        for row in rows:
            step = max(plan.budgets[row.name].frame // (4 * tick), 1)
            while accepts and step:
                frame, period = plan.budgets[row.name]
                budgets = plan.budgets | {
                    row.name: Reservation(max(frame - step * tick, Fraction(0)), period)
                }
                lower = self.replanned(node, plan, budgets)
                alone = self.workload(node, row, False).holds(self.supply(node, lower, row.name))
                plan, step = (lower, step) if alone and accepts(lower) else (plan, step // 2)
        return plan

    def _as_before(self, name: str, plan: NodePlan) -> bool:
        given = self.origin["budgets"][name]
        return plan.budgets[name] == (
            stated_time(None, given.get("frame")),
            stated_time(None, given.get("period")),
        )

    def acceptor(self, name: str, plans: Mapping[str, NodePlan]) -> Callable[[NodePlan], bool]:
        """A test of other plans for one node: its deadlines hold, and no chain is made late, or later."""
        before = self.slacks(plans)

        def accepts(plan: NodePlan) -> bool:
            if not self.holds(self.nodes[name], plan, limited=False):
                return False
            pairs = zip(before, self.slacks({**plans, name: plan}))
            return all(
                old is None or (new is not None and new >= min(old, Fraction(0))) for old, new in pairs
            )

        return accepts
