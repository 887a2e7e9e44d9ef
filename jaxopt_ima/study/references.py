"""Reference fronts that a user supplies: `{"tasks": [[utilization, cost], ...], "partitions": [...]}`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxopt_ima.spec.level import LEVELS
from jaxsweep.errors import InputError, suggest


def checked_references(fronts: Mapping[str, Any], source: str) -> dict[str, np.ndarray]:
    """Each level's points as (m, 2) floats. `source` starts the message about a fault."""
    checked = {}
    for level, points in fronts.items():
        if level not in LEVELS:
            raise InputError(f"{source}: there is no level {level!r}: {suggest(str(level), LEVELS)}")
        try:
            front = np.array(points, float)
        except (TypeError, ValueError):
            front = np.zeros(0)
        if (
            front.ndim != 2
            or front.shape[1] != 2
            or not len(front)
            or not (np.isfinite(front) & (front >= 0)).all()
        ):
            raise InputError(f"{source}: {level} must be a list of [utilization, cost] pairs, none negative")
        checked[level] = front
    return checked
