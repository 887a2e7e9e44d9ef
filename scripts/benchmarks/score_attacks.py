"""Attacks that only see scores, against torchattacks and against the bare model's own pace."""

import functools
import json
import math

import jax
import jax.numpy as jnp
import numpy as np

import jaxattack as ja
from jaxattack.core.norms import Norm
from jaxattack.driver.scoring import scorer_for
from scripts import SHARED
from scripts.benchmarks.gradient_attacks import Bench
from scripts.benchmarks.harness import Row, command, timed
from scripts.benchmarks.networks import in_pytorch, random_vgg16
from scripts.samples import CIFAR, RESNET

QUERIES = 1000


def _peer(bench, attack):
    return lambda: attack(*bench.tensors).permute(0, 2, 3, 1).numpy()


def case_square_mnist():
    import torchattacks

    bench = Bench("mnist-mlp", "digits", 200)
    for epsilon, norm, spelling in ((0.1, math.inf, "Linf"), (2.0, 2, "L2")):
        method = ja.Square(epsilon, norm, QUERIES)
        yield from bench.rows(
            f"Square, {Norm.of(norm).name} ≤ {epsilon}, {QUERIES:,} queries",
            bench.broken,
            {"Square": lambda method=method: bench.ours(method)},
            {"torchattacks": _peer(bench, torchattacks.Square(bench.twin, spelling, epsilon, QUERIES))},
        )


def case_one_pixel_mnist():
    """torchattacks scores its population of 9 once and then once a step, and its best member once a step."""
    import torchattacks

    bench = Bench("mnist-mlp", "digits", 50)
    np.random.seed(0)  # the peer draws from NumPy's global generator
    peers = {
        "torchattacks, its own population": torchattacks.OnePixel(bench.twin, steps=99),
        "torchattacks, population 333": torchattacks.OnePixel(bench.twin, steps=2, popsize=333),
    }
    return bench.rows(
        f"One-Pixel, {QUERIES:,} queries",
        bench.broken,
        {"OnePixel": lambda: bench.ours(ja.OnePixel(1, QUERIES))},
        {name: _peer(bench, attack) for name, attack in peers.items()},
    )


def _pace(work, model, images, labels, methods):
    """Each attack's queries a second, as a share of the model's on full batches that are already in place."""
    size = scorer_for(model, images.shape[1:]).batch_size
    batch, forward = jnp.asarray(np.resize(images, (size, *images.shape[1:]))), jax.jit(type(model).logits)
    calls = math.ceil(len(images) * 8 / size)
    for method in methods:
        first, warm, result = timed(
            lambda method=method: ja.attack(jax.random.key(0), model, images, labels, method), repeats=1
        )
        bare = calls * size / timed(lambda: [forward(model, batch) for _ in range(calls)])[1]
        pace = result.queries.sum() / warm
        quality = (
            f"{pace:,.0f} queries/s, {pace / bare:.0%} of the bare model's; {result.success.sum()} broken"
        )
        yield Row(work, type(method).__name__, first, warm, quality)


def case_query_pace_resnet():
    methods = ja.PatchSearch(queries=200), ja.ASES(queries=200), ja.Square(0.5, queries=200)
    return _pace(
        "200 queries, 64 images, ResNet-20", ja.load_model(RESNET), *ja.load_data(CIFAR, limit=64), methods
    )


def case_patches_vgg16(sides=(224, 32)):
    """ε is so small that no image falls, and every query is made."""
    import torch

    for side in sides:
        model, count, queries = random_vgg16(side), *((2, 224) if side == 224 else (16, 226))
        images = np.random.default_rng(0).random((max(count, 4), side, side, 3), np.float32)
        network, batch = (
            in_pytorch(model),
            torch.from_numpy(np.resize(images, (4 if side == 224 else 128, side, side, 3))),
        )
        with torch.inference_mode():
            _, warm, scores = timed(lambda network=network, batch=batch: network(batch), 1)
        bare, labels = len(batch) / warm, scores.argmax(1).numpy()[:count]
        peer = f"PyTorch's bare forward pass, channels last, {len(batch)} images"
        for method in (ja.ASES(epsilon=1e-3, queries=queries), ja.PatchSearch(epsilon=1e-3, queries=queries)):
            run = functools.partial(ja.attack, jax.random.key(0), model, images[:count], labels)
            first = timed(functools.partial(run, method.replace(queries=3)), 0)[0]  # only compiles
            _, warm, result = timed(functools.partial(run, method), 0)
            name, pace = type(method).__name__, result.queries.sum() / warm
            work = f"{name}, {count} × {queries} queries, VGG16 at {side} px"
            yield Row(work, name, first + warm, warm, f"{pace:,.1f} queries/s, {pace / bare:.2f} × PyTorch's")
            yield Row(work, peer, np.nan, result.queries.sum() / bare, f"{bare:,.1f} images/s", True)


def case_patches_large_images():
    """A light model, so that the time and the memory are the attacks' own."""
    images = ja.load_data(SHARED / "data" / "imagenet_224_sample.npz")[0]
    weights = jax.random.normal(jax.random.key(0), (224 * 224 * 3, 10))
    model = ja.Model(lambda weights, batch: batch.reshape(len(batch), -1) @ weights, weights)
    labels = model(images).argmax(1)
    methods = ja.PatchSearch(queries=100), ja.ASES(queries=100)
    return _pace("100 queries, 64 images of 224 pixels, a linear model", model, images, labels, methods)


def case_attack_command():
    first, warm, text = timed(lambda: command("jaxattack", "attack", "--json"), repeats=1)
    quality = "{successes} broken in {total_queries:,} queries".format(**json.loads(text))
    yield Row("jaxattack attack, 256 images, mnist-mlp", "command", first, warm, quality)
