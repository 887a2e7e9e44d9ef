"""Values that no allocation's objectives can go below."""

import itertools
import math

import numpy as np

from jaxopt_ima.spec.level import Level, Resource

_ROUNDING = 1 - 1e-9  # covers the floats below


def lower_bounds(level: Level) -> tuple[float, float]:
    """On utilization, and on the second objective in the file's unit. Each holds on its own."""
    if level.periodic:
        return _utilization_bound(level), _inverse_headroom_bound(level)
    cost = _finish_bound(level) if level.timing else _delay_bound(level)
    return _utilization_bound(level), float(cost * level.cost_unit)


def _shares(resource: Resource, of_capacity: bool = False) -> np.ndarray:
    """(items, bins) demand over size. The integers may be too large for floats, so they are scaled first."""
    scale = max(max(map(max, resource.demand)), 1)
    demand = np.array([[value / scale for value in row] for row in resource.demand])
    sizes = resource.limit if of_capacity else resource.size
    return demand * np.array([float(scale / size) if size else 0.0 for size in sizes])[None]


def _utilization_bound(level: Level) -> float:
    """For any weights on the bins, the largest utilization is at least the weighted mean, and each item adds
    at least its least weighted share to that. Lagrangian relaxation: multiplicative updates of the
    weights approach the bound of the linear programme."""
    shares = np.zeros((len(level.items), len(level.bins)))
    for resource in (resource for resource in level.resources if resource.weight):
        shares += float(resource.weight) * _shares(resource)
    prices = 1 / np.maximum(shares.mean(axis=0), 1e-100)
    for item, row in enumerate(level.allowed or ()):
        if not all(row):
            shares[item, np.logical_not(row)] = np.inf
    best = shares.min(axis=1).max()
    if not 0 < best < np.inf:
        return 0.0
    rounds = int(np.clip(2e7 // shares.size, 5, 300))
    for step in np.geomspace(0.05, 0.0005, rounds):
        prices /= prices.sum()
        chosen = (shares * prices).argmin(axis=1)
        loads = np.bincount(chosen, shares[np.arange(len(shares)), chosen], len(prices))
        mean = max(loads @ prices, 1e-300)
        best = max(best, mean)
        prices *= np.exp(step * np.minimum(loads / mean - 1, 2))
    return float(best * _ROUNDING)


def _inverse_headroom_bound(level: Level) -> float:
    """The tasks' total load against the partitions' total rate, and each task's time against its deadline."""
    timing = level.timing
    assert timing is not None
    load = math.fsum(task.wcet / task.period for task in timing.tasks if task.period)
    rate = math.fsum(supply.total / supply.cycle for supply in timing.supplies)
    alone = max(task.wcet / max(task.deadline - task.jitter - task.blocking, 1) for task in timing.tasks)
    return max(load / rate if rate else 0.0, alone) * _ROUNDING


def _finish_bound(level: Level) -> int:
    """Shortest first, dealt round the partitions, is the best that any order could do (Smith's rule)."""
    assert level.timing is not None
    longest_first = sorted(level.timing.wcet, reverse=True)
    return sum(wcet * (rank // len(level.bins) + 1) for rank, wcet in enumerate(longest_first))


def _delay_bound(level: Level) -> int:
    """A partition saves at most the delays to the neighbours that fit beside it: a fractional knapsack."""
    total, count = sum(delay for *_, delay in level.delays), len(level.items)
    saved = np.zeros((count, count))
    for first, second, delay in level.delays:
        saved[first, second] = saved[second, first] = delay / total
    links = saved.copy()
    for group in level.separate:
        saved[np.ix_(group, group)] = 0
    most = saved.sum(axis=1)
    for resource in level.resources:
        sizes = np.maximum(_shares(resource, of_capacity=True).min(axis=1) * _ROUNDING, 1e-100)
        order = np.argsort(-saved / sizes[None], axis=1)
        room = (1 - sizes)[:, None] - (np.cumsum(sizes[order], axis=1) - sizes[order])
        taken = np.clip(room / sizes[order], 0, 1)
        most = np.minimum(most, (taken * np.take_along_axis(saved, order, axis=1)).sum(axis=1))
    share = max(1 - most.sum() / 2, *(_spectral_bound(links, resource) for resource in level.resources))
    return max(math.ceil((share + _ROUNDING - 1) * total), 0)


def _spectral_bound(links: np.ndarray, resource: Resource) -> float:
    """Donath and Hoffman's: half of Σ λₖ·loadₖ, with the eigenvalues of the Laplacian scaled by the demands.

    It is least if the largest nodes are full, and get the smallest eigenvalues.
    """
    demands = [row[0] for row in resource.demand]
    if resource.depends_on_bin or min(demands) * 1000 <= max(demands):  # rounding would matter
        return 0.0
    total = sum(demands)
    filled = [
        min(load, total) / total for load in itertools.accumulate(sorted(resource.capacity, reverse=True))
    ]
    roots = np.sqrt([demand / total for demand in demands])
    eigenvalues = np.linalg.eigvalsh((np.diag(links.sum(axis=1)) - links) / np.outer(roots, roots))
    loads = np.diff(filled, prepend=0)[: len(demands)]
    return float(eigenvalues[: len(loads)] @ loads / 2 - 1e-12 * eigenvalues[-1])
