"""The benchmarked models as PyTorch modules with the same weights, for the peers. They take (N, C, H, W)."""

import itertools

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import nn
from torch.nn import functional

from jaxattack.models.catalogue import find_card, find_weights
from scripts.samples import RESNET


def mlp(name):
    """A bundled MLP, with its normalisation folded into the first layer."""
    card, weights = find_card(name), find_weights(name)
    hidden = sorted({key.rpartition("/")[0] for key in weights if "/dense" in key})
    layers = [nn.Flatten()]
    for path in [*hidden, "params/head/logits"]:
        kernel, bias = weights[f"{path}/kernel"], weights[f"{path}/bias"]
        if path == hidden[0]:
            kernel = kernel.reshape(*card.input_shape, -1) / np.float32(card.deviation)[:, None]
            bias = bias - np.float32(card.mean) @ kernel.sum((0, 1))
            kernel = kernel.transpose(2, 0, 1, 3).reshape(-1, len(bias))
        layer = nn.Linear(*kernel.shape)
        layer.load_state_dict({"weight": _tensor(kernel.T), "bias": _tensor(bias)})
        layers += [layer, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class ResNet20(nn.Module):
    """With batch normalisation folded into the convolutions, as in the ONNX file."""

    def __init__(self, layout=torch.channels_last):
        super().__init__()
        self.layout = layout
        graph = onnx.load(RESNET).graph
        arrays = {tensor.name: tensor for tensor in graph.initializer}
        arrays |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}

        def operands(kind):
            nodes = [node for node in graph.node if node.op_type == kind]
            return [
                [_tensor(numpy_helper.to_array(arrays[name])) for name in node.input[1:]] for node in nodes
            ]

        [[self.mean]], [[self.deviation]] = operands("Sub"), operands("Div")
        self.convolutions, [self.head] = operands("Conv"), operands("Gemm")
        self.anchor = nn.Parameter(torch.zeros(1))  # torchattacks finds the device from a parameter

    def forward(self, images):
        images = images.flatten(1).view(images.shape)  # torchattacks needs a contiguous gradient
        maps = ((images - self.mean) / self.deviation).contiguous(memory_format=self.layout)
        maps = functional.conv2d(maps, *self.convolutions[0], padding=1).relu_()
        for first, second in zip(self.convolutions[1::2], self.convolutions[2::2]):
            added = len(first[0]) - maps.shape[1]
            inner = functional.conv2d(maps, *first, stride=2 if added else 1, padding=1).relu_()
            if added:
                maps = functional.pad(maps[:, :, ::2, ::2], (0, 0, 0, 0, added // 2, added // 2))
            maps = (functional.conv2d(inner, *second, padding=1) + maps).relu_()
        return functional.linear(maps.mean((2, 3)), *self.head)


class _Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        first, second = _normalised(inputs, outputs, 3, stride), _normalised(outputs, outputs, 3, 1)
        self.inner = nn.Sequential(first, nn.ReLU(True), second)
        self.shortcut = _normalised(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, maps):
        return (self.inner(maps) + self.shortcut(maps)).relu_()


def _normalised(inputs, outputs, size, stride):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


def random_resnet18():
    """Weights don't change the time, and random ones need no download."""
    blocks = [_Residual(*pair) for pair in itertools.pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512))]
    stem = _normalised(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))


class Timm(nn.Module):
    """A trained network of timm's, from pixels in [0, 1], in PyTorch's faster layout."""

    def __init__(self, source):
        import timm

        super().__init__()
        self.network = timm.create_model(source.removeprefix("timm/"), pretrained=True)
        self.network.to(memory_format=torch.channels_last)
        self.mean, self.deviation = (
            torch.tensor(self.network.pretrained_cfg[name]).view(1, -1, 1, 1) for name in ("mean", "std")
        )

    def forward(self, images):
        images = images.flatten(1).view(images.shape)  # torchattacks needs a contiguous gradient
        return self.network(
            ((images - self.mean) / self.deviation).contiguous(memory_format=torch.channels_last)
        )


def twin(source):
    if str(source).startswith("timm/"):
        return Timm(source).eval().requires_grad_(False)
    return (ResNet20() if source == RESNET else mlp(source)).eval().requires_grad_(False)


def _tensor(array):
    return torch.tensor(np.ascontiguousarray(array))
