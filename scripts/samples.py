"""The images and networks on which the robustness experiments and benchmarks run."""

import numpy as np

import jaxattack as ja
from jaxattack.core.batching import map_batches
from scripts import SHARED

CIFAR = SHARED / "data/cifar10_test.npz"
RESNET = SHARED / "models/cifar10_resnet20.onnx"


def load_split(folder, name, split, limit):
    """A split of mnist, cifar10 or tiny_imagenet from `folder`. The first two are downloaded if missing."""
    archive = folder / f"{name}_{'val' if split == 'test' else split}.tar.gz"
    source = next((path for path in (folder / f"{name}_{split}.npz", archive) if path.exists()), name)
    return ja.load_data(source, limit=limit, **({"split": split} if source == name else {}))


def is_right(model, images, labels):
    return map_batches(model, images, 100).argmax(1) == labels


def rightly_classified(model, images, labels, count):
    """The first `count` images that the model classifies as labelled, and their labels."""
    chosen = np.flatnonzero(is_right(model, images, labels))[:count]
    return images[chosen], labels[chosen]
