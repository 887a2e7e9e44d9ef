"""What a package hands to the runner."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsweep.errors import InputError
from jaxsweep.runs.grid import Variant

Table = dict[str, np.ndarray]
Tables = dict[str, Table]
RUNS = "runs"
"""The table with one row a run.

Every other table has a column `run`, the index in the chunk of the run that each row belongs to.
"""


class Block(NamedTuple):
    """Runs that share a compilation. Chunks never cross blocks."""

    cells: Sequence[dict[str, Any]]  # the grid's points, as the leading columns of results.csv
    runs: int  # the same number for each cell, one cell after another
    stretch: int  # no chunk crosses a multiple of this, which divides `runs`
    chunk_size: Callable[[], int]
    # start(first, last, size) begins the runs first to last - 1, of a block whose chunks hold `size`.
    # What it returns waits for them and checks them, on another thread, while the next chunk runs.
    start: Callable[[int, int, int], Callable[[], Tables]]


class Measure(NamedTuple):
    """A column that the summary averages in each cell, over the runs where the column `among` is true."""

    column: str
    among: str | None = None


@dataclasses.dataclass(frozen=True)
class Job:
    kind: str
    arguments: dict[str, Any]  # all that decides the rows, inputs as hashes: a folder must match to resume
    blocks: Sequence[Block]
    subjects: Sequence[str]  # the cells' labels that name an input; plots keep those apart
    varied: Sequence[str]
    measures: Sequence[Measure]
    note: str  # for the summary: what the measures mean
    repeats: int = 1  # runs that share one subject, and so count once in a confidence interval


def digest(*parts: Any) -> str:
    """A hash of arrays and texts."""
    hashed = hashlib.sha256()
    for part in map(np.asarray, parts):
        hashed.update(f"{part.dtype}{part.shape}".encode())
        hashed.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
    return hashed.hexdigest()


def program_digest(function: Callable[..., Any], *arguments: Any) -> str:
    """A hash of what a JAX function computes: its program with every constant, and its arguments' values."""
    program = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cpu",)).as_text()
    leaves = (
        jax.random.key_data(leaf)
        if jax.dtypes.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)
        else leaf
        for leaf in jax.tree.leaves(arguments)
    )
    return digest(np.frombuffer(program.encode(), np.uint8), *leaves)


def common_arguments(key: jax.Array, seeds: int, grid: Sequence[Variant]) -> dict[str, Any]:
    """The part of `Job.arguments` that every sweep has."""
    if not isinstance(seeds, int | np.integer) or not 1 <= seeds < 2**31:
        raise InputError(f"seeds is how many runs each setting gets, a whole number from 1, not {seeds!r}")
    methods: dict[str, Any] = {}
    for variant in grid:
        methods.setdefault(variant.name, variant.describe())
    axes = {name: [variant.values[name] for variant in grid] for name in grid[0].values}
    vary = {name: [value for value in dict.fromkeys(axes[name]) if value is not None] for name in axes}
    return {"key": jax.random.key_data(key), "seeds": seeds, "vary": vary, "methods": methods}
