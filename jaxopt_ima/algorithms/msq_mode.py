"""MSQ-MODE: multi-stage, Q-learning, multi-objective differential evolution.

Equations and lines are those of Feng et al., "The Task Scheduling of IMA based on The Multi-stage Q-learning
Differential Evolution", and of its Algorithm 1.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ima.algorithms.archive import Archive, Points, in_order, thin
from jaxopt_ima.algorithms.evolutionary import agents
from jaxopt_ima.algorithms.evolutionary.generation import (
    Evolutionary,
    EvolutionState,
    Population,
    distinct_others,
)
from jaxopt_ima.algorithms.evolutionary.settling import has_settled, new_history, record
from jaxopt_ima.algorithms.evolutionary.weights import scaled_objectives, tchebycheff, weights_of
from jaxopt_ima.algorithms.truncation import dominates, truncate
from jaxopt_ima.problems.arrays import LARGEST_FLOAT, computed_once, first_true, in_any_run, product, take
from jaxopt_ima.problems.base import Objectives, Problem, Scores
from jaxopt_ima.problems.coding import ONE, Coding, uniform_fractions
from jaxopt_ima.problems.draws import Draws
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
        scale: a fixed F for every individual, in place of its agent's.
        crossover_rate: likewise a fixed CR.
        penalty: the weight of a unit of violation in each objective of an allocation (Eq. 16–17). On other
            problems the two have no common unit, and the lower violation wins.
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
    scale: float | None = traced(None, low=0, high=2)
    crossover_rate: float | None = traced(None, low=0, high=1)
    penalty: float = traced(10.0, low=0)
    final_share: float = traced(0.6, low=0, high=1)
    switch_threshold: float = traced(1e-3, low=0)
    window: int = static(20, low=1, high=10_000)

    def initial_memory(self, draws: Draws, problem: Problem, population: Population) -> StageMemory:
        constraints = len(population.scores.violations)
        staged = (self._longest_stage(constraints) > 0) & (problem.num_constraints > 0)
        stage = jnp.where(jnp.logical_and(self.stages, staged), 0, constraints)
        learners = agents.new_agents(draws, self.population_size, self.highest_crossover_rate)
        priority, history = jnp.arange(constraints), new_history(self.window, problem.num_objectives)
        return StageMemory(learners, priority, stage.astype(jnp.int32), jnp.int32(0), history)

    def breed(self, draws: Draws, state: EvolutionState, problem: Problem) -> tuple[Array, StageMemory]:
        """Lines 19–20, or lines 9–13 in the first generation of a stage."""
        memory, genes, size = state.memory, state.population.genes, self.population_size
        first = memory.age == 0
        acting = jnp.logical_and(self.q_learning, ~first)
        learners = agents.act(draws, memory.agents, self.exploration, self.highest_crossover_rate, acting)
        fixed = {"scale": self.scale, "crossover_rate": self.crossover_rate}
        learners = learners._replace(**{k: jnp.full(size, v) for k, v in fixed.items() if v is not None})
        coding = problem.coding(self.coding)
        donors = [
            take(genes, index) for index in computed_once(distinct_others(draws, jnp.arange(size), size))
        ]
        if coding.needs_good_base:
            donors[0] = _archive_base(draws, state.archive, size)
        children = coding.differential(draws, genes, donors, learners.scale, learners.crossover_rate)
        children = jax.lax.cond(
            in_any_run(first),
            lambda: jnp.where(first, self._first_of_stage(draws, coding, state.archive), children),
            lambda: children,
        )
        return children, memory._replace(agents=learners)

    def select(
        self, draws: Draws, state: EvolutionState, children: Population, problem: Problem
    ) -> tuple[Population, StageMemory]:
        memory, first = state.memory, state.memory.age == 0
        counted = memory.priority < memory.stage
        both = children.scores, state.population.scores
        if problem.penalty_scale is None:
            child, parent = (scores.objectives for scores in both)
            better, worse, fair = _by_violation_first(*both, counted)
        else:
            child, parent = (self._fitness(scores, counted, problem.penalty_scale) for scores in both)
            better, worse = dominates(child, parent), dominates(parent, child)
            fair = _is_fair_trade(child, parent)
        accepted = first | better | (~worse & fair)  # line 22
        population = state.population.updated(computed_once(accepted), children)

        outcome = agents.outcome(better & ~first, worse & ~first)
        learning_rate = jnp.where(first, 0, self.learning_rate)
        learners = agents.learn(memory.agents, outcome, learning_rate, self.discount)  # line 23
        fitness = tuple(jnp.where(accepted, new, old) for new, old in zip(child, parent))
        memory = memory._replace(agents=learners, age=memory.age + 1, history=record(memory.history, fitness))
        return population, self._next_stage(memory, population.scores)

    def _fitness(self, scores: Scores, counted: Array, scales: tuple[Array | float, ...]) -> Objectives:
        """Eq. 16–19, with the constraints that count in this stage."""
        violations = jnp.where(counted[:, None], scores.violations, 0)
        penalty = product(self.penalty, scores._replace(violations=violations).violation)
        return tuple(product(values, scale) + penalty for values, scale in zip(scores.objectives, scales))

    def _first_of_stage(self, draws: Draws, coding: Coding, archive: Archive) -> Array:
        """Lines 9–13: the archive, cut down by SPEA2's rule or filled up with new individuals."""
        size, archive = self.population_size, in_order(archive)
        noise = uniform_fractions(draws, (len(archive.members), size))
        fresh = coding.from_fractions(jnp.where(self.chaotic_start, chaotic_fractions(noise), noise))
        source, filled = jnp.arange(self.archive_size), jnp.isfinite(archive.objectives[0])
        if self.archive_size > size and len(archive.objectives) == 2:
            source = thin(Points(archive.objectives[0], archive.objectives[1], source), size).source
        elif self.archive_size > size:
            source = first_true(truncate(archive.objectives, filled, size)[0], size)
        # Spread out in the archive's order, each member meets a weight that suits its end of the front.
        slot, count = jnp.arange(size), jnp.minimum(filled.sum(), size)
        spacing = size // jnp.maximum(count, 1)
        member = slot // spacing
        seated = (slot % spacing == spacing // 2) & (member < count)
        members = take(archive.members, take(source, jnp.where(seated, member, 0)))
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


def chaotic_fractions(noise: Array) -> Array:
    """Eq. 14 with θ = 4: an orbit of the logistic map along each individual, from uniform fractions `noise`.

    Noise in the last bit keeps an orbit out of float32's short cycles, and the clip keeps it off 0 and 1.
    """

    def iterate(z: Array, jitter: Array) -> tuple[Array, Array]:
        shake = (jitter.astype(jnp.float32) / ONE - 0.5) / ONE
        z = jnp.clip(product(4 * z, 1 - z) + shake, 1 / ONE, 1 - 1 / ONE)
        return z, (z * ONE).astype(noise.dtype)

    return jax.lax.scan(iterate, noise[-1].astype(jnp.float32) / ONE, noise)[1]


def _archive_base(draws: Draws, archive: Archive, size: int) -> Array:
    """The base of DE/best/1: for each individual, a member of the archive."""
    count = jnp.maximum(jnp.isfinite(archive.objectives[0]).sum(), 1)
    return take(archive.members, computed_once(draws.below((size,), count)))


def _by_violation_first(child: Scores, parent: Scores, counted: Array) -> tuple[Array, Array, Array]:
    """Whether the child beats its parent by constrained dominance (Deb et al. 2002), whether it loses, and
    whether it is no worse by the individual's own Tchebycheff weights."""
    size = child.violations.shape[1]
    new, old = (
        own._replace(violations=jnp.where(counted[:, None] | jnp.isinf(own.violations), own.violations, 0))
        for own in (child, parent)
    )
    better = jnp.where(
        new.violation == old.violation, dominates(new[0], old[0]), new.violation < old.violation
    )
    worse = jnp.where(
        new.violation == old.violation, dominates(old[0], new[0]), new.violation > old.violation
    )
    violation = jnp.append(new.violation, old.violation)
    least = violation <= jnp.minimum(old.violation.min(), LARGEST_FLOAT)
    objectives = jnp.stack(list(map(jnp.append, new.objectives, old.objectives)))
    scaled = scaled_objectives(objectives, least, least & (jnp.arange(2 * size) >= size))
    weights = weights_of(size, len(scaled), jnp.arange(size))
    return better, worse, tchebycheff(scaled[:, :size], weights) <= tchebycheff(scaled[:, size:], weights)


def _is_fair_trade(child: Objectives, parent: Objectives) -> Array:
    """Whether the child's relative gain outweighs its loss. Utilization's weight falls from 1 to 0 along
    the population, so that individuals spread over the front."""
    size = len(child[0])
    weight = jnp.arange(size, dtype=jnp.float32) + 0.5
    utilization = product(size - weight, product(child[0] - parent[0], child[1] + parent[1]))
    return utilization <= product(weight, product(parent[1] - child[1], child[0] + parent[0]))
