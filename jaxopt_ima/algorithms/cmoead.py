"""C-MOEA/D (Jain and Deb 2014): MOEA/D in which the lower violation wins."""

import jax.numpy as jnp
from jax import Array

from jaxopt_ima.algorithms.draws import Draws
from jaxopt_ima.algorithms.evolutionary.decomposition import Decomposition
from jaxopt_ima.algorithms.evolutionary.generation import Population, State
from jaxopt_ima.problems.allocation import Problem
from jaxopt_ima.problems.arrays import product
from jaxsweep.pytree import traced


class CMOEAD(Decomposition):
    """Subproblems are penalty-based boundary intersections (PBI)."""

    penalty: float = traced(5.0, low=0)  # θ, on the distance from a subproblem's line

    def scalarized(self, objectives: Array, weights: Array) -> Array:
        along = product(objectives[0], weights[0]) + product(objectives[1], weights[1])
        across = product(objectives[0], weights[1]) - product(objectives[1], weights[0])
        return along + product(self.penalty, jnp.abs(across))

    def select(
        self, draws: Draws, state: State, children: Population, problem: Problem
    ) -> tuple[Population, None]:
        return self.replaced(draws, state, children, tolerance=0), None
