"""The best that a run has seen: the non-dominated points among those of least violation.

Until something is feasible it so holds the least-violating candidates. There are two ways to admit new ones.
`offer` is for two objectives and fronts of few points, such as those of allocations: points sorted by one
objective are sorted by the other, and each one's nearest neighbour is next to it, so nothing sorts.
`offer_in_batches` is for any number of objectives, and for fronts that fill the archive.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxopt_ima.algorithms.base import Front
from jaxopt_ima.algorithms.truncation import covers, extent, squared_length, truncate
from jaxopt_ima.problems.arrays import first_true, order_by, over_pairs, product, take
from jaxopt_ima.problems.base import Objectives, Problem, Scores
from jaxsweep.devices import device_plan

_BATCHES_TO_FILL = 4  # a batch is this part of the archive: few rounds, and few more pairs to compare
_COVERED, _COVERING = -2, -1


class Archive(NamedTuple):
    """Filled slots come first; the others have infinite objectives. `offer` keeps the first one rising."""

    members: Array  # (D, size) candidates, or their genes
    objectives: Objectives  # M × (size,)
    violation: Array  # of every member
    spacing: Array  # the squared distance at which `offer_in_batches` last dropped a point


class Points(NamedTuple):
    """Distinct non-dominated points by rising first objective, each with the index that it came from."""

    first: Array
    second: Array
    source: Array


def empty_archive(size: int, variables: int, dtype: DTypeLike = jnp.int32, objectives: int = 2) -> Archive:
    """An archive with `size` slots."""
    nothing = jnp.full(size, jnp.inf, jnp.float32)
    return Archive(jnp.zeros((variables, size), dtype), (nothing,) * objectives, nothing[0], jnp.float32(0))


def offer(archive: Archive, candidates: Array, scores: Scores) -> Archive:
    """Admit the best of `candidates` (D, P) with two objectives; about linear in P.

    Few candidates are new, so a CPU admits them one at a time. An accelerator, which would wait for each turn
    of that loop, merges them all at once unless some point must be dropped. The result is the same.
    """
    size, violation = archive.members.shape[1], scores.violation
    least, (first, second) = _still_held(archive, violation)
    (new_first, new_second), at_once = scores.objectives, device_plan().accelerator
    # Of the members whose first objective is no higher than a candidate's, the last has the least second.
    no_higher = jnp.searchsorted(first, new_first, "right", method="sort" if at_once else "scan")
    covered = take(jnp.append(jnp.float32(jnp.inf), second), no_higher) <= new_second
    index = jnp.arange(len(violation))

    def admit_one(carry: tuple[Points, Array]) -> tuple[Points, Array]:
        points, waiting = carry
        best_first = jnp.where(waiting, new_first, jnp.inf).min()
        tied = waiting & (new_first == best_first)
        best_second = jnp.where(tied, new_second, jnp.inf).min()
        chosen = jnp.where(tied & (new_second == best_second), index, 0).max()
        points = _insert(points, Points(best_first, best_second, size + chosen))
        return thin(points, size), waiting & (new_second < best_second)

    spare = Points(jnp.float32(jnp.inf), jnp.float32(jnp.inf), jnp.int32(0))
    points = jax.tree.map(jnp.append, Points(first, second, jnp.arange(size)), spare)
    waiting = (violation == least) & jnp.isfinite(least) & ~covered
    if at_once:
        points, waiting = _merged(points, scores.objectives, waiting)
    points, _ = jax.lax.while_loop(lambda carry: carry[1].any(), admit_one, (points, waiting))
    members = _gathered(archive.members, candidates, points.source[:size])
    return Archive(members, (points.first[:size], points.second[:size]), least, archive.spacing)


def offer_in_batches(archive: Archive, candidates: Array, scores: Scores) -> Archive:
    """Admit the best of `candidates` (D, P), with a fixed number of array operations a batch; linear in P.

    A candidate waits for its batch only if it dominates a member, there is room, or it lies farther from
    every member than the last point that truncation dropped. Once a run has settled, one batch holds all of
    those.
    """
    size, violation = archive.members.shape[1], scores.violation
    least, held = _still_held(archive, violation)
    filled = jnp.isfinite(held[0])
    scales = [1 / extent(values, filled)[1] for values in held]

    def judge(old: Objectives, new: Objectives) -> Array:
        steps = [(theirs - mine) * scale for theirs, mine, scale in zip(old, new, scales)]
        distance = squared_length(steps).view(jnp.int32)
        return jnp.where(
            covers(old, new), _COVERED, jnp.where(covers(new, old) & (old[0] < jnp.inf), _COVERING, distance)
        ).min(1)

    verdict = over_pairs(judge, held, scores.objectives).min(0)
    welcome = (verdict == _COVERING) | (verdict >= jnp.where(filled[-1], archive.spacing.view(jnp.int32), 0))
    waiting = (violation == least) & jnp.isfinite(least) & welcome
    queue, count = first_true(waiting, len(waiting)), waiting.sum()
    batch = jnp.arange(min(-(-size // _BATCHES_TO_FILL), len(waiting)), dtype=jnp.int32)

    def admit(carry: tuple[Array, Objectives, Array, Array]) -> tuple[Array, Objectives, Array, Array]:
        done, held, source, spacing = carry
        chosen = take(queue, jnp.minimum(done + batch, len(queue) - 1))
        new = (jnp.where(done + batch < count, take(values, chosen), jnp.inf) for values in scores.objectives)
        pool = tuple(map(jnp.append, held, new))
        alive, dropped_at = truncate(pool, _undominated(pool, size), size)
        kept, filled = first_true(alive, size), jnp.arange(size) < alive.sum()
        held = tuple(jnp.where(filled, take(values, kept), jnp.inf) for values in pool)
        spacing = jnp.where(dropped_at > 0, dropped_at, spacing)
        return done + len(batch), held, take(jnp.append(source, size + chosen), kept), spacing

    start = jnp.int32(0), held, jnp.arange(size, dtype=jnp.int32), archive.spacing
    _, held, source, spacing = jax.lax.while_loop(lambda carry: carry[0] < count, admit, start)
    return Archive(_gathered(archive.members, candidates, source), held, least, spacing)


def in_order(archive: Archive) -> Archive:
    """The archive by rising first objective."""
    order = order_by(archive.objectives[:1])
    members, objectives = jax.tree.map(lambda values: take(values, order), archive[:2])
    return archive._replace(members=members, objectives=objectives)


def thin(points: Points, size: int) -> Points:
    """SPEA2's truncation, down to `size` points: of the nearest two, drop the one whose other neighbour is
    nearer. Distances are scaled by the front's extent, and its two ends stay."""
    index = jnp.arange(len(points.second))

    def drop_one(points: Points) -> Points:
        filled = jnp.isfinite(points.second)
        squares = []
        for values in (points.first, -points.second):
            values = jnp.where(filled, values, values[0])
            steps = jnp.diff(values) / (values.max() - values[0])
            squares.append(product(steps, steps))
        gaps = jnp.where(filled[1:], squares[0] + squares[1], jnp.inf)
        gaps = jnp.pad(gaps, 1, constant_values=jnp.inf)  # gaps[k] lies between the points k − 1 and k
        right = gaps.argmin()
        dropped = right - (gaps[right - 1] <= gaps[right + 1])
        return _moved(points, index + (index >= dropped))

    return jax.lax.while_loop(lambda points: jnp.isfinite(points.second[size]), drop_one, points)


