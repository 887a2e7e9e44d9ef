"""MW1–14, of Ma and Wang, "Evolutionary Constrained Multiobjective Optimization: Test Suite Construction and
Performance Comparisons" (2019), with 15 variables. a, b and c are the objectives."""

import functools
from collections.abc import Sequence
from math import pi, sqrt
from typing import Any

from jaxopt_ima.problems.suites.definition import Definition, Formula
from jaxopt_ima.problems.suites.unconstrained import sphere


def _biased(xp: Any, x: Any, positions: int) -> Sequence[Any]:
    """g₁."""
    count = len(x)
    offset = x[positions:] ** (count - positions - 1) - 0.5 - xp.arange(positions, count) / (2 * count)
    return *x[:positions], 1 + (1 - xp.exp(-10 * offset**2)).sum()


def _multimodal(xp: Any, x: Any, positions: int) -> Sequence[Any]:
    """g₂."""
    count = len(x)
    z = 1 - xp.exp(-10 * (x[positions:] - xp.arange(positions, count) / count) ** 2)
    return *x[:positions], 1 + (0.1 / count * z**2 + 1.5 - 1.5 * xp.cos(2 * pi * z)).sum()


def _linked(xp: Any, x: Any, positions: int) -> Sequence[Any]:
    """g₃."""
    return *x[:positions], 1 + 2 * ((x[positions:] + (x[positions - 1 : -1] - 0.5) ** 2 - 1) ** 2).sum()


def _line(slope: float) -> Formula:
    return lambda xp, x, g: (x, g - slope * x)


def _arc(squared_radius: float) -> Formula:
    return lambda xp, x, g: (g * x, g * xp.sqrt(xp.maximum(squared_radius - x**2, 0)))


def _ripple(xp: Any, waves: float, a: Any, b: Any) -> Any:
    return xp.sin(waves * pi * sqrt(2) * (b - a))


def _mw3(xp: Any, a: Any, b: Any) -> Sequence[Any]:
    ripple = _ripple(xp, 0.75, a, b)
    return a + b - 1.05 - 0.45 * ripple**6, 0.85 - a - b + 0.3 * ripple**2


def _mw5(xp: Any, a: Any, b: Any) -> Sequence[Any]:
    angle, square = xp.arctan2(b, a), a**2 + b**2
    wave = xp.sin(6 * (pi / 2 - 2 * abs(angle - pi / 4)) ** 3)
    outer = 1.7 - 0.2 * xp.sin(2 * angle)
    return square - outer**2, (1 + 0.5 * wave) ** 2 - square, (1 - 0.45 * wave) ** 2 - square


def _mw6(xp: Any, a: Any, b: Any) -> Sequence[Any]:
    wave = xp.cos(6 * xp.arctan2(b, a) ** 4) ** 10
    return ((a / (1 + 0.15 * wave)) ** 2 + (b / (1 + 0.75 * wave)) ** 2 - 1,)


def _mw7(xp: Any, a: Any, b: Any) -> Sequence[Any]:
    wave, square = xp.sin(4 * xp.arctan2(b, a)), a**2 + b**2
    return square - (1.2 + 0.4 * wave**16) ** 2, (1.15 - 0.2 * wave**8) ** 2 - square


def _mw8(xp: Any, a: Any, b: Any, c: Any) -> Sequence[Any]:
    elevation = xp.arctan2(c, xp.sqrt(a**2 + b**2))
    return (a**2 + b**2 + c**2 - (1.25 - 0.5 * xp.sin(6 * elevation) ** 2) ** 2,)


def _mw9(xp: Any, a: Any, b: Any) -> Sequence[Any]:
    first = (1 - 0.64 * a**2 - b) * (1 - 0.36 * a**2 - b)
    return (xp.minimum(first, (1.35**2 - (a + 0.35) ** 2 - b) * (1.15**2 - (a + 0.15) ** 2 - b)),)


def _parabolas(*bands: tuple[float, ...]) -> Formula:
    """Constraints sign · (p − q a² − b)(r − s a² − b), from (sign, p, q, r, s)."""
    return lambda xp, a, b: [sign * (p - q * a**2 - b) * (r - s * a**2 - b) for sign, p, q, r, s in bands]


