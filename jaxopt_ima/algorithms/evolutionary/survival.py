"""Who survives among parents and children: NSGA-II's rule and SPEA2's.

Each rule returns the candidates' indices, best first. A population kept in that order needs no ranks: the
lower index wins a tournament. Both rules put last any candidate whose scores repeat an earlier one's.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ima.algorithms.archive import Points, thin
from jaxopt_ima.algorithms.draws import Draws
from jaxopt_ima.algorithms.evolutionary.generation import dominates
from jaxopt_ima.problems.arrays import LARGEST_FLOAT, computed_once, order_by, product, take

_GROUPS_AT_ONCE = 64  # enough to vectorise, and their pairwise matrices stay small

Rule = Callable[[Array, int], Array]
"""(3, m) violations, utilizations and costs, and how many are to survive -> (m,) indices, best first."""


def survivors(rule: Rule, candidates: Array, size: int, group_size: int) -> Array:
    """The indices of `size` of the (3, 2 × size) `candidates`, best first.

    Both rules compare all pairs. To keep a generation linear, a population above `group_size` is dealt into
    groups like cards, and each group keeps its own best half.
    """
    groups = -(-size // group_size)
    if groups == 1:
        return rule(candidates, size)[:size]
    kept = -(-size // groups)
    padded = jnp.pad(candidates, ((0, 0), (0, 2 * (kept * groups - size))), constant_values=jnp.inf)
    dealt = padded.reshape(3, 2 * kept, groups).transpose(2, 0, 1)
    best = jax.lax.map(lambda group: rule(group, kept)[:kept], dealt, batch_size=_GROUPS_AT_ONCE)
    index = best.T * groups + jnp.arange(groups)[None]
    return jnp.minimum(index.ravel()[:size], 2 * size - 1)


def tournament(draws: Draws, count: int, size: int) -> Array:
    """The winners of `count` binary tournaments in a population of `size` that is kept best first."""
    return computed_once(jnp.minimum(draws.below((count,), size), draws.below((count,), size)))


def by_front_and_crowding(candidates: Array, size: int) -> Array:
    """NSGA-II: feasible candidates by front and then by crowding distance; the others by violation."""
    order, (violation, utilization, cost), repeated = _sorted(candidates)
    count = len(order)
    index = jnp.arange(count)

    def peel(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # In this order, a candidate is non-dominated if it is cheaper than all those left before it.
        front, rank, left = carry
        cheapest = jax.lax.cummin(jnp.where(left, cost, jnp.inf))
        peeled = left & (cost < jnp.append(jnp.float32(jnp.inf), cheapest[:-1]))
        return front + 1, jnp.where(peeled, front, rank), left & ~peeled

    feasible = (violation == 0) & ~repeated
    spare = jnp.maximum(feasible.sum() - size, 0)
    unranked = count + index + jnp.where(repeated, count, 0)
    _, rank, _ = jax.lax.while_loop(
        lambda carry: carry[2].sum() > spare, peel, (jnp.int32(0), unranked, feasible)
    )

    along = order_by([rank])
    order, rank, utilization, cost = (take(values, along) for values in (order, rank, utilization, cost))
    utilization, cost = _scaled(utilization, take(feasible, along)), _scaled(cost, take(feasible, along))
    inside = (rank[:-2] == rank[1:-1]) & (rank[1:-1] == rank[2:])
    crowding = (utilization[2:] - utilization[:-2]) + (cost[:-2] - cost[2:])
    crowding = jnp.pad(jnp.where(inside, crowding, jnp.inf), 1, constant_values=jnp.inf)
    return take(order, order_by([rank, -crowding]))


def by_strength_and_density(candidates: Array, size: int) -> Array:
    """SPEA2: by the summed strength of a candidate's dominators, then by the distance to its k-th nearest."""
    order, (violation, utilization, cost), repeated = _sorted(candidates)
    count = len(order)
    index, real = jnp.arange(count), ~repeated & jnp.isfinite(violation)
    pareto = dominates((utilization[:, None], cost[:, None]), (utilization[None], cost[None]))
    beats = jnp.where(violation[:, None] == violation[None], pareto, violation[:, None] < violation[None])
    beats &= real[:, None] & real[None]
    raw = jnp.where(real, jnp.where(beats, beats.sum(1)[:, None], 0).sum(0), jnp.iinfo(jnp.int32).max)

    # Too many non-dominated candidates are truncated; those dropped still rank above the dominated.
    along = order_by([raw > 0])
    leading = (
        jnp.where(take(raw, along) == 0, take(values, along), jnp.inf) for values in (utilization, cost)
    )
    kept = thin(Points(next(leading), next(leading), along), size)
    stays = jnp.zeros(count, bool).at[kept.source].max(jnp.isfinite(kept.cost))

    steps = [values[:, None] - values[None] for values in (_scaled(utilization, real), _scaled(cost, real))]
    squares = jnp.where(
        real[:, None], product(steps[0], steps[0]) + product(steps[1], steps[1]), LARGEST_FLOAT
    )
    # Distances order as their bits do. With the index in the lowest bits, no two in a column are equal.
    shift = count.bit_length()
    distances = squares.view(jnp.int32) >> shift << shift | index[:, None]

    def next_nearest(_: Array, last: Array) -> Array:
        return jnp.where(distances > last[None], distances, jnp.iinfo(jnp.int32).max).min(0)

    # SPEA2's k is the root of the count, and a candidate's nearest is itself.
    kth = jax.lax.fori_loop(0, math.isqrt(count) + 1, next_nearest, jnp.full(count, -1))
    return take(order, order_by([jnp.where(stays, -1, raw), -kth]))


def _sorted(candidates: Array) -> tuple[Array, Array, Array]:
    """The order by violation, utilization and cost; the candidates in it; and which repeat the one before."""
    order = order_by(list(candidates))
    ordered = take(candidates, order)
    return order, ordered, jnp.append(False, (ordered[:, 1:] == ordered[:, :-1]).all(0))


def _scaled(values: Array, counted: Array) -> Array:
    """The `counted` values stretched over [0, 1], and 0 for the others."""
    low, high = jnp.where(counted, values, jnp.inf).min(), jnp.where(counted, values, -jnp.inf).max()
    return jnp.where(counted, (values - low) / jnp.where(high > low, high - low, 1), 0)
