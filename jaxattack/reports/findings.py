"""What one attack found on a set of images, in the terms of the AS-ES paper's tables and figures."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxattack.driver.results import AttackResult

MEASURES = ("queries", "l0", "l1", "l2", "linf", "ssim")


def measures(columns: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Counts, the success rate (ASR), and means over the successes, from an attack's or a sweep's columns.

    The rate is a share of the rightly classified images that were finished. NaN stands for a mean of nothing.
    """
    success = np.asarray(columns["success"], bool)
    attacked = int(np.sum(np.asarray(columns["correct"], bool) & (columns["status"] != "interrupted")))
    means = {
        f"mean_{name}": float(columns[name][success].mean()) if success.any() else np.nan for name in MEASURES
    }
    rate = int(success.sum()) / attacked if attacked else np.nan
    return {"attacked": attacked, "successes": int(success.sum()), "success_rate": rate, **means}


def success_curve(result: AttackResult, budget: int) -> dict[str, np.ndarray]:
    """The success rate after each count of queries at which it rose, from 0 queries to the budget."""
    costs = np.sort(result.queries[result.success])
    queries = np.unique([0, *costs, budget])
    attacked = max(measures(result.columns())["attacked"], 1)
    return {"queries": queries, "success_rate": np.searchsorted(costs, queries, "right") / attacked}


def changed_pixels(result: AttackResult, images: np.ndarray) -> np.ndarray:
    """Which pixels (N, H, W) each success changed; none where the attack failed."""
    return (result.adversarial != images).any(-1) & result.success[:, None, None]
