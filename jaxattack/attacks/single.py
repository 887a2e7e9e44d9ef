"""`attack_one`: one image's whole attack as a compiled loop, for users' own `jit` and `vmap`."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxattack.attacks import loop
from jaxattack.attacks.base import UNTARGETED, Attack, Goal, logit_unit
from jaxattack.attacks.statuses import STATUSES
from jaxattack.bounds.radius import certify_one
from jaxattack.core.inputs import LEVELS, ROUNDING, as_pixels
from jaxattack.core.model import Model
from jaxsweep.errors import InputError

OUT_OF_REACH = 1024.0  # a slack, in units of logits, that no search gets past, so that none stops early
BATCH_EFFECT = 0.01  # the share of the largest logit that even half precision doesn't change with the batch


class Example(NamedTuple):
    """What `attack_one` returns."""

    adversarial: Array  # (H, W, C): the example, else the best try, or the image if it was not attacked
    success: Array
    queries: Array
    correct: Array  # whether the clean image is classified rightly
    had_gradient: Array  # false if every gradient was zero or not finite
    status: Array  # an index into `STATUSES`, with 0 for "success"

    @property
    def status_name(self) -> np.ndarray:
        """`status` in the words of `attack`'s results. It is for use outside `jit`."""
        return np.array(list(STATUSES))[np.asarray(self.status)]


def attack_one(
    key: Array,
    model: Model,
    image: Array,
    label: ArrayLike,
    method: Attack,
    target: ArrayLike = UNTARGETED,
    quantize: bool = False,
    exhaustive: bool = False,
) -> Example:
    """Attack one image (H, W, C) in one compiled loop, for users' own `jit` and `vmap`.

    With `jax.random.fold_in(key, i)` it draws what `attack` draws for image i. Under `vmap` every lane runs
    until the slowest ends; `attack` refills them instead, and checks each example's limits on the host.

    Args:
        image: (H, W, C), uint8 or floats in [0, 1]. Any other gets the status "bad_input".
        label: its class index.
        method: an attack, whose traced parameters may be batched too.
        target: the class to reach; by default any wrong one.
        quantize: search among 8-bit images. It must be static, as must the next.
        exhaustive: attack a misclassified image too, and take every step, as adversarial training needs.

    Returns:
        An `Example` of `adversarial` (H, W, C), `success`, `queries`, `correct`, `had_gradient` and `status`.

    >>> import jax, jaxattack as ja
    >>> model, (images, labels) = ja.load_model("mnist-mlp"), ja.load_data("digits", limit=1)
    >>> example = jax.jit(ja.attack_one)(jax.random.key(0), model, images[0], labels[0], ja.PGD(5.0))
    >>> print(example.status_name)
    success
    """
    chex.assert_rank(image, 3, custom_message="attack_one takes one image (H, W, C); batch it with vmap")
    given, label = as_pixels(jnp.asarray(image)), jnp.asarray(label, jnp.int32)
    target, quantize = jnp.asarray(target, jnp.int32), quantize or model.whole_levels
    image = jnp.round(given.clip(0, 1) * LEVELS) / LEVELS if quantize else given.clip(0, 1)
    clean = model.logits(image[None])[0]
    valid = (jnp.abs(given - given.clip(0, 1)) <= ROUNDING).all() & (label >= 0) & (label < len(clean))
    valid &= (target >= UNTARGETED) & (target < len(clean)) & (target != label)
    finite, peak = jnp.isfinite(clean).all(), jnp.abs(clean).max()
    correct = valid & finite & (clean.argmax() == label)
    attacked = valid & finite if exhaustive else correct

    floor = jnp.float32(0)
    if method.floor_norm is not None:
        floor = certify_one(model, image, label, norm=method.floor_norm, method=method.floor_method).radius
    goal = Goal(
        image, label, target, jnp.float32(0), floor, quantize, logit_unit(peak), OUT_OF_REACH * exhaustive
    )
    goal = goal.replace(clean_margin=goal.margin(clean))
    if exhaustive and all(limit is None for limit in method.limits(goal)[1:-1]):
        raise InputError(f"exhaustive needs an attack with a limit, such as PGD, not {type(method).__name__}")
    state = jax.lax.while_loop(
        lambda state: attacked & ~loop.finished(state, method),
        lambda state: loop.advance(state, model, goal, method),
        loop.begin(key, model, goal, method),
    )
    best = loop.found(state, goal, method)
    example = jnp.where(attacked, best.image, jnp.where(valid, image, given))
    success = correct & (goal.replace(slack=0.0).margin(model.logits(example[None])[0]) < loop.CONFIRMED)
    causes = {
        "bad_input": ~valid,
        "bad_scores": ~finite,
        "success": success,
        "unstable_model": _depends_on_batch(model, image, clean),
        "misclassified": ~correct,
        "no_gradient": ~best.had_gradient,
    }
    codes = [list(STATUSES).index(name) for name in (*causes, "not_found")]
    status = jnp.select(list(causes.values()), codes[:-1], codes[-1]).astype(jnp.int32)
    queries = 1 + jnp.where(attacked & (best.queries > 0), best.queries + 1, 0)
    return Example(example, success, queries, correct, best.had_gradient, status)


def _depends_on_batch(model: Model, image: Array, alone: Array) -> Array:
    """Whether the image scores otherwise beside its negative, as under batch statistics."""
    beside = model.logits(jnp.stack([image, 1 - image]))[0]
    return (model.key is None) & (jnp.abs(beside - alone).max() > BATCH_EFFECT * jnp.abs(alone).max())
