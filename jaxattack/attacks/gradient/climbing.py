"""Random search that keeps one incumbent and replaces it by any better proposal."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxattack.attacks.base import Goal, ScoreAttack


class State(NamedTuple):
    key: Array
    step: Array
    best: Any
    margin: Array  # of `best`; infinite until it has been scored
    proposal: Any


class Climb(ScoreAttack):
    """One query a step. A subclass says what a solution is: any pytree that it can `render`."""

    @abc.abstractmethod
    def start(self, key: Array, goal: Goal) -> tuple[Array, Any]:
        """The next key and the first solution."""

    @abc.abstractmethod
    def propose(self, key: Array, best: Any, step: Array, goal: Goal) -> tuple[Array, Any]:
        """The next key and a neighbour of `best`."""

    @abc.abstractmethod
    def render(self, solution: Any, goal: Goal) -> Array:
        """The image (H, W, C) that a solution stands for."""

    def init(self, key: Array, goal: Goal) -> State:
        key, first = self.start(key, goal)
        return State(key, jnp.int32(0), first, jnp.float32(jnp.inf), first)

    def ask(self, state: State, goal: Goal) -> tuple[Array, State]:
        key, proposal = self.propose(state.key, state.best, state.step, goal)
        proposal = _select(state.step == 0, state.best, proposal)
        return self.render(proposal, goal)[None], state._replace(key=key, proposal=proposal)

    def tell(self, state: State, margins: Array, goal: Goal) -> State:
        best, margin = _select(
            margins[0] < state.margin, (state.proposal, margins[0]), (state.best, state.margin)
        )
        return state._replace(step=state.step + 1, best=best, margin=margin)


def _select(condition: Array, chosen: Any, otherwise: Any) -> Any:
    return jax.tree.map(lambda first, second: jnp.where(condition, first, second), chosen, otherwise)
