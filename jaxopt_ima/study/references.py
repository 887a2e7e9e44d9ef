"""Reference fronts that a user supplies: `{"tasks": [[utilization, cost], ...], "partitions": [...]}`.

A problem has the one level "problem".
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxopt_ima.spec.level import LEVELS
from jaxsweep.errors import InputError, suggest


def checked_references(
    fronts: Mapping[str, Any], source: str, objectives: int | None = None
) -> dict[str, np.ndarray]:
    """Each level's points as (m, M) floats. `source` starts the message about a fault.

    `objectives` is M for a problem, and None for a system.
    """
    checked, levels = {}, ["problem"] if objectives else list(LEVELS)
    wanted = f"rows of {objectives} objectives" if objectives else "[utilization, cost] pairs, none negative"
    for level, points in fronts.items():
        if level not in levels:
            raise InputError(f"{source}: there is no level {level!r}: {suggest(str(level), levels)}")
        try:
            front = np.array(points, float)
        except (TypeError, ValueError):
            front = np.zeros(0)
        sound = np.isfinite(front).all() and (objectives or (front >= 0).all())
        if front.shape[1:] != (objectives or 2,) or not len(front) or not sound:
            raise InputError(f"{source}: {level} must be a list of {wanted}")
        checked[level] = front
    return checked
