"""MSQ-MODE: multi-stage, Q-learning, multi-objective differential evolution.

Equations and lines are those of Feng et al., "The Task Scheduling of IMA based on The Multi-stage Q-learning
Differential Evolution", and of its Algorithm 1.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ima.algorithms.archive import Archive, Points, thin
from jaxopt_ima.algorithms.draws import Draws
from jaxopt_ima.algorithms.evolutionary import agents
from jaxopt_ima.algorithms.evolutionary.generation import Evolutionary, EvolutionState, Population, dominates
from jaxopt_ima.algorithms.evolutionary.genes import chaotic_genes, uniform_genes
from jaxopt_ima.algorithms.evolutionary.settling import has_settled, new_history, record
from jaxopt_ima.algorithms.evolutionary.variation import differential, distinct_others
from jaxopt_ima.problems.allocation import AllocationProblem
from jaxopt_ima.problems.arrays import computed_once, in_any_run, product, take
from jaxopt_ima.problems.fitness import Scores
from jaxsweep.pytree import static, traced


class StageMemory(NamedTuple):
    agents: agents.Agents
    priority: Array  # (constraints,) each one's place in the order in which they are added
    stage: Array  # how many constraints count; stage 0 finds their priority
    age: Array  # generations done in this stage
    history: Array


class MSQMODE(Evolutionary):
    """Differential evolution whose constraints come in one by one, the most often broken first.

    All stages together take `population_size` × `generations` evaluations. The three switches are traced,
    so an ablation compiles nothing.

    Args:
        chaotic_start: draw new individuals from the logistic map (Eq. 14), not uniformly.
        q_learning: let each individual's agent tune its F and CR; else they keep their first values.
        stages: bring the constraints in one by one; else all count from the start.
        learning_rate: α of the Bellman update.
        discount: γ of the Bellman update.
        exploration: ε of the agents' ε-greedy choice.
        highest_crossover_rate: the bound on CR, which no action lowers.
        penalty: the weight of a unit of violation in each objective (Eq. 16–17).
        final_share: the least share of the generations that the last stage gets.
        switch_threshold: ε of Eq. 20, the relative change below which a stage has settled.
        window: l of Eq. 20, in generations. Static.
    """

    chaotic_start: bool = traced(True, choices=(True, False))
    q_learning: bool = traced(True, choices=(True, False))
    stages: bool = traced(True, choices=(True, False))
    learning_rate: float = traced(0.1, low=0, high=1)
    discount: float = traced(0.9, low=0, high=1)
    exploration: float = traced(0.1, low=0, high=1)
    highest_crossover_rate: float = traced(0.3, low=0, high=1)
    penalty: float = traced(10.0, low=0)
    final_share: float = traced(0.6, low=0, high=1)
    switch_threshold: float = traced(1e-3, low=0)
    window: int = static(20, low=1, high=10_000)

    def initial_memory(self, draws: Draws, problem: AllocationProblem, population: Population) -> StageMemory:
        constraints = len(population.scores.violations)
        stage = jnp.where(jnp.logical_and(self.stages, self._longest_stage(constraints) > 0), 0, constraints)
        learners = agents.new_agents(draws, self.population_size, self.highest_crossover_rate)
        priority, history = jnp.arange(constraints), new_history(self.window)
        return StageMemory(learners, priority, stage.astype(jnp.int32), jnp.int32(0), history)

    def breed(
        self, draws: Draws, state: EvolutionState, problem: AllocationProblem
    ) -> tuple[Array, StageMemory]:
        """Lines 19–20, or lines 9–13 in the first generation of a stage."""
        memory, genes, size = state.memory, state.population.genes, self.population_size
        first = memory.age == 0
        acting = jnp.logical_and(self.q_learning, ~first)
        learners = agents.act(draws, memory.agents, self.exploration, self.highest_crossover_rate, acting)
        donors = distinct_others(draws, jnp.arange(size), size)
        children = differential(draws, genes, donors, learners.scale, learners.crossover_rate)
        children = jax.lax.cond(
            in_any_run(first),
            lambda: jnp.where(first, self._first_of_stage(draws, state.archive), children),
            lambda: children,
        )
        return children, memory._replace(agents=learners)

    def select(
        self, draws: Draws, state: EvolutionState, children: Population, problem: AllocationProblem
    ) -> tuple[Population, StageMemory]:
        memory, first = state.memory, state.memory.age == 0
        counted = memory.priority < memory.stage
        parent = self._fitness(state.population.scores, counted, problem)
        child = self._fitness(children.scores, counted, problem)
        better, worse = dominates(child, parent), dominates(parent, child)
        accepted = first | better | (~worse & _is_fair_trade(child, parent))  # line 22
        population = state.population.updated(computed_once(accepted), children)

        outcome = agents.outcome(better & ~first, worse & ~first)
        learning_rate = jnp.where(first, 0, self.learning_rate)
        learners = agents.learn(memory.agents, outcome, learning_rate, self.discount)  # line 23
        fitness = jnp.where(accepted, child[0], parent[0]), jnp.where(accepted, child[1], parent[1])
        memory = memory._replace(agents=learners, age=memory.age + 1, history=record(memory.history, fitness))
        return population, self._next_stage(memory, population.scores)

    def _fitness(self, scores: Scores, counted: Array, problem: AllocationProblem) -> tuple[Array, Array]:
        """Eq. 16–19, with the constraints that count in this stage."""
        violations = jnp.where(counted[:, None], scores.violations, 0)
        penalty = product(self.penalty, scores._replace(violations=violations).violation)
        mean = 1 if problem.wcet is None else (1 << problem.cost_shift) / problem.items
        return scores.utilization + penalty, product(scores.cost, mean) + penalty

    def _first_of_stage(self, draws: Draws, archive: Archive) -> Array:
        """Lines 9–13: the archive, cut down by SPEA2's rule or filled up with new individuals."""
        size = self.population_size
        noise = uniform_genes(draws, (len(archive.members), size))
        fresh = jnp.where(self.chaotic_start, chaotic_genes(noise), noise)
        points = Points(archive.utilization, archive.cost, jnp.arange(self.archive_size))
        if self.archive_size > size:
            points = thin(points, size)
        # Spread out in the archive's order, each member meets a weight that suits its end of the front.
        slot, count = jnp.arange(size), jnp.isfinite(points.cost).sum()
        spacing = size // jnp.maximum(count, 1)
        member = slot // spacing
        seated = (slot % spacing == spacing // 2) & (member < count)
        members = take(archive.members, take(points.source, jnp.where(seated, member, 0)))
        return jnp.where(seated[None], members, fresh)

    def _next_stage(self, memory: StageMemory, scores: Scores) -> StageMemory:
        """Lines 5–7 and 14–17."""
        constraints = len(memory.priority)
        over = has_settled(memory.history, memory.age, self.switch_threshold)
        over = (over | (memory.age >= self._longest_stage(constraints))) & (memory.stage < constraints)
        # The infeasibility rates, as counts; equal ones keep the constraints' order.
        broken = (scores.violations > 0).sum(1) * constraints - jnp.arange(constraints)
        priority = jnp.where(memory.stage == 0, (broken[:, None] > broken[None]).sum(0), memory.priority)
        age = jnp.where(over, 0, memory.age)
        return memory._replace(priority=priority, stage=memory.stage + over, age=age)

    def _longest_stage(self, constraints: int) -> Array:
        early = product(1 - self.final_share, self.generations)
        return jnp.round(early).astype(jnp.int32) // constraints


def _is_fair_trade(child: tuple[Array, Array], parent: tuple[Array, Array]) -> Array:
    """Whether the child's relative gain outweighs its loss. Utilization's weight falls from 1 to 0 along
    the population, so that individuals spread over the front."""
    size = len(child[0])
    weight = jnp.arange(size, dtype=jnp.float32) + 0.5
    utilization = product(size - weight, product(child[0] - parent[0], child[1] + parent[1]))
    return utilization <= product(weight, product(parent[1] - child[1], child[0] + parent[0]))
