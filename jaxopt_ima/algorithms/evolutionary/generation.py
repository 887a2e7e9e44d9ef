"""The generation that the paper's five algorithms share: breed, evaluate, archive, select."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_ima.algorithms.archive import Archive, empty_archive, offer, to_front
from jaxopt_ima.algorithms.base import Algorithm, Front
from jaxopt_ima.algorithms.draws import Draws, new_seed
from jaxopt_ima.algorithms.evolutionary.genes import GENE, decode, limit_moves, uniform_genes
from jaxopt_ima.problems.allocation import AllocationProblem
from jaxopt_ima.problems.arrays import computed_once, take
from jaxopt_ima.problems.fitness import Scores, constraint_count, evaluate
from jaxsweep.devices import even_size

GENES_AT_ONCE = 2**25  # keeps an evaluation's temporary arrays near 1 GB


class Population(NamedTuple):
    """Every array has the individuals on its last axis."""

    genes: Array
    scores: Scores

    @property
    def criteria(self) -> Array:
        """(3, P) violation, utilization and cost."""
        return jnp.stack([self.scores.violation, self.scores.utilization, self.scores.cost])

    def at(self, index: Array) -> "Population":
        return jax.tree.map(lambda values: take(values, index), self)

    def joined(self, other: "Population") -> "Population":
        return jax.tree.map(lambda *values: jnp.concatenate(values, axis=-1), self, other)

    def updated(self, where: Array, other: "Population") -> "Population":
        """`other`'s individuals in place of these, `where` (P,) is true."""
        return jax.tree.map(
            lambda old, new: jnp.where(jnp.broadcast_to(where, old.shape), new, old), self, other
        )


class EvolutionState(NamedTuple):
    seed: Array
    generation: Array  # how many are done
    population: Population  # before the first generation, placeholders of infinite violation
    archive: Archive  # of genes
    memory: Any  # whatever else the algorithm keeps


class Evolutionary(Algorithm):
    """Each generation evaluates `population_size` children, the first being the initial population.

    The result is an archive that every child is offered to.
    """

    def initial_memory(self, draws: Draws, problem: AllocationProblem, population: Population) -> Any:
        return None

    @abc.abstractmethod
    def breed(self, draws: Draws, state: EvolutionState, problem: AllocationProblem) -> tuple[Array, Any]:
        """The children's genes, and the memory that `select` will see."""

    @abc.abstractmethod
    def select(
        self, draws: Draws, state: EvolutionState, children: Population, problem: AllocationProblem
    ) -> tuple[Population, Any]:
        """The next population and memory."""

    def init(self, key: Array, problem: AllocationProblem) -> EvolutionState:
        seed, size = new_seed(key), self.population_size
        zeros = jnp.zeros(size, jnp.float32)
        scores = Scores(zeros, zeros, jnp.full((constraint_count(problem), size), jnp.inf, jnp.float32))
        population = Population(jnp.zeros((problem.items, size), GENE), scores)
        archive = empty_archive(self.archive_size, problem.items, GENE)
        memory = self.initial_memory(Draws(seed, -1), problem, population)
        return EvolutionState(seed, jnp.int32(0), population, archive, memory)

    def step(self, state: EvolutionState, problem: AllocationProblem) -> EvolutionState:
        draws = Draws(state.seed, state.generation)
        genes, memory = self.breed(draws, state, problem)
        genes = limit_moves(draws, problem, genes)
        scores = scores_of(problem, genes)
        population, memory = self.select(
            draws, state._replace(memory=memory), Population(genes, scores), problem
        )
        following = EvolutionState(
            state.seed, state.generation + 1, population, offer(state.archive, genes, scores), memory
        )
        return jax.tree.map(lambda new, old: new.astype(old.dtype), following, state)  # for `jax_enable_x64`

    def front(self, state: EvolutionState, problem: AllocationProblem) -> Front:
        archive = state.archive._replace(members=decode(problem, state.archive.members))
        return to_front(archive, problem, state.generation.astype(jnp.float32) * self.population_size)


def scores_of(problem: AllocationProblem, genes: Array) -> Scores:
    """Evaluation takes many times the genes' memory, so a vast population goes in pieces."""
    size = genes.shape[1]
    if genes.size <= GENES_AT_ONCE:
        return evaluate(problem, decode(problem, genes))
    piece = even_size(size, GENES_AT_ONCE // problem.items)
    starts = np.minimum(np.arange(0, size, piece), size - piece)  # the last piece may overlap

    def scored(start: Array) -> Scores:
        part = computed_once(jax.lax.dynamic_slice_in_dim(genes, start, piece, axis=1))
        return jax.tree.map(computed_once, scores_of(problem, part))

    def joined(values: Array) -> Array:
        whole = jnp.moveaxis(values[:-1], 0, -2).reshape(*values.shape[1:-1], -1)
        return jnp.concatenate([whole, values[-1, ..., whole.shape[-1] - size :]], axis=-1)

    return jax.tree.map(joined, jax.lax.map(scored, starts))


def random_at_first(draws: Draws, state: EvolutionState, children: Array) -> Array:
    """`children`, but a uniform sample in the first generation."""
    return jnp.where(state.generation == 0, uniform_genes(draws, children.shape), children)


def dominates(first: tuple[Array, Array], second: tuple[Array, Array]) -> Array:
    """Pareto dominance between pairs of objectives, which broadcast."""
    no_worse = (first[0] <= second[0]) & (first[1] <= second[1])
    return no_worse & ((first[0] < second[0]) | (first[1] < second[1]))
