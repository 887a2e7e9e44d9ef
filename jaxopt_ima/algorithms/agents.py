"""MSQ-MODE's Q-learning (section 3.4): each individual tunes its own F and CR."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ima.algorithms.draws import Draws
from jaxopt_ima.arrays import product

CHILD_DOMINATES, PARENT_DOMINATES, NEITHER = range(3)  # the states
LOWER, RAISE, KEEP = range(3)  # the actions: F ∓ 0.1 with CR + 0.1, or no change
STEP = 0.1


class Agents(NamedTuple):
    table: Array  # (states, actions, P) Q
    state: Array  # (P,)
    action: Array  # (P,) the last one taken
    scale: Array  # (P,) F
    crossover_rate: Array  # (P,) CR


def new_agents(draws: Draws, size: int) -> Agents:
    """Algorithm 1, line 3."""
    state, action = jnp.full(size, NEITHER, jnp.int32), jnp.full(size, KEEP, jnp.int32)
    return Agents(jnp.zeros((3, 3, size), jnp.float32), state, action, *draws.uniform((2, size)))


def act(draws: Draws, agents: Agents, exploration: ArrayLike, enabled: ArrayLike) -> Agents:
    """Take an ε-greedy action, with ties broken at random. A rate that leaves [0, 1] is drawn anew."""
    size = len(agents.state)
    values = _row(agents.table, agents.state)
    eligible = (values == values.max(0)[None]) | (draws.uniform((1, size)) < exploration)
    lots = jnp.where(eligible, draws.uniform((3, size)), -1)
    action = jnp.where(lots[LOWER] >= jnp.maximum(lots[RAISE], lots[KEEP]), LOWER, KEEP)
    action = jnp.where(
        enabled, jnp.where(lots[RAISE] > jnp.maximum(lots[LOWER], lots[KEEP]), RAISE, action), KEEP
    )
    step = jnp.where(action == KEEP, 0, STEP)
    rates = agents.scale + jnp.where(action == LOWER, -step, step), agents.crossover_rate + step
    scale, crossover_rate = (
        jnp.where((rate < 0) | (rate > 1), draws.uniform((size,)), rate) for rate in rates
    )
    return Agents(agents.table, agents.state, action.astype(jnp.int32), scale, crossover_rate)


def learn(agents: Agents, outcome: Array, learning_rate: ArrayLike, discount: ArrayLike) -> Agents:
    """The Bellman update after the last action has led to the state `outcome` (P,)."""
    reward = (outcome == CHILD_DOMINATES).astype(jnp.float32) - (outcome == PARENT_DOMINATES)
    target = reward + product(discount, _row(agents.table, outcome).max(0))
    three = jnp.arange(3)
    taken = (three[:, None, None] == agents.state[None, None]) & (
        three[None, :, None] == agents.action[None, None]
    )
    change = product(learning_rate, target[None, None] - agents.table)
    return agents._replace(table=agents.table + jnp.where(taken, change, 0), state=outcome)


def _row(table: Array, state: Array) -> Array:
    return jnp.where(state[None] == 0, table[0], jnp.where(state[None] == 1, table[1], table[2]))
