"""The compiled operations on a set of lanes, each of which attacks one image."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxattack.attacks import loop
from jaxattack.attacks.base import Attack, Found, Goal, ScoreAttack
from jaxattack.core.model import Model
from jaxsweep.devices import Devices, spread


class Lanes(NamedTuple):
    """Attacks in progress; each leaf has a leading axis of lanes."""

    states: Any
    goals: Goal


@jax.jit
def first_generation(key: Array, goal: Goal, method: ScoreAttack) -> Any:
    return loop.propose(loop.begin(key, None, goal, method), goal, method)  # type: ignore[arg-type]


@jax.jit
def begin(key: Array, indices: Array, model: Model, goals: Goal, method: Attack) -> Lanes:
    def lane(index: Array, goal: Goal) -> Any:
        return loop.begin(jax.random.fold_in(key, index), model, goal, method)

    return Lanes(_strongly_typed(jax.vmap(lane)(indices, goals)), goals)


def _strongly_typed(tree: Any) -> Any:
    """A weakly typed leaf would turn strong in the first step, and compile the second one again."""
    return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype) if jax.typeof(leaf).weak_type else leaf, tree)


@jax.jit
def select(lanes: Lanes, slots: Array) -> Lanes:
    return jax.tree.map(lambda leaf: leaf[slots], lanes)


@functools.partial(jax.jit, donate_argnames="lanes")
def place(lanes: Lanes, slots: Array, fresh: Lanes) -> Lanes:
    return jax.tree.map(lambda leaf, new: leaf.at[slots].set(new, unique_indices=True), lanes, fresh)


@jax.jit
def found(lanes: Lanes, slots: Array, method: Attack) -> tuple[Found, Array]:
    states, goals = select(lanes, slots)
    margins = states.margin if isinstance(method, ScoreAttack) else jnp.full(len(slots), jnp.nan)
    return jax.vmap(loop.found, (0, 0, None))(states, goals, method), margins


def _each_lane(function: Any, lanes: Any, common: Any, devices: Devices) -> Any:
    mapped = jax.vmap(lambda lane, common: function(*lane, *common), (0, None))
    return _strongly_typed(spread(mapped, devices)(lanes, common))


@functools.partial(jax.jit, static_argnames=("steps", "devices"), donate_argnames="states")
def advance(states: Any, goals: Goal, model: Model, method: Attack, steps: int, devices: Devices) -> Any:
    def lane(state: Any, goal: Goal, model: Model, method: Attack) -> tuple[Any, Array]:
        def step(_: int, state: Any) -> Any:
            return optax.tree.where(
                loop.finished(state, method), state, loop.advance(state, model, goal, method)
            )

        state = step(0, state) if steps == 1 else jax.lax.fori_loop(0, steps, step, state)
        return state, loop.finished(state, method)

    return _each_lane(lane, (states, goals), (model, method), devices)


@functools.partial(jax.jit, static_argnames="devices", donate_argnames="states")
def propose(states: Any, goals: Goal, method: ScoreAttack, devices: Devices) -> Any:
    states, candidates, counts = _each_lane(loop.propose, (states, goals), (method,), devices)
    return states, candidates.reshape(-1, *candidates.shape[2:]), counts


@functools.partial(jax.jit, static_argnames="devices")
def logits_at(model: Model, candidates: Array, slots: Array, devices: Devices) -> Array:
    """Logits (lanes, 1, classes) of one candidate a lane, scored only in `slots`."""
    logits = spread(lambda batch, model: model.logits(batch), devices)(candidates[slots], model)
    return jnp.zeros((len(candidates), 1, logits.shape[1]), logits.dtype).at[slots, 0].set(logits)


@functools.partial(jax.jit, static_argnames="devices", donate_argnames="states")
def absorb(
    states: Any, goals: Goal, candidates: Array, logits: Array, method: ScoreAttack, devices: Devices
) -> Any:
    def lane(state: Any, goal: Goal, candidates: Array, logits: Array, method: ScoreAttack) -> Any:
        state = loop.absorb(state, candidates, goal.margin(logits), goal, method)
        return state, loop.finished(state, method)

    candidates = candidates.reshape(*logits.shape[:2], *candidates.shape[1:])
    return _each_lane(lane, (states, goals, candidates, logits), (method,), devices)
