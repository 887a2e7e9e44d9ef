"""Solve two levels that depend on each other, so that every pair of points on offer passes `check`.

Each level is solved for the other's choices in turn, with cuts, as in logic-based Benders decomposition. That
finds designs and proves nothing. A front is proved if it equals that of a relaxation, or by enumeration.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from jaxopt_ima.solving import joint_proofs
from jaxopt_ima.solving.budget import BudgetExhausted
from jaxopt_ima.solving.coupling import Coupling
from jaxopt_ima.solving.exact.parts import Places, confined
from jaxopt_ima.solving.exact.proofs import Proof
from jaxopt_ima.solving.level_solver import LevelSolver, Outcome
from jaxopt_ima.solving.offer import Offer, Pool, middle_first, same_points
from jaxopt_ima.spec.checker import Evaluation
from jaxopt_ima.spec.level import Level

_TRIES = 3  # choices on one level to solve the other for, and rounds of cuts for each
_FIRST_SHARE, _LATER_SHARE = 0.7, 0.3  # of a level's time or generations; most systems need no later search
_PROOF_SECONDS = 5.0  # nominal ones, to prove a front that is in hand
_EXISTENCE_SECONDS = 20.0  # and to find a design, or prove that there is none
_NARROWED = "Each point goes with every point of the other front; on its own, this level may do better."
_FEW_MOVES = "Partitions move only if they must; with more moves, this level may do better."
_NO_PARTNER = "These points hold for this level alone: no whole design was found."


def solve_levels(solver: LevelSolver, coupling: Coupling) -> tuple[Outcome, Outcome]:
    """The outcomes of the task level and the node level. Their proofs hold for whole designs."""
    if coupling.independent:
        return solver.solve(coupling.tasks), solver.solve(coupling.nodes)
    pool, tasks = Pool(coupling), solver.solve(coupling.tasks, _FIRST_SHARE)
    if tasks.proof and (relaxed := solver.solve(coupling.relaxed_tasks, _LATER_SHARE)).proof:
        return relaxed, _alone(solver.solve(coupling.nodes))

    nodes = None
    for node_moves in _move_counts(coupling):
        nodes = _alternate(solver, pool, node_moves) or nodes
        if pool.offer():
            break
    proof = None
    if not pool.offer():
        nodes = solver.solve(coupling.nodes, _FIRST_SHARE)
        if nodes.proof:
            # A proof on whole windows doesn't hold for all windows, so it names no conflict.
            unproved = tasks.proof and Proof(
                "the tasks fit no whole windows, and the partitions no nodes", ()
            )
            return _alone(dataclasses.replace(tasks, proof=unproved)), nodes
        proof = joint_proofs.find_design(solver, pool, solver.proof_budget(_EXISTENCE_SECONDS))
    assert nodes is not None
    if pool.offer():
        return _offered(solver, pool, tasks, nodes)
    return _without_design(coupling, tasks, nodes, proof)


def _move_counts(coupling: Coupling) -> Sequence[int | None]:
    """Limits on the partitions' moves, rising. A partition takes all its tasks along, so few should move."""
    if not coupling.shares_moves or not (total := coupling.max_moves):
        return [coupling.nodes.max_moves]
    return sorted({*range(min(total, 4)), *(total >> shift for shift in range(total.bit_length()))})


