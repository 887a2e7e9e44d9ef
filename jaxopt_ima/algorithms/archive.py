"""The best that a run has seen: the non-dominated points among those of least violation.

Until something is feasible it so holds the least-violating allocation. With two objectives, points sorted by
one are sorted by the other, and each one's nearest neighbour is next to it: nothing here sorts.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxopt_ima.algorithms.base import Front
from jaxopt_ima.problems.allocation import AllocationProblem
from jaxopt_ima.problems.arrays import product, take
from jaxopt_ima.problems.fitness import Scores


class Archive(NamedTuple):
    """Filled slots come first, by rising utilization; the objectives of the others are infinite."""

    members: Array  # (items, size) allocations in kernel order, or their genes
    utilization: Array  # (size,)
    cost: Array  # (size,)
    violation: Array  # of every member


class Points(NamedTuple):
    """Distinct non-dominated points, laid out as in an archive, each with the index that it came from."""

    utilization: Array
    cost: Array
    source: Array


def empty_archive(size: int, items: int, dtype: DTypeLike = jnp.int32) -> Archive:
    """An archive with `size` slots for candidates of `items` variables."""
    nothing = jnp.full(size, jnp.inf, jnp.float32)
    return Archive(jnp.zeros((items, size), dtype), nothing, nothing, nothing[0])


def offer(archive: Archive, candidates: Array, scores: Scores) -> Archive:
    """Admit the best of `candidates` (items, P), in time and memory linear in P."""
    size, violation = len(archive.cost), scores.violation
    least = jnp.minimum(violation.min(), archive.violation)
    utilization, cost = (
        jnp.where(least < archive.violation, jnp.inf, values)
        for values in (archive.utilization, archive.cost)
    )
    # Of the members whose utilization is no higher than a candidate's, the last is the cheapest.
    no_higher = jnp.searchsorted(utilization, scores.utilization, side="right")
    covered = take(jnp.append(jnp.float32(jnp.inf), cost), no_higher) <= scores.cost
    index = jnp.arange(len(violation))

    def admit_one(carry: tuple[Points, Array]) -> tuple[Points, Array]:
        points, waiting = carry
        best_utilization = jnp.where(waiting, scores.utilization, jnp.inf).min()
        tied = waiting & (scores.utilization == best_utilization)
        best_cost = jnp.where(tied, scores.cost, jnp.inf).min()
        chosen = jnp.where(tied & (scores.cost == best_cost), index, 0).max()
        points = _insert(points, Points(best_utilization, best_cost, size + chosen))
        return thin(points, size), waiting & (scores.cost < best_cost)

    spare = Points(jnp.float32(jnp.inf), jnp.float32(jnp.inf), jnp.int32(0))
    points = jax.tree.map(jnp.append, Points(utilization, cost, jnp.arange(size)), spare)
    waiting = (violation == least) & ~covered
    points, _ = jax.lax.while_loop(lambda carry: carry[1].any(), admit_one, (points, waiting))
    source = points.source[:size]
    kept = take(archive.members, jnp.minimum(source, size - 1))
    members = jnp.where(source[None] < size, kept, take(candidates, jnp.maximum(source - size, 0)))
    return Archive(members, points.utilization[:size], points.cost[:size], least)


def thin(points: Points, size: int) -> Points:
    """SPEA2's truncation, down to `size` points: of the nearest two, drop the one whose other neighbour is
    nearer. Distances are scaled by the front's extent, and its two ends stay."""
    index = jnp.arange(len(points.cost))

    def drop_one(points: Points) -> Points:
        filled = jnp.isfinite(points.cost)
        squares = []
        for values in (points.utilization, -points.cost):
            values = jnp.where(filled, values, values[0])
            steps = jnp.diff(values) / (values.max() - values[0])
            squares.append(product(steps, steps))
        gaps = jnp.where(filled[1:], squares[0] + squares[1], jnp.inf)
        gaps = jnp.pad(gaps, 1, constant_values=jnp.inf)  # gaps[k] lies between the points k − 1 and k
        right = gaps.argmin()
        dropped = right - (gaps[right - 1] <= gaps[right + 1])
        return _moved(points, index + (index >= dropped))

    return jax.lax.while_loop(lambda points: jnp.isfinite(points.cost[size]), drop_one, points)


def to_front(archive: Archive, problem: AllocationProblem, evaluations: ArrayLike) -> Front:
    """The result of a run, from an archive of allocations."""
    cost = archive.cost * problem.cost_unit
    # Scaling may round two costs to one float, and then the second point is dominated.
    cheaper = cost < jnp.append(jnp.float32(jnp.inf), cost[:-1])
    return Front(
        allocations=archive.members[problem.position].T.astype(jnp.int32),
        objectives=jnp.stack([archive.utilization, cost], axis=1),
        valid=cheaper & (archive.violation == 0),
        violation=archive.violation,
        evaluations=jnp.asarray(evaluations, jnp.float32),
    )


def _insert(points: Points, new: Points) -> Points:
    """Put in a point that none dominates. Those that it dominates lie in one run, which closes up."""
    index = jnp.arange(len(points.cost))
    start = (points.utilization < new.utilization).sum()
    end = ((points.cost >= new.cost) & jnp.isfinite(points.cost)).sum()
    points = _moved(points, jnp.where(index <= start, index, index - start - 1 + end))
    return jax.tree.map(lambda value, values: jnp.where(index == start, value, values), new, points)


def _moved(points: Points, index: Array) -> Points:
    """points[index], with empty slots for indices past the end."""
    inside = index < len(index)
    utilization, cost, source = (take(values, jnp.where(inside, index, 0)) for values in points)
    return Points(jnp.where(inside, utilization, jnp.inf), jnp.where(inside, cost, jnp.inf), source)
