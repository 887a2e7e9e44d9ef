"""Whether a level has any allocation, asked of SciPy's MILP solver.

The model is a relaxation in small whole numbers, so that the solver's tolerances can't lose an allocation:
where numbers are large, demands and capacities are both rounded down. What it finds is checked exactly; a set
of items that breaks a rule which the model lacks, such as a response time, gets a no-good cut.
"""

import contextlib
import ctypes
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxopt_ima.solving.budget import Budget
from jaxopt_ima.solving.exact.parts import move_limit
from jaxopt_ima.spec.checker import evaluate
from jaxopt_ima.spec.level import Group, Level

MOST_VARIABLES = 20_000  # past this, HiGHS seldom leaves its root node within the time
_MOST_DEADLINE_TERMS = 300_000  # past this, deadlines are left to the cuts
_LARGEST = 10_000  # capacity, after rounding
_MOST_CUTS = 200  # rounds of them
_MOST_NODES = 20_000  # of branch and bound: a limit that is the same on every machine
_MOST_SECONDS = 10.0  # the solver doesn't heed Ctrl-C

Allocation = tuple[int, ...]


class Answer(NamedTuple):
    """What the solver settled. With neither field set, it gave up."""

    allocations: tuple[Allocation, ...] = ()  # one for each level, if it found them
    impossible: bool = False


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """HiGHS prints some messages with C's `printf` whatever its options, into the output of `--json`."""
    flush = ctypes.CDLL(None if os.name == "posix" else "ucrtbase").fflush
    flush(None)
    output, null = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(null, 1)
        yield
    finally:
        flush(None)
        os.dup2(output, 1)
        os.close(output)
        os.close(null)


class _Model:
    def __init__(self) -> None:
        self.upper: list[float] = []
        self.whole: list[bool] = []
        self.costs: list[float] = []
        self._terms: list[tuple[int, int, int]] = []
        self._ranges: list[tuple[float, float]] = []

    def variables(self, upper: np.ndarray, whole: bool = True, cost: float = 0.0) -> np.ndarray:
        """New variables from 0 to `upper`; their indices."""
        first = len(self.upper)
        self.upper += upper.ravel().tolist()
        self.whole += [whole] * upper.size
        self.costs += [cost] * upper.size
        return np.arange(first, len(self.upper)).reshape(upper.shape)

    def require(
        self,
        variables: Iterable[int],
        most: float,
        factors: Iterable[int] | None = None,
        least: float = -np.inf,
    ) -> None:
        row = itertools.repeat(len(self._ranges))
        self._terms += zip(row, variables, itertools.repeat(1) if factors is None else factors)
        self._ranges.append((least, most))

    @_quiet()
    def solve(self, budget: Budget) -> tuple[np.ndarray | None, bool]:
        """The variables' values, and whether it is proved that there are none."""
        from scipy import optimize, sparse

        rows, columns, factors = np.array(self._terms, np.int32).T
        matrix = sparse.csc_array(
            (factors.astype(float), (rows, columns)), (len(self._ranges), len(self.upper))
        )
        result = optimize.milp(
            self.costs,
            integrality=self.whole,
            bounds=optimize.Bounds(0, self.upper),
            constraints=optimize.LinearConstraint(matrix, *np.array(self._ranges, float).T),
            options={"time_limit": budget.seconds, "node_limit": _MOST_NODES, "mip_rel_gap": 0.01},
        )
        return result.x, result.status == 2 and "infeasible" in result.message


def decide(budget: Budget, *levels: Level, replicas: Sequence[Group] = ()) -> Answer:
    """One level, or tasks and partitions at once, with each group of `replicas` on different nodes."""
    if sum(len(level.items) * len(level.bins) for level in levels) > MOST_VARIABLES:
        return Answer()
    model, budget = _Model(), budget.part(seconds=_MOST_SECONDS)
    places = [_add_level(model, level) for level in levels]
    if replicas:
        if sum(map(len, replicas)) * places[1].size > 10 * MOST_VARIABLES:
            return Answer()
        _add_replicas(model, replicas, *places)
    for _ in range(_MOST_CUTS):
        if not budget.seconds:
            break
        values, impossible = model.solve(budget)
        if values is None:
            return Answer(impossible=impossible)
        allocations = tuple(tuple(values[x].argmax(axis=1).tolist()) for x in places)
        if all([_check_and_cut(model, *problem) for problem in zip(levels, places, allocations)]):  # noqa: C419
            return Answer(allocations)
    return Answer()


