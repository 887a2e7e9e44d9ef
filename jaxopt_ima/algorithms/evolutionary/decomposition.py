"""What C-MOEA/D and PPS share: individual i of N solves the subproblem with weights (N − i − ½, i + ½) / N.

All subproblems breed at once and then replace at once, so that a generation is one batch.
"""

import abc
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ima.algorithms.draws import Draws
from jaxopt_ima.algorithms.evolutionary.generation import (
    Evolutionary,
    EvolutionState,
    Population,
    random_at_first,
)
from jaxopt_ima.algorithms.evolutionary.variation import differential, distinct_others, mutate
from jaxopt_ima.problems.allocation import AllocationProblem
from jaxopt_ima.problems.arrays import look_up, take
from jaxsweep.pytree import static, traced


class Decomposition(Evolutionary):
    """MOEA/D with DE/rand/1/bin and mutation."""

    neighbours: int = static(5, low=4, high=1000)  # T, the subproblem itself included
    replacements: int = traced(5, low=1)  # the most individuals that one child may replace
    local_mating: float = traced(0.9, low=0, high=1)  # δ: else the whole population is the neighbourhood
    scale: float = traced(0.5, low=0, high=2)  # F
    crossover_rate: float = traced(0.9, low=0, high=1)  # CR
    mutation_rate: float = traced(0.1, low=0, high=1)  # the share of children that mutate

    @abc.abstractmethod
    def scalarized(self, objectives: Array, weights: Array) -> Array:
        """A subproblem's value for scaled objectives (2, ...) and weights (2, ...), to any common factor."""

    def breed(self, draws: Draws, state: EvolutionState, problem: AllocationProblem) -> tuple[Array, Any]:
        start, width = self._neighbourhoods(state)
        donors = start[None] + distinct_others(draws, jnp.arange(self.population_size) - start, width)
        genes = state.population.genes
        children = differential(draws, genes, donors, self.scale, self.crossover_rate)
        children = mutate(draws, problem, children, (genes, take(genes, donors[0])), self.mutation_rate)
        return random_at_first(draws, state, children), state.memory

    def replaced(
        self, draws: Draws, state: EvolutionState, children: Population, tolerance: ArrayLike
    ) -> Population:
        """Offer each child to its neighbourhood. It beats an individual on lower violation, or on equal
        violation and no worse value; violations up to `tolerance` count as none. The best offer wins."""
        size, count = self.population_size, min(self.neighbours, self.population_size)
        start, width = self._neighbourhoods(state)
        turns = draws.below((1, size), width[None]) + jnp.arange(count)[:, None] * (width // count)[None]
        targets = start[None] + jnp.where(turns < width[None], turns, turns - width[None])  # (count, N)

        criteria = children.joined(state.population).criteria
        violation = jnp.where(criteria[0] <= tolerance, 0, criteria[0])
        ideal, nadir = criteria[1:].min(1, keepdims=True), criteria[1:].max(1, keepdims=True)
        scaled = (criteria[1:] - ideal) / jnp.where(nadir > ideal, nadir - ideal, 1)
        index = jnp.arange(size)
        offered = violation[None, :size], self.scalarized(scaled[:, None, :size], self._weights(targets))
        held = violation[size:], self.scalarized(scaled[:, size:], self._weights(index))

        held_violation, held_value = (look_up(values[None], targets, axis=1) for values in held)
        wins = jnp.where(offered[0] == held_violation, offered[1] <= held_value, offered[0] < held_violation)
        wins &= wins.cumsum(0) <= self.replacements
        for key in (*offered, index[None].astype(jnp.float32)):
            keys = jnp.where(wins, key, jnp.inf)
            least = jnp.full(size, jnp.inf, jnp.float32).at[targets].min(keys, mode="promise_in_bounds")
            wins &= keys == look_up(least[None], targets, axis=1)
        first, won = state.generation == 0, jnp.isfinite(least)
        winners = jnp.where(won & ~first, least, index).astype(jnp.int32)
        return state.population.updated(won | first, children.at(winners))

    def _neighbourhoods(self, state: EvolutionState) -> tuple[Array, Array]:
        """Each subproblem's first neighbour and how many it has; alike throughout one generation."""
        size, count = self.population_size, min(self.neighbours, self.population_size)
        local = Draws(~state.seed, state.generation).uniform((size,)) < self.local_mating
        start = jnp.clip(jnp.arange(size) - count // 2, 0, size - count)
        return jnp.where(local, start, 0), jnp.where(local, count, size).astype(jnp.int32)

    def _weights(self, subproblems: Array) -> Array:
        return jnp.stack([self.population_size - subproblems - 0.5, subproblems + 0.5]).astype(jnp.float32)
