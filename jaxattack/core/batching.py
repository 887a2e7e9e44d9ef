"""A function applied to more rows than fit in one call."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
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
    streams: int = 1,
    progress: str = "",
) -> np.ndarray:
    """`function` of all rows, a batch at a time.

    Args:
        function: from a NumPy batch (n, ...) to an array (n, ...).
        rows: an array (N, ...), or images that are read when sliced.
        size: the rows in a batch. By default, equal batches of at most `BATCH_VALUES` numbers.
        pad: fill the last batch with repeats, so that `function` sees one shape and compiles once.
        streams: the batches in flight, each on a thread of its own.
        progress: the label of a progress bar; none is shown without one.

    Returns:
        The results, joined: (N, ...).
    """
    count, results = len(rows), []
    size = size or math.ceil(count / math.ceil(count / max(1, BATCH_VALUES // math.prod(rows.shape[1:]))))

    def run(first: int) -> np.ndarray:
        batch = np.asarray(rows[first : first + size])
        whole = np.resize(batch, (size, *batch.shape[1:])) if pad else batch
        return np.asarray(function(whole))[: len(batch)]

    with (
        progress_bar(progress, count, unit="images", show=bool(progress)) as advance,
        ThreadPoolExecutor(streams) as pool,
    ):
        # An error or Ctrl-C closes the pool's iterator, which cancels the batches that have not begun.
        for result in (pool.map if streams > 1 and count > size else map)(run, range(0, count, size)):
            results.append(result)
            advance(len(result))
    return np.concatenate(results)