def to_front(archive: Archive, problem: Problem, evaluations: ArrayLike) -> Front:
    """The result of a run, from an archive of candidates that is in order."""
    objectives = [values * unit for values, unit in zip(archive.objectives, problem.objective_units)]
    valid = jnp.isfinite(objectives[0]) & (archive.violation == 0)
    if len(objectives) == 2:  # scaling may round two values to one float, and then one point is dominated
        valid &= objectives[1] < jnp.append(jnp.float32(jnp.inf), objectives[1][:-1])
    return Front(
        variables=problem.to_rows(archive.members),
        objectives=jnp.stack(objectives, axis=1),
        valid=valid,
        violation=archive.violation,
        evaluations=jnp.asarray(evaluations, jnp.float32),
    )


def _still_held(archive: Archive, violation: Array) -> tuple[Array, Objectives]:
    """The least violation so far, and the members' objectives, emptied if a candidate violates less."""
    least = jnp.minimum(violation.min(), archive.violation)
    return least, tuple(jnp.where(least < archive.violation, jnp.inf, each) for each in archive.objectives)


def _gathered(members: Array, candidates: Array, source: Array) -> Array:
    """The columns `source` of the members followed by the candidates."""
    size = members.shape[1]
    kept = take(members, jnp.minimum(source, size - 1))
    return jnp.where(source[None] < size, kept, take(candidates, jnp.maximum(source - size, 0)))