def _alternate(solver: LevelSolver, pool: Pool, node_moves: int | None) -> Outcome | None:
    """Add to the pool: nodes for the tasks, and then tasks for the nodes. The node level's last outcome."""
    coupling, task_level = pool.coupling, pool.coupling.tasks

    def solved(level: Level, share: float) -> Outcome:
        outcome = solver.solve(dataclasses.replace(level, max_moves=node_moves), share)
        pool.add_nodes(outcome.front)
        return outcome

    if coupling.shares_moves:
        if not solved(coupling.nodes, _FIRST_SHARE).front:
            return None
        task_level = dataclasses.replace(task_level, max_moves=(coupling.max_moves or 0) - (node_moves or 0))
    tasks, nodes = solver.solve(task_level, _FIRST_SHARE), None
    coupling.remember(tasks.front)
    pool.add_tasks(tasks.front)
    for anchors in _anchors(coupling, tasks):
        level = coupling.nodes_for(anchors)
        for _ in range(_TRIES):
            nodes = solved(level, _LATER_SHARE if nodes else _FIRST_SHARE)
            if not nodes.front or pool.offer():
                break
            level = coupling.unsplit(level, anchors[0], middle_first(nodes.front)[0].allocation)
        if pool.offer():
            break

    if offer := pool.offer():
        if len(offer.tasks) < sum(found.allocation in pool.tasks for found in tasks.front):
            # Some task points are lost. Others may take their place if the replicas stay where they are.
            places = middle_first(offer.tasks)[0].allocation
            held = {task: {places[task]} for group in coupling.replicas for task in group}
            if narrowed := coupling.tasks_for(middle_first(offer.nodes)[0].allocation, {}):
                pool.add_tasks(solver.solve(confined(narrowed, held), _LATER_SHARE).front)
    elif tasks.front or not coupling.fixed_supply:
        nodes, like = solved(coupling.nodes, _LATER_SHARE), next(iter(pool.tasks), None)
        for places in (found.allocation for found in middle_first(nodes.front)[:_TRIES]):
            narrowed = coupling.tasks_for(places, coupling.replica_placing(places, like))
            if narrowed and not pool.offer():
                pool.add_tasks(solver.solve(narrowed, _LATER_SHARE).front)
        if (offer := pool.offer()) and 2 * len(offer.nodes) < len(nodes.front):
            solved(coupling.nodes_for([middle_first(offer.tasks)[0].allocation]), _LATER_SHARE)
    return nodes


def _anchors(coupling: Coupling, tasks: Outcome) -> Iterator[list[Places]]:
    """Task allocations to solve the node level for: all of a proved front, then single ones."""
    points = [found.allocation for found in middle_first(tasks.front)]
    if tasks.complete and len(points) > 1:
        yield points
    yield from ([places] for places in points[:_TRIES])


def _offered(solver: LevelSolver, pool: Pool, tasks: Outcome, nodes: Outcome) -> tuple[Outcome, Outcome]:
    """The pool's fronts, each with a proof if the exact method can give one."""
    coupling, offer = pool.coupling, pool.offer()
    assert offer is not None
    whole: list[Sequence[Evaluation] | None] = [None, None]  # what no design beats on each level
    if tasks.complete and coupling.relaxed_tasks is coupling.tasks:
        whole[0] = tasks.front
    if nodes.complete:
        whole[1] = solver.proved_front(coupling.nodes, _PROOF_SECONDS)
    if tasks.complete or tasks.proof:
        budget = solver.proof_budget(_PROOF_SECONDS)
        for index, enumerated in ((1, joint_proofs.node_front), (0, joint_proofs.task_front)):
            if not same_points(whole[index] or (), offer[index]):
                with contextlib.suppress(BudgetExhausted):
                    whole[index] = enumerated(pool, budget)
    offer = pool.offer() or offer

    def outcome_of(first: Outcome, level: Level, index: int) -> Outcome:
        complete = same_points(whole[index] or (), offer[index])
        note = _FEW_MOVES if coupling.shares_moves and index == Offer._fields.index("nodes") else _NARROWED
        method = "exact" if first.method == "proof" else first.method
        return Outcome(level, method, offer[index], complete, note="" if complete else note)

    return outcome_of(tasks, coupling.relaxed_tasks, 0), outcome_of(nodes, coupling.nodes, 1)


def _without_design(
    coupling: Coupling, tasks: Outcome, nodes: Outcome, proof: Proof | None
) -> tuple[Outcome, Outcome]:
    """The blame goes to the task level if that has no allocation on its own, and else to the node level."""
    if not tasks.front:
        return dataclasses.replace(tasks, proof=proof), _alone(nodes)
    level = coupling.nodes_for([middle_first(tasks.front)[0].allocation])
    return _alone(tasks), Outcome(level, nodes.method, proof=proof, closest=nodes.closest, tied=True)


def _alone(outcome: Outcome) -> Outcome:
    if outcome.front:
        return dataclasses.replace(outcome, complete=False, note=_NO_PARTNER)
    return outcome
