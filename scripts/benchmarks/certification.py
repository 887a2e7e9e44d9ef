"""Certified radii beside auto_LiRPA, which runs only from its git source: put that on PYTHONPATH.

`python -m scripts.benchmarks.certification` compares the two libraries' bounds and our methods' radii, and
counts the images of CIFAR-10's test set that resnet_2b is verified on.
"""

import importlib.util
import json
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jaxattack as ja
from jaxattack.bounds.search import TOLERANCE
from scripts import SHARED
from scripts.benchmarks.harness import Row, command, timed
from scripts.samples import CIFAR, rightly_classified

RESNET_2B = SHARED / "verification/onnx/resnet_2b.onnx"
MEAN, DEVIATION = (0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)
HAS_PEER = importlib.util.find_spec("auto_LiRPA") is not None


def resnet_2b() -> Any:
    return ja.load_model(RESNET_2B, mean=MEAN, deviation=DEVIATION)


def sample(model: Any, data: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
    return rightly_classified(model, *ja.load_data(data, limit=4 * count), count)


def torch_mlp(model: Any) -> Any:
    from scripts.benchmarks.torch_twins import twin

    return twin(model.name)


def torch_resnet_2b(_: Any) -> Any:
    import onnx
    import torch

    graph = onnx.load(RESNET_2B).graph
    arrays = {array.name: torch.tensor(onnx.numpy_helper.to_array(array)) for array in graph.initializer}
    arrays[graph.node[0].input[1]] /= torch.tensor(DEVIATION).reshape(1, 3, 1, 1)

    class Network(torch.nn.Module):
        offset = np.float32(MEAN)  # taken from the images beforehand

        def __init__(self) -> None:
            super().__init__()
            self.weights = torch.nn.ParameterList(arrays.values())

        def forward(self, images: Any) -> Any:
            values = dict(zip(arrays, self.weights))
            values[graph.node[0].input[0]] = images
            for node in graph.node:
                given = {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}
                operation = {
                    "Conv": lambda *a, given=given: torch.conv2d(*a, given["strides"], given["pads"][:2]),
                    "Gemm": torch.nn.functional.linear,
                    "Flatten": lambda array: array.flatten(1),
                    "Relu": torch.relu,
                    "Add": torch.add,
                }[node.op_type]
                values[node.output[0]] = operation(*(values[name] for name in node.input))
            return values[graph.output[0].name]

    return Network()


def peer_bounds(network: Any, shape: tuple[int, ...], norm: float) -> Callable[..., Any]:
    """bounds(image, epsilon, rows) by auto_LiRPA's CROWN. Its patches serve only L∞."""
    import torch
    from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm

    options = {"conv_mode": "patches" if norm == math.inf else "matrix"}
    bounded = BoundedModule(network.eval(), torch.zeros(1, shape[2], *shape[:2]), bound_opts=options)

    @torch.no_grad()
    def bounds(image: np.ndarray, epsilon: float, rows: np.ndarray | None = None) -> Any:
        centred = (image - getattr(network, "offset", 0)).transpose(2, 0, 1)[None]
        point = BoundedTensor(torch.tensor(centred).contiguous(), PerturbationLpNorm(epsilon, norm))
        matrix = None if rows is None else torch.tensor(rows[None])
        return bounded.compute_bounds((point,), C=matrix, method="CROWN", bound_upper=rows is None)

    return bounds


def margins(label: int) -> np.ndarray:
    identity = np.eye(10, dtype=np.float32)
    return np.delete(identity[[label]] - identity, label, 0)


def peer_radius(bounds: Callable[..., Any], image: np.ndarray, label: int, typical: float) -> float:
    """Bisection to our own tolerance, from a bracket of a factor 4 either side of the typical radius."""
    rows = margins(label)
    low, high = typical / 4, typical * 4
    while bounds(image, low, rows)[0].min() <= 0 and low > 1e-9:
        low, high = low / 16, low
    while high > low * (1 + TOLERANCE):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if bounds(image, middle, rows)[0].min() > 0 else (low, middle)
    return low


def _radii(
    work: str, model: Any, data: Any, count: int, norm: float, twin: Callable[[Any], Any]
) -> Iterator[Row]:
    images, labels = sample(model, data, count)
    work = f"{work}, {count} certified radii"
    first, warm, certificate = timed(lambda: ja.certify(model, images, labels, norm).radius)
    yield Row(work, "certify", first, warm, f"mean radius {certificate.mean():.4g}")
    if HAS_PEER:
        start, bounds = time.perf_counter(), peer_bounds(twin(model), images.shape[1:], norm)
        bounds(images[0], certificate.mean().item())
        setup = time.perf_counter() - start
        seconds, _, radii = timed(
            lambda: [peer_radius(bounds, *pair, certificate.mean().item()) for pair in zip(images, labels)], 0
        )
        yield Row(
            work, "auto_LiRPA CROWN", setup + seconds, seconds, f"mean radius {np.mean(radii):.4g}", True
        )


def case_certify_mlp() -> Iterator[Row]:
    model = ja.load_model("mnist-mlp")
    yield from _radii("mnist-mlp, L2", model, "digits", 16, 2, torch_mlp)
    images, labels = sample(model, "digits", 4)
    first, warm, radius = timed(lambda: ja.certify(model, images, labels, method="tight").radius, 1)
    yield Row("mnist-mlp, L2, 4 tight radii", "certify", first, warm, f"mean radius {radius.mean():.4g}")


def case_certify_resnet_2b() -> Iterator[Row]:
    yield from _radii("resnet_2b, L∞", resnet_2b(), CIFAR, 8, math.inf, torch_resnet_2b)
    yield from _radii("resnet_2b, L2", resnet_2b(), CIFAR, 2, 2, torch_resnet_2b)


def _one_radius(name: str, model: Any, images: np.ndarray) -> Iterator[Row]:
    first, warm, found = timed(lambda: ja.certify(model, images[:1], model(images[:1]).argmax(1)), 1)
    quality = f"radius {found.radius[0]:.2g}, {found.status[0]}"
    yield Row(f"{name}, L2, 1 certified radius", "certify", first, warm, quality)


def case_certify_cnn7() -> Iterator[Row]:
    images, labels = ja.load_data(CIFAR, limit=512)
    return _one_radius(
        "CNN-7 after 4 steps", ja.train(jax.random.key(0), "cnn7", images, labels, epochs=1), images
    )


def case_certify_vgg16() -> Iterator[Row]:
    images, _ = ja.load_data(CIFAR, limit=1)
    return _one_radius("cifar10-vgg16", ja.load_model("cifar10-vgg16"), images)


def case_certify_command() -> Iterator[Row]:
    first, warm, text = timed(lambda: command("jaxattack", "certify", "--limit", 64, "--json"), 1)
    quality = f"mean radius {json.loads(text)['mean_radius']:.4g}"
    yield Row("mnist-mlp, L2, 64 certified radii, whole command", "jaxattack certify", first, warm, quality)


def compare_bounds() -> None:
    for model, data, twin, norm, epsilon in (
        (ja.load_model("mnist-mlp"), "digits", torch_mlp, 2, 0.3),
        (ja.load_model("mnist-mlp"), "digits", torch_mlp, math.inf, 0.01),
        (resnet_2b(), CIFAR, torch_resnet_2b, math.inf, 2 / 255),
        (resnet_2b(), CIFAR, torch_resnet_2b, 2, 0.15),
    ):
        images, _ = ja.load_data(data, limit=8)
        bounds = peer_bounds(twin(model), images.shape[1:], norm)
        theirs = np.array([[side.numpy()[0] for side in bounds(image, epsilon)] for image in images])
        lower, upper = jax.device_get(ja.score_bounds(model, images, epsilon, norm, box=False))
        gains = np.stack([lower - theirs[:, 0], theirs[:, 1] - upper])
        print(f"{model.name}, L{norm}, ε = {epsilon:.4g}: tighter by {gains.min():.1e} to {gains.max():.1e}")


def compare_radii() -> None:
    model = ja.load_model("mnist-mlp")
    images, labels = sample(model, "digits", 64)
    for name, options in {"plain CROWN": {"box": False}, "default": {}, "tight": {"method": "tight"}}.items():
        radius = ja.certify(model, images, labels, **options).radius
        print(f"mnist-mlp, {len(images)} digits, {name}: mean L2 radius {radius.mean():.4f}", flush=True)
    closest = ja.attack(jax.random.key(0), model, images, labels, ja.MinimumNorm()).l2
    print(
        f"The closest examples found: mean {closest.mean():.4f}, at least {min(closest / radius):.2f} radii"
    )


def count_verified() -> None:
    """One bound an image and radius, where `certify` would take four."""
    model, (images, labels) = resnet_2b(), ja.load_data(CIFAR)

    @jax.jit
    def verified(model: Any, image: Any, rows: Any, epsilon: float) -> Any:
        box = (image[None] - epsilon).clip(0), (image[None] + epsilon).clip(max=1)
        return (ja.output_bounds(model, *box, rows)[0] > 0).all()

    left = [index for index, image in enumerate(images) if model(image[None]).argmax() == labels[index]]
    model, count = jax.device_put(model), 0
    for levels in (2, 1):  # what holds within 2/255 holds within 1/255
        failed = [i for i in left if not verified(model, images[i], margins(labels[i]), levels / 255)]
        left, count = failed, count + len(left) - len(failed)
        print(f"resnet_2b is verified at {levels}/255 on {count / len(images):.2%}", flush=True)


if __name__ == "__main__":
    if HAS_PEER:
        compare_bounds()
    compare_radii()
    count_verified()
