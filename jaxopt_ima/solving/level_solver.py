"""Solve one level: proofs, the exact method or a search, and then the exact check of whatever they gave."""

import dataclasses
import math
import time
from collections.abc import Iterable, Mapping
from typing import Any

from jaxopt_ima.solving.budget import Budget, BudgetExhausted
from jaxopt_ima.solving.construction import CONSTRUCTED_ABOVE, constructed
from jaxopt_ima.solving.exact import milp
from jaxopt_ima.solving.exact.dynamic_programme import MOST_WORK, SECONDS_PER_PAIR, exact_front, work
from jaxopt_ima.solving.exact.lower_bounds import lower_bounds
from jaxopt_ima.solving.exact.proofs import Proof, quick_proof
from jaxopt_ima.solving.solution import Status
from jaxopt_ima.solving.why_not import impossible
from jaxopt_ima.spec.checker import Evaluation, evaluate
from jaxopt_ima.spec.level import Level
from jaxsweep.ui.terminal import progress_bar

EXPLANATION_SECONDS = 10.0  # at most, beyond the search: for a proof, and again for an explanation
_EXACT_SECONDS = 20.0  # nominal ones that `auto` gives the exact method where there is no time limit
_EXACT_SHARE = 0.7  # of a time limit
_ANNEALED_UP_TO = 1000  # items; past this a search of seconds gives each item too few moves to gain much
_MOST_CELLS = 2_000_000  # items × bins; past this the lanes' tables take gigabytes
_TASK_PASSES, _NODE_PASSES = 8, 25  # that the exact method usually needs: one for each point of the front


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A level's result by index, before it is explained and named."""

    level: Level
    method: str
    front: tuple[Evaluation, ...] = ()
    complete: bool = False  # it is proved that `front` is the whole front
    proof: Proof | None = None  # that there is no allocation
    closest: Evaluation | None = None
    note: str = ""
    tied: bool = False  # it has no front because of the other level

    @property
    def status(self) -> Status:
        if self.front:
            return "optimal" if self.complete else "feasible"
        return "infeasible" if self.proof else "unknown"


def non_dominated(evaluations: Iterable[Evaluation]) -> tuple[Evaluation, ...]:
    """The feasible, distinct and non-dominated ones, in exact arithmetic, by rising utilization."""
    front: list[Evaluation] = []
    for found in sorted(evaluations, key=lambda found: (found.utilization, found.cost)):
        if found.feasible and (not front or found.cost < front[-1].cost):
            front.append(found)
    return tuple(front)


