"""A training run's folder: who may write to it, and the state of the unfinished run, in one file."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from jaxattack.models.card import CARD_FILE, WEIGHTS_FILE, read_card
from jaxattack.models.storage import read_arrays, write_arrays
from jaxsweep.errors import InputError
from jaxsweep.files import remove_partial_files

CHECKPOINT_FILE = "checkpoint.safetensors"
LOCK_FILE = ".lock"


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other runs out of it. The system frees the lock if its holder dies."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / LOCK_FILE, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"another run is training into {folder}: choose another folder") from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Windows deletes it on release
            (folder / LOCK_FILE).unlink()
        lock.release()


def is_finished(folder: Path, run: str) -> bool:
    """Whether the folder holds this run's model. One that holds another is refused."""
    finished = (folder / CARD_FILE).exists()
    stray_weights = (folder / WEIGHTS_FILE).exists() and not (folder / CHECKPOINT_FILE).exists()
    if read_card(folder).run != run if finished else stray_weights:
        raise InputError(f"{folder} already holds another model: choose another folder, or delete this one")
    return finished


def save_checkpoint(folder: Path, run: str, done: int, state: Any) -> None:
    leaves = {str(index): np.asarray(leaf) for index, leaf in enumerate(jax.tree.leaves(state))}
    write_arrays(folder / CHECKPOINT_FILE, leaves, run=run, steps=str(done))


def resume(folder: Path | None, run: str, state: Any) -> tuple[int, Any]:
    """The steps done and the state reached; 0 and `state` itself if there is no checkpoint."""
    if folder is None or not (folder / CHECKPOINT_FILE).exists():
        return 0, state
    leaves, metadata = read_arrays(folder / CHECKPOINT_FILE)
    if metadata.get("run") != run:
        raise InputError(
            f"{folder} holds an unfinished run with another seed, data or settings: "
            f"repeat those to resume it, choose another folder, or delete {CHECKPOINT_FILE}"
        )
    remove_partial_files(folder)
    ordered = [leaves[str(index)] for index in range(len(leaves))]
    return int(metadata["steps"]), jax.device_put(jax.tree.unflatten(jax.tree.structure(state), ordered))
