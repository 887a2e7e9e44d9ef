"""Convolutional networks against PyTorch, ONNX files against onnxruntime, and training."""

import copy
import functools
import itertools
import math
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxattack as ja
from jaxattack.core.norms import LINF
from jaxattack.driver.scoring import scorer_for
from jaxattack.models.card import Card
from jaxattack.models.networks import VGG_BLOCKS, build_network
from jaxattack.models.restoring import restore, weight_shapes
from jaxattack.training.robust import certified_loss
from scripts import SHARED
from scripts.benchmarks.gradient_attacks import NEVER
from scripts.benchmarks.harness import Row, command, timed
from scripts.samples import RESNET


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


def in_pytorch(model: ja.Model, layout: Any = None) -> Callable[[Any], Any]:
    """The same network on (N, H, W, C) tensors; by default with channels last, PyTorch's faster layout."""
    import torch
    from torch.nn import functional

    layout = layout or torch.channels_last
    weights = jax.tree.map(lambda array: torch.tensor(np.asarray(array)), model.params["params"])
    for layer in weights.get("features", {}).values():
        layer["kernel"] = layer["kernel"].permute(3, 2, 0, 1).contiguous(memory_format=layout)
    dense = [(layer["kernel"].T.contiguous(), layer["bias"]) for layer in weights["head"].values()]

    def network(images: Any) -> Any:
        maps = images.permute(0, 3, 1, 2).contiguous(memory_format=layout)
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


def passes(
    name: str, model: ja.Model, twin_in: Callable[[Any], Any], count: int, steps: int
) -> Iterator[Row]:
    """A forward pass and an input gradient of `count` images. `twin_in(layout)` takes (N, H, W, C) tensors.

    Our forward pass is the driver's. Our gradient is a whole step of an attack that never stops early: the
    time that `steps` more of them add. PyTorch gets one batch, and does nothing with its gradient.
    """
    import torch

    images = np.random.default_rng(0).random((count, *model.input_shape), np.float32)
    twins = {
        "PyTorch": twin_in(torch.contiguous_format),
        "PyTorch, channels last": twin_in(torch.channels_last),
    }
    scorer, work = scorer_for(model, model.input_shape), f"{name}, {count} images: forward"
    *times, logits = timed(lambda: scorer.logits(images, np.arange(count)), 1)
    yield Row(work, "jaxattack", *times, "")
    for peer, network in twins.items():
        *times, theirs = timed(functools.partial(torch.no_grad()(network), torch.from_numpy(images)), 1)
        difference = np.linalg.norm(logits - theirs.numpy()) / np.linalg.norm(logits)
        yield Row(work, peer, *times, f"relative difference {difference:.0e}", peer=True)

    def attack(steps: int) -> Any:
        method = ja.BIM(1e-3, math.inf, steps, confidence=NEVER)
        return ja.attack(jax.random.key(0), model, images, logits.argmax(1), method)

    def gradient(network: Any) -> Any:
        inputs = torch.from_numpy(images).requires_grad_()
        return torch.autograd.grad(network(inputs)[:, 0].sum(), inputs)[0]

    first, short, few = timed(lambda: attack(1), 1)
    _, long, many = timed(lambda: attack(1 + steps), 0)
    assert (many.queries - few.queries == steps).all()
    work = f"{name}, {count} images: input gradient"
    yield Row(work, "jaxattack", first, (long - short) / steps, "")
    for peer, network in twins.items():
        yield Row(work, peer, *timed(functools.partial(gradient, network), 1)[:2], "", peer=True)


def channels_first(module: Any, layout: Any) -> Callable[[Any], Any]:
    module = copy.deepcopy(module).eval().requires_grad_(False).to(memory_format=layout)
    return lambda images: module(images.permute(0, 3, 1, 2).contiguous(memory_format=layout))


def case_passes_resnet20() -> Iterator[Row]:
    from scripts.benchmarks.torch_twins import ResNet20

    return passes(
        "ResNet-20", ja.load_model(RESNET), lambda layout: channels_first(ResNet20(layout), layout), 64, 12
    )


def case_passes_resnet18() -> Iterator[Row]:
    from scripts.benchmarks.torch_twins import random_resnet18

    module = random_resnet18()
    model = ja.load_model(module, input_shape=(224, 224, 3), black_box=False)
    return passes("ResNet-18 at 224 px", model, functools.partial(channels_first, module), 8, 5)


def case_passes_vgg16_small() -> Iterator[Row]:
    model = random_vgg16(32)
    return passes("VGG16 at 32 px", model, functools.partial(in_pytorch, model), 64, 4)


def case_passes_vgg16_large() -> Iterator[Row]:
    model = random_vgg16(224)
    return passes("VGG16 at 224 px", model, functools.partial(in_pytorch, model), 4, 2)


def case_interval_training_step() -> Iterator[Row]:
    """A gradient step's loss and gradient, on cnn4 with 128 digits."""
    model, (images, labels) = ja.load_model("mnist-certified"), ja.load_data("digits", limit=128)
    is_label = jax.nn.one_hot(labels, 10)

    def plain(model: ja.Model) -> Any:
        return optax.softmax_cross_entropy(model.logits(images), is_label).mean()

    def own_loop(model: ja.Model) -> Any:
        lower, upper = ja.score_bounds(model, jnp.asarray(images), 0.1, math.inf, method="ibp")
        return optax.softmax_cross_entropy(jnp.where(is_label > 0, lower, upper), is_label).mean()

    def certified(model: ja.Model) -> Any:
        return certified_loss(model, images, labels, jnp.float32(0.1), LINF)

    losses = {
        "plain cross-entropy": plain,
        "`--robust certified`": certified,
        "`score_bounds`, ibp": own_loop,
    }
    for name, loss in losses.items():
        times = timed(functools.partial(jax.jit(jax.value_and_grad(loss)), model))[:2]
        yield Row("A training step's gradient: cnn4, 128 digits", name, *times, "", peer=loss is not plain)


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
