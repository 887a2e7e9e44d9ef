"""Atomic writes, and the JSON and CSV that every command writes."""

import contextlib
import csv
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

StrPath = str | os.PathLike[str]
PARTIAL = ".partial"


@contextlib.contextmanager
def atomic(path: StrPath, *, text: bool = False) -> Iterator[IO[Any]]:
    """Open a file that replaces `path` once it is wholly on disk; after any failure `path` is as it was."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        with partial.open("x", encoding="utf-8", newline="") if text else partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(target)) from error
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Delete what had been begun in `folder` when a process was killed."""
    for leftover in folder.glob(f".*{PARTIAL}"):
        shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()


def write_text(path: StrPath, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic(path, text=True) as file:
        file.write(text)


def to_json(document: Any) -> str:
    """Strict JSON. NumPy and JAX values become plain ones, NaN becomes null and infinity "inf"."""
    return json.dumps(_plain(document), indent=1, allow_nan=False, ensure_ascii=False)


def write_json(path: StrPath, document: Any) -> None:
    """Write `to_json(document)` atomically."""
    write_text(path, to_json(document) + "\n")


def write_csv(path: StrPath, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write a table. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    with atomic(path, text=True) as file:
        writer = csv.writer(file)
        writer.writerow(map(_cell, header))
        writer.writerows(map(_cell, row) for row in rows)


def _cell(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + value
    return "" if value != value else value


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value
