"""C-MOEA/D (Jain and Deb 2014): MOEA/D in which the lower violation wins."""

import jax.numpy as jnp
from jax import Array

from jaxopt_ima.algorithms.draws import Draws
from jaxopt_ima.algorithms.evolutionary.decomposition import Decomposition
from jaxopt_ima.algorithms.evolutionary.generation import EvolutionState, Population
from jaxopt_ima.problems.allocation import AllocationProblem
from jaxopt_ima.problems.arrays import product
from jaxsweep.pytree import traced


class CMOEAD(Decomposition):
    """C-MOEA/D, whose subproblems are penalty-based boundary intersections (PBI).

    Args:
        neighbours: T, the subproblems that one mates with and replaces in, itself included. Static.
        replacements: the most individuals that one child may replace.
        local_mating: δ, the chance of keeping to the neighbours; else the whole population is used.
        scale: F of DE/rand/1/bin.
        crossover_rate: its CR.
        mutation_rate: the share of children that mutate.
        penalty: θ, the weight of the distance from a subproblem's line.
    """

    penalty: float = traced(5.0, low=0)

    def scalarized(self, objectives: Array, weights: Array) -> Array:
        along = product(objectives[0], weights[0]) + product(objectives[1], weights[1])
        across = product(objectives[0], weights[1]) - product(objectives[1], weights[0])
        return along + product(self.penalty, jnp.abs(across))

    def select(
        self, draws: Draws, state: EvolutionState, children: Population, problem: AllocationProblem
    ) -> tuple[Population, None]:
        return self.replaced(draws, state, children, tolerance=0), None
