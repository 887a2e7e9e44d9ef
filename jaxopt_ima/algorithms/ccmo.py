"""CCMO (Tian et al. 2021): a population that keeps to the constraints, helped by one that ignores them."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ima.algorithms.evolutionary.generation import EvolutionState, Population, random_at_first
from jaxopt_ima.algorithms.evolutionary.survival import by_strength_and_density, survivors
from jaxopt_ima.algorithms.nsga2 import Genetic
from jaxopt_ima.problems.base import Problem
from jaxopt_ima.problems.draws import Draws


class CCMO(Genetic):
    """Each population breeds half of the children, and both select from all of them by SPEA2's rule.

    The helper population is the state's memory. Both start from the same first generation.
    The arguments are those of `NSGA2`.
    """

    def initial_memory(self, draws: Draws, problem: Problem, population: Population) -> Population:
        return population

    def breed(self, draws: Draws, state: EvolutionState, problem: Problem) -> tuple[Array, Population]:
        half, coding = self.population_size // 2, problem.coding(self.coding)
        own = self.children_of(draws, coding, state.population.genes, self.population_size - half)
        children = jnp.concatenate([own, self.children_of(draws, coding, state.memory.genes, half)], axis=1)
        return random_at_first(draws, state, coding, children), state.memory

    def select(
        self, draws: Draws, state: EvolutionState, children: Population, problem: Problem
    ) -> tuple[Population, Population]:
        main, helper = children.joined(state.population), children.joined(state.memory)
        relaxed = helper.criteria.at[0].set(jnp.where(jnp.isfinite(helper.criteria[0]), 0, jnp.inf))
        best = jax.lax.map(
            lambda criteria: survivors(
                by_strength_and_density, criteria, self.population_size, self.group_size
            ),
            jnp.stack([main.criteria, relaxed]),
        )
        return main.at(best[0]), helper.at(best[1])
