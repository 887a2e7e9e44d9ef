"""Solve both levels when `replicas` ties them, so that any point of one front goes with any of the other.

The partitions that hold replicas of one task must lie on different nodes. So the node level is solved for
some task allocations, and the task front keeps to the allocations that every node allocation then suits.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from jaxopt_ima.solving.budget import BudgetExhausted
from jaxopt_ima.solving.exact import milp
from jaxopt_ima.solving.exact.dynamic_programme import MOST_WORK, exact_front, work
from jaxopt_ima.solving.exact.parts import only, pinned, units
from jaxopt_ima.solving.exact.proofs import Proof, listed
from jaxopt_ima.solving.level_solver import LevelSolver, Outcome, non_dominated
from jaxopt_ima.spec.checker import Evaluation, evaluate
from jaxopt_ima.spec.level import Group, Level

Pattern = frozenset[Group]  # groups of partitions that must be apart
_TRIES = 3  # placings of the replicas to try, before the joint MILP
_JUDGING_SECONDS = 5.0  # nominal ones, to prove that the tie cost the node front nothing
_WHOLE_MODEL = 2000  # tasks × partitions; past this the MILP places only the replicas
_NARROWED = "Replicas are held where every point of the other front keeps them on different nodes."
_NO_PARTNER = "This is the whole front of its level, but the replicas tie it to the other, which has none."


def solve_tied(solver: LevelSolver, task_level: Level, node_level: Level) -> tuple[Outcome, Outcome]:
    """The outcomes of both levels. Each is `complete` only if it equals its front without the tie."""
    groups = [
        group for rule, group in zip(task_level.separate_rules, task_level.separate) if rule == "replicas"
    ]
    tasks = solver.solve(task_level, share=0.5)
    free = failed = None

    def finished(nodes: Outcome, anchor: Evaluation) -> tuple[Outcome, Outcome]:
        compatible = _compatible_front(solver, tasks, nodes, groups, anchor)
        return compatible, _proved_if_untied(solver, nodes, node_level)

    for anchors in _reference_points(tasks, groups):
        tied = _holders_apart(node_level, groups, [one.allocation for one in anchors])
        nodes = solver.solve(tied, share=0.7)
        if nodes.front:
            return finished(nodes, anchors[0])
        failed, free = nodes, free or solver.solve(node_level, share=0.3)
        if not free.front:
            break
    free = free or solver.solve(node_level)
    if not failed or not free.front:
        return _unproved(tasks), _unproved(free)

    proof, anchor, witness = _joint_milp(solver, task_level, node_level, groups)
    if anchor:
        tied = _holders_apart(node_level, groups, [anchor.allocation])
        nodes = solver.solve(tied)
        front = non_dominated([*nodes.front, evaluate(tied, witness)])
        return finished(Outcome(tied, nodes.method, front, nodes.complete), anchor)
    return _unproved(tasks), dataclasses.replace(failed, proof=proof, note="")


def _unproved(outcome: Outcome) -> Outcome:
    return dataclasses.replace(outcome, complete=False, note=_NO_PARTNER) if outcome.complete else outcome


def _pattern(groups: Sequence[Group], allocation: Sequence[int]) -> Pattern:
    return frozenset(tuple(sorted(allocation[task] for task in group)) for group in groups)


def _holders_apart(level: Level, groups: Sequence[Group], allocations: Sequence[Sequence[int]]) -> Level:
    holders = sorted({group for allocation in allocations for group in _pattern(groups, allocation)})
    rules = level.separate_rules + ("replicas",) * len(holders)
    return dataclasses.replace(level, separate=(*level.separate, *holders), separate_rules=rules)


def _reference_points(tasks: Outcome, groups: Sequence[Group]) -> Iterator[list[Evaluation]]:
    """Task allocations to solve the node level for: all of a proved front, then one from its middle."""
    middle_first = sorted(enumerate(tasks.front), key=lambda point: abs(point[0] - len(tasks.front) // 2))
    distinct: dict[Pattern, Evaluation] = {}
    for _, point in middle_first:
        distinct.setdefault(_pattern(groups, point.allocation), point)
    if tasks.complete and len(distinct) > 1:
        yield list(distinct.values())
    yield from ([point] for point in list(distinct.values())[:_TRIES])


def _compatible_front(
    solver: LevelSolver, tasks: Outcome, nodes: Outcome, groups: Sequence[Group], anchor: Evaluation
) -> Outcome:
    """The task front that suits every point of `nodes`, as `anchor` does."""

    def suits(point: Evaluation) -> bool:
        holders = _pattern(groups, point.allocation)
        return all(
            len({node.allocation[p] for p in group}) == len(group)
            for node in nodes.front
            for group in holders
        )

    if all(map(suits, tasks.front)):
        return tasks
    places = {task: anchor.allocation[task] for group in groups for task in group}
    held = solver.solve(pinned(tasks.level, places))
    front = non_dominated(filter(suits, [*tasks.front, *held.front, anchor]))
    whole = tasks.complete and _same(front, tasks.front)
    return dataclasses.replace(tasks, front=front, complete=whole, note="" if whole else _NARROWED)


def _proved_if_untied(solver: LevelSolver, nodes: Outcome, level: Level) -> Outcome:
    """No other placing of the replicas could do better if no allocation without them does."""
    if nodes.complete and work(level) <= MOST_WORK:
        budget = solver.stop.restarted(solver.time_limit / 2).part(work=_JUDGING_SECONDS)
        conflicts = (evaluate(level, allocation) for allocation in exact_front(level, budget))
        with contextlib.suppress(BudgetExhausted):
            if all(_same(non_dominated([*nodes.front, rival]), nodes.front) for rival in conflicts):
                return nodes
    note = "This front is for the replicas' partitions in the task front; others might allow a better one."
    return dataclasses.replace(nodes, complete=False, note=note)


def _same(front: Sequence[Evaluation], other: Sequence[Evaluation]) -> bool:
    return [(one.utilization, one.cost) for one in front] == [(one.utilization, one.cost) for one in other]


def _joint_milp(
    solver: LevelSolver, tasks: Level, nodes: Level, groups: Sequence[Group]
) -> tuple[Proof | None, Evaluation | None, Sequence[int]]:
    """Both levels in one MILP: a proof that there is no design, or an allocation of each, or neither."""
    largest = max(groups, key=len)
    if len(largest) > len(nodes.bins):
        names = listed([tasks.items[task] for task in largest])
        reason = f"the replicas {names} need {len(largest)} nodes, and there are {len(nodes.bins)}"
        return Proof(reason, ()), None, ()
    replicas = {task for group in groups for task in group}
    whole = len(tasks.items) * len(tasks.bins) <= _WHOLE_MODEL
    kept = sorted(task for unit in units(tasks) if whole or replicas.intersection(unit) for task in unit)
    renumbered = [tuple(map(kept.index, group)) for group in groups]
    answer = milp.decide(solver.explanation_budget(), only(tasks, kept), nodes, replicas=renumbered)
    if answer.impossible:
        names = listed(["/".join(tasks.items[task] for task in group) for group in groups])
        reason = f"a search of both levels shows that the replicas {names} can't end on different nodes"
        return Proof(reason, ()), None, ()
    if not answer.allocations:
        return None, None, ()
    places, witness = answer.allocations
    if whole:
        return None, evaluate(tasks, places), witness
    front = solver.solve(pinned(tasks, dict(zip(kept, places))), 0.5).front
    return None, front[0] if front else None, witness
