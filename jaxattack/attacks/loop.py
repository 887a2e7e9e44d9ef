"""The steps of one image's attack, which `attack_one` loops over and the driver runs from the host."""

from typing import Any, NamedTuple

import chex
import jax.numpy as jnp
from jax import Array

from jaxattack.attacks.base import (
    CROSSING,
    Attack,
    Found,
    Goal,
    GradientAttack,
    ScoreAttack,
)
from jaxattack.attacks.score.sampling import RESERVED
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
