"""Random search (Rastrigin, 1963), or the (1 + 1) strategy: any better proposal replaces the incumbent."""

import abc
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxattack.attacks.base import Goal, ScoreAttack


class RandomSearchState(NamedTuple):
    key: Array
    step: Array
    best: Any
    margin: Array  # of `best`; infinite until it has been scored
    proposal: Any


class RandomSearch(ScoreAttack):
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

    def init(self, key: Array, goal: Goal) -> RandomSearchState:
        key, first = self.start(key, goal)
        return RandomSearchState(key, jnp.int32(0), first, jnp.float32(jnp.inf), first)

    def ask(self, state: RandomSearchState, goal: Goal) -> tuple[Array, RandomSearchState]:
        key, proposal = self.propose(state.key, state.best, state.step, goal)
        proposal = optax.tree.where(state.step == 0, state.best, proposal)
        return self.render(proposal, goal)[None], state._replace(key=key, proposal=proposal)

    def tell(self, state: RandomSearchState, margins: Array, goal: Goal) -> RandomSearchState:
        best, margin = optax.tree.where(
            margins[0] < state.margin, (state.proposal, margins[0]), (state.best, state.margin)
        )
        return state._replace(step=state.step + 1, best=best, margin=margin)
