"""One front of whole designs: the fullest node's utilization against communication. `check` judges each."""

import dataclasses
import math
import time
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

from jaxopt_ima.solving import advice, why_not
from jaxopt_ima.solving.budget import Budget
from jaxopt_ima.solving.construction import CONSTRUCTED_ABOVE
from jaxopt_ima.solving.coupling import Origin
from jaxopt_ima.solving.exact.lower_bounds import lower_bounds
from jaxopt_ima.solving.exact.proofs import quick_proof
from jaxopt_ima.solving.joint import candidates, relaxation
from jaxopt_ima.solving.joint.candidates import Pair
from jaxopt_ima.solving.level_solver import LevelSolver
from jaxopt_ima.solving.offer import thinned
from jaxopt_ima.solving.solution import Closest, LevelSolution, Point, Status, WhyNot
from jaxopt_ima.spec.design import Allocation, Design
from jaxopt_ima.spec.level import LEVELS
from jaxopt_ima.spec.system import System
from jaxsweep.errors import InputError

_CHECKED_TASKS = 4000  # in all the designs of an enumeration or a descent: about what compiling would take
_FEWEST_DESIGNS = 40  # that are enumerated, up to `_ANNEALED_UP_TO`: one new task's choices
_DESCENT_UP_TO = 30  # tasks; in larger systems the estimate's errors average out
_ANNEALED_UP_TO = 1500  # tasks; the kernel's table of interference grows with their square
_FRONT_POINTS = 12  # of the kernel's front, which get their exact budgets
_LEAST_LOADED = 3  # of its first points get them too, since the estimate may misorder them
_LATER_EFFORT = 0.2  # of the searches that only seek few moves


class _Judged(NamedTuple):
    utilization: float
    cost: float
    severity: float  # 0 if it is feasible
    changes: tuple[int, int]  # moves from the origin, and its budgets and windows that differ
    design: Design