def least_overload(budget: Budget, level: Level) -> Allocation | None:
    """An allocation that keeps the model's other rules, and passes its capacities by little."""
    if len(level.items) * len(level.bins) > MOST_VARIABLES or not budget.seconds:
        return None
    model = _Model()
    places = _add_level(model, level, elastic=True)
    values, _ = model.solve(budget.part(seconds=_MOST_SECONDS))
    return None if values is None else tuple(values[places].argmax(axis=1).tolist())


def _add_level(model: _Model, level: Level, elastic: bool = False) -> np.ndarray:
    """The variables (items, bins) that are 1 where the item lies."""
    items, bins = range(len(level.items)), range(len(level.bins))
    places = model.variables(np.array(level.allowed or np.ones((len(items), len(bins))), float))
    for item in items:
        model.require(places[item], 1, least=1)
    for resource, bin_ in itertools.product(level.resources, bins):
        demands, capacity = [resource.of(item, bin_) for item in items], resource.capacity[bin_]
        if sum(demands) <= capacity:
            continue
        step = capacity // _LARGEST + 1
        most = 100 * _LARGEST if elastic else capacity // step + 1
        variables, factors = [*places[:, bin_]], [min(demand // step, most) for demand in demands]
        if elastic:
            variables += [*model.variables(np.array([np.inf]), whole=False, cost=1)]
            factors += [-max(capacity // step, 1)]
        model.require(variables, capacity // step, factors)
    for group, bin_ in itertools.product(level.separate, bins):
        model.require(places[group, bin_], 1)
    for group, bin_ in itertools.product(level.together, bins):
        for pair in itertools.pairwise(group):
            model.require(places[pair, bin_], 0, (1, -1), least=0)
    if (limit := move_limit(level)) is not None and level.origin:
        old = [places[item, bin_] for item, bin_ in enumerate(level.origin) if bin_ >= 0]
        model.require(old, np.inf, least=len(old) - limit)
    if level.timing and places.size * len(items) <= 2 * _MOST_DEADLINE_TERMS:
        _add_deadlines(model, level, places, elastic)
    return places


def _add_deadlines(model: _Model, level: Level, places: np.ndarray, elastic: bool) -> None:
    """Eq. 1, among tasks that may arrive at once, within what their partition supplies by the deadline."""
    timing = level.timing
    assert timing is not None

    def arrival(task: int) -> str | int:
        own = timing.tasks[task]
        return "any" if own.offset is None else task if own.period or own.offset or own.jitter else "opening"

    for rank, task in enumerate(timing.order):
        tasks = [other for other in timing.order[: rank + 1] if arrival(other) == arrival(task)]
        deadline = timing.deadlines[task]
        for bin_ in range(len(level.bins)):
            limit = deadline
            if timing.supplies and arrival(task) == "any" and not elastic:
                limit = timing.supplies[bin_].least(deadline)
            elif not (elastic or timing.supplies) and level.time.capacity[bin_] <= deadline:
                continue
            step = limit // _LARGEST + 1
            factors = [min(timing.wcet[other], limit + step) // step for other in tasks]
            if (spare := sum(factors) - limit // step) <= 0:
                continue
            # Where no task above has a later deadline, the limit holds whether this one is here or not.
            if not timing.supplies and all(timing.deadlines[other] <= deadline for other in tasks):
                spare = 0
            factors[-1] += spare
            model.require(places[tasks, bin_], limit // step + spare, factors)


def _add_replicas(
    model: _Model, replicas: Sequence[Group], tasks: np.ndarray, partitions: np.ndarray
) -> None:
    for group in replicas:
        on_node = model.variables(np.ones((len(group), partitions.shape[1])))
        for column in on_node.T:
            model.require(column, 1)
        for task, row in zip(group, on_node):
            model.require(row, 1, least=1)
            for (partition, node), there in np.ndenumerate(partitions):
                model.require((tasks[task, partition], there, row[node]), 1, (1, 1, -1))


def _check_and_cut(model: _Model, level: Level, places: np.ndarray, allocation: Allocation) -> bool:
    """Check an allocation exactly, and forbid each set of items that fails in its bin."""
    evaluation = evaluate(level, allocation)
    for violation in evaluation.violations:
        if (
            violation.rule in ("deadline", *(resource.name for resource in level.resources))
            and violation.bin is not None
        ):
            bin_ = level.bins.index(violation.bin)
            members = evaluation.members[bin_]
            if violation.rule == "deadline" and (timing := level.timing):
                rank = timing.tasks[level.items.index(violation.items[0])].rank
                members = tuple(task for task in members if timing.tasks[task].rank <= rank)
            model.require(places[members, bin_], len(members) - 1)
    return evaluation.feasible
