"""Exhaustive searches over both levels: every node allocation, with the exact method on its real windows."""

import contextlib
import itertools
import math
from collections.abc import Hashable, Iterator

from jaxopt_ima.solving.budget import Budget, BudgetExhausted
from jaxopt_ima.solving.coupling import Coupling
from jaxopt_ima.solving.exact import milp
from jaxopt_ima.solving.exact.dynamic_programme import MOST_WORK, exact_front, work
from jaxopt_ima.solving.exact.parts import Places, confined, moves, only, open_bins, units
from jaxopt_ima.solving.exact.proofs import Proof, listed, quick_proof
from jaxopt_ima.solving.level_solver import LevelSolver, non_dominated
from jaxopt_ima.solving.offer import Pool
from jaxopt_ima.spec.checker import Evaluation, evaluate

# Nominal seconds, as measured on small systems.
_NODE_ALLOCATION_SECONDS = 1e-4
_WINDOWS_SECONDS = 5e-4
_TASK_LEVEL_SECONDS = 5e-3
_WHOLE_MODEL = 2000  # tasks × partitions; past this the MILP places only the replicas


def node_front(pool: Pool, budget: Budget) -> tuple[Evaluation, ...]:
    """The node level's front among whole designs, which join the pool. Raises BudgetExhausted."""
    coupling, front = pool.coupling, list[Evaluation]()
    witnesses: dict[Hashable, Evaluation | None] = {}
    for nodes in _node_allocations(coupling, budget):
        if front and nodes.cost >= front[-1].cost:
            continue
        if (key := _as_tasks_see(coupling, nodes.allocation, budget)) not in witnesses:
            witnesses[key] = next(_task_allocations(coupling, nodes.allocation, budget), None)
        if tasks := witnesses[key]:
            front.append(nodes)
            pool.add_tasks([tasks])
            pool.add_nodes([nodes])
    return tuple(front)


def task_front(pool: Pool, budget: Budget) -> tuple[Evaluation, ...]:
    """The task level's front among whole designs, which join the pool. Raises BudgetExhausted."""
    coupling, distinct = pool.coupling, dict[Hashable, Evaluation]()
    for nodes in _node_allocations(coupling, budget):
        distinct.setdefault(_as_tasks_see(coupling, nodes.allocation, budget), nodes)
    designs = [
        (tasks, nodes)
        for nodes in distinct.values()
        for tasks in _task_allocations(coupling, nodes.allocation, budget)
    ]
    front = non_dominated(tasks for tasks, _ in designs)
    pool.add_tasks(front)
    pool.add_nodes([nodes for tasks, nodes in designs if any(tasks is point for point in front)])
    return front


def find_design(solver: LevelSolver, pool: Pool, budget: Budget) -> Proof | None:
    """Add a design to the pool, or prove that there is none, or give up."""
    coupling = pool.coupling
    groups = [[coupling.tasks.items[task] for task in group] for group in coupling.replicas]
    if len(largest := max(groups, key=len, default=[])) > (count := len(coupling.nodes.bins)):
        return Proof(f"the replicas {listed(largest)} need {len(largest)} nodes, and there are {count}", ())
    ties = [f"the replicas {listed(list(map('/'.join, groups)))} on different nodes"] * bool(groups)
    ties += ["every deadline on the real windows"] * (not coupling.fixed_supply)
    ties += [f"to {coupling.max_moves} moves in all"] * coupling.shares_moves
    proof = Proof(f"a search of both levels shows that no design keeps {' and '.join(ties)}", ())
    with contextlib.suppress(BudgetExhausted):
        return None if node_front(pool, budget) else proof
    return proof if groups and _replicas_are_stuck(solver, pool) else None


def _replicas_are_stuck(solver: LevelSolver, pool: Pool) -> bool:
    """Both levels in one MILP, on relaxed windows. What it finds joins the pool."""
    coupling, level = pool.coupling, pool.coupling.relaxed_tasks
    replicas = {task for group in coupling.replicas for task in group}
    whole = len(level.items) * len(level.bins) <= _WHOLE_MODEL
    kept = sorted(task for unit in units(level) if whole or replicas.intersection(unit) for task in unit)
    groups = [tuple(map(kept.index, group)) for group in coupling.replicas]
    answer = milp.decide(solver.explanation_budget(), only(level, kept), coupling.nodes, replicas=groups)
    if answer.allocations:
        places, nodes = answer.allocations
        pool.add_nodes([evaluate(coupling.nodes, nodes)])
        held = {task: {place} for task, place in zip(kept, places) if task in replicas}
        if real := coupling.tasks_for(nodes, {}):
            pool.add_tasks(
                [*([evaluate(real, places)] if whole else ()), *solver.solve(confined(real, held), 0.5).front]
            )
    return answer.impossible


def _node_allocations(coupling: Coupling, budget: Budget) -> list[Evaluation]:
    """All that keep the node level's own rules, by rising utilization and cost."""
    level = coupling.nodes
    choices = {unit: open_bins(level, unit) for unit in units(level)}
    if work(coupling.tasks) > MOST_WORK or (count := math.prod(map(len, choices.values()))) > MOST_WORK:
        raise BudgetExhausted
    budget.spend(count * _NODE_ALLOCATION_SECONDS)
    found = []
    for bins in itertools.product(*choices.values()):
        budget.spend()
        places = sorted((item, bin_) for unit, bin_ in zip(choices, bins) for item in unit)
        if (nodes := evaluate(level, (bin_ for _, bin_ in places))).feasible:
            found.append(nodes)
    return sorted(found, key=lambda nodes: (nodes.utilization, nodes.cost, moves(level, nodes.allocation)))


def _as_tasks_see(coupling: Coupling, nodes: Places, budget: Budget) -> Hashable:
    """Node allocations with equal results here leave the tasks the same choices."""
    budget.spend(_WINDOWS_SECONDS)
    neighbours = tuple(map(nodes.index, nodes)) if coupling.replicas else ()
    return coupling.supplies(nodes), neighbours, moves(coupling.nodes, nodes)


def _task_allocations(coupling: Coupling, nodes: Places, budget: Budget) -> Iterator[Evaluation]:
    """Those that go with `nodes`, the whole front among them."""
    for placing in coupling.replica_placings(nodes):
        budget.spend(_NODE_ALLOCATION_SECONDS if placing is None else _TASK_LEVEL_SECONDS)
        if placing is not None and (level := coupling.tasks_for(nodes, placing)) and not quick_proof(level):
            yield from (evaluate(level, places) for places in exact_front(level, budget))
