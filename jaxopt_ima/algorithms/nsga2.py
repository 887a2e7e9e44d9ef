"""NSGA-II (Deb et al. 2002) with constrained dominance."""

import jax.numpy as jnp
from jax import Array

from jaxopt_ima.algorithms.draws import Draws
from jaxopt_ima.algorithms.evolutionary.generation import (
    Evolutionary,
    EvolutionState,
    Population,
    random_at_first,
)
from jaxopt_ima.algorithms.evolutionary.survival import by_front_and_crowding, survivors, tournament
from jaxopt_ima.algorithms.evolutionary.variation import crossover, mutate
from jaxopt_ima.problems.allocation import AllocationProblem
from jaxopt_ima.problems.arrays import take
from jaxsweep.pytree import static, traced


class Genetic(Evolutionary):
    """What NSGA-II and CCMO share: binary tournaments, uniform crossover and mutation."""

    crossover_rate: float = traced(0.9, low=0, high=1)  # the share of children with two parents
    mutation_rate: float = traced(0.1, low=0, high=1)  # the share of children that mutate
    group_size: int = static(128, low=2, high=2048)  # larger populations compete in groups of this many

    def children_of(self, draws: Draws, problem: AllocationProblem, genes: Array, count: int) -> Array:
        """`count` children of a population that is kept best first."""
        mothers, fathers = jnp.split(
            take(genes, tournament(draws, 2 * count, self.population_size)), 2, axis=1
        )
        children = crossover(draws, mothers, fathers, self.crossover_rate)
        return mutate(draws, problem, children, (mothers, fathers), self.mutation_rate)


class NSGA2(Genetic):
    """NSGA-II: survival by non-dominated front and crowding distance, without duplicates.

    Args:
        crossover_rate: the share of children with two parents.
        mutation_rate: the share of children that mutate.
        group_size: a larger population competes for survival in groups of this many. Static.
    """

    def breed(self, draws: Draws, state: EvolutionState, problem: AllocationProblem) -> tuple[Array, None]:
        children = self.children_of(draws, problem, state.population.genes, self.population_size)
        return random_at_first(draws, state, children), None

    def select(
        self, draws: Draws, state: EvolutionState, children: Population, problem: AllocationProblem
    ) -> tuple[Population, None]:
        # Children come first, so that one with its parent's scores replaces it and the search can drift.
        everyone = children.joined(state.population)
        best = survivors(by_front_and_crowding, everyone.criteria, self.population_size, self.group_size)
        return everyone.at(best), None
