"""What ties a system's two levels together, and each level as a choice on the other leaves it.

The nodes decide each partition's windows, and so which tasks are in time there. The tasks decide which
partitions hold replicas, and so which may share a node. `max_moves` counts the moves of both.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxopt_ima.solving.exact.parts import Places, confined, moves, open_bins
from jaxopt_ima.spec.checker import Evaluation, evaluate
from jaxopt_ima.spec.hosting import assumed_supplies, ideal_supplies, supplies_on
from jaxopt_ima.spec.level import Group, Level, partition_level, task_level
from jaxopt_ima.spec.supply import Supply
from jaxopt_ima.spec.system import System
from jaxopt_ima.spec.windows import MAX_WINDOWS

Origin = Mapping[str, Mapping[str, Any]]
Supplies = tuple[Supply, ...]
_MOST_ANALYSES = 100_000  # of one task on one kind of node, to learn which nodes suit a partition: seconds


def limited(level: Level, origin: Origin | None, max_moves: int | None) -> Level:
    """`level` with its part of an earlier allocation, of which at most `max_moves` items may move."""
    if not origin or not origin.get(level.kind):
        return level
    return dataclasses.replace(level, origin=level.indexed(origin[level.kind]), max_moves=max_moves)


class Coupling:
    """Both levels of a system that has tasks and nodes.

    Attributes:
        nodes: The node level, with only the rules that hold whatever the tasks do.
        tasks: The task level on one whole window a period, each partition on the node that suits it best.
        relaxed_tasks: The task level on windows that none beat. What it rules out, `check` rejects.
        fixed_supply: Whether `tasks` is the task level of every node allocation.
    """

    def __init__(self, system: System, origin: Origin | None = None, max_moves: int | None = None) -> None:
        self.system, self.origin, self.max_moves = system, origin, max_moves
        self.nodes = limited(partition_level(system), origin, max_moves)
        self.tasks_on = functools.lru_cache(16)(self._tasks_on)
        self.supplies = functools.cache(self._supplies)
        self._evaluations: dict[tuple[Supplies, Places], Evaluation] = {}

        # Tasks that run once, all as the window opens, end within that window: no period matters to them.
        run_once = all(
            task.at_window and not (task.period or task.jitter or task.blocking or task.offset)
            for task in system.tasks
        )
        hosts = [open_bins(self.nodes, [index]) for index in range(len(system.partitions))]
        periods: list[set] = [set() for _ in system.nodes]
        self._kinds: list[dict[tuple, list[int]]] = []  # for each partition, the nodes that serve it alike
        nominal = assumed_supplies(system)
        for partition, (row, own) in enumerate(zip(system.partitions, hosts)):
            kinds: dict[tuple, list[int]] = {}
            self._kinds.append(kinds)
            for index in own:
                node = system.nodes[index]
                periods[index].add(period := row.period or node.frame)
                kinds.setdefault((run_once or period, node.tick, node.switch), []).append(index)
            if len(kinds) == 1:
                longest = max(own, key=lambda index: system.nodes[index].frame or 0)
                nominal[partition] = (supplies_on(system, longest, [partition]) or nominal)[partition]
        self._nominal = tuple(nominal)
        self.tasks = self.tasks_on(self._nominal)
        self._one_kind = [len(kinds) < 2 for kinds in self._kinds]
        whole = [all(len(periods[index]) == 1 for index in own) for own in hosts]
        repeats = max((node.frame / min(own) for node, own in zip(system.nodes, periods) if own), default=0)
        self.fixed_supply = all(self._one_kind) and all(whole) and repeats * len(hosts) <= MAX_WINDOWS
        unbeaten = [one and (unsplit or run_once) for one, unsplit in zip(self._one_kind, whole)]
        self.relaxed_tasks = self.tasks
        if not all(unbeaten):
            both = zip(unbeaten, self._nominal, ideal_supplies(system))
            self.relaxed_tasks = self.tasks_on(tuple(own if best else ideal for best, own, ideal in both))

        rules = zip(self.tasks.separate_rules, self.tasks.separate)
        self.replicas = [group for rule, group in rules if rule == "replicas"]
        self.shares_moves = bool(max_moves and self.tasks.origin and self.nodes.origin)

    @property
    def independent(self) -> bool:
        """Whether any allocation of one level goes with any of the other."""
        return self.fixed_supply and not self.replicas and not self.shares_moves

    def judge(self, tasks: Places, nodes: Places) -> Evaluation | None:
        """The `tasks` on the windows of a feasible node allocation; None unless the two pass `check`."""
        if any(len({nodes[tasks[task]] for task in group}) < len(group) for group in self.replicas):
            return None
        if self.shares_moves and moves(self.tasks, tasks) + moves(self.nodes, nodes) > (self.max_moves or 0):
            return None
        supplies = self.supplies(nodes)
        return found if supplies and (found := self._evaluate(supplies, tasks)).feasible else None

    def remember(self, evaluations: Sequence[Evaluation]) -> None:
        """Feasible evaluations on `tasks`, so that `judge` needn't repeat them."""
        self._evaluations |= {(self._nominal, found.allocation): found for found in evaluations}

    def nodes_for(self, allocations: Sequence[Places]) -> Level:
        """The node level on which these task allocations keep their replicas apart, and are in time in
        whole windows."""
        holders = sorted({group for places in allocations for group in self.holders(places)})
        level = _separating(self.nodes, "replicas", holders)
        most = max(map(len, self._kinds))
        if most < 2 or most * len(allocations) * len(self.tasks.items) > _MOST_ANALYSES:
            return level
        suited: dict[int, set[int]] = {index: set() for index in range(len(level.items))}
        for kinds in itertools.zip_longest(*(own.values() for own in self._kinds), fillvalue=()):
            alone = [hosts and supplies_on(self.system, hosts[0], (p,)) for p, hosts in enumerate(kinds)]
            supplies = tuple(own[p] if own else self._nominal[p] for p, own in enumerate(alone))
            late = {p for places in allocations for p in self._failing(supplies, places)}
            for partition in suited.keys() - late:
                suited[partition].update(kinds[partition])
        return confined(level, suited)

    def unsplit(self, level: Level, tasks: Places, nodes: Places) -> Level:
        """The node `level` with a cut: each partition that fails in this design avoids the partitions of
        other periods that lie beside it there, since those split its window."""
        periods = [
            row.period or self.system.nodes[node].frame for row, node in zip(self.system.partitions, nodes)
        ]
        supplies = self.supplies(nodes)
        cuts = [
            (late, other)
            for late in (self._failing(supplies, tasks) if supplies else ())
            for other, node in enumerate(nodes)
            if node == nodes[late] and periods[other] != periods[late]
        ]
        return _separating(level, "separate", cuts)

    def tasks_for(self, nodes: Places, replica_nodes: Mapping[int, int]) -> Level | None:
        """The task level on the windows of a node allocation, with each replica on a given node."""
        if (supplies := self.supplies(nodes)) is None:
            return None
        bins = {task: {p for p, on in enumerate(nodes) if on == node} for task, node in replica_nodes.items()}
        level = confined(self.tasks_on(supplies), bins)
        if not self.shares_moves:
            return level
        return dataclasses.replace(level, max_moves=(self.max_moves or 0) - moves(self.nodes, nodes))

    def replica_placings(self, nodes: Places) -> Iterator[dict[int, int] | None]:
        """Every way to give the replicas nodes; None for those that put two of a group on one."""
        tasks = sorted({task for group in self.replicas for task in group})
        for choice in itertools.product(*(self._hosts(task, nodes) for task in tasks)):
            placing = dict(zip(tasks, choice))
            apart = all(len({placing[task] for task in group}) == len(group) for group in self.replicas)
            yield placing if apart else None

    def replica_placing(self, nodes: Places, like: Places | None) -> dict[int, int]:
        """One such way, by greedy colouring, that leaves replicas where the tasks `like` have them."""
        placing: dict[int, int] = {}
        for group in self.replicas:
            for task in (task for task in group if task not in placing):
                taken = {placing.get(other) for other in group}
                options = [*([nodes[like[task]]] if like else ()), *self._hosts(task, nodes), 0]
                placing[task] = next((node for node in options if node not in taken), 0)
        return placing

    def holders(self, tasks: Places) -> frozenset[Group]:
        """The groups of partitions that must be apart, since they hold replicas."""
        return frozenset(tuple(sorted(tasks[task] for task in group)) for group in self.replicas)

    def _hosts(self, task: int, nodes: Places) -> list[int]:
        return sorted({nodes[partition] for partition in open_bins(self.tasks, [task])})

    def _tasks_on(self, supplies: Supplies) -> Level:
        return limited(task_level(self.system, supplies), self.origin, self.max_moves)

    def _supplies(self, nodes: Places) -> Supplies | None:
        if self.fixed_supply:
            return self._nominal
        found = list(self._nominal)
        for node in set(nodes):
            members = tuple(partition for partition, on in enumerate(nodes) if on == node)
            if (table := supplies_on(self.system, node, members)) is None:
                return None
            for partition, supply in table.items():
                if not (self._one_kind[partition] and supply.is_whole):
                    found[partition] = supply
        return tuple(found)

    def _evaluate(self, supplies: Supplies, tasks: Places) -> Evaluation:
        if (supplies, tasks) not in self._evaluations:
            self._evaluations[supplies, tasks] = evaluate(self.tasks_on(supplies), tasks)
        return self._evaluations[supplies, tasks]

    def _failing(self, supplies: Supplies, tasks: Places) -> list[int]:
        names = {violation.bin for violation in self._evaluate(supplies, tasks).violations}
        return [index for index, name in enumerate(self.tasks.bins) if name in names]


def _separating(level: Level, rule: str, groups: Sequence[Group]) -> Level:
    rules = level.separate_rules + (rule,) * len(groups)
    return dataclasses.replace(level, separate=(*level.separate, *groups), separate_rules=rules)
