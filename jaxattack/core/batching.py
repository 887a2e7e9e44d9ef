"""A function applied to more rows than fit in one call."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxsweep.ui.terminal import progress_bar

BATCH_VALUES = 128 * 32 * 32 * 3  # in a default batch: 128 CIFAR images, whose feature maps fit any device


def map_batches(
    function: Callable[[Any], Any],
    rows: Any,
    size: int | None = None,
    *,
    pad: bool = False,
    progress: str = "",
) -> np.ndarray:
    """`function` of all rows, a batch at a time.

    Args:
        function: from a NumPy batch (n, ...) to an array (n, ...).
        rows: an array (N, ...), or images that are read when sliced.
        size: the rows in a batch. By default, equal batches of at most `BATCH_VALUES` numbers.
        pad: fill the last batch with repeats, so that `function` sees one shape and compiles once.
        progress: the label of a progress bar; none is shown without one.

    Returns:
        The results, joined: (N, ...).
    """
    count, results = len(rows), []
    size = size or math.ceil(count / math.ceil(count / max(1, BATCH_VALUES // math.prod(rows.shape[1:]))))
    with progress_bar(progress, count, unit="images", show=bool(progress)) as advance:
        for first in range(0, count, size):
            batch = np.asarray(rows[first : first + size])
            whole = np.resize(batch, (size, *batch.shape[1:])) if pad else batch
            results.append(np.asarray(function(whole))[: len(batch)])
            advance(len(batch))
    return np.concatenate(results)
