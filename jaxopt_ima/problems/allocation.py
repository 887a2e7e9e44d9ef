"""One level of a system as arrays for the kernels.

Kernels compare int32. Where a level's integers don't fit, demands are rounded up and capacities down, so
whatever a kernel calls feasible is feasible.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_ima.problems import fitness
from jaxopt_ima.problems.base import Problem, Scores
from jaxopt_ima.problems.bin_coding import BinCoding, CategoricalCoding
from jaxopt_ima.problems.coding import Coding
from jaxopt_ima.problems.fitness import LARGEST_TOTAL
from jaxopt_ima.problems.periodic import DemandTest, demand_test
from jaxsweep.pytree import PyTree

if TYPE_CHECKING:  # the kernels load no reader's libraries
    from jaxopt_ima.spec.level import Level, Resource
    from jaxopt_ima.spec.system import System

_EXACT_IN_FLOAT = 2**22


class Load(PyTree):
    """One resource, such as time or memory. No sum of demands overflows."""

    demand: Array  # (items, 1), or (items, bins) where it depends on the bin
    capacity: Array  # (bins,)
    rate: Array  # (bins,) float32: a load of 1 adds rate / the problem's `divisor` to the utilization


class AllocationProblem(Problem):
    """Items into bins. Arrays over items are in *kernel order*: tasks by falling priority.

    Every field is traced. A rule that the system doesn't use is None or empty, and costs nothing; so two
    systems share compiled code if they have the same rules and the same numbers of items, bins and pairs.
    """

    order: Array  # (items,) the file's index of each item
    position: Array  # (items,) the kernel's index of each of the file's items
    resources: tuple[Load, ...]  # time, memory, and any others
    divisor: Array  # (bins,) float32; with whole rates, equal utilizations are equal floats
    cost_unit: Array  # float32: a cost of 1 as a second objective in the file's unit
    cost_shift: Array  # finish times are divided by 2**this before they are summed; 0 unless they overflow
    separate: Array  # (pairs, 2) items that may not share a bin
    delay_pairs: Array  # (pairs, 2), empty on the task level
    delays: Array  # (pairs,) both directions summed
    deadlines: Array | None  # (tasks,) for Eq. 1, in the unit of `time.demand`, where tasks run once
    periodic: DemandTest | None  # in its place, where Eq. 1 is not the whole test
    leader: Array | None  # (items,) the first of all the items that must be together with this one
    allowed: Array | None  # (items, bins) bool
    choices: Array | None  # (items, bins) first the bins allowed to all that are together with the item
    choice_counts: Array | None  # (items,) how many those are, at least 1
    origin: Array | None  # (items,) an earlier allocation, with -1 for new items
    max_moves: Array | None  # how many items may leave their bin in `origin`
    runs_once: Array | None = None  # in a `stack` with periodic tasks: whether this one's cost is still Eq. 6
    own_items: Array | None = None  # in a `stack`: how many items are not padding

    @property
    def items(self) -> int:
        return self.order.shape[-1]

    @property
    def bins(self) -> int:
        return self.divisor.shape[-1]

    @property
    def time(self) -> Load:
        return self.resources[0]

    @property
    def by_headroom(self) -> bool:
        """Whether the second objective is 1 / headroom."""
        return self.periodic is not None and self.periodic.headroom

    @property
    def wcet(self) -> Array | None:
        """(tasks,) what Eq. 1 adds up to finish times; None on the partition level."""
        if self.periodic is not None:
            return self.periodic.wcet
        return None if self.deadlines is None else self.time.demand[..., 0]

    @property
    def stacked(self) -> bool:
        return self.order.ndim > 1

    @property
    def num_variables(self) -> int:
        return self.items

    @property
    def num_objectives(self) -> int:
        return 2

    @property
    def num_constraints(self) -> int:
        return fitness.constraint_count(self)

    @property
    def objective_units(self) -> tuple[Array | float, ...]:
        return 1.0, self.cost_unit

    @property
    def penalty_scale(self) -> tuple[Array | float, ...]:
        """Eq. 6 is a mean over the tasks."""
        mean = (1 << self.cost_shift) / self.items
        if self.runs_once is not None:
            return 1.0, jnp.where(self.runs_once, mean, 1)
        return 1.0, 1.0 if self.wcet is None or self.by_headroom else mean

    def score(self, columns: Array) -> Scores:
        """The scores of allocations (items, P) in kernel order."""
        return fitness.evaluate(self, columns)

    def measure(self, columns: Array) -> tuple[Array, Array]:
        (utilization, cost), violations = self.score(columns)
        return jnp.stack([utilization, cost * self.cost_unit]), violations

    def coding(self, name: str) -> Coding:
        return {"real": BinCoding, "categorical": CategoricalCoding}[name](self)

    def to_columns(self, rows: Array) -> tuple[Array, Array]:
        given = rows.T[self.order]
        columns = jnp.clip(given.astype(jnp.int32), 0, self.bins - 1)
        return columns, (columns == given).all(0)

    def without_padding(self, rows: Array) -> Array:
        if self.own_items is None:
            return rows
        return jnp.where(jnp.arange(self.items)[None] < self.own_items, rows, -1)

    def to_rows(self, columns: Array) -> Array:
        return columns[self.position].T.astype(jnp.int32)


def task_problem(system: System) -> AllocationProblem:
    """Tasks into partitions: minimise utilization (Eq. 5) and mean finish time (Eq. 6).

    With periodic tasks the second is 1 / headroom, on one whole window a period.
    """
    from jaxopt_ima.spec.level import task_level

    return from_level(task_level(system))


def partition_problem(system: System) -> AllocationProblem:
    """Partitions into nodes: minimise utilization (Eq. 11) and communication delay (Eq. 12)."""
    from jaxopt_ima.spec.level import partition_level

    return from_level(partition_level(system))


def from_level(level: Level) -> AllocationProblem:
    """The arrays of a level. Nothing is compiled."""
    timing = level.timing
    order = np.array(timing.order if timing else range(len(level.items)))
    position = np.argsort(order)
    steps = [_step(map(max, resource.demand)) for resource in level.resources]
    *rates, divisor = _rates(level.resources, steps)
    resources = tuple(
        _load(resource, order, step, rate) for resource, step, rate in zip(level.resources, steps, rates)
    )

    cost_step = _step(delay for *_, delay in level.delays)
    deadlines, periodic, shift = None, None, 0
    if timing:
        if timing.supplies:
            periodic, cost_step = demand_test(level, LARGEST_TOTAL)
        else:
            deadlines, cost_step = _rounded_down(timing.deadlines, steps[0])[order], steps[0]
        wcet = periodic.wcet if periodic else resources[0].demand[:, 0]
        shift = (int(np.cumsum(wcet, dtype=np.int64).sum()) // LARGEST_TOTAL).bit_length()

    leader = _leaders(len(order), [position[list(group)] for group in level.together])
    allowed = None if level.allowed is None else np.array(level.allowed)[order]
    choices, choice_counts = (None, None) if allowed is None else _choices(allowed, leader)
    limited = level.origin is not None and level.max_moves is not None
    # One member more than there are bins is enough to make a group unsatisfiable.
    groups = (sorted(group)[: len(level.bins) + 1] for group in level.separate)
    separate = sorted({pair for group in groups for pair in itertools.combinations(group, 2)})
    fields: dict[str, Any] = {
        "order": order,
        "position": position,
        "resources": resources,
        "divisor": divisor,
        "cost_unit": 1.0 if level.periodic else float(level.cost_unit * cost_step * 2**shift),
        "cost_shift": shift,
        "separate": position[np.array(separate, int).reshape(-1, 2)],
        "delay_pairs": np.array([row[:2] for row in level.delays], int).reshape(-1, 2),
        "delays": np.array([round(Fraction(delay, cost_step)) for *_, delay in level.delays], int),
        "deadlines": deadlines,
        "periodic": periodic,
        "leader": leader if level.together else None,
        "allowed": allowed,
        "choices": choices,
        "choice_counts": choice_counts,
        "origin": None if level.origin is None else np.array(level.origin)[order],
        "max_moves": min(level.max_moves or 0, len(order)) if limited else None,
    }
    return jax.device_put(AllocationProblem(**jax.tree.map(narrowed, fields)))


def narrowed(values: Any) -> np.ndarray:
    """As a kernel takes them: bool, float32 or int32."""
    array = np.asarray(values)
    return array.astype({"b": bool, "f": np.float32}.get(array.dtype.kind, np.int32))


def _step(demands: Iterable[int]) -> int:
    """What to divide the demands by, so that their sum fits."""
    return max(-(-sum(demands) // LARGEST_TOTAL), 1)


def _rounded_down(limits: Iterable[int], step: int) -> np.ndarray:
    return np.array([min(limit // step, 2**31 - 1) for limit in limits])


def _load(resource: Resource, order: np.ndarray, step: int, rates: np.ndarray) -> Any:
    demand = np.array([[-(-value // step) for value in resource.demand[item]] for item in order])
    return Load(demand, _rounded_down(resource.capacity, step), rates)  # type: ignore[arg-type]


def _rates(resources: Sequence[Resource], steps: Sequence[int]) -> np.ndarray:
    """A row of rates for each resource, and one of divisors: whole numbers where those are small enough."""
    rows = []
    for sizes in zip(*(resource.size for resource in resources)):
        rates = [size and own.weight * step / size for own, step, size in zip(resources, steps, sizes)]
        common = math.lcm(*(rate.denominator for rate in rates))
        divisor = common if common <= _EXACT_IN_FLOAT else 2**40
        rows.append([float(min(rate * divisor, Fraction(2**90))) for rate in rates] + [float(divisor)])
    return np.array(rows).T


def _leaders(items: int, groups: Iterable[np.ndarray]) -> np.ndarray:
    """Groups that overlap merge."""
    leader = np.arange(items)
    for group in groups:
        leader[np.isin(leader, leader[group])] = leader[group].min()
    return leader


def _choices(allowed: np.ndarray, leader: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    common = np.ones_like(allowed)
    np.logical_and.at(common, leader, allowed)
    common = common[leader]
    return np.argsort(~common, axis=1, kind="stable"), np.maximum(common.sum(axis=1), 1)
