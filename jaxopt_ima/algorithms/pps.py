"""Push and pull search (Fan et al. 2019): first ignore the constraints, then tighten a tolerance ε."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_ima.algorithms.evolutionary.decomposition import Decomposition
from jaxopt_ima.algorithms.evolutionary.generation import EvolutionState, Population
from jaxopt_ima.algorithms.evolutionary.settling import has_settled, new_history, record
from jaxopt_ima.algorithms.evolutionary.weights import tchebycheff
from jaxopt_ima.problems.arrays import product
from jaxopt_ima.problems.base import Problem
from jaxopt_ima.problems.draws import Draws
from jaxsweep.pytree import static, traced


class ToleranceMemory(NamedTuple):
    tolerance: Array  # ε; infinite while pushing
    first_tolerance: Array  # ε₀
    history: Array


class PPS(Decomposition):
    """Push and pull search on Tchebycheff subproblems. It has `CMOEAD`'s arguments, `penalty` aside, and:

    Args:
        longest_push: the share of the run after which the pull is forced.
        pull_end: T, the share of the run from which the tolerance ε is 0.
        shrink: 1 − τ, the factor on ε in each generation with few feasible individuals.
        feasible_share: α, the share that counts as few.
        switch_threshold: the relative change of the ideal and nadir points below which the push ends.
        window: the generations over which that change is measured. Static.
    """

    neighbours: int = static(10, low=4, high=1000)
    replacements: int = traced(2, low=1)
    crossover_rate: float = traced(0.2, low=0, high=1)
    longest_push: float = traced(0.25, low=0, high=1)
    pull_end: float = traced(0.9, above=0, high=1)
    shrink: float = traced(0.95, low=0, high=1)
    feasible_share: float = traced(0.95, low=0, high=1)
    switch_threshold: float = traced(1e-3, low=0)
    window: int = static(20, low=1, high=10_000)

    def scalarized(self, objectives: Array, weights: Array) -> Array:
        return tchebycheff(objectives, weights)

    def initial_memory(self, draws: Draws, problem: Problem, population: Population) -> ToleranceMemory:
        return ToleranceMemory(
            jnp.float32(jnp.inf), jnp.float32(0), new_history(self.window, problem.num_objectives)
        )

    def select(
        self, draws: Draws, state: EvolutionState, children: Population, problem: Problem
    ) -> tuple[Population, ToleranceMemory]:
        memory, done = state.memory, state.generation + 1
        population = self.replaced(draws, state, children, problem, memory.tolerance)
        scores = population.scores
        history = record(memory.history, scores.objectives)
        pushing = jnp.isinf(memory.tolerance)
        switch = has_settled(history, done, self.switch_threshold) | (
            done >= self.longest_push * self.generations
        )
        worst = jnp.where(jnp.isfinite(scores.violation), scores.violation, 0).max()
        first = jnp.where(pushing, worst, memory.first_tolerance)

        left = 1 - done / product(self.pull_end, self.generations)
        few_feasible = (scores.violation == 0).sum() < self.feasible_share * self.population_size
        pulled = jnp.where(few_feasible, self.shrink * memory.tolerance, product(first, product(left, left)))
        tolerance = jnp.where(pushing, jnp.where(switch, first, jnp.inf), pulled)
        return population, ToleranceMemory(jnp.where(left > 0, tolerance, 0), first, history)
