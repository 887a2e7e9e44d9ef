"""A sweep's folder: its manifest and chunks, and reading them back."""

import functools
import itertools
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxsweep.errors import InputError, suggest
from jaxsweep.files import StrPath, atomic
from jaxsweep.runs.job import RUNS, Table, Tables

FORMAT = 1
REVISION = 2
"""Raised by each release that changes some sweep's rows, so that no folder mixes both. 0.1.0 has none."""
_DAMAGE = zipfile.BadZipFile, EOFError, ValueError, NotImplementedError
MANIFEST, CHUNKS, RESULTS = "manifest.json", "chunks", "results.csv"


class Chunk(NamedTuple):
    block: int
    first: int  # within the block, like the next
    last: int
    offset: int  # the number, in the whole sweep, of its first run
    path: Path

    def is_whole(self) -> bool:
        """Whether its file is there, and every array in it passes its checksum."""
        try:
            with zipfile.ZipFile(self.path) as archive:
                return bool(archive.namelist()) and archive.testzip() is None
        except (FileNotFoundError, *_DAMAGE):
            return False


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["format"]
    except FileNotFoundError:
        raise InputError(f"{folder} holds no sweep: it has no {MANIFEST}") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is not the manifest of a sweep") from None
    if version != FORMAT:
        raise InputError(f"{path} has format {version}, and this release reads format {FORMAT}: upgrade")
    return manifest


class Sweep:
    """The results in a sweep's folder. Those of an unfinished sweep are the chunks that it has so far.

    Attributes:
        rows: the columns of results.csv, each an array with an entry a run.
        complete: whether every chunk is there.
        manifest: the arguments, the hashes of the inputs, and the versions and devices of each start.
    """

    def __init__(self, folder: StrPath) -> None:
        self.folder = Path(folder)
        self.manifest = read_manifest(self.folder)
        self.summary: list[Any] = []  # a CellSummary for each cell, in the process that wrote summary.csv

    def chunks(self) -> Iterator[Chunk]:
        offset = 0
        for index, block in enumerate(self.manifest["blocks"]):
            stretch, size = block["stretch"], block["chunk_size"]
            for start, within in itertools.product(range(0, block["runs"], stretch), range(0, stretch, size)):
                first, last = start + within, start + min(within + size, stretch)
                path = self.folder / CHUNKS / f"{offset + first:09}.npz"
                yield Chunk(index, first, last, offset + first, path)
            offset += block["runs"]

    @property
    def complete(self) -> bool:
        return all(chunk.is_whole() for chunk in self.chunks())

    @functools.cached_property
    def rows(self) -> Table:
        """The columns of results.csv, as arrays with an entry a run."""
        parts = [rows for _, rows in self.parts()]
        return {name: np.concatenate([part[name] for part in parts]) for name in (parts[0] if parts else ())}

    def parts(self) -> Iterator[tuple[Chunk, Table]]:
        """`rows`, a chunk at a time, for sweeps that don't fit in memory."""
        cells = [_columns(block["cells"]) for block in self.manifest["blocks"]]
        for chunk in self.chunks():
            if chunk.path.exists():
                cell = self.cells_of(chunk)
                labels = {name: values[cell] for name, values in cells[chunk.block].items()}
                yield chunk, {"run": chunk.offset + np.arange(len(cell)), **labels, **_read(chunk, RUNS)}

    def cells_of(self, chunk: Chunk) -> np.ndarray:
        """Each run's index among the cells of its block."""
        block = self.manifest["blocks"][chunk.block]
        return np.arange(chunk.first, chunk.last) // (block["runs"] // len(block["cells"]))

    def each(self, table: str) -> Iterator[Table]:
        """Each run's part of a table, such as "fronts" or "examples", in the order of `rows`."""
        for chunk in self.chunks():
            if chunk.path.exists():
                yield from _by_run(chunk, table)

    def of(self, run: int, table: str) -> Table:
        """The part of a table that belongs to the row whose `run` is given."""
        for chunk in self.chunks():
            if 0 <= run - chunk.offset < chunk.last - chunk.first and chunk.path.exists():
                return _by_run(chunk, table)[run - chunk.offset]
        raise InputError(f"{self.folder} has no finished run {run}")


def load(folder: StrPath) -> Sweep:
    """Open the folder that a sweep wrote, finished or not.

    Args:
        folder: the `out` of that sweep.

    Returns:
        Its results, which are read from the disk when they are asked for.
    """
    return Sweep(folder)


def write_chunk(chunk: Chunk, tables: Tables) -> None:
    arrays: Any = {f"{table}.{name}": values for table in tables for name, values in tables[table].items()}
    with atomic(chunk.path) as file:
        np.savez(file, allow_pickle=False, **arrays)


def _read(chunk: Chunk, table: str) -> Table:
    try:
        with chunk.path.open("rb") as file, np.load(file) as archive:
            names = [name.partition(".") for name in archive.files]
            columns = {column: archive[f"{table}.{column}"] for owner, _, column in names if owner == table}
    except _DAMAGE:
        raise InputError(
            f"{chunk.path} is damaged: run the same sweep again, which computes it anew"
        ) from None
    if not columns:
        raise InputError(f"this sweep has no table {table!r}: {suggest(table, {name[0] for name in names})}")
    return columns


def _by_run(chunk: Chunk, table: str) -> list[Table]:
    columns = _read(chunk, table)
    ends = np.searchsorted(columns.pop("run"), np.arange(chunk.last - chunk.first + 1))
    return [{name: values[a:b] for name, values in columns.items()} for a, b in itertools.pairwise(ends)]


def _columns(cells: list[dict[str, Any]]) -> Table:
    """JSON has neither NaN nor infinity: they come back as None and "inf"."""
    restored = {None: np.nan, "inf": np.inf}
    return {name: np.array([restored.get(cell[name], cell[name]) for cell in cells]) for name in cells[0]}
