"""Robust objectives: adversarial training (Madry et al. 2018) and IBP training (Gowal et al. 2018)."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattack.attacks.gradient.pgd import PGD
from jaxattack.attacks.single import attack_one
from jaxattack.bounds.intervals import margin_bounds
from jaxattack.bounds.propagation import in_full_precision
from jaxattack.core.batching import map_batches
from jaxattack.core.inputs import as_images, as_labels
from jaxattack.core.model import Model
from jaxattack.core.norms import Norm
from jaxattack.driver.bracketing import bracket
from jaxattack.models.card import Recipe

ATTACKED_IMAGES = 500  # of the test images, for the card: a standard error of at most 2.2 points
RAMP = 0.02, 0.4  # the shares of the run between which ε grows from 0; a full ε from the start kills neurons
CERTIFIED_EXCESS = 1.1  # IBP is trained at this multiple of ε, which generalises better to unseen images
INITIAL_GAIN = 2  # of intervals in a new layer; at 1, the signal fades where no batch norm restores it
PATH_LENGTH = 2.5  # of all PGD steps together, in radii: enough to cross the ball
LONGEST_STRIDE = 1.25  # in radii: that of single-step training (Wong et al. 2020)


def ramped(epsilon: float, progress: Array | float) -> Array:
    """ε at `progress` (0 to 1) into the run. It starts slowly, while the intervals are still wide."""
    return epsilon * jnp.clip((progress - RAMP[0]) / (RAMP[1] - RAMP[0]), 0, 1) ** 2


def narrowed(weights: dict[str, Array]) -> dict[str, Array]:
    """He's initial weights, scaled so that intervals don't grow with a layer's inputs (Shi et al. 2021)."""

    def scaled(kernel: Array) -> Array:
        return kernel * min(INITIAL_GAIN * math.sqrt(math.pi / math.prod(kernel.shape[:-1])), 1)

    hidden = {name for name, array in weights.items() if array.ndim > 1 and "/logits/" not in name}
    return weights | {name: scaled(weights[name]) for name in hidden}


def certified_loss(model: Model, images: Array, labels: Array, epsilon: Array, norm: Norm) -> Array:
    """An upper bound on the mean cross-entropy within `epsilon`: that of each margin's lower bound."""
    margins = margin_bounds(model, images, labels, CERTIFIED_EXCESS * epsilon, norm)
    return jax.nn.softplus(jax.nn.logsumexp(-margins, 1)).mean()


def worst_images(
    key: Array, model: Model, images: Array, labels: Array, epsilon: Any, norm: Norm, steps: int
) -> Array:
    """PGD's last point for every image, whether it is misclassified or not."""
    method = PGD(epsilon, norm.order, steps, min(PATH_LENGTH / steps, LONGEST_STRIDE))

    def one(key: Array, image: Array, label: Array) -> Array:
        return attack_one(key, model, image, label, method, exhaustive=True).adversarial

    return jax.vmap(one)(jax.random.split(key, len(images)), images, labels)


def robust_accuracy(key: Array, model: Model, recipe: Recipe, images: Any, labels: Any) -> tuple[float, int]:
    """The share that is certified, or that `evaluate`'s attacks leave standing, and of how many images."""
    epsilon, norm, labels = recipe.epsilon or 0, Norm.of(float(recipe.norm)), as_labels(labels, len(images))
    if recipe.robust == "pgd":
        pixels, labels = as_images(images[:ATTACKED_IMAGES], model.input_shape), labels[:ATTACKED_IMAGES]
        found = bracket(key, model, pixels, labels, norm.order, method=None, radii=[epsilon])
        return float(np.mean(found.correct & (found.upper > epsilon))), len(labels)

    def proved(rows: np.ndarray) -> Array:
        return _is_certified(model, as_images(images[rows], model.input_shape), labels[rows], epsilon, norm)

    size = min(recipe.batch_size, len(labels))
    return float(map_batches(proved, np.arange(len(labels)), size, pad=True).mean()), len(labels)


@jax.jit(static_argnums=4)
@in_full_precision
def _is_certified(model: Model, images: Array, labels: Array, epsilon: float, norm: Norm) -> Array:
    return (margin_bounds(model, images, labels, epsilon, norm) > 0).all(1)
