"""MSQ-MODE's Q-learning (section 3.4): each individual tunes its own F and CR."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ima.problems.arrays import product
from jaxopt_ima.problems.draws import Draws

CHILD_DOMINATES, PARENT_DOMINATES, NEITHER = range(3)  # the states
LOWER, RAISE, KEEP = range(3)  # the actions: F ∓ 0.1 with CR + 0.1, or no change
STEP = 0.1  # the paper's change of F and CR in one action


class Agents(NamedTuple):
    table: Array  # (states, actions, P) Q
    state: Array  # (P,)
    action: Array  # (P,) the last one taken
    scale: Array  # (P,) F
    crossover_rate: Array  # (P,) CR


def new_agents(draws: Draws, size: int, highest_rate: ArrayLike) -> Agents:
    """Algorithm 1, line 3."""
    state, action = jnp.full(size, NEITHER, jnp.int32), jnp.full(size, KEEP, jnp.int32)
    rates = draws.uniform((size,)), draws.uniform((size,)) * highest_rate
    return Agents(jnp.zeros((3, 3, size), jnp.float32), state, action, *rates)


def act(
    draws: Draws, agents: Agents, exploration: ArrayLike, highest_rate: ArrayLike, enabled: Array
) -> Agents:
    """Take an ε-greedy action, with ties broken at random.

    An F that leaves [0, 1], or a CR that is raised above `highest_rate`, is drawn anew within those bounds.
    """
    size = len(agents.state)
    values = _row(agents.table, agents.state)
    eligible = (values == _best(values)[None]) | (draws.uniform((1, size)) < exploration)
    # Each eligible action draws a lot, whose lowest bits name the action.
    lots = (draws.bits((3, size)) >> 3 << 2).astype(jnp.int32) | jnp.arange(3)[:, None]
    action = jnp.where(enabled, jnp.where(eligible, lots, -1).max(0) & 3, KEEP)
    scale = agents.scale + jnp.where(action == KEEP, 0, jnp.where(action == LOWER, -STEP, STEP))
    scale = jnp.where((scale < 0) | (scale > 1), draws.uniform((size,)), scale)
    raised = agents.crossover_rate + STEP
    raised = jnp.where(raised > highest_rate, draws.uniform((size,)) * highest_rate, raised)
    return agents._replace(
        action=action, scale=scale, crossover_rate=jnp.where(action == KEEP, agents.crossover_rate, raised)
    )


def outcome(better: Array, worse: Array) -> Array:
    """The state that follows from whether the child dominates its parent, or is dominated."""
    return jnp.where(better, CHILD_DOMINATES, jnp.where(worse, PARENT_DOMINATES, NEITHER))


def learn(agents: Agents, state: Array, learning_rate: ArrayLike, discount: ArrayLike) -> Agents:
    """The Bellman update after the last action has led to `state` (P,)."""
    reward = (state == CHILD_DOMINATES).astype(jnp.float32) - (state == PARENT_DOMINATES)
    target = reward + product(discount, _best(_row(agents.table, state)))
    three = jnp.arange(3)
    taken = (three[:, None, None] == agents.state[None, None]) & (
        three[None, :, None] == agents.action[None, None]
    )
    change = product(learning_rate, target[None, None] - agents.table)
    return agents._replace(table=agents.table + jnp.where(taken, change, 0), state=state)


def _best(values: Array) -> Array:
    # Spelt out, since XLA would give a maximum over an axis a loop of its own.
    return jnp.maximum(jnp.maximum(values[LOWER], values[RAISE]), values[KEEP])


def _row(table: Array, state: Array) -> Array:
    return jnp.where(state[None] == 0, table[0], jnp.where(state[None] == 1, table[1], table[2]))
