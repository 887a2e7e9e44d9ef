"""Train the bundled models, or measure their accuracy as stored.

    python -m scripts.pretrain train NAME... --out FOLDER    # resumes when repeated
    python -m scripts.pretrain measure [NAME...]             # fails if a card says otherwise

`--data` is a folder with mnist_{train,test}.npz, cifar10_{train,test}.npz, tiny_imagenet_{train,val}.tar.gz
and imagenet_224_sample.npz. Where MNIST or CIFAR-10 is missing there, it is downloaded from its publisher.
Measuring imagenet-vgg16 compares it with timm's own logits, and needs timm.
"""

from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer

from jaxattack import load_data, load_model
from jaxattack.core.batching import map_batches
from jaxattack.data import Dataset, open_data
from jaxattack.data.downloads import CIFAR10_NAMES, DIGIT_NAMES
from jaxattack.models.catalogue import IMAGENET, IMAGENET_REPOSITORY, find_card
from jaxattack.training import trainer as training
from jaxattack.training.accuracy import accuracy
from jaxattack.training.robust import robust_accuracy
from scripts import SHARED

RECIPES: dict[str, dict[str, Any]] = {
    "mnist-mlp": {
        "architecture": "mlp-3x1024",
        "data": "MNIST",
        "epochs": 2,
        "learning_rate": 4e-3,
        "weight_decay": 0.1,
        "shift": 1,
    },
    "cifar10-mlp-6x1024": {
        "architecture": "mlp-6x1024",
        "data": "CIFAR-10",
        "epochs": 8,
        "batch_size": 256,
        "learning_rate": 5e-4,
        "weight_decay": 0.3,
        "shift": 1,
        "flip": True,
    },
    "mnist-vgg16": {
        "architecture": "vgg16-16",
        "data": "MNIST",
        "epochs": 4,
        "shift": 1,
        "weight_decay": 0.05,
        "notes": "VGG16's 13 convolutions with a quarter of the channels, and one linear layer as the head.",
    },
    "mnist-certified": {
        "architecture": "cnn4",
        "data": "MNIST",
        "robust": "certified",
        "epsilon": 0.1,
        "epochs": 24,
        "learning_rate": 5e-3,
        "weight_decay": 0.05,
        "shift": 1,
    },
    "cifar10-vgg16": {
        "architecture": "vgg16",
        "data": "CIFAR-10",
        "start": IMAGENET,
        "freeze": ("features/conv1", "features/conv2"),
        "epochs": 7,
        "learning_rate": 2.5e-4,
        "head_rate_factor": 8,
        "weight_decay": 0.05,
        "label_smoothing": 0.1,
        "shift": 3,
        "flip": True,
        "notes": "Starts from ImageNet weights, whose first two blocks stay frozen. "
        "The head is one linear layer.",
    },
    "tiny-imagenet-vgg16": {
        "architecture": "vgg16",
        "data": "Tiny ImageNet",
        "start": IMAGENET,
        "freeze": ("features",),
        "epochs": 30,
        "learning_rate": 2e-3,
        "dropout": 0.3,
        "label_smoothing": 0.1,
        "notes": "Stands in for the AS-ES paper's ImageNet64 model: frozen ImageNet features, averaged, "
        "and a linear layer trained on 20,000 images. Tiny ImageNet is cut from ImageNet's training set, "
        "so the features have seen larger copies of the test images.",
    },
}


app = typer.Typer(add_completion=False, help=__doc__, rich_markup_mode=None, pretty_exceptions_enable=False)


def open_split(folder: Path, title: str, split: str) -> Dataset:
    if title == "Tiny ImageNet":
        return open_data(folder / f"tiny_imagenet_{'train' if split == 'train' else 'val'}.tar.gz")
    name, classes = ("mnist", DIGIT_NAMES) if title == "MNIST" else ("cifar10", CIFAR10_NAMES)
    file = folder / f"{name}_{split}.npz"
    return open_data(file if file.exists() else name, split=split, classes=classes)


@app.command()
def train(names: list[str], out: Annotated[Path, typer.Option()], data: Path = SHARED / "data") -> None:
    for name in names:
        learn, test = (open_split(data, RECIPES[name]["data"], split) for split in ("train", "test"))
        training.train(
            jax.random.key(0),
            images=learn.images[:],
            labels=learn.labels,
            test=(test.images, test.labels),
            class_names=learn.class_names,
            out=out / name,
            int8=True,
            progress=True,
            **RECIPES[name],
        )


@app.command()
def measure(
    names: Annotated[list[str] | None, typer.Argument()] = None, data: Path = SHARED / "data"
) -> None:
    agreed = True
    for name in names or [*RECIPES, IMAGENET]:
        if name == IMAGENET:
            difference = difference_from_timm(load_data(data / "imagenet_224_sample.npz")[0])
            print(f"{name}: logits within {difference:.1e} of timm's", flush=True)
            agreed &= difference <= 1e-3
        else:
            card = find_card(name)
            test = open_split(data, card.data, "test")
            measured = accuracy(load_model(name), test.images, test.labels, progress=True)
            print(
                f"{name}: {measured:.2%} of {len(test.labels):,}; its card says {card.accuracy:.2%}",
                flush=True,
            )
            if card.recipe and card.robust_accuracy is not None:
                share, _ = robust_accuracy(
                    jax.random.key(0), load_model(name), card.recipe, test.images, test.labels
                )
                print(f"{name}: {share:.2%} robust; its card says {card.robust_accuracy:.2%}", flush=True)
                agreed &= abs(share - card.robust_accuracy) < 2.5e-4
            agreed &= abs(measured - (card.accuracy or 0)) < 2.5e-4  # other hardware may flip a near tie
    raise typer.Exit(0 if agreed else 1)


def difference_from_timm(images: np.ndarray) -> float:
    import timm
    import torch

    theirs = timm.create_model(IMAGENET_REPOSITORY.removeprefix("timm/"), pretrained=True).eval()
    mean, deviation = (np.float32(theirs.pretrained_cfg[key]) for key in ("mean", "std"))
    with torch.inference_mode():
        inputs = ((images - mean) / deviation).transpose(0, 3, 1, 2)
        expected = map_batches(lambda batch: theirs(torch.from_numpy(batch)).numpy(), inputs)
    return float(np.abs(map_batches(load_model(IMAGENET), images, pad=True) - expected).max())


if __name__ == "__main__":
    app()
