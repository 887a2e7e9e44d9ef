"""The steps of one image's attack, which `attack_one` loops over and the driver runs from the host."""

from collections.abc import Callable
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
from jaxattack.attacks.score.patches import PatchPopulation, cut, paste
from jaxattack.attacks.score.sampling import RESERVED
from jaxattack.core.incremental import IncrementalPass
from jaxattack.core.model import Model

CONFIRMED = -CROSSING / 2
"""The margin under which a re-check accepts an example: half the crossing is left to rounding."""
INCREMENTAL_SHARE = 0.8  # of the multiplications; if more are left, cutting windows out eats up the gain


class ScoreState(NamedTuple):
    """The state of an attack that sees only scores, with the count that keeps it to its budget."""

    state: Any
    best: Array  # the candidate with the least margin so far
    margin: Array
    queries: Array  # candidates scored; the clean pass and the re-check come on top
    clean_maps: list[Array] | None  # for an `IncrementalPass`


def incremental_pass(model: Model | None, goal: Goal, method: Attack) -> IncrementalPass | None:
    """The way to score only what this attack changes, if there is one and it pays."""
    if model is None or not isinstance(method, PatchPopulation) or type(method).ask != PatchPopulation.ask:
        return None
    found = IncrementalPass(model.logits, goal.image.shape, method.block(goal)[:2])
    return found if found.share <= INCREMENTAL_SHARE else None


def begin(key: Array, model: Any, goal: Goal, method: Attack) -> Any:
    """The first state. `model` is None where the host has the candidates scored."""
    if isinstance(method, ScoreAttack):
        incremental = incremental_pass(model, goal, method)
        maps = incremental.clean_maps(goal.image) if incremental else None
        return ScoreState(method.init(key, goal), goal.image, goal.clean_margin, jnp.int32(0), maps)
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
    search: ScoreState, candidate: Callable[[Array], Array], margins: Array, goal: Goal, method: ScoreAttack
) -> ScoreState:
    """Take in a generation's margins. Those past the budget are ignored, and NaN counts as no progress.

    `candidate(i)` gives the image with `margins[i]`.
    """
    paid = jnp.arange(len(margins)) < _queries_left(search, method)
    usable = paid & jnp.isfinite(margins)
    least = jnp.argmin(jnp.where(usable, margins, jnp.inf))
    better = usable[least] & (margins[least] < search.margin)
    return ScoreState(
        method.tell(search.state, jnp.where(usable, margins, goal.clean_margin), goal),
        jnp.where(better, candidate(least), search.best),
        jnp.where(better, margins[least], search.margin),
        search.queries + paid.sum(dtype=jnp.int32),
        search.clean_maps,
    )


def _queries_left(search: ScoreState, method: ScoreAttack) -> Array:
    return jnp.where(search.margin < -CROSSING, 0, method.queries - RESERVED - search.queries)


def advance(state: Any, model: Model, goal: Goal, method: Attack) -> Any:
    """One step on a JAX model."""
    if isinstance(method, PatchPopulation) and (incremental := incremental_pass(model, goal, method)):
        corners, patches, inner = method.ask_patches(state.state, goal)
        block = method.block(goal)
        patches = goal.replace(image=cut(goal.image, corners, block)).snap(patches)
        logits = incremental(state.clean_maps, corners, patches.reshape(-1, *block))

        def candidate(at: Array) -> Array:
            return paste(goal.image, corners[at, None], block, patches[at, None])[0]

        return absorb(state._replace(state=inner), candidate, goal.margin(logits), goal, method)
    if isinstance(method, ScoreAttack):
        state, candidates, _ = propose(state, goal, method)
        return absorb(state, candidates.__getitem__, goal.margin(model.logits(candidates)), goal, method)
    assert isinstance(method, GradientAttack)
    return method.step(state, model, goal)
