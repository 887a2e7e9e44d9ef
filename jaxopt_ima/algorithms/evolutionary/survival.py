"""Who survives among parents and children: NSGA-II's rule and SPEA2's.

Each rule returns the candidates' indices, best first. A population kept in that order needs no ranks: the
lower index wins a tournament. Both rules put last any candidate whose scores repeat an earlier one's.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ima.algorithms.archive import Points, thin
from jaxopt_ima.algorithms.truncation import covers, dominates, extent, squared_length, total, truncate
from jaxopt_ima.problems.arrays import LARGEST_FLOAT, computed_once, in_blocks, order_by, over_pairs, take
from jaxopt_ima.problems.base import Objectives
from jaxopt_ima.problems.draws import Draws

_GROUPS_AT_ONCE = 64  # enough to vectorise, and their pairwise matrices stay small

Rule = Callable[[Array, int], Array]
"""(1 + M, m) violations and objectives, and how many are to survive -> (m,) indices, best first."""


def survivors(rule: Rule, candidates: Array, size: int, group_size: int) -> Array:
    """The indices of `size` of the (1 + M, 2 × size) `candidates`, best first.

    Both rules compare all pairs. To keep a generation linear, a population above `group_size` is dealt into
    groups like cards, and each group keeps its own best half.
    """
    groups = -(-size // group_size)
    if groups == 1:
        return rule(candidates, size)[:size]
    kept = -(-size // groups)
    padded = jnp.pad(candidates, ((0, 0), (0, 2 * (kept * groups - size))), constant_values=jnp.inf)
    dealt = padded.reshape(-1, 2 * kept, groups).transpose(2, 0, 1)
    best = jax.lax.map(lambda group: rule(group, kept)[:kept], dealt, batch_size=_GROUPS_AT_ONCE)
    index = best.T * groups + jnp.arange(groups)[None]
    return jnp.minimum(index.ravel()[:size], 2 * size - 1)


def tournament(draws: Draws, count: int, size: int) -> Array:
    """The winners of `count` binary tournaments in a population of `size` that is kept best first."""
    return computed_once(jnp.minimum(draws.below((count,), size), draws.below((count,), size)))


def by_front_and_crowding(candidates: Array, size: int) -> Array:
    """NSGA-II: feasible candidates by front and then by crowding distance; the others by violation."""
    order, (violation, *objectives), repeated = _sorted(candidates)
    count = len(order)
    index, leading = jnp.arange(count), _leading(tuple(objectives))

    def peel(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        front, rank, left = carry
        peeled = left & leading(left)
        return front + 1, jnp.where(peeled, front, rank), left & ~peeled

    feasible = (violation == 0) & ~repeated
    spare = jnp.maximum(feasible.sum() - size, 0)
    unranked = count + index + jnp.where(repeated, count, 0)
    if len(objectives) == 1:  # each front is one candidate, and they are in order
        return take(order, order_by([unranked]))
    _, rank, _ = jax.lax.while_loop(
        lambda carry: carry[2].sum() > spare, peel, (jnp.int32(0), unranked, feasible)
    )

    def gaps(values: Array, along: Array) -> Array:
        """The distance between each candidate's two neighbours in its front, when it is sorted `along`."""
        ranks, values = take(rank, along), take(_scaled(values, feasible), along)
        inside = (ranks[:-2] == ranks[1:-1]) & (ranks[1:-1] == ranks[2:])
        found = jnp.pad(
            jnp.where(inside, jnp.abs(values[2:] - values[:-2]), jnp.inf), 1, constant_values=jnp.inf
        )
        return found.at[along].set(found, mode="promise_in_bounds", unique_indices=True)

    # A front is already sorted by the first objective, and so by the second, if there are only two.
    alongs = [order_by([rank])] * len(objectives)
    if len(objectives) > 2:
        alongs[1:] = (order_by([rank, values]) for values in objectives[1:])
    return take(order, order_by([rank, -total(map(gaps, objectives, alongs))]))


