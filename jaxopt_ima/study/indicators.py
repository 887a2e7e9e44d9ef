"""How good a front is. Both objectives are minimised; any leading axes are runs."""

import numpy as np
from numpy.typing import ArrayLike

REFERENCE = 1.1  # of the hypervolume, in both scaled objectives


def hypervolume(objectives: ArrayLike, valid: ArrayLike, best: ArrayLike, worst: ArrayLike) -> np.ndarray:
    """The area that the `valid` (..., n) rows of `objectives` (..., n, 2) dominate: 0 for none, 1.21 at most.

    Each objective is scaled so that `best` (2,) is 0 and `worst` (2,) is 1; where those are equal it is only
    shifted. The reference point is (1.1, 1.1).
    """
    extent = np.subtract(worst, best, dtype=float)
    scaled = (np.asarray(objectives, float) - best) / np.where(extent > 0, extent, 1)
    scaled = np.where(np.asarray(valid)[..., None], np.minimum(scaled, REFERENCE), REFERENCE)
    scaled = np.take_along_axis(scaled, scaled[..., :1].argsort(axis=-2), axis=-2)
    widths = np.diff(scaled[..., 0], append=REFERENCE)
    return (widths * (REFERENCE - np.minimum.accumulate(scaled[..., 1], axis=-1))).sum(axis=-1)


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
    """The distinct non-dominated rows of (n, 2), by rising first objective."""
    points = np.reshape(np.asarray(objectives, float), (-1, 2))
    points = points[np.lexsort(points.T[::-1])]
    return points[points[:, 1] < np.minimum.accumulate(np.append(np.inf, points[:, 1]))[:-1]]
