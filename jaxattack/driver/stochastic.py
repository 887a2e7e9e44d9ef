"""Models whose score for an image is not fixed: random ones, and those that depend on their batch.

A search sees a random model's mean logits: expectation over transformation (Athalye et al., 2018).
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxattack.core.model import Model

SEARCH_DRAWS = 8  # averaged in each query
VERDICT_DRAWS = 33  # odd, so that there is a majority; one that errs 70% of the time gets it 99 times in 100
RANDOM_SLACK = 1.25  # deviations of a margin: a search that stops at a lucky mean still wins the majority
RANDOM_NOTE = (
    f"The model is random. Attacks follow the mean of {SEARCH_DRAWS} draws, and an image counts as "
    f"misclassified only if it is so in most of {VERDICT_DRAWS} further draws."
)
BATCH_NOTE = (
    "The model's scores depend on the other images in a batch, so each image is scored alone. "
    "If batch normalisation is in training mode, switch that off."
)


def averaged(model: Model) -> Model:
    """The mean of a random model's logits over `SEARCH_DRAWS` copies of each image."""
    return Model(_mean_logits, model, probabilities=False)


def one_at_a_time(model: Model) -> Model:
    """The model on a batch of one, for each image."""
    return Model(_logits_alone, model, probabilities=False)


def _mean_logits(model: Model, images: Array) -> Array:
    if model.key is None:  # its noise follows an image's place in the batch, or comes from the host
        return (
            model.logits(jnp.repeat(images, SEARCH_DRAWS, 0)).reshape(len(images), SEARCH_DRAWS, -1).mean(1)
        )
    keys = jax.random.split(model.key, SEARCH_DRAWS)
    return jax.vmap(lambda key: model.replace(key=key).logits(images))(keys).mean(0)


def _logits_alone(model: Model, images: Array) -> Array:
    return jax.vmap(model.logits)(images[:, None])[:, 0]


def differ(first: np.ndarray, second: np.ndarray, share: float) -> bool:
    """Whether two scorings differ anywhere by more than this share of the largest logit. NaNs don't."""
    return bool((np.abs(first - second) > share * np.abs(second).max()).any())