def _leading(objectives: Objectives) -> Callable[[Array], Array]:
    """For distinct candidates in lexicographic order: given those left (m,), which none of them dominates."""
    index, later = jnp.arange(len(objectives[0]), dtype=jnp.int32), objectives[1:]
    if len(later) <= 1:

        def below_all_before(left: Array) -> Array:
            least = jax.lax.cummin(jnp.where(left, objectives[-1], jnp.inf))
            return objectives[-1] < jnp.append(jnp.float32(jnp.inf), least[:-1])

        return below_all_before

    def packed(flags: Array) -> Array:
        """Each block's flags as the bits of one word."""
        return jnp.where(flags, 1 << jnp.arange(flags.shape[1], dtype=jnp.int32)[None, :, None], 0).sum(1)

    def dominating(others: Any, own: Any) -> Array:
        return packed(covers(others[1:], own[1:]) & (others[0] < own[0]))

    dominators = over_pairs(dominating, (index, *later), (index, *later))
    return lambda left: (dominators & packed(in_blocks(left)) == 0).all(0)


def by_strength_and_density(candidates: Array, size: int) -> Array:
    """SPEA2: by the summed strength of a candidate's dominators, then by the distance to its k-th nearest."""
    order, (violation, *objectives), repeated = _sorted(candidates)
    count = len(order)
    index, real = jnp.arange(count), ~repeated & jnp.isfinite(violation)
    pareto = dominates(*_all_pairs(tuple(objectives)))
    beats = jnp.where(violation[:, None] == violation[None], pareto, violation[:, None] < violation[None])
    beats &= real[:, None] & real[None]
    raw = jnp.where(real, jnp.where(beats, beats.sum(1)[:, None], 0).sum(0), jnp.iinfo(jnp.int32).max)

    # Too many non-dominated candidates are truncated; those dropped still rank above the dominated.
    if len(objectives) == 2:
        along = order_by([raw > 0])
        first, second = (jnp.where(take(raw, along) == 0, take(each, along), jnp.inf) for each in objectives)
        kept = thin(Points(first, second, along), size)
        stays = jnp.zeros(count, bool).at[kept.source].max(jnp.isfinite(kept.second))
    else:
        stays, _ = truncate(tuple(objectives), raw == 0, size)

    steps = list(map(jnp.subtract, *_all_pairs(tuple(_scaled(values, real) for values in objectives))))
    squares = jnp.where(real[:, None], squared_length(steps), LARGEST_FLOAT)
    # Distances order as their bits do. With the index in the lowest bits, no two in a column are equal.
    shift = count.bit_length()
    distances = squares.view(jnp.int32) >> shift << shift | index[:, None]

    def next_nearest(_: Array, last: Array) -> Array:
        return jnp.where(distances > last[None], distances, jnp.iinfo(jnp.int32).max).min(0)

    # SPEA2's k is the root of the count, and a candidate's nearest is itself.
    kth = jax.lax.fori_loop(0, math.isqrt(count) + 1, next_nearest, jnp.full(count, -1))
    return take(order, order_by([jnp.where(stays, -1, raw), -kth]))


def _all_pairs(objectives: Objectives) -> tuple[Objectives, Objectives]:
    return tuple(values[:, None] for values in objectives), tuple(values[None] for values in objectives)


def _sorted(candidates: Array) -> tuple[Array, Array, Array]:
    """The lexicographic order; the candidates in it; and which repeat the one before."""
    order = order_by(list(candidates))
    ordered = take(candidates, order)
    return order, ordered, jnp.append(False, (ordered[:, 1:] == ordered[:, :-1]).all(0))


def _scaled(values: Array, counted: Array) -> Array:
    """The `counted` values stretched over [0, 1], and 0 for the others."""
    low, span = extent(values, counted)
    return jnp.where(counted, (values - low) / span, 0)
