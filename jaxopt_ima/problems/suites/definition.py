"""What the suites' problems have in common, and their fronts, found from that.

Each has *position* variables, which say where along the front a point lies, and a *distance* g ≥ 1 from it,
made of the other variables. Formulas take `xp`, NumPy or `jax.numpy`, so that fronts are found in float64.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

Formula = Callable[..., Sequence[Any]]
_SAMPLES = {1: 6001, 2: 181}  # along each position
_CELLS = {1: 700, 2: 40}  # along each objective; the front keeps a point in each
_STEPS = {1: 0.002, 2: 0.02}  # of the distance; finer than the thinnest feasible band
_FARTHEST = 4
_BISECTIONS = 30
_ROUNDING = 1e-12


def _none(*_: Any) -> Sequence[Any]:
    return ()


@dataclasses.dataclass(frozen=True, repr=False)
class Definition:
    """Calling it is `FunctionProblem`'s `evaluate`."""

    variables: int
    split: Any  # (xp, x) -> the positions, then the distance; None if there is `evaluate`
    objectives: Formula  # (xp, *positions, distance)
    constraints: Formula = _none  # (xp, *objectives)
    positions: int = 1
    bounds: tuple[tuple[float, float], ...] = ((0, 0), (1, 1))  # lower, upper; of positions and of the rest
    span: tuple[float, float] = (0, 1)  # of a position
    extra: tuple[tuple[float, ...], ...] = ()  # isolated points of the front, which no grid meets
    evaluate: Formula | None = None  # (xp, x) -> objectives, constraints, if the formulas give only the front

    def __call__(self, params: None, x: Array) -> Any:
        if self.evaluate:
            return self.evaluate(jnp, x)
        objectives = self.objectives(jnp, *self.split(jnp, x))
        return objectives, self.constraints(jnp, *objectives)


def reference_front(definition: Definition) -> np.ndarray:
    """The nearest feasible point at each position of a grid; of those, the non-dominated, evenly spaced."""
    from moocore import filter_dominated

    count = definition.positions
    # Chebyshev nodes, since many fronts are steep at their ends.
    line = np.interp(-np.cos(np.linspace(0, np.pi, _SAMPLES[count])), (-1, 1), definition.span)
    positions = np.reshape(np.meshgrid(*[line] * count), (count, -1))

    def feasible(positions: np.ndarray, distance: Any) -> np.ndarray:
        found = definition.constraints(np, *definition.objectives(np, *positions, distance))
        return np.reshape(found, (-1, positions.shape[1])).max(0, initial=0) <= _ROUNDING

    high = np.full(positions.shape[1], np.inf)
    for distance in np.arange(1, _FARTHEST, _STEPS[count]):
        if not len(left := np.flatnonzero(np.isinf(high))):
            break
        high[left[feasible(positions[:, left], distance)]] = distance
    positions, high = positions[:, np.isfinite(high)], high[np.isfinite(high)]
    low = np.maximum(high - _STEPS[count], 1)
    for _ in range(_BISECTIONS * bool((low < high).any())):
        inside = feasible(positions, middle := (low + high) / 2)
        low, high = np.where(inside, low, middle), np.where(inside, middle, high)
    points = np.transpose(definition.objectives(np, *positions, high))
    points = filter_dominated(np.vstack([points, *definition.extra]).round(12))
    points = points[np.argsort(points[:, 0])]
    places = (points - points.min(0)) / np.ptp(points, axis=0).max()
    if count == 1:  # a curve is cut by its length, so that its slope doesn't change the spacing
        places = np.linalg.norm(np.diff(places, axis=0, prepend=places[:1]), axis=1).cumsum()
    return points[np.unique(np.round(places * _CELLS[count]), axis=0, return_index=True)[1]]
