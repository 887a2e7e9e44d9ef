"""Train one of the papers' networks, and store it where `load_model` can open it."""

import functools
import hashlib
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from jaxattack.core.batching import map_batches
from jaxattack.core.inputs import as_images, as_labels
from jaxattack.core.model import Model
from jaxattack.models import catalogue, storage
from jaxattack.models.card import CARD_FILE, WEIGHTS_FILE, Card, Recipe, parse_architecture, read_card
from jaxattack.models.networks import FlaxClassifier, build_network
from jaxattack.models.restoring import restore
from jaxattack.models.storage import Weights
from jaxattack.training import stepping
from jaxattack.training.accuracy import accuracy
from jaxattack.training.checkpoints import CHECKPOINT_FILE, claimed, is_finished, resume, save_checkpoint
from jaxattack.training.robust import narrowed, robust_accuracy
from jaxsweep.errors import InputError
from jaxsweep.files import StrPath, write_json
from jaxsweep.interrupts import deferred_interrupt
from jaxsweep.ui.terminal import progress_bar

MOST_CLASSES = 100_000  # a larger label is an identifier, and would make the last layer huge
LEAST_VARIANCE = 1e-4  # of a channel, so that a constant one is not divided by 0


def train(
    key: Array,
    architecture: str,
    images: Any,
    labels: Any,
    *,
    test: tuple[Any, Any] | None = None,
    out: StrPath | None = None,
    int8: bool = False,
    class_names: Sequence[str] | None = None,
    data: str = "",
    notes: str = "",
    checkpoint_seconds: float = 60.0,
    progress: bool = False,
    **settings: Any,
) -> Model:
    """Train a classifier with AdamW, a linear warm-up and a cosine decay.

    Args:
        key: decides the initial weights, the order of the images and the augmentation.
        architecture: "mlp-DEPTHxWIDTH", "vgg16", "cnn4",
            "cnn7", "wide-resnet", "resnext" or "densenet".
            "NAME-WIDTH", such as "vgg16-16", sets the width.
        images: (N, H, W, C), as floats in [0, 1] or as uint8.
        labels: (N,) class indices.
        test: (images, labels) on which the card's accuracy is measured.
        out: a folder for checkpoints, and then for the weights and their card. The same call again
            resumes the run, also after Ctrl-C, or loads the finished model.
        int8: store the kernels in 8 bits. The returned model has the weights as stored.
        class_names: one name a class.
        data, notes: free text for the card.
        checkpoint_seconds: the time between checkpoints.
        progress: show progress on standard error.
        **settings: the fields of `Recipe`: epochs, batch_size, learning_rate, head_rate_factor,
            weight_decay, label_smoothing, dropout, shift, flip, start and freeze.
            With `robust="pgd"` it learns from PGD's examples (`attack_steps` gradients each), and with
            `robust="certified"` from interval bounds, within `epsilon` in `norm` (1, 2 or, by default,
            `math.inf`). The card then has the robust accuracy on `test` too.

    Returns:
        The trained `Model`, which normalises its own input.

    >>> import jax, jaxattack as ja
    >>> images, labels = ja.load_data("digits")
    >>> model = ja.train(jax.random.key(0), "mlp-2x32", images, labels, epochs=20, batch_size=32)
    >>> bool((model(images).argmax(1) == labels).mean() > 0.8)
    True
    """
    parse_architecture(architecture)
    recipe = Recipe.checked(**settings)
    labels = as_labels(labels, len(images), len(class_names) if class_names else MOST_CLASSES)
    mean, deviation, digest = _pixel_statistics(images, recipe.start)
    card = Card(
        architecture=architecture,
        input_shape=as_images(images[:1]).shape[1:],
        mean=mean,
        deviation=deviation,
        classes=len(class_names) if class_names else max(2, int(labels.max()) + 1),
        class_names=tuple(class_names) if class_names else None,
        storage="int8" if int8 else "float32",
        recipe=recipe,
    )
    # All that decides the result, so that only the same run is resumed.
    identity = digest + labels.tobytes() + _key_words(key).tobytes() + card.identity().encode()
    run = hashlib.sha256(identity).hexdigest()[:16]
    card = card.model_copy(update={"run": run, "data": data, "notes": notes})
    if test is not None:  # a mistake here must not wait for the end of the run
        as_images(test[0][:1], card.input_shape)
        as_labels(test[1], len(test[0]), card.classes, "test labels")
    fit = functools.partial(_fit, key, card, images, labels, interval=checkpoint_seconds, progress=progress)
    if out is None:
        return _finish(card, *fit(None), architecture)[0]
    folder = Path(out)
    with claimed(folder):
        if is_finished(folder, run):
            return restore(read_card(folder), catalogue.find_weights(str(folder.resolve())), folder.name)
        model, card, stored = _finish(card, *fit(folder), folder.name)
        if test is not None:
            measured = accuracy(model, *test, progress=progress)
            card = card.model_copy(update={"accuracy": measured, "test_images": len(test[0])})
        if test is not None and recipe.robust:
            share, count = robust_accuracy(key, model, recipe, *test)
            card = card.model_copy(update={"robust_accuracy": share, "robust_test_images": count})
        storage.write_arrays(folder / WEIGHTS_FILE, stored)
        write_json(folder / CARD_FILE, card.model_dump())
        (folder / CHECKPOINT_FILE).unlink()
    return model


