"""How good a front is. All objectives are minimised; any leading axes are runs."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxsweep.errors import InputError

REFERENCE = 1.1  # of the hypervolume, in each scaled objective
_MOST_EXACT = 6  # objectives; the time of an exact hypervolume grows as a power of the points
_FEW_POINTS = 20  # which are measured exactly in any number of objectives
_DIRECTIONS = 2**16  # of the estimate beyond that


def hypervolume(objectives: ArrayLike, reference: ArrayLike, valid: ArrayLike = True) -> Any:
    """The volume that a front dominates, up to a reference point. More is better.

    Args:
        objectives: (..., n, M). Rows that are not finite, such as a front's empty ones, don't count.
        reference: (M,) a point worse than all that matter.
        valid: (..., n) the rows that count, such as `front.valid`.

    Returns:
        (...) in float64, and 0 where no row counts. It is exact up to 6 objectives or 20 points, and beyond
        that a quasi-Monte Carlo estimate. It is computed on the host, under `jit` and `vmap` too.

    >>> import jaxopt_ima as ima
    >>> float(ima.hypervolume([[1, 3], [2, 1]], reference=[4, 4]))
    7.0
    """
    return _on_host(_hypervolume, objectives, reference, valid, "reference", 1)


def igd(objectives: ArrayLike, front: ArrayLike, valid: ArrayLike = True) -> Any:
    """The inverted generational distance: the mean distance from a reference front to the nearest found
    point.

    Args:
        objectives: (..., n, M). Rows that are not finite, such as a front's empty ones, don't count.
        front: (m, M), such as a benchmark's `front`.
        valid: (..., n) the rows that count, such as `front.valid`.

    Returns:
        (...) Euclidean and unscaled, in float64; infinite where no row counts. It is computed on the host,
        under `jit` and `vmap` too.

    >>> import jaxopt_ima as ima
    >>> float(ima.igd([[0, 1]], front=[[0, 1], [0, 4]]))
    1.5
    """
    return _on_host(_igd, objectives, front, valid, "front", 2)


def scaled_hypervolume(
    objectives: ArrayLike, valid: ArrayLike, best: ArrayLike, worst: ArrayLike
) -> np.ndarray:
    """The hypervolume once `best` (M,) is scaled to 0 and `worst` (M,) to 1, with the reference point at 1.1.

    An objective in which the two are equal is only shifted.
    """
    extent = np.subtract(worst, best, dtype=float)
    scaled = (np.asarray(objectives, float) - best) / np.where(extent > 0, extent, 1)
    return hypervolume(scaled, np.full(len(extent), REFERENCE), valid)


def gap(objectives: ArrayLike, valid: ArrayLike, reference: ArrayLike) -> np.ndarray:
    """How far the `valid` rows miss the `reference` front (m, 2): 0.1 is 10%, and no row is infinitely far.

    Over the reference points, the largest of the least factor by which some row misses that point in its
    worse objective, minus 1.
    """
    found = np.where(np.asarray(valid)[..., None], np.asarray(objectives, float), np.inf)
    factors = []
    for point in np.asarray(reference, float):
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = np.where(found == point, 1, found / point)
        factors.append(ratios.max(axis=-1).min(axis=-1, initial=np.inf))
    return np.max(factors, axis=0) - 1


def non_dominated(objectives: ArrayLike) -> np.ndarray:
    """The distinct non-dominated rows of (n, M), by rising first objective. No rows at all give (0, 2)."""
    points = np.asarray(objectives, float)
    points = np.unique(points.reshape(-1, points.shape[-1] if points.ndim > 1 else 2), axis=0)
    if points.shape[1] <= 2:
        return points[points[:, -1] < np.minimum.accumulate(np.append(np.inf, points[:, -1]))[:-1]]
    from moocore import is_nondominated

    return points[is_nondominated(points)] if len(points) else points


def _on_host(
    indicator: Callable[..., Any], objectives: Any, other: Any, valid: Any, name: str, rank: int
) -> Any:
    """`indicator` of the points, with infinity in the rows that don't count, and of `other`."""
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((objectives, other, valid)))
    xp: Any = jax.numpy if traced else np
    objectives, other, valid = map(xp.asarray, (objectives, other, valid))
    if objectives.ndim < 2 or other.ndim != rank or other.shape[-1] != objectives.shape[-1] or not other.size:
        wanted = "(m, M)" if rank == 2 else "(M,)"
        raise InputError(
            f"objectives must be (..., n, M) and {name} {wanted}, not {objectives.shape} and {other.shape}"
        )

    def compute(objectives: Any, other: Any, valid: Any) -> Any:
        points, other = np.asarray(objectives, float), np.asarray(other, float)
        if not np.isfinite(other).all():
            raise InputError(f"{name} must be finite")
        counted = np.asarray(valid, bool) & np.isfinite(points).all(-1)
        return indicator(np.where(counted[..., None], points, np.inf), other)[()]

    if not traced:
        return compute(objectives, other, valid)
    result = jax.ShapeDtypeStruct(objectives.shape[:-2], np.float32)
    return jax.pure_callback(
        lambda *given: np.float32(compute(*given)), result, objectives, other, valid, vmap_method="sequential"
    )


def _hypervolume(points: np.ndarray, reference: np.ndarray) -> np.ndarray:
    if len(reference) == 1:
        return reference[0] - points[..., 0].min(-1, initial=reference[0])
    if len(reference) == 2:  # all runs at once
        points = np.minimum(points, reference)
        points = np.take_along_axis(points, points[..., :1].argsort(axis=-2), axis=-2)
        widths = np.diff(points[..., 0], append=reference[0])
        return np.asarray((widths * (reference[1] - np.minimum.accumulate(points[..., 1], axis=-1))).sum(-1))
    import moocore

    def one(own: np.ndarray) -> float:
        if not len(own := own[(own < reference).all(1)]):
            return 0.0
        if len(reference) <= _MOST_EXACT or len(own) <= _FEW_POINTS:
            return moocore.hypervolume(own, ref=reference)
        return moocore.hv_approx(own, ref=reference, nsamples=_DIRECTIONS)

    return _each(one, points)


def _igd(points: np.ndarray, front: np.ndarray) -> np.ndarray:
    from scipy.spatial.distance import cdist

    def one(own: np.ndarray) -> float:
        squares = cdist(own[np.isfinite(own[:, 0])], front, "sqeuclidean")
        return np.sqrt(squares.min(0, initial=np.inf)).mean()

    return _each(one, points)


def _each(indicator: Callable[[np.ndarray], float], points: np.ndarray) -> np.ndarray:
    return np.reshape([indicator(points[run]) for run in np.ndindex(points.shape[:-2])], points.shape[:-2])
