"""The papers' networks in Flax. All take (N, H, W, C) pixels in [0, 1] and give logits.

CNN-7, Wide-ResNet, ResNeXt and DenseNet have the shapes of Xu et al. 2020, "Automatic Perturbation
Analysis for Scalable Certified Robustness and Beyond".
"""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxattack.core.convolution import Geometry, Pair, convolve
from jaxattack.core.pooling import max_pool, sum_pool
from jaxattack.models.card import Card, parse_architecture

VGG_BLOCKS = ((2, 1), (2, 2), (3, 4), (3, 8), (3, 8))  # convolutions, and channels in units of the width
MOMENTUM = 0.9  # of batch normalisation's stored statistics
LARGE_LAYER = 2**26  # weights, from which a dense layer is kept from fusing: only the first of VGG16's head
STRIDED_CNN7_FROM = 56  # pixels: the crop of Xu et al.'s Tiny ImageNet version, whose last layer has stride 2
VGG_DENSE_HEAD_FROM = 224  # pixels; smaller images get an average and one linear layer instead


class Conv(nn.Module):
    """A square convolution with a bias, padded so that stride 1 keeps the size."""

    channels: int
    size: int = 3
    stride: int = 1
    groups: int = 1

    @nn.compact
    def __call__(self, maps: Array) -> Array:
        shape = (self.size, self.size, maps.shape[-1] // self.groups, self.channels)
        kernel = self.param("kernel", nn.initializers.he_uniform(), shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.channels,), jnp.float32)
        margin = (self.size // 2, self.size // 2)
        geometry = Geometry((self.stride, self.stride), (margin, margin), groups=self.groups)
        dtype = jnp.result_type(maps, kernel)
        return convolve(maps.astype(dtype), kernel.astype(dtype), geometry) + bias.reshape(1, 1, 1, -1)


def _pool_2x2(maps: Array) -> tuple[Pair, Geometry]:
    """Disjoint 2 × 2 windows; a side that is down to one pixel stays."""
    window = min(maps.shape[1], 2), min(maps.shape[2], 2)
    return window, Geometry(strides=window)


def _batch_norm_relu(maps: Array, training: bool) -> Array:
    return nn.relu(nn.BatchNorm(use_running_average=not training, momentum=MOMENTUM)(maps))


class NoFeatures(nn.Module):
    """An MLP has no features but its input."""

    def __call__(self, maps: Array, training: bool) -> Array:
        return maps


class VGG16(nn.Module):
    """The 13 convolutions of Simonyan and Zisserman, 2015; with `average`, then a global average."""

    width: int
    average: bool = False

    @nn.compact
    def __call__(self, maps: Array, training: bool) -> Array:
        for block, (layers, factor) in enumerate(VGG_BLOCKS, 1):
            for layer in range(1, layers + 1):
                maps = Conv(self.width * factor, name=f"conv{block}_{layer}")(maps)
                # ReLU and max-pooling commute; pooling first leaves a quarter of the ReLUs.
                maps = nn.relu(max_pool(maps, *_pool_2x2(maps)) if layer == layers else maps)
        return maps.mean((1, 2)) if self.average else maps


class CNN4(nn.Module):
    """Two strided convolutions, as in the small networks of verification benchmarks."""

    width: int

    @nn.compact
    def __call__(self, maps: Array, training: bool) -> Array:
        return nn.relu(Conv(2 * self.width, 3, 2)(nn.relu(Conv(self.width, 5, 2)(maps))))


class CNN7(nn.Module):
    """The five convolutions of the seven-layer network that certified training commonly uses."""

    width: int

    @nn.compact
    def __call__(self, maps: Array, training: bool) -> Array:
        last_stride = 2 if min(maps.shape[1:3]) >= STRIDED_CNN7_FROM else 1
        for factor, stride in ((1, 1), (1, 1), (2, 2), (2, 1), (2, last_stride)):
            maps = _batch_norm_relu(Conv(self.width * factor, stride=stride)(maps), training)
        return maps


class WideResNet(nn.Module):
    """Three pre-activation residual blocks (Zagoruyko and Komodakis, 2016)."""

    width: int

    @nn.compact
    def __call__(self, maps: Array, training: bool) -> Array:
        maps = Conv(16)(maps)
        for factor, stride in ((1, 1), (2, 2), (4, 2)):
            inner = nn.relu(Conv(self.width * factor)(_batch_norm_relu(maps, training)))
            inner = Conv(self.width * factor, stride=stride)(inner)
            maps = inner + Conv(self.width * factor, 1, stride)(maps)
        return nn.relu(maps).mean((1, 2))


class ResNeXt(nn.Module):
    """Three bottleneck blocks of cardinality 2 (Xie et al., 2017)."""

    width: int

    @nn.compact
    def __call__(self, maps: Array, training: bool) -> Array:
        maps = nn.relu(Conv(16)(maps))
        for factor, stride in ((1, 1), (2, 2), (4, 2)):
            channels = 2 * self.width * factor
            inner = _batch_norm_relu(Conv(channels, 1)(maps), training)
            inner = nn.relu(Conv(channels, stride=stride, groups=2)(inner))
            maps = nn.relu(Conv(2 * channels, 1)(inner) + Conv(2 * channels, 1, stride)(maps))
        return maps


class DenseNet(nn.Module):
    """Dense blocks of 2, 4 and 4 bottleneck layers (Huang et al., 2017)."""

    width: int  # the growth rate

    @nn.compact
    def __call__(self, maps: Array, training: bool) -> Array:
        maps = Conv(2 * self.width)(maps)
        for block, layers in enumerate((2, 4, 4)):
            if block:
                maps = Conv(maps.shape[-1] // 2, 1)(_batch_norm_relu(maps, training))
                maps = sum_pool(maps, *_pool_2x2(maps)) / 4
            for _ in range(layers):
                inner = Conv(4 * self.width, 1)(_batch_norm_relu(maps, training))
                maps = jnp.concatenate([Conv(self.width)(_batch_norm_relu(inner, training)), maps], -1)
        return _batch_norm_relu(maps, training)


class Head(nn.Module):
    """Dense layers with ReLUs between them, and dropout before the last."""

    hidden: tuple[int, ...]
    classes: int
    dropout: float

    @nn.compact
    def __call__(self, features: Array, training: bool) -> Array:
        values = features.reshape(len(features), -1)
        for layer, width in enumerate(self.hidden, 1):
            dense = nn.Dense(width, kernel_init=nn.initializers.he_uniform(), name=f"dense{layer}")
            large, values = values.shape[1] * width >= LARGE_LAYER, dense(values)
            # On CPU, XLA fuses layers across `relu`, which for a few images slows a large one fortyfold.
            values = jnp.where(values <= 0, 0, values) if large else nn.relu(values)
        values = nn.Dropout(self.dropout, deterministic=not training)(values)
        small = nn.initializers.variance_scaling(0.1, "fan_in", "uniform")
        return nn.Dense(self.classes, kernel_init=small, name="logits")(values)


class FlaxClassifier(nn.Module):
    """Normalisation, features and a head. Equal cards give equal, hashable modules."""

    features: nn.Module
    head: Head
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def extract(self, images: Array, training: bool = False) -> Array:
        mean, deviation = (jnp.array([[[values]]], images.dtype) for values in (self.mean, self.deviation))
        return self.features((images - mean) * (1 / deviation), training)

    def decide(self, features: Array, training: bool = False) -> Array:
        return self.head(features, training)

    def __call__(self, images: Array, training: bool = False) -> Array:
        return self.decide(self.extract(images, training), training)


def build_network(card: Card) -> FlaxClassifier:
    """The Flax module that a card describes."""
    family, depth, width = parse_architecture(card.architecture)
    features: nn.Module
    hidden: tuple[int, ...]
    if family == "mlp":
        features, hidden = NoFeatures(), (width,) * (depth - 1)
    elif family == "vgg16":
        small = min(card.input_shape[:2]) < VGG_DENSE_HEAD_FROM
        features, hidden = VGG16(width, average=small), () if small else (64 * width,) * 2
    elif family == "cnn4":
        features, hidden = CNN4(width), (8 * width,)
    else:
        families = {"cnn7": CNN7, "wide-resnet": WideResNet, "resnext": ResNeXt, "densenet": DenseNet}
        features, hidden = families[family](width), (512,)
    dropout = card.recipe.dropout if card.recipe else 0.0
    return FlaxClassifier(features, Head(hidden, card.classes, dropout), card.mean, card.deviation)