def _finish(card: Card, learned: Weights, frozen: Weights, name: str) -> tuple[Model, Card, Weights]:
    """The model with its weights as they are stored, its card, and the arrays to store."""
    own, start = frozen | learned, card.recipe and card.recipe.start
    if start == catalogue.IMAGENET and frozen and not stepping.learns_features(learned):
        card = card.model_copy(update={"base": start})  # no need to store a copy of its features
        own = {name: array for name, array in own.items() if not name.startswith(stepping.FEATURES)}
    stored = storage.to_int8(own) if card.storage == "int8" else own
    return restore(card, frozen | storage.to_float(stored), name), card, stored


def _key_words(key: Array) -> np.ndarray:
    return np.asarray(jax.random.key_data(key))


def _pixel_statistics(images: Any, start: str | None) -> tuple[tuple[float, ...], tuple[float, ...], bytes]:
    """Check every image. Returns each channel's mean and deviation, or `start`'s, and the pixels' digest."""
    if not len(images):
        raise InputError("there are no images to train on")
    digest = hashlib.sha256()

    def moments(batch: np.ndarray) -> np.ndarray:
        pixels = as_images(batch)
        digest.update(np.ascontiguousarray(batch).data)
        planes = np.ascontiguousarray(np.moveaxis(pixels, -1, 1))
        return np.stack([planes.mean((2, 3)), np.square(planes).mean((2, 3))], 1)

    mean, square = map_batches(moments, images).mean(0, np.float64)
    if start:
        card = catalogue.find_card(start)
        if len(card.mean) != len(mean):
            raise InputError(f"{start} takes {len(card.mean)} channels, the images have {len(mean)}")
        return card.mean, card.deviation, digest.digest()
    deviation = np.sqrt(np.maximum(square - mean**2, LEAST_VARIANCE))
    return tuple(mean.round(4).tolist()), tuple(deviation.round(4).tolist()), digest.digest()


@functools.partial(jax.jit, static_argnums=(1, 2))
def _initialise(key: Array, network: FlaxClassifier, input_shape: tuple[int, ...]) -> dict[str, Array]:
    return flatten_dict(network.init(key, jnp.zeros((1, *input_shape), jnp.float32)), sep="/")