def _mw10_split(xp: Any, x: Any) -> Sequence[Any]:
    return x[0] ** len(x), _multimodal(xp, x, 1)[1]


def _mw12(xp: Any, a: Any, b: Any) -> Sequence[Any]:
    def line(height: float, slope: float, width: float) -> Any:
        return height - slope * a - b + 0.08 * xp.sin(2 * pi * (b / height - a / width))

    return -line(1, 0.625, 1.6) * line(1.4, 0.875, 1.6), line(1, 0.8, 1.5) * line(1.8, 1.125, 1.6)


def _mw13(xp: Any, a: Any, b: Any) -> Sequence[Any]:
    room = 5 - 0.5 * xp.sin(3 * pi * a) - b
    return -(room - 1 - a - a**2 / 2) * (room - 1 - 0.7 * a), (room - xp.exp(a)) * (room - 1 - 0.4 * a)


def _mw14_objectives(xp: Any, x: Any, y: Any, g: Any) -> Sequence[Any]:
    return x, y, g / 2 * sum(6 - xp.exp(each) - 1.5 * xp.sin(1.1 * pi * each**2) for each in (x, y))


def _mw14(xp: Any, a: Any, b: Any, c: Any) -> Sequence[Any]:
    return (c - sum(5.1 - each - each**2 / 2 - 1.5 * xp.sin(1.1 * pi * each**2) for each in (a, b)) / 2,)


def _mw(
    distance: Formula,
    objectives: Formula,
    constraints: Formula,
    upper: float = 1,
    positions: int = 1,
    **more: Any,
) -> Definition:
    split = functools.partial(distance, positions=positions)
    return Definition(
        15, split, objectives, constraints, positions, ((0, 0), (upper, upper)), (0, upper), **more
    )


SUITE = {
    "mw1": _mw(_biased, _line(0.85), lambda xp, a, b: (a + b - 1 - 0.5 * _ripple(xp, 2, a, b) ** 8,)),
    "mw2": _mw(_multimodal, _line(1), lambda xp, a, b: (a + b - 1 - 0.5 * _ripple(xp, 3, a, b) ** 8,)),
    "mw3": _mw(_linked, _line(1), _mw3),
    "mw4": _mw(
        _biased,
        lambda xp, x, y, g: (g * (1 - x) * (1 - y), g * (1 - x) * y, g * x),
        lambda xp, a, b, c: (a + b + c - 1 - 0.4 * xp.sin(2.5 * pi * (c - a - b)) ** 8,),
        positions=2,
    ),
    "mw5": _mw(_biased, _arc(1), _mw5),
    "mw6": _mw(_multimodal, _arc(1.21), _mw6, upper=1.1),
    "mw7": _mw(_linked, _arc(1), _mw7),
    "mw8": _mw(_multimodal, sphere, _mw8, positions=2),
    "mw9": _mw(_biased, lambda xp, x, g: (g * x, g * (1 - x**0.6)), _mw9),
    "mw10": Definition(
        15,
        _mw10_split,
        lambda xp, x, g: (g * x, g * (1 - x**2)),
        _parabolas((-1, 2, 4, 2, 8), (1, 2, 2, 2, 16), (1, 1, 1, 1.2, 1.2)),
    ),
    "mw11": _mw(
        _linked,
        _arc(2),
        _parabolas(
            (-1, 3, 1, 3, 2), (1, 3, 0.625, 3, 7), (-1, 1.62, 0.18, 1.125, 0.125), (1, 2.07, 0.23, 0.63, 0.07)
        ),
        upper=sqrt(2),
        extra=((1, 1),),
    ),
    "mw12": _mw(
        _biased,
        lambda xp, x, g: (g * x, g * (0.85 - 0.8 * x - 0.08 * abs(xp.sin(3.2 * pi * x)))),
        _mw12,
        extra=((0, 1),),
    ),
    "mw13": _mw(
        _multimodal,
        lambda xp, x, g: (g * x, g * (5 - xp.exp(x) - 0.5 * abs(xp.sin(3 * pi * x)))),
        _mw13,
        upper=1.5,
    ),
    "mw14": _mw(_linked, _mw14_objectives, _mw14, upper=1.5, positions=2),
}
