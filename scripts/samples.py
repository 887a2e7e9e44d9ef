"""The images on which the robustness papers' experiments run."""

import math
from pathlib import Path

import numpy as np

import jaxattack as ja

SHARED = Path(__file__).resolve().parents[2] / "shared"


def load_split(folder, name, split, limit):
    """A split of mnist, cifar10 or tiny_imagenet from `folder`. The first two are downloaded if missing."""
    archive = folder / f"{name}_{'val' if split == 'test' else split}.tar.gz"
    source = next((path for path in (folder / f"{name}_{split}.npz", archive) if path.exists()), name)
    return ja.load_data(source, limit=limit, **({"split": split} if source == name else {}))


def rightly_classified(model, images, labels):
    batches = np.array_split(images, math.ceil(len(images) / 100))
    return np.concatenate([model(batch).argmax(1) for batch in batches]) == labels