def _undominated(pool: Objectives, size: int) -> Array:
    """Which filled places no other covers, given that the first `size` cover none of one another. Of equal
    points the first stays."""
    index = jnp.arange(len(pool[0]))

    def any_beats(others: Objectives, own: Objectives) -> Array:
        earlier, pairs = others[-1] < own[-1], (others[:-1], own[:-1])
        return (covers(*pairs) & (earlier | ~covers(*pairs[::-1]))).sum(1, dtype=jnp.int32)

    def beaten(by: slice, own: slice) -> Array:
        parts = (tuple(values[part] for values in (*pool, index)) for part in (by, own))
        return over_pairs(any_beats, *parts).sum(0) > 0

    old, new = slice(size), slice(size, None)
    return jnp.isfinite(pool[0]) & ~jnp.append(beaten(new, old), beaten(slice(None), new))


def _merged(points: Points, new: Objectives, waiting: Array) -> tuple[Points, Array]:
    """The points with the `waiting` ones merged in, and none left; or both unchanged, if room is short."""
    size = len(points.first) - 1
    offered = Points(
        *(jnp.where(waiting, values, jnp.inf) for values in new), size + jnp.arange(len(waiting))
    )  # type: ignore[call-arg]
    first, second, source = map(jnp.append, points, offered)
    first, second, source = jax.lax.sort(
        (first, second, -source), num_keys=3
    )  # of equal candidates, the last
    kept = second < jnp.append(jnp.float32(jnp.inf), jax.lax.cummin(second)[:-1])
    fits = jnp.isfinite(points.first).sum() + (kept & (-source >= size)).sum() <= size
    index = jnp.where(jnp.arange(size + 1) < kept.sum(), first_true(kept, size + 1), len(kept))
    merged = _moved(Points(first, second, -source), index)
    return jax.tree.map(lambda new, old: jnp.where(fits, new, old), merged, points), waiting & ~fits


def _insert(points: Points, new: Points) -> Points:
    """Put in a point that none dominates. Those that it dominates lie in one run, which closes up."""
    index = jnp.arange(len(points.second))
    start = (points.first < new.first).sum()
    end = ((points.second >= new.second) & jnp.isfinite(points.second)).sum()
    points = _moved(points, jnp.where(index <= start, index, index - start - 1 + end))
    return jax.tree.map(lambda value, values: jnp.where(index == start, value, values), new, points)


def _moved(points: Points, index: Array) -> Points:
    """points[index], with empty slots for indices past the end."""
    inside = index < len(points.first)
    first, second, source = (take(values, jnp.where(inside, index, 0)) for values in points)
    return Points(jnp.where(inside, first, jnp.inf), jnp.where(inside, second, jnp.inf), source)
