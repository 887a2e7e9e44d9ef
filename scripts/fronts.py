"""Fronts as arrays (points, 2) of utilization and the level's second objective."""

import json

import numpy as np

from scripts import SHARED


def points(level):
    """The front of one level of a solution."""
    return np.reshape([(point.utilization, point.cost) for point in level.front], (-1, 2))


def known_fronts(name):
    """The best known front of each level of a shared system."""
    fronts = json.loads((SHARED / f"ima/{name}.front.json").read_text())
    return {level: np.array(fronts[level]) for level in ("tasks", "partitions")}
