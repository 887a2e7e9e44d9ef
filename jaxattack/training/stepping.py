"""One step of training, as a pure function. Weights are flat dicts, under their names in the files."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array, lax

from jaxattack.core.inputs import as_pixels
from jaxattack.core.model import Model, search_precision
from jaxattack.core.norms import Norm
from jaxattack.models.card import Recipe
from jaxattack.models.networks import MOMENTUM, FlaxClassifier
from jaxattack.models.restoring import Inference
from jaxattack.training import robust
from jaxsweep.pytree import PyTree

FEATURES = "params/features/"
LARGEST_GRADIENT = 10.0  # in certified training, as in Shi et al. 2021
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
    adamw = optax.adamw(1.0, weight_decay=recipe.weight_decay, mask=only_kernels)
    # Wide intervals give gradients that would blind Adam for thousands of steps.
    return (
        optax.chain(optax.clip_by_global_norm(LARGEST_GRADIENT), adamw)
        if recipe.robust == "certified"
        else adamw
    )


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

    def as_model(weights: dict[str, Array]) -> Model:
        return Model(Inference(network), unflatten_dict(frozen | weights, sep="/"))

    def run(weights: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        """The logits in training mode, and the statistics that this batch leaves."""
        variables, rngs = as_model(weights).params, {"dropout": dropout_key}
        logits, changed = network.apply(variables, method=forward, rngs=rngs, mutable=["batch_stats"])
        return logits, flatten_dict(changed, sep="/")

    def plain_loss(learned: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        logits, statistics = run(learned | state.statistics)
        wanted = optax.smooth_labels(jax.nn.one_hot(labels, network.head.classes), recipe.label_smoothing)
        return optax.softmax_cross_entropy(logits, wanted).mean(), statistics

    def certified_loss(learned: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        batch = statistics = state.statistics
        if statistics and learns_features(learned):
            # Intervals are normalised by the clean batch's statistics (Shi et al. 2021). An update of
            # stored zeros gives those, times 1 - MOMENTUM.
            update = run(learned | optax.tree.zeros_like(statistics))[1]
            batch = optax.tree.scale(1 / (1 - MOMENTUM), update)
            statistics = optax.tree.add_scale(update, MOMENTUM, statistics)
        return robust.certified_loss(as_model(learned | batch), inputs, labels, epsilon, norm), statistics

    epsilon, norm = robust.ramped(recipe.epsilon or 0, progress), Norm.of(float(recipe.norm))
    loss = certified_loss if recipe.robust == "certified" else plain_loss
    # Training may use an accelerator's faster products, but bounds refuse them.
    with search_precision("highest" if recipe.robust == "certified" else "default"):
        if recipe.robust == "pgd":
            current, attack_key = as_model(state.learned | state.statistics), jax.random.fold_in(key, 2)
            inputs = robust.worst_images(
                attack_key, current, inputs, labels, epsilon, norm, recipe.attack_steps
            )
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
