"""The generation that the paper's five algorithms share: breed, evaluate, archive, select."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ima.algorithms.archive import Archive, empty_archive, in_order, offer, offer_in_batches, to_front
from jaxopt_ima.algorithms.base import Algorithm, Front
from jaxopt_ima.problems.arrays import computed_once, take
from jaxopt_ima.problems.base import Problem, Scores
from jaxopt_ima.problems.coding import Coding, Mutation, uniform_fractions
from jaxopt_ima.problems.draws import Draws, new_seed
from jaxsweep.devices import even_size
from jaxsweep.pytree import static, traced

GENES_AT_ONCE = 2**25  # keeps an evaluation's temporary arrays near 1 GB


class Population(NamedTuple):
    """Every array has the individuals on its last axis."""

    genes: Array
    scores: Scores

    @property
    def criteria(self) -> Array:
        """(1 + M, P) the violation and the objectives."""
        return jnp.stack([self.scores.violation, *self.scores.objectives])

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
    start: Array | None = None  # the genes of the first individuals, if the user gave some


class Evolutionary(Algorithm):
    """Each generation evaluates `population_size` children, the first being the initial population.

    The result is an archive that every child is offered to.

    Args:
        coding: "real", or for allocations "categorical", which changes how differential evolution works.
            Static.
    """

    coding: str = static("real", choices=("real", "categorical"))

    def initial_memory(self, draws: Draws, problem: Problem, population: Population) -> Any:
        return None

    @abc.abstractmethod
    def breed(self, draws: Draws, state: EvolutionState, problem: Problem) -> tuple[Array, Any]:
        """The children's genes, and the memory that `select` will see."""

    @abc.abstractmethod
    def select(
        self, draws: Draws, state: EvolutionState, children: Population, problem: Problem
    ) -> tuple[Population, Any]:
        """The next population and memory."""

    def init(self, key: Array, problem: Problem) -> EvolutionState:
        seed, size, dtype = new_seed(key), self.population_size, problem.coding(self.coding).dtype
        objectives = (jnp.zeros(size, jnp.float32),) * problem.num_objectives
        scores = Scores(objectives, jnp.full((max(problem.num_constraints, 1), size), jnp.inf, jnp.float32))
        population = Population(jnp.zeros((problem.num_variables, size), dtype), scores)
        archive = empty_archive(self.archive_size, problem.num_variables, dtype, len(objectives))
        memory = self.initial_memory(Draws(seed, -1), problem, population)
        return EvolutionState(seed, jnp.int32(0), population, archive, memory)

    def start_from(self, state: EvolutionState, problem: Problem, columns: Array) -> EvolutionState:
        return state._replace(start=problem.coding(self.coding).encode(columns))

    def step(self, state: EvolutionState, problem: Problem) -> EvolutionState:
        draws, coding = Draws(state.seed, state.generation), problem.coding(self.coding)
        genes, memory = self.breed(draws, state, problem)
        if state.start is not None:
            genes = jnp.where(
                state.generation == 0, genes.at[:, : state.start.shape[1]].set(state.start), genes
            )
        genes = coding.repair(draws, genes)
        if not coding.discrete:  # else XLA would breed again, and round otherwise, for each use of a gene
            genes = computed_once(genes.astype(coding.dtype))
        scores = scores_of(problem, coding, genes)
        population, memory = self.select(
            draws, state._replace(memory=memory), Population(genes, scores), problem
        )
        admit = offer if coding.discrete and len(scores.objectives) == 2 else offer_in_batches
        archive = admit(state.archive, genes, scores)
        following = EvolutionState(state.seed, state.generation + 1, population, archive, memory, state.start)
        return jax.tree.map(lambda new, old: new.astype(old.dtype), following, state)  # for `jax_enable_x64`

    def front(self, state: EvolutionState, problem: Problem) -> Front:
        archive = in_order(state.archive)
        archive = archive._replace(members=problem.coding(self.coding).decode(archive.members))
        return to_front(archive, problem, state.generation.astype(jnp.float32) * self.population_size)


class Mutating(Evolutionary):
    """What the four baselines share: their children mutate, and their first generation is uniform."""

    mutation_rate: float | None = traced(None, low=0, high=1)
    mutation_index: float = traced(20.0, low=0)
    reset_rate: float = traced(0.2, low=0, high=1)

    def mutated(self, draws: Draws, coding: Coding, children: Array, parents: tuple[Array, Array]) -> Array:
        mutation = Mutation(self.mutation_rate, self.mutation_index, self.reset_rate)
        return coding.mutate(draws, children, parents, mutation)


def scores_of(problem: Problem, coding: Coding, genes: Array) -> Scores:
    """Evaluation takes many times the genes' memory, so a vast population goes in pieces."""
    size = genes.shape[1]
    if genes.size <= GENES_AT_ONCE or size == 1:
        return problem.score(coding.decode(genes))
    piece = even_size(size, GENES_AT_ONCE // len(genes))
    starts = np.minimum(np.arange(0, size, piece), size - piece)  # the last piece may overlap

    def scored(start: Array) -> Scores:
        part = computed_once(jax.lax.dynamic_slice_in_dim(genes, start, piece, axis=1))
        return jax.tree.map(computed_once, scores_of(problem, coding, part))

    def joined(values: Array) -> Array:
        whole = jnp.moveaxis(values[:-1], 0, -2).reshape(*values.shape[1:-1], -1)
        return jnp.concatenate([whole, values[-1, ..., whole.shape[-1] - size :]], axis=-1)

    return jax.tree.map(joined, jax.lax.map(scored, starts))


def random_at_first(draws: Draws, state: EvolutionState, coding: Coding, children: Array) -> Array:
    """`children`, but a uniform sample in the first generation."""
    sample = coding.from_fractions(uniform_fractions(draws, children.shape))
    return jnp.where(state.generation == 0, sample, children)


def distinct_others(draws: Draws, own: Array, limit: ArrayLike) -> Array:
    """DE's donors: (3, P) indices below `limit` that differ from one another and from `own` (P,)."""
    first, second, third = (draws.below(own.shape, limit - taken) for taken in (1, 2, 3))
    third += third >= second
    second, third = second + (second >= first), third + (third >= first)
    others = jnp.stack([first, second, third])
    return others + (others >= own[None])
