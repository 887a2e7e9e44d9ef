"""Networks and defences on which `evaluate` is compared with AutoAttack, each in JAX and in PyTorch."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxattack as ja
from scripts import SHARED

MNIST, CIFAR = SHARED / "data/mnist_test.npz", SHARED / "data/cifar10_test.npz"
ROBUST = SHARED / "models/robust"
RESNET_2B = {"mean": (0.4914, 0.4822, 0.4465), "deviation": (0.2471, 0.2435, 0.2616)}
OVAL = {"mean": (0.485, 0.456, 0.406), "deviation": (0.225, 0.225, 0.225)}
WIDTHS = (784, 128, 128, 10)


def _relu(xp, hidden):
    return jax.nn.relu(hidden) if xp is jnp else hidden.relu()


def _winners(xp, hidden):
    top = jax.lax.top_k(hidden, 16)[0] if xp is jnp else hidden.topk(16)[0]
    return xp.where(hidden >= top[:, -1:], hidden, 0)


def _same(xp, values):
    return values


class Defence(NamedTuple):
    """An MLP for MNIST, written once for both libraries. It is trained with its activation alone."""

    before: Any = _same
    activation: Any = _relu
    after: Any = _same

    def __call__(self, xp, layers, images):
        hidden = self.before(xp, images.reshape(len(images), -1))
        for kernel, bias in layers[:-1]:
            hidden = self.activation(xp, hidden @ kernel + bias[None])
        return self.after(xp, hidden @ layers[-1][0] + layers[-1][1][None])


DEFENCES = {
    "rounded": Defence(before=lambda xp, x: 0.99 * xp.round(7 * x) / 7 + 0.01 * x),
    "saturated": Defence(activation=lambda xp, h: xp.tanh(50 * h)),
    "k-winners": Defence(activation=_winners),
    "tiny-logits": Defence(after=lambda xp, z: 1e-5 * z),
    "thermometer": Defence(before=lambda xp, x: sum((x > t / 6) * 0.2 for t in range(1, 6)) + 0 * x),
    "rippled": Defence(before=lambda xp, x: x + 0.02 * xp.sin(400 * x)),
    "squashed": Defence(after=lambda xp, z: xp.tanh(3 * z) + 1e-3 * xp.round(z)),
}


class Subject(NamedTuple):
    source: Any  # an ONNX file, or a key of DEFENCES
    data: Any
    count: int
    epsilons: dict[float, float]  # by norm
    options: dict[str, Any] = {}  # noqa: RUF012


def _at(linf, l2):
    return {math.inf: linf, 2: l2}


SUBJECTS = {
    "mnist_cnn_a_adv": Subject(ROBUST / "mnist_cnn_a_adv.onnx", ROBUST / "mnist_200.npz", 200, _at(0.3, 2.0)),
    "mnist_madry_tiny": Subject(
        ROBUST / "mnist_madry_tiny.onnx", ROBUST / "mnist_200.npz", 200, _at(0.3, 2.0)
    ),
    "cifar10_cnn_a_mix": Subject(
        ROBUST / "cifar10_cnn_a_mix.onnx", ROBUST / "cifar10_200.npz", 200, _at(2 / 255, 0.5)
    ),
    "mnist_cnn": Subject(SHARED / "models/mnist_cnn.onnx", MNIST, 100, _at(0.2, 2.0)),
    **{name: Subject(name, MNIST, 100, _at(0.1, 1.5)) for name in DEFENCES},
    "resnet_2b": Subject(
        SHARED / "verification/onnx/resnet_2b.onnx", CIFAR, 100, _at(8 / 255, 1.0), RESNET_2B
    ),
    "cifar_base_kw": Subject(
        SHARED / "verification/onnx/cifar_base_kw.onnx", CIFAR, 100, _at(8 / 255, 1.0), OVAL
    ),
    "cifar10_lenet": Subject(SHARED / "models/cifar10_lenet.onnx", CIFAR, 100, _at(1 / 255, 0.2)),
}


@functools.cache
def _trained(activation):
    import torch

    torch.manual_seed(0)
    images, labels = map(torch.tensor, ja.load_data(SHARED / "data/mnist_train.npz", limit=20_000))
    images = images / 255 if images.dtype == torch.uint8 else images
    linears = [torch.nn.Linear(*pair) for pair in itertools.pairwise(WIDTHS)]
    adam = torch.optim.Adam(torch.nn.ModuleList(linears).parameters(), 1e-3)
    for rows in torch.randint(len(images), (600, 128)):
        scores = Defence(activation=activation)(
            torch, [(each.weight.T, each.bias) for each in linears], images[rows]
        )
        adam.zero_grad()
        torch.nn.functional.cross_entropy(scores, labels[rows].long()).backward()
        adam.step()
    return [(each.weight.detach().numpy().T.copy(), each.bias.detach().numpy()) for each in linears]


def model(subject):
    if subject.source in DEFENCES:
        defence = DEFENCES[subject.source]
        return ja.Model(functools.partial(defence, jnp), _trained(defence.activation), name=subject.source)
    return ja.load_model(subject.source, **subject.options)


def _onnx_in_torch(path):
    """A small ONNX network as a function of tensors, for any batch size and without a final softmax."""
    import onnx
    import torch
    from torch.nn import functional

    graph = onnx.load(path).graph
    constants = {each.name: torch.tensor(onnx.numpy_helper.to_array(each)) for each in graph.initializer}
    (source,) = (each.name for each in graph.input if each.name not in constants)
    operations = {
        "Conv": lambda o, *a: torch.conv2d(*a, stride=o.get("strides", 1), padding=o.get("pads", (0, 0))[:2]),
        "MaxPool": lambda o, x: functional.max_pool2d(x, o["kernel_shape"], o["strides"]),
        "Gemm": lambda o, x, kernel, bias: torch.addmm(bias, x, kernel.T if o.get("transB") else kernel),
        "Transpose": lambda o, x: x.permute(o["perm"]),
        "Constant": lambda o: torch.tensor(onnx.numpy_helper.to_array(o["value"])),
        **dict.fromkeys(("Flatten", "Reshape"), lambda o, x, *_: x.flatten(1)),
        **dict.fromkeys(("Softmax", "Identity"), lambda o, x: x),
        **{
            name: lambda o, *a, name=name: getattr(torch, name.lower())(*a)
            for name in ("Relu", "Add", "Sub", "Mul", "Div", "MatMul")
        },
    }
    steps = [
        (
            operations[node.op_type],
            {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute},
            list(node.input),
            node.output[0],
        )
        for node in graph.node
    ]

    def network(images):
        values = {**constants, source: images}
        for operation, options, inputs, output in steps:
            values[output] = operation(options, *(values[name] for name in inputs))
        return values[graph.output[0].name]

    return network


def twin(subject):
    """A PyTorch module from NCHW images in [0, 1] to logits."""
    import torch

    module = torch.nn.Module()
    module.anchor = torch.nn.Parameter(torch.zeros(1))  # torchattacks reads the device from one
    if subject.source in DEFENCES:
        defence = DEFENCES[subject.source]
        layers = jax.tree.map(torch.tensor, _trained(defence.activation))
        module.forward = functools.partial(defence, torch, layers)
        return module.eval()
    module.network = _onnx_in_torch(subject.source)
    mean, deviation = (
        torch.tensor(subject.options.get(name, (usual,))).reshape(1, -1, 1, 1)
        for name, usual in (("mean", 0.0), ("deviation", 1.0))
    )
    if subject.source.stem == "cifar10_lenet":
        module.forward = lambda images: module.network(255 * images.permute(0, 2, 3, 1))
    else:
        module.forward = lambda images: module.network((images - mean) / deviation)
    return module.eval()


def autoattack(module, images, labels, norm, epsilon):
    """Which images stand after torchattacks' four stages."""
    import torch
    import torchattacks

    images, labels = torch.tensor(images.transpose(0, 3, 1, 2).copy()), torch.tensor(labels).long()
    examples = torchattacks.AutoAttack(module, "L2" if norm == 2 else "Linf", epsilon, seed=0)(images, labels)
    return ((module(examples).argmax(1) == labels) & (module(images).argmax(1) == labels)).numpy()
