"""VGG16 against PyTorch, imported ONNX files against onnxruntime, and the training command."""

import functools
import itertools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jaxattack as ja
from jaxattack.models.card import Card
from jaxattack.models.networks import VGG_BLOCKS, build_network
from jaxattack.models.restoring import restore, weight_shapes
from scripts import SHARED
from scripts.benchmarks.harness import Row, command, timed

forward = jax.jit(lambda model, images: model.logits(images))
gradient = jax.jit(jax.grad(lambda model, images: model.logits(images)[:, 0].sum(), 1))


def random_vgg16(side: int) -> ja.Model:
    """Weights don't change the time, and random ones need no download."""
    card = Card(
        architecture="vgg16", input_shape=(side, side, 3), mean=(0,) * 3, deviation=(1,) * 3, classes=10
    )
    generator = np.random.default_rng(0)
    weights = {
        name: (generator.random(shape, np.float32) - 0.5)
        * np.float32((24 / np.prod(shape[:-1])) ** 0.5 * (len(shape) > 1))
        for name, shape in weight_shapes(build_network(card), card.input_shape).items()
    }
    return restore(card, weights, "vgg16")


def in_pytorch(model: ja.Model) -> Callable[[Any], Any]:
    """The same network with channels last, which is PyTorch's faster layout on CPU."""
    import torch
    from torch.nn import functional

    weights = jax.tree.map(lambda array: torch.tensor(np.asarray(array)), model.params["params"])
    for layer in weights.get("features", {}).values():
        layer["kernel"] = layer["kernel"].permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    dense = [(layer["kernel"].T.contiguous(), layer["bias"]) for layer in weights["head"].values()]

    def network(images: Any) -> Any:
        maps = images.permute(0, 3, 1, 2)
        for block, (layers, _) in enumerate(VGG_BLOCKS, 1):
            for number in range(1, layers + 1):
                layer = weights["features"][f"conv{block}_{number}"]
                maps = functional.conv2d(maps, layer["kernel"], layer["bias"], padding=1).relu_()
            maps = functional.max_pool2d(maps, 2)
        values = maps.permute(0, 2, 3, 1).flatten(1)
        for layer in dense[:-1]:
            values = functional.linear(values, *layer).relu_()
        return functional.linear(values, *dense[-1])

    return network


def compared(work: str, ours: Callable[[], Any], peer: str, theirs: Callable[[], Any]) -> Iterator[Row]:
    *our_times, our_result = timed(ours, 3)
    *their_times, their_result = timed(theirs, 3)
    difference = np.linalg.norm(our_result - np.asarray(their_result)) / np.linalg.norm(our_result)
    yield Row(work, "jaxattack", *our_times, f"relative difference {difference:.0e}")
    yield Row(work, peer, *their_times, "", peer=True)


def case_vgg16() -> Iterator[Row]:
    for side, counts in ((32, (1, 128)), (224, (1, 4))):
        model = random_vgg16(side)
        network = in_pytorch(model)
        for count in counts:
            yield from vgg16_rows(
                model, network, np.random.default_rng(0).random((count, side, side, 3), np.float32)
            )


def vgg16_rows(model: ja.Model, network: Callable[[Any], Any], images: np.ndarray) -> Iterator[Row]:
    import torch

    def their_gradient() -> Any:
        inputs = torch.from_numpy(images).requires_grad_()
        return torch.autograd.grad(network(inputs)[:, 0].sum(), inputs)[0]

    size = f"{len(images)} × {images.shape[1]} px"
    their_forward = torch.inference_mode()(lambda: network(torch.from_numpy(images)))
    yield from compared(f"VGG16 forward, {size}", lambda: forward(model, images), "PyTorch", their_forward)
    yield from compared(
        f"VGG16 input gradient, {size}", lambda: gradient(model, images), "PyTorch", their_gradient
    )


def case_onnx() -> Iterator[Row]:
    for name, data in (("cifar10_resnet20", "cifar10_test"), ("mnist_cnn", "mnist_test")):
        images, _ = ja.load_data(SHARED / f"data/{data}.npz", limit=128)
        model, box = (
            ja.load_model(SHARED / f"models/{name}.onnx", black_box=black) for black in (False, True)
        )
        ours, theirs = functools.partial(model, images), functools.partial(box, images)
        yield from compared(f"{name}.onnx forward, 128 images", ours, "onnxruntime", theirs)


def case_training() -> Iterator[Row]:
    import torch

    file = SHARED / "data/mnist_test.npz"
    images, labels = ja.load_data(file)
    inputs, targets = (
        torch.from_numpy((images - images.mean()) / images.std()).flatten(1),
        torch.from_numpy(labels).long(),
    )

    def ours() -> Any:
        return ja.train(jax.random.key(0), "mlp-3x1024", images, labels, epochs=1)

    def theirs() -> Any:
        torch.manual_seed(0)
        layers = [torch.nn.Linear(*sizes) for sizes in itertools.pairwise((784, 1024, 1024, 10))]
        network = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1], torch.nn.ReLU(), layers[2])
        optimizer = torch.optim.AdamW(network.parameters(), fused=True)
        batches = torch.randperm(len(inputs)).split(128)[:-1]
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 1e-3, len(batches), pct_start=0.1, cycle_momentum=False
        )
        for rows in batches:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(inputs[rows]), targets[rows]).backward()
            optimizer.step()
            schedule.step()
        return network

    def fitted(scores: Any) -> str:
        return f"{np.mean(np.argmax(scores, 1) == labels):.1%} of the training images"

    work = "Train 784-1024-1024-10, 10,000 digits, 1 epoch"
    *times, model = timed(ours, 1)
    yield Row(work, "jaxattack", *times, fitted(np.asarray(model(images))))
    *times, network = timed(theirs, 1)
    yield Row(work, "PyTorch", *times, fitted(network(inputs).detach().numpy()), peer=True)

    def through_the_command() -> str:
        with tempfile.TemporaryDirectory() as out:
            return command("jaxattack", "train", "--data", file, "--epochs", 1, "--out", out)

    *times, said = timed(through_the_command, 1)
    yield Row(
        "`jaxattack train`, 9,000 digits, 1 epoch", "jaxattack", *times, said.rpartition(": ")[2].strip()
    )
