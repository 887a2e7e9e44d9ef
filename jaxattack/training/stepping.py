"""One step of training, as a pure function. Weights are flat dicts, under their names in the files."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array, lax

from jaxattack.core.inputs import as_pixels
from jaxattack.models.card import Recipe
from jaxattack.models.networks import FlaxClassifier
from jaxsweep.pytree import PyTree

FEATURES = "params/features/"
WARM_UP = 0.1  # share of the steps


class TrainState(PyTree):
    """All that changes from step to step, and so all that a checkpoint holds."""

    learned: dict[str, Array]
    statistics: dict[str, Array]  # of batch normalisation
    optimizer: Any


def start_state(learned: dict[str, Array], statistics: dict[str, Array], recipe: Recipe) -> TrainState:
    return TrainState(learned, statistics, _optimizer(recipe).init(learned))


def learns_features(learned: dict[str, Any]) -> bool:
    return any(name.startswith(FEATURES) for name in learned)


def _optimizer(recipe: Recipe) -> optax.GradientTransformation:
    """AdamW at rate 1; `step` scales its updates, so that the length of a run is not compiled in."""
    only_kernels = functools.partial(jax.tree.map, lambda leaf: leaf.ndim > 1)
    return optax.adamw(1.0, weight_decay=recipe.weight_decay, mask=only_kernels)


@functools.partial(jax.jit, static_argnames=("network", "recipe", "extracted"), donate_argnames="state")
def step(
    key: Array,
    state: TrainState,
    frozen: dict[str, Array],
    inputs: Array,
    labels: Array,
    progress: Array | float,
    *,
    network: FlaxClassifier,
    recipe: Recipe,
    extracted: bool,
) -> tuple[TrainState, Array]:
    """Learn from one batch of images, or of `extracted` features, `progress` (0 to 1) into the run.

    Returns the new state and the batch's loss.
    """
    augment_key, dropout_key = jax.random.split(key)
    if not extracted:
        inputs = augment(augment_key, as_pixels(inputs), recipe.shift, recipe.flip)

    def forward(bound: FlaxClassifier) -> Array:
        # Frozen features keep their batch statistics too.
        features = inputs if extracted else bound.extract(inputs, training=learns_features(state.learned))
        return bound.decide(features, training=True)

    def loss(learned: dict[str, Array]) -> tuple[Array, Any]:
        variables = unflatten_dict(frozen | learned | state.statistics, sep="/")
        logits, changed = network.apply(
            variables, method=forward, rngs={"dropout": dropout_key}, mutable=["batch_stats"]
        )
        wanted = optax.smooth_labels(jax.nn.one_hot(labels, network.head.classes), recipe.label_smoothing)
        return optax.softmax_cross_entropy(logits, wanted).mean(), flatten_dict(changed, sep="/")

    with jax.default_matmul_precision("default"):  # training may use an accelerator's faster products
        (value, statistics), gradient = jax.value_and_grad(loss, has_aux=True)(state.learned)
    updates, optimizer = _optimizer(recipe).update(gradient, state.optimizer, state.learned)
    rate = optax.warmup_cosine_decay_schedule(0.0, recipe.learning_rate, WARM_UP, 1.0)(progress)
    learned = {
        name: weights + rate * (recipe.head_rate_factor if "/logits/" in name else 1) * updates[name]
        for name, weights in state.learned.items()
    }
    return TrainState(learned, statistics, optimizer), value


def augment(key: Array, images: Array, shift: int, flip: bool) -> Array:
    """Move each image (N, H, W, C) by up to `shift` pixels, reflecting at the borders; mirror half."""
    shift_key, flip_key = jax.random.split(key)
    if shift:
        padded = jnp.pad(images, ((0, 0), (shift, shift), (shift, shift), (0, 0)), "reflect")
        rows, columns = jax.random.randint(shift_key, (2, len(images)), 0, 2 * shift + 1)
        crop = jax.vmap(lambda one, row, column: lax.dynamic_slice(one, (row, column, 0), images.shape[1:]))
        images = crop(padded, rows, columns)
    if flip:
        mirrored = jax.random.bernoulli(flip_key, shape=(len(images), 1, 1, 1))
        images = jnp.where(mirrored, images[:, :, ::-1], images)
    return images
