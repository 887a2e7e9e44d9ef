"""LIR-CMOP1–14, of Fan et al., "An Improved Epsilon Constraint-handling Method in MOEA/D for CMOPs with Large
Infeasible Regions" (2019), with 30 variables, as PlatEMO states them since 2023. a and b are the objectives.

The first twelve have a distance for each objective; their fronts are found along rays.
"""

from collections.abc import Callable, Sequence
from math import pi, sqrt
from typing import Any

from jaxopt_ima.problems.suites.definition import Definition, Formula
from jaxopt_ima.problems.suites.unconstrained import sphere

Curve = Callable[[Any], Any]
Ellipse = tuple[float, float, float, float]  # its centre, and the scales of its two axes
_VARIABLES, _RADIUS, _SHIFT = 30, 1.7057, 0.7057
_BAND = 0.5, 0.51  # in which both distances of the first four must lie


def _concave(x: Any) -> Any:
    return 1 - x**2


def _convex(x: Any) -> Any:
    return 1 - x**0.5


def _distances(xp: Any, x: Any, graded: bool) -> tuple[Any, Any]:
    """g₁ of the odd variables from the third, and g₂ of the even ones."""
    angles = pi / 2 * x[0] * (xp.arange(1, len(x) + 1) / len(x) if graded else xp.ones(len(x)))
    return ((x[2::2] - xp.sin(angles[2::2])) ** 2).sum(), ((x[1::2] - xp.cos(angles[1::2])) ** 2).sum()


def _outside(ellipses: Sequence[Ellipse], a: Any, b: Any) -> list[Any]:
    """Constraints that keep a point out of ellipses, which are turned by −45°."""
    return [
        0.1 - ((a - p + b - q) / short) ** 2 / 2 - ((b - q - a + p) / long) ** 2 / 2
        for p, q, short, long in ellipses
    ]


def _banded(curve: Curve, gaps: bool) -> Definition:
    def position(xp: Any, x: Any) -> list[Any]:
        return [0.5 - xp.sin(20 * pi * x)] if gaps else []

    def evaluate(xp: Any, x: Any) -> Sequence[Any]:
        first, second = _distances(xp, x, graded=False)
        bands = [(_BAND[0] - g) * (_BAND[1] - g) for g in (first, second)]
        return (x[0] + first, curve(x[0]) + second), bands + position(xp, x[0])

    def front(xp: Any, x: Any, g: Any) -> Sequence[Any]:
        return x + _BAND[0], curve(x) + _BAND[0]

    return Definition(_VARIABLES, None, front, lambda xp, a, b: position(xp, a - _BAND[0]), evaluate=evaluate)


def _with_two_distances(objectives: Formula, front: Formula, constraints: Formula) -> Definition:
    def evaluate(xp: Any, x: Any) -> Sequence[Any]:
        found = objectives(x[0], *_distances(xp, x, graded=True))
        return found, constraints(xp, *found)

    return Definition(_VARIABLES, None, front, constraints, evaluate=evaluate)


def _shifted(curve: Curve, *ellipses: Ellipse) -> Definition:
    return _with_two_distances(
        lambda x, first, second: (x + 10 * first + _SHIFT, curve(x) + 10 * second + _SHIFT),
        lambda xp, x, g: (g * x + _SHIFT, g * curve(x) + _SHIFT),
        lambda xp, a, b: _outside(ellipses, a, b),
    )


def _stretched(curve: Curve, ellipse: Ellipse, height: float) -> Definition:
    return _with_two_distances(
        lambda x, first, second: (_RADIUS * x * (10 * first + 1), _RADIUS * curve(x) * (10 * second + 1)),
        lambda xp, x, g: (_RADIUS * g * x, _RADIUS * g * curve(x)),
        lambda xp, a, b: [
            *_outside([ellipse], a, b),
            height - (a + b) / sqrt(2) + xp.sin(4 * pi * (a - b) / sqrt(2)),
        ],
    )


def _shells(*shells: tuple[float, float]) -> Definition:
    """Three objectives, kept out of spherical shells between two squared radii."""
    return Definition(
        _VARIABLES,
        lambda xp, x: (x[0], x[1], 1 + 10 / _RADIUS * ((x[2:] - 0.5) ** 2).sum()),
        lambda xp, x, y, g: sphere(xp, x, y, _RADIUS * g),
        lambda xp, a, b, c: [
            (a**2 + b**2 + c**2 - far) * (near - a**2 - b**2 - c**2) for near, far in shells
        ],
        positions=2,
    )


_THREE_ELLIPSES = (1.2, 1.2, 2, 6), (2.25, 2.25, 2.5, 12), (3.5, 3.5, 2.5, 10)
SUITE = {
    "lircmop1": _banded(_concave, gaps=False),
    "lircmop2": _banded(_convex, gaps=False),
    "lircmop3": _banded(_concave, gaps=True),
    "lircmop4": _banded(_convex, gaps=True),
    "lircmop5": _shifted(_convex, (1.6, 1.6, 2, 4), (2.5, 2.5, 2, 8)),
    "lircmop6": _shifted(_concave, (1.8, 1.8, 2, 8), (2.8, 2.8, 2, 8)),
    "lircmop7": _shifted(_convex, *_THREE_ELLIPSES),
    "lircmop8": _shifted(_concave, *_THREE_ELLIPSES),
    "lircmop9": _stretched(_concave, (1.4, 1.4, 1.5, 6), 2),
    "lircmop10": _stretched(_convex, (1.1, 1.2, 2, 4), 1),
    "lircmop11": _stretched(_convex, (1.2, 1.2, 1.5, 5), 2.1),
    "lircmop12": _stretched(_concave, (1.6, 1.6, 1.5, 6), 2.5),
    "lircmop13": _shells((4, 9), (3.24, 3.61)),
    "lircmop14": _shells((4, 9), (3.24, 3.61), (2.56, 3.0625)),
}
