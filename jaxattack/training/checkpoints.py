"""The state of an unfinished training run, in one file."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxattack.models.storage import read_arrays, write_arrays
from jaxsweep.errors import InputError
from jaxsweep.files import remove_partial_files

CHECKPOINT_FILE = "checkpoint.safetensors"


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
