"""The compiled operations on a set of lanes, each of which attacks one image."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxattack.attacks import loop
from jaxattack.attacks.base import Found, Goal, ScoreAttack
from jaxattack.core.model import Model, search_precision
from jaxsweep.devices import Devices, spread


class Task(NamedTuple):
    """What a lane works on. Stacked, each leaf has a leading axis of lanes, the attack's parameters too."""

    goal: Goal
    method: Any
    folds: Array  # the numbers that are folded into the key in turn: the seed, if any, and the image's index


class Lanes(NamedTuple):
    """Attacks in progress; each leaf has a leading axis of lanes."""

    states: Any
    tasks: Task


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Generation:
    """What a generation of one lane of a score attack takes."""

    population: int
    lane_bytes: int
    share: float  # of the plain forward passes' work


@jax.jit
def generation_of(key: Array, model: Model | None, task: Task) -> Generation:
    """Only for `eval_shape`, which then traces it once for each model and attack."""
    goal, method, _ = task
    incremental = loop.incremental_pass(model, goal, method)
    state, candidates, _ = loop.propose(loop.begin(key, model, goal, method), goal, method)
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves((state, candidates)))
    return Generation(len(candidates), size, incremental.share if incremental else 1.0)


@jax.jit
def begin(key: Array, model: Model, tasks: Task) -> Lanes:
    def lane(task: Task) -> Any:
        return loop.begin(
            functools.reduce(jax.random.fold_in, task.folds, key), model, task.goal, task.method
        )

    return Lanes(_strongly_typed(jax.vmap(lane)(tasks)), tasks)


def _strongly_typed(tree: Any) -> Any:
    """A weakly typed leaf would turn strong in the first step, and compile the second one again."""
    return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype) if jax.typeof(leaf).weak_type else leaf, tree)


@jax.jit
def select(lanes: Lanes, slots: Array) -> Lanes:
    return jax.tree.map(lambda leaf: leaf[slots], lanes)


@functools.partial(jax.jit, donate_argnames="lanes")
def place(lanes: Lanes, slots: Array, fresh: Lanes) -> Lanes:
    return jax.tree.map(
        lambda leaf, new: leaf.at[slots].set(new, unique_indices=True, mode="drop"), lanes, fresh
    )


@jax.jit
def found(lanes: Lanes, slots: Array) -> tuple[Found, Array]:
    """What these lanes have to show, and their margins as the search saw them, or NaN."""
    states, (goals, methods, _) = select(lanes, slots)
    margins = states.margin if isinstance(methods, ScoreAttack) else jnp.full(len(slots), jnp.nan)
    return jax.vmap(loop.found)(states, goals, methods), margins


class Stepping(NamedTuple):
    """What picks the code of `advance`."""

    looped: bool  # whether it may take more than one step
    precision: str
    devices: Devices


@functools.partial(jax.jit, static_argnames="call", donate_argnames="states")
def advance(
    states: Any, tasks: Task, idle: Array, model: Model, until: Array, call: Stepping
) -> tuple[Any, Array]:
    """Step all lanes on a JAX model. Returns their states, and which have ended or are `idle`.

    `until` holds the fewest steps, the most, and the share of ended lanes at which to stop in between.
    """

    def lane(state: Any, task: Task, model: Model) -> tuple[Any, Array]:
        moved = loop.advance(state, model, task.goal, task.method)
        if not isinstance(task.method, ScoreAttack):  # whose loop ignores the queries past its end anyway
            moved = optax.tree.where(loop.finished(state, task.method), state, moved)
        return optax.tree.cast_like(moved, state), loop.finished(moved, task.method)

    def on_device(batch: Any, common: Any) -> tuple[Any, Array]:
        (states, tasks, idle), (model, (fewest, most, enough)) = batch, common

        def step(carry: Any) -> Any:
            states, ended = jax.vmap(lane, (0, 0, None))(carry[1], tasks, model)
            return carry[0] + 1, states, ended | idle

        def goes_on(carry: Any) -> Array:
            steps, _, ended = carry
            return (steps < most) & ~ended.all() & ((steps < fewest) | (ended.mean() < enough))

        start = jnp.int32(0), states, idle
        return (jax.lax.while_loop(goes_on, step, start) if call.looped else step(start))[1:]

    with search_precision(call.precision):
        return _strongly_typed(spread(on_device, call.devices)((states, tasks, idle), (model, until)))


def _each_lane(function: Any, lanes: Any, devices: Devices) -> Any:
    return _strongly_typed(spread(lambda batch, _: jax.vmap(function)(*batch), devices)(lanes, None))


@functools.partial(jax.jit, static_argnames="devices", donate_argnames="states")
def propose(states: Any, tasks: Task, devices: Devices) -> Any:
    """For scoring from the host: the states, all candidates in one batch, and how many each lane pays for."""
    states, candidates, counts = _each_lane(loop.propose, (states, tasks.goal, tasks.method), devices)
    return states, candidates.reshape(-1, *candidates.shape[2:]), counts


@functools.partial(jax.jit, static_argnames="devices", donate_argnames="states")
def absorb(states: Any, tasks: Task, candidates: Array, logits: Array, devices: Devices) -> Any:
    """Take in the logits (lanes, population, classes). Returns the states, and which lanes have ended."""

    def lane(state: Any, task: Task, candidates: Array, logits: Array) -> Any:
        state = loop.absorb(state, candidates.__getitem__, task.goal.margin(logits), task.goal, task.method)
        return state, loop.finished(state, task.method)

    candidates = candidates.reshape(*logits.shape[:2], *candidates.shape[1:])
    return _each_lane(lane, (states, tasks, candidates, logits), devices)