@dataclasses.dataclass
class JointSolver:
    """Enumerates a small system, anneals a larger one, and constructs a design for the largest."""

    solver: LevelSolver
    system: System
    origin: Origin | None
    max_moves: int | None

    def __post_init__(self) -> None:
        self.tasks, self.nodes = relaxation.relaxed_levels(self.system, self.origin, self.max_moves)
        self.judged: dict[Pair, _Judged] = {}
        self.method = "exact"

    def solve(self) -> LevelSolution:
        began, complete = time.monotonic(), False
        if why := self._quick_proof():
            self.method = "proof"
            self._judge([candidates.constructed_pair(self.system, self.tasks, self.nodes)], Budget())
        else:
            limits = self._move_limits()
            for limit in limits[:-1]:  # for the design that moves least
                if not self._feasible():
                    self._search(limit, _LATER_EFFORT)
            complete = self._search(limits[-1], 1.0)
        # Budgets are the least among harmonic periods, which proves nothing of other periods.
        proved = complete and not self.system.derives_frames
        result = self._front(proved) if self._feasible() else self._no_design(why, complete, proved)
        return dataclasses.replace(result, seconds=time.monotonic() - began)

    def _quick_proof(self) -> WhyNot | None:
        for level in (self.tasks, self.nodes):
            if proof := quick_proof(level):
                return WhyNot(proof.reason, *why_not.conflict(level, proof, self.solver.explanation_budget()))
        return WhyNot(reason) if (reason := relaxation.excess(self.system)) else None

    def _move_limits(self) -> list[int | None]:
        if not self.origin or self.max_moves == 0:
            return [self.max_moves]
        total = len(self.tasks.items) if self.max_moves is None else self.max_moves
        return [0, *(limit for limit in (1, 3, 10) if limit < total), self.max_moves]

    def _search(self, limit: int | None, effort: float) -> bool:
        """Judge allocations with at most `limit` moves; whether those were all that there are."""
        solver, count = self.solver, len(self.tasks.items)
        tasks, nodes = (dataclasses.replace(level, max_moves=limit) for level in (self.tasks, self.nodes))
        budget = solver.stop.restarted(solver.time_limit * effort).with_grace()
        most = max(_CHECKED_TASKS // count, _FEWEST_DESIGNS if count <= _ANNEALED_UP_TO else 1)
        if solver.name != "memetic":
            pairs = candidates.every_pair(
                self.system, tasks, nodes, limit, most * (1 + 9 * (solver.name == "exact"))
            )
            if pairs is not None and (self._judge(pairs, budget) or solver.name == "exact"):
                return all(pair in self.judged for pair in pairs) and bool(pairs or self._construct())
            if solver.name == "exact":
                raise InputError(
                    "too large for exact: both levels together have too many allocations; use auto"
                )
        if count > _ANNEALED_UP_TO:
            self.method = "constructed"
            return not self._construct()

        from jaxopt_ima.problems.design_tables import design_problem
        from jaxopt_ima.solving.joint.annealing import search_designs

        self.method, weight = "memetic", relaxation.time_weight(self.system)
        found = search_designs(
            solver, self.system, design_problem(self.system, tasks, nodes, weight, limit), budget, effort
        )
        for pair, periods in [*found[1:_LEAST_LOADED], *thinned(found, _FRONT_POINTS)]:
            self._judge([pair], Budget())
            self._judge_with_periods(pair, periods)
        if not self._feasible() or count > CONSTRUCTED_ABOVE:
            self._construct()
        if count <= _DESCENT_UP_TO:
            self._descend(solver.explanation_budget() if budget.timed else solver.stop, most // 2)
        return False

    def _construct(self) -> bool:
        return self._judge([candidates.constructed_pair(self.system, self.tasks, self.nodes)], Budget())

    def _descend(self, budget: Budget, most: int) -> None:
        """First-improvement descent on the exact load, from the least so far."""
        most += len(self.judged)
        while best := min(self.judged, key=self._rank):
            for pair in candidates.neighbours(best, self.tasks, self.nodes):
                if len(self.judged) >= most or not budget.seconds:
                    return
                if self._judge([pair], budget) and self._rank(pair) < self._rank(best):
                    break
            else:
                return

    def _rank(self, pair: Pair) -> tuple[float, ...]:
        found = self.judged[pair]
        return found.severity, found.utilization, found.cost

    def _judge(self, pairs: Iterable[Pair], budget: Budget) -> bool:
        """Whether the budget lasted."""
        for pair in (pair for pair in pairs if pair not in self.judged):
            if self.judged and not budget.seconds:
                return False
            self.judged[pair] = self._judged(
                {"tasks": self.tasks.named(pair[0]), "partitions": self.nodes.named(pair[1])}
            )
        return True

    def _judge_with_periods(self, pair: Pair, periods: Sequence[Fraction]) -> None:
        """`check` picks periods for the deadlines, and may then fail a chain that the kernel's meet."""
        if not self.system.chains or not self.judged[pair].severity:
            return
        rows = enumerate(self.system.partitions)
        free = {row.name: p for p, row in rows if p in pair[0] and not (row.frame or row.period)}
        budgets = {name: {"period": periods[p]} for name, p in free.items()}
        found = self._judged(self.judged[pair].design.allocation | {"budgets": budgets})
        if (found.severity, found.utilization) < self._rank(pair)[:2]:
            self.judged[pair] = found

    def _judged(self, allocation: Allocation) -> _Judged:
        design = Design(self.system, allocation, self.origin or {}, self.max_moves)
        severity = math.fsum(max(violation.severity, 1e-12) for violation in design.violations)
        changes = (len(design.moves), len(design.changes)) if self.origin and design else (0, 0)
        return _Judged(*design.levels["partitions"][1].objectives, severity, changes, design)

    def _feasible(self) -> list[_Judged]:
        return [found for found in self.judged.values() if not found.severity]

    def _front(self, proved: bool) -> LevelSolution:
        feasible, front = sorted(self._feasible(), key=lambda found: found[:4]), list[_Judged]()
        steadiest = min(feasible, key=lambda found: found.changes)
        for found in feasible:
            if not front or found.cost < min(one.cost for one in front) or found is steadiest:
                front.append(found)
        points = tuple(
            Point(*found[:2], found.design.allocation["partitions"], found.design.saved(), found.changes[1])
            for found in front
        )
        bounds = front[0].utilization, min(found.cost for found in front)
        if not proved:
            own = lower_bounds(self.nodes)
            bounds = (
                max(
                    own[0] * (not self.system.derived),
                    relaxation.least_load(self.system) * float(relaxation.time_weight(self.system)),
                ),
                own[1],
            )
        return LevelSolution("partitions", "optimal" if proved else "feasible", self.method, points, bounds)

    def _no_design(self, why: WhyNot | None, complete: bool, proved: bool) -> LevelSolution:
        nearest: Sequence[Pair] = sorted(self.judged, key=self._rank)[:3]
        design = self.judged[nearest[0]].design
        status: Status = "infeasible" if why or proved else "unknown"
        if complete and not why:
            harmonic = "" if proved else ", with budgets derived on harmonic periods"
            why = WhyNot(f"every allocation of both levels was tried, and breaks a rule{harmonic}")
        why = why or WhyNot("the search found no design, and no proof that there is none; more time may help")
        if not self.system.derived:
            places = dict(zip(("tasks", "partitions"), zip(*nearest)))
            budget = self.solver.explanation_budget()
            why = dataclasses.replace(
                why, additions=advice.additions(self.system, places, self.origin, self.max_moves, budget)
            )
        broken = tuple(violation.message for violation in design.violations)
        closest = Closest(
            design.allocation["partitions"], broken, {kind: design.allocation[kind] for kind in LEVELS}
        )
        return LevelSolution("partitions", status, self.method, closest=closest, why_not=why)
