"""What C-MOEA/D and PPS share: each individual solves the subproblem of one weight vector.

All subproblems breed at once and then replace at once, so that a generation is one batch.
"""

import abc
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ima.algorithms.evolutionary.generation import (
    EvolutionState,
    Mutating,
    Population,
    distinct_others,
    random_at_first,
)
from jaxopt_ima.algorithms.evolutionary.weights import scaled_objectives, weights_of
from jaxopt_ima.problems.arrays import LARGEST_FLOAT, computed_once, look_up, take
from jaxopt_ima.problems.base import Problem
from jaxopt_ima.problems.draws import Draws
from jaxsweep.pytree import static, traced


class Decomposition(Mutating):
    """MOEA/D with DE/rand/1/bin and mutation."""

    neighbours: int = static(5, low=4, high=1000)  # T, the subproblem itself included
    replacements: int = traced(5, low=1)  # the most individuals that one child may replace
    local_mating: float = traced(0.9, low=0, high=1)  # δ: else the whole population is the neighbourhood
    scale: float = traced(0.5, low=0, high=2)  # F
    crossover_rate: float = traced(0.9, low=0, high=1)  # CR

    @abc.abstractmethod
    def scalarized(self, objectives: Array, weights: Array) -> Array:
        """A subproblem's value for scaled objectives (M, ...) and weights (M, ...), to any common factor."""

    def breed(self, draws: Draws, state: EvolutionState, problem: Problem) -> tuple[Array, Any]:
        start, width = self._neighbourhoods(state)
        donors = start[None] + distinct_others(draws, jnp.arange(self.population_size) - start, width)
        genes, coding = state.population.genes, problem.coding(self.coding)
        base, *others = (take(genes, index) for index in computed_once(donors))
        children = coding.differential(draws, genes, (base, *others), self.scale, self.crossover_rate)
        children = self.mutated(draws, coding, children, (genes, base))
        return random_at_first(draws, state, coding, children), state.memory

    def replaced(
        self,
        draws: Draws,
        state: EvolutionState,
        children: Population,
        problem: Problem,
        tolerance: ArrayLike,
    ) -> Population:
        """Offer each child to its neighbourhood. It beats an individual on lower violation, or on equal
        violation and no worse value; violations up to `tolerance` count as none. The best offer wins."""
        size, count = self.population_size, min(self.neighbours, self.population_size)
        start, width = self._neighbourhoods(state)
        turns = draws.below((1, size), width[None]) + jnp.arange(count)[:, None] * (width // count)[None]
        targets = start[None] + jnp.where(turns < width[None], turns, turns - width[None])  # (count, N)

        criteria = children.joined(state.population).criteria
        violation = jnp.where(criteria[0] <= jnp.minimum(tolerance, LARGEST_FLOAT), 0, criteria[0])
        index, scored = jnp.arange(size), jnp.isfinite(criteria[0])
        # On a continuous problem a stray child may be worse than the front is wide, many times over.
        settled = scored if problem.coding(self.coding).discrete else scored & (jnp.arange(2 * size) >= size)
        scaled = scaled_objectives(criteria[1:], scored, settled)
        weights = functools.partial(weights_of, size, len(scaled))
        offered = violation[None, :size], self.scalarized(scaled[:, None, :size], weights(targets))
        held = violation[size:], self.scalarized(scaled[:, size:], weights(index))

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
