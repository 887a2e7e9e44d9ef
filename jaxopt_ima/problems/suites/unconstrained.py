"""ZDT (Zitzler, Deb and Thiele 2000), and DTLZ1–4 (Deb et al. 2002) in three objectives."""

from collections.abc import Sequence
from math import pi
from typing import Any

from jaxopt_ima.problems.suites.definition import Definition

_ZDT6_LEAST = 0.2807753188  # of its first objective


def sphere(xp: Any, x: Any, y: Any, radius: Any) -> Sequence[Any]:
    """A point on an eighth of a sphere."""
    ring = radius * xp.cos(pi / 2 * x)
    return ring * xp.cos(pi / 2 * y), ring * xp.sin(pi / 2 * y), radius * xp.sin(pi / 2 * x)


def _mean(xp: Any, x: Any) -> Sequence[Any]:
    return x[0], 1 + 9 * x[1:].mean()


def _zdt4(xp: Any, x: Any) -> Sequence[Any]:
    return x[0], 1 + (10 + x[1:] ** 2 - 10 * xp.cos(4 * pi * x[1:])).sum()


def _zdt6(xp: Any, x: Any) -> Sequence[Any]:
    return 1 - xp.exp(-4 * x[0]) * xp.sin(6 * pi * x[0]) ** 6, 1 + 9 * x[1:].mean() ** 0.25


def _convex(xp: Any, x: Any, g: Any) -> Sequence[Any]:
    return x, g - xp.sqrt(x * g)


def _concave(xp: Any, x: Any, g: Any) -> Sequence[Any]:
    return x, g - x**2 / g


def _rastrigin(xp: Any, x: Any) -> Sequence[Any]:
    return x[0], x[1], 1 + 100 * (1 + (x[2:] - 0.5) ** 2 - xp.cos(20 * pi * (x[2:] - 0.5))).sum()


def _squares(xp: Any, x: Any) -> Sequence[Any]:
    return x[0], x[1], 1 + ((x[2:] - 0.5) ** 2).sum()


def _plane(xp: Any, x: Any, y: Any, g: Any) -> Sequence[Any]:
    return g / 2 * x * y, g / 2 * x * (1 - y), g / 2 * (1 - x)


SUITE = {
    "zdt1": Definition(30, _mean, _convex),
    "zdt2": Definition(30, _mean, _concave),
    "zdt3": Definition(30, _mean, lambda xp, x, g: (x, g - xp.sqrt(x * g) - x * xp.sin(10 * pi * x))),
    "zdt4": Definition(10, _zdt4, _convex, bounds=((0, -5), (1, 5))),
    "zdt6": Definition(10, _zdt6, _concave, span=(_ZDT6_LEAST, 1)),
    "dtlz1": Definition(7, _rastrigin, _plane, positions=2),
    "dtlz2": Definition(12, _squares, sphere, positions=2),
    "dtlz3": Definition(12, _rastrigin, sphere, positions=2),
    "dtlz4": Definition(12, lambda xp, x: (*x[:2] ** 100, _squares(xp, x)[2]), sphere, positions=2),
}
