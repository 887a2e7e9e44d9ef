"""Several problems as one batch, for `vmap`."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_ima.problems.allocation import AllocationProblem, Load
from jaxopt_ima.problems.base import Problem
from jaxopt_ima.problems.evaluation import checked
from jaxopt_ima.problems.function import FunctionProblem
from jaxopt_ima.problems.periodic import DemandTest
from jaxsweep.errors import InputError


def stack(problems: Iterable[Problem]) -> Problem:
    """One problem whose arrays have a leading axis over `problems`, so that one `vmap` runs them all.

    Args:
        problems: task problems, or partition problems, of any sizes and rules. Each is padded with items that
            need nothing and bins that take nothing. Other problems must share their functions and shapes.

    Returns:
        The batch. A front's rows have as many variables as the largest problem: each problem's own come
        first.

    >>> import jax, jaxopt_ima as ima
    >>> batch = ima.stack(map(ima.partition_problem, [ima.example(), ima.generate(0, 20, 9, 2)]))
    >>> run = jax.vmap(ima.optimize, (None, 0, None))
    >>> run(jax.random.key(0), batch, ima.MSQMODE(population_size=20, generations=30)).variables.shape
    (2, 100, 9)
    """
    given: list[Any] = list(map(checked, problems))
    if not given:
        raise InputError("stack needs at least one problem")
    if all(isinstance(each, AllocationProblem) for each in given):
        if len({each.wcet is None for each in given}) > 1:
            raise InputError("stack takes task problems or partition problems, not both")
        given = jax.device_get(given)
        padding = _Padding(given)
        given = list(map(padding.padded, given))
    elif all(isinstance(each, FunctionProblem) for each in given):
        given = [each.replace(front=None) for each in given]
    forms = [(jax.tree.structure(each), list(map(np.shape, jax.tree.leaves(each)))) for each in given]
    for index in (index for index, form in enumerate(forms) if form != forms[0]):
        raise InputError(
            f"problem {index} differs from the first in its functions or shapes, so they don't stack"
        )
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *given)


class _Padding:
    """Brings allocation problems to one form.

    The added items are the first in kernel order, so that they finish at time 0, and the last in the file's.
    """

    def __init__(self, problems: Sequence[Any]) -> None:
        def used(field: str) -> bool:
            return any(getattr(each, field) is not None for each in problems)

        self.items, self.bins = max(each.items for each in problems), max(each.bins for each in problems)
        self.pairs = {
            name: max(len(getattr(each, name)) for each in problems) for name in ("separate", "delays")
        }
        self.uses = {field: used(field) for field in ("leader", "allowed", "origin", "max_moves", "periodic")}
        self.uses["allowed"] |= any((each.items, each.bins) != (self.items, self.bins) for each in problems)
        count = max(len(each.resources) for each in problems)
        self.by_bin = [
            any(load.demand.shape[1] > 1 for each in problems for load in each.resources[index : index + 1])
            for index in range(count)
        ]
        tests = [each.periodic for each in problems if each.periodic is not None]
        self.classes, self.points = np.max([(1, 1), *(test.releases.shape[:2] for test in tests)], axis=0)
        self.ties = any(test.first_peer is not None for test in tests)
        self.headroom = {bool(each.by_headroom) for each in problems}

    def padded(self, own: Any) -> AllocationProblem:
        added, index = self.items - own.items, np.arange(self.items)

        def rule(field: str, values: Any) -> Any:
            return values if self.uses[field] else None

        everywhere = np.ones((own.items, own.bins), bool)
        allowed = self._items(everywhere if own.allowed is None else own.allowed, True)
        choices = np.cumsum(everywhere, axis=1) - 1 if own.choices is None else own.choices
        # Each row stays a permutation of the bins.
        choices = np.vstack([np.tile(np.arange(own.bins), (added, 1)), choices])
        choices = np.hstack([choices, np.tile(np.arange(own.bins, self.bins), (self.items, 1))])
        counts = everywhere.sum(1) if own.choice_counts is None else own.choice_counts
        order = np.append(index[own.items :], own.order)
        timed = own.deadlines is not None and not self.uses["periodic"]
        fields = {
            "order": order,
            "position": np.argsort(order),
            "resources": tuple(self._load(own, *each) for each in enumerate(self.by_bin)),
            "divisor": self._bins(own.divisor, 1),
            "separate": _ending(own.separate + added, self.pairs["separate"]),
            "delay_pairs": _ending(own.delay_pairs + added, self.pairs["delays"]),
            "delays": _ending(own.delays, self.pairs["delays"]),
            "deadlines": self._items(own.deadlines) if timed else None,
            "periodic": self._demand_test(own) if self.uses["periodic"] else None,
            "leader": rule("leader", self._indices(own.leader)),
            "allowed": rule("allowed", self._bins(allowed)),
            "choices": rule("allowed", choices),
            "choice_counts": rule("allowed", self._items(counts, 1)),
            "origin": rule(
                "origin", self._items(np.full(own.items, -1) if own.origin is None else own.origin, -1)
            ),
            "max_moves": rule("max_moves", np.int32(self.items) if own.max_moves is None else own.max_moves),
            "own_items": np.int32(own.items),
            "runs_once": np.bool(not own.by_headroom) if len(self.headroom) > 1 else None,
        }
        return jax.tree.map(
            lambda leaf: leaf.astype(np.int32) if leaf.dtype.kind == "i" else leaf, own.replace(**fields)
        )

    def _load(self, own: Any, index: int, by_bin: bool) -> Load:
        load = own.resources[index] if index < len(own.resources) else jax.tree.map(np.zeros_like, own.time)
        demand = load.demand if index < len(own.resources) else load.demand[:, :1]
        if by_bin:
            demand = self._bins(np.broadcast_to(demand, (own.items, own.bins)))
        return Load(self._items(demand), self._bins(load.capacity), self._bins(load.rate))

    def _demand_test(self, own: Any) -> DemandTest:
        test = own.periodic
        if test is None:  # Eq. 1: one job of each task above, and the time until the deadline to run them in
            ones, supply = np.ones((1, 1, own.items), int), np.tile(own.deadlines[:, None], (1, 1, own.bins))
            test = DemandTest(own.wcet, ones[0, 0] - 1, ones, supply, None, False)  # type: ignore[arg-type]
        points = np.arange(self.points) % len(test.supply)
        return DemandTest(
            self._items(test.wcet),
            self._items(test.period_class),
            _ending(self._items(test.releases[:, points].T).T, self.classes),
            self._bins(self._items(test.supply[points].swapaxes(0, 1)).swapaxes(0, 1)),
            self._indices(test.first_peer) if self.ties else None,
            any(self.headroom),
        )

    def _indices(self, values: Any) -> Any:
        """For each item the index of some item; by default its own."""
        index = np.arange(self.items)
        return (
            index if values is None else np.append(index[: -len(values)], values + self.items - len(values))
        )

    def _items(self, values: Any, fill: Any = 0) -> Any:
        return _ending(values[::-1], self.items, fill)[::-1]

    def _bins(self, values: Any, fill: Any = 0) -> Any:
        return _ending(values.T, self.bins, fill).T


def _ending(values: Any, size: int, fill: Any = 0) -> Any:
    """`values`, filled up to `size` along their first axis."""
    return np.concatenate([values, np.full((size - len(values), *values.shape[1:]), fill, values.dtype)])