def _initial_weights(key: Array, card: Card, recipe: Recipe) -> tuple[dict[str, Array], ...]:
    """The weights to learn, the frozen ones, and the statistics of batch normalisation."""
    weights = _initialise(key, build_network(card), card.input_shape)
    weights = narrowed(weights) if recipe.robust == "certified" else weights
    copied = {}
    if recipe.start:
        given = catalogue.find_weights(recipe.start)
        copied = {
            name: given[name] for name in weights if np.shape(given.get(name, 0)) == weights[name].shape
        }
        if not any(array.ndim > 1 for array in copied.values()):
            raise InputError(f"no layer of {recipe.start} fits {card.architecture}")
        weights |= jax.device_put(copied)
    beginnings = tuple(f"params/{beginning}" for beginning in recipe.freeze)
    for beginning, given_as in zip(beginnings, recipe.freeze):
        matches = [name for name in weights if name.startswith(beginning)]
        if not matches or not all(name in copied for name in matches):
            layers = dict.fromkeys(name.removeprefix("params/").rpartition("/")[0] for name in sorted(copied))
            raise InputError(
                f"can't freeze {given_as!r}: the layers copied from `start` are {', '.join(layers) or 'none'}"
            )
    frozen = {name: weights.pop(name) for name in list(weights) if name.startswith(beginnings)}
    statistics = {name: weights.pop(name) for name in list(weights) if not name.startswith("params/")}
    if not weights:
        raise InputError("every layer is frozen, so there is nothing to train")
    return weights, frozen, statistics


def _fit(
    key: Array,
    card: Card,
    images: Any,
    labels: np.ndarray,
    folder: Path | None,
    interval: float,
    progress: bool,
) -> tuple[Weights, Weights]:
    """The learned and the frozen weights. A step's batch and draws depend only on the key and its number."""
    recipe, network = card.recipe or Recipe(), build_network(card)
    weights_key, order_key, step_key = jax.random.split(key, 3)
    learned, frozen, statistics = _initial_weights(weights_key, card, recipe)
    done, state = resume(folder, card.run, stepping.start_state(learned, statistics, recipe))
    size = min(recipe.batch_size, len(labels))
    per_epoch = len(labels) // size
    steps = math.ceil(recipe.epochs * per_epoch)
    if done and progress:
        print(f"Resuming after step {done:,} of {steps:,}", file=sys.stderr)

    # Frozen features of unchanged images are the same in every epoch.
    changed = recipe.shift or recipe.flip or recipe.robust
    extracted = bool(frozen) and not (changed or stepping.learns_features(learned))
    if extracted:
        variables = unflatten_dict(frozen | state.statistics, sep="/")
        label, extract = "Features" if progress else "", functools.partial(_extract, network, variables)
        images = map_batches(lambda batch: extract(as_images(batch)), images, pad=True, progress=label)
    step = functools.partial(stepping.step, network=network, recipe=recipe, extracted=extracted)

    saved, losses, order = time.monotonic(), [], None
    bar = progress_bar("Training", (steps - done) * size, unit="images", show=progress)
    with deferred_interrupt() as interrupted, bar as advance:  # a step gives up the state that it starts from
        for number in range(done, steps):
            epoch, position = divmod(number, per_epoch)
            if order is None or not position:
                order = np.random.default_rng([*_key_words(order_key), epoch]).permutation(len(labels))
            chosen = order[position * size : (position + 1) * size]
            batch = images[chosen] if extracted else as_images(images[chosen], card.input_shape)
            draws = jax.random.fold_in(step_key, number)
            state, loss = step(draws, state, frozen, batch, labels[chosen], (number + 0.5) / steps)
            losses.append(loss)
            # Reading the loss before this one lets the next batch be prepared while the device works.
            if not np.isfinite(losses[-2:][0]):
                raise InputError(f"the loss is not finite at step {number}: try a lower learning rate")
            advance(size)
            last = number + 1 == steps
            stop = interrupted.is_set()
            if folder and (last or stop or time.monotonic() - saved >= interval):
                save_checkpoint(folder, card.run, number + 1, state)
                saved = time.monotonic()
            if stop:
                if folder and progress:
                    kept = f"{folder} keeps the first {number + 1:,} of {steps:,} steps"
                    print(f"{kept}: repeat the command to resume", file=sys.stderr)
                raise KeyboardInterrupt
            if last or position + 1 == per_epoch:
                if progress:
                    print(f"Epoch {epoch + 1}: mean loss {np.mean(losses):.4f}", file=sys.stderr, flush=True)
                losses.clear()
    if interrupted.is_set():
        raise KeyboardInterrupt
    return jax.device_get((state.learned | state.statistics, frozen))


@functools.partial(jax.jit, static_argnums=0)
def _extract(network: FlaxClassifier, variables: Any, images: Array) -> Any:
    return network.apply(variables, images, method="extract")
