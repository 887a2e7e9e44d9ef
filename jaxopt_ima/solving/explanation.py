"""What `solve` says of a system that has no design: the nearest allocation, the conflict, and advice."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from jaxopt_ima.solving import advice, why_not
from jaxopt_ima.solving.coupling import Origin
from jaxopt_ima.solving.exact import milp
from jaxopt_ima.solving.level_solver import LevelSolver, Outcome
from jaxopt_ima.solving.offer import middle_first
from jaxopt_ima.solving.solution import Closest, LevelSolution, WhyNot
from jaxopt_ima.spec.checker import Evaluation, evaluate
from jaxopt_ima.spec.design import Design
from jaxopt_ima.spec.system import System

_SMALL = 600  # items × bins up to which the least-violating allocation is sought without a kernel
_FRONT_POINTS = 3  # of a level that has a front, to build advice on


def explained(
    solver: LevelSolver,
    system: System,
    outcomes: Sequence[Outcome],
    levels: Mapping[str, LevelSolution],
    origin: Origin | None,
    max_moves: int | None,
) -> dict[str, LevelSolution]:
    """`levels`, with `closest` and `why_not` on each that has no front."""
    candidates: dict[str, list[Evaluation]] = {
        outcome.level.kind: middle_first(outcome.front)[:_FRONT_POINTS] or _near_misses(solver, outcome)
        for outcome in outcomes
    }
    places = {kind: [found.allocation for found in own] for kind, own in candidates.items()}
    additions = advice.additions(system, places, origin, max_moves, solver.explanation_budget())
    nearest: dict[str, dict[str, str]] = {}
    for outcome in outcomes:
        own = candidates[outcome.level.kind]
        # An allocation that these stumble on is not the result of the method that was asked for.
        best = min(own, key=lambda found: (found.feasible, found.severity))
        nearest[outcome.level.kind] = outcome.level.named(best.allocation)
    broken = tuple(rule.message for rule in Design(system, nearest, origin or {}, max_moves).violations)

    result = dict(levels)
    for outcome in (outcome for outcome in outcomes if not outcome.front):
        kind, proof, reasons = outcome.level.kind, outcome.proof, WhyNot(_no_proof(outcome, candidates))
        if proof:
            budget = solver.explanation_budget()
            reasons = WhyNot(
                proof.reason, *(why_not.conflict(outcome.level, proof, budget) if proof.items else ())
            )
        closest, reasons = Closest(nearest[kind], broken), dataclasses.replace(reasons, additions=additions)
        result[kind] = dataclasses.replace(result[kind], closest=closest, why_not=reasons)
    return result


def _near_misses(solver: LevelSolver, outcome: Outcome) -> list[Evaluation]:
    level, found = outcome.level, [outcome.closest] if outcome.closest else []
    if not found and len(level.items) * len(level.bins) <= _SMALL:
        found.append(why_not.nearest(level, solver.explanation_budget()))
    elif not found:
        timed = solver.time_limit < math.inf
        budget = solver.explanation_budget() if timed else solver.stop.restarted(math.inf)
        found += solver.search(level, budget, effort=0.2)
    if relaxed := milp.least_overload(solver.explanation_budget().part(0.3), level):
        found.append(evaluate(level, relaxed))
    return found


def _no_proof(outcome: Outcome, candidates: Mapping[str, Sequence[Evaluation]]) -> str:
    if outcome.tied:
        return "each level has allocations, and the search found no two that go together; more time may help"
    if any(found.feasible for found in candidates[outcome.level.kind]):
        return f"{outcome.method} found no allocation in its budget, but there is one; try auto"
    return "the search found no allocation, and no proof that there is none; more time may help"
