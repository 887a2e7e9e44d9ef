"""Runs a job chunk by chunk into a folder, resuming where an earlier run stopped."""

import contextlib
import importlib.metadata
import json
import platform
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxsweep.devices import even_size
from jaxsweep.errors import InputError
from jaxsweep.files import StrPath, remove_partial_files, to_json, write_json
from jaxsweep.results import ResultFolder
from jaxsweep.runs.folder import (
    CHUNKS,
    FORMAT,
    MANIFEST,
    RESULTS,
    REVISION,
    Chunk,
    Sweep,
    read_manifest,
    write_chunk,
)
from jaxsweep.runs.job import RUNS, Job, Tables
from jaxsweep.ui.terminal import Advance, progress_bar
from jaxsweep.version import __version__

POLL_SECONDS = 0.5  # between looks for the other processes' chunks


def run(job: Job, out: StrPath | None, chunk_size: int | None = None, progress: bool = False) -> Sweep:
    """Run what `out` lacks of `job`. Without `out`, the chunks live in a temporary folder, with no summary.

    Under `jax.distributed` every process makes this call, with one folder that they all see.
    """
    if chunk_size is not None and chunk_size < 1:
        raise InputError(f"chunk_size must be at least 1, not {chunk_size}")
    if out is None and jax.process_count() > 1:
        raise InputError("a sweep over several processes needs `out`, a folder that they all see")
    folder = Path(tempfile.mkdtemp(prefix="jaxsweep-") if out is None else out)
    with _claimed(folder, job, chunk_size):
        sweep = Sweep(folder)
        if out is None:
            weakref.finalize(sweep, shutil.rmtree, folder)
        chunks = list(sweep.chunks())
        mine = [each for each in chunks[jax.process_index() :: jax.process_count()] if not each.path.exists()]
        total = sum(chunk.last - chunk.first for chunk in mine)
        with progress_bar("sweep", total, unit="runs", show=progress) as advance:
            _compute(job, sweep, mine, advance)
        # If another process dies, jax.distributed ends this one too.
        for chunk in chunks:
            while jax.process_count() > 1 and not chunk.path.exists():
                time.sleep(POLL_SECONDS)
        if out is not None and jax.process_index() == 0:
            from jaxsweep.runs.summary import SUMMARY, write_results

            with ResultFolder.of(out).replacing(SUMMARY) as staging:
                write_results(staging, sweep, job)
    return sweep


def _compute(job: Job, sweep: Sweep, chunks: list[Chunk], advance: Advance) -> None:
    """At most two chunks are in flight: one on the devices, and one being checked and written."""

    def keep(chunk: Chunk, finish: Callable[[], Tables], seconds: float) -> None:
        tables, count = finish(), chunk.last - chunk.first
        tables[RUNS]["seconds"] = np.full(count, seconds / count)
        write_chunk(chunk, tables)
        advance(count)

    writing: Future[None] | None = None
    with ThreadPoolExecutor(1) as writer:
        for chunk in chunks:
            size, began = sweep.manifest["blocks"][chunk.block]["chunk_size"], time.perf_counter()
            finish = job.blocks[chunk.block].start(chunk.first, chunk.last, size)
            seconds = time.perf_counter() - began
            if writing:
                writing.result()
            writing = writer.submit(keep, chunk, finish, seconds)
        if writing:
            writing.result()


@contextlib.contextmanager
def _claimed(folder: Path, job: Job, chunk_size: int | None) -> Iterator[None]:
    """Hold the folder, with its manifest in place. The first process claims it for all."""
    with contextlib.ExitStack() as stack:
        claimed = False
        try:
            if jax.process_index() == 0:
                folder.mkdir(parents=True, exist_ok=True)
                try:  # the system frees this lock when its holder dies
                    stack.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
                except filelock.Timeout:
                    raise InputError(f"another process is writing to {folder}") from None
                _prepare(folder, job, chunk_size)
            claimed = True
        finally:
            if jax.process_count() > 1:
                claimed = multihost_utils.process_allgather(claimed).all()
        if not claimed:
            raise InputError(f"process 0 could not use {folder}: see its message")
        yield


def _prepare(folder: Path, job: Job, chunk_size: int | None) -> None:
    arguments = json.loads(to_json({"kind": job.kind, **job.arguments}))
    if (folder / MANIFEST).exists():
        manifest = read_manifest(folder)
        if manifest.get("revision") != REVISION:
            raise InputError(
                f"{folder} was written by a release whose results differ from this one's, so it can be read "
                "but not resumed. Choose another folder"
            )
        if difference := next(_differences(manifest["arguments"], arguments), None):
            raise InputError(f"{folder} holds another sweep: {difference}. Choose another folder")
        remove_partial_files(folder)
        remove_partial_files(folder / CHUNKS)
        for chunk in Sweep(folder).chunks():
            if not chunk.is_whole():
                chunk.path.unlink(missing_ok=True)
    else:
        for taken in (*folder.glob(RESULTS), *folder.glob(CHUNKS), *folder.glob("summary*")):
            raise InputError(f"{folder} holds {taken.name}, which no sweep wrote. Choose another folder")
        # The sizes are stored, so that a sweep resumes on other devices too.
        blocks = [
            {
                "runs": block.runs,
                "stretch": block.stretch,
                "chunk_size": even_size(block.stretch, chunk_size or block.chunk_size()),
                "cells": list(block.cells),
            }
            for block in job.blocks
        ]
        manifest = {
            "format": FORMAT,
            "revision": REVISION,
            "arguments": arguments,
            "environments": [],
            "blocks": blocks,
        }
    if (environment := _environment()) not in manifest["environments"]:
        write_json(folder / MANIFEST, manifest | {"environments": [*manifest["environments"], environment]})


def _differences(stored: Any, given: Any, path: str = "") -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(given, dict):
        for name in filter(given.__contains__, stored):
            yield from _differences(stored[name], given[name], f"{path}.{name}".lstrip("."))
        stored, given = list(stored), list(given)
    if stored != given:
        yield f"{path} is {stored!r} there and {given!r} here"


def _environment() -> dict[str, Any]:
    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "numpy")}
    return {
        "versions": {"jax-solvers": __version__, "python": platform.python_version(), **versions},
        "devices": [device.device_kind for device in jax.devices()],
        "processes": jax.process_count(),
    }
