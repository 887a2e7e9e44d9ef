"""NSGA-II (Deb et al. 2002) with constrained dominance."""

import jax.numpy as jnp
from jax import Array

from jaxopt_ima.algorithms.evolutionary.generation import (
    EvolutionState,
    Mutating,
    Population,
    random_at_first,
)
from jaxopt_ima.algorithms.evolutionary.survival import by_front_and_crowding, survivors, tournament
from jaxopt_ima.problems.arrays import take
from jaxopt_ima.problems.base import Problem
from jaxopt_ima.problems.coding import Coding
from jaxopt_ima.problems.draws import Draws
from jaxsweep.pytree import static, traced


class Genetic(Mutating):
    """What NSGA-II and CCMO share: binary tournaments, crossover and mutation."""

    crossover_rate: float = traced(0.9, low=0, high=1)
    crossover_index: float = traced(15.0, low=0)
    group_size: int = static(128, low=2, high=2048)

    def children_of(self, draws: Draws, coding: Coding, genes: Array, count: int) -> Array:
        """`count` children of a population that is kept best first."""
        mothers, fathers = jnp.split(
            take(genes, tournament(draws, 2 * count, self.population_size)), 2, axis=1
        )
        children = coding.crossover(draws, mothers, fathers, self.crossover_rate, self.crossover_index)
        return self.mutated(draws, coding, children, (mothers, fathers))


class NSGA2(Genetic):
    """NSGA-II: survival by non-dominated front and crowding distance, without duplicates.

    Args:
        crossover_rate: the share of children with two parents.
        crossover_index: η of simulated binary crossover, for real variables.
        mutation_rate: the share of children that mutate. By default 0.1 of allocations, and all others.
        mutation_index: η of polynomial mutation, for real variables.
        reset_rate: the share of mutated real variables that are drawn anew within their bounds instead.
        group_size: a larger population competes for survival in groups of this many. Static.
    """

    def breed(self, draws: Draws, state: EvolutionState, problem: Problem) -> tuple[Array, None]:
        coding = problem.coding(self.coding)
        children = self.children_of(draws, coding, state.population.genes, self.population_size)
        return random_at_first(draws, state, coding, children), None

    def select(
        self, draws: Draws, state: EvolutionState, children: Population, problem: Problem
    ) -> tuple[Population, None]:
        # Children come first, so that one with its parent's scores replaces it and the search can drift.
        everyone = children.joined(state.population)
        best = survivors(by_front_and_crowding, everyone.criteria, self.population_size, self.group_size)
        return everyone.at(best), None
