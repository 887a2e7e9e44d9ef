"""Solve a system's levels, which `replicas` and a common limit on moves may tie together."""

import dataclasses
from collections.abc import Sequence

from jaxopt_ima.solving.level_solver import LevelSolver, Outcome
from jaxopt_ima.solving.replicas import solve_tied
from jaxopt_ima.spec.level import Level


def solve_levels(solver: LevelSolver, levels: Sequence[Level]) -> Sequence[Outcome]:
    """`max_moves` counts tasks and partitions together. A partition takes all its tasks with it, so as few of
    them move as can be, and the tasks get the rest."""
    if len(levels) == 1:
        return [solver.solve(levels[0])]
    tasks, nodes = levels
    tied, total = "replicas" in tasks.separate_rules, nodes.max_moves
    if not total or tasks.max_moves is None:
        return solve_tied(solver, tasks, nodes) if tied else [solver.solve(tasks), solver.solve(nodes)]

    counts = sorted({*range(min(total, 4)), *(total >> shift for shift in range(total.bit_length()))})
    impossible, first = -1, None  # the most moves of partitions that are proved too few
    for count in counts:
        few_tasks = dataclasses.replace(tasks, max_moves=total - count)
        few_nodes = dataclasses.replace(nodes, max_moves=count)
        placed = solver.solve(few_nodes, share=0.5)
        if not placed.front:
            impossible = count if placed.proof else impossible
            continue
        pair = solve_tied(solver, few_tasks, few_nodes) if tied else (solver.solve(few_tasks), placed)
        if count > impossible + 1:  # fewer might have done, and left more to the tasks
            pair = _unproved(pair[0]), _unproved(pair[1])
        if pair[1].front:
            return pair if pair[0].front else first or pair
        first = first or (pair[0], _unproved(pair[1]) if count < total else pair[1])
    return first or (dataclasses.replace(solver.solve(tasks), complete=False), placed)


def _unproved(outcome: Outcome) -> Outcome:
    return dataclasses.replace(outcome, complete=False, proof=None)
