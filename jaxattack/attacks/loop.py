"""The steps of one image's attack, which `attack_one` loops over and the driver runs from the host."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxattack.attacks.base import (
    CROSSING,
    UNTARGETED,
    Attack,
    Found,
    Goal,
    GradientAttack,
    ScoreAttack,
    margin,
)
from jaxattack.attacks.score.sampling import RESERVED
from jaxattack.core.inputs import LEVELS, as_pixels
from jaxattack.core.model import Model

CONFIRMED = -CROSSING / 2
"""The margin under which a re-check accepts an example: half the crossing is left to rounding."""


class ScoreState(NamedTuple):
    """The state of an attack that sees only scores, with the count that keeps it to its budget."""

    state: Any
    best: Array  # the candidate with the least margin so far
    margin: Array
    queries: Array  # candidates scored; the clean pass and the re-check come on top


def begin(key: Array, model: Model, goal: Goal, method: Attack) -> Any:
    if isinstance(method, ScoreAttack):
        return ScoreState(method.init(key, goal), goal.image, goal.clean_margin, jnp.int32(0))
    assert isinstance(method, GradientAttack)
    return method.init(key, model, goal)


def finished(state: Any, method: Attack) -> Array:
    if isinstance(method, ScoreAttack):
        return _queries_left(state, method) <= 0
    assert isinstance(method, GradientAttack)
    return method.finished(state)


def found(state: Any, goal: Goal, method: Attack) -> Found:
    if isinstance(method, ScoreAttack):
        return Found(state.best, state.queries, jnp.bool(True))
    assert isinstance(method, GradientAttack)
    return method.found(state, goal)


def propose(search: ScoreState, goal: Goal, method: ScoreAttack) -> tuple[ScoreState, Array, Array]:
    """The next generation (n, H, W, C), and how many of its first candidates the budget pays for."""
    candidates, state = method.ask(search.state, goal)
    chex.assert_shape(candidates, (None, *goal.image.shape))
    count = jnp.clip(_queries_left(search, method), 0, len(candidates)).astype(jnp.int32)
    return search._replace(state=state), goal.snap(candidates), count


def absorb(
    search: ScoreState, candidates: Array, margins: Array, goal: Goal, method: ScoreAttack
) -> ScoreState:
    """Take in a generation's margins. Those past the budget are ignored, and NaN counts as no progress."""
    paid = jnp.arange(len(margins)) < _queries_left(search, method)
    usable = paid & jnp.isfinite(margins)
    least = jnp.argmin(jnp.where(usable, margins, jnp.inf))
    better = usable[least] & (margins[least] < search.margin)
    return ScoreState(
        method.tell(search.state, jnp.where(usable, margins, goal.clean_margin), goal),
        jnp.where(better, candidates[least], search.best),
        jnp.where(better, margins[least], search.margin),
        search.queries + paid.sum(dtype=jnp.int32),
    )


def _queries_left(search: ScoreState, method: ScoreAttack) -> Array:
    return jnp.where(search.margin < -CROSSING, 0, method.queries - RESERVED - search.queries)


def advance(state: Any, model: Model, goal: Goal, method: Attack) -> Any:
    """One step on a JAX model."""
    if isinstance(method, ScoreAttack):
        state, candidates, _ = propose(state, goal, method)
        return absorb(state, candidates, goal.margin(model.logits(candidates)), goal, method)
    assert isinstance(method, GradientAttack)
    return method.step(state, model, goal)


class Example(NamedTuple):
    """What `attack_one` returns."""

    adversarial: Array  # (H, W, C): the example, else the best try; the clean image if that is misclassified
    success: Array
    queries: Array
    correct: Array  # whether the clean image is classified rightly
    had_gradient: Array  # false if every gradient was zero or not finite


def attack_one(
    key: Array,
    model: Model,
    image: Array,
    label: ArrayLike,
    method: Attack,
    target: ArrayLike = UNTARGETED,
    quantize: bool = False,
) -> Example:
    """Attack one image (H, W, C) in one compiled loop, for users' own `jit` and `vmap`.

    With `jax.random.fold_in(key, i)` it draws what `attack` draws for image i. Under `vmap` every lane runs
    until the slowest ends; `attack` refills them instead, and checks each example's limits on the host.

    Args:
        image: (H, W, C), uint8 or floats in [0, 1].
        label: its class index.
        method: an attack, whose traced parameters may be batched too.
        target: the class to reach; by default any wrong one.
        quantize: search among 8-bit images. It must be static.

    Returns:
        An `Example` of `adversarial` (H, W, C), `success`, `queries`, `correct` and `had_gradient`.

    >>> import jax, jaxattack as ja
    >>> model, (images, labels) = ja.load_model("mnist-mlp"), ja.load_data("digits", limit=1)
    >>> bool(jax.jit(ja.attack_one)(jax.random.key(0), model, images[0], labels[0], ja.PGD(5.0)).success)
    True
    """
    chex.assert_rank(image, 3, custom_message="attack_one takes one image (H, W, C); batch it with vmap")
    image, label = as_pixels(jnp.asarray(image)), jnp.asarray(label, jnp.int32)
    target = jnp.asarray(target, jnp.int32)
    if quantize:
        image = jnp.round(image * LEVELS) / LEVELS
    clean = model.logits(image[None])[0]
    correct = (clean.argmax() == label) & jnp.isfinite(clean).all()
    floor = jnp.float32(0)
    if method.floor_norm is not None:
        from jaxattack.bounds.radius import certify_one

        floor = certify_one(model, image, label, norm=method.floor_norm).radius
    goal = Goal(image, label, target, margin(clean, label, target), floor, quantize)
    state = jax.lax.while_loop(
        lambda state: correct & ~finished(state, method),
        lambda state: advance(state, model, goal, method),
        begin(key, model, goal, method),
    )
    best = found(state, goal, method)
    example = jnp.where(correct, best.image, image)
    success = correct & (goal.margin(model.logits(example[None])[0]) < CONFIRMED)
    queries = 1 + jnp.where(correct & (best.queries > 0), best.queries + 1, 0)
    return Example(example, success, queries, correct, best.had_gradient)