@dataclasses.dataclass
class LevelSolver:
    """The user's choices, and the account of search time that each level has left."""

    key: Any
    algorithm: Any  # a name or an `Algorithm`
    name: str
    parameters: Mapping[str, Any]
    time_limit: float
    progress: bool
    stop: Budget  # ends with Ctrl-C
    effort: float = 1.0  # on the usual generations of a level that has no constructed start
    used: dict[str, float] = dataclasses.field(default_factory=dict)
    _solved: list[Outcome] = dataclasses.field(default_factory=list)

    def solve(self, level: Level, share: float = 1.0) -> Outcome:
        """A search takes `share` of the time that the level has left, or of its usual generations."""
        if known := self._known(level):
            return known
        used = self.used.get(level.kind, 0.0)
        budget = self.stop.restarted(max(self.time_limit - used, self.time_limit / 20)).with_grace()
        began, deadline = time.monotonic(), budget.deadline
        outcome = self._solve(level, budget, share)
        compiling = budget.deadline - deadline if budget.timed else 0.0
        self.used[level.kind] = used + time.monotonic() - began - compiling
        self._solved.append(outcome)
        return outcome

    def proved_front(self, level: Level, seconds: float) -> tuple[Evaluation, ...] | None:
        """The whole front, if the exact method finds it in these nominal `seconds`."""
        outcome = self._known(level)
        if not outcome and work(level) <= MOST_WORK:
            outcome = self._exact(level, self.proof_budget(seconds))
        return outcome.front if outcome and outcome.complete else None

    def proof_budget(self, seconds: float) -> Budget:
        """Nominal `seconds` of work, within half the time limit."""
        return self.stop.restarted(max(self.time_limit / 2, 1)).part(work=seconds)

    def explanation_budget(self) -> Budget:
        return self.stop.restarted(min(max(self.time_limit / 2, 1), EXPLANATION_SECONDS))

    def search(self, level: Level, budget: Budget, effort: float = 1.0) -> list[Evaluation]:
        """What the algorithm finds, checked. On a large level the annealer starts from constructed
        allocations; where it could hardly add to them, they are the result."""
        own, starts = self.name in ("auto", "exact", "memetic"), []
        if own and len(level.items) > CONSTRUCTED_ABOVE:
            began = time.monotonic()
            starts = [evaluate(level, places) for places in constructed(level)]
            budget.deadline += time.monotonic() - began
            asked = self.name == "memetic" or self.parameters
            enough = len(level.items) > _ANNEALED_UP_TO and non_dominated(starts) and not budget.timed
            if not asked and (enough or len(level.items) * len(level.bins) > _MOST_CELLS):
                return starts

        from jaxopt_ima.solving.search import configured, search

        algorithm = "memetic" if self.name in ("auto", "exact") else self.algorithm
        effort *= 1.0 if starts else self.effort
        algorithm = configured(algorithm, self.parameters, level, budget.timed, effort)
        rows = search(
            self.key, level, algorithm, budget, self.progress, [found.allocation for found in starts]
        )
        return [*starts, *(evaluate(level, row) for row in rows)]

    def _known(self, level: Level) -> Outcome | None:
        return next((outcome for outcome in self._solved if outcome.level == level), None)

    def _solve(self, level: Level, budget: Budget, share: float) -> Outcome:
        if proof := quick_proof(level):
            return Outcome(level, "proof", proof=proof)
        exact = Outcome(level, "exact")
        if self.name == "exact":
            return self._exact(level, budget)
        if self.name == "auto":
            allowance = _EXACT_SHARE * budget.seconds if budget.timed else _EXACT_SECONDS
            passes = _TASK_PASSES if level.timing else _NODE_PASSES
            if work(level) <= min(MOST_WORK, allowance / (passes * SECONDS_PER_PAIR)):
                work_limit = math.inf if budget.timed else allowance
                exact = self._exact(level, budget.part(_EXACT_SHARE, work=work_limit))
                if exact.complete or exact.proof or (exact.front and self.stop.interrupt.is_set()):
                    return exact

        part = budget.part(share)
        deadline = part.deadline
        found = self.search(level, part, effort=share)
        if budget.timed:
            budget.deadline += part.deadline - deadline  # the time that compiling took
        method = "memetic" if self.name == "auto" else self.name
        if front := non_dominated([*exact.front, *found]):
            return Outcome(level, method, front)
        closest = min(found, key=lambda found: found.severity)
        return self._milp_fallback(Outcome(level, method, closest=closest))

    def _exact(self, level: Level, budget: Budget) -> Outcome:
        found: list[Evaluation] = []
        floor = lower_bounds(level)[0] if self.progress else 0.0
        with progress_bar(f"Proving: {level.kind}", 100, unit="%", show=self.progress) as advance:
            try:
                for allocation in exact_front(level, budget):
                    found.append(evaluate(level, allocation))
                    first, now = found[0].objectives[0], found[-1].objectives[0]
                    advance(100 * (found[-2:][0].objectives[0] - now) / max(first - floor, 1e-9))
            except BudgetExhausted:
                return Outcome(level, "exact", non_dominated(found), note="The proof was cut short.")
        if not found:
            return Outcome(level, "exact", proof=_exhaustive(level))
        return Outcome(level, "exact", non_dominated(found), complete=all(one.feasible for one in found))

    def _milp_fallback(self, outcome: Outcome) -> Outcome:
        """The search found nothing. Seek a proof; `auto` also takes an allocation from the MILP solver."""
        level, budget = outcome.level, self.explanation_budget()
        auto = self.name == "auto"
        answer = milp.decide(budget, level) if auto else milp.Answer((), impossible(level, budget))
        if answer.impossible:
            return dataclasses.replace(outcome, proof=_exhaustive(level))
        if not answer.allocations:
            return outcome
        found = [evaluate(level, answer.allocations[0])]
        if level.max_moves is None:
            start = dataclasses.replace(level, origin=answer.allocations[0])
            found += self.search(start, budget if self.time_limit < math.inf else self.stop, effort=0.2)
        return Outcome(level, "milp", non_dominated(found))


def _exhaustive(level: Level) -> Proof:
    reason = f"an exhaustive search shows that no allocation of the {level.kind} keeps every rule"
    return Proof(reason, tuple(range(len(level.items))))
