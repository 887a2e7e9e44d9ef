"""From the allocations found on each level, two fronts of which any pair passes `check`."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from jaxopt_ima.solving.coupling import Coupling
from jaxopt_ima.solving.exact.parts import Places, moves
from jaxopt_ima.solving.level_solver import non_dominated
from jaxopt_ima.spec.checker import Evaluation

Entry = TypeVar("Entry")
_MOST_ANALYSES = 400_000  # of one task on one node allocation's windows, for one front's pairs: seconds


class Offer(NamedTuple):
    """A task point's objectives are those on the node point that suits it least."""

    tasks: tuple[Evaluation, ...]
    nodes: tuple[Evaluation, ...]


@dataclasses.dataclass
class Pool:
    """Allocations that are feasible on their own level, with the other unknown."""

    coupling: Coupling
    tasks: dict[Places, None] = dataclasses.field(default_factory=dict)
    nodes: dict[Places, Evaluation] = dataclasses.field(default_factory=dict)
    _pairs: dict[Places, dict[Places, Evaluation | None]] = dataclasses.field(default_factory=dict)

    def add_tasks(self, front: Sequence[Evaluation]) -> None:
        self.tasks |= dict.fromkeys(found.allocation for found in self._affordable(front))

    def add_nodes(self, front: Sequence[Evaluation]) -> None:
        self.nodes |= {found.allocation: found for found in self._affordable(front)}

    def offer(self) -> Offer | None:
        """The best of the complete bipartite sets of pairs that one task allocation's partners span.

        Partitions move only if they must. Then as much of the node front is kept as can be, and then of the
        task front.
        """
        partners = {tasks: self._partners(tasks) for tasks in self.tasks}
        moved = {
            nodes: moves(self.coupling.nodes, nodes) * self.coupling.shares_moves for nodes in self.nodes
        }
        fewest = min((moved[nodes] for own in partners.values() for nodes in own), default=0)
        offers, seen = [], set()
        for own in partners.values():
            nodes = non_dominated(self.nodes[places] for places in own if moved[places] == fewest)
            if nodes and (key := tuple(found.allocation for found in nodes)) not in seen:
                seen.add(key)
                suited = (pairs for pairs in partners.values() if all(places in pairs for places in key))
                worst = (max(map(pairs.__getitem__, key), key=_by_cost) for pairs in suited)
                offers.append(Offer(non_dominated(worst), nodes))
        best = [
            _values(non_dominated(found for front in fronts for found in front)) for fronts in zip(*offers)
        ]

        def kept(offer: Offer) -> tuple[int, ...]:
            return tuple(len(_values(front) & values) for front, values in zip(offer, best))[::-1]

        return max(offers, key=kept, default=None)

    def _partners(self, tasks: Places) -> dict[Places, Evaluation]:
        known = self._pairs.setdefault(tasks, {})
        known |= {nodes: self.coupling.judge(tasks, nodes) for nodes in self.nodes if nodes not in known}
        return {nodes: found for nodes, found in known.items() if found}

    def _affordable(self, front: Sequence[Evaluation]) -> Sequence[Evaluation]:
        if self.coupling.fixed_supply:
            return front
        return thinned(front, max(int((_MOST_ANALYSES / len(self.coupling.tasks.items)) ** 0.5), 2))


def thinned(entries: Sequence[Entry], most: int) -> Sequence[Entry]:
    """At most `most` entries, evenly spaced from the first to the last."""
    if len(entries) <= most:
        return entries
    return [entries[step * (len(entries) - 1) // (most - 1)] for step in range(most)]


def middle_first(entries: Sequence[Entry]) -> list[Entry]:
    return [entries[index] for index in sorted(range(len(entries)), key=lambda i: abs(i - len(entries) // 2))]


def same_points(front: Iterable[Evaluation], other: Iterable[Evaluation]) -> bool:
    return _values(front) == _values(other)


def _values(front: Iterable[Evaluation]) -> set[tuple]:
    return set(map(_by_cost, front))


def _by_cost(found: Evaluation) -> tuple:
    return found.cost, found.utilization
