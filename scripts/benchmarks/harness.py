"""What a benchmark case reports, and how it is timed."""

import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax

LEAST_SECONDS = 1.5
_COMMANDS_CACHE = tempfile.TemporaryDirectory()


@dataclasses.dataclass(frozen=True)
class Row:
    """One solver on one piece of work. A case yields ours first, then its peers under the same `work`."""

    work: str
    solver: str
    first: float  # seconds of the first call, compilation included
    warm: float  # seconds of the fastest later call
    quality: str
    peer: bool = False


def timed(call: Callable[[], Any], repeats: int = 2) -> tuple[float, float, Any]:
    """Seconds of the first call and of the fastest later one, and the result.

    There are `repeats` later calls or, unless that is 0, as many as fill `LEAST_SECONDS`.
    """
    seconds: list[float] = []
    while len(seconds) <= repeats or (repeats and sum(seconds[1:]) < LEAST_SECONDS):
        start = time.perf_counter()
        result = jax.block_until_ready(call())
        seconds.append(time.perf_counter() - start)
    return seconds[0], min(seconds[1:] or seconds), result


def command(package: str, *arguments: object) -> str:
    """Run one of our commands in a new process, and return its output. The first finds its cache empty."""
    line = [sys.executable, "-m", package, *map(str, arguments)]
    environment = {"JAX_COMPILATION_CACHE_DIR": _COMMANDS_CACHE.name, **os.environ}
    return subprocess.run(line, check=True, capture_output=True, text=True, env=environment).stdout
