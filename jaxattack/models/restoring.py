"""From a card and its weights to a `Model`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from jaxattack.core.model import Model
from jaxattack.models.card import Card
from jaxattack.models.networks import FlaxClassifier, build_network
from jaxattack.models.storage import Weights
from jaxsweep.errors import InputError


@dataclasses.dataclass(frozen=True)
class Inference:
    """A network's `apply`. Unlike the bound method it is equal between loads, so they share compiled code."""

    network: FlaxClassifier

    def __call__(self, variables: Any, images: Array) -> Any:
        return self.network.apply(variables, images)


def restore(card: Card, weights: Weights, name: str) -> Model:
    """The card's network with these weights, whose names and shapes are checked."""
    network = build_network(card)
    wanted = weight_shapes(network, card.input_shape)
    for weight, shape in wanted.items():
        if weight not in weights or weights[weight].shape != shape:
            raise InputError(f"{name}: its {card.architecture} needs weights {weight} of shape {shape}")
    variables = unflatten_dict(jax.device_put({weight: weights[weight] for weight in wanted}), sep="/")
    return Model(Inference(network), variables, card.input_shape, card.class_names, name)


@functools.cache
def weight_shapes(network: FlaxClassifier, input_shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    variables = jax.eval_shape(lambda: network.init(jax.random.key(0), jnp.zeros((1, *input_shape))))
    return {name: leaf.shape for name, leaf in flatten_dict(variables, sep="/").items()}
