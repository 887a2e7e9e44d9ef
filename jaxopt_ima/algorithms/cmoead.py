"""C-MOEA/D (Jain and Deb 2014): MOEA/D in which the lower violation wins."""

import jax.numpy as jnp
from jax import Array

from jaxopt_ima.algorithms.evolutionary.decomposition import Decomposition
from jaxopt_ima.algorithms.evolutionary.generation import EvolutionState, Population
from jaxopt_ima.algorithms.truncation import total
from jaxopt_ima.problems.arrays import product
from jaxopt_ima.problems.base import Problem
from jaxopt_ima.problems.draws import Draws
from jaxsweep.pytree import traced


class CMOEAD(Decomposition):
    """C-MOEA/D, whose subproblems are penalty-based boundary intersections (PBI).

    Args:
        neighbours: T, the subproblems that one mates with and replaces in, itself included. Static.
        replacements: the most individuals that one child may replace.
        local_mating: δ, the chance of keeping to the neighbours; else the whole population is used.
        scale: F of DE/rand/1/bin.
        crossover_rate: its CR.
        mutation_rate: as for `NSGA2`, like `mutation_index` and `reset_rate`.
        penalty: θ, the weight of the distance from a subproblem's line.
    """

    penalty: float = traced(5.0, low=0)

    def scalarized(self, objectives: Array, weights: Array) -> Array:
        along = total(map(product, objectives, weights))
        if len(weights) == 2:
            across = jnp.abs(product(objectives[0], weights[1]) - product(objectives[1], weights[0]))
        else:  # |f × w|, by Lagrange's identity
            squares = (total(map(product, vector, vector)) for vector in (objectives, weights))
            across = jnp.sqrt(jnp.maximum(product(*squares) - product(along, along), 0))
        return along + product(self.penalty, across)

    def select(
        self, draws: Draws, state: EvolutionState, children: Population, problem: Problem
    ) -> tuple[Population, None]:
        return self.replaced(draws, state, children, problem, tolerance=0), None
